"""Making, approving and rejecting a transfer, and the daily limit on credits from the platform."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from domain.core.decision import Command, Decision
from domain.core.events import Change, Opening
from domain.core.ids import HOUSE, book_of, derive_id, singleton_id
from domain.core.money import format_money
from domain.core.refusals import conflict, invalid, key_reused, not_found
from domain.core.values import DAY
from domain.ledger.funds import funds_of
from domain.ledger.journal import balance_id
from domain.merchants.merchant import Merchant, require_payments_enabled
from domain.operations.approvals import Approval, Thresholds, signer
from domain.transfers.transfer import (
    PLATFORM,
    RECOVERY,
    Transfer,
    TransferApproved,
    TransferRejected,
    TransferRequested,
    TransferTerms,
    depart,
    stream_in,
)


class TransferReply(NamedTuple):
    transfer: Transfer
    replayed: bool = False


@dataclass(frozen=True, kw_only=True)
class MakeTransfer(Command[TransferReply]):
    """The caller has checked that both merchants exist, since the recipient cannot refuse."""

    transfer_id: str
    terms: TransferTerms
    recipient: Merchant | None = None
    """As the caller read it. A suspended seller gets no new money from another merchant."""
    is_rest: bool = False
    """Reverse all that is left of the original, whatever `terms.amount` is."""
    other_debts: int = 0
    """The debts of the sender's other books. The caller reads them from their shards."""
    within_limit: bool = False
    """`CountCredit` has allowed it. Any other credit from the platform awaits approval."""
    dry_run: bool = False

    def streams(self) -> tuple[str, ...]:
        return self.transfer_id, balance_id(self.terms.book)

    def decide(self, decision: Decision) -> TransferReply:
        terms = self.terms
        if earlier := decision.find(self.transfer_id, Transfer):
            asked = _with_amount(terms, earlier.terms.amount) if self.is_rest else terms
            is_alike = self.is_rest == earlier.is_rest or earlier.requested_by == RECOVERY
            if asked != earlier.terms or not is_alike:
                raise key_reused()
            return TransferReply(earlier, replayed=True)
        if terms.sender == terms.recipient:
            raise invalid("same_account", "to: must differ from `from`", "to")
        if self.recipient and terms.is_between_merchants:
            require_payments_enabled(self.recipient, "to")
        if terms.reverses:
            terms = _within_original(decision, terms, is_rest=self.is_rest)
        if terms.amount < 1:
            raise invalid("invalid_request", "amount: must be at least 1", "amount")
        if terms.sender != PLATFORM:
            funds = funds_of(decision, terms.sender, terms.currency, self.other_debts)
            funds.require("transfer", terms.amount, terms.currency)
        requested = TransferRequested(
            terms=terms,
            at=decision.now,
            by=self.actor,
            awaits_approval=(terms.sender == PLATFORM and not self.within_limit) or None,
            is_rest=self.is_rest or None,
        )
        if self.dry_run:
            return TransferReply(requested.open(self.transfer_id))
        transfer = decision.open(self.transfer_id, requested)
        return TransferReply(transfer if requested.awaits_approval else depart(decision, transfer))


def _with_amount(terms: TransferTerms, amount: int) -> TransferTerms:
    return terms.model_copy(update={"amount": amount})


def _within_original(decision: Decision, terms: TransferTerms, *, is_rest: bool) -> TransferTerms:
    """Every reversal of one transfer is decided in one book, so together they cannot exceed it."""
    original = decision.find(stream_in(terms.book, terms.reverses or ""), Transfer)
    if original is None:
        raise conflict("transfer_not_reversible", "It has not arrived yet. Try again shortly.")
    if original.terms.reverses:
        raise conflict("transfer_not_reversible", "This is a reversal. Make a new transfer.")
    if original.status != "succeeded":
        detail = f"It is {original.status.replace('_', ' ')}, so it has moved no money."
        raise conflict("transfer_not_reversible", detail)
    left = original.terms.amount - original.reversed
    amount = left if is_rest else terms.amount
    if not 0 < amount <= left:
        detail = f"At most {format_money(left, terms.currency)} is left to reverse."
        raise invalid("amount_too_large", detail, "amount")
    return _with_amount(terms, amount)


@dataclass(frozen=True, kw_only=True)
class _OnTransfer(Command[Transfer]):
    transfer_id: str

    def streams(self) -> tuple[str, ...]:
        return self.transfer_id, balance_id(book_of(self.transfer_id))

    def find(self, decision: Decision) -> Transfer:
        transfer = decision.find(self.transfer_id, Transfer)
        if transfer is None or transfer.id != self.transfer_id:
            raise not_found("transfer")
        return transfer


