"""Whether the process is alive, and whether it can serve."""

import asyncio

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from api.http.guard import service_of
from api.http.problems import documented
from infra.processes import SharedNumbers
from orchestration.ports import UnavailableError
from service.parts import Service
from service.serving_runs import is_leaving
from service.siblings import ShardState, state_of_all

_READY_WITHIN_SECONDS = 3
_WAS_READY = SharedNumbers(1)

public = APIRouter(tags=["Health"])
routers = [public]


class Health(BaseModel):
    status: str = "ok"


class Readiness(Health):
    shards_down: list[int] | None = None
    workers_failing: list[str] | None = Field(default=None, description="Of the shards down.")


@public.get("/healthz")
async def check_alive() -> Health:
    """Answers 200 while the process is running. It says nothing of the database."""
    return Health()


@public.get("/readyz", responses=documented(503), response_model_exclude_none=True)
async def check_ready(request: Request) -> Readiness:
    """Answers 200 when this process can take payments and answer reads.

    If only some shards are down, it answers `degraded`, so that a load balancer keeps it in
    service for the merchants of the others.
    """
    service = service_of(request)
    if hasattr(request.app.state, "leaving") or is_leaving():
        raise UnavailableError("This process is shutting down.")
    state, shards = await state_of_all(service), service.shards
    if not state.is_complete:
        raise UnavailableError("One of the service's processes does not answer.")
    if reason := _failing(state.failing):
        raise UnavailableError(reason)
    shard_problems = await asyncio.gather(*map(_shard_problem, shards, state.shards))
    down = [number for number, reason in enumerate(shard_problems) if reason]
    if all(shards[number].database.is_absent for number in down):
        _WAS_READY.cells[0] = 1
    if not down:
        return Readiness()
    if len(down) == len(shards) or not _WAS_READY.cells[0]:
        raise UnavailableError(str(shard_problems[down[0]]))
    failing = sorted({name for each in state.shards for name in each.failing})
    return Readiness(status="degraded", shards_down=down, workers_failing=failing or None)


def _failing(workers: set[str]) -> str | None:
    # Remove colons, because an error response is cut off at the first one.
    names = ", ".join(sorted(workers)).replace(":", " ")
    return f"Workers keep failing ({names})." if workers else None


async def _shard_problem(service: Service, state: ShardState) -> str | None:
    if reason := _failing(state.failing):
        return reason
    if not state.is_reachable:
        return "No writer can be reached."
    try:
        # The task is not cancelled at the time-out: cancelling a query also waits for a hung
        # server.
        reading = asyncio.ensure_future(service.reads.catch_up())
        reading.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait_for(asyncio.shield(reading), _READY_WITHIN_SECONDS)
    except UnavailableError as error:
        return str(error)
    except TimeoutError:
        return "The database or the read models are too slow."
    return None
