"""The real adapter, processor and rules around a sandbox provider, with no socket or database."""

import asyncio
import json

from devtools.simulation.stores.inbox import MemoryInbox
from domain.core.policy import Policy
from domain.core.values import SECOND
from domain.payments.attempt import Attempt
from domain.payments.commands import TakePayment
from domain.payments.providers import ProviderResponse
from domain.payments.request import PaymentRequest
from domain.payments.worker_commands import AdvancePayment, RecordResponse
from infra.providers import registry
from infra.providers.connection import Connection
from infra.providers.transport import NoReplyError, Reply
from infra.security.sealing import AesSealer
from orchestration.ports import UnavailableError
from orchestration.providers import Call
from orchestration.webhooks.applying import EventApplier
from orchestration.webhooks.processing import RetryRules, WebhookProcessor
from orchestration.webhooks.sweeps import Sweeper
from orchestration.webhooks.worker import InboxWorker
from projections.documents import dispute_document, payment_document
from tests.devtools.sandbox.bench import Bench
from tests.memory import MemoryBooks, provider_terms


class MemoryReferences:
    def __init__(self, books):
        self._books = books

    async def attempts(self, provider, refs):
        found = {}
        for attempt in self._books.all(Attempt):
            for ref in {attempt.provider_ref, *attempt.aliases} & set(refs):
                if attempt.provider == provider:
                    found.setdefault(ref, attempt.id)
        return found


class Rig:
    def __init__(self, name, **profile):
        self.name, self.bench = name, Bench(name)
        self.adapter = self._connect()
        terms = provider_terms(
            name,
            has_lookup=self.adapter.has_lookup,
            retries_failures=self.adapter.retries_failures,
            endpoint=self.adapter.endpoint,
            account=self.adapter.account,
        )
        self.books = MemoryBooks(Policy(providers={name: terms}), **profile)
        self.inbox, self.sealer = MemoryInbox(), AesSealer(bytes(32))
        applier = EventApplier(name, self, MemoryReferences(self.books), self.sealer)
        traffic, clock = self.books.traffic, self.clock
        processor = WebhookProcessor(name, self.adapter, applier, traffic, RetryRules(), clock)
        self.worker = InboxWorker(name, self.inbox, processor, clock, gather_seconds=0)
        self.sweeper = Sweeper(name, self.adapter, self.store, applier, traffic, clock)
        self.reads = 0
        self.provider_is_down = self.books_are_down = False

    def _connect(self):
        provider = self.bench.provider
        connection = Connection(
            api_key=provider.api_key,
            webhook_secrets=(provider.webhook_secret,),
            url=provider.url,
            account=provider.merchant_account,
        )
        types = frozenset(registry.webhook_types(provider.protocol))
        provider.backend.outbox.register("rig", "", types)
        adapter = registry.connect(provider.protocol, connection)
        adapter._transport._request = self._request
        return adapter

    async def _request(self, method, target, body, headers, deadline, read=None):
        if self.provider_is_down:
            raise NoReplyError("connect_failed", maybe_sent=False)
        self.reads += method == "GET"
        path, _, query = target.partition("?")
        path = path if self.bench.stripe else f"/v72{path}"
        key = (headers or {}).get("Idempotency-Key", "")
        response = self.bench.send(method, path, body or b"", key, query).response
        return Reply(response.status, dict(response.headers), response.body)

    async def store(self, provider, notices):
        return await self.inbox.store(provider, notices, self.clock())

    def clock(self):
        return self.books.now

    def wait(self, seconds):
        self.books.now += round(seconds * SECOND)
        self.bench.wait(seconds)

    async def submit(self, command):
        if self.books_are_down:
            raise UnavailableError("The database is unavailable.")
        return self.books.do(command)

    def ask(self, amount=10_000, token="pm_card_visa", **fields):
        """Takes a payment, and leaves its send to `run_provider_calls`."""
        request = PaymentRequest(amount=amount, currency="USD", tokens={self.name: token}, **fields)
        payment_id = self.books.new_id("pay")
        self.books.do(TakePayment(payment_id=payment_id, request=request))
        return payment_id

    async def charge(self, amount=10_000):
        """A captured payment, with its webhooks processed."""
        payment_id = self.ask(amount)
        await self.run_provider_calls()
        await self.deliver(*self.post())
        assert self.books.payment_state(payment_id).status == "captured"
        return payment_id

    async def call(self, provider_call):
        attempt = provider_call.attempt
        call = Call(
            attempt.instruction,
            provider_call.timeout,
            attempt.first_sent_at,
            attempt.deadline,
            attempt.provider_ref,
        )
        return await (self.adapter.send if provider_call.kind == "send" else self.adapter.look_up)(
            call
        )

    def record(self, provider_call, answer):
        attempt = provider_call.attempt
        command = RecordResponse(
            payment_id=attempt.payment_id,
            attempt_id=attempt.id,
            kind=provider_call.kind,
            sends=attempt.sends,
            decided_at=provider_call.decided_at,
            answer=answer,
        )
        self.books.do(command)

    async def run_provider_calls(self, *, lose_answer=False):
        while self.books.provider_calls:
            provider_call = self.books.provider_calls.pop(0)
            answer = await self.call(provider_call)
            self.record(
                provider_call,
                ProviderResponse(outcome="unknown", code="timeout") if lose_answer else answer,
            )

    def control(self, route, **body):
        """What the sandbox answers, or nothing if its books do not allow the step."""
        response = self.bench.control("POST", route, **body)
        assert response.status in (200, 409, 400), response.body
        return json.loads(response.body) if response.status == 200 else None

    def on_charge(self, action, **body):
        return self.control(f"charges/{self.bench.rows()[-1]['id']}/{action}", **body)

    def post(self):
        """The notices that the provider has raised since the last call, verified."""
        outbox, notices = self.bench.provider.backend.outbox, []
        while letters := outbox.take():
            for endpoint, letter in letters:
                headers, body = letter.render()
                headers = {name.lower(): value for name, value in headers.items()}
                notices += self.adapter.verify(body, headers, self.clock())
                outbox.report(endpoint, letter, 200)
        return notices

    async def deliver(self, *notices):
        await self.inbox.store(self.name, notices, self.clock())
        while await self.inbox.due(self.name, self.clock(), 1, ()):
            await self.worker.step()
            # A step leaves slow letters running, and nothing else here would give them a turn.
            await asyncio.sleep(0)

    async def run_for(self, seconds, payment_id=None):
        """Moves the clock through the letters that fall due, and through one payment's tasks."""
        until = self.clock() + seconds * SECOND
        while (due := self._due_times(payment_id)) and min(due) <= until:
            self.wait(max(0, min(due) - self.clock()) / SECOND)
            if payment_id:
                self.books.do(AdvancePayment(payment_id=payment_id))
                await self.run_provider_calls()
            await self.deliver(*self.post())

    def _due_times(self, payment_id):
        tasks = self.books.payment_state(payment_id).due_tasks() if payment_id else ()
        return [each.due_at for each in (*self.inbox.rows, *tasks) if each.due_at]

    def document(self, payment_id):
        state = self.books.payment_state(payment_id)
        disputes = [dispute_document(state.payment, each) for each in state.payment.disputes]
        return payment_document(state) | {"disputes": disputes}

    def states(self):
        return [row.state for row in self.inbox.rows]
