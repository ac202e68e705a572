"""A dry run: the writer decides each line as an import would, and stores nothing."""

import asyncio
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from domain.core.ids import book_of
from domain.core.values import Instant
from domain.operations.cases import CaseOpened
from domain.settlement.booking_summary import BookingSummary
from domain.settlement.claiming import Claim, ClaimLines
from domain.settlement.claims import ClaimedLine
from domain.settlement.dry_run import PreviewClaims, PreviewPostings
from domain.settlement.posting import PostLines
from reconciliation.importing.claim_router import ClaimRouter
from reconciliation.importing.line_poster import LINES_PER_COMMAND, LinePoster

MAX_CASES_LISTED = 10_000

# A payment's lines can depend on each other, so lines are buffered and tried by payment.
_LINES_HELD = 50_000


@dataclass
class Totals:
    """The sum of what many steps booked."""

    sums: Counter[tuple[str, str]] = field(default_factory=Counter)
    cases: list[CaseOpened] = field(default_factory=list)
    case_count: int = 0
    cases_ended: int = 0
    dates: list[Instant] = field(default_factory=list)
    """The earliest effective time of each step."""

    def add(self, booked: BookingSummary) -> None:
        for account, currency, amount in booked.postings:
            self.sums[currency, account] += amount
        self.cases += booked.cases_opened[: MAX_CASES_LISTED - len(self.cases)]
        self.case_count += len(booked.cases_opened)
        self.cases_ended += booked.cases_ended
        if booked.earliest is not None:
            self.dates.append(booked.earliest)

    def postings(self) -> list[dict[str, Any]]:
        return [
            {"account": account, "currency": currency, "amount": amount}
            for (currency, account), amount in sorted(self.sums.items())
            if amount
        ]


@dataclass
class DryRun:
    """Claims and posts lines without storing them, and adds up the results."""

    poster: LinePoster
    totals: Totals = field(default_factory=Totals)
    lines: int = 0
    new: int = 0
    with_cases: int = 0
    """New lines that would have a case."""
    _keys: set[int] = field(default_factory=set)
    _seen: set[str] = field(default_factory=set)
    _to_post: dict[str, list[ClaimedLine]] = field(default_factory=lambda: defaultdict(list))

    async def take(self, router: ClaimRouter, claiming: ClaimLines) -> None:
        first = []
        for imported in claiming.lines:
            self.lines += 1
            if (key := hash(imported.line.key)) not in self._keys:
                self._keys.add(key)
                first.append(imported)
        subjects: list[str] = []

        async def try_it(claiming: ClaimLines) -> list[Claim]:
            claims, booked = await self.poster.bus.submit(PreviewClaims(claiming=claiming))
            self.totals.add(booked)
            subjects.extend(case.subject for case in booked.cases_opened)
            return claims

        claims = await router.claim(replace(claiming, lines=tuple(first)), try_it)
        new = {claim.line_id for claim in claims if claim.is_new}
        self.new += len(new)
        self.with_cases += len(new.intersection(subjects))
        self._seen.update(each.line_id for each in claims if each.to_post and not each.is_new)
        for claimed in filter(None, (claim.to_post for claim in claims)):
            self._to_post[claimed.allocation.payment_id or ""].append(claimed)
        if len(self._to_post) >= _LINES_HELD:
            await self.post()

    async def post(self) -> None:
        by_book: dict[str, list[list[ClaimedLine]]] = defaultdict(lambda: [[]])
        for payment_id, lines in self._to_post.items():
            groups = by_book[book_of(payment_id)]
            if len(groups[-1]) >= LINES_PER_COMMAND:
                groups.append([])
            groups[-1] += lines
        self._to_post.clear()
        tolerance = self.poster.settings.reconciliation.fee_tolerance
        commands = [
            PreviewPostings(
                posting=PostLines(book=book, lines=tuple(lines), fee_tolerance=tolerance)
            )
            for book, groups in by_book.items()
            for lines in groups
        ]
        for start in range(0, len(commands), 2):
            tries = map(self.poster.bus.submit, commands[start : start + 2])
            for with_cases, booked in await asyncio.gather(*tries):
                self.totals.add(booked)
                self.with_cases += len(set(with_cases) - self._seen)
