"""`counterfoil.toml`. A variable such as `COUNTERFOIL_DATABASE__POOL_SIZE` overrides it."""

from pydantic import Field
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from domain.core.policy import Policy
from infra.settings.bank_accounts import BankAccounts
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


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="COUNTERFOIL_", env_nested_delimiter="__", hide_input_in_errors=True, frozen=True
    )

    installation: str = Field(pattern=r"^[a-z0-9-]{1,40}$")
    secret: Secret
    sandbox_url: str | None = None
    database: DatabaseSettings = DatabaseSettings()
    providers: Providers = {}
    bank_accounts: BankAccounts = {}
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

    def policy(self, adapters: dict[str, Provider], *, order_key: bytes = b"") -> Policy:
        values = in_domain_units(self.payments) | in_domain_units(self.routing)
        del values["answer_wait"], values["webhook_wait"]
        return Policy(
            providers={name: self.providers[name].terms(name, a) for name, a in adapters.items()},
            network=self.card_networks.rules(),
            risk=self.fraud.policy(),
            order_key=order_key,
            **values,
        )
