"""Merchants and their shoppers. They repeat a request until it is answered, and note every call."""

import asyncio
import itertools
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from devtools.sandbox.wire import Request
from devtools.simulation import http_api, shipments
from devtools.simulation.bank_methods import BankShoppers
from devtools.simulation.model.evidence import KEYED, Call, Json, Kind, Terms
from devtools.simulation.node import Node
from devtools.simulation.site import Site
from domain.core.refusals import RefusalError
from domain.merchants.merchant import CreateMerchant, MerchantProfile
from domain.merchants.pricing import Pricing
from domain.payouts.beneficiaries import ChangeBeneficiary
from domain.payouts.commands import CancelPayout
from orchestration.ports import UnansweredError, UnavailableError

_PRICES = ((29_000, 30), (15_000, 0), (0, 0), (33_333, 7))
_CARDS = {
    "pm_card_visa": 16,
    "pm_card_threeDSecure2Required": 3,
    "pm_card_chargeDeclinedInsufficientFunds": 1,
    "pm_card_chargeDeclinedStolenCard": 1,
}


class Clients:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._random = random = site.scene.random
        self._order = itertools.count()
        self._currencies = random.sample(("USD", "EUR", "JPY"), random.randint(1, 2))
        if site.scene.plan.bank_methods:
            self._currencies = list(dict.fromkeys(["EUR", *self._currencies[:1]]))
        self.bank_shoppers = BankShoppers(site)
        self.calls: list[Call] = []
        self.prices = {
            f"mer_{number % site.scene.plan.shards:02x}{number + 1:010x}": random.choice(_PRICES)
            for number in range(site.scene.plan.merchants)
        }
        self.terms = dict.fromkeys(self.prices, Terms())

    async def sign_up(self) -> None:
        for merchant, (rate_ppm, fixed) in self.prices.items():
            profile = MerchantProfile(
                name="Shop", pricing=Pricing(rate_ppm=rate_ppm, fixed={"*": fixed})
            )
            command = CreateMerchant(merchant_id=merchant, profile=profile, key_digest=merchant)
            await self._operate(command)
            for currency in self._currencies if self._site.scene.plan.payout_runs else ():
                digest = "routing_number" if currency == "USD" else "iban"
                await self._operate(
                    ChangeBeneficiary(book=merchant, currency=currency, digest=digest, by="Ann")
                )

    def now(self) -> int:
        """The time on the clock by which calls are ordered."""
        return next(self._order)

    async def repeat_requests(self) -> None:
        """After a loss, merchants resend some accepted requests under the same keys."""
        taken = {call.key: call for call in self.calls if call.key and call.acknowledged}
        again = (call for call in taken.values() if self._random.random() < 0.6)
        await asyncio.gather(*map(self._until_answered, again))

    async def trade(self) -> None:
        orders = (self._order_goods() for _ in range(self._site.scene.plan.payments))
        await asyncio.gather(*orders, *map(self._take_money_out, self.prices))

    async def wind_down(self) -> None:
        """Undoes whatever would keep the service from finishing its work."""

    async def _order_goods(self) -> None:
        random, plan = self._random, self._site.scene.plan
        await asyncio.sleep(random.uniform(0, plan.seconds * 0.8))
        merchant, (card,) = (
            random.choice(list(self.prices)),
            random.choices(list(_CARDS), list(_CARDS.values())),
        )
        via = random.sample(plan.providers, random.randint(1, len(plan.providers)))
        body: dict[str, Any] = {
            "amount": random.choice((100, 1_000, random.randint(50, 90_000))),
            "currency": random.choice(self._currencies),
            "payment_method": {
                "provider_tokens": dict.fromkeys(
                    plan.providers if random.random() < 0.5 else via, card
                )
            },
            "capture": random.choice(("automatic", "automatic", "manual")),
            "instant_goods": random.random() < 0.1,
            "return_url": "https://shop.example/back",
        }
        if plan.bank_methods and random.random() < 0.8:
            body |= self.bank_shoppers.choose_method(via)
        is_card = "type" not in body["payment_method"]
        if plan.multiple_captures and is_card and random.random() < 0.75:
            body |= shipments.IN_PARTS
        call = await self._ask(merchant, "pay", body=body)
        if call.acknowledged and "payment_method" in call.answer:
            shopper = self.bank_shoppers.follow(call.answer)
            await asyncio.gather(shopper, self._follow_up(merchant, call.answer))
        elif call.acknowledged:
            await self._follow_up(merchant, call.answer)

    async def _follow_up(self, merchant: str, payment: Json) -> None:
        random, plan = self._random, self._site.scene.plan
        for _ in range(random.randint(0, 4) + 2 * ("multiple_captures" in payment)):
            await asyncio.sleep(random.expovariate(4))
            steps = [self._next_step(merchant, payment) for _ in range(random.choice((1, 1, 2)))]
            await asyncio.gather(*steps)
            read = await self._ask(merchant, "get_payment", payment["id"])
            payment = read.answer if read.acknowledged else payment
        if "dispute" in plan.faults:
            await self._refund_rest_if_disputed(merchant, payment["id"])

    async def _refund_rest_if_disputed(self, merchant: str, payment_id: str) -> None:
        """A chargeback returns no fee, so this takes more than the payment has pending."""
        await asyncio.sleep(self._random.uniform(0.2, 0.6) * self._site.scene.plan.seconds)
        payment = (await self._ask(merchant, "get_payment", payment_id)).answer
        if payment.get("amount_disputed") and payment["amount_refundable"]:
            await self._ask(merchant, "refund", payment_id)

    def _next_step(self, merchant: str, payment: Json) -> Awaitable[object]:
        """Mostly what the payment's status invites, and sometimes what it does not."""
        random = self._random
        is_open = payment["status"] in ("authorized", "captured")
        if is_open and "multiple_captures" in payment and random.random() < 0.85:
            step, asked = shipments.next_request(random, payment)
            return self._ask(merchant, step, payment["id"], asked)
        invited: dict[str, tuple[Kind, ...]] = {
            "requires_action": ("complete", "complete", "complete", "cancel"),
            "authorized": ("capture", "capture", "capture", "cancel"),
            "captured": ("refund", "refund", "get_balances"),
        }
        kinds = invited.get(payment["status"], ("get_balances",))
        kind = random.choice(kinds if random.random() < 0.8 else ("capture", "refund", "cancel"))
        if kind == "complete":
            return self._pass_challenge(merchant, payment)
        if kind == "get_balances":
            return self._ask(merchant, kind)
        whole = payment["amount"]
        amount = random.choice((None, whole // 2, whole // 2, random.randint(1, whole), whole + 1))
        body = {"amount": amount} if amount and kind != "cancel" else {}
        return self._ask(merchant, kind, payment["id"], body)

    async def _pass_challenge(self, merchant: str, payment: Json) -> None:
        path = urlsplit((payment["next_action"] or {}).get("url", "")).path
        outcome = b"outcome=approve" if self._random.random() < 0.8 else b"outcome=fail"
        provider = payment["attempts"][-1]["provider"]
        page, _ = self._site.providers.receive(provider, Request("POST", path, body=outcome))
        # Some shoppers never come back from their bank.
        if page and "Location" in page.headers and self._random.random() < 0.85:
            details = dict(parse_qsl(urlsplit(page.headers["Location"]).query))
            await self._ask(merchant, "complete", payment["id"], {"details": details})

    async def _take_money_out(self, merchant: str) -> None:
        for _ in range(2):
            await asyncio.sleep(self._random.uniform(0.2, 0.6) * self._site.scene.plan.seconds)
            await self._ask_for_payouts(merchant)

    async def ask_for_payouts(self) -> None:
        await asyncio.gather(*map(self._ask_for_payouts, self.prices))

    async def ask_for_equal_payouts(self) -> None:
        """Several in one file, which only their references tell apart."""

        async def ask(merchant: str) -> None:
            for row in (await self._ask(merchant, "get_balances")).answer.get("data", ()):
                body = {"amount": min(row["available"] // 4, 900), "currency": row["currency"]}
                count = self._random.randint(1, 3) if body["amount"] > 0 else 0
                await asyncio.gather(
                    *(self._ask(merchant, "payout", body=body) for _ in range(count))
                )

        await asyncio.gather(*map(ask, self.prices))

    async def _ask_for_payouts(self, merchant: str) -> None:
        random = self._random
        for row in (await self._ask(merchant, "get_balances")).answer.get("data", ()):
            most = row["available"]
            amounts = [random.choice((most, most // 2, most + 1)) for _ in range(2)]
            bodies = [{"amount": each, "currency": row["currency"]} for each in amounts if each > 1]
            asked = (self._ask(merchant, "payout", body=body) for body in bodies)
            for call in await asyncio.gather(*asked):
                if call.acknowledged and random.random() < 0.3:
                    await self._operate(CancelPayout(payout_id=call.answer["id"]))

    async def _ask(
        self, merchant: str, kind: Kind, payment_id: str | None = None, body: Json | None = None
    ) -> Call:
        """Makes a request, and sometimes reuses its key, for the same request or another."""
        keyed = kind in KEYED
        key = f"key-{next(self._order)}" if keyed else None
        call = second = Call(merchant, kind, 0, 0, None, {}, key, payment_id, body or {})
        luck = self._random.random()
        if not keyed or luck > 0.3:
            return await self._until_answered(call)
        if self._random.random() < 0.3:
            second = self._another(call)
        if luck < 0.15:
            return (await asyncio.gather(*map(self._until_answered, (call, second))))[0]
        answered = await self._until_answered(call)
        await asyncio.sleep(self._random.expovariate(3))
        await self._until_answered(second)
        return answered

    def _another(self, call: Call) -> Call:
        """A different request under its key. That cannot be detected if the first one is lost."""
        if self._site.scene.plan.has_loss:
            return call
        return call._replace(body={**call.body, "amount": call.body.get("amount", 0) + 7})

    async def _until_answered(self, request: Call) -> Call:
        slowdown = 1
        while True:
            invoked = next(self._order)
            status: int | None
            try:
                status, answer = await self._site.serve(partial(http_api.answer, call=request))
            except UnavailableError as error:
                status, answer = None, {}
                # Retries that never slow down would keep the slowest writer's queue full for good.
                if isinstance(error, UnansweredError) and not self._site.scene.stormy:
                    slowdown = min(4 * slowdown, 16)
            call = request._replace(
                invoked=invoked, returned=next(self._order), status=status, answer=answer
            )
            self.calls.append(call)
            shown = answer.get("status") or answer.get("code") or ""
            about = answer.get("id") or call.payment_id or call.merchant
            self._site.scene.tally.note(f"client {call.kind} {call.key} {about}: {status} {shown}")
            if status not in (None, 503):
                return call
            await asyncio.sleep(slowdown * self._random.uniform(0.1, 0.9))

    async def _operate(self, command: Any) -> None:
        """Refusals are expected: the command is a repeat, or a fault has lost its subject."""
        with suppress(RefusalError):
            await self._site.insist(partial(Node.submit, command=command))
