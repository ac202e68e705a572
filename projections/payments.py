"""Payments and their attempts, and the work that is due on them."""

from typing import Any

from domain.payments.attempt import (
    Attempt,
    AttemptDescribed,
    ProviderRefCorrected,
    ResponseRecorded,
)
from domain.payments.payment import Payment, PaymentRequested
from domain.payments.request import PaymentRequest
from domain.payments.state import PaymentState
from orchestration.recovery import TIMERS
from projections.costs import counted_authorizations
from projections.documents import later_status, payment_document
from projections.model import Batch, ReadModel, insert, upsert

_SCHEMA = """
CREATE TABLE payments (
    created_at  bigint NOT NULL,
    sequence    bigint NOT NULL,
    amount      bigint NOT NULL,
    captured    bigint NOT NULL,
    refunded    bigint NOT NULL,
    pending     bigint NOT NULL,
    dead_letter boolean NOT NULL,
    id          text COLLATE "C" PRIMARY KEY,
    book        text COLLATE "C" NOT NULL,
    status      text NOT NULL,
    later_status text,
    currency    text NOT NULL,
    -- Keyed hashes of the text, unless an earlier release stored that in the clear.
    reference   text COLLATE "C",
    order_id    text COLLATE "C",
    customers   text[] COLLATE "C",
    document    json NOT NULL
);
CREATE INDEX ON payments (book, created_at, sequence);
CREATE INDEX ON payments (book, status, created_at, sequence) WHERE status <> 'captured';
CREATE INDEX ON payments (lower(reference), book, created_at, sequence) WHERE reference IS NOT NULL;
CREATE INDEX ON payments (lower(order_id), book, created_at, sequence) WHERE order_id IS NOT NULL;
CREATE INDEX ON payments USING gin (customers) WHERE customers IS NOT NULL;
CREATE INDEX ON payments (created_at) WHERE dead_letter;

CREATE TABLE attempts (
    created_at   bigint NOT NULL,
    amount       bigint NOT NULL,
    -- Whether `provider_tallies` has counted it as such, whatever its status is now.
    approved     boolean NOT NULL,
    declined     boolean NOT NULL,
    id           text COLLATE "C" PRIMARY KEY,
    payment_id   text COLLATE "C" NOT NULL,
    provider     text NOT NULL,
    action       text NOT NULL,
    status       text NOT NULL,
    currency     text NOT NULL,
    code         text
);
CREATE INDEX ON attempts (payment_id);
CREATE INDEX ON attempts (created_at) WHERE approved OR declined;
CREATE INDEX ON attempts (created_at) WHERE status IN ('unknown', 'pending', 'queued');

CREATE TABLE provider_refs (
    ref        text COLLATE "C" NOT NULL,
    provider   text COLLATE "C" NOT NULL,
    attempt_id text COLLATE "C" NOT NULL,
    PRIMARY KEY (ref, provider)
);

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
_KEEP_COUNTED = """ON CONFLICT (id) DO UPDATE SET status = excluded.status, code = excluded.code,
    amount = excluded.amount, currency = excluded.currency,
    approved = attempts.approved OR excluded.approved,
    declined = attempts.declined OR excluded.declined"""


async def changed_payments(batch: Batch) -> list[PaymentState]:
    ids = {*batch.changed(Payment), *(a.payment_id for a in batch.changed(Attempt).values())}
    payments = (await batch.states(ids)).values()
    attempts = await batch.states([each for payment in payments for each in payment.attempts])
    return [PaymentState(p, tuple([attempts[each] for each in p.attempts])) for p in payments]


async def _project(batch: Batch) -> None:
    files = await changed_payments(batch)
    if not files:
        return
    opened = {logged.stream: logged.sequence for logged in batch.events(PaymentRequested)}
    payments = [_payment_row(state, opened.get(state.payment.id, 0)) for state in files]
    await upsert(batch, "payments", payments, first_only=("sequence",))
    await _project_attempts(batch)
    await _project_refs(batch)

    if earlier := [state.payment.id for state in files if state.payment.id not in opened]:
        await batch.connection.execute(
            "DELETE FROM due_work WHERE payment_id = ANY(string_to_array(%s, ' '))",
            [" ".join(earlier)],
        )
    await insert(batch, "due_work", [row for state in files for row in due_rows(state)])


def _payment_row(state: PaymentState, sequence: int) -> dict[str, Any]:
    payment, document = state.payment, payment_document(state)
    request = payment.request
    return {
        "id": payment.id,
        "book": payment.book,
        "created_at": payment.requested.at,
        "sequence": sequence,
        "status": document["status"],
        "later_status": later_status(payment),
        "amount": document["amount"],
        "currency": request.currency,
        "captured": payment.captured,
        "refunded": payment.refunded,
        "pending": payment.pending,
        "dead_letter": state.is_dead_letter,
        **(_NOT_FOUND_BY if "redaction" in document else _found_by(request)),
        "document": document,
    }


_NOT_FOUND_BY = dict.fromkeys(("reference", "order_id", "customers"))


def _found_by(request: PaymentRequest) -> dict[str, Any]:
    sealed = request.sealed
    return {
        "reference": sealed.reference_index if sealed else request.reference,
        "order_id": sealed.order_index if sealed else request.order_id,
        "customers": request.customers and sorted(set(request.customers.values())),
    }


async def _project_attempts(batch: Batch) -> None:
    rows = {attempt.id: _attempt_row(attempt) for attempt in batch.changed(Attempt).values()}
    for outcome, attempt in await counted_authorizations(batch):
        if outcome != "attempts":
            rows.setdefault(attempt.id, _attempt_row(attempt))[outcome] = True
    await insert(batch, "attempts", list(rows.values()), _KEEP_COUNTED)


def _attempt_row(attempt: Attempt) -> dict[str, Any]:
    instruction = attempt.instruction
    return {
        "id": attempt.id,
        "payment_id": instruction.payment_id,
        "created_at": attempt.created_at,
        "provider": attempt.provider,
        "action": instruction.action,
        # It is kept out of the unknown outcomes, which the lists and alerts count by status.
        "status": "awaiting_bank" if attempt.awaits_bank else attempt.status,
        "amount": instruction.amount,
        "currency": instruction.currency,
        "code": attempt.code,
        "approved": False,
        "declined": False,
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


async def _project_refs(batch: Batch) -> None:
    """A provider's id maps to the first attempt that it was seen on, until it is corrected."""
    attempts = batch.changed(Attempt)
    rows: list[dict[str, Any]] = []
    for logged in batch.events(ResponseRecorded, AttemptDescribed, ProviderRefCorrected):
        event: Any = logged.event
        provider = attempts[logged.stream].provider
        if type(event) is ProviderRefCorrected:
            await insert(batch, "provider_refs", rows, "ON CONFLICT DO NOTHING")
            await batch.connection.execute(
                "DELETE FROM provider_refs WHERE provider = %s"
                " AND (ref = %s OR (ref = %s AND attempt_id = %s))",
                [provider, event.provider_ref, event.was, logged.stream],
            )
            rows, refs = [], [event.provider_ref]
        elif type(event) is AttemptDescribed:
            refs = list(event.aliases)
        else:
            refs = [event.answer.provider_ref, *event.answer.aliases]
        rows += [{"ref": r, "provider": provider, "attempt_id": logged.stream} for r in refs if r]
    await insert(batch, "provider_refs", rows, "ON CONFLICT DO NOTHING")


MODEL = ReadModel(_SCHEMA, _project, revision=2)
