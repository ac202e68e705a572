"""Whatever a superuser changes, `audit verify` finds it, and says where."""

import pytest

from domain.ledger.journal import BookBalance, balance_id
from finance.audit import temporary_replay
from finance.audit.records import last_verification
from finance.audit.shard import verify_shards
from infra.event_store.mapper import encode
from infra.event_store.rows import Row
from tests.finance.audit.support import first_bad, kinds

EDITS = {
    "position": "position + 1000000",
    "sequence": "sequence + 1000",
    "epoch": "epoch + 1",
    "recorded_at": "recorded_at + 1",
    "stream": "stream || 'x'",
    "version": "version + 1000",
    "topic": "'payment.parked.v1'",
    "actor": "'somebody'",
    "ends_commit": "NOT ends_commit",
    "claim": "coalesce(claim, '') || 'x'",
    "state": r"state || '\xff'::bytea",
    "hash": "sha256(hash)",
    "term": "term + 1000",
}


async def test_sound_books_pass_and_the_verdict_is_kept(history, database):
    result = await verify_shards([database])
    assert result == (history.events, [])
    async with database.own_connection() as connection:
        assert (await last_verification(connection)).result == result


def test_every_column_of_an_event_is_tried(su):
    columns = su(
        "SELECT attname FROM pg_attribute WHERE attrelid = 'events'::regclass AND attnum > 0"
    )
    assert {name for (name,) in columns} == {*EDITS, "book"} == {*Row._fields, "term"}
    columns = su(
        "SELECT attname FROM pg_attribute WHERE attrelid = 'event_log'::regclass AND attnum > 0"
    )
    assert {name for (name,) in columns} <= EDITS.keys() | {"sample", "claim_key", "body"}


@pytest.mark.parametrize("column", EDITS)
async def test_an_edited_event_is_named(history, database, su, column):
    for sequence in (1, su.first_entry(history.shop)):
        edit = f"UPDATE events SET {column} = {EDITS[column]} WHERE book = %s AND sequence = %s"
        su(edit, history.shop, sequence)
        result = await verify_shards([database])
        assert first_bad(result) == (history.shop, sequence), result
        su.restore()


async def test_an_event_moved_to_another_book_is_named_in_both(history, database, su):
    su("DELETE FROM events WHERE book = %s AND sequence > 4", history.other)
    move = "UPDATE events SET stream = replace(stream, %s, %s) WHERE book = %s AND sequence = 5"
    su(move, history.shop[4:], history.other[4:], history.shop)
    problems = {p.book: p for p in (await verify_shards([database])).problems}
    assert problems.keys() == {history.shop, history.other, None}
    assert (problems[history.shop].sequence, problems[None].kind) == (5, "broken_feed")


PACKED = "position = (SELECT max(position) FROM event_log WHERE sample > 0 AND claim_key > '')"


@pytest.mark.parametrize(
    ("statement", "kind"),
    [
        (f"UPDATE event_log SET body = set_byte(body, 0, 255) WHERE {PACKED}", "broken_hash"),
        (f"UPDATE event_log SET body = body || 'x' WHERE {PACKED}", "broken_hash"),
        (f"UPDATE event_log SET sample = 0 WHERE {PACKED}", "broken_hash"),
        ("UPDATE event_log SET sample = 99999 WHERE position = 1", "broken_hash"),
        (f"UPDATE event_log SET claim_key = '' WHERE {PACKED}", "wrong_key"),
        (
            f"UPDATE event_keys SET claim_key = NULL WHERE {PACKED};"
            f"UPDATE event_log SET claim_key = '' WHERE {PACKED}",
            "wrong_key",
        ),
        (f"UPDATE event_keys SET claim_key = 'x' WHERE {PACKED}", "wrong_key"),
        (f"UPDATE event_keys SET position = 1 WHERE {PACKED}", "wrong_key"),
        (f"UPDATE event_keys SET stream_key = gen_random_uuid() WHERE {PACKED}", "wrong_key"),
        ("DELETE FROM event_keys WHERE position = 1", "wrong_key"),
        ("INSERT INTO event_keys VALUES (1, gen_random_uuid(), 'x')", "wrong_key"),
        ("INSERT INTO event_keys VALUES (99999, gen_random_uuid(), 'x')", "wrong_key"),
        ("UPDATE event_samples SET topic = 'payment.parked.v1'", "broken_hash"),
        ("DELETE FROM event_samples", "broken_hash"),
        ("UPDATE event_samples SET checksum = ''", "wrong_sample"),
        (
            "UPDATE event_samples SET content = set_byte(content, 0, 1)"
            " WHERE number NOT IN (SELECT sample FROM event_log)",
            "wrong_sample",
        ),
    ],
)
async def test_what_stores_and_finds_the_events_is_checked(database, su, statement, kind):
    assert su(statement)
    assert kinds(await verify_shards([database]))[0] == kind


