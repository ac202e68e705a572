"""The inbox on real PostgreSQL. What the one in memory shares is in the contract suite."""

import asyncio
import uuid
from unittest.mock import patch

import orjson
import psycopg
import pytest

from domain.core.refusals import RefusalError
from domain.core.values import DAY
from infra.inbox import intake, maintenance
from infra.inbox.controls import InboxControls, Operator, WebhookId
from infra.inbox.store import PostgresInbox
from infra.postgres.database import Database
from infra.postgres.migrations import migrate, migrations
from infra.regions.tables import apply_lines, pack, read_batches, set_triggers
from orchestration.ports import UnavailableError
from orchestration.providers import RawEvent
from orchestration.webhooks.inbox import COMPARISON, ProcessingResult
from projections.paging import PageRequest

TODAY = 20_818 * DAY
ANN = Operator("cli:ann", "ticket 17")


def notice(name, kind="refund.created", subject=None):
    return RawEvent(name, kind, subject or name, b"\x00\xff" + name.encode())


@pytest.fixture
async def database(postgres):
    database = Database(postgres, f"s{uuid.uuid4().hex[:12]}")
    await migrate(database)
    async with database:
        yield database


@pytest.fixture
def stored(database):
    return PostgresInbox(database)


@pytest.fixture
def controls(database):
    return InboxControls([database], lambda: 50)


async def due(inbox, now=100, busy=()):
    return {letter.raw_event.id: letter for letter in await inbox.due("a", now, 100, busy)}


async def test_processes_that_store_the_same_notices_at_once_store_each_once(stored):
    notices = [notice(str(number)) for number in range(300)]
    stores = (stored.store("a", notices[::step], 1) for step in (1, -1, 1, -1))
    assert sum(await asyncio.gather(*stores)) == 300


async def test_deliveries_that_arrive_together_share_a_statement_and_the_queue_is_bounded(
    stored, database, monkeypatch
):
    monkeypatch.setattr(intake, "MOST_WAITING_EVENTS", 40)
    door = intake.Intake(lambda events: stored.store_all(events, 1))
    waiting = [door.store([("a", notice(str(number)))]) for number in range(40)]
    with pytest.raises(UnavailableError):
        door.store([("a", notice("one too many"))])
    await asyncio.gather(*waiting)
    async with database.pooled() as connection:
        cursor = await connection.execute(
            "SELECT count(*), count(DISTINCT xmin::text) FROM inbox_events"
        )
        assert await cursor.fetchone() == (40, 1)


async def test_a_listener_is_told_whose_notices_were_stored(stored):
    arrivals = stored.arrivals()
    told = asyncio.ensure_future(anext(arrivals))
    while not told.done():
        await stored.store("b", [notice(uuid.uuid4().hex)], 1)
    await arrivals.aclose()
    assert told.result() == "b"


async def test_a_paused_type_waits_with_the_comparisons_finds_while_others_go_on(stored, controls):
    await controls.pause("a", "refund.created", ANN)
    await stored.store("a", [notice(str(number)) for number in range(250)], 1)
    await stored.store("a", [notice("found", COMPARISON), notice("other", "refund.failed")], 2)
    assert list(await due(stored)) == ["other"]
    assert await controls.resume("a", "refund.created", ANN) == 251
    assert len(await stored.due("a", 100, 500, ())) == 252


async def test_a_canceled_webhook_stays_so_and_a_refused_action_is_not_kept(stored, controls):
    await stored.store("a", [notice("x")], 1)
    number = (await due(stored))["x"].number
    with pytest.raises(RefusalError, match="not a dead letter"):
        await controls.cancel(WebhookId(number), ANN)
    dead = ProcessingResult(number, "dead", "too_early", 9, early=True)
    await stored.record_results("a", [dead], (), 2)
    await controls.cancel(WebhookId(number), ANN)
    await stored.record_results("a", [dead], {"x"}, 3)
    assert ((await controls.webhook(WebhookId(number)))["state"], await due(stored)) == (
        "canceled",
        {},
    )
    (action,) = (await controls.actions(PageRequest())).rows
    assert (action["actor"], action["action"], action["why"]) == ("cli:ann", "cancel", "ticket 17")


