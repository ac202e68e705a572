"""What one shard's database holds in memory: its log, read models, inbox and region row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson

from devtools.simulation.network import Server
from devtools.simulation.scene import Scene
from devtools.simulation.stores import inbox
from devtools.simulation.stores.log import MemoryLog
from devtools.simulation.stores.models import MemoryModels
from domain.core.values import Duration, Instant
from infra.event_store.rows import Row
from infra.inbox.spool import Spooled
from orchestration.providers import RawEvent
from orchestration.shared_breakers import SharedBreaker


@dataclass
class RegionRow:
    epoch: int = 1
    promised: int = 1
    longest_lease: Duration = 0
    parcel: int = 0
    parcel_streamed: int = 0
    events_offset: int = 0
    parcels_offset: int = 0
    current_at: Instant | None = None
    renewals: int = 0
    silence: tuple[str | None, Duration] = (None, 0)


@dataclass
class LossRow:
    until: Instant
    since: Instant
    checked: bool = False
    confirmed: set[str] = field(default_factory=set)


class DatabaseState(Server):
    """The data that the simulated SQL statements read and change."""

    def __init__(self, scene: Scene, region: str, number: int) -> None:
        super().__init__(scene.network, f"{region}/database{number}", region)
        self.scene = scene
        self.number = number
        self.restarts = 0
        self.clock_error = 0.0
        self.log = MemoryLog(lambda: scene.scheduler.now + self.clock_error)
        self.models = MemoryModels()
        self.inbox = inbox.MemoryInbox(self._note_change)
        self.breakers: dict[str, SharedBreaker] = {}
        self.region_row = RegionRow()
        self.relayed = 0
        self.changes: list[str] = []
        self.parcels: dict[int, str] = {}
        self.losses: list[LossRow] = []
        self.restoration: tuple[Any, ...] | None = None
        self._uncommitted: list[inbox.Change] = []
        self.on_write: Callable[[tuple[int, int, int]], None] = lambda write: None

    def wrote(self, epoch: int, term: int, rows: Sequence[Row]) -> None:
        """Records a takeover, promotion or append. A standby only copies the home's."""
        if self.log.role != "standby":
            self.on_write((self.number, epoch, term))
            for row in rows:
                self.scene.tally.appended(self.name, row)

    def go_back(self, position: int, inbox_changes: Sequence[inbox.Change]) -> list[Row]:
        """Become what a backup holds. Returns the events that are lost."""
        lost, bookmarks = self.log.rows[position:], self.inbox.bookmarks
        self.log, self.models = self.log.until(position), MemoryModels()
        self.inbox = inbox.MemoryInbox(self._note_change)
        self.inbox.bookmarks = bookmarks
        for change in inbox_changes:
            self.inbox.apply(change)
        return lost

    def project(self, until: int) -> None:
        self.models.project(self.log.rows[self.models.position : until])

    def _note_change(self, change: inbox.Change) -> None:
        if self.log.role in ("home", "deposed"):
            self.changes.append(line_of(change))


def line_of(change: inbox.Change) -> str:
    def plain(value: Any) -> Any:
        return value.decode() if isinstance(value, bytes) else list(value)

    return orjson.dumps(change, default=plain).decode()


def change_in(line: str) -> inbox.Change:
    def raw_event(fields: list[Any]) -> RawEvent:
        return RawEvent._make(fields)._replace(payload=fields[3].encode())

    if isinstance(fields := orjson.loads(line), dict):
        fields["raw_event"] = raw_event(fields["raw_event"])
        return inbox.Row(**fields)
    key, webhook = fields
    return tuple(key), webhook and Spooled(webhook[0], webhook[1], raw_event(webhook[2]))
