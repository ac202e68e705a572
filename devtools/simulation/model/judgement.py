"""Runs every check of the model on a run's evidence."""

from devtools.simulation.model import (
    bank,
    books,
    charges,
    debits,
    funds,
    history,
    lines,
    log,
    losses,
    payouts,
    reserves,
    shares,
    transfers,
)
from devtools.simulation.model.evidence import Evidence, Violation


def judge(evidence: Evidence) -> list[Violation]:
    """Returns the violations. The list is empty if every promise was kept."""
    entries = log.entries_of(evidence.log)
    evidence = losses.with_late_refunds_apart(losses.without_lost_holds(evidence))
    binding = losses.as_if_unanswered(evidence)
    asked = losses.without_recalled(binding)
    return [
        *charges.check(evidence),
        *losses.check(evidence),
        *history.check(binding, entries),
        *books.check(asked, entries),
        *funds.check(asked, entries),
        *(bank.check(evidence, entries) if evidence.bank else payouts.check(evidence)),
        *shares.check(evidence, entries),
        *transfers.check(binding, entries),
        *reserves.check(binding, entries),
        *debits.check(evidence, entries),
        *log.check(evidence),
        *lines.check(evidence, entries),
    ]
