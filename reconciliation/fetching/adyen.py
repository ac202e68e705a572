"""Fetches the settlement reports that Adyen announces, and those that their numbers imply."""

import re
from collections.abc import Callable

import structlog

from domain.core.values import Instant
from infra.providers.adyen.reports import Hosts, Report, Reports, announced
from orchestration.providers import RawEvent
from reconciliation.fetching.fetcher import Fetcher, FetchError, Reading
from reconciliation.fetching.queue import FetchQueue
from reconciliation.importing.line_poster import LinePoster
from reconciliation.importing.wrong_provider import foreign_accounts

log = structlog.get_logger()

_BATCH = re.compile(r"(.*_batch_)([0-9]{1,9})(\..*)")
_LONGEST_GAP = 100


class AdyenFetcher(Fetcher):
    """`reports` reads the key, so a key that is missing is a failure to fetch and stops nothing."""

    def __init__(
        self, poster: LinePoster, queue: FetchQueue, hosts: Hosts, reports: Callable[[], Reports]
    ) -> None:
        super().__init__(poster, queue)
        self._hosts = hosts
        self._reports = reports

    async def note(self, raw_event: RawEvent) -> bool:
        """Queue the report that a webhook announces. Returns whether it announces one to import."""
        if (found := announced(raw_event)) is None:
            return False
        report, url = found
        checked = self._hosts.checked_url(report, url)
        if checked != url:
            log.warning("report_url_replaced", provider=self.poster.provider, report=report.name)
        fetch_id, now = "/".join(report), self.poster.clock()
        await self.queue.add("report", dict.fromkeys(await self._passed_over(fetch_id), now), now)
        await self.queue.add("report", {fetch_id: now}, now, url=checked)
        return True

    async def ask_for(self, report: Report) -> None:
        url, now = self._hosts.usual_url(report), self.poster.clock()
        await self.queue.add("report", {"/".join(report): now}, now, url=url, again=True)

    async def _passed_over(self, fetch_id: str) -> list[str]:
        """An account's batches are numbered in order, so a gap shows a webhook that was lost."""
        if (parts := _BATCH.fullmatch(fetch_id)) is None:
            return []
        known = map(_BATCH.fullmatch, await self.queue.ids_beginning(parts[1]))
        number = int(parts[2])
        last = max((n for each in known if each and (n := int(each[2])) < number), default=number)
        gap = range(max(last + 1, number - _LONGEST_GAP), number)
        return [f"{parts[1]}{each}{parts[3]}" for each in gap]

    async def read(self, reading: Reading) -> Instant | None:
        report, url = Report(*reading.fetch.id.split("/")), reading.fetch.url or ""
        # A company's webhook also announces the reports of its other merchant accounts.
        if "/Company/" not in url and await foreign_accounts(self.poster, [report.account]):
            log.info("report_not_ours", provider=self.poster.provider, account=report.account)
        elif await self._reports().download(report, url, reading.folder / report.name):
            await self.take(reading, reading.folder / report.name)
        elif url:
            raise FetchError("Adyen has no such report (HTTP 404).")
        return None
