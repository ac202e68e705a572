"""What the processor makes of a letter, on a clock that the test moves."""

import asyncio
import json

import pytest

from domain.core.ids import derive_id
from domain.core.values import SECOND
from domain.ledger.chart import receivable
from domain.operations.cases import Case
from domain.payments.provider_events import ApplyProviderEvent
from domain.payments.providers import AttemptEvent, ProviderResponse
from tests.memory import SHOP
from tests.orchestration.webhooks.rig import Rig

HOURS = 3600


@pytest.fixture
def stripe():
    return Rig("alpha")


@pytest.fixture
def adyen():
    return Rig("gamma")


@pytest.fixture(params=["alpha", "gamma"])
def rig(request):
    return Rig(request.param)


def entry_kinds(rig):
    return [entry.kind for entry in rig.books.entries()]


def altered(notice, change):
    event = json.loads(notice.payload)
    change(event["data"]["object"])
    return notice._replace(payload=json.dumps(event).encode())


async def dashboard_refund(rig, amount=400):
    payment = await rig.charge()
    rig.on_charge("refund", amount=amount)
    (notice,) = rig.post()
    return payment, notice


async def test_an_event_that_says_nothing_new_costs_no_read(stripe):
    await stripe.charge()
    assert (stripe.states(), stripe.reads) == (["done"], 0)


async def test_an_event_that_overtakes_our_own_answer_costs_no_read(stripe):
    stripe.ask()
    provider_call = stripe.books.provider_calls.pop()
    answer = await stripe.call(provider_call)
    await stripe.inbox.store("alpha", stripe.post(), stripe.clock())
    processing = asyncio.create_task(stripe.deliver())
    for _ in range(10):
        await asyncio.sleep(0)
    assert stripe.states() == ["waiting"]
    stripe.record(provider_call, answer)
    await processing
    assert (stripe.states(), stripe.reads) == (["done"], 0)


async def test_an_event_resolves_an_unknown(rig):
    payment = rig.ask(capture="manual")
    await rig.run_provider_calls(lose_answer=True)
    await rig.deliver(*rig.post())
    assert rig.books.payment_state(payment).status == "authorized"


async def test_an_event_is_only_a_hint_where_its_object_can_be_read(stripe):
    payment, notice = await dashboard_refund(stripe, 400)
    await stripe.deliver(altered(notice, lambda refund: refund.update(amount=9_000)))
    assert (stripe.document(payment)["amount_refunded"], stripe.reads) == (400, 1)


async def test_two_event_ids_for_one_change_book_once(rig):
    _, notice = await dashboard_refund(rig)
    await rig.deliver(notice, notice._replace(id="another"))
    assert entry_kinds(rig) == ["capture", "refund_requested", "refund"]
    assert set(rig.states()) == {"done"}


async def test_a_first_attempts_late_failure_leaves_the_payment_captured(rig):
    rig.bench.fault(
        "decline", count=1, code="authentication_required" if rig.bench.stripe else "38"
    )
    payment = rig.ask(return_url="https://shop.example/back")
    first = rig.books.provider_calls.pop()
    rig.record(first, await rig.call(first))
    (failure,) = rig.post()
    second = rig.books.provider_calls.pop()
    rig.record(second, ProviderResponse(outcome="approved", provider_ref="second", captured=10_000))
    before = rig.document(payment)
    assert [attempt["status"] for attempt in before["attempts"]] == ["declined", "approved"]

    await rig.deliver(failure)
    assert rig.document(payment) == before
    assert (before["status"], rig.states()) == ("captured", ["done"])


async def test_a_challenge_that_a_read_finds_is_sealed(stripe):
    payment = stripe.ask(token="pm_card_threeDSecure2Required", return_url="https://shop.example/")
    await stripe.run_provider_calls(lose_answer=True)
    await stripe.sweeper.sweep("comparison", stripe.clock() - SECOND, stripe.clock())
    await stripe.deliver()
    sealed = stripe.document(payment)["next_action"]
    assert json.loads(stripe.sealer.unseal(sealed))["type"] == "redirect"


async def test_a_report_that_outran_its_predecessor_follows_it_at_once(adyen):
    payment = adyen.ask()
    await adyen.run_provider_calls()
    adyen.on_charge("dispute")
    _, capture, *dispute = adyen.post()
    await adyen.deliver(*dispute)
    assert adyen.states() == ["waiting", "waiting"]
    await adyen.deliver(capture)
    assert adyen.document(payment)["amount_disputed"] == 10_000


