"""An operator who follows the manual after an outage, and acts only on evidence."""

from collections.abc import Iterator
from typing import Any

from devtools.sandbox.books import Charge
from devtools.sandbox.provider import Provider
from devtools.simulation.scheduler import clock
from devtools.simulation.site import Site
from devtools.simulation.stores.models import MemoryModels
from domain.core.decision import Command
from domain.core.values import HOUR
from domain.operations.cases import Case, Resolution
from domain.payments.attempt import Attempt
from domain.payments.operators import RedriveDeadLetter, ResolveUnknownOutcome
from domain.payments.payment import Payment
from domain.payments.providers import read_reference
from domain.settlement.cases import ProposeResolution

_STORED_ERRORS = tuple(
    f"provider_{mode}"
    for mode in ("error_500", "error_500_before", "error_500_midway", "misconfigured")
)


def chores(site: Site) -> Iterator[Command[Any]]:
    for database in site.databases[site.home]:
        for case in database.models.all(Case):
            if case.is_open and case.opened.kind == "refunded_without_capture":
                state = database.models.payment_state(case.opened.payment_id or "")
                if not (state.payment.refunded or state.payment.refunding):
                    yield ProposeResolution(
                        case_id=case.id,
                        resolution=Resolution(action="dismiss"),
                        by="Operator",
                        why="The refund failed too.",
                        thresholds=site.settings.reconciliation.thresholds(),
                    )
            if case.is_open and _is_late_refund(database.models, case):
                yield ProposeResolution(
                    case_id=case.id,
                    resolution=Resolution(action="dismiss"),
                    by="Operator",
                    why="The shopper was not paid another way.",
                    thresholds=site.settings.reconciliation.thresholds(),
                )
            if case.is_open and _is_void_of_an_expired_hold(site, database.models, case):
                yield ProposeResolution(
                    case_id=case.id,
                    resolution=Resolution(action="dismiss"),
                    by="Operator",
                    why="The hold had expired, and nothing was captured.",
                    thresholds=site.settings.reconciliation.thresholds(),
                )
        for payment in database.models.all(Payment):
            state = database.models.payment_state(payment.id)
            if state.is_dead_letter:
                yield RedriveDeadLetter(payment_id=payment.id, why="The outage is over.")
            for attempt in state.attempts:
                if _only_a_person_can_tell(site, attempt):
                    yield _from_the_dashboard(site.providers.by_name[attempt.provider], attempt)


def _is_late_refund(models: MemoryModels, case: Case) -> bool:
    """Whether the case is about a refund that was paid after it or its retry was given up."""
    refund = models.find(case.opened.subject, Attempt)
    if refund is None or refund.action != "refund":
        return False
    is_given_up = bool(refund.earlier) or refund.code == "insufficient_funds"
    return is_given_up and case.opened.kind == "conflicting_reports"


def _is_void_of_an_expired_hold(site: Site, models: MemoryModels, case: Case) -> bool:
    """An operator saw that the hold was gone, and its provider's refusal of the void came later."""
    void = models.find(case.opened.subject, Attempt)
    if void is None or (void.action, case.opened.kind) != ("void", "conflicting_reports"):
        return False
    provider = site.providers.by_name[void.provider]
    charge = provider.find_charge(void.instruction.approval_ref or "")
    is_gone = charge is not None and charge.status == "voided" and not charge.captured
    return is_gone and bool(site.scene.tally.faults["hold_expired"])


def _only_a_person_can_tell(site: Site, attempt: Attempt) -> bool:
    if not attempt.escalated or attempt.status not in ("unknown", "pending"):
        return False
    struck = site.scene.tally.faults
    if site.settings.providers[attempt.provider].protocol == "adyen":
        # It has no lookup, and has lost webhooks, forgotten the key or kept a 500 for it.
        is_mute = any(struck[fault] for fault in ("webhook_lost", "days_pass", *_STORED_ERRORS))
        return (is_mute or site.scene.plan.has_loss) and not site.providers.webhooks_owed
    # Lookups find nothing, and the key is too old to be sent again or has a 500 kept for it.
    is_spent = (attempt.due_at or 0) > clock() + HOUR
    # So is an authorization's key that a lost log had used for another amount.
    is_spent |= attempt.code == "idempotency_error" and attempt.action == "authorize"
    is_stored = attempt.answer is not None and bool(attempt.answer.error_is_stored)
    if attempt.action == "capture" and attempt.instruction.multiple_captures:
        return attempt.checks > 3 and (is_spent or is_stored or attempt.code == "idempotency_error")
    # A single capture or a void then goes under a new key, and needs nobody.
    return (
        attempt.checks > 3 and (is_spent or is_stored) and attempt.action not in ("capture", "void")
    )


def _from_the_dashboard(provider: Provider, attempt: Attempt) -> ResolveUnknownOutcome:
    books, reference = provider.backend.books, attempt.id
    charge = provider.find_charge(attempt.instruction.approval_ref or "")
    found: list[tuple[str | None, int]] = []
    if attempt.action == "authorize":
        made = (c for c in books.charges.values() if c.reference == reference)
        found = [(c.intent_id or c.id, c.captured) for c in made if not c.decline_code]
    elif charge and attempt.action == "refund":
        # After a loss, a refund of the payment's other charge may have the same reference.
        refunds = (r for r in books.refunds.values() if r.charge is charge)
        found = [(r.id, 0) for r in refunds if r.reference == reference]
    elif charge and attempt.releases_remainder:
        found = [] if charge.is_held else [(None, 0)]
    elif charge and attempt.instruction.multiple_captures:
        found = [(ref, 0) for ref in _ids_of_capture(charge, attempt)]
    elif charge and attempt.action == "void" and charge.status == "voided":
        found = [(None, 0)]
    elif charge and attempt.action == "capture" and charge.capture:
        # After a loss, the dashboard may show an earlier capture under another reference.
        is_own = read_reference(charge.capture.reference)[0] in (None, reference)
        # A retry may have given it a second id.
        ref = attempt.provider_ref or charge.intent_id or charge.capture.source_id
        found = [(ref, 0)] if is_own else []
    provider_ref, captured = found[0] if found else (None, 0)
    return ResolveUnknownOutcome(
        payment_id=attempt.payment_id,
        attempt_id=attempt.id,
        outcome="approved" if found else "not_done",
        evidence="The provider's dashboard.",
        provider_ref=provider_ref,
        captured=captured,
    )


def _ids_of_capture(charge: Charge, attempt: Attempt) -> list[str]:
    """Stripe shows one of several captures in the payment's metadata, and Adyen by reference."""
    if charge.intent_id:
        mark = charge.metadata.get(attempt.id, "")
        return [charge.intent_id] if mark.startswith(f"amount={attempt.amount} ") else []
    return [
        attempt.provider_ref or each.source_id
        for each in charge.captures
        if (read_reference(each.reference)[0], each.gross) == (attempt.id, attempt.amount)
    ]
