"""What a notification or an intraday report says a batch entry is made of. It books nothing."""

from dataclasses import dataclass
from typing import NamedTuple

from domain.bank.entries import Facts, NamedPayout
from domain.core.decision import Command, Decision
from domain.core.events import Opening
from domain.core.ids import HOUSE, derive_id


class Explanation(NamedTuple):
    id: str
    payouts: tuple[NamedPayout, ...]
    blocks: tuple[str, ...]


class EntryExplained(Opening[Explanation]):
    topic = "bank_entry.explained.v1"

    payouts: tuple[NamedPayout, ...]
    blocks: tuple[str, ...]

    def open(self, stream: str) -> Explanation:
        return Explanation(stream, self.payouts, self.blocks)


def explanation_ids(facts: Facts) -> list[str]:
    """A notification is kept under the bank's reference or, if it has none, under its day."""
    entry = f"{facts.account}:{facts.amount}"
    keys = filter(None, (facts.bank_reference, facts.day))
    return [derive_id("bnt", HOUSE, f"{entry}:{key}") for key in keys]


@dataclass(frozen=True, kw_only=True)
class ExplainEntries(Command[None]):
    entries: tuple[Facts, ...]

    def streams(self) -> list[str]:
        return [explanation_ids(each)[0] for each in self.entries]

    def decide(self, decision: Decision) -> None:
        for stream, facts in zip(self.streams(), self.entries, strict=True):
            if decision.find(stream, Explanation) is None:
                event = EntryExplained(payouts=facts.payouts or (), blocks=facts.blocks or ())
                decision.open(stream, event)
