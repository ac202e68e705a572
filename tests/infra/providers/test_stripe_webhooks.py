import json
from contextlib import suppress

import pytest
import stripe as sdk
from hypothesis import given
from hypothesis import strategies as st

from domain.core.values import SECOND
from infra.providers import registry
from infra.providers.stripe.adapter import API_VERSION
from orchestration.providers import (
    BadSignatureError,
    ProviderUnreachableError,
    RawEvent,
    UnreadableWebhookError,
)
from tests.infra.providers.builders import (
    NOW,
    STRIPE_SECRET,
    adapter,
    damaged,
    dispute,
    intent,
    quick,
    recorded,
    refund,
    stripe_event,
    stripe_headers,
    stripe_notice,
)
from tests.infra.providers.scripted import RESET, ok, reply
from tests.shared import needs_shared

STRIPE = adapter("stripe")
BODY = json.dumps(stripe_event("refund.created", refund()), indent=2).encode()
GOOD = stripe_headers(BODY)["stripe-signature"]


def claim(kind, about):
    (report,) = STRIPE.parse(stripe_notice(kind, about))
    return report


def test_a_delivery_that_stripes_library_signs_is_kept_byte_for_byte():
    signature = sdk.WebhookSignature._compute_signature(
        f"1700000000.{BODY.decode()}", STRIPE_SECRET
    )
    notices = STRIPE.verify(BODY, {"stripe-signature": f"t=1700000000,v1={signature}"}, NOW)
    assert notices == (RawEvent("evt_1", "refund.created", "pi_1", BODY, reference="att_1"),)


def test_the_fixed_vector_passes_the_signature_and_fails_only_as_no_event():
    signature = "d95c6b7477fbd7e9f90b1b0ef5f9c7ac25abca5382460e0d988c2b2a5b71b990"
    body = b'{"id":"evt_test_webhook","object":"event"}'
    with pytest.raises(BadSignatureError, match="is signed, but"):
        STRIPE.verify(body, {"stripe-signature": f"t=1700000000,v1={signature}"}, NOW)


def test_any_live_secret_may_match_any_signature():
    rolling = adapter("stripe", webhook_secrets=("whsec_new", STRIPE_SECRET))
    header = GOOD.replace("v1=", f"v0=1,v1={'0' * 64},v1=") + ",destination=x"
    assert rolling.verify(BODY, {"stripe-signature": header}, NOW)
    with pytest.raises(BadSignatureError):
        adapter("stripe", webhook_secrets=()).verify(BODY, {"stripe-signature": header}, NOW)


@pytest.mark.parametrize("direction", [1, -1])
def test_the_tolerance_holds_in_both_directions(direction):
    strict = adapter("stripe", webhook_tolerance_seconds=60)
    assert strict.verify(BODY, stripe_headers(BODY), NOW + direction * 60 * SECOND)
    with pytest.raises(BadSignatureError, match="tolerance"):
        strict.verify(BODY, stripe_headers(BODY), NOW + direction * 61 * SECOND)


@pytest.mark.parametrize(
    ("body", "header"),
    [
        (BODY + b" ", GOOD),
        (BODY, stripe_headers(BODY, "whsec_other")["stripe-signature"]),
        (BODY, GOOD.replace("v1", "v0")),
        (BODY, GOOD.replace("1700000000", "1700000001")),
        (BODY, f"t=1700000001,{GOOD}"),
        (BODY, GOOD.replace("t=1", "t=" + "1" * 5000)),
        (BODY, GOOD[:-1] + "é"),
        (BODY, ""),
    ],
    ids=range(8),
)
def test_anything_altered_is_a_bad_signature(body, header):
    with pytest.raises(BadSignatureError):
        STRIPE.verify(body, {"stripe-signature": header} if header else {}, NOW)


@quick
@given(st.binary(), st.text() | st.text("tv1=,07 "))
def test_noise_is_a_bad_signature_even_when_signed(body, header):
    for headers in ({"stripe-signature": header}, stripe_headers(body)):
        with pytest.raises(BadSignatureError):
            STRIPE.verify(body, headers, NOW)


@quick
@given(
    damaged(stripe_event("payment_intent.succeeded", intent("succeeded")))
    | damaged(stripe_event("charge.dispute.created", dispute()))
)
def test_a_damaged_event_raises_only_what_the_contract_names(event):
    body = json.dumps(event).encode()
    with suppress(BadSignatureError, UnreadableWebhookError):
        (notice,) = STRIPE.verify(body, stripe_headers(body), NOW)
        assert len(STRIPE.parse(notice)) <= 1


def test_an_intent_event_reports_on_the_authorization():
    found = intent("succeeded", 50000, currency="isk", amount_received=20000, latest_charge="ch_1")
    report = claim("payment_intent.succeeded", found)
    assert (report.action, report.reference, report.approval_ref) == ("authorize", "att_1", "pi_1")
    assert (report.amount, report.currency, report.answer.captured) == (500, "ISK", 200)
    assert report.answer.aliases == ("ch_1",)


