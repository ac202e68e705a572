"""Has a serving process take new settings when it is asked to, and tell the others what it serves.

Each process reads its own file, and takes all of it or nothing. A new shard is given data only once
every process that answers has it.
"""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import psycopg
import structlog

from infra.event_store.databases import open_database
from infra.event_store.shard_identity import recognize_new, register, registered_shards
from infra.observability.workers import PROCESS_WORKERS
from infra.open_files import raise_limit
from infra.postgres import serving_processes
from infra.postgres.cluster.errors import ClusterError
from infra.postgres.migrations import MigrationError
from infra.processes import PROCESSES
from infra.regions.new_shards import add_at_the_standby, take_role
from infra.regions.paired_shard import PairedShard
from infra.regions.shard_state import read_shard_state
from infra.settings.base import SettingsError
from infra.settings.changes import changed_files, changes, refusal_of
from infra.settings.installation import Installation
from infra.tasks import end_tasks
from operations.served_settings import require_no_work, served_from
from orchestration.ports import UnavailableError
from reconciliation.importing.watched_folder import create_watched_folders
from service.process import Process
from service.sandbox_link import ask_for_webhooks

log = structlog.get_logger()

# For when the first shard is down. Children ignore SIGHUP, which a closing terminal sends too.
_RELOAD_FROM_THE_PARENT = signal.SIGUSR1
_BEAT_SECONDS = 0.5
_CANNOT = (SettingsError, UnavailableError, MigrationError, ClusterError, OSError)

_reloaders: set["_Reloader"] = set()


def hang_up() -> None:
    """Handles SIGHUP. This process reloads, and asks all others to."""
    for each in _reloaders:
        each.hang_up()


@asynccontextmanager
async def reloading(process: Process, url: str) -> AsyncIterator[None]:
    reloader = _Reloader(process, url)
    if not PROCESSES.is_parent:
        asyncio.get_running_loop().add_signal_handler(_RELOAD_FROM_THE_PARENT, hang_up)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(reloader.listing.leave)
        await reloader.beat()
        workers = {"process_list": reloader.keep_listed, "reloads": reloader.keep_reloading}
        supervised = [PROCESS_WORKERS.supervise(*each) for each in workers.items()]
        stack.push_async_callback(end_tasks, list(map(asyncio.create_task, supervised)))
        _reloaders.add(reloader)
        stack.callback(_reloaders.remove, reloader)
        yield


