"""Finds the home of each other residency domain, and authenticates calls between domains."""

import asyncio
import hmac
import ipaddress
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import structlog

from infra.security.sealing import derive_key
from infra.settings.base import SettingsError
from infra.settings.installation import Installation
from infra.settings.region import RegionSettings
from infra.tasks import end_tasks
from orchestration.ports import UnavailableError

if TYPE_CHECKING:
    # It is slow to import, and a command needs it only if there is another region or domain.
    import aiohttp

log = structlog.get_logger()

PROOF_HEADER = "counterfoil-from-domain"
ROLE_PATH = "/domain/role"

_REMEMBERED_SECONDS = 1.0


class ForeignDomain:
    """A client for another residency domain."""

    def __init__(self, installation: Installation, name: str, session: "aiohttp.ClientSession"):
        region = installation.settings.region
        settings = region.other_domains[name]
        secret = settings.secret.read(installation.folder)
        self.name = name
        self.session = session
        self.timeout_seconds = region.peer_wait_seconds
        # Each direction has its own proof, so neither a wrong URL nor an echo passes for a peer.
        self.proof = _proof(secret, region.domain, name)
        self._their_proof = _proof(secret, name, region.domain)
        self._urls = settings.urls
        self._search: asyncio.Task[str | None] | None = None
        self._found_at = 0.0
        self._trouble: str | None = None

    def has_sent(self, proof: str) -> bool:
        return hmac.compare_digest(proof.encode(), self._their_proof.encode())

    async def home(self) -> str:
        """The home's URL or, if it cannot be reached, a standby's, which still serves reads."""
        now = asyncio.get_running_loop().time()
        if not self._search or (self._search.done() and now > self._found_at + _REMEMBERED_SECONDS):
            self._search = asyncio.create_task(self._look())
        url = await asyncio.shield(self._search)
        if url is None:
            raise self.unreachable()
        return url

    def unreachable(self) -> UnavailableError:
        return UnavailableError(f"The residency domain {self.name!r} cannot be reached.")

    async def _look(self) -> str | None:
        import aiohttp

        asking = [asyncio.create_task(self._ask(url)) for url in self._urls]
        standby, trouble = None, None
        try:
            for answer in asyncio.as_completed(asking):
                try:
                    url, is_home = await answer
                except aiohttp.ClientResponseError as error:
                    trouble = f"it answers {error.status}: check its `urls` and `secret`"
                except (aiohttp.ClientError, TimeoutError):
                    trouble = trouble or "it does not answer"
                else:
                    self._trouble, standby = None, url
                    if is_home:
                        return url
        finally:
            await end_tasks(asking)
            self._found_at = asyncio.get_running_loop().time()
        if standby is None and trouble != self._trouble:
            self._trouble = trouble
            log.warning("domain_unreachable", domain=self.name, why=trouble)
        return standby

    async def _ask(self, url: str) -> tuple[str, bool]:
        import aiohttp

        async with self.session.get(
            url + ROLE_PATH,
            headers={PROOF_HEADER: self.proof},
            timeout=aiohttp.ClientTimeout(total=self.timeout_seconds),
            allow_redirects=False,
            raise_for_status=True,
        ) as response:
            role = await response.read()
        if role not in (b"home", b"standby"):
            raise aiohttp.ClientPayloadError
        return url, role == b"home"


def _proof(secret: str, sender: str, receiver: str) -> str:
    return f"{sender} {derive_key(secret, f'from {sender} to {receiver}').hex()}"


@asynccontextmanager
async def open_other_domains(installation: Installation) -> AsyncIterator[dict[str, ForeignDomain]]:
    async with proxy_session() as session:
        names = installation.settings.region.other_domains
        yield {name: ForeignDomain(installation, name, session) for name in names}


async def require_tls_in_public(region: RegionSettings) -> None:
    """Refuse plain HTTP to a public address, because API keys and the log are sent there."""
    abroad = [url for other in region.other_domains.values() for url in other.urls]
    for url in (region.peer_url, *abroad):
        if not url or urlsplit(url).scheme != "http":
            continue
        found = []
        # The name of a region that is down may not resolve, and this one has to start all the same.
        with suppress(OSError, UnicodeError):
            async with asyncio.timeout(region.peer_wait_seconds):
                found = await asyncio.get_running_loop().getaddrinfo(urlsplit(url).hostname, None)
        for *_, (address, *_) in found:
            if ipaddress.ip_address(address).is_global:
                raise SettingsError(
                    f"[region] names {url}, which is plain HTTP to the public address {address}. "
                    "Use https, or a private address."
                )


def proxy_session() -> "aiohttp.ClientSession":
    """A session for relaying many clients' requests, so it adds no headers and keeps no cookies."""
    import aiohttp

    return aiohttp.ClientSession(
        auto_decompress=False,
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=30),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
    )
