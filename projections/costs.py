"""Each provider's approvals and costs, and the extra cost of failovers, by quarter-hour.

Midnight in every time zone falls on a quarter-hour, so these rows suit any configured zone.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from psycopg import AsyncConnection

from domain.core.values import MINUTE, Instant
from domain.payments.attempt import Attempt, AttemptDeclined, AttemptStarted
from domain.payments.payment import PaymentAuthorized, PaymentCaptured
from domain.routing.failover import FailoverCosted
from projections.model import Batch, ReadModel, insert

QUARTER = 15 * MINUTE

_SCHEMA = """
CREATE TABLE provider_tallies (
    begins_at     bigint NOT NULL,
    provider      text COLLATE "C" NOT NULL,
    currency      text COLLATE "C" NOT NULL,
    attempts      numeric NOT NULL,
    approved      numeric NOT NULL,
    declined      numeric NOT NULL,
    volume        numeric NOT NULL,
    contract_fees numeric NOT NULL,
    PRIMARY KEY (begins_at, provider, currency)
) WITH (fillfactor = 50);

CREATE TABLE failover_tallies (
    begins_at  bigint NOT NULL,
    book       text COLLATE "C" NOT NULL,
    instead_of text COLLATE "C" NOT NULL,
    provider   text COLLATE "C" NOT NULL,
    currency   text COLLATE "C" NOT NULL,
    payments   numeric NOT NULL,
    volume     numeric NOT NULL,
    extra_cost numeric NOT NULL,
    passed_on  numeric NOT NULL,
    PRIMARY KEY (begins_at, book, instead_of, provider, currency)
) WITH (fillfactor = 50);
"""

_PROVIDER_KEY = ("begins_at", "provider", "currency")
PROVIDER_SUMS = ("attempts", "approved", "declined", "volume", "contract_fees")
_FAILOVER_KEY = ("begins_at", "book", "instead_of", "provider", "currency")
_FAILOVER_SUMS = ("payments", "volume", "extra_cost", "passed_on")

Sums = dict[tuple[Any, ...], Counter[str]]


async def _project(batch: Batch) -> None:
    await _add(batch, "provider_tallies", _PROVIDER_KEY, PROVIDER_SUMS, await _by_provider(batch))
    failovers: Sums = defaultdict(Counter)
    for logged in batch.events(FailoverCosted):
        event, quarter = logged.event, logged.recorded_at // QUARTER * QUARTER
        tally = failovers[quarter, logged.book, event.instead_of, event.provider, event.currency]
        tally["payments"] += not event.is_later
        tally["volume"] += event.amount
        tally["extra_cost"] += event.extra_cost
        tally["passed_on"] += event.fee
    await _add(batch, "failover_tallies", _FAILOVER_KEY, _FAILOVER_SUMS, failovers)


async def counted_authorizations(batch: Batch) -> list[tuple[str, Attempt]]:
    """The authorizations that this batch adds to `attempts`, `approved` or `declined`."""
    counted = {
        "attempts": [logged.stream for logged in batch.events(AttemptStarted)],
        "declined": [logged.stream for logged in batch.events(AttemptDeclined)],
        "approved": [logged.event.approval for logged in batch.events(PaymentAuthorized)]
        + [e.event.attempt_id for e in batch.events(PaymentCaptured) if e.event.adopts],
    }
    attempts: Mapping[str, Attempt] = await batch.states({*counted["approved"]})
    attempts = {**attempts, **batch.changed(Attempt)}
    return [
        (column, attempts[attempt_id])
        for column, attempt_ids in counted.items()
        for attempt_id in attempt_ids
        # Only routed authorizations have a cost. Operations and imported payments have none.
        if attempts[attempt_id].cost is not None
    ]


async def _by_provider(batch: Batch) -> Sums:
    """An outcome is counted in the quarter-hour in which its authorization was sent."""
    tallies: Sums = defaultdict(Counter)
    for column, attempt in await counted_authorizations(batch):
        quarter = attempt.created_at // QUARTER * QUARTER
        tally = tallies[quarter, attempt.provider, attempt.instruction.currency]
        tally[column] += 1
        if column == "approved":
            tally["volume"] += attempt.amount
            tally["contract_fees"] += attempt.cost or 0
    return tallies


async def _add(
    batch: Batch, table: str, key: tuple[str, ...], sums: tuple[str, ...], tallies: Sums
) -> None:
    rows = [
        dict(zip(key, values, strict=True)) | {name: tally[name] for name in sums}
        for values, tally in tallies.items()
    ]
    additions = ", ".join(f"{name} = {table}.{name} + excluded.{name}" for name in sums)
    await insert(batch, table, rows, f"ON CONFLICT ({', '.join(key)}) DO UPDATE SET {additions}")


MODEL = ReadModel(_SCHEMA, _project)


async def _sum(
    connections: Iterable[AsyncConnection],
    source: str,
    by: tuple[str, ...],
    sums: tuple[str, ...],
    values: Mapping[str, Any],
) -> Sums:
    query = (
        f"SELECT {', '.join([*by, *(f'sum({name})' for name in sums)])} FROM {source}"
        f" AND begins_at >= %(since)s AND begins_at < %(until)s GROUP BY {', '.join(by)}"
    )
    found: Sums = defaultdict(Counter)
    for connection in connections:
        for row in await (await connection.execute(query, values)).fetchall():
            found[row[: len(by)]].update(dict(zip(sums, map(int, row[len(by) :]), strict=True)))
    return found


async def by_provider(shards: Iterable[AsyncConnection], since: Instant, until: Instant) -> Sums:
    """By provider and currency."""
    values = {"since": since, "until": until}
    return await _sum(
        shards, "provider_tallies WHERE true", _PROVIDER_KEY[1:], PROVIDER_SUMS, values
    )


async def failovers(
    shards: Iterable[AsyncConnection], since: Instant, until: Instant, book: str | None
) -> Sums:
    """Totals by the preferred provider, the provider used instead, and currency."""
    values = {"since": since, "until": until, "book": book}
    source = "failover_tallies WHERE book = coalesce(%(book)s, book)"
    return await _sum(shards, source, _FAILOVER_KEY[2:], _FAILOVER_SUMS, values)
