"""Checks each shard's PostgreSQL: that commits are durable, and that the log is protected."""

import asyncio
from collections.abc import Awaitable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack
from pathlib import Path
from threading import Thread
from typing import Any

from psycopg import AsyncConnection, errors

from domain.core.values import MILLISECOND, MINUTE, SECOND, Instant, rfc3339
from infra.clock import system_clock
from infra.event_store.guards import absent_guards
from infra.event_store.high_water import shortfall
from infra.postgres.backups.confirmations import FOR_PAYOUTS, TO_CONFIRM, unconfirmed
from infra.postgres.backups.holding import describe, restoration_in
from infra.postgres.cluster import address
from infra.postgres.cluster.folder import Folder
from infra.postgres.database import Database, bounded
from infra.postgres.migrations import MINIMUM_SERVER, migrations
from infra.regions.freeze import unchecked_loss
from infra.security.secret_keys import WrongSecretError, check_secret, used_ids
from infra.settings.base import SettingsError
from infra.settings.database import read_url
from infra.settings.installation import Installation
from operations.doctor.automatic_work import stuck
from operations.doctor.findings import SET_THE_CLOCK, Finding, Findings, fault, ok, warning
from operations.doctor.served import check_served
from orchestration.ports import UnavailableError

_STATEMENT_SECONDS = 5.0
_MAX_SKEW = SECOND

# For each server setting: the acceptable values, best first, and what goes wrong otherwise.
_NEEDED = {
    "fsync": (["on"], "a power cut can lose acknowledged payments and corrupt the database"),
    "full_page_writes": (["on"], "a power cut can leave half-written pages"),
    "synchronous_commit": (["on", "remote_apply"], "a crash can lose acknowledged payments"),
    "session_replication_role": (
        ["origin", "local"],
        "no trigger fires, so two processes could write at once",
    ),
    "zero_damaged_pages": (["off"], "a damaged page would be dropped without an error"),
    "ignore_checksum_failure": (["off"], "a damaged page would be read as valid"),
}


def checks(installation: Installation) -> dict[str, Findings]:
    count = installation.settings.database.shard_count
    return {
        "database" if count == 1 else f"database {number}": _check_shard(installation, number)
        for number in range(count)
    }


async def _check_shard(installation: Installation, number: int) -> Findings:
    folder, settings = installation.folder, installation.settings.database
    if settings.url_of(number) is None and (
        trouble := await _private_cluster_problem(folder / "postgres")
    ):
        yield trouble
        return
    with ExitStack() as stack:
        conninfo = await _enter(stack, installation.database(number))
        database = Database(conninfo, settings.schema_of(number))
        # Set up as the writer's session is, so that it shows what the writer really gets.
        async with database.own_connection() as connection:
            with bounded(connection, _STATEMENT_SECONDS):
                found = [
                    *_server(connection),
                    *await durability(connection),
                    await _clock(connection),
                ]
                for finding in found:
                    yield finding
                async for finding in _ledger(connection, installation, database.schema, number):
                    yield finding
                if number == 0:
                    for check in (stuck, check_served):
                        async for finding in check(installation, connection):
                            yield finding
        if pooled_url := settings.pooled_url_of(number):
            async with Database(conninfo, database.schema, pooler=read_url(pooled_url, folder)):
                yield ok("pooler", "It leads to the same database, with the same settings.")


async def _private_cluster_problem(cluster: Path) -> Finding | None:
    """Checks the cluster without opening it, which would create a missing one or hang."""
    if not cluster.exists():
        detail = f"There is no `database.url`, and no private cluster in {cluster}."
        return fault("connection", detail, "Give the URL, or restore a backup.")
    database = Database(address.conninfo(Folder(cluster.resolve())), "public")
    try:
        await (await database.connect()).close()
    except UnavailableError as error:
        if isinstance(error.__cause__, errors.ConnectionTimeout):
            cure = "See whether its processes are stopped, or its disk is stuck."
            return fault("connection", "The private cluster does not answer.", cure)
    return None


def _enter(
    stack: ExitStack | AsyncExitStack, database: AbstractContextManager[str]
) -> Awaitable[str]:
    """A private cluster that is slow to start must not keep this process from ending."""
    entered: Future[str] = Future()
    entered.set_running_or_notify_cancel()

    def enter() -> None:
        try:
            entered.set_result(stack.enter_context(database))
        except Exception as error:
            entered.set_exception(error)

    Thread(target=enter, daemon=True).start()
    return asyncio.wrap_future(entered)


