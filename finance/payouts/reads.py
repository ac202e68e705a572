"""Queries on payouts and batches, which may span several shards."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar

from psycopg import AsyncConnection

from domain.core.ids import book_of, is_merchant_id
from domain.core.refusals import not_found
from domain.payouts import batches
from domain.payouts.batches import PayoutBatch
from domain.payouts.payout import HoldReason
from domain.payouts.recovery import LostBatch
from finance.payouts.paying_accounts import Obstacle, PayingAccounts, Unsupported
from infra.event_store.routing import for_shard_of
from infra.projector.reads import Reads
from infra.security.beneficiaries import BeneficiaryStore
from projections import merchants, payout_queries
from projections.funds import read_funds
from projections.paging import PageRequest

Item = TypeVar("Item")
Unpayable = HoldReason | Unsupported

WAITING: tuple[HoldReason, ...] = ("payouts_suspended", "bank_details_flagged")
"""For these reasons a batched payout waits for another batch. For any other it fails."""


class PayoutReads:
    """The read-only part of `PayoutService`."""

    def __init__(
        self, shards: Sequence[Reads], store: BeneficiaryStore, paying: PayingAccounts
    ) -> None:
        self._store = store
        self.paying = paying
        self._shards = shards
        self._house = shards[0]

    def connect(self, book: str) -> AbstractAsyncContextManager[AsyncConnection]:
        return for_shard_of(book, self._shards).fresh()

    async def everywhere(
        self, query: Callable[[AsyncConnection], Awaitable[list[Item]]]
    ) -> list[Item]:
        found = []
        for shard in self._shards:
            found += await shard.query(query)
        return found

    async def batch(self, number: int) -> PayoutBatch:
        return payout_queries.batch_from(await self._existing_row(number))

    async def ready_for_delivery(self) -> list[int]:
        return await self._house.query(payout_queries.undelivered, only_ready=True)

    async def statuses(self, found: Sequence[PayoutBatch]) -> dict[int, str]:
        """Each batch's stage or, once the bank has answered, what became of its payouts."""
        ids = [line.payout_id for batch in found if batch.file_digest for line in batch.lines]
        stages = await self.everywhere(partial(payout_queries.stages_of, ids=ids))
        return {
            batch.number: _status(batch, {x["stage"] for x in stages if x["batch"] == batch.number})
            for batch in found
        }

    async def waiting(self, after: tuple[str, str], limit: int) -> list[dict[str, Any]]:
        """Payouts that are in no batch, by currency and id, each with why it is held back."""
        rows = await self.everywhere(partial(payout_queries.waiting, after=after, limit=limit))
        first = sorted(rows, key=itemgetter("currency", "id"))[:limit]
        return await payout_queries.with_holds(self.connect, first)

    async def holds(self) -> dict[str, int]:
        """Count the held payouts by reason."""
        holds: Counter[str] = Counter()
        after = ("", "")
        while rows := await self.waiting(after, batches.MAX_BATCH_LINES):
            holds.update(row["held_for"] for row in rows if row["held_for"])
            after = rows[-1]["currency"], rows[-1]["id"]
        return dict(holds)

    async def _payouts_of(self, batch: PayoutBatch | LostBatch) -> list[dict[str, Any]]:
        ids = [line.payout_id for line in batch.lines]
        return await self.everywhere(partial(payout_queries.payouts_by_id, ids=ids))

    async def _obstacles(self, batch: PayoutBatch) -> dict[str, Obstacle]:
        """The payouts that the file for the batch's currency could not carry."""
        if self.paying.format_for(batch.currency) == "csv":
            return {}
        keys = [(book_of(line.payout_id), line.beneficiary) for line in batch.lines]
        found = await self._store.find(set(keys))
        return {
            line.payout_id: obstacle
            for line, key in zip(batch.lines, keys, strict=True)
            if key in found
            and (obstacle := self.paying.obstacle(batch.currency, found[key], line.amount))
        }

    async def _unpayable(self, batch: PayoutBatch) -> dict[str, Unpayable]:
        # A payout that only waits is judged when it can go out again.
        rows = await self._payouts_of(batch)
        unpayable: dict[str, Unpayable] = {
            row["id"]: why for row in rows if (why := payout_queries.waits_for(row))
        }
        batch = batch.without(tuple(unpayable))
        obstacles = await self._obstacles(batch)
        removed = _removed(await self.everywhere(partial(payout_queries.changes_for, batch=batch)))
        # Later payouts are not counted, because they are held for as long as there is a shortfall.
        owners = {book_of(line.payout_id) for line in batch.lines}
        funds = await read_funds(self.connect, owners, count_unbatched=True)
        for payout_id, amount, digest in batch.lines:
            if (book_of(payout_id), digest) in removed:
                unpayable[payout_id] = "no_beneficiary"
            elif payout_id in obstacles:
                unpayable[payout_id] = obstacles[payout_id].reason
            if payout_id in unpayable:
                funds.release(book_of(payout_id), batch.currency, amount)
        uncovered = batches.uncovered(batch.without(tuple(unpayable)), funds)
        return unpayable | dict.fromkeys(uncovered, "negative_balance")

    async def _row(self, number: int | None) -> dict[str, Any] | None:
        rows = (await self._house.query(payout_queries.batches, PageRequest(1), number)).rows
        return rows[0] if rows else None

    async def _existing_row(self, number: int) -> dict[str, Any]:
        if row := await self._row(number):
            return row
        raise not_found("batch")

    async def _latest(self) -> PayoutBatch | None:
        row = await self._row(None)
        return payout_queries.batch_from(row) if row else None

    async def _known_merchant(self, book: str) -> None:
        if is_merchant_id(book):
            async with for_shard_of(book, self._shards).fresh() as connection:
                if await merchants.merchant(connection, book):
                    return
        raise not_found("merchant")


def _removed(changes: Iterable[Mapping[str, Any]]) -> set[tuple[str, str]]:
    """The details, by book and digest, that were last given before a removal."""
    given: dict[str, set[str]] = {}
    removed: set[tuple[str, str]] = set()
    for change in changes:
        book, digest = change["book"], change["digest"]
        if digest is None:
            removed |= {(book, each) for each in given.pop(book, ())}
        else:
            given.setdefault(book, set()).add(digest)
            removed.discard((book, digest))
    return removed


def _status(batch: PayoutBatch, stages: set[str]) -> str:
    """Summarize the stages of the payouts in a batch's file."""
    if batch.stage != "exported" or stages <= {"batched"}:
        return batch.stage
    if len(stages) == 1:
        return min(stages)
    if stages <= {"failed", "returned"}:
        return "failed"
    return "partly_failed" if stages & {"failed", "returned"} else "partly_paid"
