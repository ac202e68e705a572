"""Closed periods, with their frozen trial balances and each book's cut-off."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from psycopg import AsyncConnection, sql
from psycopg.rows import dict_row

from domain.core.values import Instant, rfc3339
from domain.ledger.periods import BalancesFrozen, BooksCut, Close, PeriodClosed
from projections.keys import key_of, keys_named_by
from projections.model import Batch, ReadModel, insert

_SCHEMA = """
CREATE TABLE closes (
    number    bigint PRIMARY KEY,
    ends_at   bigint NOT NULL,
    open_from bigint NOT NULL,
    closed_at bigint NOT NULL,
    period    text NOT NULL UNIQUE,
    last_day  text NOT NULL,
    time_zone text NOT NULL,
    closed_by text NOT NULL
);

-- A book's entries up to `sequence`, and past its cut before, are booked no earlier than `floor`.
CREATE TABLE book_cuts (
    sequence bigint NOT NULL,
    floor    bigint NOT NULL,
    book     text COLLATE "C" NOT NULL,
    PRIMARY KEY (book, sequence)
);

CREATE TABLE frozen_balances (
    number   bigint NOT NULL,
    account  text COLLATE "C" NOT NULL,
    currency text COLLATE "C" NOT NULL,
    amount   numeric NOT NULL,
    PRIMARY KEY (number, account, currency)
);
"""


async def _project(batch: Batch) -> None:
    closes = {stream: close.closed for stream, close in batch.changed(Close).items()}
    closed = [
        e.event.model_dump(exclude={"by"}) | {"closed_by": e.event.by, "closed_at": e.recorded_at}
        for e in batch.events(PeriodClosed)
    ]
    await insert(batch, "closes", closed)
    cuts = [
        {"book": book, "sequence": sequence, "floor": closes[logged.stream].open_from}
        for logged in batch.events(BooksCut)
        for book, sequence in logged.event.cuts
    ]
    await insert(batch, "book_cuts", cuts)
    balances = [
        balance._asdict() | {"number": closes[logged.stream].number, "amount": str(balance.amount)}
        for logged in batch.events(BalancesFrozen)
        for balance in logged.event.balances
    ]
    await insert(batch, "frozen_balances", balances)


MODEL = ReadModel(_SCHEMA, _project)


async def closes(connection: AsyncConnection) -> list[PeriodClosed]:
    """Every close, oldest first."""
    cursor = await connection.cursor(row_factory=dict_row).execute(
        "SELECT number, period, last_day, time_zone, ends_at, open_from, closed_by AS by"
        " FROM closes ORDER BY number"
    )
    return [PeriodClosed(**row) for row in await cursor.fetchall()]


async def frozen_balances(connection: AsyncConnection, number: int) -> dict[tuple[str, str], int]:
    cursor = await connection.execute(
        "SELECT account, currency, amount FROM frozen_balances WHERE number = %s"
        " ORDER BY account, currency",
        [number],
    )
    return {(account, currency): int(total) for account, currency, total in await cursor.fetchall()}


async def copy_closes(
    house: AsyncConnection, other: AsyncConnection, first_book: str, last_book: str
) -> None:
    """Copies the closes from the house book's shard to another, for the journal's queries.

    The copies are temporary tables that hide that shard's own empty ones until its transaction
    ends.
    """
    wanted = {
        "closes": sql.SQL("true"),
        "book_cuts": sql.SQL("book BETWEEN {} AND {}").format(first_book, last_book),
    }
    for name, where in wanted.items():
        table = sql.Identifier(name)
        create = sql.SQL("CREATE TEMPORARY TABLE {0} (LIKE {0} INCLUDING INDEXES) ON COMMIT DROP")
        await other.execute(create.format(table))
        out = sql.SQL("COPY (SELECT * FROM {} WHERE {}) TO STDOUT").format(table, where)
        async with (
            house.cursor().copy(out) as source,
            other.cursor().copy(sql.SQL("COPY {} FROM STDIN").format(table)) as target,
        ):
            async for data in source:
                await target.write(data)


class Blocker(NamedTuple):
    """Something unfinished that prevents a period from being closed."""

    kind: str
    id: str
    payment_id: str | None
    detail: str
    since: str


UNDER_WAY = "transfer_under_way"

_BLOCKERS = f"""
WITH doubts AS (
    SELECT * FROM attempts WHERE status = 'unknown' AND created_at < %(ends_at)s
    UNION ALL
    -- No index holds what is sent, but each such attempt has work due.
    SELECT a.* FROM (SELECT DISTINCT payment_id FROM due_work) AS due, LATERAL (
        SELECT * FROM attempts WHERE payment_key = {key_of("due.payment_id")} OFFSET 0
    ) AS a WHERE status = 'sent' AND created_at < %(ends_at)s
)
SELECT kind, id, payment_id, detail, since, count(*) OVER () FROM (
    SELECT 'unknown_attempt' AS kind, id, payment_id, created_at AS since,
           format('%%s has not said if this %%s request succeeded.', provider, action) AS detail
    FROM doubts
    UNION ALL
    SELECT 'unexplained_case', id, payment_id, opened_at, summary
    FROM cases WHERE is_open AND NOT explained AND NOT EXISTS (
        SELECT FROM unnest(%(later)s::text[]) AS later WHERE later = payment_id
    )
    UNION ALL
    SELECT '{UNDER_WAY}', source_id, NULL, effective_at,
           format('Its money has yet to arrive in shard %%s.', to_shard)
    FROM due_deliveries WHERE effective_at < %(ends_at)s
) AS found ORDER BY since, id LIMIT %(limit)s
"""


async def blockers(
    shards: Sequence[AsyncConnection], ends_at: Instant, limit: int
) -> tuple[list[Blocker], int]:
    """Returns the oldest items that block closing up to `ends_at`, and their total count.

    A case is usually opened after the day that it concerns, so it blocks whenever it was opened,
    unless it concerns a later payment. That payment may be in a different shard from the case.
    """
    in_cases = await _ids(
        shards, "SELECT payment_id FROM cases WHERE is_open AND NOT explained AND payment_id > ''"
    )
    query = "SELECT id FROM payments WHERE payment_key = ANY(%s::uuid[]) AND created_at + 0 >= %s"
    later = await _ids(shards, query, keys_named_by(in_cases), ends_at)
    values = {"ends_at": ends_at, "later": later, "limit": limit}
    found, count = [], 0
    for shard in shards:
        rows = await (await shard.execute(_BLOCKERS, values)).fetchall()
        found += [Blocker._make((*row[:4], rfc3339(row[4]))) for row in rows]
        count += rows[0][-1] if rows else 0
    return sorted(found, key=attrgetter("since"))[:limit], count


async def _ids(shards: Sequence[AsyncConnection], query: str, *values: object) -> list[str]:
    cursors = [await shard.execute(query, values) for shard in shards]
    return [found for cursor in cursors for (found,) in await cursor.fetchall()]
