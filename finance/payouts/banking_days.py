"""The days on which a currency's payments are cleared."""

from collections.abc import Callable
from datetime import date, timedelta
from functools import cache

# The calendars of the clearing systems, or of the exchanges that close on the same days.
_MARKETS = {"EUR": "XECB", "USD": "XFED", "GBP": "XLON", "JPY": "XJPX", "CHF": "XSWX"}


@cache
def _calendar(currency: str) -> Callable[[date], bool]:
    # Only an export needs it, and every command would pay for the import.
    import holidays

    if currency in _MARKETS:
        return holidays.financial_holidays(_MARKETS[currency]).is_working_day
    try:
        # A national currency's code begins with its country's.
        return holidays.country_holidays(currency[:2]).is_working_day
    except NotImplementedError:
        return lambda day: day.weekday() < 5


def is_banking_day(day: date, currency: str) -> bool:
    return _calendar(currency)(day)


def execution_date(today: date, currency: str, lead_days: int) -> date:
    """The banking day that is `lead_days` after today or, without any, the first from today."""
    day = today
    while lead_days or not is_banking_day(day, currency):
        day += timedelta(1)
        lead_days -= bool(lead_days) and is_banking_day(day, currency)
    return day