async def test_a_removed_event_is_named_wherever_it_stood(history, database, su):
    last = su.one("SELECT sequence FROM books WHERE book = %s", history.shop)
    for sequence in (1, 7, last):
        su("DELETE FROM events WHERE book = %s AND sequence = %s", history.shop, sequence)
        result = await verify_shards([database])
        assert (first_bad(result), result.events) == (
            (history.shop, sequence),
            history.events - 1,
        )
        su.restore()


@pytest.mark.parametrize("columns", [["position"], ["sequence"], ["position", "sequence"]])
async def test_of_two_swapped_events_the_first_is_named(history, database, su, columns):
    for column in columns:
        pair = "WHERE book = %s AND abs(sequence) IN (5, 6)"
        total = su.one(f"SELECT sum({column}) FROM events {pair}", history.shop)
        su(f"UPDATE events SET {column} = {column} - %s {pair}", total, history.shop)
        su(f"UPDATE events SET {column} = -{column} {pair}", history.shop)
    assert first_bad(await verify_shards([database])) == (history.shop, 5)


async def test_each_damaged_book_is_named_once_and_the_earliest_damage_first(history, database, su):
    su("UPDATE events SET actor = 'x' WHERE book = %s AND sequence > 20", history.shop)
    su("UPDATE events SET actor = 'x' WHERE book = %s AND sequence > 1", history.other)
    problems = (await verify_shards([database])).problems
    assert [(p.book, p.sequence) for p in problems] == [(history.other, 2), (history.shop, 21)]


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ('"USD",10000', '"USD",10001', "unbalanced_entry"),
        ('"USD",10000', '"USD",10000.5', "unreadable_event"),
        ('"kind":"capture"', '"kind":"other"', "misfiled_event"),
    ],
)
async def test_valid_hashes_do_not_excuse_an_entry(history, database, su, old, new, kind):
    sequence = su.first_entry(history.shop)
    su.replace(history.shop, sequence, old, new)
    su.rehash(history.shop)
    result = await verify_shards([database])
    assert (kinds(result), first_bad(result)) == ([kind], (history.shop, sequence))


async def test_events_that_make_no_sense_are_a_problem_and_not_a_crash(history, database, su):
    routed = su.one(
        "SELECT min(sequence) FROM events WHERE book = %s AND topic = 'payment.routed.v1'",
        history.shop,
    )
    su.replace(history.shop, routed, '"attempt_id":"pay_', '"attempt_id":"zzz_')
    su.rehash(history.shop)
    assert kinds(await verify_shards([database])) == ["unreplayable_log"]


async def test_a_journal_that_disagrees_with_its_payments_is_found(history, database, su):
    sequence = su.first_entry(history.shop)
    su.replace(history.shop, sequence, "merchant_pending", "merchant_available")
    su.rehash(history.shop)
    assert "pending_differs" in kinds(await verify_shards([database]))


@pytest.mark.parametrize(
    ("statement", "kind"),
    [
        ("UPDATE books SET hash = sha256(hash) WHERE book = 'house'", "wrong_head"),
        ("UPDATE books SET epoch = 2 WHERE book = 'house'", "wrong_head"),
        ("UPDATE books SET recorded_at = 0 WHERE book = 'house'", "wrong_head"),
        ("UPDATE books SET sequence = sequence + 1 WHERE book = 'house'", "truncated_book"),
        ("DELETE FROM books WHERE book = 'house'", "wrong_head"),
        ("UPDATE shard SET position = 9000000000000000000", "broken_feed"),
        ("UPDATE shard SET position = position - 1", "broken_feed"),
        ("DELETE FROM shard", "broken_feed"),
        ("TRUNCATE events, books; UPDATE shard SET position = 0", "broken_feed"),
        ("UPDATE events SET position = -5 WHERE position = 1", "broken_feed"),
        ("UPDATE checkpoint SET position = position + 1", "broken_feed"),
        ("UPDATE checkpoint SET position = 1", "read_model_differs"),
        ("UPDATE checkpoint SET position = 2", "read_model_differs"),
        ("DELETE FROM checkpoint", "read_model_differs"),
    ],
)
async def test_the_tables_around_the_events_are_checked(database, su, statement, kind):
    su(statement)
    assert kinds(await verify_shards([database]))[0] == kind


