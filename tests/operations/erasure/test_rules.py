"""When a redaction may erase, and what it leaves to recognise repeats by."""

import pytest

from devtools.simulation.regions import OneKey
from domain.core.refusals import RefusalError
from domain.core.values import DAY
from domain.erasure.commands import CompleteRedaction, Redact
from domain.merchants.merchant import UpdateMerchant
from domain.payments.commands import TakePayment
from domain.payments.request import PaymentRequest
from infra.event_store import redaction_files
from infra.event_store.high_water import HighWaterFiles
from infra.event_store.mapper import encode
from infra.security.payment_text import with_sealed_text
from infra.security.sealed_text import TextSealer
from orchestration.ports import UnavailableError
from projections.documents import payment_document
from tests.domain.test_outages import stuck_capture
from tests.memory import SHOP, MemoryBooks

TEXTS = TextSealer([OneKey()], b"hashing key")
TEXT = {
    "reference": "4000056655665556",
    "order_id": "jane@example.com",
    "return_url": "https://shop.example/?to=jane",
    "metadata": {"name": "jane", "tier": "gold"},
    "customers": {"a": "jane@example.com"},
}


async def pay(books, key, **fields):
    payment_id = books.new_id("pay", key)
    request = PaymentRequest(amount=10_000, currency="USD", tokens={"a": "token"}, **fields)
    request = await with_sealed_text(TEXTS, payment_id, request)
    return books.do(TakePayment(payment_id=payment_id, request=request))


def redact(books, subject, **options):
    return books.do(Redact(owner_id=subject, subject=subject, **options))


async def refusal(books, key, **fields):
    with pytest.raises(RefusalError) as refused:
        await pay(books, key, **fields)
    return refused.value.code


async def test_no_text_of_a_payment_is_in_the_log_and_its_provider_still_gets_it():
    books = MemoryBooks()
    await pay(books, "k", **TEXT)

    stored = b"".join(encode(fact.event) for fact in books.log)
    assert b"jane" not in stored and b"4000056655665556" not in stored
    opened = await TEXTS.reveal(books.provider_calls[0].attempt.instruction.sealed)
    assert opened == {"return_url": TEXT["return_url"], "customer": "jane@example.com"}


@pytest.mark.parametrize("sealed", [True, False], ids=["sealed", "of_an_earlier_release"])
async def test_a_redacted_payment_still_knows_its_key_and_its_order(sealed):
    books = MemoryBooks()
    payment_id = books.new_id("pay", "k")
    await pay(books, "k", **TEXT) if sealed else books.pay(key="k", **TEXT)
    books.answer("approved", provider_ref="ref", captured=10_000)

    assert redact(books, payment_id).in_the_clear is not sealed

    shown = payment_document(books.payment_state(payment_id))
    assert (shown["reference"], shown["order_id"], shown["metadata"]) == (None, None, {})
    assert (await pay(books, "k", **TEXT | {"metadata": {"tier": "gold", "name": "jane"}})).replayed
    for field, other in {"reference": "x", "metadata": {"name": "jo"}, "return_url": None}.items():
        assert await refusal(books, "k", **TEXT | {field: other}) == "idempotency_key_reused"
    assert await refusal(books, "another", **TEXT) == "order_has_payment"


async def test_it_waits_while_the_authorization_may_be_sent_again():
    books = MemoryBooks()
    payment_id = (await pay(books, "k", **TEXT)).state.payment.id
    sent = books.answer("unknown")

    assert redact(books, payment_id).waits_for == "its authorization has a result"
    assert payment_document(books.payment_state(payment_id))["redaction"] == "pending"
    books.report(sent.attempt.id, "approved", provider_ref="ref", captured=10_000)
    assert redact(books, payment_id).waits_for is None


def test_a_repeat_records_nothing_until_there_is_new_text_and_a_dry_run_never_does():
    books = MemoryBooks()
    payment_id = books.charge()
    before = len(books.log)
    redact(books, payment_id, dry_run=True)
    assert len(books.log) == before
    first = redact(books, payment_id)
    books.do(CompleteRedaction(owner_id=payment_id, subject=payment_id, at=first.at))

    books.now += 1
    assert redact(books, payment_id).completed
    assert redact(books, payment_id, again_at=first.at).completed
    books.refund(payment_id, 1)
    assert not redact(books, payment_id).completed
    books.do(CompleteRedaction(owner_id=payment_id, subject=payment_id, at=first.at))
    assert not redact(books, payment_id).completed


@pytest.mark.parametrize("early", [True, False])
def test_a_payment_and_its_replacement_are_redacted_together(early):
    books = MemoryBooks(reauthorize=True)
    payment_id, _ = stuck_capture(books, reference="jane")
    if early:
        redact(books, payment_id)
    books.wait(7 * DAY - 1, payment_id)
    linked = books.state(payment_id).replaced_by
    if not early:
        redact(books, linked)

    for each in (payment_id, linked):
        assert payment_document(books.payment_state(each))["reference"] is None


def test_only_a_merchant_that_has_left_with_nothing_owed_either_way_is_redacted():
    books = MemoryBooks()
    payment_id = books.charge()
    with pytest.raises(RefusalError, match="Suspend its payments first"):
        redact(books, SHOP)
    books.do(UpdateMerchant(merchant_id=SHOP, patch={"payments_enabled": False}))
    with pytest.raises(RefusalError, match=r"pending: 100\.00 USD"):
        redact(books, SHOP)
    books.refund(payment_id)
    books.answer("approved")

    redact(books, SHOP)

    profile = books.state(SHOP).profile
    assert (profile.name, profile.payouts_enabled) == (SHOP, False)


def test_the_list_of_redactions_survives_a_torn_line_and_the_loss_of_a_folder(tmp_path):
    (tmp_path / "file").touch()
    mark = HighWaterFiles([tmp_path / "file" / "folder", tmp_path / "kept"])
    first, second = (redaction_files.Redacted(SHOP, SHOP, at) for at in (1, 2))
    redaction_files.append(mark, [first])
    with next((tmp_path / "kept").iterdir()).open("a") as file:
        file.write(f"{SHOP} {SHOP} 17")
    redaction_files.append(mark, [second])

    assert list(redaction_files.read(mark)) == [first, second]
    with pytest.raises(UnavailableError):
        redaction_files.append(HighWaterFiles(mark.folders[:1]), [first])
