"""A seller's share of a split payment. It is in the seller's book, and knows of no other share.

It follows the rules of a payment: pending until the capture settles, a part of the fee back with
each refund and none with a chargeback, the funds rule, and the rolling reserve.
"""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

from domain.core.decision import Decision
from domain.core.events import Change, Opening
from domain.core.ids import derive_id
from domain.core.money import share as proportion
from domain.core.refusals import conflict
from domain.core.values import Value
from domain.ledger import settlement_rules, transfer_rules
from domain.ledger.chart import AVAILABLE, PENDING
from domain.ledger.entries import Entry, EntryKind
from domain.ledger.funds import funds_of
from domain.ledger.journal import balance_id, post
from domain.reserves.rolling import HeldPart, HeldParts
from domain.transfers.capture_parts import CapturePart, CaptureParts
from domain.transfers.splits import ShareStep, Split, transit_id

SHARE = "shr"

_ENTRY_KINDS: dict[str, EntryKind] = {
    "capture": "share",
    "capture_reversed": "share_reversed",
    "collect": "share_refund",
    "refund": "share_refund",
    "refund_returned": "share_refund_released",
    "chargeback": "share_chargeback",
}


class Share(NamedTuple):
    id: str
    payment_id: str
    currency: str
    split: Split
    changes: tuple["ShareChanged", ...] = ()
    captured: int = 0
    refunded: int = 0
    """Refunds that are done or under way."""
    disputed: int = 0
    fee_kept: int = 0
    drawn_from_available: int = 0
    settled: bool = False
    voids: int = 0
    """How often it has voided steps that its payment had lost."""
    captures: CaptureParts | None = None
    """Set if its payment takes several. `split` then sums those that stand."""
    named_refunds: Mapping[str, int] = {}
    """By capture: the part of `refunded` that names it."""

    @property
    def net(self) -> int:
        """What it is worth to the seller, after the fee, refunds and chargebacks."""
        return self.captured - self.fee_kept - self.refunded - self.disputed

    @property
    def releasable(self) -> int:
        return self.net + self.drawn_from_available

    @property
    def pending(self) -> int:
        if self.settled:
            return 0
        return self.releasable - (self.captures.not_pending if self.captures else 0)

    @property
    def reserve_basis(self) -> int:
        """What its part of the rolling reserve follows: this falls as settled money leaves."""
        if self.captures is None:
            return self.releasable
        return self.net - self.pending - self.captures.released

    @property
    def fee_due(self) -> int:
        """It depends only on the sum of the refunds, so their order does not matter."""
        split, fee = self.split, self.split.fee_in(self.currency)
        if not self.captured:
            return 0
        if split.pricing and split.pricing.keep_fee_on_refund:
            return fee
        if self.captures:
            return fee - self.captures.fee_returned(self.refunded, self.named_refunds)
        return fee - proportion(fee, min(self.refunded, split.amount), split.amount)


class ShareChanged(Change[Share]):
    topic = "share.changed.v1"

    step: ShareStep
    refused: bool | None = None
    """The seller's funds did not cover it. That is recorded so that a repeat gets that answer."""
    fee: int | None = None
    """The fee that it charged, or gave back if negative."""
    from_available: int | None = None
    """What a refund of an unsettled share took from the available balance, or paid back to it."""
    voids: int | None = None
    split: Split | None = None
    """Both are set only once steps were voided. Numbers are then reused, and terms restated."""
    released: int | None = None
    """With several captures: what a release made available, or its reversal pending again."""

    def claim(self, stream: str) -> str:
        return f"arrival:{stream}/{self.step.number}{self.suffix}"

    @property
    def suffix(self) -> str:
        return f":{self.voids}" if self.voids else ""

    def apply(self, share: Share) -> Share:
        kind, amount = self.step.kind, 0 if self.refused else self.step.amount
        is_refund = kind in ("collect", "refund", "refund_returned")
        after = share._replace(
            split=self.split or share.split,
            changes=(*share.changes, self),
            captured=share.captured + (amount if kind in ("capture", "capture_reversed") else 0),
            refunded=share.refunded - (amount if is_refund else 0),
            disputed=share.disputed - (amount if kind == "chargeback" else 0),
            fee_kept=share.fee_kept + (self.fee or 0),
            drawn_from_available=share.drawn_from_available + (self.from_available or 0),
            settled=kind == "release" or (share.settled and kind != "release_reversed"),
        )
        return self._with_captures(share, after) if share.captures or self.step.split else after

    def _with_captures(self, before: Share, after: Share) -> Share:
        step, captures = self.step, before.captures or CaptureParts()
        name, outside = step.capture_id or "", before.releasable - before.pending
        if step.kind in ("capture", "capture_reversed"):
            parts = {each: part for each, part in captures.parts.items() if each != name}
            if step.split:
                parts[name] = CapturePart(step.place or 0, step.amount, step.split.fee or 0)
            captures = captures._replace(parts=parts, not_pending=outside)
            after = after._replace(settled=False)
        elif step.kind in ("release", "release_reversed"):
            is_reversal = step.kind == "release_reversed"
            captures = captures.after_release(
                name, self.released or 0, outside, is_reversal=is_reversal
            )
            after = after._replace(settled=captures.is_settled)
        elif name:
            total = before.named_refunds.get(name, 0) + after.refunded - before.refunded
            after = after._replace(named_refunds={**before.named_refunds, name: total})
        sums = {"amount": after.captured, "fee": captures.fee}
        return after._replace(captures=captures, split=after.split.model_copy(update=sums))


