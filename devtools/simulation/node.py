"""One serving process, wired as `service/wiring.py` and `service/workers/` wire a real one."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

from devtools.simulation.infrastructure import Infrastructure
from devtools.simulation.model.evidence import PLATFORM
from devtools.simulation.reading import RemoteInbox, SimulatedReads
from devtools.simulation.regions import OneKey, PlainSealer, paired_shards
from devtools.simulation.scheduler import Process
from devtools.simulation.settings import LEASE_SECONDS, SWEEPS
from devtools.simulation.stores import marketplace
from devtools.simulation.stores.breakers import MemoryBreakers
from devtools.simulation.stores.leases import MemoryLeases
from domain.core.decision import Command
from domain.core.ids import HOUSE
from domain.core.values import SECOND, Duration
from domain.payments.context import ProviderCall
from domain.transfers.share import ShareDelivery
from domain.transfers.transfer import TransferDelivery
from infra.event_store.forwarding import NotDeliveredError, codecs_for, encoded_result
from infra.event_store.routing import RetryingCommandBus, ShardRouter, for_shard_of
from infra.event_store.shard import PROJECTIONS, Shard
from infra.event_store.writer import WriterLimits
from infra.postgres.outages import OutageGuard
from infra.providers import registry
from infra.regions.freeze import PayoutsUnlessFrozen
from infra.regions.leases import RegionalLeases
from infra.regions.providers import LeasedProvider
from infra.regions.region_state import RegionState
from infra.security.sealed_text import TextSealer
from orchestration.dispatch import Dispatcher
from orchestration.ports import CommandBus
from orchestration.providers import Provider, RawEvent
from orchestration.recovery import RecoveryWorker
from orchestration.shared_breakers import SharedBreakers
from orchestration.traffic import NoTraffic, TrafficControl
from orchestration.transfers import TransferDispatcher, sweep
from orchestration.webhooks.processing import WebhookProcessor
from orchestration.webhooks.sweeps import ScheduledSweep
from orchestration.webhooks.worker import InboxWorker
from projections.merchants import Caller
from reconciliation.importing.gaps import check_batches, report_overdue
from reconciliation.importing.line_poster import LinePoster
from service.inbox import router_for
from service.recovery import lost_charges
from service.workers.reserves import release_due
from service.workers.settlement import bank_matcher, line_poster_for
from service.workers.webhooks import event_applier, keep_handing_over, other_shards_of, sweeper_for

WorkersByName = dict[str, Callable[[], Coroutine[Any, Any, None]]]

_FORWARD_SECONDS = 2.0
_SWEEP_SECONDS = 5
_RESERVE_SECONDS = 0.5


class Node:
    def __init__(
        self, site: Infrastructure["Node"], process: Process, *, serving: bool = True
    ) -> None:
        """Must be called inside `process`."""
        plan, settings = site.scene.plan, site.settings
        self.site, self.process, self.clock = site, process, process.clock
        self.serving = serving
        self.databases = site.databases[process.region]
        self.paired_shards = paired_shards(site, process.region) if plan.paired else []
        self.region = RegionState(self.paired_shards) if plan.paired else None
        self.providers = {name: self._connect(name) for name in settings.providers}
        self.policy = settings.policy(self.providers)
        self.traffic = TrafficControl(settings.traffic_rules())
        self.shards = [self._shard(number) for number in range(plan.shards)]
        self.bus: CommandBus = ShardRouter(self.shards)
        if plan.has_loss:
            self.bus = PayoutsUnlessFrozen(self.bus, cast(Any, self.databases))
        if not serving:
            self.bus = RetryingCommandBus(self.bus)
        self.reads = [SimulatedReads(database) for database in self.databases]
        self.processors: dict[tuple[int, str], InboxWorker] = {}
        self.service = _as_service(self)
        self.router = router_for(self.service.shards)

        if self.region:
            process.create_task(self.region.keep_refreshing())
        if serving:
            process.create_task(self._share_breakers())
        reveal, details = self.service.texts.reveal, site.scene.checkout_details.load
        dispatcher = Dispatcher(
            self.bus,
            self.providers,
            self.traffic,
            PlainSealer(),
            self.clock,
            details,
            reveal=reveal,
        )
        transfers = TransferDispatcher(self.bus)
        for number, (shard, reads) in enumerate(zip(self.shards, self.reads, strict=True)):
            shard.watch(reads.released)
            shard.handle(TransferDelivery, transfers.start)
            shard.handle(ShareDelivery, transfers.start)
            workers: WorkersByName = {PROJECTIONS: reads.follow}
            if serving:
                shard.handle(ProviderCall, partial(self._dispatch, dispatcher))
                worker = RecoveryWorker(self.bus, reads, self.traffic, self.policy, self.clock)
                workers |= {"recovery": worker.run} | (self._house_workers() if number == 0 else {})
                workers |= self._webhook_workers(self.service.shards[number])
            if serving and plan.marketplace:
                workers |= self._marketplace_workers(number)
            address = f"{process.name}#{number}"
            process.create_task(shard.run(address, serving=serving, workers=workers))

    async def forward(self, address: str, command: Command[Any], max_wait: Duration | None) -> Any:
        """Commands and results pass through their real encoding."""
        name, _, number = address.partition("#")
        if name not in self.site.by_name:
            raise NotDeliveredError("A promotion holds the lease, and takes no commands.")
        holder, (commands, results) = self.site.by_name[name], codecs_for(type(command).__name__)
        sent = commands.dump_json(command)

        async def decide() -> bytes:
            decide_here = holder.shards[int(number)].decide_here
            result = await decide_here(commands.validate_json(sent), max_wait)
            return encoded_result(results, result)

        self.site.scene.tally.path("forwarded", type(command).__name__)
        seconds = _FORWARD_SECONDS + (max_wait or 0) / SECOND
        return results.validate_json(
            await self.site.scene.network.request(holder.process, decide, seconds)
        )

    async def submit(self, command: Command[Any]) -> None:
        await self.bus.submit(command)

    async def store_webhooks(self, provider: str, raw_events: Sequence[RawEvent]) -> int:
        stored = await self.router.store(provider, raw_events)
        for each in self.site.nodes[self.process.region]:
            for number, database in enumerate(self.databases):
                if database.inbox.waiting:
                    each.process.call_soon(each.processors[number, provider].wake)
        return stored

    async def empty_spool(self, number: int) -> int:
        """It looks at the spool first: idle round trips would be most of a run's steps."""
        if not self.databases[number].inbox.spool:
            return 0
        self.site.scene.tally.path("webhook_spooled", str(number))
        return await self.router.empty_spool(number)

    async def note_refused(self, provider: str, why: str) -> None:
        self.site.scene.tally.path("webhook_refused", provider)

    async def count_shards(self) -> int:
        return len(self.shards)

    def poster(self, provider: str) -> LinePoster:
        return line_poster_for(self.service, provider)

    async def sweep_settlement(self) -> None:
        quiet_since = self.clock() - _SWEEP_SECONDS * SECOND
        for poster in map(self.poster, self.providers):
            await poster.finish_claimed(quiet_since)
            await poster.retry_cases()
            await check_batches(poster, quiet_since=quiet_since)
            await report_overdue(poster)
        await bank_matcher(self.service).follow_settlement()

    async def _share_breakers(self) -> None:
        def is_standby() -> bool:
            return self.region is not None and self.region.role == "standby"

        shared = SharedBreakers(self.traffic, self.clock, is_standby, self.process.name)
        shared.stores += (MemoryBreakers(each.breakers, each.reach) for each in self.databases)
        await shared.load()
        await shared.run()

    def _connect(self, name: str) -> Provider:
        protocol, region = self.site.settings.providers[name].protocol, self.region
        adapter = registry.connect(protocol, self.site.providers.connection(name))
        return (
            cast(Provider, LeasedProvider(adapter, lambda: region.holds_lease))
            if region
            else adapter
        )

    def _shard(self, number: int) -> Shard:
        plan = self.site.scene.plan
        leases: Any = MemoryLeases(self.databases[number], timedelta(seconds=LEASE_SECONDS))
        return Shard(
            RegionalLeases(leases, self.paired_shards[number]) if plan.paired else leases,
            self,
            policy=self.policy,
            traffic=self.traffic if self.serving else NoTraffic(),
            clock=self.clock,
            limits=WriterLimits(
                cache=plan.cache,
                batch_commands=plan.batch_commands,
                renew_seconds=LEASE_SECONDS / 3,
            ),
            has_standby=plan.paired,
        )

    def _dispatch(self, dispatcher: Dispatcher, call: ProviderCall) -> None:
        if call.kind == "send" and call.attempt.status == "unknown":
            self.site.scene.tally.path("resend", call.attempt.id)
        dispatcher.start(call)

    def _house_workers(self) -> WorkersByName:
        workers: WorkersByName = {"settlement_sweep": self._keep_sweeping}
        if self.site.scene.plan.has_loss:
            workers["lost_charges"] = lost_charges(self.service).run
        bookmarks: Any = RemoteInbox(self.databases[0])
        for name, provider in self.providers.items():
            sweeper = sweeper_for(self.service, name)
            for schedule in SWEEPS if provider.has_lookup and self.site.sweeps else ():
                scheduled = ScheduledSweep(sweeper, schedule, bookmarks, self.clock)
                workers[f"{schedule.kind}:{name}"] = scheduled.run
        return workers

    def _webhook_workers(self, shard: Any) -> WorkersByName:
        workers: WorkersByName = {}
        if len(self.shards) > 1:
            workers["webhook_spool"] = partial(keep_handing_over, shard)
        inbox: Any = RemoteInbox(shard.database)
        rules = self.site.settings.webhooks.retry_rules()
        for name, provider in self.providers.items():
            applier, others = event_applier(shard, name), other_shards_of(shard, name)
            processor = WebhookProcessor(
                name, provider, applier, self.traffic, rules, self.clock, on_change=others.note
            )
            worker = InboxWorker(name, inbox, processor, self.clock, gather_seconds=0.02)
            self.processors[shard.number, name] = worker
            workers |= {f"webhooks:{name}": worker.run, f"other_shards:{name}": others.run}
        return workers

    def _marketplace_workers(self, number: int) -> WorkersByName:
        """Each looks at the read models first: idle round trips would be most of a run's steps."""
        database, reads = self.databases[number], cast(Any, self.reads[number])

        async def find_due(*arguments: Any) -> Any:
            is_idle = not marketplace.due_deliveries(database)
            return [] if is_idle else await reads.query(marketplace.due_sources, *arguments)

        async def release_reserves() -> None:
            while True:
                if await marketplace.due(database, self.clock(), 1):
                    await release_due(self.bus, reads, self.clock)
                await asyncio.sleep(_RESERVE_SECONDS)

        others = (each for each in range(len(self.shards)) if each != number)
        sweeps = {f"transfers:{to}": partial(sweep, self.bus, find_due, to) for to in others}
        return {"reserves": release_reserves, **sweeps}

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            await self.sweep_settlement()


