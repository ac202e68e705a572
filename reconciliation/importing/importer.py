"""Importing files. Any step may be interrupted, repeated, or run by two processes at once."""

import asyncio
from array import array
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from domain.core.ids import HOUSE
from domain.core.values import Instant
from domain.operations.cases import case_id
from domain.settlement.allocation import Target
from domain.settlement.claiming import ClaimLines, ImportedLine
from domain.settlement.claims import ABOUT_A_PAYMENT, FEE_MISMATCH, ClaimedLine, batch_id
from domain.settlement.files import FileReceived, RecordFile, file_id
from domain.settlement.lines import Line
from domain.settlement.posting import MatchResult
from domain.settlement.previews import ReadPendingUndos
from domain.settlement.provider_accounts import DescribeProviderAccount
from infra.settings import Settings
from projections import settlement_queries as queries
from projections.cases import ORDER, case_document, cases_by_id, cases_on_evidence, open_among
from reconciliation.bank.matcher import BankMatcher
from reconciliation.importing.claim_router import ClaimRouter
from reconciliation.importing.gaps import Span, check_batches, report_holes, report_overdue
from reconciliation.importing.line_poster import LINES_PER_COMMAND, LinePoster, end_of_day
from reconciliation.importing.pipeline import drain, every, stage
from reconciliation.importing.preview import MAX_CASES_LISTED, DryRun
from reconciliation.importing.wrong_provider import wrong_provider_reason
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.files import SettlementFile, read
from reconciliation.readers.options import Progress, ReadOptions
from reconciliation.readers.summary import LineSource, Summary, summarize
from reconciliation.readers.tables import file_version

_NAME_LENGTH = 200
_COMMANDS_BETWEEN_WAITS = 8
# A payment needs two commits, and each may wait while its writer decides this many lines.
_LINES_BESIDE_PAYMENTS = 50
# How long an import waits for the provider to answer the voids and refunds that it triggered.
_UNDO_WAITS, _UNDO_WAIT_SECONDS = 30, 0.1


Chunk = tuple[list[Line], dict[str, Instant]]
"""Some lines, and by their keys when their money becomes available, where that matters."""


class CheckedFile(NamedTuple):
    """A file that has been read to its end and is fit to import."""

    path: Path
    name: str
    options: ReadOptions
    summary: Summary
    version: tuple[int, int, int]
    account_keys: list[str]
    """The keys of the lines that concern no payment, such as fees and payouts."""
    spooled: Callable[[], Generator[Chunk, None, None]] | None = None
    """Gives its lines as they were read, if they were kept."""


class Outcome(NamedTuple):
    lines: int
    matched: int
    """Lines that this import matched or booked, and that have no case."""
    already_seen: int
    case_count: int
    cases: list[dict[str, Any]]
    """At most `MAX_CASES_LISTED` of the cases."""
    files: list[dict[str, Any]]
    notes: tuple[str, ...]
    """What a person would not expect, such as lines that are booked on another day."""


def in_zones(options: ReadOptions, settings: Settings, provider: str) -> ReadOptions:
    """Return the options with the time zones of the books and of this provider's reports."""
    theirs = settings.providers[provider].report_time_zone
    ours = ZoneInfo(settings.finance.time_zone)
    if settings.providers[provider].fetch:
        # Those times then decide what is booked, so the first reading must check them too.
        options = replace(options, on_available=lambda key, time: None)
    return replace(options, books_zone=ours, file_zone=ZoneInfo(theirs) if theirs else None)


def check_file(
    path: Path,
    protocol: str,
    options: ReadOptions,
    progress: Progress | None = None,
    name: str | None = None,
    lines: LineSource = SettlementFile.lines,
) -> CheckedFile:
    """Read the entire file first, so that a damaged one is refused before any of it is booked."""
    version = file_version(path)
    keys: list[str] = []
    summary = summarize(path, options, progress, lambda line: keys.append(line.key), lines)
    if summary.unbookable:
        line, _, cause = summary.unbookable.removeprefix(f"{path}, line ").partition(": ")
        raise SettlementFileError(path, int(line), cause)
    if summary.protocol != protocol:
        cause = (
            f"it is a report of {summary.protocol.title()}, but the provider is {protocol.title()}"
        )
        raise SettlementFileError(path, None, cause)
    printable = "".join(c if c.isprintable() else "?" for c in name or path.name)
    return CheckedFile(path, printable[:_NAME_LENGTH], options, summary, version, keys)


