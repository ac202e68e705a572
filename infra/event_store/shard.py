"""A process's handle on a shard. It competes for the lease and sends commands to the writer."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import structlog

from domain.core.decision import Command, Decision, Result
from domain.core.policy import Policy
from domain.core.values import Duration
from domain.payments.commands import PaymentCommand, Reply
from domain.payments.state import PaymentState
from domain.payments.worker_commands import RecordResponse
from domain.routing.platform import OpenPlatform
from domain.routing.traffic import Traffic
from infra.event_store.forwarding import NotDeliveredError
from infra.event_store.store import HeldElsewhere, Leases, ReplicatedLease, Standby, WriterLease
from infra.event_store.writer import BatchEffect, Writer, WriterLimits
from infra.observability.workers import Worker, Workers
from infra.tasks import end_tasks, ends_this_task, run_together
from orchestration.ports import Clock, UnavailableError
from orchestration.waiting import ResponseWaiters

log = structlog.get_logger()

Handled = TypeVar("Handled", bound=BatchEffect)

PROJECTIONS = "projections"
INBOX_PURGE = "webhook_purge"
_WRITER = "writer"

POLL_SECONDS = 0.25
_TAKEOVER_SECONDS = 1.0
_RESEND_SECONDS = 0.05


class CommandForwarder(Protocol):
    async def forward(
        self, address: str, command: Command[Any], max_wait: Duration | None
    ) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class ReplicateTables(Command[None]):
    """Asks the lease holder to run `replicate_tables`. It is routed, but never decided."""

    def decide(self, decision: Decision) -> None:
        raise NotImplementedError


class Shard:
    """Runs the writer and workers while it holds the lease, and otherwise forwards commands."""

    def __init__(
        self,
        leases: Leases,
        forwarder: CommandForwarder,
        *,
        policy: Policy,
        traffic: Traffic,
        clock: Clock,
        limits: WriterLimits,
        has_standby: bool = False,
        poll_seconds: Callable[[], float] = lambda: POLL_SECONDS,
    ) -> None:
        """`poll_seconds` is the time between looks at another process's lease, while it answers."""
        self._poll_seconds = poll_seconds
        self._undelivered = asyncio.Event()
        self._has_standby = has_standby
        self._replicator: ReplicatedLease | None = None
        self._leases = leases
        self._forwarder = forwarder
        self._policy = policy
        self._traffic = traffic
        self._clock = clock
        self._limits = limits
        self._waiting_room = ResponseWaiters()
        self._handlers: dict[type, Callable[[Any], None]] = {
            PaymentState: self._waiting_room.announce
        }
        self._watchers: list[Callable[[int], None]] = []
        self._writer: Writer | None = None
        self._wanted: Mapping[str, Worker] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._holder: str | None = None
        self._trouble: str | None = None
        self._reachable = asyncio.Event()
        self._given_up = asyncio.Event()
        self.workers = Workers()

    @property
    def is_reachable(self) -> bool:
        return self._reachable.is_set()

    @property
    def is_holder(self) -> bool:
        return self._writer is not None

    @property
    def holder_elsewhere(self) -> str | None:
        """The address of the other process that had the lease when this one last looked."""
        return self._holder

    @property
    def backlog(self) -> int:
        return self._writer.backlog if self._writer else 0

    def handle(self, effect: type[Handled], handler: Callable[[Handled], None]) -> None:
        """Register the handler for one type of effect of released batches. It must not block."""
        self._handlers[effect] = handler

    def watch(self, watcher: Callable[[int], None]) -> None:
        """Register a callback for the feed's position after each batch released here."""
        if watcher not in self._watchers:
            self._watchers.append(watcher)

    def use_policy(self, policy: Policy) -> None:
        """It applies from the next decision."""
        self._policy = policy
        if self._writer:
            self._writer.policy = policy

    async def replace_workers(self, workers: Mapping[str, Worker], keep: Collection[str]) -> None:
        """Stop the workers, except those named, and start these. The writer goes on meanwhile."""
        self._wanted = {PROJECTIONS: self._wanted[PROJECTIONS], **workers}
        self.workers.expect(*workers)
        if writer := self._writer:
            kept = {name: task for name, task in self._tasks.items() if name in keep}
            await end_tasks(task for name, task in self._tasks.items() if name not in keep)
            if self._writer is writer:
                self._tasks = kept | self._started(workers, besides=kept)

    async def submit(self, command: Command[Result]) -> Result:
        result: Result = await self._route(command, None)
        return result

    async def submit_and_wait(self, command: PaymentCommand, max_wait: Duration) -> Reply:
        reply: Reply = await self._route(command, max_wait)
        return reply

    async def prefetch(self, streams: Sequence[str]) -> None:
        """Does nothing unless the writer is in this process."""
        if self._writer:
            await self._writer.prefetch(streams)

    async def replicate_tables(self) -> None:
        """Return once changes to tables outside the log would survive losing this region."""
        if self._has_standby:
            await self._route(ReplicateTables(), None)

    def decide_here(self, command: Command[Any], max_wait: Duration | None) -> Awaitable[Any]:
        """Never forwards, so that a command makes one hop at most."""
        if self._writer is None:
            raise NotDeliveredError("This process does not hold the lease.")
        if max_wait is not None and isinstance(command, PaymentCommand):
            return self._waiting_room.wait(self._writer.submit, command, max_wait)
        if type(command) is RecordResponse:
            self._waiting_room.answered(command.payment_id)
        elif self._replicator and type(command) is ReplicateTables:
            return self._replicator.replicate_tables()
        return self._writer.submit(command)

    async def give_up(self) -> None:
        """Let another process have the lease, once the commands that are waiting are decided."""
        if writer := self._writer:
            given_up, self._writer = self._given_up, None
            self._reachable.clear()
            try:
                await writer.submit(OpenPlatform())
            finally:
                given_up.set()

    async def _route(self, command: Command[Any], max_wait: Duration | None) -> Any:
        if self._writer:
            return await self.decide_here(command, max_wait)
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + _TAKEOVER_SECONDS
        while True:
            try:
                return await self._find_holder(command, max_wait)
            except NotDeliveredError:
                self._undelivered.set()
                if loop.time() > give_up_at:
                    raise
                await asyncio.sleep(_RESEND_SECONDS)

    async def _find_holder(self, command: Command[Any], max_wait: Duration | None) -> Any:
        if not self._reachable.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._reachable.wait(), _TAKEOVER_SECONDS)
        if self._writer:
            return await self.decide_here(command, max_wait)
        if self._holder:
            return await self._forwarder.forward(self._holder, command, max_wait)
        raise UnavailableError(
            (self._has_standby and self._trouble) or "The database is unavailable."
        )

    async def run(
        self,
        address: str,
        *,
        serving: bool,
        workers: Mapping[str, Worker],
        on_outage: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Take the lease whenever it is free, and run the workers while holding it."""
        self._wanted = workers
        self.workers.expect(_WRITER, *workers)
        while True:
            try:
                lease = await self._leases.take(address, serving=serving)
                self._trouble = None
                if isinstance(lease, HeldElsewhere):
                    self._holder = lease.address
                    self._reachable.set()
                elif isinstance(lease, Standby):
                    await self._stand_by(lease)
                else:
                    await self._hold(lease)
            except (Exception, asyncio.CancelledError) as error:
                if ends_this_task(error):
                    raise
                self._holder = None
                self._reachable.clear()
                if not isinstance(error, UnavailableError):
                    self.workers.crashed(_WRITER, error)
                elif str(error) != self._trouble:
                    log.warning("shard_unavailable", why=str(error))
                self._trouble = str(error)
                try:
                    if on_outage:
                        await on_outage()
                except Exception as second:
                    self.workers.crashed(_WRITER, second)
            await self._until_next_look()

    async def _until_next_look(self) -> None:
        self._undelivered.clear()
        await asyncio.sleep(POLL_SECONDS)
        if self._holder and (longer := self._poll_seconds() - POLL_SECONDS) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(longer):
                    await self._undelivered.wait()

    async def _hold(self, lease: WriterLease) -> None:
        writer = Writer(
            lease,
            policy=self._policy,
            traffic=self._traffic,
            clock=self._clock,
            on_release=self._released,
            limits=self._limits,
            open_requests=self._waiting_room.count,
        )
        # This is queued first, so that every other command finds the platform's book open.
        opening = writer.submit(OpenPlatform())
        opening.add_done_callback(lambda done: done.exception())
        self._writer, self._holder = writer, None
        self._replicator = lease if isinstance(lease, ReplicatedLease) else None
        self._reachable.set()
        log.info("lease_taken", epoch=lease.epoch, position=lease.position)
        self._given_up = asyncio.Event()
        writing = run_together(writer.run(), self._until_given_up())
        await self._work(writing, self._wanted, lease.end)

    async def _until_given_up(self) -> None:
        await self._given_up.wait()
        log.info("lease_given_up")

    async def _stand_by(self, standby: Standby) -> None:
        """A standby only projects and drops what has expired, so it never calls a provider."""
        self._holder = None
        self._reachable.set()
        copying = standby.run(lambda position: self._released(position, ()))
        workers = {n: self._wanted[n] for n in (PROJECTIONS, INBOX_PURGE) if n in self._wanted}
        await self._work(copying, workers, standby.end)

    async def _work(
        self,
        job: Awaitable[None],
        workers: Mapping[str, Worker],
        end: Callable[[], Awaitable[None]],
    ) -> None:
        self._tasks = self._started(workers)
        try:
            await job
        finally:
            self._writer = None
            self._reachable.clear()
            self._waiting_room.dismiss()
            self.wind_down()
            await end()
            await end_tasks(self._tasks.values())
            if self._has_standby:
                # The next term may have a shorter log, as after a rejoin that set a tail aside.
                self._released(0, ())

    def _started(
        self, workers: Mapping[str, Worker], besides: Collection[str] = ()
    ) -> dict[str, asyncio.Task[None]]:
        return {
            name: asyncio.create_task(self.workers.supervise(name, worker))
            for name, worker in workers.items()
            if name not in besides
        }

    def wind_down(self, keep: Collection[str] = ()) -> None:
        """Cancel the workers, except those named, so that no new work starts."""
        for name, task in self._tasks.items():
            if name not in keep:
                task.cancel()

    def _released(self, position: int, effects: Sequence[BatchEffect]) -> None:
        for effect in effects:
            if handler := self._handlers.get(type(effect)):
                handler(effect)
        for watcher in self._watchers:
            watcher(position)
