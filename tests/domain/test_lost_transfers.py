"""A loss cuts two shards at different points, and recovery leaves each seller with what is due."""

from dataclasses import replace
from types import SimpleNamespace

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from domain.core.events import fold
from domain.core.ids import book_of, shard_number
from domain.core.refusals import RefusalError
from domain.core.values import SECOND
from domain.ledger.chart import SUSPENSE
from domain.merchants.pricing import Pricing, RollingReserve
from domain.payments.provider_events import ApplyProviderEvent
from domain.payments.providers import AttemptEvent, ProviderResponse, SplitMarks
from domain.recovery.losses import RecoverCharge
from domain.transfers.commands import MakeTransfer
from domain.transfers.transfer import TransferTerms, transfer_id
from finance.audit.transit import Record, problem_of, source_of
from infra.event_store.feed import feed_position, read_feed
from infra.event_store.mapper import encode
from infra.providers.adyen.requests import request
from operations.recovery.lost_charges import _recovery_from_line
from operations.recovery.lost_transfers import recover_transfers
from orchestration.providers import Call
from tests.domain.marketplace import FAR, FARTHER, NEAR, SELLERS, Marketplace, splits
from tests.domain.support import refused
from tests.memory import SHOP
from tests.reconciliation.memory import line

TERMS = {"pricing": Pricing(rate_ppm=100_000), "reserve": RollingReserve(rate_ppm=100_000, days=90)}
PARTS = (NEAR, 3_000), (FAR, 5_000, 7), (FARTHER, 1_000)


class LossyBooks(Marketplace):
    """It is also its own command bus and database, so that the product's recovery runs on it."""

    def do(self, command):
        self.now += SECOND
        self.last_command = command
        return super().do(command)

    async def submit(self, command):
        return self.do(command)

    async def query(self, ask, *stretch):
        if ask is feed_position:
            return len(self.log)
        if ask is read_feed:
            return [
                SimpleNamespace(stream=s, topic=e.topic, state=encode(e), recorded_at=self.now)
                for s, _, e in self.log[slice(*stretch)]
            ]
        return 0, self.now

    def recover(self):
        """Nothing in it ever waits, so it needs no event loop."""
        with pytest.raises(StopIteration):
            recover_transfers(self, [self, EmptyShard()]).send(None)

    def lose(self, cuts):
        """Each of these shards keeps only what was among the log's first so many events."""
        self.log = [
            fact
            for number, fact in enumerate(self.log)
            if number < cuts.get(shard_number(fact.originator_id), len(self.log))
        ]
        self.aggregates, self.provider_calls = {}, []
        for fact in self.log:
            stream = fact.originator_id
            self.aggregates[stream] = fold(self.aggregates.get(stream), fact)
        self.claims = {event.claim(stream) for stream, _, event in self.log}

    def problems(self):
        records = {}
        for number, (stream, _, event) in enumerate(self.log):
            record = Record(book_of(stream), number, event)
            if event.topic.startswith(("transfer.", "payment.shares_")) or source_of(event):
                records.setdefault(source_of(event) or stream, []).append(record)
        return [p.kind for source, own in records.items() if (p := problem_of(source, own))]

    def comes_back(self, payment, captured=10_000, marks=(3, 0), **more):
        answer = ProviderResponse(
            outcome="approved", provider_ref=f"ref-{payment}", captured=captured
        )
        command = RecoverCharge(
            attempt_id=f"{payment}-a-1",
            provider="a",
            answer=answer,
            amount=10_000,
            currency="USD",
            source="webhook",
            marks=marks and SplitMarks(request=marks[0], capture=marks[1]),
        )
        self.do(replace(command, **more))
        self.deliver(payment)

    def refund_comes_back(self, payment, refund, amount, **more):
        report = AttemptEvent(
            action="refund",
            answer=ProviderResponse(outcome="approved", provider_ref=f"re-{refund}"),
            reference=refund,
            approval_ref=f"ref-{payment}",
            amount=amount,
            currency="USD",
        )
        fields = {"attempt_id": f"{payment}-a-1", **more}
        self.do(ApplyProviderEvent(provider="a", report=report, **fields))
        self.deliver(payment)

    def sale(self, *parts):
        payment = self.take(10_000, *parts, key="sale")
        if self.provider_calls:
            self.answer("approved", provider_ref=f"ref-{payment}", captured=10_000)
        self.deliver(payment)
        return payment

    def paid_refund(self, payment, key, amount, *parts):
        refund = self.split_refund(payment, amount, *parts, key=key)
        self.deliver(payment)
        if self.provider_calls:
            self.answer("approved", provider_ref=f"re-{refund}")
        return refund

    def all_funds(self):
        return [self.funds(book) for book in (SHOP, *SELLERS)]

    def check_recovered(self):
        self.check_at_rest()
        assert (self.problems(), self.open_cases(), self.account(SUSPENSE)) == ([], [], 0)


