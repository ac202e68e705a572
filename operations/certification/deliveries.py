"""Watching the running service receive a provider's webhooks."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from domain.payments.providers import AttemptEvent, DisputeEvent, ProviderResponse
from infra.inbox.receipts import Receipts
from infra.postgres.database import Database
from orchestration.providers import Provider, RawEvent, UnreadableWebhookError

_POLL_SECONDS = 0.2

_ARRIVED = """
SELECT id, type, subject, payload FROM inbox JOIN inbox_payloads USING (number)
WHERE number > %s AND provider = %s AND subject = ANY(%s) AND type = ANY(%s) ORDER BY number
"""
_ABOUT = """
SELECT id, type, subject, payload FROM inbox JOIN inbox_payloads USING (number)
WHERE number > %s AND provider = %s AND subject = %s
"""


class Expected(NamedTuple):
    event_type: str
    subject: str
    """The provider's id of the payment."""


class Deliveries:
    """The webhooks that have arrived since this was made."""

    def __init__(
        self, database: Database, name: str, provider: Provider, began: tuple[datetime, int]
    ) -> None:
        self._database = database
        self._receipts = Receipts(database)
        self._name = name
        self._provider = provider
        self._began_at, self._last_number = began
        self.arrived: dict[Expected, RawEvent] = {}

    @classmethod
    async def watch(cls, database: Database, name: str, provider: Provider) -> "Deliveries":
        ((now, number),) = await database.fetch_all(
            "SELECT now(), coalesce(max(number), 0) FROM inbox"
        )
        return cls(database, name, provider, (now, number))

    async def is_served(self) -> bool:
        ((served,),) = await self._database.fetch_all(
            "SELECT serving AND lease_until > now() FROM shard"
        )
        return bool(served)

    async def wait_for(self, expected: Collection[Expected], seconds: float) -> None:
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + seconds
        while True:
            await self._read(expected)
            if self.arrived.keys() >= set(expected) or loop.time() >= give_up_at:
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def result_of(
        self, expected: Expected, receipt: ProviderResponse, seconds: float
    ) -> ProviderResponse:
        """The result of one among several like requests, or its receipt if none arrives."""
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + seconds
        while True:
            await self._read([expected])
            report = self.report_in(expected)
            if report and report.answer.provider_ref == receipt.provider_ref:
                return report.answer
            if loop.time() >= give_up_at:
                return receipt
            await asyncio.sleep(_POLL_SECONDS)

    async def dispute_of(self, payment_ref: str, seconds: float) -> str | None:
        """The provider's id of this payment's dispute, once a webhook has reported one."""
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + seconds
        while True:
            values = [self._last_number, self._name, payment_ref]
            for row in await self._database.fetch_all(_ABOUT, values):
                with suppress(UnreadableWebhookError):
                    for event in self._provider.parse(RawEvent._make(row)):
                        if isinstance(event, DisputeEvent):
                            return event.dispute_ref
            if loop.time() >= give_up_at:
                return None
            await asyncio.sleep(_POLL_SECONDS)

    async def refusals(self) -> set[str]:
        return await self._receipts.since(self._name, "refused", self._began_at)

    def report_in(self, expected: Expected) -> AttemptEvent | None:
        """What the webhook says, if it has arrived and can be read."""
        raw_event = self.arrived.get(expected)
        try:
            events = self._provider.parse(raw_event) if raw_event else ()
        except UnreadableWebhookError:
            return None
        return next((each for each in events if isinstance(each, AttemptEvent)), None)

    async def _read(self, expected: Collection[Expected]) -> None:
        delivered = await self._receipts.since(self._name, "accepted", self._began_at)
        subjects = [each.subject for each in expected]
        rows = await self._database.fetch_all(
            _ARRIVED, [self._last_number, self._name, subjects, list(delivered)]
        )
        for raw_event in map(RawEvent._make, rows):
            self.arrived[Expected(raw_event.type, raw_event.subject)] = raw_event
