"""Getting payouts to the bank: batches, their approval, their files and the bank's answers."""

import re
from functools import partial
from typing import get_args

from fastapi import Response

from api.console import browser
from api.console.downloads import attachment
from api.console.request import PAGE_SIZE, ConsoleRequest
from api.console.routing import Area, Done, Preview, View
from domain.core.money import format_money
from domain.core.refusals import conflict, invalid, not_found
from domain.ledger.payout_rules import Outcome
from domain.operations.approvals import ACCOUNT
from domain.operations.consequences import Consequences
from domain.operations.wording import counted, reason_text
from domain.payouts.batches import BatchDrafted, PayoutBatch, batch_id
from domain.payouts.commands import ReportedOutcome
from domain.payouts.payout import NewOutcome, Reason
from domain.payouts.proposals import OutcomeProposed
from finance.payouts import cover
from finance.payouts.exporting import Signatory
from finance.payouts.outcomes import Marks
from projections import pay_runs, payout_queries
from service import finance

area = Area("payouts")

_OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
_NEW_OUTCOMES: tuple[NewOutcome, ...] = get_args(NewOutcome)
_REASONS: tuple[Reason, ...] = get_args(Reason)
_MARK_FIELDS = ("payout", "outcome", "instead_of", "reason", "date")
_RUNS_SHOWN = 7
_HELD_UNTIL = {
    "payouts_suspended": "a suspension is lifted",
    "bank_details_flagged": "flagged bank details are put right",
}
NO_ENTRY_YET = "None yet. Each payout is booked when you record the bank's outcome."


def signatory(request: ConsoleRequest) -> Signatory:
    """Use the account's name, so that nobody can approve their own work under another."""
    return Signatory(request.me.actor, request.me.actor)


def _number(request: ConsoleRequest) -> int:
    if found := re.fullmatch("batch-([0-9]{1,9})", request.params["batch"]):
        return int(found[1])
    raise not_found("batch")


@area.page("/payouts")
async def payouts_page(request: ConsoleRequest) -> View:
    payout_service = finance.payout_service_of(request.service)
    waiting = await payout_service.waiting(("", ""), PAGE_SIZE + 1)
    proposals = await finance.payout_outcomes(request.service).open_proposals()
    async with request.service.reads.fresh() as connection:
        page = await payout_queries.batches(connection, request.page())
        runs = await pay_runs.pay_runs(connection, request.page("runs", _RUNS_SHOWN))
    rows = [
        row | payout_queries.batch_document(payout_queries.batch_from(row)) for row in page.rows
    ]
    context = {
        "runs": runs,
        "waiting": waiting[:PAGE_SIZE],
        "proposals": list(map(payout_queries.proposal_document, proposals)),
        "more": len(waiting) > PAGE_SIZE,
        "page": page._replace(rows=rows),
        "statuses": await payout_service.statuses(list(map(payout_queries.batch_from, page.rows))),
        "names": await request.merchant_names(row["id"] for row in waiting),
    }
    return View("payouts", context)


@area.page("/payouts/{batch}")
async def batch_page(request: ConsoleRequest) -> View:
    batch = await finance.payout_service_of(request.service).review(_number(request))
    rows = await request.everywhere(partial(payout_queries.in_batch, batch=batch["number"]))
    by_id, filed = {row["id"]: row for row in rows}, [line["payout_id"] for line in batch["lines"]]
    withheld = [by_id[each] for each in sorted(by_id.keys() - filed)]
    context = {
        "batch": batch,
        "payouts": by_id,
        "withheld": withheld,
        "short": cover.warnings([batch]),
    }
    return View("batch", context | {"names": await request.merchant_names([*by_id, *filed])})


@area.page("/payouts/proposals/{proposal_id}")
async def proposal_page(request: ConsoleRequest) -> View:
    marks = await finance.payout_outcomes(request.service).review(request.params["proposal_id"])
    if marks.proposal is None:
        raise not_found("proposal")
    names = await request.merchant_names(each.payout.id for each in marks.planned)
    marking = marks.proposal.proposed.marking
    return View("outcome", {"marking": marking, "marks": marks.document(), "names": names})


