"""Records in the database which secrets are in use, and which processes have loaded them."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any, NamedTuple

import orjson
from psycopg import AsyncConnection

from domain.merchants.endpoints import EndpointAdded
from domain.payments.attempt import AttemptChallenged
from infra.postgres.database import Database
from infra.regions.tables import set_triggers
from infra.security.keyring import Keyring, KeyringSealer, challenge_sealer, endpoint_sealer
from infra.settings.base import SettingsError
from infra.settings.installation import Installation
from orchestration.ports import UnavailableError

POLL_SECONDS = 2.0
GONE_AFTER_SECONDS = 10.0

_SAMPLES = 20


class WrongSecretError(SettingsError):
    """The installation's secret is not the one that its data was sealed under."""

    CURE = (
        "Put back the one from a backup or another machine. To change it, use `counterfoil secret "
        "rotate`; if it is lost for good, `counterfoil secret accept-loss`."
    )

    def __init__(self, installation: Installation, how: str) -> None:
        self.cause = f"The installation's secret, in {installation.secret_place}, {how}."
        super().__init__(f"{self.cause} {self.CURE}")


class SecretsOfProcess(NamedTuple):
    """A running process, with the ids of the secrets that it has loaded."""

    process: str
    ids: list[str]
    current: str


async def _rows(connection: AsyncConnection, query: str, *values: object) -> list[Any]:
    return await (await connection.execute(query, values or None)).fetchall()


async def _if_there(
    connection: AsyncConnection, table: str, query: str, *values: object
) -> list[Any]:
    """The table may be missing, because the doctor and backups do not migrate the database."""
    ((exists,),) = await _rows(connection, "SELECT to_regclass(%s) IS NOT NULL", table)
    return await _rows(connection, query, *values) if exists else []


async def used_ids(house: AsyncConnection) -> list[str]:
    rows = await _if_there(house, "secret_keys", "SELECT id FROM secret_keys ORDER BY number")
    return [each for (each,) in rows]


def _require_ids(installation: Installation, used: Sequence[str]) -> None:
    keyring = installation.keyring
    if used[0] != keyring.first:
        how = f"has changed: its id is {keyring.first}, and the data was sealed under {used[0]}"
        raise WrongSecretError(installation, how)
    if missing := [each for each in used if each not in keyring.ids]:
        raise WrongSecretError(installation, f"lacks {', '.join(missing)}, which a rotation added")


async def _require_that_it_opens(
    installation: Installation, shards: Sequence[AsyncConnection]
) -> None:
    """Test the secret by unsealing samples, for data from a release that recorded no id."""
    tried = False
    for shard in shards:
        async for sealer, sealed in _sealed_values(shard, installation.keyring):
            tried = True
            with suppress(ValueError):
                sealer.unseal(sealed)
                return
    if tried:
        raise WrongSecretError(installation, "has changed: it opens nothing that was sealed before")


async def _sealed_values(
    shard: AsyncConnection, keyring: Keyring
) -> AsyncIterator[tuple[KeyringSealer, str]]:
    for table, column, purpose in (
        ("beneficiaries", "sealed", "beneficiaries"),
        ("fraud_checks", "details", "shopper details"),
    ):
        query = f"SELECT {column} FROM {table} WHERE {column} IS NOT NULL LIMIT {_SAMPLES}"
        for (sealed,) in await _if_there(shard, table, query):
            yield KeyringSealer(keyring, purpose), sealed
    # Last, since it may have to read the whole log.
    for topic, state in await _if_there(
        shard,
        "events",
        "SELECT topic, state FROM events WHERE topic = %s"
        " OR topic = %s AND position('\"next_action\":'::bytea IN state) > 0 LIMIT %s",
        *(EndpointAdded.topic, AttemptChallenged.topic, _SAMPLES),
    ):
        event = orjson.loads(state)
        if topic == EndpointAdded.topic:
            yield endpoint_sealer(keyring), event["terms"]["sealed_url"]
        elif sealed := event["answer"].get("next_action"):
            yield challenge_sealer(keyring), sealed


