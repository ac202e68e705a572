"""Payments and their attempts, and the work that is due on them.

Most payments have one attempt, which was made at once and approved. That attempt has no row of its
own: its payment's row names its `provider`, and the view `attempts` derives the rest.
"""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from domain.payments.attempt import Attempt
from domain.payments.payment import ItemsSettled, Payment, PaymentRequested
from domain.payments.request import PaymentRequest
from domain.payments.state import PaymentState
from orchestration.recovery import TIMERS
from projections.costs import counted_authorizations
from projections.documents import later_status, payment_document
from projections.keys import BOOK, FULL_NAME, PAYMENT_ID, array, payment_key, short_name
from projections.model import Batch, ReadModel, insert, upsert
from projections.stored_documents import document_columns

_STATUS = "coalesce(status, 'captured')"

# A null takes no space, so it stands for a column's commonest value.
_SCHEMA = f"""
CREATE TABLE stored_payments (
    payment_key  uuid PRIMARY KEY,
    created_at   bigint NOT NULL,
    sequence     bigint NOT NULL,
    amount       bigint NOT NULL,
    fee          bigint NOT NULL,
    pending      bigint NOT NULL,
    captured     bigint,
    refunded     bigint,
    dead_letter  boolean NOT NULL,
    status       text,
    later_status text,
    currency     text NOT NULL,
    provider     text,
    provider_ref text,
    card_brand   text,
    card_country text,
    network_transaction_id text,
    -- Keyed hashes of the text, unless an earlier release stored that in the clear.
    reference    text COLLATE "C",
    order_id     text COLLATE "C",
    customers    text[] COLLATE "C",
    unusual      json
);
CREATE INDEX ON stored_payments (({BOOK}), created_at, sequence);
CREATE INDEX ON stored_payments (({BOOK}), {_STATUS}, created_at, sequence)
    WHERE {_STATUS} <> 'captured';
CREATE INDEX ON stored_payments (lower(reference), ({BOOK}), created_at, sequence)
    WHERE reference IS NOT NULL;
CREATE INDEX ON stored_payments (lower(order_id), ({BOOK}), created_at, sequence)
    WHERE order_id IS NOT NULL;
CREATE INDEX ON stored_payments USING gin (customers) WHERE customers IS NOT NULL;
CREATE INDEX ON stored_payments (created_at) WHERE dead_letter;
CREATE INDEX ON stored_payments (created_at) WHERE provider IS NOT NULL;

CREATE VIEW payments AS
SELECT payment_key, {PAYMENT_ID} AS id, {BOOK} AS book, created_at, sequence, amount, fee, pending,
    coalesce(captured, amount) AS captured, coalesce(refunded, 0) AS refunded, dead_letter,
    {_STATUS} AS status, later_status, currency, provider, provider_ref, card_brand, card_country,
    network_transaction_id, reference, order_id, customers, unusual
FROM stored_payments;

CREATE TABLE stored_attempts (
    payment_key uuid NOT NULL,
    created_at  bigint NOT NULL,
    amount      bigint NOT NULL,
    -- Whether `provider_tallies` has counted it as such, whatever its status is now.
    approved    boolean NOT NULL,
    declined    boolean NOT NULL,
    name        text COLLATE "C" NOT NULL,
    provider    text NOT NULL,
    action      text NOT NULL,
    status      text NOT NULL,
    currency    text NOT NULL,
    code        text,
    PRIMARY KEY (payment_key, name)
);
CREATE INDEX ON stored_attempts (created_at) WHERE approved OR declined;
CREATE INDEX ON stored_attempts (created_at) WHERE status IN ('unknown', 'pending', 'queued');
-- Those whose ids do not begin with their payment's. See `keys.operation`.
CREATE INDEX ON stored_attempts (right(name, 7)) WHERE name >= '0';

-- With the condition outside the union, the planner can use each table's indexes in a join.
CREATE VIEW attempts AS
SELECT *, {FULL_NAME} AS id, {PAYMENT_ID} AS payment_id FROM (
    SELECT * FROM stored_attempts
    UNION ALL
    SELECT payment_key, created_at, amount, true, false, ('-' || provider || '-1') COLLATE "C",
        provider, 'authorize'::text, 'approved'::text, currency, NULL::text
    FROM stored_payments
) AS both_kinds WHERE provider IS NOT NULL;

CREATE TABLE due_work (
    due_at     bigint NOT NULL,
    priority   integer NOT NULL,
    payment_id text COLLATE "C" NOT NULL,
    queue      text COLLATE "C" NOT NULL,
    PRIMARY KEY (payment_id, queue, priority)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);
CREATE INDEX ON due_work (queue, priority, due_at);
CREATE INDEX ON due_work (queue, priority, substr(payment_id, 5, 12), due_at) WHERE queue <> '';
"""

# The SELECT sees the rows as they were before the statement.
_CLEAR = """
WITH work AS (DELETE FROM due_work WHERE payment_id = ANY(string_to_array(%(ids)s, ' '))),
     tried AS (DELETE FROM stored_attempts WHERE payment_key = ANY(%(keys)s::uuid[]))
SELECT id, approved, declined FROM attempts WHERE payment_key = ANY(%(keys)s::uuid[])
"""
_RELEASE = "UPDATE stored_payments SET pending = 0 WHERE payment_key = ANY(%s::uuid[])"

# This is about two milliseconds of work, after which other tasks get to run.
_PAYMENTS_BETWEEN_YIELDS = 100

_OUTCOMES = ("approved", "declined")
_Counted = Mapping[str, Collection[str]]
"""For each of `_OUTCOMES`, the attempts that have been counted as such."""


