import ssl
import threading
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from infra.notifications.addresses import AddressGuard
from infra.notifications.sender import Sender
from infra.notifications.signing import Signer
from infra.sealing import AesSealer
from orchestration.notifications.deliveries import Reception
from tests.notifications.support import delivery


async def send(url, seconds=10):
    sealer = AesSealer(bytes(32))
    guard = AddressGuard(allow_private=True, threads=1, look_up=lambda _: ["127.0.0.1"])
    async with Sender(guard, Signer(b"key"), sealer, lambda: 0, seconds) as sender:
        return await sender.send(delivery(sealed_url=sealer.seal(url)))


async def test_an_endpoint_that_never_answers_times_out(receiver):
    release = threading.Event()
    receiver.answer = lambda _: release.wait(30) and 200
    assert await send(receiver.url, 0.1) == Reception(error="timeout")
    release.set()


async def test_a_body_is_not_waited_for_and_headers_are_bounded(receiver):
    receiver.headers = {"Content-Length": str(10**12), "Content-Encoding": "gzip"}
    assert await send(receiver.url) == Reception(200)
    receiver.headers = {"Padding": "x" * 100_000}
    assert await send(receiver.url) == Reception(error="connection")


async def test_a_proxy_in_the_environment_is_not_used(new_receiver, monkeypatch):
    receiver, proxy = new_receiver(), new_receiver()
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, proxy.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)

    assert await send(receiver.url.replace("127.0.0.1", "shop.test")) == Reception(200)
    assert (len(receiver.calls), proxy.calls) == (1, [])


async def test_a_certificate_that_nobody_vouches_for_is_refused(receiver, tmp_path):
    key = ec.generate_private_key(ec.SECP256R1())
    name, now = x509.Name.from_rfc4514_string("CN=shop.test"), datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(days=1))
    pem = builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)
    pem += key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (tmp_path / "own.pem").write_bytes(pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "own.pem")
    receiver.socket = context.wrap_socket(receiver.socket, server_side=True)

    assert await send(f"https://shop.test:{receiver.server_port}") == Reception(error="tls")
    assert receiver.calls == []
