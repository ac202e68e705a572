"""Brings a restored copy up to date from its original, which has been stopped permanently.

The missing events and the tables outside the log are copied verbatim, so no kind of event can be
overlooked. The copy ends up in the state that the original would be in after a crash.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from psycopg import AsyncConnection

from domain.core.values import Instant
from domain.merchants.keys import KeyRevoked
from infra.event_store.appending import Appender, cut_log
from infra.event_store.feed import read_feed, select_rows, stream_feed
from infra.event_store.high_water import HighWater, shortfall
from infra.postgres.backups.holding import begin_epoch, next_epoch
from infra.postgres.database import Database
from infra.projector.chains import ChainChecker
from infra.projector.rebuild import drop_schema
from infra.regions.tables import dump_tables, load_tables, set_triggers

# Bank details are merged: an operator may have added some to the copy, and the original may have
# lost some.
_KEEP_BANK_DETAILS = "CREATE TEMPORARY TABLE kept ON COMMIT DROP AS TABLE beneficiaries"
_MERGE_BANK_DETAILS = "INSERT INTO beneficiaries TABLE kept ON CONFLICT DO NOTHING"

_SET_ASIDE = """
INSERT INTO held_events (stream, version, topic, actor, state)
SELECT stream, version, topic, actor, state FROM events WHERE position > %s ORDER BY position
"""
_HEADS = """
SELECT head.* FROM unnest(%s::text[]) AS wanted, LATERAL (
    SELECT * FROM event_log WHERE book_key(stream) = book_key(wanted) AND position + 0 <= %s
    ORDER BY sequence DESC LIMIT 1
) AS head
"""


class Tail(NamedTuple):
    """The part of one shard of the original that can be copied."""

    after: int
    until: int
    problem: str | None
    """Why the copy will still be incomplete, if it will."""


async def catch_up(
    copies: Sequence[Database],
    originals: Sequence[Database],
    marks: Sequence[HighWater | None],
    actor: str,
    now: Instant,
    progress: Callable[[str], None],
) -> list[Tail]:
    """Copy each shard in one transaction. It is safe to repeat."""
    tails = [await _tail(*each, progress) for each in zip(copies, originals, marks, strict=True)]
    own_epoch = await next_epoch(copies) - 1
    epoch = max(own_epoch, await next_epoch(originals))
    has_news = epoch > own_epoch or any(tail.until > tail.after for tail in tails)
    shards = zip(copies, originals, tails, strict=True)
    # Shards with new events go last, so that a repeat after a crash still sees work to do.
    for copy, original, tail in sorted(shards, key=lambda shard: shard[2].until > shard[2].after):
        async with (
            copy.own_connection() as ours,
            original.own_connection() as theirs,
            ours.transaction(),
        ):
            await ours.execute("UPDATE shard SET term = term + 1, holder = 'catching up'")
            await ours.execute("DELETE FROM cuts WHERE epoch = (SELECT epoch FROM shard)")
            if has_news:
                await _set_aside(ours, copy, tail.after)
                await _copy_events(ours, theirs, tail, progress)
            if tail.problem is None:
                await _copy_tables(ours, theirs, copy, original)
            else:
                await _salvage(ours, theirs, tail.until)
                await ours.execute("UPDATE losses SET position = DEFAULT WHERE checked_at IS NULL")
            lossless = tail.problem is None
            await begin_epoch(ours, copy.schema, epoch, actor, now, tail.until, lossless=lossless)
    return tails


async def _tail(
    copy: Database, original: Database, mark: HighWater | None, progress: Callable[[str], None]
) -> Tail:
    async with copy.own_connection() as ours, original.own_connection() as theirs:
        cursor = await ours.execute("SELECT position FROM cuts ORDER BY epoch DESC LIMIT 1")
        ((after,),) = await cursor.fetchall()
        cursor = await theirs.execute("SELECT position FROM shard")
        ((end,),) = await cursor.fetchall()
        if await read_feed(ours, after - 1, after) != await read_feed(theirs, after - 1, after):
            return Tail(after, after, f"its event {after:,} is missing or is not the copy's")
        chains, until, unfinished = ChainChecker(), after, set[str]()
        sound = after
        async for rows in stream_feed(theirs, after, end):
            books = {row.book for row in rows} - chains.last.keys()
            heads = await select_rows(ours, _HEADS, [list(books), after])
            chains.last |= {head.book: head for head in heads}
            for row in rows:
                if row.position != sound + 1 or chains.check(row) is None:
                    return Tail(after, until, f"its event {sound + 1:,} is damaged or missing")
                sound = row.position
                (unfinished.discard if row.ends_commit else unfinished.add)(row.book)
                until = until if unfinished else sound
            progress(f"Checking the original's log: {sound - after:,} of {end - after:,} events")
        if until < end:
            return Tail(after, until, f"its events after {until:,} are missing")
        behind = await shortfall(theirs, mark, in_any_role=True)
    return Tail(after, until, str(behind) if behind else None)


async def _set_aside(connection: AsyncConnection, copy: Database, after: int) -> None:
    """Move the copy's own events aside to make room. It was held, so nobody has seen them."""
    await connection.execute(_SET_ASIDE, [after])
    books = await cut_log(connection, after)
    await connection.execute("UPDATE shard SET position = %s", [after])
    if books:
        await connection.execute("DELETE FROM last_verification")
        await drop_schema(connection, copy.read_schema)


