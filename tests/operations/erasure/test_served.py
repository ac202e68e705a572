"""Redacting, and answering disputes, in an installation of two shards."""

import asyncio
from base64 import b64decode, b64encode
from hashlib import sha256

import pytest

from service.erasure import redact_again
from tests.api.console.support import disputed, first_admin, give_bank_details, hidden
from tests.devtools.sandbox.process import SandboxProcess
from tests.operations.erasure.support import found_in, readable
from tests.orchestration.test_payment_methods import SLOW, debit, take
from tests.site import Site, checked, eventually, payment_body


@pytest.fixture(scope="module")
def shared_site(postgres, tmp_path_factory):
    with (
        SandboxProcess() as sandbox,
        Site(tmp_path_factory.mktemp("erasure"), sandbox, postgres) as site,
    ):
        with site.edit() as settings:
            settings["database"]["more_shards"] = [{}]
            settings["payments"]["answer_wait_seconds"] = 1
        site.serve()
        yield site
        assert site.server.errors() == []


@pytest.fixture(scope="module")
def root(shared_site):
    return first_admin(shared_site)


def webhooks_about(site):
    tables = f"{site.schema}_1.inbox NATURAL LEFT JOIN {site.schema}_1.inbox_payloads"
    return f"SELECT state, payload FROM {tables} WHERE subject = %s"


def redact(shop, payment):
    return checked(shop.post(f"/v1/payments/{payment['id']}/redact"))


def test_a_redaction_waits_for_a_challenge_and_takes_the_later_webhooks_too(site):
    shop, url = site.merchant(shard=1), "https://shop.example/back?for=ottoline"
    fields = {"token": "pm_card_threeDSecure2Required", "return_url": url}
    payment = shop.wait_for(shop.pay(metadata={"to": "ottoline"}, **fields), "requires_action")

    hidden_now = redact(shop, payment)

    assert (hidden_now["metadata"], hidden_now["redaction"]) == ({}, "pending")
    assert "ottoline" in readable(site)
    assert site.merchant().post(f"/v1/payments/{payment['id']}/redact").status_code == 404
    shop.cancel(payment)
    shop.wait_for(payment, "canceled", redaction="completed")
    site.sandbox.wait_for_webhooks("alpha")
    intent = payment["attempts"][0]["provider_reference"]
    eventually(lambda: set(site.sql(webhooks_about(site), intent)) == {("done", None)})
    assert "ottoline" not in readable(site)


def test_neither_a_repeat_nor_a_webhook_without_effect_brings_a_shopper_back(site):
    shop, account = site.merchant(shard=1), {"account_holder": "Ignatius Vole"}
    asked, hold = debit("gamma", method=account), shop.pay(capture="manual")
    paid = shop.wait_for(take(shop, asked, "k"), "captured")
    for each in (paid, hold):
        redact(shop, each)
        shop.wait_for(each, redaction="completed")

    assert take(shop, asked, "k")["redaction"] == "completed"
    assert shop.post("/v1/payments", asked | {"amount": 7}, "k").status_code == 422
    details = f"SELECT 1 FROM {site.schema}_1.checkout_details WHERE payment_id = %s"
    assert site.sql(details, paid["id"]) == []
    shop.cancel(hold)

    intent = shop.wait_for(hold, "canceled")["attempts"][0]["provider_reference"]
    about = f"{webhooks_about(site)} AND type = 'payment_intent.canceled'"
    eventually(lambda: site.sql(about, intent) == [("done", None)])


def test_a_pending_debit_s_account_holder_is_hidden_at_once(site):
    # Its redaction stays pending, and another test waits until shard 1 has none.
    shop = site.merchant(shard=0)
    payment = take(shop, debit("alpha", SLOW))
    assert payment["payment_method"]["account_holder"]

    hidden_now = redact(shop, payment)

    method = hidden_now["payment_method"]
    assert (hidden_now["redaction"], method["account_holder"]) == ("pending", None)
    assert method["last4"] is method["mandate"]["ip_address"] is None


