"""A debit that names only its block pays no payout on a guess."""

from domain.bank.entries import Facts
from domain.bank.matching import payouts_matched
from domain.payouts.payout import Payout, PayoutMarked


def test_a_debit_for_part_of_a_block_waits_if_it_may_be_that_of_a_returned_payout():
    debit = Facts(account="main", currency="EUR", day="2027-01-15", amount=-900)
    marks = [PayoutMarked(outcome=x, effective_at=0, source="credit") for x in ("paid", "returned")]
    returned = Payout("pyo_1", 900, "EUR", 0, "returned", marks=tuple(marks))
    other = Payout("pyo_2", 900, "EUR", 0, "batched")

    assert payouts_matched(debit, {}, [returned, other]) == ()
    (match,) = payouts_matched(debit, {}, [returned, other._replace(stage="failed")])
    assert match.item == "pyo_1"
