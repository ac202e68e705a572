"""What every adapter makes of a connection that fails, whatever its protocol."""

import asyncio
import datetime
import ipaddress
import socket
import ssl
import time

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from domain.core.values import MILLISECOND
from infra.providers import registry
from infra.providers.connections import MAX_REPLY_BYTES, ConnectionPool
from tests.infra.providers.builders import APPROVALS, call, intent, paths, replaced, result
from tests.infra.providers.scripted import CLOSE, HANG, RESET, Last, Scripted, ok, reply

pytestmark = pytest.mark.parametrize("protocol", registry.protocols())

HTML = b"<html><h1>Bad gateway</h1></html>"
SHORT = 100 * MILLISECOND


def gist(answer):
    return answer.outcome, answer.code, answer.outage


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize(
    ("step", "code", "outage"),
    [
        pytest.param(RESET, "connection_lost", True, id="reset"),
        pytest.param(CLOSE, "connection_lost", True, id="closed"),
        pytest.param(Last(ok(intent())[:-9]), "connection_lost", True, id="cut short"),
        pytest.param(Last(b"not http\r\n\r\n"), "connection_lost", True, id="not http"),
        pytest.param(reply(502, HTML), "http_502", True, id="502 page"),
        pytest.param(reply(403, HTML), "http_403", False, id="a proxy's 403"),
        pytest.param(reply(400, {"error": "no"}), "http_400", False, id="a proxy's 400"),
        pytest.param(ok(b'{"id": '), "unreadable_answer", True, id="garbage"),
        pytest.param(ok([]), "unreadable_answer", True, id="other json"),
        pytest.param(ok(b"[" * 100_000), "unreadable_answer", True, id="deep json"),
        pytest.param(ok(b" " * (MAX_REPLY_BYTES + 1)), "answer_too_large", True, id="huge"),
    ],
)
async def test_a_send_with_no_sound_answer_is_unknown(
    protocol, server, connect, step, code, outage
):
    server.play(step)
    assert gist(await connect(protocol).send(call())) == ("unknown", code, outage)
    assert len(server.seen) == 1


@pytest.mark.parametrize("step", [HANG, ok(intent())[:-9]], ids=["silent", "half an answer"])
async def test_a_time_out_after_connecting_is_unknown(protocol, server, connect, step):
    provider = connect(protocol)
    server.play(ok({}), step)
    await provider.send(call())
    assert gist(await provider.send(call(timeout=SHORT))) == ("unknown", "timeout", True)


async def test_a_refused_connection_is_not_processed(protocol, connect, closed_port):
    answer = await connect(protocol, closed_port).send(call())
    assert gist(answer) == ("not_processed", "connect_failed", True)


@pytest.mark.parametrize("fault", [RESET, CLOSE])
async def test_a_dead_pooled_connection_is_unknown_and_not_resent(protocol, server, connect, fault):
    provider = connect(protocol)
    server.play(ok(APPROVALS[protocol]), fault, ok(APPROVALS[protocol]))
    assert (await provider.send(call())).outcome == "approved"
    assert (await provider.send(call())).outcome == "unknown"
    assert (server.connections, len(server.seen)) == (1, 2)


async def test_a_time_out_in_the_queue_for_the_pool_is_never_sent(protocol, server, connect):
    provider, other = connect(protocol, max_connections=1), connect(protocol, max_connections=1)
    arrived, freed = asyncio.Event(), asyncio.Event()

    async def hold(_):
        arrived.set()
        await freed.wait()
        return ok(APPROVALS[protocol])

    server.play(hold, ok(APPROVALS[protocol]))
    first = asyncio.create_task(provider.send(call()))
    await arrived.wait()
    queued = await provider.send(call(reference="att_2", timeout=SHORT))
    assert gist(queued) == ("not_processed", "connect_timeout", True)
    assert (await other.send(call())).outcome == "approved"
    freed.set()
    assert (await first).outcome == (await provider.send(call())).outcome == "approved"
    assert {seen.headers["idempotency-key"] for seen in server.seen} == {"att_1"}


async def test_nothing_leaves_on_a_ready_connection_once_time_is_up(protocol, server, connect):
    provider = connect(protocol)
    server.play(ok(APPROVALS[protocol]))
    await provider.send(call())
    assert (await provider.send(call(timeout=0))).outcome == "not_processed"
    await provider.send(call())
    assert len(server.seen) == 2


async def test_nothing_leaves_if_the_loop_stalls_past_the_deadline(
    protocol, server, connect, monkeypatch
):
    provider = connect(protocol)
    server.play(ok(APPROVALS[protocol]))
    await provider.send(call())
    take = ConnectionPool.take

    async def take_and_stall(pool, *args, **options):
        connection = await take(pool, *args, **options)
        time.sleep(0.06)  # noqa: ASYNC251
        return connection

    with monkeypatch.context() as patch:
        patch.setattr(ConnectionPool, "take", take_and_stall)
        late = await provider.send(call(reference="att_2", timeout=50 * MILLISECOND))
    await provider.send(call())
    assert (late.outcome, late.code) == ("not_processed", "connect_timeout")
    assert {seen.headers["idempotency-key"] for seen in server.seen} == {"att_1"}


