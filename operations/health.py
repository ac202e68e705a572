"""A snapshot of the installation's health across all shards, for `/metrics` and the console.

No query here grows with history: each reads only what is waiting, open or wrong. None waits for the
read models to catch up, because their lag is one of the things that it measures.
"""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import psycopg
from psycopg import AsyncConnection

from domain.core.policy import Policy
from domain.core.values import SECOND, Instant
from domain.disputes.commands import WARNING_LEAD
from domain.routing.platform import ProviderMode
from domain.routing.traffic import BreakerState
from infra.inbox.maintenance import UNFINISHED
from infra.kafka.relay import EVENTS, REPORTING
from infra.postgres.database import Database
from infra.projector.reads import ShardStorage
from infra.regions.freeze import unchecked_loss
from infra.regions.region_state import RegionState
from infra.settings.kafka import KafkaSettings
from operations.funds_watch import shortfalls
from operations.waiting_work import Waiting, Watched, waiting_work
from orchestration.ports import Clock, UnavailableError
from orchestration.traffic import TrafficControl
from projections import merchants, running_totals
from projections.console_queries import DUE_WORK
from projections.running_totals import Resolved

_TIMEOUT_SECONDS = 3.0

_ATTEMPTS = """
SELECT provider, status, count(*), min(created_at) FROM attempts
WHERE status IN ('unknown', 'pending', 'queued') GROUP BY 1, 2
"""
# The row with no queue counts each payment once, though it may wait for either of two providers.
_DUE = f"""
SELECT queue, count(DISTINCT payment_id), min(due_at) FROM {DUE_WORK}
GROUP BY ROLLUP (queue)
"""
_CASES = "SELECT kind, count(*), min(opened_at) FROM cases WHERE is_open GROUP BY 1"
_DEAD_PAYMENTS = """
SELECT count(*), min(at) FROM payments LEFT JOIN dead_letter_times USING (id) WHERE dead_letter
"""
# An entry's effective time may be yesterday's, so the age counts from its source's last event.
_IN_TRANSIT = """
SELECT count(*), min((
    SELECT max(recorded_at) FROM stream_rows(ARRAY[source_id])
)) FROM due_deliveries
"""
_RESCORING = "SELECT count(*), min(created_at) FROM screenings WHERE queued"
_REVIEWS = "SELECT count(*), min(created_at) FROM screenings WHERE in_review"
_DISPUTES_DUE = """
SELECT count(*), min(respond_by) - {lead} FROM disputes
WHERE needs_response AND respond_by BETWEEN {now} AND {now} + {lead}
"""
_FLAGGED_PAYOUTS = """
SELECT count(*), min(created_at) FROM flagged_details AS f JOIN payouts AS p USING (book)
WHERE stage = 'requested' AND f.digest = (
    SELECT digest FROM beneficiary_changes
    WHERE book = p.book AND currency = p.currency ORDER BY sequence DESC LIMIT 1
)
"""
_REDACTIONS = "SELECT count(*), min(at) FROM redactions WHERE NOT completed"
_WEBHOOKS_DUE = """
SELECT name, due.* FROM unnest(%s::text[]) AS name, LATERAL (
    SELECT count(*), min(due_at) FROM inbox_unfinished
    WHERE provider = name COLLATE "C" AND due_at <= %s
) AS due
"""
_AFTER = "SELECT recorded_at FROM events WHERE position = %s + 1"
_RELAYS = """
SELECT feed, greatest(shard.position - relays.position, 0),
       (SELECT recorded_at FROM events WHERE position = relays.position + 1)
FROM relays, shard WHERE feed = ANY(%s)
"""
_CHECKS = """
SELECT (SELECT count(*) FROM self_check_findings),
       coalesce((SELECT (progress->>'checked')::bigint FROM self_check_progress), 0),
       coalesce((SELECT (progress->>'passed_at')::bigint FROM self_check_progress), 0),
       coalesce((SELECT json_array_length(problems) FROM last_verification), 0)
"""


class Backlog(NamedTuple):
    """How many items are waiting, and since when the oldest has waited."""

    size: int = 0
    since: Instant | None = None

    def age_seconds(self, now: Instant) -> float:
        return 0.0 if self.since is None else max(now - self.since, 0) / SECOND


def total(backlogs: Iterable[Backlog]) -> Backlog:
    filled = [backlog for backlog in backlogs if backlog.size]
    times = [backlog.since for backlog in filled if backlog.since is not None]
    return Backlog(sum(backlog.size for backlog in filled), min(times, default=None))


