"""Limits how many reports are generated at once, and sends each as a complete file."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import IO
from weakref import WeakValueDictionary

from fastapi import Response
from fastapi.responses import StreamingResponse

from domain.core.ids import HOUSE
from finance.reports.erp import IMPORT_LAYOUTS
from finance.reports.report import Writer
from orchestration.ports import UnavailableError
from service import finance
from service.parts import Service

MEDIA_TYPES = {
    "json": "application/json",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    **dict.fromkeys(("csv", *IMPORT_LAYOUTS), "text/csv"),
    **dict.fromkeys(("table", "beancount"), "text/plain"),
}
_PLACES = 2
_WAIT_SECONDS = 30.0
_CHUNK_BYTES = 256 * 1024

# Each semaphore lives for as long as a request holds or awaits it.
_semaphores: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()


@asynccontextmanager
async def report_slot(book: str) -> AsyncIterator[None]:
    """Wait for a free slot, since a report takes a connection and CPU time.

    Merchants cannot crowd out finance, and one merchant cannot crowd out the others.
    """
    limits = {HOUSE: _PLACES} if book == HOUSE else {book: 1, "merchants": _PLACES}
    async with AsyncExitStack() as places:
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                for name, limit in limits.items():
                    semaphore = _semaphores.setdefault(name, asyncio.Semaphore(limit))
                    await places.enter_async_context(semaphore)
        except TimeoutError:
            raise UnavailableError("Too many reports are being made.") from None
        yield


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")


async def send_report(service: Service, book: str, write: Writer, form: str) -> Response:
    async with report_slot(book):
        file = await finance.produce(service, write)
    # Content-Length lets the client detect a truncated download.
    headers = {"Content-Length": str(file.seek(0, os.SEEK_END)), "Cache-Control": "no-store"}
    file.seek(0)
    return StreamingResponse(_chunks(file), 200, headers, MEDIA_TYPES[form])