async def _merchant_of(key: str) -> Caller:
    """In a run, a merchant's id is also its API key."""
    if key == PLATFORM:
        return Caller("system", HOUSE, "platform", HOUSE)
    return Caller("system", key, "merchant", key)


async def _owner_of(book: str) -> str:
    return book


def _as_service(node: Node) -> Any:
    """The process in the shape of a `Service`, for the product's routes, recovery and payouts."""
    shards: list[SimpleNamespace] = []
    shards += (
        SimpleNamespace(
            number=number,
            database=node.databases[number],
            shard=node.shards[number],
            reads=node.reads[number],
            shards=shards,
            usable_shards=node.count_shards,
            last_usable_shards=lambda: len(shards),
            at=partial(for_shard_of, by_shard=shards),
            installation=SimpleNamespace(keyring=None),
            settings=node.site.settings,
            bus=node.bus,
            providers=node.providers,
            policy=node.policy,
            traffic=node.traffic,
            sealer=PlainSealer(),
            clock=node.clock,
            region=node.region,
            fraud=None,
            keys=SimpleNamespace(caller=_merchant_of, owner_of=_owner_of),
            texts=TextSealer([OneKey()] * len(node.shards), b""),
            guard=OutageGuard(
                node.databases[number], enabled=node.serving and len(node.shards) > 1
            ),
            intake=SimpleNamespace(store=node.store_webhooks, empty_spool=node.empty_spool),
            receipts=node,
        )
        for number in range(len(node.shards))
    )
    return shards[0]
