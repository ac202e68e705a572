"""Opens an installation's `Service`, for the server and for the command line."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import structlog

from infra.event_store.absent_shards import admit_absent, open_to_serve
from infra.event_store.databases import open_databases
from infra.kafka.feeds import check_clusters
from infra.observability.workers import PROCESS_WORKERS
from infra.postgres.database import Database
from infra.regions.home_only import require_home, why_not_the_home
from infra.regions.other_domains import open_other_domains
from infra.regions.paired_shard import PairedShard
from infra.regions.peer import Peer
from infra.regions.region_state import RegionState
from infra.risk.wiring import open_fraud
from infra.security.secret_keys import follow_rotations, recognize_secret
from infra.settings.base import SettingsError
from infra.settings.installation import Installation
from infra.tasks import end_tasks
from orchestration.ports import UnavailableError
from service.parts import Service
from service.process import Process, WorkerFactory, close_providers

log = structlog.get_logger()


@asynccontextmanager
async def open_paired_shards(
    installation: Installation, databases: list[Database]
) -> AsyncIterator[list[PairedShard]]:
    settings = installation.settings
    if not (settings.region.is_paired and settings.kafka.servers):
        raise SettingsError(
            "A region with a standby needs `kafka.servers`, and `name`, `peer_url` and `witness` "
            "under [region]."
        )
    check_clusters(installation)
    await recognize_secret(installation, databases)
    peer = Peer(installation)
    await peer.earlier_release.load(databases[0])
    try:
        yield [PairedShard(installation, *numbered, peer) for numbered in enumerate(databases)]
    finally:
        await peer.close()


@asynccontextmanager
async def paired_shards_in(folder: Path) -> AsyncIterator[list[PairedShard]]:
    """Opens a paired region's shards without taking their leases."""
    installation = Installation.load(folder)
    async with (
        open_databases(installation) as databases,
        open_paired_shards(installation, databases) as shards,
    ):
        yield shards


@asynccontextmanager
async def open_service(
    installation: Installation, *, serving: bool, workers_of: WorkerFactory = lambda _: {}
) -> AsyncIterator[Service]:
    """Opens the service and returns its first shard."""
    async with open_process(installation, serving=serving, workers_of=workers_of) as process:
        yield process.service


@asynccontextmanager
async def open_process(
    installation: Installation, *, serving: bool, workers_of: WorkerFactory
) -> AsyncIterator[Process]:
    """Only a serving process sends payments to providers.

    It passes `workers_of` from `service.workers.catalog`, so that other commands need not import
    the workers.
    """
    settings = installation.settings
    async with AsyncExitStack() as stack:
        stack.push_async_callback(installation.close)
        providers = installation.connect_providers()
        stack.push_async_callback(close_providers, providers.values())
        opening = open_to_serve if serving else open_databases
        databases = await stack.enter_async_context(opening(installation))
        await recognize_secret(installation, databases)
        region, fraud, others = None, None, {}
        if settings.region.is_paired:
            region = RegionState(
                await stack.enter_async_context(open_paired_shards(installation, databases))
            )
            await region.refresh()
        if serving:
            following = partial(follow_rotations, installation.keyring, databases[0])
            lasting = [PROCESS_WORKERS.supervise("secret_rotations", following)]
            if absent := [number for number, each in enumerate(databases) if each.is_absent]:
                log.warning("started_without_shards", shards=absent)
                admitting = partial(admit_absent, installation, databases)
                lasting.append(PROCESS_WORKERS.supervise("absent_shards", admitting))
            lasting += [region.run()] if region else []
            stack.push_async_callback(end_tasks, list(map(asyncio.create_task, lasting)))
            fraud = await stack.enter_async_context(open_fraud(installation))
        if serving and settings.region.other_domains:
            others = await stack.enter_async_context(open_other_domains(installation))

        process = Process(
            installation, databases[0], region, fraud, others, workers_of, serving=serving
        )
        stack.push_async_callback(process.close)
        await process.start(databases, providers)
        if region and not serving and not await why_not_the_home(region.shards):
            stack.push_async_callback(_replicate_changes, process.service.shards, region)
        stack.push_async_callback(process.finish_work)
        yield process


async def _replicate_changes(services: list[Service], region: RegionState) -> None:
    """Replicates what a command wrote outside the log now, not when the service next starts."""
    try:
        await asyncio.gather(*(service.shard.replicate_tables() for service in services))
    except UnavailableError as error:
        await require_home(region.shards)
        log.warning("changes_not_carried_yet", why=str(error))
