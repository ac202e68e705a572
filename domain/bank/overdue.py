"""Items that the statements should have shown by now."""

from dataclasses import dataclass

from domain.bank.cash_book import REPORTED, THE_BANK, TRANSFER, confirmed_by
from domain.bank.matching import Item, days_between
from domain.core.decision import Command, Decision
from domain.core.ids import HOUSE
from domain.core.money import format_money
from domain.operations.cases import CaseOpened, case_id, close_case, raise_case
from domain.settlement.batching import for_each

MISSING_FROM_BANK = "missing_from_bank"


def is_overdue(item: Item, covered: tuple[str, str] | None, within: int) -> bool:
    """`covered` are the statements' first and last days. Only they show that money has not come."""
    is_expected = bool(item.provider) or item.id.startswith(TRANSFER)
    if covered is None or item.is_earlier or not is_expected:
        return False
    due_on = max(item.day, item.due_on or "")
    is_history = item.id.startswith(REPORTED) and due_on < covered[0]
    return not is_history and days_between(due_on, covered[1]) > within


def overdue_case_id(item: Item) -> str:
    return case_id(HOUSE, MISSING_FROM_BANK, f"{item.id}/{item.account}")


@dataclass(frozen=True, kw_only=True)
class ReportOverdue(Command[None]):
    items: tuple[Item, ...]
    ended: tuple[str, ...]
    """The open cases of items that are no longer overdue."""

    def streams(self) -> list[str]:
        return [*self.ended, *map(overdue_case_id, self.items)]

    def decide(self, decision: Decision) -> None:
        for_each(self.items, lambda item: _report(decision, item))
        for stream in self.ended:
            close_case(decision, stream, "resolved", "It has arrived, or is no longer expected.")


def _report(decision: Decision, item: Item) -> None:
    if confirmed_by(decision, item.match):
        return
    what = "transfer between our accounts"
    if item.provider:
        what = " ".join(filter(None, (f"payout by {item.provider}", item.reference)))
    opened = CaseOpened(
        kind=MISSING_FROM_BANK,
        subject=f"{item.id}/{item.account}",
        summary=(
            f"No statement shows the {what} of {format_money(abs(item.amount), item.currency)}, "
            f"which was due on {max(item.day, item.due_on or '')}."
        ),
        at=decision.now,
        provider=THE_BANK,
        amount=item.amount,
        currency=item.currency,
    )
    raise_case(decision, HOUSE, opened)
