"""Queries on bank statements and the cash book.

Statements are in the house book's shard. Every shard has a part of `cash_book`, and no item is in
two of them, so the shards' results are simply put together.
"""

from collections.abc import Collection, Mapping, Sequence
from datetime import date, timedelta
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import orjson
from psycopg import AsyncConnection

from domain.bank.accounts import CashAccount, CutOver, Gap
from domain.bank.cash_book import RETURN, Match
from domain.bank.chain import Chain, Day, Link, follow
from domain.bank.entries import NamedPayout
from domain.bank.matching import Item
from domain.bank.notifications import Explanation
from domain.core.values import Instant, to_datetime
from domain.ledger.chart import Account, provider_settled
from projections.journal import END_OF_TIME
from projections.settlement_files import Size

CutOvers = Mapping[tuple[Account, str], Instant]
"""For an account and currency, the time before which its opening balance covers its items."""

_EACH = "json_array_elements_text(%(names)s::json) AS wanted (name)"

# What `onboard balances` gave `bank` is replaced by the accounts' opening balances, whatever its
# date. An item that a statement has confirmed was not in the opening balance after all.
_ITEMS = """
SELECT item, account, currency, coalesce(sum(amount) FILTER (WHERE effective_at < %(until)s), 0)
           AS amount,
       min(effective_at) AS since,
       coalesce(sum(amount) <> 0 AND (min(effective_at) < covered OR starts_with(item, 'opn_')
                                      AND covered IS NOT NULL), false) AS is_earlier
FROM cash_book LEFT JOIN unnest(%(accounts)s::text[], %(currencies)s::text[], %(covered)s::bigint[])
    AS cut_over (account, currency, covered) USING (account, currency)
WHERE {which} GROUP BY item, account, currency, covered
"""
_NOT_PAYOUTS = "(item < 'pyo_' OR item >= 'pyp')"
_WITHOUT_A_LINE = """payouts = 0 AND starts_with(batch, 'po_') AND NOT EXISTS (
    SELECT FROM provider_payouts AS p JOIN settlement_lines AS line USING (id)
    WHERE p.provider = b.provider AND reference = b.batch AND line.state <> 'reversed')"""


def _day(at: Instant, zone: str) -> str:
    return str(to_datetime(at).astimezone(ZoneInfo(zone)).date())


async def _rows(connection: AsyncConnection, query: str, **values: Any) -> list[Any]:
    return await (await connection.execute(query, values)).fetchall()


def _names(names: Collection[str]) -> str:
    return orjson.dumps(list(names)).decode()


def _bounds(cut_overs: CutOvers, until: Instant = END_OF_TIME) -> dict[str, Any]:
    return {
        "accounts": [account for account, _ in cut_overs],
        "currencies": [currency for _, currency in cut_overs],
        "covered": list(cut_overs.values()),
        "until": until,
    }


async def links(connection: AsyncConnection, account: str) -> list[Link]:
    """An account's statements, by day and then in the order received. See `chain.follow`."""
    query = """
        SELECT statement_id, file_id, d.format, label, has_balances, apart, stated, claimed, net,
               status, effective_at
        FROM statement_days AS d JOIN settlement_files AS f ON f.id = file_id
        WHERE account = %(account)s ORDER BY day, d.position"""
    found = map(Link._make, await _rows(connection, query, account=account))
    return [x._replace(apart=tuple(x.apart), day=Day(*x.day), net=int(x.net)) for x in found]


async def balances(
    connection: AsyncConnection, account: str, cut_over: date | None, opening: int | None
) -> Chain:
    """The bank's balance after each day that has a statement, given the account's settings."""
    return follow(await links(connection, account), str(cut_over) if cut_over else None, opening)


async def has_stated(
    connection: AsyncConnection, account: str, day: date, ends_at: Instant
) -> bool:
    """Whether the statements reach the end of that day.

    A day's only statement may come on its evening. If the bank has lately sent several a day, one
    counts only if it came after the day had ended.
    """
    query = """
        WITH recent AS (
            SELECT day, received_at FROM statement_days JOIN settlement_files AS f ON f.id = file_id
            WHERE account = %(account)s AND day >= %(since)s AND status = 'imported')
        SELECT 1 FROM recent WHERE day > %(day)s OR (day = %(day)s AND (
            received_at >= %(ends_at)s
            OR (SELECT count(*) = count(DISTINCT day) FROM recent))) LIMIT 1"""
    values = {"day": str(day), "since": str(day - timedelta(30)), "ends_at": ends_at}
    return bool(await _rows(connection, query, account=account, **values))


