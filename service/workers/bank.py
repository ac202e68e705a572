"""The bank's workers: one imports from the watched folder, one follows up on what is open."""

import asyncio
from functools import partial
from itertools import count

from domain.bank.cash_book import THE_BANK
from domain.bank.matching import Item
from infra.observability.workers import Worker
from infra.security.bank_entry_details import erase_resolved
from projections import settlement_files
from reconciliation.bank.importer import BankImporter
from reconciliation.importing.watched_folder import WatchedFolder, import_bank_file
from service.finance import bank_answers
from service.parts import Service
from service.workers.settlement import bank_entry_details, bank_matcher, reversal_of

_SWEEPS_BETWEEN_RETRIES = 30


def bank_importer(service: Service, actor: str) -> BankImporter:
    matcher = bank_matcher(service, actor)
    return BankImporter(matcher, bank_answers(service), bank_entry_details(service))


def bank_workers(service: Service) -> dict[str, Worker]:
    settings = service.settings.reconciliation

    async def watch() -> None:
        importer = bank_importer(service, "watched_folder")
        path = service.installation.folder / settings.watch_folder / THE_BANK
        folder = WatchedFolder(partial(import_bank_file, importer), path)
        while True:
            await folder.look()
            await asyncio.sleep(settings.watch_seconds)

    async def sweep() -> None:
        matcher, tried = bank_matcher(service), list[Item]()
        for number in count():
            for file in await service.reads.query(settlement_files.being_reversed):
                if file["provider"] == THE_BANK:
                    await (await reversal_of(service, file["id"], "system")).finish()
            await matcher.finish_claimed()
            await matcher.release_changed()
            # Trying every case takes a while, and seldom helps unless something is newly expected.
            expected = [*await matcher.open_items(), *await matcher.unpaid_batches(least=1)]
            if expected != tried or number % _SWEEPS_BETWEEN_RETRIES == 0:
                await matcher.retry_cases()
                tried = expected
            await matcher.review()
            await erase_resolved(service.reads)
            await asyncio.sleep(settings.sweep_seconds)

    return {"bank_folder": watch, "bank_sweep": sweep} if service.settings.bank_accounts else {}