def _describe(batch: PayoutBatch) -> str:
    step = "needs a second approver" if batch.needs_approval else "is ready to export"
    if batch.bank_shortfall:
        missing = format_money(batch.bank_shortfall, batch.currency)
        step = f"needs a second approver, as the bank balance is {missing} short"
    return (
        f"Payout batch {batch.number}, of {format_money(batch.total, batch.currency)} in "
        f"{counted_payouts(len(batch.lines))}, {step}."
    )


def counted_payouts(number: int) -> str:
    return counted(number, "payout")


@area.action(
    "/payouts/gather", "payouts.gather", "Make payout batches", role="finance", previews=True
)
async def gather(request: ConsoleRequest) -> Done | Preview:
    payout_service, maker = finance.payout_service_of(request.service), signatory(request)
    if request.is_preview:
        made = await payout_service.preview_gather(maker)
    else:
        made = [batch async for batch in payout_service.gather(maker)]
    if not made:
        raise conflict("nothing_to_batch", "No payout is ready for a batch.")
    held = (await payout_service.holds()).items()
    follows = Consequences(tuple(_describe(batch) for batch in made if batch.lines)).noting(
        *(f"Left out, as {reason_text(why)}: {counted_payouts(count)}." for why, count in held)
    )
    if not request.is_preview:
        return Done.saying("Done.", follows)
    waits = any(batch.needs_approval or batch.bank_shortfall for batch in made)
    return Preview(follows, "Needed before export." if waits else None, NO_ENTRY_YET)


async def _preview_batch(request: ConsoleRequest, then: str) -> Preview:
    """Approving and exporting both withhold the payouts that may no longer be paid."""
    batch = await finance.payout_service_of(request.service).review(_number(request))
    held = [x["payout_id"] for x in batch["lines"] if x["held_for"] and not x["waits"]]
    paid = [line["amount"] for line in batch["lines"] if not line["held_for"]]
    withholding = await finance.payout_outcomes(request.service).mark(
        signatory(request), held, ReportedOutcome("failed", "withheld"), dry_run=True
    )
    total = format_money(sum(paid), batch["currency"])
    follows = withholding.consequences().noting(f"{then} {total}, in {counted_payouts(len(paid))}.")
    if held:
        follows = follows.noting(
            f"Withheld, and available to merchants again: {counted_payouts(len(held))}."
        )
    for why, until in _HELD_UNTIL.items():
        if waiting := sum(line["held_for"] == why for line in batch["lines"]):
            follows = follows.noting(f"Held until {until}: {counted_payouts(waiting)}.")
    if account := batch["file"]["bank_account"]:
        follows = follows.noting(f"It is paid from {account}, as {batch['file']['format']}.")
    follows = follows.noting(*cover.warnings([batch]))
    approver = batch["approved_by"] and f"Approved by {batch['approved_by'].removeprefix(ACCOUNT)}."
    return Preview(follows, approver, NO_ENTRY_YET)


@area.action(
    "/payouts/{batch}/approve",
    "payouts.approve",
    "Approve a payout batch",
    role="finance",
    previews=True,
)
async def approve(request: ConsoleRequest) -> Done | Preview:
    payout_service, number = finance.payout_service_of(request.service), _number(request)
    if request.is_preview:
        await payout_service.refuse_own_details(request.me.actor, number)
        await request.require_second_approver(batch_id(number), BatchDrafted)
        return (await _preview_batch(request, "It can then be exported, to pay")).for_approver()
    batch = await payout_service.approve(signatory(request), number)
    withheld = f" Withheld: {len(batch['withheld']):,}." if batch["withheld"] else ""
    return Done(f"Approved.{withheld}{' Its file can go to the bank.' if batch['payouts'] else ''}")


@area.action(
    "/payouts/{batch}/export",
    "payouts.export",
    "Export a payout batch",
    role="finance",
    previews=True,
)
async def export(request: ConsoleRequest) -> Response | Preview:
    payout_service, number = finance.payout_service_of(request.service), _number(request)
    before = await payout_service.batch(number)
    if before.stage == "exported" and not request.line("again"):
        # Somebody exported the batch after this page loaded. The bank must get the file only once.
        raise conflict("exported_meanwhile", "This batch has been exported since you opened it.")
    if request.is_preview:
        return await _preview_batch(request, "The file tells the bank to pay")
    file, _ = await payout_service.export(signatory(request), number)
    response = attachment(Response(file.text, media_type=file.media_type), file.name)
    withheld = len(before.lines) - len(file.batch.lines)
    message = f"{file.name} pays {format_money(file.batch.total, file.batch.currency)}."
    message += (
        f" Withheld: {counted_payouts(withheld)}." * bool(withheld) + " Send it to the bank once."
    )
    browser.set_flash(request.http, response, request.secret, message)
    return response


