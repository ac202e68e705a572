"""The Payment aggregate: what was asked for, which approval it adopted, and where its money is."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from domain.core.events import Change, Opening
from domain.core.ids import book_of
from domain.core.values import Duration, Instant, Value
from domain.disputes.response import DisputeResponse
from domain.erasure.redactions import Redaction
from domain.ledger.chart import AVAILABLE, PENDING, Account
from domain.merchants.pricing import Pricing, RollingReserve
from domain.payments.hold import Hold
from domain.payments.providers import DisputeStatus
from domain.payments.request import PaymentRequest
from domain.risk.screening import Screening
from domain.routing.ranking import Routing
from domain.transfers.division import Division

Ending = Literal["canceled", "failed"]


class Dispute(NamedTuple):
    """A dispute's latest status, the money that it has moved, and our responses to it."""

    id: str
    latest: "DisputeUpdated"
    movements: tuple["DisputeFundsMoved", ...] = ()
    recognized: tuple["DisputeMovementRecognized", ...] = ()
    deadline: Instant | None = None
    """Not every event repeats it, so it is kept while the status stays the same."""
    warned_of: Instant | None = None
    round: int = 0
    """It rises when the dispute opens anew, as when an inquiry becomes a chargeback."""
    responses: tuple[DisputeResponse, ...] = ()

    @property
    def response(self) -> DisputeResponse | None:
        """The response of this round, unless it has failed."""
        last = self.responses[-1] if self.responses else None
        return last if last and last.round == self.round and last.status != "failed" else None

    @property
    def needs_response(self) -> bool:
        return self.latest.status in ("inquiry", "open") and self.response is None


class Compensation(NamedTuple):
    """What resolving a case paid the merchant. Negative if it charged the merchant."""

    case_id: str
    account: Account | None
    amount: int
    net: int
    """What the payment had captured at that time, less its refunds and chargebacks."""


class LostShares(Value):
    """What a payment that came back from its provider lacks, before its shares can be booked."""

    of_request: bool = False
    of_capture: bool = False
    """Whose splits are unknown. A capture's take the place of the request's."""
    count: int | None = None
    """How many there were, if the provider says."""
    held: int = 0
    """Its money in suspense."""


