"""Makes a pay run each day from the merchants' payout schedules, and has it reviewed and approved.

A scheduled payout's id follows from its merchant, currency and day, and a run's number from the run
before. So a run can be killed, repeated or raced, and still pays each merchant once.
"""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from datetime import date, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from domain.core.ids import derive_id
from domain.core.refusals import RefusalError, conflict, not_found
from domain.core.values import MINUTE, Instant, to_datetime
from domain.payouts.batches import MAX_BATCH_LINES
from domain.payouts.commands import RequestScheduledPayout
from domain.payouts.pay_runs import (
    MAKER,
    ApprovePayRun,
    ClosePayRun,
    PayRun,
    StartPayRun,
    pay_run_id,
)
from domain.payouts.payout import PAYOUT
from finance.payouts.exporting import Signatory
from finance.payouts.service import PayoutService
from finance.payouts.withholding import each_of
from infra.projector.reads import Reads
from infra.security.approvals import refuse_own_bank_details
from orchestration.ports import Clock
from projections import pay_runs
from projections.funds import read_funds
from projections.paging import PageRequest

MAX_CHANGES_SHOWN = 1_000

_POLL_SECONDS = 3
_SCHEDULE = Signatory("system", MAKER)


class PayRunService:
    def __init__(
        self,
        payouts: PayoutService,
        shards: Sequence[Reads],
        time_zone: str,
        clock: Clock,
        *,
        batches_requests: bool = False,
    ) -> None:
        """With `batches_requests`, requested payouts get the day's run even without a schedule."""
        self._batches_requests = batches_requests
        self._payouts = payouts
        self._bus = payouts.bus
        self._shards = shards
        self._zone = ZoneInfo(time_zone)
        self._clock = clock
        self._schedules_seen_until: Instant = 0

    async def run(self) -> None:
        while True:
            # Payouts are frozen after a loss of data, or another process is finishing the run.
            with suppress(RefusalError):
                await self.pay_what_is_due()
            await asyncio.sleep(_POLL_SECONDS)

    async def pay_what_is_due(self) -> None:
        """Finish a run that was interrupted, and then make a new one if one is due."""
        last = await self._shards[0].query(pay_runs.latest)
        if last and not last.closed:
            last = await self._carry_out(last)
        now = self._clock()
        if due := await self._next_run(last, now):
            await self._carry_out(due)
        # Another shard's clock may be behind, so a new schedule is looked at more than once.
        self._schedules_seen_until = now - MINUTE

    async def review(self, number: int) -> dict[str, Any]:
        """The run, with its payouts to bank details that no approver has seen."""
        run = await self._document(number)
        changed = await self._changed_details(run["batches"])
        changed.sort(key=lambda line: (line["previous"] is None, -line["amount"]))
        return run | {"changed_details": changed[:MAX_CHANGES_SHOWN], "changed": len(changed)}

    async def approvable(self, actor: str, number: int) -> dict[str, Any]:
        """Return the run, unless this actor may not approve it."""
        run = await self._document(number)
        if run["stage"] == "drafted":
            # Otherwise it could close with more batches than were checked here.
            raise conflict("pay_run_not_approvable", f"Pay run {number} is still being prepared.")
        waiting = [each for each in run["batches"] if each["stage"] == "awaiting_approval"]
        givers = {line["given_with"] for line in await self._changed_details(waiting)}
        await refuse_own_bank_details(self._shards[0], actor, pay_run_id(number), givers)
        return run

    async def approve(self, signatory: Signatory, number: int) -> dict[str, Any]:
        run = await self.approvable(signatory.actor, number)
        numbers = [batch["number"] for batch in run["batches"]]
        await self._payouts.refuse_untold_shortfalls(signatory.actor, numbers)
        await self._bus.submit(
            ApprovePayRun(actor=signatory.actor, number=number, by=signatory.name)
        )
        return await self._document(number)

    async def _document(self, number: int) -> dict[str, Any]:
        for run in (await self._shards[0].query(pay_runs.pay_runs, PageRequest(1), number)).rows:
            return run
        raise not_found("pay run")

    async def _changed_details(self, batches: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [
            line | {"batch": batch["number"], "currency": batch["currency"]}
            for batch in batches
            for line in (await self._payouts.review(batch["number"]))["lines"]
            if line["details_changed"] or line["replaced_at"]
        ]

    def _day_of(self, instant: Instant) -> date:
        return to_datetime(instant).astimezone(self._zone).date()

    async def _next_run(self, last: PayRun | None, now: Instant) -> PayRun | None:
        """One is due each day. Another follows if a schedule that is set later pays today."""
        today = self._day_of(now).isoformat()
        if last is None or today > last.day:
            run = PayRun(last.number + 1 if last else 1, today, last.day if last else None, now)
            for shard in self._shards:
                if await shard.query(pay_runs.scheduled, 0, "", 1):
                    return run
            is_due = self._batches_requests and await self._payouts.waiting(("", ""), 1)
            return run if is_due else None
        day_before = date.fromisoformat(last.day) - timedelta(1)
        run = PayRun(last.number + 1, last.day, day_before.isoformat(), now)
        set_after = max(last.started_at, self._schedules_seen_until)
        async with aclosing(self._due(run, set_after)) as pages:
            return run if await anext(pages, None) else None

    async def _carry_out(self, run: PayRun) -> PayRun:
        # This is repeated for a run that has started, since it is refused while payouts are frozen.
        run = await self._bus.submit(StartPayRun(number=run.number, day=run.day, since=run.since))
        if run.closed:
            return run
        async for requests in self._due(run):
            await each_of(requests, self._bus.submit)
        async for _ in self._payouts.gather(_SCHEDULE, run.number):
            pass
        thresholds = self._payouts.thresholds
        return await self._bus.submit(ClosePayRun(number=run.number, thresholds=thresholds))

    async def _due(
        self, run: PayRun, set_after: Instant = 0
    ) -> AsyncGenerator[list[RequestScheduledPayout], None]:
        """Reads the merchants a page at a time, with a fixed number of queries for each page."""
        for shard in self._shards:
            after = ""
            while page := await shard.query(pay_runs.scheduled, set_after, after, MAX_BATCH_LINES):
                after = page[-1].book
                due = [
                    (book, currency, day)
                    for book, schedule, available in page
                    if (day := run.payout_day(schedule, self._day_of(schedule.set_at)))
                    for currency, amount in available.items()
                    if amount >= schedule.minimum.get(currency, 1)
                ]
                if not due:
                    continue
                funds = await read_funds(self._payouts.connect, {book for book, _, _ in due})
                yield [
                    RequestScheduledPayout(
                        payout_id=derive_id(PAYOUT, book, f"schedule:{day}:{currency}"),
                        currency=currency,
                        other_debts=funds.of(book, currency).other_debts,
                    )
                    for book, currency, day in due
                ]
