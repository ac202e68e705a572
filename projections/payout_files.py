"""Queries that find our payouts and their files by what a bank says of them."""

from typing import Any

from psycopg import AsyncConnection

from domain.payouts.files import TRACE_CYCLE
from projections.payout_queries import select_rows


async def by_reference(connection: AsyncConnection, references: list[str]) -> list[dict[str, Any]]:
    query = "SELECT * FROM payouts WHERE reference = ANY(%s) ORDER BY id"
    return await select_rows(connection, query, references)


async def exported(connection: AsyncConnection, numbers: list[int]) -> list[dict[str, Any]]:
    where = "number = ANY(%s) AND stage = 'exported'"
    query = f"SELECT * FROM payout_batches WHERE {where} ORDER BY number"
    return await select_rows(connection, query, numbers)


async def sharing_traces(connection: AsyncConnection, first: int) -> list[int]:
    """The batches whose trace numbers are those of batch `first`."""
    query = "SELECT generate_series(%s, max(number), %s) AS number FROM payout_batches"
    return [row["number"] for row in await select_rows(connection, query, first, TRACE_CYCLE)]


async def flags(connection: AsyncConnection, book: str) -> dict[str, dict[str, Any]]:
    """A merchant's flagged bank details, by digest."""
    rows = await select_rows(connection, "SELECT * FROM flagged_details WHERE book = %s", book)
    return {row["digest"]: row for row in rows}


async def epoch(connection: AsyncConnection) -> int:
    """It rises with each restore and promotion."""
    (row,) = await select_rows(connection, "SELECT epoch FROM shard")
    return int(row["epoch"])