async def test_a_webhook_backs_off_eight_times_and_is_then_dead_until_its_predecessor_comes(adyen):
    payment = adyen.ask()
    await adyen.run_provider_calls()
    adyen.on_charge("refund", amount=400)
    _, capture, refund = adyen.post()
    await adyen.deliver(refund)
    (row,), waits = adyen.inbox.rows, []
    while row.state == "waiting":
        waits.append((row.due_at - adyen.clock()) / SECOND)
        adyen.wait(waits[-1])
        await adyen.deliver()
    assert (row.state, row.reason, len(waits)) == ("dead", "too_early", 8)
    assert all(4**n / 2 <= wait <= 4**n for n, wait in enumerate(waits))

    await adyen.deliver(capture)
    assert (row.state, adyen.document(payment)["amount_refunded"]) == ("done", 400)


async def test_being_roused_by_other_events_spends_no_try(adyen):
    adyen.ask()
    await adyen.run_provider_calls()
    adyen.on_charge("refund", amount=400)
    authorization, _, refund = adyen.post()
    await adyen.deliver(refund)
    for number in range(20):
        await adyen.deliver(authorization._replace(id=str(number)))
    assert (adyen.inbox.rows[0].state, adyen.inbox.rows[0].tries) == ("waiting", 1)


@pytest.mark.parametrize("outage", ["books_are_down", "provider_is_down"])
async def test_an_outage_spends_no_try(stripe, outage):
    payment, notice = await dashboard_refund(stripe)
    setattr(stripe, outage, True)
    await stripe.deliver(notice)
    for _ in range(24):
        stripe.wait(2 * HOURS)
        await stripe.deliver()
    assert (stripe.inbox.rows[-1].state, stripe.inbox.rows[-1].tries) == ("waiting", 0)
    setattr(stripe, outage, False)
    await stripe.run_for(30)
    assert stripe.document(payment)["amount_refunded"] == 400


async def test_an_object_that_cannot_be_read_for_days_becomes_a_dead_letter(stripe):
    _, notice = await dashboard_refund(stripe)
    stripe.provider_is_down = True
    await stripe.deliver(notice)
    stripe.wait(72 * HOURS)
    await stripe.run_for(80 * HOURS)
    assert stripe.states()[-1] == "dead"


@pytest.mark.parametrize("change", [dict.clear, lambda refund: refund.update(id="re_elsewhere")])
async def test_poison_is_dead_at_once_and_harms_no_other_webhook(stripe, change):
    payment, notice = await dashboard_refund(stripe)
    await stripe.deliver(altered(notice, change)._replace(id="poison"), notice)
    assert stripe.states() == ["done", "dead", "done"]
    assert stripe.inbox.rows[1].reason.startswith("poison: ")
    assert stripe.document(payment)["amount_refunded"] == 400


