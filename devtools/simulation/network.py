"""Messages between processes and servers. A sent message arrives even if its sender dies."""

import asyncio
from collections.abc import Awaitable, Callable
from random import Random
from typing import Any, Literal, TypeVar

from devtools.simulation.scheduler import Process, Scheduler, here
from infra.event_store.forwarding import NotDeliveredError
from orchestration.ports import UnansweredError, UnavailableError

Result = TypeVar("Result")
Fate = Literal["applied", "lost", "late"]
"""What becomes of a request whose connection breaks before it is answered."""

_TIMEOUT_SECONDS = 0.5


class Server:
    """Something that keeps its state whatever happens: a database, the stream, the witness."""

    failure: type[UnavailableError] = UnavailableError

    def __init__(self, network: "Network", name: str, region: str) -> None:
        self.network = network
        self.name = name
        self.region = region
        self.down = False

    def ask(self, work: Callable[[], Result], fate: Fate | None = None) -> Awaitable[Result]:
        """Runs `work` on this server in one step, like a transaction."""
        network, caller = self.network, here()
        reply: asyncio.Future[Result] = caller.create_future()

        def fail(after: float) -> None:
            caller.call_later(after, _settle, reply, None, self.failure(f"{self.name} is away."))

        def arrive() -> None:
            if self.down or network.separates(caller.region, self.region):
                return fail(network.latency() if self.down else _TIMEOUT_SECONDS)
            try:
                outcome: tuple[Any, Exception | None] = work(), None
            except Exception as error:
                outcome = None, error
            caller.call_later(network.latency(), _settle, reply, *outcome)
            return None

        if fate:
            fail(0)
        if fate != "lost":
            delay = network.random.uniform(0, 1) if fate == "late" else network.latency()
            network.outside.call_later(delay, arrive)
        return reply

    def reach(self) -> Awaitable[None]:
        return self.ask(_nothing)


class Network:
    def __init__(self, scheduler: Scheduler, random: Random, latency: float) -> None:
        self.random = random
        self.outside = Process(scheduler, "outside")
        """The process of clients, providers and the network. No fault affects it."""
        self.cut: set[tuple[str, str]] = set()
        """Pairs of regions that are partitioned from each other. Clients still reach both."""
        self._latency = latency
        self._answering: dict[asyncio.Future[Any], tuple[Process, Process]] = {}

    def latency(self) -> float:
        """A network delay: mostly short, and occasionally many times as long."""
        return self._latency * 0.25 / (self.random.random() + 0.03)

    def separates(self, one: str, other: str) -> bool:
        return (one, other) in self.cut or (other, one) in self.cut

    async def request(
        self, target: Process, work: Callable[[], Awaitable[Result]], timeout_seconds: float
    ) -> Result:
        """Runs `work` in another process."""
        caller = here()
        reply: asyncio.Future[Result] = caller.create_future()

        async def answer() -> None:
            try:
                outcome: tuple[Any, Exception | None] = await work(), None
            except Exception as error:
                outcome = None, error
            if not self.separates(caller.region, target.region):
                caller.call_later(self.latency(), _settle, reply, *outcome)

        def arrive() -> None:
            if target.vanished or self.separates(caller.region, target.region):
                return
            if target.alive:
                self._answering[reply] = caller, target
                target.create_task(answer())
            else:
                caller.call_soon(_settle, reply, None, NotDeliveredError("Nothing listens there."))

        self.outside.call_later(self.latency(), arrive)
        alarm = caller.call_later(
            timeout_seconds, _settle, reply, None, UnansweredError("No answer.")
        )
        try:
            return await reply
        finally:
            alarm.cancel()
            self._answering.pop(reply, None)

    def reset_connections(self, dead: Process) -> None:
        for reply, (caller, target) in self._answering.items():
            if target is dead:
                caller.call_later(self.latency(), _settle, reply, None, UnavailableError("Reset."))


def _settle(reply: asyncio.Future[Any], result: Any, error: Exception | None) -> None:
    if reply.done():
        return
    if error:
        reply.set_exception(error)
    else:
        reply.set_result(result)


def _nothing() -> None:
    return None
