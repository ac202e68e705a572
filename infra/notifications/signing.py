"""Signatures as the Standard Webhooks specification has them."""

import hmac
from base64 import b64encode

from domain.values import SECOND, Instant
from infra.installation import Installation
from orchestration.notifications.deliveries import Delivery


class Signer:
    def __init__(self, key: bytes) -> None:
        self._key = key

    @classmethod
    def of(cls, installation: Installation) -> "Signer":
        return cls(installation.key("merchant webhooks"))

    def secret(self, endpoint_id: str, salt: str) -> str:
        return "whsec_" + b64encode(self._secret(endpoint_id, salt)).decode()

    def fingerprint(self, request: str) -> str:
        return hmac.digest(self._key, f"request:{request}".encode(), "sha256").hex()

    def headers(self, delivery: Delivery, now: Instant) -> dict[str, str]:
        timestamp = str(now // SECOND)
        content = f"{delivery.event_id}.{timestamp}.".encode() + delivery.body
        signatures = (
            hmac.digest(self._secret(delivery.endpoint_id, secret.salt), content, "sha256")
            for secret in delivery.secrets
            if secret.signs_at(now)
        )
        return {
            "webhook-id": delivery.event_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": " ".join(f"v1,{b64encode(each).decode()}" for each in signatures),
        }

    def _secret(self, endpoint_id: str, salt: str) -> bytes:
        return hmac.digest(self._key, f"secret:{endpoint_id}:{salt}".encode(), "sha256")
