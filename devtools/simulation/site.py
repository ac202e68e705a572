"""The installation of a run: its regions, their databases, and the processes that serve them."""

import itertools
import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

from devtools.simulation.infrastructure import FIRST_HOME, STANDBY, Infrastructure
from devtools.simulation.node import Node
from devtools.simulation.providers import Providers
from devtools.simulation.regions import paired_shards
from devtools.simulation.scene import Scene
from devtools.simulation.scheduler import Process
from devtools.simulation.settings import SWEEPS
from infra.regions.promotion import Loss, Promotion
from orchestration.ports import UnavailableError
from orchestration.retrying import with_retries
from orchestration.webhooks.sweeps import Progress

Result = TypeVar("Result")

_NO_LEASE = "This region does not hold its domain's lease."


class Site(Infrastructure[Node]):
    def __init__(self, scene: Scene, providers: Providers) -> None:
        super().__init__(scene, providers)
        plan = scene.plan
        self.writes: list[tuple[int, int, int]] = []
        self.is_held = False
        self.accepted_positions: dict[int, int] = {}
        """Where a promotion said that each shard's log would end, when its loss was accepted."""
        self._numbers = itertools.count(1)
        for region, databases in self.databases.items():
            for database in databases:
                database.on_write = self.writes.append
                if plan.paired:
                    database.log.role = "home" if region == FIRST_HOME else "standby"
                for name, schedule in itertools.product(plan.providers, SWEEPS):
                    database.inbox.bookmarks[name, schedule.kind] = Progress(*[scene.began_at] * 2)

    @property
    def home(self) -> str:
        promoted = self.scene.plan.paired and self.databases[STANDBY][0].log.role == "home"
        return STANDBY if promoted else FIRST_HOME

    def start(self, region: str, replacing: Node | None = None) -> None:
        def wire() -> None:
            if replacing and replacing not in nodes:
                return
            node = self.by_name[process.name] = Node(self, process)
            nodes[:] = [*(each for each in nodes if each is not replacing), node]

        if self.is_held:
            return
        process, nodes = self.new_process(region), self.nodes[region]
        if replacing:
            process.skew = replacing.process.skew
        process.call_soon(wire)

    def shut_down(self) -> None:
        """End every process. A held copy's `serve` opens no service, so none is started."""
        self.is_held = True
        for process in self.scene.scheduler.processes:
            if process.region and process.alive:
                process.kill()
                self.scene.network.reset_connections(process)

    def start_again(self) -> None:
        self.shut_down()
        self.is_held, nodes = False, self.nodes[FIRST_HOME]
        for node in list(nodes):
            self.start(FIRST_HOME, replacing=node)

    async def command_line(self) -> Node:
        """Starts a command-line process, which can write but calls no provider by itself."""

        async def wire() -> Node:
            return Node(self, process, serving=False)

        process = self.new_process(FIRST_HOME)
        return await self.scene.network.request(process, wire, 30)

    def new_process(self, region: str) -> Process:
        process = Process(self.scene.scheduler, f"{region}/{next(self._numbers)}", region)
        if "clock_skew" in self.scene.plan.faults:
            process.rate = self.scene.random.uniform(0.97, 1.03)
        return process

    async def serve(
        self, work: Callable[[Node], Awaitable[Result]], timeout_seconds: float = 3
    ) -> Result:
        """Sends a request as a load balancer would, which is slow to forget the old home."""
        random = self.scene.random
        region = self.home if random.random() < 0.6 else FIRST_HOME
        node = random.choice(self.nodes[region])

        async def under_the_lease() -> Result:
            region_state = node.region
            if region_state and not (region_state.role == "home" and region_state.holds_lease):
                await region_state.refresh()
                if not (region_state.role == "home" and region_state.holds_lease):
                    raise UnavailableError(_NO_LEASE)
            try:
                return await work(node)
            finally:
                # The process may have been paused for any time since the request began.
                if region_state and not region_state.holds_lease:
                    raise UnavailableError(_NO_LEASE)

        return await self.scene.network.request(node.process, under_the_lease, timeout_seconds)

    async def insist(
        self, work: Callable[[Node], Awaitable[Result]], timeout_seconds: float = 3
    ) -> Result:
        return await with_retries(lambda: self.serve(work, timeout_seconds), math.inf)

    async def promote(self, process: Process, *, accept_loss: bool = False) -> None:
        """`counterfoil region promote`."""
        tally = self.scene.tally

        def say(text: str) -> None:
            tally.path("old_home_stepped_down" if "stepped" in text else "old_home_waited_out")

        def decide(losses: list[Loss]) -> None:
            if accept_loss:
                self.accepted_positions |= {each.shard: each.last_position for each in losses}
                return
            tally.path("promotion_refused", losses[0].why)
            raise UnavailableError("The promotion would lose something.")

        async def command() -> None:
            promotion = Promotion(paired_shards(self, STANDBY), "operator", say)
            if await promotion.prepare():
                await promotion.carry_out(decide)

        await self.scene.network.request(process, command, 30)
