"""Verifying whole shards while they go on taking payments."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import psycopg
from psycopg import AsyncConnection

from finance.audit.checkpoints import Checkpoint, CheckpointVerifier
from finance.audit.closes import Closes
from finance.audit.log import verify_log
from finance.audit.models import (
    compare_manual_entries_with_ledger,
    compare_payments_with_ledger,
    compare_receivables_with_items,
    compare_reserves_with_ledger,
    compare_statements_with_cash_book,
    compare_suspense_with_cases,
    compare_unmatched_with_cases,
)
from finance.audit.records import AuditResult, record_verification
from finance.audit.temporary_replay import NO_MODELS, Scope, live_position, temporary_replay
from finance.audit.transit import LiveTransit
from infra.event_store.feed import feed_position
from infra.event_store.routing import for_shard_of
from infra.postgres.database import Database
from infra.projector.chains import DamagedLogError, Problem
from infra.projector.rebuild import ahead_of_log, checkpoint
from infra.projector.replay import Progress

# These errors mean that a table was dropped or emptied, or that its columns changed.
TAMPERED = (psycopg.ProgrammingError, psycopg.DataError, TypeError, ValueError)

# Each stage's share of the progress shown, in per cent.
_LOG, _REPLAY, _COMPARISON = (0, 20), (20, 85), (85, 100)


async def verify_shards(
    databases: Sequence[Database],
    progress: Progress | None = None,
    checkpoints: Sequence[Checkpoint] = (),
    forged: Sequence[Problem] = (),
) -> AuditResult:
    """Verify every shard. The last two arguments are the results of `authenticate`."""
    closes, transit, results = Closes(), LiveTransit(databases), dict[int, AuditResult]()
    async with databases[0].own_connection() as house:
        # An unreadable table is reported when its shard is verified.
        with suppress(*TAMPERED):
            await closes.read(house)
    # The house book's shard is last, because its result covers the closes of all shards.
    for done, number in enumerate([*range(1, len(databases)), 0]):
        database = databases[number]
        results[number] = await _verify_shard(
            database,
            _share(progress, 100 * done // len(databases), 100 * (done + 1) // len(databases)),
            CheckpointVerifier(checkpoints, partial(_is_in, databases, database)),
            () if number else forged,
            closes,
            transit,
            judges_closes=not number and all(each.ok for each in results.values()),
        )
    return AuditResult(
        sum(each.events for each in results.values()),
        [problem for number in sorted(results) for problem in results[number].problems],
    )


def _is_in(databases: Sequence[Database], database: Database, book: str) -> bool:
    return for_shard_of(book, databases) is database


def _share(progress: Progress | None, start: int, end: int) -> Progress:
    def report(done: int, total: int) -> None:
        if progress:
            progress(start + (end - start) * min(done, total) // max(total, 1), 100)

    return report


async def _verify_shard(
    database: Database,
    progress: Progress,
    verifier: CheckpointVerifier,
    forged: Sequence[Problem],
    closes: Closes,
    transit: LiveTransit,
    *,
    judges_closes: bool,
) -> AuditResult:
    """Verify one shard, and store the result for `last_verification`."""
    stage = partial(_share, progress)
    async with database.own_connection() as connection:
        ((began_at,),) = await (await connection.execute("SELECT now()")).fetchall()
        events, problems, around = 0, list[Problem](), list[Problem]()
        try:
            (events, problems), around = await verify_log(
                connection, verifier, closes, transit, stage(*_LOG)
            )
            # A damaged log cannot be replayed, and its problems come first anyway.
            # A shard that was added and never started has neither events nor read models.
            if not problems and (events or await checkpoint(connection) is not None):
                problems = await _verify_models(
                    database, connection, stage(*_REPLAY), stage(*_COMPARISON)
                )
            if judges_closes and not problems:
                problems = list(closes.problems())
        except (DamagedLogError, *TAMPERED) as error:
            problems = [problem_from(error)]
        result = AuditResult(events, [*problems, *around, *forged])
        with suppress(psycopg.ProgrammingError):
            await record_verification(connection, began_at, result)
        return result


def problem_from(error: Exception) -> Problem:
    if isinstance(error, DamagedLogError):
        return error.problem
    why = str(error).partition("\n")[0]
    return Problem("unreadable_tables", f"The tables are not as Counterfoil made them: {why}.")


async def _verify_models(
    database: Database, connection: AsyncConnection, replaying: Progress, comparing: Progress
) -> list[Problem]:
    projected = await live_position(database)
    if projected is None:
        return [Problem("read_model_differs", NO_MODELS, table="checkpoint")]
    if projected > (position := await feed_position(connection)):
        return [ahead_of_log(projected, position)]
    async with temporary_replay(database, Scope()) as replayed:
        await replayed.replay.run(projected, replaying)
        if replayed.replay.position != projected:
            detail = f"The read models claim to stand at {projected}, where no commit ends."
            return [Problem("read_model_differs", detail, table="checkpoint")]
        await replayed.follow_live()
        problems = [difference.problem for difference in await replayed.differences(comparing)]
        # The live models lag while nothing is serving, so check the rest of the log too.
        await replayed.replay.run(position)
        await replayed.connection.execute("SET enable_seqscan = on")
        for compare in (
            compare_payments_with_ledger,
            compare_receivables_with_items,
            compare_reserves_with_ledger,
            compare_manual_entries_with_ledger,
            compare_suspense_with_cases,
            compare_unmatched_with_cases,
            compare_statements_with_cash_book,
        ):
            problems += await compare(replayed.connection)
        return problems
