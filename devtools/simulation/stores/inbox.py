"""The inbox, its spool and the sweeps' bookmarks in memory. Event types cannot be paused."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from domain.core.values import Instant
from infra.inbox.spool import Key, Spooled
from orchestration.providers import RawEvent
from orchestration.webhooks.inbox import InboundWebhook, ProcessingResult, State
from orchestration.webhooks.sweeps import Kind, Progress


@dataclass
class Row:
    number: int
    provider: str
    raw_event: RawEvent
    received_at: Instant
    due_at: Instant | None
    state: State = "waiting"
    reason: str | None = None
    tries: int = 0
    retry_at: Instant = 0
    early: bool = False


Change = Row | tuple[Key, Spooled | None]


class MemoryInbox:
    def __init__(self, on_change: Callable[[Change], None] = lambda change: None) -> None:
        self.rows: list[Row] = []
        self.waiting: dict[int, Row] = {}
        """The rows that have a due time."""
        self.bookmarks: dict[tuple[str, Kind], Progress] = {}
        self.spool: dict[Key, Spooled] = {}
        self._ids: set[tuple[str, str]] = set()
        self._on_change = on_change

    def put(self, row: Row) -> None:
        """Add the next row, or replace one."""
        self.rows[row.number : row.number + 1] = [row]
        self._ids.add((row.provider, row.raw_event.id))
        if row.due_at is None:
            self.waiting.pop(row.number, None)
        else:
            self.waiting[row.number] = row
        self._on_change(row)

    def put_spooled(self, key: Key, webhook: Spooled | None) -> None:
        if webhook:
            self.spool[key] = webhook
        else:
            self.spool.pop(key, None)
        self._on_change((key, webhook))

    def apply(self, change: Change) -> None:
        if isinstance(change, Row):
            self.put(change)
        else:
            self.put_spooled(*change)

    def contents(self) -> list[Change]:
        return [*self.rows, *self.spool.items()]

    async def store(self, provider: str, raw_events: Sequence[RawEvent], now: Instant) -> int:
        return sum(await self.store_all([(provider, each) for each in raw_events], now))

    async def store_all(self, events: Sequence[tuple[str, RawEvent]], now: Instant) -> list[bool]:
        are_new = []
        for provider, event in events:
            are_new.append((provider, event.id) not in self._ids)
            if are_new[-1]:
                self.put(Row(len(self.rows), provider, event._replace(reference=None), now, now))
        return are_new

    async def known(self, ids: Collection[tuple[str, str]]) -> set[tuple[str, str]]:
        return self._ids.intersection(ids)

    async def last_before_sharding(self) -> Instant:
        return 0

    async def add(self, webhooks: Sequence[Spooled], now: Instant) -> None:
        for each in webhooks:
            self.put_spooled(each.key, each)

    async def page(self, shards: Collection[int], after: Key, most: int) -> list[Spooled]:
        keys = sorted(key for key in self.spool if key[0] in shards and key > after)
        return [self.spool[key] for key in keys[:most]]

    async def remove(self, keys: Collection[Key]) -> None:
        for key in keys:
            self.put_spooled(key, None)

    async def due(
        self, provider: str, now: Instant, limit: int, busy: Collection[str]
    ) -> list[InboundWebhook]:
        rows = [
            row
            for row in self.waiting.values()
            if row.provider == provider and (row.due_at or 0) <= now
            if row.raw_event.subject not in busy
        ]
        rows.sort(key=lambda row: (row.due_at, row.number))
        return [
            InboundWebhook(r.number, r.raw_event, r.received_at, r.tries, r.retry_at)
            for r in rows[:limit]
        ]

    async def record_results(
        self,
        provider: str,
        results: Sequence[ProcessingResult],
        progressed: Collection[str],
        now: Instant,
    ) -> int:
        for result in results:
            vars(self.rows[result.number]).update(result._asdict())
            self.put(self.rows[result.number])
        early = (row for row in self.rows if row.early and row.provider == provider)
        made_due = [row for row in early if row.raw_event.subject in progressed]
        for row in made_due:
            row.due_at = min(now, row.due_at or now)
            self.put(row)
        return len(made_due)

    async def progress(self, provider: str, kind: Kind) -> Progress | None:
        return self.bookmarks.get((provider, kind))

    async def record(self, provider: str, kind: Kind, progress: Progress) -> None:
        self.bookmarks[provider, kind] = progress
