"""The step between migrations 0070 and 0071, which copies the table `events` into `event_log`."""

import sys
import time
from itertools import groupby
from operator import itemgetter

from psycopg import AsyncConnection, errors

from domain.core.ids import book_of
from infra.event_store.appending import Appender
from infra.event_store.rows import COLUMNS, make_row

_STEP = 1_000
_BEFORE_ANY_POSITION = -(2**63)
_PROGRESS_SECONDS = 5.0
_NEXT = f"SELECT term, {COLUMNS} FROM events WHERE position > %s ORDER BY position LIMIT %s"


class ConversionError(Exception):
    pass


async def _require_no_dependents(connection: AsyncConnection) -> None:
    """Migration 0071 would find them too, but only once the whole log has been copied."""
    try:
        async with connection.transaction(force_rollback=True):
            await connection.execute("DROP TABLE events")
    except errors.DependentObjectsStillExist as error:
        dependents = "; ".join((error.diag.message_detail or "").splitlines())
        raise ConversionError(
            f"{dependents}. Drop these, start again, and then make them anew."
        ) from None


async def compact_log(connection: AsyncConnection, schema: str) -> None:
    """Hashes are copied and not checked, so a log that was damaged still fails its audit."""
    await _require_no_dependents(connection)
    cursor = connection.cursor(binary=True)
    ((end,),) = await (await cursor.execute("SELECT max(position) FROM events")).fetchall()
    appender, after = Appender(connection, 0), _BEFORE_ANY_POSITION
    told_at = began_at = time.monotonic()
    while found := await (await cursor.execute(_NEXT, [after, _STEP])).fetchall():
        for term, same in groupby(found, itemgetter(0)):
            for row in await appender.append(term, (make_row(values[1:]) for values in same)):
                # The book is no longer stored, so copying this event would hide the damage.
                if row.book != book_of(row.stream):
                    raise ConversionError(
                        f"event {row.sequence} of {row.book} is misfiled. Run `counterfoil audit "
                        "verify` with the release that wrote it, and restore a backup."
                    )
        after = found[-1][1]
        if time.monotonic() - told_at >= _PROGRESS_SECONDS:
            told_at = time.monotonic()
            print(f"Converting the log in {schema}: {after:,} of {end:,} events", file=sys.stderr)
    if told_at > began_at:
        print(f"Indexing the log in {schema}", file=sys.stderr)
