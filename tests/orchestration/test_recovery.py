"""Unknowns, retries, backlogs and outages on a fake clock. `rig.py` says what is real."""

import asyncio
from bisect import bisect_left
from collections import deque
from itertools import pairwise

import pytest

from domain.core.ids import PPM
from domain.core.policy import Policy
from domain.core.values import SECOND
from domain.payments.providers import ProviderResponse
from domain.payments.worker_commands import AdvancePayment
from domain.routing.platform import Platform
from domain.routing.traffic import Priority
from orchestration.ports import UnavailableError
from orchestration.recovery import RecoveryWorker
from tests.launcher import LONG
from tests.memory import MemoryBooks
from tests.orchestration.rig import (
    LATENCY,
    Rig,
    answering,
    approve,
    hang,
    refuse_connections,
    seconds,
)
from tests.orchestration.virtual_time import clock, on_virtual_time

# The worker looks for due work five times a second.
POLL = 0.21


def busiest_second(times):
    return max(bisect_left(times, at + 1) - index for index, at in enumerate(times))


@pytest.mark.parametrize("resend", [hang, refuse_connections])
@on_virtual_time
async def test_84_euros_time_out_at_a_and_are_found_at_14_seconds_without_calling_b(resend):
    async with Rig("ab").running() as rig:
        a, b = rig.providers.values()
        found = ProviderResponse(outcome="approved", provider_ref="ref", captured=8_400)
        answers = iter(
            [ProviderResponse(outcome="absent"), ProviderResponse(outcome="absent"), found]
        )

        async def look_up(call):
            return next(answers)

        a.on_send, a.on_look_up = hang, look_up
        payment = rig.pay(8_400, "EUR", via="ab", key="84 euros")
        await asyncio.sleep(1)
        a.on_send = resend
        await asyncio.sleep(120)

    assert not list(rig.payment_state(payment).due_tasks())
    timed_out_at = 30
    assert [each.at - timed_out_at for each in a.lookups] == pytest.approx([2, 6, 14], abs=3 * POLL)
    assert (b.sends, b.lookups) == ([], [])
    assert len({each.instruction for each in a.sends}) == 1
    assert (rig.status(payment), rig.balance("EUR")) == ("captured", (8_400, 0, 0))


@pytest.mark.parametrize("work", ["payment", "refund"])
@on_virtual_time
async def test_12_retries_wait_1411_seconds_at_most(work, monkeypatch):
    monkeypatch.setattr("domain.core.policy.stable_random", lambda seed: PPM - 1)
    async with Rig().running() as rig:
        a = rig.providers["a"]
        if work == "refund":
            payment = rig.pay()
            await asyncio.sleep(1)
            a.sends.clear()
        a.on_send = answering("not_processed", code="rate_limit")
        if work == "refund":
            rig.refund(payment)
        else:
            payment = rig.pay()
        await asyncio.sleep(1_700)

    waits = [later.at - earlier.at for earlier, later in pairwise(a.sends)]
    longest = [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300, 300]
    assert sum(longest) == 1_411
    assert waits == pytest.approx(longest, abs=POLL)
    assert rig.payment_state(payment).is_dead_letter


def test_retries_are_spread_over_the_whole_of_each_wait():
    waits = sorted(Policy().retry_wait(f"pay_{n}", 9) / SECOND for n in range(2_000))
    assert 0 <= waits[0] < 3 and 297 < waits[-1] < 300
    assert waits[1_000] == pytest.approx(150, abs=10)


class Backlog:
    """Stands in for the books and the list of due work: a payment is only its place in line."""

    def __init__(self, size, traffic):
        self.queue = deque(map(str, range(size)))
        self.calls = []
        self._traffic = traffic
        books = MemoryBooks()
        books.pay()
        (self._provider_call,) = books.provider_calls

    def call(self, priority):
        if not self._traffic.admit("a", priority, clock(), past_breaker=False):
            return False
        provider_call, answer = (
            self._provider_call._replace(decided_at=clock()),
            ProviderResponse(outcome="approved"),
        )
        self.calls.append(seconds())
        self._traffic.began(provider_call)
        loop = asyncio.get_running_loop()
        loop.call_later(LATENCY, lambda: self._traffic.ended(provider_call, answer, clock()))
        return True

    async def platform(self):
        return Platform({})

    async def due(self, asks, now, skip):
        most = sum(ask.limit for ask in asks if ask[:2] == ("a", Priority.BACKLOG))
        return [self.queue[index] for index in range(min(most, len(self.queue)))]

    async def submit(self, command):
        if sent := self.call(Priority.BACKLOG):
            assert self.queue.popleft() == command.payment_id
        return sent


@on_virtual_time
async def test_queued_payments_drain_at_150_a_second_under_a_limit_of_200_with_50_live():
    """Traffic control and the worker are real. The next test has real payments too."""
    rig = Rig(calls_per_second=200)
    queued = 90_000 if LONG else 9_000
    backlog = Backlog(queued, rig.traffic)
    worker = RecoveryWorker(backlog, backlog, rig.traffic, rig.policy, clock)
    running = asyncio.create_task(worker.run())
    while backlog.queue and seconds() < 700:
        assert backlog.call(Priority.LIVE)
        await asyncio.sleep(1 / 50)
    running.cancel()

    assert seconds() == pytest.approx(queued / 150, rel=0.01, abs=2)
    # After the first burst, a second holds the limit and at most one more turn of the worker.
    assert busiest_second(backlog.calls[400:]) <= 200 + 12


