"""Webhooks, disputes and their commands, through real processes."""

import hmac
import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from typer.testing import CliRunner

from api.cli import build_app
from tests.site import Site, eventually

WHY = ("--why", "ticket 17")


@pytest.fixture(scope="module")
def http():
    with httpx.Client(trust_env=False, verify=False, timeout=60) as client:
        yield client


@pytest.fixture(scope="module")
def strict_site(postgres, shared_site, tmp_path_factory):
    """It has lists of sources, retries no send, and is sent no webhooks by the sandbox."""
    with Site(tmp_path_factory.mktemp("strict"), shared_site.sandbox, postgres) as site:
        with site.edit() as settings:
            del settings["sandbox_url"]
            settings["payments"]["max_retries"] = 0
            settings["providers"]["alpha"]["webhook_sources"] = ["192.0.2.0/24"]
            settings["providers"]["beta"]["webhook_sources"] = ["127.0.0.0/8"]
        site.serve()
        yield site


@pytest.fixture
def cli(monkeypatch):
    """Runs a command in this process, which saves starting Python for each."""
    monkeypatch.setattr("api.cli.common.configure_logs", lambda level: None)
    app = build_app()

    def run(site, *words, status=0):
        done = CliRunner().invoke(app, [*words, "--dir", str(site.folder)], catch_exceptions=False)
        assert status in (None, done.exit_code), done.output
        if "--json" in words:
            return json.loads(done.stdout.splitlines()[-1])
        return done.output

    return run


def signed(site, body, age=0, provider="alpha"):
    at = int(time.time()) - age
    secret = site.sandbox.providers[provider]["webhook_secret"].encode()
    signature = hmac.digest(secret, b"%d.%b" % (at, body), "sha256").hex()
    return {"content": body, "headers": {"Stripe-Signature": f"t={at},v1={signature}"}}


def event(event_id, kind="customer.created", about=None):
    body = {"id": event_id, "type": kind, "livemode": False, "data": {"object": about or {}}}
    return json.dumps(body).encode()


def state_of(site, event_id):
    return [state for (state,) in site.sql("SELECT state FROM inbox WHERE id = %s", event_id)]


def on_charge(site, payment, action, **body):
    (charge,) = site.charges(payment)
    return site.sandbox.post(f"{charge['provider']}/charges/{charge['id']}/{action}", **body)


def entry_kinds(site, payment):
    rows = site.sql(
        "SELECT state FROM events WHERE topic = 'balance.entry_posted.v1' ORDER BY position"
    )
    entries = [json.loads(state) for (state,) in rows]
    return [entry["kind"] for entry in entries if entry.get("payment_id") == payment["id"]]


def test_a_refund_that_fails_later_is_reversed_and_the_merchant_sees_it(site, shop):
    payment = shop.charge(10_000, via=("gamma",))
    shop.refund(payment, 4_000)
    shop.wait_for(payment, amount_refunded=4_000)
    (refund,) = site.sandbox.refunds("gamma", payment_id=payment["id"])
    site.sandbox.post(f"gamma/refunds/{refund['id']}/fail", final=True)

    failed = shop.wait_for(payment, amount_refunded=0, amount_refundable=10_000)
    assert [(r["status"], r["failure_code"]) for r in failed["refunds"]] == [
        ("failed", "refund_failed")
    ]
    assert entry_kinds(site, payment)[-2:] == ["refund_reversed", "refund_released"]
    assert shop.balance() == (10_000, 0, 0)


@pytest.mark.parametrize("provider", ["alpha", "gamma"])
def test_a_lost_dispute_above_the_payment_is_booked_in_full_and_listed(site, shop, provider):
    payment = shop.charge(10_000, via=(provider,))
    dispute = on_charge(site, payment, "dispute", amount=10_150)
    site.sandbox.post(f"{provider}/disputes/{dispute['id']}", outcome="lost")
    (listed,) = eventually(lambda: shop.get("/v1/disputes", status="lost")["data"])
    shop.wait_for(payment, amount_disputed=10_150)
    assert (listed["payment_id"], listed["amount"]) == (payment["id"], 10_150)
    assert shop.balance() == (-150, 0, 0)
    assert site.merchant().get("/v1/disputes")["data"] == []


