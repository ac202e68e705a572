"""Finding missing lines: by their due date, by a batch's sum, and by a hole in a file."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from domain.core.ids import book_of
from domain.core.values import DAY, Instant
from domain.settlement.batch_parts import CountBatchParts
from domain.settlement.claims import MISSING
from domain.settlement.gaps import CheckBatch, Gap, ReportMissing, explain
from domain.settlement.items import CAPTURES, REFUNDS
from projections import settlement_queries as queries
from projections.cases import cases_on_evidence, open_among
from projections.settlement_queries import BatchState, UnsettledItems
from reconciliation.importing.line_poster import LINES_PER_COMMAND, LinePoster

_CANDIDATES = 200
# A file that skips more than one capture for every so many that it lists is a partial export.
_CAPTURES_PER_HOLE = 4
# A part that changes so often is being imported, and that import counts it at its end.
_COUNTS_OF_A_PART = 3


@dataclass
class Span:
    """When we asked for the first and the last of a file's captures in one currency."""

    first: Instant
    last: Instant
    captures: int = 0

    def add(self, asked_at: Instant) -> None:
        self.first, self.last = min(self.first, asked_at), max(self.last, asked_at)
        self.captures += 1


async def _unsettled(poster: LinePoster) -> UnsettledItems:
    async with poster.shards.house() as connection:
        held = await queries.payments_with_held_lines(connection, poster.provider)
    return UnsettledItems(poster.provider, held)


async def _report(
    poster: LinePoster,
    gaps: Iterable[Gap],
    why: str,
    evidence: str | None = None,
    *,
    own: bool = False,
) -> list[str]:
    by_book = defaultdict(list)
    for gap in gaps:
        by_book[book_of(gap.payment_id)].append(gap)
    cases = []
    for listed in by_book.values():
        for start in range(0, len(listed), LINES_PER_COMMAND):
            command = ReportMissing(
                actor=poster.actor,
                gaps=tuple(listed[start : start + LINES_PER_COMMAND]),
                why=why,
                evidence=evidence,
                own_account_only=own,
            )
            cases += await poster.bus.submit(command)
    return cases


async def report_overdue(poster: LinePoster) -> list[str]:
    usual = poster.settings.reconciliation.settles_within(poster.provider)
    why = f"it usually takes {usual / DAY:g} days at most"
    unsettled = await _unsettled(poster)
    query = partial(unsettled.older, until=poster.clock() - usual, most=LINES_PER_COMMAND)
    cases: list[str] = []
    while opened := await _report(poster, [i.gap for i in await poster.shards.rows(query)], why):
        cases += opened
    return cases


async def report_holes(poster: LinePoster, file_id: str, spans: Mapping[str, Span]) -> None:
    """Check a file that has no total. Captures settle in order, so a skipped one is missing."""
    unsettled = await _unsettled(poster)
    for currency, span in spans.items():
        most = max(1, span.captures // _CAPTURES_PER_HOLE)
        between = span.first, span.last
        holes = await poster.shards.rows(
            partial(unsettled.passed_over, currency=currency, span=between, most=most + 1)
        )
        if len(holes) <= most:
            why = "a file has the captures before and after it"
            await _report(poster, (item.gap for item in holes), why, file_id, own=True)


async def count_batch_parts(poster: LinePoster, since: Instant, also: Collection[str] = ()) -> None:
    """Give the house book the other shards' sums of the batches that have changed since then."""
    for shard in range(1, len(poster.shards)):
        # These sums may have replaced newer ones from another process, so they are read again.
        for _ in range(_COUNTS_OF_A_PART):
            async with poster.shards.one(shard) as connection:
                parts = await queries.batch_parts(connection, poster.provider, since, also)
            has_changed = False
            for start in range(0, len(parts), LINES_PER_COMMAND):
                some = tuple(parts[start : start + LINES_PER_COMMAND])
                counting = CountBatchParts(actor=poster.actor, shard=shard, parts=some)
                has_changed |= await poster.bus.submit(counting)
            if not has_changed:
                break


async def check_batches(
    poster: LinePoster,
    *,
    only: Collection[str] | None = None,
    quiet_since: Instant | None = None,
    spans: Mapping[str, Span] | None = None,
) -> None:
    """A batch is checked against all of its lines, whichever files they came from."""
    await count_batch_parts(poster, poster.clock() - DAY, only or ())
    async with poster.shards.house() as connection:
        batches = await queries.unreconciled_batches(connection, poster.provider)
    # Adyen closes every batch with a payout or a transfer. Most of Stripe's reports show neither.
    always_closed = poster.settings.providers[poster.provider].protocol == "adyen"
    long_ago = poster.clock() - poster.settings.reconciliation.settles_within(poster.provider)
    for batch in batches:
        wanted = only is None or batch.id in only
        is_quiet = quiet_since is None or batch.touched_at <= quiet_since
        is_due = batch.has_payout or (always_closed and batch.touched_at < long_ago)
        if wanted and is_quiet and (is_due or batch.case_is_open):
            await _check_batch(poster, batch, (spans or {}).get(batch.currency))


async def _check_batch(poster: LinePoster, batch: BatchState, span: Span | None) -> None:
    missing = await _explanation(poster, batch, span) if batch.remainder else ()
    if missing:
        await _report(poster, missing, f"batch {batch.batch} is short by it", batch.id)
    if missing is None or batch.case_is_open:
        command = CheckBatch(
            actor=poster.actor,
            batch_id=batch.id,
            provider=poster.provider,
            batch=batch.batch,
            currency=batch.currency,
            unexplained=batch.remainder if missing is None else 0,
            closings=batch.closings,
        )
        await poster.bus.submit(command)


async def _explanation(
    poster: LinePoster, batch: BatchState, span: Span | None
) -> tuple[Gap, ...] | None:
    terms = poster.settings.providers[poster.provider]
    contract = terms.fee.pricing()

    def net(kind: str, amount: int) -> int:
        if kind in REFUNDS and terms.refund_fee:
            return amount - terms.refund_fee.pricing().fee(-amount, batch.currency)
        return amount - contract.fee(amount, batch.currency) if kind in CAPTURES else amount

    async with poster.shards.house() as connection:
        lines = await queries.case_amounts(connection, poster.provider, batch)
    open_cases = set(
        await poster.shards.rows(partial(open_among, ids=[case for case, *_ in lines]))
    )
    case_amounts: list[tuple[int, ...]] = [
        (amount, line_net) for case, line_net, amount in lines if case in open_cases
    ]
    case_amounts += [
        (-net(case["subject"].partition(":")[0], case["amount"]),)
        for case in await poster.shards.rows(partial(cases_on_evidence, evidence=[batch.id]))
        if case["kind"] == MISSING
    ]
    since, unsettled = span.first if span else batch.touched_at, await _unsettled(poster)
    nearby = await poster.shards.rows(
        partial(unsettled.around, currency=batch.currency, moment=since, most=_CANDIDATES)
    )
    nearby.sort(key=lambda item: (item.recorded_at < since, abs(item.recorded_at - since)))
    # What was booked after the batch came in cannot have been in it.
    absent = {i.gap: net(i.kind, i.amount) for i in nearby if i.recorded_at < batch.touched_at}
    return explain(batch.remainder, case_amounts, absent)
