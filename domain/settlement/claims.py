"""A settlement line as it is recorded: claimed once, with one allocation at a time."""

from typing import Literal, NamedTuple

from domain.core.events import Change, Opening
from domain.core.ids import HOUSE, derive_id, new_merchant_id, shard_number
from domain.core.values import Instant, Value
from domain.ledger.chart import Account
from domain.settlement.lines import Line, LineKind

UNKNOWN_LINE = "unknown_line"
AMOUNT_MISMATCH = "amount_mismatch"
DUPLICATE_CHARGE = "duplicate_charge"
DUPLICATE_LINE = "duplicate_line"
UNEXPECTED_LINE = "unexpected_line"
AMBIGUOUS_REFUND = "ambiguous_refund"
WRONG_ARITHMETIC = "wrong_arithmetic"
FEE_MISMATCH = "fee_mismatch"
BATCH_MISMATCH = "batch_mismatch"
MISSING = "missing_from_settlement"

ABOUT_A_PAYMENT: frozenset[LineKind] = frozenset(
    {
        *("capture", "capture_reversal", "partial_capture_reversal"),
        *("refund", "refund_or_partial_capture_reversal", "refund_reversal"),
        *("chargeback", "chargeback_reversal"),
    }
)

LineState = Literal[
    # Allocated to a payment. The merchant's book either posts or rejects it.
    "claimed",
    # Booked in the house book, to `account`.
    "booked",
    # It dates from before the cut-over, so the opening balances already include it.
    "earlier",
    "case",
    # An operator found that the provider listed it in error.
    "dismissed",
    # Its import was reversed. The next file that has it claims it afresh.
    "reversed",
]


class Allocation(Value):
    """Where a line belongs: with a payment, in an account or in a case. Events call it `place`."""

    state: LineState
    payment_id: str | None = None
    attempt_id: str | None = None
    account: Account | None = None
    """The account that the line is booked to or, with a payment, that bears the `allowance`."""
    allowance: tuple[int, str] | None = None
    """The approved difference from its item. Without one, `account` bears the entire line."""
    case_id: str | None = None
    has_item: bool | None = None
    """Set on a case if only a difference in amount keeps the line from settling an item."""
    by_hand: bool | None = None
    """An operator chose the payment, so the line's ids need not match it."""


class ClaimedLine(NamedTuple):
    id: str
    provider: str
    line: Line
    effective_at: Instant
    before_cut_over: bool | None
    """None if that is not known, as when there is no cut-over."""
    allocation: Allocation
    revision: int = 1
    """Rises with each new allocation. A payment's result for one revision never changes. Events
    call it `turn`.
    """
    case_id: str | None = None
    """Its latest case. A line that is posted can have one too, such as for its fee."""
    former: tuple[tuple[str, int, int, int], ...] = ()
    """The amounts that it had in files which a later one corrected."""
    file_id: str = ""
    """The file that claimed it, or that last corrected it."""
    reversals: int = 0
    shard: int = 0
    """The shard that this record of it is in. The first keeps it in the house book."""
    handed_over: Allocation | None = None
    """Its allocation when its shard began to hand it over to the house book."""

    @property
    def stream(self) -> str:
        return claim_stream(self.id, self.shard)

    @property
    def posting_key(self) -> str:
        """The line's key in a merchant's book. It changes when the line's import is reversed."""
        return f"{self.id}-{self.reversals + 1}" if self.reversals else self.id

    @property
    def source(self) -> str:
        return self.id if self.revision == 1 else f"{self.id}/{self.revision}"


def amounts(line: Line) -> tuple[str, int, int, int]:
    return line.currency, line.gross, line.fee, line.net


def line_id(provider: str, key: str) -> str:
    return derive_id("lin", HOUSE, f"{provider}:{key}")


def claims_book(shard: int) -> str:
    """Return the book of a shard's claims. Beyond the first, its id is like a merchant's."""
    return new_merchant_id(shard, "0" * 10) if shard else HOUSE


def claim_stream(line_id: str, shard: int) -> str:
    return f"lin_{shard:02x}{line_id[6:]}"


def line_id_of(stream: str) -> str:
    """A line has one id, which is its stream in the house book, wherever it is claimed."""
    return claim_stream(stream, 0)


def batch_id(provider: str, account: str | None, batch: str, currency: str) -> str:
    return derive_id("bat", HOUSE, f"{provider}\n{account or ''}\n{batch}\n{currency}")


class LineClaimed(Opening[ClaimedLine]):
    topic = "line.claimed.v1"

    provider: str
    file_id: str
    line: Line
    effective_at: Instant
    before_cut_over: bool | None = None
    place: Allocation

    def open(self, stream: str) -> ClaimedLine:
        facts = self.provider, self.line, self.effective_at, self.before_cut_over, self.place
        rest = self.place.case_id, (), self.file_id, 0, shard_number(stream)
        return ClaimedLine(line_id_of(stream), *facts, 1, *rest)


class LineReversed(Change[ClaimedLine]):
    topic = "line.reversed.v1"

    def apply(self, claimed: ClaimedLine) -> ClaimedLine:
        return claimed._replace(
            allocation=Allocation(state="reversed"),
            revision=claimed.revision + 1,
            case_id=None,
            reversals=claimed.reversals + 1,
        )


class LineClaimedAgain(Change[ClaimedLine]):
    """The line was reversed, wrongly dated before the cut-over, or lost by its merchant's book."""

    topic = "line.claimed_again.v1"

    file_id: str
    line: Line
    effective_at: Instant
    before_cut_over: bool | None = None
    place: Allocation

    def apply(self, claimed: ClaimedLine) -> ClaimedLine:
        return claimed._replace(
            file_id=self.file_id,
            line=self.line,
            effective_at=self.effective_at,
            before_cut_over=self.before_cut_over,
            allocation=self.place,
            revision=claimed.revision + 1,
            case_id=self.place.case_id,
            former=(),
        )


class LineMoved(Change[ClaimedLine]):
    topic = "line.moved.v1"

    place: Allocation
    line: Line | None = None
    """The line as a later file gives it, if that file corrects it or adds details."""
    by: str | None = None
    why: str | None = None
    file_id: str | None = None
    """The later file that gave `line`."""

    def apply(self, claimed: ClaimedLine) -> ClaimedLine:
        line = self.line or claimed.line
        former = (amounts(claimed.line),) if amounts(line) != amounts(claimed.line) else ()
        return claimed._replace(
            line=line,
            allocation=self.place,
            revision=claimed.revision + 1,
            case_id=self.place.case_id or claimed.case_id,
            former=claimed.former + former,
            file_id=self.file_id or claimed.file_id,
        )


class LineBatched(Change[ClaimedLine]):
    """A later file names the payout that included the line."""

    topic = "line.batched.v1"

    batch: str
    payout_date: str | None = None

    def apply(self, claimed: ClaimedLine) -> ClaimedLine:
        line = claimed.line._replace(batch=self.batch, payout_date=self.payout_date)
        return claimed._replace(line=line)


class LineFlagged(Change[ClaimedLine]):
    topic = "line.flagged.v1"

    case_id: str

    def apply(self, claimed: ClaimedLine) -> ClaimedLine:
        return claimed._replace(case_id=self.case_id)


class Receipt(NamedTuple):
    """The stream on which a book records that lines were posted."""

    id: str


class LinesPosted(Opening[Receipt]):
    """Merchants' books have posted these lines. One event covers many, to keep the log small."""

    topic = "line.posted.v1"

    line_ids: tuple[str, ...]

    def open(self, stream: str) -> Receipt:
        return Receipt(stream)
