"""What importing asks of the read models, answered from those in memory.

Each function has the name and the parameters of the query that it stands in for. No line is
dismissed in a run and no batch's remainder written off, so neither is counted here.
"""

from collections.abc import Collection, Sequence
from typing import Any

from devtools.simulation.stores.database import Database
from domain.core.ids import HOUSE, book_of
from domain.core.values import Instant
from domain.operations.cases import Case, case_id
from domain.payments.attempt import Attempt
from domain.payments.payment import Payment
from domain.settlement.allocation import Target
from domain.settlement.batch_parts import BatchPart
from domain.settlement.claims import BATCH_MISMATCH, MISSING, ClaimedLine, batch_id, line_id_of
from domain.settlement.files import ImportedFile
from domain.settlement.items import CAPTURES
from infra.event_store.rows import Row
from projections.settlement_queries import BatchState, Unsettled, UnsettledItems


async def targets(
    database: Database, provider: str, names: Collection[str], *, thorough: bool
) -> list[tuple[str, Target]]:
    models, found = database.models, []
    for name in names:
        stream = models.refs.get((provider, name), "")
        if thorough:
            stream = stream or models.dispute_refs.get((provider, name), name)
        if attempt := models.find(stream, Attempt):
            found.append((name, Target(attempt.payment_id, attempt.id)))
        elif models.find(stream, Payment):
            found.append((name, Target(stream, None)))
    return found


async def providers_knowing(database: Database, refs: Collection[str]) -> list[str]:
    return sorted({provider for provider, ref in database.models.refs if ref in refs})


async def importers(database: Database, sha256: str) -> dict[str, bool]:
    files = [file.received for file in database.models.all(ImportedFile)]
    having = {file.provider for file in files if file.sha256 == sha256}
    return {file.provider: file.provider in having for file in files}


async def known_lines(database: Database, ids: Collection[str]) -> list[str]:
    own = {x.id for x in database.models.all(ClaimedLine) if x.allocation.state != "reversed"}
    return [line_id for line_id in ids if line_id in own]


async def shard_history(database: Database) -> list[tuple[bool, bool]]:
    return [(bool(database.models.all(ClaimedLine)), database.log.epoch > 1)]


async def read_streams(database: Database, streams: Collection[str], until: int) -> list[Row]:
    return [row for row in database.log.rows if row.stream in streams]


def _lines(database: Database, provider: str, state: str | None = None) -> list[ClaimedLine]:
    posted = database.models.posted_lines
    return [
        line
        for line in database.models.all(ClaimedLine)
        if line.provider == provider
        if state in (None, "matched" if line.id in posted else line.allocation.state)
    ]


async def lines_in_state(
    database: Database, provider: str, state: str, *, after: int, before: Instant, most: int
) -> list[tuple[int, str]]:
    rows = (database.models.first[line.stream] for line in _lines(database, provider, state))
    due = (row for row in rows if row.position > after and row.recorded_at <= before)
    return [(row.position, line_id_of(row.stream)) for row in due][:most]


async def lines_with_cases(database: Database, provider: str) -> list[tuple[str, str]]:
    named = [(line.id, line.case_id) for line in _lines(database, provider) if line.case_id]
    standing = await open_among(database, [case for _, case in named])
    return [(line, case) for line, case in named if case in standing or book_of(case) != HOUSE]


async def payments_with_held_lines(database: Database, provider: str) -> list[str]:
    return sorted(
        {line.allocation.payment_id or "" for line in _lines(database, provider, "case")} - {""}
    )


def _unsettled(items: UnsettledItems, database: Database) -> list[Unsettled]:
    cases = (case.opened for case in database.models.all(Case) if case.is_open)
    missed = {case.subject for case in cases if case.kind == MISSING}
    found = [
        item
        for key, (provider, item) in database.models.unsettled.items()
        if provider == items.provider and item.payment_id not in items.held and key not in missed
    ]
    return sorted(found, key=lambda item: item.recorded_at)


async def older(
    items: UnsettledItems, database: Database, until: Instant, most: int
) -> list[Unsettled]:
    return [item for item in _unsettled(items, database) if item.recorded_at <= until][:most]


async def passed_over(
    items: UnsettledItems, database: Database, currency: str, span: Sequence[Instant], most: int
) -> list[Unsettled]:
    return [
        item
        for item in _unsettled(items, database)
        if item.currency == currency and item.kind in CAPTURES
        if (attempt := database.models.find(item.source, Attempt))
        if span[0] < item.recorded_at < span[1] and attempt.created_at > span[0]
    ][:most]


