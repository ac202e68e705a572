"""The events that merchants receive, by webhook or by polling, with one small row for each.

A row holds only its event's data and its subject's immutable fields, so it is the same whenever and
in whichever region it is projected. Only a redaction changes it.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args

from psycopg import AsyncConnection
from psycopg.rows import dict_row

from domain.core.ids import book_of, is_id
from domain.core.values import rfc3339
from domain.disputes import events as responses
from domain.erasure.redactions import RedactionRequested
from domain.manual_entries.entry import EntryBooked, ManualEntry
from domain.payments import attempt as attempts
from domain.payments import capture_events
from domain.payments import payment as payments
from domain.payments import retry_events as retries
from domain.payments.attempt import Attempt
from domain.payments.payment import Payment
from domain.payouts.payout import STATUS, OutcomeReversed, Payout, PayoutMarked
from domain.reserves.reserve import ReserveChanged, ReserveOpened, ReserveReleased
from domain.risk import events as risk
from domain.settlement import unposting
from domain.transfers import transfer as transfers
from domain.transfers.share import Share, ShareChanged, ShareOpened
from projections.documents import text_of
from projections.keys import PAYMENT_ID, payment_key
from projections.model import Batch, Logged, ReadModel, insert, upsert
from projections.paging import Page, PageRequest, bounded_by_sequence, fetch_page

MerchantEventType = Literal[
    "payment.requires_action",
    "payment.authorized",
    "payment.hold_released",
    "payment.captured",
    "payment.hold_closed",
    "payment.saved",
    "payment.canceled",
    "payment.failed",
    "payment.needs_attention",
    "capture.retrying",
    "capture.failed",
    "refund.succeeded",
    "refund.retrying",
    "refund.failed",
    "dispute.updated",
    "dispute.deadline_approaching",
    "dispute.response_succeeded",
    "dispute.response_failed",
    "dispute.funds_withdrawn",
    "dispute.funds_reinstated",
    "payout.succeeded",
    "payout.failed",
    "payout.corrected",
    "reserve.held",
    "reserve.released",
    "debt.written_off",
    "debt.reinstated",
    "share.captured",
    "share.capture_failed",
    "share.refunded",
    "share.refund_failed",
    "share.funds_withdrawn",
    "share.funds_reinstated",
    "transfer.sent",
    "transfer.received",
]
TYPES: tuple[str, ...] = get_args(MerchantEventType)
FILTERS = ("*", *dict.fromkeys(f"{each.partition('.')[0]}.*" for each in TYPES), *TYPES)

_COMMONEST = "payment.captured"

_SCHEMA = f"""
CREATE TABLE stored_notices (
    sequence    bigint NOT NULL,
    recorded_at bigint NOT NULL,
    amount      bigint,
    payment_key uuid,
    book        text COLLATE "C" NOT NULL,
    currency    text,
    type        text,  -- Null for the commonest.
    data        json,  -- The other fields, if there are any.
    PRIMARY KEY (book, sequence)
);

-- The time in an id distinguishes its event from a lost one that had the same sequence number.
CREATE VIEW notices AS
SELECT sequence, recorded_at, book, 'evt_' || substr(book, 5) || lpad(to_hex(sequence), 12, '0')
        || right(lpad(to_hex(recorded_at), 16, '0'), 8) AS id,
    coalesce(type, '{_COMMONEST}') AS type, {PAYMENT_ID} AS payment_id, amount, currency, data
