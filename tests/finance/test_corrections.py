"""Corrections of payouts' outcomes, as rules and under interruption."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from domain.core.values import DAY
from domain.ledger.chart import BANK
from domain.payouts.commands import MarkPayout, ReportedOutcome
from tests.finance.support import ANN, BOB
from tests.finance.test_batches import KilledError, dying_at, interrupted_outcomes, pay_run
from tests.finance.test_payout_rules import Books, refusal
from tests.memory import START

# With 400 of 1,000 paid out: the merchant's balance, and the bank's.
BOOKS_AFTER = {
    "pending": ((0, 600, 400), 1000),
    "paid": ((0, 600, 0), 600),
    "failed": ((0, 1000, 0), 1000),
    "returned": ((0, 1000, 0), 1000),
}


@given(st.lists(st.sampled_from(list(BOOKS_AFTER)), max_size=8))
def test_after_any_corrections_the_books_are_as_if_the_last_had_been_booked_at_once(outcomes):
    books = Books(1000)
    payout_id, standing = books.batched(400), "pending"
    for outcome in outcomes:
        if (standing, outcome) == ("pending", "returned"):
            continue
        books.now += DAY
        wrong = None if standing == "pending" else standing
        books.mark(payout_id, outcome, instead_of=wrong)
        assert books.mark(payout_id, outcome, instead_of=wrong).replayed
        assert (books.balance(), books.account(BANK)) == BOOKS_AFTER[outcome]
        standing = outcome
    claims = [(entry.kind, entry.source) for entry in books.entries()]
    assert len(claims) == len(set(claims))


def test_a_wrong_date_is_corrected_on_both_days():
    books = Books(1000)
    payout_id = books.batched(400)
    books.now += 5 * DAY
    books.mark(payout_id, "paid", effective_at=START + DAY)
    books.mark(payout_id, "paid", instead_of="paid", effective_at=START + 3 * DAY)
    assert [(entry.kind, entry.effective_at - START) for entry in books.entries()[-3:]] == [
        ("payout_paid", DAY),
        ("payout_paid_reversed", DAY),
        ("payout_paid", 3 * DAY),
    ]


def test_a_correction_needs_the_outcome_that_it_names_and_a_payout_that_the_bank_was_given():
    books = Books(1000)
    filed, withheld = books.batched(400), books.batched(100)
    books.mark(filed, "failed")
    books.mark(withheld, "failed", exported=False)
    assert refusal(books.mark, filed, "paid", instead_of="returned") == "payout_not_markable"
    assert refusal(books.mark, filed, "paid", instead_of="failed", revision=0) == "payout_changed"
    unfiled = {"instead_of": "failed", "exported": False}
    assert refusal(books.mark, withheld, "pending", **unfiled) == "payout_not_exported"


async def test_an_approval_that_is_cut_short_stays_listed_until_it_is_run_again(firm, tmp_path):
    book = await firm.payee(30_000)
    ids = [await firm.payout(book, 15_000) for _ in range(2)]
    await pay_run(firm.payout_service, tmp_path)
    await firm.payout_service.approve(BOB, 1)
    await pay_run(firm.payout_service, tmp_path)
    proposal = (await firm.outcomes.mark(ANN, ids, ReportedOutcome("failed", "other"))).proposal

    die = dying_at(1)

    async def after_one_payout(command):
        if isinstance(command, MarkPayout):
            await die(command)

    with pytest.raises(KilledError):
        await interrupted_outcomes(firm, before=after_one_payout).approve(BOB, proposal.id)
    assert [each.status for each in await firm.outcomes.open_proposals()] == ["approved"]
    await firm.outcomes.approve(ANN, proposal.id)
    assert (await firm.balance(book), await firm.outcomes.open_proposals()) == ((0, 30_000, 0), [])
