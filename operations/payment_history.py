"""A payment's history, and why it was routed as it was, worked out from its events alone.

The explanation shows the platform's own costs, so it is not for merchants.
"""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Literal, NamedTuple

from pydantic import BaseModel

from domain.core.events import Aggregate, Event, Fact, fold
from domain.core.ids import is_id
from domain.core.money import format_money
from domain.core.refusals import not_found
from domain.core.values import Instant, rfc3339
from domain.disputes import events as responses
from domain.erasure.redactions import RedactionRequested
from domain.operations.wording import decline_kind_text, reason_text, spaced
from domain.payments import attempt as attempts
from domain.payments import capture_events
from domain.payments import payment as payments
from domain.payments.authorizing import PaymentNotRouted
from domain.payments.methods import method_named
from domain.payments.retry_events import AttemptRetried, RetryGivenUp
from domain.payments.share_events import SharesMoved
from domain.payments.state import PaymentState, PaymentStatus
from domain.risk import events as risk
from domain.routing.ranking import Candidate, Routing
from domain.settlement.releasing import FundsReleased
from infra.event_store.history import payment_history
from infra.event_store.mapper import decode
from infra.event_store.routing import for_shard_of
from infra.event_store.rows import Row
from infra.projector.reads import ShardStorage
from operations.provider_codes import code_text

_REASON_TEXT = {
    "no_token": "the card has no token there",
    "not_chosen": "the request names other providers",
    "payment_method_not_enabled": "the payment method is not enabled there",
    "amount_too_large_for_method": "the amount is above its limit for the payment method",
    "not_configured": "it is not configured",
    "retired": "it is closed to new payments",
    "currency_not_enabled": "the currency is not enabled there",
    "merchant_country_not_enabled": "the merchant's country is not enabled there",
    "card_brand_not_enabled": "the card's brand is not enabled there",
    "merchant_category_blocked": "the merchant's category is blocked there",
    "no_merchant_account": "the merchant has no account there",
    "multiple_captures_not_enabled": "several captures are not enabled there",
    "vault_card_setup_not_supported": "it cannot save a card from the vault without a charge",
    "declined": "it has already refused this payment",
    "just_failed": "the last attempt there failed before it was processed",
    "challenge_elsewhere": "the issuer asked for a challenge at another provider",
    "switched_off": "an operator has switched it off",
    "breaker_open": "it is paused after errors",
    "at_its_limit": "it is at its rate or connection limit",
    "ramping_up": "it is recovering, and gets only part of its usual traffic",
    "kept_warm": "it is a backup, and gets a few payments to check that it works",
    "warming_another": "this payment is one of the few that check a backup provider",
    "lower_value": "another ranks at least as high on approval rate, fee and speed",
    "best_value": "it ranks highest on approval rate, fee and speed",
    "best_left": "it is the best of those that can take the payment",
}
_OUTCOME_TEXT = {
    "approved": "was approved",
    "declined": "was declined",
    "unknown": "has an unknown outcome, so no other provider is tried",
    "pending": "was received, and its result is to come",
    "requires_action": "needs the shopper to authenticate",
    "not_sent": "was not carried out",
    "abandoned": "was given up, and will be voided if it is approved after all",
    "voided": "was voided",
    "reversed": "failed after it had succeeded",
}
_SOURCE_TEXT = {
    "lookup": "learned by asking the provider",
    "webhook": "learned from a webhook",
    "settlement": "learned from a settlement file",
    "operator": "recorded by an operator",
    "timer": "after a time-out",
}
_OPERATOR_TEXT = {
    "redrive": "retried it",
    "cancel": "gave up its dead letter",
    "settle_approved": "recorded a request as succeeded",
    "settle_declined": "recorded a request as declined",
    "settle_not_done": "recorded a request as never received",
    "correct_provider_ref": "corrected a provider's id",
}
_RISK_TEXT = {
    "approve": "let it through",
    "review": "asked for a review",
    "step_up": "asked for 3-D Secure",
    "decline": "blocked it",
    "vendor": "the fraud vendor's score",
    "cache": "a recent score",
    "rules": "our own rules",
    "default": "the default setting, with no score",
}
_SHARES_TEXT = {
    "capture": "{total} went to {sellers}.",
    "capture_reversed": "{total} came back from {sellers}, as the capture failed.",
    "collect": "Collection of {total} from {sellers} began, for a refund.",
    "refund": "{total} was taken from {sellers} for a refund, whatever the balance.",
    "refund_returned": "{total} went back to {sellers}, as the refund failed.",
    "chargeback": "The part of its chargebacks changed for {sellers}.",
    "release": "The money of {sellers} became available.",
    "release_reversed": "The money of {sellers} is pending again.",
}
_DISPUTE_TEXT = {
    "inquiry": "is an inquiry, and no money is withdrawn yet",
    "open": "is open",
    "under_review": "is under review by the card's issuer",
    "won": "was won",
    "lost": "was lost, so the money is charged back",
}


