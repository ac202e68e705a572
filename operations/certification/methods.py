"""The flows of the payment methods other than a plain card. Whatever is paid is refunded."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from domain.payments.methods import METHODS, MethodType
from domain.payments.providers import Action, ProviderResponse
from operations.certification.browser import BROWSER_SECONDS, return_page
from operations.certification.deliveries import Expected
from operations.certification.flows import RETURN_URL, Certification, Step
from orchestration.checkout_details import BankAccount, CheckoutDetails
from orchestration.providers import Call


@dataclass(eq=False, repr=False)
class MethodFlows:
    """Runs after the card's flows, on the same account and with the same references."""

    cards: Certification
    wallet_tokens: Mapping[str, str]
    on_step: Callable[[Step], None]
    progress: Callable[[str], None]

    async def run(self, method: MethodType) -> None:
        match METHODS[method].flow:
            case "redirect" if self.cards.options.in_browser:
                async with return_page() as (url, returns):
                    await self._redirect(method, url, returns)
            case "redirect":
                await self._redirect(method, RETURN_URL, None)
            case "debit":
                await self._debit(method)
            case "card":
                await self._wallet(method)

    def _call(self, method: MethodType, action: Action, **fields: Any) -> Call:
        call, currencies = self.cards.call(action, **fields), METHODS[method].currencies
        changes: dict[str, Any] = {"currency": min(currencies)} if currencies else {}
        if action == "authorize":
            changes["method"] = method
        return call._replace(instruction=call.instruction.model_copy(update=changes))

    def _fail(self, check: str, response: ProviderResponse) -> None:
        is_refused = response.outcome == "rejected"
        self.cards.fail(check, response, self.cards.guide.enable_method if is_refused else None)

    async def _redirect(
        self, method: MethodType, return_url: str, returns: asyncio.Queue[dict[str, str]] | None
    ) -> None:
        name, provider = METHODS[method].name, self.cards.provider
        call = self._call(method, "authorize", token=method, return_url=return_url, capture=True)
        response = await provider.send(call)
        url = orjson.loads(response.next_action or "{}").get("url")
        if response.outcome != "requires_action" or url is None:
            self._fail(name, response)
            return
        self.on_step(Step(True, name, "it began, with a redirect to the bank"))
        if returns is None:
            await self.cards.release(response)
            return
        self.progress(f"Open this page on this machine, and pay by {name}:\n{url}")
        try:
            details = await asyncio.wait_for(returns.get(), BROWSER_SECONDS)
        except TimeoutError:
            self.on_step(Step(False, f"{name} result", "no browser came back", "Run this again."))
            return
        completion = call._replace(provider_ref=response.provider_ref, details=details)
        await self._confirm_and_refund(method, await provider.send(completion))

    async def _debit(self, method: MethodType) -> None:
        account = BankAccount(
            iban=self.cards.guide.test_iban,
            account_holder="A. Klaassen",
            ip_address="192.0.2.1",
            user_agent="counterfoil provider certify",
        )
        shopper = CheckoutDetails(email="shopper@example.com", bank_account=account)
        call = self._call(method, "authorize", token=method, capture=True)
        response = await self.cards.provider.send(call._replace(checkout=shopper))
        await self._confirm_and_refund(method, response)

    async def _confirm_and_refund(self, method: MethodType, payment: ProviderResponse) -> None:
        name, ref = METHODS[method].name, payment.provider_ref
        if not await self._is_confirmed(f"{name} result", "paid", ref, payment, ("approved",)):
            return
        refund = await self.cards.provider.send(self._call(method, "refund", approval_ref=ref))
        # The shopper's bank may take days over a refund that the provider has accepted.
        await self._is_confirmed(f"{name} refund", "refund", ref, refund, ("approved", "pending"))

    async def _is_confirmed(
        self,
        check: str,
        flow: str,
        subject: str | None,
        response: ProviderResponse,
        wanted: tuple[str, ...],
    ) -> bool:
        """These methods' results come by webhook, so only a webhook passes the check."""
        if subject is None or response.outcome not in ("approved", "pending"):
            self._fail(check, response)
            return False
        guide, deliveries = self.cards.guide, self.cards.deliveries
        expected = Expected(guide.events[flow], subject)
        await deliveries.wait_for([expected], self.cards.wait_seconds)
        report = deliveries.report_in(expected)
        if report is None:
            fix = guide.event_types.format(event=expected.event_type)
            detail = f"{expected.event_type} did not arrive"
            self.on_step(Step(False, check, detail, f"{fix} If it is there, raise --wait."))
        elif report.answer.outcome not in wanted:
            self._fail(check, report.answer)
        else:
            self.on_step(Step(True, check, f"{expected.event_type} arrived, {subject}"))
        return report is not None and report.answer.outcome in wanted

    async def _wallet(self, method: MethodType) -> None:
        name, guide = METHODS[method].name, self.cards.guide
        token = self.wallet_tokens.get(method) or guide.wallet_token
        if token is None:
            self.progress(f"{name} was not tried: give --wallet-token {method}=FILE.")
            return
        is_encrypted = self.cards.provider.takes_checkout_details
        call = self._call(
            method, "authorize", token="wallet" if is_encrypted else token, encrypted=is_encrypted
        )
        response = await self.cards.provider.send(call._replace(card={"token": token}))
        if response.outcome == "approved":
            self.on_step(Step(True, name, f"its token was authorized, {response.provider_ref}"))
        else:
            self._fail(name, response)
        await self.cards.release(response)
