"""Work that was delayed or refused because no provider was available, and what still waits.

A payment that succeeds at once, at any provider, has no row here.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from psycopg import AsyncConnection

from domain.core.policy import ProviderTerms
from domain.core.values import SECOND, Duration, Instant
from domain.payments.attempt import (
    Attempt,
    AttemptNotSent,
    AttemptSent,
    AttemptUnanswered,
    OperationRequeued,
)
from domain.payments.payment import PaymentFailed, PaymentQueued
from domain.routing.traffic import Priority
from projections.costs import QUARTER
from projections.keys import key_of, operation
from projections.merchants import NAME
from projections.model import Batch, ReadModel, insert

MAX_COUNTED = 2_000
"""The limit for each kind of waiting work. It bounds the cost of the status during an outage."""

# A payment that cannot wait fails at once, so an outage may leave nothing in any queue.
_REFUSAL_WINDOW = 10 * SECOND

_SCHEMA = """
CREATE TABLE setbacks (
    at      bigint NOT NULL,
    -- A payment, or a capture or refund that a merchant asked for.
    subject text COLLATE "C" NOT NULL,
    PRIMARY KEY (at, subject)
);
"""


def _subject(attempt: Attempt) -> str:
    """An automatic capture or a compensating operation is counted as part of its payment."""
    asked_for = attempt.id.startswith(("cap_", "ref_")) and not attempt.undoes
    return attempt.id if asked_for else attempt.payment_id


async def _project(batch: Batch) -> None:
    found = [(each.recorded_at, each.stream) for each in batch.events(PaymentQueued)]
    for failed in batch.events(PaymentFailed):
        if failed.event.reason == "provider_unavailable":
            found.append((failed.recorded_at, failed.stream))
    attempts = batch.changed(Attempt)
    for each in batch.events(AttemptUnanswered, OperationRequeued):
        found.append((each.recorded_at, _subject(attempts[each.stream])))
    # No event records that an operation waits behind a breaker, so infer it when the wait ends.
    ends = [(each.stream, each.event.send.at) for each in batch.events(AttemptSent)]
    ends += [(each.stream, each.recorded_at) for each in batch.events(AttemptNotSent)]
    for stream, ended_at in ends:
        attempt = attempts[stream]
        if attempt.approval and ended_at > attempt.created_at:
            found.append((attempt.created_at, _subject(attempt)))
    rows = [{"at": at, "subject": subject} for at, subject in found]
    await insert(batch, "setbacks", rows, "ON CONFLICT DO NOTHING")


MODEL = ReadModel(_SCHEMA, _project)


class Affected(NamedTuple):
    merchant_id: str
    merchant: Any
    """Its name, which may be sealed."""
    kind: str
    outcome: str
    currency: str
    number: int
    amount: int


_AFFECTED = f"""
WITH subjects AS (
    SELECT subject FROM setbacks WHERE at BETWEEN %(since)s AND %(until)s
    UNION
    SELECT id FROM attempts
    WHERE status = 'queued' AND created_at BETWEEN %(since)s AND %(until)s
      AND left(id, 4) IN ('cap_', 'ref_')
), affected AS (
    SELECT book, 'payment' AS kind, status, currency, amount
    FROM subjects, LATERAL (
        SELECT * FROM payments WHERE payment_key = {key_of("subject")} AND id = subject LIMIT 1
    ) AS payment
    UNION ALL
    SELECT 'mer_' || substr(name, 5, 12), action, CASE
        WHEN status = 'approved' THEN 'succeeded'
        WHEN status IN ('queued', 'sent', 'unknown', 'pending') THEN 'pending'
        ELSE 'failed' END, currency, amount
    FROM subjects, LATERAL (SELECT * FROM {operation("subject")} LIMIT 1) AS asked_for
)
SELECT coalesce(parent_id, id), {NAME}, kind, status, currency, counted, amount
FROM (
    SELECT book, kind, status, currency, count(*) AS counted, sum(amount) AS amount
    FROM affected GROUP BY book, kind, status, currency
) AS sums JOIN merchants ON id = book
"""


async def affected(connection: AsyncConnection, since: Instant, until: Instant) -> list[Affected]:
    """Affected work by its current status. A sub-account's rows carry its parent's id."""
    cursor = await connection.execute(_AFFECTED, {"since": since, "until": until})
    return [Affected._make([*row, int(amount)]) for *row, amount in await cursor.fetchall()]


async def payments_taken(connection: AsyncConnection, since: Instant, until: Instant) -> int:
    cursor = await connection.execute(
        "SELECT coalesce(sum(taken), 0) FROM merchants, LATERAL (SELECT count(*) AS taken"
        " FROM payments WHERE book = merchants.id AND created_at BETWEEN %s AND %s) AS own",
        [since, until],
    )
    ((taken,),) = await cursor.fetchall()
    return int(taken)


class Waiting(NamedTuple):
    recent: int
    """Requested since the given time and queued or without a response, or just refused."""
    older: int
    """Requested before that time, and queued or waiting for a webhook."""


# A dead letter, or a capture that a fraud check holds, has no work due at a provider.
_WAITING = f"""
WITH due AS (
    SELECT DISTINCT {key_of("payment_id")} AS key
    FROM unnest(%(providers)s::text[]) AS provider, LATERAL (
        SELECT payment_id FROM due_work WHERE queue = provider AND priority = %(queued)s
        ORDER BY due_at LIMIT %(most)s
    ) AS oldest
), waiting AS (
    SELECT true AS is_payment, id, created_at FROM due, LATERAL (
        SELECT id, created_at, status FROM payments WHERE payment_key = key OFFSET 0
    ) AS queued WHERE status = 'pending'
    UNION
    SELECT false, name, created_at FROM due, LATERAL (
        SELECT name, created_at, status FROM stored_attempts WHERE payment_key = key OFFSET 0
    ) AS queued WHERE status = 'queued' AND left(name, 4) IN ('cap_', 'ref_')
    UNION (
        SELECT left(id, 4) NOT IN ('cap_', 'ref_'), id, created_at FROM attempts
        WHERE status = 'unknown' AND created_at BETWEEN %(since)s AND %(before)s LIMIT %(most)s
    )
    UNION (
        -- A result that only a webhook can bring is late once the usual wait for one has passed.
        SELECT left(id, 4) NOT IN ('cap_', 'ref_'), id, created_at + %(webhook_wait)s FROM attempts
        WHERE status = 'pending' AND provider = ANY(%(by_webhook)s) AND action <> 'void'
          AND created_at <= %(before)s - %(webhook_wait)s
        ORDER BY created_at DESC LIMIT %(most)s
    )
    UNION
    SELECT true, id, least(created_at, %(before)s) FROM (
        SELECT subject FROM setbacks WHERE at >= %(lately)s ORDER BY at DESC LIMIT %(most)s
    ) AS latest, LATERAL (
        SELECT * FROM payments WHERE payment_key = {key_of("subject")} OFFSET 0
    ) AS turned_away
    WHERE id = subject AND status = 'failed' AND unusual ->> 'reason' = 'provider_unavailable'
)
SELECT is_payment, count(*) FILTER (WHERE created_at >= %(since)s),
       count(*) FILTER (WHERE created_at < %(since)s)
