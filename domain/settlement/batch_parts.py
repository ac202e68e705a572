"""The parts of a provider's batch that other shards hold, as the house book counts them.

A batch is checked, forecast and matched to the bank as a whole. So the house book is given each
other shard's sums for it, and never its lines.
"""

from dataclasses import dataclass
from typing import NamedTuple

from domain.core.decision import Command, Decision
from domain.core.events import Change, Opening
from domain.core.ids import HOUSE, derive_id
from domain.core.values import Instant
from domain.settlement.claims import batch_id


class BatchPart(NamedTuple):
    """The sums of one shard's lines of a batch. It is stored as a JSON array."""

    provider: str
    account: str | None
    batch: str
    currency: str
    lines: int = 0
    net: int = 0
    payout_date: str | None = None
    touched_at: Instant = 0

    @property
    def batch_id(self) -> str:
        return batch_id(self.provider, self.account, self.batch, self.currency)


class BatchPartOpened(Opening[BatchPart]):
    topic = "batch_part.opened.v1"

    shard: int

    def open(self, stream: str) -> BatchPart:
        return BatchPart("", None, "", "")


class BatchPartCounted(Change[BatchPart]):
    topic = "batch_part.counted.v1"

    part: BatchPart
    added_lines: int
    """Since it was last counted, as is `added_net`."""
    added_net: int

    def apply(self, part: BatchPart) -> BatchPart:
        return self.part


@dataclass(frozen=True, kw_only=True)
class CountBatchParts(Command[bool]):
    """Returns whether any of them had changed."""

    shard: int
    parts: tuple[BatchPart, ...]

    def streams(self) -> list[str]:
        return [derive_id("bpt", HOUSE, f"{each.batch_id}:{self.shard}") for each in self.parts]

    def decide(self, decision: Decision) -> bool:
        has_changed = False
        for stream, part in zip(self.streams(), self.parts, strict=True):
            known = decision.find(stream, BatchPart)
            known = known or decision.open(stream, BatchPartOpened(shard=self.shard))
            if known != part:
                has_changed, lines, net = True, part.lines - known.lines, part.net - known.net
                counted = BatchPartCounted(part=part, added_lines=lines, added_net=net)
                decision.record(stream, counted)
        return has_changed
