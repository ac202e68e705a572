"""What each statement of the regions' protocol does to a database in memory.

The protocol's code has its SQL inline. Answering that lets the code itself run, where a
look-alike of it would prove nothing. A statement is known by its beginning; any other is an error.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from devtools.simulation.stores.state import DatabaseState
from domain.core.values import SECOND

Rows = list[tuple[Any, ...]]
Meaning = Callable[[DatabaseState, Any], Rows | None]

MEANINGS: dict[str, Meaning] = {}
_ONE: Rows = [(1,)]


def run(database: DatabaseState, query: str, parameters: Any) -> Rows:
    return MEANINGS[beginning_of(query)](database, parameters) or []


@cache
def beginning_of(query: str) -> str:
    for beginning in MEANINGS:
        if query.startswith(beginning):
            return beginning
    raise NotImplementedError(f"{__name__} has no meaning for: {query}")


def _means(beginning: str) -> Callable[[Meaning], Meaning]:
    return lambda meaning: MEANINGS.setdefault(beginning, meaning)


@_means("SELECT role, region.epoch, promised, position, parcel,")
def _shard_state(database: DatabaseState, _: Any) -> Rows:
    log, own = database.log, database.region_row
    left = int(max(log.region_until - log.clock(), 0) * SECOND)
    return [(log.role, own.epoch, own.promised, log.position, own.parcel, left, own.current_at)]


@_means("SELECT extract(epoch FROM region_until)")
def _lease_end(database: DatabaseState, _: Any) -> Rows:
    return [(database.log.region_until,)]


@_means("WITH deposed AS")
def _depose(database: DatabaseState, values: Any) -> None:
    if database.log.role == "home" and database.log.epoch < values["epoch"]:
        database.log.change_role("deposed")
        database.region_row.promised = values["epoch"]


# The home.


@_means("SELECT clock_timestamp()")
def _time(database: DatabaseState, _: Any) -> Rows:
    return [(database.log.clock(),)]


@_means("UPDATE shard SET region_until = least(")
def _extend_lease(database: DatabaseState, values: Any) -> Rows:
    log, (longest, asked_at, seconds, _, term) = database.log, values
    if term != log.term:
        return []
    log.region_until = min(log.clock() + longest, max(log.region_until, asked_at + seconds))
    return _ONE


@_means("SELECT relays.position, shard.position")
def _relayed(database: DatabaseState, _: Any) -> Rows:
    return [(database.relayed, database.log.position)]


@_means("UPDATE relays SET position = %s WHERE feed = %s AND position = %s")
def _save_relayed(database: DatabaseState, values: Any) -> None:
    if database.relayed == values[2]:
        database.relayed = values[0]


@_means("SELECT pack()")
def _pack(database: DatabaseState, term: Any) -> Rows:
    own = database.region_row
    if term and term[0] != database.log.term:
        return []
    if database.changes:
        own.parcel += 1
        database.parcels[own.parcel], database.changes = "\n".join(database.changes), []
    return [(own.parcel,)]


@_means("SELECT number, lines FROM parcels")
def _parcels(database: DatabaseState, values: Any) -> Rows:
    return [parcel for parcel in database.parcels.items() if parcel[0] > values[0]][: values[1]]


@_means("SELECT parcel_streamed FROM region")
def _parcel_streamed(database: DatabaseState, _: Any) -> Rows:
    return [(database.region_row.parcel_streamed,)]


@_means("WITH saved AS (UPDATE region SET parcel_streamed")
def _tidy(database: DatabaseState, values: Any) -> None:
    """No replication batch gets old enough in a run to be dropped undelivered."""
    own = database.region_row
    own.parcel_streamed = max(own.parcel_streamed, values["published"])
    database.parcels = {n: lines for n, lines in database.parcels.items() if n > values["done"]}


# The standby.


@_means("UPDATE shard SET lease_until = clock_timestamp() + lease WHERE term")
def _keep_term(database: DatabaseState, values: Any) -> Rows:
    if values[0] != database.log.term:
        return []
    database.log.renew()
    return _ONE


@_means("SELECT events_offset, parcels_offset")
def _offsets(database: DatabaseState, _: Any) -> Rows:
    return [(database.region_row.events_offset, database.region_row.parcels_offset)]


@_means("UPDATE region SET events_offset = %s, parcels_offset = %s")
def _save_offsets(database: DatabaseState, values: Any) -> None:
    own, (events, parcels, current_at, term) = database.region_row, values
    if term == database.log.term:
        own.events_offset, own.parcels_offset = events, parcels
        own.current_at = current_at or own.current_at


@_means("UPDATE region SET parcel = %s")
def _save_parcel(database: DatabaseState, values: Any) -> Rows:
    if values[1] != database.log.term:
        return []
    database.region_row.parcel = values[0]
    return _ONE


@_means("SELECT set_config('idle_in_transaction_session_timeout'")
def _bound_transaction(database: DatabaseState, _: Any) -> None:
    """A transaction in memory takes one step, so none is ever left open."""


@_means("SELECT position, hash FROM events WHERE position = ANY")
def _hashes(database: DatabaseState, values: Any) -> Rows:
    return [(row.position, row.hash) for row in database.log.rows if row.position in values[0]]


@_means("SELECT region.epoch, events.epoch")
def _epochs(database: DatabaseState, _: Any) -> Rows:
    rows = database.log.rows
    return [(database.region_row.epoch, rows[-1].epoch if rows else None)]


@_means("SELECT renewals, silent_since, silent_for")
def _silence(database: DatabaseState, _: Any) -> Rows:
    return [(database.region_row.renewals, *database.region_row.silence)]


@_means("UPDATE region SET silent_since = %s, silent_for = %s")
def _note_silence(database: DatabaseState, values: Any) -> None:
    database.region_row.silence = tuple(values)


# A promotion.


@_means("UPDATE region SET promised = greatest(promised, %s) RETURNING longest_lease")
def _promise(database: DatabaseState, values: Any) -> Rows:
    own = database.region_row
    own.promised = max(own.promised, values[0])
    return [(own.longest_lease,)]


@_means("SELECT FROM shard WHERE serving AND holder IS NOT NULL")
def _is_served(database: DatabaseState, _: Any) -> Rows:
    log = database.log
    return [()] if log.holder and log.holder.serving and log.lease_until > log.clock() else []


@_means("SELECT shard.position, greatest(current_at, recorded_at, 0)")
def _last_known(database: DatabaseState, _: Any) -> Rows:
    rows, current_at = database.log.rows, database.region_row.current_at
    return [(len(rows), max(current_at or 0, rows[-1].recorded_at if rows else 0))]


@_means("UPDATE shard SET role = 'home', epoch = %(epoch)s")
def _become_home(database: DatabaseState, values: Any) -> Rows:
    log = database.log
    if (log.term, log.role) != (values["term"], "standby"):
        return []
    log.epoch = values["epoch"]
    log.change_role("home")
    database.wrote(log.epoch, log.term, ())
    return _ONE


@_means("UPDATE region SET epoch = %(epoch)s, parcel = coalesce(parcel, 0)")
def _begin_epoch(database: DatabaseState, values: Any) -> None:
    own = database.region_row
    own.epoch, own.parcel_streamed, own.current_at = values["epoch"], own.parcel, None


@_means("INSERT INTO cuts")
def _record_cut(database: DatabaseState, _: Any) -> None:
    """Only a home that rejoins reads it, and none does in a run."""


@_means("UPDATE relays SET position = least(relays.position, shard.position)")
def _bound_relays(database: DatabaseState, _: Any) -> None:
    database.relayed = min(database.relayed, database.log.position)
