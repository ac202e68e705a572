"""A response reaches the provider once, by its own books, whatever is lost on the way.

The real rules and adapters talk to the sandbox in memory.
"""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from devtools.sandbox.stripe import forms
from devtools.sandbox.wire import Request
from domain.core.refusals import RefusalError
from domain.core.values import DAY, HOUR, SECOND
from domain.disputes.commands import AdvanceDispute, RecordDisputeResult, RespondToDispute, next_due
from domain.disputes.events import DeadlineApproaching
from domain.disputes.evidence import Evidence, EvidenceFile, checked
from domain.payments.provider_events import ApplyProviderEvent
from domain.payments.providers import DisputeEvent
from infra.providers.adyen.disputes import AdyenDisputes, disputes_url
from infra.providers.stripe.disputes import StripeDisputes
from infra.providers.transport import NoReplyError, Reply
from orchestration.disputes import ResponseSender
from tests.devtools.sandbox.bench import Bench
from tests.memory import MemoryBooks
from tests.shared import SHARED

PDF, PNG = b"%PDF-1.4 receipt", b"\x89PNG\r\n\x1a\n photo"
EVIDENCE = {
    "alpha": Evidence({"customer_name": "Zoë"}, (EvidenceFile("receipt", "r.pdf", PDF),)),
    "gamma": Evidence({}, (EvidenceFile(None, "r.pdf", PDF),), "SupplyDefenseMaterial"),
}
FAULTS = ("drop_request", "drop_response", "late", "error_500", "error_500_before", "rate_limit")
both_protocols = pytest.mark.parametrize("name", EVIDENCE)


class CrashError(Exception):
    pass


class Rig:
    """One disputed payment. It is its own transport, command bus and store of evidence."""

    def __init__(self, name, days=14):
        self.name, self.bench, self.books = name, Bench(name), MemoryBooks()
        self.bench.pay()
        self.bench.control("POST", f"charges/{self.bench.rows()[0]['id']}/dispute")
        self.client, self.prefix = StripeDisputes(self, self), ""
        if name == "gamma":
            self.client = AdyenDisputes(self, self.bench.provider.merchant_account)
            self.prefix = disputes_url("/v72", live=False)
        self.payment_id, self.stage, self.crashes = self.books.charge(), 0, []
        self.hear("open", respond_by=self.books.now + days * DAY)
        self.ids = {"payment_id": self.payment_id, "dispute_id": self.dispute.id}

    @property
    def dispute(self):
        return self.books.state(self.payment_id).disputes[0]

    @property
    def theirs(self):
        return self.bench.rows("disputes")[0]

    def hear(self, status, stage=None, **fields):
        self.stage += 1
        ref, stage = self.theirs["id"], stage or self.stage
        event = DisputeEvent(
            dispute_ref=ref, status=status, stage=stage, amount=1000, currency="USD", **fields
        )
        approval = self.books.state(self.payment_id).approval
        self.books.do(ApplyProviderEvent(attempt_id=approval, provider="a", report=event))

    def hear_news(self):
        if self.theirs["submissions"] or self.theirs["accepted"]:
            self.hear("lost" if self.theirs["accepted"] else "under_review")

    async def respond(self, kind, evidence=None):
        own_id = "e" if kind == "evidence" else None
        reply = self.books.do(RespondToDispute(kind=kind, evidence_id=own_id, **self.ids))
        if own_id and not reply.replayed:
            rules = await self.client.rules(reply.call)
            self.evidence = checked(evidence or EVIDENCE[self.name], rules, self.name)
        return reply

    async def work(self):
        """Move both clocks to whatever is due next, and do that."""
        wait = max((next_due(self.dispute) or 0) - self.books.now, 0)
        self.books.now += wait
        self.bench.wait(wait / SECOND)
        with suppress(CrashError):
            await ResponseSender(self, lambda _: self.client, self).advance(**self.ids)

    async def submit(self, command):
        if type(command) is RecordDisputeResult and self.crashes and self.crashes.pop():
            raise CrashError
        return self.books.do(command)

    async def load(self, *_, with_files):
        return self.evidence

    async def get(self, path, deadline):
        return self._exchange("GET", path, b"", {})

    async def post(self, path, body, *, content_type, key, deadline):
        headers = {"content-type": content_type, "idempotency-key": key or ""}
        return self._exchange("POST", self.prefix + path, body, headers)

    def _exchange(self, method, path, body, headers):
        key = self.bench.provider.api_key
        headers |= {"authorization": f"Bearer {key}", "x-api-key": key}
        response = self.bench.provider.receive(Request(method, path, "", headers, body)).response
        if response is None:
            raise NoReplyError("connection_lost", maybe_sent=True)
        return Reply(response.status, dict(response.headers), response.body)


