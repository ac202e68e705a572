"""Importing banks' files. Any step may be interrupted, repeated, or run twice at once."""

import asyncio
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import itemgetter
from pathlib import Path
from typing import Any, Protocol

from domain.bank.accounts import STATEMENT_GAP, cash_account_id, gap_case_id
from domain.bank.allocation import ClaimEntries, ImportedEntry
from domain.bank.answers import Answer, PaymentStatus
from domain.bank.cash_book import TRANSFER
from domain.bank.chain import RecordStatement
from domain.bank.entries import BankEntry, Facts, entry_case_id
from domain.bank.matching import Item, OpenItems, Pairing
from domain.bank.notifications import ExplainEntries
from domain.bank.overdue import MISSING_FROM_BANK
from domain.core.values import Instant
from domain.ledger import chart
from domain.operations.approvals import is_credential
from domain.operations.cases import Case
from domain.operations.wording import counted
from domain.settlement.files import RecordFile
from projections import bank_queries as queries
from projections.cases import ORDER, case_document, cases_by_id, open_among
from reconciliation.bank.dry_run import DryRun
from reconciliation.bank.held_cases import HeldCases
from reconciliation.bank.matcher import BankMatcher
from reconciliation.bank.placing import Neighbors, place, place_again
from reconciliation.bank.spool import (
    ENTRIES_PER_COMMAND,
    Spool,
    SpooledEntry,
    SpooledStatement,
    check_files,
)
from reconciliation.importing.preview import MAX_CASES_LISTED
from reconciliation.readers.options import Progress

Document = dict[str, Any]

_COMMANDS_BETWEEN_WAITS = 10
_EXPECTED_CASE = ("kind", "summary", "payment_id", "amount", "currency")


class AnswersResult(Protocol):
    entries: int
    matched: int
    already_seen: int
    cases: list[Case]
    notes: list[str]


class Answers(Protocol):
    """Applies status reports, returns and notifications of change."""

    def apply(
        self, actor: str, given: Iterable[Answer], *, dry_run: bool = False
    ) -> Awaitable[AnswersResult]: ...


class Details(Protocol):
    """Keeps, outside the log, the counterparty and the text of each entry that is a case."""

    async def keep(self, by_entry: Mapping[str, str]) -> None: ...

    async def find(self, entry_id: str) -> str | None: ...


@dataclass(frozen=True)
class BankImporter:
    matcher: BankMatcher
    answers: Answers
    details: Details

    async def take(
        self,
        files: Sequence[tuple[Path, str]],
        progress: Progress = lambda done, total: None,
        *,
        reading: Progress | None = None,
        dry_run: bool = False,
    ) -> Document:
        """Read and import files, each given with its name."""
        with await asyncio.to_thread(check_files, self.matcher.settings, files, reading) as spool:
            return await self.run(spool, progress, dry_run=dry_run)

    async def run(
        self, spool: Spool, progress: Progress = lambda done, total: None, *, dry_run: bool = False
    ) -> Document:
        """Raises `SettlementFileError`, booking nothing, if a statement contradicts another."""
        neighbors = await place(self.matcher.shards, spool)
        trial = DryRun(self.matcher) if dry_run else None
        job = _Import(self, spool, progress, trial, HeldCases(spool.database))
        # A block's debit is less what was rejected, and a return is dated after its debit.
        await job.answer(statuses=True)
        await job.explain()
        await job.take_statements(neighbors)
        await job.answer(statuses=False)
        return await job.outcome()


