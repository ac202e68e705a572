"""Lists, search and the balance."""

import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from devtools.sandbox.stripe import requests
from devtools.sandbox.stripe.account import Account, check_expansions, metadata_label
from devtools.sandbox.stripe.catalog import Catalog, Label
from devtools.sandbox.stripe.errors import invalid, no_such
from devtools.sandbox.wire import Json

SEARCH_LAG_SECONDS = 1
_QUOTED = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_CLAUSE = re.compile(rf"\s*metadata\[{_QUOTED}\]:{_QUOTED}(?:\s+(AND|OR)\s+(?=\S)|\s*$)", re.I)
_NOT_FILTERS = set(requests.Listing.model_fields)


def listing(account: Account, catalog: Catalog[Any], url: str, given: requests.Listing) -> Json:
    expand = check_expansions(catalog.noun, given.expand, listed=True)
    payout = given.payout if isinstance(given, requests.ListTransactions) else None
    if payout and account.payouts.get(payout) is None:
        raise no_such("payout", payout, "payout")
    span = _narrow(catalog, _created_within(catalog, given.created), given)
    # With `ending_before`, the page holds the items nearest the cursor, so select oldest first.
    newest_first = given.ending_before is None
    found = catalog.select(span, _filters(given), newest_first=newest_first)
    items, has_more = _first(found, given.limit)
    data = [account.render(item, expand) for item in (items if newest_first else reversed(items))]
    return {"object": "list", "data": data, "has_more": has_more, "url": url}


def search(account: Account, given: requests.Search) -> Json:
    intents = account.intents
    expand = check_expansions(intents.noun, given.expand, listed=True)
    span = intents.between(0, account.world.now() - SEARCH_LAG_SECONDS)
    if given.page:
        span = range(min(span.stop, _position(intents, given.page, "page")))
    found = intents.select(span, _parse_query(given.query), newest_first=True)
    items, has_more = _first(found, given.limit)
    return {
        "object": "search_result",
        "data": [account.render(item, expand) for item in items],
        "has_more": has_more,
        "next_page": items[-1].id if has_more else None,
        "url": "/v1/payment_intents/search",
    }


def balance(account: Account) -> Json:
    available, pending = account.books.balances()
    paid_out = (account.payouts[each].currency for each in account.payouts.positions)
    currencies = dict.fromkeys([*paid_out, *available, *pending] or ["USD"])

    def funds(currency: str, amount: int) -> Json:
        return {"amount": amount, "currency": currency.lower(), "source_types": {"card": amount}}

    return {
        "object": "balance",
        "available": [funds(currency, available[currency]) for currency in currencies],
        "livemode": False,
        "pending": [funds(currency, pending[currency]) for currency in currencies],
    }


def webhook_endpoints(account: Account, url: str, given: requests.Page) -> Json:
    catalog: Catalog[Any] = Catalog("webhook_endpoint")
    for endpoint in account.backend.outbox.endpoints.values():
        catalog.add(endpoint)
    return listing(account, catalog, url, requests.Listing.model_construct(**dict(given)))


def _first(found: Iterator[Any], limit: int) -> tuple[list[Any], bool]:
    items = list(islice(found, limit + 1))
    return items[:limit], len(items) > limit


def _created_within(catalog: Catalog[Any], period: requests.Period | None) -> range:
    """Timestamps are shown in whole seconds, so `lte` includes all of its second."""
    period = period or requests.Period()
    starts = (period.gte, None if period.gt is None else period.gt + 1)
    ends = (period.lt, None if period.lte is None else period.lte + 1)
    return catalog.between(
        max((time for time in starts if time is not None), default=0),
        min((time for time in ends if time is not None), default=math.inf),
    )


def _narrow(catalog: Catalog[Any], span: range, given: requests.Page) -> range:
    if given.starting_after and given.ending_before:
        raise invalid("Give only one of starting_after and ending_before.", param="ending_before")
    if given.starting_after:
        cursor = _position(catalog, given.starting_after, "starting_after")
        return range(span.start, min(span.stop, cursor))
    if given.ending_before:
        cursor = _position(catalog, given.ending_before, "ending_before")
        return range(max(span.start, cursor + 1), span.stop)
    return span


def _position(catalog: Catalog[Any], item_id: str, param: str) -> int:
    if item_id not in catalog.positions:
        raise no_such(catalog.noun, item_id, param)
    return catalog.positions[item_id]


def _filters(given: requests.Listing) -> list[list[Label]]:
    values = given.model_dump(exclude=_NOT_FILTERS, exclude_none=True)
    if "types" in values:
        if "type" in values:
            raise invalid("Give only one of type and types.", param="types")
        return [[("type", event_type) for event_type in values["types"]]]
    if "*" in values.get("type", ""):
        raise invalid("The sandbox does not play wildcards in type: use types.", param="type")
    return [[label] for label in values.items()]


def _parse_query(query: str) -> list[list[Label]]:
    labels, joins, position = [], set(), 0
    while position < len(query):
        clause = _CLAUSE.match(query, position)
        if clause is None:
            message = "The sandbox searches only by metadata['key']:'value', with AND or OR."
            raise invalid(message, param="query")
        key, value = (re.sub(r"\\(.)", r"\1", quoted[1:-1]) for quoted in clause.group(1, 2))
        labels.append(metadata_label(key, value))
        joins.add((clause[3] or "").upper())
        position = clause.end()
    if {"AND", "OR"} <= joins or len(labels) > 10:
        raise invalid("A query takes up to 10 clauses, and not both AND and OR.", param="query")
    return [labels] if "OR" in joins else [[label] for label in labels]
