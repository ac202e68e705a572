"""What a provider has charged, refunded and owes, independent of its protocol.

Amounts are in the provider's wire units. Tests compare the product's ledger with these books, so
they refuse an impossible step even where the protocol's code has already checked for it.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum, auto
from typing import Literal, NamedTuple

from devtools.sandbox.cards import Token
from devtools.sandbox.evidence import File
from devtools.sandbox.money import ISO_EXPONENTS, Pricing, SettlementTerms, convert
from devtools.sandbox.world import DAY_SECONDS, World

RESPOND_IN_SECONDS = 14 * DAY_SECONDS
DISPUTE_FEE = 1500

Outcome = Literal["reversed", "won", "lost", "second_chargeback"]
# In a `reversed` dispute the money has been returned, but the issuer can still contest it.
_DECIDED_FROM: dict[Outcome, tuple[str, ...]] = {
    "reversed": ("open",),
    "won": ("open", "reversed"),
    "lost": ("open",),
    "second_chargeback": ("won", "reversed"),
}


class ImpossibleError(Exception):
    """The books do not allow this step."""


@dataclass(slots=True)
class Charge:
    id: str
    created: float
    currency: str
    amount: int
    token: Token
    customer: str | None
    reference: str | None
    metadata: Mapping[str, str]
    authenticated: bool
    decline_code: str | None
    network_transaction_id: str | None
    intent_id: str | None = None
    merchant_account: str | None = None
    status: Literal["authorized", "captured", "voided", "declined", "pending"] = "authorized"
    captured: int = 0
    refunded: int = 0
    charged_back: int = 0
    disputed: bool = False
    held: int = 0
    """What is still reserved on the card."""
    keeps_remainder: bool = False
    """A capture that is not final leaves the rest of the hold for further ones."""
    captures: "tuple[Movement, ...]" = ()
    capture_failures: int = 0
    was_voided: bool = False
    to_retry: "tuple[Movement, ...]" = ()
    """The failed captures that the provider can still retry."""
    failure: "Movement | None" = None
    """What took back the credit of a direct debit that has failed."""

    @property
    def capture(self) -> "Movement | None":
        """The first of the captures that stand."""
        return self.captures[0] if self.captures else None

    @property
    def is_held(self) -> bool:
        return self.status in ("authorized", "captured") and self.held > 0

    @property
    def refundable(self) -> int:
        return max(self.captured - self.refunded - self.charged_back, 0)


@dataclass(slots=True)
class Refund:
    id: str
    created: float
    charge: Charge
    amount: int
    reference: str | None
    metadata: Mapping[str, str] = field(default_factory=dict)
    reason: str | None = None
    status: Literal["succeeded", "failed"] = "succeeded"
    can_retry: bool = False
    is_pending: bool = False
    """The money has left the balance, and the shopper's bank has yet to accept it."""
    movements: "tuple[Movement, ...]" = ()


@dataclass(slots=True)
class Dispute:
    id: str
    created: float
    charge: Charge
    amount: int
    fee: int
    respond_by: int
    status: Literal["open"] | Outcome = "open"
    movements: "tuple[Movement, ...]" = ()
    evidence: Mapping[str, str] = field(default_factory=dict)
    files: tuple[tuple[str, File], ...] = ()
    """Each with the type of evidence that it is."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    submissions: int = 0
    accepted: bool = False

    def why_closed(self, now: float) -> str | None:
        """Why it takes no response now, if it does not."""
        if self.status != "open":
            return "This dispute is already closed."
        if self.submissions:
            return "Evidence has already been submitted for this dispute."
        return "The deadline for this dispute has passed." if now > self.respond_by else None


class Cause(Enum):
    CAPTURE = auto()
    CAPTURE_FAILED = auto()
    REFUND = auto()
    REFUND_FAILED = auto()
    REFUND_REVERSED = auto()
    CHARGEBACK = auto()
    CHARGEBACK_REVERSED = auto()
    SECOND_CHARGEBACK = auto()


class Settled(NamedTuple):
    """A movement's amounts in the currency that it is paid out in."""

    currency: str
    gross: int
    fee: int
    rate: Decimal | None = None
    """Wire units of this currency for one of the charge's, if they differ."""