def _chunks(file: CheckedFile) -> Generator[Chunk, None, None]:
    if file.spooled:
        yield from file.spooled()
        return
    options, available = file.options, dict[str, Instant]()
    if options.on_available:
        options = replace(options, on_available=available.__setitem__)
    lines = iter(read(file.path, options))
    while chunk := list(islice(lines, LINES_PER_COMMAND)):
        if file_version(file.path) != file.version:
            raise SettlementFileError(file.path, None, "it changed while it was being imported")
        yield chunk, dict(available)
        available.clear()


async def _claims(
    poster: LinePoster, file: CheckedFile, stream: str
) -> AsyncGenerator[ClaimLines, None]:
    summary, zone = file.summary, poster.settings.finance.time_zone
    unclosed = {(b.account, b.batch) for b in summary.batch_remainders if not b.has_payout}
    account, available = None, dict[str, Instant]()
    if not summary.has_booking_dates:
        account = await poster.bus.submit(DescribeProviderAccount(provider=poster.provider))

    def imported(line: Line, target: Target | None) -> ImportedLine:
        # Such a line shows only when its payment was made, so its money may have moved later.
        is_open = not line.batch or (line.account, line.batch) in unclosed
        is_undated = line.kind in ABOUT_A_PAYMENT and is_open
        if account and is_undated and account.is_earlier(line):
            line = line._replace(date=None)
        booked_at = end_of_day(line.date, zone) if line.date else poster.clock()
        return ImportedLine(line, max(booked_at, available.get(line.key, 0)), target)

    options = in_zones(file.options, poster.settings, poster.provider)
    chunks = _chunks(file._replace(options=options))
    while chunk := await asyncio.to_thread(next, chunks, None):
        (lines, available), now = chunk, poster.clock()
        # A line that is not available yet can be left out, since it is fetched once it is.
        lines = [line for line in lines if available.get(line.key, 0) <= now]
        found = tuple(map(imported, lines, await poster.targets(lines)))
        size = LINES_PER_COMMAND if poster.is_alone() else _LINES_BESIDE_PAYMENTS
        for start in range(0, len(found), size):
            yield ClaimLines(
                actor=poster.actor,
                provider=poster.provider,
                file_id=stream,
                lines=found[start : start + size],
                has_booking_dates=summary.has_booking_dates,
                other_providers=poster.other_providers,
            )


def _fingerprint(line_id: str) -> int:
    """Shorten a line's id to eight bytes, so that memory hardly grows with the file."""
    return int(line_id[-16:], 16)


