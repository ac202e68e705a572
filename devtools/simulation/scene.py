"""What every part of a run shares: its plan, randomness, clock, network and counters."""

from collections import Counter
from collections.abc import Callable
from random import Random

from devtools.simulation.checkout_details import MemoryDetails
from devtools.simulation.network import Network
from devtools.simulation.plan import Plan
from devtools.simulation.scheduler import START, Process, Scheduler
from devtools.simulation.tally import Tally
from domain.core.values import DAY, SECOND


class Scene:
    def __init__(self, plan: Plan, random: Random, trace: Callable[[str], None] | None) -> None:
        self.plan = plan
        self.random = random
        self.scheduler = Scheduler()
        if plan.marketplace:
            # Midnight comes while the faults strike: a day can be closed, and reserves fall due.
            until_midnight = (DAY - START % DAY) / SECOND
            self.scheduler.skipped = until_midnight - random.uniform(0.3, 1) * plan.seconds
        self.began_at = START + round(self.scheduler.skipped * SECOND)
        self.network = Network(self.scheduler, random, plan.latency)
        self.tally = Tally(self.scheduler, trace)
        self.checkout_details = MemoryDetails()
        self.stormy = True
        self.armed: Counter[str] = Counter()
        """Faults that wait for an opportunity, such as the next commit."""
        self.on_work: Callable[[Process], None] = lambda process: None
        """Called when a process begins work in which a crash would be most harmful."""

    def strikes(self, fault: str, detail: object = "") -> bool:
        """Whether an armed fault strikes at this opportunity."""
        if not self.armed[fault] or self.random.random() < 0.5:
            return False
        self.armed[fault] -= 1
        self.tally.fault(fault, detail)
        return True
