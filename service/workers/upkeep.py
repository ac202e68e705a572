"""The small workers, which erase what has expired and repeat what may have been missed."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from domain.core.refusals import RefusalError
from domain.core.values import Duration
from domain.merchants.sub_accounts import sync_command
from domain.payments.suspense import ReviewSuspense
from domain.recovery.shards import InheritProviderModes
from infra.event_store.routing import for_shard_of
from infra.postgres.database import Database
from infra.projector.reads import Reads
from infra.risk import store as fraud_checks
from infra.security import checkout_details
from infra.settings.installation import Installation
from orchestration.ports import Clock, CommandBus, UnavailableError
from projections import merchants
from projections.deleted_cards import deleted_after
from projections.suspense import cleared_by_payment

_DELETIONS_AT_ONCE = 500
_SUSPENSE_QUERY_SECONDS = 120.0


async def erase_checkout_details(reads: Reads, clock: Clock) -> None:
    while True:
        await checkout_details.erase_unneeded(reads, clock())
        await asyncio.sleep(10)


async def erase_fraud_details(
    database: Database, reads: Reads, age: Duration, clock: Clock
) -> None:
    while True:
        await fraud_checks.erase_old(database, clock(), age)
        await fraud_checks.erase_unneeded(reads, clock())
        await asyncio.sleep(30)


async def repeat_deletions(reads: Reads, installation: Installation) -> None:
    """Resends every card deletion when the vault starts, because it may have been restored."""
    vault_run, position = None, 0
    while True:
        with suppress(UnavailableError):
            page = await reads.query(deleted_after, position, _DELETIONS_AT_ONCE)
            run = await installation.vault.forget([row[1:] for row in page])
            if run != vault_run:
                vault_run, position = run, 0
                continue
            if page:
                position = page[-1][0]
                continue
        await asyncio.sleep(2)


async def sync_sub_accounts(bus: CommandBus, reads: Reads, shards: Sequence[Reads]) -> None:
    """Updates sub-accounts that missed a parent's change, since shards share no transaction."""
    while True:
        parents = await reads.query(merchants.parents)
        owners = {each: parent for parent in parents for each in parent.sub_accounts.values()}
        for shard in shards:
            if ids := [each for each in owners if for_shard_of(each, shards) is shard]:
                with suppress(UnavailableError, RefusalError):
                    revisions = await shard.query(merchants.revisions, ids)
                    for each in ids:
                        if revisions.get(each, -1) < owners[each].revision:
                            await bus.submit(sync_command(owners[each], each))
        await asyncio.sleep(10)


async def inherit_modes(first_shard: Reads, shard: CommandBus) -> None:
    """At each start, offers another shard the first shard's provider modes."""
    platform = await first_shard.query(merchants.platform)
    await shard.submit(InheritProviderModes(modes=dict(platform.modes)))
    # A worker that returns is started again.
    await asyncio.Event().wait()


async def review_suspense(bus: CommandBus, reads: Reads) -> None:
    """At each start, opens a case for whatever an earlier release left unexplained in suspense."""
    async with reads.fresh(_SUSPENSE_QUERY_SECONDS) as connection:
        payments = await cleared_by_payment(connection)
    for payment_id, cleared in payments:
        await bus.submit(ReviewSuspense(payment_id=payment_id, cleared=cleared))
    # A worker that returns is started again, and every later change is reviewed as it is made.
    await asyncio.Event().wait()
