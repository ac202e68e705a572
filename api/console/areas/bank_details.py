"""Putting right the bank details that a bank has flagged. They are shown on a merchant's page."""

from typing import Any

from api.console.areas.payouts import signatory
from api.console.request import HOME, ConsoleRequest
from api.console.routing import Area, Done, Preview
from domain.core.refusals import conflict
from domain.operations.consequences import Consequences
from service import finance

area = Area("merchants")


async def _flagged(request: ConsoleRequest) -> tuple[str, dict[str, Any]]:
    book, currency = request.params["merchant_id"], request.line("currency")
    for each in await finance.payout_service_of(request.service).beneficiaries(book):
        if each["currency"] == currency and each["flag"]:
            return book, each
    raise conflict("not_flagged", "These bank details are no longer flagged.")


def _answer(request: ConsoleRequest, book: str, *notes: str) -> Done | Preview:
    follows = Consequences(notes)
    if request.is_preview:
        return Preview(follows)
    return Done.saying("Saved.", follows, f"{HOME}/merchants/{book}")


@area.action(
    "/merchants/{merchant_id}/bank-details/confirm",
    "bank_details.confirm",
    "Confirm flagged bank details",
    role="admin",
    audited_fields=("currency",),
    previews=True,
)
async def confirm(request: ConsoleRequest) -> Done | Preview:
    book, details = await _flagged(request)
    if not request.is_preview:
        payouts = finance.payout_service_of(request.service)
        await payouts.confirm_details(signatory(request), book, details["currency"])
    return _answer(request, book, "Payouts go to these bank details again.")


@area.action(
    "/merchants/{merchant_id}/bank-details/accept-change",
    "bank_details.accept_change",
    "Accept a bank's change to bank details",
    role="admin",
    audited_fields=("currency",),
    previews=True,
)
async def accept_change(request: ConsoleRequest) -> Done | Preview:
    book, details = await _flagged(request)
    if details["flag"]["correction"] is None:
        raise conflict("no_correction", "No bank has asked to correct these details.")
    if not request.is_preview:
        payouts = finance.payout_service_of(request.service)
        await payouts.accept_correction(signatory(request), book, details["currency"])
    goes = "Payouts go to the details that the bank gives."
    return _answer(request, book, goes, "An approver sees them as changed bank details.")
