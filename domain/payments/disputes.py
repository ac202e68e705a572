"""Disputes. Money is booked from each movement that the provider reports, never from a status."""

from domain.ids import derive_id
from domain.ledger import SUSPENSE
from domain.money import format_money
from domain.payments import postings
from domain.payments.attempt import Attempt
from domain.payments.desk import Desk
from domain.payments.payment import Dispute, DisputeFundsMoved, DisputeUpdated
from domain.providers import DisputeMovement, DisputeReport
from domain.refusals import conflict


def require_capture(desk: Desk, authorization: Attempt) -> None:
    """A report that presumes a capture waits for it, so that the order of arrival is immaterial."""
    adopted = authorization.id == desk.payment.approval
    if not authorization.captured and not (adopted and desk.payment.captured_by):
        raise conflict("too_early", "The capture that this report follows is not known yet.")


def hear_dispute(desk: Desk, authorization: Attempt, report: DisputeReport) -> None:
    require_capture(desk, authorization)
    provider = authorization.provider
    if report.currency != authorization.instruction.currency:
        amount = format_money(report.amount, report.currency)
        summary = f"{provider} reports a dispute of {amount}, in another currency than the payment."
        desk.open_case("dispute_in_other_currency", authorization, summary)
        return

    dispute_id = derive_id("dsp", desk.book, f"{provider}:{report.dispute_ref}")
    known = _find(desk, dispute_id)
    if known is None or report.stage > known.news.stage:
        updated = DisputeUpdated(
            dispute_id=dispute_id,
            approval=authorization.id,
            provider_ref=report.dispute_ref,
            status=report.status,
            stage=report.stage,
            amount=report.amount,
            currency=report.currency,
            reason=report.reason,
            respond_by=report.respond_by,
        )
        desk.record(updated)
    booked = {movement.key for movement in known.movements} if known else set()
    for movement in report.movements:
        if movement.key not in booked:
            booked.add(movement.key)
            move_funds(desk, authorization, dispute_id, movement)


def move_funds(
    desk: Desk, authorization: Attempt, dispute_id: str, movement: DisputeMovement
) -> None:
    """A fact: booked in full, even above the payment and into the negative."""
    surplus = desk.is_surplus(authorization)
    entry = postings.chargeback(
        authorization.provider,
        authorization.instruction.currency,
        amount=movement.amount,
        funds=SUSPENSE if surplus else desk.payment.funds,
    )
    moved = DisputeFundsMoved(
        dispute_id=dispute_id,
        key=movement.key,
        amount=movement.amount,
        aliases=movement.aliases,
        surplus=surplus,
    )
    desk.record(moved)
    kind = "chargeback" if movement.amount > 0 else "chargeback_reversed"
    desk.post(kind, f"{dispute_id}/{movement.key}", entry)


def _find(desk: Desk, dispute_id: str) -> Dispute | None:
    return next((dispute for dispute in desk.payment.disputes if dispute.id == dispute_id), None)
