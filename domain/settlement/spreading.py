"""Which shard claims a settlement line, and the checks that keep that so while shards are added.

A line's shard follows from its id and the number of shards. An import records that number in every
shard before it claims anything. From then on no shard takes claims under a smaller number, so a
line that is not in one of its earlier shards will never appear there.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from domain.core.decision import Command, Decision
from domain.core.events import Change, Opening
from domain.core.ids import singleton_id
from domain.core.refusals import conflict
from domain.settlement.claims import claims_book
from domain.settlement.files import REVERSING

SHARD_ADDED = "shard_added"

_JUMP_MULTIPLIER = 2862933555777941757


def shards_of_line(line_id: str, shards: int) -> list[int]:
    """Return each shard that a line has had as their number grew. The last is its shard now.

    This is Lamping and Veach's jump consistent hash: a new shard takes an equal part from each of
    the others. Stored claims are found by it, so it can never change.
    """
    key, shard, found = int(line_id[-16:], 16), 0, []
    while shard < shards:
        found.append(shard)
        key = (key * _JUMP_MULTIPLIER + 1) % 2**64
        shard = ((shard + 1) << 31) // ((key >> 33) + 1)
    return found


class ClaimLayout(NamedTuple):
    """What one shard knows of how claims are spread."""

    shards: int
    has_earlier_claims: bool
    """Whether it may hold claims that were made when there were fewer shards."""
    stops: Mapping[str, int]
    """For each file, how often a reversal has stopped its imports."""


class ClaimsSpread(Opening[ClaimLayout]):
    topic = "claims.spread.v1"

    shards: int
    has_earlier_claims: bool

    def open(self, stream: str) -> ClaimLayout:
        return ClaimLayout(self.shards, self.has_earlier_claims, {})


class ClaimsSpreadFurther(Change[ClaimLayout]):
    topic = "claims.spread_further.v1"

    shards: int

    def apply(self, layout: ClaimLayout) -> ClaimLayout:
        return layout._replace(shards=self.shards, has_earlier_claims=True)


class ImportsStopped(Change[ClaimLayout]):
    """A file is being reversed, so the imports of it that are running can claim no more here."""

    topic = "claims.imports_stopped.v1"

    file_id: str

    def apply(self, layout: ClaimLayout) -> ClaimLayout:
        stops = layout.stops.get(self.file_id, 0) + 1
        return layout._replace(stops={**layout.stops, self.file_id: stops})


def layout_id(shard: int) -> str:
    return singleton_id("lay", claims_book(shard))


def refuse_if_outdated(
    layout: ClaimLayout | None, shards: int, file_id: str = "", stops: int = 0
) -> None:
    if layout and layout.shards > shards:
        raise conflict(SHARD_ADDED, "A shard has been added meanwhile. Try again.")
    if layout and layout.stops.get(file_id, 0) > stops:
        detail = "The import of this file is being reversed. Import it again once that has ended."
        raise conflict(REVERSING, detail)


@dataclass(frozen=True, kw_only=True)
class RecordLayout(Command[ClaimLayout]):
    """Tell one shard how many there are."""

    shard: int
    shards: int
    has_lines: bool
    """Whether the shard has lines. Releases that recorded no layout left theirs in the first."""
    stop_file_id: str | None = None

    def streams(self) -> tuple[str]:
        return (layout_id(self.shard),)

    def decide(self, decision: Decision) -> ClaimLayout:
        (stream,) = self.streams()
        layout = decision.find(stream, ClaimLayout)
        refuse_if_outdated(layout, self.shards)
        if layout is None:
            spread = ClaimsSpread(shards=self.shards, has_earlier_claims=self.has_lines)
            layout = decision.open(stream, spread)
        elif layout.shards < self.shards:
            layout = decision.record(stream, ClaimsSpreadFurther(shards=self.shards))
        if self.stop_file_id:
            layout = decision.record(stream, ImportsStopped(file_id=self.stop_file_id))
        return layout
