"""Erases the payloads of a redacted payment's webhooks. Their ids stay, to stop redeliveries."""

from collections.abc import Collection

from psycopg import AsyncConnection

_FINISHED = """
subject = ANY(%(subjects)s) AND state <> 'waiting'
AND state IN ('done', 'ignored', 'canceled') AND due_at IS NULL
"""
# Each part has an index of its own.
_LEFT = """
SELECT subject FROM inbox JOIN inbox_payloads USING (number)
WHERE subject = ANY(%(subjects)s) AND state <> 'waiting'
UNION SELECT subject FROM inbox WHERE due_at IS NOT NULL AND subject = ANY(%(subjects)s)
"""


async def erase_payloads(
    connection: AsyncConnection, subjects: Collection[str], at_rest: Collection[str]
) -> set[str]:
    """Returns the subjects that still have a payload, because it may yet have money to book.

    A webhook that had no effect is kept for a second try, unless its subject is `at_rest`.
    """
    values = {"subjects": list(subjects)}
    await connection.execute(
        "INSERT INTO inbox_redacted SELECT unnest(%s::text[]) ON CONFLICT DO NOTHING",
        [sorted(subjects)],
    )
    await connection.execute(
        f"UPDATE inbox SET early = false WHERE early AND {_FINISHED}", {"subjects": list(at_rest)}
    )
    await connection.execute(
        "DELETE FROM inbox_payloads"
        f" WHERE number IN (SELECT number FROM inbox WHERE NOT early AND {_FINISHED})",
        values,
    )
    return {subject for (subject,) in await (await connection.execute(_LEFT, values)).fetchall()}
