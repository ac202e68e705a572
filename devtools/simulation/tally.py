"""Counts how often each fault was injected and each rare path was taken, and when."""

from collections import Counter
from collections.abc import Callable, MutableMapping
from hashlib import sha256
from typing import Any, NoReturn

import orjson
import structlog

from devtools.simulation.plan import FAULTS
from devtools.simulation.scheduler import Scheduler, here
from infra.event_store.rows import Row

_EVENTS = {
    "attempt.abandoned.v1": "attempt_abandoned",
    "attempt.challenged.v1": "shopper_challenged",
    "attempt.escalated.v1": "unknown_escalated",
    "attempt.not_sent.v1": "attempt_not_sent",
    "attempt.operation_requeued.v1": "operation_requeued",
    "attempt.recalled.v1": "charge_recalled",
    "attempt.retry_given_up.v1": "retry_given_up",
    "payment.refund_reopened.v1": "refund_retried_late",
    "attempt.parked.v1": "dead_letter",
    "payment.parked.v1": "dead_letter",
    "payment.queued.v1": "payment_queued",
    "payment.operator_acted.v1": "operator_acted",
    "payment.dispute_movement_recognized.v1": "line_before_its_webhook",
    "payment.settlement_overdue.v1": "line_missed",
    "payment.capture_booked.v1": "captured_in_part",
    "payment.hold_closed.v1": "hold_closed",
    "line.moved.v1": "line_placed_again",
    "transfer.received.v1": "transfer_received",
    "transfer.reversed.v1": "transfer_reversed",
    "period.closed.v1": "day_closed",
    "cash_item.confirmed.v1": "confirmed_by_the_bank",
    "cash_account.gap_changed.v1": "statement_gap",
    "attempt.debit_credited.v1": "debit_credited_early",
    "payment.funds_released.v1": "debit_released",
}
_ENTRIES = (
    *("surplus_charge", "surplus_refund", "surplus_charge_reversed"),
    *("capture_reversed", "refund_reversed"),
    *("reserve_held", "reserve_drawn", "reserve_released", "dispute_fee"),
    *("share", "share_refund", "share_refund_released", "share_chargeback", "share_reversed"),
    *("share_voided", "held_for_sellers", "payout_paid", "payout_returned"),
)
_SOURCES = ("lookup", "webhook", "settlement")
_LOGGED = (
    *("breaker_opened", "provider_misconfigured", "sweep_found", "gap_closed"),
    *("region_exposed", "stream_caught_up", "region_deposed"),
)
_REFUSALS = (
    "idempotency_key_reused",
    "amount_too_large",
    "insufficient_funds",
    "payments_suspended",
)

PATHS = (
    *dict.fromkeys(_EVENTS.values()),
    *_ENTRIES,
    *(f"approved_by_{source}" for source in _SOURCES),
    *(f"{kind}_retried_with_{ref}_id" for kind in ("capture", "refund") for ref in ("same", "new")),
    *("retry_heard_by_webhook", "retry_heard_by_settlement", "new_key", "unconfirmed_intent"),
    *_LOGGED,
    *_REFUSALS,
    *("failover", "resend", "answer_lost_in_crash", "replayed", "forwarded", "stale_writer_fenced"),
    *("line_seen_again", "import_cut_short", "webhook_refused", "snapshot_loaded"),
    *("promoted", "promotion_refused", "old_home_stepped_down", "old_home_waited_out"),
    *("bank_file_paid", "export_lost", "thawed", "seller_cannot_pay"),
)
"""The rare paths that are counted. The tests see that their seeds reach every one."""


class Tally:
    def __init__(self, scheduler: Scheduler, trace: Callable[[str], None] | None) -> None:
        self._scheduler = scheduler
        self._trace = trace
        self._digest = sha256()
        self.faults = Counter(dict.fromkeys(FAULTS, 0))
        self.paths = Counter(dict.fromkeys(PATHS, 0))
        self.errors: list[str] = []
        """What the product logged as a bug."""

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    def stop_tracing(self) -> None:
        self._trace = None

    def note(self, text: str) -> None:
        line = f"{self._scheduler.now + self._scheduler.skipped:11.6f} {text}"
        self._digest.update(line.encode())
        if self._trace:
            self._trace(line)

    def fault(self, name: str, detail: object = "") -> None:
        self.faults[name] += 1
        self.note(f"FAULT {name} {detail}")

    def path(self, name: str, detail: object = "") -> None:
        if name in self.paths:
            self.paths[name] += 1
        self.note(f"{name} {detail}")

    def appended(self, where: str, row: Row) -> None:
        self._digest.update(row.hash)
        if self._trace:
            at = self._scheduler.now + self._scheduler.skipped
            self._trace(f"{at:11.6f} {where} {row.stream} {row.topic} {row.state.decode()}")
        if path := _path_of(row):
            self.paths[path] += 1

    def logged(self, _: object, level: str, fields: MutableMapping[str, Any]) -> NoReturn:
        """A structlog processor: the product's own log goes here and nowhere else."""
        fields = structlog.processors.format_exc_info(None, level, fields)
        name, cause = fields.pop("event"), fields.pop("exception", "")
        if level in ("error", "exception", "critical"):
            self.errors.append(f"{name} {fields} {cause}")
        self.path(name, f"at {here().name} {fields.get('why', '')}")
        raise structlog.DropEvent


def _path_of(row: Row) -> str | None:
    if row.topic == "balance.entry_posted.v1":
        kind = (row.claim or "").partition(":")[0]
        return kind if kind in _ENTRIES else None
    if row.topic == "attempt.approved.v1":
        source = orjson.loads(row.state)["source"]
        return f"approved_by_{source}" if source in _SOURCES else None
    if row.topic == "share.changed.v1" and b'"refused"' in row.state:
        return "seller_cannot_pay"
    if row.topic == "attempt.retried.v1":
        return f"retry_heard_by_{orjson.loads(row.state)['source']}"
    if row.topic == "attempt.sent.v1" and b'"key"' in row.state:
        return "new_key"
    if row.topic == "attempt.unanswered.v1" and b"not_confirmed" in row.state:
        return "unconfirmed_intent"
    if row.topic == "attempt.unanswered.v1" and b"answer_lost" in row.state:
        return "answer_lost_in_crash"
    if row.topic == "payment.routed.v1" and b"just_failed" in row.state:
        return "failover"
    return _EVENTS.get(row.topic)
