"""One merchant's clients, who retry their keys at both regions while the providers fail."""

import asyncio
import itertools
import random
import time
from contextlib import asynccontextmanager

import aiohttp

from tests.resilience.chaos import Chaos

PROVIDERS = ["alpha", "beta", "gamma"]
_FAULTS = {
    "alpha": {"mode": "drop_response", "rate": 0.15},
    "beta": {"mode": "hang", "rate": 0.1, "seconds": 0.5},
    "gamma": {"mode": "drop_response", "rate": 0.15},
}
_CLIENTS = 12
# It keeps the load the same on a fast machine, and the judging short.
_REST_SECONDS = 0.15


class Load(Chaos):
    def __init__(self, home, regions, shop=None):
        self.site, self.regions, self.providers = home, regions, PROVIDERS
        self.shop = shop or home.merchant(pricing={"percent": "2.9", "fixed": {"*": 3}})
        self.acknowledged, self.operations, self.held = {}, {}, {}
        self.random, self._numbers = random.Random(1), itertools.count()

    @asynccontextmanager
    async def running(self):
        """On leaving, the books are judged at `self.site`."""
        headers = {"Authorization": f"Bearer {self.shop.key}"}
        timeout = aiohttp.ClientTimeout(total=4)
        async with aiohttp.ClientSession(headers=headers, timeout=timeout) as self.session:
            for provider, fault in _FAULTS.items():
                self.site.sandbox.post(f"{provider}/faults", **fault)
            self._going = True
            self._clients = asyncio.gather(*(self._client() for _ in range(_CLIENTS)))
            try:
                await self.goes_on()
                yield self
                await self.goes_on()
                self._going = False
                self.site.sandbox.heal()
                await self._clients
            finally:
                self._clients.cancel()
            await self._judge()

    async def goes_on(self, payments=30):
        """Returns once this many more have been acknowledged."""
        wanted, give_up_at = len(self.acknowledged) + payments, time.monotonic() + 60
        while len(self.acknowledged) < wanted:
            assert time.monotonic() < give_up_at, "payments have stopped"
            await asyncio.wait([self._clients], timeout=0.01)
            if self._clients.done():
                self._clients.result()

    async def _client(self):
        while self._going:
            await self._shop(f"key-{next(self._numbers)}", random.Random(self.random.random()))
            await asyncio.sleep(self.random.random() * 2 * _REST_SECONDS)

    async def _post(self, path, body, key):
        while True:
            url = self.random.choice(self.regions).url + path
            try:
                async with self.session.post(url, json=body, headers={"Idempotency-Key": key}) as r:
                    answer = await r.json(content_type=None)
                if r.status != 503:
                    assert r.ok or r.status in (409, 422), answer
                    assert answer.get("code") != "idempotency_key_reused"
                    return answer if r.ok else None
                assert r.headers["Retry-After"]
            except (aiohttp.ClientError, TimeoutError):
                pass
            await asyncio.sleep(0.1)

    async def _judge(self):
        self.regions, regions = [self.site], self.regions
        self.site = self.site.at(self.shop.id)
        self.shop = self.site.client(self.shop.key, self.shop.id)
        give_up_at = time.monotonic() + 60
        while unfinished := await self._unfinished():
            assert time.monotonic() < give_up_at, unfinished[:3]
            await asyncio.sleep(0.3)
        self.regions = regions
        payments = {payment["id"]: payment for payment in self.shop.everything("/v1/payments")}
        assert payments.keys() == self.acknowledged.keys()
        operations = {o["id"]: o for p in payments.values() for o in p["captures"] + p["refunds"]}
        assert {operations[each]["status"] for each in self.operations} == {"succeeded"}
        for told in self.acknowledged.values():
            if told["status"] in ("captured", "failed"):
                assert payments[told["id"]]["status"] == told["status"]
