import io
import os
import zipfile
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciliation.readers import archives, tables, workbooks
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.files import read
from reconciliation.readers.summary import summarize
from tests.reconciliation.readers.samples import (
    ADYEN,
    HISTORY,
    ITEMIZED,
    SAMPLES,
    edited,
    to_csv,
    to_xlsx,
    without,
)

QUICK = settings(max_examples=150, deadline=None, derandomize=True)
SHEET = "xl/worksheets/sheet1.xml"


@pytest.mark.parametrize(
    ("column", "text", "cause"),
    [
        ("gross", "NaN", "gross 'NaN' is not a number"),
        ("gross", "", "gross is empty"),
        ("gross", "1_000.00", "is not a number"),
        ("gross", "40.00 EUR", "is not a number"),
        ("gross", "40.0001", "has more than the 2 decimals of USD"),
        ("gross", "4.1E+04", "may have been rounded by a spreadsheet"),
        ("gross", "9" * 20, "is too large"),
        ("currency", "xyz", "is not an ISO 4217 currency"),
        ("created", "2024-02-30 10:00:00", "is not a date"),
        ("created", "########", "is not a date"),
        ("balance_transaction_id", "", "balance_transaction_id is empty"),
        ("reporting_category", "", "a total or a note"),
        ("reporting_category", "\x1b[2J", "is not printable"),
    ],
)
def test_an_unreadable_cell_is_named_with_its_line(context, column, text, cause):
    message = context.refusal(edited(ITEMIZED, 3, {column: text}))
    assert ", line 3: " in message
    assert cause in message
    assert message.isprintable()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        ("\ufeff", "none of its first 100 lines is the header"),
        ("name,age\nAda,36\n", "none of its first 100 lines is the header"),
        (b"\xd0\xcf\x11\xe0" + bytes(600), "old XLS"),
        (to_csv(ADYEN + ADYEN), "line 9: this is a second header"),
        (to_csv([[*row, row[5]] for row in ITEMIZED]), "line 1: more than one column is net"),
        (to_csv(ITEMIZED).replace("Zoë's", "Zoë,s"), "line 3: the row has 17 cells"),
        (to_csv(ITEMIZED).replace("Zoë", '"Zoë'), "line 3: the file is cut off, or a quotation"),
        (to_csv([ITEMIZED[0] + ["x"] * 2000]), "more than 2,000 columns"),
        (to_csv(edited(ITEMIZED, 3, {"description": "x" * 140_000})), "line 3: it is not well"),
        (to_csv(ITEMIZED) + '"\n",' * 300_000, "longer than 1,000,000 characters"),
        ("x" * 1_000_001, "line 1: the row is longer than 1,000,000 characters"),
    ],
    ids=range(12),
)
def test_a_file_that_is_no_whole_report_is_refused_with_the_cause(context, content, cause):
    assert cause in context.refusal(content)


def test_an_unknown_encoding_is_named(context):
    assert "'klingon' is not a text encoding" in context.refusal(ITEMIZED, encoding="klingon")


def test_only_a_regular_file_is_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("pipe", "regular"), (".", "regular"), ("absent", "No such file")):
        with pytest.raises(SettlementFileError, match=cause):
            summarize(tmp_path / name)


def test_files_past_the_limits_of_size_lines_or_types_are_refused(context, monkeypatch):
    types = [edited(ITEMIZED, 2, {"reporting_category": f"t{n}"})[1] for n in range(501)]
    assert "more than 500 row types" in context.refusal(ITEMIZED[:1] + types)
    monkeypatch.setattr(tables, "MAX_LINES", 4)
    assert "more than 4 lines" in context.refusal(ITEMIZED)
    os.truncate(context.path, tables.MAX_FILE_SIZE + 1)
    with pytest.raises(SettlementFileError, match="larger than 4 GiB"):
        read(context.path)


def test_a_file_that_grows_while_it_is_read_is_refused(context):
    def append_at_the_end(done, total):
        if done == total:
            with context.path.open("a") as file:
                file.write(to_csv(ITEMIZED[1:2]))

    with pytest.raises(SettlementFileError, match="changed while"):
        summarize(context.save(ITEMIZED), progress=append_at_the_end)


def ending_in(rows, column):
    index = rows[0].index(column)
    return [[*rest, row[index]] for rest, row in zip(without(rows, column), rows, strict=True)]


@pytest.mark.parametrize(
    "rows",
    [
        ADYEN,
        HISTORY,
        ending_in(HISTORY, "Net"),
        ending_in(HISTORY, "Type"),
        ending_in(HISTORY, "Currency"),
        ending_in(HISTORY, "Created (UTC)"),
    ],
    ids=lambda rows: rows[0][-1],
)
def test_a_file_cut_anywhere_inside_its_last_row_is_refused(context, rows):
    text = to_csv(rows).rstrip("\n")
    assert context.lines(text) == context.lines(rows)
    # Cut just after the last comma, a row cannot be told from one whose last cell is empty.
    for end in set(range(text.rindex("\n") + 2, len(text))) - {text.rindex(",") + 1}:
        assert "cut off" in context.refusal(text[:end]), text[:end]