async def _project(batch: Batch) -> None:
    changed = batch.changed(Payment)
    tried = {attempt.payment_id for attempt in batch.changed(Attempt).values()}
    # Settling a card payment changes nothing but what is pending, so it is not rendered again.
    settled = {
        each for each in batch.only(ItemsSettled) - tried if _shows_no_release(changed[each])
    }
    if released := [payment_key(each) for each in settled if changed[each].settled]:
        await batch.connection.execute(_RELEASE, [array(released)])
    if ids := (changed.keys() | tried) - settled:
        await _write(batch, ids)


def _shows_no_release(payment: Payment) -> bool:
    return payment.request.method is None and payment.requested.release_after is None


async def _write(batch: Batch, ids: set[str]) -> None:
    opened = {logged.stream: logged.sequence for logged in batch.events(PaymentRequested)}
    earlier = [each for each in ids if each not in opened]
    counted = await _counted_attempts(batch, earlier)
    payments = await batch.states(ids)
    attempts = await batch.states([each for x in payments.values() for each in x.attempts])
    rows, attempt_rows, due = [], [], []
    # In the log's order, new rows go at the end of the indexes on time, which keeps those full.
    for number, payment_id in enumerate((*opened, *earlier), 1):
        payment = payments[payment_id]
        state = PaymentState(payment, tuple([attempts[each] for each in payment.attempts]))
        document = payment_document(state)
        provider = _approved_at_once(state, document["amount"], counted)
        rows.append(_payment_row(state, document, provider, opened.get(payment_id, 0)))
        attempt_rows += [_attempt_row(x, counted) for x in state.attempts[1 if provider else 0 :]]
        due += due_rows(state)
        if not number % _PAYMENTS_BETWEEN_YIELDS:
            await asyncio.sleep(0)
    new, again = rows[: len(opened)], rows[len(opened) :]
    await insert(batch, "stored_payments", new)
    await upsert(batch, "stored_payments", again, key=("payment_key",), first_only=("sequence",))
    await insert(batch, "stored_attempts", attempt_rows)
    await insert(batch, "due_work", due)


async def _counted_attempts(batch: Batch, earlier: list[str]) -> _Counted:
    """It also deletes the attempts and the due work of the `earlier` payments."""
    counted: dict[str, set[str]] = defaultdict(set)
    for outcome, attempt in await counted_authorizations(batch):
        counted[outcome].add(attempt.id)
    if earlier:
        values = {"ids": " ".join(earlier), "keys": array(map(payment_key, earlier))}
        for attempt_id, *flags in await (await batch.connection.execute(_CLEAR, values)).fetchall():
            for outcome, flag in zip(_OUTCOMES, flags, strict=True):
                if flag:
                    counted[outcome].add(attempt_id)
    return counted


def _approved_at_once(state: PaymentState, amount: int, counted: _Counted) -> str | None:
    """The first attempt's provider, if that attempt is just what the view `attempts` derives."""
    if not state.attempts:
        return None
    payment, first = state.payment, state.attempts[0]
    instruction = first.instruction
    is_derived = (
        first.id in counted["approved"]
        and first.id not in counted["declined"]
        and (first.id, first.created_at)
        == (f"{payment.id}-{first.provider}-1", payment.requested.at)
        and (instruction.action, _status(first), first.code) == ("authorize", "approved", None)
        and (instruction.amount, instruction.currency) == (amount, payment.request.currency)
    )
    return first.provider if is_derived else None


def _payment_row(
    state: PaymentState, document: dict[str, Any], provider: str | None, sequence: int
) -> dict[str, Any]:
    payment = state.payment
    row = document_columns(document, payment.requested.at, provider)
    row["payment_key"] = payment_key(row.pop("id"))
    row["sequence"] = sequence
    row["pending"] = payment.pending
    row["later_status"] = later_status(payment)
    row["dead_letter"] = state.is_dead_letter
    row["refunded"] = row["refunded"] or None
    if row["captured"] == row["amount"]:
        row["captured"] = None
    if row["status"] == "captured":
        row["status"] = None
    row |= _NOT_FOUND_BY if "redaction" in document else _found_by(payment.request)
    return row


_NOT_FOUND_BY = dict.fromkeys(("reference", "order_id", "customers"))


def _found_by(request: PaymentRequest) -> dict[str, Any]:
    sealed = request.sealed
    return {
        "reference": sealed.reference_index if sealed else request.reference,
        "order_id": sealed.order_index if sealed else request.order_id,
        "customers": request.customers and sorted(set(request.customers.values())),
    }


def _status(attempt: Attempt) -> str:
    # It is kept out of the unknown outcomes, which the lists and alerts count by status.
    return "awaiting_bank" if attempt.awaits_bank else attempt.status


def _attempt_row(attempt: Attempt, counted: _Counted) -> dict[str, Any]:
    instruction = attempt.instruction
    return {
        "payment_key": payment_key(instruction.payment_id),
        "name": short_name(attempt.id, instruction.payment_id),
        "created_at": attempt.created_at,
        "provider": attempt.provider,
        "action": instruction.action,
        "status": _status(attempt),
        "amount": instruction.amount,
        "currency": instruction.currency,
        "code": attempt.code,
        "approved": attempt.id in counted["approved"],
        "declined": attempt.id in counted["declined"],
    }


def due_rows(state: PaymentState) -> list[dict[str, Any]]:
    earliest: dict[tuple[str, int], int] = {}
    for task in state.due_tasks():
        for queue in task.providers or (TIMERS,):
            key = (queue, int(task.priority))
            earliest[key] = min(task.due_at, earliest.get(key, task.due_at))
    return [
        {"payment_id": state.payment.id, "queue": queue, "priority": priority, "due_at": due_at}
        for (queue, priority), due_at in earliest.items()
    ]


MODEL = ReadModel(_SCHEMA, _project, revision=2)
