"""The journal with a row for each posting, under the company's account codes if it has any."""

from collections.abc import AsyncIterator, Iterable, Mapping

from domain.bank.cash_book import THE_BANK
from domain.core.ids import HOUSE
from domain.core.refusals import invalid
from domain.core.values import rfc3339
from finance.reports.calendar import Span
from finance.reports.report import (
    ACCOUNT,
    AMOUNT,
    CREDIT,
    CURRENCY,
    DATE,
    DEBIT,
    ENTRY_KIND,
    MERCHANT_ID,
    MERCHANT_NAME,
    ORIGIN,
    Column,
    Layout,
    Report,
    Row,
)
from finance.reports.snapshot import LedgerSnapshot

ACCOUNT_CODE = Column("account_code", "Account code", "text", "Your own, from the settings.")
BANK_CLEARING = "bank_clearing"
"""Among account codes, the account that takes the place of `bank` in an import."""

JOURNAL = Layout(
    "journal",
    "Journal",
    "Every debit and credit that was booked in these days. The rows of one entry share its id.",
    (
        *(DATE, Column("entry", "Entry", "id"), ENTRY_KIND, ACCOUNT, ACCOUNT_CODE, CURRENCY),
        *(DEBIT, CREDIT, AMOUNT._replace(meaning="Debits are positive, and credits negative.")),
        *(MERCHANT_ID, MERCHANT_NAME, *ORIGIN),
        Column("effective_at", "Happened", "time", "If that day was closed, it is booked later."),
        Column("recorded_at", "Recorded", "time"),
    ),
)


async def look_up(
    snapshot: LedgerSnapshot, accounts: Iterable[str], table: Mapping[str, str], setting: str
) -> dict[str, str]:
    """Find every account in a table of codes or names: a line without one would be lost."""
    found = {name: table.get(name) or table.get(name.partition(":")[0], "") for name in accounts}
    if missing := sorted(name for name, code in found.items() if not code):
        what = setting.removeprefix("account_").removesuffix("s")
        detail = (
            f"These accounts have no {what}: {', '.join(missing)}. "
            f"Add them under [finance.{setting}] in the settings."
        )
        if BANK_CLEARING in missing:
            detail += (
                f" A manual journal cannot post to a bank account, so {BANK_CLEARING} must be a "
                "clearing account that takes the bank's place."
            )
        raise invalid("account_code_missing", detail)
    posted = {account for account, _ in await snapshot.account_totals()}
    members = {*snapshot.settings.providers, *snapshot.settings.bank_accounts, THE_BANK}
    for name in table.keys() - posted:
        # A misspelt name would silently leave its account under the code of its parent account.
        if ":" in name and name.partition(":")[2] not in members:
            raise invalid("account_unknown", f"A code is given for {name}, which is no account.")
    return found


async def account_codes(
    snapshot: LedgerSnapshot, given: Mapping[str, str] | None
) -> dict[str, str]:
    """Every account's code, or none at all."""
    codes = snapshot.settings.finance.account_codes if given is None else given
    if not codes:
        return {}
    accounts = {account for account, _ in await snapshot.account_totals()}
    return await look_up(snapshot, accounts, codes, "account_codes")


def entry_name(entry: Row) -> str:
    return f"{entry['book']}-{entry['sequence']}"


async def postings(
    snapshot: LedgerSnapshot, span: Span, codes: Mapping[str, str] | None = None
) -> Report:
    rows = _rows(snapshot, span, await account_codes(snapshot, codes))
    return Report(JOURNAL, snapshot.covering(span), rows)


async def _rows(
    snapshot: LedgerSnapshot, span: Span, codes: Mapping[str, str]
) -> AsyncIterator[Row]:
    async for entry in snapshot.entries(span):
        entry |= {
            "date": entry["day"].isoformat(),
            "entry": entry_name(entry),
            "merchant_id": None if entry["book"] == HOUSE else entry["book"],
            "effective_at": rfc3339(entry["effective_at"]),
            "recorded_at": rfc3339(entry["recorded_at"]),
        }
        for account, currency, amount in entry["postings"]:
            yield entry | {
                "account": account,
                "account_code": codes.get(account),
                "currency": currency,
                "debit": amount if amount > 0 else None,
                "credit": -amount if amount < 0 else None,
                "amount": amount,
            }
