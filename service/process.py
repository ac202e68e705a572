"""Builds a process's `Service`, and builds it anew when the settings are reloaded."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, NoReturn, cast

import structlog

from domain.core.decision import Command
from domain.core.policy import Policy
from domain.core.refusals import conflict
from domain.core.values import SECOND, Duration
from domain.payments.context import ProviderCall
from domain.routing.platform import OpenPlatform
from domain.transfers.share import ShareDelivery
from domain.transfers.transfer import TransferDelivery
from infra.clock import system_clock
from infra.event_store.forwarding import Forwarder, receive_commands
from infra.event_store.high_water import HighWaterFiles
from infra.event_store.lease_balancer import LeaseBalancer
from infra.event_store.postgres import PostgresLeases
from infra.event_store.routing import RetryingCommandBus, ShardRouter
from infra.event_store.rows import Written
from infra.event_store.shard import PROJECTIONS, Shard
from infra.event_store.writer import WriterLimits
from infra.kafka.feeds import events_relay
from infra.kafka.relay import Relay
from infra.observability.workers import PROCESS_WORKERS, Worker
from infra.postgres.breakers import PostgresBreakers
from infra.postgres.cluster.errors import ClusterError
from infra.postgres.database import Database
from infra.postgres.outages import OutageGuard
from infra.projector.follower import Follower
from infra.projector.hurrying import HurryProjector, hurry_at_the_holder, hurry_here
from infra.projector.reads import Reads
from infra.regions.freeze import PayoutsUnlessFrozen
from infra.regions.home_only import HomeOnlyCommandBus
from infra.regions.leases import RegionalLeases
from infra.regions.other_domains import ForeignDomain
from infra.regions.paired_shard import PairedShard
from infra.regions.providers import LeasedProvider
from infra.regions.region_state import RegionState
from infra.risk.wiring import Fraud
from infra.security import checkout_details
from infra.security.api_keys import KeyChecker
from infra.security.approvals import CheckedApprovals
from infra.security.keyring import challenge_sealer
from infra.settings.installation import Installation
from infra.tasks import end_tasks
from orchestration.checkout_details import CheckoutDetails
from orchestration.dispatch import Dispatcher
from orchestration.ports import CommandBus
from orchestration.providers import Provider
from orchestration.shared_breakers import SharedBreakers
from orchestration.traffic import NoTraffic, TrafficControl
from orchestration.transfers import TransferDispatcher
from service.parts import Service

log = structlog.get_logger()

WorkerFactory = Callable[[Service], dict[str, Worker]]

_DRAIN_SECONDS = 10.0
_GATHER_SECONDS = 0.025
_FIRST_WRITER_SECONDS = 30.0
# Longer than a decided call waits for its commit, and than its response waits for a writer.
_LINGER_SECONDS = 60.0
# A command waits for the read models, even through a rebuild, instead of failing.
_COMMAND_LINE_READ_SECONDS = 600.0
# These workers use neither the providers nor the other shards.
_LASTING_WORKERS = (PROJECTIONS, "relay")


class _ShardParts(NamedTuple):
    database: Database
    shard: Shard
    follower: Follower
    relay: Relay | None


class Process:
    """Holds what outlasts a reload: connections, leases, read models and what is known of traffic.

    `service` is replaced at each reload. Work that has begun finishes with the one that it has.
    """

    service: Service

    def __init__(
        self,
        installation: Installation,
        house: Database,
        region: RegionState | None,
        fraud: Fraud | None,
        other_domains: dict[str, ForeignDomain],
        workers_of: WorkerFactory,
        *,
        serving: bool,
    ) -> None:
        self.installation, self.region = installation, region
        self.resources = AsyncExitStack()
        """What the shards need until their writers have stopped."""
        self.on_reload: list[Callable[[Service], None]] = []
        self.last_usable_shards = installation.settings.database.shard_count
        self._fraud, self._other_domains = fraud, other_domains
        self._workers_of, self._serving = workers_of, serving
        self._forwarder = Forwarder(installation.keyring)
        self.resources.push_async_callback(self._forwarder.close)
        self._lease = timedelta(seconds=installation.settings.database.lease_seconds)
        self._parts: list[_ShardParts] = []
        # The bus, the balancer and the breakers keep these lists, which only grow.
        self._shards: list[Shard] = []
        self._databases: list[Database] = []
        self._reads: list[Reads] = []
        self._balancer = LeaseBalancer(house, self._lease)
        self._balancer.shards = self._shards
        self._traffic = TrafficControl({}, self._share_of_traffic)
        self._breakers = SharedBreakers(self._traffic, system_clock, self._is_standby)
        self._bus = self._command_bus()
        self._transfers = TransferDispatcher(self._bus)
        self._dispatchers: list[Dispatcher] = []
        """The newest first. The others still have calls to finish."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_balancing = False
        self._reads_generation = 0

    @property
    def shard_count(self) -> int:
        return len(self._parts)

    @property
    def _serves_several_shards(self) -> bool:
        return self._serving and self.shard_count > 1

    async def start(self, databases: list[Database], providers: dict[str, Provider]) -> None:
        policy = self._policy(providers)
        for database, mark in zip(databases, self.installation.high_water, strict=True):
            self._assemble(database, mark, policy)
        self._build(providers, policy)
        if self._serving:
            # Before any writer starts, or waiting work would flood a provider known to be down.
            await self._breakers.load()
            self._spawn(PROCESS_WORKERS.supervise("breakers", self._breakers.run))
        for each in self.service.shards:
            self._run_shard(each.number, await self._listen(each.number), self._workers_of(each))
        self._balance()

    async def add_shard(self, database: Database, mark: HighWaterFiles) -> None:
        """Competes for its lease and takes its commands. `reload` then makes it a `Service`."""
        number = self.shard_count
        address = await self._listen(number)
        if self.region:
            paired = PairedShard(self.installation, number, database, self.region.peer)
            self.region.shards = [*self.region.shards, paired]
        self._assemble(database, mark, self.service.policy)
        self._run_shard(number, address, {})
        self._balance()

    async def until_added_shards_answer(self) -> None:
        """Lists and reports read every shard, so they would wait for a new one's first writer."""
        for each in self._parts[len(self.service.shards) :]:
            reads = Reads(each.database, each.follower, _FIRST_WRITER_SECONDS, lambda: sys.maxsize)
            await reads.catch_up()

    async def reload(
        self, loaded: Installation, providers: dict[str, Provider], *, missed_new_shard: bool
    ) -> None:
        """Gives all later work these settings and providers.

        If an added shard may already have data, reads begun earlier would miss it, so they fail.
        """
        if missed_new_shard:
            self._reads_generation += 1
            self._reads[:] = map(self._reads_of, self._parts)
        self.installation.take_settings_of(loaded)
        replaced, terms = self._dispatchers[0], self.service.policy.providers.values()
        self._build(providers, self._policy(providers))
        self._spawn(self._retire(replaced, max((each.timeout for each in terms), default=0)))
        for notify in self.on_reload:
            notify(self.service)
        await asyncio.gather(
            *(
                each.shard.replace_workers(self._workers_of(each), keep=_LASTING_WORKERS)
                for each in self.service.shards
            )
        )

    async def exclude_providers(self, providers: Collection[str]) -> None:
        """Stops routing to these providers, and waits until earlier decisions are stored."""
        policy = self.service.policy
        others = {name: each for name, each in policy.providers.items() if name not in providers}
        for shard in self._shards:
            shard.use_policy(replace(policy, providers=others))
        # Batches are released in order, so every earlier decision is stored when this one is.
        held = [shard for shard in self._shards if shard.is_holder and providers]
        await asyncio.gather(*(shard.submit(OpenPlatform()) for shard in held))

    async def finish_work(self) -> None:
        """Starts no more work, and waits for the deliveries and provider calls under way."""
        await self._transfers.drain(_DRAIN_SECONDS)
        await end_tasks(self._tasks)
        if self._is_balancing:
            await self._balancer.leave()
        for shard in self._shards if self._serving else ():
            shard.wind_down(keep=_LASTING_WORKERS)
        await asyncio.gather(*(each.drain(_DRAIN_SECONDS) for each in self._dispatchers))

    async def close(self) -> None:
        await end_tasks(self._tasks)
        await self.resources.aclose()
        for each in self._dispatchers:
            await close_providers(each.providers.values())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _balance(self) -> None:
        if self._serving and self.shard_count > 1 and not self._is_balancing:
            self._is_balancing = True
            self._spawn(self._balancer.run())

    def _share_of_traffic(self) -> float:
        return self._balancer.share() if self._is_balancing else 1.0

    def _is_standby(self) -> bool:
        return self.region is not None and self.region.role == "standby"

    def _policy(self, providers: dict[str, Provider]) -> Policy:
        installation = self.installation
        return installation.settings.policy(providers, order_key=installation.key("orders"))

    def _command_bus(self) -> CommandBus:
        region = self.region
        bus: CommandBus = ShardRouter(self._shards, lambda: self.service.usable_shards())
        bus = CheckedApprovals(PayoutsUnlessFrozen(bus, self._databases), self._reads)
        if self._serving:
            return bus
        bus = HomeOnlyCommandBus(bus, region.shards) if region else bus
        return _NotTheHome() if region and region.role != "home" else RetryingCommandBus(bus)

    def _assemble(self, database: Database, mark: HighWaterFiles, policy: Policy) -> None:
        installation, region, number = self.installation, self.region, self.shard_count
        delay = partial(self._balancer.takeover_delay, number)
        leases = PostgresLeases(database, self._lease, delay, mark)
        shard = Shard(
            RegionalLeases(leases, region.shards[number]) if region else leases,
            self._forwarder,
            policy=policy,
            traffic=self._traffic if self._serving else NoTraffic(),
            clock=system_clock,
            limits=WriterLimits(
                renew_seconds=self._lease.total_seconds() / 5, gather_seconds=_GATHER_SECONDS
            ),
            poll_seconds=self._balancer.poll_seconds,
            has_standby=region is not None,
        )
        follower = Follower(database)
        relay = None if region else events_relay(installation, database, number)
        shard.handle(Written, follower.offer)
        shard.watch(follower.released)
        shard.handle(TransferDelivery, self._transfers.start)
        shard.handle(ShareDelivery, self._transfers.start)
        if self._serving:
            shard.handle(ProviderCall, self._dispatch)
        self._parts.append(_ShardParts(database, shard, follower, relay))
        self._shards.append(shard)
        self._databases.append(database)
        self._reads.append(self._reads_of(self._parts[-1]))
        self._breakers.stores.append(PostgresBreakers(database))

    def _reads_of(self, parts: _ShardParts) -> Reads:
        wait, reads_generation = (
            self.installation.settings.database.read_wait_seconds,
            self._reads_generation,
        )
        return Reads(
            parts.database,
            parts.follower,
            wait if self._serving else _COMMAND_LINE_READ_SECONDS,
            lambda: len(self.service.shards) if reads_generation == self._reads_generation else 0,
            partial(hurry_at_the_holder, parts.shard, self._forwarder),
        )

    async def _listen(self, number: int) -> str:
        def decide(command: Command[Any], max_wait: Duration | None) -> Awaitable[Any]:
            if type(command) is HurryProjector:
                return hurry_here(self._parts[number].follower, command.position)
            return self._shards[number].decide_here(command, max_wait)

        settings = self.installation.settings.database
        fixed_port = self._serving and settings.forwarding_port
        port = settings.forwarding_port + number if fixed_port else 0
        return await self.resources.enter_async_context(
            receive_commands(decide, self.installation.keyring, settings.forwarding_host, port)
        )

    def _run_shard(self, number: int, address: str, workers: dict[str, Worker]) -> None:
        parts = self._parts[number]
        running = parts.shard.run(
            address,
            serving=self._serving,
            workers={PROJECTIONS: parts.follower.run, **workers},
            on_outage=partial(_restart_cluster, self.installation),
        )
        self.resources.push_async_callback(end_tasks, [asyncio.create_task(running)])

    def _build(self, providers: dict[str, Provider], policy: Policy) -> None:
        """Nothing here waits, so no task sees some parts new and others old."""
        installation, region = self.installation, self.region
        if region and self._serving:
            providers = {name: _leased(each, region) for name, each in providers.items()}
        self._traffic.configure(installation.settings.traffic_rules())
        guards = [
            OutageGuard(each, enabled=self._serves_several_shards) for each in self._databases
        ]
        keys = KeyChecker(list(self._reads), list(zip(self._databases, guards, strict=True)))
        sealer = challenge_sealer(installation.keyring)
        services: list[Service] = []
        services += (
            Service(
                number=number,
                guard=guards[number],
                **parts._asdict(),
                reads=self._reads[number],
                shards=services,
                installation=installation,
                bus=self._bus,
                keys=keys,
                providers=providers,
                policy=policy,
                traffic=self._traffic,
                sealer=sealer,
                clock=system_clock,
                fraud=self._fraud,
                region=region,
                other_domains=self._other_domains,
                newest=lambda: self.service,
                last_usable_shards=lambda: self.last_usable_shards,
            )
            for number, parts in enumerate(self._parts)
        )
        house = self.service = services[0]
        for shard in self._shards:
            shard.use_policy(policy)
        if self._serving:
            details, reveal = partial(_load_details, house), house.texts.reveal
            newest = Dispatcher(
                self._bus, providers, self._traffic, sealer, system_clock, details, reveal
            )
            self._dispatchers.insert(0, newest)

    def _dispatch(self, call: ProviderCall) -> None:
        """A call that was decided just before a reload goes to the address that it was meant for.

        Another address would not know its idempotency key, and would charge a resend again.
        """
        name, endpoint = call.attempt.provider, call.attempt.instruction.endpoint
        able = [each for each in self._dispatchers if name in each.providers]
        meant = (each for each in able if each.providers[name].endpoint == endpoint)
        next(meant, able[0]).start(call)

    async def _retire(self, dispatcher: Dispatcher, longest_call: Duration) -> None:
        """Closes replaced clients once their calls have ended."""
        await asyncio.sleep(_LINGER_SECONDS)
        await dispatcher.drain(longest_call / SECOND + _LINGER_SECONDS)
        self._dispatchers.remove(dispatcher)
        await close_providers(dispatcher.providers.values())


async def close_providers(providers: Collection[Provider]) -> None:
    await asyncio.gather(*(provider.close() for provider in providers))


class _NotTheHome:
    """The command line's bus in a region that is not the home. It refuses every command."""

    def submit(self, *_: Any) -> NoReturn:
        raise conflict("not_the_home", "This region is not the home. Run the command there.")

    submit_and_wait = submit


async def _load_details(house: Service, payment_id: str, details_id: str) -> CheckoutDetails | None:
    database, keyring = house.at(payment_id).database, house.installation.keyring
    return await checkout_details.load(database, keyring, payment_id, details_id)


def _leased(provider: Provider, region: RegionState) -> Provider:
    return cast(Provider, LeasedProvider(provider, lambda: region.holds_lease))


async def _restart_cluster(installation: Installation) -> None:
    try:
        await asyncio.to_thread(installation.revive_database)
    except ClusterError as error:
        log.error("private_cluster_down", why=str(error))
