"""Adds events to the end of `event_log`, and cuts off an end that has become void."""

from collections import Counter
from collections.abc import Iterable

from psycopg import AsyncConnection
from psycopg.adapt import PyFormat

from infra.event_store.packing import PACKED_COLUMNS, Sample, pack, plain_body
from infra.event_store.rows import Row

# The WHERE clause is always true. Because it is volatile, the server inserts each row as it
# arrives, while the writer decides the next one, instead of buffering 1,000 rows.
_COPY = (
    f"COPY event_log ({', '.join(PACKED_COLUMNS)}) FROM STDIN (FORMAT BINARY) WHERE random() >= 0"
)
_ADD_SAMPLES = """
INSERT INTO event_samples (topic, content, checksum)
SELECT *, sample_checksum(topic, content)
FROM unnest(%s::text[], %s::bytea[]) AS new (topic, content)
RETURNING topic, number, content
"""
# A topic's sample takes in these of its events, so that it comes to hold the usual ones.
_FIRST_SAMPLED = frozenset([1, 16, 256, 4_096])
_SAMPLED_EVERY = 65_536
_SAMPLE_BYTES = 1_024

_CUT = """
WITH cut AS (DELETE FROM event_log WHERE position > %s RETURNING stream, version), keys AS (
    DELETE FROM event_keys
    WHERE stream_key = ANY(ARRAY(SELECT stream_key(stream, version) FROM cut))
), forgotten AS (DELETE FROM snapshots WHERE stream IN (SELECT stream FROM cut))
DELETE FROM books WHERE book IN (SELECT book_of(stream) FROM cut) RETURNING book
"""
_RESTORE_HEADS = """
INSERT INTO books SELECT book, head.* FROM unnest(%s::text[]) AS book, LATERAL (
    SELECT epoch, sequence, recorded_at, hash FROM event_log
    WHERE book_key(stream) = book_key(book) ORDER BY sequence DESC LIMIT 1
) AS head
"""
_SWITCH = """
ALTER TABLE ONLY event_log {0} TRIGGER append_only; ALTER TABLE event_keys {0} TRIGGER append_only
"""


class Appender:
    """Appends on one connection, and makes the samples and partitions that it needs.

    If a transaction around it is rolled back, its samples are gone, and it must not be used again.
    """

    def __init__(self, connection: AsyncConnection, position: int) -> None:
        # COPY picks its dumper by column type, and the default for `bytea` is slow Python code.
        adapters = connection.adapters
        adapters.register_dumper(bytes, adapters.get_dumper(bytes, PyFormat.BINARY))
        self._cursor = connection.cursor(binary=True)
        self._types = [adapters.types.get_oid(name) for name in PACKED_COLUMNS.values()]
        self.position = position
        self._extend_at = 0
        self._counts = Counter[str]()
        self._samples: dict[str, Sample] = {}
        self._new_samples: dict[str, bytes] = {}

    async def append(self, term: int, rows: Iterable[Row]) -> list[Row]:
        """Append with one statement, and return the rows."""
        await self._prepare()
        appended, samples = [], self._samples
        async with self._cursor.copy(_COPY) as copy:
            copy.set_types(self._types)
            for row in rows:
                await copy.write_row(pack(row, term, samples.get(row.topic)))
                appended.append(row)
        self._note(appended)
        return appended

    async def _prepare(self) -> None:
        """This is left until the next append, so that nothing can fail after a commit."""
        if self.position >= self._extend_at:
            await self._cursor.execute("SELECT extend_log(%s)", [self.position])
            ((self._extend_at,),) = await self._cursor.fetchall()
        if new := self._new_samples:
            await self._cursor.execute(_ADD_SAMPLES, [list(new), list(new.values())])
            for topic, number, content in await self._cursor.fetchall():
                self._samples[topic] = Sample(number, content)
            new.clear()

    def _note(self, rows: list[Row]) -> None:
        """Only events that were accepted are sampled, so a refused one leaves no trace."""
        counts = self._counts
        for row in rows:
            count = counts[row.topic] = counts[row.topic] + 1
            if count in _FIRST_SAMPLED or not count % _SAMPLED_EVERY:
                last = self._samples.get(row.topic, Sample(0, b"")).content
                content = self._new_samples.get(row.topic, last) + plain_body(row)[:_SAMPLE_BYTES]
                self._new_samples[row.topic] = content[-_SAMPLE_BYTES:]
        if rows:
            self.position = rows[-1].position


async def cut_log(connection: AsyncConnection, after: int) -> list[str]:
    """Delete the events past a position, in the caller's transaction. Returns their books.

    The caller has copied them elsewhere, and moves the shard's position back.
    """
    await connection.execute(_SWITCH.format("DISABLE"))
    books = [book for (book,) in await (await connection.execute(_CUT, [after])).fetchall()]
    await connection.execute(_SWITCH.format("ENABLE"))
    await connection.execute(_RESTORE_HEADS, [books])
    return books
