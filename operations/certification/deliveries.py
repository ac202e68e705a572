"""Watching the running service receive a provider's webhooks."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from domain.payments.providers import AttemptEvent, DisputeEvent, ProviderResponse
from infra.inbox.payloads import unpack
from infra.inbox.receipts import Receipts
from infra.inbox.store import WITH_PAYLOAD
from infra.postgres.database import Database
from orchestration.providers import Provider, RawEvent, UnreadableWebhookError

_POLL_SECONDS = 0.2

_ABOUT = f"""
SELECT id, type, subject, payload, format FROM inbox_events AS webhook {WITH_PAYLOAD}
WHERE number + 0 > %s AND provider = %s AND subject = ANY(%s) ORDER BY number + 0
"""


class Expected(NamedTuple):
    event_type: str
    subject: str
    """The provider's id of the payment."""


class Deliveries:
    """The webhooks that have arrived since this was made."""

    def __init__(
        self, last_numbers: dict[Database, int], name: str, provider: Provider, began_at: datetime
    ) -> None:
        self._last_numbers = last_numbers
        self._database = next(iter(last_numbers))
        self._receipts = Receipts(self._database)
        self._name = name
        self._provider = provider
        self._began_at = began_at
        self.arrived: dict[Expected, RawEvent] = {}

    @classmethod
    async def watch(cls, shards: Sequence[Database], name: str, provider: Provider) -> "Deliveries":
        (now,) = await shards[0].fetch_one("SELECT now()")
        query = "SELECT coalesce(max(number), 0) FROM inbox_events"
        return cls({each: (await each.fetch_one(query))[0] for each in shards}, name, provider, now)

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
            for raw_event in await self._about([payment_ref]):
                with suppress(UnreadableWebhookError):
                    for event in self._provider.parse(raw_event):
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
        for raw_event in await self._about([each.subject for each in expected]):
            if raw_event.type in delivered:
                self.arrived[Expected(raw_event.type, raw_event.subject)] = raw_event

    async def _about(self, subjects: list[str]) -> list[RawEvent]:
        return [
            unpack(*row)
            for database, after in self._last_numbers.items()
            for row in await database.fetch_all(_ABOUT, [after, self._name, subjects])
        ]
