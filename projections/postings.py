"""An entry's postings as they are stored: JSON, with the commonest accounts abbreviated.

Each abbreviation is a control character, which JSON text never has.
"""

from collections.abc import Iterable
from functools import lru_cache, reduce

import orjson

from domain.ledger import chart
from domain.ledger.entries import Posting

_ACCOUNTS = (chart.PENDING, chart.AVAILABLE, chart.PLATFORM_FEES)
_GROUPS = (chart.receivable, chart.provider_settled, chart.provider_fees)
_STARTS = [*(f'],["{name}","' for name in _ACCOUNTS), *(f'],["{x.prefix}' for x in _GROUPS)]
_ABBREVIATIONS = list(enumerate(_STARTS, 1))

_SPELT_OUT = reduce(
    lambda sql, pair: f"replace({sql}, chr({pair[0]}), '{pair[1]}')", _ABBREVIATIONS, "packed"
)
POSTINGS = f"('[' || substr({_SPELT_OUT}, 3) || ']]')::json"
"""SQL for `[[account, currency, amount], ...]`, from the column `packed`."""


def packed(postings: Iterable[Posting]) -> str:
    return "".join(
        [f"{_start(account, currency)}{amount}" for account, currency, amount in postings]
    )


@lru_cache(maxsize=4_096)
def _start(account: str, currency: str) -> str:
    text = f"],{orjson.dumps([account, currency]).decode()[:-1]},"
    for code, start in _ABBREVIATIONS:
        text = text.replace(start, chr(code))
    return text


def has_account(start: str) -> str:
    """SQL for whether an entry has an account whose quoted name begins so, for a partial index."""
    if any(f'["{start}' in each for each in _STARTS):
        raise ValueError(f"{start} is abbreviated")
    return f"""strpos(packed, '["{start}') > 0"""
