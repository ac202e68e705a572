"""Finds our own payouts, and the blocks that they were sent in, from what a bank says of them.

Only what is in an exported file is found, since the bank can know of nothing else.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from domain.payouts import files
from domain.payouts.batches import PayoutBatch
from domain.payouts.payout import Payout
from infra.projector.reads import Reads
from projections import payout_files, payout_queries


class FiledPayout(NamedTuple):
    """A payout as it now stands, with the batch whose file holds it."""

    payout: Payout
    batch: PayoutBatch


class FiledBlock(NamedTuple):
    """Payouts that a bank may debit as one. A CSV file is one block, and has no id."""

    id: str | None
    batch: PayoutBatch
    payouts: tuple[Payout, ...]

    @property
    def due(self) -> tuple[Payout, ...]:
        """Those that a debit of the block pays, which is all that were not rejected."""
        return tuple(each for each in self.payouts if each.stage != "failed")

    @property
    def total(self) -> int:
        return sum(each.amount for each in self.due)


class Mentions(NamedTuple):
    """What some texts of a bank have named. `payouts_in` and `blocks_in` take one of them."""

    payouts: dict[str, list[FiledPayout]]
    """By reference."""
    blocks: dict[int, list[FiledBlock]]
    """By batch."""

    def payouts_in(self, text: str) -> list[FiledPayout]:
        references = sorted(files.references_in(text))
        return [found for each in references for found in self.payouts.get(each, ())]

    def blocks_in(self, text: str) -> list[FiledBlock]:
        """The blocks that it names or, if it names only their file, all of that file's."""
        text, found = files.squeezed(text), []
        for number in sorted(files.batch_numbers_in(text)):
            blocks = [x for x in self.blocks.get(number, ()) if x.id and x.id[:-1] in text]
            found += [each for each in blocks if each.id and each.id in text] or blocks
        return found


class OwnPayouts:
    def __init__(self, shards: Sequence[Reads]) -> None:
        self._shards = shards

    async def mentioned_in(self, texts: Iterable[str]) -> Mentions:
        """Look many texts up at once. Those that name nothing of ours cost no query."""
        references: set[str] = set()
        numbers: set[int] = set()
        for text in texts:
            references |= files.references_in(text)
            numbers |= files.batch_numbers_in(text)
        mentions = Mentions({}, {})
        rows = await self._everywhere(payout_files.by_reference, references)
        batches = await self._exported({row["batch"] for row in rows if row["batch"]})
        filed = {(x.number, line.payout_id): x for x in batches for line in x.lines}
        for row in rows:
            if batch := filed.get((row["batch"], row["id"])):
                found = FiledPayout(payout_queries.payout_from(row), batch)
                mentions.payouts.setdefault(files.payout_reference(row["id"]), []).append(found)
        for block in await self.blocks_of(numbers):
            mentions.blocks.setdefault(block.batch.number, []).append(block)
        return mentions

    async def by_trace(self, trace: str) -> list[FiledPayout]:
        """The payouts that a NACHA file sent under this trace number, the latest first."""
        first = files.first_batch_with_trace(trace)
        numbers = await self._shards[0].query(payout_files.sharing_traces, first) if first else []
        batches = {
            payout_id: batch
            for batch in await self._exported(numbers)
            if batch.file
            for payout_id, own in batch.file.traces(batch.number).items()
            if own == trace
        }
        rows = await self._everywhere(payout_queries.payouts_by_id, batches)
        found = [FiledPayout(payout_queries.payout_from(row), batches[row["id"]]) for row in rows]
        return sorted(found, key=lambda each: -each.batch.number)

    async def blocks_of(self, numbers: Collection[int]) -> list[FiledBlock]:
        batches = await self._exported(numbers)
        ids = [line.payout_id for batch in batches for line in batch.lines]
        rows = await self._everywhere(payout_queries.payouts_by_id, ids)
        known = {(row["batch"], row["id"]): payout_queries.payout_from(row) for row in rows}
        found = []
        for batch in batches:
            blocks: dict[str | None, Sequence[str]] = {None: [x.payout_id for x in batch.lines]}
            if batch.file and batch.file.blocks:
                blocks = {block.id: block.payout_ids for block in batch.file.blocks}
            for block_id, members in blocks.items():
                keys = ((batch.number, each) for each in members)
                found.append(FiledBlock(block_id, batch, tuple(filter(None, map(known.get, keys)))))
        return found

    async def _exported(self, numbers: Collection[int]) -> list[PayoutBatch]:
        if not numbers:
            return []
        rows = await self._shards[0].query(payout_files.exported, sorted(numbers))
        return list(map(payout_queries.batch_from, rows))

    async def _everywhere(self, query: Any, wanted: Collection[str]) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        for shard in self._shards if wanted else ():
            rows += await shard.query(query, sorted(wanted))
        return rows
