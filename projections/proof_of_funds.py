"""The journal's side of a proof of funds, and the proofs that closes have frozen."""

from collections.abc import AsyncIterator, Collection, Sequence
from typing import Any

from psycopg import AsyncConnection

from domain.bank.funds import OWN_FUNDS, Proof
from domain.core.values import DAY, Instant
from domain.ledger import chart
from domain.ledger.periods import Close, FundsFrozen
from projections.journal import END_OF_TIME, booking_time, stream
from projections.model import Batch, ReadModel, insert
from projections.postings import has_account

_HAS_UNMATCHED = has_account(chart.unmatched.prefix)

_SCHEMA = f"""
CREATE TABLE frozen_funds (
    number  bigint PRIMARY KEY,
    ends_at bigint NOT NULL,
    proof   text NOT NULL
);
CREATE INDEX ON stored_entries (book, sequence) WHERE {_HAS_UNMATCHED};
"""


async def _project(batch: Batch) -> None:
    rows = []
    for logged in batch.events(FundsFrozen):
        closed, proof = batch.changed(Close)[logged.stream].closed, logged.event.proof
        rows.append(
            {"number": closed.number, "ends_at": closed.ends_at, "proof": proof.model_dump_json()}
        )
    await insert(batch, "frozen_funds", rows)


MODEL = ReadModel(_SCHEMA, _project)


async def frozen(connection: AsyncConnection, ends: Collection[Instant]) -> dict[Instant, Proof]:
    """A month and its last day end together, and have the same proof."""
    query = "SELECT ends_at, proof FROM frozen_funds WHERE ends_at = ANY(%s)"
    rows = await (await connection.execute(query, [list(ends)])).fetchall()
    return {ends_at: Proof.model_validate_json(proof) for ends_at, proof in rows}


def _span(time: str) -> str:
    return f"width_bucket({time}, %(ends)s::bigint[])"


_BOOKED = _span(booking_time("e.effective_at", "e.book", "e.sequence"))
_LAST_BOOKED = _span(booking_time(f"d.begins_at + {DAY - 1}", "d.book", "d.last_sequence"))

# A book's sum for a day is used where all of its entries are dated and booked in one span.
_OF_THE_PAST = f"""
    WITH days AS MATERIALIZED (
        SELECT d.*, {_span("begins_at")} AS span, {_LAST_BOOKED} AS last_span
        FROM journal_days AS d WHERE begins_at < %(last)s
    )
    SELECT book, span, dated, p->>0 AS account, p->>1 AS currency, sum((p->>2)::numeric) AS amount
    FROM (
        SELECT book, span, span AS dated, postings FROM days WHERE span = last_span
        UNION ALL
        SELECT e.* FROM days, LATERAL (
            SELECT book, {_BOOKED}, {_span("effective_at")}, postings FROM entries AS e
            WHERE book = days.book AND sequence BETWEEN first_sequence AND last_sequence
              AND effective_at >= begins_at AND effective_at < least(begins_at + {DAY}, %(last)s)
              AND recorded_at / {DAY} = recorded_day OFFSET 0
        ) AS e WHERE span <> last_span
    ) AS counted, json_array_elements(postings) AS p GROUP BY 1, 2, 3, 4, 5
"""
_OF_NOW = "SELECT book, 0 AS span, 0 AS dated, account, currency, amount FROM account_totals"

_MERCHANTS = f"""
    SELECT book AS holder, currency, span, -sum(amount) AS change FROM sums
    WHERE account IN ({", ".join(f"'{name}'" for name in OWN_FUNDS)}) GROUP BY 1, 2, 3
"""
_UNMATCHED = f"""
    SELECT split_part(source, '/', 1) AS holder, p->>1 AS currency, span,
           -sum((p->>2)::numeric) AS change
    FROM (SELECT source, postings, {_BOOKED} AS span FROM entries AS e
          WHERE {_HAS_UNMATCHED} OFFSET 0) AS e, json_array_elements(postings) AS p
    WHERE starts_with(p->>0, '{chart.unmatched.prefix}') GROUP BY 1, 2, 3
"""


def _in_credit(figure: str, changes: str) -> str:
    """How the sum of the holders' balances changes, if only those above zero are counted."""
    return f"""
        SELECT '{figure}', span, '', currency,
               sum(greatest(balance, 0) - greatest(balance - change, 0))
        FROM (SELECT *, sum(change) OVER (PARTITION BY holder, currency ORDER BY span) AS balance
              FROM ({changes}) AS changes) AS running GROUP BY span, currency
    """


def changes(connection: AsyncConnection, ends: Sequence[Instant]) -> AsyncIterator[dict[str, Any]]:
    """How each `figure` changes in each `span`, which ends at that index of the sorted `ends`.

    The figures are those of `LedgerFigures`, and `dated`: the totals by effective time.
    """
    query = f"""
        WITH sums AS MATERIALIZED ({_OF_NOW if list(ends) == [END_OF_TIME] else _OF_THE_PAST})
        SELECT 'totals' AS figure, span, account, currency, sum(amount) AS amount
        FROM sums GROUP BY span, account, currency
        UNION ALL
        SELECT 'dated', dated, account, currency, sum(amount)
        FROM sums GROUP BY dated, account, currency
        UNION ALL {_in_credit("credit_balances", _MERCHANTS)}
        UNION ALL {_in_credit("unmatched_credits", _UNMATCHED)}
    """
    return stream(connection, query, {"ends": list(ends), "last": ends[-1]})