async def cash_accounts(connection: AsyncConnection) -> list[CashAccount]:
    rows = await _rows(connection, "SELECT * FROM cash_accounts ORDER BY account, currency")
    return [
        CashAccount(key, name, code, cut and CutOver(**cut), {d: Gap(*x) for d, x in gaps.items()})
        for key, name, code, cut, gaps in rows
    ]


def cut_overs_of(accounts: Sequence[CashAccount]) -> CutOvers:
    return {
        (each.account, each.currency): each.cut_over.starts_at
        for each in accounts
        if each.cut_over and each.cut_over.covers_earlier
    }


async def _items(connection: AsyncConnection, query: str, zone: str, **values: Any) -> list[Item]:
    rows = await _rows(
        connection,
        f"""SELECT item, account, currency, amount, since, provider, reference, due_on, is_earlier
            FROM ({query}) AS items LEFT JOIN provider_payouts ON id = item
            WHERE amount <> 0 ORDER BY since, item, account, currency""",
        **values,
    )
    return [
        Item(key, name, code, int(n), since, _day(since, zone), *more)
        for key, name, code, n, since, *more in rows
    ]


async def outstanding(
    connection: AsyncConnection, cut_overs: CutOvers, zone: str, until: Instant = END_OF_TIME
) -> list[Item]:
    """What the cash book had before `until`, and no statement had shown by then, oldest first.

    A positive item is on its way in, and a negative one on its way out.
    """
    query = f"SELECT * FROM ({_ITEMS.format(which='true')}) AS items WHERE NOT is_earlier"
    return await _items(connection, query, zone, **_bounds(cut_overs, until))


async def open_items(connection: AsyncConnection, cut_overs: CutOvers, zone: str) -> list[Item]:
    """The items that no statement has shown, earlier ones too, apart from our own payouts."""
    return await _items(connection, _ITEMS.format(which=_NOT_PAYOUTS), zone, **_bounds(cut_overs))


async def unreceived_batches(connection: AsyncConnection, zone: str) -> list[Item]:
    """The provider payouts that reports name without a line, and that no statement has shown."""
    query = f"""
        SELECT id, currency, remainder, touched_at, provider, batch, payout_date::text
        FROM settlement_batches AS b WHERE {_WITHOUT_A_LINE} AND remainder <> 0
          AND NOT EXISTS (SELECT FROM received_batches WHERE id = b.id AND amount IS NOT NULL)
        ORDER BY touched_at, id"""
    return [
        Item(key, provider_settled(name), code, int(n), at, due or _day(at, zone), name, batch, due)
        for key, code, n, at, name, batch, due in await _rows(connection, query)
    ]


async def provider_payouts_called(connection: AsyncConnection, reference: str) -> list[str]:
    """The items that a provider's id of a payout can mean."""
    query = """SELECT id FROM provider_payouts WHERE reference = %(reference)s UNION ALL
        SELECT id FROM received_batches JOIN settlement_batches USING (id)
        WHERE batch = %(reference)s"""
    return [key for (key,) in await _rows(connection, query, reference=reference)]


async def changed_batches(connection: AsyncConnection) -> list[Match]:
    """Those that a statement has shown, and that have had their line or another sum since."""
    query = f"""SELECT id, amount, account FROM received_batches JOIN settlement_batches AS b
        USING (id) WHERE amount <> remainder OR amount IS NOT NULL AND NOT ({_WITHOUT_A_LINE})
        ORDER BY id"""
    return [Match(*row) for row in await _rows(connection, query)]


async def earlier_totals(
    connection: AsyncConnection, cut_overs: CutOvers
) -> list[tuple[Account, str, int]]:
    """The sum of the items that each opening balance is taken to include."""
    query = f"""SELECT account, currency, sum(amount) FROM ({_ITEMS.format(which="true")}) AS items
        WHERE is_earlier GROUP BY 1, 2"""
    rows = await _rows(connection, query, **_bounds(cut_overs))
    return [(account, currency, int(total)) for account, currency, total in rows]


async def overturned_payouts(connection: AsyncConnection) -> list[Match]:
    """The debits and returns that a statement has shown, and whose outcome was changed since."""
    query = f"""SELECT item, -sum(amount) FROM cash_book WHERE NOT {_NOT_PAYOUTS} GROUP BY item
        HAVING sum(amount) <> 0 AND (sum(amount) < 0) = (item LIKE '%%{RETURN}') ORDER BY item"""
    return [Match(item, int(amount)) for item, amount in await _rows(connection, query)]


class UnpaidBatch(NamedTuple):
    """The payouts of one batch, in one shard, that have no outcome."""

    batch: int
    payouts: int
    amount: int


async def unpaid_batches(connection: AsyncConnection) -> list[UnpaidBatch]:
    query = """SELECT batch, count(*), sum(amount)::bigint FROM payouts WHERE stage = 'batched'
        GROUP BY 1 ORDER BY 1"""
    return list(map(UnpaidBatch._make, await _rows(connection, query)))


