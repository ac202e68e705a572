"""`counterfoil.toml`. A variable such as `COUNTERFOIL_DATABASE__POOL_SIZE` overrides it."""

from functools import partial
from typing import Self

from pydantic import Field, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from domain.bank.cash_book import THE_BANK, accounts_for, allowed_account
from domain.core.policy import Policy
from infra.processes import MAX_PROCESSES
from infra.settings.bank import BankSettings
from infra.settings.bank_accounts import BankAccounts, receiving_account
from infra.settings.base import Secret, in_domain_units
from infra.settings.database import DatabaseSettings
from infra.settings.finance import FinanceSettings
from infra.settings.fraud import FraudSettings
from infra.settings.kafka import KafkaSettings
from infra.settings.limits import LimitSettings
from infra.settings.notifications import NotificationSettings
from infra.settings.payments import (
    BreakerSettings,
    NetworkSettings,
    PaymentSettings,
    RoutingSettings,
)
from infra.settings.providers import Providers
from infra.settings.reconciliation import ReconciliationSettings
from infra.settings.region import RegionSettings
from infra.settings.vault import VaultSettings
from infra.settings.webhooks import WebhookSettings
from orchestration.providers import Provider
from orchestration.traffic import TrafficRules


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="COUNTERFOIL_", env_nested_delimiter="__", hide_input_in_errors=True, frozen=True
    )

    installation: str = Field(pattern=r"^[a-z0-9-]{1,40}$")
    secret: Secret
    sandbox_url: str | None = None
    processes: int | None = Field(default=None, ge=1, le=MAX_PROCESSES)
    """How many `serve` runs. If unset, that follows from its cores and the shards."""
    database: DatabaseSettings = DatabaseSettings()
    providers: Providers = {}
    bank_accounts: BankAccounts = {}
    bank: BankSettings = BankSettings()
    payments: PaymentSettings = PaymentSettings()
    routing: RoutingSettings = RoutingSettings()
    card_networks: NetworkSettings = NetworkSettings()
    breakers: BreakerSettings = BreakerSettings()
    webhooks: WebhookSettings = WebhookSettings()
    reconciliation: ReconciliationSettings = ReconciliationSettings()
    finance: FinanceSettings = FinanceSettings()
    fraud: FraudSettings = FraudSettings()
    region: RegionSettings = RegionSettings()
    kafka: KafkaSettings = KafkaSettings()
    notifications: NotificationSettings = NotificationSettings()
    limits: LimitSettings = LimitSettings()
    vault: VaultSettings | None = None

    @model_validator(mode="after")
    def _bank_rules_fit(self) -> Self:
        if self.bank_accounts and THE_BANK in self.providers:
            raise ValueError(f"with bank accounts, no provider can be named {THE_BANK}")
        allowed = accounts_for(self.providers)
        for name, rule in self.bank.rules.items():
            if not allowed_account(rule.account, allowed):
                choices = f"{', '.join(allowed)} or other_system:NAME"
                raise ValueError(f"bank.rules.{name}.account must be one of {choices}")
            if rule.bank_account not in (None, *self.bank_accounts):
                raise ValueError(f"bank.rules.{name}.bank_account is not in [bank_accounts]")
        if unknown := self.bank.senders.keys() - self.providers.keys():
            raise ValueError(f"bank.senders.{min(unknown)} is not in [providers]")
        return self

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

    def with_shards(self, count: int) -> Self:
        """The same, with only the first `count` shards."""
        first = {"more_shards": self.database.more_shards[: count - 1]}
        return self.model_copy(update={"database": self.database.model_copy(update=first)})

    def traffic_rules(self) -> dict[str, TrafficRules]:
        breaker = self.breakers.rules()
        return {name: each.traffic_rules(breaker) for name, each in self.providers.items()}

    def policy(self, adapters: dict[str, Provider], *, order_key: bytes = b"") -> Policy:
        values = in_domain_units(self.payments) | in_domain_units(self.routing)
        del values["answer_wait"], values["webhook_wait"]
        return Policy(
            providers={name: self.providers[name].terms(name, a) for name, a in adapters.items()},
            network=self.card_networks.rules(),
            risk=self.fraud.policy(),
            order_key=order_key,
            bank_currencies={name: each.currency for name, each in self.bank_accounts.items()},
            receiving_account=partial(receiving_account, self.bank_accounts),
            **values,
        )
