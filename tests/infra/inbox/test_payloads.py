"""Payloads are compressed without loss, in a format that never changes."""

import json
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infra.inbox import payloads
from infra.providers.stripe.webhooks import delivered
from orchestration.providers import RawEvent
from tests.orchestration.webhooks.rig import Rig
from tests.shared import SHARED, needs_shared

NAMES = st.text("ab_", min_size=1, max_size=3)
PIECES = st.sampled_from([b"a", b"b", b"_", b"\x01", b"\x02", b"\x03"]) | st.binary(max_size=4)


@given(NAMES, NAMES, st.lists(PIECES).map(b"".join))
def test_any_payload_comes_back_byte_for_byte(event_id, subject, payload):
    event = RawEvent(event_id, "type", subject, payload)
    assert payloads.unpack(*event[:3], payloads.pack(event), payloads.FORMAT) == event


def test_the_dictionary_is_the_one_that_stored_payloads_need():
    assert sha256(payloads.dictionary()).hexdigest()[:16] == "0ab2154d0c6510bb"


@pytest.mark.parametrize("provider", ["alpha", "gamma"])
async def test_the_sandbox_s_webhooks_take_under_250_bytes(provider):
    rig = Rig(provider)
    await rig.charge()
    assert 0 < max(len(payloads.pack(row.raw_event)) for row in rig.inbox.rows) < 250


@needs_shared
@pytest.mark.parametrize("kind", ["payment_intent", "refund", "dispute"])
def test_stripe_s_own_examples_shrink_to_a_third_when_indented_as_it_sends_them(kind):
    examples = json.loads((SHARED / "providers/stripe/fixtures3.trimmed.json").read_text())
    event = examples["resources"]["event"] | {"data": {"object": examples["resources"][kind]}}
    raw_event = delivered(json.dumps(event, indent=2).encode())
    assert len(payloads.pack(raw_event)) < len(raw_event.payload) / 3
