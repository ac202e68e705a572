"""What transfers and reserves ask of the read models, answered from those in memory.

Each function has the name and the parameters of the query that it stands in for.
"""

from collections.abc import Collection
from typing import Any

from devtools.simulation.stores.database import Database
from domain.core.values import Instant
from domain.merchants.merchant import Merchant
from domain.payments.payment import Payment
from domain.reserves.reserve import Reserve
from domain.transfers.delivery import due_shards
from domain.transfers.transfer import Transfer, TransferDelivery, delivery_of
from projections.transfers import transfer_document


async def merchant(database: Database, merchant_id: str) -> Merchant | None:
    return database.models.find(merchant_id, Merchant)


def transfers_sent(database: Database) -> dict[str, dict[str, Any]]:
    """A recipient's copy has a stream of its own, and is left out."""
    models = database.models
    sent = (each for each in models.all(Transfer) if models.find(each.id, Transfer) is each)
    return {each.id: transfer_document(each) for each in sent}


async def transfer(database: Database, transfer_id: str) -> dict[str, Any] | None:
    return transfers_sent(database).get(transfer_id)


async def with_same_key(database: Database, transfer_id: str) -> list[str]:
    return [each for each in transfers_sent(database) if each[16:] == transfer_id[16:]]


async def arrival(database: Database, transfer_id: str) -> TransferDelivery | None:
    sent = database.models.find(transfer_id, Transfer)
    copies = (x for x in database.models.all(Transfer) if x.id == transfer_id and x is not sent)
    return next(map(delivery_of, copies), None)


def due_deliveries(database: Database) -> list[tuple[str, int, Instant]]:
    """Each source that has a delivery due, with the shard that it goes to and its date."""
    models = database.models
    sources: list[Transfer | Payment] = [*models.all(Transfer)]
    sources += (each for each in models.all(Payment) if each.division)
    return sorted((each.id, *due) for each in sources for due in due_shards(each).items())


async def due_sources(database: Database, to_shard: int, after: str, limit: int) -> list[str]:
    due = due_deliveries(database)
    return [source for source, shard, _ in due if shard == to_shard and source > after][:limit]


def release_times(database: Database) -> dict[str, Instant]:
    holding = (each for each in database.models.all(Reserve) if each.held > 0)
    return {each.id: each.opened.release_at for each in holding if each.opened.release_at}


async def due(
    database: Database, now: Instant, limit: int, skip: Collection[str] = ()
) -> list[str]:
    times = release_times(database)
    return [each for each, at in times.items() if at <= now and each not in skip][:limit]
