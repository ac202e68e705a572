"""Two faults that lose acknowledged writes, and an operator who then follows the manual.

Holding, checking, releasing, thawing and confirming are the product's own code.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any, TypeVar

from devtools.simulation.bank import Bank
from devtools.simulation.clients import Clients
from devtools.simulation.infrastructure import FIRST_HOME, STANDBY
from devtools.simulation.model.evidence import Loss
from devtools.simulation.nemesis import Nemesis
from devtools.simulation.node import Node
from devtools.simulation.scheduler import clock
from devtools.simulation.settlement import Bookkeeper
from devtools.simulation.site import Site
from domain.core.refusals import RefusalError
from finance.payouts.lost_payouts import read_bank_files
from infra.event_store.rows import Row
from infra.postgres.backups import holding
from operations.recovery import confirmation
from operations.recovery.lost_charges import POLL_SECONDS
from orchestration.ports import UnavailableError
from service.recovery import confirm_after_loss, restored_copy, unfreezer

Result = TypeVar("Result")

_MOST_BATCHES = 1_000
_OPERATOR = "cli:operator"
_COMMAND_SECONDS = 45
# This is longer than a commit or a provider call can be in flight.
_IN_FLIGHT_SECONDS = 1.5


def _quietly(*_: object) -> None:
    return None


class Losses:
    def __init__(
        self, site: Site, nemesis: Nemesis, clients: Clients, bookkeeper: Bookkeeper, bank: Bank
    ) -> None:
        self._site, self._scene, self._random = site, site.scene, site.scene.random
        self._nemesis = nemesis
        self._clients = clients
        self._bookkeeper = bookkeeper
        self._bank = bank
        self._paying_out: asyncio.Task[None] | None = None
        self.loss: Loss | None = None
        """The loss of data that the operator accepted."""
        self.command_ended_at = 0.0
        """When the operator last finished a command on a held copy, by the event loop's time."""

    async def strike(self) -> None:
        plan = self._scene.plan
        if "restore" in plan.faults:
            await asyncio.sleep(self._random.uniform(0, 0.8) * plan.seconds)
            await self._restore()
        elif "lossy_promotion" in plan.faults:
            homes, standbys = (self._site.databases[x] for x in (FIRST_HOME, STANDBY))
            signed_up = [each.log.position for each in homes]
            await asyncio.sleep(self._random.uniform(0, 0.8) * plan.seconds)
            # A lost merchant's key is refused by HTTP's authentication, which is not simulated.
            while any(each.log.position < signed_up[each.number] for each in standbys):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            await self._promote()
        if self._paying_out:
            await self._paying_out

    async def recover(self) -> None:
        """What is left for the operator once the faults have stopped."""
        if self.loss is None:
            return
        if "lossy_promotion" in self._scene.plan.faults:
            await self._bookkeeper.import_again()
            await self._bookkeeper.settle_all()
            while (await self._site.insist(self._thaw, _COMMAND_SECONDS))["frozen"]:  # noqa: ASYNC110
                await asyncio.sleep(1)
            self._scene.tally.path("thawed")
            # The worker that recovers charges from lines polls, so nothing shows that it has work.
            await asyncio.sleep(2 * POLL_SECONDS)
        await self._clients.repeat_requests()
        # Refused, unless the product lets payouts go on before they are confirmed.
        await self._bank.pay_run()
        await self._site.insist(self._confirm, _COMMAND_SECONDS)
        await self._bank.import_files(again=True)

    async def _work_to_lose(self) -> None:
        """Left to chance, few runs would export a payout in the time that is lost."""

        async def pay_out() -> None:
            await self._bookkeeper.settle_all()
            await self._clients.ask_for_payouts()
            await self._bank.pay_run()
            await self._bank.import_files()

        if self._random.random() < 0.6:
            self._paying_out = asyncio.create_task(pay_out())
        await asyncio.sleep(self._random.uniform(0.2, 3))

    async def _restore(self) -> None:
        """The original is gone. Its backup took the house's shard first, as `back_up` does."""
        site, taken_at, backups = self._site, clock(), []
        databases = site.databases[FIRST_HOME]
        for database in databases:
            backups.append((database.log.position, deepcopy(database.inbox.contents())))
            gaps = (0, 0.5, 1.5) if self._scene.plan.marketplace else (0, 0.1)
            await asyncio.sleep(self._random.choice(gaps))
        await self._work_to_lose()
        self._scene.tally.fault("restore")
        site.shut_down()
        await asyncio.sleep(_IN_FLIGHT_SECONDS)
        self._note_loss([each.go_back(*to) for each, to in zip(databases, backups, strict=True)])

        async def hold() -> None:
            copies: Any = databases
            await holding.hold(copies, [], taken_at, clock(), _OPERATOR)

        await _until_done(hold)
        command = await site.command_line()

        async def run(work: Callable[[Node], Awaitable[Result]], seconds: float) -> Result:
            network = self._scene.network
            result = await _until_done(
                lambda: network.request(command.process, lambda: work(command), seconds)
            )
            self.command_ended_at = asyncio.get_running_loop().time()
            return result

        await run(lambda node: restored_copy(node.service).check(_quietly), _COMMAND_SECONDS)
        await self._bookkeeper.import_again(run)
        await self._bookkeeper.settle_all(run)
        await run(self._release, _COMMAND_SECONDS)
        site.start_again()

    async def _release(self, node: Node) -> None:
        self._bank.collect()
        files = read_bank_files(self._bank.folder)
        await restored_copy(node.service).check_and_release(
            files, _OPERATOR, _quietly, accept_loss=True
        )

    async def _promote(self) -> None:
        """The home runs without replication for a while, and then its region is lost."""
        site, network = self._site, self._scene.network
        streams = site.streams[STANDBY]
        if len(streams) > 1:
            # One shard's replication stops first, so the two are cut at different points.
            self._random.choice(streams).down = True
            await asyncio.sleep(self._random.uniform(0, 2.5))
        network.cut.add((FIRST_HOME, STANDBY))
        await self._work_to_lose()
        network.cut |= {(FIRST_HOME, STANDBY), (FIRST_HOME, "witness")}
        for node in site.nodes[FIRST_HOME]:
            self._nemesis.stop("power_cut", node)
        while site.home != STANDBY:
            with suppress(UnavailableError, RefusalError):
                await site.promote(site.new_process(STANDBY), accept_loss=True)
            await asyncio.sleep(0.1)
        network.cut.clear()
        for stream in streams if len(streams) > 1 else ():
            stream.down = False
        if any(each.losses for each in site.databases[STANDBY]):
            self._scene.tally.fault("lossy_promotion")
            old, ends = site.databases[FIRST_HOME], site.accepted_positions
            self._note_loss([old[number].log.rows[end:] for number, end in ends.items()])
            await self._clients.repeat_requests()

    async def _thaw(self, node: Node) -> dict[str, Any]:
        return await unfreezer(node.service).check_and_unfreeze(
            _OPERATOR, _quietly, confirmed=True, bank_files=None
        )

    async def _confirm(self, node: Node) -> None:
        self._bank.collect()
        files = read_bank_files(self._bank.folder)
        sent = {each.number for each in files}
        last = max(sent, default=0)
        given = confirmation.Confirmation(
            last_batch=last,
            bank_files=files,
            not_sent=set(range(1, _MOST_BATCHES)) - sent,
            bank_details=True,
            payouts=True,
        )
        await confirm_after_loss(node.service, _OPERATOR, given)

    def _note_loss(self, tails: list[list[Row]]) -> None:
        rows = [row._asdict() for tail in tails for row in tail]
        self.loss = Loss(self._clients.now(), rows)
        self._scene.tally.note(f"{len(rows)} events are lost")
        if any(row["topic"] == "payout_batch.exported.v1" for row in rows):
            self._scene.tally.path("export_lost")


async def _until_done(work: Callable[[], Awaitable[Result]]) -> Result:
    while True:
        with suppress(UnavailableError):
            return await work()
        await asyncio.sleep(0.3)
