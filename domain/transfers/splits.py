"""What a platform asks for when it splits a payment, and the steps that a seller's share takes."""

from collections.abc import Mapping, Sequence
from typing import Literal

from domain.core.money import apportion, format_money, share
from domain.core.refusals import invalid
from domain.core.sealed import Sealed
from domain.core.values import Instant, Value
from domain.merchants.merchant import Merchant, require_payments_enabled
from domain.merchants.pricing import Pricing, RollingReserve
from domain.transfers.sellers import known_seller

MAX_SPLITS = 100

StepKind = Literal[
    "capture",
    "capture_reversed",
    # The only step that a seller can refuse: its part of a refund, under the funds rule.
    "collect",
    # Its part of a refund that has already been made, or that may overdraw it.
    "refund",
    "refund_returned",
    "chargeback",
    "release",
    "release_reversed",
]


class Split(Value):
    """One seller's part of a payment, a capture or a refund."""

    merchant_id: str
    amount: int
    fee: int | None = None
    reference: Sealed | None = None
    pricing: Pricing | None = None
    reserve: RollingReserve | None = None
    """We add the seller's `pricing` and `reserve` when we accept the request."""

    def fee_in(self, currency: str) -> int:
        if self.fee is not None:
            return self.fee
        return min(self.amount, (self.pricing or Pricing()).fee(self.amount, currency))


class ShareStep(Value):
    """One change to one share. The payment's book numbers them, and the seller's applies them."""

    number: int
    movement: int
    """The payment's count of changes to its shares. One movement has a step for each seller."""
    kind: StepKind
    amount: int
    """What the seller gains, before its fee. Negative if it gives money back."""
    at: Instant
    refund_id: str | None = None
    capture_id: str | None = None
    """With several captures: the one that it is about, or that its refund names."""
    place: int | None = None
    split: Split | None = None
    """For one of several captures: its place among them, and the seller's split with its fee."""


def transit_id(payment_id: str, movement: int) -> str:
    """The source of a movement's entries, up to any colon. Their `in_transit` sums to zero."""
    return f"{payment_id}/{movement}"


def as_asked(splits: Sequence[Split] | None) -> list[tuple[object, ...]]:
    return [(each.merchant_id, each.amount, each.fee, each.reference) for each in splits or ()]


def check_splits(splits: Sequence[Split], amount: int, currency: str) -> None:
    if len(splits) > MAX_SPLITS:
        raise invalid("too_many_splits", f"splits: may name {MAX_SPLITS} sellers at most", "splits")
    seen = set()
    for index, split in enumerate(splits):
        field = f"splits.{index}"
        if split.merchant_id in seen:
            detail = f"{split.merchant_id} is named twice. Give each seller one split."
            raise invalid("repeated_seller", detail, f"{field}.merchant_id")
        seen.add(split.merchant_id)
        if split.amount < 1:
            raise invalid("invalid_request", f"{field}.amount: must be at least 1", field)
        if not 0 <= (split.fee or 0) <= split.amount:
            detail = f"The fee of {split.merchant_id} is more than its share."
            raise invalid("fee_exceeds_share", detail, f"{field}.fee")
    if (total := sum(each.amount for each in splits)) > amount:
        detail = (
            f"The splits add up to {format_money(total, currency)}, which is more than "
            f"{format_money(amount, currency)}."
        )
        raise invalid("splits_exceed_amount", detail, "splits")


def with_terms(
    splits: Sequence[Split], sellers: Mapping[str, Merchant], own_book: str, currency: str
) -> tuple[Split, ...]:
    """Refuse any seller that cannot take a new share, and add the terms of the others."""
    accepted = []
    for index, split in enumerate(splits):
        field = f"splits.{index}.merchant_id"
        if split.merchant_id == own_book:
            detail = f"{own_book} is the payment's own merchant, and gets the rest. Leave it out."
            raise invalid("repeated_seller", detail, field)
        seller = known_seller(sellers, split.merchant_id, field)
        require_payments_enabled(seller, field)
        terms = seller.profile
        added = {"pricing": terms.pricing.only(currency), "reserve": terms.reserve}
        accepted.append(split.model_copy(update=added))
    return tuple(accepted)


def scaled(splits: Sequence[Split], planned: int, captured: int) -> tuple[Split, ...]:
    """Shrink the splits of `planned`, their fees and the rest alike, to a smaller capture."""
    if captured >= planned:
        return tuple(splits)
    amounts = {each.merchant_id: each.amount for each in splits}
    parts = apportion(captured, {**amounts, "": planned - sum(amounts.values())})
    return tuple(
        each.model_copy(
            update={"amount": part, "fee": each.fee and share(each.fee, part, each.amount)}
        )
        for each in splits
        if (part := parts[each.merchant_id])
    )
