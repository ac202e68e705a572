import pytest
import tomlkit

from infra.settings.bank_accounts import account_called, paying_account, receiving_account
from infra.settings.base import SettingsError
from infra.settings.installation import Installation, parse_settings
from operations.doctor.bank_accounts import check_accounts
from tests.finance.bank.support import ACCOUNTS, OUR_IBAN
from tests.finance.support import IBAN

MAIN, US = ACCOUNTS["main"], ACCOUNTS["us"]
SECOND = MAIN | {"iban": IBAN}


def parsed(**accounts):
    document = {"installation": "x", "secret": {"env": "X"}, "bank_accounts": accounts}
    return parse_settings(tomlkit.dumps(document), "counterfoil.toml")


@pytest.mark.parametrize(
    ("accounts", "why"),
    [
        ({"a": MAIN | {"iban": OUR_IBAN[:-1] + "2"}}, "a.iban.*check digits"),
        ({"a": MAIN | {"payout_format": "nacha"}}, "nacha pays only USD"),
        ({"a": MAIN | {"payout_format": "nacha", "currency": "USD"}}, "needs a routing_number"),
        ({"a": {"currency": "EUR", "name": "Us"}}, "give an iban or an account_number"),
        ({"a": MAIN | {"bic": "BYLADE01"}}, "03 allows no bic"),
        ({"a": MAIN | {"town": "Berlin"}}, "both its town and its country"),
        ({"a": MAIN | {"opening_balance": 5}}, "needs the cut_over"),
        ({"a": MAIN, "b": MAIN}, f"2 accounts are {OUR_IBAN} in EUR"),
        ({"a": MAIN | {"pays_out": True}, "b": SECOND | {"pays_out": True}}, "pays_out = true"),
        ({"A b": MAIN}, "is not a name"),
    ],
)
def test_an_account_that_could_not_work_is_refused_with_the_cause(accounts, why):
    with pytest.raises(SettingsError, match=why):
        parsed(**accounts)


def test_each_currency_has_one_account_that_pays_and_one_for_each_provider():
    collecting = {"currency": "EUR", "name": "Us", "iban": IBAN, "providers": ["gamma"]}
    accounts = parsed(main=MAIN, collecting=collecting, us=US | {"pays_out": False}).bank_accounts

    assert [paying_account(accounts, each) for each in ("EUR", "USD", "GBP")] == [
        "main",
        None,
        None,
    ]
    assert receiving_account(accounts, "EUR", "gamma") == "collecting"
    assert accounts["collecting"].format == "pain.001.001.09"


@pytest.mark.parametrize(
    ("identifier", "name"),
    [
        ("DE02 1203 0000 0000 2020 51", "main"),
        (f"{OUR_IBAN} EUR", "main"),
        ("12030000/202051", "main"),
        (f"BYLADEM1001/{OUR_IBAN}", "main"),
        ("000123456789", "us"),
        ("021000021/123456789", "us"),
        ("12030001/202051", None),
        ("23456789", None),
        ("", None),
    ],
)
def test_an_account_is_known_however_a_statement_writes_it(identifier, name):
    assert account_called(parsed(**ACCOUNTS).bank_accounts, identifier, None) == name


async def test_the_doctor_says_what_was_left_to_chance(tmp_path):
    settings = parsed(main=MAIN, second=SECOND | {"providers": ["alhpa"]}, us=US)

    found = [each async for each in check_accounts(Installation(tmp_path, settings))]

    troubles = [(each.status, each.check) for each in found if each.status != "ok"]
    assert troubles == [("warning", "main"), ("fault", "second"), ("warning", "us")]