class Choice(BaseModel):
    provider: str
    verdict: Literal["chosen", "passed_over", "excluded"]
    reason: str
    text: str
    appraisal: Candidate | None = None


class Step(BaseModel):
    at: str
    type: str
    object_id: str
    actor: str
    text: str
    choices: list[Choice] = []


class Explanation(BaseModel):
    payment_id: str
    status: PaymentStatus
    reason: str | None
    amount: int
    currency: str
    steps: list[Step]


class History(NamedTuple):
    """A payment's events, oldest first, and the state that results from them."""

    file: PaymentState
    rows: Sequence[Row]
    events: Sequence[Event]


async def history_of(shards: Sequence[ShardStorage], reference: str) -> History:
    """`reference` is a payment's id, or an authorization's, which is what a provider shows."""
    if not is_id(reference, "pay"):
        raise not_found("payment")
    payment_id = reference.partition("-")[0]
    rows = (await for_shard_of(payment_id, shards).reads.query(payment_history, payment_id))[::-1]
    if not rows:
        raise not_found("payment")
    events = [decode(row.topic, row.state) for row in rows]
    folded: dict[str, Aggregate] = {}
    for row, event in zip(rows, events, strict=True):
        folded[row.stream] = fold(folded.get(row.stream), Fact(row.stream, row.version, event))
    payment: payments.Payment = folded[payment_id].state
    file = PaymentState(payment, tuple(folded[each].state for each in payment.attempts))
    return History(file, rows, events)


def explain_history(history: History, configured: Iterable[str]) -> Explanation:
    state, rows, events = history
    payment, payment_id = state.payment, state.payment.id
    request = payment.request
    why = "not_chosen" if request.method and request.method.needs_no_token else "no_token"
    tokenless = {provider: why for provider in configured if provider not in request.tokens}

    steps = []
    for row, event in zip(rows, events, strict=True):
        if row.stream == payment_id:
            text = _of_payment(event, request.currency)
        else:
            text = _of_attempt(event, state.attempt(row.stream))
        if text is None:
            continue
        choices = []
        if isinstance(event, payments.PaymentRouted | PaymentNotRouted):
            chosen = event.provider if isinstance(event, payments.PaymentRouted) else None
            choices = _choices(event.routing, chosen, tokenless, request.currency)
        step = Step(
            at=rfc3339(row.recorded_at),
            type=row.topic.rpartition(".")[0],
            object_id=row.stream,
            actor=row.actor,
            text=text,
            choices=choices,
        )
        steps.append(step)
    return Explanation(
        payment_id=payment_id,
        status=state.status,
        reason=payment.reason,
        amount=request.amount,
        currency=request.currency,
        steps=steps,
    )


def _choices(
    routing: Routing, chosen: str | None, tokenless: dict[str, str], currency: str
) -> list[Choice]:
    choices = []
    for candidate in routing.ranking:
        reason = _reason(routing, candidate, chosen)
        choice = Choice(
            provider=candidate.provider,
            verdict="chosen" if candidate.provider == chosen else "passed_over",
            reason=reason,
            text=f"{_REASON_TEXT[reason]} ({_valuation_text(candidate, currency)})",
            appraisal=candidate,
        )
        choices.append(choice)
    for provider, reason in (routing.excluded | tokenless).items():
        # A reason that is not listed here comes from the provider's adapter.
        text = _REASON_TEXT.get(reason, f"it cannot carry this amount exactly ({reason})")
        choices.append(Choice(provider=provider, verdict="excluded", reason=reason, text=text))
    return choices


