"""Stores shoppers' checkout details, sealed and outside the log, until they are not needed."""

import secrets

from domain.core.values import DAY, MINUTE, Instant
from infra.postgres.database import Database
from infra.projector.reads import Reads
from infra.security.keyring import Keyring, KeyringSealer
from orchestration.checkout_details import CheckoutDetails
from projections.keys import key_of

# A row is written before its payment, which may wait for a writer or be refused.
_TAKEN_WITHIN = 10 * MINUTE
# A payment waits for 3 days by default, and Adyen then takes a resend for 7.
_KEPT_AT_MOST = 10 * DAY

_PURPOSE = "checkout details"
_ROWS_AT_ONCE = 5000

_ERASE = f"""
DELETE FROM checkout_details WHERE id IN (
    SELECT kept.id FROM checkout_details kept
    LEFT JOIN payments ON payment_key = {key_of("kept.payment_id")}
    WHERE stored_at < %(too_old)s OR CASE
        WHEN payments.id IS NULL THEN stored_at < %(never_taken)s
        ELSE payments.status IN ('authorized', 'captured', 'canceled', 'failed') AND NOT EXISTS (
            SELECT FROM attempts WHERE attempts.payment_key = payments.payment_key
            AND action = 'authorize' AND attempts.status IN ('sent', 'unknown')
        )
    END
    LIMIT %(most)s
)
"""


async def store(
    database: Database, keyring: Keyring, payment_id: str, details: CheckoutDetails, now: Instant
) -> str:
    """Returns their id. It is random, since a digest of personal data could be guessed."""
    details_id = secrets.token_hex(12)
    sealed = KeyringSealer(keyring, _PURPOSE).seal(details.model_dump_json(exclude_none=True))
    await database.run(
        "INSERT INTO checkout_details VALUES (%s, %s, %s, %s)",
        [now, details_id, payment_id, sealed],
    )
    return details_id


async def discard(database: Database, details_id: str) -> None:
    await database.run("DELETE FROM checkout_details WHERE id = %s", [details_id])


async def load(
    database: Database, keyring: Keyring, payment_id: str, details_id: str
) -> CheckoutDetails | None:
    row = await database.fetch_one(
        "SELECT sealed FROM checkout_details WHERE id = %s AND payment_id = %s",
        [details_id, payment_id],
    )
    sealer = KeyringSealer(keyring, _PURPOSE)
    try:
        return CheckoutDetails.model_validate_json(sealer.unseal(row[0])) if row else None
    except ValueError:
        # A damaged row is as useless as an erased one.
        return None


async def erase_unneeded(reads: Reads, now: Instant) -> None:
    limits = {"too_old": now - _KEPT_AT_MOST, "never_taken": now - _TAKEN_WITHIN}
    erased = _ROWS_AT_ONCE
    while erased == _ROWS_AT_ONCE:
        async with reads.fresh(60) as connection:
            cursor = await connection.execute(_ERASE, limits | {"most": _ROWS_AT_ONCE})
        erased = cursor.rowcount
