"""One merchant's parts of a payment's several captures, which settle one by one.

The payment's own merchant and each seller have such parts. While any of them is unsettled, refunds
and chargebacks come out of the pending balance, as they do before a single capture has settled.
"""

from collections.abc import Mapping
from typing import NamedTuple

from domain.core.money import share


class CapturePart(NamedTuple):
    place: int
    """Orders the captures of one payment."""
    amount: int
    fee: int


class CaptureParts(NamedTuple):
    parts: Mapping[str, CapturePart] = {}
    """By capture, without those that have failed."""
    settled: tuple[str, ...] = ()
    """In the order of their settlement."""
    released: int = 0
    """All that settlement has made available."""
    not_pending: int = 0
    """How much of the payment's worth is outside the pending balance, while a part is unsettled."""

    @property
    def fee(self) -> int:
        return sum(part.fee for part in self.parts.values())

    @property
    def is_settled(self) -> bool:
        return len(self.settled) == len(self.parts)

    def fee_returned(self, refunds: int, named: Mapping[str, int]) -> int:
        """A refund returns the fee of the capture that it names, or else that of the oldest.

        The result depends only on the totals, so it is the same in any order of events.
        """
        taken = {name: min(part.amount, named.get(name, 0)) for name, part in self.parts.items()}
        rest, returned = refunds - sum(taken.values()), 0
        for name, part in sorted(self.parts.items(), key=lambda each: each[1].place):
            more = min(rest, part.amount - taken[name])
            rest -= more
            returned += share(part.fee, taken[name] + more, part.amount or 1)
        return returned

    def to_release(self, capture_id: str, pending: int) -> int:
        """What is pending beyond the worth of the other unsettled parts."""
        others = [p for name, p in self.parts.items() if name not in (capture_id, *self.settled)]
        return max(0, pending - sum(p.amount - p.fee for p in others)) if others else pending

    def to_take_back(self, capture_id: str, not_pending: int) -> int:
        """What is pending again when a part's settlement is reversed."""
        part = self.parts[capture_id]
        return min(part.amount - part.fee, max(0, not_pending))

    def after_release(
        self, capture_id: str, amount: int, not_pending: int, *, is_reversal: bool
    ) -> "CaptureParts":
        settled = tuple(name for name in self.settled if name != capture_id)
        if capture_id in self.parts and not is_reversal:
            settled += (capture_id,)
        return CaptureParts(self.parts, settled, self.released + amount, not_pending + amount)
