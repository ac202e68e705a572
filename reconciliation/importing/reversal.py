"""Reversing an import, complete or not. Any step may be interrupted or repeated."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from domain.core.decision import Command
from domain.core.ids import HOUSE, book_of
from domain.ledger.chart import provider_settled
from domain.settlement.allocation import ReadLines
from domain.settlement.booking_summary import BookingSummary
from domain.settlement.claims import BATCH_MISMATCH, ClaimedLine, claim_stream
from domain.settlement.files import ImportedFile
from domain.settlement.reversal import (
    ApproveReversal,
    CaseToEnd,
    EndCases,
    FinishReversal,
    ProposeReversal,
    ReadFile,
    RejectReversal,
    ReverseLines,
)
from domain.settlement.unposting import PostedEntry, UnpostLines
from projections import settlement_files as queries
from projections.cases import cases_on_evidence
from reconciliation.bank.matcher import BankMatcher
from reconciliation.importing.claim_router import stop_imports
from reconciliation.importing.gaps import check_batches, count_batch_parts
from reconciliation.importing.line_poster import LINES_PER_COMMAND, LinePoster, hand_over
from reconciliation.importing.preview import Totals
from reconciliation.readers.options import Progress

Document = dict[str, Any]

_MOST_KEPT_LISTED = 1_000


@dataclass
class Reversal:
    """Reverses one file's import. Each action returns the updated file and what was booked."""

    poster: LinePoster | BankMatcher
    file: ImportedFile
    progress: Progress = lambda done, total: None
    _totals: Totals = field(default_factory=Totals)
    _kept: list[Document] = field(default_factory=list)
    _lines: int = 0
    _dry_run: bool = False

    async def size(self) -> queries.Size:
        raise NotImplementedError

    async def _overlapping(self) -> list[Document]:
        raise NotImplementedError

    async def _reverse_lines(self, total: int) -> bool:
        """Returns whether the reversal was still in progress."""
        raise NotImplementedError

    async def _end_cases(self) -> None:
        raise NotImplementedError

    async def _follow_up(self) -> None:
        raise NotImplementedError

    async def _do(self, commands: Iterable[Command[BookingSummary]]) -> None:
        for booked in await asyncio.gather(*map(self.poster.bus.submit, commands)):
            self._totals.add(booked)

    async def preview(self) -> Document:
        self._dry_run = True
        if not self.file.is_reversed:
            await self._reverse_lines((await self.size()).lines)
            await self._end_cases()
        return await self.document()

    async def needs_approval(self) -> bool:
        trial = await self._proposing(self.poster.actor, "A dry run.", dry_run=True)
        return (await self.poster.bus.submit(trial)).proposal is not None

    async def propose(self, *, by: str, why: str) -> Document:
        return await self._decide(await self._proposing(by, why))

    async def _proposing(self, by: str, why: str, *, dry_run: bool = False) -> ProposeReversal:
        return ProposeReversal(
            actor=self.poster.actor,
            file_id=self.file.id,
            amounts=(await self.size()).amounts,
            by=by,
            why=why,
            thresholds=self.poster.settings.reconciliation.thresholds(),
            dry_run=dry_run,
        )

    async def approve(self, *, by: str) -> Document:
        actor, amounts = self.poster.actor, (await self.size()).amounts
        return await self._decide(
            ApproveReversal(actor=actor, file_id=self.file.id, amounts=amounts, by=by)
        )

    async def reject(self, *, by: str, why: str) -> Document:
        command = RejectReversal(actor=self.poster.actor, file_id=self.file.id, by=by, why=why)
        return await self._decide(command)

    async def _decide(self, command: ReadFile) -> Document:
        self.file = await self.poster.bus.submit(command)
        if self.file.proposal:
            return await self.preview()
        await self.finish()
        return await self.document()

    async def finish(self) -> None:
        file, poster = self.file, self.poster
        if file.status != "reversing":
            return
        # A line that moved while it was being reversed is left for the next pass.
        while total := (await self.size()).lines:
            if not await self._reverse_lines(total):
                return
        await self._end_cases()
        self.file = await poster.bus.submit(
            FinishReversal(actor=poster.actor, file_id=file.id, imports=file.imports)
        )
        await self._follow_up()

    async def document(self) -> Document:
        async with self.poster.shards.house() as connection:
            file = await queries.file(connection, self.file.id)
        again = await self._overlapping()
        return file | {
            "dry_run": self._dry_run,
            "lines_reversed": self._lines,
            "cases_ended": self._totals.cases_ended,
            "postings": self._totals.postings(),
            "kept": self._kept,
            "needs_approval": self._dry_run and await self.needs_approval(),
            "notes": await self.poster.shards.late_entry_notes(self._totals.dates),
            "import_again": [{"id": each["id"], "name": each["name"]} for each in again],
        }


