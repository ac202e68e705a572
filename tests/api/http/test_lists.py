"""What holds for every list, and for every route that a merchant reads."""

from datetime import datetime, timedelta

import pytest

from tests.api.http.test_openapi import OPERATIONS, conforms, resolved
from tests.devtools.sandbox.process import SandboxProcess
from tests.fuzz.served import furnish
from tests.orchestration.notifications.support import Receiver
from tests.site import Site, checked, eventually

ACCOUNT = "Counterfoil-Account"
TIMES = ("created_at", "timestamp", "opened_at", "started_at", "given_at", "proposed_at")


def is_list(path, operation):
    content = operation["responses"]["200"]["content"].get("application/json", {})
    fields = resolved(content.get("schema", {}))[0].get("properties", {})
    # Balances are one row for each currency, and take `as_of`. Payment methods have no time.
    return "next_cursor" in fields and not path.endswith(("/balances", "/payment_methods"))


READS = {path: operation for method, path, operation in OPERATIONS if method == "get"}
ROLES = {path: each["security"][0]["apiKey"] for path, each in READS.items() if "security" in each}
LISTS = [path for path, operation in READS.items() if is_list(path, operation)]
# This installation has no vault, and the status is nobody's own.
MERCHANTS_OWN = [
    path
    for path, roles in ROLES.items()
    if "merchant" in roles and not path.startswith(("/v1/vault", "/v1/status"))
]
EMPTY_HERE = {
    "/v1/unknowns",
    "/v1/dead_letters",
    "/v1/fraud/reviews",
    "/v1/payout_proposals",
    "/v1/pay_runs",
}
EMPTY_HERE |= {"/v1/merchants/{merchant_id}/write_offs"}


@pytest.fixture(scope="module")
def site(postgres, tmp_path_factory):
    with (
        Receiver() as hooks,
        SandboxProcess() as sandbox,
        Site(tmp_path_factory.mktemp("site"), sandbox, postgres) as site,
    ):
        with site.edit() as document:
            document["notifications"] = {"allow_private_addresses": True}
        site.serve()
        keys, real, _ = furnish(site, hooks.url)
        site.ids = {name: values[0] for name, values in real.items()}
        site.shop = site.client(keys["merchant"], site.ids["merchant_id"])
        site.finance = site.client(keys["finance"])
        deliveries = "/v1/endpoints/{endpoint_id}/deliveries".format_map(site.ids)
        eventually(lambda: site.shop.get(deliveries)["data"])
        yield site
        hooks.shutdown()


def times_of(items):
    return [item[name] for item in items for name in TIMES if name in item]


def without_secrets(document):
    if isinstance(document, list):
        return list(map(without_secrets, document))
    if isinstance(document, dict):
        shown = document.keys() - {"next_action", "url"}
        return {name: without_secrets(document[name]) for name in shown}
    return document


def moved(time, microseconds):
    return (datetime.fromisoformat(time) + timedelta(microseconds=microseconds)).isoformat()


@pytest.mark.parametrize("path", LISTS)
def test_a_list_is_bounded_by_time_with_both_ends_included(site, path):
    client = site.shop if "merchant" in ROLES[path] else site.admin

    def listed(**bounds):
        return client.get(path.format_map(site.ids), **bounds)["data"]

    assert listed(created_to="2020-01-01T00:00:00Z") == []
    assert listed(created_from="2999-01-01T00:00:00Z") == []
    items = listed(created_from="2020-01-01T00:00:00Z", created_to="2999-01-01T00:00:00Z")
    if path in EMPTY_HERE:
        return
    assert items
    for time in times_of(items)[::3]:
        assert set(times_of(listed(created_from=time, created_to=time))) == {time}
        assert all(each > time for each in times_of(listed(created_from=moved(time, 1))))
        assert all(each < time for each in times_of(listed(created_to=moved(time, -1))))


@pytest.mark.parametrize("path", ["/v1/entries", "/v1/events"])
def test_a_bound_holds_over_pages_and_loses_no_row(site, path):
    times = times_of(site.shop.everything(path))
    bounds = {"created_from": times[-2], "created_to": times[1]}
    found, cursor = [], {}
    while cursor.get("cursor", True):
        page = site.shop.get(path, limit=2, **bounds, **cursor)
        found, cursor = found + times_of(page["data"]), {"cursor": page["next_cursor"]}

    assert len(found) > 2
    assert found == [time for time in times if times[-2] <= time <= times[1]]


