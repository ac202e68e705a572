"""Queries for importing and sweeping settlement lines.

A line need not be in its payment's shard, so no query joins lines to a merchant's tables. Files,
whole batches and the lines that have a case are in the house book's shard.
"""

from collections.abc import Collection, Sequence
from datetime import date
from typing import Any, NamedTuple

import orjson
from psycopg import AsyncConnection

from domain.core.values import Instant, rfc3339
from domain.settlement.allocation import Target
from domain.settlement.batch_parts import BatchPart
from domain.settlement.claims import BATCH_MISMATCH, MISSING
from domain.settlement.gaps import Gap
from domain.settlement.items import CAPTURES
from projections import provider_refs
from projections.paging import Page, PageRequest, fetch_page
from projections.payment_queries import by_id
from projections.periods import Blocker

_EACH = "json_array_elements_text(%(names)s::json) AS wanted (name)"

# LIMIT and OFFSET force an index lookup for each name, even if the planner's statistics are stale
# because the table has just grown.
_DISPUTED = f"""
SELECT name, attempt_id FROM {_EACH},
LATERAL (SELECT attempt_id FROM dispute_refs WHERE ref = name OFFSET 0) AS found
"""
_UNSETTLED = f"""
SELECT payment_id, kind, source, amount, currency, recorded_at FROM unsettled
WHERE provider = %(provider)s AND payment_id NOT IN (SELECT name FROM {_EACH})
  AND NOT EXISTS (SELECT FROM cases WHERE subject = unsettled.kind || ':' || source AND is_open
                  AND cases.kind = '{MISSING}' OFFSET 0)
"""
_JOIN_CASE = "LEFT JOIN LATERAL (SELECT * FROM cases WHERE id = case_id LIMIT 1) AS its ON true"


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
) -> list[tuple[str, Target]]:
    """Finds payments by providers' ids of attempts or, if `thorough`, by any id on a line."""
    if not names:
        return []
    owners = await provider_refs.owners(connection, provider, names)
    found = {name: Target(payment_id, attempt_id) for name, payment_id, attempt_id in owners}
    if thorough and (rest := [name for name in names if name not in found]):
        disputed = await _rows(connection, _DISPUTED, names=_names(rest))
        known = await by_id(connection, [*rest, *(attempt_id for _, attempt_id in disputed)])
        for name, attempt_id in disputed:
            if known[attempt_id].provider == provider:
                found.setdefault(name, Target(known[attempt_id].payment_id, attempt_id))
        for name in known.keys() & rest:
            found.setdefault(name, Target(known[name].payment_id, known[name].attempt_id))
    return list(found.items())


async def providers_knowing(connection: AsyncConnection, refs: Collection[str]) -> list[str]:
    return list({holder.provider for holder in await provider_refs.holders(connection, refs)})


async def importers(connection: AsyncConnection, sha256: str) -> dict[str, bool]:
    """Maps each provider that has imported files to whether it has imported this one."""
    query = """SELECT provider, bool_or(sha256 = %(sha256)s) FROM settlement_files
        WHERE status <> 'reversed' GROUP BY 1"""
    return dict(await _rows(connection, query, sha256=sha256))


async def known_lines(connection: AsyncConnection, ids: Collection[str]) -> list[str]:
    query = f"""SELECT name FROM {_EACH} CROSS JOIN LATERAL (
        SELECT FROM settlement_lines WHERE id = name AND state <> 'reversed' LIMIT 1) AS found"""
    return [found for (found,) in await _rows(connection, query, names=_names(ids))]


async def shard_history(connection: AsyncConnection) -> list[tuple[bool, bool]]:
    """One row: whether the shard has lines, and whether it was ever promoted or restored."""
    query = "SELECT EXISTS (SELECT FROM settlement_lines), epoch > 1 FROM shard"
    return await _rows(connection, query)


async def unfinished_imports(
    connection: AsyncConnection, last_day: date, ends_at: Instant
) -> list[Blocker]:
    """The unfinished imports that could still book entries up to this day.

    A lost file cannot be finished, so a later, complete export of the same days replaces it.
    """
    query = """
        SELECT id, received_at,
               format('%%s of %%s is not imported whole. Import it again, or abandon it with '
                      '`counterfoil settlement reverse`.', name, provider)
        FROM settlement_files AS file
        WHERE status = 'unfinished' AND lines > 0
          AND coalesce(first_day <= %(last_day)s, received_at < %(ends_at)s)
          AND NOT EXISTS (
            SELECT FROM settlement_files
            WHERE status = 'imported' AND provider = file.provider AND position > file.position
              AND lines >= file.lines
              AND coalesce(first_day <= file.first_day AND last_day >= file.last_day,
                           file.first_day IS NULL))
        UNION ALL
        SELECT id, received_at, format('%%s of %%s is being reversed.', name, provider)
        FROM settlement_files WHERE status = 'reversing'
        UNION ALL
        SELECT min(id), min(claimed_at),
               format('Lines of %%s are not posted yet: %%s. Import their file again.',
                      provider, count(*))
        FROM settlement_lines WHERE state = 'claimed' AND effective_at < %(ends_at)s
        GROUP BY provider"""
    rows = await _rows(connection, query, last_day=last_day, ends_at=ends_at)
    return [Blocker("unfinished_import", key, None, why, rfc3339(at)) for key, at, why in rows]


