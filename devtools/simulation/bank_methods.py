"""Shoppers who pay from a bank account, and what they and their banks do afterwards.

They pay after giving up, after a failure and from two tabs. Their debits fail, and come back.
"""

import asyncio
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from devtools.sandbox.wire import Request
from devtools.simulation.model.evidence import Json
from devtools.simulation.site import Site

# The sandbox's test accounts: collected or failed, at once or after three minutes.
_IBANS = {
    "AT611904300234573201": 4,
    "AT861904300235473202": 1,
    "AT321904300235473204": 3,
    "AT051904300235473205": 1,
}


class _BankPage(NamedTuple):
    provider: str
    path: str
    reference: str


class BankShoppers:
    def __init__(self, site: Site) -> None:
        self._scene, self._providers = site.scene, site.providers
        self._random = site.scene.random
        self._forgotten: list[_BankPage] = []
        self.second_tabs: list[str] = []
        """The reference of an attempt, for each time that its shopper paid it once more."""

    def choose_method(self, via: list[str]) -> dict[str, Any]:
        """The fields of a payment that replace those of a card."""
        random = self._random
        method: dict[str, Any] = {"type": random.choice(("ideal", "ideal", "bancontact"))}
        fields = {"currency": "EUR", "capture": "automatic", "payment_method": method}
        if random.random() < 0.5:
            method["providers"] = via
        if random.random() < 0.5:
            return fields
        (iban,) = random.choices(list(_IBANS), list(_IBANS.values()))
        mandate = {"ip_address": "192.0.2.1", "user_agent": "Firefox"}
        method |= {"type": "sepa_debit", "iban": iban, "account_holder": "Ada", "mandate": mandate}
        return fields | {"shopper": {"email": "ada@example.com"}}

    async def follow(self, payment: Json) -> None:
        """Runs beside whatever the merchant does with the payment."""
        method = payment.get("payment_method", {}).get("type")
        if method == "sepa_debit":
            await self._debit(payment["id"])
        elif method and (action := payment["next_action"]):
            attempt = payment["attempts"][-1]
            path = urlsplit(action["url"]).path
            await self._redirect(_BankPage(attempt["provider"], path, attempt["id"]))

    def come_back(self) -> bool:
        """Long after every payment has ended. Returns whether anything happened."""
        changes = [self._submit(page, "approve") for page in self._forgotten]
        for _ in filter(None, changes):
            self._scene.tally.fault("redirect_paid_late")
        for name in self._providers.by_name:
            debits = [x for x in self._charges(name) if x["method"] == "sepa_debit"]
            changes += [self._return(name, x) for x in debits if self._random.random() < 0.25]
        return any(changes)

    async def _a_while(self) -> None:
        await asyncio.sleep(self._random.choice((0, 0.1, 1)) * self._scene.plan.seconds / 3)

    async def _redirect(self, page: _BankPage) -> None:
        story = self._random.choice(("plain", "forgets", "fails", "closed", "slow", "twice"))
        if story == "forgets":
            self._forgotten.append(page)
        if story in ("plain", "forgets"):
            return
        await self._a_while()
        if story == "closed":
            self._providers.control("POST", page.provider, "offers/close", reference=page.reference)
        elif story != "slow":
            self._submit(page, "fail" if story == "fails" else "approve")
        await self._a_while()
        if self._submit(page, "again" if story == "twice" else "approve"):
            fault = "redirect_paid_twice" if story == "twice" else "redirect_paid_late"
            self._scene.tally.fault(fault, page.reference)
            self.second_tabs += [page.reference] * (story == "twice")

    def _submit(self, page: _BankPage, outcome: str) -> bool:
        """Returns whether the bank sent money."""
        before = sum(each["captured"] for each in self._charges(page.provider))
        request = Request("POST", page.path, body=f"outcome={outcome}".encode())
        self._providers.receive(page.provider, request)
        own = self._charges(page.provider)
        is_paid = any(each["reference"] == page.reference and each["captured"] for each in own)
        return is_paid and sum(each["captured"] for each in own) > before

    async def _debit(self, payment_id: str) -> None:
        random = self._random
        for step in ("collect" if random.random() < 0.75 else "fail", "return"):
            await self._a_while()
            for name in self._providers.by_name if random.random() < 0.5 else ():
                for charge in self._charges(name):
                    if charge["payment_id"] == payment_id and step == "return":
                        self._return(name, charge)
                    elif charge["payment_id"] == payment_id:
                        self._providers.control("POST", name, f"charges/{charge['id']}/{step}")

    def _return(self, provider: str, charge: Json) -> bool:
        if returned := self._providers.control("POST", provider, f"charges/{charge['id']}/return"):
            self._scene.tally.fault("debit_returned", charge["id"])
        return bool(returned)

    def _charges(self, provider: str) -> list[Json]:
        charges: list[Json] = self._providers.control("GET", provider, "charges")["data"]
        return charges
