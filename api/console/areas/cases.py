"""Pages and actions for reviewing and resolving cases."""

from collections import Counter
from hashlib import sha256
from typing import Any, Literal

from api.console.areas.payments import find_payments
from api.console.case_comparison import comparison_for
from api.console.request import HOME, ConsoleRequest
from api.console.routing import Area, Done, Preview, View
from domain.core.refusals import conflict, invalid
from domain.ledger.chart import adjustable_account, other_system
from domain.operations.cases import Resolution
from domain.settlement.cases import (
    PROPOSAL_CHANGED,
    ApproveResolution,
    AssignCase,
    NoteCase,
    ReadCase,
    RejectResolution,
)
from domain.transfers.splits import Split
from projections.paging import PageRequest
from reconciliation.importing.case_service import CaseAction, CaseService
from service.operations import read_health
from service.workers.settlement import case_service

area = Area("cases")

_STATES = {"open": True, "closed": False, "all": None}


def _worker(request: ConsoleRequest) -> CaseService:
    return case_service(request.service, request.me.actor)


def _signed(request: ConsoleRequest) -> dict[str, Any]:
    """Use the account's name, so that nobody can approve their own proposal under another."""
    return {"case_id": request.params["case_id"], "by": request.me.actor}


def _fingerprint(case: dict[str, Any]) -> str:
    return sha256(repr(case["proposal"]).encode()).hexdigest()


@area.page("/cases")
async def cases_page(request: ConsoleRequest) -> View:
    state, kind = request.choice("status", _STATES, "open"), request.line("kind")
    page = await _worker(request).page(request.page(), is_open=_STATES[state], kind=kind or None)
    kinds: Counter[str] = Counter()
    for work in (await read_health(request.service)).work:
        kinds.update({name: pile.size for name, pile in work.cases.items()})
    return View("cases", {"page": page, "state": state, "kind": kind, "kinds": kinds})


@area.page("/cases/{case_id}")
async def case_page(request: ConsoleRequest) -> View:
    case = await _worker(request).show(request.params["case_id"])
    context = {
        "case": case,
        "comparison": await comparison_for(request.service, case),
        "fingerprint": _fingerprint(case),
        "endings": {each["action"]: each for each in case["endings"]},
    }
    return View("case", context)


async def _take(request: ConsoleRequest, action: CaseAction) -> Done | Preview:
    if request.is_preview:
        return Preview(action.follows)
    case = await action.run()
    if not case["ending"]:
        waits = "Proposed. Nothing is booked until somebody else approves it."
        return Done(waits) if case["proposal"] else Done.saying("Done.", action.follows)
    next_case = case["next_case_id"] and f"{HOME}/cases/{case['next_case_id']}"
    return Done.saying("Done.", action.follows, next_case)


async def _payment_id(request: ConsoleRequest) -> str | None:
    """Take whatever the search takes, so long as it leads to one payment."""
    if not (text := request.line("payment")):
        return None
    found = (await find_payments(request, PageRequest(2), text=text)).rows
    if len(found) != 1:
        detail = (
            "Several payments have that. Give one's id." if found else "No payment has that id."
        )
        raise invalid("invalid_request", detail, "payment")
    return str(found[0]["id"])


def _account(request: ConsoleRequest) -> str | None:
    account = request.line("account")
    if account != other_system.prefix:
        return account or None
    named = other_system(request.line("system").lower().replace(" ", "_").replace("-", "_"))
    if adjustable_account(named, "") is None:
        detail = "Name the other system with up to 32 letters and digits, beginning with a letter."
        raise invalid("invalid_request", detail, "system")
    return named


def _splits(request: ConsoleRequest, currency: str) -> tuple[Split, ...] | None:
    splits = []
    for words in filter(None, map(str.split, request.line("splits").split(";"))):
        if len(words) not in (2, 3):
            detail = "Give each seller's id and amount, with a semicolon before the next seller."
            raise invalid("invalid_request", detail, "splits")
        amount, *fee = (request.amount("splits", currency, word) or 0 for word in words[1:])
        splits.append(Split(merchant_id=words[0], amount=amount, fee=fee[0] if fee else None))
    return tuple(splits) or None


async def _propose(
    request: ConsoleRequest, action: Literal["write_off", "adjust", "dismiss", "split"]
) -> Done | Preview:
    worker = _worker(request)
    case = await worker.show(request.params["case_id"])
    resolution = Resolution(
        action=action,
        account=_account(request),
        payment_id=await _payment_id(request),
        amount=request.amount("amount", case["currency"] or ""),
        splits=_splits(request, case["currency"] or "") if action == "split" else None,
    )
    planned = worker.plan_resolution(resolution=resolution, why=request.by.why, **_signed(request))
    return await _take(request, await planned)


