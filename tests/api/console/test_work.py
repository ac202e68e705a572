"""What the pages show and the actions do, over two shards."""

import csv
import io
import re
import socket
from datetime import timedelta
from html import unescape

import pytest

from api.console.dispatch import ROUTES
from api.console.request import PAGE_SIZE
from domain.core.ids import derive_id
from tests.api.console.support import (
    IBAN,
    WHY,
    case_of,
    dead_refund,
    dead_webhook,
    disputed,
    doubtful,
    first_admin,
    from_command_line,
    give_bank_details,
    hidden,
    prepare,
    secret_in,
    settlement,
    text_of,
    unknown,
)
from tests.finance.served import bank_charge
from tests.reconciliation.support import Sheet, charged_elsewhere, shift, work
from tests.site import checked, eventually

MARKUP = "<img src=x>\"'{{7*7}}"


def listed(page):
    return re.findall(r'class="whole strong" href="/console/payments/(\w+)"', page.text)


def crawl(person):
    """Follows links from the overview, two of each shape. Returns the pages by route."""
    seen, waiting, pages = {}, ["/console"], {}
    while waiting:
        link = waiting.pop()
        alike = seen.setdefault(re.sub(r"_[0-9a-f]{12,}|(?<==)[^&]*", "", link), set())
        if link in alike or len(alike) == 2:
            continue
        alike.add(link)
        page = person.get(link.removeprefix("/console"))
        route = next(r for r in ROUTES if r.method == "GET" and r.pattern.fullmatch(page.url.path))
        pages.setdefault(route.path, []).append(page)
        found = re.findall(
            r'<(?:a [^>]*href|form (?:class="search" )?action)="(/console[^"]*)"', page.text
        )
        waiting += map(unescape, found)
    return pages


def awaiting_approval(site, root, shop, amount):
    """Requests a payout and batches it. Returns the payout and its batch's number."""
    give_bank_details(site, shop)
    payout = checked(shop.post("/v1/payouts", {"amount": amount, "currency": "USD"}))
    root.do("/payouts/gather")
    return payout, site.admin.get("/v1/payout-batches")["data"][0]["number"]


def test_pages_say_what_they_are_for_and_then_add_up_shards_but_never_currencies(new_site):
    site = new_site
    prepare(site)
    site.serve()
    root = first_admin(site)
    pages = {path: text_of(found[0]) for path, found in crawl(root).items()}
    assert "No payments in this period" in pages["/console"]
    assert "POST /v1/merchants" in pages["/console/merchants"]
    assert "Run audit" in pages["/console/audit"]

    first, other = site.merchant(shard=0), site.merchant(shard=1)
    first.charge(120_000), other.charge(3_456), other.charge(5_000, "JPY")
    first.pay(token="pm_card_chargeDeclined")
    assert "Approved volume 1,234.56 USD" in root.read("")
    assert "Approval rate 75.0% of 4 authorizations" in root.read("", range="30d")
    assert "Approved volume 5,000 JPY" in root.read("", currency="JPY")
    assert "Approved payments 3 " in root.read("", currency="count")


def test_a_payment_is_found_by_any_of_its_names(site, root):
    first, other = site.merchant(shard=0), site.merchant(shard=1)
    payment, twin = (shop.charge(reference="order 7") for shop in (other, first))
    alone, refund = other.charge(reference="order 8"), other.refund(payment, 100)
    (charge,) = site.charges(payment)
    names = (payment["id"], payment["attempts"][0]["id"], refund["id"])
    for name in (*names, charge["id"], f" {charge['payment_intent']} "):
        assert root.get("/payments", q=name).url.path == f"/console/payments/{payment['id']}"
    assert root.get("/payments", q="order 8").url.path.endswith(alone["id"])
    assert listed(root.get("/payments", q="order 7")) == [twin["id"], payment["id"]]
    assert "Nothing matches" in root.read("/payments", q="order %")
    assert "4242" not in text_of(root.get("/payments", 422, q="4242424242424242"))


