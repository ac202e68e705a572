"""What importing and sweeping ask of the read models."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import orjson
from psycopg import AsyncConnection
from psycopg.rows import dict_row

from domain.settlement.claims import BATCH_MISMATCH, MISSING
from domain.settlement.gaps import Gap
from domain.settlement.items import CAPTURES
from domain.settlement.placing import Target
from domain.values import Instant
from projections.paging import Page, PageRequest, fetch_page

_EACH = "json_array_elements_text(%(names)s::json) AS wanted (name)"

# LIMIT keeps each probe a probe, whatever the planner believes of a table that has just grown.
_BY_REF = f"""
SELECT name, found.payment_id, found.id FROM {_EACH} CROSS JOIN LATERAL (
    SELECT payment_id, id FROM provider_refs JOIN attempts ON id = attempt_id
    WHERE ref = name AND provider_refs.provider = %(provider)s LIMIT 1
) AS found
"""
_BY_ANY_NAME = f"""
SELECT name, found.payment_id, found.id FROM {_EACH} CROSS JOIN LATERAL (
    SELECT payment_id, id FROM provider_refs JOIN attempts ON id = attempt_id
    WHERE ref = name AND provider_refs.provider = %(provider)s
    UNION ALL
    SELECT payment_id, id FROM dispute_refs JOIN attempts ON id = attempt_id
    WHERE ref = name AND provider = %(provider)s
    UNION ALL
    SELECT payment_id, id FROM attempts WHERE id = name
    UNION ALL
    SELECT id, NULL FROM payments WHERE id = name
    LIMIT 1
) AS found
"""

# An item is not missing while a line of its payment is a case: that line may well be its own.
_UNSETTLED = f"""
SELECT payment_id, kind, source, amount, currency, recorded_at FROM unsettled
WHERE provider = %(provider)s
  AND NOT EXISTS (SELECT FROM settlement_lines AS line
                  WHERE line.payment_id = unsettled.payment_id AND state = 'case' OFFSET 0)
  AND NOT EXISTS (SELECT FROM cases WHERE subject = unsettled.kind || ':' || source AND is_open
                  AND cases.kind = '{MISSING}' OFFSET 0)
"""


class Unsettled(NamedTuple):
    payment_id: str
    kind: str
    source: str
    amount: int
    currency: str
    recorded_at: Instant

    @property
    def gap(self) -> Gap:
        return Gap(self.payment_id, f"{self.kind}:{self.source}")


class BatchState(NamedTuple):
    id: str
    account: str | None
    batch: str
    currency: str
    remainder: int
    has_payout: bool
    touched_at: Instant
    case_is_open: bool
    closings: int


def _names(names: Collection[str]) -> str:
    return orjson.dumps(list(names)).decode()


async def _rows(connection: AsyncConnection, query: str, **values: Any) -> list[Any]:
    return await (await connection.execute(query, values)).fetchall()


async def targets(
    connection: AsyncConnection, provider: str, names: Collection[str], *, thorough: bool
) -> dict[str, Target]:
    """By the provider's ids of our attempts or, if thorough, by any id that a line can carry."""
    if not names:
        return {}
    query = _BY_ANY_NAME if thorough else _BY_REF
    rows = await _rows(connection, query, provider=provider, names=_names(names))
    return {name: Target(payment_id, attempt_id) for name, payment_id, attempt_id in rows}


async def providers_knowing(connection: AsyncConnection, refs: Collection[str]) -> set[str]:
    query = f"SELECT DISTINCT provider FROM {_EACH} JOIN provider_refs ON ref = name"
    return {provider for (provider,) in await _rows(connection, query, names=_names(refs))}


async def lines_in_state(
    connection: AsyncConnection,
    provider: str,
    state: str,
    *,
    after: int,
    before: Instant,
    most: int,
) -> list[tuple[int, str]]:
    """The positions and ids of lines that are `claimed` or a `case`, oldest first."""
    which = "state = 'claimed'" if state == "claimed" else "case_id IS NOT NULL AND state = 'case'"
    query = (
        f"SELECT position, id FROM settlement_lines WHERE provider = %(provider)s AND {which}"
        " AND position > %(after)s AND claimed_at <= %(before)s ORDER BY position LIMIT %(most)s"
    )
    return await _rows(connection, query, provider=provider, after=after, before=before, most=most)


