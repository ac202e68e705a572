"""The sections on retries, routing, card networks and breakers. The domain has the defaults."""

from pydantic import Field

from domain.core.ids import PPM
from domain.core.policy import NetworkRules, Policy
from domain.core.values import SECOND
from infra.settings.base import Percent, Seconds, Section, duration, in_domain_units
from orchestration.breaker import BreakerRules

_POLICY, _NETWORK, _BREAKER = Policy(), NetworkRules(), BreakerRules()


class PaymentSettings(Section):
    answer_wait_seconds: float = Field(default=3, ge=0, le=60)
    webhook_wait_seconds: Seconds = 300
    retry_first_seconds: Seconds = _POLICY.retry_first / SECOND
    retry_longest_seconds: Seconds = _POLICY.retry_longest / SECOND
    max_retries: int = Field(default=_POLICY.max_retries, ge=0, le=100)
    check_first_seconds: Seconds = _POLICY.check_first / SECOND
    check_longest_seconds: Seconds = _POLICY.check_longest / SECOND
    unknown_alert_after_seconds: Seconds = _POLICY.unknown_alert_after / SECOND
    pending_alert_after_seconds: Seconds = _POLICY.pending_alert_after / SECOND
    pending_refund_alert_after_seconds: Seconds = _POLICY.pending_refund_alert_after / SECOND
    watch_abandoned_for_seconds: Seconds = _POLICY.watch_abandoned_for / SECOND
    provider_retry_window_seconds: Seconds = _POLICY.provider_retry_window / SECOND
    shopper_payment_lifetime_seconds: Seconds = _POLICY.shopper_payment_lifetime / SECOND
    unattended_payment_lifetime_seconds: Seconds = _POLICY.unattended_payment_lifetime / SECOND
    authorization_lifetime_seconds: Seconds = _POLICY.authorization_lifetime / SECOND
    reauthorize_before_expiry_seconds: Seconds = _POLICY.reauthorize_before_expiry / SECOND
    debit_release_after_seconds: float = Field(
        default=_POLICY.debit_release_after / SECOND, ge=0, le=730 * 86_400
    )


class RoutingSettings(Section):
    warm_percent: Percent = _POLICY.warm_ppm * 100 / PPM
    slow_p95_seconds: Seconds = _POLICY.slow_p95 / SECOND
    slow_penalty_percent: Percent = _POLICY.slow_penalty_ppm * 100 / PPM
    max_cascades: int = Field(default=_POLICY.max_cascades, ge=0, le=10)


class NetworkSettings(Section):
    never_retry_codes: frozenset[str] = _NETWORK.never_retry_codes
    never_retry_advice: frozenset[str] = _NETWORK.never_retry_advice
    advice_wait_seconds: dict[str, Seconds] = {
        code: wait / SECOND for code, wait in _NETWORK.advice_waits.items()
    }
    max_declines_per_day: int = Field(default=_NETWORK.max_declines_per_day, ge=1)
    max_declines_per_30_days: int = Field(default=_NETWORK.max_declines_per_30_days, ge=1)

    def rules(self) -> NetworkRules:
        waits = {code: duration(wait) for code, wait in self.advice_wait_seconds.items()}
        return NetworkRules(advice_waits=waits, **self.model_dump(exclude={"advice_wait_seconds"}))


class BreakerSettings(Section):
    window_seconds: Seconds = _BREAKER.window / SECOND
    window_calls: int = Field(default=_BREAKER.window_calls, ge=1)
    min_failures: int = Field(default=_BREAKER.min_failures, ge=1)
    failure_percent: Percent = _BREAKER.failure_ppm * 100 / PPM
    open_first_seconds: Seconds = _BREAKER.open_first / SECOND
    open_longest_seconds: Seconds = _BREAKER.open_longest / SECOND
    probes: int = Field(default=_BREAKER.probes, ge=1)
    ramp_seconds: Seconds = _BREAKER.ramp / SECOND
    forgiven_after_seconds: Seconds = _BREAKER.forgiven_after / SECOND

    def rules(self) -> BreakerRules:
        return BreakerRules(**in_domain_units(self))
