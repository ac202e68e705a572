"""Manual journal entries and write-offs: making, approving, rejecting and reversing them."""

import secrets
from typing import get_args

from api.console.areas.payouts import signatory
from api.console.request import ConsoleRequest
from api.console.routing import Area, Done, Preview, View
from domain.core.ids import HOUSE
from domain.core.money import EXPONENTS
from domain.core.refusals import invalid
from domain.ledger.chart import Account
from domain.ledger.entries import Posting
from domain.manual_entries.accounts import open_accounts
from domain.manual_entries.entry import EntryStatus
from finance.manual_entries import EntryRequest, EntryResult
from projections import ledger
from service.finance import manual_entries_of

area = Area("journal")

_LINES = 6
_STATUSES: tuple[EntryStatus, ...] = get_args(EntryStatus)


def currency_of(request: ConsoleRequest) -> str:
    if (code := request.line("currency").upper()) not in EXPONENTS:
        raise invalid("invalid_request", "currency: must be a code such as USD", "currency")
    return code


def entry_request(request: ConsoleRequest) -> EntryRequest:
    """The audit trail already runs each form only once, so any new key will do."""
    key = None if request.is_preview else secrets.token_hex(16)
    day = request.line("date") or None
    return EntryRequest(signatory(request), key, request.line("description"), day)


def outcome_of(request: ConsoleRequest, result: EntryResult) -> Done | Preview:
    follows, page = result.follows, f"/console/journal/{result.document['id']}"
    if request.is_preview:
        always = "Needed for every write-off. Nothing is booked until somebody else approves it."
        return Preview(follows, always if result.document["merchant_id"] else None)
    if follows.needs_approval:
        return Done("Proposed. It is booked only once somebody else approves it.", page)
    return Done.saying("Booked.", follows, page)


@area.page("/journal")
async def journal_page(request: ConsoleRequest) -> View:
    service = request.service
    status = request.choice("status", _STATUSES) if request.line("status") else None
    page = await manual_entries_of(service).page(request.page(), status=status)
    totals = await service.reads.query(ledger.account_totals, HOUSE)
    context = {
        "page": page,
        "status": status,
        "accounts": open_accounts(
            service.settings.providers, service.settings.bank_accounts, {name for name, _ in totals}
        ),
        "lines": _LINES,
        "names": await request.merchant_names(row["id"] for row in page.rows if row["merchant_id"]),
    }
    return View("journal", context)


@area.page("/journal/{entry_id}")
async def entry_page(request: ConsoleRequest) -> View:
    entry = await manual_entries_of(request.service).get(request.params["entry_id"])
    names = await request.merchant_names(filter(None, [entry["merchant_id"]]))
    return View("journal_entry", {"entry": entry, "names": names})


def _posting(request: ConsoleRequest, line: int, currency: str) -> Posting | None:
    account = request.line(f"account{line}")
    debit, credit = (request.amount(f"{side}{line}", currency) or 0 for side in ("debit", "credit"))
    if not (account or debit or credit):
        return None
    if not account or min(debit, credit) != 0 or debit == credit:
        detail = f"Line {line} needs an account, and either a debit or a credit above zero."
        raise invalid("invalid_request", detail, f"account{line}")
    return Posting(Account(account), currency, debit - credit)


@area.action("/journal", "journal.post", "Make a journal entry", role="finance", previews=True)
async def post(request: ConsoleRequest) -> Done | Preview:
    currency = currency_of(request)
    postings = [each for n in range(_LINES) if (each := _posting(request, n + 1, currency))]
    result = await manual_entries_of(request.service).post(entry_request(request), postings)
    return outcome_of(request, result)


@area.action(
    "/journal/{entry_id}/reverse",
    "journal.reverse",
    "Reverse a journal entry",
    role="finance",
    previews=True,
)
async def reverse(request: ConsoleRequest) -> Done | Preview:
    entries, entry_id = manual_entries_of(request.service), request.params["entry_id"]
    return outcome_of(request, await entries.reverse(entry_request(request), entry_id))


@area.action(
    "/journal/{entry_id}/approve",
    "journal.approve",
    "Approve a journal entry",
    role="finance",
    previews=True,
)
async def approve(request: ConsoleRequest) -> Done | Preview:
    result = await manual_entries_of(request.service).approve(
        signatory(request), request.params["entry_id"], dry_run=request.is_preview
    )
    if request.is_preview:
        return Preview(result.follows).for_approver()
    return Done.saying("Booked.", result.follows)


@area.action(
    "/journal/{entry_id}/reject", "journal.reject", "Reject a journal entry", role="finance"
)
async def reject(request: ConsoleRequest) -> Done:
    await manual_entries_of(request.service).reject(signatory(request), request.params["entry_id"])
    return Done("Rejected. Nothing was booked.")
