"""The step between migrations 0070 and 0071, which copies the table `events` into `event_log`."""

import sys
import time
from itertools import groupby
from operator import itemgetter

from psycopg import AsyncConnection

from domain.core.ids import book_of
from infra.event_store.appending import Appender
from infra.event_store.rows import COLUMNS, make_row

_STEP = 1_000
_BEFORE_ANY_POSITION = -(2**63)
_PROGRESS_SECONDS = 5.0
_NEXT = f"SELECT term, {COLUMNS} FROM events WHERE position > %s ORDER BY position LIMIT %s"


class MisfiledEventError(Exception):
    pass


async def compact_log(connection: AsyncConnection, schema: str) -> None:
    """Hashes are copied and not checked, so a log that was damaged still fails its audit."""
    cursor = connection.cursor(binary=True)
    ((end,),) = await (await cursor.execute("SELECT max(position) FROM events")).fetchall()
    appender, after = Appender(connection, 0), _BEFORE_ANY_POSITION
    told_at = began_at = time.monotonic()
    while found := await (await cursor.execute(_NEXT, [after, _STEP])).fetchall():
        for term, same in groupby(found, itemgetter(0)):
            for row in await appender.append(term, (make_row(values[1:]) for values in same)):
                # The book is no longer stored, so copying this event would hide the damage.
                if row.book != book_of(row.stream):
                    raise MisfiledEventError(f"event {row.sequence} of {row.book} is misfiled")
        after = found[-1][1]
        if time.monotonic() - told_at >= _PROGRESS_SECONDS:
            told_at = time.monotonic()
            print(f"Converting the log in {schema}: {after:,} of {end:,} events", file=sys.stderr)
    if told_at > began_at:
        print(f"Indexing the log in {schema}", file=sys.stderr)
