"""The flows of a certification. Each reports one line, and none leaves a card hold open."""

import asyncio
import itertools
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from domain.core.money import format_money
from domain.core.values import Duration
from domain.disputes.commands import DisputeCall
from domain.disputes.response import ResponseKind
from domain.payments.providers import REVISION, Action, Instruction, ProviderResponse
from infra.clock import system_clock
from infra.inbox.receipts import TEST_REFERENCE
from infra.providers.guide import Guide
from operations.certification import captures, disputes
from operations.certification.browser import BROWSER_SECONDS, return_page
from operations.certification.deliveries import Deliveries, Expected
from orchestration.providers import Call, Provider
from orchestration.setup_faults import ADVICE

_APPROVED = "pm_card_visa"
_DECLINED = "pm_card_chargeDeclined"
_CHALLENGED = "pm_card_threeDSecure2Required"
RETURN_URL = "https://shop.example/return"

# The fields of an answer that an account may leave out: the flow that shows each, and its name.
_DETAILS = {
    "authentication": ("authorize", "3-D Secure result"),
    "network_transaction_id": ("authorize", "network transaction id"),
    "saved_token": ("authorize", "saved card's token"),
    "network_code": ("decline", "card network's code"),
}
_PROXY = "If `url` names a proxy, have it pass on the Idempotency-Key header."
_NO_ANSWER = "Check `url`, `timeout_seconds` and the provider's status page, and run this again."
_SEE_LOGS = "Look the request up in the provider's API logs, by the reference {}."


class Step(NamedTuple):
    """One line of the report."""

    ok: bool
    check: str
    detail: str
    fix: str | None = None
    """What to change. A step that is `ok` has one if something optional is not set up."""


@dataclass(frozen=True, kw_only=True)
class Options:
    name: str
    amount: int
    currency: str
    account: str | None
    timeout: Duration
    wait_seconds: float
    in_browser: bool
    multiple_captures: bool = False
    customer: str | None = None
    with_disputes: bool = False
    with_card_setups: bool = False


