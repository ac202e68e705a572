import pytest

from domain.core.policy import Policy
from domain.core.values import SECOND
from domain.ledger.chart import PLATFORM_FEES
from domain.merchants.pricing import Pricing
from domain.routing.failover import FailoverCosted
from domain.routing.traffic import Health
from finance.reports import costs
from finance.reports.calendar import Span, parse_span
from tests.finance.support import in_waves
from tests.launcher import LONG
from tests.memory import MemoryBooks, Switchboard, provider_terms

PASSES_ON = Pricing(rate_ppm=30_000, fixed={"USD": 0, "EUR": 0}, pass_on_failover=True)


def books_with(traffic=None, warm_ppm=0, **profile):
    fees = {"a": (22_000, 10), "b": (29_000, 30), "c": (35_000, 40)}
    providers = {
        name: provider_terms(name, fee=Pricing(rate_ppm=rate, fixed={"*": fixed}))
        for name, (rate, fixed) in fees.items()
    }
    return MemoryBooks(Policy(providers=providers, warm_ppm=warm_ppm), traffic, **profile)


def failovers(books):
    events = (fact.event for fact in books.log if isinstance(fact.event, FailoverCosted))
    return [(event.instead_of, event.provider, event.extra_cost, event.fee) for event in events]


async def test_each_payment_moved_to_a_dearer_provider_costs_the_difference_in_fees(firm):
    # Either way, each balance passes a snapshot.
    count, volume, extra = (
        (10_000, "500000.00", "5500.00") if LONG else (2_200, "110000.00", "1210.00")
    )
    books = [await firm.merchant(), await firm.merchant()]
    await firm.charge(books[0], 5_000, via="ab")
    firm.traffic.down.add("a")
    await in_waves(firm.charge(book, 5_000, via="ab") for book in books * (count // 2))
    assert (await firm.render("csv", costs.failover, span=Span())).splitlines() == [
        "instead_of,provider,currency,payments,volume,extra_cost,passed_on,absorbed",
        f"a,b,USD,{count},{volume},{extra},0.00,{extra}",
    ]
    assert await firm.balance(books[1]) == (5_000 * count // 2, 0, 0)


async def test_what_is_passed_on_is_reported_apart_by_merchant_and_by_day(firm):
    absorbing, paying = await firm.merchant(), await firm.merchant(pricing=PASSES_ON)
    firm.traffic.down.add("a")
    await firm.charge(absorbing, 5_000, via="ab")
    firm.set_time("2024-03-02T00:00Z")
    await firm.charge(paying, 10_000, via="ab")

    async def borne(span, book=None):
        rows = await firm.report(costs.failover, span=span, book=book)
        return [(row["extra_cost"], row["passed_on"], row["absorbed"]) for row in rows]

    assert await borne(Span()) == [(145, 90, 55)]
    assert await borne(Span(), paying) == [(90, 90, 0)]
    assert await borne(parse_span("2024-03-01", "2024-03-01")) == [(55, 0, 55)]
    assert await firm.balance(paying) == (10_000 - 300 - 90, 0, 0)


async def test_each_provider_has_its_approval_rate_and_cost_per_approval(firm):
    book = await firm.merchant()
    await firm.charge(book, 5_000), await firm.charge(await firm.merchant(), 10_000)
    cascaded = await firm.pay(book, 1_000, via="ab", capture="manual")
    await firm.answer(cascaded, "declined", decline="soft")
    await firm.answer(cascaded, "approved", provider_ref="held")
    await firm.answer(await firm.pay(book, 700), "unknown")
    assert (await firm.render("csv", costs.providers, span=Span())).splitlines()[1:] == [
        "a,USD,4,2,1,66.67,150.00,3.50,1.75,0.00,150.00,0.00,0.00",
        "b,USD,1,1,0,100.00,10.00,0.59,0.59,0.00,0.00,0.00,0.00",
    ]


@pytest.mark.parametrize(
    "first_answers",
    [
        [{"outcome": "declined", "decline": "soft"}],
        [{"outcome": "not_processed"}],
    ],
)
def test_a_payment_that_its_first_choice_turned_away_has_failed_over(first_answers):
    books = books_with()
    books.pay(5_000, via="ab")
    for answer in first_answers:
        books.answer(**answer)
    books.answer("approved", provider_ref="r", captured=5_000)
    assert failovers(books) == [("a", "b", 55, 0)]


def test_the_cost_is_against_the_first_choice_however_many_come_between():
    books = books_with()
    books.traffic.down.add("a")
    books.pay(5_000, via="abc")
    books.answer("declined", decline="soft")
    books.answer("approved", provider_ref="r", captured=5_000)
    assert failovers(books) == [("a", "c", 95, 0)]


def test_a_provider_that_looks_slow_because_it_is_down_is_still_the_first_choice():
    class TimingOut(Switchboard):
        def health(self, provider, card, now):
            health = super().health(provider, card, now)
            return Health(*health[:2], 2 * SECOND * (provider == "a"), health.share_ppm)

    books = books_with(TimingOut())
    books.charge(5_000, via="ab")
    assert failovers(books) == []
    books.traffic.down.add("a")
    books.charge(5_000, via="ab")
    assert failovers(books) == [("a", "b", 55, 0)]


@pytest.mark.parametrize(("down", "used"), [(None, "b"), ("a", "b"), ("b", "a")])
def test_the_warm_share_is_no_failover(down, used):
    books = books_with(warm_ppm=1_000_000)
    books.traffic.down.add(down)
    payment_id = books.charge(5_000, via="ab")
    assert (books.payment_state(payment_id).attempts[0].provider, failovers(books)) == (used, [])


def test_a_card_that_only_the_dearer_provider_knows_is_no_failover():
    books = books_with()
    books.traffic.down.add("a")
    books.charge(5_000, via="b")
    assert failovers(books) == []


def test_only_what_is_captured_costs_and_it_is_passed_on_once_and_returned_with_a_refund():
    books = books_with(pricing=PASSES_ON)
    books.traffic.down.add("a")
    payment_id = books.pay(10_000, via="ab", capture="manual")
    books.answer("approved", provider_ref="r")
    assert failovers(books) == []
    books.capture(payment_id, 5_000)
    provider_call = books.answer("approved", captured=5_000)
    books.answer("approved", provider_call, captured=5_000)
    assert failovers(books) == [("a", "b", 55, 55)]
    assert (books.account(PLATFORM_FEES), books.balance()) == (-205, (4_795, 0, 0))
    books.refund(payment_id)
    books.answer("approved")
    assert (books.account(PLATFORM_FEES), books.balance()) == (0, (0, 0, 0))


def test_what_is_passed_on_never_takes_more_than_the_payment_brought():
    books = books_with(pricing=PASSES_ON)
    books.traffic.down.add("a")
    books.charge(5, via="ab")
    assert (failovers(books), books.balance()) == ([("a", "b", 20, 5)], (0, 0, 0))