class _Reloader:
    """Keeps this process in the list of serving processes, and reloads its settings when asked."""

    def __init__(self, process: Process, url: str) -> None:
        self._process, self._url = process, url
        self._installation, self._house = process.installation, process.service.database
        self.listing = serving_processes.Listing(self._house, self._installation.folder)
        self._served = served_from(self._installation)
        self._refusal: str | None = None
        self._asked = self._answered = self._most_shards = 0
        self._is_behind = self._was_signalled = False
        self._wanted, self._has_news = asyncio.Event(), asyncio.Event()

    def hang_up(self) -> None:
        self._was_signalled = True
        self._wanted.set()

    async def keep_listed(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), _BEAT_SECONDS)
            self._has_news.clear()
            await self.beat()

    async def beat(self) -> None:
        with suppress(UnavailableError, SettingsError):
            own = self._served.shards
            beat = await self.listing.beat(self._served, self._answered, self._refusal)
            self._process.last_usable_shards = beat.registered_shards
            self._is_behind = beat.registered_shards > own
            # A process that started while the others were adding a shard was not asked.
            has_grown = beat.most_shards > max(own, self._most_shards)
            if beat.asked > self._asked or has_grown or self._is_behind:
                self._wanted.set()
            self._asked, self._most_shards = beat.asked, beat.most_shards
            if beat.registered_shards < own:
                await self._finish_adding(beat.registered_shards, own)

    async def keep_reloading(self) -> None:
        while True:
            await self._wanted.wait()
            self._wanted.clear()
            asked, was_behind = self._asked, self._is_behind
            was_signalled, self._was_signalled = self._was_signalled, False
            self._refusal, lasts = "It failed unexpectedly. See its log.", False
            try:
                await self._reload()
                self._refusal = None
            except _CANNOT as error:
                self._refusal, lasts = str(error), isinstance(error, SettingsError)
                log.warning("reload_refused", why=self._refusal)
            finally:
                self._answered = asked
                self._has_news.set()
            if was_behind and lasts:
                # Lacking a shard, this process can serve no reads. It exits to free its leases.
                log.error("shard_missing", why=self._refusal)
                signal.raise_signal(signal.SIGTERM)
            elif was_signalled and not self._refusal:
                await self._ask_the_others()

    async def _ask_the_others(self) -> None:
        try:
            await serving_processes.ask_to_reload(self._house)
        except UnavailableError as error:
            log.warning("reload_not_passed_on", why=str(error))
            PROCESSES.signal_children(_RELOAD_FROM_THE_PARENT)
        try:
            if (region := self._process.region) and region.role == "home":
                await region.peer.call("reload")
        except UnavailableError as error:
            log.warning("reload_not_passed_on", why=str(error))

    async def _reload(self) -> None:
        process, old = self._process, self._installation.settings
        file = Installation.load(self._installation.folder)
        # The digests come first, so that a key which changes meanwhile shows as not served.
        served, count = served_from(file), file.settings.database.shard_count
        found = changes(old, file.settings) + changed_files(self._served.digests, served.digests)
        if refusal := refusal_of(found):
            raise SettingsError(refusal)
        if self._is_behind and count < (needed := await registered_shards(self._house)):
            raise SettingsError(f"This installation has {needed} shards, and the file {count}.")
        if not found:
            self._installation.take_settings_of(file)
            self._served = served
            return

        providers = file.connect_providers()
        is_home = process.region is None or process.region.role == "home"
        # A standby has only what the home has already checked, and may be behind on it.
        removed = old.providers.keys() - providers.keys() if is_home else set[str]()
        await require_no_work(process.service.shards, removed)
        raise_limit(file.settings)
        missed_new_shard = count > old.database.shard_count and await self._add_shards(file)
        if is_home and file.settings.providers != old.providers:
            await ask_for_webhooks(file, self._url)
        try:
            # A payment may have gone to such a provider since the check.
            await process.exclude_providers(removed)
            await require_no_work(process.service.shards, removed)
        finally:
            await process.exclude_providers(())
        create_watched_folders(file)
        self._served = served
        await process.reload(file, providers, missed_new_shard=missed_new_shard)
        log.info("reloaded", changed=[each.setting for each in found])

    async def _add_shards(self, file: Installation) -> bool:
        """Returns whether they may have data already, because the others did not wait."""
        process, region, count = self._process, self._process.region, len(file.high_water)
        opened = {}
        async with AsyncExitStack() as stack:
            for number in range(process.shard_count, count):
                try:
                    opened[number] = await stack.enter_async_context(open_database(file, number))
                    await recognize_new(opened[number], number, file.settings)
                except (*_CANNOT, psycopg.ProgrammingError) as error:
                    kind = SettingsError if isinstance(error, SettingsError) else UnavailableError
                    raise kind(f"Shard {number} cannot be added. {error}") from None
            if region:
                if region.role == "home" and await registered_shards(self._house) < count:
                    await add_at_the_standby(region.peer, count)
                for number, database in opened.items():
                    added = PairedShard(self._installation, number, database, region.peer)
                    await take_role(region.shards[0], added)
            process.resources.push_async_exit(stack.pop_all())
        for number, database in opened.items():
            await process.add_shard(database, file.high_water[number])
        try:
            await process.until_added_shards_answer()
        except UnavailableError as error:
            raise UnavailableError(f"Shard {count - 1} has not started. {error}") from None
        return await registered_shards(self._house) > len(process.service.shards)

    async def _finish_adding(self, registered: int, count: int) -> None:
        if (region := self._process.region) and region.role == "home":
            for added in region.shards[registered:count]:
                # A promotion leaves out a shard that the standby had not finished adding.
                if (await read_shard_state(added.database)).role == "standby":
                    await take_role(region.shards[0], added)
        processes = await serving_processes.listed(self._house)
        if all(each.shards >= count for each in processes if each.answers):
            await register([each.database for each in self._process.service.shards[:count]])
            log.info("shards_added", shards=count)
