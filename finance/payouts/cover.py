"""Whether the paying account's balance covers a batch."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from psycopg import AsyncConnection

from domain.ledger import chart
from domain.payouts.batches import PayoutBatch
from domain.payouts.cover import shortfall_text
from finance.bank_balances import BalanceHistory
from finance.payouts.paying_accounts import PayingAccounts
from infra.projector.reads import Reads
from projections import bank_queries


async def shortfall_of(
    shards: Sequence[Reads], paying: PayingAccounts, batch: PayoutBatch, ahead: int = 0
) -> int | None:
    """What is missing, if anything is and the balance is known. `ahead` is to be paid first too.

    Money on its way in does not count, since the bank cannot pay with it.
    """
    if not batch.lines or (name := paying.name_for(batch.currency)) is None:
        return None
    house = shards[0]
    # Payouts are read before the balance. One that a statement pays meanwhile then counts twice,
    # which is safer than not at all.
    unpaid: Counter[int] = Counter()
    for shard in shards:
        unpaid.update({x.batch: x.amount for x in await shard.query(bank_queries.unpaid_batches)})
    first = await house.query(_paid_first, batch, name, list(unpaid))
    committed = ahead + sum(unpaid[number] for number in first)
    cut_overs = bank_queries.cut_overs_of(await house.query(bank_queries.cash_accounts))
    for shard in shards:
        items = await shard.query(bank_queries.outstanding, cut_overs, paying.time_zone)
        committed -= sum(x.amount for x in items if x.account == chart.bank(name) and x.amount < 0)
    balance = (await house.query(BalanceHistory.read, name, paying.accounts[name])).latest()
    if balance is None:
        return None
    return min(batch.total, max(0, batch.total + committed - balance)) or None


async def _paid_first(
    house: AsyncConnection, batch: PayoutBatch, account: str, numbers: list[int]
) -> list[int]:
    """Those of these batches that the same account pays, and that are older or at the bank."""
    cursor = await house.execute(
        """SELECT number FROM payout_batches
           WHERE number = ANY(%s) AND currency = %s AND coalesce(file->>'account', %s) = %s
             AND (number < %s OR (number > %s AND stage = 'exported'))""",
        [numbers, batch.currency, account, account, batch.number, batch.number],
    )
    return [number for (number,) in await cursor.fetchall()]


def warnings(batches: Iterable[Mapping[str, Any]]) -> list[str]:
    """What an approver must be told of these batches' documents."""
    return [
        shortfall_text(each["number"], each["bank_shortfall"], each["currency"])
        for each in batches
        if each["bank_shortfall"] and each["stage"] in ("awaiting_approval", "ready")
    ]
