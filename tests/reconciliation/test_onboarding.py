import pytest

from domain.core.refusals import RefusalError
from domain.ledger.chart import AVAILABLE, OPENING_BALANCES
from domain.operations.approvals import Thresholds
from domain.settlement.allocation import Target
from domain.settlement.cases import RematchLine, allocate_to
from domain.settlement.external_payments import EarlierPayment, ImportPayments
from domain.settlement.opening_balances import OpeningBalance, SetOpeningBalance
from domain.settlement.provider_accounts import DescribeProviderAccount, Rule
from reconciliation.importing.onboarding import _in_chunks, open_balances, read_balances
from reconciliation.readers.errors import SettlementFileError
from tests.memory import SHOP
from tests.reconciliation.memory import SettlingBooks, line


@pytest.fixture
def books():
    books = SettlingBooks()
    books.do(DescribeProviderAccount(provider="a", cut_over="2024-03-01"))
    books.do(DescribeProviderAccount(provider="a", name="old", rule=Rule()))
    return books


def test_a_rule_for_everything_else_takes_no_line_that_may_be_ours(books):
    books.settle(
        None,
        line("capture", 100, approval_ref="pi_theirs"),
        line("capture", 20, approval_ref="pi_lost", reference=f"{books.new_id('pay')}-a-1"),
        line("capture", 3),
        line("payout", -123),
    )
    assert (books.total("other_system:old"), books.total("unmatched:a")) == (-100, -23)
    assert books.total("bank") == 123


def test_a_line_that_a_rule_took_wrongly_can_be_taken_back(books):
    payment = books.charge(10_000)
    books.settle(None, ours := line("capture", 10_000, 230, approval_ref="pi_unheard_of"))
    allocation = allocate_to(Target(payment), by_hand=True)
    command = RematchLine(
        line_id=books.claimed(ours).id, revision=1, allocation=allocation, by="Ada", why="ours"
    )
    books.post(books.do(command))
    assert (books.total("other_system:old"), books.total("provider_settled:a")) == (0, 9_770)
    assert books.balance() == (0, 10_000, 0)


def test_an_earlier_payment_keeps_what_its_refunds_and_fee_left_of_it(books):
    earlier = EarlierPayment(SHOP, "pi_1", 10_000, "USD", 0, False, refunded=4_000, fee=300)
    command, payment = ImportPayments(provider="a", payments=(earlier,)), earlier.payment_id("a")
    assert (books.do(command), books.do(command)) == (1, 0)
    assert (books.balance(), books.total(OPENING_BALANCES)) == ((5_820, 0, 0), -4_180)
    books.settle(
        payment,
        line("refund", -4_000, provider_ref="re_old", date="2024-02-29"),
        line("capture", 10_000, date="2024-02-28"),
    )
    assert (books.balance(), books.total("provider_settled:a")) == ((0, 5_820, 0), 10_000)
    books.refunded(payment, None)
    assert (books.balance(), books.state(payment).refunded) == ((0, 0, 0), 10_000)


def test_neither_a_cut_over_nor_an_opening_balance_is_set_twice(books):
    def opening(amount):
        balance = OpeningBalance(SHOP, AVAILABLE, "USD", amount)
        return SetOpeningBalance(balance=balance, effective_at=0, by="Ada")

    assert (books.do(opening(500)), books.do(opening(500))) == (None, opening(500).balance)
    for command in (opening(600), DescribeProviderAccount(provider="a", cut_over="2024-04-01")):
        with pytest.raises(RefusalError):
            books.do(command)
    assert books.balance() == (0, 500, 0)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("bank,,USD,12.50", "whole number of minor units"),
        ("bank,,USD,", "whole number of minor units"),
        ("bank,,XXX,1", "ISO 4217"),
        ("bank,,EUR,2", "an earlier line"),
        ("merchant_pending,,USD,1", "account must be one of"),
        ("merchant_available,,USD,1", "merchant_id"),
        ("bank,,USD,1,200", "5 cells"),
    ],
)
def test_a_bad_row_of_opening_balances_is_named(tmp_path, row, cause):
    path = tmp_path / "balances.csv"
    path.write_text(f"account,merchant_id,currency,amount_minor\nbank,,EUR,1\n{row}\n")
    with pytest.raises(SettlementFileError, match=f"line 3: .*{cause}"):
        read_balances(path, ["bank", AVAILABLE])


