"""What the payment's rules make of a card in the vault."""

from domain.core.values import HOUR, MINUTE, SECOND
from domain.payments.commands import TakePayment
from domain.payments.providers import CARD_GONE, CVC_GONE
from domain.payments.request import PaymentRequest, VaultCard
from tests.memory import START, MemoryBooks

CARD = VaultCard(token="token", fingerprint="f", cvc_until=START + 5 * MINUTE)


def run_for(books, duration, payment, answer):
    """Lets time pass in small steps, and returns the kinds of provider_call that were run."""
    kinds, until = [], books.now + duration
    while books.now < until:
        books.wait(10 * SECOND, payment)
        while books.provider_calls:
            kinds.append(books.provider_calls[0].kind)
            books.answer(**answer)
    return kinds


def test_an_unknown_is_not_resent_once_the_vault_has_lost_its_cvc():
    books = MemoryBooks()
    payment = books.pay(via="c", vault=CARD)
    books.answer("unknown")
    gone = {"outcome": "not_processed", "code": CVC_GONE}
    assert run_for(books, HOUR, payment, gone) == ["send"]
    (attempt,) = books.payment_state(payment).attempts
    assert (attempt.status, attempt.due_at, attempt.escalated) == ("unknown", None, True)


def test_resends_end_when_the_cvc_is_due_to_be_forgotten_and_a_webhook_still_resolves_it():
    books = MemoryBooks()
    payment = books.pay(via="c", vault=CARD, capture="manual")
    attempt = books.answer("unknown").attempt
    assert "send" in run_for(books, 5 * MINUTE, payment, {"outcome": "unknown"})
    assert run_for(books, 10 * MINUTE, payment, {"outcome": "unknown"}) == []
    books.report(attempt.id, "approved", provider_ref="psp")
    assert books.payment_state(payment).status == "authorized"


def test_a_lookup_alone_resolves_it_and_the_next_attempt_carries_no_cvc():
    books = MemoryBooks()
    payment = books.pay(via="ab", vault=CARD)
    books.answer("unknown")
    books.wait(6 * MINUTE, payment)
    assert set(run_for(books, 3 * MINUTE, payment, {"outcome": "absent"})) == {"look_up"}
    books.wait(3 * MINUTE, payment)
    books.answer("absent")
    first, second = books.payment_state(payment).attempts
    assert (first.status, first.sends, first.instruction.cvc_until) == (
        "abandoned",
        1,
        CARD.cvc_until,
    )
    assert (second.instruction.vaulted, second.instruction.cvc_until) == ("card", None)


def test_a_first_send_that_finds_the_cvc_gone_is_made_afresh_without_it():
    books = MemoryBooks()
    books.pay(vault=CARD, instant_goods=True)
    first = books.answer("not_processed", code=CVC_GONE).attempt
    second = books.provider_calls[0].attempt
    assert first.id != second.id and second.instruction.cvc_until is None


def test_a_deleted_card_fails_its_payment_without_trying_every_provider():
    books = MemoryBooks()
    payment = books.pay(via="abc", vault=CARD)
    books.answer("rejected", code=CARD_GONE)
    assert (books.payment_state(payment).status, books.provider_calls) == ("failed", [])


def test_an_outage_of_the_vault_uses_up_no_retries():
    books = MemoryBooks()
    payment = books.pay(vault=CARD, initiator="recurring")
    down = {"outcome": "not_processed", "code": "vault_connect_failed"}
    assert len(run_for(books, HOUR, payment, down)) > books.policy.max_retries + 1
    assert books.payment_state(payment).status == "pending"


def test_a_repeat_is_not_changed_by_what_we_add_to_a_request():
    books = MemoryBooks()
    payment = books.pay(key="k", vault=CARD)
    tokens, card = dict.fromkeys("abc", "token"), CARD.model_copy(update={"cvc_until": None})
    again = PaymentRequest(amount=10_000, currency="USD", tokens=tokens, vault=card)
    assert books.do(TakePayment(payment_id=payment, request=again)).replayed
    assert not again.model_copy(update={"vault": VaultCard(token="other")}).repeats(again)


def test_a_new_token_does_not_reset_the_networks_limits_on_a_card():
    books = MemoryBooks()
    books.pay(vault=CARD)
    books.answer("declined", decline="hard", network_code="41")
    again = books.pay(vault=VaultCard(token="new", fingerprint="f"), initiator="recurring")
    assert (books.payment_state(again).status, books.provider_calls) == ("failed", [])