async def check_secret(installation: Installation, shards: Sequence[AsyncConnection]) -> list[str]:
    """Refuses a secret that is not the data's, and writes nothing. Returns the ids on record."""
    if used := await used_ids(shards[0]):
        _require_ids(installation, used)
    else:
        await _require_that_it_opens(installation, shards)
    return used


async def recognize_secret(installation: Installation, databases: Sequence[Database]) -> None:
    """Refuses a secret that is not the data's, and records it if none is on record."""
    present = [each for each in databases if not each.is_absent]
    if databases[0].is_absent:
        await _recognize_by_copies(installation, present)
        return
    async with AsyncExitStack() as stack:
        shards = [await stack.enter_async_context(each.pooled(None)) for each in present]
        used = await check_secret(installation, shards)
    # Another process may have recorded its own secret meanwhile.
    if not used and (used := await take_into_use(databases[0], [installation.keyring.first])):
        _require_ids(installation, used)
    installation.keyring.used = used


async def _recognize_by_copies(installation: Installation, shards: Sequence[Database]) -> None:
    copies = [used for each in shards if (used := await each.query(used_ids))]
    if not copies:
        raise UnavailableError("The first shard is down, and no other knows the secret's id yet.")
    for used in copies:
        _require_ids(installation, used)
    installation.keyring.used = max(copies, key=len)


async def keep_copy_of_ids(keyring: Keyring, database: Database) -> None:
    """Keeps the first shard's list in another shard, for a start while the first is down."""
    copied = await database.query(used_ids)
    while True:
        if keyring.used and list(keyring.used) != copied:
            copied = await take_into_use(database, keyring.used, afresh=True)
        await asyncio.sleep(POLL_SECONDS / 2)


async def take_into_use(house: Database, ids: Sequence[str], *, afresh: bool = False) -> list[str]:
    """Record the ids as in use, and return all. A standby or an empty ledger records nothing."""
    async with house.pooled(None) as connection, connection.transaction():
        ((role, position),) = await _rows(connection, "SELECT role, position FROM shard")
        if position and role in ("alone", "home"):
            await connection.execute("LOCK secret_keys IN SHARE ROW EXCLUSIVE MODE")
            if role == "home":
                # Just after an upgrade, this table has no replication trigger yet.
                await set_triggers(connection, house.schema, at_home=True)
            if afresh:
                await connection.execute("DELETE FROM secret_keys")
            for number, each in enumerate(ids):
                await connection.execute(
                    "INSERT INTO secret_keys VALUES (%s, %s) ON CONFLICT DO NOTHING", [number, each]
                )
        return await used_ids(connection)


async def holders(house: Database) -> list[SecretsOfProcess]:
    rows = await house.query(
        _rows,
        "SELECT process, ids, current_id FROM secret_holders"
        " WHERE seen_at > now() - %s * interval '1 second' ORDER BY process",
        GONE_AFTER_SECONDS,
    )
    return list(map(SecretsOfProcess._make, rows))


async def follow_rotations(keyring: Keyring, house: Database) -> None:
    """Switch to a new secret once it is in use, and report which secrets this process has."""
    process = f"{socket.gethostname()}:{os.getpid()}"
    while True:
        with suppress(UnavailableError):
            async with house.pooled() as connection:
                keyring.used = await used_ids(connection) or keyring.used
                await connection.execute(
                    "WITH gone AS (DELETE FROM secret_holders"
                    " WHERE seen_at < now() - interval '1 hour' AND process <> %(process)s)"
                    " INSERT INTO secret_holders VALUES (%(process)s, %(ids)s, %(current)s, now())"
                    " ON CONFLICT (process) DO UPDATE"
                    " SET ids = excluded.ids, current_id = excluded.current_id, seen_at = now()",
                    {"process": process, "ids": keyring.ids, "current": keyring.current},
                )
        await asyncio.sleep(POLL_SECONDS)