FROM stored_notices;
"""

_OF_PAYMENTS = (
    payments.PaymentAuthorized,
    payments.PaymentCaptured,
    capture_events.CaptureBooked,
    capture_events.HoldClosed,
    payments.CardSaved,
    payments.PaymentCanceled,
    payments.PaymentFailed,
    payments.PaymentParked,
    payments.RefundSucceeded,
    payments.RefundFailed,
    retries.RefundRetrying,
    retries.RefundRetried,
    payments.DisputeUpdated,
    payments.DisputeFundsMoved,
    responses.DeadlineApproaching,
    responses.ResponseEnded,
    unposting.DisputeMovementReversed,
    risk.PaymentRescored,
    risk.PaymentReviewed,
    risk.HoldTimedOut,
)
_OF_ATTEMPTS = (
    attempts.AttemptChallenged,
    attempts.AttemptDeclined,
    attempts.AttemptNotSent,
    attempts.AttemptReversed,
    retries.RetryGivenUp,
)
_OF_SHARES: Mapping[str, MerchantEventType] = {
    "capture": "share.captured",
    "capture_reversed": "share.capture_failed",
    "collect": "share.refunded",
    "refund": "share.refunded",
    "refund_returned": "share.refund_failed",
    "chargeback": "share.funds_withdrawn",
}
_ENDINGS = {payments.PaymentCanceled.topic, payments.PaymentFailed.topic}
_BLANK = dict.fromkeys(
    ("id", "payment_id", "reference", "order_id", "amount", "currency", "status", "reason")
) | {"respond_by": None, "after_success": False}

EventData = tuple[MerchantEventType, dict[str, Any]]


def _of_payment(event: Any, payment: Payment) -> EventData | None:
    # Match on the exact class, since `isinstance` on a pydantic model is slow and this is a hot
    # path.
    match type(event):
        case payments.PaymentCaptured:
            return "payment.captured", {"amount": event.amount}
        case payments.PaymentAuthorized if payment.request.capture == "manual":
            hold = payment.screening.first_hold if payment.screening else None
            return "payment.authorized", {"reason": hold}
        case risk.PaymentRescored | risk.PaymentReviewed | risk.HoldTimedOut:
            return _of_hold(event, payment)
        case capture_events.CaptureBooked if not event.surplus:
            return "payment.captured", {"amount": event.amount, "capture_id": event.attempt_id}
        case capture_events.HoldClosed:
            return "payment.hold_closed", {"reason": event.reason}
        case payments.CardSaved if not (payment.screening and payment.screening.first_hold):
            return "payment.saved", {}
        case payments.PaymentCanceled:
            return "payment.canceled", {"reason": event.reason}
        case payments.PaymentFailed:
            return "payment.failed", {"reason": event.reason}
        case payments.PaymentParked:
            return "payment.needs_attention", {"reason": "retries_exhausted"}
        case retries.RefundRetrying:
            return "refund.retrying", {"id": event.refund_id, "amount": event.amount}
        case payments.RefundSucceeded | retries.RefundRetried:
            return "refund.succeeded", {"id": event.refund_id, "amount": event.amount}
        case payments.RefundFailed:
            refund = {"id": event.refund_id, "amount": event.amount}
            return "refund.failed", refund | {"after_success": event.after_success}
        case payments.DisputeUpdated:
            dispute = event.model_dump(include={"amount", "currency", "status", "reason"})
            respond_by = event.respond_by and rfc3339(event.respond_by)
            return "dispute.updated", dispute | {"id": event.dispute_id, "respond_by": respond_by}
        case responses.DeadlineApproaching:
            deadline = {"id": event.dispute_id, "respond_by": rfc3339(event.respond_by)}
            return "dispute.deadline_approaching", deadline
        case responses.ResponseEnded if event.failure_code:
            return "dispute.response_failed", {"id": event.dispute_id, "reason": event.failure_code}
        case responses.ResponseEnded:
            return "dispute.response_succeeded", {"id": event.dispute_id}
        case payments.DisputeFundsMoved | unposting.DisputeMovementReversed if not event.surplus:
            moved = {"id": event.dispute_id, "amount": abs(event.amount)}
            if (event.amount > 0) == (type(event) is payments.DisputeFundsMoved):
                return "dispute.funds_withdrawn", moved
            return "dispute.funds_reinstated", moved
    return None


def _of_hold(event: Any, payment: Payment) -> EventData | None:
    """Fraud holds are reported only for manual capture. Otherwise the capture is the event."""
    if payment.request.capture != "manual":
        return None
    kind: MerchantEventType = "payment.saved" if payment.is_saved else "payment.hold_released"
    if event.outcome == "capture":
        return kind, {"reason": "fraud_check_timed_out"}
    # Only an active hold can time out, so a time-out came first and has already been reported.
    if event.outcome in ("good", "approved") and not risk.screening_of(payment).timed_out:
        return kind, {}
    return None


def _of_attempt(event: Any, attempt: Attempt) -> EventData | None:
    if type(event) is attempts.AttemptChallenged:
        return ("payment.requires_action", {}) if attempt.action == "authorize" else None
    if attempt.action != "capture":
        return None
    capture = {"id": attempt.id, "amount": attempt.amount}
    if type(event) is retries.RetryGivenUp:
        return "capture.failed", capture | {"reason": "capture_failed", "after_success": True}
    is_reversal = event.status == "reversed"
    capture |= {"reason": event.answer.code, "after_success": is_reversal}
    return "capture.retrying" if is_reversal and event.retry_until else "capture.failed", capture


async def _of_parking(batch: Batch, position: int, attempt: Attempt) -> EventData | None:
    """Whether a parked attempt blocked its payment depends on its past state, so read the log."""
    cursor = await batch.connection.execute(
        "SELECT topic FROM stream_events(ARRAY[%s]) WHERE position < %s",
        [attempt.payment_id, position],
    )
    before = [topic for (topic,) in await cursor.fetchall()]
    captures = before.count(payments.PaymentCaptured.topic)
    captures += before.count(capture_events.CaptureBooked.topic)
    captures -= before.count(capture_events.CaptureFailed.topic)
    if captures > before.count(payments.CaptureReversed.topic) or _ENDINGS & set(before):
        return None
    if payments.PaymentStopping.topic in before:
        return "payment.needs_attention", {"reason": "undo_failed"}
    if attempt.action == "capture":
        return "payment.needs_attention", {"reason": "retries_exhausted"}
    return None


def _row(logged: Logged[Any], kind: str, data: dict[str, Any]) -> dict[str, Any]:
    payment_id = data.pop("payment_id", None)
    return {
        "book": logged.book,
        "sequence": logged.sequence,
        "recorded_at": logged.recorded_at,
        "type": None if kind == _COMMONEST else kind,
        "payment_key": payment_id and payment_key(payment_id),
        "amount": data.pop("amount", None),
        "currency": data.pop("currency", None),
        "data": {name: value for name, value in data.items() if value is not None} or None,
    }


def _payment_row(logged: Logged[Any], payment: Payment, content: EventData) -> dict[str, Any]:
    request, (reference, order_id, _) = payment.request, text_of(payment)
    data = {
        "payment_id": payment.id,
        "reference": reference,
        "order_id": order_id,
        "amount": request.amount,
        "currency": request.currency,
    }
    return _row(logged, content[0], data | content[1])


def _payout_rows(batch: Batch) -> Iterator[dict[str, Any]]:
    events: list[Logged[PayoutMarked | OutcomeReversed]] = batch.events(
        PayoutMarked, OutcomeReversed
    )
    for logged in events:
        payout, event = batch.changed(Payout)[logged.stream], logged.event
        data = {"id": payout.id, "amount": payout.amount, "currency": payout.currency}
        if isinstance(event, OutcomeReversed):
            yield _row(logged, "payout.corrected", data)
        else:
            data |= {"reason": event.reason, "after_success": event.outcome == "returned"}
            yield _row(logged, f"payout.{STATUS[event.outcome]}", data)


def _transfer_rows(batch: Batch) -> Iterator[dict[str, Any]]:
    """A merchant learns of a transfer when it is booked, and never who is on the other side."""
    events: list[Logged[Any]] = batch.events(
        transfers.TransferRequested, transfers.TransferApproved, transfers.TransferReceived
    )
    for logged in events:
        if not getattr(logged.event, "awaits_approval", None):
            transfer = batch.changed(transfers.Transfer)[logged.stream]
            terms = transfer.terms
            data = {"id": transfer.id, "amount": terms.amount, "currency": terms.currency}
            kind = "transfer.sent" if terms.sender == logged.book else "transfer.received"
            yield _row(logged, kind, data | {"reason": terms.reverses and "reversal"})


def _reserve_and_debt_rows(batch: Batch) -> Iterator[dict[str, Any]]:
    fixed = {e.stream: e.event for e in batch.events(ReserveOpened) if e.event.release_at is None}
    for held in batch.events(ReserveChanged) if fixed else ():
        if opened := fixed.get(held.stream):
            data = {"id": held.stream, "amount": held.event.amount, "currency": opened.currency}
            yield _row(held, "reserve.held", data)
    for freed in batch.events(ReserveReleased):
        yield _row(freed, "reserve.released", {"id": freed.stream, **freed.event.model_dump()})
    for booked in batch.events(EntryBooked):
        if (entry := batch.changed(ManualEntry)[booked.stream]).merchant_id:
            ((currency, amount),) = entry.proposed.totals.items()
            kind = "debt.reinstated" if entry.proposed.reverses else "debt.written_off"
            yield _row(booked, kind, {"id": entry.id, "amount": amount, "currency": currency})


def _share_rows(batch: Batch) -> Iterator[dict[str, Any]]:
    """A seller gets its own amounts and its split's reference, and nothing else of the payment."""
    events: list[Logged[Any]] = batch.events(ShareOpened, ShareChanged)
    for logged in events:
        change = logged.event.first if type(logged.event) is ShareOpened else logged.event
        share, step = batch.changed(Share)[logged.stream], change.step
        if (kind := _OF_SHARES.get(step.kind)) and not change.refused:
            is_won = step.kind == "chargeback" and step.amount > 0
            reference = (step.split or share.split).reference
            data = {
                "id": share.id,
                "payment_id": share.payment_id,
                "reference": reference and reference.model_dump(),
                "amount": abs(step.amount),
                "currency": share.currency,
            }
            yield _row(logged, "share.funds_reinstated" if is_won else kind, data)


