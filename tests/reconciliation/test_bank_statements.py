"""Statements by command, by upload, in the console and through the watched folder."""

import os

import pytest

from tests.api.console.support import from_command_line, text_of
from tests.devtools.sandbox.process import SandboxProcess
from tests.finance.bank.statements import SAVINGS_IBAN, SETTINGS, Entry, camt, counts
from tests.reconciliation.support import Sheet, totals, upload
from tests.site import Site, checked, eventually

UNMATCHED = "unmatched_bank_entry"
THIRD_IBAN = "DE89370400440532013000"


@pytest.fixture(scope="module")
def shared_site(postgres, tmp_path_factory):
    """Each test has a bank account of its own."""
    third = {"currency": "EUR", "name": "Example Platform GmbH", "iban": THIRD_IBAN}
    with (
        SandboxProcess() as sandbox,
        Site(tmp_path_factory.mktemp("site"), sandbox, postgres) as site,
    ):
        with site.edit() as settings:
            settings.update(
                SETTINGS | {"bank_accounts": SETTINGS["bank_accounts"] | {"third": third}}
            )
            settings.setdefault("reconciliation", {})["watch_seconds"] = 0.1
        site.serve()
        yield site


def send(site, content, **query):
    return site.admin.http.post("/v1/bank_files", params=query, content=content)


def test_a_credit_that_came_first_is_matched_by_its_settlement_file_and_can_be_reversed(
    site, shop, today
):
    shop.charge(5_000, "EUR", via=("gamma",))
    report = site.sandbox.settle("gamma")
    (payout,) = (row for row in Sheet(report).rows if row["Type"] == "MerchantPayout")
    amount = int(payout["Net Debit (NC)"].replace(".", ""))
    path = site.root / "statement.xml"
    path.write_text(camt(str(today), 0, Entry(amount, payout["Modification Reference"][:30])))
    assert counts(site.json("bank", "import", path, status=1)) == (1, 0, 0, UNMATCHED)

    upload(site, "gamma", report)
    outcome = checked(send(site, path.read_bytes()))
    assert counts(outcome) == (1, 0, 1)
    assert totals(site, "bank:main") == {"EUR": amount}

    assert site.json("bank", "reverse", path, "--why", "A test")["lines_reversed"] == 1
    assert counts(checked(send(site, path.read_bytes(), dry_run=True))) == (1, 1, 0)


def test_a_case_is_matched_to_its_suggestion_in_the_console_and_over_http(site, today):
    postings = [
        {"account": account, "currency": "EUR", "amount": amount}
        for account, amount in (("adjustments", 250), ("bank:savings", -250))
    ]
    body = {"description": "A wire fee", "postings": postings}
    entries = [checked(site.admin.post("/v1/journal_entries", body))["id"] for _ in range(2)]
    debit = Entry(-250, "&lt;b&gt;Wire", party="Erika Mustermann")
    person = from_command_line(site, "finance")
    page = person.upload("bank", camt(str(today), 900, debit, debit, iban=SAVINGS_IBAN), "day.xml")
    assert "Unmatched bank entry" in text_of(page)
    assert "savings" in person.read("/reconciliation")
    cases = site.admin.everything("/v1/cases", status="open", kind=UNMATCHED)
    one, other = (case["id"] for case in cases if case["amount"] == -250)

    shown = person.get(f"/cases/{one}")
    assert "Erika Mustermann" in shown.text and "<b>Wire" not in shown.text
    person.do(f"/cases/{one}/match-entry", items=entries[0])
    (suggestion,) = site.admin.get(f"/v1/cases/{other}")["suggestions"]
    choice = {"by": "Ada", "why": "The second fee"}
    taken = site.admin.post(f"/v1/cases/{other}/match", choice | {"items": entries[:1]})
    assert taken.status_code == 422
    matched = site.admin.post(f"/v1/cases/{other}/match", choice | {"items": [suggestion["item"]]})
    assert checked(matched)["ending"]["resolution"] == "rematched"
    assert totals(site, "bank:savings") == {"EUR": 400}

    person.do("/cases/unmatch-entry", item=entries[0])
    undone = checked(site.admin.post("/v1/bank_entries/unmatch", choice | {"item": other}))
    assert undone["case_id"] == other
    assert totals(site, "bank:savings") == {"EUR": -100}
    assert "Mustermann" not in site.server.log.read_text()


def test_the_watched_folder_takes_our_statement_and_refuses_anothers(site, today):
    folder, fee = site.folder / "settlement" / "bank", Entry(-100, "Account fee")
    strangers = camt(str(today), 500, fee, iban="GB82WEST12345698765432")
    for name, text in (
        ("a.xml", strangers),
        ("b.xml", camt(str(today), 500, fee, iban=THIRD_IBAN)),
    ):
        (folder / name).write_text(text)
        os.utime(folder / name, (0, 0))
    eventually((folder / "imported" / "b.xml").exists)
    assert "[bank_accounts]" in (folder / "refused" / "a.xml.why.txt").read_text()
    assert totals(site, "bank:third") == {"EUR": 400}
    refused = send(site, strangers, name="theirs.xml")
    assert (refused.status_code, refused.json()["code"]) == (422, "unreadable_file")
