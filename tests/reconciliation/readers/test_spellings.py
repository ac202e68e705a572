from datetime import date
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciliation.readers import dates, numbers
from reconciliation.readers.options import DateOrder, DecimalMark

QUICK = settings(max_examples=300, deadline=None, derandomize=True)
MARKS = [("", "."), (",", "."), ("'", "."), ("", ","), (".", ","), (" ", ","), ("\u202f", ",")]


@QUICK
@given(
    units=st.integers(-(10**15), 10**15),
    exponent=st.sampled_from([0, 2, 3]),
    marks=st.sampled_from(MARKS),
    negative=st.sampled_from(["-{}", "\u2212{}", "({})", "{}-"]),
    unit=st.sampled_from(["{}", "${}", "{} €", "CHF {}"]),
)
def test_an_amount_is_read_exactly_however_it_is_spelled(units, exponent, marks, negative, unit):
    grouping, decimal = marks
    text = f"{Decimal(abs(units)).scaleb(-exponent):,f}"
    text = unit.format(text.translate({ord(","): grouping, ord("."): decimal}))
    found = numbers.readings(negative.format(text) if units < 0 else text, "CHF")
    value = found[DecimalMark.POINT if decimal == "." else DecimalMark.COMMA]
    assert numbers.in_minor_units(value, exponent) == units


@QUICK
@given(st.text("0123456789.,' -()$", max_size=12))
def test_a_reading_has_the_digits_of_its_text_and_no_others(text):
    digits = "".join(filter(str.isdigit, text))
    for value in numbers.readings(text).values():
        assert int("".join(map(str, value.as_tuple().digits))) == int(digits or 0)


@pytest.mark.parametrize(
    "text", ["1,23,4", "1.2.3", "12 34", "1$2", "--5", "(-5)", "5.", "1e5", "٣", "inf", "$", "5%"]
)
def test_what_is_not_a_number_has_no_reading(text):
    assert numbers.readings(text) == {}


@QUICK
@given(
    day=st.dates(date(2000, 1, 1), date(2099, 12, 31)),
    spelling=st.sampled_from(
        [
            ("%Y-%m-%d", "ymd"),
            ("%Y/%m/%d", "dmy"),
            ("%Y%m%d", "dmy"),
            ("%d/%m/%Y", "dmy"),
            ("%d.%m.%y", "mdy"),
            ("%m/%d/%y", "mdy"),
            ("%y-%m-%d", "ymd"),
            ("%d-%b-%y", "mdy"),
            ("%d %B %Y", "mdy"),
            ("%A, %B %d, %Y", "dmy"),
        ]
    ),
    time=st.sampled_from(["", " 23:59", " 1:02:03 PM", "T00:00:00+02:00", " 10:00:00 CEST"]),
)
def test_a_date_is_read_in_its_own_order_or_else_the_one_given(day, spelling, time):
    pattern, order = spelling
    assert dates.readings(day.strftime(pattern) + time)[DateOrder(order)] == day.isoformat()


def test_a_spreadsheets_day_number_is_a_date():
    assert set(dates.readings("45352.395").values()) == {"2024-03-01"}
