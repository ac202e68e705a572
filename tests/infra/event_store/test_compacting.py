"""A log that an earlier release stored is converted whole, or not at all."""

import json
import uuid

import psycopg
import pytest

from infra.event_store import compacting
from infra.event_store.feed import read_feed
from infra.event_store.guards import absent_guards
from infra.event_store.rows import COLUMNS, Row
from infra.postgres import migrations
from infra.postgres.database import Database
from infra.postgres.migrations import MigrationError, migrate
from infra.regions.comparison import digests
from orchestration.ports import UnavailableError
from tests.golden.kept import HERE

EVERYTHING = f"SELECT term, {COLUMNS} FROM events ORDER BY position"
COPY = f"COPY events (term, {COLUMNS}) FROM STDIN"
DIGESTS_OF_0_2_0 = """
SELECT book, recorded_at / 3600000000, count(*), encode(sha256(string_agg(sha256(
    convert_to(ROW(position, sequence, epoch, recorded_at, stream, version, topic, actor,
                   ends_commit, claim)::text, 'UTF8') || state || hash
), '' ORDER BY position)), 'hex')
FROM events GROUP BY 1, 2
"""
ACTORS = ["Ann Archer", 'a "b" \\ c', "", "(x,y)", "tab\t", "Zoë\u00a0Z"]


@pytest.fixture
async def old(postgres, monkeypatch):
    """A database with the tables of 0.2.0, and the log that 0.1.0 wrote, in several terms."""
    database = Database(postgres, f"s{uuid.uuid4().hex[:12]}")
    scripts = {number: text for number, text in migrations.migrations().items() if number < 70}
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "migrations", lambda: scripts)
        await migrate(database)
    monkeypatch.setattr(compacting, "_STEP", 50)
    lines = (HERE / "0.1.0/events.jsonl").read_text(encoding="utf-8").splitlines()
    async with database:
        async with database.own_connection() as connection:
            await connection.execute("SET session_replication_role = replica")
            async with connection.cursor().copy(COPY) as copy:
                for row in map(Row._make, map(json.loads, lines)):
                    row = row._replace(state=row.state.encode(), hash=bytes.fromhex(row.hash))
                    actor = dict(enumerate(ACTORS, 100)).get(row.position, row.actor)
                    await copy.write_row((1 + row.position // 70, *row._replace(actor=actor)))
        yield database


async def test_every_event_is_kept_and_compares_equal_with_a_region_that_is_not_upgraded(
    old, monkeypatch, capsys
):
    monkeypatch.setattr(compacting, "_PROGRESS_SECONDS", 0)
    before, theirs = await old.fetch_all(EVERYTHING), await old.fetch_all(DIGESTS_OF_0_2_0)
    assert await old.query(absent_guards) == {}

    await migrate(old)

    assert await old.fetch_all(EVERYTHING) == before
    assert await old.query(read_feed, 0, len(before)) == [row[1:] for row in before]
    assert sorted(await digests(old, 0, len(before))) == sorted(theirs)
    assert await old.fetch_column("SELECT bool_or(sample > 0) FROM event_log") == [True]
    assert await old.query(absent_guards) == {}
    assert f": 100 of {len(before)} events" in capsys.readouterr().err


async def test_a_process_of_the_earlier_release_cannot_append_afterwards(old):
    await migrate(old)
    async with old.own_connection() as connection:
        with pytest.raises(psycopg.errors.WrongObjectType):
            async with connection.cursor().copy(COPY):
                pass


async def test_a_conversion_that_is_killed_leaves_the_old_log_and_can_be_run_again(
    old, monkeypatch
):
    before, append = await old.fetch_all(EVERYTHING), compacting.Appender.append

    async def append_and_die(appender, term, rows):
        appended = await append(appender, term, rows)
        if term == 2:
            pid = appender._cursor.connection.info.backend_pid
            await old.run("SELECT pg_terminate_backend(%s, 5000)", [pid])
        return appended

    with monkeypatch.context() as patch:
        patch.setattr(compacting.Appender, "append", append_and_die)
        with pytest.raises(UnavailableError):
            await migrate(old)
    assert await old.fetch_column("SELECT to_regclass('event_log')") == [None]
    assert await old.fetch_all(EVERYTHING) == before

    await migrate(old)
    assert await old.fetch_all(EVERYTHING) == before


async def test_damage_that_converting_would_hide_stops_it(old):
    await old.run(
        "ALTER TABLE events DISABLE TRIGGER append_only;"
        "UPDATE events SET book = 'mer_111111111111' WHERE position = 60"
    )
    with pytest.raises(MigrationError, match="of mer_111111111111 is misfiled"):
        await migrate(old)


async def test_a_view_of_the_old_table_is_named_before_anything_is_copied(old, monkeypatch):
    monkeypatch.delattr(compacting.Appender, "append")
    await old.run(f"CREATE VIEW {old.schema}.topics AS SELECT topic FROM events")
    with pytest.raises(MigrationError, match="view topics depends on table events"):
        await migrate(old)


async def test_a_role_that_could_read_the_log_still_can(old):
    role, before = old.schema, await old.fetch_all(EVERYTHING)
    await old.run(
        f"CREATE ROLE {role}; GRANT USAGE ON SCHEMA {old.schema} TO {role};"
        f"GRANT SELECT ON events TO {role}"
    )
    await migrate(old)
    async with old.own_connection() as connection:
        await connection.execute(f"SET ROLE {role}")
        assert await (await connection.execute(EVERYTHING)).fetchall() == before
        query = "SELECT state FROM stream_events(ARRAY(SELECT stream FROM events LIMIT 1))"
        assert await (await connection.execute(query)).fetchall()
