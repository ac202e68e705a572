"""Cases, open and closed."""

from psycopg import AsyncConnection

from domain.cases import Case, CaseOpened
from domain.ids import book_of
from projections.model import Batch, ReadModel, upsert
from projections.paging import Page, PageRequest, fetch_page

_SCHEMA = """
CREATE TABLE cases (
    position   bigint NOT NULL,
    opened_at  bigint NOT NULL,
    amount     bigint,
    is_open    boolean NOT NULL,
    id         text COLLATE "C" PRIMARY KEY,
    book       text COLLATE "C" NOT NULL,
    kind       text NOT NULL,
    subject    text COLLATE "C" NOT NULL,
    summary    text NOT NULL,
    provider   text,
    payment_id text COLLATE "C",
    currency   text
);
CREATE INDEX ON cases (position);
CREATE INDEX ON cases (position) WHERE is_open;
"""


async def _project(batch: Batch) -> None:
    positions = {logged.stream: logged.position for logged in batch.events(CaseOpened)}
    rows = [
        {
            "id": case.id,
            "book": book_of(case.id),
            "position": positions.get(case.id, 0),
            "opened_at": case.opened.at,
            "is_open": case.is_open,
            **case.opened.model_dump(exclude={"at"}),
        }
        for case in batch.changed(Case).values()
    ]
    await upsert(batch, "cases", rows, first_only=("position",))


MODEL = ReadModel(_SCHEMA, _project)


async def cases(connection: AsyncConnection, page: PageRequest, *, is_open: bool | None) -> Page:
    select = "SELECT * FROM cases"
    return await fetch_page(connection, select, {"is_open = %s": is_open}, ("position",), page)
