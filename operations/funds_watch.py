"""Repeats the proof of funds, and keeps its shortfalls for the metrics and the console."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from psycopg import AsyncConnection

from finance.proof_of_funds import proof_at
from finance.reports.snapshot import LedgerSnapshot
from infra.postgres.database import Database
from projections.journal import END_OF_TIME

_Snapshots = Callable[[], AbstractAsyncContextManager[LedgerSnapshot]]

_INTERVAL_SECONDS = 60
# With very many merchants, it pauses for this many times as long as it has worked.
_PAUSE = 50


async def shortfalls(connection: AsyncConnection) -> dict[str, int]:
    """By currency, in minor units. A currency that is covered has zero."""
    cursor = await connection.execute("SELECT currency, amount FROM funds_shortfalls ORDER BY 1")
    return {currency: int(amount) for currency, amount in await cursor.fetchall()}


async def check_funds(open_snapshot: _Snapshots, database: Database) -> None:
    async with open_snapshot() as snapshot:
        proof = await proof_at(snapshot, END_OF_TIME)
    found = {each.currency: each.shortfall for each in proof.funds}
    if found != await database.query(shortfalls):
        async with database.pooled() as connection, connection.transaction():
            await connection.execute("DELETE FROM funds_shortfalls")
            await connection.execute(
                "INSERT INTO funds_shortfalls SELECT * FROM unnest(%s::text[], %s::numeric[])",
                [list(found), list(found.values())],
            )


async def watch_funds(open_snapshot: _Snapshots, database: Database) -> None:
    loop = asyncio.get_running_loop()
    while True:
        began = loop.time()
        await check_funds(open_snapshot, database)
        await asyncio.sleep(min(15 * 60, max(_INTERVAL_SECONDS, _PAUSE * (loop.time() - began))))
