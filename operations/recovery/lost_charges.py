"""After a loss, books the charges that webhooks and settlement lines show the log to lack.

Without a recorded loss, such a charge stays a dead letter or a case, for a person to judge.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace

from domain.core.values import DAY, MINUTE, Duration, Instant
from domain.payments.methods import method_named
from domain.payments.provider_events import UNRECORDED, undone_by
from domain.payments.providers import (
    AttemptEvent,
    ProviderEvent,
    ProviderResponse,
    read_reference,
    takes_several_captures,
)
from domain.recovery.losses import RecoverCharge, names_an_authorization
from domain.routing.traffic import Priority
from domain.settlement.allocation import ReadLines
from domain.settlement.lines import Line
from infra.inbox.payloads import unpack
from infra.inbox.store import WITH_PAYLOAD
from infra.projector.reads import ShardStorage
from infra.regions.freeze import unchecked_losses
from operations.recovery.lost_entries import recover_entries
from operations.recovery.lost_lines import recover_lines
from operations.recovery.lost_transfers import recover_transfers
from orchestration.ports import Clock, CommandBus
from orchestration.providers import Provider, ProviderUnreachableError, RawEvent
from orchestration.traffic import TrafficControl
from orchestration.webhooks.inbox import COMPARISON
from orchestration.webhooks.processing import PROVIDER_EVENT, wait_for_permit
from orchestration.webhooks.sweeps import slices
from projections.settlement_queries import lines_in_state

OVERLAP = 10 * MINUTE
"""Widens a loss's window, to allow for clock skew and for calls that were in flight."""
POLL_SECONDS = 2.0

# A loss is watched for longer than any provider takes to settle.
_WATCHED_FOR = 90 * DAY
_PAGE_SIZE = 200

_UNMATCHED = f"""
SELECT number, provider, id, type, subject, payload, format
FROM inbox_unfinished AS webhook {WITH_PAYLOAD}
WHERE reason = %s AND (due_at IS NOT NULL OR state = 'dead') AND number <> ALL(%s::bigint[])
ORDER BY number LIMIT %s
"""


