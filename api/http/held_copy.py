"""Responds 503 to everything while the installation is a held copy or has been superseded.

No service is open meanwhile, so nothing can call a provider, a merchant or Kafka.
"""

import asyncio
import socket
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any

import psycopg
import structlog
from aiohttp import web
from fastapi.responses import JSONResponse

from api.cli.common import until_signalled
from api.console.outage_page import outage_page, wants_page
from api.http.problems import problem
from api.http.status_page import page_response, render
from infra.clock import system_clock
from infra.event_store.absent_shards import open_to_serve
from infra.observability.workers import PROCESS_WORKERS
from infra.postgres.backups.holding import hold_if_behind, restoration_of
from infra.postgres.database import Database
from infra.settings.base import SettingsError
from infra.settings.installation import Installation
from infra.tasks import end_tasks, ends_this_task, run_together
from operations.status import status_document
from orchestration.ports import UnavailableError
from service.parts import Service
from service.reloading import hang_up

log = structlog.get_logger()

_POLL_SECONDS = 1.0
_WORKER = "hold_watch"


async def wait_while_held(
    installation: Installation,
    listener: socket.socket,
    url: str,
    signalled: asyncio.Task[None] | None,
) -> asyncio.Task[None] | None:
    """Wait for the hold to end. If the returned signal task is done, the caller must not serve."""
    async with open_to_serve(installation) as databases:
        found = await restoration_of([each for each in databases if not each.is_absent])
        if found is None:
            return signalled
        signalled = signalled or asyncio.create_task(until_signalled(hang_up))
        runner = web.ServerRunner(web.Server(_answer, access_log=None), shutdown_timeout=1)
        await runner.setup()
        released = asyncio.create_task(_until(databases, held=False))
        try:
            await web.SockSite(runner, listener.dup()).start()
            why = f"{found.why_not_served} Requests get 503."
            log.warning("serving", url=url, standstill=found.state, why=why)
            await asyncio.wait([signalled, released], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await end_tasks([released])
            await runner.cleanup()
    return signalled


async def unless_held(service: Service, serving: Coroutine[Any, Any, None]) -> None:
    """Returns early once the installation is held or superseded."""
    watches = [_until([shard.database], held=True) for shard in service.shards]
    if service.region is None:
        watches.append(_watch_high_water(service))
    await run_together(serving, *watches)


async def _watch_high_water(service: Service) -> None:
    """Detect a database that is rolled back under a running service, whose writers refuse it."""
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        databases = [shard.database for shard in service.newest().shards]
        # An empty or unreadable database cannot be held. The writer logs why it refuses it.
        with suppress(UnavailableError, SettingsError, psycopg.Error):
            await hold_if_behind(databases, service.installation.high_water, service.clock())


async def _until(databases: Sequence[Database], *, held: bool) -> None:
    PROCESS_WORKERS.expect(_WORKER)
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        try:
            if bool(await restoration_of(databases)) == held:
                return
        except UnavailableError:
            pass
        except (Exception, asyncio.CancelledError) as error:
            if ends_this_task(error):
                raise
            # No supervisor restarts this watch, and the process would end with it.
            PROCESS_WORKERS.crashed(_WORKER, error)


async def _answer(request: web.BaseRequest) -> web.Response:
    if request.path == "/status":
        status = status_document("unavailable", "unavailable", [], system_clock())
        response = page_response(render(status))
    elif request.path == "/healthz":
        response = JSONResponse({"status": "ok"})
    elif wants_page(request.path, request.headers):
        response = outage_page(request.method, "The service is being restored from a backup.")
    else:
        detail = "The service is being restored. Retry with the same key."
        response = problem(503, "unavailable", detail, {"Retry-After": "30"})
    body = bytes(response.body)
    return web.Response(status=response.status_code, headers=dict(response.headers), body=body)
