"""Bank statements, their entries, and what the cash book has that they have not shown.

Amounts are minor units, positive when they come to us.

`statement_days` has a row for each day of each statement. `claimed` and `net` count the entries
that this statement was the first to have, so over all statements each entry counts once.

`bank_entries` has one row for each entry. `rest` is the part that is booked to `booked_to`, or is
held in `unmatched:bank`. `in_house` is the part that the house book has, so not our payouts.

`cash_book` has each item's postings to `bank` or `bank:NAME`, less what statements have confirmed
of it, summed by effective time. So an item is outstanding at a time if its rows up to then do not
sum to zero. A payout that was paid by its own debit has no row.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from domain.bank.accounts import CashAccount
from domain.bank.cash_book import (
    CASH_ACCOUNT,
    ENTRY,
    REPORTED,
    RETURN,
    ItemConfirmed,
    ItemConfirmedAgain,
    ItemReleased,
)
from domain.bank.chain import StatementReceived
from domain.bank.entries import BankEntry, EntryClaimed, EntryClaimedAgain
from domain.bank.notifications import EntryExplained
from domain.core.ids import HOUSE, book_of, singleton_id
from domain.core.values import Instant
from domain.ledger.chart import is_cash
from domain.ledger.journal import EntryPosted
from domain.manual_entries.entry import ManualEntry
from domain.settlement.claims import ClaimedLine
from projections.model import Batch, Logged, ReadModel, insert, upsert

_SCHEMA = """
CREATE TABLE statement_days (
    position     bigint NOT NULL,
    effective_at bigint NOT NULL,
    claimed      bigint NOT NULL,
    has_balances boolean NOT NULL,
    statement_id text COLLATE "C" NOT NULL,
    day          text COLLATE "C" NOT NULL,
    account      text COLLATE "C" NOT NULL,
    file_id      text COLLATE "C" NOT NULL,
    currency     text NOT NULL,
    format       text NOT NULL,
    label        text NOT NULL,
    net          numeric NOT NULL,
    apart        json NOT NULL,
    stated       json NOT NULL,
    PRIMARY KEY (statement_id, day)
) WITH (fillfactor = 70);
CREATE INDEX ON statement_days (account, day);

CREATE TABLE bank_entries (
    position     bigint NOT NULL,
    effective_at bigint NOT NULL,
    amount       bigint NOT NULL,
    in_house     bigint NOT NULL,
    rest         bigint NOT NULL,
    id           text COLLATE "C" PRIMARY KEY,
    file_id      text COLLATE "C" NOT NULL,
    statement_id text COLLATE "C" NOT NULL,
    day          text COLLATE "C" NOT NULL,
    account      text COLLATE "C" NOT NULL,
    currency     text NOT NULL,
    state        text NOT NULL,
    booked_to    text
);
CREATE INDEX ON bank_entries (file_id, position);
CREATE INDEX ON bank_entries (position) WHERE state IN ('case', 'claimed');

CREATE TABLE bank_explanations (
    id      text COLLATE "C" PRIMARY KEY,
    payouts json NOT NULL,
    blocks  json NOT NULL
);

CREATE TABLE cash_book (
    effective_at bigint NOT NULL,
    item         text COLLATE "C" NOT NULL,
    account      text COLLATE "C" NOT NULL,
    currency     text COLLATE "C" NOT NULL,
    amount       numeric NOT NULL,
    PRIMARY KEY (item, account, currency, effective_at)
);

CREATE TABLE provider_payouts (
    id        text COLLATE "C" PRIMARY KEY,
    provider  text NOT NULL,
    reference text,
    due_on    text
);
CREATE INDEX ON provider_payouts (reference);

-- The settlement batches that a statement has shown, although no line paid them out.
CREATE TABLE received_batches (
    id      text COLLATE "C" PRIMARY KEY,
    account text NOT NULL,
    amount  bigint
);

