"""The payments that still need a provider, so that it cannot be taken out of the settings."""

from psycopg import AsyncConnection

from projections.keys import key_of

# What is due on a payment includes the lapse of a hold and the end of a shopper's challenge.
_UNRESOLVED = f"""
SELECT payment_id FROM attempts
WHERE status IN ('unknown', 'pending', 'queued') AND provider = %(provider)s
UNION
SELECT payment_id FROM due_work WHERE queue = %(provider)s
UNION
SELECT payment_id FROM (
    SELECT payment_id FROM due_work
    UNION
    SELECT payment_id FROM disputes WHERE status NOT IN ('won', 'lost')
) AS waiting
WHERE EXISTS (
    SELECT FROM attempts WHERE payment_key = {key_of("waiting.payment_id")}
    AND provider = %(provider)s AND status IN ('sent', 'requires_action', 'approved')
)
"""


async def unresolved_payments(connection: AsyncConnection, provider: str) -> tuple[int, str | None]:
    """How many there are, and the id of one."""
    query = f"SELECT count(*), min(payment_id) FROM ({_UNRESOLVED}) AS found"
    ((count, example),) = await (await connection.execute(query, {"provider": provider})).fetchall()
    return count, example
