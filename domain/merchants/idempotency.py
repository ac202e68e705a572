"""Idempotency keys for creating a merchant or an API key.

Other objects derive their id from the idempotency key. These two have a random id and secret, and
may be in any shard. So the house book first records what to create, and every repeat of the request
creates that same object.
"""

from dataclasses import dataclass
from typing import NamedTuple

from domain.core.decision import Command, Decision
from domain.core.events import Opening
from domain.core.refusals import key_reused


class Issuance(NamedTuple):
    """An API key that is to be issued, and the book that it gives access to."""

    request: str
    """The request's body, as JSON with sorted names and no default values."""
    book: str
    digest: str
    sealed_seed: str
    """The new key is derived from this and from its maker's key, which is not stored."""
    maker: str


class IdempotencyKeyUsed(Opening[Issuance]):
    topic = "idempotency_key.used.v1"

    request: str
    book: str
    digest: str
    sealed_seed: str
    maker: str

    def open(self, stream: str) -> Issuance:
        return Issuance(self.request, self.book, self.digest, self.sealed_seed, self.maker)


@dataclass(frozen=True, kw_only=True)
class UseIdempotencyKey(Command[Issuance]):
    """Returns what the key's first use recorded."""

    stream: str
    issuance: Issuance
    earlier_forms: tuple[str, ...] = ()
    """The same request as earlier releases stored it. These are compared, and never stored."""

    def streams(self) -> tuple[str, ...]:
        return (self.stream,)

    def decide(self, decision: Decision) -> Issuance:
        first = decision.find(self.stream, Issuance)
        if first is None:
            return decision.open(self.stream, IdempotencyKeyUsed(**self.issuance._asdict()))
        if first.request not in (self.issuance.request, *self.earlier_forms):
            raise key_reused()
        return first