@dataclass
class _Import:
    """One run of an import, with what it has found so far."""

    parts: BankImporter
    spool: Spool
    progress: Progress
    trial: DryRun | None
    cases: HeldCases
    done: int = 0
    new: int = 0
    held: int = 0
    """How many of the new entries are left with a case."""
    known_before: set[str] = field(default_factory=set)
    """The cases of gaps and overdue items that were open already."""
    answered: list[AnswersResult] = field(default_factory=list)
    dates: set[Instant] = field(default_factory=set)

    @property
    def matcher(self) -> BankMatcher:
        return self.parts.matcher

    @cached_property
    def entries(self) -> int:
        return sum(file.entries for file in self.spool.files)

    async def answer(self, *, statuses: bool) -> None:
        given = (each for file in self.spool.files for each in file.answers)
        if some := [each for each in given if isinstance(each, PaymentStatus) == statuses]:
            apply, dry_run = self.parts.answers.apply, self.trial is not None
            self.answered.append(await apply(self.matcher.actor, some, dry_run=dry_run))

    async def explain(self) -> None:
        told = [] if self.trial else [x for file in self.spool.files for x in file.notifications]
        for start in range(0, len(told), ENTRIES_PER_COMMAND):
            found = await self.matcher.find_payouts(told[start : start + ENTRIES_PER_COMMAND])
            if ours := tuple(facts for facts, _ in found if facts.payouts or facts.blocks):
                await self.matcher.bus.submit(
                    ExplainEntries(actor=self.matcher.actor, entries=ours)
                )

    async def take_statements(self, neighbors: Neighbors | None) -> None:
        self.known_before = set(await self._account_cases())
        if not self.spool.statements:
            return
        await self._take_all()
        # An entry that seemed to be known may only be equal to one that was imported meanwhile.
        while neighbors is not None and self.new < self.entries and not self.trial:
            neighbors = await place_again(self.matcher.shards, self.spool, neighbors)
            if neighbors is not None:
                await self._take_all()

    async def _take_all(self) -> None:
        matcher, self.done = self.matcher, 0
        items = matcher.offering(await matcher.candidates())
        for file in (each for each in self.spool.files if each.statements):
            record = partial(RecordFile, actor=matcher.actor, received=file.received)
            if not self.trial:
                await matcher.bus.submit(record())
            for statement in file.statements:
                await self._take(statement, items)
            if not self.trial:
                await matcher.bus.submit(record(is_claimed=True))

    async def _take(self, statement: SpooledStatement, items: OpenItems) -> None:
        matcher = self.matcher
        if not self.trial:
            await matcher.bus.submit(
                RecordStatement(
                    actor=matcher.actor, statement_id=statement.id, facts=statement.facts
                )
            )
        pairing, done = await self._pair(statement, items), self.done
        for count, chunk in enumerate(self.spool.chunks(statement), 1):
            await self._claim(statement, chunk, pairing, items)
            self.progress(done := done + len(chunk), self.entries)
            if count % _COMMANDS_BETWEEN_WAITS == 0:
                # Other requests wait for the read models, so do not let those fall far behind.
                await matcher.shards.catch_up()
        self.done += len(statement.places)

    def _is_earlier(self, entry: SpooledEntry) -> bool:
        cut_over = self.matcher.settings.bank_accounts[entry.facts.account].cut_over
        return cut_over is not None and entry.facts.day < str(cut_over)

    async def _pair(self, statement: SpooledStatement, items: OpenItems) -> Pairing:
        """A whole statement is paired at once, because two of its entries may fit one item."""
        fitting: dict[str, Facts] = {}
        for chunk in self.spool.chunks(statement, items.amounts) if items.amounts else ():
            found = {
                x.id: x.facts for x in chunk if items.concern(x.facts) and not self._is_earlier(x)
            }
            for known in await self.matcher.read(found):
                if known.is_counted:
                    del found[known.id]
            fitting |= found
        pairing = items.pair(fitting)
        if self.trial:
            self.trial.items += [item for own in pairing.matches.values() for item in own]
        return pairing

    async def _claim(
        self,
        statement: SpooledStatement,
        chunk: Sequence[SpooledEntry],
        pairing: Pairing,
        items: OpenItems,
    ) -> None:
        matcher, trial = self.matcher, self.trial
        entries = await self._imported(statement, chunk, pairing)
        claims = await matcher.bus.submit(
            ClaimEntries(
                actor=matcher.actor,
                file_id=statement.facts.file_id,
                statement_id=statement.id,
                entries=tuple(entries),
                dry_run=trial is not None,
            )
        )
        seen = set(claims.seen)
        new = [each for each in entries if each.id not in seen]
        counted_in = [each for each in new if not each.is_earlier]
        self.new += len(new)
        self.dates.update(each.ends_at for each in counted_in)
        for each in counted_in:
            if (other := each.account) and chart.is_cash(other):
                facts = each.facts
                half = TRANSFER + each.id[3:], other, facts.currency, -facts.amount
                items.add(Item(*half, each.ends_at, facts.day))
        finished: list[BankEntry]
        if trial:
            trial.totals.add(claims.booked)
            trial.count(statement.id, (each.facts for each in counted_in))
            finished = await trial.finish(claims.awaiting)
        else:
            finished = await matcher.finish(claims.awaiting)
        held = {*claims.with_cases, *(x.id for x in finished if x.allocation.state == "case")}
        shown = {each.id: each.shown.decode() for each in chunk if each.id in held}
        self.cases.add((entry_case_id(key), key not in seen) for key in shown)
        if shown and not trial:
            await self.parts.details.keep(shown)

    async def _imported(
        self, statement: SpooledStatement, chunk: Sequence[SpooledEntry], pairing: Pairing
    ) -> list[ImportedEntry]:
        matcher, read = self.matcher, [each.facts for each in chunk]
        if is_credential(matcher.actor):
            read = [x.model_copy(update={"is_uploaded": True}) if x.amount > 0 else x for x in read]
        found = await matcher.find_payouts(read, dry_run=self.trial is not None)
        ends_at = {day.day: day.ends_at for day in statement.facts.days}
        entries = []
        for entry, (facts, matches) in zip(chunk, found, strict=True):
            if paired := pairing.matches.get(entry.id):
                matches = await matcher.matches_of(facts, paired)
            flags = entry.id in pairing.ambiguous, self._is_earlier(entry)
            entries.append(ImportedEntry(entry.id, facts, ends_at[facts.day], matches, *flags))
        return entries

    async def _account_cases(self) -> list[str]:
        async with self.matcher.shards.house() as connection:
            return await queries.open_cases(connection, STATEMENT_GAP, MISSING_FROM_BANK)

    async def outcome(self) -> Document:
        entries = self.entries
        found = await (self._expected(self.trial) if self.trial else self._left_open())
        notes = [note for each in self.answered for note in each.notes]
        if unbooked := sum(file.unbooked for file in self.spool.files):
            what = counted(unbooked, "entry", "entries")
            notes.append(
                f"Only a statement books, so nothing is booked for {what} of other reports."
            )
        files = [
            {
                "id": x.id,
                **x.received.model_dump(include={"name", "sha256", "format"}),
                "entries": x.entries,
            }
            for x in self.spool.files
        ]
        return {
            "dry_run": self.trial is not None,
            "entries": entries + sum(each.entries for each in self.answered),
            "matched": self.new - self.held + sum(each.matched for each in self.answered),
            "already_seen": entries - self.new + sum(x.already_seen for x in self.answered),
            **found,
            "files": files,
            "notes": [*notes, *await self.matcher.shards.late_entry_notes(self.dates)],
        }

    async def _expected(self, trial: DryRun) -> Document:
        await trial.check_accounts(self.spool.statements)
        earlier, count = list[str](), 0
        for chunk in self.cases.chunks():
            old = [key for key, is_new in chunk.items() if not is_new]
            earlier += old[: MAX_CASES_LISTED - len(earlier)]
            count += len(old)
            self.held += len(chunk) - len(old)
        answers = [case.opened for each in self.answered for case in each.cases]
        cases = [
            {name: getattr(x, name) for name in _EXPECTED_CASE}
            for x in (*answers, *trial.totals.cases)
        ]
        cases += [{name: x[name] for name in _EXPECTED_CASE} for x in await self._listed(earlier)]
        return {
            "case_count": len(answers) + trial.totals.case_count + count,
            "cases": cases[:MAX_CASES_LISTED],
            "postings": trial.totals.postings(),
        }

    async def _left_open(self) -> Document:
        await self.matcher.follow_up()
        own_gaps = {
            gap_case_id(cash_account_id(chart.bank(x.facts.account), x.facts.currency), day.day)
            for x in self.spool.statements
            for day in x.facts.days
        }
        others = [
            x for x in await self._account_cases() if x in own_gaps or x not in self.known_before
        ]
        answers = (case.id for each in self.answered for case in each.cases)
        ids = list(dict.fromkeys([*others, *answers]))
        count = len(ids)
        for chunk in self.cases.chunks():
            still_open = await self.matcher.shards.rows(partial(open_among, ids=chunk))
            ids += still_open if len(ids) < MAX_CASES_LISTED else ()
            count += len(still_open)
            self.held += sum(chunk[key] for key in still_open)
        return {"case_count": count, "cases": await self._listed(ids)}

    async def _listed(self, ids: Sequence[str]) -> list[Document]:
        rows = await self.matcher.shards.rows(partial(cases_by_id, ids=ids[:MAX_CASES_LISTED]))
        rows.sort(key=itemgetter(*ORDER))
        return [case_document(row, self.matcher.clock()) for row in rows]
