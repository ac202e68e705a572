"""Clients that retry their keys while providers fail and the service is killed."""

import asyncio
import random
import time
from collections import Counter, defaultdict

import aiohttp

from tests.site import ENDED, payment_body

_LATEST_SECONDS = 20
FAULTS = [
    {"mode": "down"},
    {"mode": "drop_request", "rate": 0.3},
    {"mode": "drop_response", "rate": 0.3},
    {"mode": "hang", "rate": 0.1, "seconds": 3},
    # The second lands after "absent" has become final, so it can make a surplus charge.
    {"mode": "late", "rate": 0.2, "seconds": 1},
    {"mode": "late", "rate": 0.2, "seconds": _LATEST_SECONDS},
    {"mode": "error_500", "rate": 0.3},
    {"mode": "bad_gateway", "rate": 0.3},
    {"mode": "rate_limit", "rate": 0.4},
    {"mode": "decline", "rate": 0.2},
]
_SOFT_DECLINE = {"stripe": "processing_error", "adyen": "9"}
_CLIENTS = 64


class Chaos:
    def __init__(self, site, providers, payments, kills, seed=1):
        self.site, self.providers, self.payments, self.kills = site, providers, payments, kills
        self.random = random.Random(seed)
        self.port = site.serve().port
        self.shop = site.merchant(pricing={"percent": "2.9", "fixed": {"*": 3}})
        self.acknowledged = {}
        self.operations = {}
        self.held = {}
        self.struck = Counter()
        self.started = 0
        self.allowed = 0

    async def run(self):
        """Returns how many seconds after the last fault everything had ended."""
        headers = {"Authorization": f"Bearer {self.shop.key}"}
        async with aiohttp.ClientSession(self.site.server.url, headers=headers) as self.session:
            clients = asyncio.gather(*(self._client() for _ in range(_CLIENTS)))
            await self._make_trouble(clients)
            healed_at = time.monotonic()
            await clients
            # Agreement proves little while a request that a provider holds back has yet to land.
            await asyncio.sleep(healed_at + _LATEST_SECONDS + 1 - time.monotonic())
            while unfinished := await self._unfinished():
                assert time.monotonic() - healed_at < 150, unfinished[:3]
                await asyncio.sleep(1)
            return time.monotonic() - healed_at

    async def _make_trouble(self, clients):
        """Each provider meets each fault in turn, with its share of the payments."""
        steps = max(len(FAULTS), self.kills)
        for step in range(steps):
            for place, name in enumerate(self.providers):
                fault = dict(FAULTS[(step + 3 * place) % len(FAULTS)])
                if fault["mode"] == "decline":
                    fault["code"] = _SOFT_DECLINE[self.site.sandbox.providers[name]["protocol"]]
                self._note_strikes(name)
                self.site.sandbox.post(f"{name}/faults", **fault)
                lossy = self.site.sandbox.providers[name]["protocol"] == "stripe"
                self.site.sandbox.delivery(name, drop=0.5 * lossy, duplicate=0.2, shuffle=True)
            self.allowed = self.payments * (step + 1) // steps
            await self._until_started(self.allowed - self.payments // steps // 3, clients)
            if step < self.kills:
                self.site.server.kill()
                await asyncio.to_thread(self.site.serve, self.port)
            await self._until_started(self.allowed, clients)
        for name in self.providers:
            self._note_strikes(name)
        self.site.sandbox.heal()

    def _note_strikes(self, name):
        fault = self.site.sandbox.get(f"{name}/faults")
        self.struck[fault["mode"]] += fault["struck"] + (fault["mode"] == "down")

    async def _until_started(self, count, clients):
        while self.started < count and not clients.done():  # noqa: ASYNC110
            await asyncio.sleep(0.005)

    async def _client(self):
        while self.started < self.payments:
            if self.started >= self.allowed:
                await asyncio.sleep(0.02)
                continue
            self.started += 1
            await self._shop(f"key-{self.started}", random.Random(self.random.random()))

    async def _shop(self, key, luck):
        via = luck.sample(self.providers, luck.randint(1, len(self.providers)))
        amount, currency = luck.randint(200, 90_000), luck.choice(["USD", "EUR", "JPY"])
        plan = luck.choices(["keep", "refund", "capture", "cancel"], [5, 2, 2, 1])[0]
        manual = plan == "capture" or (plan == "cancel" and luck.random() < 0.5)
        body = payment_body(amount, currency, via, capture="manual" if manual else "automatic")
        payment = await self._post("/v1/payments", body, key)
        self.acknowledged[payment["id"]] = payment
        path = f"/v1/payments/{payment['id']}"
        if plan == "cancel":
            await self._post(f"{path}/cancel", None, key)
        elif plan == "capture":
            self.held[payment["id"]] = luck.randint(1, amount)
            if payment["status"] == "authorized":
                await self._capture(payment["id"])
        elif plan == "refund" and payment["status"] == "captured":
            for part in range(2):
                body = {"amount": luck.randint(1, amount * 2 // 3)}
                await self._operate(f"{path}/refunds", body, f"{key}-{part}")

    async def _capture(self, payment_id):
        body = {"amount": self.held.pop(payment_id)}
        await self._operate(f"/v1/payments/{payment_id}/captures", body, payment_id)

    async def _operate(self, path, body, key):
        if operation := await self._post(path, body, key):
            self.operations[operation["id"]] = operation

    async def _post(self, path, body, key):
        """Repeats the key until it is answered. A refusal gives `None`."""
        while True:
            try:
                headers = {"Idempotency-Key": key}
                async with self.session.post(path, json=body, headers=headers) as response:
                    answer = await response.json(content_type=None)
                if response.status != 503:
                    assert response.ok or response.status in (409, 422), answer
                    return answer if response.ok else None
            except aiohttp.ClientError:
                pass
            await asyncio.sleep(0.2)

    async def _unfinished(self):
        payments = await asyncio.to_thread(self.shop.everything, "/v1/payments")
        to_capture = [p for p in payments if p["status"] == "authorized" and p["id"] in self.held]
        await asyncio.gather(*(self._capture(payment["id"]) for payment in to_capture))
        unfinished = [
            payment
            for payment in payments
            if payment["status"] not in ENDED
            or any(o["status"] == "pending" for o in payment["captures"] + payment["refunds"])
        ]
        return to_capture + unfinished or self.disagreements(payments)

    def disagreements(self, payments):
        """Where the sandbox's books and ours differ, for one payment or in a provider's total."""
        charges, theirs = defaultdict(list), Counter()
        for name in self.providers:
            for charge in self.site.sandbox.charges(name):
                charges[charge["payment_id"]].append(charge)
                account = (f"provider_receivable:{name}", charge["currency"])
                theirs[account] += charge["captured"] - charge["refunded"]
        found = []
        for payment in payments:
            own = charges.pop(payment["id"], [])
            standing = [
                (c["status"], c["captured"], c["refunded"])
                for c in own
                if c["status"] == "authorized" or c["captured"] > c["refunded"]
            ]
            captured, refunded = payment["amount_captured"], payment["amount_refunded"]
            expected = [("captured", captured, refunded)] if captured > refunded else []
            if payment["status"] == "authorized":
                expected = [("authorized", 0, 0)]
            if standing != expected:
                found.append((payment, own))
        query = "SELECT account, currency, amount FROM account_totals WHERE account ^@ 'provider_r'"
        ours = {(a, c): int(amount) for a, c, amount in self.site.sql(query) if amount}
        if ours != +theirs:
            found.append((ours, theirs))
        return found + list(charges.values())
