"""What the real code of a paired region is connected to: its shard, and the other region."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager
from types import SimpleNamespace
from typing import Any, TypeVar

from devtools.simulation.infrastructure import Infrastructure
from devtools.simulation.stores.stream import MemoryStream
from devtools.simulation.stores.witness import MemoryWitness
from domain.recovery.regions import Renewal, standby_renews
from infra.event_store.rows import Row
from infra.kafka.envelope import to_message
from infra.kafka.relay import EVENTS, Feed, Relay
from infra.regions.peer import Grant, PeerState
from infra.regions.shard_state import Lease, depose, read_shard_state, shard_state_in
from infra.regions.tables import pack, read_batches
from infra.security.text_keys import TextKey

Result = TypeVar("Result")


class PlainSealer:
    """Does not encrypt. The real sealer's random nonce would make every run different."""

    def seal(self, text: str) -> str:
        return text

    def unseal(self, sealed: str) -> str:
        return sealed


class OneKey:
    """Stands in for the keys to sealed text. A run erases none, so it needs to store none."""

    _KEY = TextKey("txt_00", bytes(32))

    async def create(self, subject: str) -> bytes:
        return self._KEY.secret

    async def take_spare(self) -> TextKey:
        return self._KEY

    def put_back(self, key_id: str) -> None:
        pass

    async def find(self, subjects: Collection[str]) -> dict[str, bytes]:
        return dict.fromkeys(subjects, self._KEY.secret)


class SimulatedShard:
    """Stands in for `infra.regions.paired_shard.PairedShard`."""

    def __init__(self, site: Infrastructure[Any], region: str, number: int) -> None:
        self._site = site
        self.number = number
        self.name = region
        (self._other,) = (name for name in site.databases if name != region)
        self.database: Any = site.databases[region][number]
        self.installation = SimpleNamespace(settings=site.settings)
        self.settings = site.settings.region
        self.peer = SimulatedPeer(site, self._other)
        self.lease = Lease()

    def witness(self) -> MemoryWitness:
        return self._site.witnesses[self.number]

    def sealer(self) -> PlainSealer:
        return PlainSealer()

    def events_topic(self, epoch: int) -> str:
        return f"events.{epoch}"

    def batches_topic(self, epoch: int) -> str:
        return f"inbox.{epoch}"

    def publisher(self) -> MemoryStream:
        return self._site.streams[self._other][self.number]

    def subscriber(self) -> MemoryStream:
        return self._site.streams[self.name][self.number]

    def relay(self) -> Relay:
        return Relay(self.database, self.publisher(), Feed(EVENTS, self.events_topic, to_message))


class SimulatedPeer:
    """Both ends of the calls between regions. One of the other's processes answers each."""

    is_earlier = False

    def __init__(self, site: Infrastructure[Any], region: str) -> None:
        self._site = site
        self._region = region

    async def state(self) -> PeerState:
        return await self._ask(_state)

    async def renew(self, number: int, renewal: Renewal) -> Grant:
        async def grant(shards: list[SimulatedShard]) -> Grant:
            shard = shards[number]
            async with shard.database.pooled() as connection:
                row = shard.database.region_row
                row.longest_lease = max(row.longest_lease, renewal.lease)
                row.renewals += 1
                own = await shard_state_in(connection)
            renews = standby_renews(own.epoch, own.promised, renewal)
            return Grant(own.role == "standby" and renews, own)

        return await self._ask(grant)

    async def step_down(self, epoch: int) -> PeerState:
        async def step_down(shards: list[SimulatedShard]) -> PeerState:
            for shard in shards:
                await depose(shard.database, epoch)
                if (await read_shard_state(shard.database)).role == "deposed":
                    shard.lease.give_up()
                    await pack(shard.database)
            return await _state(shards)

        return await self._ask(step_down)

    async def events(self, number: int, after: int) -> list[Row]:
        database = self._site.databases[self._region][number]
        return await self._ask(lambda _: database.ask(lambda: database.log.rows[after:]))

    async def call(self, name: str, _: float, *, shard: int, after: int) -> list[tuple[int, str]]:
        """The only call that a run makes is for replication batches."""
        return await self._ask(lambda shards: read_batches(shards[shard].database, after, 200))

    @asynccontextmanager
    async def stream(self, name: str, _: float, *, shard: int) -> AsyncIterator[object]:
        """The only stream that a run asks for is a copy of the tables."""
        database = self._site.databases[self._region][shard]
        yield await self._ask(lambda _: database.ask(database.dump_tables))

    async def _ask(self, work: Callable[[list[SimulatedShard]], Awaitable[Result]]) -> Result:
        site = self._site
        node = site.scene.random.choice(site.nodes[self._region])
        shards, timeout_seconds = node.paired_shards, site.settings.region.peer_wait_seconds
        return await site.scene.network.request(node.process, lambda: work(shards), timeout_seconds)


async def _state(shards: list[SimulatedShard]) -> PeerState:
    return PeerState(shards[0].name, [await read_shard_state(each.database) for each in shards])


def paired_shards(site: Infrastructure[Any], region: str) -> list[Any]:
    return [SimulatedShard(site, region, number) for number in range(site.scene.plan.shards)]