@dataclass(eq=False, repr=False)
class LostCharges:
    """Finds lost charges and books them. It collects them first, so that surpluses can go last."""

    bus: CommandBus
    shards: Sequence[ShardStorage]
    providers: Mapping[str, Provider]
    traffic: TrafficControl
    clock: Clock
    retry_cases: Callable[[str], Awaitable[object]]
    _: KW_ONLY
    held: bool = False
    files_take: Duration = 0
    """How long a charge may take to appear in the files of a provider without lookups."""

    def __post_init__(self) -> None:
        self.undone: set[str] = set()
        """Our ids and the providers' of the charges that the lost log refunded as surpluses."""
        self._gathered: dict[str, RecoverCharge] = {}
        self._has_new_charges = self._is_checked = False
        self._listed_until: dict[str, Instant] = {}
        self._paired_losses: list[tuple[Instant, Instant]] = []
        self._webhooks_seen: list[list[int]] = [[] for _ in self.shards]
        self._lines_seen: set[str] = set()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if await self._had_a_loss(_WATCHED_FOR):
                await self._look_again()

    async def _look_again(self) -> None:
        await self._pair_once()
        self._is_checked = not (self._paired_losses or await self._had_a_loss(self.files_take))
        unreachable = await self._list_loss()
        unmatched = [await self._read_webhooks(n) for n in range(len(self.shards))]
        # A provider's API says more than its settlement line, so unreachable providers wait.
        await self.read_lines(skip=unreachable)
        has_work = self._has_new_charges or (self._is_checked and self._gathered)
        recovered = has_work and await self.recover(surpluses_too=True)
        for shard, numbers in enumerate(unmatched):
            await self._requeue(shard, numbers)
        if recovered and self._is_checked:
            # A surplus may have waited for the check, and its webhooks were requeued long ago.
            self._webhooks_seen = [[] for _ in self.shards]

    async def recover_transfers(self) -> int:
        return await recover_transfers(self.bus, [shard.database for shard in self.shards])

    async def recover_lines(self) -> int:
        await recover_entries(self.bus, [shard.database for shard in self.shards])
        return await recover_lines(self.bus, self.shards)

    async def _pair_once(self) -> None:
        losses = await unchecked_losses([shard.database for shard in self.shards])
        if losses != self._paired_losses:
            await self.recover_transfers()
            await self.recover_lines()
            self._paired_losses = losses

    def note(self, report: ProviderEvent) -> None:
        if isinstance(report, AttemptEvent) and report.action == "refund":
            self._note_refund(report.reference, report.approval_ref)

    def is_undone(self, *names: str | None) -> bool:
        return any(name in self.undone or undone_by(name) in self.undone for name in names)

    async def submit(self, command: RecoverCharge) -> bool:
        # A held copy submits surpluses only at its release, which ends its check.
        undone, checked = self._is_surplus(command), self.held or self._is_checked
        command = replace(command, undone=undone, held=self.held, checked=checked)
        return await self.bus.submit(command)

    async def recover(self, *, surpluses_too: bool = False) -> int:
        """Returns how many were booked. A surplus waits for its payment, or for the check's end."""
        recovered = []
        for command in sorted(self._gathered.values(), key=self._is_surplus):
            surplus = self._is_surplus(command)
            if (surpluses_too or not surplus) and await self.submit(command):
                recovered.append(command)
            elif surplus and not self._is_checked:
                continue
            del self._gathered[command.attempt_id]
        self._has_new_charges = False
        for provider in sorted({command.provider for command in recovered}):
            await self.retry_cases(provider)
        return len(recovered)

    def _is_surplus(self, command: RecoverCharge) -> bool:
        return self.is_undone(command.attempt_id, command.answer.provider_ref)

    def _note_refund(self, reference: str | None, approval_ref: str | None) -> None:
        if authorization := undone_by(reference):
            self.undone.update(filter(None, [authorization, approval_ref]))

    def _gather(self, command: RecoverCharge | None) -> None:
        if command:
            known = self._gathered.get(command.attempt_id, command)
            best = max(known, command, key=_reliability)
            # The marks of one of several captures say nothing about another.
            is_own = takes_several_captures(best.attempt_id) and best.source == "settlement"
            marks = None if is_own else known.marks or command.marks
            order = known.order or command.order
            self._gathered[command.attempt_id] = replace(
                best, order=order, marks=best.marks or marks
            )
            self._has_new_charges = True

    async def _had_a_loss(self, within: Duration) -> bool:
        for shard in self.shards:
            async with shard.database.pooled() as connection:
                since = [self.clock() - within]
                cursor = await connection.execute("SELECT FROM losses WHERE until > %s", since)
            if cursor.rowcount:
                return True
        return False

    async def _list_loss(self) -> set[str]:
        """Gather what the providers took during an unchecked loss, before clients retry it.

        Returns the providers that could not be listed yet.
        """
        unreachable: set[str] = set()
        losses = await unchecked_losses([shard.database for shard in self.shards])
        if not losses:
            return set()
        since, until = min(loss[0] for loss in losses), max(loss[1] for loss in losses)
        for name, provider in self.providers.items():
            if not provider.has_lookup or self._listed_until.get(name) == until:
                continue
            try:
                for part in slices(since - OVERLAP, until + OVERLAP):
                    await wait_for_permit(self.traffic, name, Priority.UNKNOWN, self.clock)
                    async for report in provider.list_objects(*part):
                        self.note(report)
                        self._gather(recovery_from_event(report, name))
                self._listed_until[name] = until
            except ProviderUnreachableError:
                unreachable.add(name)
        return unreachable

    async def _read_webhooks(self, shard: int) -> list[int]:
        read = list[int]()
        while True:
            async with self.shards[shard].database.pooled() as connection:
                seen = [*self._webhooks_seen[shard], *read]
                cursor = await connection.execute(_UNMATCHED, [UNRECORDED, seen, _PAGE_SIZE])
                unmatched_webhooks = await cursor.fetchall()
            if not unmatched_webhooks:
                return read
            for number, provider, *stored in unmatched_webhooks:
                try:
                    if provider in self.providers:
                        await self._read_webhook(provider, unpack(*stored))
                except ProviderUnreachableError:
                    # An unread webhook may be about a charge that was kept.
                    self._is_checked = False
                    return read
                read.append(number)

    async def _requeue(self, shard: int, unmatched_webhooks: list[int]) -> None:
        """Requeues these webhooks, because their payments may have been recovered by now."""
        if unmatched_webhooks:
            await self.shards[shard].database.run(
                "UPDATE inbox_unfinished SET state = 'waiting', due_at = %s WHERE number = ANY(%s)"
                " AND state IN ('waiting', 'dead')",
                [self.clock(), unmatched_webhooks],
            )
            self._webhooks_seen[shard] += unmatched_webhooks

    async def _read_webhook(self, name: str, raw_event: RawEvent) -> None:
        if raw_event.type == COMPARISON:
            reports = [PROVIDER_EVENT.validate_json(raw_event.payload)]
        else:
            await wait_for_permit(self.traffic, name, Priority.BACKLOG, self.clock)
            reports = list(await self.providers[name].confirm(raw_event))
        for report in reports:
            self.note(report)
            self._gather(recovery_from_event(report, name))

    async def read_lines(self, skip: Collection[str] = ()) -> None:
        for provider in self.providers:
            if provider not in skip:
                await self._read_lines_of(provider)

    async def _read_lines_of(self, provider: str) -> None:
        # A writer whose clock was ahead has dated the lines later than now.
        after, before = 0, self.clock() + _WATCHED_FOR
        while True:
            page = await self.shards[0].reads.query(
                lines_in_state, provider, "case", after=after, before=before, most=_PAGE_SIZE
            )
            if not page:
                return
            after = page[-1][0]
            if unseen := tuple(line for _, line in page if line not in self._lines_seen):
                for claimed in await self.bus.submit(ReadLines(line_ids=unseen)):
                    self._note_refund(claimed.line.operation_reference, claimed.line.approval_ref)
                    self._gather(_recovery_from_line(claimed.line, provider))
                self._lines_seen.update(unseen)


