"""What a serving process of a paired region does as its role changes."""

import asyncio

import structlog

from infra.observability.workers import PROCESS_WORKERS, RESTART_SECONDS
from infra.postgres import serving_processes
from infra.regions import shared_settings
from infra.regions.failback import finish_failback
from infra.regions.peer import OTHER_DOMAIN
from infra.regions.region_state import POLL_SECONDS, RegionState
from infra.regions.rejoining import rejoin
from infra.regions.takeover import send_heartbeat
from infra.security.sign_outs import pass_on_sign_outs
from infra.settings.base import SettingsError
from infra.settings.changes import changes, refusal_of
from infra.settings.installation import Installation
from infra.tasks import end_tasks, ends_this_task
from orchestration.ports import UnavailableError
from service.parts import Service
from service.sandbox_link import ask_for_webhooks

log = structlog.get_logger()


async def serve_until(signalled: asyncio.Task[None], service: Service, url: str) -> None:
    """Returns early if the service has to start again with new settings."""
    if service.region is None:
        # Unlike a plain await, this leaves the signal's task running when it is cancelled.
        await asyncio.wait([signalled])
        return
    following = asyncio.create_task(_RoleFollower(service, service.region, url).follow())
    try:
        await asyncio.wait([signalled, following], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await end_tasks([following])
    if not following.cancelled():
        following.result()


class _RoleFollower:
    def __init__(self, service: Service, region: RegionState, url: str) -> None:
        self._service = service
        self._region = region
        self._url = url
        self._announced = False
        self._offered: str | None = None
        self._last_adoption: object = None
        self._last_error: str | None = None

    async def follow(self) -> None:
        region = self._region
        PROCESS_WORKERS.expect("region_roles")
        while True:
            if region.role == "standby" and region.refusal and region.refusal.code == OTHER_DOMAIN:
                raise SettingsError(str(region.refusal))
            try:
                if region.role == "home" and region.holds_lease:
                    await self._as_home()
                elif region.role == "deposed":
                    await self._as_replaced_home()
                elif region.role == "standby" and await self._as_standby():
                    return
            except (UnavailableError, SettingsError) as error:
                if str(error) != self._last_error:
                    log.warning("region_trouble", role=region.role, why=str(error))
                self._last_error = str(error)
            except (Exception, asyncio.CancelledError) as error:
                if ends_this_task(error):
                    raise
                PROCESS_WORKERS.crashed("region_roles", error)
                await asyncio.sleep(RESTART_SECONDS)
            await asyncio.sleep(POLL_SECONDS)

    async def _as_home(self) -> None:
        if not self._announced:
            await finish_failback(self._region.shards, self._service.bus)
            await ask_for_webhooks(self._service.installation, self._url)
            self._announced, self._offered = True, None
        if (text := self._service.installation.text) != self._offered:
            await shared_settings.offer(self._service.database, shared_settings.shared_in(text))
            self._offered = text
        await pass_on_sign_outs(self._service.database, None)

    async def _as_replaced_home(self) -> None:
        self._announced = False
        await asyncio.gather(*map(send_heartbeat, self._region.shards))
        if self._region.home_lost.done():
            return
        await pass_on_sign_outs(self._service.database, self._region.peer)
        for shard in self._region.shards:
            await rejoin(shard)
        await self._region.refresh()
        log.info("region_rejoined")

    async def _as_standby(self) -> bool:
        self._announced = False
        if refusal := self._region.refusal:
            raise refusal
        if not self._region.home_lost.done():
            await pass_on_sign_outs(self._service.database, self._region.peer)
        return await self._adopt_settings()

    async def _adopt_settings(self) -> bool:
        """Returns whether the home's settings take a restart. If not, the region reloads them."""
        installation, house = self._service.installation, self._service.database
        offered, served = await shared_settings.offered(house), installation.text
        if offered is None or (offered, served) == self._last_adoption:
            return False
        if offered != shared_settings.shared_in(served):
            try:
                await shared_settings.adopt(installation, offered)
            except SettingsError as error:
                await serving_processes.note_refusal(house, installation.folder, str(error))
                raise
            log.info("settings_adopted")
            adopted = Installation.load(installation.folder).settings
            if refusal_of(changes(installation.settings, adopted)):
                return True
            await serving_processes.ask_to_reload(house)
        self._last_adoption = offered, served
        return False
