"""What the model is told of a run. Documents are as the API and the sandbox's controls give them.

Currencies must have the same minor unit at the providers as in ISO 4217, as USD, EUR and JPY do.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Json = Mapping[str, Any]
Kind = Literal[
    "pay", "capture", "refund", "cancel", "complete", "payout", "get_payment", "get_balances",
    "transfer", "reversal", "hold", "release", "update",
]  # fmt: skip
KEYED = ("pay", "capture", "refund", "payout", "transfer", "reversal", "hold", "release")
PLATFORM = "platform"
"""The caller of requests that are for no one merchant, and a side of a transfer."""
Promise = Literal["P1", "P2", "P3", "P4", "P5", "P6", "P8", "answers", "settles"]


class Violation(NamedTuple):
    promise: Promise
    detail: str


class Call(NamedTuple):
    """One request. A retry is another call with the same key."""

    merchant: str
    kind: Kind
    invoked: float
    returned: float
    """A time on any one monotonic clock. Only the order matters."""
    status: int | None
    """The HTTP status, or None if no answer came."""
    answer: Json
    """The body. Of a refusal only its `code` is read."""
    key: str | None = None
    payment_id: str | None = None
    """The id in the path. In the platform's calls it is a transfer's, reserve's or merchant's."""
    body: Json = {}
    """Compared with that of other calls under its key."""

    @property
    def acknowledged(self) -> bool:
        return self.status is not None and self.status < 300

    @property
    def in_doubt(self) -> bool:
        return self.status is None or self.status >= 500


class Terms(NamedTuple):
    """What a platform has agreed with a seller, besides its price."""

    reserve_percent: int = 0
    reserve_days: int = 0
    dispute_fee: int = 0
    keeps_fee: bool = False
    """A refund returns none of the fee."""


class Merchant(NamedTuple):
    """A merchant's pricing, and the API's final answers about it. It has no sub-accounts."""

    rate_ppm: int
    fixed_fee: int
    payments: Sequence[Json]
    balances: Sequence[Json]
    payouts: Sequence[Json] = ()
    terms: Terms = Terms()


class ProviderBooks(NamedTuple):
    charges: Sequence[Json]
    refunds: Sequence[Json]
    files: Sequence[str] = ()
    """The text of every settlement file that was imported to its end. A later one corrects."""
    can_be_listed: bool = True


class BankBooks(NamedTuple):
    """The books of a bank with one account of ours in each currency."""

    transfers: Sequence[Json]
    """Every order in a file that it took, and whether it was paid, rejected or returned."""
    refused_files: Sequence[str]
    repeated_files: int
    entries: Sequence[Json]
    balances: Mapping[str, int]
    """By currency, for each account that has an entry."""
    is_imported: bool
    """It has nothing left to do, and all that it has sent has been imported."""


class Loss(NamedTuple):
    """A loss of data that an operator accepted, in a restore or a promotion."""

    at: float
    """On the clock of the calls. No later call was answered from the lost events."""
    rows: Sequence[Json]


@dataclass(frozen=True, kw_only=True)
class Evidence:
    calls: Sequence[Call]
    merchants: Mapping[str, Merchant]
    providers: Mapping[str, ProviderBooks]
    log: Sequence[Json]
    """The rows of `events` by column, in order of position, one shard's after another's."""
    open_cases: Sequence[Json] = ()
    late_requests: int = 0
    """How many requests reached a provider so late that the service had rightly given them up.

    Each may leave a second charge, which must then have been undone. Any more are the service's.
    """
    late_bodies: Sequence[bytes] | None = None
    """Those requests, where they are known. Each then excuses only the payment that it names."""
    second_tabs: Sequence[str] = ()
    """An attempt's id, for each time that its shopper paid at the bank once more."""
    debit_delay: int = 0
    """How long the platform keeps a direct debit's money pending, in microseconds."""
    writes: Sequence[tuple[int, int, int]] = ()
    """The shard, epoch and term of each takeover and append, in the order that they happened."""
    copies: Mapping[str, Sequence[Json]] = field(default_factory=dict)
    """Logs that must each be a prefix of a shard's in `log`, such as a standby's."""
    rebuilt: Mapping[str, Merchant] | None = None
    """The final answers again, from read models that were rebuilt from the log."""
    transfers: Sequence[Json] = ()
    ended_at: int = 0
    """When the service last came to rest, in microseconds as in the log."""
    loss: Loss | None = None
    bank_files: Sequence[str] = ()
    """The text of each payout file that the bank was given."""
    bank: BankBooks | None = None
    """None if the files are CSV, which the bank pays without a word."""
    all_exported: bool = False
    """A payout run has ended since the last fault, and no batch awaits approval."""
