"""The real commands against model providers, with faults in any order that Hypothesis can find."""

from contextlib import suppress

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from domain.core.policy import Policy
from domain.core.refusals import RefusalError
from domain.core.values import DAY, HOUR, MINUTE, SECOND
from domain.ledger.chart import PLATFORM_FEES, SUSPENSE, receivable
from domain.ledger.entries import imbalance
from domain.merchants.pricing import Pricing
from domain.payments.commands import CompleteChallenge, TakePayment
from domain.payments.operators import RedriveDeadLetter, ResolveUnknownOutcome
from domain.payments.provider_events import ApplyProviderEvent
from domain.payments.providers import ProviderResponse
from domain.payments.request import PaymentRequest
from domain.risk.assessing import Evidence
from domain.risk.commands import Rescore, ReviewPayment
from tests.domain.model import ModelProvider
from tests.launcher import LONG
from tests.memory import MemoryBooks, provider_terms

UNKNOWN = ProviderResponse(outcome="unknown", outage=True)
REFUSED = ProviderResponse(outcome="not_processed", outage=True)
PATIENCE = 10 * MINUTE
"""How late a provider may be. What it does later is surplus."""

GOOD, DOUBTFUL, BAD = 5_000, 450_000, 925_000

picks = st.integers(0, 7)
verdicts = st.sampled_from([GOOD, BAD, DOUBTFUL, "approved", "rejected"])
cards = st.sampled_from(["good", "good", "challenged", "soft", "good", "hard"])
fates = st.sampled_from(
    [
        *["answered"] * 3,
        "answer lost",
        "request late",
        "request lost",
        "refused",
        "answer late",
        "answer repeated",
        "crash before",
        "crash after",
    ]
)
pauses = st.sampled_from(
    [2 * SECOND, 5 * SECOND, MINUTE, 11 * MINUTE, 31 * MINUTE, DAY, 164 * HOUR]
)


scripts = st.lists(st.tuples(fates, cards), min_size=1, max_size=3)
"""What befalls the next few calls."""


def pick(items, index):
    return items[index % len(items)]


