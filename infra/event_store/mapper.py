"""Encodes and decodes events, using the catalog of topics."""

from typing import Any

from eventsourcing.persistence import JSONTranscoder, Mapper, StoredEvent

from domain.core.catalog import EVENTS
from domain.core.events import BrokenInvariantError, Event, Fact, make_fact

MAX_EVENT_BYTES = 256 * 1024
"""Far above any event that the API's limits allow, and far below what a Kafka message holds."""


class UnknownEventError(BrokenInvariantError):
    pass


def encode(event: Event) -> bytes:
    if EVENTS.get(event.topic) is not type(event):
        raise UnknownEventError(f"{type(event).__name__} is not in the catalog of events")
    # Optional fields default to None and are left out, so adding one changes no stored byte.
    state = event.__pydantic_serializer__.to_json(event, exclude_none=True)
    if len(state) > MAX_EVENT_BYTES:
        raise BrokenInvariantError(f"{event.topic} is {len(state)} bytes long")
    return state


def decode(topic: str, state: bytes) -> Event:
    try:
        kind = EVENTS[topic]
    except KeyError:
        raise UnknownEventError(
            f"{topic} is unknown: a later release may have written it"
        ) from None
    event: Event = kind.__pydantic_validator__.validate_json(state)
    return event


class EventMapper(Mapper[str]):
    """Replaces the library's mapper, which stores module paths and does not validate."""

    def __init__(self) -> None:
        super().__init__(JSONTranscoder())

    def to_stored_event(self, domain_event: Any) -> StoredEvent:
        stream, version, event = domain_event
        return StoredEvent(stream, version, event.topic, encode(event))

    def to_domain_event(self, stored_event: StoredEvent) -> Fact:
        event = decode(stored_event.topic, stored_event.state)
        return make_fact((str(stored_event.originator_id), stored_event.originator_version, event))
