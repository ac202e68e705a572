"""One contract for every adapter, judged by the books of the running sandbox."""

import json
from urllib.parse import parse_qsl, urlsplit

import httpx
import pytest

from domain.core.values import MILLISECOND, SECOND
from domain.payments.providers import DisputeEvent
from infra.providers import registry
from tests.devtools.sandbox.process import SandboxProcess
from tests.infra.providers.rig import Rig, now

BACK = "https://shop.invalid/back?order=1"
DONE = {
    "authorize": ("authorized", 0, 0),
    "capture": ("captured", 400, 0),
    "void": ("voided", 0, 0),
    "refund": ("captured", 1000, 400),
}
actions = pytest.mark.parametrize("action", DONE)


@pytest.fixture(scope="module")
def sandbox():
    with SandboxProcess() as running:
        yield running


@pytest.fixture(params=registry.protocols())
async def rig(request, sandbox):
    name = next(n for n, each in sandbox.providers.items() if each["protocol"] == request.param)
    started = await Rig(sandbox, name).start()
    yield started
    await started.stop()


async def test_check_passes_and_a_wrong_key_does_nothing(rig):
    assert [finding for finding in await rig.provider.check() if not finding.ok] == []
    stranger = rig.connect(api_key="sk_test_wrong")
    findings, answer = await stranger.check(), await stranger.send(rig.call())
    await stranger.close()
    assert not all(finding.ok for finding in findings)
    assert (answer.outcome, rig.charges()) == ("not_processed", [])


async def test_a_hold_is_told_alike_by_answer_and_by_webhook(rig):
    made = rig.call(token="pm_card_de", descriptor="SHOP 1", mcc="5411")
    answer = await rig.provider.send(made)
    assert (answer.outcome, answer.card_brand, answer.card_country) == ("approved", "visa", "DE")
    (report,) = await rig.heard()
    assert (report.action, report.reference) == ("authorize", made.instruction.reference)
    assert (report.amount, report.currency) == (1000, "EUR")
    assert (report.answer, report.approval_ref) == (answer, answer.provider_ref)


async def test_a_sale_says_truly_how_much_it_captured(rig):
    answer = await rig.provider.send(rig.call(capture=True))
    assert (answer.outcome, answer.captured) == ("approved", rig.books()[1])


@actions
async def test_a_resend_does_the_work_once(rig, action):
    made = await rig.ready_for(action)
    first, again = await rig.finish(made), await rig.finish(made)
    assert (first.outcome, first, rig.books()) == ("approved", again, DONE[action])


@pytest.mark.parametrize(
    ("currency", "amount", "on_the_wire"),
    [
        ("JPY", 10000, {"stripe": 10000, "adyen": 10000}),
        ("ISK", 500, {"stripe": 50000, "adyen": 50000}),
        ("CLP", 500, {"stripe": 500, "adyen": 50000}),
        ("IDR", 50000, {"stripe": 50000, "adyen": 500}),
        ("KWD", 1230, {"stripe": 1230, "adyen": 1230}),
    ],
)
async def test_amounts_cross_in_the_providers_units(rig, currency, amount, on_the_wire):
    await rig.sale(amount=amount, currency=currency)
    assert rig.books()[1] == on_the_wire[rig.protocol]
    assert {(each.amount, each.currency) for each in await rig.heard()} == {(amount, currency)}


@pytest.mark.parametrize(
    ("token", "kind"),
    [
        ("pm_card_chargeDeclined", "soft"),
        ("pm_card_chargeDeclinedInsufficientFunds", "hard"),
        ("pm_card_chargeDeclinedStolenCard", "hard"),
    ],
)
async def test_a_decline_is_classed_alike_by_answer_and_by_webhook(rig, token, kind):
    answer = await rig.provider.send(rig.call(token=token))
    assert (answer.outcome, answer.decline, answer.outage) == ("declined", kind, False)
    assert [report.answer for report in await rig.heard()] == [answer]


async def test_an_unknown_token_charges_nothing(rig):
    answer = await rig.provider.send(rig.call(token="pm_nobodys"))
    assert (answer.outcome, rig.charges()) == ("rejected", [])


