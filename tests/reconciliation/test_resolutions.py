import pytest

from domain.core.refusals import RefusalError
from domain.ledger.chart import AVAILABLE, SUSPENSE, WRITE_OFFS
from domain.operations.approvals import Thresholds, person, same_person
from domain.settlement.allocation import Target
from domain.settlement.cases import (
    ApproveResolution,
    NoteCase,
    RejectResolution,
    RematchLine,
    allocate_to,
)
from tests.domain.test_money import charge_back
from tests.reconciliation.memory import SettlingBooks, line
from tests.reconciliation.test_matching import with_contract


@pytest.fixture
def books():
    return SettlingBooks()


def refusal(step, *args, **fields):
    with pytest.raises(RefusalError) as caught:
        step(*args, **fields)
    return caught.value.code


@pytest.mark.parametrize("other", ["ana  müller", "MULLER, Ana", "ana.muller", "AnaMüller"])
def test_another_spelling_is_not_another_person(other):
    assert same_person("Ana Müller", other)
    assert not same_person("Anna Müller", other)


@pytest.mark.parametrize("name", ["", "  ", "--", "a\x1bb", "x" * 101])
def test_a_name_must_name_somebody(name):
    assert refusal(person, name) == "invalid_request"


def test_a_currency_without_a_threshold_of_its_own_is_not_without_one():
    thresholds = Thresholds(limits={"USD": 1_000_000})
    assert not thresholds.need_second({"USD": -1_000_000, "EUR": 10_000})
    assert thresholds.need_second({"USD": 1, "EUR": -10_001})


def test_above_the_threshold_nothing_moves_until_somebody_else_approves(books):
    books.settle(None, line("capture", 5_001))
    case = books.remedy("write_off", threshold=5_000)
    assert case.is_open and books.total(WRITE_OFFS) == 0
    assert (
        refusal(books.work, ApproveResolution(case_id=case.id, by=" ADA"))
        == "second_approver_needed"
    )
    assert refusal(books.remedy, "adjust", threshold=5_000) == "remedy_pending"
    for _ in range(2):
        ending = books.work(ApproveResolution(case_id=case.id, by="Bob")).closed
    assert (ending.resolution, ending.by, ending.approved_by) == ("written_off", "Ada", "Bob")
    assert (books.total(WRITE_OFFS), books.total("unmatched:a")) == (-5_001, 0)


def test_an_approval_of_one_remedy_does_not_carry_out_another(books):
    books.settle(None, line("capture", 5_000))
    case = books.remedy("write_off", threshold=0)
    books.work(RejectResolution(case_id=case.id, by="Ada", why="second thoughts"))
    books.remedy("adjust", threshold=0, account="fx")
    approve = ApproveResolution(case_id=case.id, by="Bob", seen=case.proposal)
    assert refusal(books.work, approve) == "proposal_changed"


def test_a_proposal_lapses_when_it_is_rejected_or_its_line_changes(books):
    books.settle(None, line("capture", 5_000, key="txn_1"))
    case = books.remedy("write_off", threshold=0)
    approve = ApproveResolution(case_id=case.id, by="Bob")
    books.work(RejectResolution(case_id=case.id, by="Bob", why="ask the provider first"))
    assert refusal(books.work, approve) == "no_proposal"
    books.remedy("write_off", threshold=0)
    books.settle(None, line("capture", 500_000, key="txn_1"))
    assert refusal(books.work, approve) == "no_proposal"


@pytest.mark.parametrize(
    ("remedy", "available", "written_off"),
    [
        ({"action": "write_off"}, 10_000, 100),
        ({"action": "adjust", "account": AVAILABLE}, 9_900, 0),
    ],
)
def test_a_remedy_for_a_mismatch_settles_the_item_and_books_the_difference(
    books, remedy, available, written_off
):
    books.settle(books.charge(10_000), line("capture", 9_900, 230))
    assert not books.remedy(**remedy, threshold=100).is_open
    assert (books.balance(), books.total(WRITE_OFFS)) == ((0, available, 0), written_off)
    for entry in books.entries():
        accounts = {posting.account for posting in entry.postings}
        assert not accounts >= {AVAILABLE, "provider_fees:a"}


def test_a_row_with_wrong_arithmetic_is_settled_at_its_net(books):
    wrong = line("capture", 10_000, 230, net=9_700, problem="it does not add up")
    books.settle(books.charge(10_000), wrong)
    assert books.open_cases() == ["wrong_arithmetic"]
    books.remedy("write_off")
    assert (books.total("provider_settled:a"), books.total(WRITE_OFFS)) == (9_700, 70)
    assert (books.open_cases(), books.balance()) == ([], (0, 10_000, 0))


def test_a_dismissed_line_leaves_nothing_in_the_books(books):
    books.settle(None, unreal := line("capture", 5_000))
    books.remedy("dismiss")
    books.settle(None, unreal)
    assert (books.open_cases(), books.total("provider_settled:a")) == ([], 0)


def test_a_dismissed_line_is_booked_once_a_file_corrects_it(books):
    books.settle(payment := books.charge(10_000), wrong := line("capture", 9_900, key="txn_1"))
    books.remedy("dismiss")
    books.settle(payment, line("capture", 10_000, key="txn_1"), wrong)
    assert (books.open_cases(), books.balance()) == ([], (0, 10_000, 0))
    assert books.total("provider_settled:a") == 10_000


