"""What a match, an adjustment or a write-off does to the books, for each of the bank's cases."""

from collections.abc import Callable, Collection

from domain.bank.accounts import STATEMENT_GAP, CashAccount, change_gap
from domain.bank.allocation import reallocate
from domain.bank.cash_book import (
    REPORTED,
    Match,
    accounts_for,
    allowed_account,
    confirmed_by,
    other_bank_accounts,
)
from domain.bank.entries import MAX_MATCHES, UNMATCHED_ENTRY, BankEntry
from domain.bank.overdue import MISSING_FROM_BANK
from domain.core.decision import Decision
from domain.core.ids import HOUSE, book_of
from domain.core.money import format_money
from domain.core.refusals import RefusalError, conflict, invalid
from domain.ledger import bank_rules, chart
from domain.ledger.chart import Account
from domain.ledger.journal import post
from domain.operations.cases import DOES_NOT_FIT, Case, Resolution
from domain.settlement.gaps import RemainderCleared

BANK_CASES = frozenset({UNMATCHED_ENTRY, STATEMENT_GAP, MISSING_FROM_BANK})

Plan = tuple[int, str, Callable[[], None]]
"""The amount and currency that an approval depends on, and how to carry the resolution out."""


def plan_bank_case(decision: Decision, case: Case, resolution: Resolution) -> Plan:
    if resolution.amount is not None:
        raise invalid("invalid_request", "amount: is the case's own", "amount")
    kind = case.opened.kind
    if kind == UNMATCHED_ENTRY:
        return _for_entry(decision, decision.get(case.opened.subject, BankEntry), resolution)
    if resolution.action == "match":
        raise _unfit("It holds no entry. If its entry is another case, match it there.")
    account = _account(decision, resolution)
    return (_for_gap if kind == STATEMENT_GAP else _for_missing_item)(decision, case, account)


def _unfit(detail: str) -> RefusalError:
    return conflict(DOES_NOT_FIT, detail)


def _account(decision: Decision, resolution: Resolution, *more: Account) -> Account:
    if resolution.action == "write_off":
        return chart.WRITE_OFFS
    if resolution.action != "adjust":
        raise _unfit("The bank and the books differ by it. Write it off, or adjust it.")
    allowed = [*accounts_for(decision.policy.providers), *more]
    if account := allowed_account(resolution.account or chart.ADJUSTMENTS, allowed):
        return account
    detail = f"account: must be one of {', '.join(allowed)} or other_system:NAME"
    raise invalid("invalid_request", detail, "account")


def _for_entry(decision: Decision, entry: BankEntry, resolution: Resolution) -> Plan:
    if entry.allocation.state != "case":
        raise _unfit("Its entry is being matched. Look again in a moment.")
    matches, account, amount = resolution.matches or (), None, entry.rest
    if resolution.action == "match":
        _check_matches(decision, entry, matches)
        # A return gives a merchant money. Any other match only agrees with the books.
        amount = sum(each.amount for each in matches if each.payout_id and each.amount > 0)
    else:
        others = other_bank_accounts(decision.policy.bank_currencies, entry.facts.account)
        account = _account(decision, resolution, *others)

    def execute() -> None:
        reallocate(decision, entry, matches, account)

    return amount, entry.facts.currency, execute


def _check_matches(decision: Decision, entry: BankEntry, matches: Collection[Match]) -> None:
    if not 0 < len(matches) <= MAX_MATCHES - len(entry.matches):
        detail = f"items: an entry matches from 1 to {MAX_MATCHES:,}"
        raise invalid("invalid_request", detail, "items")
    for each in matches:
        is_taken = book_of(each.item) == HOUSE and confirmed_by(decision, each)
        if is_taken or any(each.item == known.item for known in entry.matches):
            raise conflict("does_not_match", f"A statement has shown {each.item} already.")
    total, currency = sum(each.amount for each in matches), entry.facts.currency
    if abs(entry.rest - total) >= abs(entry.rest):
        detail = (
            f"That comes to {format_money(total, currency)}, which would leave more unexplained "
            f"than the {format_money(entry.rest, currency)} that the case is about."
        )
        raise conflict("does_not_match", detail)


def _for_gap(decision: Decision, case: Case, account: Account) -> Plan:
    stream, _, day = case.opened.subject.partition("/")
    cash = decision.get(stream, CashAccount)
    gap = cash.gaps[day]._replace(booked_to=account)
    return gap.amount, cash.currency, lambda: change_gap(decision, cash, day, gap)


def _for_missing_item(decision: Decision, case: Case, account: Account) -> Plan:
    item, _, name = case.opened.subject.partition("/")
    cash, amount, currency = Account(name), case.opened.amount or 0, case.opened.currency or ""
    if confirmed_by(decision, Match(item, amount, cash)):
        raise _unfit("A statement has shown it since, so the case is about to close.")
    entry = bank_rules.statement_entry(cash, currency, amount=-amount, account=account)

    def execute() -> None:
        if item.startswith(REPORTED):
            decision.record(case.id, RemainderCleared(batch_id=item, amount=amount))
        post(decision, HOUSE, f"{item}/{case.id}/{case.closings}", entry)

    return -amount, currency, execute
