"""A shard's single writer. For each batch of commands it loads, decides, appends and releases.

To release a batch is to hand out its results, refusals and provider calls. That happens only after
the commit, because even a refusal may depend on an earlier command in the same batch. At a home it
also waits for Kafka, and the writer meanwhile goes on to the next batches.
"""

import asyncio
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import structlog

from domain.core.card_numbers import refuse_card_numbers
from domain.core.decision import Command, Decision, NotLoadedError, Result
from domain.core.events import BrokenInvariantError, Event
from domain.core.ids import book_of
from domain.core.policy import Policy
from domain.core.refusals import RefusalError, not_found
from domain.core.values import Instant
from domain.payments.context import Effect
from domain.routing.traffic import Permit, Traffic
from infra.event_store.aggregates import Aggregates
from infra.event_store.releases import ReleaseQueue
from infra.event_store.rows import GENESIS, Row, Written, chain_hash, make_row
from infra.event_store.store import BatchRejectedError, ReplicatedLease, WriterLease
from infra.tasks import run_together
from orchestration.ports import Clock, UnavailableError

log = structlog.get_logger()

_PLAIN_IDS = re.compile(r"[a-z0-9_-]*")
_MAX_LOADS = 32
_ENOUGH_COMMANDS = 32
_MAX_HEADS = 200_000
_UNCONFIRMED = "The database could not confirm the request."

BatchEffect = Effect | Written
"""What a released batch hands on: its decisions' effects, and then the rows that it wrote."""

_Link = tuple[int, Instant, bytes]
"""A book's head: its sequence, its time and its hash."""


@dataclass(frozen=True, kw_only=True)
class WriterLimits:
    queue: int = 10_000
    batch_commands: int = 512
    batch_events: int = 10_000
    cache: int = 50_000
    renew_seconds: float = 1.0
    gather_seconds: float = 0.0
    """For how long after one batch began a busy writer may let the next one collect."""


class _Job(NamedTuple):
    command: Command[Any]
    future: asyncio.Future[Any]
    streams: tuple[str, ...]
    loads: int = 0


class _Batch:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.events: list[Event] = []
        self.heads: dict[str, _Link] = {}
        self.effects: list[BatchEffect] = []
        self.permits: list[Permit] = []
        self.results: list[tuple[_Job, Any]] = []
        self.errors: list[tuple[_Job, Exception]] = []
        self.postponed: list[_Job] = []
        self.end = 0
        """The feed's position after its commit."""


