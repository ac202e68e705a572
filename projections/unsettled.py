"""What still waits for a settlement line.

`unsettled` has one row for each entry in a provider's receivable that no line has settled: `kind`
and `source` are the entry's, and `amount` is in the payment's currency. A provider's rows sum to
its receivable.
"""

from typing import Any

from domain.core.values import Instant
from domain.ledger.chart import receivable
from domain.ledger.journal import EntryPosted
from domain.payments.payment import ItemsSettled
from domain.settlement.items import ITEM_KINDS
from domain.settlement.unposting import SettlementReversed
from projections.keys import PAYMENT_ID, array, payment_key
from projections.model import Batch, Logged, ReadModel, insert

_SCHEMA = f"""
CREATE TABLE stored_unsettled (
    payment_key uuid NOT NULL,
    recorded_at bigint NOT NULL,
    amount      bigint NOT NULL,
    -- `KIND:SOURCE`, or empty for the capture by the payment's first attempt.
    item        text COLLATE "C" NOT NULL,
    provider    text COLLATE "C" NOT NULL,
    currency    text NOT NULL,
    PRIMARY KEY (payment_key, item)
);
CREATE INDEX ON stored_unsettled (provider, recorded_at);

CREATE VIEW unsettled AS
SELECT *, {PAYMENT_ID} AS payment_id,
    CASE item WHEN '' THEN 'capture' ELSE split_part(item, ':', 1) END AS kind,
    CASE item WHEN '' THEN {PAYMENT_ID} || '-' || provider || '-1'
        ELSE substr(item, strpos(item, ':') + 1) END AS source
FROM stored_unsettled;
"""
# The first condition finds the rows by index, however the second is planned.
_SETTLE = """
DELETE FROM unsettled WHERE payment_key = ANY(%s::uuid[])
AND (kind || ':' || source IN (SELECT string_to_table(%s, ' '))) IS TRUE
"""


def _row(
    payment_id: Any, item: str, provider: str, currency: str, amount: int, recorded_at: Instant
) -> dict[str, Any]:
    return {
        "payment_key": payment_key(payment_id),
        "item": "" if item == f"capture:{payment_id}-{provider}-1" else item,
        "provider": provider,
        "currency": currency,
        "amount": amount,
        "recorded_at": recorded_at,
    }


async def _project(batch: Batch) -> None:
    rows = [
        _row(x.payment_id, f"{x.kind}:{x.source}", provider, currency, amount, logged.recorded_at)
        for logged in batch.events(EntryPosted)
        if (x := logged.event).kind in ITEM_KINDS
        for account, currency, amount in x.postings
        if (provider := receivable.name_in(account))
    ]
    await insert(batch, "stored_unsettled", rows)
    if settled := batch.events(ItemsSettled):
        keys = array([payment_key(logged.stream) for logged in settled])
        items = " ".join([item for logged in settled for item in logged.event.items])
        await batch.connection.execute(_SETTLE, [keys, items])
    if batch.events(SettlementReversed):
        await insert(batch, "stored_unsettled", _unsettled_again(batch))


def _unsettled_again(batch: Batch) -> list[dict[str, Any]]:
    """The items that a reversal made unsettled again, unless a later line has settled them."""
    rows: dict[str, dict[str, Any]] = {}
    events: list[Logged[Any]] = batch.events(ItemsSettled, SettlementReversed)
    for logged in events:
        if type(logged.event) is ItemsSettled:
            for item_id in logged.event.items:
                rows.pop(item_id, None)
            continue
        for item in logged.event.unsettled:
            item_id = f"{item.kind}:{item.source}"
            facts = item.provider, item.currency, item.amount, item.booked_at
            rows[item_id] = _row(logged.stream, item_id, *facts)
    return list(rows.values())


MODEL = ReadModel(_SCHEMA, _project)
