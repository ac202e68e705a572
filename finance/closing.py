"""Closes a day or a month, and verifies that closed periods have not changed."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from operator import attrgetter
from typing import Any, NamedTuple

from domain.core.money import format_money
from domain.core.refusals import RefusalError, not_found
from domain.core.values import Instant, rfc3339
from domain.ledger.chart import IN_TRANSIT, Account
from domain.ledger.entries import Posting
from domain.ledger.periods import (
    CLOSED_MEANWHILE,
    ClosePeriod,
    Cut,
    PeriodClosed,
    refuse_unless_ended,
)
from domain.operations.approvals import person
from domain.operations.consequences import Consequences
from finance.proof_of_funds import proof_at
from finance.reports.balances import balances_report
from finance.reports.calendar import Calendar, Period
from finance.reports.report import Column, Layout, Report, listed
from finance.reports.snapshot import LedgerSnapshot
from orchestration.ports import CommandBus, UnavailableError
from orchestration.transfers import deliver_from
from projections import journal, periods, settlement_queries
from projections.journal import Totals
from projections.periods import UNDER_WAY, Blocker

MAX_BLOCKERS_SHOWN = 100

# A try fails only when a concurrent close succeeds.
_TRIES = 100
_TRANSFER_WAIT_SECONDS = 5.0
_POLL_SECONDS = 0.2
_NOT_ZERO = "in_transit_not_zero"


class Closing(NamedTuple):
    """The result of trying to close a period."""

    closed: PeriodClosed | None
    """None if the close is blocked."""
    blockers: tuple[Blocker, ...] = ()
    """The oldest, if there are many."""
    blocker_count: int = 0

    @property
    def awaits_transfers(self) -> bool:
        """Whether it is blocked only by money that is on its way between two books."""
        kinds = {each.kind for each in self.blockers}
        return bool(kinds) and kinds <= {UNDER_WAY, _NOT_ZERO}


async def close_period(
    bus: CommandBus,
    open_snapshot: Callable[[], AbstractAsyncContextManager[LedgerSnapshot]],
    period: Period,
    *,
    actor: str,
    by: str,
) -> Closing:
    """Close all the time up to the period's end. A period that is closed is returned as it is.

    Each shard is read at a different moment, so one half of a transfer may be missing from the
    cut-offs. They are then taken again.
    """
    by, tries, loop = person(by), 0, asyncio.get_running_loop()
    give_up_at = None
    while True:
        async with open_snapshot() as snapshot:
            plan = await plan_close(snapshot, period, actor, by)
        if isinstance(plan, Closing):
            give_up_at = give_up_at or loop.time() + _TRANSFER_WAIT_SECONDS
            if not plan.awaits_transfers or loop.time() > give_up_at:
                return plan
            # If no service is running, nothing else would deliver them.
            with suppress(UnavailableError):
                await deliver_from(bus, [x.id for x in plan.blockers if x.kind == UNDER_WAY])
            await asyncio.sleep(_POLL_SECONDS)
            continue
        try:
            return Closing((await bus.submit(plan)).closed)
        except RefusalError as refusal:
            if refusal.code != CLOSED_MEANWHILE or (tries := tries + 1) == _TRIES:
                raise


async def blocking(snapshot: LedgerSnapshot, period: Period) -> Closing:
    """What would keep a period open, if it were closed now."""
    ends_at, blocked = (
        snapshot.calendar.end_of(period.last_day),
        await _unfinished(snapshot, period),
    )
    if blocked.blocker_count or ends_at > snapshot.now or len(await snapshot.connections()) == 1:
        return blocked
    return _left_in_transit(snapshot.calendar, ends_at, await snapshot.totals(ends_at))


def _left_in_transit(calendar: Calendar, ends_at: Instant, totals: Totals) -> Closing:
    """Time that is closed already cannot change, so waiting would not help there."""
    blockers = [
        Blocker(
            _NOT_ZERO,
            IN_TRANSIT,
            None,
            f"Transfers between books are {format_money(abs(amount), currency)} out of balance. "
            "If that lasts, run `counterfoil audit verify`.",
            rfc3339(ends_at),
        )
        for (account, currency), amount in totals.items()
        if account == IN_TRANSIT and ends_at > calendar.open_from
    ]
    return Closing(None, tuple(blockers), len(blockers))


async def _unfinished(snapshot: LedgerSnapshot, period: Period) -> Closing:
    ends_at, shards = snapshot.calendar.end_of(period.last_day), await snapshot.connections()
    blockers, count = await periods.blockers(shards, ends_at, MAX_BLOCKERS_SHOWN)
    imports = []
    for shard in shards:
        imports += await settlement_queries.unfinished_imports(shard, period.last_day, ends_at)
    oldest = sorted(blockers + imports, key=attrgetter("since"))[:MAX_BLOCKERS_SHOWN]
    return Closing(None, tuple(oldest), count + len(imports))


def close_covering(calendar: Calendar, period: Period) -> PeriodClosed | None:
    """The period's own close or else the first that included it, as a month's includes its days."""
    covering = [each for each in calendar.closes if each.last_day >= period.last_day.isoformat()]
    return min(covering, key=lambda each: (each.period != period.name, each.number), default=None)


def close_consequences(calendar: Calendar, plan: ClosePeriod) -> Consequences:
    debits: Counter[str] = Counter()
    for _, currency, amount in plan.balances:
        debits[currency] += max(amount, 0)
    totals = ", ".join(format_money(total, code) for code, total in sorted(debits.items()))
    closed = plan.closed
    days = f"from {calendar.day_of(closed.open_from)} " if closed.open_from else ""
    first_open = calendar.day_of(max(closed.ends_at, closed.open_from))
    short = [x for x in plan.proof.funds if x.shortfall] if plan.proof else []
    missing = ", ".join(format_money(each.shortfall, each.currency) for each in short)
    notes = (
        f"Every day {days}up to {closed.last_day} is closed, in {closed.time_zone}.",
        f"The trial balance is frozen, with debits and credits of {totals or 'nothing'} each.",
        f"So is the proof of funds, with a shortfall of {missing or 'nothing'}.",
        f"Whatever arrives later with a date in that time is booked on {first_open}.",
    )
    return Consequences(notes if closed.ends_at > closed.open_from else notes[1:])


async def plan_close(
    snapshot: LedgerSnapshot, period: Period, actor: str, by: str
) -> Closing | ClosePeriod:
    """Return the command that would close the period, or the reason why none is needed or fit."""
    calendar = snapshot.calendar
    for closed in calendar.closes:
        if closed.period == period.name:
            return Closing(closed)
    ends_at = calendar.end_of(period.last_day)
    refuse_unless_ended(period.name, ends_at, snapshot.now)
    if (blocked := await _unfinished(snapshot, period)).blocker_count:
        return blocked
    totals = await snapshot.totals(ends_at)
    if (blocked := _left_in_transit(calendar, ends_at, totals)).blocker_count:
        return blocked

    shards = await snapshot.connections()
    cuts: list[Cut] = []
    for shard in shards if ends_at > calendar.open_from else ():
        cuts += await journal.next_cuts(shard, ends_at)
    return ClosePeriod(
        actor=actor,
        closed=PeriodClosed(
            number=len(calendar.closes) + 1,
            period=period.name,
            last_day=period.last_day.isoformat(),
            time_zone=calendar.zone_of(period.last_day).key,
            ends_at=ends_at,
            open_from=calendar.open_from,
            by=by,
        ),
        cuts=tuple(cuts),
        balances=tuple(
            Posting(Account(account), currency, amount)
            for (account, currency), amount in totals.items()
        ),
        proof=await proof_at(snapshot, ends_at),
    )


def close_document(closed: PeriodClosed) -> dict[str, Any]:
    return {
        "period": closed.period,
        "time_zone": closed.time_zone,
        "ends_at": rfc3339(closed.ends_at),
        "closed_by": closed.by,
    }


CLOSED_PERIODS = Layout(
    "closed_periods",
    "Closed periods",
    "The days and months that have been closed, in the order that they were closed.",
    (
        *(Column("period", "Period", "text"), Column("time_zone", "Time zone", "text")),
        *(Column("ends_at", "Ended", "time"), Column("closed_by", "Closed by", "text")),
    ),
)


async def closed_periods(snapshot: LedgerSnapshot) -> Report:
    rows = listed(map(close_document, snapshot.calendar.closes))
    return Report(CLOSED_PERIODS, {}, rows)


async def frozen_trial_balance(snapshot: LedgerSnapshot, period: Period) -> Report:
    for closed in snapshot.calendar.closes:
        if closed.period == period.name:
            frozen = await periods.frozen_balances(snapshot.house, closed.number)
            return balances_report(frozen, close_document(closed))
    raise not_found("closed period")


async def periods_that_moved(snapshot: LedgerSnapshot) -> list[str]:
    """Return the periods whose frozen trial balance differs from the sum of their entries."""
    closes = sorted(snapshot.calendar.closes, key=lambda closed: closed.ends_at)
    if not closes:
        return []
    ends = [closed.ends_at for closed in closes]
    movements: dict[int, Counter[tuple[str, str]]] = defaultdict(Counter)
    async for row in snapshot.rows(lambda shard: journal.movements(shard, ends)):
        movements[row["span"]][row["account"], row["currency"]] += int(row["amount"])
    running: Counter[tuple[str, str]] = Counter()
    moved = []
    for index, closed in enumerate(closes):
        running.update(movements[index])
        frozen = await periods.frozen_balances(snapshot.house, closed.number)
        if frozen != {held: amount for held, amount in running.items() if amount}:
            moved.append(closed.period)
    return moved
