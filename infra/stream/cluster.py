"""What producers and consumers share: a cluster's settings, and its topics."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from infra.settings.base import SettingsError
from infra.settings.kafka import Brokers, Option
from infra.stream.ports import StreamDownError

PARTITION = 0
MAX_MESSAGE_BYTES = 1_000_000
"""Just under what a broker takes by default. It bounds a batch too."""

# librdkafka would log each failed connection. We report an outage once, with its cause.
_QUIET = logging.getLogger("librdkafka")
_QUIET.setLevel(logging.CRITICAL)

_DEFAULTS = {
    "client.id": "counterfoil",
    "socket.keepalive.enable": True,
    "socket.nagle.disable": True,
    "reconnect.backoff.max.ms": 500,
    "retry.backoff.ms": 20,
    "retry.backoff.max.ms": 250,
    "enable.metrics.push": False,
    "log_level": 0,
}


@dataclass(frozen=True)
class Cluster:
    options: Mapping[str, Option] = field(repr=False)
    topic_options: Mapping[str, Option] = field(default_factory=dict)
    timeout_seconds: float = 5

    @classmethod
    def of(cls, brokers: Brokers, folder: Path) -> "Cluster":
        """Reads the secrets, and refuses settings that librdkafka would. It connects to nothing."""
        cluster = cls(brokers.client_options(folder), brokers.topic, brokers.timeout_seconds)
        if brokers.client:
            trial = cluster.config({}, {"enable.idempotence": True, "bootstrap.servers": ""})
            try:
                Producer(trial)
            except (KafkaException, TypeError, ValueError) as error:
                raise SettingsError(f"Kafka's client settings: {reason(error)}") from None
        return cluster

    def config(self, defaults: Mapping[str, Any], fixed: Mapping[str, Any]) -> dict[str, Any]:
        return {**_DEFAULTS, **defaults, **self.options, **fixed, "logger": _QUIET}

    def create_topic(self, topic: str) -> None:
        """Blocks. A promotion needs a new topic at once, and few clusters make one unasked."""
        admin = AdminClient(self.config({}, {}))
        options = {"cleanup.policy": "delete", **self.topic_options}
        config = {name: _as_java_text(value) for name, value in options.items()}
        wanted = NewTopic(topic, num_partitions=1, replication_factor=-1, config=config)
        try:
            admin.create_topics([wanted], request_timeout=self.timeout_seconds)[topic].result()
        except KafkaException as error:
            if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise StreamDownError(f"{topic} cannot be created: {reason(error)}") from None


def _as_java_text(value: Option) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def has_topic(client: Any, topic: str, seconds: float) -> bool:
    """Blocks, and raises `KafkaException` if the brokers do not say."""
    error = client.list_topics(topic, timeout=seconds).topics[topic].error
    if error is None:
        return True
    if error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
        return False
    raise KafkaException(error)


def reason(error: Exception) -> str:
    cause = error.args[0] if error.args else error
    return cause.str() if isinstance(cause, KafkaError) else str(error)
