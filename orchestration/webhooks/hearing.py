"""Bringing a provider's report to the payment that it is about."""

import asyncio
from collections.abc import Awaitable
from typing import Literal

from domain.ids import is_id
from domain.payments.reports import ANSWER_AWAITED, NEWS, TOO_EARLY, HearReport
from domain.providers import AttemptReport, DisputeReport, Report
from domain.refusals import RefusalError
from orchestration.books import Books, Sealer
from orchestration.dispatch import seal_answer
from orchestration.webhooks.inbox import References

Heard = Literal[
    "known",
    # It changed the payment; or, in a rehearsal, it would.
    "news",
    # It would change the payment, and so may the answer to a send that is in flight.
    "answer_awaited",
    # It presumes something of the payment that we have not heard yet.
    "too_early",
    # It follows from a payment that we know by no such id: another system's, or ours unanswered.
    "unmatched",
    # It is another system's payment.
    "foreign",
]

_REFUSALS: dict[str, Heard] = {
    NEWS: "news",
    ANSWER_AWAITED: "answer_awaited",
    TOO_EARLY: "too_early",
}
_ATTEMPT_KINDS = ("pay", "att", "cap", "ref")


class Hearing:
    def __init__(self, provider: str, books: Books, references: References, sealer: Sealer) -> None:
        self._provider = provider
        self._books = books
        self._references = references
        self._sealer = sealer
        self._wanted: set[str] = set()
        self._asking: asyncio.Task[dict[str, str]] | None = None

    async def hear(self, report: Report, *, rehearsal: bool) -> Heard:
        report = self.sealed(report)
        reference = report.reference
        if (
            reference
            and is_id(reference, *_ATTEMPT_KINDS)
            and (heard := await self._submit(reference, report, rehearsal))
        ):
            return heard
        own = report.dispute_ref if isinstance(report, DisputeReport) else None
        if isinstance(report, AttemptReport):
            own = report.answer.provider_ref
        refs = [ref for ref in (report.approval_ref, own) if ref]
        attempts = await self._attempts(refs)
        for ref in refs:
            if ref in attempts and (heard := await self._submit(attempts[ref], report, rehearsal)):
                return heard
        # An authorization of ours carries our reference, though the news of its end may not.
        begins = isinstance(report, AttemptReport) and report.action == "authorize"
        if begins and isinstance(report, AttemptReport) and report.answer.outcome != "voided":
            return "foreign"
        return "unmatched"

    def sealed(self, report: Report) -> Report:
        if isinstance(report, DisputeReport) or report.answer.next_action is None:
            return report
        return report.model_copy(update={"answer": seal_answer(report.answer, self._sealer)})

    async def _submit(self, attempt_id: str, report: Report, rehearsal: bool) -> Heard | None:
        command = HearReport(
            actor=f"provider:{self._provider}",
            attempt_id=attempt_id,
            provider=self._provider,
            report=report,
            rehearsal=rehearsal,
        )
        try:
            return "news" if await self._books.submit(command) else "known"
        except RefusalError as refusal:
            if refusal.code in _REFUSALS:
                return _REFUSALS[refusal.code]
            if refusal.kind == "not_found":
                return None
            raise

    def _attempts(self, refs: list[str]) -> Awaitable[dict[str, str]]:
        """Reports that are heard together share one query."""
        self._wanted.update(refs)
        if self._asking is None:
            self._asking = asyncio.create_task(self._ask())
        return asyncio.shield(self._asking)

    async def _ask(self) -> dict[str, str]:
        wanted, self._wanted, self._asking = self._wanted, set(), None
        return await self._references.attempts(self._provider, wanted)
