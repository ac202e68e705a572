"""A line's day is the day, in the books' time zone, on which the provider booked it."""

# ruff: noqa: DTZ001
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from reconciliation.readers.files import read
from reconciliation.readers.options import ReadOptions
from reconciliation.readers.summary import summarize
from tests.reconciliation.readers.samples import ADYEN, HISTORY, ITEMIZED, edited, to_xlsx, without
from tests.shared import SHARED, needs_shared

LOS_ANGELES, TOKYO = ZoneInfo("America/Los_Angeles"), ZoneInfo("Asia/Tokyo")
ZONES = st.sampled_from(
    ["UTC", "America/Los_Angeles", "Europe/Amsterdam", "Europe/London", "Australia/Sydney"]
).map(ZoneInfo)
MOMENTS = st.datetimes(datetime(2020, 1, 1), datetime(2030, 1, 1), timezones=st.just(UTC))


def day(context, rows, cells, zone=LOS_ANGELES, **options):
    return context.lines(edited(rows[:2], 2, cells), books_zone=zone, **options)[0].date


@settings(suppress_health_check=list(HealthCheck))
@given(moment=MOMENTS, theirs=ZONES, ours=ZONES)
def test_one_moment_has_one_day_in_every_format(context, moment, theirs, ours):
    utc, local = f"{moment:%Y-%m-%d %H:%M:%S}", moment.astimezone(theirs)
    booked = {"Booking Date": f"{local:%Y-%m-%d %H:%M:%S}", "Booking Date TimeZone": local.tzname()}
    amsterdam = moment.astimezone(ZoneInfo("Europe/Amsterdam"))
    assert {
        day(context, ITEMIZED, {"created_utc": utc}, ours),
        day(context, ITEMIZED, {"created": utc}, ours),
        day(context, ITEMIZED, {"created": local.isoformat()}, ours),
        day(context, ITEMIZED, {"created": booked["Booking Date"]}, ours, file_zone=theirs),
        day(context, HISTORY, {"Created (UTC)": f"{moment:%b %d, %Y %I:%M %p}"}, ours),
        day(context, ADYEN, booked, ours),
        day(context, ADYEN, {"Booking Date (AMS)": f"{amsterdam:%Y-%m-%d %H:%M}"}, ours),
    } == {moment.astimezone(ours).date().isoformat()}


@pytest.mark.parametrize(
    ("available_on", "expected"),
    [
        ("2026-12-03 00:00:00", "2026-11-30"),
        ("2026-12-01 08:30:00", "2026-12-01"),
        ("2026-12-02 16:00:00", "2026-12-01"),
        ("2026-12-03 01:00:00", "2026-11-30"),
    ],
    ids=["UTC", "available at once", "the books' zone", "Berlin"],
)
def test_a_stripe_export_shows_its_zone_by_when_money_is_available(context, available_on, expected):
    created = "2026-12-01 07:30:00" if "00:00:00" in available_on else "2026-12-01 08:30:00"
    if available_on.endswith("16:00:00"):
        created = "2026-12-01 00:30:00"
    assert day(context, ITEMIZED, {"created": created, "available_on": available_on}) == expected


def test_a_date_without_a_time_stays_and_a_spreadsheets_fraction_is_a_time(context):
    assert day(context, ITEMIZED, {"created_utc": "2026-12-01"}) == "2026-12-01"
    assert day(context, ITEMIZED, {"created_utc": "46357.125"}) == "2026-11-30"
    workbook = to_xlsx(edited(ITEMIZED[:2], 2, {"created": datetime(2026, 12, 1)}))
    assert context.lines(workbook, books_zone=LOS_ANGELES)[0].date == "2026-12-01"


def test_without_a_booking_date_a_payments_line_has_the_day_that_its_batch_closed(context):
    rows = edited(ADYEN, 5, {"Creation Date": "2024-03-05 01:00:00"})
    assert [line.date[-2:] for line in context.lines(rows)] == 3 * ["14"] + ["05"] + 3 * ["14"]


def test_an_unknown_zone_stops_the_booking_until_the_providers_zone_is_set(context):
    rows = edited(ADYEN[:2], 2, {"Creation Date": "2026-12-01 20:00:00", "TimeZone": "IST"})
    assert "report_time_zone" in context.inspect(rows, books_zone=TOKYO).unbookable
    for zone, expected in (("Asia/Kolkata", "2026-12-01"), ("Europe/Dublin", "2026-12-02")):
        assert context.lines(rows, books_zone=TOKYO, file_zone=ZoneInfo(zone))[0].date == expected


def test_a_lines_identity_does_not_depend_on_its_day(context):
    undated = without(ADYEN, "Creation Date")
    assert [x.key for x in context.lines(ADYEN, books_zone=TOKYO)] == [
        x.key for x in context.lines(undated)
    ]


@needs_shared
def test_real_exports_of_one_account_agree_on_each_lines_day():
    def days(name):
        path = SHARED / "settlement" / "stripe" / name
        return {x.key: x.date for x in read(path, ReadOptions(books_zone=LOS_ANGELES))}

    local, utc = days("banana_itemized_2023.csv"), days("banana_balance_history_decimal_comma.csv")
    both = local.keys() & utc.keys()
    assert len(both) == 4 and all(local[key] == utc[key] for key in both)


def test_a_payment_whose_reference_a_spreadsheet_spoiled_is_still_dated_by_its_batch(context):
    summary = summarize(context.save(edited(ADYEN, 2, {"Psp Reference": "8,816,000,000,000,011"})))
    assert "spreadsheet" in summary.unbookable
    assert summary.first_day == "2024-03-14"
