"""The list of a region's serving processes, in the first shard. A reload is asked for through it.

No safety rests on the list: a process that it misses is stopped by the shards' own count.
"""

import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psycopg
from psycopg import AsyncConnection
from psycopg.rows import args_row
from psycopg.types.json import Jsonb

from infra.postgres.database import WITHOUT_WAITING_FOR_DISK, Database, bounded
from orchestration.ports import UnavailableError

SILENT_SECONDS = 10

# A killed process has no connection, and a frozen one does. So does one on a machine that is gone.
_EXISTS = """
seen_at > now() - interval '10 minutes' AND id IN (SELECT application_name FROM pg_stat_activity)
"""
_ANSWERS = f"seen_at > now() - interval '{SILENT_SECONDS} seconds'"
_LISTED = f"""
SELECT id, host, pid, folder, {_ANSWERS}, asked > answered, refusal, shards, settings, digests
FROM serving_processes WHERE {_EXISTS} ORDER BY host, pid
"""
_PUBLISH = f"""
WITH long_gone AS (
    DELETE FROM serving_processes WHERE id IN (
        SELECT id FROM serving_processes WHERE seen_at < now() - interval '1 hour' AND id <> %(id)s
        FOR UPDATE SKIP LOCKED
    )
)
INSERT INTO serving_processes
SELECT %(id)s, now(), %(answered)s, %(answered)s, %(shards)s, %(host)s, %(pid)s, %(folder)s,
       %(settings)s, %(digests)s, %(refusal)s
FROM {WITHOUT_WAITING_FOR_DISK}
ON CONFLICT (id) DO UPDATE SET seen_at = now(), answered = excluded.answered,
    asked = greatest(serving_processes.asked, excluded.asked), shards = excluded.shards,
    settings = excluded.settings, digests = excluded.digests, refusal = excluded.refusal
"""
_BEAT = f"""
UPDATE serving_processes AS own SET seen_at = now()
FROM shard_identity, {WITHOUT_WAITING_FOR_DISK} WHERE id = %s
RETURNING asked, shard_identity.shards,
          (SELECT coalesce(max(shards), 0) FROM serving_processes WHERE {_ANSWERS})
"""


class Served(NamedTuple):
    """The settings that a process serves."""

    shards: int
    settings: str
    """As TOML, which says where secrets are and never contains one."""
    digests: dict[str, str]
    """A keyed digest of each file that a provider's settings name."""


class ServingProcess(NamedTuple):
    id: str
    host: str
    pid: int
    folder: str
    answers: bool
    is_reloading: bool
    refusal: str | None
    """Why its last reload changed nothing."""
    shards: int
    settings: str
    digests: dict[str, str]

    @property
    def name(self) -> str:
        return f"process {self.pid} on {self.host}"

    def reads_from(self, folder: Path) -> bool:
        return (self.host, self.folder) == (socket.gethostname(), str(folder.resolve()))


class Beat(NamedTuple):
    asked: int
    """How many reloads this process has been asked for."""
    registered_shards: int
    most_shards: int
    """The most that any process has."""


async def listed_in(connection: AsyncConnection) -> list[ServingProcess]:
    try:
        cursor = await connection.cursor(row_factory=args_row(ServingProcess)).execute(_LISTED)
    except psycopg.errors.UndefinedTable:
        # The doctor migrates nothing.
        return []
    return await cursor.fetchall()


async def listed(house: Database) -> list[ServingProcess]:
    return await house.query(listed_in)


async def ask_to_reload(house: Database) -> None:
    await house.run(
        f"UPDATE serving_processes SET asked = asked + 1 FROM {WITHOUT_WAITING_FOR_DISK}"
    )


async def note_refusal(house: Database, folder: Path, why: str) -> None:
    """For settings that could not even be put in the file of this folder's processes."""
    await house.run(
        "UPDATE serving_processes SET refusal = %(why)s"
        " WHERE host = %(host)s AND folder = %(folder)s AND refusal IS DISTINCT FROM %(why)s",
        {"why": why, "host": socket.gethostname(), "folder": str(folder.resolve())},
    )


class Listing:
    """This process's row. It counts for as long as the connection that keeps it is open."""

    def __init__(self, house: Database, folder: Path) -> None:
        self._house = house
        self._id = f"counterfoil-serve-{secrets.token_hex(8)}"
        self._place = {"host": socket.gethostname(), "pid": os.getpid()}
        self._place["folder"] = str(folder.resolve())
        self._connection: AsyncConnection | None = None
        self._published: object = None

    async def beat(self, served: Served, answered: int, refusal: str | None) -> Beat:
        if self._connection is None or self._connection.closed:
            self._connection, self._published = await self._house.connect(self._id), None
        with bounded(self._connection):
            if self._published != (news := (served, answered, refusal)):
                row = served._asdict() | self._place | {"digests": Jsonb(served.digests)}
                row |= {"id": self._id, "answered": answered, "refusal": refusal}
                await self._connection.execute(_PUBLISH, row)
                self._published = news
            found = await (await self._connection.execute(_BEAT, [self._id])).fetchone()
        if found is None:
            self._published = None
            raise UnavailableError("This process was taken off the list.")
        return Beat(*found)

    async def leave(self) -> None:
        if connection := self._connection:
            with suppress(UnavailableError, psycopg.Error), bounded(connection, 1.0):
                await connection.execute(
                    f"DELETE FROM serving_processes USING {WITHOUT_WAITING_FOR_DISK} WHERE id = %s",
                    [self._id],
                )
            await connection.close()
