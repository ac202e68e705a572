"""What somebody on call has to find, and to be told, without the manual."""

# ruff: noqa: F811

import re
from html import unescape

from playwright.sync_api import expect

from api.console.refusals import MOST_IN_A_ROW
from api.console.request import PAGE_SIZE
from domain.operations.actions import REFUSALS_PER_HOUR
from projections import search
from tests.api.console.support import Person, dead_refund, dead_webhook, doubtful, text_of
from tests.api.console.test_browser import confirm, enter, page, pytestmark, tab  # noqa: F401
from tests.domain.test_text import FAMILY
from tests.finance.served import make_batch, payee, payout
from tests.reconciliation.support import charged_elsewhere
from tests.site import checked, eventually


def rows_behind(person, link):
    """The payments that a list links to, over all of its pages."""
    found = person.get(unescape(link).removeprefix("/console")).text
    rows = re.findall(r'class="whole strong" href="/console/payments/(\w+)"', found)
    older = re.search(r'rel="next" href="([^"]+)"', found)
    return rows + (rows_behind(person, older[1]) if older else [])


def short(object_id):
    return f"{object_id[:4]}…{object_id[-search.SHORT_ID_LENGTH :]}"


def test_a_payment_is_found_by_its_order_a_short_id_or_a_providers_id_in_either_case(site, root):
    shop = site.merchant(shard=1)
    payment = shop.charge(order_id="Ord-4711", reference="Rückgabe 9")
    refund = shop.refund(payment, 100)
    shop.wait_for(payment, amount_refunded=100)
    (charge,) = site.charges(payment)
    (given_back,) = site.sandbox.refunds("alpha", payment_id=payment["id"])
    ours = [short(payment["id"]), short(refund["id"]), payment["id"][-10:], payment["id"]]
    for name in ("Ord-4711", *ours, charge["id"], given_back["id"]):
        for spelling in (name.lower(), name.upper()):
            assert root.get("/search", q=spelling).url.path.endswith(payment["id"]), spelling
    assert root.get("/search", q="RÜCKGABE 9").url.path.endswith(payment["id"])
    assert "Nothing matches" in root.read("/search", q=f"cas_…{payment['id'][-10:]}")
    # The API's filter stays exact.
    assert shop.get("/v1/payments", order_id="ord-4711")["data"] == []
    assert len(shop.get("/v1/payments", order_id="Ord-4711")["data"]) == 1


def test_a_dispute_leads_to_its_payment(site, root):
    shop = site.merchant(shard=0)
    payment = shop.charge()
    site.sandbox.post(f"alpha/charges/{site.charges(payment)[0]['id']}/dispute")
    (dispute,) = eventually(lambda: shop.get("/v1/disputes")["data"])
    for name in (dispute["provider_reference"].upper(), short(dispute["id"])):
        assert root.get("/search", q=name).url.path.endswith(payment["id"])


def test_payouts_and_unmatched_lines_are_found_by_what_a_bank_or_provider_calls_them(site, root):
    shop, _ = payee(site, 5000, name="Corner Books", shard=1)
    paid = checked(payout(shop, 1234))
    batch = make_batch(site)
    found = root.read("/search", q=f"po{paid['id'][4:]}")
    assert f"PO{paid['id'][4:].upper()} , in payout batch {batch} Corner Books" in found
    assert "12.34 USD" in root.read("/search", q=short(paid["id"]))

    charged_elsewhere(site, "alpha", 777)
    sheet = site.sandbox.settle("alpha")
    root.upload("alpha", sheet.encode())
    case = root.get("/search", q=re.search(r"ch_\w+", sheet)[0].upper()).url.path
    assert case.startswith("/console/cases/cas_")
    assert root.get("/search", q=short(case.rpartition("/")[2])).url.path == case
    theirs = root.get("/search", q=re.search(r"po_\w+", sheet)[0].upper())
    assert "Provider payout" in text_of(theirs)
    assert "/console/reconciliation/files/fil_" in theirs.text


