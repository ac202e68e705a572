import pytest
from pydantic import ValidationError

from domain.core.money import MAX_AMOUNT
from domain.core.refusals import RefusalError
from domain.core.values import DAY
from domain.ledger.chart import AVAILABLE, BANK, PENDING
from domain.ledger.entries import move
from domain.payouts.batches import MAX_BATCH_LINES, BatchLine, DraftBatch
from domain.payouts.beneficiaries import ChangeBeneficiary
from domain.payouts.commands import AssignToBatch, CancelPayout, MarkPayout, RequestPayout
from domain.payouts.payout import PAYOUT
from infra.security.beneficiaries import BankDetails
from tests.finance.support import IBAN, PostAnyEntry
from tests.memory import SHOP, START, MemoryBooks


class Books(MemoryBooks):
    def __init__(self, available):
        super().__init__()
        self.credit(AVAILABLE, available)

    def credit(self, account, amount):
        postings = move(amount, "USD", debit=BANK, credit=account)
        self.do(PostAnyEntry(book=SHOP, source=self.new_id("any"), postings=postings))

    def payout(self, amount, currency="USD", key=None):
        command = RequestPayout(
            payout_id=self.new_id(PAYOUT, key), amount=amount, currency=currency
        )
        return self.do(command)

    def beneficiary(self, digest):
        self.do(ChangeBeneficiary(book=SHOP, currency="USD", digest=digest, by="Ann"))

    def offer(self, payout_id, batch, digest="one"):
        return self.do(
            AssignToBatch(payout_id=payout_id, batch=batch, beneficiary=digest)
        ).payout.batch

    def batched(self, amount):
        self.beneficiary("one")
        payout_id = self.payout(amount).payout.id
        assert self.offer(payout_id, 1) == 1
        return payout_id

    def mark(self, payout_id, outcome, batch=1, exported=True, **more):
        fields = {"outcome": outcome, "batch": batch, "exported": exported, "reason": "other"}
        fields |= more
        return self.do(MarkPayout(payout_id=payout_id, by="Ann", **fields))


def refusal(action, *args, **more):
    with pytest.raises(RefusalError) as caught:
        action(*args, **more)
    return caught.value.code


def test_the_sixth_unpaid_payout_of_a_fifth_is_refused():
    books = Books(5000)
    for _ in range(5):
        books.payout(1000)
    assert refusal(books.payout, 1000) == "insufficient_funds"
    assert books.balance() == (0, 0, 5000)


def test_pending_money_and_other_currencies_are_not_paid_out():
    books = Books(100)
    books.charge(10_000)
    assert refusal(books.payout, 101) == "insufficient_funds"
    assert refusal(books.payout, 1, "EUR") == "insufficient_funds"


def test_a_negative_pending_balance_is_kept_back():
    books = Books(1000)
    books.credit(PENDING, -150)
    assert refusal(books.payout, 851) == "insufficient_funds"
    books.payout(850)
    assert books.balance() == (-150, 150, 850)


def test_a_key_gives_one_payout_and_a_refusal_does_not_use_it_up():
    books = Books(500)
    assert refusal(books.payout, 501, key="k") == "insufficient_funds"
    first, again = books.payout(500, key="k"), books.payout(500, key="k")
    assert (first.replayed, again.replayed, again.payout) == (False, True, first.payout)
    assert refusal(books.payout, 499, key="k") == "idempotency_key_reused"
    assert refusal(books.payout, 500, "EUR", key="k") == "idempotency_key_reused"
    assert books.balance() == (0, 0, 500)


@pytest.mark.parametrize(
    ("outcomes", "available", "bank"),
    [(["paid"], 600, 600), (["failed"], 1000, 1000), (["paid", "returned"], 1000, 1000)],
)
def test_each_outcome_posts_once(outcomes, available, bank):
    books = Books(1000)
    payout_id = books.batched(400)
    for outcome in outcomes:
        books.mark(payout_id, outcome)
        assert books.mark(payout_id, outcome).replayed
    assert (books.balance(), books.account(BANK)) == ((0, available, 0), bank)


@pytest.mark.parametrize(
    "outcomes",
    [
        ["returned"],
        ["paid", "failed"],
        ["failed", "paid"],
        ["failed", "returned"],
        ["paid", "returned", "paid"],
    ],
)
def test_an_outcome_that_contradicts_the_last_is_refused(outcomes):
    books = Books(1000)
    payout_id = books.batched(400)
    for outcome in outcomes[:-1]:
        books.mark(payout_id, outcome)
    assert refusal(books.mark, payout_id, outcomes[-1]) == "payout_not_markable"


