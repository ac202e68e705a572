"""`provider certify` against a healthy sandbox, and against misconfigured ones."""

import json
import subprocess
from unittest.mock import AsyncMock, Mock

import httpx
import pytest

from infra.providers import registry
from infra.providers.instructions import auth_failure
from operations.certification.flows import Certification, Options
from tests.launcher import launch
from tests.site import eventually

both_protocols = pytest.mark.parametrize("provider", ["alpha", "gamma"])
FLOWS = {"authorize", "resend", "capture", "void", "refund", "decline", "challenge"}
# Where a webhook never comes, the command waits for all of this.
SHORT_WAIT = ("--wait", 3)


def faults(site, provider, *options):
    report = site.json("provider", "certify", provider, "--method", "card", *options, status=1)
    assert not report["ok"]
    return {step["check"]: step for step in report["steps"] if not step["ok"]}


@pytest.fixture
def subscribe(site):
    """Changes a provider's webhook endpoint for one test."""
    name, changed = site.settings.installation, set()

    def register(provider, path=None, without=None):
        changed.add(provider)
        every = registry.webhook_types(site.settings.providers[provider].protocol)
        url = site.server.url + (path or f"/webhooks/{provider}")
        site.sandbox.remove_webhook(provider, name)
        site.sandbox.register_webhook(provider, name, url, [t for t in every if t != without])

    yield register
    for provider in list(changed):
        register(provider)


@both_protocols
def test_a_healthy_account_passes_and_nothing_is_booked_or_left_standing(site, provider):
    before = site.sql("SELECT count(*) FROM events")
    report = site.json("provider", "certify", provider, "--card-setups")
    checks = {step["check"] for step in report["steps"] if step["ok"]}
    webhooks = {f"{flow} webhook" for flow in FLOWS - {"resend", "challenge"}}
    assert report["ok"]
    assert checks >= FLOWS | webhooks | {"webhook signature", "iDEAL", "Bancontact"}
    assert checks >= {"SEPA Direct Debit result", "SEPA Direct Debit refund"}
    assert checks >= {"multiple captures", "card setup", "card setup webhook"}
    assert ("Apple Pay" in checks) == (provider == "alpha")

    states = "SELECT DISTINCT state FROM inbox WHERE provider = %s"
    eventually(lambda: site.sql(states, provider) == [("ignored",)])
    assert site.sql("SELECT count(*) FROM events") == before
    charges = site.sandbox.charges(provider)
    assert {charge["status"] for charge in charges} == {"captured", "voided", "declined"}
    disputed = {each["charge_id"] for each in site.sandbox.get(f"{provider}/disputes")["data"]}
    assert all(x["captured"] == x["refunded"] or x["id"] in disputed for x in charges)


@both_protocols
def test_a_dispute_is_defended_and_another_is_accepted(site, provider):
    assert site.json("provider", "certify", provider, "--disputes")["ok"]

    defended, accepted = site.sandbox.get(f"{provider}/disputes")["data"]
    assert (defended["submissions"], len(defended["files"]), accepted["accepted"]) == (1, 1, True)