@area.action(
    "/cases/{case_id}/write-off",
    "case.write_off",
    "Write off a case",
    role="finance",
    audited_fields=("amount",),
    previews=True,
)
async def write_off(request: ConsoleRequest) -> Done | Preview:
    return await _propose(request, "write_off")


@area.action(
    "/cases/{case_id}/adjust",
    "case.adjust",
    "Adjust a case",
    role="finance",
    audited_fields=("account", "system", "payment", "amount"),
    previews=True,
)
async def adjust(request: ConsoleRequest) -> Done | Preview:
    return await _propose(request, "adjust")


@area.action(
    "/cases/{case_id}/split", "case.split", "Give lost splits", role="finance", previews=True
)
async def split(request: ConsoleRequest) -> Done | Preview:
    return await _propose(request, "split")


@area.action(
    "/cases/{case_id}/dismiss", "case.dismiss", "Dismiss a case", role="finance", previews=True
)
async def dismiss(request: ConsoleRequest) -> Done | Preview:
    return await _propose(request, "dismiss")


@area.action(
    "/cases/{case_id}/match",
    "case.match",
    "Match a line",
    role="finance",
    audited_fields=("payment", "line"),
    previews=True,
)
async def match(request: ConsoleRequest) -> Done | Preview:
    action = await _worker(request).plan_match(
        why=request.by.why,
        payment_id=await _payment_id(request),
        line_key=request.line("line") or None,
        **_signed(request),
    )
    return await _take(request, action)


@area.action(
    "/cases/{case_id}/match-entry",
    "case.match_entry",
    "Match a bank entry",
    role="finance",
    audited_fields=("items",),
    previews=True,
)
async def match_entry(request: ConsoleRequest) -> Done | Preview:
    items = request.line("items").replace(",", " ").split()
    planned = _worker(request).plan_bank_match(items=items, why=request.by.why, **_signed(request))
    return await _take(request, await planned)


@area.action(
    "/cases/unmatch-entry",
    "case.unmatch_entry",
    "Unmatch a bank entry",
    role="finance",
    audited_fields=("item",),
    previews=True,
)
async def unmatch_entry(request: ConsoleRequest) -> Done | Preview:
    _, case_id, follows = await _worker(request).bank.unmatch(
        request.line("item"), by=request.me.actor, why=request.by.why, dry_run=request.is_preview
    )
    if request.is_preview:
        return Preview(follows)
    return Done.saying("Done.", follows, f"{HOME}/cases/{case_id}")


@area.action(
    "/cases/{case_id}/adopt", "case.adopt", "Recreate a lost payment", role="finance", previews=True
)
async def adopt(request: ConsoleRequest) -> Done | Preview:
    action = await _worker(request).plan_adoption(why=request.by.why, **_signed(request))
    return await _take(request, action)


@area.action(
    "/cases/{case_id}/approve",
    "case.approve",
    "Approve a resolution",
    role="finance",
    previews=True,
)
async def approve(request: ConsoleRequest) -> Done | Preview:
    worker, case_id = _worker(request), request.params["case_id"]
    case, _ = await request.service.bus.submit(ReadCase(case_id=case_id))
    if not case.proposal or _fingerprint(await worker.show(case_id)) != request.line("proposal"):
        raise conflict("proposal_changed", f"{PROPOSAL_CHANGED} Reload.")
    approval = ApproveResolution(actor=worker.actor, seen=case.proposal, **_signed(request))
    action = await worker.plan_approval(approval)
    if not request.is_preview:
        return await _take(request, action)
    await request.require_second_approver(*approval.proposal())
    return Preview(action.follows).for_approver()


@area.action("/cases/{case_id}/reject", "case.reject", "Reject a resolution", role="finance")
async def reject(request: ConsoleRequest) -> Done:
    worker = _worker(request)
    await worker.do(RejectResolution(actor=worker.actor, why=request.by.why, **_signed(request)))
    return Done("The proposal is withdrawn. Nothing was booked, and the case stays open.")


@area.action("/cases/{case_id}/note", "case.note", "Note on a case", role="finance")
async def note(request: ConsoleRequest) -> Done:
    worker = _worker(request)
    await worker.do(NoteCase(actor=worker.actor, text=request.by.why, **_signed(request)))
    return Done("Noted. The case no longer prevents closing its day.")


@area.action(
    "/cases/{case_id}/assign",
    "case.assign",
    "Assign a case",
    role="finance",
    audited_fields=("owner",),
)
async def assign(request: ConsoleRequest) -> Done:
    worker, owner = _worker(request), request.line("owner") or None
    await worker.do(AssignCase(actor=worker.actor, case_id=request.params["case_id"], owner=owner))
    return Done(f"The case is assigned to {owner or 'nobody'}.")
