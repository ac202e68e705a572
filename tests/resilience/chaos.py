"""A run under load, in which providers fail in every way while processes die and freeze."""

import asyncio
import itertools
import time
from collections import Counter
from contextlib import ExitStack

from tests.resilience.shoppers import PRICING, PROVIDERS, Shoppers
from tests.resilience.troubles import ABSENT_IS_FINAL_SECONDS
from tests.site import checked

_LATEST_SECONDS = ABSENT_IS_FINAL_SECONDS + 6
FAULTS = {
    "down": {"mode": "down"},
    "drop_request": {"mode": "drop_request"},
    "drop_response": {"mode": "drop_response"},
    "hang": {"mode": "hang", "seconds": 3},
    "late": {"mode": "late", "seconds": 1},
    # It lands after "absent" has become final, so it can make a surplus charge.
    "too_late": {"mode": "late", "seconds": _LATEST_SECONDS},
    "error_500": {"mode": "error_500"},
    "bad_gateway": {"mode": "bad_gateway"},
    "rate_limit": {"mode": "rate_limit"},
    "decline": {"mode": "decline"},
}
_SOFT_DECLINE = {"stripe": "processing_error", "adyen": "9"}
_FAULT_SECONDS = 1.5
_TROUBLE_SECONDS = 0.5


class Chaos(Shoppers):
    def __init__(self, deployment, seed=1):
        home, _ = deployment.start()
        shops = [home.merchant(pricing=PRICING) for _ in range(2)]
        super().__init__(home, deployment.nodes, shops, seed)
        self.deployment, self.sandbox = deployment, home.sandbox
        self.struck, self.suffered = Counter(), Counter()
        self._landed_at = 0

    async def run(self, troubles, payments, clients):
        """Each trouble is a list of names. The later ones strike while the earlier ones last."""
        async with self.shopping(clients, rest_seconds=0.6):
            faults = [asyncio.create_task(self._keep_failing(name)) for name in PROVIDERS]
            try:
                for names in troubles:
                    await self.goes_on(max(10, payments // len(troubles) // 2))
                    await asyncio.to_thread(self._suffer, names)
                while (
                    len(self.acknowledged) < payments
                    or len(self.struck) < len(FAULTS) * len(PROVIDERS)
                ) and not any(task.done() for task in faults):
                    await self.goes_on(5)
            finally:
                for task in faults:
                    task.cancel()
                ends = await asyncio.gather(*faults, return_exceptions=True)
                self.sandbox.heal()
            assert all(isinstance(end, asyncio.CancelledError) for end in ends), ends
        # Agreement proves little while a request that a provider holds back has yet to land.
        await asyncio.sleep(self._landed_at - time.monotonic())

    def _suffer(self, names):
        with ExitStack() as lasting:
            for name in names:
                lasting.enter_context(getattr(self.deployment, name)())
                self.suffered[name] += 1
                time.sleep(_TROUBLE_SECONDS)

    async def _keep_failing(self, provider):
        """Each fault in turn, and each until it has struck."""
        protocol = self.sandbox.providers[provider]["protocol"]
        # Adyen has no lookup, so what it never tells is never known.
        drop = 0.5 * (protocol == "stripe")
        self.sandbox.delivery(provider, drop=drop, duplicate=0.2, shuffle=True)
        first = 3 * PROVIDERS.index(provider)
        for name in itertools.islice(itertools.cycle(FAULTS), first, None):
            code = {"code": _SOFT_DECLINE[protocol]} if name == "decline" else {}
            self.sandbox.fault(provider, rate=0.35, **FAULTS[name], **code)
            try:
                await asyncio.sleep(_FAULT_SECONDS)
                while not self._strikes(provider):  # noqa: ASYNC110
                    await asyncio.sleep(0.2)
            finally:
                strikes = self._strikes(provider)
                self.sandbox.fault(provider, "none")
                self.struck += {(provider, name): strikes}
                if name == "too_late":
                    self.late_requests += strikes
                    self._landed_at = time.monotonic() + _LATEST_SECONDS + 1

    def _strikes(self, provider):
        fault = self.sandbox.get(f"{provider}/faults")
        return fault["struck"] + (fault["mode"] == "down")

    def settle(self):
        for provider, files in self.files.items():
            text = self.sandbox.settle(provider)
            upload = f"/v1/settlement_files?provider={provider}"
            checked(self.site.admin.http.post(upload, content=text))
            files.append(text)