@both_protocols
@pytest.mark.parametrize("kind", ["evidence", "accept"])
@hypothesis_settings(max_examples=25)
@given(
    faults=st.lists(st.sampled_from(FAULTS), max_size=3),
    crashes=st.lists(st.booleans(), max_size=4),
)
async def test_a_response_is_carried_out_once_and_known_to_be(name, kind, faults, crashes):
    rig = Rig(name)
    rig.crashes = crashes
    await rig.respond(kind)

    for fault in (*faults, *["none"] * 6):
        rig.bench.fault(fault, seconds=3)
        if rig.dispute.response.status == "pending":
            await rig.work()
    rig.hear_news()
    await rig.work()

    assert [each.status for each in rig.dispute.responses] == ["succeeded"]
    sent = kind == "evidence"
    assert (rig.theirs["submissions"], len(rig.theirs["files"])) == (sent, sent)
    assert rig.theirs["accepted"] is not sent


@both_protocols
async def test_a_dispute_that_was_answered_at_the_provider_gets_nothing_from_us(name):
    rig = Rig(name)
    await rig.respond("evidence")
    rig.bench.provider.backend.books.disputes[rig.theirs["id"]].submissions = 1

    await rig.work()

    assert (rig.dispute.responses[0].status, rig.theirs["submissions"]) == ("failed", 1)


async def test_a_round_takes_one_response_and_a_chargeback_after_an_inquiry_takes_another():
    rig = Rig("alpha")
    rig.hear("inquiry")
    await rig.respond("evidence")
    await rig.work()

    assert (await rig.respond("evidence")).replayed
    with pytest.raises(RefusalError, match="only once"):
        await rig.respond("accept")
    rig.hear("open")
    assert rig.dispute.needs_response and not (await rig.respond("evidence")).replayed


async def test_the_deadline_is_warned_of_once_and_ends_what_could_not_be_sent():
    rig = Rig("alpha", days=4)
    books = rig.books

    def warnings():
        books.do(AdvanceDispute(**rig.ids))
        return sum(type(fact.event) is DeadlineApproaching for fact in books.log)

    books.now += DAY - 1
    assert warnings() == 0
    books.now += 1
    assert warnings() == warnings() == 1

    books.now += 3 * DAY - HOUR
    await rig.respond("accept")
    rig.bench.fault("rate_limit")
    while rig.dispute.response:
        await rig.work()
    assert rig.dispute.responses[0].code == "deadline_passed"
    with pytest.raises(RefusalError, match="Its deadline was"):
        await rig.respond("accept")


def test_the_deadline_is_kept_whichever_of_a_chargebacks_two_events_comes_first():
    rig = Rig("gamma")
    deadline = rig.dispute.deadline
    rig.hear("open")
    assert rig.dispute.deadline == deadline
    rig.hear("under_review")
    rig.hear("open", stage=30)
    assert rig.dispute.deadline is None
    rig.hear("open", stage=20, respond_by=deadline + DAY)
    assert rig.dispute.deadline == deadline + DAY


def files(*kinds, content=PDF):
    return tuple(EvidenceFile(kind, None, content) for kind in kinds)