async def test_a_crash_on_one_webhook_is_retried(stripe, monkeypatch):
    payment, notice = await dashboard_refund(stripe)
    with monkeypatch.context() as patch:
        patch.setattr(ApplyProviderEvent, "decide", lambda *_: 1 // 0)
        await stripe.deliver(notice)
    assert stripe.inbox.rows[-1].reason == "internal_error: ZeroDivisionError"
    await stripe.run_for(1)
    assert stripe.document(payment)["amount_refunded"] == 400


async def test_a_type_that_we_have_no_use_for_is_ignored(rig):
    _, notice = await dashboard_refund(rig)
    await rig.deliver(notice._replace(type="REPORT_AVAILABLE"))
    assert (rig.inbox.rows[-1].state, rig.inbox.rows[-1].reason) == ("ignored", "no_use")


@pytest.mark.parametrize("reference", ["order-17", derive_id("pay", "mer_00000000f00d", "theirs")])
async def test_another_systems_payment_is_ignored_and_never_dead(rig, reference):
    rig.bench.pay(reference)
    rig.on_charge("refund", amount=100)
    rig.on_charge("dispute", amount=100)
    await rig.deliver(*rig.post())
    assert set(rig.states()) == {"ignored"}
    await rig.run_for(24 * HOURS)
    assert set(rig.states()) == {"ignored"}
    assert not any(row.due_at for row in rig.inbox.rows)
    assert (rig.books.entries(), rig.reads) == ([], 0)


async def test_a_payment_of_our_merchant_that_the_log_lacks_becomes_a_dead_letter(rig):
    rig.bench.pay(derive_id("pay", SHOP, "lost") + f"-{rig.name}-1")
    await rig.deliver(*rig.post())
    await rig.run_for(24 * HOURS)
    assert [(row.state, row.reason) for row in rig.inbox.rows] == [("dead", "attempt_not_in_log")]


async def test_a_refund_of_a_payment_still_unknown_to_us_is_booked_once_that_is_resolved(stripe):
    payment = stripe.ask()
    await stripe.run_provider_calls(lose_answer=True)
    stripe.on_charge("refund", amount=400)
    _, refund = stripe.post()
    await stripe.deliver(refund)
    assert stripe.states() == ["ignored"]
    await stripe.run_for(60, payment)
    assert stripe.document(payment)["amount_refunded"] == 400


async def test_a_dashboard_refund_is_not_taken_for_an_unanswered_one_of_ours(adyen):
    payment, theirs = await dashboard_refund(adyen, 400)
    adyen.books.refund(payment, 400)
    adyen.record(
        adyen.books.provider_calls.pop(), ProviderResponse(outcome="unknown", code="timeout")
    )
    await adyen.deliver(theirs)
    await adyen.run_for(60, payment)
    assert adyen.document(payment)["amount_refunded"] == adyen.bench.rows()[0]["refunded"] == 800


async def test_refunds_never_pass_the_capture_while_a_failure_is_unheard(adyen):
    payment, first = await dashboard_refund(adyen, 10_000)
    adyen.control(f"refunds/{adyen.bench.rows('refunds')[0]['id']}/fail")
    adyen.on_charge("refund", amount=10_000)
    failure, second = adyen.post()
    await adyen.deliver(first, second)
    assert adyen.document(payment)["amount_refunded"] == 10_000
    await adyen.deliver(failure)
    assert [each["status"] for each in adyen.document(payment)["refunds"]] == [
        "failed",
        "succeeded",
    ]


async def test_a_lapse_heard_before_a_partial_captures_failure_still_counts(adyen):
    payment = adyen.ask(capture="manual")
    await adyen.run_provider_calls()
    adyen.books.capture(payment, 4_000)
    await adyen.run_provider_calls()
    adyen.on_charge("fail_capture")
    adyen.on_charge("expire")
    *earlier, failure, lapse = adyen.post()
    await adyen.deliver(*earlier, lapse)
    await adyen.deliver(failure)
    await adyen.run_provider_calls()
    await adyen.deliver(*adyen.post())
    assert adyen.books.payment_state(payment).status == "failed"


async def test_a_charge_known_by_its_alias_alone_is_not_taken_for_a_second_one(stripe):
    payment = stripe.ask()
    await stripe.run_provider_calls(lose_answer=True)
    attempt_id, (charge,) = stripe.books.payment_state(payment).attempts[0].id, stripe.bench.rows()
    answer = ProviderResponse(outcome="approved", provider_ref=charge["id"], captured=10_000)
    line = AttemptEvent(action="authorize", answer=answer, amount=10_000, currency="USD")
    stripe.books.do(ApplyProviderEvent(attempt_id=attempt_id, provider="alpha", report=line))
    stripe.on_charge("refund", amount=400)
    await stripe.deliver(*stripe.post())
    assert entry_kinds(stripe) == ["capture", "refund_requested", "refund"]
    assert stripe.books.provider_calls == []


async def test_a_slow_read_holds_up_only_its_own_subject(stripe, monkeypatch):
    _, stuck = await dashboard_refund(stripe)
    other, free = await dashboard_refund(stripe)
    confirm, release, asked = stripe.adapter.confirm, asyncio.Event(), []

    async def confirm_slowly(notice):
        asked.append(notice.id)
        if notice == stuck:
            await release.wait()
        return await confirm(notice)

    monkeypatch.setattr(stripe.adapter, "confirm", confirm_slowly)
    for notice in (stuck, stuck._replace(id="follower"), free):
        await stripe.inbox.store("alpha", [notice], stripe.clock())
        await stripe.worker.step()
    assert (asked, stripe.document(other)["amount_refunded"]) == ([stuck.id, free.id], 400)
    assert stripe.states()[-3:-1] == ["waiting", "waiting"]
    release.set()
    await stripe.deliver()
    assert set(stripe.states()) == {"done"}


async def test_a_read_waits_for_room_in_the_rate_limit(stripe, monkeypatch):
    payment, notice = await dashboard_refund(stripe)
    with monkeypatch.context() as patch:
        patch.setattr(stripe.books.traffic, "admit", lambda *_, **__: False)
        await stripe.inbox.store("alpha", [notice], stripe.clock())
        await stripe.worker.step()
        assert stripe.reads == 0
    await stripe.deliver()
    assert stripe.document(payment)["amount_refunded"] == 400


@pytest.mark.parametrize("order", [1, -1])
async def test_a_refund_of_a_capture_that_fails_opens_a_case_in_either_order(adyen, order):
    payment, refund = await dashboard_refund(adyen)
    capture = next(row.raw_event for row in adyen.inbox.rows if row.raw_event.type == "CAPTURE")
    failed = capture.payload.replace(b'"CAPTURE"', b'"CAPTURE_FAILED"')
    failure = capture._replace(id="failure", type="CAPTURE_FAILED", payload=failed)
    await adyen.deliver(*[refund, failure][::order])
    assert adyen.books.account(receivable("gamma")) == -400
    assert [case.opened.kind for case in adyen.books.all(Case)] == ["refunded_without_capture"]
    assert adyen.document(payment)["amount_captured"] == 0
