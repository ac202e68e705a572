"""The status, incidents, limits and the doctor, on one installation with two shards."""

import asyncio
import csv
import io
import json
import shutil
import socket
from urllib.parse import urlsplit

import httpx
import pytest
import tomlkit
from psycopg.conninfo import make_conninfo

from domain.core.values import SECOND
from domain.merchants.merchant import CreateMerchant, MerchantProfile
from infra.security.api_keys import new_key
from infra.settings.installation import Installation
from operations.doctor.database import compare_clocks
from projections.shopper_messages import DELAYED
from service.operations import status_board
from service.wiring import open_service
from tests.api.http.test_openapi import conforms
from tests.devtools.sandbox.process import SandboxProcess
from tests.launcher import run_command
from tests.service.support import sub_account
from tests.site import Site, checked, eventually, free_port, payment_body

STRIPE_READS = ("events", "payment_intents", "refunds", "disputes")
SLOW, NARROW = "mer_00000000aaaa", "mer_00000000bbbb"
LIMITS = {SLOW: {"writes_per_second": 1, "burst_seconds": 3}, NARROW: {"writes_in_flight": 2}}
KEYS = {book: new_key("default", "merchant", book) for book in LIMITS}


async def create_limited_merchants(folder):
    async with open_service(Installation.load(folder), serving=False) as service:
        for book, key in KEYS.items():
            profile = MerchantProfile(name=book)
            await service.bus.submit(
                CreateMerchant(merchant_id=book, profile=profile, key_digest=key.digest)
            )


@pytest.fixture(scope="module")
def shared_site(postgres, tmp_path_factory):
    with (
        SandboxProcess() as sandbox,
        Site(tmp_path_factory.mktemp("site"), sandbox, postgres) as site,
    ):
        with site.edit() as settings:
            settings["database"]["more_shards"] = [{}]
            settings["payments"]["answer_wait_seconds"] = 1
            settings["limits"] = {"merchants": LIMITS}
        asyncio.run(create_limited_merchants(site.folder))
        site.serve()
        yield site


def status_when(shop, **states):
    def probe():
        status = shop.get("/v1/status")
        found = {each["name"]: each["status"] for each in status["components"]}
        return states.items() <= found.items() and status

    return eventually(probe)


def public_page(site):
    with httpx.Client(trust_env=False, verify=False) as anybody:
        return anybody.get(f"{site.server.url}/status")


def test_an_outage_shows_by_itself_and_its_report_counts_whom_it_held_up(site):
    shop, admin = site.merchant("=HYPERLINK(1)", shard=0), site.admin
    account = sub_account(site, shop, "north", shard=1)
    bystander = site.merchant("Bystander")
    charged = shop.charge(900, via=["beta"])
    assert status_when(shop, payments="operational")["delayed"] is False
    new = {"title": "Notice", "note": "Looking.", "why": "paged", "impact": "none"}
    incident = checked(admin.post("/v1/incidents", new))

    site.run("provider", "off", "beta")
    shop.pay(70, via=["beta"], instant_goods=True)
    status_when(bystander, payments="delayed")
    waiting = [each.pay(1_000, via=["beta"]) for each in (shop, account)]
    given_up = shop.pay(500, "JPY", via=["beta"])
    shop.refund(charged, 300)
    bystander.charge(via=["alpha"])

    assert (waiting[0]["reason"], waiting[0]["shopper_message"]) == (
        "provider_unavailable",
        DELAYED,
    )
    assert status_when(bystander, payments="delayed", captures_and_refunds="delayed")["delayed"]
    page = public_page(site).text
    assert "Some requests are delayed" in page
    assert not any(word in page for word in ("beta", "mer_", "pay_", "HYPERLINK", "paged"))
    path = f"/v1/incidents/{incident['id']}"
    during = admin.get(f"{path}/report", by="total")["data"]
    assert ("refund", "pending", 300) in [(r["kind"], r["outcome"], r["amount"]) for r in during]

    shop.cancel(given_up)
    site.run("provider", "auto", "beta")
    status_when(shop, payments="operational", captures_and_refunds="operational")
    for each, payment in zip((shop, account), waiting, strict=True):
        each.wait_for(payment, "captured")
    shop.wait_for(charged, amount_refunded=300)
    closed = checked(admin.post(f"{path}/close", {"note": "Over.", "why": "it is back"}))

    report = site.json("incident", "report", incident["id"])
    assert (report["from"], report["to"]) == (closed["started_at"], closed["ended_at"])
    counts = ("merchants_affected", "payments_affected", "payments_in_window")
    assert [report[name] for name in counts] == [1, 4, 5]
    assert [list(row.values())[2:] for row in report["data"]] == [
        ["payment", "JPY", "canceled", 1, 500],
        ["payment", "USD", "captured", 2, 2_000],
        ["payment", "USD", "failed", 1, 70],
        ["refund", "USD", "succeeded", 1, 300],
    ]
    text = admin.http.get(f"{path}/report", params={"format": "csv"}).text
    row = list(csv.DictReader(io.StringIO(text)))[1]
    assert (row["merchant"], row["amount"], row["to"]) == ("'=HYPERLINK(1)", "20.00", report["to"])
    assert shop.id not in json.dumps(admin.get(f"{path}/report", by="total"))
    assert site.json("audit", "verify")["ok"]


