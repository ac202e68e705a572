"""Books what the bank itself says of a payout: on a statement, in a status report or as a return.

A bank may say the same thing in several ways and in any order, and it is booked once.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from domain.core.decision import Command, Decision
from domain.core.ids import book_of
from domain.core.refusals import not_found
from domain.core.values import Instant
from domain.ledger.journal import balance_id
from domain.ledger.payout_rules import Outcome
from domain.operations.cases import case_id, close_case
from domain.payouts.beneficiaries import beneficiaries_id, flag, withdraw_flag
from domain.payouts.payout import OutcomeReversed, Payout, PayoutMarked, Reason, book_outcome

THE_BANK = "the bank"
REJECTION_UNCLEAR = "payout_rejection_unclear"

BookingResult = Literal["booked", "already", "contradicts"]

# ISO 20022's reason codes, and NACHA's return codes.
_CLOSED = frozenset({"AC04", "AC07", "MD07", "R02", "R12", "R14", "R15"})
_INVALID = frozenset(
    {"AC01", "AC03", "AC14", "BE01", "BE06", "CNOR", "RC01", "RC04", "RC07"}
    | {"R03", "R04", "R13", "R20", "R28"}
)
_BLOCKED = frozenset({"AC06", "AG01", "R16"})
_SENT_TWICE = frozenset({"AM05", "DUPL", "R24"})
"""What comes back for this reason is a second copy, and the first may stay paid."""


def reason_for(code: str | None) -> Reason:
    if code in _CLOSED:
        return "account_closed"
    return "invalid_account" if code in _INVALID else "refused_by_bank"


def blames_the_account(code: str | None) -> bool:
    return code in _CLOSED | _INVALID | _BLOCKED


class BankOutcome(NamedTuple):
    """`paid` is a debit, `failed` a rejection, and `returned` a credit or a return file."""

    outcome: Outcome
    at: Instant
    source: str
    """What says so, such as a statement's entry. One source changes a payout once."""
    bank_account: str | None = None
    code: str | None = None
    """The bank's reason code, such as AC04 or R03."""
    paid_at: Instant | None = None
    """For a return that overtakes its debit: when the payout left."""


def marks_for(payout: Payout, said: BankOutcome, now: Instant) -> list[PayoutMarked]:
    """The outcomes to book. There are none if it is known, or if it contradicts the log."""
    if said.source in payout.sources or (said.outcome != "paid" and said.code in _SENT_TWICE):
        return []
    earliest = max([payout.created_at, *(each.effective_at for each in payout.marks)])
    at = max(min(said.at, now), earliest)

    def marked(outcome: Outcome, at: Instant) -> PayoutMarked:
        return PayoutMarked(
            outcome=outcome,
            effective_at=at,
            reason=None if outcome == "paid" else reason_for(said.code),
            by=THE_BANK,
            source=said.source,
            bank_account=said.bank_account,
        )

    if said.outcome != "returned":
        return [marked(said.outcome, at)] if payout.stage == "batched" else []
    if payout.stage == "batched":
        paid_at = max(min(said.paid_at or at, at), earliest)
        return [marked("paid", paid_at), marked("returned", at)]
    return [marked("returned", at)] if payout.stage == "paid" else []


def effect_of(payout: Payout, said: BankOutcome, now: Instant) -> BookingResult:
    if marks_for(payout, said, now):
        return "booked"
    agreeing = {
        "paid": ("paid", "returned"),
        "failed": ("failed", "returned"),
        # A failed payout never left the cash book, so money that comes back is unexplained.
        "returned": ("returned",),
    }
    is_known = said.source in payout.sources or payout.stage in agreeing[said.outcome]
    return "already" if is_known else "contradicts"


def streams_of(payout_id: str) -> tuple[str, ...]:
    book = book_of(payout_id)
    return payout_id, balance_id(book), beneficiaries_id(book), book


def _payout(decision: Decision, payout_id: str) -> Payout:
    payout = decision.find(payout_id, Payout)
    if payout is None:
        raise not_found("payout")
    return payout


def book_bank_outcome(decision: Decision, payout_id: str, said: BankOutcome) -> BookingResult:
    """The caller has checked that the payout is in an exported batch's file."""
    payout = _payout(decision, payout_id)
    effect = effect_of(payout, said, decision.now)
    for mark in marks_for(payout, said, decision.now):
        book_outcome(decision, payout_id, mark)
    if said.outcome == "returned" and _payout(decision, payout_id).stage == "returned":
        flag(decision, payout.currency, payout.flag("returned", said.code))
    if effect == "booked":
        unclear = case_id(book_of(payout_id), REJECTION_UNCLEAR, payout_id)
        close_case(decision, unclear, "rematched", f"The bank says that it is {said.outcome}.")
    return effect


def undo_bank_outcome(decision: Decision, payout_id: str, source: str) -> bool:
    """Take back what one source booked, and return whether there was any.

    A return from another source stands, and so does the payment that it implies.
    """
    payout = _payout(decision, payout_id)
    kept = [each for each in payout.marks if each.source != source]
    if len(kept) == len(payout.marks) or (payout.stage == "returned" and payout.marks[-1] in kept):
        return False
    book_outcome(decision, payout_id, OutcomeReversed(by=THE_BANK, source=source))
    for mark in kept:
        book_outcome(decision, payout_id, mark)
    if payout.stage == "returned":
        withdraw_flag(decision, payout_id, by=THE_BANK)
    return True


@dataclass(frozen=True, kw_only=True)
class BookBankOutcome(Command[BookingResult]):
    payout_id: str
    said: BankOutcome

    def streams(self) -> Iterable[str]:
        return streams_of(self.payout_id)

    def decide(self, decision: Decision) -> BookingResult:
        return book_bank_outcome(decision, self.payout_id, self.said)


@dataclass(frozen=True, kw_only=True)
class UndoBankOutcome(Command[bool]):
    payout_id: str
    source: str

    def streams(self) -> Iterable[str]:
        return streams_of(self.payout_id)

    def decide(self, decision: Decision) -> bool:
        return undo_bank_outcome(decision, self.payout_id, self.source)
