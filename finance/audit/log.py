"""Verifies the event log: hash chains, heads, the feed, snapshots and the database's guards."""

from collections.abc import Iterable
from hashlib import sha256

from psycopg import AsyncConnection

from domain.core.events import Aggregate, Event, Fact, fold
from domain.core.ids import HOUSE
from domain.ledger.journal import EntryPosted
from finance.audit.checkpoints import CheckpointVerifier
from finance.audit.closes import Closes
from finance.audit.records import AuditResult
from finance.audit.transit import LiveTransit
from infra.event_store.feed import read_rows
from infra.event_store.guards import absent_guards
from infra.event_store.mapper import encode
from infra.event_store.packing import claim_key
from infra.event_store.rows import Row
from infra.projector.chains import ChainChecker, Problem, recorded_heads
from infra.projector.replay import Progress

_STEP = 5_000
_BEFORE_ANY_POSITION = -(2**63)
# The claim's key of each event in a range, or NULL if `event_keys` does not lead to the event.
_KEYS = """
SELECT position, (
    SELECT logged.claim_key FROM event_keys
    WHERE stream_key = stream_key(stream, version) AND position = logged.position
      AND claim_key IS NOT DISTINCT FROM nullif(logged.claim_key, '') LIMIT 1
) FROM event_log AS logged WHERE position BETWEEN %s AND %s
"""
# Keys between the end that was read and the present one belong to events that came meanwhile.
_KEY_COUNT = """
SELECT count(*) FROM event_keys WHERE position <= %s OR position > (SELECT max(position) FROM shard)
"""
_WRONG_SAMPLE = """
SELECT min(number) FROM event_samples
WHERE checksum IS DISTINCT FROM sample_checksum(topic, content)
"""


class _Snapshots:
    """Checks snapshots against their events. A wrong snapshot could let a merchant overdraw."""

    def __init__(self, stored: Iterable[tuple[str, int, str, bytes]]) -> None:
        self._unproven = {stream: tuple(rest) for stream, *rest in stored}
        self._folded: dict[str, Aggregate] = {}

    def see(self, row: Row, event: Event) -> None:
        if (stored := self._unproven.get(row.stream)) is None:
            return
        try:
            aggregate = fold(self._folded.get(row.stream), Fact(row.stream, row.version, event))
            self._folded[row.stream] = aggregate
            if row.version == stored[0]:
                snapshot = aggregate.state.snapshot()
                if stored[1:] == (snapshot.topic, sha256(encode(snapshot)).digest()):
                    del self._unproven[row.stream], self._folded[row.stream]
        except Exception:
            # The snapshot stays unverified if its stream cannot be replayed or has no snapshot
            # type.
            return

    def problems(self) -> list[Problem]:
        detail = "The snapshot of {} is not what the log gives. Delete it, and restart the service."
        return [
            Problem("wrong_snapshot", detail.format(stream), table="snapshots")
            for stream in self._unproven
        ]


