"""The card networks' limits on charging a saved card again after it was declined.

They bind payments that the merchant starts. A shopper who offers the card again may always try.
"""

from typing import NamedTuple

from domain.decision import Decision
from domain.events import Change, Opening
from domain.ids import derive_id
from domain.payments.payment import Payment
from domain.policy import NetworkRules
from domain.providers import Answer
from domain.values import DAY, Instant


class Card(NamedTuple):
    declines: tuple[Instant, ...] = ()
    blocked: bool = False
    wait_until: Instant = 0


class CardNoted(Opening[Card]):
    topic = "card.noted.v1"

    def open(self, stream: str) -> Card:
        return Card()


class CardDeclined(Change[Card]):
    topic = "card.declined.v1"

    at: Instant
    never_again: bool
    wait_until: Instant

    def apply(self, card: Card) -> Card:
        recent = (at for at in card.declines if at > self.at - 30 * DAY)
        return Card(
            (*recent, self.at),
            card.blocked or self.never_again,
            max(card.wait_until, self.wait_until),
        )


def forbids_retry(rules: NetworkRules, answer: Answer) -> bool:
    return (
        answer.network_code in rules.never_retry_codes
        or answer.advice_code in rules.never_retry_advice
    )


def _streams(payment: Payment) -> list[str]:
    """One for each of the card's tokens, so that adding or dropping a token resets nothing."""
    request = payment.request
    if request.initiator == "shopper" or not request.customers:
        return []
    return [
        derive_id("crd", payment.book, f"{provider}:{request.customers.get(provider)}:{token}")
        for provider, token in request.tokens.items()
    ]


def note_decline(decision: Decision, payment: Payment, answer: Answer) -> None:
    rules = decision.policy.network
    streams = _streams(payment)
    decision.need(streams)
    for stream in streams:
        if decision.find(stream, Card) is None:
            decision.open(stream, CardNoted())
        declined = CardDeclined(
            at=decision.now,
            never_again=forbids_retry(rules, answer),
            wait_until=decision.now + rules.advice_waits.get(answer.advice_code or "", 0),
        )
        decision.record(stream, declined)


def network_objection(decision: Decision, payment: Payment) -> str | None:
    """Why the networks forbid another attempt on this card now, if they do."""
    rules, now = decision.policy.network, decision.now
    streams = _streams(payment)
    decision.need(streams)
    for stream in streams:
        card = decision.find(stream, Card) or Card()
        if card.blocked:
            return "card_must_not_be_retried"
        if now < card.wait_until:
            return "card_retry_too_soon"
        if (
            sum(at > now - DAY for at in card.declines) >= rules.max_declines_per_day
            or sum(at > now - 30 * DAY for at in card.declines) >= rules.max_declines_per_30_days
        ):
            return "card_retry_limit_reached"
    return None