def _reason(routing: Routing, candidate: Candidate, chosen: str | None) -> str:
    if reason := (routing.passed_over or {}).get(candidate.provider):
        return reason
    best = candidate.expected_value == max(each.expected_value for each in routing.ranking)
    if candidate.provider == chosen:
        if candidate.moved == "kept_warm":
            return "kept_warm"
        return "best_value" if best else "best_left"
    if candidate.moved == "ramping_up":
        return "ramping_up"
    warming = routing.ranking[0].moved == "kept_warm" and routing.ranking[0].provider == chosen
    return "warming_another" if warming and best else "lower_value"


def _valuation_text(candidate: Candidate, currency: str) -> str:
    text = (
        f"approval rate {Decimal(candidate.approval_ppm).scaleb(-4):.1f}%, "
        f"fee {format_money(candidate.fee, currency)}, "
        f"expected net {format_money(candidate.expected_value, currency)}"
    )
    slow = f"; ranked lower because it is slow: P95 {candidate.p95_ms:,} ms"
    return text + slow if candidate.latency_penalty else text


def _of_payment(event: Event, currency: str) -> str | None:
    match event:
        case payments.PaymentRequested(request=request) if request.only_saves_card:
            return "A card was to be saved, without a charge."
        case payments.PaymentRequested(request=request, replaces=replaces):
            instead = f", in place of {replaces}" if replaces else ""
            how = f" by {request.rules.name}" if request.method else ""
            return f"{format_money(request.amount, currency)} was requested{how}{instead}."
        case FundsReleased():
            return "The delay for a direct debit has ended, so its money is available."
        case payments.PaymentRouted(provider=provider):
            return f"It was sent to {provider}."
        case PaymentNotRouted():
            return "No provider could take it."
        case payments.PaymentQueued(providers=providers, until=until, retries=retries):
            return (
                f"It waits for {' or '.join(providers)}, until {_time(until)} at the soonest. "
                f"Retries so far: {retries}."
            )
        case RedactionRequested(subject=subject):
            return "It was redacted." if is_id(subject, "pay") else "Its evidence was redacted."
        case payments.PaymentParked():
            return "Every retry failed, so it is a dead letter."
        case payments.OperatorActed(action=action, why=why):
            return f"An operator {_OPERATOR_TEXT.get(action, spaced(action))}: {why}"
        case payments.PaymentAuthorized(expires_at=expires_at):
            return f"It is authorized until {_time(expires_at)}."
        case payments.PaymentCaptured(amount=amount):
            return f"{format_money(amount, currency)} was captured."
        case payments.PaymentStopping(reason=reason, replaced_by=replaced_by):
            successor = f" {replaced_by} takes its place." if replaced_by else ""
            return f"It is being stopped: {reason_text(reason)}.{successor}"
        case payments.PaymentCanceled(reason=reason):
            return f"It was canceled: {reason_text(reason)}."
        case payments.PaymentFailed(reason=reason):
            return f"It failed: {reason_text(reason)}."
        case payments.DisputeUpdated(amount=amount, status=status):
            return f"A dispute of {format_money(amount, currency)} {_DISPUTE_TEXT[status]}."
        case responses.DeadlineApproaching(respond_by=respond_by):
            return f"The dispute has no response yet, and takes one until {_time(respond_by)}."
        case responses.ResponseRequested(kind=kind):
            return "The dispute was accepted." if kind == "accept" else "Evidence was given."
        case responses.ResponseEnded(failure_code=code):
            ending = f"failed ({spaced(code)})" if code else "has reached the provider"
            return f"The response to the dispute {ending}."
        case SharesMoved(kind=kind, amounts=amounts) if amounts:
            total = format_money(abs(sum(amounts.values())), currency)
            sellers = "one seller" if len(amounts) == 1 else f"{len(amounts)} sellers"
            return _SHARES_TEXT[kind].format(total=total, sellers=sellers)
    return _of_captures(event, currency) or _of_risk(event)


def _of_captures(event: Event, currency: str) -> str | None:
    match event:
        case capture_events.CaptureBooked(amount=amount, surplus=True):
            return f"{format_money(amount, currency)} was captured too late, and is refunded."
        case capture_events.CaptureBooked(amount=amount):
            return f"{format_money(amount, currency)} was captured."
        case capture_events.CaptureDivided():
            return "The lost splits of a capture are known again."
        case capture_events.HoldClosed(reason=reason):
            return f"It takes no further capture: {reason_text(reason)}."
        case payments.CardSaved():
            return "The card is verified."
    return None


