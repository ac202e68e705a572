"""Which accounts a manual journal entry may name, and what else its postings must satisfy."""

from collections.abc import Collection, Sequence

from domain.core.money import EXPONENTS, MAX_AMOUNT, format_money
from domain.core.policy import Policy
from domain.core.refusals import invalid
from domain.ledger import chart
from domain.ledger.chart import CHART, Account
from domain.ledger.entries import Posting, imbalance
from domain.operations.consequences import summed

MAX_POSTINGS = 100

CONTROL_ACCOUNTS = {
    chart.receivable.prefix: "the items that are not yet settled. Resolve the item's case instead",
    chart.unmatched.prefix: "the settlement lines that have an open case. Resolve the case instead",
    chart.SUSPENSE: "the extra charges that are not yet refunded. Resolve their case instead",
    chart.IN_TRANSIT: "the transfers that are on their way. Reverse the transfer instead",
}
"""What each of these must equal, which the audit checks."""


def open_accounts(
    providers: Collection[str], bank_accounts: Collection[str], used: Collection[str]
) -> list[Account]:
    """List the accounts to choose from. `used` are those that the house book has posted to."""
    accounts = []
    for name, definition in CHART.items():
        if definition.is_merchants or name in CONTROL_ACCOUNTS:
            continue
        if not name.endswith(":"):
            accounts.append(name)
            continue
        configured = {chart.other_system.prefix: (), chart.bank.prefix: bank_accounts}.get(
            name, providers
        )
        members = {name + each for each in configured}
        accounts += sorted(members.union(each for each in used if each.startswith(name)))
    return list(map(Account, accounts))


def check_postings(postings: Sequence[Posting], policy: Policy, used: Collection[str]) -> None:
    if not 2 <= len(postings) <= MAX_POSTINGS:
        detail = f"postings: an entry has from 2 to {MAX_POSTINGS}"
        raise invalid("invalid_request", detail, "postings")
    allowed = open_accounts(policy.providers, policy.bank_currencies, used)
    for index, (account, currency, amount) in enumerate(postings):
        field = f"postings.{index}"
        if account not in allowed:
            _check_unlisted(account, allowed, f"{field}.account")
        if currency not in EXPONENTS or not 0 < abs(amount) <= MAX_AMOUNT:
            detail = f"The posting to {account} needs an ISO 4217 currency and an amount, not zero."
            raise invalid("invalid_request", detail, f"{field}.amount")
        if (
            own := policy.bank_currencies.get(chart.bank.name_in(account) or "", currency)
        ) != currency:
            raise invalid("invalid_request", f"{account} is kept in {own}.", f"{field}.currency")
    if differences := imbalance(postings):
        detail = "; ".join(
            f"{'debits exceed credits' if off > 0 else 'credits exceed debits'} by "
            + format_money(abs(off), currency)
            for currency, off in differences.items()
        )
        raise invalid("entry_unbalanced", f"The entry does not balance: {detail}.", "postings")
    if not summed(postings):
        detail = "Its postings cancel each other, so it would change no account."
        raise invalid("invalid_request", detail, "postings")


def _check_unlisted(account: str, allowed: Sequence[str], field: str) -> None:
    group, colon, _ = account.partition(":")
    definition = chart.definition_of(account)
    if definition and definition.is_merchants:
        detail = f"{account} is a merchant's account. Make a transfer, or write off its debt."
        raise invalid("merchant_account", detail, field)
    if definition and (tied_to := CONTROL_ACCOUNTS.get(group + colon)):
        detail = f"{account} is a control account, and must equal {tied_to}."
        raise invalid("control_account", detail, field)
    if not (chart.other_system.name_in(account) and chart.adjustable_account(account, "")):
        detail = f"There is no account {account!r}. Use {', '.join(allowed)} or other_system:NAME."
        raise invalid("unknown_account", detail, field)
