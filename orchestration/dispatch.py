"""Makes the provider calls that committed decisions ask for, and records each response."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, get_args

import orjson
import structlog
from prometheus_client import Counter, Histogram

from domain.core.values import SECOND
from domain.payments.context import ProviderCall
from domain.payments.providers import DETAILS_GONE, DETAILS_UNAVAILABLE, ProviderResponse
from domain.payments.worker_commands import RecordResponse
from orchestration.checkout_details import CheckoutDetails, LoadDetails
from orchestration.ports import Clock, CommandBus, Sealer, UnavailableError
from orchestration.providers import Call, Provider
from orchestration.retrying import with_retries
from orchestration.traffic import TrafficControl

log = structlog.get_logger()

# A response that cannot be stored in this time is dropped. Recovery then asks again.
_RECORDING_SECONDS = 90.0

_CALLS = Counter("counterfoil_provider_calls", "Sends and lookups", ["provider", "kind", "outcome"])
_SECONDS = Histogram(
    "counterfoil_provider_call_seconds",
    "From the decision to call a provider to its answer",
    ["provider"],
    buckets=(0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30),
)


def seal_response(response: ProviderResponse, sealer: Sealer) -> ProviderResponse:
    if response.next_action is None:
        return response
    return response.model_copy(update={"next_action": sealer.seal(response.next_action)})


@dataclass(eq=False, repr=False)
class Dispatcher:
    """Runs each `ProviderCall` as a task, and submits its result as `RecordResponse`."""

    bus: CommandBus
    providers: Mapping[str, Provider]
    traffic: TrafficControl
    sealer: Sealer
    clock: Clock
    load_details: LoadDetails | None = None
    reveal: Callable[[dict[str, Any]], Awaitable[dict[str, Any]]] | None = None
    """Opens the sealed values in a dict. One that is erased becomes None."""

    def __post_init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()
        outcomes = get_args(ProviderResponse.model_fields["outcome"].annotation)
        keys = product(self.providers, ("send", "look_up"), outcomes)
        self._count = {key: _CALLS.labels(*key).inc for key in keys}
        self._time = {name: _SECONDS.labels(name).observe for name in self.providers}

    def start(self, call: ProviderCall) -> None:
        self.traffic.began(call)
        task = asyncio.create_task(self._run(call))
        self._running.add(task)
        task.add_done_callback(self._running.discard)

    async def drain(self, seconds: float) -> None:
        """Wait for the calls in flight, then cancel the rest. Recovery resolves those later."""
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + seconds
        while self._running and loop.time() < give_up_at:
            await asyncio.wait(self._running, timeout=give_up_at - loop.time())
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _run(self, call: ProviderCall) -> None:
        attempt = call.attempt
        try:
            response = seal_response(await self._call(call), self.sealer)
        except Exception:
            log.exception("provider_call_crashed", attempt=attempt.id)
            response = ProviderResponse(outcome="unknown", code="adapter_error")
        now = self.clock()
        self.traffic.ended(call, response, now)
        self._count[attempt.provider, call.kind, response.outcome]()
        self._time[attempt.provider](max(now - call.decided_at, 0) / SECOND)
        command = RecordResponse(
            actor=f"provider:{attempt.provider}",
            payment_id=attempt.payment_id,
            attempt_id=attempt.id,
            kind=call.kind,
            sends=attempt.sends,
            decided_at=call.decided_at,
            answer=response,
        )
        try:
            await with_retries(lambda: self.bus.submit(command), _RECORDING_SECONDS)
        except UnavailableError:
            log.warning("answer_not_recorded", attempt=attempt.id)
        except Exception:
            log.exception("answer_not_recorded", attempt=attempt.id)

    async def _checkout(self, call: ProviderCall, details_id: str) -> CheckoutDetails | None:
        if self.load_details is None:
            return None
        async with asyncio.timeout(call.timeout / SECOND):
            return await self.load_details(call.attempt.payment_id, details_id)

    async def _opened(self, call: ProviderCall) -> dict[str, Any]:
        """The instruction's sealed fields, and the result of its challenge as `details`."""
        attempt = call.attempt
        fields: dict[str, Any] = dict(attempt.instruction.sealed or {})
        if attempt.details:
            fields["details"] = orjson.loads(self.sealer.unseal(attempt.details))
        if self.reveal is None:
            return fields
        async with asyncio.timeout(call.timeout / SECOND):
            return await self.reveal(fields)

    async def _call(self, call: ProviderCall) -> ProviderResponse:
        attempt = call.attempt
        provider = self.providers[attempt.provider]
        sending = call.kind == "send"
        checkout = None
        if sending and attempt.instruction.details_id and not attempt.details:
            try:
                checkout = await self._checkout(call, attempt.instruction.details_id)
            except (UnavailableError, TimeoutError):
                return ProviderResponse(outcome="not_processed", code=DETAILS_UNAVAILABLE)
            if checkout is None:
                # Without the details, this would be a different request under the same key.
                return ProviderResponse(outcome="rejected", code=DETAILS_GONE)
        instruction, details = attempt.instruction, None
        if sending and (instruction.sealed or attempt.details):
            try:
                opened = await self._opened(call)
            except (UnavailableError, TimeoutError):
                return ProviderResponse(outcome="not_processed", code=DETAILS_UNAVAILABLE)
            details = opened.pop("details", None)
            if details is None and None in opened.values():
                return ProviderResponse(outcome="rejected", code=DETAILS_GONE)
            instruction = instruction.model_copy(update=opened)
        # The clock may have been set back since the deadline was stored.
        left = attempt.deadline - self.clock()
        timeout = min(left, call.timeout) if sending else call.timeout
        if timeout <= 0:
            # This process was paused past the deadline. Another may since have concluded that the
            # request never ran, so it must not be sent.
            return ProviderResponse(outcome="not_processed", code="deadline_passed")
        request = Call(
            instruction=instruction,
            timeout=timeout,
            first_sent_at=attempt.first_sent_at or attempt.created_at,
            last_deadline=attempt.deadline or attempt.created_at,
            provider_ref=attempt.provider_ref,
            details=details,
            checkout=checkout,
            card=checkout.cards.get(attempt.provider) if checkout else None,
        )
        return await (provider.send(request) if sending else provider.look_up(request))
