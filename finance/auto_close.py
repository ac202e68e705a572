"""Decides whether the first open day can close by itself, and if not, what it waits for."""

from datetime import date, timedelta
from typing import NamedTuple

from domain.core.values import Instant, rfc3339
from domain.operations.wording import case_title
from finance.awaited_files import awaited_files
from finance.closing import blocking
from finance.reports.calendar import ONE_DAY, Period
from finance.reports.snapshot import LedgerSnapshot
from infra.regions.freeze import unchecked_loss
from infra.settings.base import duration
from projections import journal

CLOSER = "the automatic close"

# Books that were never closed get one close for their past, and not one for each day of it.
_MOST_DAYS_AT_FIRST = timedelta(31)
_LOSS = "A loss of data is still unchecked, so the day may lack entries."


class NextClose(NamedTuple):
    """The first open day."""

    period: Period
    due_at: Instant
    """It is not tried before then."""
    waits_for: tuple[str, ...] | None
    """Empty if it can close, and None if it is not due."""


async def next_close(snapshot: LedgerSnapshot) -> NextClose:
    day = await _first_open_day(snapshot)
    period = Period(day.isoformat(), day, day)
    grace = duration(snapshot.settings.finance.auto_close_after_seconds)
    due_at = snapshot.calendar.end_of(day) + grace
    if snapshot.now < due_at:
        return NextClose(period, due_at, None)
    waits = await awaited_files(snapshot, day)
    for connection in await snapshot.connections():
        if await unchecked_loss(connection) and _LOSS not in waits:
            waits.append(_LOSS)
    _, blockers, count = await blocking(snapshot, period)
    waits += (f"{case_title(each.kind)} ({each.id}): {each.detail}" for each in blockers)
    if count > len(blockers):
        waits.append(f"{count - len(blockers):,} more unknown outcomes, cases or transfers.")
    return NextClose(period, due_at, tuple(waits))


async def _first_open_day(snapshot: LedgerSnapshot) -> date:
    calendar = snapshot.calendar
    if calendar.closes:
        return date.fromisoformat(max(each.last_day for each in calendar.closes)) + ONE_DAY
    firsts = [await journal.first_effective_at(each) for each in await snapshot.connections()]
    first = min([snapshot.now, *(each for each in firsts if each is not None)])
    return max(calendar.day_of(first), calendar.day_of(snapshot.now) - _MOST_DAYS_AT_FIRST)


def describe(upcoming: NextClose) -> str:
    day = upcoming.period.name
    if upcoming.waits_for is None:
        return f"{day} is next, from {rfc3339(upcoming.due_at)}."
    return f"{day} cannot close yet." if upcoming.waits_for else f"{day} is ready to close."
