"""Taking a simulated shard's lease, and writing under it, over the simulated network."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar, get_args

from eventsourcing.persistence import StoredEvent

from devtools.simulation.network import Fate
from devtools.simulation.scheduler import here
from devtools.simulation.stores import statements
from devtools.simulation.stores.database import Database
from devtools.simulation.stores.log import Holder
from infra.event_store.rows import Head, Row
from infra.event_store.store import FencedError, HeldElsewhere, Loaded
from orchestration.ports import UnavailableError

Result = TypeVar("Result")

_FATES: dict[str, Fate] = {f"commit_unclear_{fate}": fate for fate in get_args(Fate)}


class MemoryLeases:
    def __init__(self, database: Database, lease: timedelta) -> None:
        self._database = database
        self._lease = lease

    async def take(
        self, address: str, *, serving: bool, by_force: bool = False
    ) -> "MemoryLease | HeldElsewhere":
        database, log = self._database, self._database.log
        term, holder = await database.ask(lambda: (log.term, log.live_holder(serving=serving)))
        if holder and holder.address != address and (log.role == "home" or not by_force):
            return HeldElsewhere(holder.address)
        lease = MemoryLease(database, term + 1)

        def take() -> None:
            if log.term != term:
                raise FencedError("Another process took the lease first.")
            # The last holder keeps its connection, as it may in PostgreSQL. Only the fence is left.
            log.new_term(Holder(address, serving, self._lease.total_seconds(), lease.is_connected))
            lease.epoch, lease.position = log.epoch, log.position
            # In a pair, a term gives no right to write until the region has its lease.
            if log.role == "alone":
                database.wrote(log.epoch, log.term, ())

        try:
            await database.ask(take)
        except BaseException:
            lease.broken = True
            raise
        return lease


class MemoryLease:
    def __init__(self, database: Database, term: int) -> None:
        self._database = database
        self._log = database.log
        self._process = here()
        self._restarts = database.restarts
        self.term = term
        self.epoch = self.position = 0
        self.broken = False

    def is_connected(self) -> bool:
        lives = self._process.alive or self._process.vanished
        return lives and not self.broken and self._restarts == self._database.restarts

    async def load(self, streams: Collection[str]) -> Loaded:
        loaded = await self._ask(lambda: self._log.load(streams))
        if loaded.snapshots:
            self._database.scene.tally.path("snapshot_loaded")
        return loaded

    prefetch = load

    async def heads(self, books: Collection[str]) -> dict[str, Head]:
        return await self._ask(lambda: self._log.heads(books))

    async def append(self, rows: Iterable[Row]) -> None:
        scene, epoch, batch = self._database.scene, self.epoch, []
        for row in rows:
            batch.append(row)
            # The writer decides as its rows are read, and other tasks may run meanwhile.
            if scene.random.random() < 0.05:
                await asyncio.sleep(0)

        def commit() -> None:
            try:
                self._log.append(self.term, epoch, batch)
            except FencedError:
                scene.tally.path("stale_writer_fenced", self._process.name)
                raise
            self._database.wrote(epoch, self.term, batch)

        scene.on_work(self._process)
        fate = next((fate for fault, fate in _FATES.items() if scene.strikes(fault)), None)
        reply = self._ask(commit, fate)
        self.broken |= fate is not None
        await reply

    async def check_fence(self) -> None:
        await self._ask(lambda: self._log.check_fence(self.term, self.epoch))

    async def renew(self) -> None:
        def renew() -> None:
            self._log.check_fence(self.term, self.epoch)
            self._log.renew()

        await self._ask(renew)

    async def query_under_lease(
        self, query: str, parameters: Sequence[Any] = ()
    ) -> tuple[Any, ...]:
        rows = await self._ask(lambda: statements.run(self._database, query, parameters))
        if not rows:
            raise FencedError("The lease term is stale.")
        return rows[0]

    async def allow_copying(self, epoch: int) -> None:
        def begin_copying() -> None:
            if (self._log.term, self._log.role) != (self.term, "standby"):
                raise FencedError("The lease term is stale.")
            self._log.epoch, self._log.copying_term = epoch, self.term

        await self._ask(begin_copying)
        self.epoch = epoch

    async def save_snapshots(self, snapshots: Sequence[StoredEvent]) -> None:
        latest = {str(snapshot.originator_id): snapshot for snapshot in snapshots}
        await self._ask(lambda: self._log.snapshots.update(latest))

    async def end(self) -> None:
        def give_back() -> None:
            if self._log.term == self.term:
                self._log.holder = None

        with suppress(UnavailableError):
            await self._ask(give_back)
        self.broken = True

    def _ask(self, work: Callable[[], Result], fate: Fate | None = None) -> Awaitable[Result]:
        if not self.is_connected():
            raise UnavailableError("The connection is closed.")
        return self._database.ask(work, fate)