async def test_operators_actions_cannot_be_changed(database, controls):
    await controls.pause("a", "refund.created", ANN)
    with pytest.raises(psycopg.errors.RaiseException):
        async with database.pooled() as connection:
            await connection.execute("DELETE FROM inbox_actions")


@pytest.mark.parametrize("why", [" ", "x" * 501, "a\0b", "\ud800", "card 4242 4242 4242 4242"])
def test_a_reason_must_be_plain_text_without_a_card_number(why):
    with pytest.raises(RefusalError):
        Operator("cli:ann", why)


async def with_payloads(database):
    query = "SELECT id, payload IS NOT NULL FROM inbox FULL JOIN inbox_payloads USING (number)"
    return dict(await database.fetch_all(query))


async def partitions(database):
    query = (
        "SELECT relname FROM pg_class WHERE relnamespace = %s::regnamespace AND relkind = 'r'"
        " AND relname ~ '^inbox_[a-z]+_[0-9]+$' ORDER BY relname"
    )
    return [
        name.removeprefix("inbox_")
        for name in await database.fetch_column(query, [database.schema])
    ]


async def finish(inbox, **states):
    letters = await due(inbox, now=10 * TODAY)
    results = [
        ProcessingResult(letters[name].number, state, early=True) for name, state in states.items()
    ]
    await inbox.record_results("a", results, (), 6)


async def test_expired_partitions_are_dropped_and_their_unfinished_webhooks_kept(database, stored):
    days = {"waiting": 0, "dead": 0, "ancient": 0, "gone": 7, "old": 14, "young": 15}
    for name, day in days.items():
        await stored.store("a", [notice(name)], TODAY + day * DAY)
    await finish(stored, dead="dead", ancient="done", gone="done", old="ignored", young="done")
    await database.run(
        "CREATE TRIGGER no_deleting BEFORE DELETE ON inbox_payloads"
        " FOR EACH ROW EXECUTE FUNCTION refuse_change_of_action()"
    )

    for _ in range(2):
        before = {"payloads_before": TODAY + 15 * DAY, "ids_before": TODAY + 8 * DAY}
        await maintenance.purge(database, **before)

    assert await with_payloads(database) == {
        "waiting": True,
        "dead": True,
        "old": False,
        "young": True,
    }
    assert await partitions(database) == [
        "events_20818",
        "events_20832",
        "payloads_20818",
        "payloads_20833",
    ]
    assert (await due(stored, now=TODAY))["waiting"].raw_event == notice("waiting")
    assert await stored.store("a", [notice("old"), notice("dead")], TODAY + 30 * DAY) == 0
    assert await stored.record_results("a", [], {"old"}, 8) == 0
    assert await database.fetch_column("SELECT state FROM inbox WHERE id = 'old'") == ["ignored"]


async def test_a_standby_expires_its_own_partitions_and_can_then_be_the_home(
    postgres, database, stored
):
    standby = Database(postgres, f"s{uuid.uuid4().hex[:12]}")
    await migrate(standby)

    async def take_role(region, role):
        await region.run("UPDATE shard SET role = %s", [role])
        return await region.query(set_triggers, region.schema, at_home=role == "home")

    async def replicate():
        await pack(database)
        for _, lines in await read_batches(database, 0, 99):
            await standby.query(apply_lines, tables, lines.splitlines())

    async with standby:
        await database.run("UPDATE region SET parcel = 0")
        await take_role(database, "home")
        # A standby that was once the home has the triggers, switched off.
        await take_role(standby, "home")
        tables = await take_role(standby, "standby")
        for name, day in {"waiting": 0, "ancient": 0, "gone": 7, "young": 15}.items():
            await stored.store("a", [notice(name)], TODAY + day * DAY)
        await finish(stored, ancient="done", gone="done", young="done")
        before = dict.fromkeys(("payloads_before", "ids_before"), TODAY + 8 * DAY)

        # The second round applies old changes again, as a standby does after a crash.
        for _ in range(2):
            await replicate()
            for region in (standby, database):
                await maintenance.purge(region, **before)
            assert await with_payloads(standby) == {"waiting": True, "young": True}
            assert await partitions(standby) == await partitions(database)
        assert await standby.fetch_all("TABLE changes") == []

        await take_role(standby, "home")
        promoted = PostgresInbox(standby)
        assert (await due(promoted, now=TODAY))["waiting"].raw_event == notice("waiting")
        assert await promoted.store("a", [notice("young"), notice("new")], TODAY + 15 * DAY) == 1
        changed = await standby.fetch_column("SELECT split_part(line, ' ', 1) FROM changes")
        assert sorted(changed) == ["inbox_events", "inbox_payloads", "inbox_unfinished"]


