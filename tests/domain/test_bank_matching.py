"""Which item a statement's entry is, and where a chain of statements has a hole."""

from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from domain.bank.chain import Day, Link, follow
from domain.bank.entries import Facts
from domain.bank.matching import Item, OpenItems, without_failed


def credit(amount=500, day="2027-03-05", **clues):
    return Facts(account="main", currency="EUR", day=day, amount=amount, **clues)


def payout(name, amount=500):
    return Item(f"lin_{name}", "bank:main", "EUR", amount, 0, "2027-03-04", "a", f"po_{name}")


@pytest.mark.parametrize(
    ("entry", "fits"),
    [
        (credit(senders=("a",)), True),
        (credit(), False),
        (credit(senders=("b",)), False),
        (credit(499, senders=("a",)), False),
        (credit(490, senders=("a",), charges=10), True),
        (credit(day="2027-03-15", senders=("a",)), False),
        (credit(day="2027-02-28", senders=("a",)), False),
        (credit(day="2027-06-01", references=("PO_1ABCDEFGH",)), True),
        (credit(references=("PO_1ABCDE",)), True),
        (credit(senders=("a",), references=("PO_1ANOTHER",)), False),
    ],
)
def test_a_reference_decides_and_else_the_amount_the_sender_and_the_day(entry, fits):
    assert bool(OpenItems([payout("1abcdefgh")], 10).pair({"entry": entry}).matches) == fits


@given(*[st.lists(st.integers(1, 3), max_size=5)] * 2)
def test_without_references_only_an_amount_that_is_alone_on_both_sides_is_matched(ours, banks):
    items = OpenItems((payout(number, amount) for number, amount in enumerate(ours)), 10)
    matches, ambiguous = items.pair({n: credit(x, senders=("a",)) for n, x in enumerate(banks)})
    for number, amount in enumerate(banks):
        is_alone = ours.count(amount) == banks.count(amount) == 1
        assert (number in matches) == is_alone
        assert (number in ambiguous) == (amount in ours and not is_alone)


def test_a_provider_payout_that_failed_before_it_arrived_is_not_awaited():
    failed, sent = payout("failed"), payout("sent")
    assert without_failed([sent, failed, failed._replace(id="lin_back", amount=-500)]) == [sent]


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans()), min_size=1, max_size=20))
def test_the_gaps_are_what_the_missing_statements_moved(days):
    balances = list(accumulate((net for net, _ in days), initial=100))
    links, expected, missed = [], [], 0
    for number, (net, has_come) in enumerate(days):
        if has_come:
            day = Day(f"2027-03-{number + 1:02}", 0, balances[number], balances[number + 1], 1)
            expected.append((day.closing, missed if links else 0))
            links.append(Link(str(number), "", "mt940", "", True, (), day, 1, net))
        missed = 0 if has_come else missed + net
    assert [(each.closing, each.gap) for each in follow(links).days] == expected
