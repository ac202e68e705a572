"""P1: compares each payment in the providers' own books with our record of it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from devtools.simulation.model import captures
from devtools.simulation.model.evidence import Evidence, Json, Violation
from devtools.simulation.model.losses import changed_in

_AT_REST = ("authorized", "captured", "canceled", "failed")


def check(evidence: Evidence) -> Iterator[Violation]:
    charges: dict[str, list[Json]] = defaultdict(list)
    refunds: dict[str, list[Json]] = defaultdict(list)
    lost = changed_in(evidence.loss)
    for name, books in evidence.providers.items():
        for charge in books.charges:
            if charge["status"] != "declined":
                charges[charge["payment_id"]].append({**charge, "provider": name})
        for refund in books.refunds:
            refunds[refund["charge_id"]].append(refund)
        for what, made in (("charge", books.charges), ("refund", books.refunds)):
            asked = Counter(each["reference"] for each in made if each["status"] != "declined")
            for reference, count in asked.items():
                is_lost_refund = what == "refund" and reference in lost
                allowed = _charges_refunded(reference, made) if is_lost_refund else 1
                if reference and count > allowed + evidence.second_tabs.count(reference):
                    yield Violation("P1", f"{name} made the {what} {reference} {count} times")

    # A payment whose charge was lost may be charged once more. That one must then be undone.
    # So must what a shopper has paid from a second tab.
    tabs = Counter(each.partition("-")[0] for each in evidence.second_tabs)
    twice = [x for x, own in charges.items() for _ in own[1 + (x in lost) + tabs[x] :]]
    if len(twice) > evidence.late_requests:
        late = f"only {evidence.late_requests} requests reached a provider late"
        yield Violation("P1", f"{', '.join(twice)} had a second charge, and {late}")
    elif (bodies := evidence.late_bodies) is not None:
        for payment_id, count in Counter(twice).items():
            if count > sum(payment_id.encode() in body for body in bodies):
                yield Violation("P1", f"{payment_id} had a second charge without a late request")
    for merchant in evidence.merchants.values():
        for payment in merchant.payments:
            yield from _unfinished(payment)
            yield from captures.check(payment, charges[payment["id"]], lost)
            yield from _differences(payment, charges.pop(payment["id"], []), refunds)
    for payment_id in charges:
        yield Violation("P1", f"a provider has charged for {payment_id}, which we do not have")


def _charges_refunded(reference: str, refunds: Sequence[Json]) -> int:
    """A lost refund undoes a charge that has become a surplus, so its retry refunds the kept one.

    `_differences` still demands that the kept charge has exactly the merchant's refunds.
    """
    own = [each for each in refunds if each["reference"] == reference]
    is_of_one_payment = len({each["payment_id"] for each in own}) == 1
    return len({each["charge_id"] for each in own}) if is_of_one_payment else 1


def _unfinished(payment: Json) -> Iterator[Violation]:
    if payment["status"] not in _AT_REST:
        yield Violation("settles", f"{payment['id']} is still {payment['status']}")
    for part in (*payment["attempts"], *payment["captures"], *payment["refunds"]):
        if part["status"] in ("sent", "unknown", "pending"):
            yield Violation("settles", f"{part['id']} is still {part['status']}")


def _stands(charge: Json) -> bool:
    held: bool = charge["status"] == "authorized"
    return held or charge["captured"] > charge["refunded"] + charge["charged_back"]


def _differences(
    payment: Json, charges: list[Json], refunds: dict[str, list[Json]]
) -> Iterator[Violation]:
    name, status = payment["id"], payment["status"]
    if len(standing := [charge["id"] for charge in charges if _stands(charge)]) > 1:
        yield Violation("P1", f"{name} has {len(standing)} standing charges: {standing}")
    elif status in ("authorized", "captured"):
        fitting = [charge for charge in charges if _fits(payment, charge, refunds[charge["id"]])]
        if not any(standing in ([], [charge["id"]]) for charge in fitting):
            yield Violation("P1", f"we have {name} as {_summary(payment)}; providers, {charges}")
    elif standing and status in _AT_REST:
        yield Violation("P1", f"{name} is {status}, and its charge {standing[0]} stands")


def _fits(payment: Json, charge: Json, refunds: list[Json]) -> bool:
    if "multiple_captures" in payment:
        charge, refunds = captures.without_surplus(charge, refunds)
    done = [each for each in refunds if each["status"] == "succeeded"]
    said = [each for each in payment["refunds"] if each["status"] == "succeeded"]
    failed = {each["id"] for each in payment["refunds"] if each["status"] == "failed"}
    theirs = ("status", "currency", "amount", "captured", "refunded", "charged_back")
    return (
        tuple(charge[field] for field in theirs) == _summary(payment)
        and sorted(each["amount"] for each in done) == sorted(each["amount"] for each in said)
        and not any(each["reference"] in failed for each in done)
    )


def _summary(payment: Json) -> tuple[object, ...]:
    amounts = ("amount", "amount_captured", "amount_refunded", "amount_disputed")
    return payment["status"], payment["currency"], *(payment[field] for field in amounts)
