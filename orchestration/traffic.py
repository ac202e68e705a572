"""Each provider's circuit breaker, rate limit and running estimates, for routing and workers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import structlog

from domain.core.ids import PPM
from domain.core.values import HOUR, MINUTE, SECOND, Duration, Instant
from domain.payments.context import ProviderCall
from domain.payments.methods import method_named
from domain.payments.providers import ProviderResponse
from domain.routing.traffic import CardKind, FailedCalls, Health, Permit, Priority
from orchestration.breaker import Breaker, BreakerChange, BreakerRules
from orchestration.estimates import ApprovalRate, Latency
from orchestration.fair_share import FairShares
from orchestration.setup_faults import SetupFaults

log = structlog.get_logger()

# The fraction of the burst and of the connections that a call must leave for higher priorities. Any
# call within its merchant's share outranks every call beyond a share.
_RESERVE_WITHIN_SHARE = {Priority.LIVE: 0.0, Priority.UNKNOWN: 0.05, Priority.BACKLOG: 0.1}
_RESERVE_BEYOND_SHARE = {Priority.LIVE: 0.25, Priority.UNKNOWN: 0.35, Priority.BACKLOG: 0.5}
_RECOVERY_STARTS_AT = 0.1
_BACKUP_STARTS_AT = 0.25
_MAX_CARD_KINDS = 5_000
_RESULTS_TO_JUDGE = 100
_WORRYING_FALL_PPM = 100_000
_WORRYING_REFUSALS = 5


@dataclass(frozen=True, kw_only=True)
class TrafficRules:
    calls_per_second: int
    max_connections: int = 100
    timeout: Duration
    approval_prior_ppm: int = 900_000
    breaker: BreakerRules = field(default_factory=BreakerRules)


class Alert(NamedTuple):
    provider: str
    kind: Literal["breaker_open", "slow", "approvals_falling", "refusing_calls", "misconfigured"]


class _Ramp(NamedTuple):
    """A fraction that rises linearly from `start` to 1."""

    began_at: Instant
    start: float
    length: Duration

    def level(self, now: Instant) -> float:
        if now >= self.began_at + self.length:
            return 1.0
        return self.start + (1 - self.start) * max(0, now - self.began_at) / self.length


class _ProviderTraffic:
    """One provider's token bucket, connections, circuit breaker and statistics."""

    def __init__(self, rules: TrafficRules, share: Callable[[], float]) -> None:
        self.rules = rules
        self._share = share
        self.breaker = Breaker(rules.breaker, rules.timeout)
        self.latency = Latency()
        self._prior = rules.approval_prior_ppm
        self.overall = ApprovalRate(self._prior)
        self.by_card: dict[CardKind, ApprovalRate] = {}
        self.in_flight = 0
        self.rate = 0.0
        self.merchants = FairShares(rules.max_connections)
        self.refusals_in_a_row = 0
        self.setup_faults = SetupFaults()
        self.failures: tuple[FailedCalls, ...] = ()
        self.recovery = self.throttle = _Ramp(0, 1.0, 0)
        self._tokens = float("inf")
        self._filled_at: Instant = 0
        self._recent_calls = 0.0

    def configure(self, rules: TrafficRules) -> None:
        self.rules, self.merchants.max_connections = rules, rules.max_connections
        self.breaker.configure(rules.breaker, rules.timeout)
        if rules.approval_prior_ppm != self._prior:
            self._prior = rules.approval_prior_ppm
            self.overall, self.by_card = ApprovalRate(self._prior), {}

    def spare(self, reserve: float, now: Instant) -> float:
        """Refill the token bucket, and say how much of it is above the reserve."""
        rate = self.rate = self.rules.calls_per_second * self._share() * self.throttle.level(now)
        burst = max(2.0, rate / 2)
        seconds = max(0, now - self._filled_at) / SECOND
        self._tokens = min(burst, self._tokens + rate * seconds)
        self._recent_calls *= max(0.0, 1 - seconds)
        self._filled_at = now
        return self._tokens - burst * reserve

    def free_connections(self, reserve: float) -> int:
        """Count free connections. Without one, a call should go to a backup rather than wait."""
        most = max(1, int(self.rules.max_connections * self._share()))
        self.merchants.max_connections = most
        return most - int(most * reserve) - self.in_flight

    def count_failure(self, code: str, now: Instant) -> None:
        kept = {(f.at // MINUTE, f.code): f for f in self.failures if f.at > now - HOUR}
        key = now // MINUTE, code
        kept[key] = FailedCalls(now, code, kept[key].calls + 1 if key in kept else 1)
        self.failures = tuple(kept.values())

    def take(self) -> None:
        self._tokens -= 1
        self._recent_calls += 1

    def give_back(self) -> None:
        self._tokens += 1
        self._recent_calls = max(0.0, self._recent_calls - 1)

    def ramp_up(self, now: Instant) -> None:
        """Take on a failed provider's traffic gradually, without throttling the current load."""
        self.spare(0, now)
        carried = self._recent_calls / (self.rules.calls_per_second * self._share() or 1)
        start = min(self.throttle.level(now), max(_BACKUP_STARTS_AT, 2 * carried))
        self.throttle = _Ramp(now, start, self.rules.breaker.ramp)


class TrafficControl:
    """Implements `Traffic` for a process that calls providers, and learns from each call."""

    def __init__(
        self, rules: Mapping[str, TrafficRules], share: Callable[[], float] = lambda: 1.0
    ) -> None:
        """`share` says how much of each provider's limits is this process's just now."""
        self._share = share
        self._providers: dict[str, _ProviderTraffic] = {}
        self._closed = False
        self.configure(rules)

    def configure(self, rules: Mapping[str, TrafficRules]) -> None:
        """What is known of each provider stays, and one that is left out can finish its calls."""
        self._configured = list(rules)
        for provider, own in rules.items():
            self._providers.setdefault(provider, _ProviderTraffic(own, self._share)).configure(own)

    def breakers(self) -> dict[str, Breaker]:
        return {provider: self._providers[provider].breaker for provider in self._configured}

    def adopt(
        self, provider: str, change: BreakerChange, now: Instant, *, is_news: bool = True
    ) -> None:
        """Take over another process's change of a breaker, unless a later one is known here."""
        traffic = self._providers.get(provider)
        if traffic and change > (last := traffic.breaker.change):
            traffic.breaker.apply(change, now)
            if is_news:
                self._follow_breaker(provider, last, now)

    def close(self) -> None:
        """Grant no more permits. Pending calls stay queued for the next lease holder."""
        self._closed = True

    def health(self, provider: str, card: CardKind | None, now: Instant) -> Health:
        traffic = self._providers[provider]
        rate = traffic.by_card.get(card, traffic.overall) if card else traffic.overall
        share = int(traffic.recovery.level(now) * PPM)
        faults = traffic.setup_faults.current(now)
        breaker, p95 = traffic.breaker.state(now), traffic.latency.p95(now)
        return Health(breaker, rate.ppm(now), p95, share, faults, traffic.failures)

    def admit(
        self,
        provider: str,
        priority: Priority,
        now: Instant,
        *,
        past_breaker: bool,
        merchant: str = "",
    ) -> bool:
        traffic = self._providers[provider]
        within_share = traffic.merchants.is_within_share(merchant, priority, now)
        if not self.spare(
            provider, priority, now, past_breaker=past_breaker, within_share=within_share
        ):
            return False
        # A resend is asked for once after each lookup, so it could miss this process's every turn.
        resend = priority == Priority.UNKNOWN
        if not (past_breaker or resend or traffic.breaker.has_turn(now)):
            return False
        traffic.take()
        if within_share:
            traffic.merchants.charge(merchant, traffic.rate, now)
        if not past_breaker:
            traffic.breaker.take_permit(now, resend=resend)
        return True

    def give_back(self, permit: Permit) -> None:
        provider, priority, taken_at, past_breaker, merchant = permit
        traffic = self._providers[provider]
        traffic.merchants.charge(merchant, traffic.rate, taken_at, calls=-1)
        traffic.give_back()
        if not past_breaker:
            traffic.breaker.return_permit(taken_at, resend=priority == Priority.UNKNOWN)

    def spare(
        self,
        provider: str,
        priority: Priority,
        now: Instant,
        *,
        past_breaker: bool,
        within_share: bool = True,
    ) -> int:
        """How many calls of this priority the provider could take now."""
        if self._closed:
            return 0
        traffic = self._providers[provider]
        reserve = (_RESERVE_WITHIN_SHARE if within_share else _RESERVE_BEYOND_SHARE)[priority]
        room = min(int(traffic.spare(reserve, now)), traffic.free_connections(reserve))
        if not past_breaker and traffic.breaker.state(now) != "closed":
            resend = priority == Priority.UNKNOWN
            room = min(room, int(traffic.breaker.would_admit(now, resend=resend)))
        return max(0, room)

    def began(self, call: ProviderCall) -> None:
        traffic = self._providers[call.attempt.provider]
        traffic.in_flight += 1
        traffic.merchants.began(call.merchant)

    def ended(self, call: ProviderCall, response: ProviderResponse, now: Instant) -> None:
        attempt = call.attempt
        traffic = self._providers[attempt.provider]
        traffic.in_flight -= 1
        traffic.merchants.ended(call.merchant)
        if call.kind != "send":
            return
        self._update_breaker(call, response, now)
        if response.outage and response.code:
            traffic.count_failure(response.code, now)
        if response.is_our_fault:
            return
        traffic.setup_faults.observe(call, response, now)
        if not response.outage:
            refused = response.outcome == "not_processed"
            traffic.refusals_in_a_row = traffic.refusals_in_a_row + 1 if refused else 0
        if attempt.action != "authorize" or response.outcome == "not_processed":
            return
        traffic.latency.observe(now, now - call.decided_at)
        # A shopper who gives up at the bank says nothing of how well a provider approves cards.
        is_card = method_named(attempt.instruction.method).flow == "card"
        # Nor does a card setup, for which the issuer checks no funds.
        if is_card and attempt.amount and response.outcome in ("approved", "declined", "rejected"):
            approved = response.outcome == "approved"
            card, rates = call.card, traffic.by_card
            if card and card not in rates and len(rates) < _MAX_CARD_KINDS:
                rates[card] = ApprovalRate(traffic.overall.ppm(now))
            if card and card in rates:
                rates[card].observe(now, approved=approved)
            traffic.overall.observe(now, approved=approved)

    def _update_breaker(self, call: ProviderCall, response: ProviderResponse, now: Instant) -> None:
        provider = call.attempt.provider
        traffic = self._providers[provider]
        resend = call.attempt.status == "unknown"
        if response.outage:
            # A provider can replay a stored 500 to a resend for a day, even after recovering.
            failed = None if resend and response.outcome == "unknown" else True
        else:
            failed = None if response.outcome in ("not_processed", "unknown") else False
        last = traffic.breaker.change
        traffic.breaker.observe(call.decided_at, now, resend=resend, failed=failed)
        self._follow_breaker(provider, last, now)

    def _follow_breaker(self, provider: str, last: BreakerChange, now: Instant) -> None:
        traffic = self._providers[provider]
        change = traffic.breaker.change
        if change.is_open and not last.is_open:
            log.warning("breaker_opened", provider=provider)
            for other in self._providers.values():
                if other is not traffic:
                    other.ramp_up(now)
        elif last.is_open and not change.is_open:
            log.info("breaker_closed", provider=provider)
            ramp = _Ramp(min(change.at, now), _RECOVERY_STARTS_AT, traffic.rules.breaker.ramp)
            traffic.recovery = traffic.throttle = ramp

    def alerts(self, now: Instant, slow_p95: Duration) -> list[Alert]:
        """The conditions that an operator should look at. Only an open breaker stops traffic."""
        alerts = []
        for provider in self._configured:
            traffic = self._providers[provider]
            if traffic.breaker.state(now) != "closed":
                alerts.append(Alert(provider, "breaker_open"))
            if traffic.refusals_in_a_row >= _WORRYING_REFUSALS:
                alerts.append(Alert(provider, "refusing_calls"))
            if traffic.setup_faults.current(now):
                alerts.append(Alert(provider, "misconfigured"))
            if traffic.latency.p95(now) >= slow_p95:
                alerts.append(Alert(provider, "slow"))
            fall = traffic.overall.long_run_ppm() - traffic.overall.ppm(now)
            if traffic.overall.results >= _RESULTS_TO_JUDGE and fall >= _WORRYING_FALL_PPM:
                alerts.append(Alert(provider, "approvals_falling"))
        return alerts


class NoTraffic:
    """For a process that calls no provider: whatever needs one stays queued for the service."""

    def health(self, provider: str, card: CardKind | None, now: Instant) -> Health:
        return Health("closed", 0, 0, PPM)

    def admit(self, *_: object, **__: object) -> bool:
        return False

    def give_back(self, permit: Permit) -> None:
        pass
