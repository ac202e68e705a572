"""Keeps the sellers' shares in step with their payment.

The payment is booked whole in its own merchant's book, as any other. After each change to it, the
sellers' part of that change moves between that book and theirs, through `in_transit`. Call these
functions after recording the payment's own event.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from domain.core.ids import shard_number
from domain.core.money import format_money
from domain.core.refusals import invalid
from domain.core.values import Instant
from domain.ledger import transfer_rules
from domain.ledger.chart import RESERVED
from domain.ledger.journal import post
from domain.payments.attempt import Attempt
from domain.payments.context import PaymentContext
from domain.payments.hold import Capture
from domain.payments.payment import Payment
from domain.payments.share_events import SharesDelivered, SharesMoved, division_of
from domain.payments.state import PaymentState
from domain.settlement.batching import for_each
from domain.transfers.division import OWN
from domain.transfers.share import ShareDelivery
from domain.transfers.splits import Split, StepKind, check_splits, scaled, transit_id

Arrivals = Mapping[str, tuple[int, tuple[int, ...]]]
"""By seller: the number of the last step that it has applied, and those that it refused."""


def splits_for(state: PaymentState, by: Attempt, amount: int) -> tuple[Split, ...]:
    """The shares of a capture: those that it was asked with, or else those of its payment."""
    is_requested = by.action == "capture" and not by.made_elsewhere
    capture = by if is_requested else state.open_capture
    if capture and capture.asked and capture.asked.splits:
        return scaled(capture.asked.splits, capture.amount, amount)
    request = state.payment.request
    if not request.splits or state.payment.lost_shares:
        return ()
    return scaled(request.splits, request.amount, amount)


def send_shares(context: PaymentContext, splits: Sequence[Split]) -> None:
    currency = context.payment.request.currency
    priced = tuple(each.model_copy(update={"fee": each.fee_in(currency)}) for each in splits)
    _move(context, "capture", {each.merchant_id: each.amount for each in splits}, splits=priced)


def move_capture_shares(
    context: PaymentContext, kind: StepKind, capture: Capture, at: Instant | None = None
) -> None:
    """One of several captures has been booked, has failed, or has settled. Its sellers follow."""
    if splits := capture.splits:
        sign = {"capture": 1, "capture_reversed": -1}.get(kind, 0)
        amounts = {each.merchant_id: sign * each.amount for each in splits}
        given = splits if kind == "capture" else None
        _move(context, kind, amounts, at, capture_id=capture.id, splits=given)


def follow_capture(context: PaymentContext) -> None:
    """The capture has failed, or the provider's retry of it has succeeded."""
    if division := context.payment.division:
        sign = 1 if context.payment.captured else -1
        amounts = {seller: sign * part.split.amount for seller, part in division.parts.items()}
        _move(context, "capture" if sign > 0 else "capture_reversed", amounts)


def follow_settlement(context: PaymentContext, at: Instant) -> None:
    """The capture has settled, or the import that settled it has been reversed."""
    if division := context.payment.division:
        kind: StepKind = "release" if context.payment.settled else "release_reversed"
        _move(context, kind, dict.fromkeys(division.parts, 0), at)


def follow_chargebacks(
    context: PaymentContext, at: Instant | None = None, excess: Mapping[str, int] | None = None
) -> None:
    """Spread the chargebacks again. `excess` says anew who bears what goes beyond the shares."""
    payment = context.payment
    if (before := payment.division) is None:
        return
    wanted = before if excess is None else before._replace(excess=excess)
    after = wanted.bearing(payment.disputed, payment.refunds)
    if (after.disputed, after.excess) != (before.disputed, before.excess):
        changes = {s: before.charged_back(s) - after.charged_back(s) for s in before.parts}
        amounts = {seller: change for seller, change in changes.items() if change}
        _move(context, "chargeback", amounts, at, disputed=after.disputed, excess=after.excess)


def check_refund(payment: Payment, splits: Sequence[Split], amount: int) -> None:
    """Refuse a refund that would take more from any share, or from the rest, than it has left."""
    currency = payment.request.currency
    check_splits(splits, amount, currency)
    left = division_of(payment).left(payment.refunds)
    for index, split in enumerate(splits):
        if split.merchant_id not in (*left, payment.book):
            detail = f"{split.merchant_id} has no share of this payment."
            raise invalid("unknown_merchant", detail, f"splits.{index}.merchant_id")
    named = _named(payment, splits)
    for who, part in {**named, OWN: amount - sum(named.values())}.items():
        if part > left[who]:
            whose = f"{payment.book}, the payment's own merchant" if who == OWN else who
            detail = f"At most {format_money(left[who], currency)} is left to refund from {whose}."
            raise invalid("amount_too_large", detail, "splits")