CREATE TABLE cash_accounts (
    id       text COLLATE "C" PRIMARY KEY,
    account  text COLLATE "C" NOT NULL,
    currency text COLLATE "C" NOT NULL,
    cut_over json,
    gaps     json NOT NULL
);
"""

_ADD_TO_DAYS = """
UPDATE statement_days AS d SET claimed = d.claimed + c.claimed, net = d.net + c.net
FROM unnest(%s::text[], %s::text[], %s::bigint[], %s::numeric[]) AS c (statement, day, claimed, net)
WHERE d.statement_id = c.statement AND d.day = c.day
"""
_ADD_TO_ITEMS = """ON CONFLICT (item, account, currency, effective_at)
    DO UPDATE SET amount = cash_book.amount + excluded.amount"""


async def _project(batch: Batch) -> None:
    await insert(batch, "statement_days", list(_days(batch)))
    await _project_entries(batch)
    await _project_cash_book(batch)
    explained = [
        {"id": logged.stream, **logged.event.model_dump(mode="json")}
        for logged in batch.events(EntryExplained)
    ]
    await insert(batch, "bank_explanations", explained)
    payouts = [
        {
            "id": claimed.id,
            "provider": claimed.provider,
            "reference": claimed.line.provider_ref,
            "due_on": claimed.line.payout_date,
        }
        for claimed in batch.changed(ClaimedLine).values()
        if claimed.line.kind in ("payout", "payout_reversal")
    ]
    await upsert(batch, "provider_payouts", payouts)
    accounts = [
        each._asdict()
        | {
            "cut_over": each.cut_over and each.cut_over.model_dump(),
            "gaps": {day: tuple(gap) for day, gap in each.gaps.items()},
        }
        for each in batch.changed(CashAccount).values()
    ]
    await upsert(batch, "cash_accounts", accounts)


def _days(batch: Batch) -> Iterator[dict[str, Any]]:
    for logged in batch.events(StatementReceived):
        shared = logged.event.facts.model_dump(exclude={"days"})
        for day in logged.event.facts.days:
            yield shared | {
                "position": logged.position,
                "statement_id": logged.stream,
                "day": day.day,
                "effective_at": min(day.ends_at, logged.recorded_at),
                "stated": tuple(day),
                "claimed": 0,
                "net": 0,
            }


async def _project_entries(batch: Batch) -> None:
    if not (entries := batch.changed(BankEntry)):
        return
    claims: list[Logged[Any]] = batch.events(EntryClaimed, EntryClaimedAgain)
    positions = {logged.stream: logged.position for logged in claims}
    before = []
    if older := entries.keys() - {logged.stream for logged in batch.events(EntryClaimed)}:
        cursor = await batch.connection.execute(
            "DELETE FROM bank_entries WHERE id = ANY(string_to_array(%s, ' '))"
            " RETURNING id, position, statement_id, day, state, amount",
            [" ".join(older)],
        )
        before = await cursor.fetchall()
    claimed, net = Counter[tuple[str, str]](), Counter[tuple[str, str]]()

    def count(sign: int, statement: str, day: str, state: str, amount: int) -> None:
        claimed[statement, day] += sign * (state != "reversed")
        net[statement, day] += sign * amount * (state not in ("reversed", "earlier"))

    for key, position, *row in before:
        positions.setdefault(key, position)
        count(-1, *row)
    rows = []
    for key, entry in entries.items():
        facts, allocation = entry.facts, entry.allocation
        count(1, entry.statement_id, facts.day, allocation.state, facts.amount)
        rows.append(
            {
                "id": key,
                "position": positions[key],
                "effective_at": entry.effective_at,
                "file_id": entry.file_id,
                "statement_id": entry.statement_id,
                "day": facts.day,
                "account": facts.account,
                "currency": facts.currency,
                "amount": facts.amount,
                "in_house": _in_house(entry),
                "rest": entry.rest,
                "state": allocation.state,
                "booked_to": allocation.account,
            }
        )
    await insert(batch, "bank_entries", rows)
    changes = [(*key, claimed[key], str(net[key])) for key in claimed]
    await batch.connection.execute(_ADD_TO_DAYS, list(map(list, zip(*changes, strict=True))))


def _in_house(entry: BankEntry) -> int:
    own = sum([each.amount for each in entry.matches if book_of(each.item) == HOUSE])
    is_booked = entry.allocation.state in ("matched", "booked", "case")
    return own + (entry.amount - entry.matched if is_booked else 0)


async def _project_cash_book(batch: Batch) -> None:
    sums: Counter[tuple[str, str, str, Instant]] = Counter()
    for logged in batch.events(EntryPosted):
        entry = logged.event
        for account, currency, amount in entry.postings:
            if is_cash(account) and not entry.source.startswith((ENTRY, CASH_ACCOUNT)):
                sums[_item_of(batch, logged), account, currency, entry.effective_at] += amount
    confirmations: list[Logged[Any]] = batch.events(ItemConfirmed, ItemConfirmedAgain, ItemReleased)
    received = {}
    for logged in confirmations:
        confirmed = logged.event.confirmed
        sign = 1 if type(logged.event) is ItemReleased else -1
        sums[confirmed.item, *confirmed.evidence[1:]] += sign * confirmed.amount
        if (key := confirmed.item).startswith(REPORTED):
            shown = confirmed.amount if sign < 0 else None
            received[key] = {"id": key, "account": confirmed.moved_from, "amount": shown}
    await upsert(batch, "received_batches", list(received.values()))
    columns = ("item", "account", "currency", "effective_at", "amount")
    rows = [dict(zip(columns, (*key, str(n)), strict=True)) for key, n in sums.items() if n]
    if rows:
        await insert(batch, "cash_book", rows, _ADD_TO_ITEMS)
        await batch.connection.execute(
            "DELETE FROM cash_book WHERE item = ANY(string_to_array(%s, ' ')) AND amount = 0",
            [" ".join({key[0] for key in sums})],
        )


def _item_of(batch: Batch, logged: Logged[EntryPosted]) -> str:
    """An item's corrections and reversals count with it. Its id names the book that holds it."""
    entry = logged.event
    item = entry.source.partition("/")[0]
    if entry.kind == "manual_entry_reversed":
        return batch.changed(ManualEntry)[item].proposed.reverses or item
    if entry.kind.startswith("payout_returned"):
        return item + RETURN
    return singleton_id(item[:3], logged.book) + item[16:]


MODEL = ReadModel(_SCHEMA, _project)
