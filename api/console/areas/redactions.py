"""Redacting one payment, the payments that a search has found, or a merchant."""

from api.console.request import HOME, PAGE_SIZE, ConsoleRequest
from api.console.routing import Area, Done, Preview
from domain.core.ids import is_id
from domain.core.refusals import not_found
from domain.erasure.commands import Erasure
from operations.erasure import consequences
from service.erasure import eraser_of

area = Area("payments")


def outcome(
    request: ConsoleRequest, erasures: list[Erasure], goto: str | None = None
) -> Done | Preview:
    if request.is_preview:
        return Preview(consequences(erasures))
    message = "Redacted." if len(erasures) == 1 else f"Redacted {len(erasures)} payments."
    if waits_for := next((each.waits_for for each in erasures if not each.completed), None):
        message += f" What is hidden now is erased once {waits_for}."
    return Done(message, goto)


async def _redact(request: ConsoleRequest, ids: list[str], goto: str | None) -> Done | Preview:
    if not (0 < len(ids) <= PAGE_SIZE and all(is_id(each, "pay") for each in ids)):
        raise not_found("payment")
    eraser = eraser_of(request.service, request.me.actor)
    return outcome(request, await eraser.payments(ids, dry_run=request.is_preview), goto)


@area.action(
    "/payments/{payment_id}/redact",
    "payment.redact",
    "Redact a payment",
    role="admin",
    previews=True,
)
async def redact_payment(request: ConsoleRequest) -> Done | Preview:
    return await _redact(request, [request.params["payment_id"]], None)


@area.action(
    "/search/redact",
    "payments.redact",
    "Redact the payments that a search found",
    role="admin",
    previews=True,
)
async def redact_found(request: ConsoleRequest) -> Done | Preview:
    """The form names the payments on its page, so that none goes that was not shown."""
    ids = request.line("payments").split()
    return await _redact(request, ids, None if request.raw("more") else f"{HOME}/payments")


@area.action(
    "/merchants/{merchant_id}/redact",
    "merchant.redact",
    "Redact a merchant",
    role="admin",
    previews=True,
)
async def redact_merchant(request: ConsoleRequest) -> Done | Preview:
    eraser, book = eraser_of(request.service, request.me.actor), request.params["merchant_id"]
    return outcome(request, [await eraser.merchant(book, dry_run=request.is_preview)])
