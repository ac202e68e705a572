"""A platform and its sellers. It divides their payments, and moves and holds their money."""

import asyncio
from contextlib import suppress
from typing import Any

from devtools.simulation.clients import Clients
from devtools.simulation.model.evidence import PLATFORM, Call, Json, Kind, Terms
from devtools.simulation.node import Node
from devtools.simulation.scheduler import START, clock
from devtools.simulation.site import Site
from domain.core.refusals import RefusalError
from domain.core.values import DAY, SECOND, to_datetime
from finance.payouts.exporting import Signatory
from finance.reports.calendar import parse_period
from service import finance

_CLOSE_SECONDS = 8
_SPLIT_RATES = {"pay": 0.75, "capture": 0.3}
_CONTROLS = ("payments_enabled", "payouts_enabled")


class Marketplace(Clients):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        random = self._random
        self.terms = {
            merchant: Terms(
                reserve_percent=random.choice((0, 10, 10, 35)),
                reserve_days=random.choice((1, 1, 2)),
                dispute_fee=random.choice((0, 150)),
                keeps_fee=random.random() < 0.25,
            )
            for merchant in self.prices
        }
        self._amounts: dict[str | None, int] = {}
        self._splits: dict[str | None, list[Json]] = {}
        """What each payment was last divided as, by its id."""
        self._suspended: list[str] = []

    async def sign_up(self) -> None:
        await super().sign_up()
        await asyncio.gather(*map(self._set_terms, self.terms))

    async def trade(self) -> None:
        random = self._random
        actions = [self._transfer] * 5 + [self._hold_reserve, self._suspend, self._race_one_key]
        chosen = random.choices(actions, k=random.randint(2, 6))
        await asyncio.gather(
            super().trade(),
            *map(self._credit, self.prices),
            *(action() for action in chosen),
            self._close_first_day(),
            self._refund_late(),
        )

    async def wind_down(self) -> None:
        """A loss may have undone a lifted suspension, or the close."""
        for merchant in self._suspended:
            await self._ask(PLATFORM, "update", merchant, dict.fromkeys(_CONTROLS, True))
        await self._close_first_day()

    async def repeat_requests(self) -> None:
        """A careless platform also uses the keys of some transfers for others."""
        sent = [call for call in self.calls if call.kind == "transfer" and call.acknowledged]
        others = [self._another(call) for call in sent if self._random.random() < 0.3]
        await asyncio.gather(super().repeat_requests(), *map(self._until_answered, others))

    def _another(self, call: Call) -> Call:
        if call.kind != "transfer":
            return super()._another(call)
        sender, recipient = self._random.sample([*self.prices, PLATFORM], 2)
        if recipient != call.body["from"] and self._random.random() < 0.5:
            sender = call.body["from"]
        return call._replace(body={**call.body, "from": sender, "to": recipient})

    async def _ask(
        self, merchant: str, kind: Kind, payment_id: str | None = None, body: Json | None = None
    ) -> Call:
        """Adds to the requests of an ordinary merchant what only a platform may say."""
        body, random = dict(body or {}), self._random
        if kind in _SPLIT_RATES and random.random() < _SPLIT_RATES[kind]:
            amount = body.get("amount") or self._amounts[payment_id]
            body["splits"] = self._divide(merchant, amount)
        if kind == "refund" and payment_id in self._splits and random.random() < 0.4:
            split = random.choice(self._splits[payment_id])
            part = random.choice((split["amount"], split["amount"] // 2 + 1))
            splits = [{"merchant_id": split["merchant_id"], "amount": part}]
            body = {"amount": part + random.choice((0, 0, 5)), "splits": splits}
        if kind == "refund" and random.random() < 0.2:
            body["allow_negative"] = True
        call = await super()._ask(merchant, kind, payment_id, body)
        if call.acknowledged and kind in _SPLIT_RATES:
            payment_id = payment_id or call.answer["id"]
            self._amounts.setdefault(payment_id, call.answer["amount"])
            if "splits" in body:
                self._splits[payment_id] = body["splits"]
        return call

    def _divide(self, owner: str, amount: int) -> list[Json]:
        """The owner is sometimes left nothing, and the splits sometimes pass the amount."""
        random, others = self._random, [each for each in self.prices if each != owner]
        sellers = random.sample(others, random.randint(1, len(others)))
        most = amount // len(sellers) + (random.random() < 0.03)
        splits: list[Json] = []
        for seller in sellers:
            part = max(1, random.choice((most, most // 3, random.randint(0, most))))
            fee = {"fee": random.randint(0, part // 4)} if random.random() < 0.4 else {}
            splits.append({"merchant_id": seller, "amount": part, **fee})
        return splits

    async def _refund_late(self) -> None:
        """By now a sale may have settled, and its sellers may have taken their money out."""
        await asyncio.sleep(self._random.uniform(0.8, 1.1) * self._site.scene.plan.seconds)
        sales = [call for call in self.calls if call.kind == "pay" and call.acknowledged]
        for sale in self._random.sample(sales, min(2, len(sales))):
            body = {"amount": sale.answer["amount"] // self._random.choice((1, 2, 20))}
            await self._ask(sale.merchant, "refund", sale.answer["id"], body)

    async def _set_terms(self, merchant: str) -> None:
        terms = self.terms[merchant]
        fees = {"dispute_fee": {"*": terms.dispute_fee}, "keep_fee_on_refund": terms.keeps_fee}
        reserve = {"percent": str(terms.reserve_percent), "days": terms.reserve_days}
        body = {"pricing": fees, "reserve": reserve if terms.reserve_percent else None}
        await self._ask(PLATFORM, "update", merchant, body)

    async def _some_time(self, most: float = 1) -> None:
        await asyncio.sleep(self._random.uniform(0.05, most) * self._site.scene.plan.seconds)

    async def _credit(self, merchant: str) -> None:
        """Until a file settles a sale, a seller has nothing else to transfer or to be held."""
        if self._random.random() < 0.7:
            body = {"from": PLATFORM, "to": merchant, "currency": self._currencies[0]}
            await self._ask(PLATFORM, "transfer", body=body | {"amount": 2_000})

    async def _race_one_key(self) -> None:
        """Credits to every seller at once, under one key. Only one of them may be booked."""
        await self._some_time()
        body = {"from": PLATFORM, "amount": 30, "currency": self._currencies[0]}
        call = Call(PLATFORM, "transfer", 0, 0, None, {}, f"key-{self.now()}")
        credits = (call._replace(body=body | {"to": merchant}) for merchant in self.prices)
        await asyncio.gather(*map(self._until_answered, credits))

    async def _part_of_available(self, merchant: str) -> Json:
        random = self._random
        rows: list[Json] = (await self._ask(merchant, "get_balances")).answer.get("data", [])
        row: Json = random.choice(rows or [{"available": 0, "currency": self._currencies[0]}])
        most = max(row["available"], 3)
        amount = random.choice((most, most + 1, most // 2, random.randint(1, most)))
        return {"amount": amount, "currency": row["currency"]}

    async def _transfer(self) -> None:
        random = self._random
        if random.random() < 0.3:
            await _until_midnight(early=random.uniform(0, 20) * self._site.scene.plan.latency)
        else:
            await self._some_time()
        sender, recipient = random.sample(list(self.prices), 2)
        body = {"from": sender, "to": recipient, **await self._part_of_available(sender)}
        if random.random() < 0.2:
            body[random.choice(("from", "to"))] = PLATFORM
        call = await self._ask(PLATFORM, "transfer", body=body)
        if call.acknowledged and random.random() < 0.5:
            await self._give_back("reversal", call)

    async def _hold_reserve(self) -> None:
        await self._some_time()
        merchant = self._random.choice(list(self.prices))
        call = await self._ask(PLATFORM, "hold", merchant, await self._part_of_available(merchant))
        if call.acknowledged:
            await self._give_back("release", call)

    async def _give_back(self, kind: Kind, original: Call) -> None:
        """One or two requests at once, which together may ask for too much."""
        random, whole = self._random, original.body["amount"]
        await asyncio.sleep(random.expovariate(3))
        amounts = random.choices((None, whole // 2 + 1, whole // 3 + 1), k=random.randint(1, 2))
        bodies = [{"amount": amount} if amount else {} for amount in amounts]
        await asyncio.gather(*(self._ask(PLATFORM, kind, original.answer["id"], x) for x in bodies))

    async def _suspend(self) -> None:
        await self._some_time(0.7)
        merchant = self._random.choice(list(self.prices))
        controls = self._random.sample(_CONTROLS, self._random.randint(1, 2))
        self._suspended.append(merchant)
        await self._ask(PLATFORM, "update", merchant, dict.fromkeys(controls, False))
        await self._some_time(0.4)
        await self._ask(PLATFORM, "update", merchant, dict.fromkeys(controls, True))

    async def _close_first_day(self) -> None:
        """The run begins just before midnight, so money is still moving when the day ends."""
        site, period = self._site, parse_period(to_datetime(START).date().isoformat(), "period")

        async def close(node: Node) -> Any:
            site.scene.on_work(node.process)
            return await finance.close(node.service, Signatory("cli:finance", "Ann"), period)

        await _until_midnight()
        with suppress(RefusalError):
            await site.insist(close, _CLOSE_SECONDS)


async def _until_midnight(early: float = 0) -> None:
    await asyncio.sleep(max(0, ((START // DAY + 1) * DAY - clock()) / SECOND - early))