async def known_merchants(connection: AsyncConnection, ids: Collection[str]) -> list[str]:
    query = "SELECT id FROM merchants WHERE id = ANY(%(ids)s)"
    return [merchant_id for (merchant_id,) in await _rows(connection, query, ids=list(ids))]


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


async def lines_with_cases(connection: AsyncConnection, provider: str) -> list[tuple[str, str]]:
    """Each line that has a case, with the case's id, except closed cases in the house book."""
    query = f"""
        SELECT line.id, case_id FROM settlement_lines AS line {_JOIN_CASE}
        WHERE line.provider = %(provider)s AND case_id IS NOT NULL
          AND (is_open OR book IS DISTINCT FROM 'house')"""
    return await _rows(connection, query, provider=provider)


async def payments_with_held_lines(connection: AsyncConnection, provider: str) -> list[str]:
    query = (
        "SELECT DISTINCT payment_id FROM settlement_lines WHERE provider = %(provider)s"
        " AND case_id IS NOT NULL AND state = 'case' AND payment_id IS NOT NULL"
    )
    return [payment_id for (payment_id,) in await _rows(connection, query, provider=provider)]


class UnsettledItems(NamedTuple):
    """One provider's items that have neither a line nor a case."""

    provider: str
    held: Collection[str]
    """Payments that have a line held in a case, which may be the line that settles their item."""

    async def _find(
        self, connection: AsyncConnection, query: str, **values: Any
    ) -> list[Unsettled]:
        names = _names(self.held)
        rows = await _rows(connection, query, provider=self.provider, names=names, **values)
        return [Unsettled(*row) for row in rows]

    async def older(
        self, connection: AsyncConnection, until: Instant, most: int
    ) -> list[Unsettled]:
        query = f"{_UNSETTLED} AND recorded_at <= %(until)s ORDER BY recorded_at LIMIT %(most)s"
        return await self._find(connection, query, until=until, most=most)

    async def passed_over(
        self, connection: AsyncConnection, currency: str, span: Sequence[Instant], most: int
    ) -> list[Unsettled]:
        """Captures that were both requested and completed within this span of time."""
        query = f"""{_UNSETTLED} AND currency = %(currency)s AND kind = ANY(%(kinds)s)
            AND recorded_at > %(first)s AND recorded_at < %(last)s
            AND (SELECT created_at FROM attempts
                 WHERE payment_key = unsettled.payment_key AND id = source) > %(first)s
            ORDER BY recorded_at LIMIT %(most)s"""
        values = {"first": span[0], "last": span[1], "kinds": list(CAPTURES), "most": most}
        return await self._find(connection, query, currency=currency, **values)

    async def around(
        self, connection: AsyncConnection, currency: str, moment: Instant, most: int
    ) -> list[Unsettled]:
        """The first items from `moment` on, and the last few before it."""
        query = f"""
            ({_UNSETTLED} AND currency = %(currency)s AND recorded_at >= %(moment)s
             ORDER BY recorded_at LIMIT %(most)s) UNION ALL
            ({_UNSETTLED} AND currency = %(currency)s AND recorded_at < %(moment)s
             ORDER BY recorded_at DESC LIMIT %(most)s / 10)"""
        return await self._find(connection, query, currency=currency, moment=moment, most=most)


async def unreconciled_batches(connection: AsyncConnection, provider: str) -> list[BatchState]:
    """The settlement batches that have a remainder or an open case."""
    query = f"""
        SELECT batch.id, provider_account, batch, batch.currency, remainder, payouts > 0,
               touched_at, coalesce(is_open, false), coalesce(closings, 0)
        FROM settlement_batches AS batch
        LEFT JOIN cases ON evidence = batch.id AND kind = '{BATCH_MISMATCH}'
        WHERE batch.provider = %(provider)s AND (remainder <> 0 OR is_open)"""
    batches = map(BatchState._make, await _rows(connection, query, provider=provider))
    return [batch._replace(remainder=int(batch.remainder)) for batch in batches]


async def batch_parts(
    connection: AsyncConnection, provider: str, since: Instant, also: Collection[str]
) -> list[BatchPart]:
    """This shard's sums of the batches that have changed since then, and of those named."""
    query = """SELECT provider, provider_account, batch, currency, lines, remainder,
               payout_date::text, touched_at FROM settlement_batches
        WHERE provider = %(provider)s AND (touched_at >= %(since)s OR id = ANY(%(also)s))
        ORDER BY id"""
    rows = await _rows(connection, query, provider=provider, since=since, also=[*also])
    return [part._replace(net=int(part.net)) for part in map(BatchPart._make, rows)]


async def case_amounts(
    connection: AsyncConnection, provider: str, batch: BatchState
) -> list[tuple[str, int, int]]:
    """For each of a batch's lines that has a case: the case, the line's net, the case's amount."""
    query = f"""
        SELECT case_id, net, CASE WHEN its.currency = line.currency THEN amount ELSE net END
        FROM settlement_lines AS line {_JOIN_CASE}
        WHERE line.provider = %(provider)s AND case_id IS NOT NULL
          AND batch = %(batch)s AND line.currency = %(currency)s
          AND provider_account IS NOT DISTINCT FROM %(account)s
        ORDER BY line.position"""
    return await _rows(connection, query, provider=provider, **batch._asdict())


async def files(connection: AsyncConnection, page: PageRequest, *, provider: str | None) -> Page:
    select = "SELECT * FROM settlement_files"
    conditions = {"provider = %s": provider}
    return await fetch_page(connection, select, conditions, ("position",), page, "received_at")
