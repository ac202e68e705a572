"""The self-check's steps, on a clock that moves only when told."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from prometheus_client import REGISTRY
from structlog.testing import capture_logs

from domain.core.values import HOUR
from finance.audit.records import open_findings
from finance.audit.shard import verify_shards
from finance.self_check import worker
from finance.self_check.worker import SelfCheck, Steps
from infra.projector.rebuild import rebuild

FINDINGS = "SELECT count(*) FROM self_check_findings"


class Holder:
    def __init__(self, database, stack):
        self._database, self._stack = database, stack
        self.now = HOUR

    async def take_over(self):
        opened = (self._database.own_connection() for _ in range(2))
        self.live, copy = [await self._stack.enter_async_context(each) for each in opened]
        self.steps = await Steps.resume(self._database, self.live, copy, lambda: self.now)

    async def finish(self):
        while await self.steps.take_one():
            pass
        return [finding.problem for finding in await open_findings(self.live)]

    async def whole_pass(self):
        self.now += HOUR
        return await self.finish()


def busy_seconds():
    return (
        REGISTRY.get_sample_value("counterfoil_self_check_busy_seconds_total", {"shard": "0"}) or 0
    )


@pytest.fixture
async def holder(database, su, monkeypatch):
    for name, size in (("_CHECKED_EVENTS", 25), ("_COPIED_EVENTS", 40), ("_COMPARED_ROWS", 10)):
        monkeypatch.setattr(worker, name, size)
    su("DELETE FROM self_check_progress")
    async with AsyncExitStack() as stack:
        holder = Holder(database, stack)
        await holder.take_over()
        yield holder


async def test_a_pass_goes_on_where_the_last_holder_left_it(history, holder, su):
    holder.now += HOUR
    stages = set()
    while await holder.steps.take_one():
        if (place := holder.steps.cursor).stage not in stages or place.table == "payments":
            stages.add(place.stage)
            deposed = holder.live.info.backend_pid
            await holder.take_over()
            assert holder.steps.cursor == place
            assert not su("SELECT 1 FROM pg_stat_activity WHERE pid = %s", deposed)
    assert stages == {"resting", "chains", "models"}
    assert (su.one(FINDINGS), holder.steps.cursor.passed_at) == (0, 2 * HOUR)
    assert holder.steps.cursor.checked == su.one("SELECT position FROM shard")
    assert su.one("SELECT to_regnamespace(%s)", f"{history.site.schema}_self_check") is None


async def test_new_events_are_checked_without_waiting_for_a_pass(history, holder, su):
    su("UPDATE events SET actor = 'x' WHERE book = %s AND sequence = 15", history.other)
    su("UPDATE entries SET packed = packed || '0' WHERE book = %s", history.shop)
    su("UPDATE account_totals SET amount = amount + 1 WHERE book = %s", history.shop)
    with capture_logs() as lines:
        problems = await holder.finish()
    assert {(p.kind, p.book, p.sequence) for p in problems} == {
        ("broken_hash", history.other, 15),
        ("read_model_differs", history.shop, su.first_entry(history.shop)),
        ("unbalanced_book", history.shop, None),
    }
    errors = [line["event"] for line in lines if line["log_level"] == "error"]
    assert errors == ["self_check_failed"] * 3
    assert su.one(FINDINGS) == 3


@pytest.mark.parametrize(
    ("statement", "kind"),
    [
        # The first event of a step, whose predecessor was read by the step before.
        ("UPDATE events SET actor = 'x' WHERE position = 26", "broken_hash"),
        ("DELETE FROM events WHERE position = 25", "broken_feed"),
        ("DELETE FROM event_keys WHERE position = 25", "wrong_key"),
        ("DELETE FROM events WHERE position = (SELECT position FROM shard)", "wrong_head"),
        ("UPDATE shard SET position = 4; UPDATE checkpoint SET position = 4", "broken_feed"),
    ],
)
async def test_a_pass_finds_damage_to_events_that_were_checked_before(holder, su, statement, kind):
    assert await holder.finish() == []
    su(statement)
    assert kind in {problem.kind for problem in await holder.whole_pass()}


async def test_a_pass_covers_every_read_model_and_only_a_clean_audit_clears_it(
    holder, database, su
):
    assert await holder.finish() == []
    filled = {name for name, rows in su.contents().items() if rows} - {"checkpoint"}
    for table in filled:
        su(f"DELETE FROM {table} WHERE ctid = (SELECT max(ctid) FROM {table})")
    problems = await holder.whole_pass()
    assert {problem.table for problem in problems if problem.table} == {
        x.removeprefix("stored_") for x in filled
    }

    await verify_shards([database])
    await rebuild(database)
    assert await holder.finish() == problems
    await verify_shards([database])
    assert (await holder.finish(), su.one(FINDINGS)) == ([], 0)


async def test_a_missing_table_is_a_finding_and_not_a_crash(holder, su):
    su("ALTER TABLE entries RENAME TO gone")
    try:
        assert [problem.kind for problem in await holder.finish()] == ["unreadable_tables"]
    finally:
        su("ALTER TABLE gone RENAME TO entries")


async def test_it_rests_nineteen_times_as_long_as_it_works(database, monkeypatch):
    loop, rests = asyncio.get_running_loop(), []
    busy_before, real_time, skipped = busy_seconds(), loop.time, 0

    async def take_one(self):
        nonlocal skipped
        skipped += 0.5
        return True

    async def rest(seconds):
        rests.append(seconds)
        raise asyncio.CancelledError

    with monkeypatch.context() as patch, pytest.raises(asyncio.CancelledError):
        patch.setattr(loop, "time", lambda: real_time() + skipped)
        patch.setattr(Steps, "take_one", take_one)
        patch.setattr(asyncio, "sleep", rest)
        await SelfCheck([database], lambda: 0).run()
    busy = busy_seconds() - busy_before
    assert busy >= 0.5
    assert rests == [pytest.approx(min(19 * busy, 60))]
