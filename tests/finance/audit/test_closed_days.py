"""The auditor's own sum of a closed period, over two shards."""

import pytest

from domain.core.ids import HOUSE
from domain.core.refusals import RefusalError
from domain.ledger.chart import AVAILABLE, BANK
from domain.ledger.entries import Posting
from domain.ledger.periods import ClosePeriod, PeriodClosed
from finance.audit.checkpoints import sign_checkpoint
from finance.audit.export import export_books, verify_export
from finance.audit.shard import verify_shards
from finance.audit.temporary_replay import Scope, replay_temporarily
from tests.finance.audit.support import KEY, kinds
from tests.finance.conftest import firm, settings
from tests.finance.support import at

__all__ = ["firm", "settings"]


async def test_closes_are_summed_again_from_the_entries_of_every_shard(firm, tmp_path):
    databases, file = [each.database for each in firm.service.shards], tmp_path / "books.jsonl"

    async def sign():
        return await sign_checkpoint(databases, "firm", KEY, firm.clock())

    async def export():
        with file.open("wb") as opened:
            await export_books(databases, "firm", None, opened.write)

    far, near = await firm.merchant(), await firm.merchant()
    await firm.fund(far, 1)
    await firm.fund(near, 20)
    firm.set_time("2024-03-02T12:00Z")
    await firm.fund(far, 300)
    too_early = await sign()
    await firm.close("2024-03-01")
    # Late for the day that it is effective in, so it belongs to the next.
    await firm.fund(HOUSE, 4_000, effective_at=at("2024-03-01T15:00Z"))
    firm.set_time("2024-04-03T12:00Z")
    await firm.fund(near, 50_000, effective_at=at("2024-04-01T00:00Z"))
    for period in ("2024-03-02", "2024-04-01", "2024-03"):
        await firm.close(period)
    await firm.fund(far, 600_000, effective_at=at("2024-03-01T15:00Z"))
    kept = await sign()
    await export()

    funded = {"2024-03-01": 21, "2024-03-02": 4_321, "2024-03": 4_321, "2024-04-01": 54_321}
    for period, amount in funded.items():
        checked = verify_export(file, [too_early, kept], period=period)
        assert checked.balances == {(None, BANK, "USD"): amount, (None, AVAILABLE, "USD"): -amount}
    assert (checked.closed_periods, checked.signed_events) == (list(funded), checked.result.events)
    assert kinds(verify_export(file, [too_early], period="2024-03-01").result) == ["not_signed"]
    assert kinds(verify_export(file, period="2024-04-02").result) == ["not_closed"]

    assert kept.books.keys() == {HOUSE, near, far}
    assert (await verify_shards(databases, checkpoints=[kept])).ok
    without_a_shard = await verify_shards(databases[:1], checkpoints=[kept])
    assert [(p.kind, p.book) for p in without_a_shard.problems] == [("removed_book", far)]
    past = await replay_temporarily(databases, Scope(time=at("2024-03-03T00:00Z")), diff=False)
    assert past.balances[BANK, "USD"] == 4_321
    with pytest.raises(RefusalError, match="its own positions"):
        await replay_temporarily(databases, Scope(position=1), diff=False)

    invented = PeriodClosed(
        number=5,
        period="2024-04-02",
        last_day="2024-04-02",
        time_zone="UTC",
        ends_at=at("2024-04-03T00:00Z"),
        open_from=at("2024-04-02T00:00Z"),
        by="Ann",
    )
    balances = (Posting(BANK, "USD", 9), Posting(AVAILABLE, "USD", -9))
    await firm.do(ClosePeriod(closed=invented, cuts=(), balances=balances))
    await export()
    assert kinds(verify_export(file).result) == ["wrong_trial_balance"]
    assert kinds(await verify_shards(databases)) == ["wrong_trial_balance"]
