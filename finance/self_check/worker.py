"""New events are checked as they come. A rolling pass goes over everything else.

A pass walks the chains from the first event, replays the log into a copy of the read models, and
compares that copy with the live tables. So it covers any read model without knowing what it means.
"""

import asyncio
from collections.abc import Sequence
from typing import Literal

import psycopg
import structlog
from prometheus_client import Counter
from psycopg import AsyncConnection
from pydantic import BaseModel, ValidationError

from domain.core.values import MINUTE, Instant
from finance.audit.log import missing_guards
from finance.audit.models import (
    compare_reserves_with_ledger,
    compare_statements_with_cash_book,
    compare_unmatched_with_cases,
    unbalanced_books,
)
from finance.audit.records import record_findings
from finance.audit.shard import TAMPERED, problem_from
from finance.audit.tables import TableDifference, compare_slice, tables_in
from finance.audit.transit import LiveTransit, source_of
from finance.self_check.feed_range import Entries, check_chains, check_heads, check_journal
from infra.event_store.feed import feed_position
from infra.postgres.database import Database, bounded
from infra.projector.chains import DamagedLogError, Problem
from infra.projector.projector import Projector, create_tables
from infra.projector.rebuild import (
    ahead_of_log,
    checkpoint,
    drop_schema,
    frozen_read_models,
    new_schema,
)
from infra.projector.replay import unreplayable
from infra.regions.freeze import unchecked_losses
from orchestration.ports import Clock, UnavailableError

log = structlog.get_logger()

BUDGET_PERCENT = 5
"""A share of wall-clock time.

Waits for the database and the event loop count too, so this bounds Python and PostgreSQL together,
and the check slows down when payments are busy.
"""

_IDLE_SECONDS = 1.0
_LONGEST_REST_SECONDS = 60.0
_STEP_SECONDS = 60.0
_BETWEEN_PASSES = MINUTE
_CHECKED_EVENTS = 2_000
_COPIED_EVENTS = 500
_COMPARED_ROWS = 1_000
_REMEMBERED = 2_000

_BUSY = Counter("counterfoil_self_check_busy_seconds", "Time spent checking", ["shard"])


class Cursor(BaseModel):
    """The self-check's progress. It is stored after each step, for the next lease holder."""

    checked: int = 0
    stage: Literal["resting", "chains", "models"] = "resting"
    resting_since: Instant
    passed_at: Instant = 0
    position: int = 0
    table: str = ""
    key: tuple[str, ...] | None = None


class SelfCheck:
    """The worker that runs one shard's self-check within a time budget."""

    def __init__(self, databases: Sequence[Database], clock: Clock, shard: int = 0) -> None:
        self._databases = databases
        self._database = databases[shard]
        self._shard = shard
        self._clock = clock

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        async with self._database.own_connection() as live, self._database.own_connection() as copy:
            steps = await Steps.resume(self._database, live, copy, self._clock, self._databases)
            while True:
                began = loop.time()
                with bounded(live, _STEP_SECONDS), bounded(copy, _STEP_SECONDS):
                    has_more = await steps.take_one()
                spent = loop.time() - began
                _BUSY.labels(self._shard).inc(spent)
                rest = min(spent * (100 / BUDGET_PERCENT - 1), _LONGEST_REST_SECONDS)
                await asyncio.sleep(rest if has_more else max(rest, _IDLE_SECONDS))


