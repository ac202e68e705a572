"""A dry run: the writers decide each entry as an import would, and store nothing."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from domain.bank.allocation import concluded
from domain.bank.cash_book import RETURN
from domain.bank.chain import Link
from domain.bank.confirming import Shown
from domain.bank.entries import BankEntry, Facts
from domain.bank.matching import Item
from domain.settlement.booking_summary import BookingSummary
from reconciliation.bank.balances import Trial
from reconciliation.bank.matcher import BankMatcher, awaited
from reconciliation.bank.placing import link_of
from reconciliation.bank.spool import SpooledStatement
from reconciliation.importing.preview import Totals


@dataclass
class DryRun:
    """Remembers what earlier steps would have stored, as far as later ones depend on it."""

    matcher: BankMatcher
    totals: Totals = field(default_factory=Totals)
    items: list[Item] = field(default_factory=list)
    """The house book's items that would be confirmed."""
    _nets: Counter[tuple[str, str]] = field(default_factory=Counter)
    _confirmed: dict[str, Shown] = field(default_factory=dict)

    def count(self, statement_id: str, new: Iterable[Facts]) -> None:
        for facts in new:
            self._nets[statement_id, facts.day] += facts.amount

    async def finish(self, entries: Sequence[BankEntry]) -> list[BankEntry]:
        wanted = [each for each in awaited(entries) if each.match.item not in self._confirmed]
        # A payout's debit and its return depend on each other, so the earlier one is tried again.
        twins = (x.match.item.removesuffix(RETURN) + end for x in wanted for end in ("", RETURN))
        before = [self._confirmed[key] for key in dict.fromkeys(twins) if key in self._confirmed]
        confirmed, booked = await self.matcher.confirm([*before, *wanted], dry_run=True)
        for each in booked:
            self.totals.add(each)
        for each in (await self.matcher.confirm(before, dry_run=True))[1]:
            self.totals.sums.subtract({(code, name): n for name, code, n in each.postings})
        finished = []
        for entry in entries:
            matches = confirmed[entry.id]
            self._confirmed |= {each.item: Shown(each, entry.evidence) for each in matches}
            entry = entry._replace(allocation=concluded(entry, (*entry.matches, *matches)))
            booking, is_case = entry.booking(), entry.allocation.state == "case"
            cases = (entry.case(self.matcher.clock()),) if is_case else ()
            self.totals.add(BookingSummary(booking.postings if booking else (), cases))
            finished.append(entry)
        return finished

    async def check_accounts(self, statements: Sequence[SpooledStatement]) -> None:
        def with_these(account: str, links: list[Link]) -> list[Link]:
            known = {(x.statement_id, x.day.day): x for x in links}
            for statement in (each for each in statements if each.facts.account == account):
                for day in statement.facts.days:
                    link = known.get(key := (statement.id, day.day)) or link_of(statement, day)
                    at = link.effective_at or min(day.ends_at, self.matcher.clock())
                    net = link.net + self._nets.pop(key, 0)
                    known[key] = link._replace(net=net, status="imported", effective_at=at)
            return sorted(known.values(), key=lambda each: each.day.day)

        for booked in await self.matcher.check_accounts(Trial(with_these, self.items)):
            self.totals.add(booked)