def test_a_short_last_row_is_refused_even_after_a_line_break_was_added(context):
    assert "line 5: the last row lacks cells" in context.refusal([*ITEMIZED[:4], ITEMIZED[4][:9]])


def repacked(content, change):
    """A workbook whose parts, by name, have been through `change`."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    change(parts)
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, part in parts.items():
            archive.writestr(name, part)
    return packed.getvalue()


def with_sheet_text(old, new):
    def replace(parts):
        assert old in parts[SHEET]
        parts[SHEET] = parts[SHEET].replace(old, new, 1)

    return repacked(to_xlsx(ADYEN), replace)


def test_a_workbook_that_understates_its_size_loses_no_row(context):
    assert context.lines(with_sheet_text(b"A1:T8", b"A1:C2")) == context.lines(ADYEN)


def test_a_long_reference_in_a_numeric_cell_is_unbookable(context):
    rows = edited(ADYEN, 2, {"Psp Reference": 8816000000000011})
    assert "line 2: Psp Reference '8816000000000011' was rounded" in context.unbookable(
        to_xlsx(rows)
    )


def test_binary_noise_is_not_taken_for_a_fraction_of_a_cent(context):
    rows = edited(ADYEN, 5, {"Net Debit (NC)": 3.260000000000001})
    assert context.lines(to_xlsx(rows)) == context.lines(rows) == context.lines(ADYEN)


def test_lines_on_a_second_sheet_are_never_passed_over(context):
    assert "several sheets" in context.refusal(to_xlsx(ADYEN, ADYEN))


def test_a_cut_off_workbook_and_a_zipped_report_are_refused(context):
    assert "cut off" in context.refusal(to_xlsx(ADYEN)[:-100])
    zipped = repacked(to_xlsx(ADYEN), lambda parts: parts.pop("[Content_Types].xml"))
    assert "unpack it first" in context.refusal(zipped)


def test_a_workbook_that_would_swell_is_refused_before_it_is_loaded(context, monkeypatch):
    rows = b"<row/>" * 4_000_000
    assert "unpacks to more" in context.refusal(with_sheet_text(b"<row ", rows + b"<row "))
    assert "DTD" in context.refusal(with_sheet_text(b"<worksheet", b"<!DOCTYPE x><worksheet"))
    monkeypatch.setattr(archives, "MAX_COMPRESSION", 10_000)
    cells = b"<c/>" * 3_000_000
    assert "too large to load" in context.refusal(with_sheet_text(b"</row>", cells + b"</row>"))


def test_a_row_number_past_a_sheets_end_is_refused(context, monkeypatch):
    monkeypatch.setattr(workbooks, "MAX_SHEET_ROWS", 1000)
    content = with_sheet_text(b'<row r="8"', b'<row r="4000000000"')
    assert "more than 1,000 rows" in context.refusal(content)


def check_read_or_refused(context, content):
    """Any other exception fails the test, and so does a line that is unfit to store."""
    with suppress(SettlementFileError):
        summary = context.inspect(content)
        if summary.unbookable:
            return
        try:
            lines = list(read(context.path))
        except SettlementFileError as error:
            pytest.fail(f"inspect passed what read refuses: {error}")
        assert len(lines) == summary.lines
        for line in lines:
            assert line.key
            assert (line.gross - line.fee == line.net) == (line.problem is None)
            for value in (*line._replace(aliases=None), *line.aliases):
                assert type(value) in (str, int, type(None))
                assert len(str(value)) < 250
                assert str(value).isprintable()


cell_texts = st.one_of(
    st.text(max_size=12),
    st.text("0123456789.,-+eE() '$/:²٣", max_size=20),
    st.sampled_from(["9" * 5000, "9E+99", "1E-99", "kwd", "jpy", "1/2/24", "1,234", "'", '=""']),
)


@SAMPLES
@QUICK
@given(data=st.data())
def test_no_cell_crashes_a_reader(context, rows, data):
    line = data.draw(st.integers(2, len(rows)))
    changes = data.draw(st.dictionaries(st.sampled_from(rows[0]), cell_texts, max_size=3))
    check_read_or_refused(context, edited(rows, line, changes))


@QUICK
@given(
    content=st.sampled_from([to_csv(ITEMIZED).encode(), to_csv(ADYEN).encode(), to_xlsx(ADYEN)]),
    place=st.floats(0, 1),
    removed=st.integers(0, 40),
    added=st.binary(max_size=8),
)
def test_no_damaged_bytes_crash_a_reader(context, content, place, removed, added):
    at = int(place * len(content))
    check_read_or_refused(context, content[:at] + added + content[at + removed :])
