"""The read model of reconciliation cases, both open and closed."""

from collections.abc import Collection
from typing import Any

from psycopg import AsyncConnection
from psycopg.rows import dict_row

from domain.core.ids import book_of
from domain.core.values import SECOND, Instant, rfc3339
from domain.operations.cases import Case, CaseClosed, CaseOpened, ResolutionProposed
from projections.model import Batch, ReadModel, insert
from projections.paging import Page, PageRequest, fetch_page

_SCHEMA = """
CREATE TABLE cases (
    position   bigint NOT NULL,
    opened_at  bigint NOT NULL,
    -- When it was last closed, even if it has been opened again since.
    closed_at  bigint,
    amount     bigint,
    closings   integer NOT NULL,
    is_open    boolean NOT NULL,
    -- It has a note.
    explained  boolean NOT NULL,
    id         text COLLATE "C" PRIMARY KEY,
    book       text COLLATE "C" NOT NULL,
    kind       text NOT NULL,
    subject    text COLLATE "C" NOT NULL,
    summary    text NOT NULL,
    provider   text,
    payment_id text COLLATE "C",
    currency   text,
    evidence   text COLLATE "C",
    owner      text,
    notes      json NOT NULL,
    proposal   json,
    ending     json
);
CREATE INDEX ON cases (opened_at, position);
CREATE INDEX ON cases (opened_at, position) WHERE is_open;
CREATE INDEX ON cases (subject) WHERE is_open;
CREATE INDEX ON cases (payment_id) WHERE payment_id IS NOT NULL;
CREATE INDEX ON cases (evidence) WHERE evidence IS NOT NULL;
"""

ORDER = ("opened_at", "position")
"""Ordered by time first, so that pages from several shards can be merged."""

_CHANGING = (
    "amount closings is_open explained summary payment_id currency owner notes proposal ending"
)
_UPDATE = (
    "ON CONFLICT (id) DO UPDATE SET closed_at = coalesce(excluded.closed_at, cases.closed_at)"
    + "".join(f", {column} = excluded.{column}" for column in _CHANGING.split())
)
_PUBLIC_FIELDS = "id kind summary provider payment_id subject amount currency owner proposal ending"


def _proposal(proposal: ResolutionProposed) -> dict[str, Any]:
    document = proposal.model_dump(exclude={"remedy": {"splits", "matches"}})
    if matches := proposal.remedy.matches:
        document["remedy"]["items"] = [each.item for each in matches]
    if splits := proposal.remedy.splits:
        shown = {"merchant_id", "amount", "fee"}
        document["remedy"]["splits"] = [each.model_dump(include=shown) for each in splits]
    return document


async def _project(batch: Batch) -> None:
    positions = {logged.stream: logged.position for logged in batch.events(CaseOpened)}
    closed_at = {logged.stream: logged.recorded_at for logged in batch.events(CaseClosed)}
    rows = [
        {
            "id": case.id,
            "book": book_of(case.id),
            "position": positions.get(case.id, 0),
            "opened_at": case.opened.at,
            "closed_at": closed_at.get(case.id),
            "is_open": case.is_open,
            "closings": case.closings,
            "explained": bool(case.notes),
            "owner": case.owner,
            "notes": [note.model_dump() for note in case.notes],
            "proposal": case.proposal and _proposal(case.proposal),
            "ending": case.closed and case.closed.model_dump(),
            **case.opened.model_dump(exclude={"at"}),
        }
        for case in batch.changed(Case).values()
    ]
    await insert(batch, "cases", rows, _UPDATE)


MODEL = ReadModel(_SCHEMA, _project)


def case_document(row: dict[str, Any], now: Instant) -> dict[str, Any]:
    closed_at = None if row["is_open"] else row["closed_at"]
    return {
        **{name: row[name] for name in _PUBLIC_FIELDS.split()},
        "status": "open" if row["is_open"] else "closed",
        "opened_at": rfc3339(row["opened_at"]),
        "closed_at": closed_at and rfc3339(closed_at),
        "age_seconds": max(0, (closed_at or now) - row["opened_at"]) // SECOND,
        "notes": [note | {"at": rfc3339(note["at"])} for note in row["notes"]],
    }


async def cases(
    connection: AsyncConnection, page: PageRequest, *, is_open: bool | None, **equal: str | None
) -> Page:
    """`equal` filters by column: `kind`, `provider`, `owner` or `payment_id`."""
    conditions = {"is_open = %s": is_open} | {f"{name} = %s": equal[name] for name in equal}
    return await fetch_page(connection, "SELECT * FROM cases", conditions, ORDER, page, "opened_at")


async def cases_by_id(connection: AsyncConnection, ids: Collection[str]) -> list[dict[str, Any]]:
    return await _having(connection, "id = ANY(%s)", ids)


async def cases_on_evidence(
    connection: AsyncConnection, evidence: Collection[str]
) -> list[dict[str, Any]]:
    return await _having(connection, "evidence = ANY(%s) AND is_open", evidence)


async def open_among(connection: AsyncConnection, ids: Collection[str]) -> list[str]:
    query = "SELECT id, is_open FROM cases WHERE id = ANY(string_to_array(%s, ' '))"
    cursor = await connection.execute(query, [" ".join(ids)], prepare=False)
    return [case_id for case_id, is_open in await cursor.fetchall() if is_open]


async def _having(
    connection: AsyncConnection, condition: str, values: Collection[str]
) -> list[dict[str, Any]]:
    cursor = connection.cursor(row_factory=dict_row)
    await cursor.execute(f"SELECT * FROM cases WHERE {condition}", [list(values)])
    return await cursor.fetchall()