def test_an_operators_notes_are_public_as_text_and_who_and_why_are_not(site, shop):
    opened = site.json(
        "incident", "open", "<b>Slow</b>", "--note", "<script>x</script>", "--why", "private"
    )
    path = f"/v1/incidents/{opened['id']}"
    noted = site.admin.post(f"{path}/notes", {"note": "Found it.", "why": "private too"})

    assert conforms(noted, "/v1/incidents/{incident_id}/notes")
    assert [note["actor"][:3] for note in noted.json()["notes"]] == ["key", "cli"]
    eventually(lambda: "Found it." in public_page(site).text)
    answer, page = shop.http.get("/v1/status"), public_page(site)
    assert conforms(answer, "/v1/status")
    assert answer.json()["delayed"]
    assert "&lt;b&gt;Slow" in page.text
    assert not any(word in page.text for word in ("<script", "<b>"))
    assert "private" not in page.text + answer.text
    assert page.headers["content-security-policy"].startswith("default-src 'none'")
    assert shop.post(f"{path}/close", {"note": "n", "why": "w"}).status_code == 403
    for unknown in ("inc_" + "0" * 32, "inc_" + "f" * 32, "%00"):
        answer = site.admin.post(f"/v1/incidents/{unknown}/notes", {"note": "n", "why": "w"})
        assert answer.status_code == 404

    site.run("incident", "close", opened["id"], "--note", "Over.", "--why", "mended")
    assert status_when(shop, payments="operational")["incidents"][0]["status"] == "closed"


async def test_without_the_database_the_status_says_so_and_keeps_the_last_notes(site, monkeypatch):
    monkeypatch.setattr("operations.status.FRESH_SECONDS", 0)
    site.admin.post("/v1/incidents", {"title": "T", "note": "n", "why": "w", "impact": "none"})
    async with open_service(Installation.load(site.folder), serving=False) as service:
        board = status_board(service)
        async with asyncio.timeout(20):
            while (before := await board.read())["delayed"]:  # noqa: ASYNC110
                await asyncio.sleep(0.05)

        found = []
        for shard in reversed(service.shards):
            await shard.database.__aexit__()
            found.append(await asyncio.gather(board.read(), board.read()))

    assert [first["status"] for first, _ in found] == ["delayed", "unavailable"]
    assert all(first is second for first, second in found)
    assert found[1][0]["incidents"] == before["incidents"] != []


def test_a_merchant_and_its_sub_accounts_share_one_rate_and_a_429_uses_up_no_key(site, shop):
    slow = site.client(KEYS[SLOW].secret, SLOW)
    account = sub_account(site, slow, "north", shard=1)
    issued = checked(site.admin.post("/v1/keys", {"role": "merchant", "merchant_id": account.id}))
    own_key = site.client(issued["api_key"])

    def drain_then_pay(client):
        while slow.post("/v1/payments", {}).status_code != 429:
            pass
        answer = client.post("/v1/payments", payment_body(111), f"key-{id(client)}-{len(tries)}")
        tries.append(answer.request.headers["Idempotency-Key"])
        return answer.status_code == 429 and [answer]

    tries = []
    for client in (account, own_key, slow):
        (refused,) = eventually(lambda client=client: drain_then_pay(client), 10)

    assert conforms(refused, "/v1/payments")
    assert (refused.json()["code"], refused.headers["retry-after"]) == ("rate_limited", "1")
    assert slow.http.get("/v1/balances").is_success
    assert shop.charge()["status"] == "captured"
    eventually(lambda: slow.post("/v1/payments", payment_body(222), tries[-1]).status_code == 201)