SUPPLY, COMPELLING = "SupplyDefenseMaterial", "CompellingEvidence"
TOO_MUCH_TEXT = "access_activity_log cancellation_policy_disclosure cancellation_rebuttal "
TOO_MUCH_TEXT += "duplicate_charge_explanation product_description refund_policy_disclosure "
TOO_MUCH_TEXT += "refund_refusal_explanation uncategorized_text"


@pytest.mark.parametrize(
    ("name", "evidence", "why"),
    [
        ("alpha", Evidence({"shoe_size": "9"}), "takes only uncategorized_text"),
        ("alpha", Evidence({"customer_name": "x" * 5_001}), "5,000 characters"),
        ("alpha", Evidence(dict.fromkeys(TOO_MUCH_TEXT.split(), "x" * 20_000)), "150,000"),
        ("alpha", Evidence({}, files("selfie")), "give one of receipt"),
        ("alpha", Evidence({}, files("receipt", content=b"II*\0")), "PDF, JPEG, PNG"),
        ("alpha", Evidence({}, files("receipt", "refund_policy", content=PNG * 170_000)), "4,500"),
        ("gamma", Evidence({}, files("DefenseMaterial"), "NotOffered"), "give one of Supply"),
        ("gamma", Evidence({}, files("TIDorInvoice"), SUPPLY), "type DefenseMaterial"),
        ("gamma", Evidence({}, files("TIDorInvoice"), COMPELLING), "ProofOfDelivery or Card"),
        ("gamma", Evidence({}, files("DefenseMaterial", content=PNG), SUPPLY), "JPEG, TIFF"),
        ("gamma", Evidence({}, files("DefenseMaterial", content=PDF * 130_000), SUPPLY), "2,000"),
    ],
)
async def test_we_refuse_at_once_what_the_provider_would(name, evidence, why):
    rig = Rig(name)
    with pytest.raises(RefusalError, match=why):
        await rig.respond("evidence", evidence)

    rig.evidence = evidence
    await rig.work()

    assert (rig.dispute.responses[0].status, rig.theirs["submissions"]) == ("failed", 0)
    assert rig.dispute.needs_response


@both_protocols
async def test_the_sandbox_takes_nothing_after_the_deadline(name):
    rig = Rig(name)
    await rig.respond("evidence")
    rig.bench.wait(14 * 86_400 + 1)
    await rig.work()
    assert (rig.dispute.responses[0].status, rig.theirs["submissions"]) == ("failed", 0)


@both_protocols
async def test_each_request_fits_the_vendors_specification(name):
    rig, sent = Rig(name), []
    post = rig.post

    async def noting(path, body, **options):
        sent.append((path, body))
        return await post(path, body, **options)

    rig.post, rig.crashes = noting, [True]
    await rig.respond("evidence")
    await rig.work()
    await rig.work()
    await rig.client.accept((await rig.respond("evidence")).call)

    if name == "gamma":
        paths = (spec := specification("adyen/DisputeService-v30.json"))["paths"]
        assert {path for path, _ in sent} == paths.keys()
        requests = [(paths[path], json.loads(body)) for path, body in sent]
    else:
        spec, (path, body) = specification("stripe/spec3.2023-08-16.trimmed.json"), sent[-1]
        form = forms.decode(body)
        assert (path, form.pop("submit")) == (f"/v1/disputes/{rig.theirs['id']}", "true")
        rules = await rig.client.rules(None)
        form["evidence"] |= {field: "x" * most for field, most in rules.text_fields.items()}
        requests = [(spec["paths"]["/v1/disputes/{dispute}"], form)]
    for route, body in requests:
        (content,) = route["post"]["requestBody"]["content"].values()
        Draft202012Validator(content["schema"] | {"components": spec["components"]}).validate(body)
    if name == "alpha":
        known = content["schema"]["properties"]["evidence"]["properties"]
        assert known.keys() == {*rules.text_fields, *rules.defenses[0].file_types}


def specification(name):
    if not (path := SHARED / "providers" / name).is_file():
        pytest.skip("needs the vendors' specifications")
    return json.loads(path.read_text())
