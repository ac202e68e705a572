"""A replaced home's tail: the events that it wrote past the point where its successor took over.

They are void. They move to a schema of their own, and the rest of the log stays where it is, so the
region can take over again at any moment.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import orjson
from psycopg import AsyncConnection, sql

from domain.core.refusals import RefusalError
from domain.erasure.commands import Redact
from domain.erasure.redactions import RedactionRequested
from domain.merchants.keys import KeyRevoked, RevokeKey
from domain.operations.operators import ChangeOperator, OperatorChanged
from domain.recovery.losses import LostWrite, OpenLostWriteCases
from infra.event_store.appending import cut_log
from infra.postgres.database import Database
from infra.projector.rebuild import drop_schema
from infra.regions.paired_shard import PairedShard
from infra.regions.shard_state import NEW_TERM, ShardState
from orchestration.ports import CommandBus

_AT_ONCE = 100

Tail = dict[str, Any]

# They are kept unpacked, so that they can be read whatever becomes of the log.
_KEEP = """
CREATE SCHEMA {aside};
CREATE TABLE {aside}.events AS SELECT * FROM events WHERE position > {cut};
ALTER TABLE {aside}.events ADD PRIMARY KEY (position);
DELETE FROM last_verification; DELETE FROM self_check_progress; DELETE FROM self_check_findings
"""


class TailReport(NamedTuple):
    """One part of a tail, as it is reported to the home."""

    epoch: int
    kept_in: str
    released: bool
    writes: list[LostWrite]


class Revocations(NamedTuple):
    """The keys and operators that a tail disabled, and what it redacted. All is done again."""

    keys: list[str]
    operators: list[str]
    redactions: Sequence[Any] = ()
    """The owner, subject and time of each."""


def describe(shard: PairedShard, own: ShardState, cut: int, *, lossless: bool) -> Tail:
    return {
        "shard": shard.number,
        "epoch": own.epoch,
        "after_position": cut,
        "events": own.position - cut,
        "may_have_been_acknowledged": not lossless,
        "schema": f"{shard.database.schema}_epoch_{own.epoch}",
    }


async def become_standby(connection: AsyncConnection, database: Database, tail: Tail) -> None:
    """Make the shard a standby whose log ends before the tail. Call it inside a transaction."""
    cut = tail["after_position"]
    # The fence lets a standby's position move only in its copying term, which nobody will hold.
    await connection.execute(
        f"UPDATE shard SET role = 'standby', position = %s, copying_term = term + 1, {NEW_TERM}",
        [cut],
    )
    await connection.execute(
        "UPDATE region SET epoch = 0, parcel = NULL, longest_lease = 0, current_at = NULL;"
        "DELETE FROM changes; DELETE FROM parcels"
    )
    if tail["events"]:
        await drop_schema(connection, database.read_schema)
        await connection.execute(
            sql.SQL(_KEEP).format(aside=sql.Identifier(tail["schema"]), cut=cut)
        )
        await cut_log(connection, cut)
        await _note(connection, tail)


async def tails(database: Database) -> list[Tail]:
    """Every tail that this shard has set aside."""
    rows = await database.fetch_all(
        "SELECT obj_description(oid, 'pg_namespace') FROM pg_namespace"
        " WHERE nspname ^@ %s ORDER BY oid",
        [f"{database.schema}_epoch_"],
    )
    return [orjson.loads(text) for (text,) in rows if text]


async def report(
    shard: PairedShard,
    tail: Tail,
    schema: str,
    note: Callable[[TailReport], Awaitable[None]],
    revoke: Callable[[Revocations], Awaitable[None]],
) -> None:
    """Tell the home which events are void, reading them from `schema`. It is safe to repeat."""
    found: dict[str, list[tuple[int, str]]] = defaultdict(list)
    keys: list[str] = []
    enabled: dict[str, bool] = {}
    redactions = []
    cut, released = tail["after_position"], tail["may_have_been_acknowledged"]
    async with shard.database.own_connection() as connection:
        await shard.database.use_models(connection, schema)
        async for position, stream, topic, state in connection.cursor().stream(
            "SELECT position, stream, topic, state FROM events"
            " WHERE position > %s AND position <= %s ORDER BY position",
            [cut, cut + tail["events"]],
        ):
            found[stream.partition("-")[0]].append((position, topic))
            if topic == KeyRevoked.topic:
                keys.append(stream)
            elif topic == OperatorChanged.topic:
                enabled[stream] = orjson.loads(state)["enabled"]
            elif topic == RedactionRequested.topic:
                event = orjson.loads(state)
                redactions.append((stream, event["subject"], event["at"]))
        cursor = await connection.execute(
            "SELECT state FROM stream_events(%s) WHERE version = 1",
            [[account for account, is_enabled in enabled.items() if not is_enabled]],
        )
        operators = [orjson.loads(state)["name"] for (state,) in await cursor.fetchall()]
    if released and (keys or operators or redactions):
        await revoke(Revocations(keys, operators, redactions))
    writes = (
        LostWrite(subject, len(events), events[0][0], events[-1][0], events[-1][1])
        for subject, events in found.items()
    )
    kept_in = f"{shard.name}'s schema {tail['schema']}"
    while some := list(islice(writes, _AT_ONCE)):
        await note(TailReport(tail["epoch"], kept_in, released, some))


async def open_cases(bus: CommandBus, tail_report: TailReport) -> None:
    epoch, kept_in, released, writes = tail_report
    lost = tuple(map(LostWrite._make, writes))
    await bus.submit(
        OpenLostWriteCases(epoch=epoch, kept_in=kept_in, released=released, writes=lost)
    )


async def revoke_again(bus: CommandBus, lost: Revocations) -> None:
    """Repeat the tail's revocations. A key that was issued in the tail is unknown here."""
    for key_id in lost.keys:
        with suppress(RefusalError):
            await bus.submit(RevokeKey(key_id=key_id))
    for name in lost.operators:
        with suppress(RefusalError):
            await bus.submit(ChangeOperator(name=name, enabled=False))
    for owner_id, subject, at in lost.redactions:
        with suppress(RefusalError):
            await bus.submit(Redact(owner_id=owner_id, subject=subject, again_at=at))


async def mark_reported(database: Database, tail: Tail) -> None:
    await database.query(_note, {name: tail[name] for name in tail if name != "unreported"})


async def _note(connection: AsyncConnection, tail: Tail) -> None:
    await connection.execute(
        sql.SQL("COMMENT ON SCHEMA {} IS {}").format(
            sql.Identifier(tail["schema"]), orjson.dumps(tail).decode()
        )
    )
