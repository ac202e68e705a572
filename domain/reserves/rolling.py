"""The rolling reserve, as one payment or one seller's share of it sees it.

Each payment remembers its own part, and the day's `Reserve` keeps only their sum. Releasing a day
therefore touches no payment: a part is simply void once its reserve has been released.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from domain.core.decision import Decision
from domain.core.events import Change, Opening
from domain.core.ids import PPM, book_of, derive_id
from domain.core.money import share
from domain.core.values import DAY, Instant
from domain.ledger import reserve_rules
from domain.ledger.journal import post
from domain.ledger.reserve_rules import Movement
from domain.merchants.pricing import RollingReserve
from domain.reserves.reserve import RESERVE, Reserve, ReserveChanged, ReserveOpened


class Withholding(NamedTuple):
    """What was withheld when a payment settled, and how much of that is left."""

    reserve_id: str
    releases: int
    """How often that reserve had been released before. The platform may release a day early."""
    at: Instant
    amount: int
    highest_net: int
    """The most that the payment has been worth to its merchant since it settled."""
    left: int


class PartWithheld(Opening[Withholding]):
    topic = "withholding.opened.v1"

    reserve_id: str
    releases: int
    at: Instant
    amount: int
    net: int

    def open(self, stream: str) -> Withholding:
        return Withholding(
            self.reserve_id, self.releases, self.at, self.amount, self.net, self.amount
        )


class PartWithheldAgain(Change[Withholding]):
    """The payment has settled again, after its settlement file's import was reversed."""

    topic = "withholding.reopened.v1"

    withheld: PartWithheld

    def apply(self, _: Withholding) -> Withholding:
        return self.withheld.open("")


class WithholdingChanged(Change[Withholding]):
    topic = "withholding.changed.v1"

    left: int
    highest_net: int
    reversed: bool | None = None
    """Its settlement was reversed, so nothing is restored to it any more."""

    def apply(self, part: Withholding) -> Withholding:
        amount = 0 if self.reversed else part.amount
        return part._replace(amount=amount, left=self.left, highest_net=self.highest_net)


@dataclass(frozen=True)
class HeldPart:
    """Keeps a payment's or a share's part of the rolling reserve. Without terms it does nothing."""

    decision: Decision
    holder_id: str
    currency: str
    terms: RollingReserve | None
    payment_id: str | None = None

    @property
    def amount(self) -> int:
        """What its refunds can draw on now."""
        part = self._current()
        return part.left if part else 0

    @property
    def drawn(self) -> int:
        part = self._current()
        return part.amount - part.left if part else 0

    def of(self, capture_id: str) -> "HeldPart":
        """The part that one of several captures has, with a release day of its own."""
        return replace(self, holder_id=f"{self.holder_id}/{capture_id}")

    def withhold(self, released: int, effective_at: Instant, *, net: int | None = None) -> None:
        """Hold back a part of what settlement has just made available.

        `net` is the value that `follow` starts from, where that is not the amount released.
        """
        decision, terms = self.decision, self.terms
        if terms is None:
            return
        amount = share(max(0, released), terms.rate_ppm, PPM)
        release_at = (effective_at // DAY + terms.days) * DAY
        if not amount or release_at <= decision.now:
            return
        reserve_id = derive_id(RESERVE, book_of(self.holder_id), f"{self.currency}:{release_at}")
        decision.need((reserve_id, self._stream))
        reserve = decision.find(reserve_id, Reserve) or decision.open(
            reserve_id,
            ReserveOpened(currency=self.currency, at=decision.now, release_at=release_at),
        )
        withheld = PartWithheld(
            reserve_id=reserve_id,
            releases=reserve.releases,
            at=effective_at,
            amount=amount,
            net=released if net is None else net,
        )
        if decision.find(self._stream, Withholding):
            part = decision.record(self._stream, PartWithheldAgain(withheld=withheld))
        else:
            part = decision.open(self._stream, withheld)
        self._move("reserve_held", part, amount, effective_at)

    def follow(self, net: int, effective_at: Instant) -> None:
        """Draw on the part, or restore it, now that the settled payment is worth `net`.

        What has left the payment comes out of its held part first, and goes back there last.
        """
        if (part := self._current()) is None:
            return
        highest = max(part.highest_net, net)
        left = max(0, part.amount - (highest - net))
        if (left, highest) != (part.left, part.highest_net):
            self.decision.record(self._stream, WithholdingChanged(left=left, highest_net=highest))
            kind: Movement = "reserve_drawn" if left < part.left else "reserve_restored"
            self._move(kind, part, left - part.left, effective_at)

    def undo(self, effective_at: Instant) -> None:
        """Give back what is left of the part, because its settlement is being reversed."""
        if part := self._current():
            undone = WithholdingChanged(left=0, highest_net=part.highest_net, reversed=True)
            self.decision.record(self._stream, undone)
            self._move("reserve_held_reversed", part, -part.left, effective_at)

    @property
    def _stream(self) -> str:
        return derive_id("whd", book_of(self.holder_id), self.holder_id)

    def _current(self) -> Withholding | None:
        part = self.decision.find(self._stream, Withholding) if self.terms else None
        if part and part.amount:
            reserve = self.decision.get(part.reserve_id, Reserve)
            return part if reserve.releases == part.releases else None
        return None

    def _move(self, kind: Movement, part: Withholding, change: int, effective_at: Instant) -> None:
        if not change:
            return
        decision = self.decision
        decision.record(part.reserve_id, ReserveChanged(amount=change))
        post(
            decision,
            book_of(self.holder_id),
            f"{self.holder_id}/{decision.version(self._stream)}",
            reserve_rules.moved(kind, self.currency, amount=abs(change)),
            payment_id=self.payment_id,
            # An earlier date would show a negative reserve on the days between.
            effective_at=max(effective_at, part.at),
        )


@dataclass(frozen=True)
class HeldParts:
    """The parts of a payment's or a share's several captures. The newest is drawn on first."""

    holder: HeldPart
    settled: tuple[str, ...]

    def of(self, capture_id: str) -> HeldPart:
        return self.holder.of(capture_id)

    @property
    def amount(self) -> int:
        return sum(self.of(each).amount for each in self.settled)

    def follow(self, net: int, effective_at: Instant) -> None:
        for part in map(self.of, reversed(self.settled)):
            part.follow(net, effective_at)
            net += part.drawn
