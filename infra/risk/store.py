"""The `fraud_checks` table, which every process of a shard shares, and the rescoring queue."""

import hmac
from collections.abc import Collection
from ipaddress import IPv6Address, ip_address
from typing import Any

import orjson

from domain.core.ids import book_of
from domain.core.values import MINUTE, Duration, Instant
from domain.payments.request import PaymentRequest
from domain.risk.policy import CACHE_LIFETIME, VELOCITY_WINDOW, LocalRules
from infra.postgres.database import Database
from infra.projector.reads import Reads
from infra.regions.freeze import InheritedWork
from infra.security.keyring import KeyringSealer
from infra.settings.installation import Installation
from orchestration.risk.ports import Check, CheckHistory, PendingRescore, Purchase, Shopper

_ROWS_PER_STATEMENT = 5000
_MAX_PAYMENT_LAG = MINUTE
"""How long a check's payment may take to reach the log, since the check begins first."""

# Each count stops at its limit, so a flood from one address costs no more than a shopper does.
_BEGIN = """
WITH begun AS (
    INSERT INTO fraud_checks (id, at, amount, currency, card, device, ip, details)
    VALUES (%(id)s, %(at)s, %(amount)s, %(currency)s, %(card)s, %(device)s, %(ip)s, %(details)s)
    -- One that was begun long ago and came to nothing may have lost its details by now.
    ON CONFLICT (id) DO UPDATE SET at = excluded.at, details = excluded.details
    WHERE fraud_checks.score_ppm IS NULL AND fraud_checks.at < %(stale)s
    RETURNING 1
)
SELECT EXISTS (SELECT FROM begun),
    (SELECT score_ppm FROM fraud_checks
     WHERE card = %(card)s AND device = %(device)s AND scored_at > 0 AND scored_at > %(fresh)s
       AND currency = %(currency)s AND amount >= %(amount)s
     ORDER BY scored_at DESC LIMIT 1),
""" + ",".join(
    f"""(SELECT count(*) + 1 FROM (
        SELECT FROM fraud_checks WHERE {kind} = %({kind})s AND at > %(since)s AND id <> %(id)s
        LIMIT %(per_{kind})s) AS recent)"""
    for kind in ("card", "device", "ip")
)


class Keys:
    """The keys that hash shoppers' identifiers and encrypt their details."""

    def __init__(self, installation: Installation) -> None:
        self._hashing = installation.key("fraud hashes")
        self.sealer = KeyringSealer(installation.keyring, "shopper details")

    def hash(self, *parts: Any) -> str:
        message = orjson.dumps(parts, option=orjson.OPT_SORT_KEYS)
        return hmac.digest(self._hashing, message, "sha256")[:16].hex()


def _network(address: str) -> str:
    """Groups IPv6 addresses by /64, since one household can use any address in its /64."""
    parsed = ip_address(address)
    if isinstance(parsed, IPv6Address):
        return str(parsed.ipv4_mapped or parsed.packed[:8].hex())
    return str(parsed)