@both_protocols
def test_a_person_can_pass_the_challenge_and_a_redirect_in_a_browser(site, provider, tmp_path):
    token = site.sandbox.post(f"{provider}/wallet_tokens", wallet="google_pay")["token"]
    (tmp_path / "token").write_text(token)
    words = ("provider", "certify", provider, "--browser", "--json", "--dir", site.folder)
    words += ("--method", "card", "--method", "bancontact", "--method", "google_pay")
    words += ("--wallet-token", f"google_pay={tmp_path / 'token'}")
    process = launch("api.cli", *words, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    with process.stdout as output, process.stderr as progress:
        for url in (line for line in map(bytes.decode, progress) if line.startswith("http")):
            httpx.post(url.strip(), follow_redirects=True, trust_env=False, verify=False)
        report = json.loads(output.read())
    assert process.wait() == 0
    passed = {"challenge result", "Bancontact result", "Bancontact refund", "Google Pay"}
    assert passed <= {step["check"] for step in report["steps"]}


@pytest.mark.parametrize(
    ("setting", "check", "named"),
    [
        ("three_d_secure", "challenge", "enable 3D Secure"),
        ("three_d_secure_result", "3-D Secure result", "Include 3D Secure Result"),
        ("raw_acquirer_result", "card network's code", "Add Raw Acquirer Result"),
        ("recurring_details", "saved card's token", "Recurring details"),
        ("network_transaction_reference", "network transaction id", "Network transaction"),
    ],
)
def test_a_setting_that_is_off_at_adyen_is_named(site, setting, check, named):
    site.sandbox.post("gamma/account", **{setting: False})
    try:
        found = faults(site, "gamma")
    finally:
        site.sandbox.post("gamma/account")
    assert list(found) == [check]
    assert named in found[check]["fix"]


def test_an_endpoint_without_the_events_of_card_setups_passes(site, subscribe):
    subscribe("alpha", without="setup_intent.succeeded")
    assert site.json("provider", "certify", "alpha", "--method", "card")["ok"]


@pytest.mark.parametrize("required", [False, True])
async def test_a_key_that_cannot_set_up_cards_fails_only_if_that_is_required(required):
    provider, steps = Mock(endpoint="test", account=None), []
    provider.send = AsyncMock(return_value=auth_failure(403, "http_403"))
    options = Options(
        name="stripe", amount=100, currency="EUR", account=None, timeout=1, wait_seconds=0,
        in_browser=False, with_card_setups=required,
    )  # fmt: skip
    guide = registry.guide("stripe")
    await Certification(provider, guide, None, options, steps.append, print)._save_card()
    assert [(step.ok, "setup intents" in step.fix) for step in steps] == [(not required, True)]


def test_several_captures_that_are_on_only_at_adyen_are_named(site):
    def advice():
        steps = site.json("provider", "certify", "gamma", "--method", "card")["steps"]
        return [step["fix"] for step in steps if step["fix"]]

    site.run("provider", "add", "gamma", "--update", "--no-multiple-captures")
    try:
        (fix,) = advice()
        assert "provider add gamma --update --multiple-captures" in fix
        site.sandbox.post("gamma/account", multiple_partial_captures=False)
        assert not advice()
    finally:
        site.sandbox.post("gamma/account")
        site.run("provider", "add", "gamma", "--update", "--multiple-captures")


def test_an_account_without_the_payment_method_is_named(site):
    site.sandbox.fault("gamma", "misconfigured")
    assert "Payment methods" in faults(site, "gamma")["authorize"]["fix"]


def test_a_merchant_account_that_does_not_exist_is_named(site):
    assert "merchant account" in faults(site, "gamma", "--account", "Nobody")["authorize"]["fix"]


@pytest.mark.parametrize(("provider", "event"), [("alpha", "refund.created"), ("gamma", "REFUND")])
def test_an_event_that_is_not_subscribed_is_named(site, subscribe, provider, event):
    subscribe(provider, without=event)
    assert event in faults(site, provider, *SHORT_WAIT)["refund webhook"]["fix"]


@both_protocols
def test_an_endpoint_that_points_elsewhere_is_named(site, subscribe, provider):
    subscribe(provider, path="/hooks")
    assert f"/webhooks/{provider}" in faults(site, provider, *SHORT_WAIT)["webhook arrival"]["fix"]


def test_wrong_secrets_and_a_stopped_service_are_told_apart(new_site):
    site, secrets = new_site, new_site.folder / "secrets"
    stopped = site.run("provider", "certify", "gamma", status=1).stdout
    assert "FAULT service" in stopped
    assert "counterfoil serve" in stopped

    (secrets / "alpha.webhook_secret").write_text("whsec_of_another_endpoint")
    (secrets / "gamma.webhook_secret").write_text("AB" * 32)
    with site.edit() as settings:
        settings["providers"]["beta"]["webhook_sources"] = ["192.0.2.0/24"]
        # What a backfill fetches must not pass for a delivery.
        settings["webhooks"].update(backfill_every_seconds=1)
    site.serve()
    assert "signing secret" in faults(site, "alpha", *SHORT_WAIT)["webhook signature"]["fix"]
    assert "HMAC key" in faults(site, "gamma", *SHORT_WAIT)["webhook signature"]["fix"]
    assert "webhook_sources" in faults(site, "beta", *SHORT_WAIT)["webhook source"]["fix"]

    for provider, place in (("alpha", "API keys"), ("gamma", "API credentials")):
        (secrets / f"{provider}.api_key").write_text("sk_test_revoked")
        assert all(place in step["fix"] for step in faults(site, provider).values())


def test_live_credentials_are_refused_before_any_request(new_site):
    (new_site.folder / "secrets" / "alpha.api_key").write_text("sk_live_madeup")
    assert "live key" in new_site.run("provider", "certify", "alpha", status=2).stderr
    with new_site.edit() as settings:
        for provider in settings["providers"].values():
            provider["live"] = True
    assert "live account" in new_site.run("provider", "certify", "gamma", status=2).stderr
    assert not any(new_site.sandbox.requests("gamma").values())
