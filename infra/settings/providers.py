"""`[providers.NAME]`: one account at one provider."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, IPvAnyNetwork

from domain.core.money import known_currency
from domain.core.policy import ProviderTerms
from domain.merchants.pricing import Pricing, Quote
from domain.payments.methods import MethodType
from infra.providers.connection import Connection
from infra.providers.transport import base_url
from infra.settings.base import Percent, Seconds, Secret, Section, duration, ppm
from infra.settings.finance import TimeZone
from orchestration.breaker import BreakerRules
from orchestration.providers import Provider
from orchestration.traffic import TrafficRules

PROVIDER_NAME = r"^[a-z][a-z0-9_]{0,15}$"


class ProviderSettings(Section):
    protocol: str
    api_key: Secret
    webhook_secrets: tuple[Secret, ...] = ()
    live: bool = False
    url: str | None = None
    live_prefix: str | None = None
    account: str | None = None
    other_accounts: frozenset[str] = frozenset()
    """Other accounts whose settlement lines belong to this provider, such as a former one."""
    report_time_zone: TimeZone | None = None
    ca_file: Path | None = None

    fetch: bool = False
    """Whether its settlement lines are fetched."""
    fetch_every_seconds: Seconds = 3600
    report_api_key: Secret | None = None
    report_url: Annotated[str, AfterValidator(base_url)] | None = None
    """Replaces Adyen's own hosts for reports."""

    timeout_seconds: Seconds = 30
    not_found_is_final_after_seconds: Seconds = 3600
    max_connections: int = Field(default=100, ge=1)
    calls_per_second: int = Field(default=25, ge=1)
    webhook_tolerance_seconds: int = 300
    webhook_sources: tuple[IPvAnyNetwork, ...] | None = None

    payment_methods: frozenset[MethodType] = Field(default=frozenset({"card"}), min_length=1)
    """Each must also be switched on in the provider's own dashboard."""
    fee: Quote = Quote()
    method_fees: dict[MethodType, Quote] = {}
    refund_fee: Quote | None = None
    dispute_fee: Quote | None = None
    expected_approval_percent: Percent = 90
    currencies: frozenset[Annotated[str, AfterValidator(known_currency)]] | None = None
    countries: frozenset[Annotated[str, Field(pattern="^[A-Z]{2}$")]] | None = None
    card_brands: frozenset[Annotated[str, Field(pattern="^[a-z_]+$")]] | None = None
    blocked_mccs: frozenset[Annotated[str, Field(pattern="^[0-9]{4}$")]] = frozenset()
    needs_merchant_account: bool = False
    multiple_captures: bool = False
    """Whether the provider has enabled several captures of one hold on this account."""

    def connection(self, folder: Path) -> Connection:
        return Connection(
            api_key=self.api_key.read(folder),
            webhook_secrets=tuple(secret.read(folder) for secret in self.webhook_secrets),
            live=self.live,
            url=self.url,
            live_prefix=self.live_prefix,
            account=self.account,
            methods=self.payment_methods,
            ca_file=str(folder / self.ca_file) if self.ca_file else None,
            max_connections=self.max_connections,
            webhook_tolerance_seconds=self.webhook_tolerance_seconds,
        )

    def terms(self, name: str, adapter: Provider) -> ProviderTerms:
        fees: dict[str, Pricing] = {k: quote.pricing() for k, quote in self.method_fees.items()}
        return ProviderTerms(
            name=name,
            endpoint=adapter.endpoint,
            account=adapter.account,
            has_lookup=adapter.has_lookup,
            retries_failures=adapter.retries_failures,
            multiple_captures=self.multiple_captures,
            has_final_capture=adapter.has_final_capture,
            saves_vault_cards=adapter.saves_vault_cards,
            key_lifetime=adapter.key_lifetime,
            cannot_carry=adapter.cannot_carry,
            cannot_charge=adapter.cannot_charge,
            takes_checkout_details=adapter.takes_checkout_details,
            timeout=duration(self.timeout_seconds),
            not_found_is_final_after=duration(self.not_found_is_final_after_seconds),
            fee=self.fee.pricing(),
            refund_fee=self.refund_fee.pricing() if self.refund_fee else None,
            dispute_fee=self.dispute_fee.pricing() if self.dispute_fee else None,
            currencies=self.currencies,
            countries=self.countries,
            card_brands=self.card_brands,
            blocked_mccs=self.blocked_mccs,
            needs_merchant_account=self.needs_merchant_account,
            methods={
                kind: replace(limits, fee=fees.get(kind))
                for kind, limits in adapter.methods.items()
                if kind in self.payment_methods
            },
            credited_early=adapter.credited_early,
        )

    def traffic_rules(self, breaker: BreakerRules) -> TrafficRules:
        return TrafficRules(
            calls_per_second=self.calls_per_second,
            max_connections=self.max_connections,
            timeout=duration(self.timeout_seconds),
            approval_prior_ppm=ppm(self.expected_approval_percent),
            breaker=breaker,
        )


def all_live_or_all_test(providers: dict[str, ProviderSettings]) -> dict[str, ProviderSettings]:
    if len({provider.live for provider in providers.values()}) > 1:
        raise ValueError(
            "live and test providers cannot share an installation, since a test card would "
            "credit a merchant with money that can be paid out"
        )
    return providers


Providers = Annotated[
    dict[Annotated[str, Field(pattern=PROVIDER_NAME)], ProviderSettings],
    AfterValidator(all_live_or_all_test),
]