@dataclass
class SettlementReversal(Reversal):
    poster: LinePoster

    async def size(self) -> queries.Size:
        return await self._size_of(self.file.id)

    async def _size_of(self, file_id: str) -> queries.Size:
        sums = []
        # The house book comes last, or a line that is handed over meanwhile could be missed.
        for shard in reversed(range(len(self.poster.shards))):
            async with self.poster.shards.one(shard) as connection:
                sums += await queries.sums(connection, file_id)
        return queries.Size.of(sums)

    async def _overlapping(self) -> list[Document]:
        """Other files of the same days, in which some lines were skipped as duplicates."""
        async with self.poster.shards.house() as connection:
            files = await queries.overlapping(connection, self.file.id)
        return [x for x in files if x["lines"] > (await self._size_of(x["id"])).lines]

    async def finish(self) -> None:
        if self.file.status == "reversing":
            await stop_imports(self.poster, self.file.id)
        await super().finish()

    async def _follow_up(self) -> None:
        await BankMatcher.beside(self.poster).follow_settlement()

    async def _reverse_lines(self, total: int) -> bool:
        for shard in reversed(range(len(self.poster.shards))):
            if not await self._reverse_lines_in(shard, total):
                return False
        return True

    async def _reverse_lines_in(self, shard: int, total: int) -> bool:
        poster, file, position = self.poster, self.file, 0
        while True:
            async with poster.shards.one(shard) as connection:
                found = await queries.unreversed_lines(
                    connection, file.id, after=position, most=LINES_PER_COMMAND
                )
            if not found:
                return True
            position = found[-1][0]
            streams = tuple(claim_stream(line_id, shard) for _, line_id in found)
            lines = await poster.bus.submit(ReadLines(line_ids=streams))
            if not self._dry_run:
                # If the reversal has ended, the lines just read may be those of a new import.
                now = await poster.bus.submit(ReadFile(file_id=file.id))
                if (now.status, now.imports) != ("reversing", file.imports):
                    return False
                await hand_over(poster.bus, {x.stream: None for x in lines if x.handed_over})
            lines = [
                each
                for each in lines
                if each.file_id == file.id
                and each.allocation.state != "reversed"
                and not each.handed_over
            ]
            await self._unpost([each for each in lines if each.allocation.state == "claimed"])
            revisions = {each.stream: each.revision for each in lines}
            await self._do(
                [ReverseLines(actor=poster.actor, revisions=revisions, dry_run=self._dry_run)]
            )
            self._lines += len(lines)
            self.progress(min(self._lines, total), total)

    async def _unpost(self, lines: list[ClaimedLine]) -> None:
        by_book = defaultdict(list)
        for claimed in lines:
            by_book[book_of(claimed.allocation.payment_id or "")].append(claimed)
        unpost = partial(UnpostLines, actor=self.poster.actor, dry_run=self._dry_run)
        if not self._dry_run:
            await self._do(unpost(book=book, lines=tuple(own)) for book, own in by_book.items())
        payments = {each.allocation.payment_id or "" for each in lines}
        sources, rows = [each.posting_key for each in lines], self.poster.shards.rows
        entries = _by_source(await rows(lambda c: queries.posted_by_lines(c, payments, sources)))
        kept = await rows(lambda c: queries.booked_with_lines(c, payments, sources))
        self._kept += kept[: _MOST_KEPT_LISTED - len(self._kept)]
        await self._do(
            unpost(
                book=book,
                lines=tuple(own),
                entries=tuple(entry for each in own for entry in entries[each.posting_key]),
            )
            for book, own in by_book.items()
        )

    async def _end_cases(self) -> None:
        poster, file = self.poster, self.file
        lines_by_batch = Counter[str]()
        for batch, count in await poster.shards.rows(partial(queries.batches, file_id=file.id)):
            lines_by_batch[batch] += count
        batches = [*lines_by_batch]
        if not self._dry_run:
            await count_batch_parts(poster, poster.clock(), batches)
        async with poster.shards.house() as connection:
            about_it = await queries.house_cases(connection, file.id, lines_by_batch)
            resolutions = _by_source(
                await queries.resolution_entries(connection, [c[0] for c in about_it])
            )
        shown = await poster.shards.rows(partial(cases_on_evidence, evidence=[file.id, *batches]))
        endings = {case["id"]: CaseToEnd(case["id"]) for case in shown}
        for case_id, kind, closings in about_it:
            entries = tuple(resolutions[case_id])
            cleared = -sum(
                amount
                for entry in (entries if kind == BATCH_MISMATCH else ())
                for account, _, amount in entry.postings
                if account == provider_settled(poster.provider)
            )
            endings[case_id] = CaseToEnd(case_id, closings, entries, cleared)
        by_book: dict[str, list[CaseToEnd]] = {HOUSE: []}
        for ending in endings.values():
            by_book.setdefault(book_of(ending.id), []).append(ending)
        end = partial(EndCases, actor=poster.actor, dry_run=self._dry_run)
        for own in by_book.values():
            for start in range(0, len(own), LINES_PER_COMMAND):
                await self._do([end(cases=tuple(own[start : start + LINES_PER_COMMAND]))])
        if not self._dry_run:
            # Its batches may still hold lines from other files.
            await check_batches(poster, only=batches)


def _by_source(entries: Iterable[PostedEntry]) -> dict[str, list[PostedEntry]]:
    found = defaultdict(list)
    for entry in entries:
        found[entry.source.partition("/")[0]].append(entry)
    return found
