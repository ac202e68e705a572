"""A file as people save it gives the lines of a clean one, or a message."""

import csv
import re
from datetime import datetime
from decimal import Decimal

import pytest

from reconciliation.readers.options import DateOrder, DecimalMark
from tests.reconciliation.readers.samples import (
    ADYEN,
    ITEMIZED,
    SAMPLES,
    edited,
    respelled,
    to_csv,
    to_xlsx,
)

DECIMAL = re.compile(r"-?\d*\.\d+")
NUMBER = re.compile(r"-?\d{0,6}\.?\d{1,7}")
MOMENT = re.compile(r"\d{4}-\d\d-\d\d .*")


def dated(rows, spelling):
    return respelled(rows, MOMENT, lambda cell: datetime.fromisoformat(cell).strftime(spelling))


def grouped(rows, marks):
    swap = str.maketrans(",.", marks)
    return respelled(rows, DECIMAL, lambda cell: f"{Decimal(cell):,}".translate(swap))


def as_workbook(rows):
    rows = respelled(rows, re.compile(f"{MOMENT.pattern}|{NUMBER.pattern}"), cell_value)
    return to_xlsx([["Notes"]], [[], ["", "Settlement"], *(["", *row] for row in rows)])


def cell_value(text):
    return datetime.fromisoformat(text) if MOMENT.fullmatch(text) else float(text)


WAYS = {
    "byte-order mark": lambda rows: "\ufeff" + to_csv(rows, quoting=csv.QUOTE_ALL),
    "crlf": lambda rows: to_csv(rows, lineterminator="\r\n"),
    "cr": lambda rows: to_csv(rows, lineterminator="\r"),
    "no final line break": lambda rows: to_csv(rows).rstrip("\n"),
    "tabs": lambda rows: to_csv(rows, delimiter="\t"),
    "sep line": lambda rows: "sep=;\n" + to_csv(rows, delimiter=";"),
    "decimal commas": lambda rows: grouped(rows, ".,"),
    "semicolons and decimal commas": lambda rows: to_csv(grouped(rows, " ,"), delimiter=";"),
    "thousands": lambda rows: grouped(rows, ",."),
    "title": lambda rows: [['Payouts, 12" report'], [], *rows],
    "empty rows": lambda rows: [rows[0], [], *rows[1:3], [""] * 30, *rows[3:], [" "], []],
    "upper-case header": lambda rows: [[name.upper() for name in rows[0]], *rows[1:]],
    "added column": lambda rows: edited(rows, 2, {"Note": 'two\nlines, "quoted"'}),
    "moved columns": lambda rows: [row[::-1] for row in rows],
    "padded cells": lambda rows: [[f" {cell} " for cell in row] for row in rows],
    "trailing delimiters": lambda rows: [rows[0], *([*row, ""] for row in rows[1:])],
    "day first": lambda rows: dated(rows, "%d/%m/%Y %H:%M"),
    "month first": lambda rows: dated(rows, "%m/%d/%y %I:%M %p"),
    "dotted dates": lambda rows: dated(rows, "%d.%m.%Y"),
    "named months": lambda rows: dated(rows, "%a, %b %d, %Y"),
    "rfc 3339": lambda rows: dated(rows, "%Y-%m-%dT%H:%M:%S.000Z"),
    "workbook": as_workbook,
}


@SAMPLES
@pytest.mark.parametrize("way", WAYS)
def test_a_file_saved_another_way_gives_the_same_lines(context, rows, way):
    clean = context.facts(rows)
    assert len(clean) == len(rows) - 1
    assert context.facts(WAYS[way](rows)) == clean


def test_rows_may_leave_off_their_empty_last_cells(context):
    rows = edited(ITEMIZED, 3, {"payment_metadata[reference]": ""})
    trimmed = "".join(line.rstrip(",") + "\n" for line in to_csv(rows).splitlines())
    assert context.lines(trimmed) == context.lines(rows)


def test_line_numbers_count_titles_empty_lines_and_breaks_inside_cells(context):
    rows = edited(ITEMIZED, 2, {"description": "two\nlines"})
    lines = context.lines([["Title"], *rows[:3], [], *rows[3:]])
    assert [line.number for line in lines] == [3, 5, 7, 8]


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 3), ("utf-16", 1)])
def test_text_that_is_not_utf_8_needs_its_encoding_named(context, encoding, line):
    content = to_csv(ITEMIZED).encode(encoding)
    assert re.search(f"line {line}: .* --encoding", context.refusal(content))
    assert context.lines(content, encoding=encoding) == context.lines(ITEMIZED)


def one_charge(currency, amount):
    changes = {"currency": currency, "gross": amount, "fee": "0", "net": amount}
    return edited(ITEMIZED, 2, changes)[:2]


@pytest.mark.parametrize(
    ("currency", "amount", "delimiter"),
    [("kwd", "1,234", ","), ("kwd", "1.234", ";"), ("usd", "1.234", ",")],
)
def test_a_number_with_two_readings_is_never_guessed(context, currency, amount, delimiter):
    message = context.refusal(to_csv(one_charge(currency, amount), delimiter=delimiter))
    assert f"line 2: gross '{amount}' may be 1.234 or 1234" in message
    assert "--decimal-mark" in message


@pytest.mark.parametrize(("mark", "net"), [("comma", 1234), ("point", 1_234_000)])
def test_the_decimal_mark_comes_from_a_later_row_or_else_the_option(context, mark, net):
    rows = one_charge("kwd", "1,234")
    later = grouped(ITEMIZED[2:3], ".," if mark == "comma" else ",.")
    assert context.lines(rows + later)[0].net == net
    assert context.lines(rows, decimal_mark=DecimalMark(mark))[0].net == net


def test_a_file_with_both_decimal_marks_settles_nothing(context):
    rows = one_charge("kwd", "1.234") + ITEMIZED[2:3] + grouped(ITEMIZED[4:], ".,")
    assert "--decimal-mark" in context.refusal(rows)


def test_dinars_as_the_provider_writes_them_and_grouped_yen_need_no_option(context):
    assert context.lines(one_charge("kwd", "100.250"))[0].net == 100_250
    assert context.lines(one_charge("jpy", "100,250"))[0].net == 100_250


def test_a_date_with_two_readings_leaves_the_totals_and_stops_the_booking(context):
    rows = dated(ADYEN[:3], "%d/%m/%Y")
    assert context.inspect(rows).net == context.inspect(ADYEN[:3]).net
    assert "line 2: Creation Date '01/03/2024' may be 2024-01-03 or" in context.unbookable(rows)
    assert context.lines(rows, date_order=DateOrder.DMY) == context.lines(ADYEN[:3])
    assert context.lines(rows, date_order=DateOrder.MDY)[0].date == "2024-01-03"


def test_what_a_file_shows_of_its_dates_wins_over_the_option(context):
    assert context.lines(dated(ADYEN, "%d/%m/%Y"), date_order=DateOrder.MDY) == context.lines(ADYEN)
