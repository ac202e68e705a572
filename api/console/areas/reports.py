"""Every report in the list, on a page and as a file."""

from collections.abc import Mapping
from datetime import date
from typing import Any, NamedTuple, get_args

from fastapi import Response

from api.console.downloads import download
from api.console.merchant_search import merchants_named
from api.console.request import ConsoleRequest
from api.console.routing import Area, View
from api.http.downloads import report_slot
from domain.core.ids import HOUSE
from domain.core.refusals import RefusalError, not_found
from domain.payouts.payout import Stage
from finance.reports import erp
from finance.reports.calendar import Calendar
from finance.reports.catalog import REPORTS, ReportType, Selection
from finance.reports.report import Row
from finance.reports.snapshot import LedgerSnapshot
from projections import periods
from projections.paging import PageRequest
from service import finance

area = Area("reports")

ROWS_SHOWN = 200
_MOST_MERCHANTS_LISTED = 500
_FIELDS = {
    "merchant_id": "merchant_id",
    "first": "from",
    "last": "to",
    "period": "period",
    "stage": "stage",
    "currency": "currency",
}
"""The form's field for each parameter."""


class ImportFiles(NamedTuple):
    """The files that take the chosen days to one accounting system, or why there are none."""

    form: str
    layout: erp.ImportLayout
    files: list[list[erp.DayJournal]]
    refusal: str | None = None


async def _today(request: ConsoleRequest) -> date:
    service = request.service
    async with service.reads.fresh() as connection:
        calendar = Calendar(await periods.closes(connection), service.settings.finance.time_zone)
    return calendar.day_of(service.clock())


def _report_type(request: ConsoleRequest) -> ReportType:
    if report := REPORTS.get(request.params["name"]):
        return report
    raise not_found("report")


def _given(request: ConsoleRequest, report: ReportType) -> dict[str, str]:
    return {field: request.line(field) for name, field in _FIELDS.items() if name in report.takes}


def _selection(request: ConsoleRequest, given: Mapping[str, str]) -> Selection:
    if given.get("stage"):
        request.choice("stage", get_args(Stage))
    asked: dict[str, Any] = {name: given.get(field) or None for name, field in _FIELDS.items()}
    return Selection(**asked)


async def _merchants(request: ConsoleRequest) -> list[tuple[str, str]] | None:
    """Every merchant's id and name, unless there are too many to choose from a list."""
    rows, more = await merchants_named(request.service, "", PageRequest(_MOST_MERCHANTS_LISTED))
    found = [(row["id"], row["name"]) for row in rows]
    return None if more else sorted(found, key=lambda each: each[1].casefold())


async def _import_files(snapshot: LedgerSnapshot, selection: Selection) -> list[ImportFiles]:
    journals = await erp.day_journals(snapshot, selection.span, selection.currency_code)
    found = []
    for form, layout in erp.IMPORT_LAYOUTS.items():
        try:
            await layout.accounts(snapshot, journals)
            found.append(ImportFiles(form, layout, list(layout.files(journals))))
        except RefusalError as refusal:
            found.append(ImportFiles(form, layout, [], refusal.detail))
    return found


async def _preview(
    request: ConsoleRequest, report: ReportType, selection: Selection
) -> dict[str, Any]:
    async with report_slot(HOUSE), finance.snapshot_of(request.service) as snapshot:
        made, rows = await report.make(snapshot, selection), list[Row]()
        while len(rows) <= ROWS_SHOWN and (row := await anext(made.rows, None)):
            rows.append(row)
        is_summary = report.layout is erp.JOURNAL_SUMMARY
        imports = await _import_files(snapshot, selection) if is_summary else []
    return {"rows": rows[:ROWS_SHOWN], "more": len(rows) > ROWS_SHOWN, "imports": imports}


@area.page("/reports")
async def reports_page(request: ConsoleRequest) -> View:
    return View("reports", {"reports": REPORTS})


@area.page("/reports/{name}")
async def report_page(request: ConsoleRequest) -> View:
    report = _report_type(request)
    given = _given(request, report)
    if "from" in given and not {"from", "to"} & request.http.query_params.keys():
        day = await _today(request)
        given |= {"from": str(day.replace(day=1)), "to": str(day)}
    made, refusal = None, None
    if given.get("merchant_id") or not report.needs_merchant:
        try:
            made = await _preview(request, report, _selection(request, given))
        except RefusalError as error:
            refusal = error.detail
    context = {
        "report": report,
        "given": given,
        "made": made,
        "refusal": refusal,
        "stages": get_args(Stage),
        "merchants": await _merchants(request) if "merchant_id" in given else None,
        "time_zone": request.service.settings.finance.time_zone,
    }
    return View("report", context)


@area.page("/reports/{name}/download")
async def download_report(request: ConsoleRequest) -> Response:
    report = _report_type(request)
    form = request.choice("format", ("csv", "xlsx", *report.exports), "csv")
    given = _given(request, report)
    write = report.writer(_selection(request, given), form)
    system = form if form in erp.IMPORT_LAYOUTS else None
    # The name is used only once the report is made, and so only with values that it has accepted.
    return await download(request, write, form, report.slug, system, *given.values())
