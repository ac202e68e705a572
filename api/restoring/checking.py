"""Bringing into a restored copy what its original did at the providers. It only reads from them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from api.duties.region_losses import LostCharges, recall_of
from api.duties.webhooks import hearing_for
from api.service import Service
from domain.ids import is_id
from domain.providers import AttemptReport, Report
from domain.traffic import Priority
from domain.values import MINUTE, Instant
from infra.reading.replay import Progress
from orchestration.books import UnavailableError
from orchestration.providers import Notice, PoisonNoticeError, ProviderUnreachableError
from orchestration.webhooks.examiner import take_turn
from orchestration.webhooks.sweeps import slices

Item = TypeVar("Item")

# For the difference between a provider's clock and ours, and for sends that were in flight.
_OVERLAP = 10 * MINUTE
_PAGE = 100
_MOVES_MONEY = ("approved", "pending", "reversed")


@dataclass
class Checked:
    listed: int = 0
    recovered: int = 0
    unexplained: list[dict[str, Any]] = field(default_factory=list)
    """What moved money under a reference like ours, and fits nothing in the log."""


async def check_against_providers(service: Service, since: Instant, progress: Progress) -> Checked:
    checked, lost = Checked(), LostCharges(service)
    names = [name for name, provider in service.providers.items() if provider.has_lookup]
    parts = list(slices(since - _OVERLAP, service.clock() + _OVERLAP))
    for number, name in enumerate(names):
        check = _ProviderCheck(service, name, checked)
        try:
            for done, part in enumerate(parts, number * len(parts) + 1):
                await check.take_in(*part)
                progress(done, len(names) * len(parts))
            await check.finish()
        except (ProviderUnreachableError, PoisonNoticeError) as error:
            raise UnavailableError(f"{name} cannot be listed: {error}.") from None
    for name in service.providers:
        checked.recovered += await lost.read_lines(name)
    return checked


class _ProviderCheck:
    def __init__(self, service: Service, name: str, checked: Checked) -> None:
        self._service = service
        self._name = name
        self._provider = service.providers[name]
        self._hearing = hearing_for(service, name)
        self._checked = checked
        self._put_off: dict[Report, None] = {}

    async def take_in(self, since: Instant, until: Instant) -> None:
        """Its objects show what was made in the window; its events, what befell older ones."""
        await self._in_pages(self._provider.reports(since, until), self._take_report)
        await self._in_pages(self._provider.notices(since, until), self._take_notice)

    async def finish(self) -> None:
        """A refund may have been listed before its charge was back."""
        for report in self._put_off:
            if not await self._fits(report):
                told = report.model_dump(
                    include={"reference", "approval_ref", "amount", "currency"}
                )
                kind = report.action if isinstance(report, AttemptReport) else "dispute"
                self._checked.unexplained.append({"provider": self._name, "kind": kind, **told})

    async def _in_pages(
        self, items: AsyncIterator[Item], take: Callable[[Item], Awaitable[None]]
    ) -> None:
        page: list[Item] = []
        await self._take_turn()
        async for item in items:
            page.append(item)
            self._checked.listed += 1
            if len(page) == _PAGE:
                await asyncio.gather(*map(take, page), self._take_turn())
                page = []
        await asyncio.gather(*map(take, page))

    def _take_turn(self) -> Awaitable[None]:
        return take_turn(self._service.traffic, self._name, Priority.UNKNOWN, self._service.clock)

    async def _take_notice(self, notice: Notice) -> None:
        """An event may be out of date, so what is new in it is read again."""
        claims = self._provider.claims(notice)
        heard = {await self._hearing.hear(claim, rehearsal=True) for claim in claims}
        if heard - {"known", "moot", "foreign"}:
            await self._take_turn()
            for report in await self._provider.confirm(notice):
                await self._take_report(report)

    async def _take_report(self, report: Report) -> None:
        if not await self._fits(report):
            self._put_off[report] = None

    async def _fits(self, report: Report) -> bool:
        heard = await self._hearing.hear(report, rehearsal=False)
        recall = recall_of(report, self._name) if heard == "unrecorded" else None
        if heard == "news" or (recall and await self._service.books.submit(recall)):
            self._checked.recovered += 1
            return True
        if isinstance(report, AttemptReport) and report.answer.outcome not in _MOVES_MONEY:
            return True
        if heard in ("foreign", "unmatched"):
            # Such as a payment of a merchant that was created after the backup.
            return not is_id(report.reference or "", "pay", "cap", "ref")
        return heard in ("known", "moot")
