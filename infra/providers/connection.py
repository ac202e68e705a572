"""What an adapter needs to reach one provider account, with secrets already resolved."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class VaultAddress:
    url: str
    key: str = field(repr=False)
    domain: str
    ca_file: str | None = None


@dataclass(frozen=True, kw_only=True)
class Connection:
    api_key: str = field(repr=False)
    webhook_secrets: tuple[str, ...] = field(default=(), repr=False)
    live: bool = False
    url: str | None = None
    """Replaces the provider's own base URL: a sandbox on loopback, or a proxy with TLS."""
    live_prefix: str | None = None
    account: str | None = None
    methods: frozenset[str] = frozenset()
    """The payment methods that the account should have enabled."""
    ca_file: str | None = None
    max_connections: int = 100
    webhook_tolerance_seconds: int = 300
    vault: VaultAddress | None = None