def test_polling_for_events_keeps_to_the_bounds(site):
    times = times_of(site.shop.everything("/v1/events"))[::-1]
    polled = site.shop.get("/v1/events", after="start", created_from=times[2], created_to=times[4])

    assert times_of(polled["data"]) == [time for time in times if times[2] <= time <= times[4]]


def test_bounds_in_the_wrong_order_are_refused(site):
    bounds = {"created_from": "2027-02-01T00:00:00Z", "created_to": "2027-01-01T00:00:00Z"}
    refused = site.shop.http.get("/v1/payments", params=bounds)

    assert refused.status_code == 422
    assert "created_to is earlier than created_from" in refused.json()["detail"]


def test_a_dispute_is_read_by_its_id_by_its_own_merchant(site):
    path = "/v1/disputes/{dispute_id}".format_map(site.ids)
    answer = site.shop.http.get(path)

    assert conforms(answer, "/v1/disputes/{dispute_id}")
    assert (answer.json()["payment_id"], answer.json()["amount"]) == (site.ids["payment_id"], 100)
    assert site.merchant().http.get(path).status_code == 404
    assert site.shop.http.get("/v1/disputes/dsp_%00").status_code == 404


@pytest.mark.parametrize("path", MERCHANTS_OWN)
def test_an_admin_key_reads_what_the_merchant_reads(site, path):
    url, admin = path.format_map(site.ids), site.admin.http
    url += "?amount=1000&currency=EUR" if path == "/v1/payment_methods" else ""
    if path.endswith("/evidence"):
        checked(site.shop.post(url, {"text": {"customer_name": "Ada"}}))
    as_admin = [{ACCOUNT: site.shop.id}, {}] if "{" in path else [{ACCOUNT: site.shop.id}]

    def read(client, **headers):
        return without_secrets(checked(client.get(url, headers=headers)))

    for headers in as_admin:
        # A worker may change the object between the two reads.
        eventually(lambda h=headers: read(admin, **h) == read(site.shop.http))
    assert "admin" in ROLES[path]
    assert site.finance.http.get(url, headers=as_admin[0]).status_code == 403


def test_an_admin_key_is_told_to_name_a_merchant_that_exists(site):
    admin, other = site.admin.http, site.merchant()
    unnamed = admin.get("/v1/payments")
    payment = "/v1/payments/{payment_id}".format_map(site.ids)

    assert (unnamed.status_code, unnamed.json()["code"]) == (400, "account_required")
    assert ACCOUNT in unnamed.json()["detail"]
    assert admin.get("/v1/balances", headers={ACCOUNT: "mer_00aaaaaaaaaa"}).status_code == 404
    assert admin.get(payment, headers={ACCOUNT: other.id}).status_code == 404
    assert admin.get("/v1/payments/nonsense").status_code == 404
    assert other.http.get("/v1/payments", headers={ACCOUNT: site.shop.id}).status_code == 404


def test_an_admin_key_changes_nothing_of_a_merchants(site):
    admin, headers = site.admin.http, {ACCOUNT: site.shop.id, "Idempotency-Key": "one"}
    statuses = {
        f"{method} {path}": admin.request(
            method, path.format_map(site.ids | {"token": "tok"}), headers=headers, json={}
        ).status_code
        for method, path, operation in OPERATIONS
        if method != "get" and "merchant" in str(operation.get("security"))
    }

    assert {"post /v1/payments", "post /v1/payouts"} <= statuses.keys()
    assert set(statuses.values()) == {403}


def test_dead_webhooks_are_bounded_by_when_they_arrived(site):
    site.sql(
        "INSERT INTO inbox_unfinished (number, received_at, provider, id, type, subject, state)"
        " VALUES (1, 1000000, 'alpha', 'evt_1', 'charge.updated', 'ch_1', 'dead')"
    )
    bounds = dict.fromkeys(("created_from", "created_to"), "1970-01-01T00:00:01Z")
    found = site.admin.get("/v1/dead_letters", kind="webhook", **bounds)["data"]
    earlier = site.admin.get("/v1/dead_letters", kind="webhook", created_to="1970-01-01T00:00:00Z")

    assert ([each["event"] for each in found], earlier["data"]) == (["evt_1"], [])