async def _rows(connection: AsyncConnection, query: str, *values: Any) -> list[Any]:
    return await (await connection.execute(query, values or None)).fetchall()


def _server(connection: AsyncConnection) -> Iterator[Finding]:
    info = connection.info
    version = f"PostgreSQL {info.server_version // 10_000}.{info.server_version % 10_000}"
    if info.server_version < MINIMUM_SERVER:
        yield fault("version", f"It is {version}.", "Upgrade to PostgreSQL 15 or later.")
    elif (encoding := info.parameter_status("server_encoding")) != "UTF8":
        yield fault("encoding", f"It is {encoding}.", "Use a database whose encoding is UTF8.")
    else:
        yield ok("version", f"{version}, in UTF8.")


async def durability(connection: AsyncConnection) -> list[Finding]:
    rows = await _rows(connection, "SELECT name, setting, source FROM pg_settings")
    value = {name: setting for name, setting, _ in rows}
    source = {name: where for name, _, where in rows}
    found = [
        fault(
            name,
            f"It is {value[name]} (set by: {source[name]}), so {harm}.",
            f"Set `{name} = {wanted[0]}` there, and have PostgreSQL reload its settings.",
        )
        for name, (wanted, harm) in _NEEDED.items()
        if value[name] not in wanted
    ]
    if not found:
        commit = value["synchronous_commit"]
        detail = f"fsync and full_page_writes are on, and our synchronous_commit is {commit}."
        found.append(ok("durability", detail))
    if value["autovacuum"] != "on":
        detail = "It is off, so the database will get slower."
        found.append(warning("autovacuum", detail, "Set `autovacuum = on`."))
    if value["synchronous_standby_names"]:
        # A role without pg_monitor sees each replica's row, with no state.
        states = await _rows(connection, "SELECT sync_state FROM pg_stat_replication")
        if any(state in (None, "sync", "quorum") for (state,) in states):
            found.append(ok("replica", "Commits wait for a replica, and one is connected."))
        else:
            detail = "Commits wait for a synchronous replica, and none is connected."
            cure = "Start the replica, or empty `synchronous_standby_names`."
            found.append(fault("replica", detail, cure))
    return found


async def _clock(connection: AsyncConnection) -> Finding:
    before = system_clock()
    ((theirs,),) = await _rows(
        connection, "SELECT (extract(epoch FROM clock_timestamp()) * 1e6)::bigint"
    )
    return compare_clocks(before, theirs, system_clock())


def compare_clocks(before: Instant, theirs: Instant, after: Instant) -> Finding:
    """The round trip's duration is not counted as clock skew."""
    skew = max(before - theirs, theirs - after, 0)
    if skew <= _MAX_SKEW:
        return ok("clock", f"It is {skew // MILLISECOND} ms from this machine's.")
    side = "behind" if theirs < before else "ahead of"
    detail = (
        f"It is {skew / SECOND:,.1f} s {side} this machine's, and time-outs depend on both clocks."
    )
    return fault("clock", detail, f"{SET_THE_CLOCK} Do the same at the database's.")


async def _ledger(
    connection: AsyncConnection, installation: Installation, schema: str, number: int
) -> Findings:
    try:
        applied = {each for (each,) in await _rows(connection, "SELECT number FROM migrations")}
    except errors.UndefinedTable:
        detail = f"There is no ledger in the schema {schema}, or this role may not use it."
        if number or installation.settings.region.is_paired:
            yield warning("schema", detail, "If it is new, `counterfoil serve` will make it.")
        else:
            yield fault("schema", detail, "Check `url` and `schema_name` under [database].")
        return
    if newer := applied - migrations().keys():
        detail = f"It has migration {max(newer)}, from a later release."
        yield fault("migrations", detail, "Run that release or a newer one.")
    elif pending := migrations().keys() - applied:
        detail = f"Not yet applied: {', '.join(map(str, sorted(pending)))}."
        yield warning("migrations", detail, "Make a backup. The next start applies them.")
    else:
        yield ok("migrations", f"All {len(applied)} are applied.")
    if number == 0:
        yield await _secret(installation, connection)
    for finding in await _guards(connection, schema):
        yield finding
    async for finding in _shard_state(connection, installation.settings.installation, number):
        yield finding
    async for finding in _high_water(installation, connection, number):
        yield finding
    if applied >= migrations().keys() and await unconfirmed(connection, FOR_PAYOUTS):
        yield fault("confirmation", TO_CONFIRM, "Run `counterfoil confirm`.")