class EmptyShard:
    async def query(self, ask):
        return 0 if ask is feed_position else None

    async def fetch_all(self, *_):
        return []


@pytest.fixture
def books():
    return LossyBooks(**TERMS)


def reverse(books, original, amount):
    terms = books.state(original).terms
    sides = {"sender": terms.recipient, "recipient": terms.sender}
    back = TransferTerms(**sides, amount=amount, currency="USD", reverses=original)
    command = MakeTransfer(transfer_id=transfer_id(back.book, str(len(books.log))), terms=back)
    return books.do(command).transfer.id


@settings(max_examples=40, deadline=None)
@given(st.data())
def test_wherever_two_shards_are_cut_a_transfer_ends_in_both_books_or_in_neither(data):
    books = LossyBooks()
    books.transfer("platform", NEAR, 1_000)
    commits = [len(books.log)]

    def carry_out(made):
        commits.append(len(books.log))
        receipts = books.receive(*books.due(made))
        commits.append(len(books.log))
        books.note(*receipts)
        commits.append(len(books.log))
        return made

    first = carry_out(books.transfer(NEAR, FAR, 700))
    carry_out(reverse(books, first, 200))
    carry_out(books.transfer(FAR, NEAR, 40))
    cuts = {shard: data.draw(st.sampled_from(commits)) for shard in (0, 1)}
    books.lose(cuts)

    books.recover()

    survives = [
        cuts[source] >= commits[3 * n + 1] or cuts[1 - source] >= commits[3 * n + 2]
        for n, source in enumerate((0, 1, 1))
    ]
    moved = sum(n for n, kept in zip((700, -200, -40), survives, strict=True) if kept)
    assert books.worth()[1:3] == [1_000 - moved, moved]
    assert not survives[1] or books.state(first).reversed == 200
    books.check_recovered()
    length = len(books.log)
    books.recover()
    assert len(books.log) == length


@pytest.mark.parametrize(("shard", "kind"), [(0, "departure_missing"), (1, "arrival_missing")])
def test_the_audit_reports_a_lost_half_but_not_one_that_is_under_way(books, shard, kind):
    books.transfer("platform", NEAR, 1_000)
    cut = len(books.log)
    made, payment = books.transfer(NEAR, FAR, 700), books.take(10_000, (FAR, 5_000))
    books.answer("approved", provider_ref="ref", captured=10_000)
    assert books.problems() == []
    receipts = books.receive(*books.due(made), *books.due(payment))
    assert books.problems() == []
    books.note(*receipts)
    books.split_refund(payment, 1_000)
    books.receive(*books.due(payment))
    assert books.problems() == []

    books.lose({shard: cut})

    assert books.problems() == [kind, kind]


def test_money_for_a_merchant_that_was_lost_reopens_its_book_with_payouts_off(books):
    books.transfer("platform", NEAR, 1_000)
    books.deliver(books.transfer(NEAR, FAR, 700))
    books.lose({1: 0})
    books.recover()
    assert (books.funds(FAR)[1], books.state(FAR).profile.payouts_enabled) == (700, False)
    books.check_recovered()


def test_a_seller_that_lost_its_steps_gets_them_again_even_those_it_could_now_refuse(books):
    cut = len(books.log)
    payment = books.sale(*PARTS)
    books.release(payment)
    books.deliver(payment)
    books.paid_refund(payment, "r", 5_000, (FAR, 5_000))
    due = books.all_funds()
    books.lose({1: cut})
    books.recover()
    assert books.all_funds() == due
    books.check_recovered()


def test_a_lost_payment_is_split_again_when_its_sellers_books_have_every_share(books):
    cut = len(books.log)
    payment = books.sale(*PARTS[1:])
    books.release(payment)
    books.deliver(payment)
    due = books.all_funds()
    books.lose({0: cut})

    books.recover()
    assert (books.worth(), books.problems()) == ([0, 0, 0, 0], [])
    books.comes_back(payment, marks=(2, 0))
    books.release(payment)
    books.deliver(payment)

    assert books.all_funds() == due
    books.check_recovered()


