"""Transfers and split payments over two shards, from outside."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.console.support import from_command_line
from tests.devtools.sandbox.process import SandboxProcess
from tests.reconciliation.support import upload
from tests.service.support import sub_account
from tests.site import Site, checked, current_date, eventually, payment_body


@pytest.fixture(scope="module")
def shared_site(postgres, tmp_path_factory):
    root = tmp_path_factory.mktemp("marketplace")
    with SandboxProcess() as sandbox, Site(root, sandbox, postgres) as site:
        with site.edit() as settings:
            settings["database"]["more_shards"] = [{}]
        site.serve()
        yield site


@pytest.fixture(scope="module")
def platform(shared_site):
    return platform_key(shared_site, shared_site.admin)


def platform_key(site, maker):
    return site.client(checked(maker.post("/v1/keys", {"role": "platform"}))["api_key"])


def transfer(platform, sender, to, amount, key=None, **more):
    sides = {"from": getattr(sender, "id", sender), "to": getattr(to, "id", to)}
    body = sides | {"amount": amount, "currency": "USD", **more}
    return platform.post("/v1/transfers", body, key)


def reverse(platform, made, **body):
    return platform.post(f"/v1/transfers/{made['id']}/reversals", body)


def refusal(response):
    return response.status_code, response.json()["code"]


def settle(site):
    assert upload(site, "alpha", site.sandbox.settle("alpha"))["cases"] == []


def charge_back(site, payment, **more):
    (charge,) = site.charges(payment)
    return site.sandbox.post(f"alpha/charges/{charge['id']}/dispute", **more)


def event_types(merchant):
    return [each["type"] for each in merchant.get("/v1/events", after="start")["data"]]


def test_a_transfer_arrives_once_and_is_reversed_no_further_than_it_went(site, platform):
    ann, bob = site.merchant(shard=0), site.merchant(shard=1)
    ann.charge(5_000)
    assert refusal(transfer(platform, ann, bob, 1)) == (409, "insufficient_funds")
    settle(site)

    made = checked(transfer(platform, ann, bob, 3_000, "k", description="Shared stall"))
    assert (made["status"], made["description"]) == ("succeeded", "Shared stall")
    assert checked(transfer(platform, ann, bob, 3_000, "k", description="Shared stall")) == made
    assert refusal(transfer(platform, bob, ann, 3_000, "k")) == (422, "idempotency_key_reused")
    assert (ann.balance(), bob.balance()) == ((0, 2_000, 0), (0, 3_000, 0))
    assert not site.sql("SELECT 1 FROM events WHERE position('stall' IN state) > 0")

    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda _: reverse(platform, made, amount=1_200), range(4))
        assert sorted(each.status_code for each in answers) == [201, 201, 422, 422]
    rest = checked(reverse(platform, made))
    assert (rest["amount"], rest["reverses"]) == (600, made["id"])
    assert refusal(reverse(platform, rest)) == (409, "transfer_not_reversible")
    assert (ann.balance(), bob.balance()) == ((0, 5_000, 0), (0, 0, 0))
    assert platform.get(f"/v1/transfers/{made['id']}")["amount_reversed"] == 3_000
    listed = platform.get("/v1/transfers", **{"from": bob.id})["data"]
    assert [each["amount"] for each in listed] == [600, 1_200, 1_200]
    assert event_types(bob) == ["transfer.received", *["transfer.sent"] * 3]


def test_a_bad_transfer_is_refused_by_its_cause(site, platform):
    ann = site.merchant()
    assert refusal(transfer(ann, "platform", ann, 1)) == (403, "forbidden")
    assert refusal(transfer(platform, ann, ann, 1)) == (422, "same_account")
    assert refusal(transfer(platform, "platform", "platform", 1)) == (422, "same_account")
    for unknown in ("mer_01aaaaaaaaaa", "mer_7faaaaaaaaaa", "mer_000000000000"):
        assert refusal(transfer(platform, "platform", unknown, 1)) == (422, "unknown_merchant")
    assert ann.get("/v1/balances")["data"] == []


def test_a_transfer_counts_the_debts_of_the_merchants_other_books(site, platform):
    ann = site.merchant(shard=0)
    branch = sub_account(site, ann, "branch", shard=1)
    ann.charge(1_000)
    sale = branch.charge(700)
    settle(site)
    checked(transfer(platform, branch, "platform", 700))
    charge_back(site, sale)
    branch.wait_for(sale, amount_disputed=700)
    assert refusal(transfer(platform, ann, "platform", 301)) == (409, "insufficient_funds")
    checked(transfer(platform, ann, "platform", 300))
    checked(transfer(platform, ann, branch, 700))
    assert sum(branch.balance()) == 0


def test_credits_past_the_days_threshold_need_a_second_approver(site):
    current_date()
    maker, shops = site.second_admin(), [site.merchant(shard=number) for number in (0, 1)]
    keys = [platform_key(site, maker) for _ in shops]
    with ThreadPoolExecutor(6) as pool:
        credits = list(
            pool.map(
                lambda n: checked(transfer(keys[n % 2], "platform", shops[n // 3], 3_000)), range(6)
            )
        )
    waiting = [each for each in credits if each["status"] == "awaiting_approval"]
    assert len(waiting) == 3
    assert sum(shop.balance()[1] for shop in shops) == 9_000

    first, second = (f"/v1/transfers/{each['id']}" for each in waiting[:2])
    assert refusal(keys[0].post(f"{first}/approve", {"by": "Bob"})) == (403, "forbidden")
    assert refusal(maker.post(f"{first}/approve", {"by": "Bob"})) == (403, "second_approver_needed")
    for _ in range(2):
        assert checked(site.admin.post(f"{first}/approve", {"by": "Bob"}))["status"] == "succeeded"
    checked(keys[0].post(f"{second}/reject", {"by": "Ann"}))
    assert refusal(site.admin.post(f"{second}/approve", {"by": "Bob"})) == (409, "transfer_decided")
    assert sum(shop.balance()[1] for shop in shops) == 12_000

    fee = checked(transfer(keys[0], waiting[0]["to"], "platform", 2_000))
    refunds = [checked(reverse(keys[0], fee)) for _ in range(2)]
    assert [each["status"] for each in refunds] == ["awaiting_approval"] * 2
    approvals = [site.admin.post(f"/v1/transfers/{r['id']}/approve", {"by": "B"}) for r in refunds]
    assert [each.status_code for each in approvals] == [200, 422]
    assert sum(shop.balance()[1] for shop in shops) == 12_000


def acting_for(site, platform, merchant):
    client = site.client(platform.key, merchant.id)
    client.http.headers["Counterfoil-Account"] = merchant.id
    return client


def part(seller, amount, **more):
    return {"merchant_id": seller.id, "amount": amount, **more}


def test_a_split_payment_from_its_capture_to_a_chargeback(site, platform):
    shop, ann, bob = (site.merchant(shard=n, pricing={"percent": "10"}) for n in (0, 0, 1))
    market = acting_for(site, platform, shop)
    splits = [part(ann, 3_000, reference="ann-1"), part(bob, 5_000, fee=100, reference="bob-1")]
    sale = market.charge(10_000, splits=splits, reference="basket-7", key="k")
    assert market.pay(10_000, splits=splits, reference="basket-7", key="k")["id"] == sale["id"]
    assert [(s["fee"], s["reference"]) for s in sale["splits"]] == [(300, "ann-1"), (100, "bob-1")]
    assert "splits" not in shop.read(sale)
    eventually(lambda: [each.balance()[0] for each in (shop, ann, bob)] == [1_800, 2_700, 4_900])
    settle(site)
    eventually(lambda: bob.balance() == (0, 4_900, 0))
    checked(transfer(platform, bob, "platform", 4_900))

    path = f"/v1/payments/{sale['id']}/refunds"
    checked(platform.post(path, {"amount": 1_000}))
    eventually(lambda: market.read(sale)["refunds"][0]["failure_code"] == "insufficient_funds")
    asked = {"splits": [part(bob, 1_000)], "allow_negative": True, "reason": "Broken"}
    refund = checked(platform.post(path, asked, "r"))
    assert (refund["amount"], refund["reason"]) == (1_000, "Broken")
    assert checked(platform.post(path, asked, "r"))["id"] == refund["id"]
    market.wait_for(sale, amount_refunded=1_000, amount_refundable=9_000)
    assert [each["amount"] for each in site.sandbox.refunds("alpha", payment_id=sale["id"])] == [
        1_000
    ]
    assert [each.balance() for each in (ann, bob)] == [(0, 2_700, 0), (0, -980, 0)]

    charge_back(site, sale, amount=10_000)
    market.wait_for(sale, amount_disputed_beyond_shares=1_000)
    liability = f"/v1/payments/{sale['id']}/chargeback_liability"
    checked(platform.http.put(liability, json={"splits": [part(bob, 1_000)]}))
    eventually(lambda: [each.balance()[1] for each in (shop, ann, bob)] == [-200, -300, -5_980])

    (share,) = ann.get("/v1/shares", payment_id=sale["id"])["data"]
    assert (share["amount"], share["net"], share["reference"]) == (3_000, -300, "ann-1")
    assert ann.get(f"/v1/shares/{share['id']}") == share
    assert bob.http.get(f"/v1/shares/{share['id']}").status_code == 404
    assert ann.http.get(f"/v1/payments/{sale['id']}").status_code == 404
    assert event_types(ann) == [
        *("share.captured", "share.refunded", "share.refund_failed", "share.funds_withdrawn")
    ]
    assert ann.get("/v1/events")["data"][0]["data"]["reference"] == "ann-1"
    seen = [ann.http.get(path) for path in ("/v1/events", "/v1/entries", "/v1/statement")]
    for response in seen:
        assert response.is_success, response.text
        assert sale["id"] in response.text
        assert not any(secret in response.text for secret in ("basket-7", bob.id, "bob-1"))
    page = from_command_line(site, "viewer").read(f"/payments/{sale['id']}")
    for text in ("bob-1", "could not pay its 5.00 USD", "Reason: Broken", "10.00 USD more than"):
        assert text in page
    assert site.json("audit", "verify")["problems"] == []


def test_only_the_platform_names_other_merchants(site, platform):
    shop, ann = site.merchant(shard=1), site.merchant(shard=0)
    splits = {"splits": [part(ann, 400)]}
    assert refusal(shop.post("/v1/payments", payment_body(**splits))) == (403, "forbidden")
    held = shop.wait_for(shop.pay(capture="manual"), "authorized")
    path = f"/v1/payments/{held['id']}"
    assert refusal(shop.post(f"{path}/captures", splits)) == (403, "forbidden")
    checked(platform.post(f"{path}/captures", splits))
    eventually(lambda: ann.balance() == (400, 0, 0))
    for body in (splits, {"allow_negative": True}):
        assert refusal(shop.post(f"{path}/refunds", body)) == (403, "forbidden")
    assert "splits" not in checked(shop.post(f"{path}/refunds", {"reference": "rma-1"}))
    assert shop.wait_for(held, amount_refunded=1_000)["refunds"][0]["reference"] == "rma-1"
    assert ann.balance() == (0, 0, 0)


def test_the_console_previews_approves_and_reverses_a_transfer(site):
    maker, approver = from_command_line(site, "admin"), from_command_line(site, "finance")
    shop = site.merchant("Corner Shop", shard=1)
    form = {"kind": "credit", "merchant": shop.id, "amount": "150.00", "currency": "usd"}
    assert approver.post("/transfers", **form).status_code == 403
    preview = maker.post("/transfers", preview="1", **form).json()
    assert preview["waits"]
    assert "150.00 USD goes from Platform to Corner Shop." in preview["consequences"]

    page = maker.do("/transfers", description="<b>Sorry</b>", **form)
    path = page.url.path.removeprefix("/console")
    assert "&lt;b&gt;Sorry" in approver.get("/transfers", status="awaiting_approval").text
    assert "somebody else" in maker.post(f"{path}/approve", preview="1").json()["refusal"]
    assert "loss of 150.00 USD" in approver.post(f"{path}/approve", preview="1").json()["html"]
    assert shop.balance() == (0, 0, 0)
    approver.do(f"{path}/approve")
    maker.do(f"{path}/reverse", amount="50.00")
    assert shop.balance() == (0, 10_000, 0)
    assert "Partly reversed" in maker.read("/search", q=path.rpartition("/")[2])
