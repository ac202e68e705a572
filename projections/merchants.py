"""Merchants, API keys, and what operators have decided about providers."""

from typing import Any, NamedTuple

import orjson
from psycopg import AsyncConnection
from psycopg.rows import dict_row

from domain.merchants.keys import KeyIssued, KeyRevoked, Role
from domain.merchants.merchant import Merchant, MerchantCreated, MerchantProfile
from domain.routing.platform import Platform, ProviderModeSet
from projections.model import Batch, ReadModel, insert, upsert
from projections.paging import Page, PageRequest, fetch_page

_SCHEMA = """
CREATE TABLE merchants (
    created_at   bigint NOT NULL,
    -- The id's digits. They order merchants of the same instant, whatever their shards.
    number       bigint NOT NULL,
    revision     bigint NOT NULL,
    -- When its payout schedule was set, if it has one.
    scheduled_at bigint,
    id           text COLLATE "C" PRIMARY KEY,
    parent_id    text COLLATE "C",
    profile      json NOT NULL,
    sub_accounts json
);
CREATE INDEX ON merchants (created_at, number);
CREATE INDEX ON merchants (id) WHERE sub_accounts IS NOT NULL;
CREATE INDEX ON merchants (id) WHERE scheduled_at IS NOT NULL;
CREATE INDEX ON merchants (scheduled_at) WHERE scheduled_at IS NOT NULL;

CREATE TABLE api_keys (
    sequence   bigint NOT NULL,
    created_at bigint NOT NULL,
    revoked_at bigint,
    id         text COLLATE "C" PRIMARY KEY,
    book       text COLLATE "C" NOT NULL,
    digest     text COLLATE "C" NOT NULL UNIQUE,
    role       text NOT NULL,
    created_by text NOT NULL,
    label      text
);
CREATE INDEX ON api_keys (book, sequence);

CREATE TABLE provider_modes (provider text PRIMARY KEY, mode text NOT NULL, why text NOT NULL);
"""

ORDER = ("created_at", "number")
NAME = "coalesce(profile->'sealed_name', profile->'name')"
"""SQL for a merchant's name as JSON, which is sealed unless an earlier release stored it."""


async def _project(batch: Batch) -> None:
    created = {logged.stream: logged for logged in batch.events(MerchantCreated)}
    merchants = [
        {
            "id": merchant.id,
            "number": int(merchant.id[4:], 16),
            "created_at": created[merchant.id].recorded_at if merchant.id in created else 0,
            "profile": merchant.profile.model_dump(exclude_none=True),
            "revision": merchant.revision,
            "scheduled_at": (schedule := merchant.profile.payout_schedule) and schedule.set_at,
            "parent_id": merchant.parent_id,
            "sub_accounts": dict(merchant.sub_accounts) or None,
        }
        for merchant in batch.changed(Merchant).values()
    ]
    await upsert(batch, "merchants", merchants, first_only=("created_at",))

    keys = [
        {"id": e.stream, "book": e.book, "sequence": e.sequence, "created_at": e.recorded_at}
        | {"created_by": e.actor, **e.event.model_dump()}
        for e in batch.events(KeyIssued)
    ]
    await insert(batch, "api_keys", keys)
    for revoked in batch.events(KeyRevoked):
        await batch.connection.execute(
            "UPDATE api_keys SET revoked_at = %s WHERE id = %s",
            [revoked.recorded_at, revoked.stream],
        )

    modes = {e.event.provider: e.event.model_dump() for e in batch.events(ProviderModeSet)}
    await upsert(batch, "provider_modes", list(modes.values()), key=("provider",))


MODEL = ReadModel(_SCHEMA, _project, revision=2)


class Caller(NamedTuple):
    """The API key that a request was made with."""

    key_id: str
    book: str
    role: Role
    owner: str
    """The book itself, or its parent if it is a sub-account."""


async def caller(connection: AsyncConnection, digest: str) -> Caller | None:
    cursor = await connection.execute(
        "SELECT id, book, role, coalesce((SELECT parent_id FROM merchants WHERE id = book), book)"
        " FROM api_keys WHERE digest = %s AND revoked_at IS NULL",
        [digest],
    )
    row = await cursor.fetchone()
    return Caller(*row) if row else None


async def keys(connection: AsyncConnection, book: str, page: PageRequest) -> Page:
    select = "SELECT id, sequence, role, label, created_by, created_at, revoked_at FROM api_keys"
    return await fetch_page(connection, select, {"book = %s": book}, ("sequence",), page)


async def keys_issued_by(connection: AsyncConnection, actors: list[str]) -> list[tuple[str, bool]]:
    """The non-merchant keys that these actors issued, each with whether it is still active."""
    cursor = await connection.execute(
        "SELECT id, revoked_at IS NULL FROM api_keys WHERE created_by = ANY(%s) AND role <> %s"
        " ORDER BY sequence",
        [actors, "merchant"],
    )
    return await cursor.fetchall()


def merchant_from(row: dict[str, Any]) -> Merchant:
    profile = MerchantProfile.model_validate_json(orjson.dumps(row["profile"]))
    return Merchant(
        row["id"], profile, row["revision"], row["parent_id"], row["sub_accounts"] or {}
    )


async def merchants(
    connection: AsyncConnection,
    page: PageRequest,
    only: str | None = None,
    among: list[str] | None = None,
) -> Page:
    conditions = {"id = %s": only, "id = ANY(%s)": among}
    return await fetch_page(connection, "SELECT * FROM merchants", conditions, ORDER, page)


async def row_versions(connection: AsyncConnection) -> list[tuple[str, str]]:
    """Every merchant's id, with a value that changes whenever its row does."""
    return await (await connection.execute("SELECT id, xmin::text FROM merchants")).fetchall()


async def names(connection: AsyncConnection, ids: list[str]) -> dict[str, Any]:
    query = f"SELECT id, {NAME} FROM merchants WHERE id = ANY(%s)"
    return dict(await (await connection.execute(query, [ids])).fetchall())


async def merchant(connection: AsyncConnection, merchant_id: str) -> Merchant | None:
    rows = (await merchants(connection, PageRequest(1), merchant_id)).rows
    return merchant_from(rows[0]) if rows else None


async def parents(connection: AsyncConnection) -> list[Merchant]:
    cursor = connection.cursor(row_factory=dict_row)
    await cursor.execute("SELECT * FROM merchants WHERE sub_accounts IS NOT NULL")
    return list(map(merchant_from, await cursor.fetchall()))


async def revisions(connection: AsyncConnection, ids: list[str]) -> dict[str, int]:
    query = "SELECT id, revision FROM merchants WHERE id = ANY(%s)"
    return dict(await (await connection.execute(query, [ids])).fetchall())


async def platform(connection: AsyncConnection) -> Platform:
    cursor = await connection.execute("SELECT provider, mode FROM provider_modes")
    return Platform(dict(await cursor.fetchall()))
