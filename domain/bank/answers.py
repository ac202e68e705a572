"""What a bank answers to a payout file: status reports, returns and notifications of change.

Amounts are in minor units and never negative. `text` and a `ChangeNotice`'s corrections may hold
personal data, so they must never enter the log.
"""

from typing import Literal, NamedTuple

StatusLevel = Literal["file", "block", "transaction"]
Outcome = Literal[
    # It has passed a check, or has been sent on. Only a statement shows that it is paid.
    "accepted",
    # Some of what it holds is rejected, and the statuses below it say which.
    "partly_accepted",
    # Received, waiting, or a code that is not known.
    "pending",
    "rejected",
]

# The ISO reasons for a duplicate: payment, message, block, transaction, end-to-end id, instruction.
_DUPLICATE = frozenset({"AM05", "DUPL", "DU01", "DU02", "DU03", "DU04", "DU05"})


class PaymentStatus(NamedTuple):
    """One status in a pain.002 report. A file's comes before its blocks', and a block's before its
    transactions'. A level that states no status yields none.
    """

    level: StatusLevel
    outcome: Outcome
    status: str
    """The ISO code, such as ACCP or RJCT."""
    message_id: str | None
    """The id of our file."""
    block_id: str | None = None
    end_to_end_id: str | None = None
    instruction_id: str | None = None
    reasons: tuple[str, ...] = ()
    """Codes such as AC01. A rejection that gives none has those of the level above it."""
    text: str = ""
    amount: int | None = None
    currency: str | None = None
    itemized: bool = False
    """Whether statuses of a lower level follow for this file or block."""
    report_id: str = ""
    """The bank's id of the report."""
    day: str | None = None
    """When the bank wrote the report."""
    line: int = 0

    @property
    def is_duplicate(self) -> bool:
        """Whether it was rejected for having been sent before. The first copy may be paid."""
        return self.outcome == "rejected" and not _DUPLICATE.isdisjoint(self.reasons)


class AchReturn(NamedTuple):
    """An ACH entry that came back. It is always in USD."""

    reason: str
    """Such as R03."""
    original_trace: str
    """The trace number of the entry that we sent. Some banks replace ours with their own."""
    reference: str | None
    """The identification number of the entry that we sent."""
    amount: int
    of_credit: bool
    """Whether what we sent was a credit, as a payout is. Otherwise it was a debit."""
    trace: str
    """The return's own trace number."""
    company_id: str
    """The originator, as the batch header names it."""
    day: str | None = None
    """When the file was made."""
    text: str = ""
    line: int = 0

    @property
    def is_dishonor(self) -> bool:
        """Whether it disputes a return (R61 to R77), instead of returning a payment."""
        return "R61" <= self.reason <= "R77"


class ChangeNotice(NamedTuple):
    """An ACH notification of change: the entry was posted, but later ones must be corrected."""

    code: str
    """Such as C01, for a wrong account number."""
    original_trace: str
    reference: str | None
    trace: str
    company_id: str
    routing_number: str | None = None
    """The right one, if it changes. So are the next two."""
    account_number: str | None = None
    account_type: Literal["checking", "savings"] | None = None
    day: str | None = None
    line: int = 0


Answer = PaymentStatus | AchReturn | ChangeNotice
