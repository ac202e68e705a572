"""Takes out of a batch the payouts that may no longer be paid, so that they delay no other.

A payout leaves its batch in the house book first, and only then fails or waits again in its own
book. It is therefore never in a bank file and free at once. Any later run finishes the second step.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from domain.core.refusals import RefusalError
from domain.payouts import batches
from domain.payouts.batches import PayoutBatch
from domain.payouts.commands import MarkPayout, UnbatchPayout
from domain.payouts.payout import Reason
from finance.payouts.paying_accounts import PayingAccounts
from finance.payouts.reads import PayoutReads, Unpayable
from infra.projector.reads import Reads
from infra.security.beneficiaries import BeneficiaryStore
from orchestration.ports import CommandBus
from projections import payout_queries

Item = TypeVar("Item")

_AT_ONCE = 100
_WITHHELD_AS: dict[Unpayable, Reason] = {
    "negative_balance": "insufficient_funds",
    "no_beneficiary": "withheld",
    "unsupported_bank_details": "unsupported_bank_details",
    "amount_too_large": "amount_too_large",
}

Withheld = dict[str, Unpayable]
"""Payouts that have left their batch and failed, each with the cause."""


def withheld_document(withheld: Withheld) -> dict[str, Any]:
    return {"withheld": sorted(withheld), "withheld_for": withheld}


async def each_of(items: Sequence[Item], work: Callable[[Item], Awaitable[Any]]) -> list[Any]:
    """Run a few at a time, so that payments are not crowded out of the writer's queue."""
    results: list[Any] = []
    for start in range(0, len(items), _AT_ONCE):
        results += await asyncio.gather(*map(work, items[start : start + _AT_ONCE]))
    return results


class Withholding(PayoutReads):
    """The part of `PayoutService` that judges a batch's payouts again."""

    def __init__(
        self,
        bus: CommandBus,
        shards: Sequence[Reads],
        store: BeneficiaryStore,
        paying: PayingAccounts,
    ) -> None:
        super().__init__(shards, store, paying)
        self.bus = bus

    async def _hold_waiting(self, actor: str, by: str, number: int) -> bool:
        """Return whether any payout left. Call it last, since a suspension or flag may be lifted.

        A payout whose own book does not have it in this batch leaves too. A loss of data that cut
        two shards at different points can leave one, and another batch may pay it.
        """
        batch = await self.batch(number)
        if batch.stage != "ready":
            return False
        payable = {
            row["id"]
            for row in await self._payouts_of(batch)
            if (row["stage"], row["batch"]) == ("batched", number)
            and not payout_queries.waits_for(row)
        }
        if held := tuple(x.payout_id for x in batch.lines if x.payout_id not in payable):
            await self.bus.submit(
                batches.HoldPayouts(actor=actor, number=number, payout_ids=held, by=by)
            )
            await self._finish_removals(actor, number)
        return bool(held)

    async def _withhold_unpayable(
        self, actor: str, by: str, number: int
    ) -> tuple[PayoutBatch, Withheld]:
        """Fail a ready batch's payouts that lack funds, or bank details that can be paid."""
        batch = await self.batch(number)
        if batch.stage != "ready" or not await self._failing(batch):
            return batch, {}
        # Releasing the money of payouts that have left their batches may cover the shortfall.
        await self._finish_removals(actor)
        failing = await self._failing(batch)
        for why in sorted(set(failing.values())):
            removal = batches.RemovePayouts(
                actor=actor,
                number=number,
                payout_ids=tuple(each for each in failing if failing[each] == why),
                by=by,
                reason=_WITHHELD_AS[why],
            )
            batch = await self.bus.submit(removal)
        await self._finish_removals(actor, number)
        kept = {line.payout_id for line in batch.lines}
        return batch, {each: why for each, why in failing.items() if each not in kept}

    async def _failing(self, batch: PayoutBatch) -> Withheld:
        unpayable = await self._unpayable(batch)
        return {each: why for each, why in unpayable.items() if why in _WITHHELD_AS}

    async def _finish_removals(self, actor: str, number: int | None = None) -> None:
        removals = await self._house.query(payout_queries.removed_from_batches, number)
        rows = await self.everywhere(partial(payout_queries.payouts_by_id, ids=list(removals)))

        async def finish(row: dict[str, Any]) -> None:
            removal, which = removals[row["id"]], {"payout_id": row["id"], "batch": row["batch"]}
            command = (
                UnbatchPayout(actor=actor, approved_for=removal["approved_for"], **which)
                if removal["held"]
                else MarkPayout(
                    actor=actor,
                    outcome="failed",
                    reason=removal["reason"] or "withheld",
                    by=removal["struck_by"],
                    exported=False,
                    **which,
                )
            )
            # While payouts are frozen it stays reserved, and a later run fails it.
            with suppress(RefusalError):
                await self.bus.submit(command)

        unfinished = [
            row
            for row in rows
            if (row["stage"], row["batch"]) == ("batched", removals[row["id"]]["batch"])
        ]
        await each_of(unfinished, finish)
