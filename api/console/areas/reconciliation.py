"""Settlement files, and closing the books."""

from functools import partial
from typing import Any

from fastapi import Response
from starlette.datastructures import UploadFile

from api.console import uploads
from api.console.areas.payouts import signatory
from api.console.downloads import report_file
from api.console.request import HOME, ConsoleRequest
from api.console.routing import Area, Done, Preview, View
from api.http.downloads import report_slot
from api.http.routes.settlement import MAX_UPLOAD_BYTES
from domain.bank.cash_book import THE_BANK
from domain.core.ids import HOUSE
from domain.core.money import format_money
from domain.core.refusals import RefusalError, conflict, invalid, not_found
from domain.ledger.entries import Posting
from domain.operations.consequences import Booking, Consequences
from domain.operations.wording import case_title
from domain.settlement.files import ReversalProposed
from finance import closing
from finance.auto_close import next_close
from finance.checklist import checklist
from finance.reports.calendar import ONE_DAY, Period, parse_period
from operations.waiting_work import switched_on, waiting_work
from projections import cases, settlement_queries
from reconciliation.bank.summaries import account_summaries
from reconciliation.fetching.queue import progress
from reconciliation.importing.reversal import Reversal
from reconciliation.readers.options import DateOrder, DecimalMark, ReadOptions
from service import finance
from service.workers.settlement import bank_matcher, line_poster_for, reversal_of

area = Area("reconciliation")

_ENCODINGS = {ReadOptions.encoding: "UTF-8", "cp1252": "Windows-1252", "utf-16": "UTF-16"}
_UPLOADS_SHOWN = 5
_CLOSES_SHOWN = 62
_NAME_LENGTH = 200
_MOST_LINES_PREVIEWED = 20_000
_MOST_BYTES_PREVIEWED = 2 * 1024**2
_CASES_PREVIEWED = 5


@area.page("/reconciliation")
async def files_page(request: ConsoleRequest) -> View:
    async with request.service.reads.fresh() as connection:
        page = await settlement_queries.files(connection, request.page(), provider=None)
        watched = [each for each in switched_on(request.service.settings) if each[0] == "fetch"]
        fetched = await progress(connection, [name for _, name in watched if name])
        failing = {each.provider: each for each in await waiting_work(connection, watched)}
    context = {
        "fetched": fetched,
        "failing": failing,
        "page": page,
        "uploads": await uploads.recent(request.service, _UPLOADS_SHOWN),
        "providers": list(request.service.providers),
        "bank_accounts": await account_summaries(bank_matcher(request.service)),
        "encodings": _ENCODINGS,
        "most_bytes": MAX_UPLOAD_BYTES,
        "preview_bytes": _MOST_BYTES_PREVIEWED,
    }
    return View("files", context)


@area.action(
    "/reconciliation/uploads",
    "file.upload",
    "Upload a settlement file",
    role="finance",
    audited_fields=("provider", "file", "dry_run"),
    takes_file=True,
    previews=True,
)
async def upload(request: ConsoleRequest) -> Done | Preview:
    file, service = request.form.get("file"), request.service
    dry_run = request.choice("dry_run", ("no", "yes"), "no") == "yes"
    if request.is_preview and dry_run:
        return Preview(Consequences(("The next page shows what importing it would book.",)))
    size = (file.size or 0) if isinstance(file, UploadFile) else None
    if request.is_preview and (size is None or size > _MOST_BYTES_PREVIEWED):
        too_large = "This file is too large to try here. Choose Dry run to see its entries first."
        return Preview(Consequences(), no_entry=too_large)
    if not isinstance(file, UploadFile) or not file.size:
        raise invalid("invalid_request", "Choose a file that is not empty.", "file")
    name = request.line("file")[:_NAME_LENGTH] or "upload"
    options = ReadOptions(
        request.choice("encoding", _ENCODINGS, ReadOptions.encoding),
        request.choice("decimal_mark", list(DecimalMark)) if request.line("decimal_mark") else None,
        request.choice("date_order", list(DateOrder)) if request.line("date_order") else None,
    )
    provider, actor = request.line("provider"), request.me.actor
    is_banks = provider == THE_BANK and service.settings.bank_accounts
    importer = (
        bank_matcher(service, actor) if is_banks else line_poster_for(service, provider, actor)
    )
    if request.is_preview:
        return Preview(
            _of_import(await uploads.preview(service, importer, file.file, name, options))
        )
    upload_id = await uploads.start(service, importer, file.file, name, options, dry_run)
    return Done("", f"{HOME}/reconciliation/uploads/{upload_id}")


def _booking(kind: str, outcome: dict[str, Any]) -> Consequences:
    postings = tuple(Posting(**each) for each in outcome["postings"])
    return Consequences(tuple(outcome["notes"]), (Booking(kind, postings),) if postings else ())


def _of_import(tried: dict[str, Any]) -> Consequences:
    counts = (
        f"Lines: {tried['lines']:,}. Matched or booked: {tried['matched']:,}. "
        f"Imported before: {tried['already_seen']:,}. Cases to open: {tried['case_count']:,}."
    )
    listed = (
        f"{case_title(case['kind'])}: {case['summary']}"
        for case in tried["cases"][:_CASES_PREVIEWED]
    )
    remainders = (
        f"Provider payout {each['batch']} differs from its lines by "
        f"{format_money(each['remainder'], each['currency'])}."
        for each in tried["batch_remainders"][:_CASES_PREVIEWED]
        if each["remainder"]
    )
    kind = "bank_entry" if "entries" in tried else "settlement"
    return Consequences((counts, *listed, *remainders)).then(_booking(kind, tried))