class Steps:
    """The self-check as a sequence of short, resumable steps."""

    def __init__(
        self,
        database: Database,
        live: AsyncConnection,
        copy: AsyncConnection,
        clock: Clock,
        cursor: Cursor,
        all_shards: Sequence[Database],
    ) -> None:
        self._all_shards = all_shards
        self._live, self._copy, self._clock = live, copy, clock
        self._live_schema, self._copy_schema = database.read_schema, _copy_schema(database)
        self._projector: Projector | None = None
        self._stored = ""
        self.cursor = cursor

    @classmethod
    async def resume(
        cls,
        database: Database,
        live: AsyncConnection,
        copy: AsyncConnection,
        clock: Clock,
        all_shards: Sequence[Database] = (),
    ) -> "Steps":
        await database.use_models(copy, _copy_schema(database))
        # A paused former lease holder could wake up and work on the same copy.
        name = f"self-check-{database.schema}"
        for connection in (live, copy):
            await connection.execute("SELECT set_config('application_name', %s, false)", [name])
        ((copy_pid,),) = await (await copy.execute("SELECT pg_backend_pid()")).fetchall()
        await live.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity"
            " WHERE application_name = %s AND datname = current_database()"
            " AND usename = current_user AND pid NOT IN (pg_backend_pid(), %s)",
            [name, copy_pid],
        )
        # Durability is not needed: steps that a crash loses are repeated.
        await live.execute("SET synchronous_commit = off")
        row = await (
            await live.execute("SELECT progress::text FROM self_check_progress")
        ).fetchone()
        try:
            cursor = Cursor.model_validate_json(row[0] if row else "")
        except ValidationError:
            cursor = Cursor(resting_since=clock())
        return cls(database, live, copy, clock, cursor, all_shards or [database])

    async def take_one(self) -> bool:
        """Returns whether there is more to do already."""
        cursor, live = self.cursor, self._live
        try:
            is_behind = await self._check_new_events()
            if not is_behind:
                await self._report(await self._roll())
        except (DamagedLogError, *TAMPERED) as error:
            # Report it as a finding. It is no reason for the process to stop serving.
            await self._report([problem_from(error)])
            is_behind = False
            await self._rest()
        if (progress := cursor.model_dump_json()) != self._stored:
            await live.execute(
                "INSERT INTO self_check_progress (progress) VALUES (%s)"
                " ON CONFLICT (only_row) DO UPDATE SET progress = excluded.progress",
                [progress],
            )
            self._stored = progress
        return is_behind or cursor.stage != "resting"

    async def _report(self, problems: list[Problem]) -> None:
        for problem in await record_findings(self._live, problems):
            log.error("self_check_failed", **problem._asdict())

    async def _check_new_events(self) -> bool:
        cursor, live = self.cursor, self._live
        projected, end = await checkpoint(live), await feed_position(live)
        if projected is not None and projected > end:
            await self._report([ahead_of_log(projected, end)])
        if cursor.checked > end:
            detail = f"The log had {cursor.checked:,} events, and now has {end:,}."
            await self._report([Problem("broken_feed", detail)])
            cursor.checked = end
        ready = end if projected is None else min(projected, end)
        if (until := min(ready, cursor.checked + _CHECKED_EVENTS)) > cursor.checked:
            problems, entries = await check_chains(live, cursor.checked, until)
            await self._report(problems + await self._pair(entries))
            if projected is not None:
                await self._report(await check_journal(live, entries))
            cursor.checked = until
        return cursor.checked < ready

    async def _pair(self, entries: Entries) -> list[Problem]:
        """Shards disagree until a loss is checked. What is skipped here, the next pass covers."""
        try:
            if not any(map(source_of, entries.values())):
                return []
            if await unchecked_losses(self._all_shards):
                return []
            return await LiveTransit(self._all_shards).check(entries.values())
        except UnavailableError:
            # Another shard's outage must not stop this one's check.
            return []

    async def _roll(self) -> list[Problem]:
        cursor = self.cursor
        if cursor.stage == "chains":
            return await self._walk_chains()
        if cursor.stage == "models":
            return await self._check_models()
        if abs(self._clock() - cursor.resting_since) >= _BETWEEN_PASSES:
            cursor.stage, cursor.position = "chains", 0
        return []

    async def _walk_chains(self) -> list[Problem]:
        cursor, problems = self.cursor, list[Problem]()
        until = min(cursor.checked, cursor.position + _CHECKED_EVENTS)
        if cursor.position < until:
            problems, entries = await check_chains(
                self._live, cursor.position, until, with_keys=True
            )
            problems += await self._pair(entries)
        cursor.position = until
        if until == cursor.checked:
            problems += await check_heads(self._live) + await missing_guards(self._live)
            await self._begin_copy()
        return problems

    async def _begin_copy(self) -> None:
        await new_schema(self._copy, self._copy_schema)
        await create_tables(self._copy)
        self._projector = None
        self.cursor.stage, self.cursor.table, self.cursor.key = "models", "", None

    async def _check_models(self) -> list[Problem]:
        if (projected := await checkpoint(self._live)) is None:
            # The read models are being rebuilt, so there is nothing to compare.
            await self._rest()
            return []
        if self._projector is None:
            if (copied := await checkpoint(self._copy)) is None:
                await self._begin_copy()
                return []
            self._projector = Projector(self._copy, copied, _REMEMBERED)
        if projected - self._projector.position > _COPIED_EVENTS:
            await _step(self._projector, projected)
            return []
        return await self._compare(self._projector)

    async def _compare(self, projector: Projector) -> list[Problem]:
        cursor, copy = self.cursor, self._copy
        tables = [t for t in await tables_in(copy, self._copy_schema) if t.name >= cursor.table]
        found = TableDifference(tables[0].name)
        async with frozen_read_models(copy, self._live_schema) as projected:
            while projector.position < projected:
                await _step(projector, projected)
            key = await compare_slice(
                copy, tables[0], self._live_schema, found, after=cursor.key, rows=_COMPARED_ROWS
            )
        problems = [found.problem] if found else []
        if key or tables[1:]:
            cursor.table, cursor.key = tables[0 if key else 1].name, tuple(key) if key else None
        else:
            problems += await unbalanced_books(self._live)
            problems += await compare_reserves_with_ledger(self._live)
            problems += await compare_statements_with_cash_book(self._live)
            problems += await compare_unmatched_with_cases(self._live)
            await self._rest()
            cursor.passed_at = cursor.resting_since
        return problems

    async def _rest(self) -> None:
        self._projector = None
        self.cursor.stage, self.cursor.resting_since = "resting", self._clock()
        await drop_schema(self._copy, self._copy_schema)


async def _step(projector: Projector, until: int) -> None:
    try:
        await projector.step(until, _COPIED_EVENTS)
    except (DamagedLogError, psycopg.OperationalError):
        raise
    except Exception as error:
        raise unreplayable(error) from error


def _copy_schema(database: Database) -> str:
    return f"{database.schema}_self_check"
