"""Handing a line over from its own shard to the house book, which has the cases and the accounts.

There are three steps, and each can be repeated. The line's shard stops changing it, the house book
takes it over as it then was, and its shard notes that. A line never goes back.
"""

from dataclasses import dataclass
from typing import NamedTuple

from domain.core.decision import Command, Decision
from domain.core.events import Change, Opening
from domain.settlement.claims import Allocation, ClaimedLine, LineClaimed, LineReversed


class Referral(NamedTuple):
    """A marker, in a line's own shard, that the house book claims the line instead."""

    id: str


class LineReferred(Opening[Referral]):
    """No later file can have the line claimed in this shard, even if it names the payment."""

    topic = "line.referred.v1"

    def open(self, stream: str) -> Referral:
        return Referral(stream)


class HandoverStarted(Change[ClaimedLine]):
    topic = "line.handover_started.v1"

    def apply(self, claimed: ClaimedLine) -> ClaimedLine:
        return claimed._replace(handed_over=claimed.allocation)


class LineTakenOver(LineClaimed):
    """The house book's copy. It keeps the revision, since the payment stores a result for each."""

    topic = "line.taken_over.v1"

    from_shard: int
    revision: int
    reversals: int

    def open(self, stream: str) -> ClaimedLine:
        return super().open(stream)._replace(revision=self.revision, reversals=self.reversals)


class HandoverFinished(LineReversed):
    """The house book has the line now. This shard marks it reversed, so that it counts once."""

    topic = "line.handover_finished.v1"

    def apply(self, claimed: ClaimedLine) -> ClaimedLine:
        return claimed._replace(allocation=Allocation(state="reversed"))


def start_handover(decision: Decision, claimed: ClaimedLine) -> ClaimedLine:
    """Return the line as the house book must take it over."""
    if claimed.handed_over is None:
        return decision.record(claimed.stream, HandoverStarted())
    return claimed._replace(allocation=claimed.handed_over)


def take_over(decision: Decision, claimed: ClaimedLine) -> None:
    if decision.find(claimed.id, ClaimedLine) is None:
        taken = LineTakenOver(
            provider=claimed.provider,
            file_id=claimed.file_id,
            line=claimed.line,
            effective_at=claimed.effective_at,
            before_cut_over=claimed.before_cut_over,
            place=claimed.allocation,
            from_shard=claimed.shard,
            revision=claimed.revision,
            reversals=claimed.reversals,
        )
        decision.open(claimed.id, taken)


@dataclass(frozen=True, kw_only=True)
class StartHandover(Command[list[ClaimedLine]]):
    """Returns the lines to take over. One that has changed since it was read is left out."""

    revisions: dict[str, int | None]
    """By the lines' streams, in one shard. None stands for any revision."""

    def streams(self) -> list[str]:
        return [*self.revisions]

    def decide(self, decision: Decision) -> list[ClaimedLine]:
        found = (decision.find(stream, ClaimedLine) for stream in self.revisions)
        return [
            start_handover(decision, claimed)
            for claimed in found
            if claimed and self.revisions[claimed.stream] in (None, claimed.revision)
        ]


@dataclass(frozen=True, kw_only=True)
class TakeOverLines(Command[None]):
    lines: tuple[ClaimedLine, ...]

    def streams(self) -> list[str]:
        return [each.id for each in self.lines]

    def decide(self, decision: Decision) -> None:
        for claimed in self.lines:
            take_over(decision, claimed)


@dataclass(frozen=True, kw_only=True)
class FinishHandover(Command[None]):
    claims: tuple[str, ...]
    """The lines' streams, in one shard."""

    def streams(self) -> tuple[str, ...]:
        return self.claims

    def decide(self, decision: Decision) -> None:
        for stream in self.claims:
            claimed = decision.find(stream, ClaimedLine)
            if claimed and claimed.handed_over and claimed.allocation.state != "reversed":
                decision.record(stream, HandoverFinished())
