"""Holds that are captured in parts, under the faults that matter most to them."""

import pytest

from devtools.simulation.model.judgement import judge
from domain.payments import remainder
from domain.transfers.capture_parts import CaptureParts
from tests.devtools.simulation.support import runs

_IN_PARTS = {"multiple_captures": True, "payments": 3, "seconds": 2}
_MARKET = _IN_PARTS | {"marketplace": True, "shards": 2}


@pytest.mark.parametrize(
    "faults",
    [
        "crash provider_drop_response provider_error_500",
        "capture_failed refund_failed",
        "restore",
    ],
)
def test_captures_with_splits_and_refunds_keep_every_promise(faults):
    parts = 0
    for _, outcome in runs(faults, **_MARKET):
        assert outcome.violations == []
        if (parts := parts + outcome.paths["captured_in_part"]) > 3:
            break
    assert parts > 3


@pytest.mark.parametrize(
    ("promise", "owner", "name"),
    [("P1", remainder, "_release"), ("answers", CaptureParts, "fee_returned")],
    ids=["keep the remainder", "return no fee"],
)
def test_the_model_finds_the_broken_promise(promise, owner, name, monkeypatch):
    monkeypatch.setattr(owner, name, lambda *_: 0)
    verdicts = (judge(run.evidence) for run, _ in runs("", providers=("gamma",), **_IN_PARTS))
    assert any(found.promise == promise for verdict in verdicts for found in verdict)
