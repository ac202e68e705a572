"""Every read model, and a version that changes whenever one of them does."""

from hashlib import sha256

from projections import (
    bank,
    cases,
    costs,
    delayed_work,
    deleted_cards,
    disputes,
    endpoints,
    incident_log,
    journal,
    ledger,
    manual_entries,
    merchant_events,
    merchants,
    operators,
    payments,
    payouts,
    periods,
    proof_of_funds,
    provider_errors,
    provider_refs,
    redactions,
    reserves,
    revocations,
    risk,
    running_totals,
    search,
    settlement,
    shares,
    transfers,
    unsettled,
)
from projections.model import ReadModel

# The order is part of the version, so changing it rebuilds every installation's read models.
MODELS: tuple[ReadModel, ...] = (
    cases.MODEL,
    costs.MODEL,
    deleted_cards.MODEL,
    endpoints.MODEL,
    incident_log.MODEL,
    journal.MODEL,
    ledger.MODEL,
    merchants.MODEL,
    merchant_events.MODEL,
    operators.MODEL,
    payments.MODEL,
    provider_refs.MODEL,
    disputes.MODEL,
    payouts.MODEL,
    periods.MODEL,
    revocations.MODEL,
    risk.MODEL,
    delayed_work.MODEL,
    unsettled.MODEL,
    settlement.MODEL,
    running_totals.MODEL,
    provider_errors.MODEL,
    reserves.MODEL,
    manual_entries.MODEL,
    transfers.MODEL,
    shares.MODEL,
    redactions.MODEL,
    bank.MODEL,
    # These index the tables of those above.
    proof_of_funds.MODEL,
    search.MODEL,
)

VERSION = sha256("".join(f"{m.revision}{m.schema}" for m in MODELS).encode()).hexdigest()[:16]