@dataclass(kw_only=True)
class OpenWork:
    """The unfinished work in one shard, according to its read models."""

    attempts: dict[tuple[str, str], Backlog]
    """By provider and status: `unknown`, `pending` or `queued`."""
    due: dict[str, Backlog]
    """By provider, or "" for timers. A payment that either of two could take is in both."""
    due_payments: Backlog
    cases: dict[str, Backlog]
    """The open ones, by kind."""
    dead_payments: Backlog
    in_transit: Backlog
    """Transfers and split payments whose money has yet to arrive in another shard."""
    rescoring: Backlog
    reviews: Backlog
    disputes_due: Backlog
    """Those that need a response, and whose deadline is near."""
    flagged_payouts: Backlog
    """Those that are held because a bank has flagged their bank details."""
    redactions: Backlog
    resolved_unknowns: list[Resolved]
    surplus_refunds: dict[str, int]
    modes: dict[str, ProviderMode]


@dataclass(kw_only=True)
class ShardHealth:
    number: int
    unprojected: Backlog
    unpublished: dict[str, Backlog]
    """Events that Kafka does not have, by feed. Only feeds that this region publishes."""
    findings: int
    unchecked_events: int
    last_full_check_at: Instant
    """When the self-check last ended a pass, or 0."""
    audit_problems: int
    frozen: bool
    webhooks: dict[tuple[str, str], Backlog] = field(default_factory=dict)
    """By provider and state: `waiting`, `paused` or `dead`."""
    webhooks_due: dict[str, Backlog] = field(default_factory=dict)
    """By provider. A webhook that is waiting for its next retry is not due."""
    waiting: list[Waiting] = field(default_factory=list)
    """Automatic work that cannot go on. It is all done in the first shard."""
    shortfalls: dict[str, int] = field(default_factory=dict)
    """By currency, from the last proof of funds. The first shard has them."""
    work: OpenWork | None = None
    """None while the read models are being built."""


class ProviderHealth(NamedTuple):
    name: str
    mode: ProviderMode
    breaker: BreakerState
    alerts: tuple[str, ...]


@dataclass(kw_only=True)
class HealthSnapshot:
    now: Instant
    shards: list[ShardHealth]
    """The shards that answered in time. Totals leave out the others."""
    shards_down: list[int]
    providers: list[ProviderHealth]
    replication_lag_seconds: float | None
    """Known only at a standby, and only after it has caught up once."""

    @property
    def work(self) -> list[OpenWork]:
        return [shard.work for shard in self.shards if shard.work]

    def attempts(self, status: str, provider: str | None = None) -> Backlog:
        return total(
            backlog
            for work in self.work
            for (at, own), backlog in work.attempts.items()
            if own == status and provider in (None, at)
        )

    def webhooks(self, state: str) -> Backlog:
        backlogs = (each for shard in self.shards for each in shard.webhooks.items())
        return total(backlog for (_, own), backlog in backlogs if own == state)

    @property
    def unknowns(self) -> Backlog:
        return self.attempts("unknown")

    @property
    def without_result(self) -> Backlog:
        """The unknown outcomes, and the requests whose result a provider has promised for later."""
        return total([self.unknowns, self.attempts("pending")])

    @property
    def backlog(self) -> Backlog:
        return total(work.due_payments for work in self.work)

    @property
    def inbox(self) -> Backlog:
        return total(backlog for shard in self.shards for backlog in shard.webhooks_due.values())

    @property
    def dead_letters(self) -> Backlog:
        return total([self.webhooks("dead"), *(work.dead_payments for work in self.work)])

    @property
    def open_cases(self) -> Backlog:
        return total(backlog for work in self.work for backlog in work.cases.values())

    @property
    def reviews(self) -> Backlog:
        return total(work.reviews for work in self.work)

    @property
    def unprojected(self) -> Backlog:
        return total(shard.unprojected for shard in self.shards)

    @property
    def waiting(self) -> list[Waiting]:
        return [each for shard in self.shards for each in shard.waiting]

    @property
    def shortfalls(self) -> dict[str, int]:
        return {code: n for shard in self.shards for code, n in shard.shortfalls.items()}

    @property
    def findings(self) -> int:
        return sum(shard.findings for shard in self.shards)


_reading: WeakKeyDictionary[Database, asyncio.Task[ShardHealth | None]] = WeakKeyDictionary()


