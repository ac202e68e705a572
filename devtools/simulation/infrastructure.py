"""What the simulated processes share: settings, databases, streams and the witness."""

from typing import Generic, TypeVar

from devtools.simulation.providers import Providers
from devtools.simulation.scene import Scene
from devtools.simulation.settings import Banking, settings_for
from devtools.simulation.stores.database import Database
from devtools.simulation.stores.stream import MemoryStream
from devtools.simulation.stores.witness import MemoryWitness
from domain.recovery.regions import Renewal, WitnessRecord

NodeT = TypeVar("NodeT")

FIRST_HOME, STANDBY = "east", "west"


class Infrastructure(Generic[NodeT]):
    """The part of a `Site` that a process can reach, including the other processes."""

    def __init__(self, scene: Scene, providers: Providers) -> None:
        plan = scene.plan
        self.scene, self.providers = scene, providers
        contracts = tuple(
            (
                name,
                each.protocol,
                each.backend.books.pricing.percent,
                each.backend.books.pricing.fixed,
            )
            for name, each in providers.by_name.items()
        )
        bank = None
        if plan.bank_accounts:
            is_newer, has_cut_over = (scene.random.random() < 0.5 for _ in range(2))
            bank = Banking("pain.001.001.09" if is_newer else "pain.001.001.03", has_cut_over)
        self.settings = settings_for(
            contracts,
            plan.max_retries,
            plan.calls_per_second,
            plan.shards,
            bank,
            multiple_captures=plan.multiple_captures,
        )
        self.sweeps = plan.loses_webhooks and "days_pass" not in plan.faults
        """Whether sweeps run. They list ten minutes at a time, so days would take too long."""
        regions = (FIRST_HOME, STANDBY)[: 1 + plan.paired]
        self.databases = {
            region: [Database(scene, region, number) for number in range(plan.shards)]
            for region in regions
        }
        shards = range(plan.shards)
        self.streams = {region: [MemoryStream(scene, region) for _ in shards] for region in regions}
        unknown = Renewal(1, FIRST_HOME, 0, exposed=True)
        record = WitnessRecord(1, FIRST_HOME, report=unknown)
        self.witnesses = [MemoryWitness(scene.network, record) for _ in shards]
        self.nodes: dict[str, list[NodeT]] = {region: [] for region in regions}
        """Each region's latest processes. One that has died stays until it is replaced."""
        self.by_name: dict[str, NodeT] = {}
