"""The search box: one text, tried as every kind of id and reference in every shard."""

from functools import partial
from typing import Any

from api.console.areas.payments import find_payments
from api.console.request import HOME, PAGE_SIZE, ConsoleRequest
from api.console.routing import Area, Done, View
from domain.core.card_numbers import holds_card_number
from domain.core.ids import HOUSE, book_of, is_id
from domain.core.refusals import invalid
from domain.transfers.transfer import TRANSFER
from projections import search
from projections.paging import Page

area = Area("search")

_OWN_PAGES = {
    "merchant": "merchants",
    "case": "cases",
    "incident": "incidents",
    "file": "reconciliation/files",
}


def _link(row: dict[str, Any]) -> str | None:
    kind, book = row["kind"], book_of(row["id"])
    if page := _OWN_PAGES.get("file" if kind == "provider_payout" else kind):
        return f"{HOME}/{page}/{row['id']}"
    if row["batch"]:
        return f"{HOME}/payouts/{row['batch']}"
    return None if book == HOUSE else f"{HOME}/merchants/{book}"


@area.page("/search")
async def search_page(request: ConsoleRequest) -> View | Done:
    if not (text := request.text("q")):
        return View("search", {"page": Page([], None), "others": [], "text": ""})
    if is_id(text, TRANSFER):
        return Done("", f"{HOME}/transfers/{text}")
    page, others = await find_payments(request, request.page(), text=text), []
    if not request.page().cursor:
        query = partial(search.others, term=search.Term.parse(text), limit=PAGE_SIZE)
        found: dict[tuple[str, str], Any] = {}
        for row in await request.everywhere(query):
            # Several shards have lines of one provider payout. The first knows the most of it.
            is_payout = row["kind"] == "provider_payout"
            known = found.setdefault((row["kind"], row["title"] if is_payout else row["id"]), row)
            if known is row or row["amount"] is not None:
                others.append(row | {"link": _link(row)})
        if len(page.rows) == 1 and not others:
            return Done("", f"{HOME}/payments/{page.rows[0]['id']}")
        if len(others) == 1 and not page.rows and others[0]["kind"] in _OWN_PAGES:
            return Done("", others[0]["link"])
    if not (page.rows or others) and holds_card_number(text):
        detail = "That looks like a card number. Card numbers are not stored, so none can be found."
        raise invalid("invalid_request", detail, "q")
    names = await request.merchant_names(row["id"] for row in (*page.rows, *others))
    return View("search", {"page": page, "others": others, "text": text, "names": names})
