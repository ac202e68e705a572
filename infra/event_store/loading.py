"""Loads streams for a writer: each one's snapshot, and the events after it."""

from collections.abc import Collection

from eventsourcing.persistence import StoredEvent
from psycopg import AsyncConnection

from infra.event_store.packing import unpack_body
from infra.event_store.store import Loaded

# Ids hold no spaces, and one string is much cheaper to send than an array.
# A snapshot comes in an event's columns, with no sample and a body that is its state.
_LOAD = """
WITH wanted AS (
    SELECT name, snapshot.* FROM string_to_table(%s, ' ') AS name
    LEFT JOIN LATERAL (SELECT * FROM snapshots WHERE stream = name LIMIT 1) AS snapshot ON true
    {}
), streams AS (SELECT array_agg(name) AS names, array_agg(version) AS versions FROM wanted)
SELECT version, stream, recorded_at, sample, topic, body FROM streams, stream_rows(names, versions)
UNION ALL
SELECT version, stream, NULL, NULL, topic, state FROM wanted WHERE stream IS NOT NULL
ORDER BY version
"""
_ALWAYS = _LOAD.format("")
_IF_CURRENT = _LOAD.format("WHERE EXISTS (SELECT FROM shard WHERE term = %s AND position >= %s)")
_SAMPLES = "SELECT number, topic, content FROM event_samples WHERE number = ANY(%s)"


class StreamLoader:
    """Keeps the samples that it has met, since each is larger than the events that use it."""

    def __init__(self) -> None:
        self._samples: dict[int, tuple[str, bytes | None]] = {0: ("", None)}

    async def load(
        self, connection: AsyncConnection, streams: Collection[str], *term_and_position: int
    ) -> Loaded:
        """Given a term and a position, it finds nothing in a database that does not have them."""
        cursor, samples = connection.cursor(binary=True), self._samples
        query = _IF_CURRENT if term_and_position else _ALWAYS
        await cursor.execute(query, [" ".join(streams), *term_and_position], prepare=True)
        rows = await cursor.fetchall()
        if new := {row[3] for row in rows}.difference(samples, [None]):
            await cursor.execute(_SAMPLES, [list(new)])
            samples.update((row[0], row[1:]) for row in await cursor.fetchall())
        loaded = Loaded([], [])
        for version, stream, at, number, topic, body in rows:
            if number is None:
                loaded.snapshots.append(StoredEvent(stream, version, topic, body))
            else:
                its_topic, sample = samples.get(number, ("", b""))
                state = unpack_body(body, stream, at, sample)[2]
                loaded.events.append(StoredEvent(stream, version, topic or its_topic, state))
        return loaded
