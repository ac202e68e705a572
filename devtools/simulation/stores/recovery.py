"""The tables that record a loss, and what the statements of holding and thawing do to them."""

from collections.abc import Callable
from functools import cache
from typing import Any

from devtools.simulation.stores.state import DatabaseState, LossRow
from domain.payments.payment import Payment
from domain.settlement.files import ImportedFile
from infra.postgres.outages import PROBE

Rows = list[tuple[Any, ...]]
Meaning = Callable[[DatabaseState, Any], Rows | None]

MEANINGS: dict[str, Meaning] = {}


@cache
def meaning_of(query: str) -> Meaning | None:
    return next((each for start, each in MEANINGS.items() if query.startswith(start)), None)


def _means(*beginnings: str) -> Callable[[Meaning], Meaning]:
    def register(meaning: Meaning) -> Meaning:
        MEANINGS.update(dict.fromkeys(beginnings, meaning))
        return meaning

    return register


@_means("INSERT INTO losses (until, since, actor) VALUES")
def _record_loss(database: DatabaseState, values: Any) -> None:
    database.losses.append(LossRow(*values[:2]))


@_means("SELECT min(since), max(until) FROM losses")
def _unchecked(database: DatabaseState, _: Any) -> Rows:
    losses = [each for each in database.losses if not each.checked]
    since = min((each.since for each in losses), default=None)
    return [(since, max((each.until for each in losses), default=None))]


@_means("SELECT FROM losses WHERE until >")
def _recent(database: DatabaseState, values: Any) -> Rows:
    return [() for each in database.losses if each.until > values[0]]


@_means("UPDATE losses SET checked_at")
def _thaw(database: DatabaseState, values: Any) -> None:
    for each in database.losses:
        each.checked |= each.until <= values[2]


@_means("\nSELECT DISTINCT wanted FROM losses")
def _unconfirmed(database: DatabaseState, values: Any) -> Rows:
    """A run has no keys or operators, so every subject is one of those for payouts."""
    return [(x,) for x in values[0] if any(x not in each.confirmed for each in database.losses)]


@_means("INSERT INTO confirmations")
def _confirm(database: DatabaseState, values: Any) -> None:
    for each in database.losses:
        each.confirmed.update(values[0])


@_means("\nSELECT stream, version, topic, state FROM stream_events(")
def _histories(database: DatabaseState, values: Any) -> Rows:
    rows = (row for row in database.log.rows if row.stream in values[0])
    return sorted((row.stream, row.version, row.topic, row.state) for row in rows)


@_means("SELECT DISTINCT id FROM due_work")
def _inherited(database: DatabaseState, values: Any) -> Rows:
    models = database.models
    return [
        (payment.id,)
        for payment in models.all(Payment)
        if payment.requested.at <= values[0] and models.payment_state(payment.id).due_tasks()
    ]


# Holding a restored copy.


@_means("SELECT state, copy, origin, stopped_at")
def _restoration(database: DatabaseState, _: Any) -> Rows:
    return [database.restoration] if database.restoration else []


@_means("SELECT greatest(shard.epoch, promised) + 1")
def _next_epoch(database: DatabaseState, _: Any) -> Rows:
    return [(max(database.log.epoch, database.region_row.promised) + 1,)]


@_means("UPDATE shard SET role = 'alone', epoch = %s")
def _stand_alone(database: DatabaseState, values: Any) -> None:
    log = database.log
    log.epoch = values[0]
    log.change_role("alone")
    database.wrote(log.epoch, log.term, ())


@_means("INSERT INTO restoration")
def _hold(database: DatabaseState, values: Any) -> None:
    database.restoration = tuple(values[:5])


@_means("WITH released AS")
def _release(database: DatabaseState, _: Any) -> None:
    database.restoration = None
    for each in database.losses:
        each.checked = True


@_means(
    *("UPDATE region SET epoch = %s, promised = %s", "DELETE FROM changes"),
    *("DELETE FROM console_sessions", "DELETE FROM restoration"),
)
def _clear(database: DatabaseState, _: Any) -> None:
    """A run that is restored has no standby and no console."""


@_means("SELECT DISTINCT provider FROM settlement_files")
def _providers_with_files(database: DatabaseState, values: Any) -> Rows:
    files, first = database.models.all(ImportedFile), database.models.first
    return [(x.received.provider,) for x in files if first[x.id].recorded_at >= values[0]]


# The webhook inbox.


@_means(PROBE)
def _probe(database: DatabaseState, _: Any) -> None:
    return None


@_means("INSERT INTO inbox_unfinished (number, received_at, due_at,")
def _reopen(database: DatabaseState, values: Any) -> None:
    inbox, (now, since) = database.inbox, values
    after = max((row.number for row in inbox.rows if row.received_at < since), default=-1)
    for row in inbox.rows[after + 1 :]:
        if row.state == "done":
            row.state, row.due_at, row.retry_at, row.tries = "waiting", now, 0, 0
            inbox.put(row)


@_means("\nSELECT number, provider, id, type, subject, payload, format")
def _unrecorded(database: DatabaseState, values: Any) -> Rows:
    reason, seen, most = values
    return [
        (row.number, row.provider, *row.raw_event[:4], None)
        for row in database.inbox.rows
        if row.reason == reason and row.number not in seen
        if row.due_at is not None or row.state == "dead"
    ][:most]


@_means("UPDATE inbox_unfinished SET state = 'waiting', due_at = %s WHERE number = ANY")
def _try_again(database: DatabaseState, values: Any) -> None:
    for row in (database.inbox.rows[number] for number in values[1]):
        if row.state in ("waiting", "dead"):
            row.state, row.due_at = "waiting", values[0]
            database.inbox.put(row)


@_means("\nSELECT count(*) + (SELECT count(*) FROM inbox_spool)")
def _unread(database: DatabaseState, values: Any) -> Rows:
    before, comparison = values
    unread = [
        row
        for row in database.inbox.waiting.values()
        if row.state == "waiting" and row.received_at < before
        if row.tries == 0 or (row.raw_event.type == comparison and row.tries < 3)
    ]
    return [(len(unread) + len(database.inbox.spool),)]