@actions
@pytest.mark.parametrize("fault", ["drop_response", "bad_gateway", "error_500", "hang"])
async def test_what_ran_unanswered_is_unknown_and_then_learned(rig, action, fault):
    made = await rig.ready_for(action)
    rig.fault(fault, count=1, seconds=1)
    lost = await rig.provider.send(
        made._replace(timeout=300 * MILLISECOND) if fault == "hang" else made
    )
    assert (lost.outcome, lost.outage) == ("unknown", True)
    assert (await rig.provider.send(made)).outcome in ("approved", "pending", "unknown")
    assert rig.books() == DONE[action]
    if rig.provider.has_lookup:
        assert (await rig.provider.look_up(made)).outcome == "approved"
    else:
        assert [each.answer.outcome for each in await rig.heard_of(action)] == ["approved"]


@actions
@pytest.mark.parametrize("fault", ["drop_request", "rate_limit"])
async def test_what_did_not_run_is_not_found_and_can_be_sent_again(rig, action, fault):
    made = await rig.ready_for(action)
    before = rig.charges()
    rig.fault(fault, count=1)
    allowed = ("unknown",) if fault == "drop_request" else ("unknown", "not_processed")
    assert (await rig.provider.send(made)).outcome in allowed
    found = await rig.provider.look_up(made)
    assert found.outcome == ("absent" if rig.provider.has_lookup else "unknown")
    assert rig.charges() == before
    assert ((await rig.finish(made)).outcome, rig.books()) == ("approved", DONE[action])


async def test_a_provider_that_is_down_was_provably_not_asked(rig):
    rig.fault("down")
    answer, found = await rig.provider.send(rig.call()), await rig.provider.look_up(rig.call())
    assert (answer.outcome, answer.outage, found.outcome) == ("not_processed", True, "unknown")
    assert rig.charges() == []


@pytest.mark.parametrize(
    ("first", "second"), [("capture", "capture"), ("capture", "void"), ("void", "capture")]
)
async def test_a_spent_hold_declines_what_comes_next(rig, first, second):
    rig.sandbox.post("gamma/account", multiple_partial_captures=False)
    try:
        made = await rig.ready_for(first)
    finally:
        rig.sandbox.post("gamma/account")
    await rig.finish(made)
    late = rig.call(second, approval_ref=made.instruction.approval_ref, amount=400)
    assert ((await rig.finish(late)).outcome, rig.books()) == ("declined", DONE[first])


async def test_a_refund_of_more_than_is_left_is_declined(rig):
    held = await rig.sale()
    refunds = [rig.call("refund", approval_ref=held, amount=600) for _ in range(2)]
    assert [(await rig.finish(made)).outcome for made in refunds] == ["approved", "declined"]
    assert rig.books() == ("captured", 1000, 600)


async def test_an_expired_hold_is_reported_and_cannot_be_captured(rig):
    held = await rig.hold()
    rig.control(f"charges/{rig.charges()[0]['id']}/expire")
    heard = [(each.answer.outcome, each.approval_ref) for each in await rig.heard_of("authorize")]
    assert ("voided", held) in heard
    assert (await rig.finish(rig.call("capture", approval_ref=held))).outcome == "declined"


async def test_a_refund_that_fails_later_is_reversed(rig):
    done = await rig.finish(await rig.ready_for("refund"))
    rig.control(f"refunds/{done.provider_ref}/fail")
    heard = [(each.answer.outcome, each.answer.provider_ref) for each in await rig.heard()]
    assert ("reversed", done.provider_ref) in heard


async def test_a_refund_made_in_the_dashboard_is_reported(rig):
    held = await rig.sale()
    rig.control(f"charges/{rig.charges()[0]['id']}/refund", amount=250)
    heard = {(r.answer.outcome, r.amount, r.approval_ref) for r in await rig.heard_of("refund")}
    assert heard == {("approved", 250, held)}