async def sent_batches(
    connection: AsyncConnection, numbers: Collection[int]
) -> list[tuple[int, str, str | None, str | None, Instant]]:
    """Each exported batch's number, currency, bank account, execution date and creation."""
    query = """SELECT number, currency, file->>'account', file->>'execution_date', created_at
        FROM payout_batches WHERE number = ANY(%(numbers)s) AND stage = 'exported' ORDER BY 1"""
    return await _rows(connection, query, numbers=list(numbers))


async def unconfirmed_payouts(
    connection: AsyncConnection, currency: str, amount: int, most: int
) -> list[str]:
    """Payouts that a debit of this amount could pay, or that a credit of it could return."""
    query = """
        SELECT id FROM payouts WHERE currency = %(currency)s AND amount = abs(%(amount)s)
          AND (stage = %(stage)s OR (SELECT sum(amount) FROM cash_book WHERE item = id || %(end)s)
                                    = %(amount)s)
        ORDER BY created_at DESC LIMIT %(most)s"""
    stage, end = ("paid", RETURN) if amount > 0 else ("batched", "")
    values = {"currency": currency, "amount": amount, "stage": stage, "end": end, "most": most}
    return [key for (key,) in await _rows(connection, query, **values)]


async def owners(connection: AsyncConnection, first_ids: Collection[str]) -> dict[str, str]:
    """The statement of each entry that has one of these ids, alone or with a number after it."""
    query = f"""SELECT id, statement_id FROM {_EACH} CROSS JOIN LATERAL (
        SELECT id, statement_id FROM bank_entries
        WHERE id >= name AND id < name || '.' AND state <> 'reversed' OFFSET 0) AS found"""
    return dict(await _rows(connection, query, names=_names(first_ids)))


async def explanations(connection: AsyncConnection, ids: Collection[str]) -> list[Explanation]:
    query = "SELECT id, payouts, blocks FROM bank_explanations WHERE id = ANY(%(ids)s)"
    return [
        Explanation(key, tuple(map(NamedPayout._make, payouts)), tuple(blocks))
        for key, payouts, blocks in await _rows(connection, query, ids=list(ids))
    ]


async def waiting_entries(
    connection: AsyncConnection, state: str, *, after: int, most: int
) -> list[tuple[int, str]]:
    """The positions and ids of the entries that are `claimed` or a `case`, oldest first."""
    query = """SELECT position, id FROM bank_entries WHERE state IN ('case', 'claimed')
        AND state = %(state)s AND position > %(after)s ORDER BY position LIMIT %(most)s"""
    return await _rows(connection, query, state=state, after=after, most=most)


async def entries_of_file(
    connection: AsyncConnection, file_id: str, *, after: int, most: int
) -> list[tuple[int, str]]:
    query = """SELECT position, id FROM bank_entries WHERE file_id = %(file_id)s
        AND position > %(after)s AND state <> 'reversed' ORDER BY position LIMIT %(most)s"""
    return await _rows(connection, query, file_id=file_id, after=after, most=most)


async def size(connection: AsyncConnection, file_id: str) -> Size:
    """The count and value of the entries that this file was the first to import."""
    query = """
        SELECT currency, count(*), greatest(sum(greatest(amount, 0)) FILTER (WHERE posted),
                                            -sum(least(amount, 0)) FILTER (WHERE posted))
        FROM (SELECT *, state <> 'earlier' AS posted FROM bank_entries
              WHERE file_id = %(file_id)s AND state <> 'reversed') AS own GROUP BY 1 ORDER BY 1"""
    rows = await _rows(connection, query, file_id=file_id)
    return Size(sum(row[1] for row in rows), {code: int(sum_) for code, _, sum_ in rows if sum_})


async def relying_on(connection: AsyncConnection, file_id: str) -> list[dict[str, Any]]:
    """The other files that share a day with this one, and had entries that were seen before."""
    query = """
        SELECT DISTINCT f.position, f.id, f.name FROM statement_days AS own
        JOIN statement_days AS other USING (account, day)
        JOIN settlement_files AS f ON f.id = other.file_id
        WHERE own.file_id = %(file_id)s AND other.file_id <> own.file_id AND status = 'imported'
          AND other.claimed < (other.stated->>4)::bigint ORDER BY 1"""
    rows = await _rows(connection, query, file_id=file_id)
    return [{"id": key, "name": name} for _, key, name in rows]


async def open_cases(connection: AsyncConnection, *kinds: str) -> list[str]:
    query = "SELECT id FROM cases WHERE is_open AND kind = ANY(%(kinds)s) ORDER BY position"
    return [key for (key,) in await _rows(connection, query, kinds=list(kinds))]