class Faults(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        # Cheapest first: c, which has no lookup, then a, then b.
        terms = {
            name: provider_terms(name, has_lookup=name != "c", fee=Pricing(fixed={"USD": cost}))
            for cost, name in enumerate("cab")
        }
        policy = Policy(providers=terms, warm_ppm=0, max_retries=2)
        pricing = Pricing(rate_ppm=29_000, fixed={"USD": 30})
        self.books = MemoryBooks(policy, pricing=pricing, reauthorize=True)
        self.providers = {
            name: ModelProvider(name, terms.has_lookup, terms.key_lifetime)
            for name, terms in policy.providers.items()
        }
        self.asked, self.canceled = [], []
        self.late_requests, self.late_answers = [], []
        self.beyond_all_patience = set()
        self.held, self.frauds = {}, set()

    @property
    def payments(self):
        linked = (self.books.state(payment).replaced_by for payment in self.asked)
        return [*self.asked, *filter(None, linked)]

    @initialize(
        via=st.sampled_from(["ab", "ca", "c", "a"]),
        capture=st.sampled_from(["automatic", "manual"]),
        initiator=st.sampled_from(["recurring", "shopper", "shopper"]),
        unscored=st.sampled_from([False, False, True]),
        script=scripts,
    )
    def open_the_shop(self, via, capture, initiator, unscored, script):
        self.via = via
        self.request = PaymentRequest(
            amount=1_001,
            currency="USD",
            tokens=dict.fromkeys(via, "token"),
            customers=dict.fromkeys(via, "customer"),
            capture=capture,
            initiator=initiator,
            return_url="https://shop.example",
        )
        self.evidence = Evidence(check_id="check", miss="timeout") if unscored else None
        self.pay(script)

    @precondition(lambda self: len(self.asked) < 3)
    @rule(script=scripts)
    def pay(self, script):
        payment = self.books.new_id("pay")
        self.books.do(TakePayment(payment_id=payment, request=self.request, evidence=self.evidence))
        self.asked.append(payment)
        if self.evidence:
            self.held[payment] = self.books.now + self.books.policy.risk.hold_for
        self.call_providers(script)
        if self.evidence and len(self.asked) == 1:
            # Left to chance, a merchant's capture would seldom meet a hold.
            self.capture_or_refund(0, None, script=[])

    @precondition(lambda self: self.evidence)
    @rule(which=picks, verdict=verdicts, script=scripts)
    def a_score_or_a_review_comes(self, which, verdict, script):
        payment = pick(self.asked, which)
        if isinstance(verdict, int):
            command = Rescore(payment_id=payment, score_ppm=verdict)
        else:
            command = ReviewPayment(payment_id=payment, outcome=verdict, by="Ada", why="A call.")
        with suppress(RefusalError):
            if not self.books.do(command).replayed:
                if verdict in (GOOD, "approved"):
                    del self.held[payment]
                elif verdict in (BAD, "rejected"):
                    self.frauds.add(payment)
        self.call_providers(script)

    @rule(which=picks, amount=st.sampled_from([334, 700, None]), script=scripts)
    def capture_or_refund(self, which, amount, script):
        payment = pick(self.payments, which)
        operate = self.books.refund if self.books.state(payment).captured else self.books.capture
        with suppress(RefusalError):
            operate(payment, amount)
        self.call_providers(script)

    @rule(which=picks, script=scripts)
    def cancel(self, which, script):
        payment = pick(self.payments, which)
        with suppress(RefusalError):
            self.books.cancel(payment)
            self.canceled.append(payment)
        self.call_providers(script)

    @precondition(lambda self: self.challenges())
    @rule(which=picks, comes_back=st.booleans(), script=scripts)
    def pass_a_challenge(self, which, comes_back, script):
        provider, charge = pick(self.challenges(), which)
        if provider.has_lookup:
            provider.pass_challenge(charge.reference)
        if comes_back:
            with suppress(RefusalError):
                self.books.do(CompleteChallenge(payment_id=charge.payment_id, details="sealed"))
        self.call_providers(script)

    def challenges(self):
        """Those that a shopper has been shown."""
        return [
            (provider, charge)
            for provider in self.providers.values()
            for charge in provider.charges.values()
            if charge.state == "challenged" and self.books.state(charge.reference).challenged
        ]

    def call_providers(self, script):
        for fate, card in script:
            if self.books.provider_calls:
                self.call(self.books.provider_calls.pop(), fate, card)

    @rule(fate=fates, rounds=st.sampled_from([2, 15]))
    def a_fault_lasts(self, fate, rounds):
        """It strikes every send to the first provider, while lookups are answered."""
        for _ in range(rounds):
            while self.books.provider_calls:
                provider_call = self.books.provider_calls.pop()
                struck = (
                    provider_call.kind == "send" and provider_call.attempt.provider == self.via[0]
                )
                self.call(provider_call, fate if struck else "answered")
            due_at = self.next_due()
            if due_at is None or due_at > self.books.now + HOUR:
                break
            self.books.now = max(self.books.now, due_at)
            self.work()

    def next_due(self):
        agendas = (self.books.payment_state(payment).due_tasks() for payment in self.payments)
        return min((task.due_at for due_tasks in agendas for task in due_tasks), default=None)

    def call(self, provider_call, fate="answered", card="good"):
        if fate == "refused" or (
            provider_call.kind == "send" and self.books.now >= provider_call.attempt.deadline
        ):
            self.record(provider_call, REFUSED if provider_call.kind == "send" else UNKNOWN)
        elif fate in ("request lost", "request late"):
            self.late_requests += [provider_call] * (fate == "request late")
            self.record(provider_call, UNKNOWN)
        elif fate != "crash before":
            answer = self.reach(provider_call, card)
            if fate in ("answer late", "answer repeated"):
                self.late_answers.append((provider_call, answer))
            if fate in ("answered", "answer repeated", "answer lost"):
                self.record(provider_call, UNKNOWN if fate == "answer lost" else answer)

    def reach(self, provider_call, card="good"):
        attempt, now = provider_call.attempt, self.books.now
        provider = self.providers[attempt.provider]
        if provider_call.kind == "look_up":
            return provider.look_up(attempt.instruction)
        if now >= attempt.deadline + PATIENCE:
            self.beyond_all_patience.add(attempt.id)
        if card == "challenged" and not attempt.instruction.return_url:
            card = "good"
        return provider.receive(attempt.instruction, now, card, attempt.details)

    def record(self, provider_call, answer):
        self.books.answer(provider_call=provider_call, **dict(answer))

    @precondition(lambda self: self.late_requests or self.late_answers)
    @rule(which=picks)
    def something_late_arrives(self, which):
        if self.late_answers:
            self.record(*self.late_answers.pop(which % len(self.late_answers)))
        else:
            self.reach(self.late_requests.pop(which % len(self.late_requests)))

    @precondition(lambda self: any(each.webhooks for each in self.providers.values()))
    @rule(which=picks, again=st.booleans())
    def a_webhook_arrives(self, which, again):
        owed = [(each, report) for each in self.providers.values() for report in each.webhooks]
        provider, report = pick(owed, which)
        if self.deliver(provider, report) and not again:
            provider.webhooks.remove(report)

    def deliver(self, provider, report):
        try:
            self.books.do(
                ApplyProviderEvent(
                    attempt_id=report.reference, provider=provider.name, report=report
                )
            )
        except RefusalError as refusal:
            assert refusal.code == "too_early"
            return False
        return True

    @rule(down=st.sampled_from(["", "a", "c", "abc"]))
    def breakers_change(self, down):
        self.books.traffic.down = set(down)

    @rule(pause=pauses, script=scripts)
    def time_passes(self, pause, script):
        # A request can be very late, but not later than its provider keeps a key.
        while pause >= DAY and self.late_requests:
            self.reach(self.late_requests.pop())
        self.books.now += pause
        self.work()
        self.call_providers(script)

    def work(self):
        """Work that the worker would be given must progress, or it would be given it for ever."""
        books = self.books
        for payment in self.payments:
            doable = any(
                not task.providers or set(task.providers) - books.traffic.down
                for task in books.payment_state(payment).due_tasks()
                if task.due_at <= books.now
            )
            assert books.wait(0, payment) or not doable
            assert not books.wait(0, payment)

    def charges(self, payment):
        every = (each for one in self.providers.values() for each in one.charges.values())
        return [charge for charge in every if charge.payment_id == payment]

    @invariant()
    def only_a_provider_that_is_later_than_it_may_be_can_charge_twice(self):
        for payment in self.payments:
            standing = {charge.reference for charge in self.charges(payment) if charge.stands}
            references = [charge.reference for charge in self.charges(payment)]
            assert len(standing - self.beyond_all_patience) <= 1
            assert len(references) == len(set(references))

    @invariant()
    def nothing_is_given_up_that_has_run_or_may_still(self):
        in_time = (e for e in self.late_requests if self.books.now < e.attempt.deadline + PATIENCE)
        live = {
            provider_call.attempt.id for provider_call in in_time if provider_call.kind == "send"
        }
        for payment in self.payments:
            live |= {charge.reference for charge in self.charges(payment) if charge.stands}
        for attempt in map(self.books.state, live - self.beyond_all_patience):
            assert attempt.challenged or attempt.status not in ("not_sent", "abandoned", "queued")

    @invariant()
    def no_held_payment_is_captured_early(self):
        for payment, until in self.held.items():
            sends = (a for a in self.books.payment_state(payment).attempts if a.action == "capture")
            assert all(capture.first_sent_at >= until for capture in sends if capture.sends)
            assert self.books.now >= until or not any(c.captured for c in self.charges(payment))

    @invariant()
    def the_books_balance_and_refunds_stay_within_captures(self):
        assert not any(imbalance(entry.postings) for entry in self.books.entries())
        assert min(self.books.balance()) >= 0
        for payment in map(self.books.state, self.payments):
            assert 0 <= payment.refunded + payment.refunding <= payment.captured

    @invariant()
    def no_refund_is_sent_that_the_provider_has_to_refuse(self):
        for provider in self.providers.values():
            for reference, result in provider.results.items():
                assert (
                    result.outcome == "approved" or self.books.state(reference).action != "refund"
                )

    def teardown(self):
        self.books.traffic.down = set()
        while self.late_requests or self.late_answers:
            self.something_late_arrives(0)
        # Where there is a lookup, a payment must end even if no webhook comes.
        self.run_to_the_end(webhooks_from="c")
        self.run_to_the_end(webhooks_from="abc")
        self.compare_books()

    def run_to_the_end(self, webhooks_from):
        books = self.books
        for _ in range(200):
            while books.provider_calls:
                self.call(books.provider_calls.pop(0))
            for provider in map(self.providers.get, webhooks_from):
                provider.webhooks = [r for r in provider.webhooks if not self.deliver(provider, r)]
            for payment in self.payments:
                self.do_what_only_an_operator_can(books.payment_state(payment))
            if not books.provider_calls:
                if (due_at := self.next_due()) is None:
                    break
                books.now = max(books.now, due_at)
                self.work()
        else:
            raise AssertionError("The work never ends.")
        assert {books.status(each) for each in self.payments} <= {"captured", "canceled", "failed"}

    def do_what_only_an_operator_can(self, state):
        if state.is_dead_letter:
            self.books.do(
                RedriveDeadLetter(payment_id=state.payment.id, why="The faults are over.")
            )
        for attempt in self.books.payment_state(state.payment.id).attempts:
            key_is_gone = self.books.now > attempt.first_sent_at + DAY - 5 * MINUTE
            if attempt.status != "unknown" or not (attempt.escalated and key_is_gone):
                continue
            provider = self.providers[attempt.provider]
            if provider.has_lookup and attempt.action == "authorize":
                continue
            if self.books.now > attempt.deadline and provider.look_up(
                attempt.instruction
            ).outcome in ("absent", "requires_action"):
                ids = {"payment_id": state.payment.id, "attempt_id": attempt.id}
                self.books.do(
                    ResolveUnknownOutcome(outcome="not_done", evidence="Its dashboard.", **ids)
                )

    def compare_books(self):
        books, kept = self.books, 0
        assert {books.status(payment) for payment in self.canceled} <= {"canceled"}
        for payment in map(books.state, self.payments):
            charges = self.charges(payment.id)
            net = payment.captured - payment.refunded
            assert [c.captured - c.refunded for c in charges if c.stands] == [net] * (net > 0)
            own = [(c.captured, c.refunded) for c in charges if c.reference == payment.approval]
            assert not payment.captured or own == [(payment.captured, payment.refunded)]
            assert not (payment.ended and payment.captured)
            assert not (net and payment.id in self.frauds)
            kept += net
        for name, provider in self.providers.items():
            theirs = sum(each.captured - each.refunded for each in provider.charges.values())
            assert books.account(receivable(name)) == theirs
        assert books.balance() == (kept + books.account(PLATFORM_FEES), 0, 0)
        assert (books.account(SUSPENSE), books.open_cases()) == (0, [])


TestAnyFaults = Faults.TestCase
TestAnyFaults.settings = settings(max_examples=500 if LONG else 200, stateful_step_count=30)
