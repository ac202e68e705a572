"""Whether payments are delayed: for merchants' programs, and as a page for anybody."""

from datetime import datetime
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from api.http.guard import caller_of, guarded_router, json_response, service_of
from api.http.routes.incidents import PublicIncident
from api.http.status_page import page_response, render
from operations.status import Document, State
from operations.waiting_work import Work, switched_on
from service.operations import read_health, status_board

keyed = guarded_router("Status", "merchant", "admin", "finance")
public = APIRouter(include_in_schema=False)
routers = [keyed, public]


class Component(BaseModel):
    name: Literal["payments", "captures_and_refunds"]
    status: State
    message: str


class WaitingWork(BaseModel):
    work: Work
    provider: str | None
    since: datetime
    summary: str
    reasons: list[str] = Field(description="The first ten.")


class Status(BaseModel):
    status: State = Field(description="That of the component that is worst off.")
    delayed: bool = Field(description="True unless `status` is `operational`.")
    message: str
    components: list[Component]
    incidents: list[PublicIncident] = Field(description="Open ones, then the past seven days'.")
    checked_at: datetime
    automatic_work: list[WaitingWork] | None = Field(
        default=None,
        description="For admin and finance keys, if fetching, closing or writing payout files is "
        "switched on: whichever cannot go on, and why. Null if that cannot be read.",
    )


async def _status(request: Request) -> Document:
    state = request.app.state
    if getattr(state, "status_of", None) is not state.service:
        state.status_of, state.status_page = state.service, (None, b"")
        state.status_board = status_board(state.service)
    status: Document = await state.status_board.read()
    return status


@keyed.get("/v1/status", response_model=Status)
async def get_status(request: Request) -> Response:
    """Says whether payments are delayed. The answer may be a second old."""
    status, service = await _status(request), service_of(request)
    if caller_of(request).role in ("admin", "finance") and switched_on(service.settings):
        health = await read_health(service)
        waiting = None if 0 in health.shards_down else [x.document() for x in health.waiting]
        status = status | {"automatic_work": waiting}
    return json_response(status)


@public.api_route("/status", methods=["GET", "HEAD"])
async def status_page(request: Request) -> Response:
    status, state = await _status(request), request.app.state
    if state.status_page[0] is not status:
        state.status_page = status, render(status)
    return page_response(state.status_page[1])
