"""A return URL on loopback, for a person who passes a challenge in a browser on this machine."""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

BROWSER_SECONDS = 300


@asynccontextmanager
async def return_page() -> AsyncIterator[tuple[str, asyncio.Queue[dict[str, str]]]]:
    """Yields the URL, and a queue of the parameters that the browser brings back to it."""
    returns: asyncio.Queue[dict[str, str]] = asyncio.Queue()

    async def back(request: web.Request) -> web.Response:
        form = {name: str(value) for name, value in (await request.post()).items()}
        returns.put_nowait({**request.query, **form})
        return web.Response(text="The result is in your terminal. You can close this page.")

    path = f"/{secrets.token_hex(8)}"
    app = web.Application()
    app.router.add_route("*", path, back)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        listener = socket.create_server(("127.0.0.1", 0))
        await web.SockSite(runner, listener).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}{path}", returns
    finally:
        await runner.cleanup()