@pytest.mark.parametrize(
    ("steps", "status", "taken"),
    [
        ([], "open", 1015),
        (["lost"], "lost", 1015),
        (["won"], "won", 0),
        (["won", "second_chargeback"], "lost", 1015),
    ],
)
async def test_a_disputes_movements_add_up_to_the_providers(rig, steps, status, taken):
    held = await rig.sale()
    opened = rig.control(f"charges/{rig.charges()[0]['id']}/dispute", amount=1015)
    newest = opened
    for outcome in steps:
        newest = rig.control(f"disputes/{opened['id']}", outcome=outcome)
    claimed = [each for notice in await rig.notices() for each in rig.provider.parse(notice)]
    for reports in (claimed, await rig.heard()):
        disputes = [report for report in reports if isinstance(report, DisputeEvent)]
        assert {report.approval_ref for report in disputes} == {held}
        moved = {(d.dispute_ref, m.key, m.amount) for d in disputes for m in d.movements}
        assert sum(amount for *_, amount in moved) == taken == rig.charges()[0]["charged_back"]
        of_newest = [report for report in disputes if report.dispute_ref == newest["id"]]
        top = max(report.stage for report in of_newest)
        assert {report.status for report in of_newest if report.stage == top} == {status}
    assert {report.reference for report in disputes} == {rig.charges()[0]["reference"]}


@pytest.mark.parametrize(("choice", "outcome"), [("approve", "approved"), ("fail", "declined")])
async def test_a_challenge_is_finished_with_what_the_shopper_brings_back(rig, choice, outcome):
    made = rig.call(challenge=True, return_url=BACK)
    asked = await rig.provider.send(made)
    action = json.loads(asked.next_action)
    assert (asked.outcome, action["type"]) == ("requires_action", "redirect")
    assert urlsplit(action["url"]).hostname == "127.0.0.1"
    async with httpx.AsyncClient(trust_env=False, verify=False) as browser:
        back = await browser.post(action["url"], data={"outcome": choice})
    details = dict(parse_qsl(urlsplit(back.headers["location"]).query))
    returned = made._replace(provider_ref=asked.provider_ref, details=details)
    first, again = await rig.provider.send(returned), await rig.provider.send(returned)
    assert (first.outcome, first) == (outcome, again)
    assert first.decline != "soft"
    assert [c["status"] for c in rig.charges()].count("authorized") == (outcome == "approved")


async def test_a_void_of_an_open_challenge_leaves_no_hold(rig):
    made = rig.call(challenge=True, return_url=BACK)
    asked = await rig.provider.send(made)
    answer = await rig.finish(rig.call("void", approval_ref=asked.provider_ref))
    # With no id there is no payment yet, and none is made unless we pass on the details.
    assert answer.outcome == ("approved" if asked.provider_ref else "rejected")
    assert "authorized" not in [charge["status"] for charge in rig.charges()]


async def test_a_challenge_with_nowhere_to_return_is_a_decline(rig):
    answer = await rig.provider.send(rig.call(token="pm_card_threeDSecure2Required"))
    assert (answer.outcome, answer.decline) == ("declined", "authenticate")
    assert "authorized" not in [charge["status"] for charge in rig.charges()]


@pytest.mark.parametrize("initiator", ["shopper", "recurring", "unscheduled"])
async def test_a_saved_card_pays_again(rig, initiator):
    first = await rig.provider.send(rig.call(customer="cus_1", save_for=initiator))
    assert first.saved_token and first.network_transaction_id
    await rig.hold(
        token=first.saved_token,
        customer="cus_1",
        initiator=initiator,
        network_transaction_id=first.network_transaction_id,
    )


async def test_a_settlement_file_names_what_the_answers_named(rig):
    held = await rig.hold()
    captured = await rig.finish(rig.call("capture", approval_ref=held))
    refunded = await rig.finish(rig.call("refund", approval_ref=held, amount=400))
    barest = {"stripe": "default"}.get(rig.protocol)
    lines = rig.sandbox.settle(rig.name, barest)
    for answer in (captured, refunded):
        assert any(name in lines for name in (answer.provider_ref, *answer.aliases))


async def test_a_backfill_lists_what_was_delivered_where_it_can(rig):
    await rig.finish(await rig.ready_for("refund"))
    rig.control(f"charges/{rig.charges()[0]['id']}/dispute")
    window = rig.began, now() + SECOND
    listed = {notice.id: notice async for notice in rig.provider.list_events(*window)}
    swept = [report async for report in rig.provider.list_objects(*window)]
    if not rig.provider.has_lookup:
        assert (listed, swept) == ({}, [])
        return
    for notice in await rig.notices():
        assert rig.provider.parse(listed[notice.id]) == rig.provider.parse(notice)
    assert {*await rig.heard()} <= {*swept}
