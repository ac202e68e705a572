"""Getting payouts to the bank: batches, their approval, their files and the bank's answers."""

import re
from functools import partial
from typing import get_args

from fastapi import Response

from api import finance
from api.console.downloads import attachment, csv_report
from api.console.routing import Area, Done, View
from api.console.visit import PAGE_SIZE, Visit
from domain.payouts.payout import Outcome, Reason
from domain.refusals import conflict, not_found
from projections import payouts
from reconciliation.payouts import Clerk, marks_document
from reconciliation.reports.payouts import payouts as payout_report

area = Area("payouts")

_OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
_REASONS: tuple[Reason, ...] = get_args(Reason)


def clerk(visit: Visit) -> Clerk:
    """The name is the account's, so nobody can approve their own work under another."""
    return Clerk(visit.me.actor, visit.me.actor)


def _number(visit: Visit) -> int:
    if found := re.fullmatch("batch-([0-9]{1,9})", visit.params["batch"]):
        return int(found[1])
    raise not_found("batch")


@area.page("/payouts")
async def payouts_page(visit: Visit) -> View:
    waiting = await visit.everywhere(partial(payouts.waiting, after=("", ""), limit=PAGE_SIZE + 1))
    async with visit.service.reads.fresh() as connection:
        page = await payouts.batches(connection, visit.page())
    rows = [row | payouts.batch_document(payouts.batch_from(row)) for row in page.rows]
    context = {
        "waiting": waiting[:PAGE_SIZE],
        "more": len(waiting) > PAGE_SIZE,
        "page": page._replace(rows=rows),
        "names": await visit.merchant_names(row["id"] for row in waiting),
    }
    return View("payouts", context)


@area.page("/payouts/report")
async def download_report(visit: Visit) -> Response:
    return await csv_report(visit, partial(payout_report, book=None, stage=None), "payouts")


@area.page("/payouts/{batch}")
async def batch_page(visit: Visit) -> View:
    batch = await finance.payout_office(visit.service).review(_number(visit))
    ids = [line["payout_id"] for line in batch["lines"]]
    rows = await visit.everywhere(partial(payouts.payouts_by_id, ids=ids))
    context = {"batch": batch, "payouts": {row["id"]: row for row in rows}}
    return View("batch", context | {"names": await visit.merchant_names(ids)})


@area.action("/payouts/gather", "payouts.gather", "Batch payouts", role="finance")
async def gather(visit: Visit) -> Done:
    made = [batch async for batch in finance.payout_office(visit.service).gather(clerk(visit))]
    if not made:
        raise conflict("nothing_to_batch", "No payout is ready for a batch.")
    return Done("One batch was made." if len(made) == 1 else f"{len(made):,} batches were made.")


@area.action("/payouts/{batch}/approve", "payouts.approve", "Approve a batch", role="finance")
async def approve(visit: Visit) -> Done:
    await finance.payout_office(visit.service).approve(clerk(visit), _number(visit))
    return Done("Approved. Its file can go to the bank.")


@area.action("/payouts/{batch}/export", "payouts.export", "Export a batch", role="finance")
async def export(visit: Visit) -> Response:
    office, number = finance.payout_office(visit.service), _number(visit)
    if (await office.batch(number)).stage == "exported" and not visit.line("again"):
        # The page was drawn before somebody else exported it, and the bank must get it once.
        raise conflict("exported_meanwhile", "This batch has been exported since you opened it.")
    file, _ = await office.export(clerk(visit), number)
    return attachment(Response(file.text, media_type="text/csv"), file.name)


@area.action(
    "/payouts/{batch}/mark",
    "payouts.mark",
    "Book the bank's answer",
    role="finance",
    kept=("payout", "outcome", "reason", "date"),
)
async def mark(visit: Visit) -> Done:
    office, outcome = finance.payout_office(visit.service), visit.choice("outcome", _OUTCOMES)
    reason = visit.choice("reason", _REASONS) if visit.line("reason") else None
    marking = await finance.marking(visit.service, outcome, reason, visit.line("date") or None)
    one = visit.line("payout")
    ids = [one] if one else await office.unanswered(_number(visit))
    marks = marks_document(await office.mark(clerk(visit), ids, marking))
    if not marks["marked"]:
        refused = marks["refused"][0]["detail"] if ids else "Every payout has its outcome."
        raise conflict("nothing_marked", refused)
    rest = f" Refused: {len(marks['refused']):,}." if marks["refused"] else ""
    return Done(f"Marked {outcome}: {len(marks['marked']):,}.{rest}")
