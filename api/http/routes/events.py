"""The merchant's events, for merchants who poll instead of receiving webhooks."""

from datetime import datetime
from typing import Annotated, Any, Self

from fastapi import Query, Request
from pydantic import BaseModel, Field, model_validator

from api.http import across_shards
from api.http.across_shards import MAX_CURSOR_LENGTH, START, ShardsQuery
from api.http.fields import listing
from api.http.guard import caller_of, guarded_router, json_response, service_of
from domain.core.ids import HOUSE
from domain.core.refusals import invalid, not_found
from projections import platform_reads
from projections.merchant_events import (
    MerchantEventType,
    event_bounds,
    events_after,
    merchant_event,
    merchant_event_document,
    newest_events,
)
from projections.paging import Page

router = guarded_router("Events", "merchant")
listing_all = guarded_router("Events", "merchant", "platform")
routers = [listing_all, router]


class EventQuery(ShardsQuery):
    after: str | None = Field(
        default=None,
        pattern="^[!-~]+$",
        max_length=MAX_CURSOR_LENGTH,
        description="An event's id, or `start`. Lists what follows, oldest first. Over all "
        "merchants it takes only `start` or a `next_after`.",
    )

    @model_validator(mode="after")
    def _one_direction(self) -> Self:
        if self.after is not None and self.cursor is not None:
            raise ValueError("give `after` to go forward or `cursor` to go back, not both")
        return self


class EventData(BaseModel):
    id: str = Field(description="Of the payment, capture, refund, dispute or payout.")
    payment_id: str | None
    reference: str | None
    order_id: str | None
    amount: int
    currency: str
    status: str | None = Field(description="A dispute's.")
    reason: str | None
    respond_by: datetime | None
    capture_id: str | None = Field(default=None, description="Only for one of several captures.")
    after_success: bool = Field(description="What failed had succeeded, and is reversed.")


class MerchantEvent(BaseModel):
    id: str
    type: MerchantEventType
    timestamp: datetime
    merchant_id: str
    data: EventData


class EventListing(BaseModel):
    data: list[MerchantEvent] = Field(description="Newest first; with `after`, oldest first.")
    next_cursor: str | None = Field(description="Always null with `after`.")
    next_after: str | None = Field(default=None, description="With `after`: its next value.")


async def _of_all_merchants(request: Request, query: EventQuery) -> Page:
    service = service_of(request)
    if query.after is None:
        return await across_shards.newest_first(service, platform_reads.events_before, query.page)
    return await across_shards.events_after(service, query.after, query.page)


async def _of_one_merchant(request: Request, query: EventQuery) -> Page:
    book, sequence = caller_of(request).book, 0
    async with service_of(request).reads.fresh() as connection:
        if query.after is None:
            return await newest_events(connection, book, query.page)
        if query.after != START:
            last = await merchant_event(connection, book, query.after)
            if last is None:
                detail = "after: is not one of your events. Go on from an earlier one, or `start`."
                raise invalid("unknown_event", detail, "after")
            sequence = last["sequence"]
        if first := (await event_bounds(connection, book, query.page)).since:
            sequence = max(sequence, first - 1)
        rows = await events_after(connection, book, sequence, query.limit)
    rows = [row for row in rows if query.includes(row["recorded_at"])]
    return Page(rows, rows[-1]["id"] if rows else query.after)


@listing_all.get("/v1/events", response_model=EventListing)
async def list_events(request: Request, query: Annotated[EventQuery, Query()]) -> Any:
    """Lists the same events, with the same ids, that webhooks carry.

    A platform key that names no merchant gets every merchant's. A page of those can be short.
    """
    read = _of_all_merchants if caller_of(request).book == HOUSE else _of_one_merchant
    page = await read(request, query)
    found = listing(page, merchant_event_document)
    if query.after is not None:
        found |= {"next_cursor": None, "next_after": page.next_cursor}
    return json_response(await service_of(request).texts.reveal(found))


@router.get("/v1/events/{event_id}", response_model=MerchantEvent)
async def get_event(request: Request, event_id: str) -> Any:
    """Returns one event, exactly as a webhook carries it."""
    row = await service_of(request).reads.query(merchant_event, caller_of(request).book, event_id)
    if row is None:
        raise not_found("event")
    return json_response(await service_of(request).texts.reveal(merchant_event_document(row)))
