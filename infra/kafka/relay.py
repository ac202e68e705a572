"""The relay: it copies one shard's committed feed to Kafka, in order and at least once."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import structlog
from psycopg import AsyncConnection

from domain.core.events import BrokenInvariantError
from infra.event_store.feed import read_feed
from infra.event_store.rows import Row
from infra.kafka.ports import Message, Publisher, StreamDownError
from infra.postgres.database import Database
from infra.tasks import run_together
from orchestration.ports import UnavailableError

log = structlog.get_logger()

EVENTS, REPORTING = "events", "reporting"

# Small enough that requests on the same event loop are not kept waiting.
_BATCH_EVENTS = 1_000
_OFFERED_EVENTS = 20_000
_SAVE_SECONDS = 0.5
_RETRY_SECONDS = 0.25


class Feed(NamedTuple):
    name: str
    topic: Callable[[int], str]
    """The topic of an epoch."""
    message: Callable[[Row], Message | None]
    """None keeps an event out of the feed."""
    epoch_began: Callable[[Row], Message] | None = None
    """For a feed that omits events, builds the marker that is sent when the epoch changes."""


async def start_after(connection: AsyncConnection, position: int, feed: str = EVENTS) -> None:
    """Makes the relay resume with the event after `position`."""
    await connection.execute("UPDATE relays SET position = %s WHERE feed = %s", [position, feed])


async def progress(connection: AsyncConnection, feed: str) -> tuple[int, int]:
    """Returns the feed's saved published position, and the log's committed position."""
    cursor = await connection.execute(
        "SELECT relays.position, shard.position FROM relays, shard WHERE feed = %s", [feed]
    )
    ((published, committed),) = await cursor.fetchall()
    return published, committed


class Relay:
    """Publishes one feed. The shard's lease holder runs it, and may run it again after it stops.

    It publishes committed events before they are released, because protected mode releases a batch
    only after `await relay.reached(position)`. Each event goes to the topic of its own epoch.
    """

    def __init__(self, database: Database, publisher: Publisher, feed: Feed) -> None:
        self._database = database
        self._publisher = publisher
        self._feed = feed
        self._committed = 0
        self._saved = 0
        self._offered: deque[Row] = deque(maxlen=_OFFERED_EVENTS)
        self._new_commits = asyncio.Event()
        self._advanced = asyncio.Event()
        self.published = 0
        """Kafka has acknowledged every event up to this position. It is 0 while not running."""
        self.last_error: str | None = None
        """The error from the last attempt to publish, or None if that succeeded."""

    def offer(self, rows: Sequence[Row]) -> None:
        """Hand over rows that have just been committed, to save reading them back."""
        if rows:
            self._offered.extend(rows)
            self.mark_committed(rows[-1].position)

    def mark_committed(self, position: int) -> None:
        """Signals a new committed position. Otherwise the relay polls for it twice a second."""
        if position > self._committed:
            self._committed = position
            self._new_commits.set()

    async def reached(self, position: int) -> None:
        """Wait until this committed position is in Kafka. It never gives up: set a timeout."""
        self.mark_committed(position)
        while self.published < position:
            await self._advanced.wait()

    async def run(self) -> None:
        """Publishes until cancelled, through outages. After `UnavailableError`, run it again."""
        try:
            self._saved, committed = await self._database.query(progress, self._feed.name)
            self.mark_committed(committed)
            self._advance(self._saved)
            # These are separate tasks, so that no write waits while progress is saved.
            # A `TaskGroup` would cancel them only once, and wait for ever if one went on.
            await run_together(self._keep_saving(), self._keep_publishing())
        finally:
            self.published = self._committed = 0
            self._offered.clear()
            await self._publisher.close()

    async def _keep_publishing(self) -> None:
        while True:
            self._new_commits.clear()
            if self.published >= self._committed:
                await self._new_commits.wait()
                continue
            try:
                await self._publish(self._take_offered() or await self._read())
            except StreamDownError as error:
                if self.last_error is None:
                    log.warning("stream_down", feed=self._feed.name, why=str(error))
                self.last_error = str(error)
                await asyncio.sleep(_RETRY_SECONDS)
            except UnavailableError:
                await asyncio.sleep(_RETRY_SECONDS)

    def _take_offered(self) -> list[Row]:
        rows: list[Row] = []
        while self._offered and len(rows) < _BATCH_EVENTS:
            wanted = self.published + len(rows) + 1
            if self._offered[0].position > wanted:
                break
            if (row := self._offered.popleft()).position == wanted:
                rows.append(row)
        return rows

    async def _read(self) -> list[Row]:
        until = min(self._committed, self.published + _BATCH_EVENTS)
        rows = await self._database.query(read_feed, self.published, until)
        if len(rows) != until - self.published:
            raise BrokenInvariantError(f"events are missing between {self.published} and {until}")
        return rows

    async def _publish(self, rows: list[Row]) -> None:
        for epoch, group in groupby(rows, attrgetter("epoch")):
            run = list(group)
            messages = [each for each in map(self._feed.message, run) if each is not None]
            if self._feed.epoch_began and await self._begins_an_epoch(run[0]):
                messages.insert(0, self._feed.epoch_began(run[0]))
            await self._publisher.publish(self._feed.topic(epoch), messages)
            if messages and self.last_error is not None:
                log.info("stream_up", feed=self._feed.name)
                self.last_error = None
            self._advance(run[-1].position)

    async def _begins_an_epoch(self, row: Row) -> bool:
        if row.epoch == 1:
            return False
        before = await self._database.query(read_feed, row.position - 2, row.position - 1)
        return any(each.epoch != row.epoch for each in before)

    def _advance(self, position: int) -> None:
        self.published = position
        self._advanced.set()
        self._advanced.clear()

    async def _keep_saving(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            published, name = self.published, self._feed.name
            try:
                async with self._database.pooled() as connection:
                    if published != self._saved:
                        await connection.execute(
                            "UPDATE relays SET position = %s WHERE feed = %s AND position = %s",
                            [published, name, self._saved],
                        )
                    self._saved, committed = await progress(connection, name)
            except UnavailableError:
                continue
            if self._saved != published:
                raise UnavailableError(
                    "The relay's place was moved, so it starts again from there."
                )
            self.mark_committed(committed)