def test_the_list_of_payments_skips_and_repeats_none_over_books_and_shards(site, root):
    shops = [site.merchant(shard=number % 2) for number in range(3)]
    made = [shops[n * n % 5 % 3].pay(capture="manual")["id"] for n in range(PAGE_SIZE + 3)]
    page = root.get("/payments", status="authorized")
    older = root.http.get(unescape(re.search(r'rel="next" href="([^"]+)"', page.text)[1]))
    assert (listed(page) + listed(older))[: len(made)] == made[::-1]
    assert 'rel="next"' not in older.text
    own = [payment["id"] for payment in shops[1].everything("/v1/payments")]
    assert listed(root.get("/payments", merchant=shops[1].id)) == own


def test_a_payments_page_tells_its_whole_story_in_order(site, root, request):
    shop = site.merchant(shard=1, pricing={"percent": "2"})
    payment = shop.charge(12_000, via=("alpha", "beta"))
    # Starting it may move a shard's lease, and a payment made meanwhile would go to review.
    second = request.getfixturevalue("second")
    done = root.at(second).upload("alpha", settlement(site))
    assert "The file and the books agree" in root.at(site.servers[0]).read(done.url.path[8:])
    path = f"/payments/{payment['id']}"
    story = eventually(lambda: "alpha sent payment_intent" in (text := root.read(path)) and text)
    parts = (
        "120.00 USD was requested",
        "The fraud check let it through",
        "alpha Chosen: it ranks highest on approval rate, fee and speed",
        "The authorization at alpha was approved",
        "Due to merchant, pending 117.60 USD",
        "A line from alpha settled its capture",
        "Due to merchant 117.60 USD",
    )
    places = [story.index(part) for part in parts]
    assert places == sorted(places)


def test_a_bad_file_is_refused_by_name_and_line(site, root):
    shop = site.merchant()
    shop.charge()
    root.upload("alpha", settlement(site))
    shop.charge()
    good = settlement(site)
    damaged = text_of(root.upload("alpha", good.replace(b",10.00,", b",ten,"), "März.csv"))
    assert "Nothing of this file was booked. März.csv, line 2:" in damaged
    assert "counterfoil-upload" not in damaged
    assert "but the provider is Adyen" in text_of(root.upload("gamma", good))
    latin = root.upload("alpha", good.replace(b",charge,", b",charge\xe9,"))
    assert 'or set "Encoding" under More options' in text_of(latin)
    empty = root.post("/reconciliation/uploads", {"file": ("a.csv", b"")}, provider="alpha")
    assert "not empty" in text_of(empty)
    done = root.upload("alpha", good)
    assert "Matched 1 " in text_of(done)

    site.sql("UPDATE console_uploads SET stage = 'importing', touched_at = 1")
    assert "cut short" in root.read(done.url.path[8:])


def test_a_large_write_off_needs_another_account_and_the_remedy_that_it_saw(site, root):
    shop = site.merchant(shard=1)
    payment = shop.charge(52_000)
    root.upload("alpha", settlement(site, {payment["id"]: "150.00"}))
    path, other = f"/cases/{case_of(site, payment)['id']}", from_command_line(site, "finance")
    assert "Amount 520.00 USD 370.00 USD \N{MINUS SIGN}150.00 USD" in root.read(path)

    assert "until somebody else approves" in text_of(root.do(f"{path}/adjust", account="fx"))
    stale = hidden(other.get(path), "proposal")
    root.do(f"{path}/reject")
    root.do(f"{path}/write-off")
    seen = hidden(other.get(path), "proposal")
    assert root.post(f"{path}/approve", proposal=seen, by=other.name).status_code == 403
    assert other.post(f"{path}/approve", proposal=stale).status_code == 409
    assert shop.balance() == (52_000, 0, 0)
    other.do(f"{path}/approve", proposal=seen)
    ending = case_of(site, payment)["ending"]
    assert ending == {
        "resolution": "written_off",
        "by": "operator:root",
        "approved_by": f"operator:{other.name}",
        "why": WHY,
    }
    assert shop.balance() == (0, 52_000, 0)


