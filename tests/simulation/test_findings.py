"""Faults that seeds have found, each cut down to what it takes."""

import asyncio
from types import SimpleNamespace

import pytest

from domain.decision import Decision, NotLoadedError
from domain.payments.recovery import AdvancePayment
from domain.payments.reports import HearReport
from domain.providers import Answer, AttemptReport, DisputeReport
from domain.values import DAY, MINUTE
from infra.log.rows import GENESIS, expected_hash
from infra.log.store import FencedError
from infra.regions.tracks import DivergedError, EventTrack
from infra.stream.envelope import to_message
from simulation.scheduler import here
from tests.memory import MemoryBooks
from tests.orchestration import rig as on_a_clock
from tests.orchestration.virtual_time import on_virtual_time
from tests.reconciliation.memory import SettlingBooks, line
from tests.simulation.stores import on_both
from tests.simulation.test_contract import row
from tests.webhooks.rig import Rig


@on_both
async def test_a_deposed_copier_does_not_take_its_successors_events_for_a_divergence(stores):
    await stores.become("standby")
    event = row(1, hash=expected_hash(GENESIS.hash, row(1)))
    tenure, link = await stores.take(), SimpleNamespace(database=stores.database)
    with pytest.raises(DivergedError):
        await EventTrack(link, tenure, 0).take([to_message(row(1))])

    await EventTrack(link, tenure, 0).take([to_message(event)])
    await stores.set_log(term=2)
    with pytest.raises(FencedError):
        await EventTrack(link, tenure, 0).take([to_message(event)])


def test_an_unknown_that_is_a_day_old_only_because_we_were_down_is_asked_about_soon():
    books = MemoryBooks()
    payment_id = books.pay()
    books.errands.clear()
    books.wait(2 * DAY, payment_id)
    books.answer("unknown", code="timeout")

    books.wait(MINUTE, payment_id)
    books.answer("approved", provider_ref="found", captured=10_000)
    assert books.status(payment_id) == "captured"


async def test_a_stripe_payment_that_a_line_named_by_its_charge_can_be_refunded_and_looked_up():
    rig = Rig("alpha")
    payment_id = rig.ask()
    await rig.run_errands(lose_answer=True)
    (charge,) = rig.bench.rows()
    by_line = Answer(outcome="approved", provider_ref=charge["id"], captured=10_000)
    report = AttemptReport(action="authorize", answer=by_line, amount=10_000, currency="USD")
    attempt_id = charge["reference"]
    rig.books.do(HearReport(attempt_id=attempt_id, provider="alpha", report=report))

    rig.books.refund(payment_id, 400)
    (errand,) = rig.books.errands
    assert (await rig.call(errand)).outcome == "approved"
    assert (await rig.call(errand._replace(kind="look_up"))).outcome == "approved"
    assert rig.bench.rows()[0]["refunded"] == 400


def test_the_line_of_a_known_dispute_does_not_settle_an_equal_chargeback_of_another():
    books = SettlingBooks()
    payment_id = books.charge()
    books.dispute(payment_id, "told", ("chargeback", 500))
    notified = DisputeReport(dispute_ref="lost", status="open", stage=1, amount=500, currency="USD")
    approval = books.state(payment_id).approval
    books.do(HearReport(attempt_id=approval, provider="a", report=notified))

    books.settle(payment_id, *(line("chargeback", -500, provider_ref=r) for r in ("lost", "told")))
    assert (books.state(payment_id).disputed, books.open_cases()) == (1_000, [])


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


def test_a_decision_that_will_be_run_again_for_an_old_case_takes_no_turn_at_a_provider():
    """A half-open breaker has one turn, and the second run would find it gone, every time."""
    books = MemoryBooks()
    payment_id = books.pay(capture="manual")
    books.answer("unknown", code="timeout")
    books.wait(DAY, payment_id)
    books.answer("approved", provider_ref="found")
    books.traffic.down.add("a")
    books.capture(payment_id)

    def without_cases(stream):
        if stream.startswith("cas_"):
            raise NotLoadedError([stream])
        return books.aggregates.get(stream)

    turns = []
    books.traffic.admit = lambda *asked, **_: turns.append(asked) or True
    command = AdvancePayment(payment_id=payment_id)
    with pytest.raises(NotLoadedError):
        command.decide(Decision(without_cases, books.now, books.policy, books.traffic))
    assert turns == []
    assert books.do(command)
    assert len(turns) == 1


@on_virtual_time
async def test_a_clock_that_is_set_back_does_not_lengthen_a_send():
    async with on_a_clock.Rig().running() as rig:
        rig.providers["a"].on_send = on_a_clock.hang
        attempt_id = rig.state(rig.pay()).attempts[0]
        here().skew = -3_600
        await asyncio.sleep(31)
        assert rig.state(attempt_id).status == "unknown"
