"""Works out each close's proof of funds again, from the events alone."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from domain.bank.chain import StatementFacts
from domain.bank.funds import OWN_FUNDS, LedgerFigures, Proof, prove
from domain.ledger import chart
from domain.ledger.journal import EntryPosted

_Changes = dict[tuple[str, str], Counter[int]]
"""By holder and currency, how much its credit balance changed in each span between two closes."""


class FundsCheck:
    def __init__(self) -> None:
        self._merchants: _Changes = defaultdict(Counter)
        self._unmatched: _Changes = defaultdict(Counter)
        self._stated: set[tuple[str, str, str, int]] = set()

    def see(self, statement: StatementFacts) -> None:
        account, currency = chart.bank(statement.account), statement.currency
        if statement.has_balances:
            self._stated.update((account, currency, x.day, x.closing) for x in statement.days)

    def book(self, span: int, book: str, entry: EntryPosted) -> None:
        for account, currency, amount in entry.postings:
            if account in OWN_FUNDS:
                self._merchants[book, currency][span] -= amount
            elif account.startswith(chart.unmatched.prefix):
                self._unmatched[entry.source.partition("/")[0], currency][span] -= amount

    def figures(self, spans: int) -> Iterator[tuple[Counter[str], Counter[str]]]:
        """The credit balances and the unmatched credits at the end of each span."""
        return zip(
            _in_credit(self._merchants, spans), _in_credit(self._unmatched, spans), strict=True
        )

    def fault(self, proof: Proof, ledger: LedgerFigures) -> str | None:
        for each in proof.accounts:
            stated = each.account, each.currency, each.statement_day, each.bank_balance
            if each.source == "statement" and stated not in self._stated:
                return f"gives {each.account} a balance that no imported statement has"
            if each.source == "cash_book" and each.bank_balance != each.cash_book:
                return f"gives {each.account} a balance that is not the cash book's"
        cash = {(each.account, each.currency): each.cash_book for each in proof.accounts}
        booked = {key: amount for key, amount in ledger.totals.items() if chart.is_cash(key[0])}
        if len(cash) < len(proof.accounts) or _without_zeros(cash) != _without_zeros(booked):
            return "does not reconcile the cash book that its entries give"
        if prove(ledger, proof.accounts) != proof:
            return "does not follow from its entries"
        return None


def _without_zeros(totals: Mapping[tuple[str, str], int]) -> dict[tuple[str, str], int]:
    return {key: amount for key, amount in totals.items() if amount}


def _in_credit(changes: _Changes, spans: int) -> Iterator[Counter[str]]:
    steps: dict[int, Counter[str]] = defaultdict(Counter)
    for (_, currency), own in changes.items():
        balance = 0
        for span, change in sorted(own.items()):
            steps[span][currency] += max(0, balance + change) - max(0, balance)
            balance += change
    running: Counter[str] = Counter()
    for span in range(spans):
        running.update(steps[span])
        yield running.copy()
