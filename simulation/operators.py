"""What the manual asks of a person once an outage is over. It takes no step on a guess."""

from collections.abc import Iterator
from typing import Any

from domain.cases import Case, Remedy
from domain.decision import Command
from domain.payments.attempt import Attempt
from domain.payments.operators import RedriveDeadLetter, SettleUnknown
from domain.payments.payment import Payment
from domain.settlement.casework import ProposeRemedy
from sandbox.books import Books
from simulation.site import Site


def chores(site: Site) -> Iterator[Command[Any]]:
    for database in site.databases[site.home]:
        for case in database.models.all(Case):
            if case.is_open and case.opened.kind == "refunded_without_capture":
                file = database.models.file(case.opened.payment_id or "")
                if not (file.payment.refunded or file.payment.refunding):
                    yield ProposeRemedy(
                        case_id=case.id,
                        remedy=Remedy(action="dismiss"),
                        by="Operator",
                        why="The refund failed too.",
                        thresholds=site.settings.reconciliation.thresholds(),
                    )
        for payment in database.models.all(Payment):
            file = database.models.file(payment.id)
            if file.is_dead_letter:
                yield RedriveDeadLetter(payment_id=payment.id, why="The outage is over.")
            for attempt in file.attempts:
                if _only_a_person_can_tell(site, attempt):
                    yield _from_the_dashboard(
                        site.providers.by_name[attempt.provider].backend.books, attempt
                    )


def _only_a_person_can_tell(site: Site, attempt: Attempt) -> bool:
    """Its provider has no lookup, and has lost webhooks, forgotten its key or kept a 500 for it."""
    struck = site.scene.tally.faults
    return (
        attempt.escalated
        and attempt.status in ("unknown", "pending")
        and site.settings.providers[attempt.provider].protocol == "adyen"
        and bool(struck["webhook_lost"] or struck["days_pass"] or struck["provider_error_500"])
        and not site.providers.letters_owed
    )


def _from_the_dashboard(books: Books, attempt: Attempt) -> SettleUnknown:
    charge, found = books.charges.get(attempt.instruction.approval_ref or ""), []
    if attempt.action == "authorize":
        found = [
            c.id for c in books.charges.values() if c.reference == attempt.id and not c.decline_code
        ]
    elif attempt.action == "refund":
        found = [r.id for r in books.refunds.values() if r.reference == attempt.id]
    elif charge and attempt.action == "void" and charge.status == "voided":
        found = [""]
    elif charge and charge.capture and charge.capture.reference == attempt.id:
        found = [charge.capture.source_id]
    return SettleUnknown(
        payment_id=attempt.payment_id,
        attempt_id=attempt.id,
        outcome="approved" if found else "not_done",
        evidence="The provider's dashboard.",
        provider_ref=(found[0] or None) if found else None,
    )
