"""A replay gives the same tables again, or leaves the live ones alone."""

import asyncio

import pytest

from domain.core.refusals import RefusalError
from domain.core.values import rfc3339
from domain.ledger.chart import AVAILABLE, PENDING, RESERVED
from finance.audit.temporary_replay import Scope, replay_temporarily
from infra.projector import rebuild as rebuilding
from infra.projector import replay
from infra.projector.batches import AggregateCache
from infra.projector.chains import DamagedLogError
from infra.projector.rebuild import frozen_read_models, rebuild
from tests.finance.audit.support import soon


def schemas(su, site):
    found = su("SELECT nspname FROM pg_namespace WHERE starts_with(nspname, %s)", site.schema)
    return {name.removeprefix(site.schema) for (name,) in found} - {"_self_check"}


@pytest.mark.parametrize(("batch", "remembered"), [(1, 0), (17, 8), (3_000, 20_000)])
async def test_rows_depend_on_neither_batches_nor_memory(
    history, database, su, monkeypatch, batch, remembered
):
    monkeypatch.setattr(replay, "_BATCH_EVENTS", batch)
    monkeypatch.setattr(replay, "_REMEMBERED", remembered)
    before = su.contents()
    su("UPDATE payments SET amount = 1; DELETE FROM entries")
    assert await rebuild(database) == history.events
    assert su.contents() == before
    assert schemas(su, history.site) == {"", "_read"}


async def test_a_slow_model_sees_aggregates_as_of_its_own_batch(database, su, monkeypatch):
    def slowed(model):
        async def project(batch):
            await asyncio.sleep(0.005)
            streams = {
                logged.stream for logged in batch.events(object) if logged.stream[:3] == "pay"
            }
            seen.update(streams)
            loaded = await AggregateCache(0).states(batch.connection, seen, batch.folded_batch.end)
            assert await batch.states(seen) == loaded
            await model.project(batch)

        return model._replace(project=project)

    seen = set()
    first, *others = rebuilding.MODELS
    monkeypatch.setattr(rebuilding, "MODELS", (slowed(first), *others))
    monkeypatch.setattr(replay, "_BATCH_EVENTS", 4)
    await rebuild(database)
    assert len(seen) > 10


DAMAGE = {
    "edited": lambda su, book: su.replace(book, su.first_entry(book), "10000", "90000"),
    "removed": lambda su, book: su("DELETE FROM events WHERE book = %s AND sequence = 9", book),
    "cut short": lambda su, book: su.remove("book = %s AND sequence > 3", book),
    "past its head": lambda su, book: su("UPDATE books SET sequence = 3 WHERE book = %s", book),
    "unbalanced": lambda su, book: (DAMAGE["edited"](su, book), su.rehash(book)),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_log_is_never_swapped_in(history, database, su, damage):
    before = su.contents()
    DAMAGE[damage](su, history.shop)
    with pytest.raises(DamagedLogError):
        await rebuild(database)
    assert su.contents() == before
    assert schemas(su, history.site) == {"", "_read"}


async def test_a_swap_waits_for_a_snapshot_without_stopping_the_projector(
    history, database, su, monkeypatch
):
    waits = []
    monkeypatch.setattr(rebuilding, "_SWAP_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(rebuilding.log, "warning", lambda *args, **kwargs: waits.append(1))
    async with database.own_connection() as reader, database.own_connection() as projector:
        async with frozen_read_models(reader) as position:
            replaying = asyncio.create_task(rebuild(database))
            await soon(lambda: waits or replaying.done())
            await projector.execute("UPDATE checkpoint SET position = position")
            cursor = await reader.execute("SELECT count(*) FROM merchants")
            assert (position, await cursor.fetchone()) == (history.events, (2,))
        assert await replaying == history.events


async def test_the_past_is_built_aside(history, database, su):
    before = su.contents()
    scope = Scope(time=history.midway, book=history.shop)
    past = await replay_temporarily([database], scope, diff=True)
    accounts = (PENDING, AVAILABLE, RESERVED)
    assert tuple(-past.balances.get((a, "USD"), 0) for a in accounts) == history.balance_midway
    assert past.rows["payments"] == 4
    assert {"payments", "disputes", "account_totals"} <= {each.table for each in past.differences}
    assert su.contents() == before


async def test_a_position_inside_a_commit_stops_before_that_commit(history, database, su):
    position = su.one("SELECT min(position) FROM events WHERE topic = 'payment.requested.v1'")
    past = await replay_temporarily([database], Scope(position=position), diff=False)
    assert (past.events, past.rows["payments"], past.differences) == (position - 1, 0, None)


async def test_one_merchants_differences_are_its_own(history, database, su):
    su("UPDATE payments SET fee = 1 WHERE book = %s AND amount = 700", history.other)
    assert (
        await replay_temporarily([database], Scope(book=history.shop), diff=True)
    ).differences == []
    (payments,) = (
        await replay_temporarily([database], Scope(book=history.other), diff=True)
    ).differences
    ((_, live, replayed),) = payments.examples
    assert (payments.table, live, replayed) == ("payments", {"fee": 1}, {"fee": 0})


@pytest.mark.parametrize("scope", [Scope(book="mer_nobody"), Scope(position=10**9)])
async def test_what_the_log_does_not_hold_is_refused(database, scope):
    with pytest.raises(RefusalError):
        await replay_temporarily([database], scope, diff=False)


def test_the_command_swaps_only_the_whole_of_a_sound_log(history, su, cli):
    su("UPDATE merchants SET created_at = 0")
    before = su.contents()
    past = cli("replay", "--until", rfc3339(history.midway), "--merchant", history.other, "--json")
    assert (past["swapped"], past["rows"]["payments"]) == (False, 1)
    assert "created_at is 0, not " in cli("replay", "--diff", status=1)
    assert "with an offset" in cli("replay", "--until", "2027-01-31", status=2)
    DAMAGE["edited"](su, history.shop)
    refusal = cli("replay", status=1)
    assert refusal.startswith(f"Event {su.first_entry(history.shop)} of {history.shop} ")
    assert su.contents() == before
