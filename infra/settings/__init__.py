"""`counterfoil.toml`. A variable such as `COUNTERFOIL_DATABASE__POOL_SIZE` overrides it."""

from pydantic import Field
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from domain.policy import Policy
from infra.settings.base import Seconds, Secret, Section, in_domain_units
from infra.settings.finance import FinanceSettings
from infra.settings.fraud import FraudSettings
from infra.settings.kafka import KafkaSettings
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


class ShardSettings(Section):
    url: Secret | None = None
    """Without one, it shares the first shard's server."""


class DatabaseSettings(Section):
    url: Secret | None = None
    """Without one, the installation keeps a private cluster."""
    schema_name: str = Field(default="counterfoil", pattern=r"^[a-z][a-z0-9_]{0,39}$")
    pool_size: int = Field(default=8, ge=2)
    lease_seconds: float = Field(default=5, ge=0.5, le=300)
    read_wait_seconds: Seconds = 5
    forwarding_host: str = "127.0.0.1"
    forwarding_port: int = Field(default=0, ge=0, le=65_000)
    more_shards: tuple[ShardSettings, ...] = Field(default=(), max_length=255)

    @property
    def shard_count(self) -> int:
        return 1 + len(self.more_shards)

    def url_of(self, shard: int) -> Secret | None:
        return (self.more_shards[shard - 1].url if shard else None) or self.url

    def schema_of(self, shard: int) -> str:
        return f"{self.schema_name}_{shard}" if shard else self.schema_name


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="COUNTERFOIL_", env_nested_delimiter="__", hide_input_in_errors=True, frozen=True
    )

    installation: str = Field(pattern=r"^[a-z0-9-]{1,40}$")
    secret: Secret
    sandbox_url: str | None = None
    database: DatabaseSettings = DatabaseSettings()
    providers: Providers = {}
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

    def policy(self, adapters: dict[str, Provider]) -> Policy:
        values = in_domain_units(self.payments) | in_domain_units(self.routing)
        del values["answer_wait"]
        return Policy(
            providers={name: self.providers[name].terms(name, a) for name, a in adapters.items()},
            network=self.card_networks.rules(),
            risk=self.fraud.policy(),
            **values,
        )
