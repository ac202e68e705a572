"""Configures an installation from a running sandbox. The adapters treat it as a real provider."""

from typing import Any

import aiohttp
import structlog
from pydantic import BaseModel, TypeAdapter, ValidationError

from domain.merchants.pricing import ANY_CURRENCY
from domain.payments.methods import METHODS
from infra.providers import registry
from infra.providers.adyen.reports import REPORT_AVAILABLE
from infra.settings.base import SettingsError
from infra.settings.installation import Installation, keep_secret

log = structlog.get_logger()

# Short waits, so that what takes an hour with a real provider can be watched in seconds.
SANDBOX_SETTINGS = {
    "payments": {
        "retry_longest_seconds": 15,
        "check_longest_seconds": 8,
        "webhook_wait_seconds": 5,
    },
    "webhooks": {"backfill_every_seconds": 30, "backfill_overlap_seconds": 5},
    "breakers": {"open_first_seconds": 1, "open_longest_seconds": 4, "ramp_seconds": 5},
}
_PROVIDER_SETTINGS = {
    "timeout_seconds": 2,
    "not_found_is_final_after_seconds": 10,
    "calls_per_second": 100_000,
    "max_connections": 256,
    "multiple_captures": True,
}


class _Fee(BaseModel):
    percent: str = "0"
    fixed: int = 0


class SandboxProvider(BaseModel):
    name: str
    protocol: str
    url: str
    api_key: str
    webhook_secret: str | None = None
    report_api_key: str | None = None
    account: str | None = None
    fee: _Fee = _Fee()


async def control(url: str, method: str, route: str, body: Any = None) -> bytes:
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10)) as session,
            session.request(method, f"{url.rstrip('/')}/control/{route}", json=body) as response,
        ):
            response.raise_for_status()
            return await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise SettingsError(
            f"No sandbox answers at {url} ({type(error).__name__}). "
            "Start one with `counterfoil sandbox`."
        ) from None


async def sandbox_providers(url: str) -> list[SandboxProvider]:
    try:
        listing = TypeAdapter(dict[str, list[SandboxProvider]])
        return listing.validate_json(await control(url, "GET", "providers"))["data"]
    except (ValidationError, KeyError):
        raise SettingsError(f"What answers at {url} is not a Counterfoil sandbox.") from None


def configure_providers(installation: Installation, providers: list[SandboxProvider]) -> None:
    """A sandbox has new ports and keys at each start. Other settings are left as they are."""
    folder = installation.folder
    with installation.edit() as document:
        tables = document.setdefault("providers", {})
        for provider in providers:
            name = provider.name
            if name not in tables:
                fee = {"percent": provider.fee.percent, "fixed": {ANY_CURRENCY: provider.fee.fixed}}
                tables[name] = {"protocol": provider.protocol, **_PROVIDER_SETTINGS, "fee": fee}
                tables[name]["payment_methods"] = list(METHODS)
            table = tables[name]
            table["url"] = provider.url
            table["api_key"] = keep_secret(folder, f"{name}.api_key", provider.api_key)
            if provider.webhook_secret:
                secret = keep_secret(folder, f"{name}.webhook_secret", provider.webhook_secret)
                table["webhook_secrets"] = [secret]
            if key := provider.report_api_key:
                table["report_api_key"] = keep_secret(folder, f"{name}.report_api_key", key)
            if provider.account:
                table["account"] = provider.account


async def link_to_sandbox(installation: Installation, own_url: str) -> None:
    """Follow a restarted sandbox, and have its webhooks sent to this process."""
    settings = installation.settings
    if settings.sandbox_url is None:
        return
    try:
        listed = await sandbox_providers(settings.sandbox_url)
        ours = [provider for provider in listed if provider.name in settings.providers]
        if moved := [provider for provider in ours if _has_new_key(installation, provider)]:
            configure_providers(installation, moved)
    except SettingsError as error:
        log.warning("sandbox_not_linked", why=str(error))
    else:
        # In a pair, the region that holds the lease asks for them.
        if not settings.region.is_paired:
            await ask_for_webhooks(installation, own_url)


async def ask_for_webhooks(installation: Installation, own_url: str) -> None:
    settings = installation.settings
    if settings.sandbox_url is None:
        return
    try:
        for provider in await sandbox_providers(settings.sandbox_url):
            if provider.name in settings.providers:
                types = registry.webhook_types(provider.protocol)
                if provider.report_api_key and settings.providers[provider.name].fetch:
                    types += (REPORT_AVAILABLE,)
                endpoint = {
                    "name": settings.installation,
                    "url": f"{own_url}/webhooks/{provider.name}",
                    "types": types,
                }
                await control(settings.sandbox_url, "POST", f"{provider.name}/webhooks", endpoint)
    except SettingsError as error:
        log.warning("sandbox_not_linked", why=str(error))


def _has_new_key(installation: Installation, provider: SandboxProvider) -> bool:
    key = installation.settings.providers[provider.name].api_key
    made_by_us = key.file is not None and key.file.name == f"{provider.name}.api_key"
    return made_by_us and key.read(installation.folder) != provider.api_key