FROM waiting WHERE created_at <= %(before)s GROUP BY is_payment
"""


async def waiting(
    connection: AsyncConnection,
    providers: Mapping[str, ProviderTerms],
    since: Instant,
    before: Instant,
    webhook_wait: Duration,
) -> tuple[Waiting, Waiting]:
    """Counts the payments, and the captures and refunds, that predate `before` and still wait."""
    values = {"providers": list(providers), "queued": int(Priority.BACKLOG), "most": MAX_COUNTED}
    times = {"since": since, "before": before, "lately": before - _REFUSAL_WINDOW}
    by_webhook = [name for name, terms in providers.items() if not terms.has_lookup]
    webhooks = {"by_webhook": by_webhook, "webhook_wait": webhook_wait}
    cursor = await connection.execute(_WAITING, values | times | webhooks)
    found = {is_payment: Waiting(*counts) for is_payment, *counts in await cursor.fetchall()}
    return found.get(True, Waiting(0, 0)), found.get(False, Waiting(0, 0))


async def authorizations_sent(connection: AsyncConnection, since: Instant) -> int:
    """Counts from the start of the quarter-hour that contains `since`."""
    cursor = await connection.execute(
        "SELECT coalesce(sum(attempts), 0) FROM provider_tallies WHERE begins_at > %s",
        [since - QUARTER],
    )
    ((sent,),) = await cursor.fetchall()
    return int(sent)