async def _copy_events(
    ours: AsyncConnection, theirs: AsyncConnection, tail: Tail, progress: Callable[[str], None]
) -> None:
    appender = Appender(ours, tail.after)
    async for rows in stream_feed(theirs, tail.after, tail.until):
        for epoch, same in groupby(rows, attrgetter("epoch")):
            cursor = await ours.execute("UPDATE shard SET epoch = %s RETURNING term", [epoch])
            ((term,),) = await cursor.fetchall()
            await appender.append(term, same)
        done = rows[-1].position - tail.after
        progress(f"Copying the original's log: {done:,} of {tail.until - tail.after:,} events")


async def _copy_tables(
    ours: AsyncConnection, theirs: AsyncConnection, copy: Database, original: Database
) -> None:
    """The original's unchecked losses are copied too. The restore no longer counts as a loss."""
    cursor = await ours.execute(
        "SELECT at, (SELECT min(since) FROM losses WHERE checked_at IS NULL), actor"
        " FROM restoration"
    )
    (window,) = await cursor.fetchall()
    (superseded_at,) = await (await theirs.execute("SELECT at FROM restoration")).fetchall()
    await ours.execute(_KEEP_BANK_DETAILS)
    # A dump starts with the last replication batch's number, which an unpaired region has not set.
    await theirs.execute("UPDATE region SET parcel = coalesce(parcel, 0)")
    tables = await set_triggers(ours, copy.schema, at_home=False)
    await load_tables(ours, tables, _lines(original))
    await ours.execute(_MERGE_BANK_DETAILS)
    await ours.execute("DELETE FROM losses WHERE until = %s", superseded_at)
    await ours.execute(
        "INSERT INTO losses (until, since, actor, position) VALUES (%s, %s, %s, NULL)", window
    )


async def _lines(database: Database) -> AsyncIterator[bytes]:
    async for chunk in dump_tables(database):
        for line in chunk.splitlines(keepends=True):
            yield line


async def _salvage(ours: AsyncConnection, theirs: AsyncConnection, after: int) -> None:
    """Take only what is safe from a damaged original: sealed rows and key revocations."""
    rows = await (await theirs.execute("TABLE text_keys")).fetchall()
    await ours.cursor().executemany(
        "INSERT INTO text_keys VALUES (%s, %s) ON CONFLICT DO NOTHING", rows
    )
    rows = await (await theirs.execute("TABLE beneficiaries")).fetchall()
    await ours.cursor().executemany(
        "INSERT INTO beneficiaries VALUES (%s, %s, %s) ON CONFLICT DO NOTHING", rows
    )
    cursor = await theirs.execute(
        "SELECT stream, version, topic, actor FROM events WHERE position > %s AND topic = %s",
        [after, KeyRevoked.topic],
    )
    await ours.cursor().executemany(
        "INSERT INTO held_events (stream, version, topic, actor, state)"
        " VALUES (%s, %s, %s, %s, '{}')",
        await cursor.fetchall(),
    )