def test_each_figure_of_the_overview_leads_to_exactly_its_rows(site, root):
    shops = [site.merchant(shard=0), site.merchant(shard=1)]
    made = [shops[n % 2].charge(100, "CAD", via=("beta",))["id"] for n in range(PAGE_SIZE + 1)]
    declined = shops[0].pay(100, "CAD", via=("beta",), token="pm_card_chargeDeclined")
    shops[0].wait_for(declined, "failed")
    overview = root.get("", currency="CAD").text
    volume, rate = re.findall(r'class="figure"><a class="quiet" href="([^"]+)">(.*?)</a>', overview)
    assert "26.00" in volume[1]
    assert rows_behind(root, volume[0]) == made[::-1]
    answered = rows_behind(root, rate[0])
    assert f"of {len(answered)} authorizations" in rate[1]
    assert answered[0] == declined["id"]


def test_with_every_provider_off_a_banner_shows_and_the_backlog_lists_what_waits(site, root, page):
    shop = site.merchant(shard=1)
    captured = shop.charge(via=("beta",))
    try:
        for name in site.sandbox.providers:
            root.do(f"/providers/{name}/mode", mode="off", why=f"Stop {FAMILY}")
        shop.refund(captured, 100)
        waiting = shop.pay(via=("alpha", "beta"))
        enter(page, root, "viewer", "")
        expect(page.get_by_role("alert")).to_contain_text("Every provider is switched off")
        page.get_by_role("link", name=re.compile(r"Backlog \d")).click()
        for payment, providers in ((captured, "beta"), (waiting, "alpha or beta")):
            row = page.get_by_role("row").filter(has_text=short(payment["id"]))
            expect(row).to_contain_text(providers)

        def figure_is_its_rows():
            figure = re.search(r"Backlog (\d+)", root.read(""))[1]
            return int(figure) == len(rows_behind(root, "/backlog"))

        eventually(figure_is_its_rows)
        assert rows_behind(root, "/requests?kind=queued&provider=beta") == [captured["id"]]
    finally:
        for name in site.sandbox.providers:
            root.do(f"/providers/{name}/mode", mode="auto")
    assert "Every provider" not in root.read("")
    shop.wait_for(captured, amount_refunded=100), shop.wait_for(waiting, "captured")


def test_errors_and_time_outs_show_at_their_provider_and_on_a_dead_letter(site, root, page):
    shop = site.merchant(shard=1)
    payment = dead_refund(site, shop)
    # No webhook brings the first one's result, so it is listed. The second is counted either way.
    site.sandbox.delivery("alpha", drop=True)
    site.sandbox.fault("alpha", "hang", count=1, seconds=60)
    slow = shop.charge()
    site.sandbox.heal()
    site.sandbox.fault("gamma", "hang", count=1, seconds=60)
    shop.pay(via=("gamma",), capture="manual")
    eventually(lambda: root.read("/providers").count("No answer in time") == 2)
    dead_webhook(site)
    eventually(lambda: short(payment["id"]) in root.read("/queues/dead-letters"))
    assert slow["id"] in rows_behind(root, "/providers/alpha/errors?kind=timeouts")
    assert slow["id"] not in rows_behind(root, "/providers/alpha/errors")
    enter(page, root, "viewer", "/providers")
    expect(page.get_by_role("region", name="alpha")).to_contain_text("No answer in time")
    expect(page.get_by_role("region", name="beta")).to_contain_text("rate limit was reached")

    # Its age counts from when it stopped, and not from when the payment was made.
    site.sql(
        f"UPDATE {site.schema}_1_read.payments SET created_at = 1 WHERE id = %s", payment["id"]
    )
    page.goto("/console/queues/dead-letters")
    row = page.get_by_role("row").filter(has_text=short(payment["id"]))
    expect(page.get_by_text("Its content cannot be read")).to_be_visible()
    expect(row).to_contain_text("Last error at beta: Too many requests")
    expect(row.get_by_role("cell", name=re.compile(r"^\d+ (s|min)$"))).to_be_visible()
    listed = site.run("dead-letters", "list").stdout
    assert re.search(rf"{payment['id']}  stuck for \d+ (s|min) .* Too many requests", listed)
    assert re.search(r"whk_\d+_1  received \d+ (s|min) ago .* Its content cannot be read", listed)


