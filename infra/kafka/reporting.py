"""The pseudonymized feed for global reporting, which is all that may leave a residency domain.

Messages contain only the fields listed here, so a new event or field is not exported until it is
added. Add only numbers, flags, ids, and values that our own code or settings choose. Never add a
token, a provider's reference, or text from a merchant, an operator or a provider.
"""

import hmac
from collections.abc import Mapping
from typing import Any

import orjson

from domain.core.ids import HOUSE
from infra.event_store.rows import Row
from infra.kafka.envelope import cloud_headers
from infra.kafka.ports import Message

ALLOWED: Mapping[str, tuple[str, ...]] = {
    "payment.requested.v1": (
        "request.amount",
        "request.currency",
        "request.capture",
        "request.initiator",
    ),
    "payment.routed.v1": ("attempt_id", "provider"),
    "payment.authorized.v1": (),
    "payment.captured.v1": ("attempt_id", "amount", "fee"),
    "payment.capture_reversed.v1": ("amount", "fee"),
    "payment.capture_booked.v1": ("attempt_id", "amount", "fee", "surplus"),
    "payment.capture_failed.v1": ("attempt_id", "amount", "fee", "surplus"),
    "payment.canceled.v1": (),
    "payment.failed.v1": (),
    "payment.refund_succeeded.v1": ("refund_id", "amount", "fee_share"),
    "payment.refund_failed.v1": ("refund_id", "amount", "fee_share", "after_success"),
    "payment.dispute_updated.v1": ("dispute_id", "status", "amount", "currency"),
    "balance.entry_posted.v1": ("kind", "payment_id", "effective_at", "postings"),
}


class Pseudonymizer:
    """Builds reporting messages. Each id gets a stable pseudonym, derived with the domain's key."""

    def __init__(self, key: bytes, domain: str) -> None:
        self._key = key
        self._source = f"/domains/{domain}"

    def pseudonym(self, identifier: str) -> str:
        return hmac.digest(self._key, identifier.encode(), "sha256")[:16].hex()

    def message(self, row: Row) -> Message | None:
        if row.topic not in ALLOWED:
            return None
        event, data = orjson.loads(row.state), {}
        for path in ALLOWED[row.topic]:
            value = event
            for name in path.split("."):
                value = value.get(name)
            if value is not None:
                data[name] = self._pseudonymize(name, value)
        headers = cloud_headers(
            # The hash itself would let someone test guesses at what the event holds.
            event_id=self.pseudonym(row.hash.hex()),
            source=self._source,
            topic=f"reporting.{row.topic}",
            at=row.recorded_at,
        )
        headers |= {
            "ce_subject": self.pseudonym(row.stream),
            "ce_position": str(row.position),
            "ce_epoch": str(row.epoch),
        }
        return Message(self.pseudonym(row.book).encode(), orjson.dumps(data), headers)

    def epoch_began(self, row: Row) -> Message:
        """The marker which says that earlier epochs' events from this position on are void."""
        headers = cloud_headers(
            event_id=self.pseudonym(f"epoch {row.hash.hex()}"),
            source=self._source,
            topic="reporting.epoch.began.v1",
            at=row.recorded_at,
        )
        headers |= {"ce_position": str(row.position), "ce_epoch": str(row.epoch)}
        return Message(self.pseudonym(HOUSE).encode(), b"{}", headers)

    def _pseudonymize(self, name: str, value: Any) -> Any:
        if name.endswith("_id"):
            return self.pseudonym(value)
        if name == "postings":
            # What follows an account's colon can be a name that an operator typed.
            return [[account.partition(":")[0], *money] for account, *money in value]
        return value
