"""Works through one provider's inbox: many subjects at once, and each subject in order.

Nothing is claimed or locked. Applying an event twice changes nothing, so after a crash or a change
of lease holder, the webhooks without a result are simply processed again.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import structlog

from orchestration.ports import Clock, UnavailableError
from orchestration.webhooks.inbox import InboundWebhook, Inbox, ProcessingResult
from orchestration.webhooks.processing import WebhookProcessor

log = structlog.get_logger()

_BATCH = 500
_MOST_SUBJECTS = 1_000
_IDLE_SECONDS = 0.5
_STRAGGLER_SECONDS = 0.1
# A batch costs as much as ten webhooks do, so under load they are left to collect for longer.
_BUSY_FROM = 4
_BUSY_FACTOR = 4

_Processed = tuple[InboundWebhook, ProcessingResult]


class InboxWorker:
    def __init__(
        self,
        provider: str,
        inbox: Inbox,
        processor: WebhookProcessor,
        clock: Clock,
        *,
        gather_seconds: float,
        on_concluded: Callable[[InboundWebhook, ProcessingResult], None] = lambda *_: None,
    ) -> None:
        """`gather_seconds` is how long new webhooks are left to collect into a batch.

        `on_concluded` is called once a webhook's first result other than `waiting` is stored.
        """
        self._on_concluded = on_concluded
        self._provider = provider
        self._inbox = inbox
        self._processor = processor
        self._clock = clock
        self._gather_seconds = gather_seconds
        self._is_busy = False
        self._woken = asyncio.Event()
        self._busy: dict[str, asyncio.Task[list[_Processed]]] = {}
        self._progressed: dict[str, set[str]] = {}

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        try:
            while True:
                self._woken.clear()
                try:
                    if await self.step():
                        continue
                except UnavailableError:
                    await asyncio.sleep(_IDLE_SECONDS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_STRAGGLER_SECONDS if self._busy else _IDLE_SECONDS):
                        await self._woken.wait()
                await asyncio.sleep(self._gather_seconds * (_BUSY_FACTOR if self._is_busy else 1))
        finally:
            abandoned, self._busy, self._progressed = self._busy, {}, {}
            for task in abandoned.values():
                task.cancel()
            await asyncio.gather(*abandoned.values(), return_exceptions=True)

    async def step(self) -> bool:
        """Start a batch and record the finished webhooks. Return whether more are already due."""
        room = min(_BATCH, _MOST_SUBJECTS - len(self._busy))
        webhooks = await self._inbox.due(self._provider, self._clock(), room, self._busy.keys())
        self._is_busy = len(webhooks) >= _BUSY_FROM
        by_subject: dict[str, list[InboundWebhook]] = {}
        for webhook in webhooks:
            by_subject.setdefault(webhook.raw_event.subject, []).append(webhook)
        for subject, own in by_subject.items():
            progressed = self._progressed[subject] = set[str]()
            self._busy[subject] = asyncio.create_task(self._process(own, progressed))
        if by_subject:
            # The time-out keeps one slow read from delaying the other subjects.
            await asyncio.wait(map(self._busy.__getitem__, by_subject), timeout=_STRAGGLER_SECONDS)
        made_due = await self._record_results()
        return made_due > 0 or 0 < room == len(webhooks)

    async def _process(self, due: list[InboundWebhook], progressed: set[str]) -> list[_Processed]:
        return [(each, await self._processor.process(each, progressed)) for each in due]

    async def _record_results(self) -> int:
        ended = [subject for subject, task in self._busy.items() if task.done()]
        if not ended:
            return 0
        processed = [pair for subject in ended for pair in self._busy[subject].result()]
        results, now = [result for _, result in processed], self._clock()
        progressed = {each for subject in ended for each in self._progressed[subject]}
        made_due = await self._inbox.record_results(self._provider, results, progressed, now)
        for subject in ended:
            del self._busy[subject], self._progressed[subject]
        for webhook, result in processed:
            if webhook.state == "waiting" and result.state != "waiting":
                self._on_concluded(webhook, result)
            if result.state == "dead":
                where = {"provider": self._provider, "number": result.number}
                log.warning("webhook_dead_lettered", **where, why=result.reason)
        return made_due