def _of_risk(event: Event) -> str | None:
    match event:
        case risk.RiskDecided(action=action, source=source, band=band, score_ppm=score):
            scored = None if score is None else f"score {score / 10_000:g}"
            rule = event.rule and f"rule: {spaced(event.rule)}"
            miss = event.miss and f"fraud vendor: {spaced(event.miss)}"
            facts = "; ".join(filter(None, (scored, f"policy: {band}", rule, miss)))
            return f"The fraud check {_RISK_TEXT[action]}, going by {_RISK_TEXT[source]} ({facts})."
        case risk.CaptureHeld(until=until):
            return f"The fraud check holds it, until {_time(until)} at the latest."
        case risk.PaymentRescored(score_ppm=later, outcome=grade):
            return f"The fraud vendor scored it {later / 10_000:g}, which is {grade}."
        case risk.RescoreGivenUp(reason=reason):
            return f"No fraud score is available ({spaced(reason)})."
        case risk.PaymentReviewed(outcome=verdict, by=by, why=why):
            return f"{by} {verdict} it: {why}"
        case risk.HoldTimedOut(outcome=ending):
            return f"Nobody reviewed it in time, and the fraud settings say to {ending}."
    return None


def _of_attempt(event: Event, attempt: attempts.Attempt) -> str | None:
    action: str = "authorization" if attempt.action == "authorize" else attempt.action
    if attempt.releases_remainder:
        action = "release of the remainder"
    it, rules = f"The {action} at {attempt.provider}", method_named(attempt.instruction.method)
    match event:
        case attempts.OperationOpened(undoes=undoes, made_elsewhere=elsewhere):
            amount = format_money(attempt.amount, attempt.instruction.currency)
            origin = "was made directly at the provider" if elsewhere else "was queued"
            purpose = (
                ", to undo an unwanted approval"
                if undoes and not attempt.releases_remainder
                else ""
            )
            return f"A {action} of {amount} at {attempt.provider} {origin}{purpose}."
        case attempts.StrayChargeFound():
            return f"{attempt.provider} made a second charge."
        case attempts.AttemptSent(key=key) if key:
            return f"{it} had not been carried out, and was sent as a new request."
        case attempts.AttemptSent(details=details):
            step = "the redirect" if not rules.can_hold else "3-D Secure"
            return f"{it} was sent" + (f" with the result of {step}." if details else ".")
        case attempts.AttemptAbandoned() if not rules.can_hold:
            return f"{it} was given up, and will be refunded if it is paid after all."
        case attempts.AttemptChecked():
            return f"{it} was looked up there."
        case attempts.AttemptReversed(source=source, retry_until=until) if until:
            return f"{it} failed{_facts(source)}. It may be retried there until {_time(until)}."
        case AttemptRetried(source=source):
            return f"{it} was retried there, and succeeded{_facts(source)}."
        case RetryGivenUp():
            return f"{it} is no longer expected to be retried there."
        case attempts.ResponseRecorded(answer=answer, source=source):
            code = answer.code and code_text(answer.code, is_decline=answer.outcome == "declined")
            kind = answer.decline and decline_kind_text(answer.decline)
            return f"{it} {_OUTCOME_TEXT[event.status]}{_facts(source, code, kind)}."
        case attempts.OperationRequeued(code=code, until=until):
            cause = f" ({code_text(code, is_decline=False)})" if code else ""
            return f"{it} was not carried out{cause}, and is retried after {_time(until)}."
        case attempts.AttemptParked():
            return f"{it} has run out of retries, and waits for a person as a dead letter."
        case attempts.ProviderRefCorrected(provider_ref=ref, was=was):
            return f"{it} has the id {ref}" + (f", and not {was}." if was else ".")
        case attempts.AttemptEscalated():
            return f"{it} still has no result, and is now a case."
    return None


def _facts(source: str, *others: str | None) -> str:
    facts = "; ".join(filter(None, (*others, _SOURCE_TEXT.get(source))))
    return f" ({facts})" if facts else ""


def _time(instant: Instant) -> str:
    return rfc3339(instant)[:19] + "Z"
