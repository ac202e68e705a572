"""A dialog shows what its action will book, and the next page says what happened. In Chromium."""

from datetime import timedelta

import pytest
from playwright.sync_api import expect

from tests.api.console.support import WHY, doubtful, give_bank_details, settlement, unknown
from tests.api.console.test_browser import confirm, enter, page, pytestmark, tab  # noqa: F401
from tests.finance.served import payout
from tests.reconciliation.support import Sheet, charged_elsewhere, totals, upload
from tests.site import checked, eventually

# The fixtures are imported, and then named as arguments.
# ruff: noqa: F811


def opened(page, button):
    page.get_by_role("button", name=button, exact=True).click()
    dialog = page.get_by_role("dialog")
    return dialog, dialog.get_by_role("status")


def says(locator, *texts):
    for text in texts:
        expect(locator).to_contain_text(text)


def row_for(sheet, gross):
    return next(row for row in sheet.rows if row["gross"] == gross)


def stray_case(site, amount):
    """The case of a charge that names no payment of ours."""
    charged_elsewhere(site, "alpha", amount)
    cases = upload(site, "alpha", site.sandbox.settle("alpha"))["cases"]
    return next(case for case in cases if f"{amount / 100:.2f} USD" in case["summary"])


def test_matching_a_line_of_another_amount_says_that_it_opens_a_case_and_leads_there(
    site, root, page
):
    case = stray_case(site, 4_500)
    site.merchant().charge(3_300, reference="order-33")
    enter(page, root, "finance", f"/cases/{case['id']}")
    expect(page.get_by_role("button", name="Recreate")).to_have_count(0)
    dialog, preview = opened(page, "Match")
    says(preview, "Give the payment's id")
    expect(dialog.get_by_role("button", name="Match")).to_be_disabled()
    dialog.locator("[name=payment]").fill("order-33")
    says(preview, "differ by 12.00 USD", "A new case opens, “Amount mismatch”", "Not needed")
    confirm(page, "Match")
    expect(page.get_by_role("heading", level=1)).to_have_text("Amount mismatch Open")
    says(page.locator(".notice"), "A new case opens")

    new_id = page.url.rpartition("/")[2]
    assert f"cases show {new_id}" in site.run("cases", "show", case["id"]).stdout
    assert f'href="/console/cases/{new_id}"' in root.get(f"/cases/{case['id']}").text
    says(opened(page, "Write off")[1], "Write-offs: gain of 12.00 USD", "available up 33.00 USD")
    # The payment's own line must not turn up in another test's file.
    site.sandbox.settle("alpha")


def test_an_adjustment_follows_the_form_and_can_name_another_system(site, root, page):
    case = stray_case(site, 25_000)
    enter(page, root, "finance", f"/cases/{case['id']}")
    dialog, preview = opened(page, "Adjust")
    says(dialog, "Unrecognized settlement line", case["id"][-10:])
    dialog.locator("[name=account]").select_option(label="Adjustments")
    says(preview, f"A gain of {case['amount'] / 100:.2f} USD", "Needed, as it is above")
    dialog.locator("[name=account]").select_option(label="Due to another system")
    expect(dialog.get_by_role("button", name="Ask for approval")).to_be_disabled()
    dialog.get_by_label("The other system").fill("Old shop")
    says(preview, "Due to old_shop", "Neither a gain nor a loss")
    confirm(page, "Ask for approval")
    says(page.locator(".banner"), "to Due to old_shop")
    assert totals(site, "other_system:old_shop") == {}
    checked(site.admin.post(f"/v1/cases/{case['id']}/approve", {"by": "Ada"}))
    assert totals(site, "other_system:old_shop") == {"USD": -case["amount"]}


def test_a_line_that_is_about_no_payment_cannot_be_matched(site, root):
    charged_elsewhere(site, "alpha", 700)
    sheet = Sheet(site.sandbox.settle("alpha"))
    row_for(sheet, "7.00")["reporting_category"] = "something_new"
    cases = upload(site, "alpha", sheet.text())["cases"]
    (case,) = (each for each in cases if "something_new" in each["summary"])
    shown = root.get(f"/cases/{case['id']}").text
    assert ("/match" in shown, "/adopt" in shown, "/adjust" in shown) == (False, False, True)


def test_a_review_shows_the_entry_that_the_providers_answer_will_book(site, root, page):
    shop = site.merchant("Corner Bookshop")
    payment = doubtful(shop)
    enter(page, root, "operator", f"/payments/{payment['id']}")
    dialog, preview = opened(page, "Approve")
    says(dialog, "Payment of Corner Bookshop")
    says(preview, "Capture, once beta confirms it", "Due from beta", "Pending up 64.00 USD")
    assert shop.balance() == (0, 0, 0)
    confirm(page, "Approve")
    says(page.locator(".notice"), "Approved.")
    eventually(lambda: shop.balance() == (6_400, 0, 0))


def test_an_outcome_is_previewed_as_typed(site, root, page):
    shop = site.merchant()
    payment = unknown(site, shop)
    root.do("/providers/gamma/mode", mode="off")
    path = f"/unknowns/{payment['attempts'][0]['id']}/settle"
    eventually(lambda: "html" in root.post(path, outcome="declined", preview="1").json())
    enter(page, root, "operator", f"/payments/{payment['id']}")
    dialog, preview = opened(page, "Record outcome")
    dialog.get_by_label("Declined").check()
    says(preview, "The sale is lost: the shopper's bank declined it", "None, so no gain or loss")
    dialog.get_by_label("Succeeded").check()
    dialog.locator("[name=provider_ref]").fill(site.charges(payment)[0]["id"])
    dialog.get_by_label("Amount captured").fill("11")
    says(preview, "More cannot be captured")
    dialog.get_by_label("Amount captured").fill("0")
    dialog.get_by_label("Evidence").fill(WHY)
    dialog.get_by_role("button", name="Record outcome").click()
    says(page.get_by_role("heading", level=1), "Authorized")
    root.do("/providers/gamma/mode", mode="auto")


