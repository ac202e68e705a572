import pytest

from domain.bank.statements import Charge, Party
from tests.reconciliation.readers.bank.samples import mt940, mt940_of


def only(files, field):
    [entry] = files.entries(mt940(f":61:{field}\n"))
    return entry


@pytest.mark.parametrize(
    ("field", "amount"),
    [
        ("250304C1,5NTRFNONREF", 150),
        ("250304    DD1,NTRFNONREF//", -100),
        ("2503040304CR\n0001.25NTRF", 125),
        ("2503040304RCR1,NRTI", -100),
        ("2503040304RD1,NRTI", 100),
        ("250304D500NTRF", -50000),
        ("250304DN4,00//19", -400),
    ],
)
def test_an_entrys_mark_gives_its_sign_and_a_reversal_turns_it(files, field, amount):
    assert only(files, field).amount == amount


@pytest.mark.parametrize(
    ("dates", "booked", "value"),
    [
        ("2412310102", "2025-01-02", "2024-12-31"),
        ("2501021231", "2024-12-31", "2025-01-02"),
        ("2502300303", "2025-03-03", "2025-02-28"),
        ("2500000303", "2025-03-03", None),
        ("991231", "1999-12-31", "1999-12-31"),
    ],
)
def test_a_booking_date_takes_the_year_nearest_to_its_value_date(files, dates, booked, value):
    entry = only(files, f"{dates}C1,NTRF")
    assert (entry.day, entry.value_day) == (booked, value)


def test_german_subfields_are_joined_wherever_they_were_wrapped(files):
    text = "159?00RETOURE?20EREF+PAY\nOUT?2112?22KREF+B1?23SVWZ+Why? EREF+X"
    text += "?31DE02?3\n2Ada L?33ee?34902"
    [payment] = only(files, f"250304C1,NTRFKREF+//BANK1\n:86:{text}").transactions
    references = payment.references
    assert (references.end_to_end, references.block) == ("PAYOUT12", "B1")
    assert (references.customer, references.bank) == (None, "BANK1")
    assert (payment.counterparty, payment.return_reason) == (Party("Ada Lee", "DE02"), "AC04")
    assert "Why?" in payment.text


def test_code_words_give_references_parties_and_charges(files):
    text = "/EREF/E/1//CNTP/NL02/BIC1/Ada///RE\nMI/USTD//Rent/"
    entry = only(files, f"250304D1526,NTRFEREF\n/OCMT/EUR1500,//CHGS/EUR26,/\n:86:{text}")
    [payment] = entry.transactions
    assert (payment.references.end_to_end, payment.counterparty) == ("E/1", Party("Ada", "NL02"))
    assert (payment.amount, payment.charges) == (-150000, (Charge(2600, "EUR", True),))


def test_text_that_looks_like_a_tag_or_an_end_stays_text(files):
    entry = only(files, "250304C0,NTRF\n:86:At 14\n:20:05\n-\n:86:sharp")
    assert entry.transactions[0].text == "At 14 :20:05 - sharp"


@pytest.mark.parametrize(
    ("written", "bank", "account"),
    [
        ("NL91 ABNA 0417 1643 00EUR", None, "NL91ABNA0417164300"),
        ("1234.56.789 EUR", None, "123456789"),
        ("BYLADEM1/202051/EUR", "BYLADEM1", "202051"),
    ],
)
def test_an_account_is_told_from_its_bank_and_currency(files, written, bank, account):
    head, _ = files.items(mt940("", account=written))
    assert (head.bank, head.account) == (bank, account)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda text: "{1:F01}{2:O940}{4:" + text + "-}{5:}",
        lambda text: f"\x01\nBANKNL2A\n940\n{text}-\x03",
        lambda text: text.replace("\n", "@@"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(":60F:", ":60M:").replace(":62F:", ":62M:"),
    ],
)
def test_what_surrounds_a_statement_is_passed_over(files, wrap):
    summary = files.summary(wrap(mt940_of(5, [1, -9]) * 2))
    assert (summary.entries, summary.net, summary.adds_up) == (4, {"EUR": -16}, True)


def test_an_intraday_report_has_no_balances_and_counts_nothing_that_is_only_expected(files):
    text = ":20:1\n:25:7\n:34F:EUR0,\n:13D:2503041200+0100\n:61:250304C1,NTRF\n:61:250304EC2,NTRF\n"
    head, *_, end = files.items(text)
    assert (head.kind, end.net, end.adds_up) == ("intraday", {"EUR": 100}, None)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (mt940(":61:250304C1.234,56NTRF\n"), 5, "is not an entry"),
        (mt940(":61:251304C1,NTRF\n"), 5, "is not a date"),
        (mt940("") + ":61:250304C1,NTRF\n", 6, "follows the closing balance"),
        (mt940(":61:250304C1,NTRF\n").replace(":60F:", ":65:"), 1, "no opening balance"),
        (mt940_of(0, [1]).replace(":62F:", ":64:") * 2, 8, "from line 1 has no closing balance"),
        (mt940("") + ":2", 6, "cut off"),
    ],
)
def test_damage_is_refused_with_its_line_and_cause(files, text, line, cause):
    found = files.refusal(text)
    assert found[0] == line
    assert cause in found[1]
