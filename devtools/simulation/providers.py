"""The sandbox's providers, the real adapters' transport to them, and their webhooks."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from email.utils import formatdate
from functools import lru_cache, partial
from typing import Any

import orjson

from devtools.sandbox.controls import control
from devtools.sandbox.faults import Fault
from devtools.sandbox.outbox import Endpoint, Webhook
from devtools.sandbox.provider import Provider
from devtools.sandbox.registry import NAMES, build_providers
from devtools.sandbox.wire import Request
from devtools.sandbox.world import World
from devtools.simulation.scene import Scene
from devtools.simulation.scheduler import Process, here
from infra.providers import registry
from infra.providers.connection import Connection
from infra.providers.transport import Deadline, NoReplyError, Reply

Deliver = Callable[[str, dict[str, str], bytes], Awaitable[int | None]]

# No socket is ever opened. The adapters take plain HTTP only to loopback.
_ORIGINS = {name: f"http://127.0.0.1:{port}" for port, name in enumerate(NAMES, 1)}


class Providers:
    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.world = World(scene.scheduler.unix_time, scene.random)
        cast = build_providers(self.world, _ORIGINS)
        self.by_name = {name: cast[name] for name in scene.plan.providers}
        self.calls_under_way: Counter[Process] = Counter()
        self.late_requests: list[bytes] = []
        self._news = asyncio.Event()
        for name, provider in self.by_name.items():
            if provider.protocol == "adyen":
                in_parts = scene.plan.multiple_captures
                self.control("POST", name, "account", multiple_partial_captures=in_parts)
            types = frozenset(registry.webhook_types(provider.protocol))
            provider.backend.outbox.register("service", "", types)

    def connection(self, name: str) -> Connection:
        provider = self.by_name[name]
        return Connection(
            api_key=provider.api_key,
            webhook_secrets=(provider.webhook_secret,),
            url=provider.url,
            account=provider.merchant_account,
        )

    def control(self, method: str, name: str, route: str, **body: object) -> Any:
        """What the sandbox answers, or None if its books do not allow the step."""
        request = Request(method, f"/control/{name}/{route}", body=orjson.dumps(body))
        response = control(self.by_name, request)
        self.wake()
        if response.status not in (200, 409):
            raise ValueError(f"The sandbox refused {route}: {response.body.decode()}")
        return orjson.loads(response.body) if response.status == 200 else None

    def suffer(self, name: str, fault: Fault) -> None:
        self.by_name[name].backend.faults.replace(fault)

    def receive(self, name: str, request: Request) -> tuple[Reply | None, float]:
        provider = self.by_name[name]
        faults = provider.backend.faults
        before, reply = faults.injected, provider.receive(request)
        if faults.injected > before:
            self.scene.tally.fault(f"provider_{faults.current.mode}", name)
            if faults.current.mode == "late":
                self.late_requests.append(request.body)
        self.wake()
        response = reply.response
        status = response.status if response else "no answer"
        key = request.headers.get("idempotency-key", "")
        self.scene.tally.note(f"{name} {request.method} {request.path} {key}: {status}")
        if response is None:
            return None, 0
        headers = {**dict(response.headers), "Date": _http_date(int(self.world.now()))}
        return Reply(response.status, headers, response.body), reply.delay_seconds

    def wake(self) -> None:
        self._news.set()

    def let_pass(self, seconds: float) -> None:
        """Advances every wall clock. The providers' scheduled work still runs at its time."""
        scheduler = self.scene.scheduler
        until = scheduler.unix_time() + seconds
        while (due := self.world.next_due()) is not None and due < until:
            scheduler.skipped += max(0, due - scheduler.unix_time()) + 1e-6
            self.world.run_due()
        scheduler.skipped += max(0, until - scheduler.unix_time())
        self.wake()

    @property
    def are_being_called(self) -> bool:
        return any(count for caller, count in self.calls_under_way.items() if caller.alive)

    @property
    def most_failures(self) -> int:
        """How often one capture or refund has failed after it had succeeded."""
        counts = [
            row[field]
            for name in self.by_name
            for kind, field in (("charges", "capture_failures"), ("refunds", "failures"))
            for row in self.control("GET", name, kind)["data"]
        ]
        return max(counts, default=0)

    @property
    def webhooks_owed(self) -> int:
        outboxes = (provider.backend.outbox for provider in self.by_name.values())
        return sum(end.pending for outbox in outboxes for end in outbox.endpoints.values())

    async def deliver_webhooks(self, deliver: Deliver) -> None:
        outside = here()

        async def carry(name: str, endpoint: Endpoint, webhook: Webhook) -> None:
            headers, body = webhook.render()
            status = await deliver(name, {k.lower(): v for k, v in headers.items()}, body)
            self.by_name[name].backend.outbox.report(endpoint, webhook, status)
            self.wake()

        while True:
            self._news.clear()
            self.world.run_due()
            times = [self.world.next_due()]
            for name, provider in self.by_name.items():
                for taken in provider.backend.outbox.take():
                    outside.create_task(carry(name, *taken))
                times.append(provider.backend.outbox.next_due())
            soonest = min((each for each in times if each is not None), default=float("inf"))
            alarm = outside.call_later(min(max(soonest - self.world.now(), 0.001), 60), self.wake)
            await self._news.wait()
            alarm.cancel()