def test_a_typed_name_never_passes_for_an_account(site, root):
    payment = site.merchant().charge(52_000)
    root.upload("alpha", settlement(site, {payment["id"]: "150.00"}))
    case = case_of(site, payment)
    path = f"/cases/{case['id']}"
    for step in ("write_off", "approve", "reject"):
        assert "only the console" in work(site, case, step, by=" operator:ada").text
    root.do(f"{path}/write-off")
    assert work(site, case, "approve", by="Root").status_code == 403
    checked(work(site, case, "approve", by="ada"))
    assert "Written off by root, approved by Unverified name ada" in root.read(path)


def test_lines_are_matched_or_adopted_and_a_second_charge_and_a_short_payout_are_marked(site, root):
    shop = site.merchant(shard=1)
    garbled, lost = shop.charge(3_100), derive_id("pay", shop.id, "lost")
    shop.charge(1_234_560, "KWD", via=("gamma",))
    twice = shop.charge(2_000)
    site.sandbox.wait_for_webhooks("alpha")
    site.sandbox.delivery("alpha", drop=True)
    second_charge = charged_elsewhere(site, "alpha", 2_000, payment_id=twice["id"])
    charged_elsewhere(site, "alpha", 5_000, payment_id=lost, reference=f"{lost}-alpha-1")
    sheet = Sheet(site.sandbox.settle("alpha"))
    row = sheet.row_of(garbled)
    row |= {name: "" for name, cell in row.items() if cell.startswith(("pay_", "pi_", "ch_"))}
    row |= {"source_id": "ch_garbled", "balance_transaction_id": "txn_garbled"}
    root.upload("alpha", sheet.text())
    found = site.admin.get("/v1/cases", status="open", kind="unknown_line")["data"]
    for case in found:
        path, is_lost = f"/cases/{case['id']}", "50.00" in case["summary"]
        assert ("/adopt" in root.get(path).text) == is_lost
        root.do(f"{path}/adopt") if is_lost else root.do(f"{path}/match", payment=garbled["id"])
    assert len(found) == 2
    assert "USD 0.00 USD 101.00 USD" in root.read(f"/merchants/{shop.id}")
    page = root.get(f"/cases/{case_of(site, twice)['id']}").text
    assert re.findall(r'class="differs"><th scope="row">(\w+)', page) == ["Provider"]
    assert second_charge["id"] in re.search("<mark>.*</mark>", page)[0]

    eventually(lambda: case_of(site, twice)["ending"])
    root.upload("alpha", site.sandbox.settle("alpha"))

    sheet = Sheet(site.sandbox.settle("gamma"))
    shift(sheet.rows[-1], "-0.335", "Net Debit (NC)")
    root.upload("gamma", sheet.text())
    (case,) = site.admin.get("/v1/cases", status="open")["data"]
    assert "0.000 KWD 0.335 KWD + 0.335 KWD Provider payout" in root.read(f"/cases/{case['id']}")
    root.do(f"/cases/{case['id']}/write-off")


def test_each_kind_of_case_marks_its_own_difference_and_can_be_ended(site, root):
    shop = site.merchant(shard=1)
    restated, missing, dear, _ = (shop.charge(amount) for amount in (1_100, 2_200, 3_300, 4_400))
    header, *lines = settlement(site).splitlines(keepends=True)
    lines = [line for line in lines if missing["id"].encode() not in line]
    first = b"".join([header, *lines]).replace(b",33.00,0.83,32.17,", b",33.00,5.83,27.17,")
    root.upload("alpha", first)
    root.upload("alpha", first.replace(b",11.00,0.34,10.66,", b",12.00,0.34,11.66,"))
    for payment, marked, remedy in (
        (missing, "Amount 22.00 USD Missing", "write-off"),
        (dear, "Fee 0.83 USD 5.83 USD + 5.00 USD", "dismiss"),
        (restated, "The later file Amount 11.00 USD 12.00 USD + 1.00 USD", "dismiss"),
    ):
        path = f"/cases/{case_of(site, payment)['id']}"
        assert marked in root.read(path)
        assert "” closes: " in text_of(root.do(f"{path}/{remedy}"))