def test_deletions_that_a_promotion_lost_are_made_again_and_later_text_is_kept(site):
    shop, left = site.merchant(shard=0), site.merchant("Perpetua", shard=0, payments_enabled=False)
    first, second = (shop.charge(reference="Lysander") for _ in range(2))

    def refund(payment, reason):
        checked(shop.post(f"/v1/payments/{payment['id']}/refunds", {"amount": 1, "reason": reason}))

    refund(first, "Hermione")
    keys = site.sql("TABLE text_keys")
    for each in (first, second):
        redact(shop, each)
        shop.wait_for(each, redaction="completed")
    checked(site.admin.post(f"/v1/merchants/{left.id}/redact"))
    refund(second, "Afterwards")
    for row in keys:
        site.sql("INSERT INTO text_keys VALUES (%s, %s) ON CONFLICT DO NOTHING", *row)

    asyncio.run(redact_again(site.folder, None, lambda _: None))

    words = ["Lysander", "Hermione", "Perpetua", "Afterwards"]
    assert found_in(readable(site), words) == ["Afterwards"]


def test_a_shoppers_payments_are_found_by_customer_or_reference_and_redacted_together(site, root):
    shop, other = site.merchant(shard=1), site.merchant(shard=1)

    def pay(client, customer, **fields):
        body = payment_body(via=["gamma"], **fields)
        body["payment_method"]["provider_customers"] = {"gamma": customer}
        return checked(client.post("/v1/payments", body))["id"]

    hers = [pay(shop, "wilhelmina@example.com") for _ in range(2)]
    his = [pay(shop, "cus-17", reference="Barnaby") for _ in range(2)]
    theirs = pay(other, "cus-17", reference="Barnaby")
    last = [pay(shop, "cus-18", order_id="Cuthbert")]

    def listed(client, **query):
        return [each["id"] for each in client.everything("/v1/payments", **query)][::-1]

    assert (listed(shop, customer="cus-17"), listed(shop, reference="barnaby")) == (his, [])
    asked = {"customer": "wilhelmina@example.com"}
    preview = checked(shop.post("/v1/redactions", asked | {"dry_run": True}))
    assert "e-mail address" in preview["consequences"][0] and listed(shop, **asked) == hers
    assert shop.post("/v1/redactions", {}).status_code == 422
    assert [x["id"] for x in checked(shop.post("/v1/redactions", asked))["data"]] == hers[::-1]
    done = site.json("redact", "payments", "--merchant", shop.id, "--reference", "Barnaby")
    assert done["redacted"] == his[::-1]
    form = {"payments": " ".join(last)}
    assert "its order id" in root.post("/search/redact", preview="1", **form).text
    root.do("/search/redact", **form)

    for each in (*hers, *his, *last):
        shop.wait_for({"id": each}, redaction="completed", reference=None, order_id=None)
    assert listed(shop, **asked) == listed(shop, customer="cus-17") == []
    assert listed(other, reference="Barnaby") == [theirs]
    assert found_in(readable(site), ["wilhelmina", "Cuthbert", "Barnaby"]) == ["Barnaby"]
    pay(other, "cus-19", reference="Barnaby")
    assert len(hidden(root.get("/search", q="BARNABY"), "payments").split()) == 2


def test_a_departed_merchant_is_redacted_with_its_sub_accounts_and_bank_details(site, root):
    words = ["philippa@example.com", "Philippa Quill", "Old Quill"]
    body = {"name": "Old Quill", "shard": 0, "legal_details": {"legal_name": words[1]}}
    shop = checked(site.admin.post("/v1/merchants", body))
    path = f"/v1/merchants/{shop['id']}"
    account = checked(site.admin.http.put(f"{path}/sub_accounts/eu", json={"shard": 1}))
    checked(site.admin.http.patch(path, json={"name": words[0]}))
    give_bank_details(site, site.client("", shop["id"]))
    assert site.admin.get(f"/v1/merchants/{account['id']}")["name"] == words[0]
    assert root.read("/merchants", q="PHILIPPA").count(words[0]) == 2
    assert site.admin.post(f"{path}/redact").json()["code"] == "merchant_is_active"
    checked(site.admin.http.patch(path, json={"payments_enabled": False}))
    assert found_in(readable(site), words) == words

    assert "its bank details" in root.post(f"{path[3:]}/redact", preview="1").text
    root.do(f"{path[3:]}/redact")

    assert found_in(readable(site), words) == []
    assert shop["id"] not in root.get("/merchants", q="PHILIPPA").text
    assert site.sql("SELECT 1 FROM beneficiaries WHERE book = %s", shop["id"]) == []
    for each in (shop, account):
        assert site.admin.get(f"/v1/merchants/{each['id']}")["name"] == shop["id"]


