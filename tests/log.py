"""Changes the stored log as a superuser could, in the terms of the view `events`."""

from infra.event_store.packing import PACKED_COLUMNS, pack
from infra.event_store.rows import COLUMNS, Row

_EVENTS = f"SELECT term, {COLUMNS} FROM events"


def insert_events(connection, events):
    """Each is a term and a row. The fence checks them, unless triggers are off."""
    with connection.cursor().copy(
        f"COPY event_log ({','.join(PACKED_COLUMNS)}) FROM STDIN"
    ) as copy:
        for term, row in events:
            copy.write_row(pack(row, term, None))


def tamper(connection, statement, values=None):
    """Runs it on a table that hides the view, and stores what it changed, with keys to match."""
    with connection.transaction():
        connection.execute("SET LOCAL session_replication_role = replica")
        connection.execute("CREATE TEMP TABLE events AS TABLE events")
        before = set(connection.execute(_EVENTS))
        count = connection.execute(statement, values or None).rowcount
        after = set(connection.execute(_EVENTS))
        connection.execute("DROP TABLE pg_temp.events")
        for table in ("event_log", "event_keys"):
            gone = [position for _, position, *_ in before - after]
            connection.execute(f"DELETE FROM {table} WHERE position = ANY(%s)", [gone])
        insert_events(connection, [(term, Row(*row)) for term, *row in after - before])
        connection.execute(
            "INSERT INTO event_keys SELECT position, stream_key(stream, version),"
            " nullif(claim_key, '') FROM event_log WHERE position = ANY(%s) ON CONFLICT DO NOTHING",
            [[position for _, position, *_ in after - before]],
        )
    return count


def gate_before(topic, lock):
    """The body of a row trigger on `event_log` that waits at an advisory lock, and then fails."""
    return (
        f"RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN IF EXISTS ("
        f" SELECT FROM events WHERE position = NEW.position AND topic = '{topic}'"
        f") THEN PERFORM pg_advisory_xact_lock({lock}); RAISE 'killed'; END IF; RETURN NULL; END $$"
    )
