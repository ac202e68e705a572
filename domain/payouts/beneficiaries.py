"""Where a merchant is paid. The log holds a keyed hash of the details, never the details."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from domain.core.decision import Command, Decision
from domain.core.events import Change, Opening
from domain.core.ids import book_of, singleton_id
from domain.core.refusals import not_found
from domain.merchants.merchant import Merchant
from domain.operations.approvals import signer
from domain.operations.cases import case_id, close_case

UNKNOWN = "unknown"
"""Takes the place of what a bank file does not contain: its author, ticket and keyed hashes."""

CHANGE_NOTICE = "bank_details_change_notice"
"""The kind of case that a notification of change opens."""

FlagCause = Literal["returned", "rejected", "change_notice"]


class Beneficiaries(NamedTuple):
    """The keyed hash of a merchant's bank details in each currency."""

    digests: Mapping[str, str | None]
    flags: Mapping[str, "BankDetailsFlagged"] = {}
    """By digest. Nothing is paid to these details, in any currency."""
    raised: frozenset[tuple[str, str]] = frozenset()
    """The payout and cause of every flag so far, so that a repeat does not undo its clearing."""


class BeneficiariesOpened(Opening[Beneficiaries]):
    topic = "beneficiaries.opened.v1"

    def open(self, stream: str) -> Beneficiaries:
        return Beneficiaries({})


class BeneficiaryChanged(Change[Beneficiaries]):
    topic = "beneficiaries.changed.v1"

    currency: str
    digest: str | None = None
    """None removes the details, so the merchant can no longer be paid in this currency."""
    by: str

    def apply(self, beneficiaries: Beneficiaries) -> Beneficiaries:
        return beneficiaries._replace(digests={**beneficiaries.digests, self.currency: self.digest})


class BankDetailsFlagged(Change[Beneficiaries]):
    """A bank has said that these details are wrong, or has sent back a payout to them."""

    topic = "beneficiaries.flagged.v1"

    digest: str
    payout_id: str
    cause: FlagCause
    code: str | None = None
    correction: str | None = None
    """The digest of the details that the bank asks for. They count once a person accepts them."""

    def apply(self, beneficiaries: Beneficiaries) -> Beneficiaries:
        return beneficiaries._replace(
            flags={**beneficiaries.flags, self.digest: self},
            raised=beneficiaries.raised | {(self.payout_id, self.cause)},
        )


class FlagCleared(Change[Beneficiaries]):
    topic = "beneficiaries.flag_cleared.v1"

    digest: str
    by: str
    reversed: bool | None = None
    """The return that raised it was taken back, so another may raise it again."""

    def apply(self, beneficiaries: Beneficiaries) -> Beneficiaries:
        flags, raised = dict(beneficiaries.flags), beneficiaries.raised
        cleared = flags.pop(self.digest)
        if self.reversed:
            raised -= {(cleared.payout_id, cleared.cause)}
        return beneficiaries._replace(flags=flags, raised=raised)


def beneficiaries_id(book: str) -> str:
    return singleton_id("bnf", book)


def current_beneficiary(decision: Decision, book: str, currency: str) -> str | None:
    beneficiaries = decision.find(beneficiaries_id(book), Beneficiaries)
    return beneficiaries.digests.get(currency) if beneficiaries else None


def is_flagged(decision: Decision, book: str, digest: str | None) -> bool:
    beneficiaries = decision.find(beneficiaries_id(book), Beneficiaries)
    return beneficiaries is not None and digest in beneficiaries.flags


def flag(decision: Decision, currency: str, flagged: BankDetailsFlagged) -> bool:
    """Return whether it is new.

    The details of a payout that was recovered after a loss are unknown, so today's are flagged.
    """
    stream = beneficiaries_id(book_of(flagged.payout_id))
    known = decision.find(stream, Beneficiaries)
    if known is None or (flagged.payout_id, flagged.cause) in known.raised:
        return False
    if flagged.digest == UNKNOWN:
        if (current := known.digests.get(currency)) is None:
            return False
        flagged = flagged.model_copy(update={"digest": current})
    decision.record(stream, flagged)
    return True


def withdraw_flag(decision: Decision, payout_id: str, *, by: str) -> None:
    """Clear the flag of a return that is taken back."""
    stream = beneficiaries_id(book_of(payout_id))
    known = decision.find(stream, Beneficiaries)
    for each in known.flags.values() if known else ():
        if (each.payout_id, each.cause) == (payout_id, "returned"):
            decision.record(stream, FlagCleared(digest=each.digest, by=by, reversed=True))


def notice_subject(book: str, currency: str) -> str:
    return f"{book}/{currency}"


def _close_notice(decision: Decision, book: str, currency: str, why: str) -> None:
    close_case(
        decision, case_id(book, CHANGE_NOTICE, notice_subject(book, currency)), "corrected", why
    )


@dataclass(frozen=True, kw_only=True)
class ClearFlag(Command[bool]):
    """A person has checked that flagged details are right. Returns whether they were flagged."""

    book: str
    currency: str
    by: str

    def streams(self) -> tuple[str, ...]:
        return (beneficiaries_id(self.book),)

    def decide(self, decision: Decision) -> bool:
        by = signer(self.by, self.actor)
        digest = current_beneficiary(decision, self.book, self.currency)
        if digest is None or not is_flagged(decision, self.book, digest):
            return False
        decision.record(beneficiaries_id(self.book), FlagCleared(digest=digest, by=by))
        _close_notice(decision, self.book, self.currency, f"{by} confirmed the bank details.")
        return True


@dataclass(frozen=True, kw_only=True)
class ChangeBeneficiary(Command[bool]):
    """Returns whether anything changed."""

    book: str
    currency: str
    digest: str | None
    by: str

    def streams(self) -> tuple[str, ...]:
        return beneficiaries_id(self.book), self.book

    def decide(self, decision: Decision) -> bool:
        change = BeneficiaryChanged(
            currency=self.currency, digest=self.digest, by=signer(self.by, self.actor)
        )
        if decision.find(self.book, Merchant) is None:
            raise not_found("merchant")
        if current_beneficiary(decision, self.book, self.currency) == self.digest:
            return False
        stream = beneficiaries_id(self.book)
        if decision.find(stream, Beneficiaries) is None:
            decision.open(stream, BeneficiariesOpened())
        decision.record(stream, change)
        _close_notice(decision, self.book, self.currency, f"{change.by} changed the bank details.")
        return True
