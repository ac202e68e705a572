"""Clients that repeat each key until it is answered, and the model's verdict on what they saw."""

import asyncio
import itertools
import random
import time
from contextlib import asynccontextmanager

import aiohttp
from psycopg.rows import dict_row

from devtools.simulation.model.evidence import Call, Evidence, Merchant, ProviderBooks
from devtools.simulation.model.judgement import judge
from tests.site import payment_body

PROVIDERS = ["alpha", "beta", "gamma"]
PRICING = {"percent": "2.9", "fixed": {"*": 3}}

_RATE_PPM, _FIXED_FEE = 29_000, 3
_ROUTES = {
    "pay": ("POST", "/v1/payments"),
    "capture": ("POST", "/v1/payments/{}/captures"),
    "refund": ("POST", "/v1/payments/{}/refunds"),
    "cancel": ("POST", "/v1/payments/{}/cancel"),
    "get_payment": ("GET", "/v1/payments/{}"),
    "get_balances": ("GET", "/v1/balances"),
}


def log_of(site):
    database = site.settings.database
    with site.connect() as connection, connection.cursor(row_factory=dict_row) as cursor:
        return [
            row
            for schema in map(database.schema_of, range(database.shard_count))
            for row in cursor.execute(f"SELECT * FROM {schema}.events ORDER BY position")
        ]


class Shoppers:
    """Each request goes to any one of `regions`, which need only a `url`. `site` is the home."""

    def __init__(self, site, regions, shops, seed=1):
        self.site, self.regions, self.shops = site, regions, shops
        self.providers = PROVIDERS
        self.calls, self.acknowledged = [], {}
        self.files = {name: [] for name in PROVIDERS}
        self.late_requests = 0
        self.random, self._numbers = random.Random(seed), itertools.count()

    @asynccontextmanager
    async def shopping(self, clients, rest_seconds):
        """The rests keep the load the same on a fast machine. Leaving waits for every answer."""
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=4)) as self._session:
            self._going = True
            self._clients = asyncio.gather(*(self._client(rest_seconds) for _ in range(clients)))
            try:
                yield
                self._going = False
                await asyncio.wait_for(self._clients, 120)
            finally:
                self._clients.cancel()
                await asyncio.gather(self._clients, return_exceptions=True)

    async def goes_on(self, payments=30):
        """Returns once this many more have been acknowledged, however slowly."""
        wanted, seen = len(self.acknowledged) + payments, None
        while (count := len(self.acknowledged)) < wanted:
            if count != seen:
                seen, give_up_at = count, time.monotonic() + 60
            assert time.monotonic() < give_up_at, f"payments have stopped: {self.calls[-3:]}"
            await asyncio.wait([self._clients], timeout=0.02)
            if self._clients.done():
                self._clients.result()

    async def _client(self, rest_seconds):
        while self._going:
            luck = random.Random(self.random.random())
            await self._shop(luck.choice(self.shops), f"key-{next(self._numbers)}", luck)
            await asyncio.sleep(luck.random() * 2 * rest_seconds)

    async def _shop(self, shop, key, luck):
        via = luck.sample(self.providers, luck.randint(1, len(self.providers)))
        amount, currency = luck.randint(200, 90_000), luck.choice(["USD", "EUR", "JPY"])
        plan = luck.choices(["keep", "look", "refund", "capture", "cancel"], [3, 2, 2, 2, 1])[0]
        manual = plan == "capture" or (plan == "cancel" and luck.random() < 0.5)
        body = payment_body(amount, currency, via, capture="manual" if manual else "automatic")
        payment = await self._ask(shop, "pay", key=key, body=body)
        assert "id" in payment, payment
        self.acknowledged[name := payment["id"]] = payment
        if plan == "cancel":
            await self._ask(shop, "cancel", name)
        elif plan == "capture":
            await self._ask(shop, "capture", name, key, {"amount": luck.randint(1, amount)})
        elif plan == "refund":
            # At once, and often more than there is between them.
            parts = [{"amount": luck.randint(1, amount * 3 // 4)} for _ in range(2)]
            await asyncio.gather(
                *(self._ask(shop, "refund", name, f"{key}-{n}", p) for n, p in enumerate(parts))
            )
        elif plan == "look":
            await self._ask(shop, "get_payment", name)
            await self._ask(shop, "get_balances")

    async def _ask(self, shop, kind, payment_id=None, key=None, body=None):
        method, path = _ROUTES[kind]
        headers = {"Authorization": f"Bearer {shop.key}"} | (
            {"Idempotency-Key": key} if key else {}
        )
        for tries in itertools.count(1):
            url = self.random.choice(self.regions).url + path.format(payment_id)
            invoked, status, answer, lag = time.monotonic(), None, {}, 0
            try:
                async with self._session.request(method, url, json=body, headers=headers) as reply:
                    answer, status = await reply.json(content_type=None), reply.status
                assert status != 503 or reply.headers["Retry-After"]
                lag = float(reply.headers.get("Counterfoil-Lag-Seconds", 0))
            except (aiohttp.ClientError, TimeoutError):
                pass
            # A standby that is cut off says that its answer is old, and is not held to it.
            if not lag:
                told = (invoked, time.monotonic(), status, answer)
                self.calls.append(Call(shop.id, kind, *told, key, payment_id, body or {}))
                if not self.calls[-1].in_doubt or status == 500:
                    break
            await asyncio.sleep(min(0.1 * tries, 0.6))
        return answer

    def merchants(self):
        shops = [self.site.client(shop.key, shop.id) for shop in self.shops]
        return {
            shop.id: Merchant(
                _RATE_PPM,
                _FIXED_FEE,
                shop.everything("/v1/payments"),
                shop.get("/v1/balances")["data"],
            )
            for shop in shops
        }

    def evidence(self):
        sandbox = self.site.sandbox
        return Evidence(
            calls=self.calls,
            merchants=self.merchants(),
            providers={
                name: ProviderBooks(sandbox.charges(name), sandbox.refunds(name), files)
                for name, files in self.files.items()
            },
            log=log_of(self.site),
            open_cases=self.site.admin.everything("/v1/cases", status="open"),
            late_requests=self.late_requests,
        )

    def verdict(self, seconds=90):
        """Waits for the model to find nothing. Gives what it found last, and in what evidence."""
        give_up_at = time.monotonic() + seconds
        while (found := judge(evidence := self.evidence())) and time.monotonic() < give_up_at:
            time.sleep(1)
        return found, evidence
