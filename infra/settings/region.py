"""`[region]`: this region's place in its residency domain."""

from pydantic import Field

from infra.settings.base import Section

NAME = r"^[a-z][a-z0-9-]{0,19}$"


class RegionSettings(Section):
    domain: str = Field(default="default", pattern=NAME)