class Payment(NamedTuple):
    id: str
    requested: "PaymentRequested"
    attempts: tuple[str, ...] = ()
    """Every attempt made for it: authorizations, captures, voids and refunds, oldest first."""

    wait: "PaymentQueued | None" = None
    """Set once it has been queued because no provider could take it."""
    round_start: int = 0
    """How many attempts it had when it was last queued. The later ones are this round's."""
    parked: bool = False

    approval: str | None = None
    """The one authorization that it adopted. Any other approval is surplus."""
    authorized_until: Instant | None = None
    reauthorize_at: Instant | None = None
    ending: Ending | None = None
    reason: str | None = None
    ended: bool = False
    """False while `ending` is set and something at a provider still has to be undone."""
    replaced_by: str | None = None

    captured_by: str | None = None
    """The attempt that captured it. It stays set if the capture is reversed."""
    captured: int = 0
    fee: int = 0
    refunded: int = 0
    refunding: int = 0
    fee_returned: int = 0
    """The part of the fee that refunds, done or under way, give back."""
    disputed: int = 0
    drawn_from_available: int = 0
    """What its refunds took from the available balance while it was unsettled."""
    settled: bool = False
    disputes: tuple[Dispute, ...] = ()

    reversed_capture: int = 0
    reversed_fee: int = 0
    recaptures: int = 0
    """How often the provider's retry of its failed capture has been credited to the merchant."""
    retrying_refunds: tuple[str, ...] = ()
    """Returned refunds that count as in progress again, since the provider may retry them."""
    returned_refunds: tuple[str, ...] = ()
    """Refunds that succeeded and were later returned."""
    uncaptured: int = 0
    """What the provider credits beyond a partial capture, and takes back on another line."""
    settlements: tuple["ItemsSettled", ...] = ()
    rejections: tuple["LineRejected", ...] = ()
    reversed_lines: tuple[tuple[str, int], ...] = ()
    """The settlement lines whose import was reversed, each with its allocation number."""
    reversed_releases: int = 0
    overdue: tuple[str, ...] = ()
    """The items that have had a case because their settlement line was overdue."""
    imported: bool = False

    screening: Screening | None = None
    uncaptured_at: Instant | None = None
    compensations: tuple[Compensation, ...] = ()
    division: Division | None = None
    """Set once it is captured with splits. `fee` is then only the fee on the rest."""
    lost_shares: LostShares | None = None
    redactions: Mapping[str, Redaction] = {}
    """Under its own id, and under those of the disputes whose evidence is erased."""
    refunds_covered: int = 0
    """The part of `refunded` that a capture has paid for, which came after the payment ended."""
    hold: Hold | None = None
    """Set if it takes several captures. `settled` then says that none of them is unsettled."""
    is_saved: bool = False
    """It was only to save a card, and has done that."""

    @property
    def is_held(self) -> bool:
        return self.screening is not None and self.screening.held

    @property
    def steps_up(self) -> bool:
        is_asked = self.screening is not None and self.screening.action == "step_up"
        return is_asked and not self.request.rules.authenticates

    @property
    def delayed_release(self) -> "ItemsSettled | None":
        """The settlement of its capture, while the money is still kept pending."""
        if self.settled or self.requested.release_after is None:
            return None
        return next((each for each in self.settlements if each.release_at), None)

    @property
    def wants_score(self) -> bool:
        screening = self.screening
        return screening is not None and screening.stage == "awaiting_score" and not self.ending

    @property
    def book(self) -> str:
        return book_of(self.id)

    @property
    def request(self) -> PaymentRequest:
        return self.requested.request

    @property
    def refunds_are_barred(self) -> bool:
        """Whether a part is charged back at a provider that then refuses to refund the rest."""
        ours = (each.latest for each in self.disputes if each.latest.approval == self.approval)
        is_partial = 0 < self.disputed < self.captured - self.refunded - self.refunding
        return is_partial and any(latest.bars_refunds for latest in ours)

    @property
    def refunds(self) -> int:
        """The total of the refunds that are done or under way."""
        return self.refunded + self.refunding

    @property
    def own_refunds(self) -> int:
        """The part of `refunds` that its own merchant pays."""
        return self.refunds - (self.division.refunded if self.division else 0)

    @property
    def refundable(self) -> int:
        if self.refunds_are_barred:
            return 0
        return max(0, self.captured - self.refunded - self.refunding - max(0, self.disputed))

    @property
    def balance_account(self) -> Account:
        """The account that pays for this payment's refunds and chargebacks."""
        return AVAILABLE if self.settled else PENDING

    @property
    def pending(self) -> int:
        """This payment's part of the merchant's pending balance. Settlement releases all of it."""
        if self.settled:
            return 0
        return self.net - self.hold.own.not_pending if self.hold else self.net

    @property
    def reserve_basis(self) -> int:
        """What its part of the rolling reserve follows: this falls as settled money leaves."""
        if self.hold is None:
            return self.net
        return self.net - self.drawn_from_available - self.pending - self.hold.own.released

    @property
    def is_overrefunded(self) -> bool:
        """Whether its merchant or a seller pays more for refunds than the captures gave it."""
        parts = self.division.parts.values() if self.division else ()
        own = self.captured - sum(part.split.amount for part in parts)
        is_own = self.own_refunds - self.refunds_covered > own
        return is_own or any(part.refunded > part.split.amount for part in parts)

    @property
    def net(self) -> int:
        """What it is worth to the merchant, after the fee, refunds, chargebacks and shares."""
        earned = self.captured - self.fee + self.fee_returned
        given_back = self.refunded + self.refunding + self.disputed
        if division := self.division:
            earned -= division.sent if self.captured else 0
            given_back -= division.refunded + sum(map(division.charged_back, division.parts))
        if self.lost_shares:
            earned -= self.lost_shares.held
        return earned - given_back + self.drawn_from_available + self.refunds_covered


class PaymentRequested(Opening[Payment]):
    topic = "payment.requested.v1"

    request: PaymentRequest
    pricing: Pricing
    at: Instant
    expires_at: Instant
    """When to stop waiting for a provider to come back or the shopper to authenticate."""
    replaces: str | None = None
    """The payment whose expiring authorization this one takes over."""
    reserve: RollingReserve | None = None
    release_after: Duration | None = None
    """For a direct debit: how long after its capture the money stays pending, even if settled."""

    def open(self, stream: str) -> Payment:
        if self.request.multiple_captures:
            return Payment(stream, self, hold=Hold(self.request.amount))
        return Payment(stream, self)


