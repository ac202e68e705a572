"""What a bank says of an account, in a form that is the same for camt, MT940 and BAI2.

A reader yields a `Statement`, then its `Entry`s, then a `StatementEnd`. Amounts are in minor units,
and positive when the money comes to us. Days are written YYYY-MM-DD. Text is one printable line,
and what a file leaves out is None or empty.

`Party` and `text` may hold personal data, so they must never enter the log.
"""

from typing import Literal, NamedTuple

StatementKind = Literal[
    # The bank's final word on a period: camt.053, MT940, or BAI2 of a previous day. Only it books.
    "statement",
    # What has happened so far today: camt.052, MT942, or BAI2 of the same day.
    "intraday",
    # Single entries, or the parts of a batch entry: camt.054.
    "notification",
]


class Statement(NamedTuple):
    """The head of a statement. Each page of a long statement is one, with balances of its own."""

    format: str
    """Such as `camt.053.001.08`, `mt940` or `bai2`."""
    kind: StatementKind
    id: str
    """The bank's name for it. Banks use these again, so it identifies nothing."""
    account: str
    """An IBAN or an account number, in upper case, without spaces or the bank's code."""
    currency: str | None
    """None only where the file does not name one before the first entry."""
    bank: str | None = None
    """The BIC, routing number or national code of the bank, where the file gives it."""
    sequence: str | None = None
    """The bank's running number, with the page after a slash where there is one."""
    line: int = 0
    member: str | None = None
    """The name of its file within a ZIP archive."""


class Balance(NamedTuple):
    """A booked balance. It is positive when the bank owes it to us."""

    amount: int
    currency: str
    day: str | None
    """Banks date an opening balance either on the statement's first day or on the day before."""


class StatementEnd(NamedTuple):
    """A statement's balances and totals, which some formats give only after its entries."""

    opening: Balance | None
    closing: Balance | None
    day: str | None
    """The last day that it covers."""
    entries: int
    """How many of its entries are booked."""
    net: dict[str, int]
    """What the booked entries add up to, by currency."""
    problem: str | None = None
    """How its balances or control totals disagree with its entries, if they do."""

    @property
    def adds_up(self) -> bool | None:
        """None if it lacks one of the two balances, so that nothing can be said."""
        if self.problem is not None:
            return False
        return None if self.opening is None or self.closing is None else True


class References(NamedTuple):
    """The ids that travel with a payment. Fillers such as NOTPROVIDED and NONREF become None."""

    end_to_end: str | None = None
    """The payer's id of the payment: `EndToEndId`, or `EREF` in MT940 and BAI2."""
    instruction: str | None = None
    block: str | None = None
    """The payer's id of the block that held it: `PmtInfId`, or `KREF` or `PREF` in MT940."""
    message: str | None = None
    """The payer's id of the file that held it."""
    customer: str | None = None
    """The account owner's reference in MT940 and BAI2. It may be any of the above, cut short."""
    bank: str | None = None
    """The bank's own reference. Several entries may share one."""
    creditor: str | None = None
    """The structured reference that the payee asked for."""
    trace: str | None = None
    """The clearing system's id, such as an ACH trace number."""
    mandate: str | None = None


NO_REFERENCES = References()


class Party(NamedTuple):
    """The other side of a payment."""

    name: str | None = None
    account: str | None = None


class Charge(NamedTuple):
    """What a bank charged for a payment."""

    amount: int
    """Positive when it is a cost."""
    currency: str
    included: bool | None = None
    """Whether it is part of the entry's amount. None where the file does not say."""


class Transaction(NamedTuple):
    """One payment within an entry."""

    amount: int | None
    """In the entry's currency, before any charges where the file tells them apart.

    It is None where an entry has several transactions and the file gives this one no such amount.
    The amounts need not add up to the entry's: charges, or a bank's mistake, may lie between.
    """
    references: References = NO_REFERENCES
    counterparty: Party | None = None
    text: str = ""
    """The remittance information, and whatever the bank adds."""
    charges: tuple[Charge, ...] = ()
    is_return: bool = False
    """Whether the file says that this is an earlier payment coming back."""
    return_reason: str | None = None
    """An ISO code such as AC04, or an ACH code such as R03."""
    instructed_amount: int | None = None
    """What the payer ordered, where that was in another currency than the entry's."""
    instructed_currency: str | None = None


class Entry(NamedTuple):
    """One movement on the account, as the bank counts it: an `Ntry`, a `:61:` or a `16` record."""

    line: int
    """Where it starts in its file, counting from 1."""
    amount: int
    """What it does to the balance. The sign is already right for a reversal."""
    currency: str
    day: str | None
    """When it was booked. Only an entry that is not booked, or not in a statement, can lack it."""
    transactions: tuple[Transaction, ...]
    """Never empty: an entry without details has one, with the entry's amount and references."""
    references: References = NO_REFERENCES
    """Those of the entry as a whole. For a batch, `block` and `message` name it."""
    text: str = ""
    """What the bank says of the entry as a whole. MT940 and BAI2 have it in the transaction."""
    code: str | None = None
    """The kind of movement: `PMNT/ICDT/ESCT` in camt, `NTRF` in MT940, or `475` in BAI2."""
    bank_code: str | None = None
    """The bank's own code for that, such as the German business transaction code `166`."""
    value_day: str | None = None
    booked: bool = True
    """False for a pending or merely informative entry, which is in no balance."""
    is_reversal: bool = False
    charges: tuple[Charge, ...] = ()
    """Those stated for the entry as a whole. They may repeat those of its transactions."""
    batch_size: int | None = None
    """How many payments it holds, where the bank says so. It may list none of them."""
