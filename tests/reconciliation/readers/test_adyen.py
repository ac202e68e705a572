import re

import pytest

from domain.settlement.lines import Line
from reconciliation.readers.summary import BatchRemainder
from tests.reconciliation.readers.samples import ADYEN, edited, respelled, without

FEES = ("Commission (NC)", "Markup (NC)", "Scheme Fees (NC)", "Interchange (NC)")


def keys(context, rows):
    return [line.key for line in context.lines(rows)]


def test_a_settled_row_becomes_a_line_with_its_fees_summed(context):
    assert context.lines(ADYEN)[0]._replace(key="") == Line(
        key="",
        number=2,
        type="settled",
        kind="capture",
        currency="EUR",
        gross=120_000,
        fee=950,
        net=119_050,
        presentment_amount=120_000,
        presentment_currency="EUR",
        approval_ref="8816000000000011",
        provider_ref="8816000000000022",
        reference="att_A",
        batch="71",
        account="AcmeEU",
        date="2024-03-14",
    )


def test_debits_are_negative_and_account_rows_keep_no_free_text(context):
    _, _, refund, _, _, fee, payout = context.lines(ADYEN)
    assert (refund.kind, refund.gross, refund.fee, refund.net) == ("refund", -4000, 20, -4020)
    assert refund.operation_reference == "att_R"
    assert (fee.kind, fee.gross, fee.fee, fee.net, fee.provider_ref) == ("fee", -36, 0, -36, None)
    assert (payout.kind, payout.net, payout.provider_ref) == ("payout", -116_246, "TX123456XT")


def test_a_key_is_a_stored_format(context):
    assert keys(context, ADYEN)[0] == "8e21ccc7f8599b4bd1b11f450e7d6bc3.1"
    assert keys(context, ADYEN)[5] == "6152b43800e9a1d515b76c56f887fad3.1"


def test_cost_rows_that_differ_only_in_amount_or_not_at_all_have_their_own_keys(context):
    rows = edited([*ADYEN, ADYEN[4]], 9, {"Net Debit (NC)": "3.27"})
    first = keys(context, rows)
    assert len(set(first)) == 8
    assert sorted(keys(context, rows[:1] + rows[:0:-1])) == sorted(first)
    assert keys(context, rows[:1] + rows[4:6]) == first[3:5]


def test_a_key_does_not_depend_on_report_settings_or_on_how_text_is_saved(context):
    rows = without(ADYEN, "Merchant Reference", "Modification Merchant Reference", "Creation Date")
    rows = edited(rows, 7, {"Modification Reference": "TRANSACTION FEES MA\u0308RZ 2024"})
    rows = edited(rows, 2, {"Batch Number": "71.0", "Psp Reference": '="8816000000000011"'})
    assert keys(context, rows) == keys(context, ADYEN)


@pytest.mark.parametrize(
    "change", [{"Batch Number": "72"}, {"Merchant Account": "AcmeUS"}, {"Type": "RefundFailed"}]
)
def test_the_same_references_in_another_batch_account_or_type_are_another_line(context, change):
    assert keys(context, edited(ADYEN, 4, change))[2] not in keys(context, ADYEN)


def test_a_captures_gross_is_positive_in_whichever_column_it_stands(context):
    rows = edited(ADYEN, 2, {"Gross Debit (GC)": "1200", "Gross Credit (GC)": ""})
    assert context.lines(rows) == context.lines(ADYEN)


@pytest.mark.parametrize(
    ("net", "gross", "is_wrong"),
    [("19.04", 1934, False), ("19.05", 1935, False), ("19.03", 1933, False), ("19.06", 1934, True)],
)
def test_a_converted_row_may_be_one_minor_unit_off(context, net, gross, is_wrong):
    line = context.lines(edited(ADYEN, 3, {"Net Credit (NC)": net}))[1]
    assert (line.presentment_amount, line.presentment_currency) == (3158, "JPY")
    assert (line.gross, bool(line.problem)) == (gross, is_wrong)


@pytest.mark.parametrize("change", [{"Net Credit (NC)": "1190.51"}, {"Gross Credit (GC)": ""}])
def test_a_row_in_one_currency_must_add_up_exactly(context, change):
    assert [row.line for row in context.inspect(edited(ADYEN, 2, change)).row_problems] == [2]


def test_the_fee_total_replaces_its_parts_and_is_never_added_to_them(context):
    rows = ADYEN
    for line, total in ((2, "9.50"), (3, "0.30"), (4, "0.20")):
        rows = edited(rows, line, {"Payment Fees (NC)": total})
    assert context.lines(rows) == context.lines(without(rows, *FEES)) == context.lines(ADYEN)


def test_a_fee_column_that_the_rows_need_cannot_be_left_out(context):
    assert "fee columns are missing: Markup (NC)" in context.unbookable(without(ADYEN, FEES[1]))


def test_a_batch_that_does_not_sum_to_zero_is_reported(context):
    assert context.inspect(ADYEN).batch_remainders == []
    assert context.inspect(ADYEN[:-1]).batch_remainders == [
        BatchRemainder("AcmeEU", "71", "EUR", 116_246, has_payout=False)
    ]


def test_a_new_row_type_is_an_unknown_line(context):
    line = context.lines(edited(ADYEN, 2, {"Type": "SettledInGold"}))[0]
    assert (line.type, line.kind, line.net, line.problem) == (
        "settledingold",
        "unknown",
        119_050,
        None,
    )


@pytest.mark.parametrize("column", ["Psp Reference", "Modification Reference"])
@pytest.mark.parametrize("text", ["8.816E+15", "8,816E+15", "8,816,000,000,000,010"])
def test_a_reference_that_a_spreadsheet_took_for_a_number_is_unbookable(context, column, text):
    reason = context.unbookable(edited(ADYEN, 2, {column: text}))
    assert f"line 2: {column} '{text}'" in reason
    assert "spreadsheet" in reason


def test_references_that_all_end_in_zero_were_rounded_but_one_that_does_is_fine(context):
    rows = [*ADYEN]
    for index in range(1, 4):
        rows += edited(ADYEN, 2, {"Psp Reference": f"88160000000001{index}0"})[1:2]
    assert context.inspect(rows).unbookable is None
    rounded = respelled(rows, re.compile(r"\d{16}"), lambda cell: cell[:15] + "0")
    assert "rounded by a spreadsheet" in context.unbookable(rounded)


def test_a_payments_row_needs_its_psp_reference(context):
    assert "Psp Reference is empty" in context.unbookable(edited(ADYEN, 2, {"Psp Reference": ""}))


@pytest.mark.parametrize(
    ("line", "change", "cause"),
    [
        (5, {"Net Debit (NC)": "-3.26"}, "has a sign"),
        (3, {"Exchange Rate": ""}, "Exchange Rate is empty"),
        (3, {"Gross Credit (GC)": "3158.5"}, "more decimals than JPY"),
        (2, {"Batch Number": ""}, "Batch Number is empty"),
    ],
)
def test_a_row_whose_money_or_identity_is_unclear_is_refused(context, line, change, cause):
    assert re.search(f"line {line}: .*{cause}", context.refusal(edited(ADYEN, line, change)))
