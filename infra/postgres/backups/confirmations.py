"""After data loss, disables whatever the lost events may have revoked, until it is confirmed.

Providers cannot tell us that a key was revoked, an IBAN replaced or a payout cancelled.
"""

from collections.abc import Collection, Sequence

from psycopg import AsyncConnection

from domain.core.refusals import RefusalError
from domain.core.values import Instant
from infra.postgres.database import Database

BANK_FILES, BANK_DETAILS, PAYOUTS = FOR_PAYOUTS = ("bank_files", "bank_details", "payouts")
UNPRIVILEGED = ("merchant", "metrics")
"""Keys with these roles keep working, because payments and monitoring must continue."""
UNCONFIRMED = "unconfirmed_after_loss"
TO_CONFIRM = (
    "Data was lost, so payouts, bank details, admin, finance and platform keys and operators are "
    "off until `counterfoil confirm`."
)

# A subject that is a stream needs no confirmation if it began after the loss.
_UNCONFIRMED = """
SELECT DISTINCT wanted FROM losses, unnest(%s::text[]) AS wanted
WHERE position >= coalesce(
    (SELECT position FROM event_keys WHERE stream_key = stream_key(wanted, 1)), 0)
  AND NOT EXISTS (SELECT FROM confirmations WHERE loss = until AND subject = wanted)
"""


async def unconfirmed(connection: AsyncConnection, subjects: Collection[str]) -> set[str]:
    cursor = await connection.execute(_UNCONFIRMED, [list(subjects)])
    return {subject for (subject,) in await cursor.fetchall()}


async def unconfirmed_for_payouts(databases: Sequence[Database]) -> set[str]:
    """A batch spans the shards, so a loss in one of them stops all payouts."""
    found: set[str] = set()
    for database in databases:
        found |= await database.query(unconfirmed, FOR_PAYOUTS)
    return found


async def require_confirmed(connection: AsyncConnection, credential_id: str) -> None:
    if await unconfirmed(connection, [credential_id]):
        detail = (
            "Data was lost, and this credential may have been revoked in it. It is off until "
            "somebody runs `counterfoil confirm` for it."
        )
        raise RefusalError("forbidden", UNCONFIRMED, detail)


async def confirm(database: Database, subjects: Collection[str], actor: str, now: Instant) -> None:
    await database.run(
        "INSERT INTO confirmations SELECT until, unnest(%s::text[]), %s, %s FROM losses"
        " WHERE position IS NOT NULL ON CONFLICT DO NOTHING",
        [list(subjects), actor, now],
    )
