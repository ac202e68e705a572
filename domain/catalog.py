"""The closed table of stored event names. A name that is not here cannot be written or read."""

from collections.abc import Iterator, Mapping
from types import ModuleType

from domain import cases, keys, ledger, merchants, platform
from domain.events import BrokenInvariantError, Event
from domain.payments import attempt, cards, orders, payment

_MODULES = (attempt, cards, cases, keys, ledger, merchants, orders, payment, platform)


def _events_in(module: ModuleType) -> Iterator[type[Event]]:
    for value in vars(module).values():
        is_event = isinstance(value, type) and issubclass(value, Event)
        if is_event and value.__module__ == module.__name__ and "topic" in vars(value):
            yield value


def _table() -> Mapping[str, type[Event]]:
    table: dict[str, type[Event]] = {}
    for module in _MODULES:
        for event in _events_in(module):
            if table.setdefault(event.topic, event) is not event:
                raise BrokenInvariantError(f"two events are named {event.topic}")
    return table


EVENTS = _table()
