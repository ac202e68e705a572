"""A lost capture follows its payment's repeated request only if its part is beyond doubt."""

import pytest

from domain.core.policy import Policy
from domain.ledger.chart import SUSPENSE
from domain.payments.providers import CaptureReport, ProviderResponse
from tests.domain.marketplace import FAR, NEAR
from tests.domain.test_lost_transfers import LossyBooks
from tests.memory import provider_terms


class Books(LossyBooks):
    def lose_captures(self, *captures):
        """Each is an amount and its own splits. Only the book of `FAR` survives."""
        self.policy = Policy(
            providers={"a": provider_terms("a", multiple_captures=True)}, warm_ppm=0
        )
        cut, parts = len(self.log), ((NEAR, 4_000), (FAR, 4_000))
        self.payment = self.take(10_000, *parts, capture="manual", multiple_captures=True)
        self.request, self.authorization = self.last_command, self.state(self.payment).attempts[0]
        self.answer("approved", provider_ref="ref")
        self.reports, self.repeats = [], []
        for amount, *own in captures:
            capture = self.split_capture(self.payment, amount, *own, keeps_hold=True)
            self.repeats.append(self.last_command)
            self.reports.append(CaptureReport(amount=amount, reference=capture, splits=len(own)))
            self.answer("approved", provider_ref="ref")
        self.deliver(self.payment)
        self.due_worth = self.worth()
        self.lose({0: cut})
        self.recover()

    def lose_and_repeat(self, cut, payment, refund, repeat):
        self.lose(dict.fromkeys(range(3), cut))
        authorization = self.state(payment).attempts[0]
        self.refund_comes_back(payment, refund, repeat.amount, attempt_id=authorization)
        self.do(repeat)
        self.deliver(payment)

    def come_back(self, *order):
        listed = tuple(self.reports[place] for place in order)
        total = sum(each.amount for each in listed)
        answer = ProviderResponse(
            outcome="approved", provider_ref="ref", captured=total, captures=listed
        )
        self.comes_back(self.payment, marks=(2, 0), attempt_id=self.authorization, answer=answer)

    def repeat(self, command):
        self.do(command)
        self.deliver(self.payment)


@pytest.fixture
def books():
    return Books()


def test_captures_that_all_followed_the_payment_are_divided_by_its_repeat(books):
    books.lose_captures((2_001,), (3_333,))
    books.come_back(0, 1)
    books.repeat(books.request)
    assert books.worth() == books.due_worth
    books.check_recovered()


def test_a_capture_waits_for_the_splits_of_an_earlier_one(books):
    books.lose_captures((4_000, (NEAR, 3_000), (FAR, 1_000)), (3_000,))
    books.come_back(0, 1)
    books.repeat(books.request)
    assert (books.account(SUSPENSE), books.open_cases()) == (-7_000, ["shares_unknown"] * 2)
    books.repeat(books.repeats[0])
    assert books.worth() == books.due_worth
    books.check_recovered()


def test_a_capture_waits_if_a_sellers_book_shows_another_share(books):
    books.lose_captures((4_000, (NEAR, 4_000)), (3_000,))
    books.come_back(1)
    books.repeat(books.request)
    assert (books.account(SUSPENSE), books.open_cases()) == (-3_000, ["shares_unknown"])


def test_a_capture_waits_if_its_part_depends_on_whether_another_came_first(books):
    books.lose_captures((3_000,), (2_000, (FAR, 2_000)))
    books.come_back(0, 1)
    books.repeat(books.request)
    assert (books.account(SUSPENSE), books.open_cases()) == (-3_000, ["shares_unknown"])


def test_a_capture_that_comes_back_after_the_repeat_waits_for_an_earlier_one_too(books):
    books.lose_captures((4_000, (NEAR, 3_000), (FAR, 1_000)), (3_000,))
    books.come_back()
    books.repeat(books.request)
    answer = ProviderResponse(
        outcome="approved", provider_ref="ref", captured=7_000, captures=tuple(books.reports)
    )
    books.report(books.authorization, **dict(answer))
    assert (books.account(SUSPENSE), books.open_cases()) == (-7_000, ["shares_unknown"] * 2)
    books.repeat(books.repeats[0])
    assert books.worth() == books.due_worth
    books.check_recovered()


