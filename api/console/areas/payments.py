"""Pages for the list of payments, and for one payment's history."""

from typing import Any, get_args
from urllib.parse import urlencode

from api.console.request import HOME, ConsoleRequest
from api.console.routing import Area, Done, View
from api.console.timeline import timeline
from domain.core.ids import is_merchant_id
from domain.payments.payment import Payment
from domain.payments.state import PaymentStatus
from infra.security.payment_text import lookup
from operations.payment_history import history_of
from projections import console_queries
from projections.documents import later_status, payment_document
from projections.paging import Page, PageRequest, merged_page
from projections.risk import screening_row
from service.workers.settlement import case_service

area = Area("payments")

STATUSES: tuple[str, ...] = get_args(PaymentStatus)


async def find_payments(
    request: ConsoleRequest, page: PageRequest, text: str = "", **wanted: str | None
) -> Page:
    texts = request.service.texts
    sought = lookup(texts, text) if text else None
    found = await merged_page(
        lambda more: request.everywhere(
            lambda shard: console_queries.payments(shard, more, lookup=sought, **wanted)
        ),
        console_queries.PAYMENT_ORDER,
        page,
    )
    return found._replace(rows=await texts.reveal(found.rows))


@area.page("/payments")
async def payments_page(request: ConsoleRequest) -> View | Done:
    if text := request.text("q"):
        return Done("", f"{HOME}/search?{urlencode({'q': text})}")
    status, book = request.choice("status", ("", *STATUSES), ""), request.line("merchant")
    page = await find_payments(request, request.page(), book=book, status=status)
    books = [row["book"] for row in page.rows] + [book] * is_merchant_id(book)
    context = {"page": page, "book": book, "status": status, "statuses": STATUSES}
    return View("payments", context | {"names": await request.merchant_names(books)})


def _rest(payment: Payment, splits: list[dict[str, Any]]) -> dict[str, Any]:
    """The payment's own merchant's part, in the form of a split."""
    totals = {
        "amount": payment.division.amount if payment.division else payment.request.amount,
        "amount_refunded": payment.refunds,
        "amount_disputed": payment.disputed,
        "amount_refundable": payment.refundable,
    }
    rest = {name: total - sum(each[name] for each in splits) for name, total in totals.items()}
    return rest | {"merchant_id": payment.book, "fee": payment.fee}


@area.page("/payments/{payment_id}")
async def payment_page(request: ConsoleRequest) -> View:
    service = request.service
    history = await history_of(service.shards, request.params["payment_id"])
    payment = history.file.payment
    cases = await case_service(service, request.me.actor).page(
        PageRequest(), is_open=True, payment_id=payment.id
    )
    document = await service.texts.reveal(payment_document(history.file))
    sellers = [each["merchant_id"] for each in document.get("splits", ())]
    named = [each["merchant_id"] for c in document["captures"] for each in c.get("splits", ())]
    context = {
        "file": history.file,
        "payment": document | ({"rest": _rest(payment, document["splits"])} if sellers else {}),
        "later_status": later_status(payment),
        "in_review": payment.screening and screening_row(payment, 0)["in_review"],
        "happenings": await timeline(service, history),
        "cases": cases.rows,
        "names": await request.merchant_names([payment.id, *sellers, *named]),
    }
    return View("payment", context)
