"""Commands that share one connection to a writer, and what their senders learn when it fails."""

import asyncio
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest

from domain.core.events import BrokenInvariantError
from domain.core.refusals import RefusalError, conflict
from infra.event_store import forwarding
from infra.event_store.channel import MAX_LINES, Channel
from infra.event_store.forwarding import Forwarder, NotDeliveredError, codecs_for, receive_commands
from infra.projector.hurrying import HurryProjector
from infra.security.keyring import Keyring
from orchestration.ports import UnansweredError, UnavailableError

KEYRING = Keyring(lambda: "secret")


@asynccontextmanager
async def writer_that(decide, senders_keyring=KEYRING):
    forwarder = Forwarder(senders_keyring)
    async with receive_commands(decide, KEYRING, "127.0.0.1", 0) as address:
        yield lambda n, **more: forwarder.forward(address, HurryProjector(position=n, **more), None)
        await forwarder.close()


async def test_a_slow_command_holds_up_no_other_and_each_gets_its_own_result():
    released = asyncio.Event()

    async def decide(command, _):
        if command.position == 0:
            await released.wait()
        return command.position % 3 == 0

    async with writer_that(decide) as send:
        slow = asyncio.create_task(send(0))
        # Together they fill several messages.
        results = await asyncio.gather(*(send(n, actor="a b\n" * 1000) for n in range(1, 200)))
        assert results == [n % 3 == 0 for n in range(1, 200)] and not slow.done()
        released.set()
        assert await slow


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (conflict("busy", "Two\nlines."), RefusalError),
        (NotDeliveredError("no lease"), NotDeliveredError),
        (UnavailableError("no commit"), UnavailableError),
        (KeyError(), BrokenInvariantError),
    ],
)
async def test_a_failure_keeps_its_meaning(error, kind):
    async def decide(*_):
        raise error

    async with writer_that(decide) as send:
        with pytest.raises(kind) as raised:
            await send(1)
    assert type(raised.value) is kind
    assert kind is not RefusalError or raised.value.detail == "Two\nlines."
    assert kind is not UnavailableError or str(raised.value) == "no commit"


async def test_a_command_with_another_secret_is_never_decided():
    decided = []

    async def decide(command, _):
        decided.append(command)

    async with writer_that(decide, Keyring(lambda: "other")) as send:
        errors = await asyncio.gather(*map(send, range(MAX_LINES + 1)), return_exceptions=True)
    assert all(type(x) is NotDeliveredError and "secret is not the same" in str(x) for x in errors)
    assert not decided


async def test_a_message_that_arrives_again_is_not_decided_again(monkeypatch):
    decided, messages, forwarder = [], [], Forwarder(KEYRING)
    write = asyncio.StreamWriter.write

    def recording(writer, data):
        if b" HurryProjector " in data:
            messages.append((writer, data))
        write(writer, data)

    async def decide(command, _):
        decided.append(command.position)
        return True

    monkeypatch.setattr(asyncio.StreamWriter, "write", recording)
    async with receive_commands(decide, KEYRING, "127.0.0.1", 0) as address:
        await forwarder.forward(address, HurryProjector(position=1), None)
        ((its_connection, message),) = messages
        write(its_connection, message)
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(address).port)
        write(writer, b"counterfoil 0\n" + message)
        await reader.readline()
        _, answer = await Channel(reader, writer).receive()
        writer.close()
        with pytest.raises(NotDeliveredError):
            await forwarder.forward(address, HurryProjector(position=2), None)
        await forwarder.close()
    assert answer.startswith(b"0 undelivered") and decided == [1]


async def test_only_a_command_that_was_never_sent_counts_as_undelivered(monkeypatch):
    monkeypatch.setattr(forwarding, "_CLOSE_SECONDS", 0)
    arrived, forwarder, command = asyncio.Event(), Forwarder(KEYRING), HurryProjector(position=1)

    async def decide(*_):
        arrived.set()
        await asyncio.Event().wait()

    async with receive_commands(decide, KEYRING, "127.0.0.1", 0) as address:
        sent = asyncio.create_task(forwarder.forward(address, command, None))
        await arrived.wait()
    with pytest.raises(UnavailableError) as raised:
        await sent
    assert type(raised.value) is UnavailableError
    with pytest.raises(NotDeliveredError):
        await forwarder.forward("tcp://127.0.0.1:0", command, None)
    await forwarder.close()


async def test_a_silent_writer_is_given_up_and_connected_to_afresh(monkeypatch):
    async def decide(command, _):
        return command.position > 0 or await asyncio.Event().wait()

    monkeypatch.setattr(forwarding, "_CLOSE_SECONDS", 0)
    async with writer_that(decide) as send:
        with monkeypatch.context() as patch, pytest.raises(UnansweredError):
            patch.setattr(forwarding, "_ANSWER_SECONDS", 0.01)
            await send(0)
        assert await send(1)


def test_whatever_a_payment_leaves_out_on_the_way_comes_back_as_none():
    def model_fields(schema):
        if isinstance(schema, dict) and schema.get("type") == "model-field":
            yield schema["schema"]
        if isinstance(schema, dict | list | tuple):
            for part in schema.values() if isinstance(schema, dict) else schema:
                yield from model_fields(part)

    fields = list(model_fields(codecs_for("TakePayment")[1].core_schema))
    optional = [x for x in fields if "nullable" in (x["type"], x.get("schema", {}).get("type"))]
    assert len(optional) > 50
    assert [each for each in optional if each.get("default", "none given") is not None] == []
