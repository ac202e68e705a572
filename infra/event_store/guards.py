"""The triggers and unique indexes with which the database protects the log."""

from psycopg import AsyncConnection

_CHANGED = "events can be changed"
_UNFENCED = "a process that has been replaced can still write"
_FORKED = "a merchant can get two conflicting histories"
_KEYS = {
    "one_event_per_claim": "a payment can be approved, or an entry posted, twice",
    "one_event_per_version": "a payment can get two conflicting histories",
}
_IN_FORCE = """
WITH ours AS (
    SELECT oid, relname FROM pg_class
    WHERE relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'shard'::regclass)
)
SELECT relname || '.' || tgname FROM ours JOIN pg_trigger ON tgrelid = ours.oid
WHERE tgenabled IN ('O', 'A')
UNION ALL
SELECT relname FROM ours JOIN pg_index ON indexrelid = ours.oid WHERE indisunique AND indisvalid
"""
_PARTITIONS = """
SELECT relname FROM pg_inherits JOIN pg_class ON oid = inhrelid
WHERE inhparent = to_regclass('event_log') ORDER BY oid
"""


async def absent_guards(connection: AsyncConnection) -> dict[str, str]:
    """Each guard that is dropped or disabled, with what can then happen."""
    partitions = [name for (name,) in await (await connection.execute(_PARTITIONS)).fetchall()]
    guards = _KEYS | {"shard.region_fence": "a region that is not the home can write"}
    if partitions:
        guards |= {f"{name}_one_event_per_sequence": _FORKED for name in partitions}
        guards |= dict.fromkeys(["event_keys.append_only", "event_samples.append_only"], _CHANGED)
        guards["one_book_per_key"] = "two merchants' histories can be mixed up"
    else:
        # The doctor also looks at a database that has not been migrated yet.
        guards["one_event_per_sequence"] = _FORKED
    for table in ["event_log", *partitions] if partitions else ["events"]:
        guards |= {f"{table}.append_only": _CHANGED, f"{table}.fence": _UNFENCED}
    in_force = {name for (name,) in await (await connection.execute(_IN_FORCE)).fetchall()}
    return {name: harm for name, harm in guards.items() if name not in in_force}