@pytest.mark.parametrize("by", ["a person", "the repeated request"])
@pytest.mark.parametrize("marks", [(3, 0), None])
def test_a_lost_payment_waits_in_suspense_until_its_splits_are_given(books, by, marks):
    cut = len(books.log)
    payment = books.sale(*PARTS)
    refund = books.paid_refund(payment, "r", 2_000, (NEAR, 2_000))
    books.release(payment)
    books.dispute(payment, "dp", ("m", 800))
    books.deliver(payment)
    due = books.worth()
    books.lose({0: cut})
    books.recover()

    books.comes_back(payment, marks=marks)
    books.refund_comes_back(payment, refund, 2_000)
    books.release(payment)
    assert books.worth() == [0, 0, 0, 0]
    assert books.account(SUSPENSE) == -books.case("shares_unknown").opened.amount == -7_200
    assert FAR in books.case("shares_unknown").opened.summary
    with refused(books, "shares_unknown"):
        books.refund(payment, 1)

    if by == "a person":
        for action, code, parts in (
            ("dismiss", "remedy_does_not_fit", ()),
            ("write_off", "remedy_does_not_fit", ()),
            ("split", "invalid_request", PARTS[:2]),
            ("split", "splits_exceed_amount", ((NEAR, 9_000), *PARTS[1:])),
        ):
            with refused(books, code):
                books.remedy(action, "shares_unknown", splits=splits(*parts))
        terms = [each.model_copy(update=TERMS) for each in splits(*PARTS)]
        books.remedy("split", "shares_unknown", splits=tuple(terms))
        books.remedy("split", "refund_shares_unknown", splits=splits((NEAR, 2_000)))
    else:
        books.sale(*PARTS)
        books.paid_refund(payment, "r", 2_000, (NEAR, 2_000))
    books.dispute(payment, "dp", ("m", 800))
    books.deliver(payment)

    assert books.worth() == due
    books.check_recovered()


def test_the_splits_of_a_lost_capture_come_from_its_repeat_and_not_from_the_payment(books):
    payment = books.take(10_000, (NEAR, 9_000), capture="manual")
    books.answer("approved", provider_ref=f"ref-{payment}")
    cut = len(books.log)
    capture = books.split_capture(payment, 6_000, (NEAR, 1_000), (FAR, 2_000))
    command = books.last_command
    books.answer("approved", captured=6_000)
    books.deliver(payment)
    due = books.worth()
    books.lose({0: cut})
    books.recover()

    report = AttemptEvent(
        action="authorize",
        answer=ProviderResponse(outcome="approved", provider_ref=f"ref-{payment}", captured=6_000),
        amount=10_000,
        currency="USD",
        capture_reference=capture,
        marks=SplitMarks(request=1, capture=2),
    )
    books.do(ApplyProviderEvent(attempt_id=f"{payment}-a-1", provider="a", report=report))
    assert (books.worth(), books.open_cases()) == ([0, 0, 0, 0], ["shares_unknown"])
    books.do(command)
    books.deliver(payment)

    assert books.worth() == due
    books.check_recovered()


@pytest.mark.parametrize("recovery_is_first", [True, False])
@pytest.mark.parametrize("parts", [[(FAR, 2_000)], []], ids=["one seller's", "pro rata"])
def test_a_lost_refund_is_paid_by_the_sellers_that_paid_it(books, parts, recovery_is_first):
    payment = books.sale(*PARTS)
    cut = len(books.log)
    refund = books.paid_refund(payment, "r", 2_000, *parts)
    due = books.worth()
    books.lose({0: cut})

    if recovery_is_first:
        books.recover()
        books.refund_comes_back(payment, refund, 2_000)
    else:
        with pytest.raises(RefusalError, match="has since lost"):
            books.refund_comes_back(payment, refund, 2_000)
        books.recover()

    assert books.worth() == due
    books.check_recovered()


def test_a_pro_rata_refund_that_came_back_first_makes_room_for_a_sellers_own(books):
    payment = books.sale(*PARTS)
    cut = len(books.log)
    refund = books.paid_refund(payment, "r", 5_000, (FAR, 5_000))
    books.refund_comes_back(payment, None, 1_000)
    due = books.worth()
    books.lose({0: cut})
    books.recover()

    books.refund_comes_back(payment, None, 1_000)
    books.refund_comes_back(payment, refund, 5_000)

    assert books.worth() == due
    books.check_recovered()


