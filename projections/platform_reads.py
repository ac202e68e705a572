"""What a platform key reads of all the merchants in one shard.

They use no index of their own, which every payment would have to keep up. Events are found through
the log's positions, and payments through each merchant's newest.
"""

from typing import Any, NamedTuple

from psycopg import AsyncConnection
from psycopg.rows import dict_row

from domain.core.refusals import invalid
from projections.paging import Page, PageRequest, cursor_values
from projections.payment_queries import PaymentFilter, alternatives_of, with_documents
from projections.stored_documents import COLUMNS

PAYMENT_ORDER = ("created_at", "number", "sequence")

_POSITIONS_AT_ONCE = 100_000
_CHECK_VALUES = 4096

_PAYMENTS = f"""
SELECT latest.* FROM merchants AS m, LATERAL (
    SELECT m.number, sequence, book, {COLUMNS} FROM payments
    WHERE book = m.id AND {{where}} ORDER BY created_at DESC, sequence DESC LIMIT %s
) AS latest ORDER BY created_at DESC, number DESC, sequence DESC LIMIT %s
"""
_EVENTS = """
SELECT position, n.* FROM events AS e, LATERAL (
    SELECT * FROM notices WHERE book = e.book AND sequence = e.sequence LIMIT 1
) AS n
WHERE position > %(low)s AND position <= %(high)s
  AND e.recorded_at BETWEEN coalesce(%(since)s::bigint, 0) AND coalesce(%(until)s, e.recorded_at)
ORDER BY position {direction} LIMIT %(limit)s
"""


class Stretch(NamedTuple):
    """The next rows of one shard's log, each with its `position` and `recorded_at`."""

    rows: list[dict[str, Any]]
    reached: int
    """Where to go on once all of them have been taken."""


async def payments(connection: AsyncConnection, page: PageRequest, wanted: PaymentFilter) -> Page:
    """At least this shard's page, in any order, for `merged_page`."""
    bounds = {"created_at >= %s": page.since, "created_at <= %s": page.until}
    rows = []
    for conditions in alternatives_of(wanted):
        given = {sql: x for sql, x in (conditions | bounds).items() if x is not None}
        where, values = ["true", *given], list(given.values())
        if page.cursor is not None:
            before = cursor_values(page.cursor, len(PAYMENT_ORDER))
            where.append("created_at <= %s AND (created_at, m.number, sequence) < (%s, %s, %s)")
            values += [before[0], *before]
        cursor = await connection.cursor(row_factory=dict_row).execute(
            _PAYMENTS.format(where=" AND ".join(where)), [*values, *[page.limit] * 2], prepare=False
        )
        rows += await cursor.fetchall()
    return Page(with_documents(rows), None)


async def events_before(connection: AsyncConnection, high: int, page: PageRequest) -> Stretch:
    """Newest first, from the position `high` down."""
    high = min(high, await _projected(connection))
    low = max(0, high - _POSITIONS_AT_ONCE)
    rows = await _events(connection, low, high, "DESC", page)
    return Stretch(rows, rows[-1]["position"] - 1 if len(rows) == page.limit else low)


async def events_after(connection: AsyncConnection, low: int, page: PageRequest) -> Stretch:
    """Positions commit in order, so a reader that goes forward misses none."""
    high = max(low, min(low + _POSITIONS_AT_ONCE, await _projected(connection)))
    rows = await _events(connection, low, high, "ASC", page)
    return Stretch(rows, rows[-1]["position"] if len(rows) == page.limit else high)


async def bookmark(connection: AsyncConnection, position: int) -> int:
    """A position with a few bits of its event's hash. After a loss, another event may be there."""
    cursor = await connection.execute("SELECT hash FROM events WHERE position = %s", [position])
    row = await cursor.fetchone()
    check = int.from_bytes(row[0]) % (_CHECK_VALUES - 1) + 1 if row else 0
    return position * _CHECK_VALUES + check


async def position_of(connection: AsyncConnection, mark: int) -> int:
    if mark != await bookmark(connection, mark // _CHECK_VALUES):
        detail = "after: is not in the log. Go on from an earlier `next_after`, or `start`."
        raise invalid("unknown_event", detail, "after")
    return mark // _CHECK_VALUES


async def _projected(connection: AsyncConnection) -> int:
    cursor = await connection.execute("SELECT max(position) FROM checkpoint")
    ((position,),) = await cursor.fetchall()
    return int(position)


async def _events(
    connection: AsyncConnection, low: int, high: int, direction: str, page: PageRequest
) -> list[dict[str, Any]]:
    cursor = await connection.cursor(row_factory=dict_row).execute(
        _EVENTS.format(direction=direction), page._asdict() | {"low": low, "high": high}
    )
    return await cursor.fetchall()
