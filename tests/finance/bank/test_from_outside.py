"""Sellers are paid through the sandbox's bank, and the money is judged by that bank's books."""

import httpx
import pytest

from tests.api.console.support import from_command_line
from tests.devtools.sandbox.process import SandboxProcess
from tests.finance.bank.support import ACCOUNTS, OUR_IBAN, PAYEES
from tests.finance.served import ANN, make_batch
from tests.reconciliation.support import upload
from tests.site import Site, checked, eventually

NUMBERS = {"EUR": OUR_IBAN, "USD": ACCOUNTS["us"]["account_number"]}
FLOAT = 1_000
"""The platform's own money, which covers the providers' fees."""


@pytest.fixture(scope="module")
def shared_site(postgres, tmp_path_factory):
    with (
        SandboxProcess() as sandbox,
        Site(tmp_path_factory.mktemp("bank"), sandbox, postgres) as site,
    ):
        with site.edit() as settings:
            settings["bank_accounts"] = ACCOUNTS
        for account in ACCOUNTS.values():
            currency, routing = account["currency"], account.get("routing_number")
            opening = {"currency": currency, "balance": FLOAT, "routing_number": routing}
            sandbox.post("bank/accounts", number=NUMBERS[currency], **opening)
        site.serve()
        yield site
        assert site.server.errors() == []


def seller(site, currency):
    """It has sold for 50.00, which the provider has paid into the bank."""
    shop = site.merchant()
    body = ANN | {"account": {"name": "Zoë's Records"} | PAYEES[currency]}
    checked(site.admin.http.put(f"/v1/merchants/{shop.id}/beneficiaries/{currency}", json=body))
    shop.charge(5_000, currency)
    upload(site, "alpha", site.sandbox.settle("alpha", "balance_history"))
    return shop


def ask_for(shop, amount, currency):
    return checked(shop.post("/v1/payouts", {"amount": amount, "currency": currency}))["id"]


def send(site, content):
    url = f"{site.sandbox.url}/control/bank/files"
    return checked(httpx.post(url, content=content, trust_env=False, verify=False))


def take_in(site, currency, statement_format, status=0):
    """Imports all that the bank has to say."""
    documents = site.sandbox.post("bank/answers")["data"]
    route = f"bank/accounts/{NUMBERS[currency]}/statement"
    documents.append(site.sandbox.post(route, format=statement_format))
    for each in documents:
        (site.root / each["name"]).write_text(each["text"])
    return site.json("bank", "import", *(site.root / x["name"] for x in documents), status=status)


def at_the_bank(site, currency):
    accounts, transfers = (site.sandbox.get(f"bank/{x}")["data"] for x in ("accounts", "transfers"))
    (balance,) = (each["balance"] for each in accounts if each["currency"] == currency)
    return balance, [(x["amount"], x["status"]) for x in transfers if x["currency"] == currency]


def test_a_seller_is_paid_once_by_sepa_though_the_file_is_sent_twice(site, tmp_path):
    shop = seller(site, "EUR")
    payout = ask_for(shop, 4_000, "EUR")
    site.sandbox.post("bank/behavior", booking="block")

    site.run("payouts", "export", "--out", tmp_path)
    (file,) = tmp_path.glob("*.xml")
    assert [send(site, file.read_bytes())["code"] for _ in range(2)] == [None, "DU01"]
    (case,) = take_in(site, "EUR", "camt.053", status=1)["cases"]

    assert at_the_bank(site, "EUR") == (FLOAT + 5_000 - 120 - 4_000, [(4_000, "paid")])
    assert shop.get(f"/v1/payouts/{payout}")["stage"] == "paid"
    assert shop.balance("EUR") == (0, 1_000, 0)
    assert case["kind"] == "payout_file_duplicate"
    site.run("cases", "dismiss", case["id"], "--by", "Ann", "--why", "The first copy was paid.")


def test_an_ach_return_comes_back_once_and_a_notice_of_change_waits_for_a_person(site):
    shop, admin = seller(site, "USD"), from_command_line(site, "admin")
    payee, page = f"bank/payees/{PAYEES['USD']['account_number']}", f"/merchants/{shop.id}"
    site.sandbox.post("bank/behavior", booking="single")

    def pay():
        number = make_batch(site)
        if site.admin.get(f"/v1/payout-batches/{number}")["stage"] == "awaiting_approval":
            checked(site.second_admin().post(f"/v1/payout-batches/{number}/approve", {"by": "Bob"}))
        download = site.admin.post(f"/v1/payout-batches/{number}/export", ANN)
        assert download.headers["content-disposition"].endswith('.ach"')
        assert send(site, download.content)["accepted"]
        return number

    site.sandbox.post(payee, action="return", code="R03")
    ask_for(shop, 3_000, "USD")
    number = pay()
    take_in(site, "USD", "bai2")
    assert shop.balance() == (0, 5_000, 0)
    assert at_the_bank(site, "USD") == (FLOAT + 5_000 - 120, [(3_000, "returned")])
    assert "Paid from us Format NACHA" in admin.read(f"/payouts/batch-{number}")
    (line,) = site.admin.get(f"/v1/payout-batches/{number}")["lines"]
    assert line["reference"] in admin.read("/search", q=line["reference"].lower())

    held = ask_for(shop, 2_000, "USD")
    assert shop.get(f"/v1/payouts/{held}")["held_for"] == "bank_details_flagged"
    assert "was returned (R03)" in site.run("beneficiary", "show", shop.id).stdout
    eventually(lambda: "counterfoil_flagged_payouts 1.0" in site.admin.http.get("/metrics").text)
    eventually(lambda: "Flagged bank details hold up 1 payout." in admin.read(""))
    checked(site.admin.post(f"/v1{page}/beneficiaries/USD/confirm", ANN))
    eventually(lambda: "counterfoil_flagged_payouts 0.0" in site.admin.http.get("/metrics").text)
    site.sandbox.post(payee, action="change", corrected="99990001")
    pay()
    (case,) = take_in(site, "USD", "mt940", status=1)["cases"]

    assert "Dismiss" in admin.read(f"/cases/{case['id']}")
    assert "for an account ending 0001" in admin.read(page)
    admin.do(f"{page}/bank-details/accept-change", currency="USD")
    assert site.admin.get(f"/v1/cases/{case['id']}")["status"] == "closed"
    ask_for(shop, 1_000, "USD")
    pay()
    assert site.sandbox.get("bank/transfers")["data"][-1]["account"] == "99990001"
    assert site.json("audit", "verify")["ok"]
