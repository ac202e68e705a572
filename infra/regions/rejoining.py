"""A replaced home becomes the standby. What it wrote past the cut is kept aside, never merged."""

import asyncio
from collections import defaultdict
from typing import Any

import orjson
from psycopg import sql

from domain.losses import LostWrite
from infra.database import Database
from infra.log.feed import stream_feed
from infra.migrations import migrate
from infra.reading.rebuild import drop_schema
from infra.regions.link import Link
from infra.regions.peer import BULK_SECONDS
from infra.regions.promotion import one_at_a_time
from infra.regions.standing import NEW_TERM, Standing, depose, standing_of
from orchestration.books import UnavailableError

_AT_ONCE = 100
_WEBHOOKS_AT_ONCE = 20

Tail = dict[str, Any]


async def rejoin(link: Link) -> None:
    """Does nothing unless this shard has been replaced as the home."""
    database = link.database
    async with one_at_a_time(link):
        if (await standing_of(database)).role == "home":
            await depose(database, (await link.peer.state()).shards[link.number].promised)
        own = await standing_of(database)
        if own.role != "deposed":
            return
        async with database.pooled(None) as connection:
            # Only a home erases shoppers' details, and these would never have one again.
            await connection.execute("DELETE FROM fraud_checks")
        cut = await link.peer.call("cut", shard=link.number, epoch=own.epoch)
        if cut is None:
            raise UnavailableError("The other region's promotion is not finished.")
        position, lossless = cut
        if lossless and position == own.position:
            await _stand_by_in_place(database)
            return
        await _report_tail(link, own, position, lossless)
        if not lossless and link.number == 0:
            await _hand_over_webhooks(link)
        await _set_aside(link, own, position, lossless)


async def tails(database: Database) -> list[Tail]:
    """What this shard has ever kept aside."""
    async with database.pooled() as connection:
        cursor = await connection.execute(
            "SELECT obj_description(oid, 'pg_namespace') FROM pg_namespace"
            " WHERE nspname ^@ %s ORDER BY oid",
            [f"{database.schema}_epoch_"],
        )
        return [orjson.loads(text) for (text,) in await cursor.fetchall() if text]


async def _stand_by_in_place(database: Database) -> None:
    async with database.pooled() as connection, connection.transaction():
        await connection.execute(
            f"UPDATE shard SET role = 'standby', {NEW_TERM};"
            "UPDATE region SET epoch = 0, parcel = NULL, longest_lease = 0;"
            "DELETE FROM changes; DELETE FROM parcels"
        )


async def _report_tail(link: Link, own: Standing, cut: int, lossless: bool) -> None:
    """One case for each payment or other object, with exactly which of its events are void."""
    found: dict[str, list[tuple[int, str]]] = defaultdict(list)
    async with link.database.own_connection() as connection:
        async for rows in stream_feed(connection, cut, own.position):
            for row in rows:
                found[row.stream.partition("-")[0]].append((row.position, row.topic))
    writes = [
        LostWrite(subject, len(events), events[0][0], events[-1][0], events[-1][1])
        for subject, events in found.items()
    ]
    for start in range(0, len(writes), _AT_ONCE):
        await link.peer.call(
            "tail",
            BULK_SECONDS,
            epoch=own.epoch,
            kept_in=f"{link.name}'s schema {_aside(link, own)}",
            released=not lossless,
            writes=writes[start : start + _AT_ONCE],
        )


async def _hand_over_webhooks(link: Link) -> None:
    """They are the providers' word, not ours, and no provider will send them again."""
    since = await link.peer.call("lost_since")
    async with (
        link.database.own_connection() as connection,
        connection.transaction(),
        connection.cursor("letters") as cursor,
    ):
        await cursor.execute(
            "SELECT provider, id, type, subject, payload FROM inbox"
            " JOIN inbox_payloads USING (number) WHERE received_at >= %s ORDER BY number",
            [since],
        )
        while letters := await cursor.fetchmany(_WEBHOOKS_AT_ONCE):
            await link.peer.call("webhooks", BULK_SECONDS, letters=letters)


def _aside(link: Link, own: Standing) -> str:
    return f"{link.database.schema}_epoch_{own.epoch}"


async def _set_aside(link: Link, own: Standing, cut: int, lossless: bool) -> None:
    database, aside = link.database, _aside(link, own)
    tail = {
        "shard": link.number,
        "epoch": own.epoch,
        "after_position": cut,
        "events": max(own.position - cut, 0),
        "may_have_been_acknowledged": not lossless,
        "schema": aside,
    }
    async with database.own_connection() as connection:
        await drop_schema(connection, database.read_schema)
        await connection.execute("TRUNCATE changes, parcels")
        # Two statements in one message are one transaction.
        await connection.execute(
            sql.SQL("ALTER SCHEMA {0} RENAME TO {1}; COMMENT ON SCHEMA {1} IS {2}").format(
                sql.Identifier(database.schema), sql.Identifier(aside), orjson.dumps(tail).decode()
            )
        )
    while True:
        try:
            return await migrate(database)
        except UnavailableError:
            await asyncio.sleep(1)
