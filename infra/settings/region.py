"""`[region]`: this region and its residency domain. Without a witness, it has no standby."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from infra.settings.base import Seconds, Secret, Section

NAME = r"^[a-z][a-z0-9-]{0,19}$"
LONGEST_LEASE_SECONDS = 300
_URL = r"^https?://[^\s/@]+(/[^\s?#]*[^\s?#/])?$"


class OtherDomain(Section):
    urls: tuple[Annotated[str, Field(pattern=_URL)], ...] = Field(min_length=1, max_length=2)
    """The API of each of its regions."""
    secret: Secret
    """A secret that is shared with that domain, and used for nothing else."""


class RegionSettings(Section):
    domain: str = Field(default="default", pattern=NAME)
    name: str | None = Field(default=None, pattern=NAME)
    """This region's name at the witness. The two regions of a pair need different names."""
    peer_url: str | None = Field(default=None, pattern=_URL)
    """The API of the domain's other region."""
    witness: Secret | None = None
    """The URL of a PostgreSQL database in a third place."""
    mode: Literal["protected", "async"] = "protected"
    lease_seconds: float = Field(default=3, ge=0.5, le=LONGEST_LEASE_SECONDS)
    stream_wait_seconds: Seconds = 2
    """How long a commit waits for Kafka before the home records that it is unreplicated."""
    peer_wait_seconds: Seconds = 2
    """How long the other region or the witness may stay silent before it counts as down."""
    compare_every_seconds: Seconds = 3600
    other_domains: dict[Annotated[str, Field(pattern=NAME)], OtherDomain] = {}

    @property
    def is_paired(self) -> bool:
        return self.witness is not None

    @model_validator(mode="after")
    def _all_or_none(self) -> Self:
        if self.is_paired != (self.peer_url is not None) or (self.is_paired and not self.name):
            raise ValueError("a region with a standby needs all of name, peer_url and witness")
        if self.domain in self.other_domains:
            raise ValueError("other_domains must not name this region's own domain")
        return self
