"""Payments with several captures: each is made once, and no hold outlasts the last of them."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from devtools.simulation.model.evidence import Json, Violation


def standing(payment: Json) -> list[Json]:
    return [each for each in payment["captures"] if each["status"] == "succeeded"]


def without_surplus(charge: Json, refunds: Sequence[Json]) -> tuple[Json, list[Json]]:
    """Leaves out the captures that came after they were given up, and have been refunded."""
    undoing = [x for x in refunds if (x["reference"] or "").startswith(f"{charge['reference']}-r")]
    undone = sum(each["amount"] for each in undoing if each["status"] == "succeeded")
    rest = {name: charge[name] - undone for name in ("captured", "refunded")}
    if undone and not rest["captured"] and charge["held"]:
        rest["status"] = "authorized"
    return {**charge, **rest}, [each for each in refunds if each not in undoing]


def check(payment: Json, charges: Sequence[Json], lost: Collection[str]) -> Iterator[Violation]:
    name = payment["id"]
    made = [each for charge in charges for each in charge.get("captures", ())]
    for charge in charges:
        asked = Counter(each["reference"] for each in charge.get("captures", ()))
        if twice := [reference for reference, count in asked.items() if reference and count > 1]:
            yield Violation("P1", f"the capture {twice[0]} was made more than once")
        is_open = payment.get("amount_capturable") or name in lost
        if charge["captured"] and charge.get("held") and not is_open:
            yield Violation("P1", f"{name} takes no further capture, and {charge['held']} is held")
    if "multiple_captures" not in payment:
        return
    ours = [each["amount"] for each in standing(payment)]
    if sum(ours) != payment["amount_captured"] or sum(ours) > payment["amount"]:
        yield Violation("P3", f"{name} has captures of {ours}, and {payment['amount_captured']}")
    if Counter(ours) - Counter(each["amount"] for each in made):
        yield Violation("P1", f"{name} has captures of {ours}; its provider, {made}")
