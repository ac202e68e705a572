"""The model's checks that no broken guard sets off: a sound run's evidence, with one lie in it."""

from dataclasses import replace

import pytest

from devtools.simulation.model import lines
from devtools.simulation.model.evidence import Call, Loss
from devtools.simulation.model.judgement import judge
from devtools.simulation.model.log import entries_of
from tests.devtools.simulation.support import runs


@pytest.fixture(scope="module")
def sound():
    for run, _ in runs("", merchants=1, providers=("alpha",)):
        evidence = run.evidence
        shown = [call for call in evidence.calls if call.answer.get("status") == "captured"]
        if shown and evidence.providers["alpha"].files:
            assert judge(evidence) == []
            return evidence, shown[0]
    raise AssertionError("No run has a capture and a file.")


def found(evidence, **changes):
    return " ".join(
        f"{each.promise}: {each.detail}" for each in judge(replace(evidence, **changes))
    )


@pytest.mark.parametrize(
    ("kind", "status", "answer", "expected"),
    [
        ("get_payment", 404, {"code": "not_found"}, "acknowledged, and then not found"),
        ("get_payment", 500, {}, "answered with 500"),
        ("refund", 409, {"code": "payment_not_refundable"}, "for nothing"),
        ("refund", 422, {"code": "idempotency_key_reused"}, "for nothing"),
        ("capture", 422, {"code": "amount_too_large"}, "for nothing"),
        ("get_payment", 200, {"status": "authorized"}, "was captured and then authorized"),
        ("get_payment", 200, {"attempts": []}, "lost its attempt"),
        # True at first, and stale once a capture has been acknowledged.
        ("get_balances", 200, {"data": []}, "which it had not then"),
    ],
)
def test_a_later_answer_that_cannot_be_right_is_found(sound, kind, status, answer, expected):
    evidence, captured = sound
    about, at = captured.answer["id"], captured.returned
    answer = captured.answer | answer if (kind, status) == ("get_payment", 200) else answer
    lie = Call(
        captured.merchant, kind, at + 0.1, at + 0.2, status, answer, "k", about, {"amount": 1}
    )
    assert expected in found(evidence, calls=[*evidence.calls, lie])


def test_a_payment_that_was_refused_may_not_show_but_one_without_an_answer_may(sound):
    evidence, captured = sound

    def told(status):
        return [
            call._replace(status=status, answer={"code": "no_eligible_provider"})
            if call.kind == "pay" and call.answer.get("id") == captured.answer["id"]
            else call
            for call in evidence.calls
        ]

    assert "every request for it was refused" in found(evidence, calls=told(422))
    assert found(evidence, calls=told(503)) == ""


def test_a_log_that_was_changed_or_copied_wrongly_is_found(sound):
    evidence, log = sound[0], list(sound[0].log)
    assert "does not follow" in found(evidence, log=log[:3] + log[4:])
    assert "earlier writer" in found(evidence, log=[*log[:-1], log[-1] | {"term": 0}])
    assert "middle of a commit" in found(evidence, log=log[:3])
    assert "not a beginning" in found(evidence, copies={"a standby": log[1:]})
    assert found(evidence, copies={"a standby": log[:5]}) == ""


def test_read_models_that_are_not_the_logs_are_found(sound):
    evidence = sound[0]
    emptied = {name: each._replace(balances=[]) for name, each in evidence.merchants.items()}
    assert "P5: the read models" in found(evidence, rebuilt=emptied)
    assert "its log gives" in found(evidence, merchants=emptied)


def test_what_a_provider_holds_and_we_do_not_is_found_and_the_reverse(sound):
    evidence, books = sound[0], sound[0].providers["alpha"]
    charge = next(each for each in books.charges if each["status"] == "captured")
    stray = charge | {"id": "ch_stray", "reference": "stray", "refunded": 0}

    def with_books(late=0, **changes):
        return found(evidence, providers={"alpha": books._replace(**changes)}, late_requests=late)

    unknown = stray | {"payment_id": "pay_unknown"}
    assert "which we do not have" in with_books(charges=[*books.charges, unknown])
    assert "standing charges" in with_books(late=2, charges=[*books.charges, stray, stray])
    undone = {"alpha": books._replace(charges=[*books.charges, stray | {"captured": 0}])}
    for body, excused in ((charge["payment_id"].encode(), True), (b"pay_another", False)):
        verdict = found(evidence, providers=undone, late_requests=1, late_bodies=[body])
        assert ("second charge" not in verdict) == excused
    assert "P1: we have" in with_books(charges=[c for c in books.charges if c is not charge])
    assert "without a line" in with_books(files=[])


