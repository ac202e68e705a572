"""Redactions, and whether each is complete."""

from collections.abc import Sequence

from psycopg import AsyncConnection

from domain.core.values import Instant
from domain.erasure.redactions import RedactionCompleted, RedactionRequested
from domain.payments.payment import Payment
from projections.model import Batch, ReadModel, upsert

_SCHEMA = """
CREATE TABLE redactions (
    at        bigint NOT NULL,
    completed boolean NOT NULL,
    subject   text COLLATE "C" PRIMARY KEY,
    owner_id  text COLLATE "C" NOT NULL,
    -- The key to the text of a payment's request.
    key       text COLLATE "C"
);
CREATE INDEX ON redactions (subject) WHERE NOT completed;
"""


async def _project(batch: Batch) -> None:
    streams = {each.stream for each in batch.events(RedactionRequested)}
    streams |= {each.stream for each in batch.events(RedactionCompleted)}
    rows = []
    for owner in (await batch.states(streams)).values() if streams else ():
        sealed = owner.request.sealed if type(owner) is Payment else None
        for subject, redaction in owner.redactions.items():
            key = sealed.key if sealed and subject == owner.id else None
            rows.append(
                redaction._asdict() | {"subject": subject, "owner_id": owner.id, "key": key}
            )
    await upsert(batch, "redactions", rows, key=("subject",))


MODEL = ReadModel(_SCHEMA, _project)


async def after(
    connection: AsyncConnection, subject: str, most: int, *, pending: bool
) -> list[tuple[str, str, Instant]]:
    """The owner, subject and time of the next ones, in the order of their subjects."""
    cursor = await connection.execute(
        "SELECT owner_id, subject, at FROM redactions WHERE subject > %s"
        f"{' AND NOT completed' * pending} ORDER BY subject LIMIT %s",
        [subject, most],
    )
    return await cursor.fetchall()


async def with_rows_left(connection: AsyncConnection) -> list[tuple[str, str]]:
    """The owner and subject of each complete one that has a key or evidence all the same."""
    cursor = await connection.execute(
        "SELECT owner_id, subject FROM redactions WHERE completed AND subject IN ("
        " SELECT subject FROM text_keys UNION ALL SELECT unnest(ARRAY[id, payment_id])"
        " FROM disputes WHERE id IN (SELECT dispute_id FROM dispute_evidence))"
        " UNION SELECT owner_id, redactions.subject FROM redactions"
        " JOIN text_keys ON text_keys.subject = key WHERE completed"
    )
    return await cursor.fetchall()


async def times(connection: AsyncConnection, subjects: Sequence[str]) -> dict[str, Instant]:
    query = "SELECT subject, at FROM redactions WHERE subject = ANY(%s)"
    return dict(await (await connection.execute(query, [list(subjects)])).fetchall())


async def count(connection: AsyncConnection) -> int:
    ((found,),) = await (await connection.execute("SELECT count(*) FROM redactions")).fetchall()
    return int(found)
