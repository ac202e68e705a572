"""Adds up a statement's entries, and compares them with its balances."""

from domain.bank.statements import Balance, Entry, StatementEnd
from reconciliation.readers.bank.values import money


class Totals:
    def __init__(self) -> None:
        self._entries = 0
        self._net: dict[str, int] = {}

    def add(self, entry: Entry) -> Entry:
        if entry.booked:
            self._entries += 1
            self._net[entry.currency] = self._net.get(entry.currency, 0) + entry.amount
        return entry

    def end(
        self, opening: Balance | None, closing: Balance | None, day: str | None
    ) -> StatementEnd:
        problem = self._problem(opening, closing) if opening and closing else None
        return StatementEnd(opening, closing, day, self._entries, self._net, problem)

    def _problem(self, opening: Balance, closing: Balance) -> str | None:
        currency = opening.currency
        if others := {closing.currency, *self._net} - {currency}:
            return f"it opens in {currency}, but has amounts in {', '.join(sorted(others))}"
        net = self._net.get(currency, 0)
        if opening.amount + net == closing.amount:
            return None
        return (
            f"the opening balance of {money(opening.amount, currency)} and entries of "
            f"{money(net, currency)} give {money(opening.amount + net, currency)}, "
            f"but the closing balance is {money(closing.amount, currency)}"
        )
