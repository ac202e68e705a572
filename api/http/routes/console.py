"""The way into the console, which has routes of its own and is no part of the API's document."""

import asyncio
from functools import cache
from importlib import import_module

from fastapi import APIRouter, Request, Response

router = APIRouter(include_in_schema=False)
routers = [router]


@cache
def _load() -> None:
    import_module("api.console.gate")


@router.api_route("/console", methods=["GET", "HEAD", "POST"])
@router.api_route("/console/{path:path}", methods=["GET", "HEAD", "POST"])
async def console(request: Request) -> Response:
    # A process that serves only payments never loads it, and payments do not wait while one does.
    if not _load.cache_info().currsize:
        await asyncio.to_thread(_load)
    from api.console.gate import answer

    return await answer(request)
