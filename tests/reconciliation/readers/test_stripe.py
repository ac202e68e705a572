from hashlib import sha256

import pytest

from domain.settlement.lines import Line
from reconciliation.readers.files import read
from reconciliation.readers.summary import BatchRemainder
from tests.reconciliation.readers.samples import HISTORY, ITEMIZED, edited, without


def test_an_itemized_row_becomes_a_line_with_every_id_and_no_description(context):
    charge, refund, yen, dispute = context.lines(ITEMIZED)
    assert charge == Line(
        key="txn_A1",
        number=2,
        type="charge",
        kind="capture",
        currency="USD",
        gross=125_000,
        fee=3655,
        net=121_345,
        approval_ref="pi_A",
        provider_ref="ch_A",
        aliases=("txn_A1", "ch_A"),
        reference="att_A",
        payment_id="pay_A",
        batch="po_1",
        payout_date="2024-03-15",
        date="2024-03-01",
    )
    assert (refund.kind, refund.gross, refund.provider_ref) == ("refund", -4000, "re_A")
    assert (refund.reference, refund.operation_reference) == ("att_A", "att_R")
    assert (yen.currency, yen.gross, yen.fee, yen.net, yen.batch) == ("JPY", 5000, 180, 4820, None)
    assert (dispute.kind, dispute.gross, dispute.fee) == ("chargeback", -3000, 1500)


def test_the_format_is_known_before_any_line_is_read(context):
    file = read(context.save(HISTORY))
    assert (file.format, file.protocol) == ("stripe_balance_history", "stripe")


def test_both_exports_give_a_line_the_same_key_and_amounts(context):
    def money(rows):
        return {line.key: (line.gross, line.fee, line.net) for line in context.lines(rows)}

    itemized, history = money(ITEMIZED), money(HISTORY)
    for key in ("txn_A1", "txn_A2", "txn_C1"):
        assert itemized[key] == history[key]


def test_a_history_row_shows_its_own_sources_metadata_and_the_shoppers_currency(context):
    _, _, refund, charge = context.lines(HISTORY)
    assert (charge.approval_ref, charge.reference, charge.payment_id) == ("ch_A", "att_A", "pay_A")
    assert (refund.reference, refund.operation_reference) == (None, "att_R")
    assert (refund.presentment_amount, refund.presentment_currency) == (-3680, "EUR")


@pytest.mark.parametrize(
    ("row_type", "source", "amount", "kind"),
    [
        ("refund", "re_A", "-5.00", "refund_or_partial_capture_reversal"),
        ("adjustment", "du_C", "-5.00", "chargeback"),
        ("adjustment", "dp_C", "5.00", "chargeback_reversal"),
        ("adjustment", "ch_C", "-5.00", "unknown"),
        ("adjustment", "", "-5.00", "unknown"),
        ("transfer", "po_1", "-5.00", "payout"),
        ("transfer", "tr_2", "-5.00", "unknown"),
    ],
)
def test_a_type_with_several_meanings_is_never_guessed(context, row_type, source, amount, kind):
    changes = {"Type": row_type, "Source": source, "Amount": amount, "Net": amount}
    assert context.lines(edited(HISTORY, 2, changes))[0].kind == kind


def test_a_charge_named_as_a_refunds_source_is_the_payment_and_not_the_refund(context):
    refund = context.lines(edited(HISTORY, 4, {"Source": "ch_A"}))[2]
    assert (refund.approval_ref, refund.provider_ref) == ("ch_A", None)


def test_a_default_export_still_names_each_balance_transaction(context):
    line = context.lines([row[:8] for row in ITEMIZED])[0]
    assert (line.aliases, line.approval_ref, line.reference) == (("txn_A1",), None, None)


def test_a_new_row_type_is_an_unknown_line_under_its_own_name(context):
    rows = edited(ITEMIZED, 2, {"reporting_category": "Loyalty_Bonus"})
    first = context.lines(rows)[0]
    assert (first.type, first.kind) == ("loyalty_bonus", "unknown")
    assert context.inspect(rows).net["loyalty_bonus"] == {"USD": 121_345}


@pytest.mark.parametrize("text", ["ada@example.org", "Ada Lovelace", "a\0b", "x" * 129])
def test_a_reference_that_is_free_text_is_left_out(context, text):
    line = context.lines(edited(ITEMIZED, 2, {"payment_metadata[reference]": text}))[0]
    assert (line.reference, line.payment_id) == (None, "pay_A")


def test_a_summary_totals_net_by_type_and_currency_and_hashes_the_file(context):
    summary = context.inspect(ITEMIZED)
    assert summary.lines == 4
    assert summary.net == {
        "charge": {"USD": 121_345, "JPY": 4820},
        "refund": {"USD": -4000},
        "dispute": {"USD": -4500},
    }
    assert summary.sha256 == sha256(context.path.read_bytes()).hexdigest()
    assert (summary.wrong_rows, summary.batch_remainders, summary.unbookable) == (0, [], None)


def test_a_row_that_does_not_add_up_is_read_with_its_problem(context):
    summary = context.inspect(edited(ITEMIZED, 3, {"net": "-40.01"}))
    [wrong] = summary.row_problems
    assert (summary.wrong_rows, wrong.line, summary.unbookable) == (1, 3, None)
    assert wrong.problem.endswith("is -40.00 USD, but net is -40.01 USD")


def test_a_payout_is_checked_against_its_lines_where_the_file_has_its_row(context):
    assert context.inspect(HISTORY).batch_remainders == []
    assert context.inspect(HISTORY[:1] + HISTORY[2:]).batch_remainders == []
    assert context.inspect(HISTORY[:2] + HISTORY[3:]).batch_remainders == [
        BatchRemainder(None, "po_1", "USD", 4500, has_payout=True)
    ]


def test_a_repeated_row_is_reported_and_counts_once_toward_its_payout(context):
    summary = context.inspect([*HISTORY, HISTORY[3]])
    assert [(repeat.line, repeat.key) for repeat in summary.repeats] == [(6, "txn_A2")]
    assert (summary.repeated_keys, summary.batch_remainders, summary.unbookable) == (1, [], None)


def test_one_id_with_two_amounts_makes_a_file_unbookable(context):
    summary = context.inspect(edited(ITEMIZED, 5, {"balance_transaction_id": "txn_A1"}))
    assert "line 5: txn_A1 is on an earlier line too" in summary.unbookable


def test_an_id_in_another_letter_case_would_be_booked_twice_so_is_unbookable(context):
    assert "letter case" in context.unbookable(edited(HISTORY, 3, {"id": "TXN_C1"}))


def test_the_payouts_report_is_refused_because_its_signs_are_the_other_way(context):
    assert "payout_status" in context.refusal(edited(ITEMIZED, 2, {"payout_status": "paid"}))


def test_a_missing_needed_column_is_named(context):
    assert context.refusal(without(ITEMIZED, "fee")).endswith("needed columns are missing: fee")
