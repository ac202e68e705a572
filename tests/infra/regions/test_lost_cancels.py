"""The lost log cancelled a payment and refunded its charge. The merchant must not see it paid."""

from copy import deepcopy
from dataclasses import replace

import pytest

from domain.core.values import HOUR
from domain.ledger.chart import SUSPENSE
from domain.payments.payment import PaymentCaptured
from operations.recovery.lost_charges import recovery_from_event
from tests.orchestration.webhooks.rig import Rig


async def by_sending_again(rig, payment_id):
    await rig.run_provider_calls()


async def by_a_lookup(rig, payment_id):
    rig.books.answer("unknown", code="timeout")
    rig.books.skip_to_next_task(payment_id)


async def by_a_webhook(rig, payment_id):
    rig.books.answer("unknown", code="timeout")
    await rig.deliver(*(x for x in rig.post() if x.type == "payment_intent.succeeded"))


async def by_the_listing(rig, payment_id):
    rig.books.answer("unknown", code="timeout")
    listed = [each async for each in rig.adapter.list_objects(0, rig.clock() + HOUR)]
    assert rig.books.do(replace(recovery_from_event(listed[0], "alpha"), undone=True))


@pytest.mark.parametrize("find", [by_sending_again, by_a_lookup, by_a_webhook, by_the_listing])
async def test_a_charge_that_the_lost_log_refunded_as_unwanted_is_not_adopted(find):
    rig = Rig("alpha")
    payment_id = rig.ask()
    books = rig.books
    kept = deepcopy((books.aggregates, books.log, books.claims, books.provider_calls))
    books.cancel(payment_id)
    await rig.run_provider_calls()
    books.aggregates, books.log, books.claims, books.provider_calls = kept

    await find(rig, payment_id)
    await rig.run_provider_calls()

    assert (books.status(payment_id), books.open_cases()) == ("canceled", [])
    assert not any(isinstance(fact.event, PaymentCaptured) for fact in books.log)
    assert books.account(SUSPENSE) == 0
    assert [each["refunded"] for each in rig.bench.rows()] == [10_000]


async def test_a_charge_that_was_refunded_in_the_dashboard_is_still_adopted():
    rig = Rig("alpha")
    payment_id = rig.ask()
    await rig.run_provider_calls(lose_answer=True)
    provider = rig.bench.provider
    provider.refund_from_dashboard(provider.find_charge(rig.bench.rows()[0]["id"]), 10_000)

    rig.books.skip_to_next_task(payment_id)
    await rig.run_provider_calls()

    assert rig.books.status(payment_id) == "captured"
