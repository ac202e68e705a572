"""Starts the demo's processes, and drives them by HTTP and command line as a user would."""

import asyncio
import json
import shlex
import sys
import tempfile
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from subprocess import PIPE
from typing import Any, TypeVar

import aiohttp
from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table

from api.http.server import listen, prepare_run, serving, url_of
from infra.settings.installation import Installation
from service.install import install
from service.parts import Service
from service.sandbox_link import control

# Without `-P`, an `api` folder in the user's working directory would shadow our package.
PYTHON = (sys.executable, "-P", "-m")

_TIMEOUT_SECONDS = 40

Document = dict[str, Any]
Found = TypeVar("Found")


class DemoError(Exception):
    """Something that the demo set out to show did not happen."""


@dataclass(eq=False, repr=False)
class Stage:
    """The running demo: helpers to call the service and the sandbox, and to print the results."""

    console: Console
    service: Service
    session: aiohttp.ClientSession
    _: KW_ONLY
    url: str
    sandbox_url: str
    admin_key: str

    def __post_init__(self) -> None:
        self.folder = self.service.installation.folder
        self.merchant: Document = {}
        self.sellers: list[Document] = []
        self._scenes = 0

    def scene(self, title: str) -> None:
        self._scenes += 1
        self.console.print(f"\n{self._scenes}. {title}", style="bold")

    def say(self, text: str, style: str | None = None) -> None:
        self.console.print(Padding(text, (0, 0, 0, 3), expand=False), style=style)

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """A heading that ends in `>` is aligned to the right."""
        columns = (
            Column(h.rstrip(">"), justify="right" if h.endswith(">") else "left", overflow="fold")
            for h in headings
        )
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in rows:
            table.add_row(*row)
        self.console.print(Padding(table, (0, 0, 0, 3), expand=False))

    def expect(self, holds: object, what: str) -> None:
        if not holds:
            raise DemoError(f"The demo expected {what}.")

    async def call(
        self,
        path: str,
        body: Document | None = None,
        key: str | None = None,
        *,
        account: str | None = None,
        method: str | None = None,
    ) -> Any:
        """A POST if there is a body, under the merchant's key unless another is given."""
        headers = {
            "Authorization": f"Bearer {key or self.merchant['api_key']}",
            "Idempotency-Key": uuid.uuid4().hex,
        }
        headers |= {"Counterfoil-Account": account} if account else {}
        method = method or ("GET" if body is None else "POST")
        async with self.session.request(method, self.url + path, json=body, headers=headers) as r:
            answer = await r.json(content_type=None)
        self.expect(r.ok, f"{method} {path} to succeed, but it gave {answer}")
        return answer

    async def pay(self, amount: int, currency: str, *providers: str, **more: Any) -> Document:
        method = {"provider_tokens": dict.fromkeys(providers, "pm_card_visa")}
        body = {"amount": amount, "currency": currency, "payment_method": method, **more}
        payment: Document = await self.call("/v1/payments", body)
        return payment

    async def until(self, payment: Document, key: str | None = None, **wanted: Any) -> Document:
        for _ in range(_TIMEOUT_SECONDS * 10):
            now: Document = await self.call(f"/v1/payments/{payment['id']}", key=key)
            if all(now[name] == value for name, value in wanted.items()):
                return now
            await asyncio.sleep(0.1)
        raise DemoError(f"The demo expected {wanted} of {now}.")

    async def eventually(self, look: Callable[[], Awaitable[Found]], what: str) -> Found:
        """Returns the first result that is not empty."""
        for _ in range(_TIMEOUT_SECONDS * 10):
            if found := await look():
                return found
            await asyncio.sleep(0.1)
        raise DemoError(f"The demo expected {what}.")

    async def sandbox(self, route: str, body: Document | None = None) -> bytes:
        return await control(self.sandbox_url, "GET" if body is None else "POST", route, body)

    async def charges(self, payment: Document) -> list[Document]:
        """What the providers' own books hold for a payment."""
        found = []
        for provider in self.service.providers:
            charges = json.loads(await self.sandbox(f"{provider}/charges"))["data"]
            found += [charge for charge in charges if charge["payment_id"] == payment["id"]]
        return found

    async def command(self, *words: str) -> Document:
        self.say(f"$ counterfoil {shlex.join(words)}", style="dim")
        process = await asyncio.create_subprocess_exec(
            *PYTHON, "api.cli", *words, "--json", "--dir", self.folder, stdout=PIPE, cwd=self.folder
        )
        output, _ = await process.communicate()
        self.expect(output, f"`counterfoil {words[0]}` to give a result")
        result: Document = json.loads(output)
        return result


@asynccontextmanager
async def child(*words: str) -> AsyncIterator[Document]:
    """Runs a program of ours that prints one line of JSON when it is ready."""
    process = await asyncio.create_subprocess_exec(*PYTHON, *words, stdout=PIPE)
    try:
        ready = await process.stdout.readline() if process.stdout else b""
        if not ready:
            raise DemoError(f"{words[0]} did not start.")
        yield json.loads(ready)
    finally:
        if process.returncode is None:
            process.terminate()
        await process.wait()


@asynccontextmanager
async def set_stage(
    console: Console, port: int, prepare: Callable[[Path], AbstractAsyncContextManager[None]]
) -> AsyncIterator[Stage]:
    """`prepare` gets the new installation's folder before it is served."""
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen("127.0.0.1", port))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="counterfoil-")))
        sandbox_url = (await stack.enter_async_context(child("devtools.sandbox", "--port", "0")))[
            "url"
        ]
        admin_key = await install(
            folder, actor="demo", sandbox_url=sandbox_url, database_url=None, schema="counterfoil"
        )
        await stack.enter_async_context(prepare(folder))
        url = url_of(listener)
        installation = Installation.load(folder)
        run = await prepare_run(installation, url)
        service = await stack.enter_async_context(serving(installation, listener, run))
        session = await stack.enter_async_context(aiohttp.ClientSession())
        yield Stage(
            console, service, session, url=url, sandbox_url=sandbox_url, admin_key=admin_key
        )