def test_an_incident_may_be_about_refunds_alone_and_repeat_an_update(site, root, page):
    enter(page, root, "operator", "/incidents")
    page.get_by_role("button", name="Open an incident").click()
    page.get_by_label("Title").fill("Slow refunds")
    page.get_by_label("Public note").fill(f"Looking {FAMILY}")
    page.get_by_label("What it affects").select_option("refunds")
    confirm(page, "Publish")
    page.get_by_role("button", name="Post an update").click()
    page.get_by_role("dialog").get_by_label("Public note").fill(f"Looking {FAMILY}")
    confirm(page, "Publish")
    expect(page.get_by_role("status")).to_contain_text("It repeats the last one.")
    expect(page.locator(".written")).to_have_text([f"Looking {FAMILY}"] * 2)
    expect(page.locator("time").first).to_contain_text("UTC")
    shop = site.merchant()

    def states():
        return [each["status"] for each in shop.get("/v1/status")["components"]]

    eventually(lambda: states() == ["operational", "delayed"])
    incident_id, words = page.url.rpartition("/")[2], {"note": f"Looking {FAMILY}", "why": "Again"}
    again = site.admin.post(f"/v1/incidents/{incident_id}/notes", words)
    assert (again.headers["Idempotent-Replayed"], len(again.json()["notes"])) == ("true", 2)
    told = site.run("incident", "note", incident_id, "--note", words["note"], "--why", "Again")
    assert "Nothing was added" in told.stderr
    meant = site.admin.post(f"/v1/incidents/{incident_id}/notes", words | {"repeat": True})
    assert len(meant.json()["notes"]) == 3
    root.do(f"/incidents/{incident_id}/close", note="Over.")


def test_a_fraud_review_takes_emoji(site, root):
    payment = doubtful(site.merchant())
    root.do(f"/reviews/{payment['id']}/approve", why=f"Known {FAMILY}")
    assert f"Known {FAMILY}" in root.read(f"/payments/{payment['id']}")


def test_activity_names_a_keys_merchant_and_shows_what_was_refused(site, root, page):
    shop, viewer = site.merchant("Corner Bakery", shard=1), root.colleague("viewer")
    (key,) = site.admin.get("/v1/keys", merchant_id=shop.id)["data"]
    assert viewer.post(f"/keys/{key['id']}/revoke").status_code == 403
    assert Person(site.server.url).sign_in(viewer.name, "a wrong password").status_code == 403
    eventually(lambda: "Sign in" in root.read("/activity", subject=viewer.name, outcome="refused"))
    enter(page, root, "viewer", "/activity")
    page.get_by_role("link", name="Refused").click()
    row = page.get_by_role("row").filter(has_text="Revoke an API key")
    for part in (viewer.name, "Corner Bakery", "Their role does not allow it"):
        expect(row).to_contain_text(part)


def test_a_flood_of_refusals_adds_a_bounded_number_of_events(site, root):
    def recorded(person):
        query = "SELECT recorded_at / 3600000000 FROM events WHERE actor = %s AND topic = %s"
        return [hour for (hour,) in site.sql(query, f"operator:{person.name}", "action.begun.v1")]

    viewer = root.colleague("viewer")
    for _ in range(REFUSALS_PER_HOUR + 10):
        assert viewer.post("/providers/alpha/mode", mode="off").status_code == 403
    hours = recorded(viewer)
    # One more is the use of their sign-in link. The flood may have crossed into another hour.
    assert len(hours) == REFUSALS_PER_HOUR + 2 or len(set(hours)) == 2

    operator = root.colleague("operator")
    for _ in range(MOST_IN_A_ROW):
        assert operator.post("/providers/none/mode", mode="off").status_code == 404
    root.get("/activity")
    assert operator.post("/providers/none/mode", mode="off").status_code == 429


def test_a_wrong_address_or_method_is_a_page_with_a_way_back(site, root, page):
    for method, path, status in (("PUT", "/payments", 405), ("DELETE", "/nothing", 404)):
        answer = root.http.request(method, f"/console{path}")
        assert (answer.status_code, "Go to the overview" in answer.text) == (status, True)
    page.refusals = ["405"]
    enter(page, root, "operator", "/providers/alpha/mode")
    page.get_by_role("link", name="Go to the overview").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Overview")
