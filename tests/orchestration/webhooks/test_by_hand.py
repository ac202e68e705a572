"""Unknowns and dead letters, resolved by an operator and judged by the sandbox's books."""

import pytest

from projections.provider_refs import keys_like
from tests.api.console.support import first_admin
from tests.devtools.sandbox.process import SandboxProcess
from tests.reconciliation.support import position
from tests.site import Site, checked, eventually

WHY = ("--why", "ticket 17")


@pytest.fixture(scope="module")
def shared_site(postgres, tmp_path_factory):
    """It neither asks about an unknown nor retries a send, so both wait for a person."""
    with (
        SandboxProcess() as sandbox,
        Site(tmp_path_factory.mktemp("by_hand"), sandbox, postgres) as site,
    ):
        with site.edit() as settings:
            settings["payments"].update(
                max_retries=0, check_first_seconds=3_600, check_longest_seconds=3_600
            )
            settings["breakers"] = {"min_failures": 100}
        site.serve()
        yield site
        assert site.server.errors() == []


def lose_answer(site, provider, mode="drop_response"):
    site.sandbox.delivery(provider, drop=True)
    site.sandbox.fault(provider, mode, count=1)


def unknown_of(site, payment):
    def unknowns():
        listed = site.json("dead-letters", "unknowns")["data"]
        return [each["id"] for each in listed if each["payment_id"] == payment["id"]]

    return eventually(unknowns)[0]


def settle(site, attempt_id, outcome, *options, status=0):
    """Waits until no send of it can be in flight."""
    command = ("dead-letters", "settle", attempt_id, "--outcome", outcome, "--evidence", "seen")

    def answered():
        done = site.run(*command, *options, status=None)
        return "being sent again" not in done.stderr and done

    done = eventually(answered)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def statuses(site, payment):
    return [charge["status"] for charge in site.charges(payment)]


def test_a_card_that_was_declined_is_not_charged_at_the_next_provider(site, shop):
    site.run("provider", "off", "beta", *WHY)
    lose_answer(site, "gamma")
    payment = shop.pay(via=("gamma", "beta"), token="pm_card_chargeDeclinedStolenCard")
    site.run("provider", "auto", "beta", *WHY)
    attempt = unknown_of(site, payment)

    assert "sent to beta" in settle(site, attempt, "declined", "--decline", "soft", "--dry-run")
    assert "is failed" in settle(site, attempt, "declined")
    assert [each["provider"] for each in shop.read(payment)["attempts"]] == ["gamma"]


def test_another_payments_id_is_refused(site, shop):
    (other,) = site.charges(site.merchant().charge(via=("gamma",)))
    lose_answer(site, "gamma")
    attempt = unknown_of(site, shop.pay(via=("gamma",), capture="manual"))
    refusal = settle(site, attempt, "approved", "--provider-ref", other["id"], status=2)
    assert f"is the id of the authorization of {other['payment_id']}" in refusal


def test_what_an_operator_says_is_checked_with_a_provider_that_can_be_read(site, shop):
    lose_answer(site, "alpha")
    payment = shop.pay()
    attempt, (charge,) = unknown_of(site, payment), site.charges(payment)

    refusal = settle(site, attempt, "approved", "--provider-ref", "pi_mistyped", status=2)
    assert f"alpha has the id {charge['payment_intent']}" in refusal
    assert "alpha shows it as approved" in settle(site, attempt, "not_done", status=2)
    # The dashboard's id of the charge will do, and the provider says that it is captured.
    settle(site, attempt, "approved", "--provider-ref", charge["id"])
    assert shop.refund(shop.wait_for(payment, "captured"))["status"] == "succeeded"
    assert site.charges(payment)[0]["refunded"] == 1000


def test_a_mistyped_id_is_corrected_and_what_waits_follows_it(site, shop):
    lose_answer(site, "gamma")
    payment = shop.pay(via=("gamma",), capture="manual")
    attempt, (charge,) = unknown_of(site, payment), site.charges(payment)
    settle(site, attempt, "approved", "--provider-ref", "MISTYPED")
    site.run("provider", "off", "gamma", *WHY)
    shop.capture(payment)

    correct = ("dead-letters", "correct", attempt, "--provider-ref", charge["id"])
    assert "in place of MISTYPED" in site.run(*correct, "--evidence", "seen").stdout
    site.sandbox.heal()
    site.run("provider", "auto", "gamma", *WHY)
    shop.wait_for(payment, "captured")
    assert statuses(site, payment) == ["captured"]
    query = "SELECT payment_id FROM provider_refs WHERE ref_key BETWEEN %s AND %s"
    assert site.sql(query, *keys_like(charge["id"])) == [(attempt.partition("-")[0],)]
    assert site.sql(query, *keys_like("MISTYPED")) == []
    assert site.json("audit", "verify")["problems"] == []


