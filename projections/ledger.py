"""The journal, each account's total, and a merchant's balance at any time."""

import json
from collections import defaultdict
from typing import Any, NamedTuple

import orjson
from psycopg import AsyncConnection

from domain.core.values import Instant
from domain.ledger.chart import AVAILABLE, HELD, MERCHANT_ACCOUNTS, PENDING, PLATFORM_FEES, RESERVED
from domain.ledger.journal import EntryPosted
from projections.keys import FULL_NAME, PAYMENT_ID, key_named_by, payment_key, short_name
from projections.model import Batch, ReadModel, insert, upsert
from projections.paging import Page, PageRequest, bounded_by_sequence, fetch_page
from projections.postings import POSTINGS, packed
from projections.suspense import HAS_SUSPENSE

_HISTORY_INTERVAL = 16

COLUMNS = "book, sequence, recorded_at, effective_at, kind, source, payment_id, postings"
"""An entry's own fields, in `entries`."""

# Totals are `numeric`: ten million of the largest payments would pass 64 bits.
_SCHEMA = f"""
CREATE TABLE stored_entries (
    sequence     bigint NOT NULL,
    recorded_at  bigint NOT NULL,
    effective_at bigint NOT NULL,
    payment_key  uuid,
    book         text COLLATE "C" NOT NULL,
    kind         text NOT NULL,
    name         text COLLATE "C" NOT NULL,  -- Its source.
    packed       text COLLATE "C" NOT NULL,
    for_merchant boolean NOT NULL,
    PRIMARY KEY (book, sequence)
);
CREATE INDEX ON stored_entries (payment_key) WHERE payment_key IS NOT NULL;
CREATE INDEX ON stored_entries (payment_key) WHERE {HAS_SUSPENSE};

CREATE VIEW entries AS
SELECT *, {PAYMENT_ID} AS payment_id, {FULL_NAME} AS source, {POSTINGS} AS postings
FROM stored_entries;

CREATE TABLE account_totals (
    book     text COLLATE "C" NOT NULL,
    account  text COLLATE "C" NOT NULL,
    currency text COLLATE "C" NOT NULL,
    amount   numeric NOT NULL,
    PRIMARY KEY (book, account, currency)
) WITH (fillfactor = 50);

-- The balances after every {_HISTORY_INTERVAL}th entry of a book, so that any time's is near.
CREATE TABLE balance_history (
    recorded_at bigint NOT NULL,
    sequence    bigint NOT NULL,
    book        text COLLATE "C" NOT NULL,
    -- By currency: pending, available, reserved and held.
    balances    text NOT NULL,
    PRIMARY KEY (book, recorded_at, sequence)
);
"""

_PARTS = (PENDING, AVAILABLE, RESERVED, HELD)
# Entries for the provider's charges to the platform are hidden from the merchant.
_SHOWN_TO_MERCHANTS = frozenset((*MERCHANT_ACCOUNTS, PLATFORM_FEES))

_Totals = dict[tuple[str, str], int]


async def _project(batch: Batch) -> None:
    posted = batch.events(EntryPosted)
    if not posted:
        return
    cursor = await batch.connection.execute(
        "SELECT book, account, currency, amount FROM account_totals"
        " WHERE book = ANY(string_to_array(%s, ' '))",
        [" ".join({logged.book for logged in posted})],
    )
    before = {(b, a, c): int(amount) for b, a, c, amount in await cursor.fetchall()}
    books: dict[str, _Totals] = defaultdict(dict)
    for (book, account, currency), amount in before.items():
        books[book][account, currency] = amount
    entries, history = [], []
    for _, book, sequence, recorded_at, _, _, entry, version in posted:
        totals, for_merchant, payment_id = books[book], False, entry.payment_id
        for account, currency, amount in entry.postings:
            totals[account, currency] = totals.get((account, currency), 0) + amount
            for_merchant = for_merchant or account in _SHOWN_TO_MERCHANTS
        entries.append(
            {
                "book": book,
                "sequence": sequence,
                "recorded_at": recorded_at,
                "effective_at": entry.effective_at,
                "for_merchant": for_merchant,
                "kind": entry.kind,
                "name": short_name(entry.source, payment_id),
                "payment_key": payment_id and payment_key(payment_id),
                "packed": packed(entry.postings),
            }
        )
        if not version % _HISTORY_INTERVAL:
            place = {"book": book, "recorded_at": recorded_at, "sequence": sequence}
            # The faster library refuses a number that passes 64 bits.
            history.append(place | {"balances": json.dumps(_owed(totals), separators=(",", ":"))})
    await insert(batch, "stored_entries", entries)
    await insert(batch, "balance_history", history)
    rows = [
        {"book": book, "account": account, "currency": currency, "amount": str(amount)}
        for book, totals in books.items()
        for (account, currency), amount in totals.items()
        if amount != before.get((book, account, currency))
    ]
    await upsert(batch, "account_totals", rows, key=("book", "account", "currency"))


