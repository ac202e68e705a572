"""Connects to what a provider's settings name as the source of its lines."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from infra.providers.adyen.reports import Hosts, Report, Reports
from infra.providers.stripe.balance import Balance
from infra.settings.base import SettingsError
from infra.settings.providers import ProviderSettings
from reconciliation.fetching.adyen import AdyenFetcher
from reconciliation.fetching.fetcher import Fetcher
from reconciliation.fetching.queue import FetchQueue
from reconciliation.fetching.stripe import StripeFetcher
from reconciliation.importing.line_poster import LinePoster


def fetcher_for(
    poster: LinePoster, queue: FetchQueue, folder: Path, permit: Callable[[], Awaitable[None]]
) -> Fetcher:
    terms = poster.settings.providers[poster.provider]
    if terms.protocol == "stripe":
        return StripeFetcher(poster, queue, Balance(terms.connection(folder), permit))
    hosts = Hosts.of(terms.connection(folder), terms.report_url)
    return AdyenFetcher(poster, queue, hosts, lambda: _reports(terms, folder))


def _reports(terms: ProviderSettings, folder: Path) -> Reports:
    key = (terms.report_api_key or terms.api_key).read(folder)
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise SettingsError("The report_api_key has a space or a character outside ASCII.")
    connection = replace(terms.connection(folder), api_key=key)
    return Reports(connection, Hosts.of(connection, terms.report_url))


async def check_access(terms: ProviderSettings, folder: Path) -> None:
    """Raises `ProviderUnreachableError` unless the provider lets our key read its reports."""

    async def at_once() -> None:
        pass

    if terms.protocol == "stripe":
        balance = Balance(terms.connection(folder), at_once)
        try:
            await balance.check()
        finally:
            await balance.close()
        return
    # Adyen checks the key and its role before it finds that there is no such batch.
    absent = Report(terms.account or "", "settlement_detail_report_batch_0.csv")
    with TemporaryDirectory() as scratch:
        await _reports(terms, folder).download(absent, "", Path(scratch) / absent.name)
