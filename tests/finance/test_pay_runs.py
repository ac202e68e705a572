"""Schedules pay each merchant once on its day, and one approval covers the run."""

import asyncio
import itertools

import pytest

from domain.core.ids import HOUSE
from domain.core.refusals import RefusalError
from domain.merchants.keys import IssueKey
from domain.payouts import batches
from finance.payouts.exporting import Signatory
from finance.payouts.pay_runs import PayRunService
from infra.security.beneficiaries import BankDetails
from operations.merchants import change_merchant
from service import finance
from tests.finance.support import BOB, OTHER_IBAN


async def seller(firm, funds, interval="daily", **schedule):
    book = await firm.payee(funds)
    patch = {"payout_schedule": {"interval": interval, **schedule}}
    await change_merchant(firm.service.bus, "test", book, patch)
    return book


async def work(firm, time=None):
    if time:
        firm.set_time(time)
    await finance.pay_run_service_of(firm.service).pay_what_is_due()
    return sorted(amount for (amount,) in await firm.sql("SELECT amount FROM payouts"))


async def stages(firm):
    return [stage for (stage,) in await firm.sql("SELECT stage FROM payout_batches")]


@pytest.mark.parametrize("settings", [{"finance": {"time_zone": "Asia/Tokyo"}}])
async def test_each_merchant_is_paid_on_its_day_in_the_books_time_zone(firm):
    """It begins on Friday, 1 March."""
    assert await work(firm) == []
    assert await firm.sql("SELECT * FROM pay_runs") == []
    daily = await seller(firm, 100)
    small = await seller(firm, 200, "weekly", weekday="saturday", minimum={"USD": 250})
    await seller(firm, 300, "weekly", weekday="saturday")
    await seller(firm, 400, "monthly", day_of_month=5)
    suspended = await seller(firm, 500)
    await change_merchant(firm.service.bus, "test", suspended, {"payouts_enabled": False})

    assert await work(firm) == [100]
    await firm.fund(daily, 110)
    assert await work(firm, "2024-03-01T14:59Z") == [100]
    assert await work(firm, "2024-03-01T15:00Z") == [100, 110, 300]
    await firm.fund(small, 60)
    # The service was down on the 5th.
    assert await work(firm, "2024-03-07T12:00Z") == [100, 110, 300, 400]
    assert await work(firm, "2024-03-09T12:00Z") == [100, 110, 260, 300, 400]
    firm.set_time("2024-03-09T13:00Z")
    await seller(firm, 600)
    assert await work(firm) == [100, 110, 260, 300, 400, 600]
    assert await stages(firm) == ["ready"] * 5


async def test_a_run_pays_once_wherever_it_is_killed_and_if_it_is_raced(firm, monkeypatch):
    monkeypatch.setattr(batches, "MAX_BATCH_LINES", 2)
    books = [await seller(firm, 100 + n) for n in range(3)]

    class DyingBus:
        """Lets some commands through, and loses the answer to the last of them."""

        def __init__(self, commands):
            self.left = commands

        async def submit(self, command):
            self.left -= 1
            if self.left < 0:
                raise ConnectionError
            result = await firm.do(command)
            if self.left <= 0:
                raise ConnectionError
            return result

    payouts = finance.payout_service_of(firm.service)
    reads = [shard.reads for shard in firm.service.shards]
    for commands in itertools.count(1):
        payouts.bus = DyingBus(commands)
        try:
            await PayRunService(payouts, reads, "UTC", firm.clock).pay_what_is_due()
            break
        except ConnectionError:
            pass
    assert commands > 4
    assert (await work(firm), await stages(firm)) == ([100, 101, 102], ["ready"] * 2)

    for book in books:
        await firm.fund(book, 7)
    firm.set_time("2024-03-02T12:00Z")
    for outcome in await asyncio.gather(work(firm), work(firm), return_exceptions=True):
        assert isinstance(outcome, list | RefusalError)
    assert await work(firm) == [7, 7, 7, 100, 101, 102]
    assert await firm.sql("SELECT sum(total) FROM payout_batches WHERE stage = 'ready'") == [
        (324,),
        (None,),
    ]


async def test_the_threshold_applies_to_the_run_and_one_approval_covers_it(firm, monkeypatch):
    monkeypatch.setattr(batches, "MAX_BATCH_LINES", 1)
    books = [await seller(firm, 6_000) for _ in range(2)]
    key = await firm.do(IssueKey(book=HOUSE, role="admin", digest="d"))
    eve, runs = Signatory(key.id, "Eve"), finance.pay_run_service_of(firm.service)
    details = BankDetails(name="Eve", iban=OTHER_IBAN)
    await firm.payout_service.set_beneficiary(eve, books[0], "USD", details)
    await work(firm)

    review = await runs.review(1)
    assert (review["stage"], review["totals"]) == ("awaiting_approval", {"USD": 12_000})
    changes = [(x["name"], bool(x["previous"])) for x in review["changed_details"]]
    assert changes == [("Eve", True), ("Shop", False)]
    with pytest.raises(RefusalError, match="needs the approval"):
        await firm.payout_service.export(BOB, 1)
    with pytest.raises(RefusalError, match="You gave new bank details"):
        await runs.approve(eve, 1)

    for _ in range(2):
        assert (await runs.approve(BOB, 1))["approved_by"] == ["Bob Baker"]
    assert await stages(firm) == ["ready", "ready"]


async def test_small_runs_to_unreviewed_details_add_up_to_an_approval(firm):
    book = await seller(firm, 6_000)
    await work(firm)
    await firm.fund(book, 6_000)
    await work(firm, "2024-03-02T12:00Z")

    assert sorted(await stages(firm)) == ["awaiting_approval", "ready"]