async def _high_water(
    installation: Installation, connection: AsyncConnection, number: int
) -> Findings:
    files, check = installation.high_water[number], "high-water mark"
    if unwritable := files.unwritable():
        places = " or ".join(map(str, unwritable))
        cure = "Let this user write there, or set `database.high_water_folder` or XDG_STATE_HOME."
        if len(unwritable) == len(files.folders):
            yield fault(check, f"It cannot be kept in {places}, so nothing can be written.", cure)
        else:
            yield warning(check, f"It cannot be kept in {places}, so it has no second copy.", cure)
    try:
        behind = await shortfall(connection, files.read())
    except SettingsError as error:
        yield fault(check, str(error), "Let this user read it, or put an undamaged copy back.")
        return
    # A new standby's folder is a copy of the home's, marks and all, and its database is empty.
    if behind and (behind.position or not installation.settings.region.is_paired):
        cure = "Put the right database back, promote a standby, or see docs/data-loss.md."
        yield fault(check, describe({number: behind}), cure)


async def _secret(installation: Installation, house: AsyncConnection) -> Finding:
    settings = installation.settings.database
    try:
        async with AsyncExitStack() as stack:
            shards = [house]
            # Until an id is on record, any shard may hold the only sealed value.
            for number in range(1, 1 if await used_ids(house) else settings.shard_count):
                conninfo = await _enter(stack, installation.database(number))
                database = Database(conninfo, settings.schema_of(number))
                shards.append(await stack.enter_async_context(database.own_connection()))
            await check_secret(installation, shards)
    except WrongSecretError as error:
        return fault("secret", error.cause, error.CURE)
    except SettingsError as error:
        return fault("secret", str(error), "Put the secret there.")
    return ok("secret", "The installation's secret is the one that its data was encrypted with.")


async def _guards(connection: AsyncConnection, schema: str) -> list[Finding]:
    with bounded(connection, _STATEMENT_SECONDS):
        absent = await absent_guards(connection)
    cure = "Enable or make it again as the migrations do, then run `counterfoil audit verify`."
    found = [
        fault("guards", f"{name} is missing or disabled, so {harm}.", cure)
        for name, harm in absent.items()
    ]
    unlogged = await _rows(
        connection,
        "SELECT relname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace"
        " WHERE nspname = %s AND relkind = 'r' AND relpersistence = 'u'",
        schema,
    )
    for (table,) in unlogged:
        detail = f"The table {table} is unlogged, so a crash would empty it."
        found.append(fault("guards", detail, f"Run `ALTER TABLE {schema}.{table} SET LOGGED`."))
    return found or [ok("guards", "The log's triggers and unique indexes are in force.")]


async def _shard_state(connection: AsyncConnection, installation: str, number: int) -> Findings:
    ((theirs, their_number, last_at),) = await _rows(
        connection,
        "SELECT installation, number, recorded_at FROM shard_identity, shard"
        " LEFT JOIN events ON events.position = shard.position",
    )
    if theirs and last_at and (theirs, their_number) != (installation, number):
        detail = f"It holds shard {their_number} of the installation {theirs!r}."
        yield fault("identity", detail, "Check the URLs under [database], and their order.")
    if last_at and last_at > system_clock() + MINUTE:
        detail = f"The last event is dated {rfc3339(last_at)}, which is in the future."
        yield fault("clock", detail, f"{SET_THE_CLOCK} Do the same wherever `serve` runs.")
    if restoration := await restoration_in(connection):
        held = restoration.state == "held"
        cure = "Begin with `counterfoil restored check`." if held else "Use the restored copy."
        yield fault("restore", restoration.why_not_served, cure)
    elif await unchecked_loss(connection):
        detail = "Payouts and earlier unfinished payments are frozen after a data loss."
        yield fault("freeze", detail, "Run `counterfoil region thaw`.")
