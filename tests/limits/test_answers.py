"""A provider's answer at its limit and far past it, with memory and CPU time capped."""

from tests.limits.caps import capped, needs_caps
from tests.limits.jobs import authorize_each

pytestmark = needs_caps


def test_no_answer_makes_an_adapter_swell_or_wait_for_ever():
    def both(outcome, code):
        return [(outcome, code)] * 2

    assert capped(authorize_each) == {
        "of 8 MiB": both("approved", None),
        "a byte longer": both("unknown", "answer_too_large"),
        "an endless body": both("unknown", "answer_too_large"),
        "endless chunks": both("unknown", "answer_too_large"),
        "endless headers": both("unknown", "answer_too_large"),
        "a slow body": both("unknown", "timeout"),
        "deep nesting": both("unknown", "unreadable_answer"),
        "a long number": both("unknown", "unreadable_answer"),
    }