class ShareOpened(Opening[Share]):
    """A share, together with its first step, which is the capture."""

    topic = "share.opened.v1"

    payment_id: str
    currency: str
    split: Split
    first: ShareChanged

    def open(self, stream: str) -> Share:
        return self.first.apply(Share(stream, self.payment_id, self.currency, self.split))


class StepsVoided(Change[Share]):
    """After a loss of data, the share goes back to the last step that its payment knows."""

    topic = "share.steps_voided.v1"

    keep: int

    def apply(self, share: Share) -> Share:
        return _states(share)[self.keep]._replace(voids=share.voids + 1)


def _states(share: Share) -> list[Share]:
    """The share before its first step, and after each."""
    empty = Share(share.id, share.payment_id, share.currency, share.split)
    return list(accumulate(share.changes, lambda state, each: each.apply(state), initial=empty))


def share_id(seller: str, payment_id: str) -> str:
    return derive_id(SHARE, seller, payment_id)


class ShareDelivery(Value):
    """A share's steps on their way to its seller's book.

    It has all of them, so it can overtake an earlier delivery, or make up for one that was lost.
    """

    payment_id: str
    currency: str
    split: Split
    steps: tuple[ShareStep, ...]
    noted: int = 0
    refused: tuple[int, ...] = ()
    """The payment has booked the outcome of the first `noted` steps, so that can never change."""

    @property
    def source_id(self) -> str:
        return self.payment_id

    @property
    def target(self) -> str:
        return self.split.merchant_id

    def streams(self) -> tuple[str, ...]:
        return share_id(self.target, self.payment_id), balance_id(self.target)

    def arrive(self, decision: Decision, *, is_new: bool = False) -> tuple[int, ...]:
        """Apply the steps that the share lacks, in order. Returns all that it has ever refused."""
        stream = share_id(self.target, self.payment_id)
        known = None if is_new else decision.find(stream, Share)
        share = known or Share(stream, self.payment_id, self.currency, self.split)
        if any(each.step != step for each, step in zip(share.changes, self.steps, strict=False)):
            detail = f"{stream} has applied steps that {self.payment_id} has since lost."
            raise conflict("share_diverged", detail)
        if share.voids:
            share = share._replace(split=self.split)
        for step in self.steps[len(share.changes) :]:
            refused = step.number in self.refused if step.number <= self.noted else None
            share = _apply(decision, share, _decide(decision, share, step, refused))
        return tuple(each.step.number for each in share.changes if each.refused)


def _held(decision: Decision, share: Share) -> HeldPart | HeldParts:
    part = HeldPart(decision, share.id, share.currency, share.split.reserve, share.payment_id)
    return HeldParts(part, share.captures.settled) if share.captures else part


def _held_part(decision: Decision, share: Share, step: ShareStep) -> HeldPart:
    """The part of the reserve that this step's settlement withholds."""
    held = _held(decision, share)
    return held.of(step.capture_id or "") if isinstance(held, HeldParts) else held