@area.page("/reconciliation/uploads/{upload_id}")
async def upload_page(request: ConsoleRequest) -> View:
    for row in await uploads.recent(request.service, 1, request.params["upload_id"]):
        is_imported = row["stage"] == "done" and not row["outcome"].get("dry_run")
        ids = row["outcome"]["cases"] if is_imported else []
        found = await request.everywhere(partial(cases.cases_by_id, ids=ids)) if ids else []
        shown = [cases.case_document(each, request.service.clock()) for each in found]
        running = row["stage"] in uploads.RUNNING
        return View("upload", {"upload": row, "running": running, "cases": shown})
    raise not_found("upload")


async def _reversal(request: ConsoleRequest) -> Reversal:
    return await reversal_of(request.service, request.params["file_id"], request.me.actor)


@area.page("/reconciliation/files/{file_id}")
async def file_page(request: ConsoleRequest) -> View:
    reversal = await _reversal(request)
    size = await reversal.size()
    is_previewed = size.lines <= _MOST_LINES_PREVIEWED and not reversal.file.reversal
    file = await (reversal.preview() if is_previewed else reversal.document())
    return View("file", {"file": file, "size": size})


def _of_reversal(file: dict[str, Any]) -> Consequences:
    counts = f"Lines reversed: {file['lines_reversed']:,}. Cases closed: {file['cases_ended']:,}."
    return Consequences((counts,)).then(_booking("import_reversal", file))


async def _preview_reversal(reversal: Reversal) -> Preview:
    if (await reversal.size()).lines > _MOST_LINES_PREVIEWED:
        listing = "Too many to list here. `counterfoil settlement reverse --dry-run` shows them."
        follows = Consequences(needs_approval=await reversal.needs_approval())
        return Preview(follows, no_entry=listing)
    file = await reversal.preview()
    return Preview(_of_reversal(file)._replace(needs_approval=file["needs_approval"]))


@area.action(
    "/reconciliation/files/{file_id}/reverse",
    "file.reverse",
    "Reverse an import",
    role="finance",
    previews=True,
)
async def reverse(request: ConsoleRequest) -> Done | Preview:
    reversal = await _reversal(request)
    if request.is_preview:
        return await _preview_reversal(reversal)
    file = await reversal.propose(by=request.me.actor, why=request.line("why"))
    if file["proposal"]:
        return Done("Proposed. Nothing is booked until somebody else approves it.")
    return Done.saying("The import is reversed.", _of_reversal(file))


@area.action(
    "/reconciliation/files/{file_id}/approve",
    "file.approve_reversal",
    "Approve the reversal of an import",
    role="finance",
    previews=True,
)
async def approve_reversal(request: ConsoleRequest) -> Done | Preview:
    reversal = await _reversal(request)
    if request.is_preview:
        await request.require_second_approver(request.params["file_id"], ReversalProposed)
        return (await _preview_reversal(reversal)).for_approver()
    file = await reversal.approve(by=request.me.actor)
    return Done.saying("The import is reversed.", _of_reversal(file))


@area.action(
    "/reconciliation/files/{file_id}/reject",
    "file.reject_reversal",
    "Reject the reversal of an import",
    role="finance",
)
async def reject_reversal(request: ConsoleRequest) -> Done:
    await (await _reversal(request)).reject(by=request.me.actor, why=request.line("why"))
    return Done("The reversal is rejected, and the import stays booked.")


@area.page("/close")
async def close_page(request: ConsoleRequest) -> View:
    async with finance.snapshot_of(request.service) as snapshot:
        calendar = snapshot.calendar
        today = calendar.day_of(snapshot.now)
        period = parse_period(request.line("period") or str(today - ONE_DAY), "period")
        closed = closing.close_covering(calendar, period)
        blocked = None if closed else await closing.blocking(snapshot, period)
        found = None if closed else await checklist(snapshot, period)
        upcoming = await next_close(snapshot) if snapshot.settings.finance.auto_close else None
    context = {
        "upcoming": upcoming,
        "checklist": found,
        "period": period,
        "closed": closed,
        "blocked": blocked,
        "usual": {
            "Yesterday": str(today - ONE_DAY),
            "Last month": f"{today.replace(day=1) - ONE_DAY:%Y-%m}",
        },
        "has_ended": period.last_day < today,
        "closes": calendar.closes[::-1][:_CLOSES_SHOWN],
        "section": "close",
    }
    return View("close", context)


def _held_open(period: Period, count: int) -> RefusalError:
    left = "Unknown outcomes, cases, imports and transfers left"
    detail = f"{period.name} cannot be closed. {left}: {count:,}."
    return conflict("close_blocked", detail)


async def _preview_close(request: ConsoleRequest, period: Period) -> Preview:
    async with finance.snapshot_of(request.service) as snapshot:
        plan = await closing.plan_close(snapshot, period, request.me.actor, request.me.actor)
        if not isinstance(plan, closing.Closing):
            return Preview(closing.close_consequences(snapshot.calendar, plan))
    if plan.closed:
        raise conflict("closed_already", f"{period.name} is closed already.")
    raise _held_open(period, plan.blocker_count)


@area.action("/close/{period}", "period.close", "Close a period", role="finance", previews=True)
async def close(request: ConsoleRequest) -> Done | Preview:
    period = parse_period(request.params["period"], "period")
    async with report_slot(HOUSE):
        if request.is_preview:
            return await _preview_close(request, period)
        closed, _, count = await finance.close(request.service, signatory(request), period)
    if not closed:
        raise _held_open(period, count)
    return Done(f"{period.name} and every day before it are closed. Its trial balance is frozen.")


@area.page("/close/{period}/trial-balance")
async def download_frozen(request: ConsoleRequest) -> Response:
    period = parse_period(request.params["period"], "period")
    make = partial(closing.frozen_trial_balance, period=period)
    return await report_file(request, make, "trial-balance", period.name)