def test_an_upload_past_the_limit_is_refused_before_it_is_read(site, root):
    cookie = "=".join(*root.http.cookies.items())
    head = (
        f"POST /console/reconciliation/uploads HTTP/1.1\r\nHost: localhost\r\nCookie: {cookie}\r\n"
        f"Content-Type: multipart/form-data; boundary=a\r\nContent-Length: {2**31}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", site.server.port)) as connection:
        connection.sendall(head.encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_day_closes_only_once_its_cases_are_explained(site, root, today):
    charged_elsewhere(site, "alpha", 3_300)
    root.upload("alpha", settlement(site))
    (case,) = site.admin.get("/v1/cases", status="open")["data"]
    assert "33.00 USD Not in our books" in root.read(f"/cases/{case['id']}")
    day = today - timedelta(days=2)
    assert "Cannot be closed yet" in root.read("/close", period=str(day))
    assert root.post(f"/close/{day}").status_code == 409
    root.do(f"/cases/{case['id']}/assign", owner="root")
    root.do(f"/cases/{case['id']}/note", why=MARKUP)
    root.do(f"/close/{day}")
    closed = site.admin.get(f"/v1/periods/{day}")
    assert (closed["period"], closed["closed_by"]) == (str(day), "operator:root")
    root.do(f"/cases/{case['id']}/write-off")


def test_a_payout_goes_from_request_to_paid_through_two_accounts(site, root, today):
    shop, other = site.merchant(MARKUP, shard=1), from_command_line(site, "finance")
    shop.charge(90_000, reference=f"={MARKUP}", metadata={"note": MARKUP})
    root.upload("alpha", settlement(site), f"{MARKUP}.csv")
    payout, number = awaiting_approval(site, root, shop, 45_000)
    batch = f"/payouts/batch-{number}"
    assert root.post(f"{batch}/approve").status_code == 403
    typed = site.run("payouts", "approve", number, "--by", f"operator:{other.name}", status=2)
    assert "only the console" in typed.stderr
    assert root.post(f"{batch}/export").status_code == 409
    other.do(f"{batch}/approve")
    file = root.do(f"{batch}/export")
    assert IBAN in file.text
    assert IBAN not in root.get(batch).text
    assert "exported since you opened it" in text_of(other.post(f"{batch}/export"))
    assert other.do(f"{batch}/export", again="yes").text == file.text
    root.do(f"{batch}/mark", outcome="paid", payout="all")
    asked = root.do(f"{batch}/mark", outcome="pending", instead_of="paid", payout="all")
    assert "Record as not known yet instead of paid Awaiting approval" in text_of(asked)
    assert shop.get(f"/v1/payouts/{payout['id']}")["stage"] == "paid"

    path = f"/merchants/{shop.id}"
    assert "USD 0.00 USD 450.00 USD 0.00 USD" in root.read(path)
    assert "Nothing had been booked" in root.read(path, date=str(today - timedelta(days=1)))
    statement = root.get("/reports/statement/download", merchant_id=shop.id)
    rows = list(csv.DictReader(io.StringIO(statement.text)))
    assert (rows[1]["reference"], rows[-1]["available"]) == (f"'={MARKUP}", "450.00")


def test_a_key_that_is_revoked_stops_working(site, root):
    shop = site.merchant(shard=1)
    client = site.client(secret_in(root.do(f"/merchants/{shop.id}/keys", label=MARKUP)))
    client.get("/v1/balances")
    root.do(f"/keys/{site.admin.get('/v1/keys', merchant_id=shop.id)['data'][0]['id']}/revoke")
    assert client.http.get("/v1/balances").status_code == 401


def test_what_is_done_to_a_dead_webhook_is_an_event_with_who_and_why(site, root):
    letter = dead_webhook(site)
    assert letter in root.read("/queues/dead-letters")
    root.do(f"/dead-letters/{letter}/cancel")
    assert root.post(f"/dead-letters/{letter}/redrive").status_code == 409
    assert letter not in root.read("/queues/dead-letters")
    trail = root.read("/activity", subject=letter)
    assert f"root Give up on a dead letter {WHY} {letter} Done" in trail
    assert f"root Retry a dead letter {WHY} {letter} Refused Not a dead letter" in trail


@pytest.mark.parametrize(("verdict", "charge"), [("approve", "captured"), ("reject", "voided")])
def test_a_review_decides_what_the_provider_keeps(site, root, verdict, charge):
    payment = doubtful(site.merchant(shard=1))
    assert "Score 45" in root.read("/queues/reviews")
    root.do(f"/reviews/{payment['id']}/{verdict}")
    eventually(lambda: [each["status"] for each in site.charges(payment)] == [charge])
    story = root.read(f"/payments/{payment['id']}")
    assert re.search(f"Fraud check root {verdict}e?d it: {WHY} by root", story)
    assert re.search(r"holds it, until \d+ \w{3} \d{4}, ", story)


def test_an_unknown_is_settled_only_from_evidence_and_a_switch_holds_in_every_shard(site, root):
    shop = site.merchant(shard=1)
    payment = unknown(site, shop)
    assert re.search(r"Unknown outcomes [1-9] Oldest", root.read(""))
    # It cannot be settled while a resend is in flight, so stop those.
    assert "Switched off" in text_of(root.do("/providers/gamma/mode", mode="off"))
    (charge,), path = site.charges(payment), f"/unknowns/{payment['attempts'][0]['id']}/settle"
    facts = {"outcome": "approved", "provider_ref": charge["id"], "currency": "USD"}
    facts["request"] = hidden(root.get("/queues/unknowns"), "request")
    assert root.post(path, why="", **facts).status_code == 422
    assert "Say how much" in text_of(root.post(path, **facts))
    assert "no commas" in text_of(root.post(path, captured="1,000", **facts))
    eventually(
        lambda: root.post(path, why="Seen at gamma", captured="0", **facts).status_code == 303
    )
    assert shop.read(payment)["status"] == "authorized"
    assert "Seen at gamma by root" in root.read(f"/payments/{payment['id']}")
    root.do("/providers/gamma/mode", mode="auto")


def test_an_incident_is_public_while_its_reason_is_not(site, root):
    shop = site.merchant()
    words = {"note": f"Slow.\r\n{MARKUP}", "why": "Gamma is down"}
    path = root.do("/incidents", title=MARKUP, impact="delayed", **words).url.path[8:]
    status = eventually(lambda: "Slow." in repr(now := shop.get("/v1/status")) and now)
    assert status["delayed"]
    assert "Gamma is down" not in repr(status)
    root.do(f"{path}/note", note="Still slow.")
    assert "Closed" in text_of(root.do(f"{path}/close", note="Over.", back=f"/console{path}"))
    assert root.get(f"{path}/report").headers["content-type"].startswith("text/csv")


def test_every_page_is_reached_by_links_and_shows_text_as_text(site, root):
    shop = site.merchant(MARKUP)
    short, _ = shop.charge(5_000), shop.charge(40_000, reference=MARKUP)
    root.upload("alpha", settlement(site, {short["id"]: "1.00"}), f"{MARKUP}.csv")
    root.do(f"/cases/{case_of(site, short)['id']}/write-off", why=MARKUP)
    batch = f"/payouts/batch-{awaiting_approval(site, root, shop, 30_000)[1]}"
    from_command_line(site, "finance").do(f"{batch}/approve")
    root.do(f"{batch}/export")
    root.do(f"{batch}/mark", outcome="failed", reason="other", payout="all")
    root.do("/close/2024-01")
    root.do("/incidents", title=MARKUP, impact="none", note=MARKUP)
    dead_refund(site, shop), dead_webhook(site), doubtful(shop)
    shop.charge(reference=MARKUP, metadata={"note": MARKUP})
    checked(site.admin.post("/v1/journal_entries", bank_charge(5, description=MARKUP)))
    platform = site.client(checked(site.admin.post("/v1/keys", {"role": "platform"}))["api_key"])
    credit = {"from": "platform", "to": shop.id, "amount": 5, "currency": "USD"}
    checked(platform.post("/v1/transfers", credit | {"description": MARKUP}))
    files = {"file:receipt": (f"{MARKUP}.pdf", b"%PDF-1.4")}
    evidence = f"/disputes/{disputed(site, shop)[1]['id']}/evidence"
    root.do(evidence, files, **{"text:uncategorized_text": MARKUP})
    pages = crawl(root)
    wanted = {route.path for route in ROUTES if route.method == "GET" and not route.is_public}
    # A pay run would batch other tests' payouts, so its page is in tests/api/http/test_platform.py.
    assert wanted - pages.keys() == {"/console/queues", "/console/payouts/runs/{run}"}
    drawn = [p for found in pages.values() for p in found if "html" in p.headers["content-type"]]
    drawn += [root.get(f"/merchants/{shop.id}"), root.get("/payments", q=MARKUP)]
    assert sum("&lt;img src=x&gt;" in page.text for page in drawn) > 10
    assert not any("<img src=x>" in page.text for page in drawn)
    assert "Does not balance" not in root.read("/reports/trial-balance")

    viewer = root.colleague("viewer")
    for path in pages.keys() - {"/console/operators", "/console/account"}:
        if 'method="post"' in (page := pages[path][0]).text:
            seen = viewer.get(page.url.path.removeprefix("/console")).text
            assert re.findall('method="post" action="([^"]+)"', seen) == ["/console/sign-out"]


@pytest.mark.parametrize("value", ["\0", "9" * 30])
def test_a_bad_query_is_never_an_error_of_ours(site, root, value):
    shop = site.merchant()
    names = "q cursor date period status kind merchant range currency from webhooks keys actor"
    for route in ROUTES:
        if route.method == "GET":
            path = re.sub(r"\{\w+\}", shop.id, route.path)
            answer = root.http.get(path, params=dict.fromkeys(names.split(), value))
            assert answer.status_code < 500, path


def test_the_trail_and_the_accounts_replay_from_the_log(site, root):
    assert site.json("audit", "verify")["ok"]
    assert root.read("/audit").count("No problems") == 2


def test_an_open_breaker_shows_at_a_process_that_did_not_see_it_open(new_site):
    site = new_site
    site.serve(), site.serve()
    shop, root = site.merchant(), first_admin(site)
    site.sandbox.fault("alpha", "down")
    people = [root.at(server) for server in site.servers]

    def is_seen_everywhere():
        shop.pay(via=("alpha", "beta"))
        return all(
            re.search("alpha (Paused after errors|Testing recovery)", p.read("/providers"))
            for p in people
        )

    assert eventually(is_seen_everywhere)


def test_a_payment_shows_each_of_its_captures_and_a_saved_card(site, root):
    shop = site.merchant()
    payment = shop.pay(via=("gamma",), capture="manual", multiple_captures=True)
    path = f"/payments/{shop.wait_for(payment, 'authorized')['id']}"
    shop.post(f"/v1{path}/captures", {"amount": 400, "final": False})
    eventually(lambda: "Left to capture 6.00 USD" in root.read(path))
    shop.cancel(payment)
    eventually(lambda: "Release of the remainder at gamma" in root.read(path))
    assert "not settled yet" in root.read(path)

    method = {"provider_tokens": {"alpha": "pm_card_visa"}, "provider_customers": {"alpha": "c"}}
    body = {"currency": "USD", "save_for": "recurring", "return_url": "https://shop.example/back"}
    setup = shop.post("/v1/card_setups", body | {"payment_method": method}).json()
    eventually(lambda: "Card saved" in root.read(f"/payments/{setup['id']}"))
