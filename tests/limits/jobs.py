"""Work for a capped process. It is apart from the tests, so that one need not import them."""

import asyncio
import json
from contextlib import suppress
from itertools import chain, repeat

from domain.core.values import SECOND
from infra.inbox.intake import Intake
from infra.providers.connections import MAX_REPLY_BYTES
from orchestration.ports import UnavailableError
from orchestration.providers import RawEvent
from tests.infra.providers.builders import APPROVALS, adapter, call
from tests.infra.providers.scripted import ok
from vault.cvcs import CvcCache
from vault.errors import RefusalError
from vault.exports import read_export

_HEAD = b"HTTP/1.1 200 OK\r\n"


def cards_in(path):
    with path.open("rb") as file:
        return sum(each.card is not None for each in read_export(file))


def _padded(protocol, size):
    return [ok(json.dumps(APPROVALS[protocol]).encode().ljust(size))]


ANSWERS = {
    "of 8 MiB": lambda protocol: _padded(protocol, MAX_REPLY_BYTES),
    "a byte longer": lambda protocol: _padded(protocol, MAX_REPLY_BYTES + 1),
    "an endless body": lambda _: chain([_HEAD + b"\r\n"], repeat(b" " * 60_000)),
    "endless chunks": lambda _: chain(
        [_HEAD + b"Transfer-Encoding: chunked\r\n\r\n"], repeat(b"ffff\r\n%b\r\n" % bytes(0xFFFF))
    ),
    "endless headers": lambda _: chain([_HEAD], repeat(b"More: x\r\n" * 5_000)),
    "a slow body": lambda _: chain([_HEAD + b"\r\n"], repeat(None)),
    "deep nesting": lambda _: [ok(b'{"a":[' * (MAX_REPLY_BYTES // 6))],
    "a long number": lambda _: [ok(b'{"amount": %b}' % (b"9" * 8_000_000))],
}


def authorize_against(answer):
    """What each adapter makes of a provider on loopback that gives this answer."""

    async def ask(protocol):
        async def serve(reader, writer):
            await reader.readuntil(b"\r\n\r\n")
            with suppress(OSError, asyncio.CancelledError):
                for piece in ANSWERS[answer](protocol):
                    writer.write(piece or b" ")
                    await writer.drain()
                    await asyncio.sleep(0 if piece else 0.05)
                await reader.read()

        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            provider = adapter(protocol, f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
            seconds = 1 if answer == "a slow body" else 60
            found = await provider.send(call(timeout=seconds * SECOND))
            await provider.close()
            return found.outcome, found.code

    async def both():
        return await asyncio.gather(ask("stripe"), ask("adyen"))

    return asyncio.run(both())


def authorize_each():
    return {answer: authorize_against(answer) for answer in ANSWERS}


async def _never_store(_):
    await asyncio.Event().wait()


def webhooks_kept_waiting(size):
    """How many are taken while the database does not answer."""

    async def fill():
        intake = Intake(_never_store)
        for taken in range(10**7):
            try:
                intake.store([("alpha", RawEvent(str(taken), "type", "subject", b"x" * size))])
            except UnavailableError:
                break
        return taken

    return asyncio.run(fill())


def cvcs_held():
    async def fill():
        cvcs = CvcCache(seconds=300)
        for held in range(10**7):
            try:
                cvcs.check_room()
            except RefusalError:
                break
            cvcs.hold(f"vt_{held:032x}", {"cvc": f"{held % 1000:03}"})
        return held

    return asyncio.run(fill())
