"""One Kafka cluster in memory. It is its own publisher and subscriber."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Sequence

from devtools.simulation.network import Server
from devtools.simulation.scene import Scene
from devtools.simulation.scheduler import here
from infra.kafka.ports import Bounds, GapError, Message, Received, StreamDownError

_DISTANCES_SECONDS = (0, 0, 0.02, 0.1)


class MemoryStream(Server):
    failure = StreamDownError

    def __init__(self, scene: Scene, region: str) -> None:
        super().__init__(scene.network, f"{region}/stream", region)
        self._scene = scene
        self._topics: dict[str, list[Message]] = defaultdict(list)
        self._first: Counter[str] = Counter()

    def expire(self) -> None:
        for topic, messages in self._topics.items():
            self._first[topic] = len(messages)

    async def publish(self, topic: str, messages: Sequence[Message]) -> None:
        kept = self._topics[topic]
        if self._scene.stormy:
            # The writer commits further batches meanwhile, and a fault may find them unconfirmed.
            self._scene.on_work(here())
            await asyncio.sleep(self._scene.random.choice(_DISTANCES_SECONDS))
        if self._scene.strikes("stream_ack_lost", topic):
            first = messages[: self._scene.random.randint(0, len(messages))]
            await self.ask(lambda: kept.extend(first), "applied")
        else:
            await self.ask(lambda: kept.extend(messages))

    async def read(self, topic: str, offset: int, wait_seconds: float = 0.25) -> list[Received]:
        first, end = await self.bounds(topic)
        if not first <= offset <= end:
            raise GapError(f"{topic} holds {first} to {end}, and not {offset}.")
        if offset == end:
            await asyncio.sleep(wait_seconds)
        return [Received(at, self._topics[topic][at]) for at in range(offset, end)]

    async def bounds(self, topic: str) -> Bounds:
        return await self.ask(lambda: Bounds(self._first[topic], len(self._topics[topic])))

    async def close(self) -> None:
        """It has no connections."""
