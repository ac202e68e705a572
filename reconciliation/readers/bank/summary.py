"""One pass over a whole bank file, to say what it holds and whether it can be trusted."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from domain.bank.answers import AchReturn, ChangeNotice, PaymentStatus
from domain.bank.statements import Statement, StatementEnd
from reconciliation.readers.bank.files import read_bank_file
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.options import Progress

MAX_STATEMENTS = 200_000
MAX_PROBLEMS = 20


@dataclass
class BankSummary:
    format: str = ""
    """Several are joined by commas, where an archive mixes them."""
    entries: int = 0
    """The booked ones."""
    net: dict[str, int] = field(default_factory=dict)
    adds_up: bool | None = None
    """None if no statement has both balances."""
    statement_count: int = 0
    statements: list[tuple[Statement, StatementEnd]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """The first few statements that do not add up, each with its place and the cause."""
    answers_by_kind: Counter[str] = field(default_factory=Counter)

    @property
    def answers(self) -> int:
        return self.answers_by_kind.total()

    def add(self, head: Statement, end: StatementEnd) -> None:
        self.statement_count += 1
        self.entries += end.entries
        for currency, net in end.net.items():
            self.net[currency] = self.net.get(currency, 0) + net
        if self.adds_up is not False and end.adds_up is not None:
            self.adds_up = end.adds_up
        if end.problem and len(self.problems) < MAX_PROBLEMS:
            place = f"in {head.member}, line {head.line}" if head.member else f"line {head.line}"
            self.problems.append(f"{place}: {end.problem}")


def inspect_bank_file(
    path: Path, progress: Progress | None = None, *, most_listed: int = MAX_STATEMENTS
) -> BankSummary:
    summary = BankSummary()
    formats: set[str] = set()
    for item in read_bank_file(path, progress):
        if isinstance(item, Statement):
            head = item
            formats.add(item.format)
        elif isinstance(item, StatementEnd):
            summary.add(head, item)
            if summary.statement_count <= most_listed:
                summary.statements.append((head, item))
            if summary.statement_count > MAX_STATEMENTS:
                cause = f"it has more than {MAX_STATEMENTS:,} statements"
                raise SettlementFileError(path, None, cause)
        elif isinstance(item, PaymentStatus):
            formats.add("pain.002")
            summary.answers_by_kind[f"{item.level}_{item.outcome}"] += 1
        elif isinstance(item, AchReturn | ChangeNotice):
            formats.add("nacha")
            summary.answers_by_kind["return" if isinstance(item, AchReturn) else "notice"] += 1
    # Only a NACHA file may hold nothing at all, as on a day without returns.
    summary.format = ", ".join(sorted(formats)) or "nacha"
    return summary
