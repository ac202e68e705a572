"""Bringing two shards back into agreement, after a loss has cut them at different points.

A transfer's arrival says all that there is to know, so its departure is booked from it. A share's
step says only what one seller got. So the seller's book voids the steps that the payment has lost,
and the payment sends them anew once its provider has told it what happened.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from domain.core.decision import Command, Decision
from domain.core.ids import book_of
from domain.core.values import Value
from domain.ledger.journal import BalanceOpened, balance_id
from domain.merchants.merchant import Merchant, MerchantCreated, MerchantProfile
from domain.payments.context import PaymentContext
from domain.payments.lost_capture_splits import review_lost_captures
from domain.payments.lost_shares import note_capture_evidence, note_evidence
from domain.payments.lost_shares_events import SellerEvidence
from domain.payments.payment import Payment
from domain.payments.share_events import division_of
from domain.settlement.batching import for_each
from domain.transfers.share import Share, ShareChanged, void_steps
from domain.transfers.splits import Split
from domain.transfers.transfer import (
    RECOVERY,
    Transfer,
    TransferDelivered,
    TransferDelivery,
    TransferRequested,
    depart,
)


@dataclass(frozen=True, kw_only=True)
class RestoreMerchants(Command[None]):
    """Reopens the books of lost merchants that another shard has moved money to or from.

    They have no key and no terms, and nothing is paid out until somebody has entered those again.
    """

    merchant_ids: tuple[str, ...]

    def streams(self) -> tuple[str, ...]:
        return self.merchant_ids

    def decide(self, decision: Decision) -> None:
        for book in self.merchant_ids:
            if decision.find(book, Merchant) is None:
                profile = MerchantProfile(name="Recovered merchant", payouts_enabled=False)
                decision.open(book, MerchantCreated(profile=profile))
                decision.open(balance_id(book), BalanceOpened())


@dataclass(frozen=True, kw_only=True)
class RestoreDepartures(Command[int]):
    """Books the missing departures of these arrivals, whatever the sender's funds are by now."""

    arrivals: tuple[TransferDelivery, ...]

    def streams(self) -> list[str]:
        ids = [each.transfer_id for each in self.arrivals]
        return [*ids, *(balance_id(book_of(each)) for each in ids)]

    def decide(self, decision: Decision) -> int:
        return sum(for_each(self.arrivals, partial(_restore_departure, decision)))


def _restore_departure(decision: Decision, arrival: TransferDelivery) -> bool:
    if decision.find(arrival.transfer_id, Transfer):
        return False
    requested = TransferRequested(terms=arrival.terms, at=arrival.effective_at, by=RECOVERY)
    depart(decision, decision.open(arrival.transfer_id, requested))
    decision.record(arrival.transfer_id, TransferDelivered())
    return True


class AppliedSteps(Value):
    """What a seller's book has of a share, at one version of its stream."""

    share_id: str
    version: int
    payment_id: str
    split: Split
    changes: tuple[ShareChanged, ...]


class LostSteps(Value):
    """A share's steps after the first `keep` are unknown to its payment."""

    share_id: str
    version: int
    keep: int


@dataclass(frozen=True, kw_only=True)
class ReadShares(Command[list[AppliedSteps]]):
    share_ids: tuple[str, ...]

    def streams(self) -> tuple[str, ...]:
        return self.share_ids

    def decide(self, decision: Decision) -> list[AppliedSteps]:
        return [
            AppliedSteps(
                share_id=share.id,
                version=decision.version(share.id),
                payment_id=share.payment_id,
                split=share.split,
                changes=share.changes,
            )
            for share in (decision.get(each, Share) for each in self.share_ids)
        ]


@dataclass(frozen=True, kw_only=True)
class FindLostSteps(Command[list[LostSteps]]):
    """Compares shares with their payments, and keeps what the lost steps say about those.

    The shares were read first, so a step that a payment lacks now was not merely under way.
    """

    shares: tuple[AppliedSteps, ...]

    def streams(self) -> list[str]:
        return [each.payment_id for each in self.shares]

    def decide(self, decision: Decision) -> list[LostSteps]:
        return [each for each in for_each(self.shares, partial(_lost_steps, decision)) if each]


def _lost_steps(decision: Decision, share: AppliedSteps) -> LostSteps | None:
    payment = decision.find(share.payment_id, Payment)
    part = division_of(payment).parts.get(share.split.merchant_id) if payment else None
    keep = 0
    for change, step in zip(share.changes, part.steps if part else (), strict=False):
        if change.step != step:
            break
        keep += 1
    if keep == len(share.changes):
        return None
    for step in (each.step for each in share.changes[keep:]):
        if step.kind == "capture" and step.capture_id and step.split:
            note_capture_evidence(decision, step.capture_id, step.split)
    evidence = SellerEvidence(split=share.split, refunds=_refund_parts(share.changes[keep:]))
    note_evidence(decision, share.payment_id, evidence)
    if payment and payment.hold:
        review_lost_captures(PaymentContext(decision, decision.get(payment.id, Payment)))
    return LostSteps(share_id=share.share_id, version=share.version, keep=keep)


def _refund_parts(changes: Sequence[ShareChanged]) -> dict[str, int]:
    parts: Counter[str] = Counter()
    for change in changes:
        if change.step.refund_id and not change.refused:
            parts[change.step.refund_id] -= change.step.amount
    return dict(+parts)


@dataclass(frozen=True, kw_only=True)
class VoidLostSteps(Command[int]):
    """Returns how many shares it changed. One that has changed since it was read is left alone."""

    shares: tuple[LostSteps, ...]

    def streams(self) -> list[str]:
        ids = [each.share_id for each in self.shares]
        return [*ids, *(balance_id(book_of(each)) for each in ids)]

    def decide(self, decision: Decision) -> int:
        same = [each for each in self.shares if decision.version(each.share_id) == each.version]
        for_each(same, lambda each: void_steps(decision, each.share_id, each.keep))
        return len(same)
