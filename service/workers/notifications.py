"""Each shard delivers its own merchants' webhooks, and records its progress in the log."""

import asyncio
from contextlib import suppress
from functools import partial

from prometheus_client import Counter

from domain.core.values import DAY
from domain.merchants.endpoints import RecordCheckpoint
from infra.notifications.addresses import AddressGuard
from infra.notifications.delivery_log import expire_and_purge, unrecorded_progress
from infra.notifications.outbox import PostgresOutbox
from infra.notifications.platform_endpoints import copy_platform_endpoints
from infra.notifications.sender import Sender
from infra.notifications.signing import Signer
from infra.observability.workers import Worker
from infra.security.keyring import endpoint_sealer
from infra.settings.base import duration
from orchestration.notifications.deliveries import Delivery, EndpointResponse
from orchestration.notifications.sender import WebhookSender
from orchestration.ports import UnavailableError
from service.parts import Service

_NOTES_AT_ONCE = 200

_CALLS = Counter("counterfoil_merchant_webhook_calls", "Calls to merchants' endpoints", ["outcome"])


def shard_workers(service: Service) -> dict[str, Worker]:
    senders: list[WebhookSender] = []
    workers: dict[str, Worker] = {
        "notifications": partial(_deliver, service, senders),
        "notifications_upkeep": partial(_record_progress_and_purge, service, senders),
    }
    if service.number:
        workers["platform_endpoints"] = partial(_follow_platform_endpoints, service)
    return workers


async def _follow_platform_endpoints(service: Service) -> None:
    """Makes up for a change that did not reach this shard, since shards share no transaction."""
    while True:
        with suppress(UnavailableError):
            await copy_platform_endpoints(service.shards[0].reads, service.reads, service.shard)
        await asyncio.sleep(10)


async def _deliver(service: Service, senders: list[WebhookSender]) -> None:
    settings = service.settings.notifications
    # If the read models lagged, a queued event would be mistaken for a lost one.
    await service.reads.catch_up()
    outbox = PostgresOutbox(
        service.database,
        lambda: service.follower.position,
        duration(settings.retry_for_seconds),
        service.texts,
    )
    guard = AddressGuard(
        allow_private=settings.allow_private_addresses, threads=settings.calls_per_shard
    )
    keyring = service.installation.keyring
    signer, sealer = Signer(keyring), endpoint_sealer(keyring)
    async with Sender(guard, signer, sealer, service.clock, settings.timeout_seconds) as s:
        senders[:] = [WebhookSender(outbox, partial(_send, s), settings.rules(), service.clock)]
        await senders[0].run()


async def _send(sender: Sender, delivery: Delivery) -> EndpointResponse:
    response = await sender.send(delivery)
    _CALLS.labels("accepted" if response.accepted else response.error or "refused").inc()
    return response


async def _record_progress_and_purge(service: Service, senders: list[WebhookSender]) -> None:
    settings = service.settings.notifications
    while True:
        await asyncio.sleep(settings.note_progress_every_seconds)
        now = service.clock()
        async with service.reads.fresh(60) as connection:
            progress = await unrecorded_progress(connection)
        notes = [RecordCheckpoint(progress=each, at=now) for each in progress]
        for start in range(0, len(notes), _NOTES_AT_ONCE):
            await asyncio.gather(*map(service.shard.submit, notes[start : start + _NOTES_AT_ONCE]))
        down = [endpoint_id for sender in senders for endpoint_id in sender.limiter.down()]
        before = now - settings.keep_deliveries_days * DAY
        await expire_and_purge(service.database, down, now=now, before=before)