def test_payments_share_the_commits_of_their_keys_and_a_plain_one_has_none(site):
    shop = site.merchant(shard=0)
    requests = "SELECT convert_from(state, 'UTF8')::json->'request'->'sealed'->>'key' FROM events"

    def key_of(payment):
        return site.sql(f"{requests} WHERE stream = %s AND version = 1", payment["id"])[0][0]

    keys = [key_of(shop.pay(reference="r")) for _ in range(4)]

    commits = site.sql("SELECT xmin::text FROM text_keys WHERE subject = ANY(%s)", keys)
    assert len(commits) == 4 > len(set(commits))
    assert key_of(shop.pay()) is None


@pytest.mark.parametrize("provider", ["alpha", "gamma"])
def test_evidence_goes_to_the_provider_whole_and_is_then_redacted(site, provider):
    shop, content = site.merchant(shard=1), b"%PDF-1.4 signed by Leopold " + bytes(1_100_000)
    payment, dispute = disputed(site, shop, provider, respond_in_seconds=3_600)
    path = f"/v1/disputes/{dispute['id']}"
    body = {"files": [{"name": "leopold.pdf", "content": b64encode(content).decode()}]}
    body |= {"text": {"customer_name": "Leopold"}} if provider == "alpha" else {}
    body["defense_reason"] = shop.get(f"{path}/requirements")["defenses"][0]["reason"]

    def events():
        return [each["type"] for each in shop.everything("/v1/events")]

    eventually(lambda: "dispute.deadline_approaching" in events())
    assert shop.get("/v1/disputes", needs_response=True)["data"] == [dispute]
    assert site.merchant().post(f"{path}/evidence", body).status_code == 404
    site.sandbox.fault(provider, "drop_response", count=1)

    first, repeat = (shop.post(f"{path}/evidence", body) for _ in range(2))

    assert not checked(first)["needs_response"] and repeat.headers["Idempotent-Replayed"]
    assert shop.post(f"{path}/accept").json()["code"] == "already_responded"
    eventually(lambda: "dispute.response_succeeded" in events())
    eventually(lambda: shop.get(path)["status"] == "under_review")
    theirs = next(
        x
        for x in site.sandbox.get(f"{provider}/disputes")["data"]
        if x["id"] == dispute["provider_reference"]
    )
    assert theirs["submissions"] == 1
    assert [file["sha256"] for file in theirs["files"]] == [sha256(content).hexdigest()]
    assert b64decode(shop.get(f"{path}/evidence")["files"][0]["content"]) == content
    assert "Leopold" in readable(site)

    checked(shop.http.delete(f"{path}/evidence")) if provider == "alpha" else redact(shop, payment)

    assert shop.http.get(f"{path}/evidence").status_code == 404
    pending = f"SELECT 1 FROM {site.schema}_1_read.redactions WHERE NOT completed"
    eventually(lambda: not site.sql(pending))
    assert found_in(readable(site), ["Leopold", "leopold"]) == []


@pytest.mark.parametrize("provider", ["alpha", "gamma"])
def test_an_accepted_dispute_is_lost_and_its_money_is_taken_once(site, provider):
    shop = site.merchant()
    _, dispute = disputed(site, shop, provider)
    path = f"/v1/disputes/{dispute['id']}"

    assert checked(shop.post(f"{path}/accept"))["response"]["kind"] == "accept"

    eventually(lambda: shop.get(path)["status"] == "lost")
    assert shop.post(f"{path}/accept").headers["Idempotent-Replayed"] == "true"
    assert shop.balance() == (0, 0, 0)