@pytest.mark.parametrize(
    ("statement", "undo", "kind"),
    [
        ("event_log DISABLE TRIGGER fence", "event_log ENABLE TRIGGER fence", "guard_removed"),
        ("event_log_1 DISABLE TRIGGER fence", "event_log_1 ENABLE TRIGGER fence", "guard_removed"),
        (
            "event_keys ENABLE REPLICA TRIGGER append_only",
            "event_keys ENABLE TRIGGER append_only",
            "guard_removed",
        ),
        (
            "one_event_per_claim RENAME TO gone",
            "gone RENAME TO one_event_per_claim",
            "guard_removed",
        ),
        ("events RENAME TO gone", "gone RENAME TO events", "unreadable_tables"),
        ("event_log RENAME hash TO gone", "event_log RENAME gone TO hash", "unreadable_tables"),
        (
            "migrations RENAME number TO gone",
            "migrations RENAME gone TO number",
            "unreadable_tables",
        ),
        ("payments RENAME TO gone", "gone RENAME TO payments", "read_model_differs"),
        ("entries RENAME book TO gone", "entries RENAME gone TO book", "read_model_differs"),
        ("checkpoint RENAME TO gone", "gone RENAME TO checkpoint", "read_model_differs"),
        (
            "event_log ALTER hash DROP NOT NULL;"
            "UPDATE event_log SET hash = NULL WHERE position = 2",
            "event_log ALTER hash DROP NOT NULL; UPDATE event_log SET hash = '' WHERE hash IS NULL;"
            "ALTER TABLE event_log ALTER hash SET NOT NULL",
            "broken_hash",
        ),
    ],
)
def test_a_changed_schema_is_a_problem_and_not_a_crash(cli, su, statement, undo, kind):
    su(f"ALTER TABLE {statement}")
    try:
        (problem,) = cli("audit", "verify", "--json", status=1)["problems"]
        assert problem["kind"] == kind
    finally:
        su(f"ALTER TABLE {undo}")


async def test_a_row_lost_from_any_read_model_is_found(database, su, monkeypatch):
    monkeypatch.setattr(temporary_replay, "_SLICE_ROWS", 4)
    filled = {name for name, rows in su.contents().items() if rows} - {"checkpoint"}
    assert {"stored_payments", "api_keys", "disputes", "settlement_lines"} <= filled
    # A payment's row may stand for its first attempt too.
    assert su(
        "DELETE FROM stored_payments WHERE ctid = (SELECT max(ctid) FROM stored_payments"
        " WHERE provider IS NULL)"
    )
    for table in filled - {"stored_payments"}:
        su(f"DELETE FROM {table} WHERE ctid = (SELECT max(ctid) FROM {table})")
    problems = (await verify_shards([database])).problems
    assert {problem.table for problem in problems} == {x.removeprefix("stored_") for x in filled}
    assert all(" in 1 of its rows" in problem.detail for problem in problems)


async def test_changed_and_added_rows_are_shown(history, database, su, monkeypatch):
    monkeypatch.setattr(temporary_replay, "_SLICE_ROWS", 3)
    su("UPDATE stored_attempts SET amount = amount + 1")
    su("INSERT INTO account_totals VALUES ('zzz', 'bank', 'USD', 5), ('', 'bank', 'USD', 5)")
    su("UPDATE api_keys SET role = 'admin' WHERE book = %s", history.shop)
    details = {p.table: p.detail for p in (await verify_shards([database])).problems}
    assert details.keys() == {"attempts", "account_totals", "api_keys"}
    assert (
        f" in {su.one('SELECT count(*) FROM stored_attempts')} of its rows" in details["attempts"]
    )
    assert "2 of its rows ( bank USD is only in the live table)" in details["account_totals"]
    assert 'role is "admin", not "merchant"' in details["api_keys"]


async def test_a_snapshot_must_be_what_the_log_gives(history, database, su):
    stream = balance_id(history.shop)
    totals = su(
        "SELECT account, currency, amount FROM account_totals WHERE book = %s", history.shop
    )
    snapshot = BookBalance({(a, c): int(amount) for a, c, amount in totals}).snapshot()
    version = su.one("SELECT max(version) FROM events WHERE stream = %s", stream)
    su(
        "INSERT INTO snapshots VALUES (%s, %s, %s, %s)",
        stream,
        version,
        snapshot.topic,
        encode(snapshot),
    )
    assert (await verify_shards([database])).ok
    su("UPDATE snapshots SET version = version - 1")
    su("INSERT INTO snapshots VALUES (%s, 1, 'x', '')", history.shop)
    assert kinds(await verify_shards([database])) == ["wrong_snapshot"] * 2


def test_the_command_exits_with_1_and_names_the_event(history, su, cli):
    su.replace(history.shop, su.first_entry(history.shop), "10000", "90000")
    answer = cli("audit", "verify", "--json", status=1)
    assert (answer["ok"], answer["events"]) == (False, history.events)
    (problem,) = answer["problems"]
    assert f"Event {su.first_entry(history.shop)} of {history.shop} " in problem["detail"]
