"""Verifying a whole shard, as of one moment, while it goes on taking payments."""

from collections.abc import Callable

from psycopg import AsyncConnection, IsolationLevel

from domain.events import Aggregate, BrokenInvariantError, Fact, fold
from infra.database import Database
from infra.log.feed import feed_position, stream_feed
from infra.log.mapper import encode
from infra.log.rows import Head
from infra.reading.rebuild import Progress, checkpoint
from reconciliation.audit import models
from reconciliation.audit.chains import ChainChecker
from reconciliation.audit.problems import Problem, Verdict


async def verify_shard(database: Database, progress: Progress) -> Verdict:
    async with database.own_connection() as connection:
        # Waits out a rebuild, whose swap would take the tables from under this snapshot.
        lock = "SELECT pg_advisory_lock_shared(hashtext(%s))"
        await connection.execute(lock, [f"{database.schema}_rebuild"])
        await connection.set_isolation_level(IsolationLevel.REPEATABLE_READ)
        async with connection.transaction(force_rollback=True):
            position, projected = await feed_position(connection), await checkpoint(connection)
            total = 2 * position
            events, problems = await _verify_log(connection, position, lambda n: progress(n, total))
            # A damaged log cannot be replayed, and its problems come first anyway.
            if not problems:
                problems = await _verify_models(
                    database,
                    connection,
                    position,
                    projected,
                    lambda done, _: progress(position + done, total),
                )
            return Verdict(events, problems + await _verify_guards(connection))


async def _verify_log(
    connection: AsyncConnection, position: int, progress: Callable[[int], None]
) -> tuple[int, list[Problem]]:
    cursor = await connection.execute("SELECT stream, version, state FROM snapshots")
    snapshots = {stream: (version, state) for stream, version, state in await cursor.fetchall()}
    cursor = await connection.execute("SELECT min(position), max(position) FROM events")
    ((first, last),) = await cursor.fetchall()

    chains, events = ChainChecker(), 0
    folded: dict[str, Aggregate] = {}
    problems = []
    if (first or 1, last or 0) != (1, position):
        detail = f"The feed should run from 1 to {position}, but runs from {first} to {last}."
        problems.append(Problem("broken_feed", detail))
    async for rows in stream_feed(connection, 0, position):
        for row in rows:
            event = chains.check(row)
            if event is None or row.stream not in snapshots:
                continue
            balance = fold(folded.get(row.stream), Fact(row.stream, row.version, event))
            folded[row.stream] = balance
            version, state = snapshots[row.stream]
            if version == row.version and encode(balance.state.snapshot()) == state:
                del snapshots[row.stream]
        events += len(rows)
        progress(events)

    cursor = await connection.execute("SELECT book, sequence, recorded_at, hash FROM books")
    chains.compare_heads({book: Head(*head) for book, *head in await cursor.fetchall()})
    if chains.problems:
        return events, [*chains.problems.values(), *problems]
    if events != position and not problems:
        problems.append(Problem("broken_feed", f"{position - events} positions hold no event."))
    problems += [
        Problem("wrong_snapshot", f"The snapshot of {stream} is not what the log gives. Delete it.")
        for stream in snapshots
    ]
    return events, problems


async def _verify_models(
    database: Database,
    connection: AsyncConnection,
    position: int,
    projected: int | None,
    progress: Progress,
) -> list[Problem]:
    if projected is None or projected > position:
        detail = "The read models are missing, or not this release's. Run `counterfoil replay`."
        return [Problem("read_model_differs", detail)]
    try:
        await models.replay_aside(database, connection, projected, progress)
    except BrokenInvariantError as error:
        return [Problem("unreplayable_log", f"The log cannot be replayed: {error}.")]
    problems = await models.compare_with_replay(database, connection)
    return problems + await models.compare_payments_with_ledger(connection)


async def _verify_guards(connection: AsyncConnection) -> list[Problem]:
    cursor = await connection.execute(
        "SELECT tgname FROM pg_trigger WHERE tgrelid = 'events'::regclass AND tgenabled <> 'D'"
    )
    present = {name for (name,) in await cursor.fetchall()}
    return [
        Problem("guard_removed", f"The trigger {name} on the events is dropped or disabled.")
        for name in sorted({"append_only", "fence"} - present)
    ]
