"""How a captured payment is divided, as its own book sees it, and who bears what comes back.

Amounts here are before fees. The rest of the payment is its own merchant's, and counts as one more
share wherever something is divided pro rata.
"""

from collections.abc import Mapping
from typing import NamedTuple

from domain.core.money import apportion
from domain.transfers.splits import ShareStep, Split

OWN = "rest"
"""Stands for the payment's own merchant among the ids of the sellers."""


class Part(NamedTuple):
    """One seller's share."""

    split: Split
    refunded: int = 0
    """Refunds that are done or under way."""
    steps: tuple[ShareStep, ...] = ()
    noted: int = 0
    """How many of the steps are known to have arrived."""
    refused: tuple[int, ...] = ()

    @property
    def due(self) -> tuple[ShareStep, ...]:
        return self.steps[self.noted :]


class RefundParts(NamedTuple):
    amounts: Mapping[str, int]
    """By seller."""
    is_counted: bool = True
    """False once the refund has failed."""
    awaited: frozenset[str] = frozenset()
    refused: frozenset[str] = frozenset()


class Division(NamedTuple):
    amount: int
    """The whole capture. It stays set if the capture is reversed."""
    parts: Mapping[str, Part]
    refunds: Mapping[str, RefundParts] = {}
    disputed: Mapping[str, int] = {}
    """What chargebacks have taken from each share, and from the rest. Never more than it had."""
    excess: Mapping[str, int] = {}
    """What they took beyond the shares, and the platform has assigned to these sellers."""
    movements: int = 0

    @property
    def sent(self) -> int:
        return sum(part.split.amount for part in self.parts.values())

    @property
    def shares(self) -> dict[str, int]:
        """What each seller, and `OWN`, had before any refund."""
        sellers = {seller: part.split.amount for seller, part in self.parts.items()}
        return {**sellers, OWN: self.amount - self.sent}

    @property
    def refunded(self) -> int:
        return sum(part.refunded for part in self.parts.values())

    @property
    def is_delivering(self) -> bool:
        return any(part.due for part in self.parts.values())

    def charged_back(self, seller: str) -> int:
        return self.disputed.get(seller, 0) + self.excess.get(seller, 0)

    def counted_for(self, refund_id: str) -> Mapping[str, int]:
        refund = self.refunds.get(refund_id)
        return refund.amounts if refund and refund.is_counted else {}

    def unrefunded(self, refunds: int) -> dict[str, int]:
        """What refunds have left of each share. `refunds` is the total of all of the payment's."""
        sellers = {seller: p.split.amount - p.refunded for seller, p in self.parts.items()}
        left = {**sellers, OWN: self.amount - refunds - sum(sellers.values())}
        # One of several captures can fail after a refund of it.
        return {who: max(0, amount) for who, amount in left.items()}

    def left(self, refunds: int) -> dict[str, int]:
        """What can still be refunded of each share."""
        unrefunded = self.unrefunded(refunds)
        return {who: amount - self.disputed.get(who, 0) for who, amount in unrefunded.items()}

    def pro_rata(self, amount: int, refunds: int) -> dict[str, int]:
        """Divide a refund. One made at the provider can also take what is charged back, or more."""
        first = _up_to(amount, self.left(refunds))
        second = _up_to(amount - sum(first.values()), self.disputed)
        return {s: part for s in self.parts if (part := first[s] + second.get(s, 0))}

    def bearing(self, chargebacks: int, refunds: int) -> "Division":
        """Spread the payment's chargebacks over the shares, moving as little as possible.

        Nobody bears more than its share while another has something left. That also holds after a
        refund fails or is made at the provider, so returning the whole leaves every share at zero.
        """
        total, room = max(0, chargebacks), self.unrefunded(refunds)
        borne = {who: min(self.disputed.get(who, 0), room[who]) for who in room}
        if (gap := total - sum(borne.values())) > 0:
            more = _up_to(gap, {who: room[who] - borne[who] for who in room})
            borne = {who: borne[who] + more[who] for who in room}
        elif gap:
            less = apportion(-gap, borne)
            borne = {who: borne[who] - less[who] for who in room}
        excess = _up_to(total - sum(borne.values()), self.excess)
        return self._replace(disputed=_without_zeros(borne), excess=_without_zeros(excess))

    def beyond_shares(self, chargebacks: int) -> int:
        return max(0, chargebacks) - sum(self.disputed.values())


def _up_to(amount: int, limits: Mapping[str, int]) -> dict[str, int]:
    return apportion(min(amount, sum(limits.values())), limits)


def _without_zeros(amounts: Mapping[str, int]) -> dict[str, int]:
    return {who: amount for who, amount in amounts.items() if amount}
