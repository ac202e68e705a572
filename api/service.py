"""The one place where parts are wired, for the service and for the command line alike."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

import structlog

from domain.decision import Command, Result
from domain.modules import modules_of
from domain.payments.commands import PaymentCommand, Reply
from domain.payments.desk import Errand
from domain.policy import Policy
from domain.values import Duration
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
from infra.sealing import AesSealer
from infra.settings import Settings
from infra.shard import Duty, Shard
from orchestration.books import Books, Clock, Sealer, UnavailableError
from orchestration.dispatch import Dispatcher
from orchestration.providers import Provider
from orchestration.traffic import NoTraffic, TrafficControl

log = structlog.get_logger()

_DRAIN_SECONDS = 10.0
_COMMAND_LINE_PATIENCE_SECONDS = 30.0
# A person would rather wait for the read models, even through a rebuild, than run it again.
_COMMAND_LINE_READ_SECONDS = 600.0


@dataclass(frozen=True, kw_only=True)
class Service:
    installation: Installation
    database: Database
    shard: Shard
    books: Books
    reads: Reads
    keys: KeyChecker
    providers: dict[str, Provider]
    policy: Policy
    traffic: TrafficControl
    sealer: Sealer
    clock: Clock

    @property
    def settings(self) -> Settings:
        return self.installation.settings


@asynccontextmanager
async def open_database(installation: Installation) -> AsyncIterator[Database]:
    settings = installation.settings.database
    with installation.database() as conninfo:
        database = Database(conninfo, settings.schema_name, pool_size=settings.pool_size)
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
        database = await stack.enter_async_context(open_database(installation))

        policy, breaker = settings.policy(providers), settings.breakers.rules()
        traffic = TrafficControl(
            {name: each.traffic_rules(breaker) for name, each in settings.providers.items()}
        )
        secret = installation.key("forwarding").hex()
        forwarder = Forwarder(secret)
        stack.push_async_callback(forwarder.close)
        shard = Shard(
            PostgresLeases(database, timedelta(seconds=settings.database.lease_seconds)),
            forwarder,
            policy=policy,
            traffic=traffic if serving else NoTraffic(),
            clock=system_clock,
            limits=WriterLimits(renew_seconds=settings.database.lease_seconds / 5),
        )
        follower = Follower(database)
        shard.watch(follower.released)
        patience = settings.database.read_wait_seconds if serving else _COMMAND_LINE_READ_SECONDS
        reads = Reads(database, follower, patience)
        service = Service(
            installation=installation,
            database=database,
            shard=shard,
            books=shard if serving else PatientBooks(shard),
            reads=reads,
            keys=KeyChecker(reads),
            providers=providers,
            policy=policy,
            traffic=traffic,
            sealer=AesSealer(installation.key("sealing")),
            clock=system_clock,
        )

        duties: dict[str, Duty] = {"projections": follower.run}
        for module in modules_of("api.duties") if serving else ():
            duties |= module.duties(service)
        host, port = settings.database.forwarding_host, settings.database.forwarding_port
        address = await stack.enter_async_context(
            receive_commands(shard.decide_here, secret, host, port if serving else 0)
        )
        running = asyncio.create_task(
            shard.run(address, serving=serving, duties=duties, on_outage=_reviver(installation))
        )
        stack.push_async_callback(_stop, running)
        if serving:
            dispatcher = Dispatcher(shard, providers, traffic, service.sealer, system_clock)
            shard.handle(Errand, dispatcher.start)
            stack.push_async_callback(dispatcher.drain, _DRAIN_SECONDS)
            stack.callback(shard.wind_down, keep=("projections",))
        yield service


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


class PatientBooks:
    """Sits out a change of lease holder. Commands are safe to repeat, so it repeats them."""

    def __init__(self, books: Books) -> None:
        self._books = books

    async def submit(self, command: Command[Result]) -> Result:
        return await _patiently(lambda: self._books.submit(command))

    async def submit_and_wait(self, command: PaymentCommand, patience: Duration) -> Reply:
        return await _patiently(lambda: self._books.submit_and_wait(command, patience))


async def _patiently(attempt: Callable[[], Awaitable[Result]]) -> Result:
    loop = asyncio.get_running_loop()
    give_up_at = loop.time() + _COMMAND_LINE_PATIENCE_SECONDS
    while True:
        try:
            return await attempt()
        except UnavailableError:
            if loop.time() > give_up_at:
                raise
            await asyncio.sleep(0.2)
