"""The commands that apply a bank's answers to our files, and the cases that those can open."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from domain.core.decision import Command, Decision
from domain.core.ids import HOUSE, book_of
from domain.core.money import format_money
from domain.operations.cases import Case, CaseOpened, case_id, close_case, open_case, raise_case
from domain.operations.wording import counted
from domain.payouts import bank_outcomes
from domain.payouts.bank_outcomes import REJECTION_UNCLEAR, BankOutcome, BookingResult
from domain.payouts.batches import BankStatus, BatchAnswered, PayoutBatch, batch_id
from domain.payouts.beneficiaries import (
    CHANGE_NOTICE,
    current_beneficiary,
    flag,
    is_flagged,
    notice_subject,
)
from domain.payouts.payout import Payout

DUPLICATE = "payout_file_duplicate"
UNKNOWN_ANSWER = "unknown_bank_answer"
RETURN_UNCLEAR = "payout_return_unclear"

CASE_KINDS = frozenset(
    {DUPLICATE, UNKNOWN_ANSWER, RETURN_UNCLEAR, REJECTION_UNCLEAR, CHANGE_NOTICE}
)
"""None of them holds any money."""

# Reports may be imported in any order, so a batch's status only moves forward.
_PROGRESS = (None, "pending", "duplicate", "accepted", "partly_accepted", "rejected")


class Applied(NamedTuple):
    """`contradicts` stands for any answer that has just become a case."""

    effect: BookingResult
    case: Case | None = None


class Common(TypedDict):
    actor: str
    dry_run: bool


@dataclass(frozen=True, kw_only=True)
class _Answer(Command[Applied]):
    dry_run: bool = False

    def decide(self, decision: Decision) -> Applied:
        return self.apply(decision.dry_run() if self.dry_run else decision)

    def apply(self, decision: Decision) -> Applied:
        raise NotImplementedError


def _ask(decision: Decision, book: str, kind: str, subject: str, summary: str) -> Applied:
    is_new = decision.find(case_id(book, kind, subject), Case) is None
    opened = CaseOpened(kind=kind, subject=subject, summary=summary, at=decision.now)
    return Applied("contradicts" if is_new else "already", open_case(decision, book, opened))


@dataclass(frozen=True, kw_only=True)
class NoteWhetherKnown(_Answer):
    """An answer that fits no payout is a case until it does, as after a lost file is recovered."""

    subject: str
    problem: str | None

    def streams(self) -> Iterable[str]:
        return (case_id(HOUSE, UNKNOWN_ANSWER, self.subject),)

    def apply(self, decision: Decision) -> Applied:
        if self.problem:
            return _ask(decision, HOUSE, UNKNOWN_ANSWER, self.subject, self.problem)
        stream = case_id(HOUSE, UNKNOWN_ANSWER, self.subject)
        close_case(decision, stream, "rematched", "It was imported again, and now fits.")
        return Applied("already")


@dataclass(frozen=True, kw_only=True)
class AnswerBatch(_Answer):
    number: int
    status: BankStatus
    duplicates: int
    """How many of its payouts the bank has refused for having had them before."""

    def streams(self) -> Iterable[str]:
        return (batch_id(self.number),)

    def apply(self, decision: Decision) -> Applied:
        stream = batch_id(self.number)
        known = decision.get(stream, PayoutBatch).bank_status
        status = "duplicate" if self.duplicates and self.status == "pending" else self.status
        if is_news := _PROGRESS.index(status) > _PROGRESS.index(known):
            decision.record(stream, BatchAnswered(status=status))
        if not self.duplicates:
            return Applied("booked" if is_news else "already")
        summary = (
            f"The bank has rejected {counted(self.duplicates, 'payout')} of payout batch "
            f"{self.number} as sent before. The first copy may be paid, so nothing has failed. "
            "If no statement shows them, ask the bank before you mark them failed."
        )
        return _ask(decision, HOUSE, DUPLICATE, stream, summary)


@dataclass(frozen=True, kw_only=True)
class _OnPayout(_Answer):
    payout_id: str

    def streams(self) -> Iterable[str]:
        return bank_outcomes.streams_of(self.payout_id)

    def ask(self, decision: Decision, kind: str, doubt: str) -> Applied:
        payout = decision.get(self.payout_id, Payout)
        amount = format_money(payout.amount, payout.currency)
        summary = f"Payout {payout.id} of {amount}, in payout batch {payout.batch}, {doubt}"
        return _ask(decision, book_of(payout.id), kind, payout.id, summary)


@dataclass(frozen=True, kw_only=True)
class ApplyAnswer(_OnPayout):
    """A rejection or a return."""

    said: BankOutcome
    waits: bool = False
    """A second approver must agree before the money is given back, so do all but that."""

    def apply(self, decision: Decision) -> Applied:
        said, payout = self.said, decision.get(self.payout_id, Payout)
        effect, is_return = (
            bank_outcomes.effect_of(payout, said, decision.now),
            said.outcome == "returned",
        )
        if effect == "contradicts" and is_return:
            why = "as a duplicate" if payout.stage != "failed" else "although it had failed"
            doubt = f"has been returned {why}. Nothing was booked. Compare it with the statement."
            return self.ask(decision, RETURN_UNCLEAR, doubt)
        if effect == "contradicts":
            doubt = "is paid, but a status report rejects it. Its money has yet to come back."
            return self.ask(decision, REJECTION_UNCLEAR, doubt)
        # A person who has overruled this answer is not overruled by a repeat of it.
        applies = effect == "booked" or payout.stage == said.outcome
        if applies and (is_return or bank_outcomes.blames_the_account(said.code)):
            flagged = payout.flag("returned" if is_return else "rejected", said.code)
            flag(decision, payout.currency, flagged)
        if not self.waits:
            bank_outcomes.book_bank_outcome(decision, payout.id, said)
        elif is_return and effect == "booked":
            at, source = min(said.paid_at or said.at, said.at), f"{said.source}, paid"
            paid = BankOutcome("paid", at, source, said.bank_account)
            bank_outcomes.book_bank_outcome(decision, payout.id, paid)
        return Applied(effect)


@dataclass(frozen=True, kw_only=True)
class QueryRejection(_OnPayout):
    """Its block or file is rejected for no stated reason, and it is not among those listed."""

    def apply(self, decision: Decision) -> Applied:
        if decision.get(self.payout_id, Payout).stage != "batched":
            return Applied("already")
        doubt = (
            "may be rejected: a status report rejects its block or file, but lists only other "
            "payouts. Ask the bank, and mark it failed if it will not be paid."
        )
        return self.ask(decision, REJECTION_UNCLEAR, doubt)


@dataclass(frozen=True, kw_only=True)
class NoteChange(_OnPayout):
    """A notification of change. It stops payouts to the old details, and gives no new ones."""

    code: str
    correction: str | None

    def apply(self, decision: Decision) -> Applied:
        payout, book = decision.get(self.payout_id, Payout), book_of(self.payout_id)
        flagged = payout.flag("change_notice", self.code)
        flagged = flagged.model_copy(update={"correction": self.correction})
        subject = notice_subject(book, payout.currency)
        # Another payout's notice may ask again for what has been done, or for no change at all.
        if self.correction == flagged.digest or not flag(decision, payout.currency, flagged):
            return Applied("already", decision.find(case_id(book, CHANGE_NOTICE, subject), Case))
        if not is_flagged(decision, book, current_beneficiary(decision, book, payout.currency)):
            return Applied("booked")
        summary = (
            f"The bank of {book} asks for a change to its bank details in {payout.currency} "
            f"({self.code}). Its payouts are held until somebody accepts the change, gives other "
            "details, or confirms the old ones."
        )
        opened = CaseOpened(kind=CHANGE_NOTICE, subject=subject, summary=summary, at=decision.now)
        return Applied("booked", raise_case(decision, book, opened))
