"""Two shards under two processes, each of which writes one."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from infra.settings.installation import keep_secret
from tests.devtools.sandbox.process import SandboxProcess
from tests.operations.monitoring.support import ROOT, RULES, Scrape, lines_of
from tests.orchestration.risk.support import use_vendor
from tests.service.support import leases
from tests.site import Site, checked, eventually, free_port, payment_body

DATABASES = ("monitored_0", "monitored_1")
PASSWORD = "correct-horse-battery"
PAYMENTS = {"route": "/v1/payments", "method": "POST"}


@pytest.fixture(scope="module")
def superuser(postgres):
    with psycopg.connect(postgres, autocommit=True) as connection:
        for name in DATABASES:
            connection.execute(f"CREATE DATABASE {name}")
        yield connection


@pytest.fixture(scope="module")
def shared_site(postgres, superuser, tmp_path_factory):
    first, second = (make_conninfo(postgres, dbname=each, password=PASSWORD) for each in DATABASES)
    root = tmp_path_factory.mktemp("monitored")
    with SandboxProcess() as sandbox, Site(root, sandbox, first) as site:
        use_vendor(site, deadline_ms=5000)
        with site.edit() as settings:
            url = keep_secret(site.folder, "shard_1", second)
            settings["database"]["more_shards"] = [{"url": url}]
            settings["providers"]["alpha"]["timeout_seconds"] = 20
            settings.setdefault("payments", {})["answer_wait_seconds"] = 8
            # Nothing listens there, so the stream falls behind.
            settings["kafka"] = {"servers": [f"127.0.0.1:{free_port()}"]}
        site.stopped = []
        start_both(site, free_port(), free_port())
        site.scrapers = [site.client(site.admin_key, server=each) for each in site.servers]
        site.first_scrape = scrape(site, 0)
        yield site


def writes_one_shard_each(site):
    return [each.is_running and leases(site, each) for each in site.servers] == [[0], [1]]


def start_both(site, *ports):
    for port in ports:
        site.serve(port)
    eventually(lambda: writes_one_shard_each(site))


def restart_both(site):
    """They keep their ports, so every client stays valid."""
    old, site.servers = site.servers, []
    site.stopped += old
    for server in old:
        server.stop()
    start_both(site, *(server.port for server in old))


@pytest.fixture
def site(site):
    if not writes_one_shard_each(site):
        restart_both(site)
    return site


@pytest.fixture
def serving(shared_site):
    """For a test that needs only the second process."""
    if not shared_site.server.is_running:
        restart_both(shared_site)
    return shared_site


@pytest.fixture(scope="module")
def _dead_webhook(shared_site):
    shared_site.sql(
        "INSERT INTO inbox_unfinished (number, received_at, provider, id, type, subject, state)"
        " VALUES (1, 1, 'beta', 'evt_1', 't', 's', 'dead')"
    )


@pytest.fixture(scope="module")
def shop(shared_site):
    """Its requests go to the second process, and its book is written by the first."""
    return shared_site.merchant(shard=0)


def scrape(site, number):
    answer = site.scrapers[number].http.get("/metrics")
    assert answer.status_code == 200
    return Scrape(answer.text)


def both(site, name, **labels):
    return [scrape(site, number)(name, **labels) for number in (0, 1)]


def growth(site):
    """Returns a function that says how much a metric has grown in each process since now."""
    start = [scrape(site, number) for number in (0, 1)]

    def grown(name, **labels):
        earlier = (sum(each.values(name, **labels)) for each in start)
        return [now - then for now, then in zip(both(site, name, **labels), earlier, strict=True)]

    return grown


@contextmanager
def renamed(site, table):
    site.sql(f"ALTER TABLE {table} RENAME TO hidden_{table}")
    try:
        yield
    finally:
        site.sql(f"ALTER TABLE hidden_{table} RENAME TO {table}")


def selectors():
    """Each metric that the rules read, with the values that they ask of its labels."""
    for rule in RULES:
        for name, matchers in re.findall(r"(counterfoil_\w+)(\{.*?\})?", rule["expr"]):
            yield name, re.findall(r'(\w+)(=~|!=|=)"(.*?)"', matchers)


def test_every_series_that_the_rules_read_is_there_before_anything_has_happened(site):
    found = site.first_scrape
    # Only a paired region has the first two. The others need a raised alert, and a bank account.
    later = {f"counterfoil_{each}" for each in ("region_exposed", "region_differing_hours")}
    later |= {"counterfoil_provider_alert", "counterfoil_funds_shortfall"}
    assert later <= {family.name for family in found.families}
    for name, matchers in selectors():
        series = [sample.labels for sample in found.samples if sample.name == name]
        assert series or name in later, name
        for label, how, value in matchers if series else ():
            values = {labels[label] for labels in series}
            if how != "!=" and name != "counterfoil_region_mode":
                for wanted in value.split("|"):
                    assert any(re.fullmatch(wanted, each) for each in values), (name, wanted)
            elif how == "!=":
                assert value in values, (name, value)


def test_the_rules_group_and_describe_by_labels_that_their_metrics_have(site):
    samples = scrape(site, 0).samples
    for rule in RULES:
        names = re.findall(r"counterfoil_\w+", rule["expr"])
        known = {label for each in samples if each.name in names for label in each.labels}
        known |= {"domain", "region", "instance", "objective"}
        known |= {"provider", "kind"} if "counterfoil_provider_alert" in names else set()
        known |= {"currency"} if "counterfoil_funds_shortfall" in names else set()
        known |= {"shard"} if rule.get("alert") in ("RegionExposed", "StandbyDiffers") else set()
        lists = re.findall(r"(?:without|on) \((.*?)\)", rule["expr"])
        used = {label for each in lists for label in each.split(", ")}
        used |= set(re.findall(r"\$labels\.(\w+)", str(rule.get("annotations"))))
        assert used <= known, rule


def test_the_manual_names_every_metric_and_no_other(site):
    exposed = {each.name for each in scrape(site, 0).families if "counterfoil" in each.name}
    tables = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE)
    named = re.findall(r"`(counterfoil_\w+?)(?:_total)?`", " ".join(tables))
    assert set(named) == exposed


def test_a_forwarded_payment_counts_once_and_its_waits_are_not_our_latency(site, shop):
    site.sandbox.delivery("alpha", paused=True)
    site.sandbox.post("fraud", latency=[{"share": 1, "median_ms": 300, "sigma": 0}])
    site.sandbox.fault("alpha", "hang", seconds=0.5, count=1)
    grown = growth(site)

    answer = shop.post("/v1/payments", payment_body())

    site.sandbox.post("fraud")
    assert grown("http_requests_total", **PAYMENTS) == [0, 1]
    assert grown("provider_calls_total", kind="send", outcome="approved")[1] == 0
    assert grown("provider_calls_total", kind="send", outcome="approved")[0] >= 1
    whole, own = (grown(f"http_{each}_seconds_sum", **PAYMENTS)[1] for each in ("request", "own"))
    assert own > 0 and whole - own > 0.7
    request_id = answer.headers["x-request-id"]
    (line,) = eventually(lambda: lines_of(site.servers[1], request_id=request_id))
    assert (line["route"], line["status"]) == ("/v1/payments", 201)
    assert line["waited_us"] == pytest.approx((whole - own) * 1e6, abs=2)
    assert lines_of(site.servers[0], request_id=request_id) == []


def test_a_webhook_is_counted_once_by_its_type_however_often_it_is_delivered(site, shop):
    def stored_once_all_are_done():
        site.sandbox.wait_for_webhooks("alpha")
        eventually(lambda: not site.sql("SELECT 1 FROM inbox WHERE state = 'waiting'"))
        return len(site.sql("SELECT 1 FROM inbox WHERE type = 'payment_intent.succeeded'"))

    before, grown = stored_once_all_are_done(), growth(site)
    site.sandbox.delivery("alpha", duplicate=True)
    shop.charge()

    stored = stored_once_all_are_done() - before
    assert stored
    assert grown("webhooks_processed_total", type="payment_intent.succeeded") == [stored, 0]
    assert sum(grown("webhook_ack_seconds_count", result="acknowledged")) > stored
    assert shop.http.post("/webhooks/alpha", content=b"{}").status_code == 400
    assert grown("webhook_ack_seconds_count", result="refused") == [0, 1]


def test_what_the_database_holds_is_the_same_in_both_and_after_a_rebuild(site, shop):
    site.sandbox.delivery("alpha", paused=True)
    site.sandbox.fault("alpha", "drop_response", count=1)
    shop.charge()
    # Cancelled while its charge is on the way, so the charge is a surplus.
    site.sandbox.fault("alpha", "hang", seconds=6, count=1)
    before = len(site.sandbox.charges("alpha"))
    with ThreadPoolExecutor() as threads:
        threads.submit(shop.pay)
        (charge,) = eventually(lambda: site.sandbox.charges("alpha")[before:])
        payment = {"id": charge["payment_id"]}
        shop.cancel(payment)
    shop.wait_for(payment, "canceled")
    (charge,) = site.charges(payment)
    assert charge["refunded"] == charge["captured"] > 0

    def tallies():
        names = "duplicate_refunds_total", "unknown_resolution_seconds_count"
        return [both(site, name, provider="alpha") for name in names]

    assert tallies() == [[1, 1], [1, 1]]
    took = both(site, "unknown_resolution_seconds_sum")
    site.run("replay")
    assert tallies() == [[1, 1], [1, 1]]
    assert both(site, "unknown_resolution_seconds_sum") == took
    assert took[0] == took[1] > 0


@pytest.mark.usefixtures("_dead_webhook")
def test_what_waits_is_counted_with_its_age(site, shop):
    site.run("provider", "off", "beta")
    queued = shop.pay(via=("beta",))

    eventually(lambda: both(site, "queue_depth", queue="beta") == [1, 1])
    assert min(both(site, "queue_age_seconds", queue="beta")) > 0
    assert both(site, "provider_mode", provider="beta", mode="off") == [1, 1]
    assert both(site, "dead_letters", kind="webhook") == [1, 1]
    assert min(both(site, "relay_lag_seconds", feed="events", shard="0")) > 0
    held = [scrape(site, number).values("webhooks_unfinished", state="dead") for number in (0, 1)]
    assert (sum(held[0]), held[1]) == (1, [])
    shop.cancel(queued)


def test_read_models_that_are_stuck_show_as_lag_though_no_key_can_be_checked(site, shop):
    site.run("provider", "off", "beta")
    shop.get("/v1/balances")
    with site.connect() as blocker, blocker.transaction():
        blocker.execute("SELECT FROM checkpoint FOR UPDATE")
        site.run("provider", "auto", "beta")
        # The lag is summed over shards, and the other one may still be projecting.
        behind = "SELECT s.position - c.position FROM shard s, checkpoint c"
        eventually(lambda: [(scrape(site, 0)("projection_lag_events"),)] == site.sql(behind))
        first, second = (scrape(site, number) for number in (0, 1))
    assert 0 < first("projection_lag_events") <= second("projection_lag_events")
    assert 0 < first("projection_lag_seconds") < second("projection_lag_seconds")


def test_an_error_is_logged_with_the_id_of_the_request_that_caused_it(site, shop):
    with renamed(site, "disputes"):
        answer = shop.http.get("/v1/disputes", headers={"X-Request-Id": "from-the-proxy"})

    assert (answer.status_code, answer.headers["x-request-id"]) == (500, "from-the-proxy")
    wanted = {"level": "error", "request_id": "from-the-proxy"}
    (error,) = eventually(lambda: lines_of(site.servers[1], **wanted))
    assert "UndefinedTable" in error["exception"]


def test_workers_that_die_show_in_readiness_and_are_started_again(site, shop):
    first = site.scrapers[0].http
    with renamed(site, "inbox_pauses"):
        failing = eventually(lambda: first.get("/readyz").json().get("workers_failing"))
        assert failing[0].startswith("webhooks:")
        with renamed(site, "processes"):
            eventually(lambda: "(spreader)" in first.get("/readyz").json().get("detail", ""))
            assert not site.servers[0].is_ready()

    eventually(lambda: first.get("/readyz").json() == {"status": "ok"})
    assert scrape(site, 0)("worker_restarts_total", worker="spreader") >= 1
    assert scrape(site, 0)("worker_restarts_total", worker=failing[0]) >= 1
    before = scrape(site, 0)("webhooks_processed_total")
    shop.charge()
    eventually(lambda: scrape(site, 0)("webhooks_processed_total") > before)


def test_a_scrape_answers_while_a_shard_hangs_and_leaves_its_figures_out(site):
    with site.connect() as blocker, blocker.transaction():
        blocker.execute("LOCK last_verification")
        found = scrape(site, 1)

    assert [found("shard_up", shard=number) for number in "01"] == [0, 1]
    assert found.values("duplicate_refunds_total", shard="0") == []
    assert found.values("dead_letters", kind="webhook") == []


@pytest.mark.usefixtures("_dead_webhook")
def test_sigterm_goes_unready_first_and_finishes_what_is_in_flight(site, shop):
    leaving, direct = site.servers[0], site.client(shop.key, server=site.servers[0])
    before = len(site.sandbox.charges("alpha"))
    start = scrape(site, 1)
    site.sandbox.delivery("alpha", paused=True)
    with ThreadPoolExecutor() as threads:
        # The forwarded payment's call outlasts the process's own requests.
        site.sandbox.fault("alpha", "hang", seconds=4.5, count=1)
        forwarded = threads.submit(shop.pay, capture="manual")
        eventually(lambda: len(site.sandbox.charges("alpha")) == before + 1)
        site.sandbox.fault("alpha", "hang", seconds=2.5, count=1)
        own = threads.submit(direct.pay, capture="manual")
        eventually(lambda: len(site.sandbox.charges("alpha")) == before + 2)

        leaving.process.terminate()

        readiness = site.scrapers[0].http.get
        eventually(lambda: "shutting down" in readiness("/readyz").json().get("detail", ""))
        assert not own.done()
        assert own.result()["status"] == "authorized"
        eventually(lambda: lines_of(leaving, event="requests_finished"))
        last = shop.pay(capture="manual")
    assert forwarded.result()["status"] == "authorized"
    assert leaving.process.wait(30) == 0

    eventually(lambda: leases(site, site.servers[1]) == [0, 1])
    shop.wait_for(last, "authorized")
    after = scrape(site, 1)
    assert (
        after("provider_calls_total", kind="send") == start("provider_calls_total", kind="send") + 1
    )
    assert after("unfinished_attempts", status="unknown") == 0
    for name in ("duplicate_refunds_total", "unknown_resolution_seconds_count"):
        assert after(name) == start(name)
    assert after("webhooks_unfinished", state="dead") == 1


def test_a_scrape_answers_with_no_database_but_only_to_a_key_that_has_scraped(serving, superuser):
    site = serving
    scrape(site, 1)
    unused = site.client(site.json("key", "issue", "--role", "admin")["api_key"])
    for name in DATABASES:
        superuser.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    end = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = ANY(%s)"
    superuser.execute(end, [list(DATABASES)])
    try:
        found = scrape(site, 1)
        assert unused.http.get("/metrics").status_code == 503
    finally:
        for name in DATABASES:
            superuser.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")

    assert found.values("shard_up") == [0, 0]
    assert found.values("open_cases") == found.values("projection_lag_events") == []
    eventually(site.server.is_ready)


def test_a_revoked_key_scrapes_no_more(serving):
    site = serving
    issued = checked(site.admin.post("/v1/keys", {"role": "admin"}))
    scraper = site.client(issued["api_key"]).http
    assert scraper.get("/metrics").status_code == 200

    site.run("key", "revoke", issued["id"])

    assert scraper.get("/metrics").status_code == 401


def test_no_secret_and_nothing_that_a_caller_wrote_is_in_a_log_or_a_label(serving, shop):
    site, mark = serving, "whatTheCallerWrote"
    with renamed(site, "disputes"):
        eventually(lambda: site.client(shop.key).http.get("/v1/disputes").status_code == 500)
    for path in (f"/console/welcome?token={mark}", f"/console/{mark}", f"/{mark}", "/v1/payments/"):
        shop.http.get(f"{path}{shop.key}", headers={"Cookie": f"session={mark}"})
    shop.http.request("PROPFIND", "/v1/payments", headers={"X-Request-Id": shop.key})
    shop.http.post("/webhooks/alpha", content=mark, headers={"Stripe-Signature": f"t=1,v1={mark}"})
    shop.http.post(f"/webhooks/{mark}", content=mark)
    metrics = scrape(site, 1).text
    assert site.server.stop() == 0

    logs = str([lines_of(each) for each in site.stopped + site.servers])
    kept = [each.read_text().strip() for each in (site.folder / "secrets").iterdir()]
    assert "'route': '/webhooks/{provider}'" in logs and "Traceback" in logs
    for secret in (mark, "PROPFIND", shop.key, site.admin_key, PASSWORD, *kept):
        assert secret not in logs + metrics