@pytest.mark.parametrize(("amount", "is_found"), [(-500, False), (-499, True)])
def test_a_case_may_stay_open_only_for_what_a_provider_has_paid_back_twice(sound, amount, is_found):
    evidence, _ = sound
    alpha = evidence.providers["alpha"]
    twice = {"reference": "surplus", "captured": 500, "refunded": 500, "charged_back": 500}
    alpha = alpha._replace(charges=[*alpha.charges, {**alpha.charges[0], **twice}])
    case = {"kind": "suspense_balance", "subject": "surplus", "amount": amount, "summary": ""}

    said = found(evidence, providers={**evidence.providers, "alpha": alpha}, open_cases=[case])

    assert ("a case is open" in said) == is_found


@pytest.mark.parametrize(
    ("lost", "refunded", "is_found"),
    [(["", "-r1"], 500, False), (["-r1"], 500, False), (["", "-r1"], 100, True), ([""], 500, True)],
)
def test_a_case_may_stay_open_for_an_adopted_charge_only_if_a_lost_log_had_refunded_it(
    sound, lost, refunded, is_found
):
    evidence, _ = sound
    alpha = evidence.providers["alpha"]
    charge = alpha.charges[0] | {"captured": 500, "refunded": refunded}
    refund = {
        "id": "re_1",
        "charge_id": charge["id"],
        "payment_id": charge["payment_id"],
        "status": "succeeded",
        "currency": charge["currency"],
        "amount": refunded,
        "reference": f"{charge['reference']}-r1",
        "failures": 0,
    }
    rows = [
        {
            "stream": charge["reference"] + suffix,
            "version": 1,
            "topic": "attempt.operation_opened.v1",
            "state": "{}",
            "book": "",
        }
        for suffix in lost
    ]
    case = {"kind": "conflicting_reports", "subject": "ref_1", "amount": 500, "summary": ""}

    said = found(
        evidence,
        providers={"alpha": alpha._replace(charges=[charge], refunds=[refund])},
        loss=Loss(0, rows),
        open_cases=[case | {"payment_id": charge["payment_id"]}],
    )

    assert ("a case is open" in said) == is_found


def test_the_line_of_a_surplus_charge_may_not_release_the_money_of_the_kept_one(sound):
    evidence, _ = sound
    alpha, entries = evidence.providers["alpha"], entries_of(evidence.log)
    release = next(each for each in entries if each.kind == "release")
    paid = [each for each in alpha.charges if each["payment_id"] == release.payment_id]
    kept = paid[0] | {"id": "ch_unsettled", "reference": "kept", "captured": 500}
    evidence = replace(
        evidence, providers={"alpha": alpha._replace(charges=[*alpha.charges, kept])}
    )
    surplus = [
        release._replace(kind="surplus_charge", source=each["reference"], postings=[])
        for each in paid
    ]

    assert list(lines.check(evidence, entries)) == []
    [violation] = lines.check(evidence, [*entries, *surplus])
    assert "pending, and no line for" in violation.detail


def loss_of(*streams):
    first = {"version": 1, "topic": "attempt.operation_opened.v1", "state": "{}", "book": ""}
    return Loss(0, [first | {"stream": each} for each in streams])


def refund_of(charge, reference):
    copied = {name: charge[name] for name in ("payment_id", "currency")}
    own = {"id": "re_1", "status": "succeeded", "amount": 500, "failures": 0}
    return copied | own | {"charge_id": charge["id"], "reference": reference}


@pytest.mark.parametrize(("late", "is_found"), [("found-r1", False), ("found", True), ("", True)])
def test_a_check_may_adopt_a_surplus_only_if_its_refund_was_late(sound, late, is_found):
    evidence, _ = sound
    alpha = evidence.providers["alpha"]
    charge = alpha.charges[0] | {"reference": "found", "captured": 500, "refunded": 500}
    alpha = alpha._replace(charges=[charge], refunds=[refund_of(charge, "found-r1")])
    case = {"kind": "conflicting_reports", "subject": "ref_1", "amount": 500, "summary": ""}

    said = found(
        evidence,
        providers={"alpha": alpha},
        loss=loss_of("found", "found-r1"),
        late_bodies=[late.encode()],
        open_cases=[case | {"payment_id": charge["payment_id"]}],
    )

    assert ("a case is open" in said) == is_found


@pytest.mark.parametrize(
    ("lost", "second", "is_found"),
    [
        ("ref_1", {"id": "ch_kept"}, False),
        ("ref_2", {"id": "ch_kept"}, True),
        ("ref_1", {}, True),
        ("ref_1", {"id": "ch_kept", "payment_id": "pay_another"}, True),
    ],
)
def test_only_a_lost_refund_may_run_again_and_only_on_its_payments_other_charge(
    sound, lost, second, is_found
):
    evidence, _ = sound
    alpha = evidence.providers["alpha"]
    refunds = [refund_of(alpha.charges[0] | each, "ref_1") for each in ({}, second)]

    said = found(evidence, providers={"alpha": alpha._replace(refunds=refunds)}, loss=loss_of(lost))

    assert ("made the refund ref_1 2 times" in said) == is_found