@pytest.mark.parametrize("order", [1, -1])
def test_a_lost_refund_of_the_only_capture_takes_what_an_earlier_refund_had_left(books, order):
    books.policy = Policy(providers={"a": provider_terms("a", multiple_captures=True)}, warm_ppm=0)
    payment = books.take(10_000, (NEAR, 6_000), capture="manual", multiple_captures=True)
    authorization = books.state(payment).attempts[0]
    books.answer("approved", provider_ref=f"ref-{payment}")
    capture = books.split_capture(payment, 10_000)
    books.answer("approved", provider_ref=f"ref-{payment}")
    books.deliver(payment)
    cut, refunds, repeats = len(books.log), {}, []
    for amount, parts, capture_id in ((6_000, [(NEAR, 6_000)], None), (4_000, [], capture)):
        refund = books.split_refund(payment, amount, *parts, capture_id=capture_id)
        refunds[refund] = amount
        repeats.append(books.last_command)
        books.deliver(payment)
        books.answer("approved", provider_ref=f"re-{refund}")
    due = books.worth()
    books.lose(dict.fromkeys(range(3), cut))
    for refund, amount in refunds.items():
        books.refund_comes_back(payment, refund, amount, attempt_id=authorization)

    for command in repeats[::order]:
        books.do(command)
        books.deliver(payment)

    assert books.worth() == due
    books.check_recovered()


@pytest.mark.parametrize(("kept", "names_it"), [(3_000, True), (4_000, False)])
def test_a_lost_refund_of_one_capture_takes_what_a_kept_refund_had_left(books, kept, names_it):
    books.policy = Policy(providers={"a": provider_terms("a", multiple_captures=True)}, warm_ppm=0)
    payment = books.take(10_000, (NEAR, 6_000), capture="manual", multiple_captures=True)
    books.answer("approved", provider_ref=f"ref-{payment}")
    for _ in range(2):
        capture = books.split_capture(payment, 5_000, keeps_hold=True)
        books.answer("approved", provider_ref=f"ref-{payment}")
    books.deliver(payment)
    for amount, parts, is_named in ((kept, [(NEAR, kept)], names_it), (2_000, [], True)):
        cut = len(books.log)
        named = capture if is_named else None
        refund = books.split_refund(payment, amount, *parts, capture_id=named)
        repeat = books.last_command
        books.deliver(payment)
        books.answer("approved", provider_ref=f"re-{refund}")
    due = books.worth()

    books.lose_and_repeat(cut, payment, refund, repeat)

    assert books.worth() == due
    books.check_recovered()


def test_a_lost_refund_of_one_capture_takes_what_a_refund_at_the_provider_had_left(books):
    books.policy = Policy(providers={"a": provider_terms("a", multiple_captures=True)}, warm_ppm=0)
    payment = books.take(10_000, capture="manual", multiple_captures=True)
    captures = []
    books.answer("approved", provider_ref=f"ref-{payment}")
    for parts in ([(NEAR, 2_500)], []):
        captures.append(books.split_capture(payment, 5_000, *parts, keeps_hold=True))
        books.answer("approved", provider_ref=f"ref-{payment}")
    books.deliver(payment)
    books.refund_comes_back(payment, None, 6_000, attempt_id=books.state(payment).attempts[0])
    cut = len(books.log)
    refund = books.split_refund(payment, 2_000, capture_id=captures[0])
    repeat = books.last_command
    books.deliver(payment)
    books.answer("approved", provider_ref=f"re-{refund}")
    due = books.worth()

    books.lose_and_repeat(cut, payment, refund, repeat)

    assert books.worth() == due == [1_571, 429, 0, 0]
