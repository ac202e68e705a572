"""Books in memory on a clock that moves only when told, for tests of the rules alone."""

import itertools
from dataclasses import replace

from devtools.simulation.scheduler import START
from domain.core.decision import Decision
from domain.core.events import Fact, fold
from domain.core.ids import PPM, derive_id
from domain.core.policy import Policy, ProviderTerms
from domain.core.values import DAY, MINUTE, SECOND
from domain.ledger.chart import AVAILABLE, PENDING, RESERVED
from domain.ledger.journal import EntryPosted, balance_id
from domain.merchants.merchant import CreateMerchant, MerchantProfile
from domain.operations.cases import Case
from domain.payments.commands import TakePayment
from domain.payments.context import ProviderCall
from domain.payments.operation_commands import CancelPayment, CapturePayment, RefundPayment
from domain.payments.provider_events import ApplyProviderEvent
from domain.payments.providers import AttemptEvent, ProviderResponse
from domain.payments.request import PaymentRequest
from domain.payments.state import PaymentState
from domain.payments.worker_commands import AdvancePayment, RecordResponse
from domain.routing.platform import OpenPlatform, SetProviderMode
from domain.routing.traffic import Health
from infra.event_store.mapper import decode, encode

SHOP = "mer_00000000beef"


def provider_terms(name, **changes):
    terms = ProviderTerms(
        name=name,
        endpoint=f"https://{name}.example",
        has_lookup=True,
        key_lifetime=DAY,
        cannot_carry=lambda amount, currency: None,
        timeout=2 * SECOND,
        not_found_is_final_after=10 * MINUTE,
    )
    return replace(terms, **changes)


def two_providers_and_one_without_lookup(**changes):
    terms = [provider_terms("a"), provider_terms("b"), provider_terms("c", has_lookup=False)]
    return Policy(providers={each.name: each for each in terms}, warm_ppm=0, **changes)


class Switchboard:
    """Traffic that admits every call, except to the providers in `down`."""

    def __init__(self):
        self.down = set()

    def health(self, provider, card, now):
        return Health("open" if provider in self.down else "closed", 900_000, 0, PPM)

    def admit(self, provider, priority, now, *, past_breaker, merchant=""):
        return past_breaker or provider not in self.down

    def give_back(self, permit):
        pass


class MemoryBooks:
    def __init__(self, policy=None, traffic=None, **profile):
        self.policy = policy or two_providers_and_one_without_lookup()
        self.traffic = traffic or Switchboard()
        self.now = START
        self.aggregates = {}
        self.log = []
        self.claims = set()
        self.provider_calls = []
        self._keys = itertools.count()
        self.do(OpenPlatform())
        profile = MerchantProfile(name="Shop", **profile)
        self.do(CreateMerchant(merchant_id=SHOP, profile=profile, key_digest="0"))

    def do(self, command):
        """As in the store, events pass through their stored form and a claim is made only once."""
        decision = Decision(self.aggregates.get, self.now, self.policy, self.traffic)
        result = command.decide(decision)
        for stream, version, event in decision.facts:
            fact = Fact(stream, version, decode(event.topic, encode(event)))
            self.aggregates[stream] = fold(self.aggregates.get(stream), fact)
            self.log.append(fact)
            if claim := event.claim(stream):
                assert claim not in self.claims
                self.claims.add(claim)
        self.provider_calls += [
            effect for effect in decision.effects if isinstance(effect, ProviderCall)
        ]
        return result

    def state(self, stream):
        return self.aggregates[stream].state

    def all(self, kind):
        return [each.state for each in self.aggregates.values() if type(each.state) is kind]

    def payment_state(self, payment_id):
        payment = self.state(payment_id)
        return PaymentState(payment, tuple(map(self.state, payment.attempts)))

    def new_id(self, kind, key=None):
        return derive_id(kind, SHOP, key or str(next(self._keys)), callers_key=True)

    def pay(self, amount=10_000, currency="USD", via="a", key=None, **fields):
        """`via` has one letter for each provider that the card has a token for."""
        tokens = dict.fromkeys(via, "token")
        request = PaymentRequest(amount=amount, currency=currency, tokens=tokens, **fields)
        payment_id = self.new_id("pay", key)
        self.do(TakePayment(payment_id=payment_id, request=request))
        return payment_id

    def charge(self, amount=10_000, **fields):
        payment_id = self.pay(amount, **fields)
        self.answer("approved", provider_ref=f"ref-{payment_id}", captured=amount)
        return payment_id

    def capture(self, payment_id, amount=None, key=None):
        return self._operate(CapturePayment, payment_id, amount, key)

    def refund(self, payment_id, amount=None, key=None):
        return self._operate(RefundPayment, payment_id, amount, key)

    def cancel(self, payment_id):
        self.do(CancelPayment(payment_id=payment_id))

    def _operate(self, kind, payment_id, amount, key):
        operation_id = self.new_id(kind.action[:3], key)
        self.do(kind(payment_id=payment_id, operation_id=operation_id, amount=amount))
        return operation_id

    def answer(self, outcome, provider_call=None, **fields):
        """Answers the oldest provider_call that is still out, and returns it."""
        provider_call = provider_call or self.provider_calls.pop(0)
        attempt = provider_call.attempt
        command = RecordResponse(
            payment_id=attempt.payment_id,
            attempt_id=attempt.id,
            kind=provider_call.kind,
            sends=attempt.sends,
            decided_at=provider_call.decided_at,
            answer=ProviderResponse(outcome=outcome, **fields),
        )
        self.do(command)
        return provider_call

    def skip_to_next_task(self, payment_id):
        """Moves the clock to the payment's next task, and lets the worker at it."""
        self.now = max(
            self.now, min(task.due_at for task in self.payment_state(payment_id).due_tasks())
        )
        return self.do(AdvancePayment(payment_id=payment_id))

    def wait(self, duration, payment_id):
        """Lets time pass, and then the worker at the payment."""
        self.now += duration
        return self.do(AdvancePayment(payment_id=payment_id))

    def report(self, attempt_id, outcome, **fields):
        """A webhook about one of our attempts."""
        attempt = self.state(attempt_id)
        report = AttemptEvent(
            action=attempt.action,
            answer=ProviderResponse(outcome=outcome, **fields),
            reference=attempt_id,
            amount=attempt.amount,
            currency=attempt.instruction.currency,
        )
        return self.do(
            ApplyProviderEvent(attempt_id=attempt_id, provider=attempt.provider, report=report)
        )

    def set_mode(self, provider, mode):
        self.do(SetProviderMode(provider=provider, mode=mode, why="test"))

    def status(self, payment_id):
        return self.payment_state(payment_id).status

    def open_cases(self):
        return [case.opened.kind for case in self.all(Case) if case.is_open]

    def entries(self):
        return [fact.event for fact in self.log if isinstance(fact.event, EntryPosted)]

    def account(self, account, currency="USD", book=SHOP):
        """Debits less credits."""
        return self.state(balance_id(book)).accounts.get((account, currency), 0)

    def balance(self, currency="USD"):
        return tuple(-self.account(name, currency) for name in (PENDING, AVAILABLE, RESERVED))
