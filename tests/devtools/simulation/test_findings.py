"""Faults that seeds have found, each cut down to what it takes."""

import asyncio
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from devtools.simulation.scheduler import here
from domain.core.values import DAY, MINUTE, SECOND
from domain.ledger.chart import PLATFORM_FEES, SUSPENSE
from domain.merchants.merchant import CreateMerchant, MerchantProfile
from domain.merchants.pricing import Pricing
from domain.operations.cases import Case
from domain.payments.operators import ResolveUnknownOutcome
from domain.payments.provider_events import ApplyProviderEvent
from domain.payments.providers import AttemptEvent, DisputeEvent, ProviderResponse
from domain.recovery.losses import RecoverCharge
from domain.routing.traffic import Priority
from finance.payouts.service import RecoveredBatches
from infra.event_store.rows import GENESIS, expected_hash
from infra.event_store.store import FencedError
from infra.event_store.writer import Writer, WriterLimits
from infra.kafka.envelope import to_message
from infra.regions.copiers import DivergedError, EventCopier
from operations.recovery.lost_charges import LostCharges
from operations.recovery.unfreeze import recover_payouts
from orchestration.traffic import TrafficControl, TrafficRules
from projections.paging import Page
from tests.devtools.simulation.stores import Simulated, on_both
from tests.devtools.simulation.test_contract import row
from tests.infra.event_store.commands import Credit
from tests.memory import SHOP, MemoryBooks
from tests.orchestration import rig as on_a_clock
from tests.orchestration.virtual_time import on_virtual_time
from tests.orchestration.webhooks.rig import Rig
from tests.reconciliation.memory import SettlingBooks, line

PROFILE = MerchantProfile(name="Shop")


@on_both
async def test_a_deposed_copier_does_not_take_its_successors_events_for_a_divergence(stores):
    await stores.become("standby")
    event = row(1, hash=expected_hash(GENESIS.hash, row(1)))
    lease, link = await stores.take(), SimpleNamespace(database=stores.database)
    with pytest.raises(DivergedError):
        await EventCopier(link, lease, 0).take([to_message(row(1))])

    await EventCopier(link, lease, 0).take([to_message(event)])
    await stores.set_log(term=2)
    with pytest.raises(FencedError):
        await EventCopier(link, lease, 0).take([to_message(event)])


def test_an_unknown_that_is_a_day_old_only_because_we_were_down_is_asked_about_soon():
    books = MemoryBooks()
    payment_id = books.pay()
    books.provider_calls.clear()
    books.wait(2 * DAY, payment_id)
    books.answer("unknown", code="timeout")

    books.wait(MINUTE, payment_id)
    books.answer("approved", provider_ref="found", captured=10_000)
    assert books.status(payment_id) == "captured"


async def test_a_stripe_payment_that_a_line_named_by_its_charge_can_be_refunded_and_looked_up():
    rig = Rig("alpha")
    payment_id = rig.ask()
    await rig.run_provider_calls(lose_answer=True)
    (charge,) = rig.bench.rows()
    by_line = ProviderResponse(outcome="approved", provider_ref=charge["id"], captured=10_000)
    report = AttemptEvent(action="authorize", answer=by_line, amount=10_000, currency="USD")
    attempt_id = charge["reference"]
    rig.books.do(ApplyProviderEvent(attempt_id=attempt_id, provider="alpha", report=report))

    rig.books.refund(payment_id, 400)
    (provider_call,) = rig.books.provider_calls
    assert (await rig.call(provider_call)).outcome == "approved"
    assert (await rig.call(provider_call._replace(kind="look_up"))).outcome == "approved"
    assert rig.bench.rows()[0]["refunded"] == 400


def test_the_line_of_a_known_dispute_does_not_settle_an_equal_chargeback_of_another():
    books = SettlingBooks()
    payment_id = books.charge()
    books.dispute(payment_id, "told", ("chargeback", 500))
    notified = DisputeEvent(dispute_ref="lost", status="open", stage=1, amount=500, currency="USD")
    approval = books.state(payment_id).approval
    books.do(ApplyProviderEvent(attempt_id=approval, provider="a", report=notified))

    books.settle(payment_id, *(line("chargeback", -500, provider_ref=r) for r in ("lost", "told")))
    assert (books.state(payment_id).disputed, books.open_cases()) == (1_000, [])


