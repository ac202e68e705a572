"""Which shard stores a webhook, on real PostgreSQL."""

import asyncio
import uuid
from contextlib import AsyncExitStack

import pytest

from domain.core.values import DAY
from infra.inbox.controls import InboxControls, Operator, WebhookId
from infra.inbox.erasure import erase_payloads
from infra.inbox.maintenance import unfinished
from infra.inbox.router import InboxRouter, ShardInbox
from infra.inbox.spool import PostgresSpool
from infra.inbox.store import PostgresInbox
from infra.postgres import outages
from infra.postgres.database import Database
from infra.postgres.migrations import migrate
from orchestration.ports import UnavailableError
from orchestration.providers import RawEvent
from orchestration.webhooks import other_shards
from orchestration.webhooks.inbox import ProcessingResult
from projections.paging import PageRequest

NOW = 20_818 * DAY
ANN = Operator("cli:ann", "ticket 17")


def attempt_in(shard):
    return f"pay_{shard:02x}{'a' * 30}-alpha-1"


def event(name, shard=None, subject=None):
    reference = None if shard is None else attempt_in(shard)
    return RawEvent(name, "refund.created", subject or name, name.encode(), reference)


class Switchable(Database):
    is_down = False

    def pooled(self, *seconds):
        if self.is_down:
            raise UnavailableError("The database is unavailable.")
        return super().pooled(*seconds)


class Shards:
    def __init__(self, databases):
        self.databases, self.refs = databases, {}

    async def attempts(self, provider, refs):
        return {ref: self.refs[ref] for ref in refs if ref in self.refs}

    def router(self, count=3, usable=3):
        async def replicate():
            pass

        inboxes = [
            ShardInbox(
                PostgresInbox(each),
                PostgresSpool(each),
                outages.OutageGuard(each, enabled=False),
                replicate,
            )
            for each in self.databases[:count]
        ]
        return InboxRouter(inboxes, self, lambda: NOW, lambda: usable)

    async def places(self):
        """Each stored event's id, with its shard."""
        return sorted(
            [
                (name, number)
                for number, each in enumerate(self.databases)
                for name in await each.fetch_column("SELECT id FROM inbox")
            ]
        )


@pytest.fixture(scope="module")
def schemas(postgres):
    names = [f"s{uuid.uuid4().hex[:12]}" for _ in range(3)]
    for name in names:
        asyncio.run(migrate(Database(postgres, name)))
    return names


@pytest.fixture
async def shards(postgres, schemas):
    async with AsyncExitStack() as stack:
        databases = [await stack.enter_async_context(Switchable(postgres, x)) for x in schemas]
        for database in databases:
            for table in ("events", "payloads", "unfinished", "spool", "pauses"):
                await database.run(f"DELETE FROM inbox_{table}")
        yield Shards(databases)


async def test_one_delivery_s_events_go_to_their_payments_shards(shards):
    shards.refs["pi_1"] = attempt_in(1)
    delivery = [event("a", 0), event("b", 2), event("dispute", subject="pi_1")]

    assert [await shards.router().store("alpha", delivery) for _ in range(2)] == [3, 0]
    assert await shards.places() == [("a", 0), ("b", 2), ("dispute", 1)]


async def test_other_events_are_spread_and_stored_once_whatever_changes(shards):
    delivery = [event(f"evt_{number}") for number in range(20)]
    await shards.router(2).store("alpha", delivery)
    before = await shards.places()
    assert {shard for _, shard in before} == {0, 1}

    shards.refs["evt_0"] = attempt_in(2)

    assert await shards.router(3).store("alpha", delivery) == 0
    assert await shards.places() == before


async def test_a_shard_that_is_still_being_added_is_given_nothing(shards):
    router = shards.router(usable=2)
    await router.store("alpha", [event(f"evt_{number}") for number in range(20)])
    shards.databases[0].is_down = True
    for number in range(8):
        await router.store("alpha", [event(f"late_{number}", 0)])

    assert await unfinished(shards.databases[2:]) == []


async def test_a_redaction_waits_for_a_spooled_webhook(shards):
    shards.databases[0].is_down = True
    await shards.router(2).store("alpha", [event("a", 0, subject="pi_9")])

    redacted = {"pi_9": ("pay_1", "pay_1")}
    assert await shards.databases[1].query(erase_payloads, redacted, ["pi_9"]) == {"pi_9"}