def test_a_merchant_with_too_much_under_way_is_refused_until_some_of_it_ends(site, shop):
    narrow = site.client(KEYS[NARROW].secret, NARROW)
    address = urlsplit(site.server.url)
    head = (
        f"POST /v1/payments HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {narrow.key}\r\n"
        "Content-Length: 9\r\n\r\n"
    )
    unfinished = [socket.create_connection((address.hostname, address.port)) for _ in range(2)]
    narrow.get("/v1/balances")
    for connection in unfinished:
        connection.sendall(head.encode())

    eventually(lambda: narrow.post("/v1/payments", {}).json()["code"] == "too_many_in_flight")
    assert shop.charge()["status"] == "captured"

    for connection in unfinished:
        connection.close()
    eventually(lambda: narrow.post("/v1/payments", {}).status_code == 422)
    assert [narrow.charge()["status"] for _ in range(3)] == ["captured"] * 3


def examine(folder, *options):
    done = run_command("doctor", "--dir", folder, "--json", *options)
    findings = json.loads(done.stdout)["findings"]
    assert all(bool(each["cure"]) == (each["status"] != "ok") for each in findings)
    return done, {f["check"] for f in findings if f["status"] == "fault"}, findings


def test_the_doctor_passes_a_sound_installation_and_compares_every_clock(site):
    done, faults, findings = examine(site.folder)

    assert (done.returncode, faults) == (0, set())
    clocks = [each["check"].split(":")[0] for each in findings if each["check"].endswith("clock")]
    assert clocks == [
        "database 0",
        "database 1",
        *(f"provider {n}" for n in site.sandbox.providers),
    ]
    assert run_command("doctor", "--dir", site.root / "nothing").returncode == 2


def test_the_doctor_names_every_fault_at_once_and_changes_nothing(site, postgres, tmp_path):
    folder = shutil.copytree(site.folder, tmp_path / "sick")
    secrets, nobody = folder / "secrets", f"127.0.0.1:{free_port()}"
    (secrets / "installation").chmod(0o644)
    (secrets / "alpha.api_key").write_text("sk_test_wrong_secret")
    options = "-c session_replication_role=replica -c synchronous_commit=off"
    (secrets / "database_url").write_text(make_conninfo(postgres, options=options))
    settings = tomlkit.parse((folder / "counterfoil.toml").read_text())
    settings["database"]["more_shards"] = [{}, {}]
    settings["payments"]["answer_wait_second"] = 1
    settings["kafka"] = {"servers": [nobody], "timeout_seconds": 0.5}
    settings["vault"] = {"url": f"http://{nobody}", "key": {"file": "secrets/beta.api_key"}}
    settings["providers"]["gamma"]["api_key"] = {"env": "NOT_SET_ANYWHERE"}
    settings["region"] = {
        "name": "east",
        "peer_url": f"http://{nobody}",
        "witness": {"file": "secrets/database_url"},
    }
    site.sql(f"ALTER TABLE {site.schema}_1.event_log DISABLE TRIGGER append_only")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        settings["providers"]["beta"]["url"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        (folder / "counterfoil.toml").write_text(tomlkit.dumps(settings))
        done, faults, _ = examine(folder, "--timeout", "4")
    site.sql(f"ALTER TABLE {site.schema}_1.event_log ENABLE TRIGGER append_only")

    assert done.returncode == 1
    assert faults == {
        "settings: payments.answer_wait_second",
        "secrets: secret",
        "secrets: providers.gamma.api_key",
        *(f"database {number}: session_replication_role" for number in range(3)),
        "database 1: guards",
        *(f"provider alpha: key reads {kind}" for kind in STRIPE_READS),
        "provider beta",
        "provider gamma",
        "vault: address",
        "kafka: brokers",
        "witness: seat",
        "witness: session_replication_role",
        "peer",
    }
    assert "wrong_secret" not in done.stdout + done.stderr
    assert not site.sql("SELECT 1 FROM pg_namespace WHERE nspname = %s", f"{site.schema}_2")


@pytest.mark.parametrize(("theirs", "status"), [(8, "fault"), (9, "ok"), (16, "ok"), (17, "fault")])
def test_a_slow_answer_is_not_taken_for_a_wrong_clock(theirs, status):
    assert compare_clocks(10 * SECOND, theirs * SECOND, 15 * SECOND).status == status
