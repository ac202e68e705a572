"""Everything that happened to one payment, from its events, its entries and the inbox, in order."""

import re
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from api.console.rendering import instant, when
from domain.core.ids import HOUSE, is_id
from domain.core.money import format_money
from domain.core.values import Instant
from domain.operations.approvals import ACCOUNT
from domain.operations.cases import case_id
from domain.operations.wording import account_title
from domain.payments.payment import ItemOverdue, ItemsSettled, LineRejected
from domain.settlement.spreading import shards_of_line
from domain.settlement.unposting import SettlementReversed
from operations.payment_history import History, explain_history
from projections import console_queries, ledger
from projections.paging import PageRequest
from service.operations import inbox_controls
from service.parts import Service

MOST_OF_A_KIND = 500

_FOLDED_FROM = 4
_BY_HAND = ("payment.reviewed", "payment.operator_acted")
_TIME = re.compile(r"(?<=until )\d{4}-\d\d-\d\dT[\d:]{8}Z")
_KINDS = {
    "routing": "payment.routed payment.not_routed payment.queued",
    "risk": "payment.risk_decided payment.capture_held payment.rescored payment.reviewed "
    "payment.rescore_given_up payment.hold_timed_out",
    "operator": "payment.operator_acted",
    "dispute": "payment.dispute_updated",
}
_TONES = {
    "good": "attempt.approved payment.authorized payment.captured payment.capture_booked "
    "payment.card_saved",
    "warn": "attempt.unanswered attempt.not_sent attempt.operation_requeued attempt.challenged "
    "payment.queued payment.capture_held payment.not_routed payment.dispute_updated",
    "bad": "attempt.declined attempt.reversed attempt.parked attempt.escalated payment.failed "
    "payment.parked attempt.stray_charge_found",
}
_KIND_OF, _TONE_OF = (
    {topic: word for word, topics in table.items() for topic in topics.split()}
    for table in (_KINDS, _TONES)
)


class TimelineRow(NamedTuple):
    """One row of a payment's timeline."""

    at: Instant
    kind: str
    text: str
    tone: str = "plain"
    actor: str | None = None
    detail: Any = None
    """Routing's choices, an entry's postings, a settlement line, a webhook, or repeats."""
    link: str | None = None


async def timeline(service: Service, history: History) -> list[TimelineRow]:
    payment = history.file.payment
    async with service.at(payment.id).reads.fresh() as connection:
        page = PageRequest(MOST_OF_A_KIND)
        entries = await ledger.entries(
            connection, payment.book, page, payment_id=payment.id, for_merchant=False
        )
    names = [e.by.partition("/")[0] for e in history.events if isinstance(e, ItemsSettled)]
    names += [e.line_id for e in history.events if isinstance(e, LineRejected)]
    names, lines = [name for name in names if is_id(name, "lin")], dict[str, Any]()
    # The first shard's row stands, since it may have taken the line over.
    shards = {shard for name in names for shard in shards_of_line(name, len(service.shards))}
    for shard in sorted(shards, reverse=True):
        found = await service.shards[shard].reads.query(console_queries.lines, names)
        lines |= {row["id"]: row for row in found}
    timeline_rows = [
        *await _webhooks(service, history),
        *_steps(service, history),
        *_settlements(history, lines),
        *(
            TimelineRow(row["recorded_at"], "journal", row["kind"], detail=row["postings"])
            for row in reversed(entries.rows)
        ),
    ]
    # The sort is stable, so the events of one commit come before the entries that they caused.
    return list(_folding_repeats(sorted(timeline_rows, key=attrgetter("at"))))


def _folding_repeats(timeline_rows: list[TimelineRow]) -> Iterator[TimelineRow]:
    """Collapse repeated status checks, which would otherwise bury the other rows."""
    for kind, run in groupby(timeline_rows, attrgetter("kind")):
        seen: set[str] = set()
        repeats: list[TimelineRow] = []
        for each in run:
            if kind == "attempt" and each.text in seen:
                repeats.append(each)
                continue
            yield from _as_one(repeats)
            repeats = []
            seen.add(each.text)
            yield each
        yield from _as_one(repeats)


def _as_one(repeats: list[TimelineRow]) -> list[TimelineRow]:
    if len(repeats) < _FOLDED_FROM:
        return repeats
    text = f"{len(repeats):,} more steps like these, the last at this time."
    return [TimelineRow(repeats[-1].at, "repeats", text, detail=repeats)]


def _steps(service: Service, history: History) -> Iterator[TimelineRow]:
    for step in explain_history(history, service.providers).steps:
        text = step.text.removeprefix(ACCOUNT)
        if step.type not in _BY_HAND:
            text = _TIME.sub(lambda time: when(time[0], "full").striptags(), text)
        by_hand = step.type in _BY_HAND or step.actor.startswith((ACCOUNT, "cli"))
        yield TimelineRow(
            instant(step.at),
            _KIND_OF.get(step.type, step.type.partition(".")[0]),
            text,
            _TONE_OF.get(step.type, "plain"),
            step.actor if by_hand else None,
            step.choices,
        )


def _settlements(history: History, lines: dict[str, Any]) -> Iterator[TimelineRow]:
    for row, event in zip(history.rows, history.events, strict=True):
        at = row.recorded_at
        match event:
            case ItemsSettled(items=items, by=by, borne_by=borne_by):
                what = " and ".join(item.partition(":")[0].replace("_", " ") for item in items)
                if line := lines.get(by.partition("/")[0]):
                    text = f"A line from {line['provider']} settled its {what}."
                    yield TimelineRow(at, "settlement", text, "good", detail=line)
                else:
                    cost = f", as it was booked to {account_title(borne_by)}" if borne_by else ""
                    text = f"Its {what} needs no settlement line{cost}."
                    yield TimelineRow(at, "settlement", text, link=by)
            case LineRejected(line_id=line_id, kind=kind, summary=summary):
                text, case = f"A settlement line {summary}", case_id(HOUSE, kind, line_id)
                if event.difference:
                    text += f" The difference is {format_money(*event.difference)}."
                yield TimelineRow(at, "settlement", text, "bad", None, lines.get(line_id), case)
            case SettlementReversed():
                text = "The import of its settlement line was reversed."
                yield TimelineRow(at, "settlement", text, "warn")
            case ItemOverdue():
                yield TimelineRow(at, "settlement", "Its settlement line is overdue.", "warn")


async def _webhooks(service: Service, history: History) -> list[TimelineRow]:
    file = history.file
    refs = {ref for each in file.attempts for ref in (each.provider_ref, *each.aliases) if ref}
    refs |= {dispute.latest.provider_ref for dispute in file.payment.disputes}
    providers = {each.provider for each in file.attempts}
    webhooks = await inbox_controls(service).about(refs, MOST_OF_A_KIND)
    return [
        TimelineRow(
            instant(webhook["created_at"]),
            "webhook",
            f"{webhook['provider']} sent {webhook['type']}.",
            "bad" if webhook["state"] == "dead" else "plain",
            detail=webhook,
        )
        for webhook in webhooks
        if webhook["provider"] in providers
    ]
