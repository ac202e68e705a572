"""The forms of HTTP response that the providers' client must read, and when it reuses a socket."""

import asyncio
import socket

import pytest
import uvloop

from domain.core.values import MINUTE
from infra.providers import connections
from infra.providers.connection import Connection
from infra.providers.transport import NoReplyError, Transport, deadline_in
from tests.infra.providers.scripted import CLOSE, RESET, Last, Scripted, ok
from tests.infra.providers.test_transport import self_signed

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n1\r\nc\r\n"


@pytest.fixture
async def transport(server):
    made = Transport(f"{server.url}/base", {}, Connection(api_key="key", max_connections=1))
    yield made
    await made.close()


def post(transport, path="/pay", key="key"):
    return transport.post(path, b"{}", content_type="a/b", key=key, deadline=deadline_in(MINUTE))


@pytest.mark.parametrize(
    ("response", "opened"),
    [
        pytest.param(ok(b"abc"), 1, id="with a length"),
        pytest.param(CHUNKED + b"0\r\n\r\n", 1, id="in chunks"),
        pytest.param(b"HTTP/1.1 103 Hints\r\nLink: x\r\n\r\n" + ok(b"abc"), 1, id="after a 1xx"),
        pytest.param(Last(b"HTTP/1.1 200 OK\r\n\r\nabc"), 2, id="ended by closing"),
        pytest.param(ok(b"abc", Connection="close"), 2, id="the last on its connection"),
        pytest.param(ok(b"abc") + ok(b"other"), 2, id="followed by one that is not asked for"),
    ],
)
async def test_each_request_gets_its_own_whole_response(server, transport, response, opened):
    server.play(response)
    for _ in range(2):
        reply = await post(transport)
        assert (reply.status, reply.body, reply.headers.get("link")) == (200, b"abc", None)
    assert (server.connections, server.seen[0].target) == (opened, "/base/pay")


@pytest.mark.parametrize(
    ("response", "code"),
    [
        pytest.param(Last(CHUNKED), "connection_lost", id="no last chunk"),
        pytest.param(b"HTTP/1.1 200 OK\r\nX: " + b"x" * 10**6, "answer_too_large", id="long head"),
    ],
)
async def test_a_response_that_does_not_end_may_have_been_acted_on(
    server, transport, response, code
):
    server.play(response)
    with pytest.raises(NoReplyError) as raised:
        await post(transport)
    assert (raised.value.code, raised.value.maybe_sent) == (code, True)


@pytest.mark.parametrize("fault", [RESET, CLOSE])
async def test_a_read_that_meets_a_dead_connection_is_repeated_once(server, transport, fault):
    server.play(ok(b"1"), fault, ok(b"2"), fault)
    bodies = [(await transport.get("/", deadline_in(MINUTE))).body for _ in range(2)]
    with pytest.raises(NoReplyError):
        await transport.get("/", deadline_in(MINUTE))
    assert (bodies, len(server.seen)) == ([b"1", b"2"], 5)


async def test_a_cancelled_request_frees_its_place_and_not_its_connection(server, transport):
    arrived = asyncio.Event()

    async def never(_):
        arrived.set()
        await asyncio.Event().wait()

    server.play(never, ok(b"mine"))
    cancelled = asyncio.create_task(post(transport))
    await arrived.wait()
    cancelled.cancel()
    assert (await post(transport)).body == b"mine"
    assert server.connections == 2


@pytest.mark.parametrize("parts", [{"path": "/a b"}, {"path": "/\r\nX: y"}, {"key": "a\r\nX: y"}])
async def test_text_that_would_change_the_request_is_never_sent(server, transport, parts):
    with pytest.raises(NoReplyError) as raised:
        await post(transport, **parts)
    assert (raised.value.maybe_sent, server.connections) == (False, 0)


def test_a_named_host_is_looked_up_again_and_reached_at_any_address_under_its_name(
    tmp_path, monkeypatch
):
    """On the event loop that `serve` uses, which has its own TLS."""
    monkeypatch.setattr(connections, "_ADDRESS_SECONDS", -1)
    tls, names, ports = self_signed(tmp_path, "127.0.0.2", "localhost"), [], []
    tls.sni_callback = lambda _socket, name, _context: names.append(name)

    class Resolving(uvloop.Loop):
        async def getaddrinfo(self, host, port, **_):
            found = ports if host == "localhost" else [port]
            return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", x)) for x in found]

    async def two_requests(refusing):
        settings = Connection(api_key="key", ca_file=str(tmp_path / "ca.pem"))
        transport = Transport(f"https://localhost:{refusing}", {}, settings)
        for body in (b"first", b"moved"):
            server = await Scripted().start(tls)
            server.play(ok(body, Connection="close"))
            ports[:] = refusing, int(server.url.rpartition(":")[2])
            assert (await post(transport)).body == body
            assert server.seen[0].headers["host"] == f"localhost:{refusing}"
            await server.stop()
        await transport.close()

    with socket.socket() as held, asyncio.Runner(loop_factory=Resolving) as runner:
        held.bind(("127.0.0.1", 0))
        runner.run(two_requests(held.getsockname()[1]))
    assert names == ["localhost"] * 2