async def lines_with_cases(
    connection: AsyncConnection, provider: str, also: Collection[str]
) -> list[tuple[str, str]]:
    """Each line whose case is open or among `also`, with that case."""
    query = """
        SELECT line.id, case_id FROM settlement_lines AS line JOIN cases ON cases.id = case_id
        WHERE line.provider = %(provider)s AND case_id IS NOT NULL
          AND (is_open OR case_id = ANY(%(also)s))"""
    return await _rows(connection, query, provider=provider, also=list(also))


async def overdue(
    connection: AsyncConnection, provider: str, *, since: Instant, until: Instant, most: int
) -> list[Unsettled]:
    query = (
        f"{_UNSETTLED} AND recorded_at BETWEEN %(since)s AND %(until)s"
        " ORDER BY recorded_at LIMIT %(most)s"
    )
    rows = await _rows(connection, query, provider=provider, since=since, until=until, most=most)
    return [Unsettled(*row) for row in rows]


async def passed_over(
    connection: AsyncConnection, provider: str, currency: str, span: Sequence[Instant], most: int
) -> list[Unsettled]:
    """Unsettled captures that were both asked for and done within this span of time."""
    query = f"""{_UNSETTLED} AND currency = %(currency)s AND kind = ANY(%(kinds)s)
        AND recorded_at > %(first)s AND recorded_at < %(last)s
        AND (SELECT created_at FROM attempts WHERE id = source) > %(first)s
        ORDER BY recorded_at LIMIT %(most)s"""
    values = {"first": span[0], "last": span[1], "kinds": list(CAPTURES), "most": most}
    rows = await _rows(connection, query, provider=provider, currency=currency, **values)
    return [Unsettled(*row) for row in rows]


async def around(
    connection: AsyncConnection, provider: str, currency: str, moment: Instant, most: int
) -> list[Unsettled]:
    """The first unsettled items from a moment on, then the last few before it."""
    query = f"""
        ({_UNSETTLED} AND currency = %(currency)s AND recorded_at >= %(moment)s
         ORDER BY recorded_at LIMIT %(most)s) UNION ALL
        ({_UNSETTLED} AND currency = %(currency)s AND recorded_at < %(moment)s
         ORDER BY recorded_at DESC LIMIT %(most)s / 10)"""
    values = {"provider": provider, "currency": currency, "moment": moment, "most": most}
    return [Unsettled(*row) for row in await _rows(connection, query, **values)]


async def batches_in_doubt(connection: AsyncConnection, provider: str) -> list[BatchState]:
    """Those with a remainder or an open case."""
    query = f"""
        SELECT batch.id, provider_account, batch, batch.currency, remainder, payouts > 0,
               touched_at, coalesce(is_open, false), coalesce(closings, 0)
        FROM settlement_batches AS batch
        LEFT JOIN cases ON evidence = batch.id AND kind = '{BATCH_MISMATCH}'
        WHERE batch.provider = %(provider)s AND (remainder <> 0 OR is_open)"""
    rows = await _rows(connection, query, provider=provider)
    return [BatchState(*row[:4], int(row[4]), *row[5:]) for row in rows]  # type: ignore[call-arg]


async def doubts(connection: AsyncConnection, provider: str, batch: BatchState) -> list[Any]:
    """For each of a batch's lines with an open case: its net, its case's kind and amount."""
    query = """
        SELECT net, cases.kind, CASE WHEN cases.currency = line.currency THEN amount ELSE net END
        FROM settlement_lines AS line JOIN cases ON cases.id = case_id
        WHERE line.provider = %(provider)s AND case_id IS NOT NULL AND is_open
          AND batch = %(batch)s AND line.currency = %(currency)s
          AND provider_account IS NOT DISTINCT FROM %(account)s
        ORDER BY line.position"""
    return await _rows(connection, query, provider=provider, **batch._asdict())


async def cases_on_evidence(
    connection: AsyncConnection, evidence: Collection[str]
) -> list[dict[str, Any]]:
    cursor = connection.cursor(row_factory=dict_row)
    query = "SELECT * FROM cases WHERE evidence = ANY(%s) AND is_open ORDER BY position"
    return await (await cursor.execute(query, [list(evidence)])).fetchall()


async def files(connection: AsyncConnection, page: PageRequest, *, provider: str | None) -> Page:
    select = "SELECT * FROM settlement_files"
    return await fetch_page(connection, select, {"provider = %s": provider}, ("position",), page)
