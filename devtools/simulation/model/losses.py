"""What an accepted loss excuses. It is P2, only for what the lost events were about.

Money that moved is never excused. A hold may be: a provider that cannot be listed tells of one only
by a webhook, and that was lost too.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from devtools.simulation.model.evidence import PLATFORM, Call, Evidence, Json, Loss, Violation
from devtools.simulation.model.log import events


def made_in(loss: Loss | None) -> set[str]:
    """The objects whose first event was lost."""
    return {row["stream"] for row in loss.rows if row["version"] == 1} if loss else set()


def changed_in(loss: Loss | None) -> set[str]:
    """The objects with any lost event, and the payments that they belong to."""
    names = set()
    for row in loss.rows if loss else ():
        names |= {row["stream"], row["stream"].partition("-")[0]}
        names.add(json.loads(row["state"]).get("instruction", {}).get("payment_id"))
    return names - {None}


def without_lost_holds(evidence: Evidence) -> Evidence:
    """Leaves out a lost payment's holds that no provider could report. They moved no money."""
    if evidence.loss is None:
        return evidence
    changed, streams = changed_in(evidence.loss), {row["stream"] for row in evidence.log}
    from_lines = {row["stream"] for row in evidence.log if row["topic"] == "attempt.recalled.v1"}
    # The log kept the challenge and lost its outcome, so it never had the hold's id.
    streams -= {row["stream"] for row in evidence.log if _abandons_a_challenge(row)}
    ours = {x["id"]: dict(x) for each in evidence.merchants.values() for x in each.payments}
    providers = {}
    for name, books in evidence.providers.items():
        charges = []
        for charge in books.charges:
            payment, status = ours.get(charge["payment_id"], {}), charge["status"]
            is_lost = charge["payment_id"] in changed
            is_untold = is_lost and not books.can_be_listed
            is_unknown = charge["reference"] not in streams and not charge["captured"]
            if is_unknown and (is_untold or (is_lost and status == "voided")):
                continue
            if is_untold and status == "voided" and _is_held_by(payment, charge):
                status = "authorized"
            if is_untold and charge["reference"] in from_lines:
                # A settlement line has the amount that was captured, not that of the hold.
                payment["amount"] = charge["amount"]
            charges.append({**charge, "status": status})
        providers[name] = books._replace(charges=charges)
    merchants = {
        name: each._replace(payments=[ours[x["id"]] for x in each.payments])
        for name, each in evidence.merchants.items()
    }
    return replace(evidence, providers=providers, merchants=merchants)


def with_late_refunds_apart(evidence: Evidence) -> Evidence:
    """A lost log had sent a refund, and a seller could not pay when it was collected again.

    That refund has failed. What the provider paid must be booked as another, and have a case.
    """
    cases = {case["subject"] for _, case in events(evidence.log, "case.opened.v1")}
    refused = {
        refund["id"]
        for merchant in evidence.merchants.values()
        for payment in merchant.payments
        for refund in payment["refunds"]
        if refund["failure_code"] == "insufficient_funds"
    }
    return _without_references(evidence, refused & cases & changed_in(evidence.loss))


def _without_references(evidence: Evidence, names: set[str]) -> Evidence:
    """Makes these refunds look as if they had been made in their provider's dashboard."""
    providers = {
        name: each._replace(
            refunds=[
                {**x, "reference": None} if x["reference"] in names else x for x in each.refunds
            ]
        )
        for name, each in evidence.providers.items()
    }
    return replace(evidence, providers=providers)


def _abandons_a_challenge(row: Json) -> bool:
    if row["topic"] != "attempt.abandoned.v1":
        return False
    return bool(json.loads(row["state"])["answer"].get("code") == "challenge_abandoned")


def _is_held_by(payment: Json, charge: Json) -> bool:
    approved = [x["id"] for x in payment.get("attempts", ()) if x["status"] == "approved"]
    return charge["reference"] in approved and payment["status"] == "authorized"


def as_if_unanswered(evidence: Evidence) -> Evidence:
    """A response based on lost events counts as no response: its request may be missing."""
    loss = evidence.loss
    if loss is None:
        return evidence
    changed, books = changed_in(loss), {PLATFORM, *(row["book"] for row in loss.rows)}

    def is_void(call: Call) -> bool:
        about = {call.answer.get("id"), call.payment_id}
        reads_funds = call.kind == "get_balances" or not call.acknowledged
        rests_on_it = bool(about & changed) or (reads_funds and call.merchant in books)
        return call.invoked < loss.at and rests_on_it

    calls = [x._replace(status=None, answer={}) if is_void(x) else x for x in evidence.calls]
    # A lost refund that undid a charge had no caller, like one from a provider's dashboard.
    undoings = {name for name in made_in(loss) if "-r" in name}
    return _without_references(replace(evidence, calls=calls), undoings)


def without_recalled(evidence: Evidence) -> Evidence:
    """A recovered refund or payout has already happened, so our limits do not apply."""
    lost = made_in(evidence.loss)
    return replace(evidence, calls=[x for x in evidence.calls if x.answer.get("id") not in lost])


def was_adopted_after_its_refund(case: Json, evidence: Evidence) -> bool:
    """The case is about a charge that the lost log refunded, and that a retry or a lookup found.

    The merchant was then told that the payment is captured, so a person has to decide. That holds
    even if the refund failed, since the lost log did not want the charge. A check may find the
    charge too, but only if the refund's request was late, so that the provider could not show it.
    """
    if case["kind"] != "conflicting_reports":
        return False
    lost = made_in(evidence.loss)
    sent = {row["stream"] for row in evidence.log if row["topic"] == "attempt.started.v1"}
    late = b" ".join(evidence.late_bodies or ())
    return any(
        charge["payment_id"] == case["payment_id"]
        and (charge["reference"] in sent or f"{charge['reference']}-r1".encode() in late)
        and f"{charge['reference']}-r1" in lost
        and case["subject"].startswith("ref_")
        and case["amount"] == charge["captured"]
        and any(
            (each["charge_id"], each["amount"]) == (charge["id"], charge["captured"])
            for each in books.refunds
        )
        for books in evidence.providers.values()
        for charge in books.charges
    )


def check(evidence: Evidence) -> Iterator[Violation]:
    """What was made before the loss is still there, even if its later history is not."""
    shown, lost = _shown(evidence), made_in(evidence.loss)
    for call in evidence.calls if evidence.loss else ():
        name = call.answer.get("id") if call.acknowledged else None
        if name and name not in shown and name not in lost:
            yield Violation("P2", f"{name} is missing, and was no part of the accepted loss")


def _shown(evidence: Evidence) -> set[str]:
    names = {*evidence.merchants, *(each["id"] for each in evidence.transfers)}
    names |= {row["stream"] for row in evidence.log if row["topic"] == "reserve.opened.v1"}
    for merchant in evidence.merchants.values():
        parts: list[Sequence[Json]] = [merchant.payments, merchant.payouts]
        parts += [x[kind] for x in merchant.payments for kind in ("captures", "refunds")]
        names |= {each["id"] for part in parts for each in part}
    return names