@area.action(
    "/payouts/{batch}/mark",
    "payouts.mark",
    "Record the bank's outcome",
    role="finance",
    audited_fields=_MARK_FIELDS,
    previews=True,
)
async def mark(request: ConsoleRequest) -> Done | Preview:
    marking, marks = await _mark(request, dry_run=request.is_preview)
    if marks.proposal:
        page = f"/console/payouts/proposals/{marks.proposal.id}"
        return Done("Proposed. It is booked only once somebody else approves it.", page)
    if not (any(each.entries for each in marks.planned) if request.is_preview else marks.marked):
        refused = (refusal.detail for refusal in marks.refused.values())
        raise conflict(
            "nothing_marked", next(refused, "That would change no payout of this batch.")
        )
    follows = _of_marks(marking, marks)
    if request.is_preview:
        return Preview(follows)
    return Done.saying("Booked.", follows, f"/console/payouts/batch-{_number(request)}")


@area.action(
    "/payouts/proposals/{proposal_id}/approve",
    "payouts.approve_outcome",
    "Approve a payout outcome",
    role="finance",
    previews=True,
)
async def approve_outcome(request: ConsoleRequest) -> Done | Preview:
    outcomes, proposal_id = finance.payout_outcomes(request.service), request.params["proposal_id"]
    marks = await (
        outcomes.review(proposal_id)
        if request.is_preview
        else outcomes.approve(signatory(request), proposal_id)
    )
    if marks.proposal is None:
        raise not_found("proposal")
    follows = _of_marks(marks.proposal.proposed.marking, marks)
    if request.is_preview:
        if marks.proposal.status == "awaiting_approval":
            await request.require_second_approver(proposal_id, OutcomeProposed)
        return Preview(follows).for_approver()
    return Done.saying("Booked.", follows, "/console/payouts")


@area.action(
    "/payouts/proposals/{proposal_id}/reject",
    "payouts.reject_outcome",
    "Reject a payout outcome",
    role="finance",
)
async def reject_outcome(request: ConsoleRequest) -> Done:
    await finance.payout_outcomes(request.service).reject(
        signatory(request), request.params["proposal_id"]
    )
    return Done("Rejected. Nothing was booked.", "/console/payouts")


async def _mark(request: ConsoleRequest, *, dry_run: bool) -> tuple[ReportedOutcome, Marks]:
    outcomes, number = finance.payout_outcomes(request.service), _number(request)
    marking = await finance.marking(
        request.service,
        request.choice("outcome", _NEW_OUTCOMES),
        request.choice("reason", _REASONS) if request.line("reason") else None,
        request.line("date") or None,
        request.choice("instead_of", _OUTCOMES) if request.line("instead_of") else None,
    )
    if not (chosen := request.line("payout")):
        raise invalid("invalid_request", "payout: choose one payout, or all of them", "payout")
    ids = await outcomes.of_batch(number, marking) if chosen == "all" else [chosen]
    return marking, await outcomes.mark(signatory(request), ids, marking, dry_run=dry_run)


def _of_marks(marking: ReportedOutcome, marks: Marks) -> Consequences:
    changed = sum(bool(each.entries) for each in marks.planned)
    usual = "not known yet" if marking.outcome == "pending" else marking.outcome
    outcome = "withheld" if marking.reason == "withheld" else usual
    follows = Consequences((f"The outcome of {counted_payouts(changed)}: {outcome}.",)).then(
        marks.consequences()
    )
    if marking.outcome in ("failed", "returned"):
        follows = follows.noting("The money can be paid out again.")
    for refusal in list(marks.refused.values())[:1]:
        follows = follows.noting(
            f"Left unchanged: {counted_payouts(len(marks.refused))}. {refusal.detail}"
        )
    return follows
