"""`[region]`: this region's place in its residency domain."""

from infra.settings.base import Section


class RegionSettings(Section):
    pass
