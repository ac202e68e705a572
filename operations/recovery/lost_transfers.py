"""After a loss, makes the shards agree again on the money that moved between them.

It needs no provider, and is safe to repeat at any time.
"""

from collections.abc import AsyncIterator, Iterable, Sequence

from domain.core.ids import book_of
from domain.core.values import MINUTE, Instant
from domain.payments.share_events import SharesDelivered, SharesMoved
from domain.recovery.transfers import (
    FindLostSteps,
    ReadShares,
    RestoreDepartures,
    RestoreMerchants,
    VoidLostSteps,
)
from domain.transfers.delivery import Delivery, ListDeliveries
from domain.transfers.share import SHARE
from domain.transfers.transfer import (
    TransferDelivered,
    TransferDelivery,
    TransferReceived,
    TransferRequested,
)
from infra.event_store.feed import feed_position, read_feed
from infra.postgres.database import Database
from infra.regions.freeze import unchecked_losses
from orchestration.ports import CommandBus
from orchestration.transfers import by_shard, deliver

# A margin for the difference between the clocks of the shards' writers.
_OVERLAP = 10 * MINUTE
_PAGE = 5_000
_SENT = {e.topic for e in (TransferRequested, TransferDelivered, SharesMoved, SharesDelivered)}


async def recover_transfers(bus: CommandBus, databases: Sequence[Database]) -> int:
    """Returns how many departures it booked and shares it corrected."""
    since = await start_of_loss(databases)
    if since is None or len(databases) == 1:
        return 0
    arrivals, share_ids, source_ids = list[TransferDelivery](), set[str](), set[str]()
    for database in databases:
        async for stream, topic, state in events_since(database, since):
            if topic == TransferReceived.topic:
                arrivals.append(TransferDelivery.model_validate_json(state))
            elif stream.startswith(SHARE):
                share_ids.add(stream)
            elif topic in _SENT:
                source_ids.add(stream)

    shares = []
    for ids in by_shard(sorted(share_ids), str):
        shares += await bus.submit(ReadShares(share_ids=ids))
    senders = [each.transfer_id for each in arrivals] + [each.payment_id for each in shares]
    await _restore_merchants(bus, map(book_of, senders))
    changed = 0
    for applied in by_shard(shares, lambda each: each.payment_id):
        lost = await bus.submit(FindLostSteps(shares=applied))
        for steps in by_shard(lost, lambda each: each.share_id):
            changed += await bus.submit(VoidLostSteps(shares=steps))

    sent: list[Delivery] = []
    for ids in by_shard(sorted(source_ids.union(each.payment_id for each in shares)), str):
        sent += await bus.submit(ListDeliveries(source_ids=ids, again=True))
    await _restore_merchants(bus, (each.target for each in sent))
    # A reversal counts against its original only in a book that has the original.
    for reversals in (False, True):
        departed = [each for each in arrivals if _is_reversal(each) == reversals]
        for group in by_shard(departed, lambda each: each.transfer_id):
            changed += await bus.submit(RestoreDepartures(arrivals=group))
        await deliver(bus, [each for each in sent if _is_reversal(each) == reversals])
    return changed


def _is_reversal(delivery: Delivery) -> bool:
    return isinstance(delivery, TransferDelivery) and delivery.terms.reverses is not None


async def _restore_merchants(bus: CommandBus, books: Iterable[str]) -> None:
    for group in by_shard(sorted(set(books)), str):
        await bus.submit(RestoreMerchants(merchant_ids=group))


async def start_of_loss(databases: Sequence[Database]) -> Instant | None:
    """A time before every shard's unchecked loss, or None if there is no such loss."""
    losses = await unchecked_losses(databases)
    return min(loss[0] for loss in losses) - _OVERLAP if losses else None


async def events_since(database: Database, since: Instant) -> AsyncIterator[tuple[str, str, bytes]]:
    """The log has no index by time, so it is read backwards from its end."""
    for until in range(await database.query(feed_position), 0, -_PAGE):
        page = await database.query(read_feed, max(until - _PAGE, 0), until)
        if not (rows := [row for row in page if row.recorded_at >= since]):
            return
        for row in reversed(rows):
            yield row.stream, row.topic, row.state
