"""What the bank's importer asks of the read models, answered from those in memory.

Each function has the name and the parameters of the query that it stands in for. No import is
reversed in a run, the books' time zone is UTC, and the bank sends no notifications.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping

from devtools.simulation.stores.database import Database
from devtools.simulation.stores.queries import batch_sums
from domain.bank.accounts import CashAccount
from domain.bank.cash_book import REPORTED, RETURN, Confirmation, Match
from domain.bank.chain import Link, RecordedStatement
from domain.bank.entries import BankEntry
from domain.bank.matching import Item
from domain.bank.notifications import Explanation
from domain.core.values import Instant, to_datetime
from domain.ledger.chart import Account, provider_settled
from domain.operations.cases import Case
from domain.payouts.batches import PayoutBatch, batch_id
from domain.payouts.payout import Payout
from domain.settlement.claims import ClaimedLine
from domain.settlement.files import ImportedFile
from projections.bank_queries import CutOvers, UnpaidBatch

_PAYOUT_LINES = ("payout", "payout_reversal")


class NoDetails:
    """Stands in for `BankEntryDetails`, which only a person who works on a case reads."""

    async def keep(self, by_entry: Mapping[str, str]) -> None:
        pass


def _day(at: Instant) -> str:
    return str(to_datetime(at).date())


async def links(database: Database, account: str) -> list[Link]:
    models, found = database.models, []
    files = {each.id: each for each in models.all(ImportedFile)}
    for key, facts in models.all(RecordedStatement):
        entries = [each for each in models.all(BankEntry) if each.statement_id == key]
        for day in facts.days if facts.account == account else ():
            own = [each for each in entries if each.facts.day == day.day]
            shared = {name: value for name, value in facts if name in Link._fields}
            link = Link(
                **shared,
                statement_id=key,
                day=day,
                claimed=len(own),
                net=sum(each.amount for each in own if each.is_counted),
                status=files[facts.file_id].status,
                effective_at=min(day.ends_at, models.first[key].recorded_at),
            )
            found.append(link)
    return sorted(found, key=lambda each: each.day.day)


async def cash_accounts(database: Database) -> list[CashAccount]:
    return sorted(database.models.all(CashAccount), key=lambda each: (each.account, each.currency))


def _items(database: Database, cut_overs: CutOvers) -> list[Item]:
    rows: dict[tuple[str, Account, str], dict[Instant, int]] = defaultdict(dict)
    for (key, account, currency, at), amount in database.models.cash_book.items():
        if amount:
            rows[key, account, currency][at] = amount
    items = []
    for (key, account, currency), amounts in rows.items():
        since, covered = min(amounts), cut_overs.get((account, currency), 0)
        item = Item(key, account, currency, sum(amounts.values()), since, _day(since))
        claimed = database.models.find(key, ClaimedLine)
        if claimed and (line := claimed.line).kind in _PAYOUT_LINES:
            provider, reference = claimed.provider, line.provider_ref
            item = item._replace(provider=provider, reference=reference, due_on=line.payout_date)
        items += [item._replace(is_earlier=since < covered)] if item.amount else []
    return sorted(items, key=lambda each: (each.since, *each[:3]))


async def open_items(database: Database, cut_overs: CutOvers, zone: str) -> list[Item]:
    return [each for each in _items(database, cut_overs) if not each.id.startswith("pyo_")]


async def earlier_totals(database: Database, cut_overs: CutOvers) -> list[tuple[Account, str, int]]:
    totals: Counter[tuple[Account, str]] = Counter()
    for item in _items(database, cut_overs):
        totals.update({(item.account, item.currency): item.amount} if item.is_earlier else {})
    return [(*key, total) for key, total in totals.items()]


async def overturned_payouts(database: Database) -> list[Match]:
    totals: Counter[str] = Counter()
    for item in _items(database, {}):
        totals[item.id] += item.amount * item.id.startswith("pyo_")
    changed = (key for key, n in totals.items() if n and (n < 0) == key.endswith(RETURN))
    return [Match(key, -totals[key]) for key in sorted(changed)]


def _without_a_line(database: Database) -> Iterator[Item]:
    """The provider payouts that reports name, and that no line pays out."""
    claims = database.models.all(ClaimedLine)
    paid = {(x.provider, x.line.provider_ref) for x in claims if x.line.kind in _PAYOUT_LINES}
    for key, whole in batch_sums(database).items():
        provider, _, name, currency, _, left, due, at = whole
        if name.startswith("po_") and (provider, name) not in paid:
            account = provider_settled(provider)
            yield Item(key, account, currency, left, at, due or _day(at), provider, name, due)


def _received(database: Database) -> list[Match]:
    shown = (each.confirmed for each in database.models.all(Confirmation))
    return sorted(
        Match(x.item, x.amount, x.moved_from) for x in shown if x and x.item.startswith(REPORTED)
    )


async def unreceived_batches(database: Database, zone: str) -> list[Item]:
    received = {each.item for each in _received(database)}
    found = (x for x in _without_a_line(database) if x.amount and x.id not in received)
    return sorted(found, key=lambda each: (each.since, each.id))


async def changed_batches(database: Database) -> list[Match]:
    amounts = {each.id: each.amount for each in _without_a_line(database)}
    return [each for each in _received(database) if amounts.get(each.item) != each.amount]


async def unpaid_batches(database: Database) -> list[UnpaidBatch]:
    amounts = defaultdict(list)
    for payout in database.models.all(Payout):
        if payout.stage == "batched" and payout.batch:
            amounts[payout.batch].append(payout.amount)
    return [UnpaidBatch(number, len(own), sum(own)) for number, own in sorted(amounts.items())]


async def sent_batches(
    database: Database, numbers: Collection[int]
) -> list[tuple[int, str, str | None, str | None, Instant]]:
    models = database.models
    return sorted(
        (
            each.number,
            each.currency,
            each.bank_account,
            each.file.execution_date if each.file else None,
            models.first[batch_id(each.number)].recorded_at,
        )
        for each in models.all(PayoutBatch)
        if each.number in numbers and each.stage == "exported"
    )


async def owners(database: Database, first_ids: Collection[str]) -> dict[str, str]:
    entries = database.models.all(BankEntry)
    return {x.id: x.statement_id for x in entries if x.id.partition("-")[0] in first_ids}


async def explanations(database: Database, ids: Collection[str]) -> list[Explanation]:
    return []


async def waiting_entries(
    database: Database, state: str, *, after: int, most: int
) -> list[tuple[int, str]]:
    models = database.models
    rows = (models.first[x.id] for x in models.all(BankEntry) if x.allocation.state == state)
    return [(row.position, row.stream) for row in rows if row.position > after][:most]


async def open_cases(database: Database, *kinds: str) -> list[str]:
    return [x.id for x in database.models.all(Case) if x.is_open and x.opened.kind in kinds]
