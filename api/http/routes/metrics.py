"""What Prometheus scrapes. It matters most when the database is in trouble."""

import asyncio
from hashlib import sha256
from time import monotonic

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    REGISTRY,
    disable_created_metrics,
    generate_latest,
)

from api.http.guard import SECURITY_SCHEME, admit
from api.http.problems import documented
from domain.merchants.keys import Role
from operations.gauges import Gauges
from orchestration.ports import UnavailableError
from service.operations import read_health

_ROLES: tuple[Role, ...] = ("metrics", "admin")
_KEY_CHECK_SECONDS = 1.0
_REMEMBERED_SECONDS = 3600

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
    """Returns this process's metrics in Prometheus's text format."""
    await _admit(request)
    service = request.app.state.service
    writers = [each.shard for each in service.shards]
    gauges = Gauges(service.installation, writers, await read_health(service))
    text = generate_latest(REGISTRY) + generate_latest(gauges)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


async def _admit(request: Request) -> None:
    """During a database outage, accept a key that was valid for a recent scrape."""
    state = request.app.state
    if not hasattr(state, "scrapers"):
        state.scrapers = {}
    good_until: dict[bytes, float] = state.scrapers
    key = sha256(request.headers.get("authorization", "").encode()).digest()

    async def check() -> None:
        try:
            await admit(request, _ROLES, takes_query=False, body_limit=None)
        except UnavailableError:
            if good_until.get(key, 0) < monotonic():
                raise
        except Exception:
            good_until.pop(key, None)
            raise
        else:
            good_until[key] = monotonic() + _REMEMBERED_SECONDS

    checking = asyncio.create_task(check())
    checking.add_done_callback(lambda done: done.cancelled() or done.exception())
    is_known = good_until.get(key, 0) > monotonic()
    if (await asyncio.wait([checking], timeout=_KEY_CHECK_SECONDS if is_known else None))[0]:
        checking.result()