def refund_parts(payment: Payment, amount: int, splits: Sequence[Split] | None) -> dict[str, int]:
    """What each seller pays of a refund. The payment's own merchant pays the rest."""
    if (division := payment.division) is None:
        return {}
    named, room = _named(payment, splits or ()), division.unrefunded(payment.refunds)
    parts = {**named, OWN: amount - sum(named.values())}
    # A failed refund that the provider pays after all may no longer fit the shares that it named.
    if splits and all(part <= room[who] for who, part in parts.items()):
        return named
    return division.pro_rata(amount, payment.refunds)


def _named(payment: Payment, splits: Sequence[Split]) -> dict[str, int]:
    return {each.merchant_id: each.amount for each in splits if each.merchant_id != payment.book}


def take_parts(
    context: PaymentContext, refund_id: str, parts: Mapping[str, int], *, may_refuse: bool
) -> None:
    if parts:
        amounts = {seller: -part for seller, part in parts.items()}
        _move(context, "collect" if may_refuse else "refund", amounts, refund_id=refund_id)
    follow_chargebacks(context)


def return_parts(context: PaymentContext, refund_id: str) -> None:
    """Give back what a failed refund has collected. A part still on its way follows on arrival."""
    if (division := context.payment.division) and (parts := division.counted_for(refund_id)):
        absent = division.refunds[refund_id].refused | {
            seller
            for seller in parts
            for step in division.parts[seller].due
            if (step.kind, step.refund_id) == ("collect", refund_id)
        }
        collected = {seller: part for seller, part in parts.items() if seller not in absent}
        _move(context, "refund_returned", collected, refund_id=refund_id)
    follow_chargebacks(context)


def reassign_refund(context: PaymentContext, refund: Attempt, parts: Mapping[str, int]) -> None:
    """Have these sellers pay a refund that is booked already. The merchant pays the rest."""
    before = sum(division_of(context.payment).counted_for(refund.id).values())
    if before:
        return_parts(context, refund.id)
    take_parts(context, refund.id, parts, may_refuse=False)
    entry = transfer_rules.refund_divided(
        refund.instruction.currency,
        amount=sum(parts.values()) - before,
        balance=context.payment.balance_account,
    )
    context.post(context.source, entry)


def share_deliveries(payment: Payment, sellers: Iterable[str]) -> list[ShareDelivery]:
    parts = division_of(payment).parts
    return [
        ShareDelivery(
            payment_id=payment.id,
            currency=payment.request.currency,
            split=part.split,
            steps=part.steps,
            noted=part.noted,
            refused=part.refused,
        )
        for part in (parts[seller] for seller in sellers)
    ]


def note_arrivals(context: PaymentContext, arrivals: Arrivals) -> None:
    """Record which steps have arrived, and take in the parts of refunds that sellers have paid."""
    payment = context.payment
    parts = division_of(payment).parts
    news = {s: last for s, (last, _) in arrivals.items() if last > parts[s].noted}
    if not news:
        return
    refused = {s: numbers for s, (_, numbers) in arrivals.items() if numbers and s in news}
    context.record(SharesDelivered(steps=news, refused=refused or None))
    collected = [
        (place, seller, step)
        for place, (seller, part) in enumerate(parts.items(), 1)
        for step in part.steps[part.noted : news.get(seller, 0)]
        if step.kind == "collect" and step.number not in refused.get(seller, ())
    ]
    for place, seller, step in collected:
        entry = transfer_rules.shares_moved(
            payment.request.currency, amount=step.amount, account=RESERVED
        )
        source = f"{transit_id(payment.id, step.movement)}:{place}"
        post(
            context.decision,
            context.book,
            source,
            entry,
            payment_id=payment.id,
            effective_at=step.at,
        )
        if not division_of(payment).counted_for(step.refund_id or ""):
            _move(context, "refund_returned", {seller: -step.amount}, refund_id=step.refund_id)


def _move(
    context: PaymentContext,
    kind: StepKind,
    amounts: dict[str, int],
    at: Instant | None = None,
    **details: Any,
) -> None:
    if context.payment.hold and (refund_id := details.get("refund_id")):
        details["capture_id"] = context.state.attempt(refund_id).capture_id
    moved = SharesMoved(kind=kind, at=at or context.effective_at, amounts=amounts, **details)
    context.record(moved)
    payment, decision = context.payment, context.decision
    # The seller's book is the source of a collection, so that is booked here when it arrives.
    if kind != "collect" and (total := sum(amounts.values())):
        account = RESERVED if moved.refund_id else payment.balance_account
        entry = transfer_rules.shares_moved(payment.request.currency, amount=total, account=account)
        context.post(transit_id(payment.id, division_of(payment).movements), entry, moved.at)

    shard, here = shard_number(payment.id), []
    for delivery in share_deliveries(payment, amounts):
        if shard_number(delivery.target) == shard:
            here.append(delivery)
        else:
            decision.effects.append(delivery)
    # A first capture need not look for its shares, which saves a query for each payment.
    is_new = moved.splits is not None and moved.capture_id is None
    refusals = for_each(here, lambda each: each.arrive(decision, is_new=is_new))
    arrived = zip(here, refusals, strict=True)
    note_arrivals(context, {each.target: (len(each.steps), refused) for each, refused in arrived})
