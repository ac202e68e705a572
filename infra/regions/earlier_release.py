"""Works with a region that still runs 0.2.0, so that a pair can be upgraded one region at a time.

That release signs nothing, and sends a fixed key instead. A region that was migrated as part of a
pair sends that key too, until the other refuses it, and then never again. It accepts the key for
one call only, and only as the standby: the old home's request to renew its lease.
"""

import hmac
from collections.abc import AsyncIterable, AsyncIterator, Mapping

from domain.core.refusals import conflict
from domain.recovery.regions import Role
from infra.postgres.database import Database
from infra.regions.signatures import Headers
from infra.settings.installation import Installation

UNSIGNED = "unsigned_request"

_KEY_HEADER = "counterfoil-region-key"


class UnsignedRequest:
    """Stands in for a `SignedRequest`."""

    def __init__(self, key: str, headers: Headers) -> None:
        self.headers = [(_KEY_HEADER, key), *headers]

    def whole(self, body: bytes) -> bytes:
        return body

    def streamed(self, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        return aiter(chunks)


class EarlierRelease:
    """Tracks whether the other region still runs 0.2.0, and handles its unsigned requests."""

    def __init__(self, installation: Installation) -> None:
        self._key = installation.key("regions").hex()
        self._house: Database | None = None
        """Set for as long as the other region is taken to run 0.2.0."""

    @property
    def is_assumed(self) -> bool:
        return self._house is not None

    async def load(self, house: Database) -> None:
        if await house.fetch_all("SELECT 1 FROM region WHERE other_is_earlier"):
            self._house = house

    async def end(self) -> None:
        if self._house:
            await self._house.run("UPDATE region SET other_is_earlier = false")
            self._house = None

    def request(self, headers: Headers) -> UnsignedRequest | None:
        return UnsignedRequest(self._key, headers) if self._house else None

    def admits(self, call: str, headers: Mapping[str, str], role: Role) -> bool:
        """False for a call without the key, which then needs a signature."""
        offered = headers.get(_KEY_HEADER, "").encode(errors="replace")
        if not hmac.compare_digest(offered, self._key.encode()):
            return False
        if self._house and (call, role) == ("renew", "standby"):
            return True
        detail = "It has been upgraded, and takes only signed requests. Upgrade this region too."
        raise conflict(UNSIGNED, detail)
