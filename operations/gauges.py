"""The metrics that are read at each scrape, rather than counted as things happen.

A series exists at zero wherever its labels can be known. What could not be read is left out, never
shown as zero.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, product
from typing import Any, Protocol, get_args

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from domain.core.money import major_units
from domain.core.values import SECOND
from domain.routing.platform import ProviderMode
from domain.routing.traffic import BreakerState
from infra.observability.disks import free_bytes
from infra.settings.installation import Installation
from operations.health import Backlog, HealthSnapshot, OpenWork, ShardHealth, total
from orchestration.recovery import TIMERS
from projections.running_totals import BOUNDS

_LIMITS = [*(floatToGoString(bound / SECOND) for bound in BOUNDS), "+Inf"]  # type: ignore[no-untyped-call]
_COMMON_CASES = (
    "amount_mismatch",
    "duplicate_charge",
    "missing_from_settlement",
    "undo_failed",
    "unknown_line",
    "unresolved_unknown",
)
# The label of the timers' queue. The brackets keep it apart from any provider's name.
_TIMERS = "(timers)"


def _gauge(name: str, meaning: str, labels: str, values: Mapping[Any, float]) -> Metric:
    """`values` is keyed by the label's value, or by a tuple if there are several labels."""
    family = GaugeMetricFamily(f"counterfoil_{name}", meaning, labels=labels.split())
    for key, value in values.items():
        family.add_metric(list(map(str, key if isinstance(key, tuple) else (key,))), value)
    return family


def _summed(parts: Sequence[Mapping[Any, Backlog]], keys: Iterable[Any]) -> dict[Any, Backlog]:
    """Sums over the shards that answered. Each of `keys` is present, even at zero."""
    every = dict.fromkeys([*keys, *(key for part in parts for key in part)]) if parts else ()
    return {key: total(part[key] for part in parts if key in part) for key in every}


class WriterState(Protocol):
    """Whether this `serve` writes a shard, and how many commands wait for that."""

    @property
    def is_holder(self) -> bool: ...

    @property
    def backlog(self) -> int: ...