@dataclass(frozen=True, kw_only=True)
class ApproveTransfer(_OnTransfer, Approval[Transfer]):
    dry_run: bool = False

    def proposal(self) -> tuple[str, type[TransferRequested]]:
        return self.transfer_id, TransferRequested

    def decide(self, decision: Decision) -> Transfer:
        transfer = self.find(decision)
        if transfer.status == "rejected":
            raise conflict("transfer_decided", f"{transfer.decided_by} has rejected it.")
        if transfer.status != "awaiting_approval":
            return transfer
        approved = TransferApproved(
            by=self.approver(decision, transfer.requested_by), at=decision.now
        )
        if transfer.terms.reverses:
            _within_original(decision, transfer.terms, is_rest=False)
        decision = decision.dry_run() if self.dry_run else decision
        return depart(decision, decision.record(transfer.id, approved))


@dataclass(frozen=True, kw_only=True)
class RejectTransfer(_OnTransfer):
    """Whoever asked for a transfer may reject it too, since that moves no money."""

    by: str

    def decide(self, decision: Decision) -> Transfer:
        transfer, by = self.find(decision), signer(self.by, self.actor)
        if transfer.status == "rejected":
            return transfer
        if transfer.status != "awaiting_approval":
            raise conflict("transfer_decided", "It has been booked. Reverse it instead.")
        return decision.record(transfer.id, TransferRejected(by=by))


class TransferKey(NamedTuple):
    transfer_id: str


class TransferKeyUsed(Opening[TransferKey]):
    topic = "transfer_key.used.v1"

    transfer_id: str

    def open(self, stream: str) -> TransferKey:
        return TransferKey(self.transfer_id)


@dataclass(frozen=True, kw_only=True)
class UseTransferKey(Command[None]):
    """The house book ties an idempotency key to one book, since each book knows only its own."""

    transfer_id: str
    dry_run: bool = False

    def streams(self) -> tuple[str]:
        return (singleton_id("trk", HOUSE) + self.transfer_id[16:],)

    def decide(self, decision: Decision) -> None:
        (stream,) = self.streams()
        first = decision.find(stream, TransferKey)
        if first and first.transfer_id != self.transfer_id:
            raise key_reused()
        if not (first or self.dry_run):
            decision.open(stream, TransferKeyUsed(transfer_id=self.transfer_id))


class DailyCredits(NamedTuple):
    """What one credential has credited without approval, in one currency on one UTC day."""

    amounts: Mapping[str, int]


class DailyCreditsOpened(Opening[DailyCredits]):
    topic = "daily_credits.opened.v1"

    credential: str
    currency: str

    def open(self, stream: str) -> DailyCredits:
        return DailyCredits({})


class CreditCounted(Change[DailyCredits]):
    topic = "daily_credits.counted.v1"

    credit_id: str
    amount: int

    def apply(self, counted: DailyCredits) -> DailyCredits:
        return DailyCredits({**counted.amounts, self.credit_id: self.amount})


@dataclass(frozen=True, kw_only=True)
class CountCredit(Command[bool]):
    """Returns whether a credit may be booked without a second approver, and if so counts it.

    The house book keeps the count, so neither concurrent requests nor merchants in different
    shards get around it. It counts against the credential's creators too, so new keys do not.
    """

    credit_id: str
    credentials: tuple[str, ...]
    amount: int
    currency: str
    thresholds: Thresholds
    dry_run: bool = False
    kind: str = ""
    """Credits of another kind than transfers have a total of their own."""

    def streams(self) -> tuple[str, ...]:
        return (balance_id(HOUSE),)

    def decide(self, decision: Decision) -> bool:
        day = f"{self.kind}{decision.now // DAY}:{self.currency}"
        streams = {derive_id("crd", HOUSE, f"{day}:{each}"): each for each in self.credentials}
        decision.need(streams)
        counts = {stream: decision.find(stream, DailyCredits) for stream in streams}
        earlier = [count.amounts if count else {} for count in counts.values()]
        # A repeat with a smaller amount must not lower the count of what is already booked.
        amount = max([self.amount, *(each.get(self.credit_id, 0) for each in earlier)])
        for amounts in earlier:
            total = sum({**amounts, self.credit_id: amount}.values())
            if self.thresholds.need_second({self.currency: total}):
                return False
        for stream, count in () if self.dry_run else counts.items():
            opened = DailyCreditsOpened(credential=streams[stream], currency=self.currency)
            if (count or decision.open(stream, opened)).amounts.get(self.credit_id) != amount:
                decision.record(stream, CreditCounted(credit_id=self.credit_id, amount=amount))
        return True
