"""Erases the payloads of a redacted payment's webhooks. Their ids stay, to stop redeliveries."""

from collections.abc import Collection, Mapping

from psycopg import AsyncConnection

from infra.inbox.store import IS_FINISHED, WITH_PAYLOAD

_FINISHED = f"subject = ANY(%(subjects)s) AND {IS_FINISHED}"
_LEFT = f"""
SELECT DISTINCT subject FROM inbox_events AS webhook {WITH_PAYLOAD}
WHERE subject = ANY(%(subjects)s) AND payload IS NOT NULL
UNION SELECT subject FROM inbox_spool WHERE subject = ANY(%(subjects)s)
"""


async def erase_payloads(
    connection: AsyncConnection, subjects: Mapping[str, tuple[str, str]], at_rest: Collection[str]
) -> set[str]:
    """Returns the subjects that still have a payload, because it may yet have money to book.

    Each subject comes with its redaction's owner and subject. A webhook that had no effect is kept
    for a second try, unless its subject is `at_rest`.
    """
    values = {"subjects": list(subjects)}
    rows = sorted((subject, *redaction) for subject, redaction in subjects.items())
    await connection.execute(
        "INSERT INTO inbox_redacted SELECT false, * FROM unnest(%s::text[], %s::text[], %s::text[])"
        " ON CONFLICT DO NOTHING",
        [list(column) for column in zip(*rows, strict=True)],
    )
    async with connection.transaction():
        for statement in (
            "UPDATE inbox_redacted SET has_payload = false"
            " WHERE has_payload AND subject = ANY(%(subjects)s)",
            f"UPDATE inbox_unfinished SET early = false WHERE early AND {_FINISHED}",
        ):
            await connection.execute(statement, {"subjects": list(at_rest)})
        await connection.execute(
            "DELETE FROM inbox_payloads"
            f" WHERE number = ANY(ARRAY(SELECT number FROM inbox WHERE NOT early AND {_FINISHED}))",
            values,
        )
    return {subject for (subject,) in await (await connection.execute(_LEFT, values)).fetchall()}


async def with_later_payloads(connection: AsyncConnection) -> list[tuple[str, str]]:
    """The owner and subject of each redaction after which a webhook was kept for a second try."""
    query = "SELECT DISTINCT payment_id, redacted_id FROM inbox_redacted WHERE has_payload"
    return await (await connection.execute(query)).fetchall()
