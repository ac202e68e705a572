"""The attempt that each of a provider's ids belongs to.

A payment has about three such ids, so only a 128-bit hash of each is stored. The first half is of
the id in lower case, whatever its provider, so that the same index serves the console's search.
"""

from collections.abc import Collection
from hashlib import sha256
from typing import Any, NamedTuple

from psycopg import AsyncConnection

from domain.payments.attempt import (
    Attempt,
    AttemptDescribed,
    ProviderRefCorrected,
    ResponseRecorded,
)
from projections.keys import PAYMENT_ID, array, key_range, payment_key, short_name
from projections.model import Batch, ReadModel, insert

_SCHEMA = f"""
CREATE TABLE stored_provider_refs (
    ref_key     uuid PRIMARY KEY,
    payment_key uuid NOT NULL,
    -- The attempt's, or null for `-PROVIDER-1`.
    name        text COLLATE "C"
);
CREATE VIEW provider_refs AS SELECT *, {PAYMENT_ID} AS payment_id FROM stored_provider_refs;
"""

# LIMIT and OFFSET force an index lookup for each id, even if the planner's statistics are stale
# because the table has just grown.
_BY_KEY = """
SELECT place, payment_id, name FROM unnest(%s::uuid[]) WITH ORDINALITY AS wanted (key, place),
LATERAL (SELECT payment_id, name FROM provider_refs WHERE ref_key = key LIMIT 1) AS found
"""
_AT_ANY_PROVIDER = """
SELECT place, ref_key, provider, id
FROM unnest(%s::uuid[], %s::uuid[]) WITH ORDINALITY AS wanted (first, last, place),
LATERAL (SELECT * FROM provider_refs WHERE ref_key BETWEEN first AND last OFFSET 0) AS refs,
LATERAL (
    SELECT provider, id FROM attempts WHERE payment_key = refs.payment_key
      AND name = coalesce(refs.name, '-' || provider COLLATE "C" || '-1') OFFSET 0
) AS found
"""


def _spelling(ref: str) -> str:
    # Only ASCII letters are folded, as in the other indexes that the search uses.
    return sha256(ref.encode().lower()).hexdigest()[:16]


def _key(provider: str, ref: str) -> str:
    return _spelling(ref) + sha256(f"{provider} {ref}".encode()).hexdigest()[:16]


def keys_like(ref: str) -> tuple[str, str]:
    """The range of `ref_key` that holds this id at any provider, and in any letter case."""
    return key_range(_spelling(ref))


async def _project(batch: Batch) -> None:
    """A provider's id maps to the first attempt that it was seen on, until it is corrected."""
    attempts = batch.changed(Attempt)
    rows: list[dict[str, Any]] = []
    for logged in batch.events(ResponseRecorded, AttemptDescribed, ProviderRefCorrected):
        event: Any = logged.event
        attempt = attempts[logged.stream]
        provider, payment_id = attempt.provider, attempt.payment_id
        key, name = payment_key(payment_id), short_name(attempt.id, payment_id)
        stored = None if name == f"-{provider}-1" else name
        if type(event) is ProviderRefCorrected:
            await insert(batch, "stored_provider_refs", rows, "ON CONFLICT DO NOTHING")
            was = _key(provider, event.was) if event.was else None
            await batch.connection.execute(
                "DELETE FROM stored_provider_refs WHERE ref_key = %s"
                " OR (ref_key = %s AND payment_key = %s AND name IS NOT DISTINCT FROM %s)",
                [_key(provider, event.provider_ref), was, key, stored],
            )
            rows, refs = [], [event.provider_ref]
        elif type(event) is AttemptDescribed:
            refs = list(event.aliases)
        else:
            refs = [event.answer.provider_ref, *event.answer.aliases]
        rows += [
            {"ref_key": _key(provider, ref), "payment_key": key, "name": stored}
            for ref in refs
            if ref
        ]
    await insert(batch, "stored_provider_refs", rows, "ON CONFLICT DO NOTHING")


MODEL = ReadModel(_SCHEMA, _project)


async def owners(
    connection: AsyncConnection, provider: str, refs: Collection[str]
) -> list[tuple[str, str, str]]:
    """Each of the provider's ids that is known, with its payment's id and its attempt's."""
    asked, found, first = list(refs), [], f"-{provider}-1"
    cursor = await connection.execute(_BY_KEY, [array([_key(provider, ref) for ref in asked])])
    for place, payment_id, stored in await cursor.fetchall():
        name = stored or first
        found.append((asked[place - 1], payment_id, payment_id + name if name < "0" else name))
    return found


class Holder(NamedTuple):
    provider: str
    attempt_id: str


async def holders(connection: AsyncConnection, refs: Collection[str]) -> list[Holder]:
    """The attempts that have these ids, at whichever provider."""
    asked = list(refs)
    ranges = list(map(keys_like, asked))
    bounds = [array(first for first, _ in ranges), array(last for _, last in ranges)]
    cursor = await connection.execute(_AT_ANY_PROVIDER, bounds)
    return [
        Holder(provider, attempt_id)
        for place, key, provider, attempt_id in await cursor.fetchall()
        if key.hex == _key(provider, asked[place - 1])
    ]