@lru_cache(maxsize=1)
def _http_date(unix_time: int) -> str:
    return formatdate(unix_time, usegmt=True)


class MemoryTransport:
    """As `Transport` does, it tries once, sends nothing late, and says if it may have sent."""

    def __init__(
        self, providers: Providers, url: str, headers: Mapping[str, str], _: Connection
    ) -> None:
        self.url = url
        self._providers = providers
        self._name = next(name for name, origin in _ORIGINS.items() if url.startswith(origin))
        self._prefix = url.removeprefix(_ORIGINS[self._name])
        self._headers = {name.lower(): value for name, value in headers.items()}

    def post_function(self, _: object) -> Callable[..., Awaitable[Reply]]:
        return self.post

    async def get(self, path: str, deadline: Deadline) -> Reply:
        if self._providers.scene.strikes("lookup_failed", self._name):
            await asyncio.sleep(self._providers.scene.network.latency())
            return Reply(503, {}, b"<h1>503 Service Unavailable</h1>")
        path, _, query = path.partition("?")
        return await self._exchange(Request("GET", path, query, self._headers), deadline)

    async def post(
        self, path: str, body: bytes, *, content_type: str, key: str | None, deadline: Deadline
    ) -> Reply:
        self._providers.scene.on_work(here())
        headers = self._headers | {"content-type": content_type, "idempotency-key": key or ""}
        return await self._exchange(
            Request("POST", self._prefix + path, "", headers, body), deadline
        )

    async def _exchange(self, request: Request, deadline: Deadline) -> Reply:
        providers, caller = self._providers, here()
        providers.calls_under_way[caller] += 1
        try:
            await self._connect(providers.by_name[self._name], deadline)
            reply: asyncio.Future[Reply] = caller.create_future()
            network = providers.scene.network

            def arrive() -> None:
                answer, delay = providers.receive(self._name, request)
                caller.call_later(delay + network.latency(), end, answer, "connection_lost")

            end = partial(_end, reply)
            network.outside.call_later(network.latency(), arrive)
            caller.call_at(deadline, end, None, "timeout")
            return await reply
        finally:
            providers.calls_under_way[caller] -= 1

    async def _connect(self, provider: Provider, deadline: Deadline) -> None:
        scene, caller = self._providers.scene, here()
        unreachable = scene.strikes("provider_unreachable", self._name)
        await asyncio.sleep(deadline - caller.time() if unreachable else scene.network.latency())
        if caller.time() >= deadline:
            raise NoReplyError("connect_timeout", maybe_sent=False)
        if provider.backend.faults.down:
            scene.tally.fault("provider_down", self._name)
            raise NoReplyError("connect_failed", maybe_sent=False)


def _end(reply: asyncio.Future[Reply], answer: Reply | None, code: str) -> None:
    if reply.done():
        return
    if answer is None:
        reply.set_exception(NoReplyError(code, maybe_sent=True))
    else:
        reply.set_result(answer)