async def _project(batch: Batch) -> None:
    rows = list(_payout_rows(batch))
    rows += _transfer_rows(batch)
    rows += _share_rows(batch)
    rows += _reserve_and_debt_rows(batch)
    changed, tried = batch.changed(Payment), batch.changed(Attempt)
    for logged in batch.events(*_OF_PAYMENTS):
        payment = changed[logged.stream]
        if content := _of_payment(logged.event, payment):
            rows.append(_payment_row(logged, payment, content))

    candidates: list[tuple[Logged[Any], EventData | None]] = [
        (each, _of_attempt(each.event, tried[each.stream])) for each in batch.events(*_OF_ATTEMPTS)
    ]
    for parked in batch.events(attempts.AttemptParked):
        candidates.append((parked, await _of_parking(batch, parked.position, tried[parked.stream])))
    reportable = [
        (each, tried[each.stream].payment_id, content) for each, content in candidates if content
    ]
    owners = await batch.states({payment_id for _, payment_id, _ in reportable})
    rows += [
        _payment_row(each, owners[payment_id], content) for each, payment_id, content in reportable
    ]
    await insert(batch, "stored_notices", rows)
    for redacted in batch.events(RedactionRequested):
        if payment_now := changed.get(redacted.event.subject):
            await _redact(batch, payment_now)