async def verify_log(
    connection: AsyncConnection,
    verifier: CheckpointVerifier,
    closes: Closes,
    transit: LiveTransit,
    progress: Progress,
) -> tuple[AuditResult, list[Problem]]:
    """Return the result for the events, and any other problems found.

    Only the log's end is read in a database snapshot, because earlier events never change.
    """
    async with connection.transaction():
        await connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        position, heads = await recorded_heads(connection)
        cursor = await connection.execute("SELECT coalesce(max(position), 0) FROM events")
        ((end,),) = await cursor.fetchall()
        query = "SELECT stream, version, topic, sha256(state) FROM snapshots"
        snapshots = _Snapshots(await (await connection.execute(query)).fetchall())

    chains = ChainChecker()
    events, after = 0, _BEFORE_ANY_POSITION
    gap = wrong_term = wrong_key = None
    unpaired: list[Problem] = []
    while rows := [row for row in await read_rows(connection, after, _STEP) if row.position <= end]:
        entries = []
        for row in rows:
            if event := chains.check(row):
                verifier.see(row)
                snapshots.see(row, event)
            if type(event) is EntryPosted:
                entries.append(event)
                if closes:
                    closes.book(row.book, row.sequence, event)
        unpaired += await transit.check(entries)
        gap = gap or feed_gap(events, rows)
        wrong_term = wrong_term or await _wrong_term(connection, after, rows[-1].position)
        wrong_key = wrong_key or await check_keys(connection, rows)
        events, after = events + len(rows), rows[-1].position
        progress(events, position)

    chains.compare_heads(heads)
    if not events and verifier.holds(HOUSE):
        gap = Problem("broken_feed", "The log is empty, without even the house book.")
    elif not gap and events != position:
        gap = Problem("broken_feed", f"The feed should end at {position}, but ends at {events}.")
    problems = [*chains.problems.values(), *verifier.problems(chains), *filter(None, [gap])]
    wrong_key = None if gap else wrong_key or await _surplus_keys(connection, events)
    stored = [wrong_term, wrong_key, await _wrong_sample(connection)]
    around = [*filter(None, stored), *snapshots.problems(), *unpaired]
    around = [] if chains.problems else around
    return AuditResult(events, problems), around + await missing_guards(connection)


def feed_gap(after: int, rows: list[Row]) -> Problem | None:
    for due, row in enumerate(rows, after + 1):
        if row.position != due:
            detail = (
                f"The feed has position {row.position} where {due} is due, "
                f"at event {row.sequence} of {row.book}."
            )
            return Problem("broken_feed", detail)
    return None


async def _wrong_term(connection: AsyncConnection, after: int, last: int) -> Problem | None:
    """Terms are not hashed, but fencing guarantees that they never decrease."""
    cursor = await connection.execute(
        """
        SELECT book, sequence FROM (
            SELECT position, book, sequence, term, lag(term, 1, 1::bigint) OVER (ORDER BY position)
            FROM events WHERE position BETWEEN %s AND %s
        ) AS terms
        WHERE (term BETWEEN lag AND (SELECT max(term) FROM shard)) IS NOT TRUE
        ORDER BY position LIMIT 1
        """,
        [after, last],
    )
    if (row := await cursor.fetchone()) is None:
        return None
    book, sequence = row
    detail = f"Event {sequence} of {book}, or the one before it, has a lease term out of order."
    return Problem("wrong_term", detail, book, sequence)


async def check_keys(connection: AsyncConnection, rows: list[Row]) -> Problem | None:
    """Without its keys, an event would be left out of its aggregate, or could happen again."""
    if not rows:
        return None
    cursor = await connection.execute(_KEYS, [rows[0].position, rows[-1].position], binary=True)
    keys: dict[int, bytes | None] = dict(await cursor.fetchall())
    for row in rows:
        if keys.get(row.position) != claim_key(row.claim):
            detail = f"Event {row.sequence} of {row.book} has wrong keys, or none."
            return Problem("wrong_key", detail, row.book, row.sequence, "event_keys")
    return None


async def _surplus_keys(connection: AsyncConnection, events: int) -> Problem | None:
    ((keys,),) = await (await connection.execute(_KEY_COUNT, [events])).fetchall()
    detail = f"The table event_keys has {keys:,} rows for {events:,} events."
    return Problem("wrong_key", detail, table="event_keys") if keys != events else None


async def _wrong_sample(connection: AsyncConnection) -> Problem | None:
    ((number,),) = await (await connection.execute(_WRONG_SAMPLE)).fetchall()
    detail = f"Sample {number}, against which events are compressed, has been changed."
    return None if number is None else Problem("wrong_sample", detail, table="event_samples")


async def missing_guards(connection: AsyncConnection) -> list[Problem]:
    detail = "The guard {} on the events is dropped or disabled."
    return [
        Problem("guard_removed", detail.format(name), table="events")
        for name in await absent_guards(connection)
    ]