@pytest.mark.parametrize(("by", "approver"), [("operator:ada", "Bob"), ("Ada", "operator:bob")])
async def test_opening_balances_are_not_signed_with_a_console_accounts_name(books, by, approver):
    with pytest.raises(RefusalError, match="only the console signs"):
        await open_balances(books, [], 0, Thresholds(), actor="cli:x", by=by, approved_by=approver)


PAYMENTS = (
    "merchant_id,provider_ref,amount_minor,currency,date,settled,refunded_minor\n"
    f"{SHOP},pi_1,900,USD,2027-02-03,yes,400\n"
    f"{SHOP},pi_2,700,USD,2027-02-14,no,\n"
)


def earlier_payments(folder, *changes):
    text = PAYMENTS
    for old, new in changes:
        text = text.replace(old, new)
    (path := folder / "payments.csv").write_text(text)
    return [payment for chunk in _in_chunks(path, "UTC") for _, payment in chunk]


@pytest.mark.parametrize(
    "changes",
    [
        [("refunded_minor", "Refunded Minor")],
        [(",", ";"), ("merchant_id", "sep=;\nPayments, by date\n\nmerchant_id")],
        [("2027-02-03", "2/3/2027"), ("2027-02-14", "2/14/2027")],
        [("2027-02-03", "03/02/2027"), ("2027-02-14", "14/02/2027")],
        [("2027-02-03", "03.02.2027"), ("2027-02-14", "14 Feb 2027")],
    ],
)
def test_earlier_payments_read_the_same_as_a_spreadsheet_saves_them(tmp_path, changes):
    payments = earlier_payments(tmp_path, *changes)
    assert payments == earlier_payments(tmp_path)
    assert [payment.refunded for payment in payments] == [400, 0]


def test_a_date_that_the_file_leaves_in_doubt_is_refused_with_its_line(tmp_path):
    changes = ("merchant_id", "Payments\nmerchant_id"), ("2027-02-03", "2/3/2027")
    with pytest.raises(SettlementFileError, match="line 3: date may be 2027-02-03 or 2027-03-02"):
        earlier_payments(tmp_path, *changes)


def test_our_refund_of_an_earlier_payment_settles_whatever_date_its_line_has():
    books = SettlingBooks()
    books.do(DescribeProviderAccount(provider="a", cut_over="2027-01-10"))
    earlier = EarlierPayment(SHOP, "psp_1", 10_000, "USD", books.now, settled=False)
    books.do(ImportPayments(provider="a", payments=(earlier,)))
    books.refunded(payment := earlier.payment_id("a"), 4_000, ref="re_1")
    books.settle(payment, line("refund", -4_000, provider_ref="re_1", date="2027-01-05"))
    assert books.total("provider_settled:a") == -4_000


def test_a_line_that_was_taken_for_an_earlier_one_is_posted_when_its_true_day_comes(books):
    books.settle(None, payout := line("payout", -900, date="2024-02-29"))
    assert books.total("bank") == 0
    for _ in range(2):
        books.settle(None, payout._replace(date="2024-03-01"))
        assert books.total("bank") == 900


def test_a_corrected_cut_over_lets_the_lines_in_between_be_posted(books):
    books.settle(None, payout := line("payout", -900, date="2024-02-10"))
    books.do(DescribeProviderAccount(provider="a", cut_over="2024-02-01", replace=True))
    books.settle(None, payout)
    assert books.total("bank") == 900


@pytest.mark.parametrize(("kind", "gross"), [("capture", 10_000), ("refund", -4_000)])
def test_what_was_imported_as_done_and_booked_after_the_cut_over_is_a_case(books, kind, gross):
    earlier = EarlierPayment(SHOP, "psp_1", 10_000, "USD", 0, settled=True, refunded=4_000)
    books.do(ImportPayments(provider="a", payments=(earlier,)))
    books.settle(earlier.payment_id("a"), line(kind, gross, provider_ref="x", date="2024-03-02"))
    books.remedy("adjust", account=OPENING_BALANCES)
    assert (books.total("provider_settled:a"), books.balance()) == (gross, (0, 0, 0))
