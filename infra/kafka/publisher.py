"""Publishing to Kafka from the event loop.

Acknowledgements are collected by polling on the loop. A thread could block for them instead, but it
would wait for the interpreter's lock once for each message, and that is milliseconds under load.
"""

import asyncio
import threading
import time
from collections.abc import Sequence
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from infra.kafka.cluster import MAX_MESSAGE_BYTES, PARTITION, Cluster, has_topic, reason
from infra.kafka.ports import Message, StreamDownError
from infra.settings.base import SettingsError

# Only five requests can be in flight. With a shorter wait, a large batch would be cut into more,
# which costs a second round trip, during which librdkafka's thread spins.
_DEFAULTS = {"linger.ms": 3, "compression.type": "lz4"}
_GUARANTEES = {
    "enable.idempotence": True,
    "acks": "all",
    # A message that failed alone would be overtaken by later ones. So messages never time out, and
    # the whole producer is dropped instead.
    "enable.gapless.guarantee": True,
    "message.timeout.ms": 0,
    "message.max.bytes": MAX_MESSAGE_BYTES,
    # Otherwise asking whether a topic exists creates it, with the broker's settings and not ours.
    "allow.auto.create.topics": False,
}
_POLL_SECONDS = 0.001
_METADATA_TIMEOUT_SECONDS = 0.5


class _DeliveryReports:
    def __init__(self, expected: int) -> None:
        self.missing = expected
        self.error: KafkaError | None = None

    def __call__(self, error: KafkaError | None, _: object) -> None:
        if error is None:
            self.missing -= 1
        elif self.error is None:
            self.error = error


class _Session:
    """One Kafka producer. After any failure it is dropped, along with its unsent messages."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._errors: list[str] = []
        errors = self._errors

        def note(error: KafkaError) -> None:
            if error.code() != KafkaError._ALL_BROKERS_DOWN:
                errors[:] = [error.str()]

        options = cluster.config(_DEFAULTS, _GUARANTEES | {"error_cb": note})
        self._producer: Producer | None = Producer(options)
        self._topics: set[str] = set()
        self._opening = asyncio.Lock()

    async def publish(self, topic: str, messages: Sequence[Message]) -> None:
        if topic not in self._topics:
            async with self._opening:
                if topic not in self._topics:
                    await self._find(topic)
                    # Send one message first, since a broker checks order only after a producer's
                    # first.
                    await self._send(topic, messages[:1])
                    messages = messages[1:]
                    self._topics.add(topic)
        await self._send(topic, messages)

    def end(self) -> None:
        if self._producer is not None:
            self._producer.purge(blocking=False)
            # Destroying a producer waits for its threads, which may be waiting for a name server.
            last_reference, self._producer = [self._producer], None
            threading.Thread(target=last_reference.clear, daemon=True).start()

    @property
    def _live(self) -> Producer:
        if self._producer is None:
            raise StreamDownError("The connection to Kafka was given up.")
        return self._producer

    async def _find(self, topic: str) -> None:
        give_up_at = time.monotonic() + self._cluster.timeout_seconds
        while time.monotonic() < give_up_at:
            try:
                if await asyncio.to_thread(has_topic, self._live, topic, _METADATA_TIMEOUT_SECONDS):
                    return
                await asyncio.to_thread(self._cluster.create_topic, topic)
            except KafkaException as error:
                self._live.poll(0)
                self._errors[:] = self._errors or [reason(error)]
            await asyncio.sleep(0.05)
        raise self._timeout_error()

    async def _send(self, topic: str, messages: Sequence[Message]) -> None:
        reports = _DeliveryReports(len(messages))
        for key, value, headers in messages:
            fields: Any = headers
            self._live.produce(topic, value, key, PARTITION, reports, headers=fields)
        acked_at, missing, silent = time.monotonic(), reports.missing, 0.0
        while reports.missing:
            await asyncio.sleep(min(_POLL_SECONDS + silent / 50, 0.05))
            self._live.poll(0)
            if reports.error is not None:
                raise KafkaException(reports.error)
            if reports.missing < missing:
                acked_at, missing = time.monotonic(), reports.missing
            silent = time.monotonic() - acked_at
            if silent > self._cluster.timeout_seconds:
                raise self._timeout_error()
        self._errors.clear()

    def _timeout_error(self) -> StreamDownError:
        why = "".join(f" {text}" for text in self._errors)
        return StreamDownError(f"Kafka did not answer in {self._cluster.timeout_seconds:g} s.{why}")


class KafkaPublisher:
    """A `Publisher`. It connects when first used, and afresh after any failure."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._session: _Session | None = None

    async def publish(self, topic: str, messages: Sequence[Message]) -> None:
        if not messages:
            return
        session = None
        try:
            session = self._session = self._session or _Session(self._cluster)
            await session.publish(topic, messages)
        except (KafkaException, BufferError, SettingsError, StreamDownError) as error:
            if session is self._session:
                await self.close()
            if isinstance(error, StreamDownError):
                raise
            raise StreamDownError(f"Kafka cannot be written to: {reason(error)}") from None

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.end()