def _owed(totals: _Totals) -> dict[str, list[int]]:
    """Each of `_PARTS`, for each currency in which the merchant has had any."""
    used = sorted({currency for account, currency in totals if account in MERCHANT_ACCOUNTS})
    return {code: [-totals.get((part, code), 0) for part in _PARTS] for code in used}


MODEL = ReadModel(_SCHEMA, _project, revision=2)


class Balance(NamedTuple):
    currency: str
    pending: int
    available: int
    reserved: int
    held: int = 0


class Holdings(NamedTuple):
    """One book's balances, and the ids of its sub-accounts."""

    balances: list[Balance]
    sub_accounts: list[str]


# For a past time it gives the last balances of `balance_history`, and the postings since. For the
# present it gives the accounts' totals, in the form of postings.
_HOLDINGS = f"""
SELECT (SELECT sub_accounts FROM merchants WHERE id = wanted.book), balances,
    CASE WHEN as_of IS NULL THEN (
        SELECT json_agg(json_build_array(json_build_array(account, currency, amount::text)))
        FROM account_totals WHERE book = wanted.book AND starts_with(account, 'merchant_')
    ) ELSE (
        SELECT json_agg({POSTINGS}) FROM (
            SELECT recorded_at, packed FROM stored_entries
            WHERE book = wanted.book AND sequence > coalesce(last.sequence, 0)
            ORDER BY sequence LIMIT {_HISTORY_INTERVAL - 1}
        ) AS following WHERE recorded_at <= as_of
    ) END::text
FROM unnest(%s::text[], %s::bigint[]) WITH ORDINALITY AS wanted (book, as_of, place)
LEFT JOIN LATERAL (
    SELECT sequence, balances FROM balance_history WHERE book = wanted.book AND recorded_at <= as_of
    ORDER BY recorded_at DESC, sequence DESC LIMIT 1
) AS last ON true ORDER BY place
"""


async def holdings(
    connection: AsyncConnection, asked: list[tuple[str, Instant | None]]
) -> list[Holdings]:
    """The balances for each (book, time), in the order asked. A time of None means now."""
    cursor = await connection.execute(_HOLDINGS, [[x for x, _ in asked], [x for _, x in asked]])
    found = []
    for sub_accounts, earlier, since in await cursor.fetchall():
        owed = json.loads(earlier) if earlier else {}
        for postings in orjson.loads(since) if since else ():
            for account, currency, amount in postings:
                if account in MERCHANT_ACCOUNTS:
                    owed.setdefault(currency, [0, 0, 0, 0])[_PARTS.index(account)] -= int(amount)
        own = [Balance(currency, *parts) for currency, parts in sorted(owed.items())]
        found.append(Holdings(own, list(sub_accounts.values()) if sub_accounts else []))
    return found


async def balances(connection: AsyncConnection, book: str) -> list[Balance]:
    return (await holdings(connection, [(book, None)]))[0].balances


async def account_totals(
    connection: AsyncConnection, book: str | None = None
) -> dict[tuple[str, str], int]:
    """Debits less credits by account and currency, in one book or over all of them."""
    where = "" if book is None else "WHERE book = %(book)s"
    cursor = await connection.execute(
        f"SELECT account, currency, sum(amount) FROM account_totals {where}"
        " GROUP BY account, currency ORDER BY account, currency",
        {"book": book},
    )
    return {(account, currency): int(total) for account, currency, total in await cursor.fetchall()}


async def entries(
    connection: AsyncConnection,
    book: str,
    page: PageRequest,
    *,
    payment_id: str | None,
    for_merchant: bool,
) -> Page:
    source = "entries"
    if payment_id is not None:
        key = key_named_by(payment_id) or "0" * 32
        # Left to itself, the planner may go through the whole book in order, to save a sort.
        source = f"(SELECT * FROM entries WHERE payment_key = '{key}' OFFSET 0) AS own"
    conditions: dict[str, Any] = {
        "book = %s": book,
        "payment_id = %s": payment_id,
        "for_merchant = %s": for_merchant or None,
    }
    page = await bounded_by_sequence(connection, "entries", book, page)
    select = f"SELECT {COLUMNS} FROM {source}"
    return await fetch_page(connection, select, conditions, ("sequence",), page, "sequence")
