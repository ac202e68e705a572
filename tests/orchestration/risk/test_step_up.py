"""A payment that the fraud check admits only with 3-D Secure is never kept without it."""

import httpx
import pytest

from tests.devtools.sandbox.process import SandboxProcess
from tests.infra.providers.test_adyen_checkout import RETURN_URL, SHOPPER, pass_challenge, pay
from tests.orchestration.risk.support import use_vendor
from tests.site import Site, checked


@pytest.fixture(scope="module")
def shared_site(postgres, tmp_path_factory):
    with (
        SandboxProcess() as sandbox,
        Site(tmp_path_factory.mktemp("site"), sandbox, postgres) as site,
    ):
        use_vendor(site, bands=[{"name": "all", "vendor": "skipped", "default": "step_up"}])
        site.serve()
        yield site


@pytest.fixture
def account(site):
    yield lambda **settings: site.sandbox.post("gamma/account", **settings)
    site.sandbox.post("gamma/account")


@pytest.mark.parametrize("reported", [True, False])
@pytest.mark.parametrize("fault", ["none", "drop_response"])
def test_an_approval_without_authentication_is_voided(site, shop, account, reported, fault):
    account(three_d_secure=False, three_d_secure_result=reported)
    site.sandbox.fault("gamma", fault, count=1)
    payment = shop.pay(via=["gamma"], return_url=RETURN_URL)
    assert shop.wait_for(payment, "failed")["reason"] == "not_authenticated"
    assert [charge["status"] for charge in site.charges(payment)] == ["voided"]
    assert shop.balance() == (0, 0, 0)


@pytest.mark.parametrize("reported", [True, False])
def test_an_approval_after_a_challenge_is_kept(shop, account, reported):
    account(three_d_secure_result=reported)
    payment = pay(shop, shopper=SHOPPER, return_url=RETURN_URL)
    pass_challenge(shop, payment)
    shop.wait_for(payment, "captured")


def test_without_a_browser_it_goes_to_a_provider_that_needs_none(site, shop):
    alone = shop.wait_for(pay(shop, return_url=RETURN_URL), "failed")
    assert alone["attempts"][0]["decline_code"] == "browser_info_required"

    both = pay(shop, method={"provider_tokens": {"beta": "pm_card_visa"}}, return_url=RETURN_URL)
    assert shop.wait_for(both, "requires_action")["attempts"][-1]["provider"] == "beta"
    assert site.charges(alone) == site.charges(both) == []


def test_a_card_setup_is_challenged_and_announced_once_it_has_its_score(shop):
    method = {
        "provider_tokens": {"alpha": "pm_card_visa"},
        "provider_customers": {"alpha": "cus_a"},
    }
    body = {"currency": "USD", "save_for": "recurring", "return_url": RETURN_URL}
    setup = checked(shop.post("/v1/card_setups", body | {"payment_method": method}))
    url = shop.wait_for(setup, "requires_action")["next_action"]["url"]
    httpx.post(url, data={"outcome": "approve"}, trust_env=False, verify=False)
    assert shop.wait_for(setup, "saved")["card"]["saved_token"]
    events = [each["type"] for each in shop.everything("/v1/events")]
    assert sorted(events) == ["payment.requires_action", "payment.saved"]
