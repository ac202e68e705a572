"""Applies what a bank answers to our files: status reports, returns and notifications of change.

Every step is safe to repeat, so a file of answers can be imported again, or in any order with the
statements that say the same.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, datetime, time
from itertools import groupby, islice
from zoneinfo import ZoneInfo

from pydantic import ValidationError

from domain.bank.answers import AchReturn, Answer, ChangeNotice, PaymentStatus
from domain.core.ids import book_of
from domain.core.money import format_money
from domain.core.values import Instant, to_instant
from domain.operations.approvals import ACCOUNT, is_credential
from domain.operations.cases import Case
from domain.operations.wording import counted
from domain.payouts import answers, bank_outcomes
from domain.payouts.answers import Applied
from domain.payouts.bank_outcomes import THE_BANK, BankOutcome
from domain.payouts.batches import BankStatus
from domain.payouts.commands import ReportedOutcome
from domain.payouts.files import references_in
from domain.payouts.proposals import CountTowardsThreshold
from finance.payouts import status_reports
from finance.payouts.exporting import Signatory
from finance.payouts.outcomes import OutcomeService
from finance.payouts.service import PayoutService
from finance.payouts.status_reports import PayoutStatus
from finance.payouts.withholding import each_of
from infra.security.beneficiaries import BankDetails, BeneficiaryStore
from orchestration.ports import Clock
from reconciliation.own_payouts import FiledPayout, OwnPayouts

_AT_ONCE = 5_000
"""More than a report has on a file of ours, so a report is judged whole."""

_Said = tuple[FiledPayout, BankOutcome]


@dataclass
class AnswersResult:
    entries: int = 0
    matched: int = 0
    already_seen: int = 0
    """The answers that told us nothing new."""
    cases: list[Case] = field(default_factory=list)
    """The open ones."""
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class BankAnswers:
    payouts: PayoutService
    outcomes: OutcomeService
    own: OwnPayouts
    store: BeneficiaryStore
    time_zone: str
    clock: Clock

    async def apply(
        self, actor: str, given: Iterable[Answer], *, dry_run: bool = False
    ) -> AnswersResult:
        run = _Run(self, actor, dry_run)
        for _, group in groupby(given, _report_of):
            while some := list(islice(group, _AT_ONCE)):
                run.result.entries += len(some)
                await run.statuses([each for each in some if isinstance(each, PaymentStatus)])
                await run.returns([each for each in some if isinstance(each, AchReturn)])
                for notice in (each for each in some if isinstance(each, ChangeNotice)):
                    await run.notice(notice)
        return run.finish()


def _report_of(answer: Answer) -> tuple[str, str | None] | None:
    return (answer.report_id, answer.message_id) if isinstance(answer, PaymentStatus) else None


def _quoted(text: str | None) -> str:
    return ascii((text or "")[:35])


class _Run:
    """One import of answers."""

    def __init__(self, parts: BankAnswers, actor: str, dry_run: bool) -> None:
        self.result = AnswersResult()
        self._parts = parts
        self._submit = parts.payouts.bus.submit
        self._actor = actor
        self._dry_run = dry_run
        self._cases: dict[str, Case] = {}
        self._given_back: dict[tuple[str, str], dict[str, int]] = {}

    def finish(self) -> AnswersResult:
        self.result.cases = list(self._cases.values())
        self.result.notes[:0] = [
            f"{'Rejected' if outcome == 'failed' else 'Returned'}, and available to merchants "
            f"again: {counted(len(amounts), 'payout')}, "
            f"{format_money(sum(amounts.values()), currency)}."
            for (outcome, currency), amounts in self._given_back.items()
        ]
        return self.result

    async def statuses(self, statuses: Sequence[PaymentStatus]) -> None:
        if not statuses:
            return
        texts = (text for status in statuses for text in status_reports.texts_of(status))
        mentions = await self._parts.own.mentioned_in(texts)
        reported = status_reports.by_payout(statuses, mentions)
        rejected = [each for each in reported.values() if each.meaning == "rejected"]
        applied = await self._give_back(list(map(self._rejection, rejected)))
        for (payout, _), _, _ in (x for x in reported.values() if x.meaning == "unclear"):
            question = answers.QueryRejection(payout_id=payout.id, **self._common)
            applied[payout.id] = self._keep(await self._submit(question))
        of_batch = {
            number: await self._answer_batch(number, reported.values())
            for number in sorted({each.filed.batch.number for each in reported.values()})
        }
        strangers = []
        for status in statuses:
            under = status_reports.payouts_under(status, mentions)
            effects = [applied[x.payout.id] for x in under if x.payout.id in applied]
            effects += [of_batch[number] for number in {x.batch.number for x in under}]
            self._count(effects)
            strangers += [] if under else [status]
        if strangers:
            first = strangers[0]
            summary = (
                f"A status report on the file {_quoted(first.message_id)} has "
                f"{counted(len(strangers), 'status', 'statuses')} that fit no exported payout, the "
                f"first on line {first.line}. Nothing was booked for them."
            )
            await self._note(first, summary)
        else:
            await self._note(statuses[0])

    def _rejection(self, rejected: PayoutStatus) -> _Said:
        filed, _, status = rejected
        # At a higher level, a reason such as a closed account is about our own.
        reasons = status.reasons if status.level == "transaction" else ()
        code = next(filter(bank_outcomes.blames_the_account, reasons), None)
        at, account = self._start_of(status.day), filed.batch.bank_account
        return filed, BankOutcome(
            "failed", at, f"report {_quoted(status.report_id)}", account, code
        )

    async def _answer_batch(self, number: int, reported: Iterable[PayoutStatus]) -> Applied:
        own = [each for each in reported if each.filed.batch.number == number]
        meanings = [each.meaning for each in own]
        status: BankStatus = "accepted" if "accepted" in meanings else "pending"
        if rejected := meanings.count("rejected"):
            status = "rejected" if rejected == len(own[0].filed.batch.lines) else "partly_accepted"
        command = answers.AnswerBatch(
            number=number, status=status, duplicates=meanings.count("duplicate"), **self._common
        )
        return self._keep(await self._submit(command))

    async def returns(self, returns: Sequence[AchReturn]) -> None:
        found: dict[str, _Said] = {}
        for each in returns:
            fits = await self._sent_as(each)
            fits = [x for x in fits if x.payout.amount == each.amount and each.of_credit]
            if not fits or each.is_dishonor:
                what = "disputes an earlier return" if fits else "fits no exported payout"
                summary = (
                    f"The ACH return {_quoted(each.reason)} of {format_money(each.amount, 'USD')}, "
                    f"for trace number {_quoted(each.original_trace)}, {what}. Nothing was booked."
                )
                await self._note(each, summary)
                continue
            await self._note(each)
            if fits[0].payout.id in found:
                self.result.already_seen += 1
            else:
                batch, at = fits[0].batch, self._start_of(each.day)
                paid_at = self._start_of(batch.file.execution_date) if batch.file else None
                source, account = f"return {each.trace}", batch.bank_account
                said = BankOutcome("returned", at, source, account, each.reason, paid_at)
                found[fits[0].payout.id] = fits[0], said
        for applied in (await self._give_back(list(found.values()))).values():
            self._count([applied])

    async def notice(self, notice: ChangeNotice) -> None:
        fits = await self._sent_as(notice)
        names = ("routing_number", "account_number", "account_type")
        changes = {name: value for name in names if (value := getattr(notice, name))}
        if not (fits and changes):
            what = "fits no exported payout"
            if fits:
                what = f"asks to change something other than the account of {fits[0].payout.id}"
            summary = (
                f"The notification of change {_quoted(notice.code)}, for trace number "
                f"{_quoted(notice.original_trace)}, {what}. Nothing was changed."
            )
            await self._note(notice, summary)
            return
        await self._note(notice)
        payout, store, correction = fits[0].payout, self._parts.store, None
        key = book_of(payout.id), payout.paid_to or ""
        # Another system's entry may have had the same trace number, and another payee.
        is_certain = not notice.reference or references_in(notice.reference)
        if is_certain and not self._dry_run and (old := (await store.find([key])).get(key)):
            # A correction that fails our checks is left for a person to enter.
            with suppress(ValidationError):
                new = BankDetails(**old.model_dump(exclude_none=True) | changes)
                correction = await store.keep(key[0], new)
        command = answers.NoteChange(
            payout_id=payout.id, code=notice.code, correction=correction, **self._common
        )
        self._count([self._keep(await self._submit(command))])

    async def _sent_as(self, answer: AchReturn | ChangeNotice) -> list[FiledPayout]:
        """Our reference decides, since some banks replace trace numbers with their own."""
        own, reference = self._parts.own, answer.reference or ""
        found = (await own.mentioned_in([reference])).payouts_in(reference)
        if not (found or references_in(reference)):
            found = await own.by_trace(answer.original_trace)
        return [each for each in found if each.payout.currency == "USD"]

    async def _give_back(self, said: Sequence[_Said]) -> dict[str, Applied]:
        waits = await self._needs_approval(said)

        async def apply(each: _Said) -> Applied:
            payout, outcome = each[0].payout, each[1]
            applied: Applied = await self._submit(
                answers.ApplyAnswer(payout_id=payout.id, said=outcome, waits=waits, **self._common)
            )
            if applied.effect == "booked" and not waits:
                key = outcome.outcome, payout.currency
                self._given_back.setdefault(key, {})[payout.id] = payout.amount
            return self._keep(applied)

        ids = [filed.payout.id for filed, _ in said]
        applied = dict(zip(ids, await each_of(said, apply), strict=True))
        if waits:
            await self._propose([x for x in said if applied[x[0].payout.id].effect == "booked"])
        return applied

    async def _needs_approval(self, said: Sequence[_Said]) -> bool:
        """Nothing proves that an uploaded file is the bank's, so it counts as its sender's word."""
        now = self._parts.clock()
        risky = tuple(x.payout for x, told in said if bank_outcomes.marks_for(x.payout, told, now))
        if not (risky and is_credential(self._actor)):
            return False
        thresholds = self._parts.payouts.thresholds
        return not await self._submit(
            CountTowardsThreshold(payouts=risky, thresholds=thresholds, **self._common)
        )

    async def _propose(self, said: Sequence[_Said]) -> None:
        by = self._actor if self._actor.startswith(ACCOUNT) else THE_BANK
        groups: dict[tuple[ReportedOutcome, int], list[str]] = {}
        for (payout, batch), told in said:
            at = told.at if told.at < self._parts.clock() else None
            marking = ReportedOutcome(told.outcome, bank_outcomes.reason_for(told.code), at)
            groups.setdefault((marking, batch.number), []).append(payout.id)
        for (marking, _), payout_ids in groups.items():
            proposal = ""
            if not self._dry_run:
                signatory = Signatory(self._actor, by)
                marks = await self._parts.outcomes.mark(signatory, payout_ids, marking)
                if marks.proposal is None:
                    continue
                proposal = f" as {marks.proposal.id}"
            self.result.notes.append(
                f"To be booked as {marking.outcome} once somebody else approves it{proposal}: "
                f"{counted(len(payout_ids), 'payout')}."
            )

    @property
    def _common(self) -> answers.Common:
        return {"actor": self._actor, "dry_run": self._dry_run}

    async def _note(self, answer: Answer, problem: str | None = None) -> None:
        """Open the case of an answer that cannot be applied, or close it if now it can."""
        if isinstance(answer, PaymentStatus):
            ids = answer.report_id, answer.message_id
        else:
            ids = answer.trace, answer.original_trace
        subject = "/".join(("answer", *map(_quoted, ids))).replace("'", "")
        applied = await self._submit(
            answers.NoteWhetherKnown(subject=subject, problem=problem, **self._common)
        )
        if problem:
            self._count([self._keep(applied)])

    def _keep(self, applied: Applied) -> Applied:
        if applied.case and applied.case.is_open:
            self._cases[applied.case.id] = applied.case
        return applied

    def _count(self, applied: Sequence[Applied]) -> None:
        effects = {each.effect for each in applied}
        self.result.matched += "booked" in effects
        self.result.already_seen += effects == {"already"}

    def _start_of(self, day: str | None) -> Instant:
        if day is None:
            return self._parts.clock()
        zone = ZoneInfo(self._parts.time_zone)
        return to_instant(datetime.combine(date.fromisoformat(day), time(), zone))
