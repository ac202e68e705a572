"""Fetches settlement lines from each provider for which that is switched on."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial

from domain.routing.traffic import Priority
from infra.observability.workers import Worker
from orchestration.providers import RawEvent
from orchestration.webhooks.processing import wait_for_permit
from reconciliation.fetching.adyen import AdyenFetcher
from reconciliation.fetching.fetcher import Fetcher
from reconciliation.fetching.queue import FetchQueue
from reconciliation.fetching.sources import fetcher_for
from service.parts import Service
from service.workers.settlement import line_poster_for


def fetcher_of(service: Service, provider: str, actor: str = "fetch") -> Fetcher:
    # Payments come first when the provider's rate limit is tight.
    permit = partial(wait_for_permit, service.traffic, provider, Priority.BACKLOG, service.clock)
    poster, queue = (
        line_poster_for(service, provider, actor),
        FetchQueue(service.database, provider),
    )
    return fetcher_for(poster, queue, service.installation.folder, permit)


def report_taker(service: Service, provider: str) -> Callable[[RawEvent], Awaitable[bool]] | None:
    """What the provider's webhooks are offered to first, if it announces reports by webhook."""
    if not service.settings.providers[provider].fetch:
        return None
    fetcher = fetcher_of(service, provider)
    return fetcher.note if isinstance(fetcher, AdyenFetcher) else None


def fetch_workers(service: Service) -> dict[str, Worker]:
    async def fetch(provider: str) -> None:
        async with aclosing(fetcher_of(service, provider)) as fetcher:
            await fetcher.run()

    providers = service.settings.providers
    return {f"fetch:{name}": partial(fetch, name) for name in providers if providers[name].fetch}
