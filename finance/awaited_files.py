"""The providers' and the bank's files that have yet to come for a day."""

from datetime import date

from domain.core.values import Instant
from finance.payouts.banking_days import is_banking_day
from finance.reports.calendar import ONE_DAY
from finance.reports.snapshot import LedgerSnapshot
from projections import bank_queries, settlement_files
from projections.settlement_queries import UnsettledItems, payments_with_held_lines
from reconciliation.fetching import queue


async def awaited_files(snapshot: LedgerSnapshot, day: date) -> list[str]:
    """One sentence for each provider or bank account that may still bring entries of that day."""
    ends_at = snapshot.calendar.end_of(day)
    found = [
        await _of_provider(snapshot, name, day, ends_at) for name in snapshot.settings.providers
    ]
    found += [await _of_account(snapshot, name, day) for name in snapshot.settings.bank_accounts]
    return list(filter(None, found))


async def _of_account(snapshot: LedgerSnapshot, name: str, day: date) -> str | None:
    """A weekend or a holiday needs only the statement of the last banking day before it."""
    account = snapshot.settings.bank_accounts[name]
    while not is_banking_day(day, account.currency):
        day -= ONE_DAY
    if not account.daily_statements or day < (account.cut_over or day):
        return None
    if await bank_queries.has_stated(snapshot.house, name, day, snapshot.calendar.end_of(day)):
        return None
    return f"The bank account {name} has no statement up to the end of {day}."


async def _of_provider(
    snapshot: LedgerSnapshot, name: str, day: date, ends_at: Instant
) -> str | None:
    terms, house = snapshot.settings.providers[name], snapshot.house
    if terms.fetch and (fetch_id := await queue.outstanding(house, name, ends_at)):
        return f"Fetching {fetch_id} from {name} is not finished."
    if terms.fetch and terms.protocol == "stripe":
        is_read = await queue.lists_hours_until(house, name, ends_at)
        return None if is_read else f"{name} has not been read up to the end of {day}."
    if await settlement_files.reach_past(house, name, day, ends_at):
        return None
    # A provider with nothing to settle sends no file. An overdue item has a case instead.
    unsettled = UnsettledItems(name, await payments_with_held_lines(house, name))
    for connection in await snapshot.connections():
        if await unsettled.older(connection, ends_at - 1, 1):
            return f"{name} has items to settle, and none of its files reaches the end of {day}."
    return None
