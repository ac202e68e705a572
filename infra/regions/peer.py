"""Calls to the domain's other region, signed with a key derived from the installation's secret."""

import base64
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson
from pydantic import TypeAdapter

from domain.recovery.regions import Renewal
from infra.event_store.rows import Row
from infra.regions.earlier_release import UNSIGNED, EarlierRelease, UnsignedRequest
from infra.regions.other_domains import proxy_session
from infra.regions.shard_state import ShardState
from infra.regions.signatures import DOMAIN_HEADER, Headers, SignedRequest
from infra.security.request_signing import RequestSigner
from infra.settings.installation import Installation
from orchestration.ports import UnavailableError

if TYPE_CHECKING:
    # It is slow to import, and a command needs it only if there is another region or domain.
    import aiohttp

OTHER_DOMAIN = "other_domain"

BULK_SECONDS = 30.0
# A webhook of the greatest size, written out in hexadecimal, is one line of a table's copy.
_LONGEST_LINE = 4 * 1024 * 1024


class PeerRefusedError(UnavailableError):
    def __init__(self, code: str, detail: str) -> None:
        super().__init__(f"The other region refused: {detail}")
        self.code = code


class PeerState(NamedTuple):
    """The other region's name, and the state of each of its shards."""

    name: str
    shards: list[ShardState]

    @property
    def is_home(self) -> bool:
        return self.shards[0].role == "home"

    def of_shard(self, number: int) -> ShardState:
        """A standby adds a shard first. Until the home has it too, it counts as empty there."""
        if number < len(self.shards):
            return self.shards[number]
        return self.shards[0]._replace(position=0, batch=0)


class Grant(NamedTuple):
    """The standby's reply to a request to renew the home's lease."""

    granted: bool
    shard_state: ShardState


_STATE, _GRANT = TypeAdapter(PeerState), TypeAdapter(Grant)


def dump(document: object) -> bytes:
    return orjson.dumps(document, default=_plain)


def _plain(value: Any) -> object:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else tuple(value)


class Peer:
    """The HTTP client for the other region. `api/http/region_calls.py` is the server."""

    def __init__(self, installation: Installation) -> None:
        region = installation.settings.region
        self.url = region.peer_url
        self.signer = RequestSigner(installation.keyring, "region requests")
        self.earlier_release = EarlierRelease(installation)
        self._domain = region.domain
        self._timeout_seconds = region.peer_wait_seconds
        self._session: aiohttp.ClientSession | None = None

    @property
    def session(self) -> "aiohttp.ClientSession":
        if self._session is None:
            self._session = proxy_session()
        return self._session

    @property
    def is_earlier(self) -> bool:
        """Whether it may still run 0.2.0."""
        return self.earlier_release.is_assumed

    def signed(
        self, target: tuple[str, str, bytes], headers: Headers, length: int | None
    ) -> SignedRequest | UnsignedRequest:
        """`target` is the method, the path and the query."""
        headers = [*headers, (DOMAIN_HEADER, self._domain)]
        unsigned = self.earlier_release.request(headers)
        return unsigned or SignedRequest(self.signer, target, headers, length)

    async def state(self) -> PeerState:
        return _STATE.validate_python(await self.call("state"))

    async def renew(self, shard: int, renewal: Renewal) -> Grant:
        return _GRANT.validate_python(await self.call("renew", shard=shard, renewal=renewal))

    async def step_down(self, epoch: int) -> PeerState:
        return _STATE.validate_python(await self.call("step_down", epoch=epoch))

    async def events(self, shard: int, after: int) -> list[Row]:
        rows = await self.call("events", BULK_SECONDS, shard=shard, after=after)
        decode = base64.b64decode
        return [Row._make([*fields, decode(state), decode(hash)]) for *fields, state, hash in rows]

    async def call(self, name: str, seconds: float | None = None, **arguments: object) -> Any:
        async with self.stream(name, seconds, **arguments) as content:
            return orjson.loads(await content.read())

    @asynccontextmanager
    async def stream(
        self, name: str, seconds: float | None = None, **arguments: object
    ) -> AsyncIterator["aiohttp.StreamReader"]:
        """`seconds` limits each wait for data, not the whole response."""
        import aiohttp

        path, body = f"/region/{name}", dump(arguments)
        request = self.signed(("POST", path, b""), [], len(body))
        try:
            async with self.session.post(
                f"{self.url}{path}",
                data=request.whole(body),
                headers=request.headers,
                timeout=aiohttp.ClientTimeout(
                    connect=self._timeout_seconds, sock_read=seconds or self._timeout_seconds
                ),
                allow_redirects=False,
                read_bufsize=_LONGEST_LINE,
            ) as response:
                if response.status not in (403, 409):
                    response.raise_for_status()
                    yield response.content
                    return
                problem = await response.json(content_type=None)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise UnavailableError("The other region cannot be reached.") from error
        if not (problem["code"] == UNSIGNED and isinstance(request, UnsignedRequest)):
            raise PeerRefusedError(problem["code"], problem["detail"])
        await self.earlier_release.end()
        async with self.stream(name, seconds, **arguments) as content:
            yield content

    async def close(self) -> None:
        if self._session:
            await self._session.close()
