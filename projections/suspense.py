"""The suspense account by payment, as the journal has it."""

from psycopg import AsyncConnection

from domain.ledger.chart import SUSPENSE
from projections.postings import has_account

HAS_SUSPENSE = has_account(SUSPENSE)

POSTINGS = f"""
    SELECT book, payment_key, payment_id, kind, source,
           posting ->> 1 AS currency, -(posting ->> 2)::numeric AS held
    FROM entries, json_array_elements(postings) AS posting
    WHERE {HAS_SUSPENSE} AND posting ->> 0 = '{SUSPENSE}'
"""


async def cleared_by_payment(connection: AsyncConnection) -> list[tuple[str, dict[str, int]]]:
    """For each payment with a suspense balance or manual clearings, the amount each one cleared."""
    by_hand = "kind IN ('write_off', 'adjustment')"
    cursor = await connection.execute(
        f"""
        SELECT payment_id, coalesce(json_object_agg(source, -held) FILTER (WHERE {by_hand}), '{{}}')
        FROM ({POSTINGS}) AS postings WHERE payment_id IS NOT NULL
        GROUP BY 1 HAVING sum(held) <> 0 OR bool_or({by_hand})
        """
    )
    return await cursor.fetchall()