def _reliability(command: RecoverCharge) -> tuple[bool, bool, bool, int]:
    """A capture is later news than a hold. Of the two sources, only a file can be mistaken.

    A file names no payment method, and may credit a direct debit that is pending or has failed.
    """
    answer = command.answer
    is_final = answer.captured > 0 or (answer.method is not None and answer.outcome != "pending")
    return answer.method is not None, is_final, command.source != "settlement", answer.captured


def _may_have_moved_money(answer: ProviderResponse) -> bool:
    """A debit that is pending keeps its order taken, and even one that fails has its lines."""
    is_debit = method_named(answer.method).flow == "debit" and bool(answer.aliases)
    return answer.outcome == "approved" or (is_debit and answer.outcome in ("pending", "declined"))


def recovery_from_event(report: ProviderEvent, provider: str) -> RecoverCharge | None:
    if not (
        isinstance(report, AttemptEvent)
        and report.action == "authorize"
        and _may_have_moved_money(report.answer)
        and names_an_authorization(report.reference, provider)
    ):
        return None
    return RecoverCharge(
        actor=f"provider:{provider}",
        attempt_id=report.reference or "",
        provider=provider,
        answer=report.answer,
        amount=report.amount,
        currency=report.currency,
        source="webhook",
        capture_reference=report.capture_reference,
        order=report.order,
        marks=report.marks,
    )


def _recovery_from_line(line: Line, provider: str) -> RecoverCharge | None:
    ours = names_an_authorization(line.reference, provider)
    if line.kind != "capture" or line.problem or not ours:
        return None
    amount = line.presentment_amount or line.gross
    answer = ProviderResponse(
        outcome="approved", provider_ref=line.approval_ref, aliases=line.aliases, captured=amount
    )
    capture_reference, marks = read_reference(line.operation_reference)
    return RecoverCharge(
        attempt_id=line.reference or "",
        provider=provider,
        answer=answer,
        amount=amount,
        currency=line.presentment_currency or line.currency,
        source="settlement",
        capture_reference=capture_reference,
        marks=marks,
    )