@on_virtual_time
async def test_a_backlog_drains_after_live_traffic_and_unknowns_and_oldest_first():
    async with Rig(has_lookup=False, calls_per_second=200).running() as rig:
        a = rig.providers["a"]
        a.on_send = answering("unknown")
        unknown = await rig.pay_steadily(100, 0.5, initiator="unscheduled")
        rig.set_mode("a", "off")
        queued = await rig.pay_steadily(300, 5, initiator="recurring")
        a.on_send, began_at = approve, seconds()
        a.sends.clear()
        rig.set_mode("a", "auto")
        live = await rig.pay_steadily(50, 12)
        await asyncio.sleep(1)

    waited = [each for each in a.sends if each.instruction.initiator != "shopper"]
    assert [each.instruction.payment_id for each in waited] == unknown + queued
    assert waited[-1].at - began_at == pytest.approx(1_550 / 150, rel=0.05)
    assert all(rig.state(each).wait is None for each in live)
    assert {rig.status(each) for each in unknown + queued + live} == {"captured"}


@on_virtual_time
async def test_after_a_six_hour_outage_renewals_and_refunds_complete_with_no_operator():
    async with Rig().running() as rig:
        a = rig.providers["a"]
        charged = await rig.pay_steadily(10, 3)
        held = rig.pay(capture="manual")
        await asyncio.sleep(1)

        a.on_send, before = refuse_connections, len(a.sends)
        rig.capture(held)
        shopper, renewals = rig.pay(), []
        for payment in charged:
            rig.refund(payment, 4_000)
            renewals += await rig.pay_steadily(1 / 180, 720, initiator="recurring")
        assert (seconds(), len(renewals)) == (pytest.approx(6 * 3_600, abs=5), 120)
        assert rig.alerts() == [("a", "breaker_open")]
        # One probe each time that the breaker has stood open for two minutes.
        assert len(a.sends) - before < 6 * 30 + 40

        a.on_send = approve
        await asyncio.sleep(360)
        assert rig.alerts() == []

    assert {rig.status(each) for each in (*renewals, held)} == {"captured"}
    assert {rig.state(each).refunded for each in charged} == {4_000}
    assert (rig.status(shopper), rig.state(shopper).reason) == ("failed", "expired")
    assert len(a.done) == 30 + 1 + 1 + 30 + 120
    assert rig.balance() == (30 * 6_000 + 121 * 10_000, 0, 0)


@on_virtual_time
async def test_a_burst_above_the_rate_limit_is_answered_in_its_turn():
    async with Rig().running() as rig:
        files = await asyncio.gather(*(rig.checkout() for _ in range(40)))
    assert {state.status for state in files} == {"captured"}
    assert 1 < seconds() < 3


@pytest.mark.parametrize(("trouble", "waits"), [("off", 0), ("hang", 3)])
@on_virtual_time
async def test_a_request_waits_3_seconds_for_an_answer_but_not_for_an_outage(trouble, waits):
    async with Rig().running() as rig:
        rig.providers["a"].on_send = hang
        rig.set_mode("a", "off" if trouble == "off" else "auto")
        state = await rig.checkout()
        assert (state.status, seconds()) == ("pending", waits)


@on_virtual_time
async def test_an_adapter_that_crashes_leaves_the_payment_unknown():
    async def crash(call):
        raise KeyError("a bug")

    async with Rig("ab").running() as rig:
        rig.providers["a"].on_send = crash
        payment = rig.pay(via="ab")
        await asyncio.sleep(1)
    assert [(each.provider, each.status) for each in rig.payment_state(payment).attempts] == [
        ("a", "unknown")
    ]


@on_virtual_time
async def test_a_process_that_was_paused_past_a_deadline_does_not_send():
    rig = Rig()
    start, rig.dispatcher.start = rig.dispatcher.start, rig.provider_calls.append
    payment = rig.pay()
    await asyncio.sleep(30)
    start(rig.provider_calls.pop())
    await asyncio.sleep(0.001)
    assert (rig.providers["a"].sends, rig.payment_state(payment).attempts[0].status) == (
        [],
        "not_sent",
    )


@on_virtual_time
async def test_an_answer_is_kept_through_a_short_loss_of_the_database():
    class Flaky(Rig):
        async def submit(self, command):
            if seconds() < 10:
                raise UnavailableError
            return self.do(command)

    async with Flaky().running() as rig:
        payment = rig.pay()
        await asyncio.sleep(11)
    assert (rig.status(payment), rig.providers["a"].lookups) == ("captured", [])


@on_virtual_time
async def test_a_payment_that_cannot_be_decided_does_not_block_its_queue():
    tries = []

    class Broken(Rig):
        async def submit(self, command):
            if isinstance(command, AdvancePayment) and command.payment_id == queued[0]:
                tries.append(seconds())
                raise KeyError("a bug")
            return self.do(command)

    async with Broken(calls_per_second=1).running() as rig:
        rig.set_mode("a", "off")
        queued = await rig.pay_steadily(1, 5)
        rig.set_mode("a", "auto")
        await asyncio.sleep(90)
    assert [rig.status(each) for each in queued] == ["pending", *["captured"] * 4]
    assert len(tries) == 2
