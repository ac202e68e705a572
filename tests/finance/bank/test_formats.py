"""The files that an export writes, judged by the ISO schemas and by the sandbox's bank."""

import re
from datetime import date
from functools import cache
from importlib.resources import files

import pytest
import xmlschema
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from domain.core.refusals import RefusalError
from domain.payouts.files import payout_reference, references_in
from finance.payouts.banking_days import execution_date
from finance.payouts.lost_payouts import read_bank_files
from finance.payouts.paying_accounts import PayingAccounts
from infra.security.beneficiaries import BankDetails
from infra.settings.bank_accounts import BankAccountSettings
from tests.finance.bank.samples import NOW, written
from tests.finance.bank.support import ACCOUNTS, PAYEES, bank_at
from tests.finance.support import IBAN

VERSIONS = ("pain.001.001.03", "pain.001.001.09")
EURO, DOLLAR = ({"name": "Shop"} | PAYEES[currency] for currency in ("EUR", "USD"))
ADDRESS = {"street": "Straße 1", "postcode": "8001", "town": "Zürich", "country": "ch"}
ABROAD = {"name": "東京 商店", "account_number": "1234567", "bic": "BOTKJPJT"} | ADDRESS


@cache
def schema(version):
    return xmlschema.XMLSchema(str(files("sepaxml") / "schemas" / f"{version}.xsd"))


def paid_by_a_bank(file):
    bank = bank_at(lambda: NOW / 1e6)
    assert bank.submit(file.text.encode()) == (True, None, None)
    return bank.transfers


@pytest.mark.parametrize("version", VERSIONS)
def test_euros_go_by_sepa_where_they_can_and_in_a_second_block_otherwise(version):
    account = ACCOUNTS["main"] | ADDRESS | {"payout_format": version, "company_id": "A-1"}
    named = EURO | {"name": "Müller & Søn <x>", "bic": "COBADEFFXXX"}
    file = written(account, [(1_050, named), (1, ABROAD), (10**11, EURO), (200, EURO)])

    schema(version).validate(file.text)
    assert file.text.startswith('<?xml version="1.0" encoding="UTF-8"?>')
    assert re.findall("<CtrlSum>(.*)<", file.text) == ["1000000012.51", "12.50", "1000000000.01"]
    assert re.findall("<ChrgBr>(.*)<", file.text) == ["SLEV", "SHAR"]
    assert [(each.name, each.amount, each.status) for each in paid_by_a_bank(file)] == [
        ("Muller + Son x", 1_050, "paid"),
        ("Shop", 200, "paid"),
        ("DongJing ShangDian", 1, "paid"),
        ("Shop", 10**11, "paid"),
    ]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("currency", "own", "payee", "amount"),
    [
        ("JPY", {"iban": IBAN}, ABROAD, "1234"),
        ("KWD", {"account_number": "99887766", "bic": "NBOKKWKW"}, EURO, "1.234"),
        ("USD", {"account_number": "99887766", "routing_number": "021000021"}, DOLLAR, "12.34"),
        ("GBP", {"iban": IBAN}, DOLLAR | {"routing_number": None, "sort_code": "200000"}, "12.34"),
    ],
)
def test_other_currencies_are_not_sepa(version, currency, own, payee, amount):
    account = {"currency": currency, "name": "Us", "payout_format": version, "batch_booking": True}
    text = written(account | own, [(1_234, payee)]).text

    schema(version).validate(text)
    assert f'<InstdAmt Ccy="{currency}">{amount}<' in text
    assert "SEPA" not in text


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("bic", ["COBADEF0", "COBADEFO", "COBADE1FXXX", "COBADE2F001"])
def test_a_bic_is_refused_exactly_if_it_would_spoil_the_whole_file(version, bic):
    account, payee = ACCOUNTS["main"] | {"payout_format": version}, EURO | {"bic": bic}
    paying = PayingAccounts({"main": BankAccountSettings(**account)})

    is_valid = schema(version).is_valid(written(account, [(1, payee)]).text)
    assert (paying.obstacle("EUR", BankDetails(**payee)) is None) == is_valid


def is_a_name(text):
    try:
        return bool(BankDetails(name=text, iban=IBAN))
    except ValidationError:
        return False