@pytest.mark.parametrize("is_settled", [True, False])
def test_sellers_pay_a_refund_made_at_the_provider_once_ours_that_had_their_shares_fails(
    is_settled,
):
    worths = []
    for has_ours in (True, False):
        books = LossyBooks(**TERMS)
        payment = books.sale(*PARTS)
        if is_settled:
            books.release(payment)
        if has_ours:
            books.split_refund(payment, 2_000, (FAR, 2_000))
        books.deliver(payment)
        books.refund_comes_back(payment, None, 10_000, source="settlement")
        if has_ours:
            books.answer("declined")
        books.deliver(payment)
        books.check_recovered()
        worths.append(books.worth())

    assert worths[0] == worths[1]


def test_a_repeat_gives_splits_that_nothing_else_remembers(books):
    cut = len(books.log)
    payment = books.take(10_000, *PARTS)
    command = books.last_command
    books.answer("approved", provider_ref=f"ref-{payment}", captured=10_000)
    books.deliver(payment)
    due = books.worth()
    books.lose(dict.fromkeys(range(3), cut))
    books.comes_back(payment, marks=None)
    assert (books.worth(), books.open_cases()) == ([9_000, 0, 0, 0], [])

    books.do(command)
    books.deliver(payment)

    assert books.worth() == due
    books.check_recovered()


@pytest.mark.parametrize("order", [1, -1])
def test_a_refund_that_came_back_before_its_payment_was_known_to_be_split_gets_its_splits(
    books, order
):
    cut = len(books.log)
    payment = books.take(10_000, *PARTS)
    requests = [books.last_command]
    books.answer("approved", provider_ref=f"ref-{payment}", captured=10_000)
    books.deliver(payment)
    refund = books.split_refund(payment, 2_000, (NEAR, 2_000))
    requests.append(books.last_command)
    books.deliver(payment)
    books.answer("approved", provider_ref=f"re-{refund}")
    due = books.worth()
    books.lose(dict.fromkeys(range(3), cut))
    books.comes_back(payment, marks=None)
    books.refund_comes_back(payment, refund, 2_000)

    for command in requests[::order]:
        books.do(command)
        books.deliver(payment)

    assert books.worth() == due
    books.check_recovered()


@pytest.mark.parametrize("is_ours", [True, False])
def test_such_a_refund_has_a_case_unless_it_was_made_at_the_provider(books, is_ours):
    cut = len(books.log)
    payment = books.sale(*PARTS)
    refund = books.paid_refund(payment, "r", 2_000, (NEAR, 2_000))
    due = books.worth()
    books.lose(dict.fromkeys(range(3), cut))
    books.comes_back(payment, marks=None)
    books.refund_comes_back(payment, refund if is_ours else None, 2_000)

    books.sale(*PARTS)

    assert books.open_cases() == ["refund_shares_unknown"] * is_ours
    if is_ours:
        books.remedy("split", splits=splits((NEAR, 2_000)))
        books.deliver(payment)
        assert books.worth() == due


@pytest.mark.parametrize("on", ["the request", "the capture"])
def test_a_captures_reference_shows_that_its_lost_payment_was_split(books, on):
    cut = len(books.log)
    payment = books.take(10_000, *(PARTS if on == "the request" else ()), capture="manual")
    books.answer("approved", provider_ref="psp")
    capture = books.split_capture(payment, 10_000, *(PARTS if on == "the capture" else ()))
    sent = orjson.loads(
        request(Call(books.provider_calls[0].attempt.instruction, 1, 0, 0), "", live=True).body
    )
    books.lose(dict.fromkeys(range(3), cut))

    names = {"reference": f"{payment}-a-1", "operation_reference": sent["reference"]}
    books.do(_recovery_from_line(line("capture", 10_000, approval_ref="psp", **names), "a"))

    assert (books.worth(), books.state(payment).captured_by) == ([0, 0, 0, 0], capture)
    assert "among 3 sellers" in books.case("shares_unknown").opened.summary


def test_a_plain_payment_is_held_only_if_its_provider_cannot_say_and_its_merchant_splits(books):
    first, second, third = (books.new_id("pay") for _ in range(3))
    books.comes_back(first, marks=None)
    books.sale(*PARTS)
    books.comes_back(second, marks=(0, 0))
    assert books.open_cases() == []
    before = books.worth()[0]

    books.comes_back(third, marks=None)
    assert books.worth()[0] == before
    books.remedy("dismiss")

    assert books.worth()[0] == before + 9_000
    books.check_recovered()