class PaymentRouted(Change[Payment]):
    topic = "payment.routed.v1"

    attempt_id: str
    provider: str
    routing: Routing

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(attempts=(*payment.attempts, self.attempt_id))


class AttemptAdded(Change[Payment]):
    """A capture, a void, the undoing of a surplus charge, or a charge that we did not ask for."""

    topic = "payment.attempt_added.v1"

    attempt_id: str

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(attempts=(*payment.attempts, self.attempt_id))


class PaymentQueued(Change[Payment]):
    topic = "payment.queued.v1"

    providers: tuple[str, ...]
    """It is tried again once `until` has passed and one of these can take it."""
    until: Instant
    rounds: int
    retries: int
    """The rounds that count against the retry limit. Those during an outage do not."""

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(wait=self, round_start=len(payment.attempts), parked=False)


class PaymentParked(Change[Payment]):
    topic = "payment.parked.v1"

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(parked=True)


class OperatorActed(Change[Payment]):
    """Why a person stepped in. What they did follows in the same commit."""

    topic = "payment.operator_acted.v1"

    action: str
    why: str

    def apply(self, payment: Payment) -> Payment:
        return payment


class PaymentAuthorized(Change[Payment]):
    topic = "payment.authorized.v1"

    approval: str
    expires_at: Instant
    reauthorize_at: Instant | None = None

    def claim(self, stream: str) -> str:
        return f"approval:{stream}"

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(
            approval=self.approval,
            authorized_until=self.expires_at,
            reauthorize_at=self.reauthorize_at,
        )


class CardSaved(Change[Payment]):
    """A request without an amount was approved, so its card can be charged later."""

    topic = "payment.card_saved.v1"

    approval: str

    def claim(self, stream: str) -> str:
        return f"approval:{stream}"

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(approval=self.approval, is_saved=True)


class ReauthorizationRuledOut(Change[Payment]):
    topic = "payment.reauthorization_ruled_out.v1"

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(reauthorize_at=None)


class PaymentCaptured(Change[Payment]):
    topic = "payment.captured.v1"

    attempt_id: str
    amount: int
    fee: int
    adopts: bool
    """It was authorized and captured in one step, so the attempt is also its approval."""

    def claim(self, stream: str) -> str | None:
        return f"approval:{stream}" if self.adopts else None

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(
            approval=self.attempt_id if self.adopts else payment.approval,
            captured_by=self.attempt_id,
            captured=self.amount,
            fee=self.fee,
            reversed_capture=0,
            recaptures=payment.recaptures + bool(payment.reversed_capture),
        )


class CaptureReversed(Change[Payment]):
    topic = "payment.capture_reversed.v1"

    amount: int
    fee: int

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(
            captured=0, fee=0, reversed_capture=self.amount, reversed_fee=self.fee
        )


class RefundFeeReversed(Change[Payment]):
    """Its capture failed for good, so its refunds had no fee to give back to the merchant."""

    topic = "payment.refund_fee_reversed.v1"

    amount: int

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(
            fee_returned=payment.fee_returned - self.amount,
        )


class PaymentStopping(Change[Payment]):
    """The payment will end once no attempt is active or unknown at any provider."""

    topic = "payment.stopping.v1"

    ending: Ending
    reason: str
    replaced_by: str | None = None

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(
            ending=self.ending, reason=self.reason, replaced_by=self.replaced_by
        )


class PaymentCanceled(Change[Payment]):
    topic = "payment.canceled.v1"

    reason: str

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(ending="canceled", reason=self.reason, ended=True, parked=False)


class PaymentFailed(Change[Payment]):
    topic = "payment.failed.v1"

    reason: str

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(ending="failed", reason=self.reason, ended=True, parked=False)


class _RefundChange(Change[Payment]):
    refund_id: str
    amount: int
    fee_share: int


class RefundRequested(_RefundChange):
    topic = "payment.refund_requested.v1"

    from_available: int | None = None
    """The part that an unsettled payment's own pending money did not cover."""

    def apply(self, payment: Payment) -> Payment:
        drawn = self.from_available or 0
        return payment._replace(
            attempts=(*payment.attempts, self.refund_id),
            refunding=payment.refunding + self.amount,
            fee_returned=payment.fee_returned + self.fee_share,
            drawn_from_available=payment.drawn_from_available + drawn,
        )


class RefundSucceeded(_RefundChange):
    topic = "payment.refund_succeeded.v1"

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(
            refunding=payment.refunding - self.amount, refunded=payment.refunded + self.amount
        )