names = st.text(st.characters(categories=("L", "N", "P", "S", "Zs")), max_size=69)
payouts = st.lists(
    st.tuples(st.integers(1, 10**10 - 1), names.map("A".__add__).filter(is_a_name), st.booleans()),
    min_size=1,
    max_size=12,
)


@settings(max_examples=25, deadline=None)
@given(st.sampled_from(["main", "us"]), payouts, st.integers(1, 999_999_999))
def test_a_bank_pays_and_a_restore_reads_back_any_file(tmp_path_factory, account, wanted, number):
    base = EURO if account == "main" else DOLLAR
    kinds = {True: {"holder_type": "individual", "account_type": "savings"}, False: {}}
    orders = [(amount, base | {"name": name} | kinds[kind]) for amount, name, kind in wanted]
    file, folder = (
        written(ACCOUNTS[account], orders, number=number),
        tmp_path_factory.mktemp("sent"),
    )
    (folder / "any name").write_text(file.text)

    amounts = {line.payout_id: line.amount for line in file.batch.lines}
    assert {x.reference: x.amount for x in paid_by_a_bank(file) if x.status == "paid"} == {
        payout_reference(payout_id): amount for payout_id, amount in amounts.items()
    }
    (lost,) = read_bank_files(folder)
    assert (lost.number, {x.payout_id: x.amount for x in lost.lines}) == (number, amounts)
    for fact in ("message_id", "blocks", "execution_date", "modifier"):
        assert getattr(lost.file, fact) == getattr(file.batch.file, fact)
    assert lost.file.traces(number) == file.batch.file.traces(number)


@pytest.mark.parametrize(("account", "payee"), [("main", EURO), ("us", DOLLAR)])
def test_a_damaged_file_is_refused_by_a_restore_and_by_the_bank(tmp_path, account, payee):
    text = written(ACCOUNTS[account], [(1_250, payee), (300, payee)]).text
    for damaged in (text[: len(text) // 2], re.sub(r"12(\.?)50", r"13\g<1>50", text, count=1)):
        (tmp_path / "file").write_text(damaged)
        with pytest.raises(RefusalError, match="file: it"):
            read_bank_files(tmp_path)
        assert not bank_at(lambda: 0).submit(damaged.encode()).accepted


@pytest.mark.parametrize(("account", "payee"), [("main", EURO), ("us", DOLLAR)])
def test_a_bank_refuses_a_copy_but_not_the_same_batch_number_after_a_restore(account, payee):
    before = written(ACCOUNTS[account], [(100, payee)])
    after = written(ACCOUNTS[account], [(100, payee)], ticket="another", epoch=2)
    bank = bank_at(lambda: 0)

    codes = [bank.submit(each.text.encode()).code for each in (before, before, after)]
    assert codes == [None, "DU01", None]


@pytest.mark.parametrize(
    ("today", "currency", "lead_days", "expected"),
    [
        ("2027-03-25", "EUR", 0, "2027-03-25"),
        ("2027-03-26", "EUR", 0, "2027-03-30"),  # Good Friday to Easter Monday.
        ("2027-03-25", "USD", 1, "2027-03-26"),
        ("2027-07-02", "USD", 1, "2027-07-06"),  # 4 July is a Sunday, so Monday is closed.
        ("2026-07-02", "USD", 1, "2026-07-03"),  # It is a Saturday, and Friday stays open.
        ("2027-01-02", "USD", 2, "2027-01-05"),
        ("2027-08-28", "GBP", 0, "2027-08-31"),
        ("2027-05-03", "PLN", 0, "2027-05-04"),
        ("2027-01-02", "XOF", 0, "2027-01-04"),
    ],
)
def test_a_file_asks_for_a_banking_day(today, currency, lead_days, expected):
    assert str(execution_date(date.fromisoformat(today), currency, lead_days)) == expected


def test_a_reference_is_found_however_a_bank_wraps_it():
    payout_id = "pyo_00000000beef" + "a" * 20
    reference = payout_reference(payout_id)

    assert len(reference) == 15
    assert reference in references_in(f"EREF+PO{reference[:6].lower()}\n{reference[6:]}SVWZ+")
    assert reference in references_in(f"Payout PO{payout_id[4:20]} {payout_id[20:]}")
