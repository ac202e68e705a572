"""What an original that has been stopped knows, and no provider can be asked for."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from psycopg import AsyncConnection

from domain.payments.attempt import Attempt
from domain.payments.payment import Payment
from domain.payouts.batches import BatchExported, PayoutBatch
from domain.payouts.recalling import LostBatch
from domain.providers import Answer, AttemptReport, Outcome
from domain.values import Instant
from infra.database import Database
from infra.log.folding import folded

_OUTCOMES: dict[str, Outcome] = {
    "approved": "approved",
    "pending": "pending",
    "reversed": "reversed",
}


class Testimony(NamedTuple):
    """Of one authorization at a provider that cannot be listed."""

    provider: str
    reports: list[AttemptReport]
    """Its own comes first."""
    is_surplus: bool
    captures_itself: bool


class Remains(NamedTuple):
    batches: list[LostBatch]
    testimonies: list[Testimony]


async def read_remains(
    databases: Sequence[Database], since: Instant, unlisted: Collection[str]
) -> Remains:
    """From the log itself: the read models of a stopped original may be behind for good."""
    remains = Remains([], [])
    for database in databases:
        async with database.own_connection() as connection:
            for stream in await _streams(connection, since, BatchExported.topic):
                if batch := await folded(connection, stream, PayoutBatch):
                    remains.batches.append(_as_exported(batch))
            payments = set()
            for stream in await _streams(connection, since, "attempt.%") if unlisted else ():
                attempt = await folded(connection, stream, Attempt)
                if attempt and attempt.provider in unlisted:
                    payments.add(attempt.payment_id)
            for payment_id in sorted(payments):
                told = await _testimonies(connection, payment_id)
                remains.testimonies.extend(each for each in told if each.provider in unlisted)
    return remains


async def _streams(connection: AsyncConnection, since: Instant, topic: str) -> list[str]:
    cursor = await connection.execute(
        "SELECT DISTINCT stream FROM events WHERE recorded_at >= %s AND topic LIKE %s",
        [since, topic],
    )
    return [stream for (stream,) in await cursor.fetchall()]


def _as_exported(batch: PayoutBatch) -> LostBatch:
    file = batch.file_digest or "", batch.ticket or "", batch.delivered
    return LostBatch(batch.number, batch.currency, batch.lines, batch.made_by, *file)


async def _testimonies(connection: AsyncConnection, payment_id: str) -> list[Testimony]:
    payment = await folded(connection, payment_id, Payment)
    if payment is None:
        return []
    found = [await folded(connection, stream, Attempt) for stream in payment.attempts]
    attempts = [each for each in found if each]
    return [
        _testimony(payment, each, [other for other in attempts if other.approval == each.id])
        for each in attempts
        if each.action == "authorize" and each.status in ("approved", "voided")
    ]


def _testimony(payment: Payment, authorization: Attempt, operations: list[Attempt]) -> Testimony:
    """What is in doubt is left out: a retry of it has the same key at the provider."""

    def report(attempt: Attempt, answer: Answer, capture: str | None = None) -> AttemptReport:
        return AttemptReport(
            action=attempt.action,
            answer=answer.model_copy(update={"provider_ref": attempt.provider_ref}),
            reference=attempt.id,
            approval_ref=authorization.provider_ref,
            amount=attempt.amount,
            currency=attempt.instruction.currency,
            capture_reference=capture,
        )

    adopted = authorization.id == payment.approval
    capture = next(
        (x for x in operations if x.action == "capture" and x.status == "approved"), None
    )
    answer = Answer(outcome="voided")
    if authorization.status == "approved":
        captured = authorization.captured or (payment.captured if adopted else 0)
        known = authorization.answer or answer
        answer = known.model_copy(update={"outcome": "approved", "captured": captured})
    reports = [report(authorization, answer, capture.id if capture else None)]
    reports += [
        report(each, Answer(outcome=_OUTCOMES[each.status]))
        for each in operations
        if each.status in _OUTCOMES and each.action != "void" and each is not capture
    ]
    return Testimony(
        authorization.provider,
        reports,
        is_surplus=not adopted or bool(payment.ending and not payment.captured_by),
        captures_itself=payment.request.capture == "automatic" and not payment.is_held,
    )