def test_a_refund_from_the_dashboard_has_no_reference():
    report = claim("refund.created", refund(metadata={}))
    assert (report.action, report.reference, report.approval_ref) == ("refund", None, "pi_1")


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("charge.refunded", {}),
        ("refund.created", {"livemode": True}),
        ("refund.created", {"account": "acct_1"}),
    ],
)
async def test_an_event_that_is_not_for_us_says_nothing(server, stripe, kind, changes):
    notice = stripe_notice(kind, refund(), **changes)
    assert stripe.parse(notice) == await stripe.confirm(notice) == ()
    assert server.connections == 0


@pytest.mark.parametrize("about", [{"id": "re_1"}, refund(amount=150, currency="isk")])
def test_an_event_that_can_never_be_read_is_poison(about):
    with pytest.raises(UnreadableWebhookError):
        claim("refund.created", about)


async def test_confirm_believes_the_object_over_the_event(server, stripe):
    server.play(ok(refund("failed")))
    (report,) = await stripe.confirm(stripe_notice("refund.created", refund()))
    assert (report.answer.outcome, server.seen[0].path) == ("reversed", "/v1/refunds/re_1")


@pytest.mark.parametrize("step", [RESET, reply(500, b""), ok(b"{")])
async def test_a_failed_re_read_can_be_tried_again(server, stripe, step):
    server.play(step)
    with pytest.raises(ProviderUnreachableError):
        await stripe.confirm(stripe_notice("refund.created", refund()))


def test_a_disputes_stage_rises_and_its_movements_keep_their_keys():
    life = [
        (dispute("warning_needs_response", ()), "inquiry"),
        (dispute("needs_response", ()), "open"),
        (dispute("needs_response", (-1015,)), "open"),
        (dispute("under_review", (-1015,)), "under_review"),
        (dispute("lost", (-1015,)), "lost"),
        (dispute("won", (-1015, 1015)), "won"),
        (dispute("appeal_under_review", (-1015, 1015, 0, -1015)), "under_review"),
        (dispute("lost", (-1015, 1015, 0, -1015)), "lost"),
    ]
    reports = [claim("charge.dispute.updated", found) for found, _ in life]
    assert [report.status for report in reports] == [status for _, status in life]
    stages = [report.stage for report in reports]
    assert stages == sorted(set(stages))
    movements = {(each.key, each.amount) for report in reports for each in report.movements}
    assert movements == {("txn_d0", 1015), ("txn_d1", -1015), ("txn_d3", 1015)}


@pytest.mark.parametrize(
    ("settled", "rate", "taken"),
    [(-1235, 1.23456, 1000), (-1235, None, 1000), (1190, 1.19, -1000), (595, 1.19, -500)],
)
def test_a_movement_settled_in_another_currency_is_in_the_payments(settled, rate, taken):
    entry = {"id": "txn_1", "amount": settled, "currency": "usd", "exchange_rate": rate}
    report = claim("charge.dispute.updated", dispute(balance_transactions=[entry]))
    assert [movement.amount for movement in report.movements] == [taken]


@pytest.mark.parametrize(("moved", "status"), [((), "won"), ((-1000,), "lost")])
def test_a_prevented_dispute_is_judged_by_its_money(moved, status):
    assert claim("charge.dispute.closed", dispute("prevented", moved)).status == status


@needs_shared
@pytest.mark.parametrize("kind", registry.webhook_types("stripe"))
def test_stripes_recorded_objects_are_read(kind):
    resources = recorded("stripe/fixtures3.trimmed.json")["resources"]
    if (about := resources.get(kind.split(".")[-2])) is None:
        pytest.skip("Stripe's trimmed fixtures have no such object.")
    if about["object"] == "payment_intent":
        about = about | {"status": "succeeded", "latest_charge": resources["charge"]}
    if about["object"] == "dispute":
        about = about | {"balance_transactions": [resources["balance_transaction"]]}
    event = resources["event"] | {"type": kind, "data": {"object": about}}
    body = json.dumps(event).encode()
    (notice,) = STRIPE.verify(body, stripe_headers(body), NOW)
    (report,) = STRIPE.parse(notice)
    assert (report.amount, report.currency) == (about["amount"], "USD")
    match about["object"]:
        case "payment_intent":
            assert (report.answer.card_brand, len(report.answer.aliases)) == ("visa", 2)
        case "refund":
            assert report.answer.outcome == "approved"
        case "dispute":
            assert (report.status, report.respond_by) == ("inquiry", 1723679999 * SECOND)


@needs_shared
def test_every_dispute_status_of_the_pinned_version_has_a_stage():
    statuses = recorded(f"stripe/fields.{API_VERSION}.json")["objects"]["dispute"]["status"]
    stages = [claim("charge.dispute.updated", dispute(s, ())).stage for s in statuses["values"]]
    assert sorted(stages) == list(range(1, len(stages) + 1))