class PostgresChecks:
    """Stores fraud checks, and reads cached scores and velocity counts from them."""

    def __init__(self, database: Database, keys: Keys, rules: LocalRules) -> None:
        self._database = database
        self._keys = keys
        self._rules = rules

    def prepare(
        self, payment_id: str, request: PaymentRequest, shopper: Shopper, now: Instant
    ) -> Check:
        vault = request.vault
        identity = (vault.fingerprint or vault.token) if vault else request.tokens
        if (method := request.method) and method.needs_no_token:
            # Its tokens are the same for every shopper, and a redirect does not say who will pay.
            identity = method.mandate.fingerprint if method.mandate else payment_id
        card = self._keys.hash("card", book_of(payment_id), identity)
        recurring = request.initiator != "shopper"
        purchase = Purchase(
            payment_id, now, request.amount, request.currency, recurring, card, shopper
        )
        asked = request.model_dump(
            exclude={"vault": {"cvc_until"}, "method": {"mandate"}, "sealed": True}
        )
        return Check(self._keys.hash("check", payment_id, asked), purchase)

    async def begin(self, check: Check) -> CheckHistory:
        purchase, keys = check.purchase, self._keys
        shopper, book = purchase.shopper, book_of(purchase.payment_id)
        values = {
            "id": check.id,
            "at": purchase.at,
            "amount": purchase.amount,
            "currency": purchase.currency,
            "card": purchase.card,
            "device": shopper.device_id and keys.hash("device", book, shopper.device_id),
            "ip": shopper.ip_address and keys.hash("ip", book, _network(shopper.ip_address)),
            "details": keys.sealer.seal(orjson.dumps(purchase._asdict()).decode()),
            "stale": purchase.at - _MAX_PAYMENT_LAG // 2,
            "fresh": purchase.at - CACHE_LIFETIME,
            "since": purchase.at - VELOCITY_WINDOW,
            "per_card": self._rules.attempts_per_card,
            "per_device": self._rules.attempts_per_device,
            "per_ip": self._rules.attempts_per_ip,
        }
        (row,) = await self._database.fetch_all(_BEGIN, values)
        return CheckHistory(*row)

    async def score_of(self, check_id: str) -> int | None:
        row = await self._database.fetch_one(
            "SELECT score_ppm FROM fraud_checks WHERE id = %s", [check_id]
        )
        return row[0] if row else None

    async def keep_score(self, check_id: str, score_ppm: int, now: Instant) -> None:
        await self._database.run(
            "UPDATE fraud_checks SET score_ppm = %s, scored_at = %s, details = NULL WHERE id = %s",
            [score_ppm, now, check_id],
        )


class ProjectedQueue:
    """The payments that await rescoring.

    The queue is a read model, so it is as durable as the log. The shoppers' details are not.
    """

    def __init__(self, reads: Reads, keys: Keys) -> None:
        self._reads = reads
        self._keys = keys
        self._inherited = InheritedWork()

    async def oldest(self, limit: int, skip: Collection[str]) -> list[PendingRescore]:
        async with self._reads.fresh() as connection:
            skip = [*skip, *await self._inherited.frozen(connection)]
            cursor = await connection.execute(
                "SELECT s.payment_id, s.check_id, s.created_at, c.details, c.score_ppm"
                " FROM screenings s LEFT JOIN fraud_checks c ON c.id = s.check_id"
                " WHERE s.queued AND s.payment_id <> ALL(%s)"
                " ORDER BY s.created_at, s.position LIMIT %s",
                [skip, limit],
            )
            rows = await cursor.fetchall()
        return [
            PendingRescore(payment_id, check_id, since, self._unseal(details), score_ppm)
            for payment_id, check_id, since, details, score_ppm in rows
        ]

    def _unseal(self, details: str | None) -> Purchase | None:
        if details is None:
            return None
        try:
            fields = orjson.loads(self._keys.sealer.unseal(details))
        except ValueError:
            # The details are damaged or under another secret, which must not block the queue.
            return None
        return Purchase(**fields | {"shopper": Shopper(**fields["shopper"])})


async def erase_old(database: Database, now: Instant, keep_details_for: Duration) -> None:
    """Deletes expired checks. It uses no read model, so a broken one cannot delay the erasure."""
    for which, before in (
        ("details IS NOT NULL AND at", now - keep_details_for),
        ("details IS NULL AND coalesce(scored_at, at)", now - VELOCITY_WINDOW),
    ):
        deleted = _ROWS_PER_STATEMENT
        while deleted == _ROWS_PER_STATEMENT:
            async with database.pooled() as connection:
                cursor = await connection.execute(
                    "DELETE FROM fraud_checks WHERE id IN"
                    f" (SELECT id FROM fraud_checks WHERE {which} < %s LIMIT %s)",
                    [before, _ROWS_PER_STATEMENT],
                )
            deleted = cursor.rowcount


async def erase_unneeded(reads: Reads, now: Instant) -> None:
    """Erases shoppers' details for payments that were declined, canceled, reviewed or never
    made.
    """
    async with reads.fresh(60) as connection:
        await connection.execute(
            "UPDATE fraud_checks c SET details = NULL WHERE details IS NOT NULL AND at < %s"
            " AND NOT EXISTS (SELECT FROM screenings WHERE check_id = c.id AND wants_score)",
            [now - _MAX_PAYMENT_LAG],
        )