async def test_a_redelivery_of_what_an_earlier_release_stored_is_not_stored_again(shards):
    first = shards.databases[0]
    # Its numbers counted from 1, as they do on the first day of 1970.
    await PostgresInbox(first).store("alpha", [event("old")], 1)
    await first.run("UPDATE inbox_events SET received_at = %s", [NOW - 29 * DAY])

    assert await shards.router().store("alpha", [event("old", 1), event("new", 1)]) == 1
    first.is_down = True
    assert await shards.router().store("alpha", [event("newer", 1)]) == 1
    first.is_down = False
    assert await shards.places() == [("new", 1), ("newer", 1), ("old", 0)]


async def test_a_shard_that_is_down_gets_its_webhooks_from_the_others_afterwards(shards):
    router, first = shards.router(), shards.databases[0]
    await router.store("alpha", [event("again", 0)])
    shards.refs["pi_1"] = attempt_in(1)
    first.is_down = True

    delivery = [event("again", 0), event("a", 0), event("b", 1), event("dispute", subject="pi_1")]
    await router.store("alpha", [*delivery, event("unknown")])
    assert await router.empty_spool(1) + await router.empty_spool(2) == 3
    first.is_down = False
    assert await shards.places() == [("again", 0), ("b", 1), ("dispute", 1)]
    assert [each.webhooks for each in await unfinished(shards.databases)] == [6]

    shards.refs["unknown"] = attempt_in(0)
    assert await router.empty_spool(1) + await router.empty_spool(2) == 0
    assert await shards.places() == [
        ("a", 0),
        ("again", 0),
        ("b", 1),
        ("dispute", 1),
        ("unknown", 0),
    ]
    assert [each.webhooks for each in await unfinished(shards.databases)] == [5]


async def test_nothing_is_acknowledged_while_every_shard_is_down(shards):
    for each in shards.databases:
        each.is_down = True
    with pytest.raises(UnavailableError):
        await shards.router().store("alpha", [event("a", 1)])


async def test_a_pause_holds_in_every_shard_and_in_one_that_is_added(shards):
    earlier, controls = (InboxControls(shards.databases[:n], lambda: NOW) for n in (2, 3))
    await earlier.pause("alpha", "refund.created", ANN)
    await controls.copy_pauses(2)
    await shards.router().store("alpha", [event(str(number), number) for number in range(3)])

    for each in shards.databases:
        assert await PostgresInbox(each).due("alpha", NOW, 9, ()) == []
    assert await earlier.resume("alpha", "refund.created", ANN) == 2
    await controls.copy_pauses(2)
    for each in shards.databases:
        assert len(await PostgresInbox(each).due("alpha", NOW, 9, ())) == 1


async def test_dead_letters_with_one_number_in_several_shards_are_told_apart(shards):
    controls = InboxControls(shards.databases, lambda: NOW)
    await shards.router().store("alpha", [event(str(number), number) for number in range(3)])
    for inbox in map(PostgresInbox, shards.databases):
        (letter,) = await inbox.due("alpha", NOW, 9, ())
        await inbox.record_results("alpha", [ProcessingResult(letter.number, "dead")], (), NOW)

    first = await controls.dead_letters(PageRequest(2))
    rest = await controls.dead_letters(PageRequest(2, first[1]))
    ids = {each["event"]: WebhookId.parse(each["id"]) for each in first.rows + rest.rows}
    await controls.cancel(ids["1"], ANN)
    await controls.redrive(ids["2"], ANN)

    shown = [await controls.webhook(ids[name]) for name in "012"]
    assert [(x["payload"], x["state"]) for x in shown] == [
        ("0", "dead"),
        ("1", "canceled"),
        ("2", "waiting"),
    ]
    actions = (await controls.actions(PageRequest())).rows
    assert {each["action"] for each in actions} >= {"cancel", "redrive"}


async def test_a_frozen_shard_is_waited_for_once(monkeypatch):
    monkeypatch.setattr(outages, "_TIMEOUT_SECONDS", 0.01)
    thawed, calls = asyncio.Event(), []

    class Frozen:
        async def run(self, statement):
            calls.append(statement)
            await thawed.wait()

    guard = outages.OutageGuard(database := Frozen(), enabled=True)
    for _ in range(3):
        with pytest.raises(UnavailableError):
            await guard.call(database.run, "work")
    thawed.set()
    await guard._probing

    assert (calls, guard.is_up()) == (["work", outages.PROBE], True)


async def test_a_shard_that_was_down_still_learns_of_a_changed_payment(monkeypatch):
    monkeypatch.setattr(other_shards, "_GATHER_SECONDS", 0)
    told, outage = asyncio.Queue(), [UnavailableError("Down.")]

    async def make_due(subjects):
        if outage:
            raise outage.pop()
        await told.put(subjects)

    others = other_shards.OtherShards([make_due])
    running = asyncio.create_task(others.run())
    others.note("pi_1")
    assert await told.get() == ["pi_1"]
    running.cancel()