def test_two_equal_chargebacks_that_webhooks_pair_crosswise_with_a_line_are_each_booked_once():
    books = SettlingBooks()
    payment_id = books.charge()
    books.settle(payment_id, line("chargeback", -500, provider_ref="first"))
    for ref in ("second", "first"):
        books.dispute(payment_id, ref, ("chargeback", 500))

    books.settle(payment_id, line("chargeback", -500, provider_ref="second"))
    assert (books.state(payment_id).disputed, books.open_cases()) == (1_000, [])


def test_a_dashboard_refunds_line_is_not_taken_for_an_equal_refund_that_is_being_sent():
    books = SettlingBooks()
    payment_id = books.charge()
    ours = books.refund(payment_id, 500)
    claimed = books.claim(line("refund", -500, provider_ref="re_dashboard"), payment_id).to_post
    assert books.post(claimed, may_defer=True) == "wait"

    books.answer("approved", provider_ref="re_ours")
    assert books.post(claimed) == "posted"
    assert (books.state(ours).provider_ref, books.state(payment_id).refunded) == ("re_ours", 1_000)


@on_virtual_time
async def test_lookups_that_use_up_the_rate_limit_do_not_starve_the_resends_that_they_call_for():
    async with on_a_clock.Rig(calls_per_second=8).running() as rig:
        provider = rig.providers["a"]
        provider.on_send = on_a_clock.answering("unknown", code="connection_lost")
        payments = [rig.pay() for _ in range(3)]
        await asyncio.sleep(1)
        provider.on_send = on_a_clock.approve
        await asyncio.sleep(20)
        assert {rig.status(payment) for payment in payments} == {"captured"}


@dataclass(frozen=True, kw_only=True)
class Calling(Credit):
    """Takes a permit at a provider before anything else, and returns whether it got one."""

    def decide(self, decision):
        got_one = decision.take_permit("a", Priority.LIVE, past_breaker=False)
        if self.then == "load":
            decision.find(f"{SHOP}-cold", Case)
        super().decide(decision)
        return got_one


@pytest.mark.parametrize("scarce", ["a half-open breaker's permit", "a token"])
@pytest.mark.parametrize("fate", ["load", "refuse", "crash", "split"])
def test_a_decision_that_is_not_stored_gives_its_turn_at_a_provider_back(scarce, fate):
    books, stores = MemoryBooks(), Simulated()
    traffic = TrafficControl({"a": TrafficRules(calls_per_second=1, timeout=SECOND)})
    if scarce == "a token":
        assert traffic.admit("a", Priority.LIVE, books.now, past_breaker=False, merchant="other")
    else:
        books.pay()
        for _ in range(5):
            traffic.ended(
                books.provider_calls[0], ProviderResponse(outcome="unknown", outage=True), books.now
            )
        books.now += MINUTE
    first = Credit(source="x") if fate == "split" else Calling(source="y", then=fate)

    async def permits():
        writer = Writer(
            await stores.take(),
            policy=books.policy,
            traffic=traffic,
            clock=lambda: books.now,
            on_release=lambda *_: None,
            limits=WriterLimits(),
        )
        running = asyncio.create_task(writer.run())
        await writer.submit(CreateMerchant(merchant_id=SHOP, profile=PROFILE, key_digest="0"))
        batch = (first, Credit(source="x"), Calling(source="1"), Calling(source="2"))
        results = await asyncio.gather(*map(writer.submit, batch), return_exceptions=True)
        running.cancel()
        return [result is True for result in results]

    assert stores.run(permits()) == [False, False, True, False]


def test_refunds_that_fail_around_a_failed_capture_leave_none_of_its_fee_with_the_merchant():
    books = MemoryBooks(pricing=Pricing(rate_ppm=15_000))
    payment_id = books.pay(1_000)
    books.answer("approved", provider_ref="psp")
    capture = books.answer("approved", provider_ref="cap").attempt
    for _ in range(2):
        books.refund(payment_id, 500)
    books.answer("declined")
    books.report(capture.id, "reversed", provider_ref="cap")
    books.answer("declined")
    assert (books.balance(), books.account(PLATFORM_FEES)) == ((0, 0, 0), 0)