async def test_redirects_proxies_and_cookies_are_ignored(protocol, server, connect, monkeypatch):
    elsewhere = await Scripted().start()
    monkeypatch.setenv("http_proxy", elsewhere.url)
    monkeypatch.setenv("no_proxy", "")
    provider = connect(protocol, server.url.replace("127.0.0.1", "localhost"))
    server.play(reply(307, b"", Location=elsewhere.url, Set_Cookie="a=b"))
    answers = [await provider.send(call()) for _ in range(2)]
    await elsewhere.stop()
    assert {gist(answer) for answer in answers} == {("unknown", "http_307", True)}
    assert elsewhere.connections == 0
    assert server.seen[0].raw == server.seen[1].raw


@pytest.mark.parametrize("action", ["authorize", "capture", "void", "refund"])
async def test_a_resend_from_a_new_process_is_the_same_bytes(protocol, server, connect, action):
    for _ in range(2):
        await connect(protocol).send(call(action, descriptor="Café & co", save_for="recurring"))
    assert server.seen[0].raw == server.seen[1].raw
    assert server.seen[0].headers["idempotency-key"] == "att_1"


@pytest.mark.parametrize(
    ("action", "changes", "code"),
    [
        ("authorize", {"token": None}, "no_token"),
        ("authorize", {"reference": "a\r\nX: y"}, "bad_reference"),
        ("authorize", {"reference": "a" * 61}, "bad_reference"),
        ("authorize", {"customer": "cus_\ud800"}, "bad_text"),
        ("capture", {"approval_ref": None}, "no_approval_ref"),
        ("refund", {"approval_ref": "../payouts"}, "no_approval_ref"),
        ("void", {"approval_ref": None}, "no_approval_ref"),
    ],
)
async def test_what_can_never_be_sent_is_rejected(protocol, server, connect, action, changes, code):
    assert gist(await connect(protocol).send(call(action, **changes))) == ("rejected", code, False)
    assert server.connections == 0


async def test_no_damaged_answer_raises_or_gets_its_text_stored(protocol, server, connect):
    extra = {"networkTxReference": "1", "issuerCountry": "NL", "merchantAdviceCode": "03"}
    failure = {"type": "card_error", "code": "a", "decline_code": "b", "network_advice_code": "03"}
    sound = {
        "stripe": [
            intent("succeeded"),
            intent("requires_payment_method", last_payment_error=failure),
        ],
        "adyen": [
            result(code, refusalReasonCode="2", paymentMethod={"brand": "mc"}, additionalData=extra)
            for code in ("Authorised", "Refused")
        ],
    }[protocol]
    provider = connect(protocol)
    for document in sound:
        for path in paths(document):
            for value in (None, -1, 10**30, [], "<b>bad\0", "bad" * 100):
                server.play(ok(replaced(document, path, value)))
                assert "bad" not in (await provider.send(call())).model_dump_json()


async def test_check_names_an_address_that_does_not_answer(protocol, connect, closed_port):
    findings = await connect(protocol, closed_port, webhook_secrets=()).check()
    assert [(each.ok, each.check) for each in findings] == [
        (False, "address"),
        (False, "webhook secret"),
    ]


def self_signed(folder, address, *hosts):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    names = x509.SubjectAlternativeName(
        [x509.IPAddress(ipaddress.ip_address(address)), *map(x509.DNSName, hosts)]
    )
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "ca.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "ca.pem", folder / "key.pem")
    return context


@pytest.mark.parametrize(
    ("named", "ca_file", "expected"),
    [
        ("127.0.0.1", "ca.pem", ("approved", None)),
        ("127.0.0.1", None, ("not_processed", "tls_failed")),
        ("127.0.0.2", "ca.pem", ("not_processed", "tls_failed")),
        ("127.0.0.1", "missing.pem", ("not_processed", "ca_file_unreadable")),
    ],
)
async def test_only_a_trusted_certificate_for_the_host_gets_the_key(
    protocol, connect, tmp_path, named, ca_file, expected
):
    secure = await Scripted().start(self_signed(tmp_path, named))
    secure.play(ok(APPROVALS[protocol]))
    provider = connect(protocol, secure.url, ca_file=ca_file and str(tmp_path / ca_file))
    answer = await provider.send(call())
    await provider.close()
    await secure.stop()
    assert (answer.outcome, answer.code) == expected
    assert len(secure.seen) == (answer.outcome == "approved")


@pytest.mark.parametrize("fault", [RESET, CLOSE, HANG])
async def test_a_fault_under_tls_is_unknown_too(protocol, connect, tmp_path, fault):
    secure = await Scripted().start(self_signed(tmp_path, "127.0.0.1"))
    secure.play(ok(APPROVALS[protocol]), fault)
    provider = connect(protocol, secure.url, ca_file=str(tmp_path / "ca.pem"))
    answers = [await provider.send(made) for made in (call(), call(timeout=SHORT))]
    await secure.stop()
    assert [answer.outcome for answer in answers] == ["approved", "unknown"]
