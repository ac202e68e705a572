"""What Prometheus scrapes. It matters most when the database is in trouble."""

import asyncio
from array import array
from hashlib import sha256
from time import monotonic

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    disable_created_metrics,
    generate_latest,
)

from api.http.guard import SECURITY_SCHEME, admit
from api.http.problems import documented
from domain.merchants.keys import Role
from infra.observability.merging import Merged
from infra.processes import SharedNumbers
from operations.gauges import Gauges
from orchestration.ports import UnavailableError
from service.operations import read_health
from service.siblings import metrics_of_all, state_of_all

_ROLES: tuple[Role, ...] = ("metrics", "admin")
_KEY_CHECK_SECONDS = 1.0
_REMEMBERED_SECONDS = 3600
_MOST_SCRAPERS = 4096
_SCRAPERS = SharedNumbers(5 * _MOST_SCRAPERS)
"""For each key that has scraped: until when it is remembered, and its hash as four numbers."""

# The `_created` series would double the counters, and only say when the process started.
disable_created_metrics()  # type: ignore[no-untyped-call]

router = APIRouter(tags=["Health"])
routers = [router]


@router.get(
    "/metrics",
    response_class=PlainTextResponse,
    responses=documented(401, 403, 404, 422, 503),
    openapi_extra={"security": [{SECURITY_SCHEME: list(_ROLES)}]},
)
async def get_metrics(request: Request) -> Response:
    """Returns the metrics of all of this service's processes, in Prometheus's text format."""
    await _admit(request)
    service = request.app.state.service
    counted, state, health = await asyncio.gather(
        metrics_of_all(), state_of_all(service), read_health(service)
    )
    gauges = Gauges(service.installation, state.shards, health)
    text = generate_latest(Merged(counted)) + generate_latest(gauges)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


async def _admit(request: Request) -> None:
    """During a database outage, accept a key that was valid for a recent scrape."""
    digest = sha256(request.headers.get("authorization", "").encode()).digest()
    slot, *key = (int.from_bytes(digest[at : at + 6]) for at in range(0, 30, 6))
    row = _SCRAPERS.cells[slot % _MOST_SCRAPERS * 5 :][:5]

    def is_known() -> bool:
        return row[1:].tolist() == key and row[0] > monotonic()

    async def check() -> None:
        try:
            await admit(request, _ROLES, takes_query=False, body_limit=None)
        except UnavailableError:
            if not is_known():
                raise
        except Exception:
            if is_known():
                row[0] = 0
            raise
        else:
            row[:] = array("d", [monotonic() + _REMEMBERED_SECONDS, *key])

    checking = asyncio.create_task(check())
    checking.add_done_callback(lambda done: done.cancelled() or done.exception())
    if (await asyncio.wait([checking], timeout=_KEY_CHECK_SECONDS if is_known() else None))[0]:
        checking.result()