def _given_up_on_its_capture():
    """An operator has seen the capture as failed. That it had first succeeded is still to come."""
    books = SettlingBooks()
    payment_id = books.pay()
    books.answer("approved", provider_ref="psp")
    capture = books.answer("pending", provider_ref="cap").attempt
    books.now += DAY
    found = {"outcome": "declined", "evidence": "The dashboard."}
    books.do(ResolveUnknownOutcome(payment_id=payment_id, attempt_id=capture.id, **found))
    assert books.answer("approved").attempt.action == "void"
    return books, payment_id


@pytest.mark.parametrize("refund", [None, "declined", "approved"])
@pytest.mark.parametrize("by_webhook", [False, True])
def test_a_surplus_capture_that_fails_leaves_a_case_only_if_it_was_refunded(refund, by_webhook):
    books, payment_id = _given_up_on_its_capture()
    books.settle(payment_id, line("capture", 10_000, approval_ref="psp", provider_ref="cap"))
    books.wait(0, payment_id)
    if refund:
        assert books.answer(refund).attempt.action == "refund"
    if by_webhook:
        (capture,) = (a for a in books.payment_state(payment_id).attempts if a.action == "capture")
        books.report(capture.id, "reversed", provider_ref="cap")
        assert books.entries()[-1].kind == "surplus_charge_reversed"
    books.settle(payment_id, line("capture_reversal", -10_000, approval_ref="psp"))

    lost = refund == "approved"
    assert books.open_cases() == ["refunded_without_capture"] * lost
    assert (books.status(payment_id), books.balance()) == ("failed", (0, 0, 0))
    assert books.total(SUSPENSE) == 10_000 * lost


@on_virtual_time
async def test_a_clock_that_is_set_back_does_not_lengthen_a_send():
    async with on_a_clock.Rig().running() as rig:
        rig.providers["a"].on_send = on_a_clock.hang
        attempt_id = rig.state(rig.pay()).attempts[0]
        here().skew = -3_600
        await asyncio.sleep(31)
        assert rig.state(attempt_id).status == "unknown"


async def test_cases_are_retried_after_a_loss_in_an_order_that_no_hash_seed_changes():
    names, retry_cases = list("abcdefghijkl"), AsyncMock()
    lost = LostCharges(AsyncMock(), [], {}, None, None, retry_cases)
    answer = ProviderResponse(outcome="approved")
    charge = {"answer": answer, "amount": 1, "currency": "USD", "source": "settlement"}
    for name in names:
        lost._gather(RecoverCharge(attempt_id=f"pay-{name}-1", provider=name, **charge))

    await lost.recover()

    assert [call.args[0] for call in retry_cases.await_args_list] == names


@pytest.mark.parametrize("order", [1, -1])
async def test_a_lost_charge_comes_back_at_its_providers_amount_and_not_a_wrong_lines(order):
    bus = AsyncMock()
    lost = LostCharges(bus, [], {}, None, None, AsyncMock())
    for source, amount in [("webhook", 100), ("settlement", 101)][::order]:
        answer = ProviderResponse(outcome="approved", captured=amount)
        charge = {"answer": answer, "amount": amount, "currency": "USD", "source": source}
        lost._gather(RecoverCharge(attempt_id="pay-a-1", provider="a", **charge))

    await lost.recover()

    assert [call.args[0].amount for call in bus.submit.await_args_list] == [100]


@on_virtual_time
async def test_a_payout_leaves_a_batch_that_the_first_shard_has_lost_before_files_are_read():
    house, other, payouts = AsyncMock(), AsyncMock(), AsyncMock()
    house.reads.query.return_value = Page([{"number": 1}], None)
    batched = [{"id": "pyo_kept", "batch": 1}, {"id": "pyo_stranded", "batch": 2}]
    other.reads.query.side_effect = lambda _, number: [x for x in batched if x["batch"] > number]
    payouts.recover.return_value = RecoveredBatches([], [])

    await recover_payouts([house, other], payouts, "cli:operator", [])

    unbatch, recover = payouts.mock_calls
    assert (unbatch.args[0].payout_id, unbatch.args[0].batch) == ("pyo_stranded", 2)
    assert recover[0] == "recover"
