"""The journal in Beancount's language, ending in an exact assertion of every balance."""

import re
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from datetime import date
from functools import lru_cache

from domain.core.money import major_units
from domain.core.values import Instant, rfc3339
from domain.ledger.chart import MERCHANT_ACCOUNTS, definition_of, is_cash
from finance.reports.calendar import ONE_DAY, Span
from finance.reports.journal import account_codes, entry_name
from finance.reports.report import Row
from finance.reports.snapshot import LedgerSnapshot
from projections import journal

_FIRST_DAY = date(1969, 1, 1)
_ROOTS = {
    "asset": "Assets",
    "liability": "Liabilities",
    "equity": "Equity",
    "income": "Income",
    "expense": "Expenses",
}
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})


def quoted(text: str) -> str:
    return f'"{text.translate(_ESCAPES)}"'


@lru_cache(maxsize=4_096)
def account_name(account: str, book: str) -> str:
    """Each merchant has accounts of its own. The platform's are summed over all books."""
    definition = definition_of(account)
    root = _ROOTS[definition.type if definition else "asset"]
    if account in MERCHANT_ACCOUNTS:
        return f"{root}:Merchants:{_component(book)}:{MERCHANT_ACCOUNTS[account].title()}"
    family, colon, member = account.partition(":")
    if colon and is_cash(account):
        # Beancount's balance of `Assets:Bank` would include every account below it.
        family = "bank_accounts"
    name = f"{root}:{family.title().replace('_', '')}"
    return f"{name}:{_component(member)}" if colon else name


def _component(name: str) -> str:
    """Encode a name as part of a Beancount account. Different names never collide."""
    plain = re.sub(r"^[^a-z0-9]|[^a-z0-9_]", lambda odd: f"0U{ord(odd[0]):06X}", name)
    return (plain[:1].upper() + plain[1:]).replace("_", "-")


def _number(amount: int, currency: str) -> str:
    return f"{major_units(amount, currency):f}"


async def _balances(
    snapshot: LedgerSnapshot, until: Instant
) -> AsyncIterator[tuple[str, str, str, int]]:
    """Beancount's name, ours, the currency and the amount, with one name's currencies together."""
    shared: Counter[tuple[str, str]] = Counter()
    async for row in snapshot.rows(lambda shard: journal.totals_by_book(shard, until)):
        account, currency, amount = row["account"], row["currency"], int(row["amount"])
        if account in MERCHANT_ACCOUNTS:
            yield account_name(account, row["book"]), account, currency, amount
        else:
            shared[account, currency] += amount
    for (account, currency), amount in sorted(shared.items()):
        yield account_name(account, ""), account, currency, amount


async def beancount(
    snapshot: LedgerSnapshot, span: Span, codes: Mapping[str, str] | None = None
) -> AsyncIterator[str]:
    codes = await account_codes(snapshot, codes)
    since, until = snapshot.calendar.bounds(span)
    yield 'option "title" "Counterfoil"\n\n'
    opened = None
    async for name, account, _, _ in _balances(snapshot, until):
        if name != opened:
            yield f"{_FIRST_DAY} open {name}\n"
            yield f"  code: {quoted(codes[account])}\n" if codes else ""
        opened = name

    day = _FIRST_DAY
    if span.first_day:
        day = span.first_day - ONE_DAY
        heading = f'\n{day} * "Brought forward"\n'
        async for name, _, currency, amount in _balances(snapshot, since):
            if amount:
                yield f"{heading}  {name}  {_number(amount, currency)} {currency}\n"
                heading = ""
    async for entry in snapshot.entries(span):
        day = entry["day"]
        yield _transaction(day, entry)

    # An assertion holds at the start of its day, and allows a cent unless it says `~ 0`.
    yield "\n"
    day = (span.last_day or day) + ONE_DAY
    async for name, _, currency, amount in _balances(snapshot, until):
        yield f"{day} balance {name}  {_number(amount, currency)} ~ 0 {currency}\n"


def _transaction(day: date, entry: Row) -> str:
    notes = {
        "entry": entry_name(entry),
        "source": entry["source"],
        "payment": entry["payment_id"],
        "reference": entry["reference"],
        "effective": rfc3339(entry["effective_at"]),
    }
    parties = (text for text in (entry["merchant_name"], entry["kind"]) if text)
    lines = [f"\n{day} * {' '.join(map(quoted, parties))}\n"]
    lines += [f"  {key}: {quoted(text)}\n" for key, text in notes.items() if text]
    lines += [
        f"  {account_name(account, entry['book'])}  {_number(amount, currency)} {currency}\n"
        for account, currency, amount in entry["postings"]
    ]
    return "".join(lines)