@pytest.mark.parametrize("provider", ["alpha", "gamma"])
def test_a_won_dispute_returns_the_money_and_a_second_chargeback_takes_it(site, shop, provider):
    payment = shop.charge(10_000, via=(provider,))
    dispute = on_charge(site, payment, "dispute")
    shop.wait_for(payment, amount_disputed=10_000)
    for outcome, disputed in (("won", 0), ("second_chargeback", 10_000)):
        site.sandbox.post(f"{provider}/disputes/{dispute['id']}", outcome=outcome)
        shop.wait_for(payment, amount_disputed=disputed)
    assert entry_kinds(site, payment)[1:] == ["chargeback", "chargeback_reversed", "chargeback"]
    assert shop.get("/v1/disputes")["data"][0]["status"] == "lost"


def test_one_webhook_delivered_at_once_to_two_processes_gets_2xx_and_one_posting(site, shop, http):
    payment = shop.charge()
    site.sandbox.delivery("alpha", drop=True)
    refund = on_charge(site, payment, "refund", amount=400)
    alpha = site.sandbox.providers["alpha"]
    key = {"Authorization": f"Bearer {alpha['api_key']}"}
    about = http.get(f"{alpha['url']}/v1/refunds/{refund['id']}", headers=key).json()
    delivery = signed(site, event("evt_twice", "refund.created", about))

    holder, other = site.server, site.serve()
    # The other process now gets the sandbox's webhooks too, and must wake the holder.
    site.servers.reverse()
    urls = [f"{server.url}/webhooks/alpha" for server in (holder, other)] * 4
    with ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(lambda url: http.post(url, **delivery).status_code, urls))
    assert statuses == [200] * 8
    shop.wait_for(payment, amount_refunded=400)
    assert eventually(lambda: state_of(site, "evt_twice") == ["done"])
    assert entry_kinds(site, payment) == ["capture", "refund_requested", "refund"]
    assert shop.charge(via=("gamma",))


def test_a_delivery_that_is_not_provably_the_providers_is_refused_and_counted(site, http):
    url, body = f"{site.server.url}/webhooks/alpha", event("evt_forged")
    forged = [
        {"content": body},
        signed(site, body, provider="beta"),
        signed(site, body, age=310),
        signed(site, body) | {"content": body + b" "},
    ]
    answers = [http.post(url, **delivery) for delivery in forged]
    assert {(each.status_code, each.json()["code"]) for each in answers} == {(400, "bad_signature")}
    assert state_of(site, "evt_forged") == []
    counted = 'counterfoil_webhooks_refused_total{provider="alpha",reason="bad_signature"} 4.0'
    assert counted in site.admin.http.get("/metrics").text


def test_an_unknown_provider_and_an_oversized_body_are_refused(site, http):
    url = f"{site.server.url}/webhooks"
    assert http.post(f"{url}/delta", **signed(site, event("evt_1"))).status_code == 404
    assert http.post(f"{url}/alpha", **signed(site, b" " * (2**20 + 1))).status_code == 413


def test_a_webhook_is_not_acknowledged_unless_it_is_stored(site, http):
    url, delivery = f"{site.server.url}/webhooks/alpha", signed(site, event("evt_unstored"))
    with site.connect() as connection, ThreadPoolExecutor(1) as pool:
        with connection.transaction():
            connection.execute("LOCK TABLE ONLY inbox_payloads IN SHARE MODE")
            answer = pool.submit(http.post, url, **delivery)
            cut = (
                "SELECT pg_terminate_backend(pid, 10000) FROM pg_locks"
                " WHERE NOT granted AND relation = 'inbox_payloads'::regclass"
            )
            while not answer.done():
                connection.execute(cut)
        assert answer.result().status_code == 503
    assert state_of(site, "evt_unstored") == []
    assert http.post(url, **delivery).text == "[accepted]"
    assert eventually(lambda: state_of(site, "evt_unstored") == ["ignored"])


def test_only_listed_sources_may_deliver(strict_site, http):
    for provider, status in (("alpha", 403), ("beta", 200)):
        delivery = signed(strict_site, event("evt_1"), provider=provider)
        url = f"{strict_site.server.url}/webhooks/{provider}"
        assert http.post(url, **delivery).status_code == status


def test_a_dead_webhook_can_be_listed_read_redriven_and_canceled(site, http, cli):
    poison = event("evt_poison", "refund.created")
    assert http.post(f"{site.server.url}/webhooks/alpha", **signed(site, poison)).status_code == 200
    eventually(lambda: state_of(site, "evt_poison") == ["dead"])
    (letter,) = cli(site, "dead-letters", "list", "--json")["data"]
    assert (letter["event"], letter["reason"][:7]) == ("evt_poison", "poison:")
    assert json.loads(cli(site, "webhooks", "show", letter["id"]))["payload"] == poison.decode()

    assert "Retried: 1." in cli(site, "dead-letters", "redrive", "--all", "webhook", *WHY)
    eventually(lambda: state_of(site, "evt_poison") == ["dead"])
    done = cli(site, "dead-letters", "cancel", "nonsense", letter["id"], *WHY, "--json", status=2)
    assert (done["canceled"], list(done["refused"])) == ([letter["id"]], ["nonsense"])
    assert state_of(site, "evt_poison") == ["canceled"]
    actions = cli(site, "webhooks", "history", "--json")["data"][:2]
    assert [(each["action"], each["why"], each["actor"][:3]) for each in actions] == [
        ("cancel", "ticket 17", "cli"),
        ("redrive", "ticket 17", "cli"),
    ]