@dataclass
class _Import:
    """One run of an import, with what it has found so far."""

    poster: LinePoster
    progress: Callable[[int], None]
    new: "array[int]" = field(default_factory=partial(array, "Q"))
    seen: "array[int]" = field(default_factory=partial(array, "Q"))
    batches: set[str] = field(default_factory=set)
    spans: dict[str, dict[str, Span]] = field(default_factory=dict)
    """By file and currency."""
    without_sums: set[str] = field(default_factory=set)
    raised: set[str] = field(default_factory=set)
    """Cases that posted lines opened. They are reported even if they close during the import."""
    conflicts: set[str] = field(default_factory=set)
    """Other cases that the import may have caused. They are reported only if still open."""
    undoing: set[str] = field(default_factory=set)
    dates: set[Instant] = field(default_factory=set)
    """The effective times of the new lines that have a date."""

    def __post_init__(self) -> None:
        self.poster = replace(self.poster, on_posted=self._note)

    async def take(self, file: CheckedFile) -> None:
        poster, shards, summary = self.poster, self.poster.shards, file.summary
        received = FileReceived(
            provider=poster.provider,
            sha256=summary.sha256,
            name=file.name,
            format=summary.format,
            lines=summary.lines,
            first_day=summary.first_day,
            last_day=summary.last_day,
        )
        others = poster.other_providers
        record = RecordFile(actor=poster.actor, received=received, other_providers=others)
        # This comes first, so that a reversal which `record` does not see will stop the import.
        router = await ClaimRouter.for_import(poster)
        stream = (await poster.bus.submit(record)).id
        self.spans.setdefault(stream, {})
        # Where lines wait until they are available, captures do not settle in order.
        if summary.protocol == "stripe" and not poster.settings.providers[poster.provider].fetch:
            self.without_sums.add(stream)
        claimed = stage(_claims(poster, file, stream), partial(self._claim, router, stream))
        posted = stage(stage(claimed, poster.prefetch_payments), self._post)
        recorded = stage(posted, lambda each: self._record(stream, *each))
        # Other requests wait for the read models, so do not let those fall far behind.
        await drain(stage(every(_COMMANDS_BETWEEN_WAITS, recorded), lambda _: shards.catch_up()))
        await poster.bus.submit(RecordFile(actor=poster.actor, received=received, is_claimed=True))

    async def _claim(
        self, router: ClaimRouter, stream: str, claiming: ClaimLines
    ) -> list[ClaimedLine]:
        poster, lines = self.poster, [imported.line for imported in claiming.lines]
        claims = await router.claim(claiming)
        for claim, imported in zip(claims, claiming.lines, strict=True):
            (self.new if claim.is_new else self.seen).append(_fingerprint(claim.line_id))
            if claim.is_new and imported.line.date:
                self.dates.add(imported.effective_at)
        self.conflicts.update(claim.conflict for claim in claims if claim.conflict)
        batches = {(line.account, line.batch, line.currency) for line in lines if line.batch}
        self.batches.update(batch_id(poster.provider, *batch) for batch in batches)
        if any(line.kind == "payout" and line.batch for line in lines):
            self.without_sums.discard(stream)
        return [claim.to_post for claim in claims if claim.to_post]

    async def _post(self, lines: list[ClaimedLine]) -> tuple[list[ClaimedLine], list[MatchResult]]:
        return lines, await self.poster.submit_to_merchants(lines, may_defer=True)

    async def _record(
        self, stream: str, lines: list[ClaimedLine], results: list[MatchResult]
    ) -> None:
        await self.poster.record(lines, results)
        for currency, asked_at in (result.capture for result in results if result.capture):
            spans = self.spans[stream]
            if currency not in spans:
                spans[currency] = Span(asked_at, asked_at)
            spans[currency].add(asked_at)
        self.progress(len(self.new) + len(self.seen))

    def _note(self, results: list[MatchResult]) -> None:
        for result in results:
            if result.case_id:
                self.raised.update((result.case_id, *result.cases))
            if result.rejection or result.overcharge:
                kind = result.rejection.kind if result.rejection else FEE_MISMATCH
                self.conflicts.add(case_id(HOUSE, kind, result.line_id))
            if result.undoing:
                self.undoing.add(result.undoing)

    async def _await_undos(self) -> None:
        """A void or refund that the provider refuses becomes a case a moment after its line."""
        for _ in range(_UNDO_WAITS):
            for payment_id in sorted(self.undoing):
                is_in_flight, cases = await self.poster.bus.submit(
                    ReadPendingUndos(payment_id=payment_id)
                )
                self.conflicts.update(cases)
                if not is_in_flight:
                    self.undoing.remove(payment_id)
            if not self.undoing:
                return
            await asyncio.sleep(_UNDO_WAIT_SECONDS)

    async def follow_up(self) -> list[str]:
        """Retry waiting lines and look for gaps. Returns the cases opened for overdue items."""
        poster = self.poster
        await poster.finish_claimed()
        await poster.retry_cases()
        await self._await_undos()
        for stream in self.without_sums:
            await report_holes(poster, stream, self.spans[stream])
        earliest = sorted(
            (item for spans in self.spans.values() for item in spans.items()),
            key=lambda item: -item[1].first,
        )
        await check_batches(poster, only=self.batches, spans=dict(earliest))
        await BankMatcher.beside(poster).follow_settlement()
        return await report_overdue(poster)

    async def outcome(self, files: Sequence[CheckedFile], overdue: list[str]) -> Outcome:
        poster = self.poster
        async with poster.shards.house() as connection:
            with_cases = await queries.lines_with_cases(connection, poster.provider)
        suspects = [*self.conflicts, *(case for _, case in with_cases)]
        open_cases = {*await poster.shards.rows(partial(open_among, ids=suspects)), *self.raised}
        case_of = {_fingerprint(line): case for line, case in with_cases if case in open_cases}
        of_new = [case_of[line] for line in self.new if line in case_of]
        of_seen = [case_of[line] for line in self.seen if line in case_of]
        evidence = [*self.batches, *self.spans]
        shown = [
            c["id"] for c in await poster.shards.rows(partial(cases_on_evidence, evidence=evidence))
        ]
        caused = sorted(self.raised | self.conflicts & open_cases)
        ids = list(dict.fromkeys([*of_new, *of_seen, *caused, *shown, *overdue]))
        listed = await poster.shards.rows(partial(cases_by_id, ids=ids[:MAX_CASES_LISTED]))
        listed.sort(key=itemgetter(*ORDER))
        return Outcome(
            lines=len(self.new) + len(self.seen),
            matched=len(self.new) - len(of_new),
            already_seen=len(self.seen),
            case_count=len(ids),
            cases=[case_document(row, poster.clock()) for row in listed],
            files=[_file_document(poster, file) for file in files],
            notes=await _notes(poster, files, len(self.new) + len(self.seen), self.dates),
        )


