"""A suspended merchant's payouts wait, and go to the bank once when it is lifted."""

import pytest

from domain.core.refusals import RefusalError
from domain.payouts.batches import BatchLine, HoldPayouts
from domain.payouts.beneficiaries import UNKNOWN
from domain.payouts.commands import UnbatchPayout
from domain.payouts.recovery import LostBatch
from operations.merchants import change_merchant
from tests.finance.support import ANN, BOB, rows_of


async def enable(firm, book, enabled):
    await change_merchant(firm.service.bus, "test", book, {"payouts_enabled": enabled})


async def at_the_bank(firm, folder):
    await firm.payout_service.pay_run(ANN, folder, lambda *_: None)
    files = sorted(folder.glob("*.csv"))
    return [row["payout_id"] for file in files for row in rows_of(file.read_text())]


async def gather(firm):
    return [batch async for batch in firm.payout_service.gather(ANN)]


@pytest.mark.parametrize("stage", ["requested", "awaiting_approval", "approved"])
async def test_a_payout_is_held_at_any_stage_and_delays_no_other(firm, tmp_path, stage):
    seller, other, out = await firm.payee(), await firm.payee(), tmp_path / "out"
    held, free = await firm.payout(seller, 60_000), await firm.payout(other, 50_000)
    if stage != "requested":
        await gather(firm)
    if stage == "approved":
        await firm.payout_service.approve(BOB, 1)
    await enable(firm, seller, False)
    await gather(firm)
    assert (await firm.payout_service.approve(BOB, 1))["withheld"] == []

    assert await at_the_bank(firm, out) == [free]
    assert await firm.payout_service.holds() == {"payouts_suspended": 1}
    assert await firm.balance(seller) == (0, 40_000, 60_000)
    with pytest.raises(RefusalError, match="are suspended"):
        await firm.payout(seller, 1)

    await enable(firm, seller, True)
    (second,) = await gather(firm)
    # What an approver has passed needs no second approval.
    assert second.needs_approval == (stage == "requested")
    if second.needs_approval:
        await firm.payout_service.approve(BOB, 2)
    assert await at_the_bank(firm, out) == [free, held]
    assert await at_the_bank(firm, out) == [free, held]
    assert await firm.balance(seller) == (0, 40_000, 60_000)


async def test_a_batch_of_held_payouts_alone_says_why_it_has_no_file(firm):
    seller = await firm.payee()
    await firm.payout(seller, 500)
    await gather(firm)
    await enable(firm, seller, False)

    with pytest.raises(RefusalError, match="suspended merchants are held"):
        await firm.payout_service.export(ANN, 1)


async def test_a_hold_that_was_interrupted_is_finished_by_the_next_run(firm, tmp_path):
    payout = await firm.payout(await firm.payee(), 500)
    await gather(firm)
    await firm.do(HoldPayouts(number=1, payout_ids=(payout,), by="Ann"))

    assert await at_the_bank(firm, tmp_path / "out") == [payout]


async def test_a_batch_whose_hold_was_lost_does_not_pay_again(firm, tmp_path):
    payout = await firm.payout(await firm.payee(), 500)
    await gather(firm)
    await firm.do(UnbatchPayout(payout_id=payout, batch=1, approved_for=None))

    assert await at_the_bank(firm, tmp_path / "out") == [payout]


async def test_a_held_payout_in_a_lost_later_file_is_not_paid_again(firm, tmp_path):
    payout = await firm.payout(await firm.payee(), 500)
    await gather(firm)
    lost = LostBatch(2, "USD", (BatchLine(payout, 500, UNKNOWN),))

    assert await firm.payout_service.recover("test", [lost]) == ([2], [])
    assert await at_the_bank(firm, tmp_path / "out") == []
    assert await firm.sql("SELECT stage, batch FROM payouts") == [("batched", 2)]
