"""Fraud scoring from outside: real processes, PostgreSQL, and the sandbox's books."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from domain.core.values import MINUTE
from tests.devtools.sandbox.process import SandboxProcess
from tests.orchestration.risk.support import use_vendor
from tests.site import Site, checked, eventually, payment_body

IP, DEVICE = "203.0.113.77", "device-4711"


@pytest.fixture(scope="module")
def shared_site(postgres, tmp_path_factory):
    with (
        SandboxProcess() as sandbox,
        Site(tmp_path_factory.mktemp("site"), sandbox, postgres) as site,
    ):
        bands = [
            {"name": "jewels", "mccs": ["5944"], "vendor": "mandatory"},
            {"name": "small", "up_to": {"USD": 200}, "vendor": "skipped"},
            {"name": "large", "mccs": ["4722"], "default": "step_up"},
        ]
        # Long enough for a busy machine. The deadline itself is tested on virtual time.
        use_vendor(site, deadline_ms=5000, bands=bands)
        site.serve()
        yield site


@pytest.fixture
def vendor(site):
    yield lambda **habits: site.sandbox.post("fraud", **habits)
    site.sandbox.post("fraud")


def shopper(name="ada", **more):
    return {"email": f"{name}@shoppers.example", "ip_address": IP, **more}


def paid_for(site, payment):
    return site.sandbox.get("fraud")["paid_for"].get(payment["id"], 0)


def charges(site, payment):
    return [charge["status"] for charge in site.charges(payment)]


def decision(shop, payment):
    events = shop.everything(f"/v1/payments/{payment['id']}/events")
    (decided,) = (event["data"] for event in events if event["type"] == "payment.risk_decided")
    return decided


def test_repeats_at_two_processes_make_one_paid_call_and_a_later_one_none(site, shop, vendor):
    vendor(latency=[{"median_ms": 150}])
    key = uuid.uuid4().hex
    site.serve()
    forwarding = site.client(shop.key)
    with ThreadPoolExecutor(4) as pool:
        clients = [forwarding, shop] * 2
        twins = list(pool.map(lambda each: each.pay(key=key, shopper=shopper()), clients))
    assert forwarding.pay(shopper=shopper("fraud"))["reason"] == "fraud_suspected"
    site.servers.pop().stop()
    again = shop.post("/v1/payments", payment_body(shopper=shopper("fraud")), key)
    assert again.headers["Idempotent-Replayed"] == "true"
    assert {twin["id"] for twin in twins} == {again.json()["id"]}
    payment = shop.wait_for(twins[0], "captured")
    assert (paid_for(site, payment), charges(site, payment)) == (1, ["captured"])
    assert decision(shop, payment) == {"action": "approve", "source": "vendor"}


def test_each_fallback_and_band_decides_in_an_outage(site, shop, vendor):
    shop.charge(shopper=shopper(device_id=DEVICE))
    small = shop.charge(150, shopper=shopper())
    assert (decision(shop, small)["source"], paid_for(site, small)) == ("default", 1)

    vendor(down=True)
    cached = shop.charge(shopper=shopper(device_id=DEVICE))
    assert decision(shop, cached)["source"] == "cache"
    abroad = shop.pay(shopper=shopper(ip_country="br", billing_country="DE"))
    assert decision(shop, abroad) == {"action": "approve", "source": "rules"}
    jewel = site.merchant(mcc="5944").pay()
    assert (jewel["status"], jewel["reason"], charges(site, jewel)) == (
        "failed",
        "fraud_suspected",
        [],
    )
    travel = site.merchant(mcc="4722")
    travel.wait_for(travel.pay(return_url="https://shop.example/back"), "requires_action")


def test_holds_survive_a_crash_and_end_by_score_or_review_and_leave_no_details(site, shop, vendor):
    vendor(down=True)
    good, doubtful, bad = (
        shop.wait_for(
            shop.pay(shopper=shopper(name, device_id=DEVICE)), reason="held_for_fraud_check"
        )
        for name in ("ada", "doubtful", "fraud")
    )
    manual = shop.wait_for(shop.pay(capture="manual"), "authorized")
    assert shop.capture(manual, 400)["status"] == "pending"
    canceled = shop.wait_for(shop.cancel(shop.pay(shopper=shopper())), "canceled")
    site.sql("UPDATE fraud_checks SET at = at - %s", 2 * MINUTE)
    everything_stored = (
        "SELECT t::text FROM fraud_checks t UNION ALL SELECT encode(state, 'escape') FROM events"
    )
    stored = str(site.sql(everything_stored))

    site.server.kill()
    site.serve(site.server.port)
    assert [charges(site, each) for each in (good, doubtful, bad, manual)] == [["authorized"]] * 4
    vendor()
    shop.wait_for(good, "captured")
    shop.wait_for(manual, amount_captured=400)
    shop.wait_for(bad, "canceled", reason="fraud_suspected")
    shop.wait_for(doubtful, reason="held_for_review")
    assert [charges(site, each) for each in (good, doubtful, bad)] == [
        ["captured"],
        ["authorized"],
        ["voided"],
    ]

    (waiting,) = site.admin.get("/v1/fraud/reviews")["data"]
    assert (waiting["payment_id"], waiting["score"]) == (doubtful["id"], 45)
    path, verdict = f"/v1/fraud/reviews/{doubtful['id']}", {"by": "Ada", "why": "Known to us."}
    assert shop.post(f"{path}/approve", verdict).status_code == 403
    site.run("fraud", "approve", doubtful["id"], "--by", "Ada", "--why", "Known to us.")
    shop.wait_for(doubtful, "captured")
    assert site.admin.post(f"{path}/reject", verdict).json()["code"] == "not_in_review"

    held = [each["id"] for each in (good, doubtful, bad, manual, canceled)]
    kept = "SELECT count(*), count(details) FROM fraud_checks JOIN screenings ON id = check_id"
    assert site.sql(f"{kept} WHERE payment_id = ANY(%s)", held) == [(5, 0)]
    written = stored + "".join(server.log.read_text() for server in site.servers)
    assert "payment_id" in stored
    assert [text for text in (IP, DEVICE, "shoppers.example") if text in written] == []
    assert site.server.errors() == []


def test_the_report_gives_the_chargeback_rate_by_source(site, shop):
    disputed, _ = shop.charge(), shop.charge()
    checked(shop.post("/v1/payments", payment_body(shopper=shopper("fraud"))))
    (charge,) = site.charges(disputed)
    site.sandbox.post(f"alpha/charges/{charge['id']}/dispute")
    eventually(lambda: shop.get("/v1/disputes")["data"])
    lines = site.admin.get("/v1/fraud/report", since=disputed["created_at"])["data"]
    assert [list(line.values()) for line in lines] == [
        ["vendor", 3, 1, 2, 1, 50],
        *([source, 0, 0, 0, 0, None] for source in ("cache", "rules", "default")),
    ]
    assert site.json("fraud", "report")["data"][0]["charged_back"] == 1


@pytest.mark.parametrize(
    "details", [{"ip_address": "203.0.113.7:443"}, {"email": "nobody"}, {"nickname": "Ada"}]
)
def test_bad_details_are_refused_by_name_and_not_quoted(shop, details):
    ((field, value),) = details.items()
    refused = shop.post("/v1/payments", payment_body(shopper=details))
    assert refused.status_code == 422
    assert f"shopper.{field}" in refused.text and value not in refused.text
