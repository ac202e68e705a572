"""Checks a loss against the providers, and lifts the freeze that the loss caused."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from domain.core.refusals import conflict
from domain.core.values import SECOND, Instant
from domain.payouts.commands import UnbatchPayout
from domain.payouts.recovery import LostBatch
from finance.payouts.lost_payouts import read_bank_files
from finance.payouts.service import PayoutService
from infra.postgres.backups.confirmations import TO_CONFIRM, unconfirmed_for_payouts
from infra.postgres.backups.holding import restoration_of
from infra.postgres.database import Database
from infra.projector.reads import ShardStorage
from infra.regions.freeze import thaw, unchecked_losses
from operations.recovery.lost_charges import OVERLAP
from operations.recovery.lost_entries import recover_entries
from operations.recovery.lost_lines import recover_lines
from operations.recovery.lost_transfers import recover_transfers
from orchestration.ports import Clock, CommandBus, UnavailableError
from orchestration.providers import Provider, ProviderUnreachableError
from orchestration.webhooks.inbox import COMPARISON
from orchestration.webhooks.sweeps import Kind, Sweeper, slices
from projections import payout_queries
from projections.paging import PageRequest

_UNREAD = """
SELECT count(*) + (SELECT count(*) FROM inbox_spool) FROM inbox_unfinished
WHERE due_at IS NOT NULL AND state = 'waiting'
  AND received_at < %s AND (tries = 0 OR (type = %s AND tries < 3))
"""
_MAX_WAIT = 30 * SECOND
# A provider's objects show what was created in the window; its events show what changed.
_SWEEPS: tuple[Kind, ...] = ("comparison", "backfill")


@dataclass(frozen=True)
class Unfreezer:
    """Sweeps the providers for the period of a loss, and lifts the freeze if all is explained."""

    bus: CommandBus
    shards: Sequence[ShardStorage]
    providers: Mapping[str, Provider]
    sweeper_for: Callable[[str], Sweeper]
    payouts: PayoutService
    clock: Clock

    async def check_and_unfreeze(
        self,
        actor: str,
        progress: Callable[[int, int], None],
        *,
        confirmed: bool,
        bank_files: Path | None,
    ) -> dict[str, Any]:
        databases = [each.database for each in self.shards]
        if restoration := await restoration_of(databases):
            raise conflict(restoration.state, restoration.why_not_served)
        losses = await unchecked_losses(databases)
        if not losses:
            return {"frozen": False, "listed": 0, "left_to_do": await _to_confirm(databases)}
        await recover_transfers(self.bus, databases)
        await recover_lines(self.bus, self.shards)
        lost = read_bank_files(bank_files) if bank_files else []
        _, unexplained = await recover_payouts(self.shards, self.payouts, actor, lost)
        await recover_entries(self.bus, databases)
        since, until = min(loss[0] for loss in losses), max(loss[1] for loss in losses)
        listed = await self._sweep(since - OVERLAP, min(until + OVERLAP, self.clock()), progress)
        left_to_do = None
        if waiting := await self._still_unread():
            left_to_do = (
                f"{waiting:,} of the providers' reports have yet to be taken in. See that "
                "`counterfoil serve` is running, look at `counterfoil webhooks status`, and run "
                "this again."
            )
        elif unexplained:
            names = ", ".join(each["reference"] for each in unexplained[:10])
            left_to_do = f"These payouts in the bank's files fit nothing in the log: {names}."
        elif not confirmed:
            unlisted = [name for name, each in self.providers.items() if not each.has_lookup]
            files = f", reconcile the files of {', '.join(unlisted)}" if unlisted else ""
            left_to_do = f"Compare payouts with the bank's statement{files}, and give --checked."
        else:
            for database in databases:
                await thaw(database, until, self.clock(), actor)
            return {"frozen": False, "listed": listed, "left_to_do": await _to_confirm(databases)}
        return {"frozen": True, "listed": listed, "left_to_do": left_to_do}

    async def _sweep(
        self, since: Instant, until: Instant, progress: Callable[[int, int], None]
    ) -> int:
        names = [name for name, provider in self.providers.items() if provider.has_lookup]
        steps = [
            (n, kind, part) for n in names for kind in _SWEEPS for part in slices(since, until)
        ]
        listed = 0
        for done, (name, kind, part) in enumerate(steps, 1):
            try:
                listed += (await self.sweeper_for(name).sweep(kind, *part)).listed
            except ProviderUnreachableError as error:
                raise UnavailableError(f"{name} cannot be listed: {error}.") from None
            progress(done, len(steps))
        return listed

    async def _still_unread(self) -> int:
        """Counts the unprocessed webhooks. Failed ones are retried or dead-lettered."""
        give_up_at = self.clock() + _MAX_WAIT
        while True:
            values = [give_up_at - _MAX_WAIT, COMPARISON]
            waiting = sum([(await x.database.fetch_one(_UNREAD, values))[0] for x in self.shards])
            if not waiting or self.clock() > give_up_at:
                return int(waiting)
            await asyncio.sleep(0.2)


async def _to_confirm(databases: Sequence[Database]) -> str | None:
    return TO_CONFIRM if await unconfirmed_for_payouts(databases) else None


async def _leave_lost_batches(shards: Sequence[ShardStorage], bus: CommandBus, actor: str) -> None:
    """Another shard may have payouts in a batch that the first has lost. They would never be paid.

    They wait again, and go back into that batch if the bank's files have them.
    """
    latest = (await shards[0].reads.query(payout_queries.batches, PageRequest(1))).rows
    number = latest[0]["number"] if latest else 0
    for shard in shards[1:]:
        for row in await shard.reads.query(payout_queries.batched_after, number):
            await bus.submit(
                UnbatchPayout(
                    actor=actor, payout_id=row["id"], batch=row["batch"], approved_for=None
                )
            )


async def recover_payouts(
    shards: Sequence[ShardStorage], payouts: PayoutService, actor: str, lost: Sequence[LostBatch]
) -> tuple[list[int], list[dict[str, Any]]]:
    """Books the bank's files. Returns the batches that the log lacked, and unmatched payouts."""
    if len(shards) > 1:
        await _leave_lost_batches(shards, payouts.bus, actor)
    recovered = await payouts.recover(actor, lost)
    return recovered.batches, [
        {
            "provider": "bank",
            "kind": "payout",
            "reference": line.payout_id,
            "approval_ref": f"batch {batch.number}",
            "amount": line.amount,
            "currency": batch.currency,
        }
        for batch, line in recovered.unexplained
    ]