def capture_meeting(site, shop, mode):
    """An automatic payment at gamma whose capture meets this fault."""
    lose_answer(site, "gamma")
    payment = shop.pay(via=("gamma",))
    attempt, (charge,) = unknown_of(site, payment), site.charges(payment)
    site.sandbox.wait_for_webhooks("gamma")
    site.sandbox.fault("gamma", mode)
    settle(site, attempt, "approved", "--provider-ref", charge["id"])
    shop.wait_for(payment, "needs_attention") if mode == "down" else unknown_of(site, payment)
    site.sandbox.heal()
    return payment


def test_a_capture_that_never_ran_is_sent_again_and_the_sale_stands(site, shop):
    payment = capture_meeting(site, shop, "drop_request")
    told = settle(site, unknown_of(site, payment), "not_done")
    assert eventually(lambda: set(statuses(site, payment)) - {"authorized"}) == {"captured"}
    assert "A new capture of 10.00 USD is sent to gamma." in told


def test_a_capture_that_was_wrongly_settled_as_done_is_reversed(site, shop):
    payment = capture_meeting(site, shop, "drop_request")
    settle(site, capture := unknown_of(site, payment), "approved")
    root, before = first_admin(site, "reverser"), shop.balance()
    assert "Correct the recorded outcome" in root.read(f"/payments/{payment['id']}")
    preview = root.post(f"/unknowns/{capture}/settle", outcome="not_done", preview="1").text
    assert ("Capture reversed" in preview, before) == (True, (1_000, 0, 0))

    settle(site, capture, "not_done")
    eventually(lambda: statuses(site, payment) == ["voided"])
    assert (shop.read(payment)["status"], shop.balance()) == ("failed", (0, 0, 0))
    assert site.json("audit", "verify")["problems"] == []


def test_giving_up_a_capture_leaves_the_hold_to_its_merchant(site, shop):
    payment = capture_meeting(site, shop, "down")
    site.run("dead-letters", "cancel", payment["id"], *WHY)
    assert (shop.read(payment)["status"], statuses(site, payment)) == ("authorized", ["authorized"])
    shop.capture(payment)
    shop.wait_for(payment, "captured")


def test_every_way_in_says_first_that_a_sale_is_voided(site, shop):
    payment = capture_meeting(site, shop, "down")
    root, path = first_admin(site), f"/v1/dead_letters/{payment['id']}/cancel"
    assert payment["id"] in [each["id"] for each in site.admin.get("/v1/dead_letters")["data"]]
    assert "Void it" in root.read(f"/payments/{payment['id']}")
    before, body = position(site), {"why": "out of stock", "void": True}

    previews = [
        site.json("dead-letters", "cancel", payment["id"], "--void", "--dry-run", *WHY),
        checked(site.admin.post(path, body | {"dry_run": True})),
        root.post(f"/dead-letters/{payment['id']}/cancel", hold="void", preview="1").json(),
    ]
    assert all("The hold of 10.00 USD at gamma is voided." in str(each) for each in previews)
    assert position(site) == before
    assert checked(site.admin.post(path, body)) == previews[1]
    shop.wait_for(payment, "canceled")
    assert statuses(site, payment) == ["voided"]


def test_a_payment_is_not_canceled_while_its_hold_is_on_the_card(site, shop):
    payment = shop.pay(capture="manual")
    site.sandbox.fault("alpha", "rate_limit", count=1)
    shop.cancel(payment)
    shop.wait_for(payment, "needs_attention")
    told = site.run("dead-letters", "cancel", payment["id"], *WHY).stdout
    assert (shop.read(payment)["status"], statuses(site, payment)) == (
        "needs_attention",
        ["authorized"],
    )
    assert "on the shopper's card" in told

    site.sandbox.post(f"alpha/charges/{site.charges(payment)[0]['id']}/expire")
    shop.wait_for(payment, "canceled")
    assert site.admin.get("/v1/cases", payment_id=payment["id"], status="open")["data"] == []