class RefundFailed(_RefundChange):
    topic = "payment.refund_failed.v1"

    after_success: bool
    to_available: int | None = None
    """The part that pays back what an unsettled payment drew from the available balance."""

    def apply(self, payment: Payment) -> Payment:
        repaid = self.to_available or 0
        was_done = self.after_success and self.refund_id not in payment.retrying_refunds
        returned = (self.refund_id,) if was_done else ()
        return payment._replace(
            returned_refunds=payment.returned_refunds + returned,
            retrying_refunds=tuple(r for r in payment.retrying_refunds if r != self.refund_id),
            refunding=payment.refunding - (0 if was_done else self.amount),
            refunded=payment.refunded - (self.amount if was_done else 0),
            fee_returned=payment.fee_returned - self.fee_share,
            drawn_from_available=payment.drawn_from_available - repaid,
        )


class DisputeUpdated(Change[Payment]):
    topic = "payment.dispute_updated.v1"

    dispute_id: str
    approval: str
    provider_ref: str
    status: DisputeStatus
    stage: int
    amount: int
    currency: str
    reason: str | None = None
    respond_by: Instant | None = None
    bars_refunds: bool | None = None

    def apply(self, payment: Payment) -> Payment:
        disputes = {dispute.id: dispute for dispute in payment.disputes}
        earlier = disputes.get(self.dispute_id, Dispute(self.dispute_id, self))
        is_same = self.status == earlier.latest.status
        disputes[self.dispute_id] = earlier._replace(
            latest=self,
            deadline=self.respond_by or (earlier.deadline if is_same else None),
            round=earlier.round + (self.status == "open" and not is_same),
        )
        return payment._replace(disputes=tuple(disputes.values()))


class DisputeFundsMoved(Change[Payment]):
    topic = "payment.dispute_funds_moved.v1"

    dispute_id: str
    key: str
    amount: int
    """Positive when the provider takes money back."""
    aliases: tuple[str, ...] = ()
    surplus: bool = False
    at: Instant | None = None

    def apply(self, payment: Payment) -> Payment:
        disputes = tuple(
            dispute._replace(movements=(*dispute.movements, self))
            if dispute.id == self.dispute_id
            else dispute
            for dispute in payment.disputes
        )
        taken = 0 if self.surplus else self.amount
        return payment._replace(
            disputes=disputes,
            disputed=payment.disputed + taken,
        )


class DisputeMovementRecognized(Change[Payment]):
    """The provider reports a movement that its settlement line has already booked."""

    topic = "payment.dispute_movement_recognized.v1"

    dispute_id: str
    key: str
    line_id: str

    def apply(self, payment: Payment) -> Payment:
        disputes = tuple(
            dispute._replace(recognized=(*dispute.recognized, self))
            if dispute.id == self.dispute_id
            else dispute
            for dispute in payment.disputes
        )
        return payment._replace(disputes=disputes)


class ItemsSettled(Change[Payment]):
    """Part of the payment's receivable from the provider is settled or otherwise accounted for."""

    topic = "payment.settled.v1"

    items: tuple[str, ...]
    by: str
    """The id of the settlement line, or else of a case, a reversed attempt or an import."""
    releases: bool = False
    """The capture is among the items, so nothing is pending any more."""
    borne_by: Account | None = None
    """The account that absorbed the amount if no line came. A late line repays that account."""
    case_id: str | None = None
    """The case that the line opened, if any."""
    release_at: Instant | None = None
    """The capture is among the items, but its money stays pending until this time."""

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(
            settlements=(*payment.settlements, self),
            settled=payment.settled or self.releases,
        )


class LineRejected(Change[Payment]):
    """A line did not match. It is recorded so that a second importer cannot post it."""

    topic = "payment.line_rejected.v1"

    line_id: str
    turn: int
    kind: str
    summary: str
    difference: tuple[int, str] | None = None
    """The amount and currency by which the line exceeds an item that otherwise matches."""

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(rejections=(*payment.rejections, self))


class ItemOverdue(Change[Payment]):
    topic = "payment.settlement_overdue.v1"

    item: str

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(overdue=(*payment.overdue, self.item))


class UncapturedRestFound(Change[Payment]):
    topic = "payment.uncaptured_rest_found.v1"

    amount: int
    at: Instant | None = None

    def apply(self, payment: Payment) -> Payment:
        return payment._replace(uncaptured=self.amount, uncaptured_at=self.at)
