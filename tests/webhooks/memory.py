"""An inbox in memory, for tests and simulations. `test_inbox.py` holds it to the real one."""

from dataclasses import dataclass

from domain.payments.attempt import Attempt
from orchestration.providers import Notice
from orchestration.webhooks.inbox import Letter


@dataclass
class Row:
    number: int
    provider: str
    notice: Notice
    received_at: int
    due_at: int | None
    state: str = "waiting"
    reason: str | None = None
    tries: int = 0
    retry_at: int = 0
    early: bool = False


class MemoryInbox:
    def __init__(self):
        self.rows = []
        self._ids = set()
        self._progress = {}

    async def store(self, provider, notices, now):
        before = len(self.rows)
        for notice in notices:
            if (provider, notice.id) not in self._ids:
                self._ids.add((provider, notice.id))
                self.rows.append(Row(len(self.rows), provider, notice, now, now))
        return len(self.rows) - before

    async def due(self, provider, now, limit, busy):
        rows = [r for r in self.rows if r.provider == provider and r.due_at is not None]
        rows = [r for r in rows if r.due_at <= now and r.notice.subject not in busy]
        rows.sort(key=lambda row: row.due_at)
        return [
            Letter(r.number, r.notice, r.received_at, r.tries, r.retry_at) for r in rows[:limit]
        ]

    async def settle(self, provider, verdicts, moved_on, now):
        for verdict in verdicts:
            vars(self.rows[verdict.number]).update(verdict._asdict())
        own = (row for row in self.rows if row.provider == provider)
        roused = [row for row in own if row.early and row.notice.subject in moved_on]
        for row in roused:
            row.due_at = min(now, row.due_at or now)
        return len(roused)

    async def progress(self, provider, kind):
        return self._progress.get((provider, kind))

    async def record(self, provider, kind, progress):
        self._progress[provider, kind] = progress


class MemoryReferences:
    def __init__(self, books):
        self._books = books

    async def attempts(self, provider, refs):
        found = {}
        for attempt in self._books.all(Attempt):
            for ref in {attempt.provider_ref, *attempt.aliases} & set(refs):
                if attempt.provider == provider:
                    found.setdefault(ref, attempt.id)
        return found
