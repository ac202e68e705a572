"""The parts of the service that requests, commands and workers use."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from domain.core.policy import Policy
from infra.event_store.routing import for_shard_of
from infra.event_store.shard import Shard
from infra.event_store.shard_identity import registered_shards, require_all_shards
from infra.inbox.receipts import Receipts
from infra.inbox.router import InboxRouter
from infra.kafka.relay import Relay
from infra.postgres.database import Database
from infra.postgres.outages import OutageGuard
from infra.projector.follower import Follower
from infra.projector.reads import Reads
from infra.regions.other_domains import ForeignDomain
from infra.regions.region_state import RegionState
from infra.risk.wiring import Fraud
from infra.security.api_keys import KeyChecker
from infra.security.sealed_text import TextSealer
from infra.security.text_keys import PostgresTextKeys
from infra.settings import Settings
from infra.settings.installation import Installation
from orchestration.ports import Clock, CommandBus, Sealer
from orchestration.providers import Provider
from orchestration.traffic import TrafficControl
from service.inbox import router_for


@dataclass(frozen=True, kw_only=True)
class Service:
    """The whole service, as seen from one shard. The first shard holds the house book.

    Its shards, providers and policy never change. A reload makes a new one for later work.
    """

    number: int
    database: Database
    shard: Shard
    follower: Follower
    reads: Reads
    guard: OutageGuard
    """For calls that should fail at once while this shard is down."""
    relay: Relay | None
    """None in a paired region, where the writer starts its own relay with each lease."""

    shards: list["Service"]
    installation: Installation
    bus: CommandBus
    """Sends each command to the shard that holds its book."""
    keys: KeyChecker
    providers: dict[str, Provider]
    policy: Policy
    traffic: TrafficControl
    sealer: Sealer
    clock: Clock
    fraud: Fraud | None
    """None without a fraud vendor, and on the command line."""
    region: RegionState | None
    """None for a region that stands alone."""
    other_domains: dict[str, ForeignDomain]
    """Empty on the command line."""
    newest: Callable[[], "Service"]
    """The first shard as of the last reload, for a task that outlasts reloads."""
    last_usable_shards: Callable[[], int]
    """How many shards may be given data, as last read. It needs no query of the first shard."""

    @property
    def settings(self) -> Settings:
        return self.installation.settings

    @cached_property
    def intake(self) -> InboxRouter:
        """One for all shards, so that deliveries share their statements."""
        return self.shards[0].intake if self.number else router_for(self.shards)

    @cached_property
    def receipts(self) -> Receipts:
        return Receipts(self.database)

    @cached_property
    def texts(self) -> TextSealer:
        """One for all shards, so that its spare keys are shared."""
        if self.number:
            first: TextSealer = self.shards[0].texts
            return first
        keyring = self.installation.keyring
        keys = [PostgresTextKeys(x.number, x.database, x.shard, keyring) for x in self.shards]
        return TextSealer(keys, self.installation.key("text hashes"))

    def at(self, id_or_book: str) -> "Service":
        """The same service, reading from the shard that holds this book or object."""
        return for_shard_of(id_or_book, self.shards)

    async def usable_shards(self) -> int:
        """How many shards may be given data. One being added counts once every process has it."""
        count = await registered_shards(self.shards[0].database)
        require_all_shards(len(self.shards), count)
        return count