async def around(
    items: UnsettledItems, database: Database, currency: str, moment: Instant, most: int
) -> list[Unsettled]:
    own = [item for item in _unsettled(items, database) if item.currency == currency]
    earlier = [item for item in reversed(own) if item.recorded_at < moment]
    return [item for item in own if item.recorded_at >= moment][:most] + earlier[: most // 10]


def batches_of(database: Database, provider: str) -> dict[str, list[ClaimedLine]]:
    batches: dict[str, list[ClaimedLine]] = {}
    for claimed in _lines(database, provider):
        if (line := claimed.line).batch:
            key = batch_id(provider, line.account, line.batch, line.currency)
            batches.setdefault(key, []).append(claimed)
    return batches


def batch_sums(database: Database) -> dict[str, BatchPart]:
    """As `settlement_batches` has them: this shard's lines, and the parts that it was given."""
    models, sums = database.models, dict[str, BatchPart]()
    parts = models.all(BatchPart)
    for each in models.all(ClaimedLine):
        line, count = each.line, int(each.allocation.state != "reversed")
        names = each.provider, line.account, line.batch or "", line.currency
        at = models.last[each.stream].recorded_at
        parts.append(BatchPart(*names, count, count * line.net, line.payout_date, at))
    for part in (each for each in parts if each.batch):
        known = sums.get(part.batch_id, BatchPart(*part[:4]))
        sums[part.batch_id] = part._replace(
            lines=known.lines + part.lines,
            net=known.net + part.net,
            payout_date=max(known.payout_date or "", part.payout_date or "") or None,
            touched_at=max(known.touched_at, part.touched_at),
        )
    return sums


async def batch_parts(
    database: Database, provider: str, since: Instant, also: Collection[str]
) -> list[BatchPart]:
    own = (each for each in sorted(batch_sums(database).items()) if each[1].provider == provider)
    return [part for key, part in own if part.touched_at >= since or key in also]


async def unreconciled_batches(database: Database, provider: str) -> list[BatchState]:
    states, lines = [], batches_of(database, provider)
    for key, whole in batch_sums(database).items():
        case = database.models.find(case_id(HOUSE, BATCH_MISMATCH, key), Case)
        state = BatchState(
            id=key,
            account=whole.account,
            batch=whole.batch,
            currency=whole.currency,
            remainder=whole.net,
            has_payout=any(each.line.kind == "payout" for each in lines.get(key, ())),
            touched_at=whole.touched_at,
            case_is_open=bool(case and case.is_open),
            closings=case.closings if case else 0,
        )
        states += [state] if whole.provider == provider else []
    return [state for state in states if state.remainder or state.case_is_open]


async def case_amounts(
    database: Database, provider: str, batch: BatchState
) -> list[tuple[str, int, int]]:
    found = []
    for claimed in batches_of(database, provider).get(batch.id, ()):
        if claimed.case_id:
            case, net = database.models.find(claimed.case_id, Case), claimed.line.net
            alike = case and case.opened.currency == claimed.line.currency
            found.append(
                (claimed.case_id, net, (case.opened.amount or 0) if case and alike else net)
            )
    return found


def _case_rows(database: Database, cases: list[Case]) -> list[dict[str, Any]]:
    """Enough for an import's outcome. Who owns a case, and how it ended, are left out."""
    return [
        dict(case.opened)
        | dict.fromkeys(("owner", "proposal", "ending", "closed_at"))
        | {"id": case.id, "is_open": case.is_open, "notes": [], "opened_at": case.opened.at}
        | {"position": database.models.first[case.id].position}
        for case in cases
    ]


async def cases_by_id(database: Database, ids: Collection[str]) -> list[dict[str, Any]]:
    return _case_rows(database, [case for case in database.models.all(Case) if case.id in ids])


async def cases_on_evidence(database: Database, evidence: Collection[str]) -> list[dict[str, Any]]:
    standing = (case for case in database.models.all(Case) if case.is_open)
    return _case_rows(database, [case for case in standing if case.opened.evidence in evidence])


async def open_among(database: Database, ids: Collection[str]) -> list[str]:
    return [case.id for case in database.models.all(Case) if case.is_open and case.id in ids]