async def _redact(batch: Batch, payment: Payment) -> None:
    cursor = await batch.connection.cursor(row_factory=dict_row).execute(
        "SELECT * FROM stored_notices WHERE book = %s"
        " AND sequence = ANY(ARRAY(SELECT sequence FROM stream_rows(%s)))",
        [payment.book, [payment.id, *payment.attempts]],
    )
    rows = await cursor.fetchall()
    for row in rows:
        kept = (row["data"] or {}).items()
        row["data"] = {x: y for x, y in kept if x not in ("reference", "order_id")} or None
    await upsert(batch, "stored_notices", rows, key=("book", "sequence"))


MODEL = ReadModel(_SCHEMA, _project)


def merchant_event_document(row: Mapping[str, Any]) -> dict[str, Any]:
    """The JSON of a merchant event, which is the same for polling and for webhooks."""
    data = {name: row[name] for name in ("payment_id", "amount", "currency")} | (row["data"] or {})
    return {
        "id": row["id"],
        "type": row["type"],
        "timestamp": rfc3339(row["recorded_at"]),
        "merchant_id": row["book"],
        "data": _BLANK | {"id": row["payment_id"]} | data,
    }


async def event_bounds(connection: AsyncConnection, book: str, page: PageRequest) -> PageRequest:
    """The request with its time bounds given as the sequences of events."""
    return await bounded_by_sequence(connection, "notices", book, page)


async def newest_events(connection: AsyncConnection, book: str, page: PageRequest) -> Page:
    select, page = "SELECT * FROM notices", await event_bounds(connection, book, page)
    return await fetch_page(connection, select, {"book = %s": book}, ["sequence"], page, "sequence")


async def events_after(
    connection: AsyncConnection, book: str, sequence: int, limit: int
) -> list[dict[str, Any]]:
    """A book's rows commit in sequence order, so a reader that pages forward misses none."""
    cursor = await connection.cursor(row_factory=dict_row).execute(
        "SELECT * FROM notices WHERE book = %s AND sequence > %s ORDER BY sequence LIMIT %s",
        [book, sequence, limit],
    )
    return await cursor.fetchall()


async def merchant_event(
    connection: AsyncConnection, book: str, event_id: str
) -> dict[str, Any] | None:
    if not is_id(event_id, "evt") or book_of(event_id) != book:
        return None
    rows = await events_after(connection, book, int(event_id[16:28], 16) - 1, 1)
    return rows[0] if rows and rows[0]["id"] == event_id else None
