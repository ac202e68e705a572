"""Works out proofs of funds from a snapshot of the books."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from domain.bank.funds import LedgerFigures, Proof, prove
from domain.bank.matching import Item
from domain.core.values import Instant
from domain.ledger import chart
from finance.bank_balances import BalanceHistory, reconcile
from finance.reports.snapshot import LedgerSnapshot
from projections import bank_queries, proof_of_funds


async def proof_at(snapshot: LedgerSnapshot, until: Instant) -> Proof:
    return (await proofs_at(snapshot, [until]))[until]


async def proofs_at(snapshot: LedgerSnapshot, ends: Sequence[Instant]) -> dict[Instant, Proof]:
    """For each time, the proof that a close has frozen, or else one from what is known now."""
    proofs = await proof_of_funds.frozen(snapshot.house, ends)
    if not (wanted := sorted(set(ends) - proofs.keys())):
        return proofs
    changes = defaultdict(list)
    async for row in snapshot.rows(lambda shard: proof_of_funds.changes(shard, wanted)):
        changes[row["span"]].append(row)
    histories = [
        await BalanceHistory.read(snapshot.house, name, settings)
        for name, settings in snapshot.settings.bank_accounts.items()
    ]
    ledger, dated = LedgerFigures(), Counter[tuple[str, str]]()
    figures: dict[str, Counter[Any]] = {**vars(ledger), "dated": dated}
    for span, until in enumerate(wanted):
        for row in changes[span]:
            key = (row["account"], row["currency"]) if row["account"] else row["currency"]
            figures[row["figure"]][key] += int(row["amount"])
        balances = {
            (str(chart.bank(x.name)), x.settings.currency): x.before(until, snapshot.calendar)
            for x in histories
        }
        items = await outstanding(snapshot, until)
        proofs[until] = prove(ledger, reconcile(balances, items, ledger.totals, dated))
    return proofs


async def outstanding(snapshot: LedgerSnapshot, until: Instant) -> list[Item]:
    """What no statement had shown by then, oldest first, in the currencies that have an account."""
    settings = snapshot.settings
    if not (currencies := {each.currency for each in settings.bank_accounts.values()}):
        return []
    cut_overs = bank_queries.cut_overs_of(await bank_queries.cash_accounts(snapshot.house))
    items = [
        item
        for shard in await snapshot.connections()
        for item in await bank_queries.outstanding(
            shard, cut_overs, settings.finance.time_zone, until
        )
        if item.currency in currencies
    ]
    return sorted(items, key=lambda item: (item.since, item.id))
