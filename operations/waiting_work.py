"""Work that is done without a person and cannot go on: fetching, closing, writing payout files."""

from typing import Any, Literal, NamedTuple

from psycopg import AsyncConnection

from domain.core.values import Instant, rfc3339
from infra.postgres.database import Database
from infra.settings import Settings
from reconciliation.fetching.queue import failing

Work = Literal["fetch", "close", "payout_files"]
Watched = list[tuple[Work, str | None]]

MAX_REASONS = 10


class Waiting(NamedTuple):
    work: Work
    provider: str | None
    since: Instant
    summary: str
    reasons: list[str]
    """The first few."""

    def document(self) -> dict[str, Any]:
        return self._asdict() | {"since": rfc3339(self.since)}


def switched_on(settings: Settings) -> Watched:
    """Each kind of automatic work, with its provider if it has one."""
    found: Watched
    found = [("fetch", name) for name, each in settings.providers.items() if each.fetch]
    if settings.finance.auto_close:
        found.append(("close", None))
    if settings.finance.payout_folder:
        found.append(("payout_files", None))
    return found


async def waiting_work(connection: AsyncConnection, watched: Watched) -> list[Waiting]:
    found = []
    for work, provider in watched:
        if provider is None:
            query = "SELECT since, summary, reasons FROM waiting_work WHERE work = %s"
            rows = await (await connection.execute(query, [work])).fetchall()
            found += [Waiting(work, None, *row) for row in rows]
        elif failed := await failing(connection, provider, MAX_REASONS):
            reasons = [f"{each.id}: {each.error}" for each in failed]
            summary = f"Fetching from {provider} is failing."
            found.append(Waiting(work, provider, failed[0].failing_since or 0, summary, reasons))
    return found


async def record(database: Database, work: Work, waiting: Waiting | None) -> None:
    """The same summary keeps its time, and nothing is written unless something has changed."""
    if waiting is None:
        await database.run("DELETE FROM waiting_work WHERE work = %s", [work])
        return
    await database.run(
        """INSERT INTO waiting_work AS old VALUES (%s, %s, %s, %s) ON CONFLICT (work) DO UPDATE
           SET summary = excluded.summary, reasons = excluded.reasons,
               since = CASE WHEN old.summary = excluded.summary THEN old.since
                            ELSE excluded.since END
           WHERE (old.summary, old.reasons) <> (excluded.summary, excluded.reasons)""",
        [work, waiting.since, waiting.summary, waiting.reasons[:MAX_REASONS]],
    )
