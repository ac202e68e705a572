"""The bank's books. Amounts are in ISO 4217 minor units."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from devtools.sandbox.money import ISO_EXPONENTS, major_units

EntryKind = Literal["payout", "return", "credit", "debit", "fee", "interest"]


class RejectedError(Exception):
    """A whole file is refused, with an ISO 20022 reason code."""

    def __init__(self, code: str, why: str, message_id: str | None = None) -> None:
        super().__init__(why)
        self.code = code
        self.message_id = message_id


@dataclass(slots=True)
class Transfer:
    """One payment that a file has ordered."""

    reference: str
    """Its end-to-end id, or NACHA's identification number."""
    amount: int
    currency: str
    name: str
    account: str
    text: str = ""
    instruction_id: str | None = None
    ach_entry: str | None = None
    ach_header: str | None = None
    """Its NACHA records, which a return repeats."""
    debtor: str = ""
    message_id: str = ""
    block_id: str = ""
    status: Literal["accepted", "rejected", "paid", "returned"] = "accepted"
    reason: str | None = None


class Block(NamedTuple):
    id: str
    debtor: str
    """The IBAN or account number to debit. NACHA gives only the bank's routing number."""
    transfers: list[Transfer]
    as_one: bool | None = None


class PaymentFile(NamedTuple):
    format: str
    message_id: str
    """For NACHA, what its header identifies it by: origin, date, time and modifier."""
    blocks: list[Block]


class Booking(NamedTuple):
    """An entry on an account. A credit is positive."""

    id: str
    at: float
    amount: int
    kind: EntryKind
    text: str = ""
    party: str = ""
    transfers: tuple[Transfer, ...] = ()
    """Those that the statement lists."""
    block_id: str | None = None
    charge: int = 0
    """The bank's charge, which is part of `amount`."""


@dataclass(slots=True)
class Account:
    number: str
    """Its IBAN or, with a `routing_number`, its account number."""
    currency: str
    routing_number: str | None
    opened_at: float
    opening_balance: int
    balance: int
    committed: int = 0
    """What accepted files have yet to take out."""
    entries: list[Booking] = field(default_factory=list)
    statements: list[tuple[int, float]] = field(default_factory=list)
    """Where and when each statement ended."""


class Statement(NamedTuple):
    account: Account
    number: int
    since: float
    until: float
    opening: int
    entries: list[Booking]

    @property
    def closing(self) -> int:
        return self.opening + sum(each.amount for each in self.entries)


class Document(NamedTuple):
    """A file that the bank hands out."""

    name: str
    text: str


def decimal(amount: int, currency: str) -> str:
    return major_units(abs(amount), ISO_EXPONENTS[currency])


def stamp(at: float, pattern: str = "%Y-%m-%d") -> str:
    return datetime.fromtimestamp(at, UTC).strftime(pattern)
