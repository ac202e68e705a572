"""The console in Chromium. A breach of the content security policy is a console error."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.api.console.support import WHY, case_of, dead_refund, disputed, doubtful, settlement
from tests.site import eventually

CHROMIUM = shutil.which("chromium")
PASSWORD = "correct horse battery"
QUIET = "gpu software-rasterizer quic background-networking component-update sync"
# The first are pages that Chromium draws for its own window, at more cost than ours. The list
# takes the place of Playwright's, so the last repeat those of it that use the network.
UNWANTED = (
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,PreloadTopChromeWebUI,InitialWebUI,WebUIReloadButton,"
    "RenderDocument,PaintHolding,AimEnabled,HttpsUpgrades,LensOverlay,MediaRouter,OptimizationHints,"
    "NetworkTimeServiceQuerying,PreconnectToSearch,SkipListAccountsWithoutGaiaCookies"
)

pytestmark = pytest.mark.skipif(
    not CHROMIUM and os.environ.get("COUNTERFOIL_TEST_BROWSER") != "1", reason="needs chromium"
)


@pytest.fixture(scope="module")
def tab(shared_site):
    assert CHROMIUM, "COUNTERFOIL_TEST_BROWSER is set, and there is no chromium on PATH"
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        flags = [
            "--no-first-run",
            "--no-proxy-server",
            "--renderer-process-limit=1",
            "--in-process-gpu",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            f"--disable-features={UNWANTED}",
            *(f"--disable-{x}" for x in QUIET.split()),
        ]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        yield browser.new_page(base_url=shared_site.server.url)
        browser.close()


@pytest.fixture
def page(tab, site):
    """Signed out. Only a refusal that a test asks for may be logged, by its status."""
    faults = []
    listeners = {
        "console": lambda said: said.type == "error" and faults.append(said.text),
        "pageerror": faults.append,
        "request": lambda asked: site.server.url in asked.url or faults.append(asked.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.context.clear_cookies()
    tab.set_viewport_size({"width": 1366, "height": 768})
    tab.refusals = []
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert [re.sub(r".* status of (\d+).*", r"\1", str(each)) for each in faults] == tab.refusals


def enter(page, root, role, path):
    """With a session that was opened over plain HTTP, since every page costs CPU."""
    person = root.colleague(role)
    url = str(person.http.base_url.join("/console"))
    ((name, value),) = person.http.cookies.items()
    page.context.add_cookies([{"name": name, "value": value, "url": url}])
    page.goto(url + path)
    return person.name


def confirm(page, button, preview=None):
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Why").fill(WHY)
    if preview:
        expect(dialog.get_by_role("status")).to_contain_text(preview)
    dialog.get_by_role("button", name=button).dblclick()


def test_an_operator_signs_in_and_finds_a_payment_by_keyboard(site, root, page):
    name, link = root.invite("operator")
    page.goto(link)
    page.get_by_label("Choose a password").fill(PASSWORD)
    page.get_by_label("Confirm the password").fill(f"{PASSWORD}x")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The two new passwords differ.")
    page.get_by_label("Confirm the password").fill(PASSWORD)
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("status")).to_have_text("You have signed out.")
    page.goto("/console/payments?status=failed")
    page.get_by_label("Name").fill(name)
    page.get_by_label("Password").fill("not the password")
    page.keyboard.press("Enter")
    page.refusals = ["422", "403"]
    expect(page.get_by_role("alert")).to_have_text("The name or the password is wrong.")
    page.get_by_label("Password").fill(PASSWORD)
    page.keyboard.press("Enter")
    expect(page.get_by_text("None with this status")).to_be_visible()

    markup = "<img src=x onerror=alert(1)>"
    site.merchant(markup, shard=1).charge(12_500, "JPY", reference="order-7")
    page.keyboard.press("/")
    page.keyboard.type("order-7\n")
    expect(page.get_by_role("heading", level=1)).to_have_text("12,500 JPY Captured")
    expect(page.get_by_role("link", name=markup)).to_be_visible()


def test_an_operator_redrives_a_dead_refund_from_a_phone(site, root, page):
    shop = site.merchant(shard=1)
    payment = dead_refund(site, shop)
    page.set_viewport_size({"width": 390, "height": 800})
    enter(page, root, "operator", "/account")
    page.get_by_role("button", name="Menu").click()
    page.get_by_role("navigation", name="Console").get_by_role("link", name="Queues").click()
    page.get_by_role("button", name="Retry").click()
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    confirm(page, "Retry", preview="The refund of 4.00 USD at beta is sent again")
    expect(page.get_by_text("No dead letters")).to_be_visible()
    shop.wait_for(payment, amount_refunded=400)
    assert len(site.sandbox.refunds("beta", payment_id=payment["id"])) == 1


def test_an_operator_is_warned_of_a_dispute_and_answers_it_with_files(site, root, page):
    shop = site.merchant("Disputed Goods", shard=1)
    payment, _ = disputed(site, shop, "gamma", respond_in_seconds=7_200)
    enter(page, root, "operator", "")
    page.get_by_role("link", name="Go to Disputes").click()
    page.get_by_role("row").filter(has_text="Disputed Goods").get_by_role("link").click()
    expect(page.get_by_text("or it is lost")).to_be_visible()
    page.get_by_role("button", name="Submit evidence").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Defense reason").select_option(label="Compelling evidence")
    receipt = {"name": "receipt.pdf", "mimeType": "application/pdf", "buffer": b"%PDF-1.4 paid"}
    dialog.locator("[name='file:TIDorInvoice']:enabled").set_input_files(receipt)
    dialog.get_by_role("button", name="Submit evidence").click()
    page.refusals = ["422"]
    expect(dialog.get_by_role("alert")).to_contain_text("needs a file of type ProofOfDelivery")
    photo = {"name": "door.jpg", "mimeType": "image/jpeg", "buffer": b"\xff\xd8\xff door"}
    dialog.get_by_label("Proof of delivery").set_input_files(photo)
    dialog.get_by_role("button", name="Submit evidence").click()

    expect(page.get_by_role("link", name="door.jpg")).to_be_visible()

    def answered():
        rows = site.sandbox.get("gamma/disputes")["data"]
        return [x for x in rows if x["payment_id"] == payment["id"] and x["submissions"]]

    (theirs,) = eventually(answered)
    assert [each["type"] for each in theirs["files"]] == ["TIDorInvoice", "ProofOfDelivery"]


def test_finance_uploads_a_file_watches_it_run_and_resolves_its_case(site, root, page):
    shop = site.merchant(shard=1)
    payment = shop.charge(8_400)
    content = settlement(site, {payment["id"]: "10.00"})
    name = enter(page, root, "finance", "/reconciliation")
    page.get_by_role("button", name="Upload a file").click()
    file = {"name": "alpha.csv", "mimeType": "text/csv", "buffer": content}
    page.locator("input[type=file]").set_input_files(file)
    expect(page.get_by_role("dialog").get_by_role("status")).to_contain_text("Amount mismatch")
    # So the import cannot end before the page has been drawn, and only a refresh can tell of it.
    with site.connect() as connection, connection.transaction():
        connection.execute("LOCK settlement_files")
        confirm(page, "Upload")
        expect(page.get_by_role("progressbar", name="Progress")).to_be_visible()
    page.get_by_role("link", name="Amount mismatch").click()
    expect(page.locator("tr.differs")).to_have_text(re.compile(r"84\.00 USD\s+74\.00 USD .10\.00"))

    page.get_by_role("button", name="Write off").click()
    page.get_by_role("dialog").get_by_label("Why").fill("Card 4242 4242 4242 4242")
    page.get_by_role("dialog").get_by_role("button", name="Write off").click()
    page.refusals = ["422"]
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("card number")
    confirm(page, "Write off", preview="Write-offs: loss of 10.00 USD")
    expect(page.get_by_role("heading", level=1)).to_have_text("Amount mismatch Written off")
    assert case_of(site, payment)["ending"]["by"] == f"operator:{name}"
    assert shop.balance() == (0, 8_400, 0)


def test_a_viewer_is_offered_no_write_and_is_refused_an_admins_forms(site, root, page):
    shop = site.merchant()
    dead, short = dead_refund(site, shop), shop.charge()
    root.upload("alpha", settlement(site, {short["id"]: "1.00"}))
    paths = [f"/payments/{dead['id']}", f"/cases/{case_of(site, short)['id']}", "/reconciliation"]
    enter(page, root, "viewer", "/providers")
    forms = set()
    for path in ["/providers", *paths]:
        offered = re.findall(r'method="post" action="([^"]+)"', root.get(path).text)
        assert len(offered) > 1
        forms |= set(offered) - {"/console/sign-out"}
        if not page.url.endswith(path):
            page.goto(f"/console{path}")
        expect(page.locator("main form[method=post]")).to_have_count(0)

    send = """actions => Promise.all(actions.map(async action => {
        const body = new URLSearchParams(new FormData(document.querySelector(".me form")));
        body.set("why", "Trying");
        const answer = await fetch(action, {method: "POST", body});
        return (await answer.text()).includes("yours is viewer");
    }))"""
    assert page.evaluate(send, sorted(forms)) == [True] * len(forms)
    page.refusals = ["403"] * len(forms)
    assert "Trying" not in root.read("/activity")


def test_the_overview_refreshes_itself_and_can_be_dark(site, root, page):
    page.clock.install()
    enter(page, root, "viewer", "")
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.get_by_role("button", name="Switch between light and dark").click()
    assert page.evaluate(background) != light

    reviews = page.get_by_role("link", name="Fraud reviews").locator("b")
    before = int(reviews.inner_text())
    doubtful(site.merchant())
    page.clock.fast_forward(11_000)
    expect(reviews).to_have_text(str(before + 1))
