"""Keeps each account's opening balance and its gaps in step with its statements and settings."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import date, datetime, time
from functools import partial
from zoneinfo import ZoneInfo

from domain.bank.accounts import CheckAccount, CutOver, Gap
from domain.bank.chain import Chain, Link, follow
from domain.bank.matching import Item
from domain.core.values import Instant, to_instant
from domain.ledger import chart
from domain.ledger.chart import Account
from domain.settlement.booking_summary import BookingSummary
from infra.settings import Settings
from orchestration.ports import CommandBus
from projections import bank_queries as queries
from reconciliation.importing.shards import Shards

Key = tuple[Account, str]
"""A part of the cash book, and its currency."""


@dataclass(frozen=True)
class Trial:
    """What a dry run would have changed, and the read models therefore do not show."""

    links: Callable[[str, list[Link]], list[Link]]
    confirmed: Collection[Item] = ()


def start_of_day(day: str, zone: str) -> Instant:
    return to_instant(datetime.combine(date.fromisoformat(day), time.min, ZoneInfo(zone)))


async def read_chains(
    shards: Shards, settings: Settings, trial: Trial | None = None
) -> dict[str, tuple[Chain, int]]:
    """Each account's chain, and what is booked of the entries from before its cut-over."""
    chains = {}
    for name, account in settings.bank_accounts.items():
        async with shards.house() as connection:
            links = await queries.links(connection, name)
        links = trial.links(name, links) if trial else links
        cut_over = str(account.cut_over) if account.cut_over else None
        before = sum(each.net for each in links if each.day.day < (cut_over or ""))
        chains[name] = follow(links, cut_over, account.opening_balance), before
    return chains


async def check_accounts(
    bus: CommandBus,
    shards: Shards,
    settings: Settings,
    now: Instant,
    actor: str,
    trial: Trial | None = None,
) -> list[BookingSummary]:
    """Book what has changed, or with a `trial` only say what that would be."""
    booked: list[BookingSummary | None] = [None]
    while None in booked:
        booked = list(filter(None, booked))
        async with shards.house() as connection:
            seen = {(x.account, x.currency): x for x in await queries.cash_accounts(connection)}
        for key, (cut_over, gaps) in (await _wanted(shards, settings, now, trial)).items():
            was = seen.get(key)
            amounts = [
                {day: x.amount for day, x in each.items()}
                for each in (gaps, was.gaps if was else {})
            ]
            if cut_over != (was and was.cut_over) or amounts[0] != amounts[1]:
                command = CheckAccount(
                    actor=actor,
                    account=key[0],
                    currency=key[1],
                    cut_over=cut_over,
                    gaps=gaps,
                    seen=was,
                    dry_run=trial is not None,
                )
                booked.append(await bus.submit(command))
        if trial:
            break
    return list(filter(None, booked))


async def _wanted(
    shards: Shards, settings: Settings, now: Instant, trial: Trial | None
) -> dict[Key, tuple[CutOver | None, dict[str, Gap]]]:
    cut_overs: dict[Key, CutOver] = {}
    gaps: dict[Key, dict[str, Gap]] = {}
    for name, (chain, before) in (await read_chains(shards, settings, trial)).items():
        account = settings.bank_accounts[name]
        own, plain = (chart.bank(name), account.currency), (chart.BANK, account.currency)
        gaps[plain] = {}
        gaps[own] = {x.day: Gap(x.gap, x.effective_at) for x in chain.days if x.gap}
        if chain.first_day is None:
            continue
        starts_at = start_of_day(chain.first_day, settings.finance.time_zone)
        if starts_at > now and not chain.days:
            continue
        # Without a cut-over, nobody has said that money which is missing came before the first day.
        cut_overs[own] = CutOver(
            day=chain.first_day,
            starts_at=starts_at,
            covers_earlier=account.cut_over is not None,
            booked=chain.opening - before,
        )
        if plain not in cut_overs or starts_at < cut_overs[plain].starts_at:
            cut_overs[plain] = cut_overs[own].model_copy(
                update={"covers_earlier": True, "booked": 0}
            )

    covered = {key: each.starts_at for key, each in cut_overs.items() if each.covers_earlier}
    earlier: Counter[Key] = Counter()
    if covered:
        for part, currency, total in await shards.rows(
            partial(queries.earlier_totals, cut_overs=covered)
        ):
            earlier[part, currency] += total
    for item in trial.confirmed if trial else ():
        if item.since < covered.get((item.account, item.currency), 0):
            earlier[item.account, item.currency] -= item.amount
    for key, each in cut_overs.items():
        cut_overs[key] = each.model_copy(update={"booked": each.booked - earlier[key]})
    return {key: (cut_overs.get(key), found) for key, found in gaps.items()}
