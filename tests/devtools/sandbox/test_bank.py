"""The sandbox's bank, without a socket."""

import json

import pytest

from devtools.sandbox.bank.core import Bank, Behavior, Trouble
from devtools.sandbox.bank.routes import control_bank
from devtools.sandbox.wire import Request
from domain.bank.statements import Entry
from reconciliation.readers.bank.files import read_bank_file
from reconciliation.readers.bank.summary import inspect_bank_file
from tests.devtools.sandbox.bench import Bench
from tests.finance.bank.samples import written
from tests.finance.bank.support import ACCOUNTS, OUR_IBAN
from tests.finance.support import IBAN, OTHER_IBAN

FILE = written(
    ACCOUNTS["main"],
    [(300, {"name": "Shop", "iban": IBAN}), (200, {"name": "Gone", "iban": OTHER_IBAN})],
).text


def opened(provider="alpha", balance=1_000):
    bench = Bench(provider)
    bank = Bank(bench.world, [bench.provider.backend.books])
    return bench, bank, bank.open_account(OUR_IBAN, "EUR", balance)


@pytest.mark.parametrize(("provider", "net"), [("alpha", 968), ("gamma", 963)])
def test_a_providers_payout_is_credited_after_the_delay(provider, net):
    bench, bank, account = opened(provider, 0)
    bank.behavior = Behavior(delay_seconds=60)
    bench.pay(amount=1_000)
    bench.wait(10)
    bench.control("POST", "settle")

    for seconds, balance in ((59, 0), (1, net)):
        bench.wait(seconds)
        bank.catch_up()
        assert account.balance == balance


@pytest.mark.parametrize("format", ["camt.053", "mt940", "bai2"])
@pytest.mark.parametrize(
    ("booking", "debits"),
    [("single", [-305, -205]), ("block", [-505]), ("itemized_block", [-505])],
)
def test_a_statement_shows_debits_charges_and_returns(tmp_path, format, booking, debits):
    _, bank, account = opened()
    bank.behavior = Behavior(booking=booking, charge=5)
    bank.troubles[OTHER_IBAN] = Trouble(action="return")
    bank.submit(FILE.encode())
    bank.post(OUR_IBAN, -7, "fee", "Account fee, March")
    (path := tmp_path / "statement").write_text(bank.statement(OUR_IBAN, format).text)

    amounts = [each.amount for each in read_bank_file(path) if isinstance(each, Entry)]
    assert amounts == [*debits, 200, -7]
    assert account.balance == 1_000 + sum(amounts)
    assert inspect_bank_file(path).adds_up


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ('"1.0"', "'1.0'", "FF01"),
        ("Shop", "Shöp", "RR10"),
        ("Shop", "S" * 71, "CH15"),
        ("<NbOfTxs>2", "<NbOfTxs>3", "AM18"),
        (">3.00<", ">3.01<", "AM10"),
        (">3.00<", ">3.001<", "AM12"),
    ],
)
def test_a_faulty_file_is_refused_whole(old, new, code):
    _, bank, account = opened()

    assert bank.submit(FILE.replace(old, new).encode()).code == code
    assert (account.balance, bank.transfers) == (1_000, [])


def test_a_block_that_the_balance_does_not_cover_is_rejected():
    _, bank, account = opened(balance=499)
    bank.submit(FILE.encode())

    assert [(each.status, each.reason) for each in bank.transfers] == [("rejected", "AM04")] * 2
    assert account.balance == 499


def test_it_can_repeat_an_answer_and_overlap_its_statements():
    _, bank, _ = opened()
    bank.behavior = Behavior(repeat_rate=1)
    bank.submit(FILE.encode())

    first, second = bank.take_answers()
    assert first.text == second.text
    assert [bank.statement(OUR_IBAN).text.count("<Ntry>") for _ in range(3)] == [2, 2, 0]


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("accounts", {"number": "1234", "currency": "XYZ"}, 400),
        ("accounts/9999/statement", {}, 409),
        ("behavior", {"booking": "weekly"}, 400),
        ("transfers/none/return", {}, 409),
        ("nothing", {}, 404),
    ],
)
def test_a_wrong_control_request_says_why(route, body, status):
    request = Request("POST", f"/control/bank/{route}", body=json.dumps(body).encode())
    response = control_bank(opened()[1], request)

    assert (response.status, list(json.loads(response.body))) == (status, ["error"])
