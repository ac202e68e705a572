"""The one place where parts are wired, for the service and for the command line alike."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

import structlog

from domain.modules import modules_of
from domain.payments.desk import Errand
from domain.policy import Policy
from infra.api_keys import KeyChecker
from infra.clock import system_clock
from infra.cluster import ClusterError
from infra.database import Database
from infra.forwarding import Forwarder, receive_commands
from infra.installation import Installation
from infra.log.postgres import PostgresLeases
from infra.log.writer import WriterLimits
from infra.migrations import migrate
from infra.reading.follower import Follower
from infra.reading.reads import Reads
from infra.routing import PatientBooks, ShardRouter, place_of
from infra.sealing import AesSealer
from infra.settings import Settings
from infra.shard import Duty, Shard
from orchestration.books import Books, Clock, Sealer
from orchestration.dispatch import Dispatcher
from orchestration.providers import Provider
from orchestration.traffic import NoTraffic, TrafficControl

log = structlog.get_logger()

_DRAIN_SECONDS = 10.0
# A person would rather wait for the read models, even through a rebuild, than run it again.
_COMMAND_LINE_READ_SECONDS = 600.0


@dataclass(frozen=True, kw_only=True)
class Service:
    """The whole service, as seen from one shard. The first shard holds the house book."""

    number: int
    database: Database
    shard: Shard
    follower: Follower
    reads: Reads

    shards: list["Service"]
    installation: Installation
    books: Books
    """Takes a command to whichever shard holds its book."""
    keys: KeyChecker
    providers: dict[str, Provider]
    policy: Policy
    traffic: TrafficControl
    sealer: Sealer
    clock: Clock

    @property
    def settings(self) -> Settings:
        return self.installation.settings

    def at(self, id_or_book: str) -> "Service":
        """The same service, reading from the shard that holds this book or object."""
        return place_of(id_or_book, self.shards)


@asynccontextmanager
async def open_database(installation: Installation, number: int = 0) -> AsyncIterator[Database]:
    settings = installation.settings.database
    with installation.database(number) as conninfo:
        database = Database(conninfo, settings.schema_of(number), pool_size=settings.pool_size)
        await migrate(database)
        async with database:
            yield database


@asynccontextmanager
async def open_service(installation: Installation, *, serving: bool) -> AsyncIterator[Service]:
    """A serving process calls providers and runs the workers. Any other only keeps the books."""
    settings = installation.settings
    async with AsyncExitStack() as stack:
        providers = {name: installation.connect_provider(name) for name in settings.providers}
        for provider in providers.values():
            stack.push_async_callback(provider.close)
        databases = [
            await stack.enter_async_context(open_database(installation, number))
            for number in range(settings.database.shard_count)
        ]
        forwarder = Forwarder(installation.key("forwarding").hex())
        stack.push_async_callback(forwarder.close)

        services = _assemble(installation, databases, providers, forwarder, serving=serving)
        for service in services:
            await _start(stack, service, serving=serving)
        house = services[0]
        if serving:
            dispatcher = Dispatcher(
                house.books, providers, house.traffic, house.sealer, house.clock
            )
            stack.push_async_callback(dispatcher.drain, _DRAIN_SECONDS)
            for service in services:
                service.shard.handle(Errand, dispatcher.start)
                stack.callback(service.shard.wind_down, keep=("projections",))
        yield house


def _assemble(
    installation: Installation,
    databases: list[Database],
    providers: dict[str, Provider],
    forwarder: Forwarder,
    *,
    serving: bool,
) -> list[Service]:
    settings = installation.settings
    policy, breaker = settings.policy(providers), settings.breakers.rules()
    traffic = TrafficControl(
        {name: each.traffic_rules(breaker) for name, each in settings.providers.items()}
    )
    lease = timedelta(seconds=settings.database.lease_seconds)
    shards = [
        Shard(
            PostgresLeases(database, lease),
            forwarder,
            policy=policy,
            traffic=traffic if serving else NoTraffic(),
            clock=system_clock,
            limits=WriterLimits(renew_seconds=lease.total_seconds() / 5),
        )
        for database in databases
    ]
    followers = [Follower(database) for database in databases]
    patience = settings.database.read_wait_seconds if serving else _COMMAND_LINE_READ_SECONDS
    reads = [Reads(*pair, patience) for pair in zip(databases, followers, strict=True)]
    books: Books = ShardRouter(shards) if len(shards) > 1 else shards[0]
    keys, sealer = KeyChecker(reads), AesSealer(installation.key("sealing"))

    services: list[Service] = []
    services += (
        Service(
            number=number,
            database=databases[number],
            shard=shards[number],
            follower=followers[number],
            reads=reads[number],
            shards=services,
            installation=installation,
            books=books if serving else PatientBooks(books),
            keys=keys,
            providers=providers,
            policy=policy,
            traffic=traffic,
            sealer=sealer,
            clock=system_clock,
        )
        for number in range(len(databases))
    )
    return services


def _duties(service: Service) -> dict[str, Duty]:
    duties: dict[str, Duty] = {}
    for module in modules_of("api.duties"):
        if hasattr(module, "shard_duties"):
            duties |= module.shard_duties(service)
        if hasattr(module, "duties") and service.number == 0:
            duties |= module.duties(service)
    return duties


async def _start(stack: AsyncExitStack, service: Service, *, serving: bool) -> None:
    installation, settings = service.installation, service.settings.database
    service.shard.watch(service.follower.released)
    duties = {"projections": service.follower.run, **(_duties(service) if serving else {})}
    fixed_port = serving and settings.forwarding_port
    address = await stack.enter_async_context(
        receive_commands(
            service.shard.decide_here,
            installation.key("forwarding").hex(),
            settings.forwarding_host,
            settings.forwarding_port + service.number if fixed_port else 0,
        )
    )
    running = asyncio.create_task(
        service.shard.run(address, serving=serving, duties=duties, on_outage=_reviver(installation))
    )
    stack.push_async_callback(_stop, running)


def _reviver(installation: Installation) -> Callable[[], Awaitable[None]]:
    async def revive() -> None:
        try:
            await asyncio.to_thread(installation.revive_database)
        except ClusterError as error:
            log.error("private_cluster_down", why=str(error))

    return revive


async def _stop(task: asyncio.Task[None]) -> None:
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