async def test_no_partition_is_dropped_under_a_backup(database, stored):
    await stored.store("a", [notice("x")], TODAY)
    await finish(stored, x="done")
    later = dict.fromkeys(("payloads_before", "ids_before"), TODAY + DAY)
    async with database.own_connection() as backup:
        await maintenance.keep_partitions(backup, database.schema)
        await maintenance.purge(database, **later)
        assert await with_payloads(database) == {"x": True}
        await backup.execute("SELECT pg_advisory_unlock_all()")
    await maintenance.purge(database, **later)
    assert await partitions(database) == []


OLD_ROWS = [
    {"id": name, "number": number, "received_at": number, "provider": "a", "type": "t"}
    | {"subject": name, "due_at": None, "retry_at": 0, "tries": 0, "early": False, "reason": None}
    | fields
    for number, (name, fields) in enumerate(
        {
            "dead": {"state": "dead", "reason": "poison", "tries": 9},
            "done": {"state": "done"},
            "ignored": {"state": "ignored", "reason": "not_ours", "tries": 2},
            "early": {"state": "done", "early": True},
            "waiting": {"state": "waiting", "due_at": 5, "retry_at": 5, "tries": 1},
            "canceled": {"state": "canceled", "reason": "too_early", "tries": 9},
        }.items(),
        start=1,
    )
]


async def migrated_from_one_table(database):
    earlier = {number: script for number, script in migrations().items() if number < 50}
    with patch("infra.postgres.migrations.migrations", lambda: earlier):
        await migrate(database)
    async with database.own_connection() as connection:
        await connection.execute(
            "INSERT INTO inbox OVERRIDING SYSTEM VALUE"
            " SELECT * FROM json_populate_recordset(NULL::inbox, %s)",
            [orjson.dumps(OLD_ROWS).decode()],
        )
        await connection.execute("INSERT INTO inbox_payloads SELECT number, '{}' FROM inbox")
    await migrate(database)


async def copied_from_a_home_with_one_table(database):
    await migrate(database)
    lines = [f"inbox row {orjson.dumps(OLD_ROWS[0] | {'number': n}).decode()}" for n in (2, 7)]
    later = ['inbox gone {"number": 7}']
    for row in OLD_ROWS:
        payload = orjson.dumps({"number": row["number"], "payload": "\\x7b7d"}).decode()
        later += f"inbox row {orjson.dumps(row).decode()}", f"inbox_payloads row {payload}"
    async with database.own_connection() as connection:
        tables = await set_triggers(connection, database.schema, at_home=False)
        for each in (lines, later):
            await apply_lines(connection, tables, each)


@pytest.mark.parametrize("fill", [migrated_from_one_table, copied_from_a_home_with_one_table])
async def test_an_earlier_release_s_webhooks_go_on_and_expire_on_time(postgres, fill, monkeypatch):
    monkeypatch.setattr(maintenance, "_PURGE_BATCH", 1)
    database = Database(postgres, f"s{uuid.uuid4().hex[:12]}")
    await fill(database)
    async with database:
        inbox = PostgresInbox(database)
        assert (
            await database.fetch_column("SELECT to_json(inbox) FROM inbox ORDER BY number")
            == OLD_ROWS
        )
        assert await inbox.store("a", [notice("done")], TODAY) == 0
        assert (await due(inbox))["waiting"].raw_event.payload == b"{}"
        assert await inbox.last_before_sharding() == 6

        await maintenance.purge(database, payloads_before=6, ids_before=0)

        kept = [name for name, has_one in (await with_payloads(database)).items() if has_one]
        assert sorted(kept) == ["canceled", "dead", "waiting"]
