"""`counterfoil.toml`: every setting, its default, and what the rest of the code makes of it."""

import os
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from domain.ids import PPM
from domain.money import known_currency
from domain.policy import NetworkRules, Policy, ProviderTerms
from domain.pricing import Quote
from domain.values import SECOND, Duration
from infra.providers.connection import Connection
from orchestration.breaker import BreakerRules
from orchestration.providers import Provider
from orchestration.traffic import TrafficRules

PROVIDER_NAME = r"^[a-z][a-z0-9_]{0,15}$"

Seconds = Annotated[float, Field(gt=0, le=10 * 365 * 86_400)]
Percent = Annotated[float, Field(ge=0, le=100)]

_POLICY, _NETWORK, _BREAKER = Policy(), NetworkRules(), BreakerRules()


class SettingsError(Exception):
    """The message names the file or setting, and never quotes a secret."""


def duration(seconds: float) -> Duration:
    return round(seconds * SECOND)


def _ppm(percent: float) -> int:
    return round(percent * PPM / 100)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class Secret(Section):
    """Where a secret is kept. It is never written in the settings themselves."""

    env: str | None = None
    file: Path | None = None

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if (self.env is None) == (self.file is None):
            raise ValueError('give either { env = "NAME" } or { file = "PATH" }')
        return self

    def read(self, folder: Path) -> str:
        if self.file is None:
            secret = os.environ.get(self.env or "", "")
        else:
            try:
                secret = (folder / self.file).read_text(encoding="utf-8-sig")
            except (OSError, UnicodeDecodeError) as error:
                why = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
                raise SettingsError(f"{folder / self.file} cannot be read: {why}") from None
        if not secret.strip():
            place = folder / self.file if self.file else f"The environment variable {self.env}"
            raise SettingsError(f"{place} is empty or not set.")
        return secret.strip()


class ProviderSettings(Section):
    protocol: str
    api_key: Secret
    webhook_secrets: tuple[Secret, ...] = ()
    live: bool = False
    url: str | None = None
    live_prefix: str | None = None
    account: str | None = None
    ca_file: Path | None = None

    timeout_seconds: Seconds = 30
    not_found_is_final_after_seconds: Seconds = 3600
    max_connections: int = Field(default=100, ge=1)
    calls_per_second: int = Field(default=25, ge=1)
    webhook_tolerance_seconds: int = 300

    fee: Quote = Quote()
    expected_approval_percent: Percent = 90
    currencies: frozenset[Annotated[str, AfterValidator(known_currency)]] | None = None
    countries: frozenset[Annotated[str, Field(pattern="^[A-Z]{2}$")]] | None = None
    card_brands: frozenset[Annotated[str, Field(pattern="^[a-z_]+$")]] | None = None
    blocked_mccs: frozenset[Annotated[str, Field(pattern="^[0-9]{4}$")]] = frozenset()
    needs_merchant_account: bool = False

    def connection(self, folder: Path) -> Connection:
        return Connection(
            api_key=self.api_key.read(folder),
            webhook_secrets=tuple(secret.read(folder) for secret in self.webhook_secrets),
            live=self.live,
            url=self.url,
            live_prefix=self.live_prefix,
            account=self.account,
            ca_file=str(folder / self.ca_file) if self.ca_file else None,
            max_connections=self.max_connections,
            webhook_tolerance_seconds=self.webhook_tolerance_seconds,
        )

    def terms(self, name: str, adapter: Provider) -> ProviderTerms:
        return ProviderTerms(
            name=name,
            endpoint=adapter.endpoint,
            account=adapter.account,
            has_lookup=adapter.has_lookup,
            key_lifetime=adapter.key_lifetime,
            cannot_carry=adapter.cannot_carry,
            timeout=duration(self.timeout_seconds),
            not_found_is_final_after=duration(self.not_found_is_final_after_seconds),
            fee=self.fee.pricing(),
            currencies=self.currencies,
            countries=self.countries,
            card_brands=self.card_brands,
            blocked_mccs=self.blocked_mccs,
            needs_merchant_account=self.needs_merchant_account,
        )

    def traffic_rules(self, breaker: BreakerRules) -> TrafficRules:
        return TrafficRules(
            calls_per_second=self.calls_per_second,
            max_connections=self.max_connections,
            timeout=duration(self.timeout_seconds),
            approval_prior_ppm=_ppm(self.expected_approval_percent),
            breaker=breaker,
        )


class PaymentSettings(Section):
    answer_wait_seconds: float = Field(default=3, ge=0, le=60)
    retry_first_seconds: Seconds = _POLICY.retry_first / SECOND
    retry_longest_seconds: Seconds = _POLICY.retry_longest / SECOND
    max_retries: int = Field(default=_POLICY.max_retries, ge=0, le=100)
    check_first_seconds: Seconds = _POLICY.check_first / SECOND
    check_longest_seconds: Seconds = _POLICY.check_longest / SECOND
    unknown_alert_after_seconds: Seconds = _POLICY.unknown_alert_after / SECOND
    pending_alert_after_seconds: Seconds = _POLICY.pending_alert_after / SECOND
    watch_abandoned_for_seconds: Seconds = _POLICY.watch_abandoned_for / SECOND
    shopper_payment_lifetime_seconds: Seconds = _POLICY.shopper_payment_lifetime / SECOND
    unattended_payment_lifetime_seconds: Seconds = _POLICY.unattended_payment_lifetime / SECOND
    authorization_lifetime_seconds: Seconds = _POLICY.authorization_lifetime / SECOND
    reauthorize_before_expiry_seconds: Seconds = _POLICY.reauthorize_before_expiry / SECOND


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

    def rules(self) -> BreakerRules:
        return BreakerRules(**_in_domain_units(self))


class DatabaseSettings(Section):
    url: Secret | None = None
    """Without one, the installation keeps a private cluster."""
    schema_name: str = Field(default="counterfoil", pattern=r"^[a-z][a-z0-9_]{0,39}$")
    pool_size: int = Field(default=8, ge=2)
    lease_seconds: float = Field(default=5, ge=0.5, le=300)
    read_wait_seconds: Seconds = 5
    forwarding_host: str = "127.0.0.1"
    forwarding_port: int = Field(default=0, ge=0, le=65535)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="COUNTERFOIL_", env_nested_delimiter="__", hide_input_in_errors=True, frozen=True
    )

    installation: str = Field(pattern=r"^[a-z0-9-]{1,40}$")
    secret: Secret
    sandbox_url: str | None = None
    database: DatabaseSettings = DatabaseSettings()
    providers: dict[Annotated[str, Field(pattern=PROVIDER_NAME)], ProviderSettings] = {}
    payments: PaymentSettings = PaymentSettings()
    routing: RoutingSettings = RoutingSettings()
    card_networks: NetworkSettings = NetworkSettings()
    breakers: BreakerSettings = BreakerSettings()

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings

    def policy(self, adapters: dict[str, Provider]) -> Policy:
        values = _in_domain_units(self.payments) | _in_domain_units(self.routing)
        del values["answer_wait"]
        return Policy(
            providers={name: self.providers[name].terms(name, a) for name, a in adapters.items()},
            network=self.card_networks.rules(),
            **values,
        )


def _in_domain_units(section: Section) -> dict[str, int]:
    """People write seconds and percentages; the domain counts in whole, smaller units."""
    values = {}
    for name, value in section:
        if name.endswith("_seconds"):
            values[name.removesuffix("_seconds")] = duration(value)
        elif name.endswith("_percent"):
            values[name.removesuffix("percent") + "ppm"] = _ppm(value)
        else:
            values[name] = value
    return values
