"""Connects the configured fraud vendor, behind its rate limit and circuit breaker."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import NamedTuple, cast

from infra.clock import system_clock
from infra.processes import PROCESSES, SharedNumbers
from infra.providers.connection import Connection
from infra.risk.minfraud import MinFraud
from infra.risk.store import Keys
from infra.settings.base import SettingsError
from infra.settings.installation import Installation
from infra.tasks import end_tasks
from orchestration.risk.gate import VendorGate
from orchestration.risk.screening import Screener

_BUCKET = SharedNumbers(2)


class Fraud(NamedTuple):
    """The screener of new payments, and the keys that protect shoppers' details."""

    screener: Screener
    keys: Keys


@asynccontextmanager
async def open_fraud(installation: Installation) -> AsyncIterator[Fraud | None]:
    settings = installation.settings.fraud
    if (account := settings.minfraud) is None:
        yield None
        return
    at_once = max(1, settings.calls_at_once // PROCESSES.count)
    rules = replace(settings.gate_rules(), calls_at_once=at_once)
    connection = Connection(
        api_key=account.license_key.read(installation.folder),
        url=account.url,
        max_connections=2 * at_once,
    )
    try:
        vendor = MinFraud(account.account_id, connection)
    except ValueError as error:
        raise SettingsError(f"fraud.minfraud: {error}") from None
    bucket = cast(list[float], _BUCKET.cells) if PROCESSES.count > 1 else None
    screener = Screener(VendorGate(vendor, rules, system_clock, bucket), system_clock)
    warming = asyncio.create_task(vendor.keep_warm())
    try:
        yield Fraud(screener, Keys(installation))
    finally:
        await end_tasks([warming])
        await screener.drain()
        await vendor.close()
