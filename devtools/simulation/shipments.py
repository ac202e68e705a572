"""What a merchant does with a hold that it captures in parts, as its goods ship."""

from random import Random
from typing import Any

from devtools.simulation.model.evidence import Json, Kind

IN_PARTS = {"capture": "manual", "multiple_captures": True}


def next_request(random: Random, payment: Json) -> tuple[Kind, Json]:
    """Many parts are equal, so that an amount does not identify its capture."""
    whole, luck = payment["amount"], random.random()
    body: dict[str, Any] = {}
    if payment["captures"] and luck < (0.3 if payment["amount_capturable"] else 0.9):
        capture = random.choice(payment["captures"])
        if random.random() < 0.6:
            body["amount"] = random.choice((capture["amount"], capture["amount"] // 3 + 1))
        return "refund", body | ({"capture_id": capture["id"]} if random.random() < 0.7 else {})
    if luck > 0.92:
        return "cancel", body
    if amount := random.choice((whole // 4, whole // 4, random.randint(1, whole // 2 + 1), None)):
        body["amount"] = amount
    return "capture", body | {"final": random.random() < 0.15}
