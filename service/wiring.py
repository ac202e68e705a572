"""Wires the parts into a `Service`, for the server and for the command line."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn, cast

import structlog

from domain.core.policy import Policy
from domain.core.refusals import conflict
from domain.payments.context import ProviderCall
from domain.transfers.share import ShareDelivery
from domain.transfers.transfer import TransferDelivery
from infra.clock import system_clock
from infra.event_store.databases import open_databases
from infra.event_store.forwarding import Forwarder, receive_commands
from infra.event_store.lease_balancer import LeaseBalancer
from infra.event_store.postgres import PostgresLeases
from infra.event_store.routing import RetryingCommandBus, ShardRouter, for_shard_of
from infra.event_store.rows import Written
from infra.event_store.shard import PROJECTIONS, Shard
from infra.event_store.writer import WriterLimits
from infra.inbox.intake import Intake
from infra.inbox.receipts import Receipts
from infra.inbox.store import PostgresInbox
from infra.kafka.feeds import check_clusters, events_relay
from infra.kafka.relay import Relay
from infra.observability.workers import PROCESS_WORKERS, Worker
from infra.postgres.cluster import ClusterError
from infra.postgres.database import Database
from infra.projector.follower import Follower
from infra.projector.reads import Reads
from infra.regions.freeze import PayoutsUnlessFrozen
from infra.regions.home_only import HomeOnlyCommandBus, require_home, why_not_the_home
from infra.regions.leases import RegionalLeases
from infra.regions.other_domains import ForeignDomain, open_other_domains
from infra.regions.paired_shard import PairedShard
from infra.regions.peer import Peer
from infra.regions.providers import LeasedProvider
from infra.regions.region_state import RegionState
from infra.risk.wiring import Fraud, open_fraud
from infra.security import checkout_details
from infra.security.api_keys import KeyChecker
from infra.security.approvals import CheckedApprovals
from infra.security.keyring import challenge_sealer
from infra.security.sealed_text import TextSealer
from infra.security.secret_keys import follow_rotations, recognize_secret
from infra.security.text_keys import PostgresTextKeys
from infra.settings import Settings
from infra.settings.base import SettingsError
from infra.settings.installation import Installation
from infra.tasks import end_tasks
from orchestration.checkout_details import CheckoutDetails
from orchestration.dispatch import Dispatcher
from orchestration.ports import Clock, CommandBus, Sealer, UnavailableError
from orchestration.providers import Provider
from orchestration.traffic import NoTraffic, TrafficControl
from orchestration.transfers import TransferDispatcher

log = structlog.get_logger()

_DRAIN_SECONDS = 10.0
# A command waits for the read models, even through a rebuild, instead of failing.
_COMMAND_LINE_READ_SECONDS = 600.0


@dataclass(frozen=True, kw_only=True)
class Service:
    """The whole service, as seen from one shard. The first shard holds the house book."""

    number: int
    database: Database
    shard: Shard
    follower: Follower
    reads: Reads
    relay: Relay | None
    """None in a paired region, where the writer starts its own relay with each lease."""

    shards: list["Service"]
    installation: Installation
    bus: CommandBus
    """Sends each command to the shard that holds its book."""
    keys: KeyChecker
    providers: dict[str, Provider]
    policy: Policy
    traffic: TrafficControl
    sealer: Sealer
    clock: Clock
    fraud: Fraud | None
    """None without a fraud vendor, and on the command line."""
    region: RegionState | None
    """None for a region that stands alone."""
    other_domains: dict[str, ForeignDomain] = field(default_factory=dict)
    """Filled in for the first shard of a serving process."""

    @property
    def settings(self) -> Settings:
        return self.installation.settings

    @cached_property
    def intake(self) -> Intake:
        return Intake(PostgresInbox(self.database), self.clock)

    @cached_property
    def receipts(self) -> Receipts:
        return Receipts(self.database)

    @cached_property
    def texts(self) -> TextSealer:
        """One for the whole process, so that its spare keys are shared."""
        if self.number:
            first: TextSealer = self.shards[0].texts
            return first
        keyring = self.installation.keyring
        keys = [PostgresTextKeys(x.number, x.database, x.shard, keyring) for x in self.shards]
        return TextSealer(keys, self.installation.key("text hashes"))

    def at(self, id_or_book: str) -> "Service":
        """The same service, reading from the shard that holds this book or object."""
        return for_shard_of(id_or_book, self.shards)


WorkerFactory = Callable[[Service], dict[str, Worker]]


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
    installation: Installation,
    *,
    serving: bool,
    workers_of: WorkerFactory = lambda _: {},
) -> AsyncIterator[Service]:
    """Opens the service and returns its first shard.

    Only a serving process sends payments to providers. It passes `workers_of` from
    `service.workers.catalog`, so that other commands need not import the workers.
    """
    settings = installation.settings
    async with AsyncExitStack() as stack:
        stack.push_async_callback(installation.close)
        providers = {name: installation.connect_provider(name) for name in settings.providers}
        for provider in providers.values():
            stack.push_async_callback(provider.close)
        databases = await stack.enter_async_context(open_databases(installation))
        await recognize_secret(installation, databases)
        if serving:
            following = partial(follow_rotations, installation.keyring, databases[0])
            supervised = asyncio.create_task(
                PROCESS_WORKERS.supervise("secret_rotations", following)
            )
            stack.push_async_callback(end_tasks, [supervised])
        region = None
        if settings.region.is_paired:
            region = RegionState(
                await stack.enter_async_context(open_paired_shards(installation, databases))
            )
            await region.refresh()
        if region and serving:
            stack.push_async_callback(end_tasks, [asyncio.create_task(region.run())])
            providers = {name: _leased(each, region) for name, each in providers.items()}
        forwarder = Forwarder(installation.keyring)
        stack.push_async_callback(forwarder.close)

        fraud = await stack.enter_async_context(open_fraud(installation)) if serving else None

        balancer = LeaseBalancer(databases[0], timedelta(seconds=settings.database.lease_seconds))
        services = _assemble(
            installation, databases, providers, forwarder, region, fraud, balancer, serving=serving
        )
        for service in services:
            await _start(stack, service, workers_of, serving=serving)
        house = services[0]
        if serving and settings.region.other_domains:
            others = await stack.enter_async_context(open_other_domains(installation))
            house.other_domains.update(others)
        if serving:
            details = partial(_load_details, house)
            dispatcher = Dispatcher(
                house.bus,
                providers,
                house.traffic,
                house.sealer,
                house.clock,
                details,
                house.texts.reveal,
            )
            stack.push_async_callback(dispatcher.drain, _DRAIN_SECONDS)
            for service in services:
                service.shard.handle(ProviderCall, dispatcher.start)
                stack.callback(service.shard.wind_down, keep=(PROJECTIONS, "relay"))
            if len(services) > 1:
                stack.push_async_callback(balancer.leave)
                stack.push_async_callback(end_tasks, [asyncio.create_task(balancer.run())])
        elif region and not await why_not_the_home(region.shards):
            stack.push_async_callback(_replicate_changes, services, region)
        transfers = TransferDispatcher(house.bus)
        stack.push_async_callback(transfers.drain, _DRAIN_SECONDS)
        for service in services:
            service.shard.handle(TransferDelivery, transfers.start)
            service.shard.handle(ShareDelivery, transfers.start)
        yield house


async def _load_details(house: Service, payment_id: str, details_id: str) -> CheckoutDetails | None:
    database, keyring = house.at(payment_id).database, house.installation.keyring
    return await checkout_details.load(database, keyring, payment_id, details_id)


def _leased(provider: Provider, region: RegionState) -> Provider:
    return cast(Provider, LeasedProvider(provider, lambda: region.holds_lease))


async def _replicate_changes(services: list[Service], region: RegionState) -> None:
    """Replicates what a command wrote outside the log now, not when the service next starts."""
    try:
        await asyncio.gather(*(service.shard.replicate_tables() for service in services))
    except UnavailableError as error:
        await require_home(region.shards)
        log.warning("changes_not_carried_yet", why=str(error))


class _NotTheHome:
    def submit(self, *_: Any) -> NoReturn:
        raise conflict("not_the_home", "This region is not the home. Run the command there.")

    submit_and_wait = submit


def _assemble(
    installation: Installation,
    databases: list[Database],
    providers: dict[str, Provider],
    forwarder: Forwarder,
    region: RegionState | None,
    fraud: Fraud | None,
    balancer: LeaseBalancer,
    *,
    serving: bool,
) -> list[Service]:
    settings = installation.settings
    policy = settings.policy(providers, order_key=installation.key("orders"))
    breaker = settings.breakers.rules()
    traffic = TrafficControl(
        {name: each.traffic_rules(breaker) for name, each in settings.providers.items()},
        balancer.share if serving and len(databases) > 1 else lambda: 1.0,
    )
    lease = timedelta(seconds=settings.database.lease_seconds)
    leases = [
        PostgresLeases(database, lease, balancer.takeover_delay, mark)
        for database, mark in zip(databases, installation.high_water, strict=True)
    ]
    shards = [
        Shard(
            RegionalLeases(own, region.shards[number]) if region else own,
            forwarder,
            policy=policy,
            traffic=traffic if serving else NoTraffic(),
            clock=system_clock,
            limits=WriterLimits(renew_seconds=lease.total_seconds() / 5),
            has_standby=region is not None,
        )
        for number, own in enumerate(leases)
    ]
    balancer.shards = shards
    followers = [Follower(database) for database in databases]
    timeout_seconds = settings.database.read_wait_seconds if serving else _COMMAND_LINE_READ_SECONDS
    reads = [Reads(*pair, timeout_seconds) for pair in zip(databases, followers, strict=True)]
    bus: CommandBus = ShardRouter(shards) if len(shards) > 1 else shards[0]
    bus = CheckedApprovals(PayoutsUnlessFrozen(bus, databases), reads)
    if not serving:
        bus = HomeOnlyCommandBus(bus, region.shards) if region else bus
        bus = _NotTheHome() if region and region.role != "home" else RetryingCommandBus(bus)
    keys, sealer = KeyChecker(reads), challenge_sealer(installation.keyring)

    services: list[Service] = []
    services += (
        Service(
            number=number,
            database=databases[number],
            shard=shards[number],
            follower=followers[number],
            reads=reads[number],
            relay=None if region else events_relay(installation, databases[number], number),
            shards=services,
            installation=installation,
            bus=bus,
            keys=keys,
            providers=providers,
            policy=policy,
            traffic=traffic,
            sealer=sealer,
            clock=system_clock,
            fraud=fraud,
            region=region,
        )
        for number in range(len(databases))
    )
    return services


async def _start(
    stack: AsyncExitStack, service: Service, workers_of: WorkerFactory, *, serving: bool
) -> None:
    installation, settings = service.installation, service.settings.database
    service.shard.handle(Written, service.follower.offer)
    service.shard.watch(service.follower.released)
    workers = {PROJECTIONS: service.follower.run, **workers_of(service)}
    fixed_port = serving and settings.forwarding_port
    address = await stack.enter_async_context(
        receive_commands(
            service.shard.decide_here,
            installation.keyring,
            settings.forwarding_host,
            settings.forwarding_port + service.number if fixed_port else 0,
        )
    )
    on_outage = partial(_restart_cluster, installation)
    running = service.shard.run(address, serving=serving, workers=workers, on_outage=on_outage)
    stack.push_async_callback(end_tasks, [asyncio.create_task(running)])


async def _restart_cluster(installation: Installation) -> None:
    try:
        await asyncio.to_thread(installation.revive_database)
    except ClusterError as error:
        log.error("private_cluster_down", why=str(error))