@dataclass(frozen=True)
class HealthReader:
    """Takes a `HealthSnapshot`. It leaves out a shard that is slow, so it always answers."""

    kafka: KafkaSettings
    region: RegionState | None
    traffic: TrafficControl
    policy: Policy
    clock: Clock
    automatic_work: Watched
    has_bank_accounts: bool = False

    async def read(self, shards: Sequence[ShardStorage]) -> HealthSnapshot:
        readings = [self._reading_of(number, shard) for number, shard in enumerate(shards)]
        # Late queries are not cancelled, because cancelling one also waits for a frozen server.
        await asyncio.wait(readings, timeout=_TIMEOUT_SECONDS)
        found = [each.result() if each.done() else None for each in readings]
        now, region = self.clock(), self.region
        modes = found[0].work.modes if found[0] and found[0].work else {}
        lag = region.lag_seconds if region and region.role != "home" else None
        return HealthSnapshot(
            now=now,
            shards=[shard for shard in found if shard],
            shards_down=[number for number, shard in enumerate(found) if shard is None],
            providers=[self._provider(n, modes.get(n, "auto"), now) for n in self.policy.providers],
            replication_lag_seconds=lag,
        )

    def _provider(self, name: str, mode: ProviderMode, now: Instant) -> ProviderHealth:
        health = self.traffic.health(name, None, now)
        alerts = self.traffic.alerts(now, self.policy.slow_p95)
        own = tuple(alert.kind for alert in alerts if alert.provider == name)
        return ProviderHealth(name, mode, health.breaker, own)

    def _reading_of(self, number: int, shard: ShardStorage) -> asyncio.Task[ShardHealth | None]:
        """Callers share a reading that is under way, so queries never pile up on a slow shard."""
        reading = _reading.get(shard.database)
        if reading is None or reading.done():
            reading = _reading[shard.database] = asyncio.create_task(self._read(number, shard))
        return reading

    async def _read(self, number: int, shard: ShardStorage) -> ShardHealth | None:
        try:
            committed, projected = await shard.reads.positions()
            async with shard.database.pooled() as connection:
                health = await self._read_tables(number, connection, committed, max(projected, 0))
                # A rebuild can swap the read models' tables between any two statements.
                with suppress(psycopg.errors.UndefinedTable):
                    if projected >= 0:
                        health.work = await _read_models(connection, self.clock())
                return health
        except UnavailableError:
            return None

    async def _read_tables(
        self, number: int, connection: AsyncConnection, committed: int, projected: int
    ) -> ShardHealth:
        ((findings, checked, passed_at, problems),) = await _rows(connection, _CHECKS)
        unprojected = Backlog()
        if projected < committed:
            first = await _rows(connection, _AFTER, projected)
            unprojected = Backlog(committed - projected, first[0][0] if first else None)
        shard = ShardHealth(
            number=number,
            unprojected=unprojected,
            unpublished=await _backlogs(connection, _RELAYS, self._feeds()),
            findings=findings,
            unchecked_events=max(committed - checked, 0),
            last_full_check_at=passed_at,
            audit_problems=problems,
            frozen=await unchecked_loss(connection) is not None,
        )
        providers, now = list(self.policy.providers), self.clock()
        shard.webhooks = await _backlogs(connection, UNFINISHED)
        shard.webhooks_due = await _backlogs(connection, _WEBHOOKS_DUE, providers, now)
        if number == 0:
            shard.waiting = await waiting_work(connection, self.automatic_work)
            shard.shortfalls = await shortfalls(connection) if self.has_bank_accounts else {}
        return shard

    def _feeds(self) -> list[str]:
        if self.region and self.region.role != "home":
            return []
        enabled = {EVENTS: self.kafka.servers, REPORTING: self.kafka.reporting}
        return [feed for feed, on in enabled.items() if on]


async def _read_models(connection: AsyncConnection, now: Instant) -> OpenWork:
    rows = await (await connection.execute(_DUE, {"now": now})).fetchall()
    due = {queue: Backlog(size, since) for queue, size, since in rows}
    return OpenWork(
        attempts=await _backlogs(connection, _ATTEMPTS),
        due_payments=due.pop(None),
        due=due,
        cases=await _backlogs(connection, _CASES),
        dead_payments=await _backlog(connection, _DEAD_PAYMENTS),
        in_transit=await _backlog(connection, _IN_TRANSIT),
        rescoring=await _backlog(connection, _RESCORING),
        reviews=await _backlog(connection, _REVIEWS),
        disputes_due=await _backlog(connection, _DISPUTES_DUE.format(now=now, lead=WARNING_LEAD)),
        flagged_payouts=await _backlog(connection, _FLAGGED_PAYOUTS),
        redactions=await _backlog(connection, _REDACTIONS),
        resolved_unknowns=await running_totals.resolved_unknowns(connection),
        surplus_refunds=await running_totals.surplus_refunds(connection),
        modes=dict((await merchants.platform(connection)).modes),
    )


async def _rows(connection: AsyncConnection, query: str, *values: object) -> list[Any]:
    return await (await connection.execute(query, values)).fetchall()


async def _backlog(connection: AsyncConnection, query: str) -> Backlog:
    return Backlog._make((await _rows(connection, query))[0])


async def _backlogs(connection: AsyncConnection, query: str, *values: object) -> dict[Any, Backlog]:
    """The query gives a key of one or more columns, a count and a time."""
    return {
        key[0] if len(key) == 1 else tuple(key): Backlog(size, since)
        for *key, size, since in await _rows(connection, query, *values)
    }
