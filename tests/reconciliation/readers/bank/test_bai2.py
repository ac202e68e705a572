import pytest

from tests.reconciliation.readers.bank.samples import bai2, bai2_of


@pytest.mark.parametrize("funds", ["", "Z", "0", "V,250305,", "S,1,,2", "D,2,0,1,1,2"])
def test_the_references_and_text_follow_every_funds_type(files, funds):
    body = f"16,557,3,{funds},B1,C1,Return, R03 / closed\n88,EREF: E1/\n"
    [entry] = files.entries(bai2("4711,,,,,", body, 3))
    [payment] = entry.transactions
    assert (entry.amount, entry.currency, entry.day) == (-3, "USD", "2025-03-04")
    assert (entry.references.bank, entry.references.customer) == ("B1", "C1")
    assert (payment.references.end_to_end, payment.return_reason) == ("E1", "R03")
    assert payment.text == "Return, R03 / closed EREF: E1"


def test_balances_are_found_across_continuations_and_spare_commas(files):
    account = "4711,JPY,100,7,1,S,7,,,010/\n88,-5,,,/\n88,015,+2,,"
    *_, end = files.items(bai2(account, "16,195,7,,,/\n16,890,,,,,Closed on Monday/\n", 11))
    assert (end.opening.amount, end.closing.amount, end.entries, end.adds_up) == (-5, 2, 1, True)


def test_records_may_share_a_line_only_in_a_file_whose_header_does(files):
    assert files.summary(bai2_of(1, [2, -3]).replace("\n", "")).net == {"EUR": -1}
    assert files.summary(bai2_of(1, [2]).replace("Wire", "a/ 16,195,9,,,")).net == {"EUR": 2}


@pytest.mark.parametrize("trailer", ["49", "98", "99"])
def test_a_wrong_control_total_does_not_add_up_even_without_balances(files, trailer):
    summary = files.summary(
        bai2("4711", "16,195,7,,,/\n", 7).replace(f"{trailer},7", f"{trailer},8")
    )
    assert summary.adds_up is False
    assert "is 8, but the amounts give 7" in summary.problems[0]


def test_an_interim_report_of_the_same_day_is_no_statement(files):
    assert files.items(bai2("4711", "", 0, modifier=3))[0].kind == "intraday"


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("16,195,2", "16,195,2.00", 4, "not an amount in minor units"),
        ("16,195", "16,015", 4, "neither a credit nor a debit"),
        (",Z,", ",Q,", 4, "not a funds type"),
        ("49,", "98,", 5, "an account trailer (49) must come here"),
    ],
)
def test_damage_is_refused_with_its_line_and_cause(files, old, new, line, cause):
    found = files.refusal(bai2_of(1, [2]).replace(old, new))
    assert found[0] == line
    assert cause in found[1]