class Writer:
    """Decides queued commands in batches, for one term of the lease."""

    def __init__(
        self,
        lease: WriterLease,
        *,
        policy: Policy,
        traffic: Traffic,
        clock: Clock,
        on_release: Callable[[int, Sequence[BatchEffect]], None],
        limits: WriterLimits,
        open_requests: Callable[[], int] = lambda: 0,
    ) -> None:
        self._open_requests = open_requests
        self._lease = lease
        self.policy = policy
        self._traffic = traffic
        self._clock = clock
        self._on_release = on_release
        self._limits = limits
        self._aggregates = Aggregates(limits.cache)
        self._heads: dict[str, _Link] = {}
        self._position = lease.position
        self._waiting: deque[_Job] = deque()
        self._wake = asyncio.Event()
        self._wake_for = 1
        self._gather_until = 0.0
        self._renew_at = 0.0
        self._ended = False
        self._releases: ReleaseQueue[_Batch] | None = None
        if isinstance(lease, ReplicatedLease):
            self._releases = ReleaseQueue(lease, self._release)

    @property
    def backlog(self) -> int:
        return len(self._waiting)

    def submit(self, command: Command[Result]) -> asyncio.Future[Result]:
        if self._ended:
            raise UnavailableError("The writer has lost its lease.")
        if len(self._waiting) >= self._limits.queue:
            raise UnavailableError("Too many requests are waiting.")
        streams = tuple(command.streams())
        # Reject malformed ids here, or they would fail the query that loads the whole batch.
        if not _PLAIN_IDS.fullmatch("".join(streams)):
            raise not_found("object")
        # A provider's event must always be recorded, and its adapter passes on no free text.
        if not command.actor.startswith(("system", "provider:")):
            refuse_card_numbers(vars(command))
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Job(command, future, streams))
        if len(self._waiting) >= self._wake_for:
            self._wake.set()
        return future

    async def prefetch(self, streams: Sequence[str]) -> None:
        """Load what later commands will need, without holding up the current ones."""
        with suppress(UnavailableError):
            await self._aggregates.prefetch(streams, self._lease.prefetch)

    async def run(self) -> None:
        """Write until the lease ends. The cached state is then stale, so start a new writer."""
        if self._releases is None:
            return await self._keep_writing()
        try:
            await run_together(self._keep_writing(), self._releases.run())
        finally:
            for batch in self._releases.unconfirmed:
                self._give_back(batch.permits)
                for job, _ in (*batch.results, *batch.errors):
                    _fail(job, UnavailableError(_UNCONFIRMED))

    async def _keep_writing(self) -> None:
        loop = asyncio.get_running_loop()
        jobs: list[_Job] = []
        try:
            while True:
                if loop.time() >= self._renew_at:
                    await self._lease.renew()
                    self._renew_at = loop.time() + self._limits.renew_seconds
                if self._releases:
                    await self._releases.wait_for_room()
                if self._waiting:
                    await self._gather()
                    count = min(len(self._waiting), self._limits.batch_commands)
                    jobs = [self._waiting.popleft() for _ in range(count)]
                    await self._write(jobs)
                else:
                    await self._wait_for(1, self._limits.renew_seconds)
        finally:
            self._ended = True
            for job in (*jobs, *self._waiting):
                _fail(job, UnavailableError(_UNCONFIRMED))

    async def _gather(self) -> None:
        """A batch costs as much as several commands, so wait for those that are likely to come.

        Each open request will bring one. Waiting for only half keeps the other half moving.
        """
        now = asyncio.get_running_loop().time
        enough = min(self._open_requests() // 2, _ENOUGH_COMMANDS)
        is_short = len(self._waiting) < enough and not self._waiting[0].loads
        if is_short and (seconds := self._gather_until - now()) > 0:
            await self._wait_for(enough, seconds)
        self._gather_until = now() + self._limits.gather_seconds

    async def _wait_for(self, commands: int, seconds: float) -> None:
        self._wake_for = commands
        self._wake.clear()
        alarm = asyncio.get_running_loop().call_later(seconds, self._wake.set)
        await self._wake.wait()
        alarm.cancel()

    async def _write(self, jobs: list[_Job]) -> None:
        await self._load(jobs)
        batch = _Batch()
        rows = self._decide_each(jobs, batch)
        try:
            if first := next(rows, None):
                await self._lease.append(chain([first], rows))
            elif batch.results or batch.errors:
                await self._lease.check_fence()
        except BatchRejectedError as error:
            self._give_back(batch.permits)
            await self._isolate(jobs, error)
        except BaseException:
            self._give_back(batch.permits)
            raise
        else:
            await self._committed(batch)

    async def _load(self, jobs: list[_Job]) -> None:
        streams = dict.fromkeys(stream for job in jobs for stream in job.streams)
        if missing := self._aggregates.begin(streams):
            self._aggregates.fill(missing, await self._lease.load(missing))
        if len(self._heads) > _MAX_HEADS:
            self._heads.clear()
        if books := set(map(book_of, streams)).difference(self._heads):
            heads = await self._lease.heads(books)
            self._heads.update((book, heads.get(book, GENESIS)) for book in books)

    def _decide_each(self, jobs: list[_Job], batch: _Batch) -> Iterator[Row]:
        for job in jobs:
            if (staged := len(batch.rows)) >= self._limits.batch_events:
                batch.postponed.append(job)
            else:
                self._decide(job, batch)
                yield from batch.rows[staged:]

    def _decide(self, job: _Job, batch: _Batch) -> None:
        decision = Decision(self._aggregates.read, self._clock(), self.policy, self._traffic)
        try:
            result = job.command.decide(decision)
            if decision.facts:
                self._stage(decision, job.command.actor, batch)
        except NotLoadedError as error:
            if job.loads < _MAX_LOADS:
                streams = (*job.streams, *error.streams)
                batch.postponed.append(job._replace(streams=streams, loads=job.loads + 1))
            else:
                batch.errors.append((job, BrokenInvariantError("a command never finished loading")))
        except RefusalError as refusal:
            batch.errors.append((job, refusal))
        except Exception as error:
            log.exception("command_crashed", command=type(job.command).__name__)
            batch.errors.append((job, error))
        else:
            batch.effects += decision.effects
            batch.permits += decision.permits
            batch.results.append((job, result))
            return
        self._give_back(decision.permits)

    def _give_back(self, permits: Sequence[Permit]) -> None:
        """A half-open breaker has one permit, which a second run would find gone, every time."""
        for permit in permits:
            self._traffic.give_back(permit)

    def _stage(self, decision: Decision, actor: str, batch: _Batch) -> None:
        """Encode and chain a decision's events. The batch changes only if all of that succeeds."""
        facts, epoch = decision.facts, self._lease.epoch
        stored_events = self._aggregates.encode(facts)
        books = [book_of(fact[0]) for fact in facts]
        last_in_book = dict(zip(books, range(len(books)), strict=True))
        heads: dict[str, _Link] = {}
        for book, index in last_in_book.items():
            head = batch.heads.get(book) or self._heads.get(book)
            if head is None:
                raise NotLoadedError([facts[index].originator_id])
            heads[book] = (head[0], max(head[1], decision.now), head[2])

        rows, events = [], []
        position = self._position + len(batch.rows)
        for index, (stream, version, event) in enumerate(facts):
            book, stored = books[index], stored_events[index]
            sequence, recorded_at, previous = heads[book]
            fields = (
                book,
                sequence + 1,
                epoch,
                recorded_at,
                stream,
                version,
                stored.topic,
                actor,
                index == last_in_book[book],
                event.claim(stream),
                stored.state,
            )
            digest = chain_hash(previous, *fields)
            heads[book] = (sequence + 1, recorded_at, digest)
            rows.append(make_row((position + index + 1, *fields, digest)))
            events.append(event)

        batch.rows += rows
        batch.events += events
        batch.heads.update(heads)
        self._aggregates.adopt(decision.changed, facts)

    async def _isolate(self, jobs: list[_Job], error: BatchRejectedError) -> None:
        """Split the batch and retry each half, to find the one command that the store rejects."""
        if len(jobs) > 1:
            for half in (jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]):
                if self._releases:
                    await self._releases.wait_for_room()
                await self._write(half)
        else:
            log.error("command_rejected", command=type(jobs[0].command).__name__, why=str(error))
            batch = _Batch()
            refusal = BrokenInvariantError(f"the database refused a command: {error}")
            batch.errors.append((jobs[0], refusal))
            self._release_in_turn(batch)

    async def _committed(self, batch: _Batch) -> None:
        self._position += len(batch.rows)
        self._heads.update(batch.heads)
        snapshots = self._aggregates.committed()
        self._waiting.extendleft(reversed(batch.postponed))
        if batch.rows:
            batch.effects.append(Written(batch.rows, batch.events, self._aggregates.changed))
        self._release_in_turn(batch)
        if snapshots:
            await self._lease.save_snapshots(snapshots)

    def _release_in_turn(self, batch: _Batch) -> None:
        batch.end = self._position
        if self._releases:
            self._releases.add(batch, batch.end)
        else:
            self._release(batch)

    def _release(self, batch: _Batch) -> None:
        self._on_release(batch.end, batch.effects)
        for job, result in batch.results:
            if not job.future.done():
                job.future.set_result(result)
        for job, error in batch.errors:
            _fail(job, error)


def _fail(job: _Job, error: Exception) -> None:
    if not job.future.done():
        job.future.set_exception(error)