async def _notes(
    poster: LinePoster, files: Sequence[CheckedFile], taken: int, dates: Iterable[Instant]
) -> tuple[str, ...]:
    notes = await poster.shards.late_entry_notes(dates)
    if left := sum(file.summary.lines for file in files) - taken:
        notes += (f"Lines that are not available yet, and are fetched once they are: {left:,}.",)
    return notes


def _file_document(poster: LinePoster, file: CheckedFile) -> dict[str, Any]:
    return {
        "id": file_id(poster.provider, file.summary.sha256),
        "name": file.name,
        "sha256": file.summary.sha256,
        "format": file.summary.format,
        "lines": file.summary.lines,
    }


async def _refuse_others_files(poster: LinePoster, files: Sequence[CheckedFile]) -> None:
    for file in files:
        with closing(_chunks(file)) as chunks:
            lines = map(itemgetter(0), chunks)
            cause = await wrong_provider_reason(poster, file.summary, lines, file.account_keys)
        if cause:
            raise SettlementFileError(file.path, None, cause)


async def import_files(
    poster: LinePoster, files: Sequence[CheckedFile], progress: Progress = lambda done, total: None
) -> Outcome:
    total = sum(file.summary.lines for file in files)
    job = _Import(poster, lambda done: progress(done, total))
    await _refuse_others_files(poster, files)
    # A wrong line that an interrupted import left must be a case before a file can correct it.
    await job.poster.post_claimed(may_defer=True)
    for file in files:
        await job.take(file)
    return await job.outcome(files, await job.follow_up())


async def preview_files(
    poster: LinePoster, files: Sequence[CheckedFile], progress: Progress = lambda done, total: None
) -> dict[str, Any]:
    """What importing them would book, and which of their lines would be cases."""
    total, run = sum(file.summary.lines for file in files), DryRun(poster)
    await _refuse_others_files(poster, files)
    router = await ClaimRouter.for_dry_run(poster)
    for file in files:
        async for claiming in _claims(poster, file, ""):
            await run.take(router, claiming)
            progress(run.lines, total)
    await run.post()
    shown = ("kind", "summary", "payment_id", "amount", "currency")
    remainders = (each for file in files for each in file.summary.batch_remainders)
    return {
        "dry_run": True,
        "lines": run.lines,
        "matched": run.new - run.with_cases,
        "already_seen": run.lines - run.new,
        "case_count": run.totals.case_count,
        "cases": [{name: getattr(case, name) for name in shown} for case in run.totals.cases],
        "postings": run.totals.postings(),
        "batch_remainders": [asdict(each) for each in remainders if each.has_payout],
        "files": [_file_document(poster, file) for file in files],
        "notes": await _notes(poster, files, run.lines, run.totals.dates),
    }