def test_a_payout_batch_is_previewed_at_each_step_and_ends_as_paid(site, root, page, today):
    shop = site.merchant()
    give_bank_details(site, shop)
    shop.charge(20_000)
    root.upload("alpha", settlement(site))
    checked(payout(shop, 5_000))
    enter(page, root, "finance", "/payouts")
    dialog, preview = opened(page, "Make payout batches")
    says(preview, "50.00 USD in 1 payout", "Not needed")
    # A payout that arrives while the dialog is open is not batched unseen.
    checked(payout(shop, 10_000))
    page.refusals = ["409"]
    dialog.get_by_role("button", name="Make payout batches").click()
    says(dialog.get_by_role("alert"), "has changed, so nothing was done")
    says(preview, "150.00 USD in 2 payouts", "Needed before export")
    assert site.admin.get("/v1/payout-batches")["data"] == []
    confirm(page, "Make payout batches")
    says(page.locator(".notice"), "needs a second approver")
    site.run("payouts", "approve", "1", "--by", "Ada")
    page.goto("/console/payouts/batch-1")
    says(opened(page, "Export for the bank")[1], "pay 150.00 USD", "Approved by Ada")
    with page.expect_download():
        confirm(page, "Download")
    says(page.get_by_role("heading", level=1), "Exported, awaiting bank")

    dialog, preview = opened(page, "Record bank outcome")
    dialog.locator("[name=payout]").select_option("all")
    dialog.locator("[name=outcome]").select_option("failed")
    dialog.locator("[name=reason]").select_option("other")
    says(preview, "Available up 150.00 USD", "Needed, as it is above")
    dialog.locator("[name=outcome]").select_option("paid")
    dialog.get_by_label("Date on the bank statement").fill(str(today - timedelta(days=5)))
    says(preview, "Cash at bank", "requested after the bank's date", "Not needed")
    confirm(page, "Book")
    expect(page.get_by_role("heading", level=1)).to_have_text("150.00 USD Paid")
    says(page.locator(".notice"), "requested after the bank's date")
    assert "150.00 USD 2 Paid" in root.read("/payouts")
    assert shop.balance() == (0, 5_000, 0)


def test_a_closed_month_closes_its_days_and_late_lines_say_where_they_go(site, root, page, today):
    for case in site.admin.get("/v1/cases", status="open")["data"]:
        root.do(f"/cases/{case['id']}/note")
    last = today.replace(day=1) - timedelta(days=1)
    enter(page, root, "finance", f"/close?period={last:%Y-%m}")
    says(opened(page, "Close the month")[1], f"Every day up to {last} is closed")
    confirm(page, "Close the month")
    says(page.locator(".notice"), "are closed")
    day = last - timedelta(days=3)
    shown = root.read("/close", period=str(day))
    assert f"{day} Closed" in shown and f"with the close of {last:%Y-%m}" in shown

    charged_elsewhere(site, "alpha", 900)
    sheet = Sheet(site.sandbox.settle("alpha"))
    row = row_for(sheet, "9.00")
    row |= {name: f"{day} 12:00:00" for name in row if name.startswith(("created", "available"))}
    moved = f"{day} is in a closed period, so what is dated up to {last} is booked on "
    moved += f"{last + timedelta(days=1)}"
    page.goto("/console/reconciliation")
    dialog, preview = opened(page, "Upload a file")
    file = {"name": "late.csv", "mimeType": "text/csv", "buffer": sheet.text([row]).encode()}
    dialog.locator("input[type=file]").set_input_files(file)
    says(preview, "Cases to open: 1", "Unmatched items, alpha", moved)
    confirm(page, "Upload")
    says(page.locator(".banner"), moved)
    page.goto(
        f"/console/reconciliation/files/{site.admin.get('/v1/settlement_files')['data'][0]['id']}"
    )
    says(opened(page, "Reverse")[1], "Import reversal", "Not needed", moved)


@pytest.mark.parametrize(
    ("steps", "status"),
    [("refund", "Partly refunded"), ("dispute", "Disputed"), ("dispute lost", "Charged back")],
)
def test_a_payments_status_says_what_became_of_it(site, root, steps, status):
    shop = site.merchant()
    payment = shop.charge()
    if steps == "refund":
        shop.refund(payment, 400)
    else:
        dispute = site.sandbox.post(f"alpha/charges/{site.charges(payment)[0]['id']}/dispute")
        if steps.endswith("lost"):
            site.sandbox.post(f"alpha/disputes/{dispute['id']}", outcome="lost")
    eventually(lambda: f"10.00 USD {status}" in root.read(f"/payments/{payment['id']}"))
    assert f"10.00 USD {status}" in root.read("/payments", merchant=shop.id)
    assert shop.read(payment)["status"] == "captured"


def test_a_decline_code_is_shown_with_its_meaning(site, root):
    site.sandbox.fault("gamma", "decline", code="12", count=1)
    payment = site.merchant().pay(via=("gamma",))
    assert "Not enough funds, code 12" in root.read(f"/payments/{payment['id']}")