def test_a_line_is_charged_to_a_merchant_only_as_far_as_its_balance_goes(books):
    payment = books.charge(1_000)
    books.settle(payment, line("capture", 1_000))
    books.settle(None, line("unknown", -600))
    books.remedy("adjust", account=AVAILABLE, payment_id=payment)
    books.settle(None, line("unknown", -600))
    books.remedy("adjust", account=AVAILABLE, payment_id=payment)
    assert (books.balance(), books.total("unmatched:a")) == ((0, 400, 0), 600)
    assert len(books.open_cases()) == 1


@pytest.mark.parametrize(
    "account", ["merchant_pending", "provider_receivable:a", "unmatched:a", "x"]
)
def test_no_adjustment_reaches_an_account_that_must_equal_something_else(books, account):
    books.settle(None, line("capture", 5_000))
    assert refusal(books.remedy, "adjust", account=account) == "invalid_request"


def test_a_late_line_closes_the_case_for_its_absence(books):
    payment = books.charge(10_000)
    assert books.miss(payment) == books.miss(payment) == [books.case().id]
    assert refusal(books.remedy, "dismiss") == "remedy_does_not_fit"
    books.settle(payment, line("capture", 10_000))
    assert (books.open_cases(), books.miss(payment)) == ([], [])


def test_a_late_line_with_another_amount_replaces_the_case_for_its_absence(books):
    books.miss(payment := books.charge(10_000))
    books.settle(payment, line("capture", 9_000))
    assert books.open_cases() == ["amount_mismatch"]


@pytest.mark.parametrize(
    ("remedy", "meanwhile"),
    [({"action": "write_off"}, 10_000), ({"action": "adjust", "account": AVAILABLE}, 0)],
)
def test_a_line_that_comes_after_all_pays_back_whoever_bore_the_loss(books, remedy, meanwhile):
    books.miss(payment := books.charge(10_000))
    books.remedy(**remedy)
    assert (books.balance(), books.total(WRITE_OFFS)) == ((0, meanwhile, 0), meanwhile)
    books.settle(payment, line("capture", 10_000, 230))
    assert (books.balance(), books.total(WRITE_OFFS)) == ((0, 10_000, 0), 0)
    assert books.open_cases() == []


def test_writing_off_a_fee_leaves_the_contracts_fee_in_the_fee_account():
    books = with_contract()
    books.settle(books.charge(10_000), line("capture", 10_000, 260))
    assert refusal(books.remedy, "adjust", account=AVAILABLE) == "remedy_does_not_fit"
    books.remedy("write_off")
    assert (books.total("provider_fees:a"), books.total(WRITE_OFFS)) == (200, 60)


def test_a_second_charge_is_written_off_only_once_its_refund_has_failed(books):
    books.settle(books.charge(10_000), line("capture", 10_000, approval_ref="pi_second"))
    assert refusal(books.remedy, "write_off") == "remedy_does_not_fit"
    books.answer("rejected")
    books.remedy("write_off", "duplicate_charge")
    assert (books.total(SUSPENSE), books.total(WRITE_OFFS)) == (0, -10_000)
    assert (books.open_cases(), books.provider_calls) == ([], [])


def test_a_case_that_holds_no_money_is_adjusted_by_a_stated_amount(books):
    payment = books.charge(10_000)
    books.settle(payment, line("capture", 10_000))
    books.report(books.refunded(payment, 4_000), "declined", provider_ref="re_1")
    assert refusal(books.remedy, "adjust") == "invalid_request"
    assert refusal(books.remedy, "adjust", amount=-6_001) == "insufficient_funds"
    books.remedy("write_off", amount=4_000)
    assert (books.balance(), books.total(WRITE_OFFS)) == ((0, 10_000, 0), 4_000)


def test_an_adjustment_leaves_the_merchant_enough_for_its_debt_on_unsettled_payments(books):
    payment = books.charge(10_000)
    books.settle(payment, line("capture", 10_000))
    books.report(books.refunded(payment, 4_000), "declined", provider_ref="re_1")
    charge_back(books, books.charge(1_000), 1_150)
    assert refusal(books.remedy, "adjust", amount=-5_851) == "insufficient_funds"
    books.remedy("adjust", amount=-5_850)
    assert books.balance() == (-150, 150, 0)


def test_a_note_is_kept_once_and_never_holds_a_card_number(books):
    books.settle(None, line("capture", 5_000))
    for _ in range(2):
        case = books.work(NoteCase(case_id=books.case().id, by="Ada", text="asked the provider"))
    assert len(case.notes) == 1
    card = NoteCase(case_id=case.id, by="Ada", text="paid with 4242 4242 4242 4242")
    assert refusal(books.work, card) == "invalid_request"


def rematch(books, held, payment):
    allocation, claimed = allocate_to(Target(payment), by_hand=True), books.claimed(held)
    command = RematchLine(
        line_id=claimed.id, revision=claimed.revision, allocation=allocation, by="Ada", why="ours"
    )
    return books.post(books.do(command))


@pytest.mark.parametrize(
    ("kind", "gross", "available"),
    [("chargeback_reversal", 5_000_000, 100), ("chargeback", -101, 100), ("chargeback", -100, 0)],
)
def test_matching_by_hand_is_no_way_around_the_second_approver(books, kind, gross, available):
    books.settle(payment := books.charge(100), line("capture", 100))
    books.settle(None, held := line(kind, gross, provider_ref="dp_1"))
    rematch(books, held, payment)
    assert books.balance() == (0, available, 0)


def test_a_converted_line_that_does_not_add_up_cannot_be_matched_by_hand(books):
    books.settle(None, held := line("capture", 9_200, 200, "EUR", net=8_000, problem="it is off"))
    assert rematch(books, held, books.charge(10_000)) == "rejected"