@dataclass(slots=True)
class Movement:
    """One line of a settlement file. `gross` is credited to the merchant, and `fee` debited."""

    id: str
    created: float
    cause: Cause
    charge: Charge
    source_id: str
    reference: str | None
    gross: int
    fee: int
    available_at: float
    converted: Settled | None

    @property
    def settled(self) -> Settled:
        return self.converted or Settled(self.charge.currency, self.gross, self.fee)

    @property
    def net(self) -> int:
        return self.settled.gross - self.settled.fee


class Remittance(NamedTuple):
    """A provider's payout as a bank gets it, in ISO 4217 minor units. A debit is negative."""

    sender: str
    text: str
    currency: str
    amount: int


class Books:
    def __init__(self, world: World, pricing: Pricing, exponents: Mapping[str, int]) -> None:
        self.pricing = pricing
        self.charges: dict[str, Charge] = {}
        self.refunds: dict[str, Refund] = {}
        self.disputes: dict[str, Dispute] = {}
        self.respond_in_seconds = RESPOND_IN_SECONDS
        """The deadline that the next dispute gets."""
        self.to_dispute: list[Charge] = []
        """Charges of the test card that is always disputed, until they are captured."""
        self.terms = SettlementTerms()
        self.on_payout: Callable[[Remittance], None] = lambda sent: None
        self._batch: list[Movement] = []
        self._world = world
        self._exponents = exponents

    def record(self, charge: Charge) -> None:
        if charge.decline_code is not None:
            charge.status = "declined"
        elif charge.token.card.is_disputed:
            self.to_dispute.append(charge)
        charge.held = charge.amount if charge.status == "authorized" else 0
        self.charges[charge.id] = charge

    def capture(
        self,
        charge: Charge,
        amount: int,
        source_id: str,
        reference: str | None = None,
        *,
        final: bool = False,
    ) -> Movement:
        if not charge.is_held:
            raise ImpossibleError(f"{charge.id} is {charge.status}, and holds nothing")
        if not 0 < amount <= charge.held:
            raise ImpossibleError(f"{charge.id} holds {charge.held}, not {amount}")
        fee = self.pricing.fee(amount, charge.currency, self._exponents[charge.currency])
        charge.status, charge.captured = "captured", charge.captured + amount
        charge.held = charge.held - amount if charge.keeps_remainder and not final else 0
        room = charge.amount - charge.captured if charge.keeps_remainder else 0
        charge.to_retry = tuple(each for each in charge.to_retry if each.gross <= room)
        made = self._move(Cause.CAPTURE, charge, source_id, reference, amount, fee)
        charge.captures += (made,)
        return made

    def fail_capture(self, charge: Charge, capture_id: str | None, *, final: bool) -> Movement:
        """Reverses a capture, by default the latest, and its fee. It can be captured again."""
        capture = _named(charge.captures, capture_id)
        if capture is None:
            raise ImpossibleError(f"{charge.id} is {charge.status}, and has no such capture")
        if charge.refunded > charge.captured - capture.gross or charge.disputed:
            raise ImpossibleError(f"{charge.id} has been refunded or disputed")
        charge.captures = tuple(each for each in charge.captures if each is not capture)
        charge.captured -= capture.gross
        if not charge.captures:
            charge.status = "voided" if charge.was_voided else "authorized"
        if not charge.was_voided:
            charge.held = charge.held + capture.gross if charge.keeps_remainder else charge.amount
        charge.capture_failures += 1
        charge.to_retry += () if final else (capture,)
        source_id, reference = capture.source_id, capture.reference
        return self._move(
            Cause.CAPTURE_FAILED, charge, source_id, reference, -capture.gross, -capture.fee
        )

    def retry_capture(self, charge: Charge, capture_id: str | None, new_id: str | None) -> Movement:
        """A retry is allowed even after a cancel, which is not documented to stop it."""
        failed = _named(charge.to_retry, capture_id)
        if failed is None:
            raise ImpossibleError(f"{charge.id} has no failed capture that can be retried")
        charge.to_retry = tuple(each for each in charge.to_retry if each is not failed)
        charge.status, charge.held = "authorized", max(charge.held, failed.gross)
        return self.capture(charge, failed.gross, new_id or failed.source_id, failed.reference)

    def submit_debit(self, charge: Charge) -> Movement:
        """The debit is credited at once, although nothing is captured until the bank answers."""
        credit = self.capture(charge, charge.amount, charge.id)
        charge.status, charge.captured = "pending", 0
        return credit

    def collect_debit(self, charge: Charge) -> None:
        _expect(charge, "pending")
        charge.status, charge.captured = "captured", charge.amount

    def fail_debit(self, charge: Charge, code: str) -> Movement:
        _expect(charge, "pending")
        fee = charge.capture.fee if charge.capture else 0
        charge.status, charge.decline_code = "declined", code
        charge.failure = self._move(
            Cause.CAPTURE_FAILED, charge, charge.id, None, -charge.amount, -fee
        )
        return charge.failure

    def return_debit(self, dispute_id: str, charge: Charge, fee: int) -> Dispute:
        """The bank takes the whole debit back, whatever was refunded. That cannot be contested."""
        _expect(charge, "captured")
        if charge.token.method != "sepa_debit" or charge.disputed:
            raise ImpossibleError(f"{charge.id} is no direct debit that can still be returned")
        dispute = Dispute(dispute_id, self._world.now(), charge, charge.amount, fee, 0, "lost")
        self.disputes[dispute.id] = dispute
        charge.disputed = True
        self._move_disputed(dispute, Cause.CHARGEBACK, -charge.amount, fee)
        return dispute

    def void(self, charge: Charge) -> None:
        """Releases the hold, or what captures have left of it."""
        if not (charge.status == "captured" and charge.is_held):
            _expect(charge, "authorized")
            charge.status, charge.was_voided = "voided", True
        charge.held = 0

    def refund(self, refund: Refund, source_id: str | None = None) -> None:
        charge = refund.charge
        _expect(charge, "captured")
        if not 0 < refund.amount <= charge.refundable:
            raise ImpossibleError(f"{charge.id} has {charge.refundable} left to refund")
        charge.refunded += refund.amount
        self.refunds[refund.id] = refund
        refund.status, refund.can_retry = "succeeded", False
        source_id = source_id or refund.id
        refund.movements += (
            self._move(Cause.REFUND, charge, source_id, refund.reference, -refund.amount),
        )

    def retry_refund(self, refund: Refund, new_id: str | None) -> None:
        if not refund.can_retry:
            raise ImpossibleError(f"{refund.id} is no failed refund that can be retried")
        self.refund(refund, new_id or refund.movements[-1].source_id)

    def fail_refund(self, refund: Refund, cause: Cause, *, final: bool = True) -> None:
        if refund.status == "failed":
            raise ImpossibleError(f"{refund.id} has already failed")
        refund.status, refund.can_retry = "failed", not final
        source_id = refund.movements[-1].source_id
        refund.charge.refunded -= refund.amount
        refund.movements += (
            self._move(cause, refund.charge, source_id, refund.reference, refund.amount),
        )

    def open_dispute(self, dispute_id: str, charge: Charge, amount: int, fee: int) -> Dispute:
        _expect(charge, "captured")
        now = self._world.now()
        dispute = Dispute(dispute_id, now, charge, amount, fee, int(now) + self.respond_in_seconds)
        self.disputes[dispute.id] = dispute
        charge.disputed = True
        self._move_disputed(dispute, Cause.CHARGEBACK, -amount, fee)
        return dispute

    def decide_dispute(self, dispute: Dispute, outcome: Outcome) -> None:
        """Winning returns the amount but not the fee; a second chargeback can follow a win."""
        before = dispute.status
        if before not in _DECIDED_FROM[outcome]:
            raise ImpossibleError(f"{dispute.id} is {before}, not {_DECIDED_FROM[outcome][0]}")
        dispute.status = outcome
        if before == "open" and outcome != "lost":
            self._move_disputed(dispute, Cause.CHARGEBACK_REVERSED, dispute.amount, 0)
        elif outcome == "second_chargeback":
            self._move_disputed(dispute, Cause.SECOND_CHARGEBACK, -dispute.amount, dispute.fee)

    def close_batch(self) -> list[Movement]:
        """What is still pending stays for a later batch."""
        now, unsettled = self._world.now(), self._batch
        self._batch = [each for each in unsettled if each.available_at > now]
        return [each for each in unsettled if each.available_at <= now]

    def pay_out(self, sender: str, text: str, currency: str, amount: int) -> None:
        minor = Decimal(amount).scaleb(ISO_EXPONENTS[currency] - self._exponents[currency])
        self.on_payout(Remittance(sender, text, currency, int(minor)))

    def balances(self) -> tuple[Counter[str], Counter[str]]:
        """What is available and what is pending, by currency."""
        available, pending, now = Counter[str](), Counter[str](), self._world.now()
        for each in self._batch:
            (pending if each.available_at > now else available)[each.settled.currency] += each.net
        return available, pending

    def agree(self, terms: SettlementTerms) -> None:
        named = [terms.currency, *terms.rates] if terms.currency or terms.rates else []
        if unknown := [code for code in named if code not in self._exponents]:
            raise ImpossibleError(f"{unknown[0]} is not a currency that it settles in or takes")
        if not all(map(Decimal, terms.rates.values())):
            raise ImpossibleError("a rate cannot be zero")
        self.terms = terms

    def _convert(self, cause: Cause, currency: str, gross: int, fee: int) -> Settled | None:
        target, quoted = self.terms.currency, self.terms.rates.get(currency)
        if target is None or quoted is None or target == currency:
            return None
        exponent = self._exponents[target]
        rate = Decimal(quoted).scaleb(exponent - self._exponents[currency])
        gross, fee = convert(gross, rate), convert(fee, rate)
        if fee and cause in (Cause.CAPTURE, Cause.CAPTURE_FAILED):
            # The contract applies to the converted amount.
            fee = self.pricing.fee(abs(gross), target, exponent) * (1 if fee > 0 else -1)
        return Settled(target, gross, fee, rate)

    def _move_disputed(self, dispute: Dispute, cause: Cause, gross: int, fee: int) -> None:
        dispute.charge.charged_back -= gross
        dispute.movements += (self._move(cause, dispute.charge, dispute.id, None, gross, fee),)

    def _move(
        self,
        cause: Cause,
        charge: Charge,
        source_id: str,
        reference: str | None,
        gross: int,
        fee: int = 0,
    ) -> Movement:
        movement_id, now = self._world.new_id("txn"), self._world.now()
        due = now + (self.terms.available_after_seconds if cause is Cause.CAPTURE else 0)
        converted = self._convert(cause, charge.currency, gross, fee)
        movement = Movement(
            movement_id, now, cause, charge, source_id, reference, gross, fee, due, converted
        )
        self._batch.append(movement)
        return movement


def _expect(charge: Charge, status: str) -> None:
    if charge.status != status:
        raise ImpossibleError(f"{charge.id} is {charge.status}, not {status}")


def _named(captures: tuple[Movement, ...], capture_id: str | None) -> Movement | None:
    return next((each for each in reversed(captures) if capture_id in (None, each.source_id)), None)