def test_a_dead_refund_is_redriven_under_its_key_or_canceled(site, strict_site, cli):
    shop = strict_site.merchant()
    wanted, unwanted = shop.charge(), shop.charge()
    site.sandbox.fault("alpha", "rate_limit", count=2)
    refund = shop.refund(wanted, 400)
    shop.refund(unwanted, 400)
    first = cli(strict_site, "dead-letters", "list", "--kind", "payment", "--limit", "1", "--json")
    assert ([each["id"] for each in first["data"]], first["more"]) == ([unwanted["id"]], True)

    cli(strict_site, "dead-letters", "cancel", unwanted["id"], *WHY)
    cli(strict_site, "dead-letters", "redrive", "--all", "payment", *WHY)
    shop.wait_for(wanted, amount_refunded=400)
    (made,) = site.sandbox.refunds("alpha", payment_id=wanted["id"])
    assert made["reference"] == refund["id"]
    assert shop.read(unwanted)["amount_refundable"] == 1000
    assert site.sandbox.refunds("alpha", payment_id=unwanted["id"]) == []


@pytest.mark.parametrize("sweep", ["backfill", "compare"])
def test_what_a_sweep_finds_during_a_pause_is_booked_on_resuming(site, shop, cli, sweep):
    payment = shop.charge(via=("beta",))
    site.sandbox.wait_for_webhooks("beta")
    site.sandbox.delivery("beta", drop=True)
    on_charge(site, payment, "refund", amount=400)
    cli(site, "webhooks", "pause", "beta", "refund.created", *WHY)
    since = (datetime.now(UTC) - timedelta(minutes=30)).isoformat()
    assert cli(site, "webhooks", sweep, "beta", "--since", since, *WHY, "--json")["stored"] == 1

    eventually(lambda: site.sql("SELECT 1 FROM inbox WHERE state = 'paused'"))
    standing = cli(site, "webhooks", "status")
    assert "beta: 1 paused" in standing
    assert "beta: refund.created is paused" in standing
    assert shop.read(payment)["amount_refunded"] == 0
    cli(site, "webhooks", "resume", "beta", "refund.created", *WHY)
    shop.wait_for(payment, amount_refunded=400)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("pause", "alpha", "refund.craeted"), "The types of alpha are"),
        (("pause", "delta", "refund.created"), "No provider has that name"),
        (("resume", "alpha", "refund.failed"), "is not paused"),
        (("backfill", "gamma", "--since", "2026-01-01"), "cannot be listed"),
        (("backfill", "alpha", "--since", "1999-01-01"), "92 days at most"),
        (("backfill", "alpha", "--since", "yesterday"), "give a time"),
    ],
)
def test_a_wrong_command_names_its_cause(site, cli, words, cause):
    assert cause in cli(site, "webhooks", *words, *WHY, status=2)


def test_an_unknown_is_settled_by_hand_from_evidence(site, strict_site, cli):
    shop = strict_site.merchant()
    site.sandbox.fault("gamma", "error_500", count=1)
    payment = shop.pay(via=("gamma",), capture="manual")
    (charge,) = site.charges(payment)
    (unknown,) = cli(strict_site, "dead-letters", "unknowns", "--json")["data"]
    # It cannot be settled while a resend is in flight, so stop those.
    cli(strict_site, "provider", "off", "gamma", *WHY)
    command = ("dead-letters", "settle", unknown["id"], "--outcome", "approved")
    evidence = ("--provider-ref", charge["id"], "--evidence", "seen in the Customer Area")
    eventually(lambda: "Recorded." in cli(strict_site, *command, *evidence, status=None))
    assert shop.read(payment)["status"] == "authorized"
    ((who, state),) = strict_site.sql(
        "SELECT actor, state FROM events WHERE stream = %s AND topic LIKE '%%operator_acted%%'",
        payment["id"],
    )
    assert (who[:3], json.loads(state)["why"]) == ("cli", "seen in the Customer Area")