def _withhold(decision: Decision, share: Share, step: ShareStep, released: int | None) -> None:
    if share.captures is None:
        _held_part(decision, share, step).withhold(share.releasable, step.at)
    elif step.capture_id in share.captures.settled:
        part = _held_part(decision, share, step)
        part.withhold(released or 0, step.at, net=share.reserve_basis)


def _decide(
    decision: Decision, share: Share, step: ShareStep, refused: bool | None
) -> ShareChanged:
    fee = ShareChanged(step=step).apply(share).fee_due - share.fee_kept
    cost, drawn = fee - step.amount, 0
    if share.captures and step.kind == "release":
        released = share.captures.to_release(step.capture_id or "", share.pending)
        return ShareChanged(step=step, released=released)
    if share.captures and step.kind == "release_reversed":
        back = share.captures.to_take_back(step.capture_id or "", share.releasable - share.pending)
        return ShareChanged(step=step, released=-back)
    if step.kind == "collect":
        is_held = share.settled or share.captures
        own = max(0, share.pending) + (_held(decision, share).amount if is_held else 0)
        if refused is None:
            refused = cost > funds_of(decision, share.split.merchant_id, share.currency).limit(own)
        if refused:
            return ShareChanged(step=step, refused=True)
        drawn = 0 if share.settled else max(0, cost - max(0, share.pending))
    elif step.kind == "refund_returned" and not share.settled:
        drawn = -max(0, min(share.drawn_from_available, -cost))
    return ShareChanged(step=step, fee=fee or None, from_available=drawn or None)


def _apply(decision: Decision, before: Share, change: ShareChanged) -> Share:
    if before.voids:
        change = change.model_copy(update={"voids": before.voids, "split": before.split})
    if before.changes or before.voids:
        share = decision.record(before.id, change)
    else:
        opened = ShareOpened(
            payment_id=before.payment_id, currency=before.currency, split=before.split, first=change
        )
        share = decision.open(before.id, opened)
    if change.refused:
        return share
    step, held, seller = change.step, _held(decision, share), share.split.merchant_id
    is_held = (before.settled and share.settled) or share.captures
    if step.kind == "release_reversed":
        _held_part(decision, share, step).undo(step.at)
    elif is_held and step.amount < 0:
        held.follow(share.reserve_basis, step.at)
    source, entry = _source(share, change), _entry(share, change)
    post(decision, seller, source, entry, payment_id=share.payment_id, effective_at=step.at)
    if step.kind == "release":
        _withhold(decision, share, step, change.released)
    elif is_held and step.amount >= 0:
        held.follow(share.reserve_basis, step.at)
    return share


def void_steps(decision: Decision, stream: str, keep: int) -> None:
    """Reverse the entries of the steps after the first `keep`, each on its own date."""
    share = decision.get(stream, Share)
    states, seller = _states(share), share.split.merchant_id
    decision.record(stream, StepsVoided(keep=keep))
    for number in reversed(range(keep, len(share.changes))):
        before, after, change = states[number], states[number + 1], share.changes[number]
        if change.refused:
            continue
        step, at, source = change.step, change.step.at, _source(share, change)
        if step.kind == "release":
            _held_part(decision, after, step).undo(at)
        entry = transfer_rules.share_voided(_entry(after, change).postings)
        post(decision, seller, source, entry, payment_id=share.payment_id, effective_at=at)
        if step.kind == "release_reversed":
            _withhold(decision, before, step, -(change.released or 0))
        elif before.settled or before.captures:
            _held(decision, before).follow(before.reserve_basis, at)


def _source(share: Share, change: ShareChanged) -> str:
    movement = transit_id(share.payment_id, change.step.movement)
    return f"{movement}:{share.split.merchant_id}{change.suffix}"


def _entry(share: Share, change: ShareChanged) -> Entry:
    step = change.step
    if change.released is not None:
        return settlement_rules.release(share.currency, amount=change.released)
    if step.kind in ("release", "release_reversed"):
        release = settlement_rules.release(share.currency, amount=share.releasable)
        if step.kind == "release":
            return release
        return settlement_rules.import_reversal(release.postings)
    is_won = step.kind == "chargeback" and step.amount > 0
    return transfer_rules.share_changed(
        "share_chargeback_reversed" if is_won else _ENTRY_KINDS[step.kind],
        share.currency,
        amount=step.amount,
        fee=change.fee or 0,
        balance=AVAILABLE if share.settled else PENDING,
        from_available=change.from_available or 0,
    )
