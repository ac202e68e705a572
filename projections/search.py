"""The console's search: its indexes, and its queries for everything but payments.

Search stores no copy of a payment. An id that a page shortened is found by an index on its last
characters, and other systems' ids by indexes that ignore letter case.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from psycopg import AsyncConnection
from psycopg.rows import dict_row

from domain.settlement.claims import ClaimedLine, LineClaimed
from projections.model import Batch, ReadModel, insert

SHORT_ID_LENGTH = 10
"""How many of an id's last characters a page shows."""

# Seven characters are the most that fit in the smallest index entry.
_SCHEMA = """
CREATE INDEX ON disputes (right(id, 7));
CREATE INDEX ON cases (right(id, 7));
CREATE INDEX ON payouts (right(id, 7));
CREATE INDEX ON api_keys (right(id, 7));
CREATE INDEX ON incidents (right(id, 7));
CREATE INDEX ON settlement_files (right(id, 7));
CREATE INDEX ON dispute_refs (lower(ref));
CREATE INDEX ON settlement_batches (lower(batch COLLATE "C"));
CREATE INDEX ON settlement_lines (batch) WHERE batch IS NOT NULL;

-- The ids on settlement lines that no payment leads to: payouts, and lines with a case.
CREATE TABLE line_refs (
    line_id text COLLATE "C" NOT NULL,
    ref     text COLLATE "C" NOT NULL,
    PRIMARY KEY (line_id, ref)
);
CREATE INDEX ON line_refs (ref);
"""
_MAX_REF_LENGTH = 255


def _refs(claimed: ClaimedLine) -> Iterator[str]:
    line = claimed.line
    if line.kind == "payout" or claimed.case_id:
        ours = line.reference, line.operation_reference
        for ref in filter(None, (line.provider_ref, line.approval_ref, *line.aliases, *ours)):
            yield ref
            if line.kind == "payout":
                # A bank statement often has only the first word of a payout's description.
                yield from ref.split()[:1]


async def _project(batch: Batch) -> None:
    lines = batch.changed(ClaimedLine)
    if earlier := lines.keys() - {logged.stream for logged in batch.events(LineClaimed)}:
        await batch.connection.execute(
            "DELETE FROM line_refs WHERE line_id = ANY(string_to_array(%s, ' '))",
            [" ".join(earlier)],
        )
    rows = [
        {"line_id": line_id, "ref": ref}
        for line_id, claimed in lines.items()
        for ref in {each.lower()[:_MAX_REF_LENGTH] for each in _refs(claimed)}
    ]
    await insert(batch, "line_refs", rows)


MODEL = ReadModel(_SCHEMA, _project)

_OUR_ID = re.compile(
    r"(?:(?P<kind>[a-z]{3})_)?(?:…|\.{2,3})?"
    rf"(?P<digits>[0-9a-f]{{{SHORT_ID_LENGTH},32}})(-[\w-]+)?"
)
_BANK_REFERENCE = re.compile(r"po([0-9a-f]{32})")

HAS_ID = """right(id, 7) = right(%(digits)s, 7) AND id LIKE %(pattern)s"""
"""An SQL condition that takes the values of a `Term`."""


class Term(NamedTuple):
    """What was typed, with the part of one of our ids that it may be."""

    text: str
    digits: str | None
    pattern: str | None

    @classmethod
    def parse(cls, text: str) -> "Term":
        found = _OUR_ID.fullmatch(_BANK_REFERENCE.sub(r"pyo_\1", text.lower()))
        if found is None:
            return cls(text, None, None)
        return cls(text, found["digits"], f"{found['kind'] or ''}%{found['digits']}")


_OTHERS = f"""
WITH lines AS (
    SELECT * FROM settlement_lines WHERE id = ANY(ARRAY(
        SELECT line_id FROM line_refs WHERE ref = %(lower)s LIMIT %(limit)s))
), found (kind, id, title, status, amount, currency, batch) AS (
    SELECT 'merchant', id, id, NULL, NULL::bigint, NULL, NULL::bigint
    FROM merchants WHERE id = %(lower)s
    UNION SELECT 'case', id, summary, CASE WHEN is_open THEN 'open' ELSE 'closed' END,
                 amount, currency, NULL
    FROM cases WHERE ({HAS_ID}) OR id = ANY(ARRAY(SELECT case_id FROM lines))
    UNION SELECT 'payout', id,
                 CASE reference WHEN %(upper)s THEN reference
                      ELSE 'PO' || upper(substr(id, 5)) END,
                 stage, amount, currency, batch
    FROM payouts WHERE ({HAS_ID}) OR reference = %(upper)s
    UNION SELECT 'key', id, coalesce(label, role),
                 CASE WHEN revoked_at IS NOT NULL THEN 'revoked' END, NULL, NULL, NULL
    FROM api_keys WHERE {HAS_ID}
    UNION SELECT 'incident', id, title, status, NULL, NULL, NULL FROM incidents WHERE {HAS_ID}
    UNION SELECT 'file', id, name, NULL, NULL, NULL, NULL FROM settlement_files WHERE {HAS_ID}
    UNION SELECT 'provider_payout', file_id, concat_ws(' ', provider, batch), NULL,
                 -net, currency, NULL
    FROM lines WHERE kind = 'payout'
    UNION SELECT 'provider_payout', file_id, provider || ' ' || batch, NULL, NULL, NULL, NULL
    FROM settlement_batches AS paid, LATERAL (
        SELECT file_id FROM settlement_lines
        WHERE batch = paid.batch AND provider = paid.provider LIMIT 1
    ) AS line
    WHERE lower(batch COLLATE "C") = %(lower)s AND NOT EXISTS (
        SELECT FROM lines WHERE kind = 'payout' AND lines.batch = paid.batch)
)
SELECT * FROM found ORDER BY kind, id LIMIT %(limit)s
"""


async def others(connection: AsyncConnection, term: Term, limit: int) -> list[dict[str, Any]]:
    """Whatever matches in one shard, except payments. A provider's payout has its file's id."""
    values = term._asdict() | {
        "lower": term.text.lower(),
        "upper": term.text.upper(),
        "limit": limit,
    }
    cursor = await connection.cursor(row_factory=dict_row).execute(_OTHERS, values, prepare=False)
    return await cursor.fetchall()
