"""The state of a payment that takes several captures of one hold."""

from typing import NamedTuple

from domain.transfers.capture_parts import CaptureParts
from domain.transfers.division import OWN
from domain.transfers.splits import Split

# Stripe keeps 50 keys of metadata on a payment, and each capture takes one.
MAX_CAPTURES = 40

FINAL_CAPTURE = "final_capture"
"""The reason for closing a hold that a capture has used up, or has been declared the last of."""


class Capture(NamedTuple):
    """One booking of a capture. A provider's retry of one that failed is another."""

    id: str
    source: str
    """The source of its journal entries."""
    approval: str
    amount: int
    fee: int = 0
    """The fee on the part of the payment's own merchant."""
    splits: tuple[Split, ...] | None = ()
    """None while a loss of data has left them unknown. All of its money is then in suspense."""
    lost_splits: int = 0
    """How many splits it had been asked with, if its request was lost."""
    is_surplus: bool = False
    has_failed: bool = False

    @property
    def stands(self) -> bool:
        return not (self.is_surplus or self.has_failed)

    @property
    def own(self) -> int:
        """The part of the payment's own merchant, before the fee."""
        return 0 if self.splits is None else self.amount - sum(s.amount for s in self.splits)

    @property
    def shares(self) -> dict[str, int]:
        """What each seller, and `OWN`, had of it."""
        return {**{each.merchant_id: each.amount for each in self.splits or ()}, OWN: self.own}


class Hold(NamedTuple):
    amount: int
    """That of the request. If a settlement line brought the payment back, the least it can be."""
    captures: tuple[Capture, ...] = ()
    own: CaptureParts = CaptureParts()
    closed: str | None = None
    """Why it takes no further capture. Its remainder is then released."""
    ended: frozenset[str] = frozenset()
    """The approvals of which the provider is known to hold nothing more."""
    has_lost_splits: bool = False
    """The payment's request had splits, and a loss of data has taken them."""

    @property
    def standing(self) -> list[Capture]:
        return [each for each in self.captures if each.stands]

    def of(self, approval: str | None) -> list[Capture]:
        return [each for each in self.captures if each.approval == approval]

    def latest(self, capture_id: str) -> Capture | None:
        return next((each for each in reversed(self.captures) if each.id == capture_id), None)

    def used(self, approval: str | None) -> int:
        """A capture that has failed still counts, since its provider may retry it."""
        return sum({each.id: each.amount for each in self.of(approval)}.values())