def test_a_payout_that_joins_a_batch_can_no_longer_be_canceled_or_failed_behind_its_back():
    books = Books(1000)
    payout_id = books.batched(400)
    assert refusal(books.do, CancelPayout(payout_id=payout_id)) == "payout_not_cancelable"
    assert refusal(books.mark, payout_id, "failed", batch=None, exported=False) == "payout_moved"
    assert refusal(books.mark, payout_id, "paid", exported=False) == "payout_not_exported"


def test_the_banks_date_is_never_in_the_future_or_before_what_it_answers():
    books = Books(1000)
    payout_id = books.batched(400)
    books.now += 5 * DAY
    assert refusal(books.mark, payout_id, "paid", effective_at=books.now + 1) == "invalid_request"
    books.mark(payout_id, "paid", effective_at=START + 2 * DAY)
    books.mark(payout_id, "returned", effective_at=START - DAY)
    assert [entry.effective_at for entry in books.entries()[-3:]] == [START + 2 * DAY] * 3


def test_a_payout_answers_each_batch_once_and_joins_one():
    books = Books(1000)
    books.beneficiary("two")
    payout_id = books.payout(400).payout.id
    assert books.offer(payout_id, 1, "one") is None
    books.beneficiary("one")
    assert books.offer(payout_id, 1, "one") is None
    assert [books.offer(payout_id, batch) for batch in (2, 3, 1)] == [2, 2, 2]


def test_a_merchant_who_has_come_to_owe_money_is_not_paid_until_that_is_covered():
    books = Books(1000)
    books.beneficiary("one")
    payout_id = books.payout(1000, key="k").payout.id
    books.credit(AVAILABLE, -1)
    assert books.payout(1000, key="k").held_for == "negative_balance"
    assert books.offer(payout_id, 1) is None
    books.credit(PENDING, 1)
    assert books.offer(payout_id, 2) is None
    books.credit(AVAILABLE, 1)
    assert books.offer(payout_id, 3) == 3


def test_the_largest_batch_fits_in_an_event_and_a_larger_is_refused():
    books = Books(0)
    ids = [books.new_id(PAYOUT) for _ in range(MAX_BATCH_LINES + 1)]
    lines = tuple(BatchLine(each, MAX_AMOUNT, "f" * 64) for each in ids)
    larger = DraftBatch(number=1, currency="USD", lines=lines, by="Ann")
    assert refusal(books.do, larger) == "invalid_request"
    assert books.do(DraftBatch(number=1, currency="USD", lines=lines[1:], by="Ann")).lines


def test_bank_details_are_taken_as_people_write_them():
    spaced = BankDetails(name=" Müller,  Söhne ", iban="de89 3704 0044 0532 0130 00")
    assert (spaced.name, spaced.iban) == ("Müller, Söhne", IBAN)
    british = BankDetails(name="Shop", sort_code="20-00-00", account_number="0012 3456")
    assert (british.sort_code, british.account_number) == ("200000", "00123456")
    assert BankDetails(name="Shop", routing_number="021000021", account_number="1234").ends_in
    assert IBAN not in f"{spaced} {spaced!r}"


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"iban": "DE89370400440532013001"}, "check digits"),
        ({"iban": "DE5137040044053201300"}, "not an IBAN"),
        ({"iban": ""}, "not an IBAN"),
        ({"iban": IBAN, "bic": "COBA"}, "not a BIC"),
        ({"iban": IBAN, "account_number": "532013000"}, "a bic at most"),
        ({"account_number": "532013000"}, "give an iban"),
        ({"account_number": "532013000", "routing_number": "021000022"}, "check digits"),
        ({"account_number": "=532013000", "sort_code": "200000"}, "letters or digits"),
        ({"iban": IBAN, "name": "=SUM(A1)"}, "begin with a letter"),
        ({"iban": IBAN, "name": "Shop;=SUM(A1)"}, "after a comma or semicolon"),
        ({"iban": IBAN, "name": "Sh\0op"}, "printable"),
    ],
)
def test_bad_bank_details_are_refused_without_being_quoted(fields, complaint):
    with pytest.raises(ValidationError, match=complaint) as caught:
        BankDetails(**{"name": "Shop"} | fields)
    assert "53201300" not in str(caught.value)