class Gauges:
    """A Prometheus collector that renders one health snapshot."""

    def __init__(
        self, installation: Installation, writers: Sequence[WriterState], health: HealthSnapshot
    ) -> None:
        self._installation = installation
        self._writers = writers
        self._health = health
        self._providers = list(installation.settings.providers)
        self._shards = {shard.number: shard for shard in health.shards}
        self._work = {number: s.work for number, s in self._shards.items() if s.work}
        self._held = [s for s in health.shards if writers[s.number].is_holder]

    def collect(self) -> Iterator[Metric]:
        yield from self._of_the_process()
        yield from self._of_providers()
        yield from self._of_shards()
        yield from self._of_payments(self._health.work)
        yield from self._of_held_shards(self._held)
        yield from self._tallies()

    def _backlogs(
        self, name: str, age: str, meaning: str, labels: str, backlogs: Mapping[Any, Backlog]
    ) -> Iterator[Metric]:
        ages = {key: backlog.age_seconds(self._health.now) for key, backlog in backlogs.items()}
        yield _gauge(
            name, meaning, labels, {key: backlog.size for key, backlog in backlogs.items()}
        )
        yield _gauge(f"{age}_seconds", f"{meaning}: the age of the oldest", labels, ages)

    def _of_the_process(self) -> Iterator[Metric]:
        shards, region = self._writers, self._installation.settings.region
        held = {number: shard.is_holder for number, shard in enumerate(shards)}
        waiting = sum(shard.backlog for shard in shards)
        up = {number: number in self._shards for number in held}
        mode = region.mode if region.is_paired else "alone"
        yield _gauge("lease_held", "Shards that this process writes", "", {(): sum(held.values())})
        yield _gauge("shard_lease_held", "Whether this process is its writer", "shard", held)
        yield _gauge("writer_backlog", "Commands that wait for its writers", "", {(): waiting})
        yield _gauge("shard_up", "Whether the sums count this shard", "shard", up)
        free = free_bytes(self._installation.folder)
        yield _gauge("disk_free_bytes", "Room on the disks that it can see", "place", free)
        yield _gauge("region_mode", "How this region is paired", "mode", {mode: 1})

    def _of_providers(self) -> Iterator[Metric]:
        providers, settings = self._health.providers, self._installation.settings.providers
        states = {(p.name, s): p.breaker == s for p in providers for s in get_args(BreakerState)}
        expected = {name: bool(each.webhook_secrets) for name, each in settings.items()}
        yield _gauge("breaker_state", "1 for the state that it is in", "provider state", states)
        # Only raised alerts get a series, so that a query can ask whether there are any.
        raised = {(p.name, kind): 1 for p in providers for kind in p.alerts}
        yield _gauge("provider_alert", "A provider needs a look", "provider kind", raised)
        yield _gauge("webhooks_expected", "Whether it has a webhook secret", "provider", expected)
        if 0 in self._work:
            modes = {(p.name, m): p.mode == m for p in providers for m in get_args(ProviderMode)}
            yield _gauge("provider_mode", "1 for the mode that it is in", "provider mode", modes)

    def _of_shards(self) -> Iterator[Metric]:
        shards, health = self._shards, self._health
        yield from self._backlogs(
            "projection_lag_events",
            "projection_lag",
            "Events not yet in the read models",
            "",
            {(): health.unprojected} if shards else {},
        )
        yield from self._backlogs(
            "relay_lag_events",
            "relay_lag",
            "Events not yet in Kafka",
            "shard feed",
            {
                (n, feed): backlog
                for n, s in shards.items()
                for feed, backlog in s.unpublished.items()
            },
        )
        yield from self._backlogs(
            "inbox_due",
            "inbox_lag",
            "Webhooks that are due for processing",
            "provider",
            _summed([each.webhooks_due for each in shards.values()], self._providers),
        )
        automatic = [("close", ""), ("payout_files", ""), *product(["fetch"], self._providers)]
        waiting = {(x.work, x.provider or ""): Backlog(1, x.since) for x in health.waiting}
        yield from self._backlogs(
            "automatic_work_waiting",
            "automatic_work_wait",
            "Whether fetching, closing or writing payout files cannot go on",
            "work provider",
            _summed([waiting] if 0 in shards else [], automatic),
        )
        short = {code: float(major_units(n, code)) for code, n in health.shortfalls.items()}
        yield _gauge("funds_shortfall", "Owed to merchants and not there", "currency", short)
        problems = {number: shard.audit_problems for number, shard in shards.items()}
        frozen = {number: shard.frozen for number, shard in shards.items()}
        yield _gauge("audit_problems", "What the last `audit verify` found", "shard", problems)
        yield _gauge("frozen", "Whether a loss of data is still to be checked", "shard", frozen)

    def _of_payments(self, work: list[OpenWork]) -> Iterator[Metric]:
        kinds = product(self._providers, ("unknown", "pending", "queued"))
        yield from self._backlogs(
            "unfinished_attempts",
            "unfinished_attempt_age",
            "Attempts with no result yet",
            "provider status",
            _summed([each.attempts for each in work], kinds),
        )
        due = _summed([each.due for each in work], [TIMERS, *self._providers])
        yield from self._backlogs(
            "queue_depth",
            "queue_age",
            "Payments with work that is due",
            "queue",
            {queue or _TIMERS: backlog for queue, backlog in due.items()},
        )
        cases = _summed([each.cases for each in work], _COMMON_CASES)
        yield from self._backlogs("open_cases", "open_case_age", "Open cases", "kind", cases)
        in_transit = {(): total(each.in_transit for each in work)} if work else {}
        yield from self._backlogs(
            "transfers_due", "transfer_age", "Transfers and shares on their way", "", in_transit
        )
        reviews = {(): self._health.reviews} if work else {}
        yield from self._backlogs(
            "fraud_reviews", "fraud_review_age", "Payments that await a review", "", reviews
        )
        near = {(): sum(each.disputes_due.size for each in work)} if work else {}
        yield _gauge("disputes_due", "Disputes that need a response within three days", "", near)
        held = {(): sum(each.flagged_payouts.size for each in work)} if work else {}
        yield _gauge("flagged_payouts", "Payouts that are held for flagged bank details", "", held)
        redactions = {(): total(each.redactions for each in work)} if work else {}
        yield from self._backlogs(
            "redactions_pending", "redaction_age", "Redactions that must wait", "", redactions
        )
        dead = {"payment": total(each.dead_payments for each in work)} if work else {}
        if 0 in self._shards:
            dead["webhook"] = self._health.webhooks("dead")
        yield from self._backlogs("dead_letters", "dead_letter_age", "Dead letters", "kind", dead)

    def _of_held_shards(self, held: list[ShardHealth]) -> Iterator[Metric]:
        """Only a shard's writer exports these, so they can be summed across processes."""
        kinds = product(self._providers, ("waiting", "paused", "dead"))
        yield from self._backlogs(
            "webhooks_unfinished",
            "webhooks_unfinished_age",
            "Webhooks waiting, paused or dead",
            "provider state",
            _summed([shard.webhooks for shard in held if shard.number == 0], kinds),
        )
        yield from self._backlogs(
            "fraud_backlog",
            "fraud_backlog_age",
            "Payments that await a rescore",
            "shard",
            {shard.number: shard.work.rescoring for shard in held if shard.work},
        )
        problems = {shard.number: shard.findings for shard in held}
        lag = {shard.number: shard.unchecked_events for shard in held}
        passed = {shard.number: shard.last_full_check_at / SECOND for shard in held}
        yield _gauge("self_check_problems", "Findings that no audit has cleared", "shard", problems)
        yield _gauge("self_check_lag_events", "New events still to be checked", "shard", lag)
        yield _gauge("self_check_pass_timestamp_seconds", "When a pass last ended", "shard", passed)

    def _tallies(self) -> Iterator[Metric]:
        """Counters are kept by shard: a total would drop during an outage and jump after it."""
        labels = ["shard", "provider"]
        refunds = CounterMetricFamily(
            "counterfoil_duplicate_refunds", "Refunds of surplus charges", labels=labels
        )
        times = HistogramMetricFamily(
            "counterfoil_unknown_resolution_seconds", "How long unknowns lasted", labels=labels
        )
        for number, work in self._work.items():
            for provider in self._providers:
                own = [each for each in work.resolved_unknowns if each.provider == provider]
                counts = {each.bucket: each.unknowns for each in own}
                upto = accumulate(counts.get(bucket, 0) for bucket in range(len(_LIMITS)))
                took = sum(each.took for each in own) / SECOND
                key = [str(number), provider]
                times.add_metric(key, list(zip(_LIMITS, upto, strict=True)), took)
                refunds.add_metric(key, work.surplus_refunds.get(provider, 0))
        yield from (refunds, times)