@dataclass(eq=False, repr=False)
class Certification:
    provider: Provider
    guide: Guide
    deliveries: Deliveries
    options: Options
    on_step: Callable[[Step], None]
    progress: Callable[[str], None]

    def __post_init__(self) -> None:
        self._reference = TEST_REFERENCE + secrets.token_hex(4)
        self._numbers = itertools.count(1)
        self._customer = self.options.customer or self.guide.customer
        self.wait_seconds = self.options.wait_seconds
        self._answers: dict[str, ProviderResponse] = {}
        self._expected: dict[str, Expected] = {}

    async def is_ready(self) -> bool:
        if not await self._check_account():
            return False
        if not await self.deliveries.is_served():
            fix = "Start `counterfoil serve` on this installation: it receives the webhooks."
            self.on_step(Step(False, "service", "it is not running", fix))
            return False
        return True

    async def run(self) -> None:
        customer = self._customer
        saving = {"customer": customer, "save_for": "recurring"} if customer else {}
        first = self.call("authorize", token=_APPROVED, **saving)
        hold = await self._flow("authorize", first)
        held = hold.provider_ref
        if hold.outcome != "approved" or held is None:
            return
        self._conclude("authorize")
        await self._resend(first, hold)
        await self._flow("capture", self.call("capture", approval_ref=held))
        await self._hold_and_void()
        await self._decline()
        await self._challenge()
        if hold.saved_token:
            await self._renew(hold, "saved card")
        await self._save_card()

        # A provider refunds only what it has captured.
        await self._wait_for("capture")
        self._conclude("capture")
        await self._flow("refund", self.call("refund", approval_ref=held))
        await self._wait_for(*self._expected)
        self._conclude("void")
        self._conclude("refund")
        if self.deliveries.arrived:
            await self._capture_in_parts()
        await self._check_webhooks()
        self._check_details()
        if self.options.with_disputes:
            await self._dispute("evidence")
            await self._dispute("accept")

    async def _check_account(self) -> bool:
        findings = await self.provider.check()
        fixes = {
            "address": "Check `url`, `ca_file`, and that this machine may connect to it.",
            "payment methods": self.guide.enable_method,
            "clock": "Set this machine's clock by NTP.",
            "webhook secret": self._secret_fix(),
        }
        for ok, check, detail in findings:
            fix = None if ok else fixes.get(check, self.guide.setup_faults["credentials"])
            self.on_step(Step(ok, check, detail, fix))
        passable = "clock", "webhook secret", "payment methods"
        return all(each.ok or each.check in passable for each in findings)

    def call(self, action: Action, **fields: Any) -> Call:
        options, now = self.options, system_clock()
        instruction = Instruction(
            action=action,
            reference=f"{self._reference}-{next(self._numbers)}",
            payment_id=self._reference,
            amount=fields.pop("amount", options.amount),
            currency=options.currency,
            endpoint=self.provider.endpoint,
            account=options.account or self.provider.account,
            revision=REVISION if action == "authorize" else None,
            **fields,
        )
        return Call(instruction, options.timeout, now, now + options.timeout)

    async def _flow(self, flow: str, call: Call) -> ProviderResponse:
        """Sends the call and expects its webhook. A failure is reported at once."""
        response = await self.provider.send(call)
        wanted = {"authorize": ("approved",), "decline": ("declined",)}
        subject = call.instruction.approval_ref or response.provider_ref
        if response.outcome in wanted.get(flow, ("approved", "pending")) and subject:
            self._answers[flow] = response
            self._expected[flow] = Expected(self.guide.events[flow], subject)
        else:
            self.fail(flow, response)
        return response

    def _conclude(self, flow: str) -> None:
        """Reports the result of a flow that the provider accepted. It may have come by webhook."""
        answer = self._answers.get(flow)
        if answer is None:
            return
        if answer.outcome == "pending":
            report = self.deliveries.report_in(self._expected[flow])
            if report is None:
                detail = "received, but no webhook gave its result"
                self.on_step(Step(False, flow, detail, "See the lines on webhooks below."))
                return
            answer = report.answer
        if answer.outcome == "approved":
            amount = format_money(self.options.amount, self.options.currency)
            self.on_step(Step(True, flow, f"{amount}, {answer.provider_ref}"))
        else:
            self.fail(flow, answer)

    def fail(self, check: str, response: ProviderResponse, fix: str | None = None) -> None:
        self.on_step(self._failure(check, response, fix))

    def _failure(self, check: str, response: ProviderResponse, fix: str | None = None) -> Step:
        usual = _NO_ANSWER if response.outage else _SEE_LOGS.format(f"{self._reference}-*")
        if response.setup_fault:
            fix = self.guide.setup_faults.get(response.setup_fault, ADVICE[response.setup_fault])
        fix = self.guide.errors.get(response.code or "") or fix or usual
        code = f", code {response.code}" if response.code else ""
        return Step(False, check, f"the result was {response.outcome}{code}", fix)

    async def _resend(self, first: Call, hold: ProviderResponse) -> None:
        again = await self.provider.send(first)
        if again.outcome != "approved":
            self.fail("resend", again)
        elif again.provider_ref == hold.provider_ref:
            self.on_step(Step(True, "resend", "one key gave one payment"))
        else:
            self.on_step(Step(False, "resend", "one key gave two payments", _PROXY))
            await self.release(again)

    async def _hold_and_void(self) -> None:
        hold = await self.provider.send(self.call("authorize", token=_APPROVED))
        if hold.outcome == "approved":
            await self._flow("void", self.call("void", approval_ref=hold.provider_ref))
        else:
            self.fail("void", hold)

    async def _decline(self) -> None:
        call = self.call("authorize", token=_DECLINED)._replace(card=self.guide.declined_card)
        answer = await self._flow("decline", call)
        if "decline" in self._answers:
            self.on_step(Step(True, "decline", f"code {answer.code}, {answer.decline}"))
        await self.release(answer)

    async def _challenge(self) -> None:
        if self.options.in_browser:
            async with return_page() as (url, returns):
                await self._begin_challenge(url, returns)
        else:
            await self._begin_challenge(RETURN_URL, None)

    async def _begin_challenge(
        self, return_url: str, returns: asyncio.Queue[dict[str, str]] | None
    ) -> None:
        call = self.call("authorize", token=_CHALLENGED, return_url=return_url, challenge=True)
        answer = await self.provider.send(call)
        if answer.outcome != "requires_action" or answer.next_action is None:
            self.fail("challenge", answer, None if answer.outage else self.guide.three_d_secure)
        else:
            action = orjson.loads(answer.next_action)
            self.on_step(Step(True, "challenge", f"it began, with a {action['type']} action"))
            if returns is not None:
                call = call._replace(provider_ref=answer.provider_ref)
                answer = await self._finish_challenge(call, action, returns) or answer
        await self.release(answer)

    async def _finish_challenge(
        self, call: Call, action: Mapping[str, Any], returns: asyncio.Queue[dict[str, str]]
    ) -> ProviderResponse | None:
        check = "challenge result"
        if action.get("method") != "GET":
            fix = "Try this challenge from your own checkout instead."
            self.on_step(Step(False, check, "it cannot be opened by a link", fix))
            return None
        self.progress(f"Open this page on this machine, and pass the challenge:\n{action['url']}")
        try:
            details = await asyncio.wait_for(returns.get(), BROWSER_SECONDS)
        except TimeoutError:
            self.on_step(Step(False, check, "no browser came back", "Run this again."))
            return None
        response = await self.provider.send(call._replace(details=details))
        if response.outcome == "approved" and response.authentication != "not_passed":
            self.on_step(Step(True, check, f"approved, {response.provider_ref}"))
        else:
            self.fail(check, response, self.guide.three_d_secure)
        return response

    async def _renew(self, first: ProviderResponse, check: str) -> None:
        renewal = self.call(
            "authorize",
            token=first.saved_token,
            customer=self._customer,
            initiator="recurring",
            network_transaction_id=first.network_transaction_id,
        )
        response = await self.provider.send(renewal)
        if response.outcome == "approved":
            self.on_step(Step(True, check, "charged without the shopper"))
        else:
            self.fail(check, response)
        await self.release(response)

    async def _save_card(self) -> None:
        saving = {"customer": self._customer, "save_for": "recurring", "return_url": RETURN_URL}
        call = self.call("authorize", token=_APPROVED, amount=0, **saving)
        if self.options.with_card_setups:
            setup = await self._flow("card setup", call)
        elif (setup := await self.provider.send(call)).outcome != "approved":
            # An account that only takes payments needs neither the permission nor the webhook.
            step = self._failure("card setup", setup)
            note = step._replace(ok=True, detail=f"not available here: {step.detail}")
            self.on_step(step if setup.outage else note)
        if setup.outcome != "approved":
            return
        hint = "" if self._customer else "; give --customer to have it charged later"
        self.on_step(Step(True, "card setup", f"verified without a charge{hint}"))
        if self._customer and setup.saved_token:
            await self._renew(setup, "card setup's token")

    async def _capture_in_parts(self) -> None:
        check, options = "multiple captures", self.options
        # An account that has them on unnoticed matters only if a capture cannot say it is final.
        if not options.multiple_captures and self.provider.has_final_capture:
            return
        refusal = await captures.capture_in_parts(self._perform, _APPROVED, options.amount)
        if not options.multiple_captures:
            if refusal is None:
                detail = "on at the account and off here, so a partial capture leaves the rest held"
                self.on_step(Step(True, check, detail, captures.SWITCH_ON.format(options.name)))
        elif refusal:
            self.fail(check, refusal, None if refusal.outage else captures.FIX)
        else:
            self.on_step(Step(True, check, "captured twice, and the rest released"))

    async def _perform(self, action: Action, **fields: Any) -> ProviderResponse:
        answer = await self.provider.send(self.call(action, **fields))
        if answer.outcome != "pending" or action not in ("capture", "void"):
            return answer
        expected = Expected(self.guide.events[action], fields["approval_ref"])
        return await self.deliveries.result_of(expected, answer, self.wait_seconds)

    async def _dispute(self, kind: ResponseKind) -> None:
        check, options = f"dispute {kind}", self.options
        call = self.call("authorize", token=disputes.TEST_CARD)
        hold = await self.provider.send(call)
        if hold.outcome != "approved" or hold.provider_ref is None:
            self.fail(check, hold)
            return
        await self.provider.send(self.call("capture", approval_ref=hold.provider_ref))
        self.progress(f"Waiting up to {options.wait_seconds:g} s for a dispute.")
        ref = await self.deliveries.dispute_of(hold.provider_ref, options.wait_seconds)
        if ref is None:
            fix = self.guide.event_types.format(event="the dispute events")
            detail = "no webhook reported the test card's dispute"
            self.on_step(Step(False, check, detail, f"{fix} If they are there, raise --wait."))
            return
        account, reference = call.instruction.account, f"{call.instruction.reference}-dispute"
        about = DisputeCall(options.name, account, ref, 4 * options.timeout, reference)
        outcome, code, _ = await disputes.respond(self.provider.disputes, about, kind)
        if outcome == "done":
            self.on_step(Step(True, check, f"the provider took it for {ref}"))
        else:
            detail = f"the result was {outcome}, code {code}"
            self.on_step(Step(False, check, detail, self.guide.disputes))

    async def release(self, response: ProviderResponse) -> None:
        if response.provider_ref and response.outcome in ("approved", "requires_action"):
            await self.provider.send(self.call("void", approval_ref=response.provider_ref))

    async def _wait_for(self, *flows: str) -> None:
        expected = [self._expected[flow] for flow in flows if flow in self._expected]
        if self.wait_seconds:
            self.progress(f"Waiting up to {self.wait_seconds:g} s for webhooks.")
        await self.deliveries.wait_for(expected, self.wait_seconds)
        await self.deliveries.wait_for(self._expected.values(), 0)
        if expected and not self.deliveries.arrived:
            # A second wait would show no more than this one did.
            self.wait_seconds = 0

    async def _check_webhooks(self) -> None:
        deliveries, guide = self.deliveries, self.guide
        if not deliveries.arrived:
            self.on_step(self._nothing_arrived(await deliveries.refusals()))
            return
        self.on_step(Step(True, "webhook signature", "verified"))
        for flow, expected in self._expected.items():
            check, event = f"{flow} webhook", expected.event_type
            if deliveries.report_in(expected):
                self.on_step(Step(True, check, f"{event} arrived"))
            elif expected in deliveries.arrived:
                detail = f"{event} arrived, but cannot be used"
                self.on_step(Step(False, check, detail, self._endpoint_fix()))
            else:
                fix = f"{guide.event_types.format(event=event)} If it is there, raise --wait."
                self.on_step(Step(False, check, f"{event} did not arrive", fix))

    def _nothing_arrived(self, refusals: set[str]) -> Step:
        if "source" in refusals:
            fix = (
                "Add the provider's addresses to `webhook_sources`, see that your proxy passes on "
                "the sender's address, and run `counterfoil reload`."
            )
            return Step(False, "webhook source", "deliveries came from a barred address", fix)
        if refusals:
            detail = f"deliveries were refused: {'; '.join(sorted(refusals))}"
            return Step(False, "webhook signature", detail, self._secret_fix())
        fix = f"{self._endpoint_fix()} If the provider is new, run `counterfoil reload`."
        return Step(False, "webhook arrival", "none reached this installation", fix)

    def _check_details(self) -> None:
        """Either the answer or the webhook may be the only one that we get, so both need each."""
        for field, fix in self.guide.details.items():
            flow, name = _DETAILS[field]
            if flow not in self._answers:
                continue
            sources = {"answer": self._answers[flow]}
            if report := self.deliveries.report_in(self._expected[flow]):
                sources["webhook"] = report.answer
            lacking = [
                source
                for source, answer in sources.items()
                if getattr(answer, field) in (None, "unreported")
            ]
            if lacking:
                self.on_step(Step(False, name, f"not in the {' or the '.join(lacking)}", fix))
            else:
                self.on_step(Step(True, name, f"in the {' and the '.join(sources)}"))

    def _endpoint_fix(self) -> str:
        return self.guide.endpoint.format(path=f"/webhooks/{self.options.name}")

    def _secret_fix(self) -> str:
        return (
            f"{self.guide.secret} Give it with `counterfoil provider add {self.options.name} "
            "--update --webhook-secret-file FILE`, and run `counterfoil reload`."
        )
