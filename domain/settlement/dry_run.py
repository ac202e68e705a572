"""Claiming and posting an import's lines without storing anything."""

from dataclasses import dataclass, replace

from domain.core.decision import Command, Decision
from domain.ledger import settlement_rules
from domain.ledger.entries import Posting
from domain.operations.cases import CaseOpened
from domain.settlement.allocation import line_name
from domain.settlement.booking_summary import BookingSummary, summarize_step
from domain.settlement.claiming import Claim, ClaimLines
from domain.settlement.claims import ClaimedLine
from domain.settlement.posting import MatchResult, PostLines
from domain.settlement.results import fee_case


@dataclass(frozen=True, kw_only=True)
class PreviewClaims(Command[tuple[list[Claim], BookingSummary]]):
    claiming: ClaimLines

    def streams(self) -> list[str]:
        return self.claiming.streams()

    def decide(self, decision: Decision) -> tuple[list[Claim], BookingSummary]:
        claims: list[Claim] = []
        step = self.claiming.decide
        return claims, summarize_step(
            decision, lambda trial: claims.extend(step(trial)), dry_run=True
        )


@dataclass(frozen=True, kw_only=True)
class PreviewPostings(Command[tuple[list[str], BookingSummary]]):
    """Returns the lines that would have a case, and what both books would record for them."""

    posting: PostLines

    def streams(self) -> list[str]:
        return self.posting.streams()

    def decide(self, decision: Decision) -> tuple[list[str], BookingSummary]:
        results: dict[str, MatchResult] = {}

        def post_as_an_import_does(trial: Decision) -> None:
            lines, may_defer = self.posting.lines, True
            while lines:
                posting = replace(self.posting, lines=lines, may_defer=may_defer)
                results.update((each.line_id, each) for each in posting.decide(trial))
                waiting = tuple(each for each in lines if results[each.id].outcome == "wait")
                lines, may_defer = waiting if may_defer else (), len(waiting) < len(lines)

        booked = summarize_step(decision, post_as_an_import_does, dry_run=True)
        postings: list[Posting] = []
        cases, with_cases = [], []
        for claimed in self.posting.lines:
            result = results[claimed.id]
            if result.rejection:
                postings += settlement_rules.unmatched_line(claimed.provider, claimed.line).postings
            if case := _house_case(decision, claimed, result):
                cases.append(case)
            if case or result.case_id:
                with_cases.append(claimed.id)
        return with_cases, BookingSummary(
            (*booked.postings, *postings), (*booked.cases_opened, *cases)
        )


def _house_case(decision: Decision, claimed: ClaimedLine, result: MatchResult) -> CaseOpened | None:
    if rejection := result.rejection:
        amount, currency = rejection.difference or (claimed.line.net, claimed.line.currency)
        return CaseOpened(
            kind=rejection.kind,
            subject=claimed.id,
            summary=f"{line_name(claimed.line)} {rejection.summary}",
            at=decision.now,
            provider=claimed.provider,
            payment_id=claimed.allocation.payment_id,
            amount=amount,
            currency=currency,
        )
    if result.overcharge and not result.case_id:
        return fee_case(decision, claimed, result.overcharge)
    return None
