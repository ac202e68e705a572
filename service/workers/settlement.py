"""Settlement's workers: one imports from watched folders, one finishes what imports left open."""

import asyncio
from functools import partial

from domain.bank.cash_book import THE_BANK
from domain.core.ids import HOUSE
from domain.core.refusals import not_found
from domain.settlement.reversal import ReadFile
from infra.observability.workers import Worker
from infra.security.bank_entry_details import BankEntryDetails
from infra.settings.base import duration
from projections import settlement_files
from reconciliation.bank.case_work import BankCases
from reconciliation.bank.matcher import BankMatcher
from reconciliation.bank.reversal import BankReversal
from reconciliation.importing.case_service import CaseService
from reconciliation.importing.gaps import check_batches, count_batch_parts, report_overdue
from reconciliation.importing.line_poster import LinePoster
from reconciliation.importing.reversal import Reversal, SettlementReversal
from reconciliation.importing.shards import Shards
from reconciliation.importing.watched_folder import WatchedFolder, import_settlement_file
from reconciliation.readers.options import Progress
from service.parts import Service

_RETRIES_PER_SWEEP = 2_000


def shards_of(service: Service) -> Shards:
    return Shards([(each.reads, each.database) for each in service.shards], service.usable_shards)


def line_poster_for(service: Service, provider: str, actor: str = "system") -> LinePoster:
    if provider not in service.settings.providers:
        raise not_found("provider")
    return LinePoster(
        bus=service.bus,
        shards=shards_of(service),
        settings=service.settings,
        clock=service.clock,
        provider=provider,
        actor=actor,
        prefetch=lambda streams: service.at(streams[0]).shard.prefetch(streams),
    )


def bank_matcher(service: Service, actor: str = "system") -> BankMatcher:
    return BankMatcher(
        bus=service.bus,
        shards=shards_of(service),
        settings=service.settings,
        clock=service.clock,
        actor=actor,
    )


def bank_entry_details(service: Service) -> BankEntryDetails:
    return BankEntryDetails(service.at(HOUSE).database, service.installation.keyring)


def case_service(service: Service, actor: str) -> CaseService:
    return CaseService(
        bus=service.bus,
        shards=shards_of(service),
        settings=service.settings,
        clock=service.clock,
        actor=actor,
        line_poster_for=lambda provider: line_poster_for(service, provider, actor),
        bank=BankCases(bank_matcher(service, actor), bank_entry_details(service)),
    )


async def reversal_of(
    service: Service, file_id: str, actor: str, progress: Progress = lambda done, total: None
) -> Reversal:
    file = await service.bus.submit(ReadFile(file_id=file_id))
    if file.received.provider == THE_BANK and THE_BANK not in service.settings.providers:
        return BankReversal(bank_matcher(service, actor), file, progress)
    return SettlementReversal(
        line_poster_for(service, file.received.provider, actor), file, progress
    )


def first_shard_workers(service: Service) -> dict[str, Worker]:
    settings, providers = service.settings.reconciliation, service.settings.providers

    async def watch() -> None:
        root = service.installation.folder / settings.watch_folder
        posters = [line_poster_for(service, name, "watched_folder") for name in providers]
        folders = [
            WatchedFolder(partial(import_settlement_file, x), root / x.provider) for x in posters
        ]
        while True:
            for folder in folders:
                await folder.look()
            await asyncio.sleep(settings.watch_seconds)

    async def sweep() -> None:
        retried_up_to = dict.fromkeys(providers, 0)
        for provider in providers:
            # An import may have been interrupted long ago. Each sweep looks at the last day only.
            await count_batch_parts(line_poster_for(service, provider), since=0)
        while True:
            # Anything newer than this may belong to an import that is still running.
            quiet_since = service.clock() - duration(settings.sweep_seconds)
            interrupted = await service.reads.query(settlement_files.being_reversed)
            for file in interrupted:
                if file["provider"] in providers:
                    await (await reversal_of(service, file["id"], "system")).finish()
            for provider, position in retried_up_to.items():
                poster = line_poster_for(service, provider)
                await poster.finish_claimed(quiet_since)
                retried_up_to[provider] = await poster.retry_cases(position, _RETRIES_PER_SWEEP)
                await check_batches(poster, quiet_since=quiet_since)
                await report_overdue(poster)
            await asyncio.sleep(settings.sweep_seconds)

    return {"settlement_folders": watch, "settlement_sweep": sweep}
