"""Injects faults during the first part of a run, the storm, and then ends them all."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from devtools.sandbox.books import Charge, Refund
from devtools.sandbox.faults import Fault
from devtools.sandbox.outbox import DeliveryFaults
from devtools.simulation.infrastructure import FIRST_HOME, STANDBY
from devtools.simulation.network import Server
from devtools.simulation.node import Node
from devtools.simulation.plan import AT_THE_BANK, LOSSES, MISHAPS, PROVIDER_FAULTS
from devtools.simulation.scheduler import Process
from devtools.simulation.site import Site
from domain.core.refusals import RefusalError
from domain.payments.payment import Payment
from infra.event_store.routing import for_shard_of
from orchestration.ports import UnavailableError

Blow = Callable[[str], Coroutine[Any, Any, None]]

_DAY_SECONDS = 86_400
_SOFT_DECLINES = {"stripe": "processing_error", "adyen": "9"}
_DELIVERY_FAULTS = {
    "webhook_lost": DeliveryFaults(drop=0.6),
    "webhook_repeated": DeliveryFaults(duplicate=0.7, shuffle=True),
    "webhook_reordered": DeliveryFaults(paused=True, shuffle=True),
    "webhook_delayed": DeliveryFaults(paused=True),
}
_CUTS = {
    "regions_split": {(FIRST_HOME, STANDBY)},
    "region_cut_off": {(FIRST_HOME, STANDBY), (FIRST_HOME, "witness")},
    "region_down": {(FIRST_HOME, STANDBY), (FIRST_HOME, "witness")},
}
# These faults are injected elsewhere: by the import of files, and by a promotion.
_SET_OFF_ELSEWHERE = ("files_overlap", "imports_at_once", "line_wrong", "promotion_crash")


class Nemesis:
    def __init__(self, site: Site) -> None:
        self._site, self._scene, self._providers = site, site.scene, site.providers
        self._random, self._tally = site.scene.random, site.scene.tally
        self._traps: list[Callable[[Node], None]] = []
        self._aftermath: list[asyncio.Task[None]] = []
        self._promoting = False
        self._blows: dict[str, Blow] = {
            **{f"provider_{mode}": self._trouble_provider for mode in PROVIDER_FAULTS},
            **dict.fromkeys(MISHAPS, self._mishap),
            **dict.fromkeys(_DELIVERY_FAULTS, self._disturb_webhooks),
            **dict.fromkeys(("crash", "power_cut", "pause"), self._set_trap),
            **dict.fromkeys(("clock_jump", "clock_skew"), self._move_clock),
            **dict.fromkeys(("database_down", "stream_down", "witness_down"), self._take_down),
            **dict.fromkeys((*_CUTS, "promotion"), self._lose_home),
            "days_pass": self._let_days_pass,
            "stream_expired": self._expire_stream,
            "database_clock_jump": self._move_database_clock,
        }
        self._scene.on_work = self._spring_trap

    async def rage(self) -> None:
        """Returns once every fault has ended and every process runs again."""
        plan, scene = self._scene.plan, self._scene
        faults = sorted(plan.faults.difference(_SET_OFF_ELSEWHERE, LOSSES, AT_THE_BANK))
        for fault in self._random.choices(faults, k=plan.blows) if faults else ():
            self._later(self._strike(fault, self._random.uniform(0, plan.seconds)))
        await asyncio.sleep(plan.seconds + 0.5)
        scene.stormy = False
        scene.armed.clear()
        self._traps.clear()
        for process in scene.scheduler.processes:
            process.fuse = 0
        while self._aftermath:
            await self._aftermath.pop()
        for process in scene.scheduler.processes:
            process.skew = 0
        self._tally.note("the faults have stopped")

    def _later(self, work: Coroutine[Any, Any, None]) -> None:
        self._aftermath.append(self._scene.network.outside.create_task(work))

    async def _strike(self, fault: str, after: float) -> None:
        await asyncio.sleep(after)
        if blow := self._blows.get(fault):
            await blow(fault)
        else:
            self._scene.armed[fault] += self._random.randint(1, 2)

    async def _a_while(self) -> None:
        """A duration, from below any time-out to beyond a lease and a provider's deadline."""
        await asyncio.sleep(self._random.choice((0.3, 1, 2.5, 5)) * self._random.uniform(0.5, 1.2))

    async def _trouble_provider(self, fault: str) -> None:
        random = self._random
        names = self._scene.plan.providers
        names = names if random.random() < 0.4 else (random.choice(names),)
        for name in names:
            order = {
                "mode": fault.removeprefix("provider_"),
                "rate": random.choice((0.5, 1.0, 1.0)),
                "seconds": random.choice((0.3, 1.5, 3.0, 7.0, 20.0)),
                "code": _SOFT_DECLINES[self._providers.by_name[name].protocol],
            }
            self._providers.suffer(name, Fault.model_validate(order))
        await self._a_while()
        for name in names:
            self._providers.suffer(name, Fault(mode="none"))

    async def _disturb_webhooks(self, fault: str) -> None:
        name = self._random.choice(self._scene.plan.providers)
        provider = self._providers.by_name[name]
        if fault == "webhook_lost" and provider.protocol == "stripe" and not self._site.sweeps:
            return
        outbox = provider.backend.outbox
        dropped, duplicated = outbox.dropped, outbox.duplicated
        self._tally.note(f"the webhooks of {name} go wrong: {fault}")
        outbox.set_faults(_DELIVERY_FAULTS[fault])
        await self._a_while()
        held = sum(len(end.ready) for end in outbox.endpoints.values()) * outbox.faults.paused
        struck_a_webhook = {
            "webhook_lost": outbox.dropped > dropped,
            "webhook_repeated": outbox.duplicated > duplicated,
            "webhook_reordered": held > 1 and outbox.faults.shuffle,
            "webhook_delayed": held > 0,
        }
        if struck_a_webhook[fault]:
            self._tally.fault(fault, name)
        outbox.set_faults(DeliveryFaults(shuffle=outbox.faults.shuffle))
        self._providers.wake()

    async def _mishap(self, fault: str) -> None:
        """What a shopper, a bank or somebody at the provider's dashboard does to a charge."""
        random = self._random
        for _ in range(8):
            if found := self._open_to(fault):
                break
            await asyncio.sleep(0.3)
        else:
            return
        name, it = random.choice(found)
        control = partial(self._providers.control, "POST", name)
        part = random.choice((it.amount, it.amount // 2, 1 + it.amount // 10)) or 1
        outcomes = random.choice(((), ("lost",), ("won",), ("won", "second_chargeback")))
        if fault == "dispute" and isinstance(it, Charge):
            if not self._is_earned(it):
                if it.disputed:
                    # Two full chargebacks of a surplus charge are a real loss, which opens a case.
                    return
                # It may be surplus, and no refund could undo the rest of a disputed charge.
                part, outcomes = it.captured, ()
            if it.disputed and self._scene.plan.loses_webhooks:
                # Two equal chargebacks that only Adyen's file distinguishes would open a case.
                part = it.amount + len(self._providers.by_name[name].backend.books.disputes)
        final, came_back = random.random() < 0.2, random.random() < 0.3
        orders: dict[str, tuple[str, dict[str, object]]] = {
            "dispute": (f"charges/{it.id}/dispute", {"amount": part}),
            "dashboard_refund": (f"charges/{it.id}/refund", {"amount": part}),
            "hold_expired": (f"charges/{it.id}/expire", {}),
            "capture_failed": (f"charges/{it.id}/fail_capture", {"final": final}),
            "refund_failed": (f"refunds/{it.id}/fail", {"reversed": came_back, "final": final}),
        }
        route, body = orders[fault]
        if fault == "capture_failed" and isinstance(it, Charge) and len(it.captures) > 1:
            body["capture"] = random.choice(it.captures).source_id
        if made := control(route, **body):
            self._tally.fault(fault, f"{name} {it.id}")
        if made and fault == "dispute":
            for outcome in outcomes:
                await asyncio.sleep(random.expovariate(2))
                control(f"disputes/{made['id']}", outcome=outcome)
        if made and fault in ("capture_failed", "refund_failed") and random.random() < 0.75:
            await self._retry(name, it)

    async def _retry(self, name: str, failed: Charge | Refund) -> None:
        """The provider tries again by itself: at once, or once much else has happened."""
        random = self._random
        await asyncio.sleep(random.choice((0, 0.2, 1, 3)) * random.random())
        is_capture = isinstance(failed, Charge)
        route = f"charges/{failed.id}/retry_capture" if is_capture else f"refunds/{failed.id}/retry"
        # With a new id and no reference of ours, its line would look like another refund's.
        new_reference = random.random() < 0.5 and failed.reference is not None
        if self._providers.control("POST", name, route, new_reference=new_reference):
            kind = "capture" if is_capture else "refund"
            self._tally.path(
                f"{kind}_retried_with_{'new' if new_reference else 'same'}_id", failed.id
            )

    def _is_earned(self, charge: Charge) -> bool:
        payment_id, site = charge.metadata["payment_id"], self._site
        models = for_shard_of(payment_id, site.databases[site.home]).models
        payment = models.find(payment_id, Payment)
        return bool(payment and payment.approval == charge.reference and not payment.ending)

    def _open_to(self, mishap: str) -> list[tuple[str, Charge | Refund]]:
        status = "authorized" if mishap == "hold_expired" else "captured"
        # No capture fails late at Stripe, and Adyen reports an ended hold only by webhook.
        barred = {"capture_failed": "stripe"}
        if self._scene.plan.loses_webhooks:
            barred["hold_expired"] = "adyen"
        return [
            (name, each)
            for name, provider in self._providers.by_name.items()
            for books in [provider.backend.books]
            for each in (books.refunds if mishap == "refund_failed" else books.charges).values()
            if each.status in (status, "succeeded") or _is_partly_held(mishap, each)
            if provider.protocol != barred.get(mishap)
        ]

    async def _set_trap(self, fault: str) -> None:
        """A random crash mostly finds a process idle, so a trap stops it just after work begins."""
        stop = partial(self.stop, fault)
        if self._random.random() < 0.2:
            stop(self._any_node())
        else:
            self._traps.append(stop)

    def _spring_trap(self, process: Process) -> None:
        node = self._site.by_name.get(process.name)
        if node and self._traps and not process.fuse and self._random.random() < 0.5:
            process.after_steps(self._random.randint(1, 16), partial(self._traps.pop(), node))

    def stop(self, fault: str, node: Node) -> None:
        process = node.process
        if process.held is not None:
            return
        self._tally.fault(fault, process.name)
        if fault == "pause":
            process.freeze()
        else:
            self._kill(process, silently=fault == "power_cut")
        self._later(self._bring_back(node))

    def _kill(self, process: Process, *, silently: bool = False) -> None:
        process.kill(silently=silently)
        if not silently:
            self._scene.network.reset_connections(process)

    async def _bring_back(self, node: Node) -> None:
        if node.process.alive:
            await self._a_while()
        if node.process.alive:
            node.process.thaw()
        elif node in self._site.nodes[node.process.region]:
            await asyncio.sleep(self._random.uniform(0.05, 1))
            self._site.start(node.process.region, replacing=node)

    def _any_node(self) -> Node:
        return self._random.choice([node for each in self._site.nodes.values() for node in each])

    async def _move_clock(self, fault: str) -> None:
        process, random = self._any_node().process, self._random
        seconds = random.choice((4, 40, 400)) if fault == "clock_jump" else random.random()
        process.skew = random.choice((-1, 1)) * seconds
        self._tally.fault(fault, f"{process.name} {process.skew:+.3f} s")

    async def _move_database_clock(self, fault: str) -> None:
        database = self._site.databases[self._site.home][0]
        database.clock_error += self._random.uniform(-3, 3)
        self._tally.fault(fault, database.name)

    async def _let_days_pass(self, fault: str) -> None:
        """Skips past a Stripe key's lifetime or a hold's. No request is in flight that long."""
        if not self._providers.are_being_called:
            days = self._random.choice((1.01, 1.01, 7.01))
            self._tally.fault(fault, days)
            self._providers.let_pass(days * _DAY_SECONDS)

    async def _take_down(self, fault: str) -> None:
        site = self._site
        servers: dict[str, Server] = (
            {"stream_down": site.streams[STANDBY][-1]} if site.scene.plan.paired else {}
        )
        servers["witness_down"] = site.witnesses[-1]
        if fault == "database_down":
            database = servers[fault] = self._random.choice(self._any_node().databases)
            database.restarts += 1
        self._tally.fault(fault, servers[fault].name)
        servers[fault].down = True
        await self._a_while()
        servers[fault].down = False

    async def _expire_stream(self, fault: str) -> None:
        """The standby stops for longer than the stream keeps its messages."""
        for node in self._site.nodes[STANDBY]:
            self.stop("pause", node)
        await asyncio.sleep(0.25)
        self._tally.fault(fault)
        self._site.streams[STANDBY][-1].expire()

    async def _lose_home(self, fault: str) -> None:
        site, network = self._site, self._scene.network
        if self._promoting:
            return
        cuts = sorted(self._scene.plan.faults.intersection(_CUTS))
        if fault == "promotion" and cuts and self._random.random() < 0.7:
            fault = self._random.choice(cuts)
        if fault != "promotion":
            self._tally.fault(fault)
            network.cut |= _CUTS[fault]
        if fault == "region_down":
            for node in site.nodes[FIRST_HOME]:
                self.stop("power_cut", node)
        if "promotion" in self._scene.plan.faults:
            self._promoting = True
            self._later(self._promote())
        await asyncio.sleep(1)
        await self._a_while()
        network.cut.clear()

    async def _promote(self) -> None:
        """Run again after every refusal and crash, since the old home may be fenced already."""
        site, scene = self._site, self._scene
        self._tally.fault("promotion")
        await asyncio.sleep(self._random.choice((0, 0, 0.5, 1.5)))
        while site.home != STANDBY:
            process = site.new_process(STANDBY)
            if "promotion_crash" in scene.plan.faults and self._random.random() < 0.5:
                process.after_steps(self._random.randint(1, 50), partial(self._abort, process))
            with suppress(UnavailableError, RefusalError):
                await site.promote(process)
            process.fuse = 0
            await asyncio.sleep(self._random.uniform(0, 0.6))
        self._tally.path("promoted")

    def _abort(self, promotion: Process) -> None:
        self._tally.fault("promotion_crash")
        self._kill(promotion)


def _is_partly_held(mishap: str, it: Charge | Refund) -> bool:
    return mishap == "hold_expired" and isinstance(it, Charge) and it.keeps_remainder and it.is_held
