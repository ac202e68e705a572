"""Each stated limit on a file, just under and far past, with memory and CPU time capped."""

import json
import os
import re
import zipfile
from itertools import chain, repeat

import pytest

from finance.audit.checkpoints import AuditInputError
from finance.audit.export import verify_export
from reconciliation.importing.onboarding import read_balances
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.summary import summarize
from tests.limits.caps import MEBIBYTE, capped, needs_caps
from tests.limits.jobs import cards_in
from tests.limits.workbooks import (
    BOOK,
    PARTS,
    SHEET,
    STRINGS,
    STYLES,
    before,
    packed,
    renamed,
    understated,
    weighed,
    with_entries,
)
from tests.reconciliation.readers.samples import ADYEN, to_xlsx
from vault.errors import VaultError

pytestmark = needs_caps

HEADER = "balance_transaction_id,reporting_category,currency,gross,fee,net"
ROW = "txn_1,charge,usd,1.00,0.00,1.00"
CARDS = "id,card.id,card.number,card.exp_month,card.exp_year\n"
CARD = '{"id": "card_1", "number": "4242424242424242", "exp_month": 1, "exp_year": 2040, "name": '
ROWS_END = b"</sheetData>"


@pytest.fixture
def save(tmp_path):
    def save(content, size=None):
        """Text, bytes or pieces of text. `size` pads it with a hole, which takes no disk."""
        with path.open("wb") as file:
            for piece in [content] if isinstance(content, str | bytes) else content:
                file.write(piece.encode() if isinstance(piece, str) else piece)
        if size:
            os.truncate(path, size)
        return path

    path = tmp_path / "file"
    yield save
    path.unlink()


def cases(table):
    return pytest.mark.parametrize(("make", "expected"), table.values(), ids=table)


def with_notes(count, note=""):
    return f"{HEADER}{',note' * count}\n{ROW}{f',{note}' * count}\n"


def with_types(count):
    return f"{HEADER}\n" + "".join(f"txn_{n},type_{n},usd,1,0,1\n" for n in range(count))


def with_amount(text):
    return f"{HEADER}\ntxn_1,payout,usd,{text},0,{text}\n"


def with_parts(count):
    return packed(PARTS | {f"extra/{n}": b"" for n in range(count - len(PARTS))})


def in_sheet(text):
    return packed(weighed(before(SHEET, ROWS_END, text)))


def entities_in_utf_16():
    levels = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    sheet = PARTS[SHEET].decode().replace("<sheetData>", "<sheetData>&e9;")
    text = f'<!DOCTYPE x [<!ENTITY e0 "ha">{levels}]>{sheet[sheet.index("<worksheet") :]}'
    return packed(PARTS | {SHEET: text.encode("utf-16")})


def one_sheet_listed_often():
    listing = re.search(rb"<sheet [^>]*>", PARTS[BOOK])[0]
    parts = before(
        SHEET, ROWS_END, b"<row/>" * 100_000, before(BOOK, b"</sheets>", listing * 9_000)
    )
    return packed(parts | {SHEET: re.sub(rb"<dimension[^>]*>", b"", parts[SHEET])})


def one_string_shown_often():
    parts = before(STRINGS, b"</sst>", b"<si><t>%b</t></si>" % (b"a b" * 40_000))
    cell = b'<c t="s"><v>%d</v></c>' % PARTS[STRINGS].count(b"<si>")
    rows = b"<sheetData>%b</sheetData>" % (b"<row>%b</row>" % (cell * 1_000) * 100)
    return packed(parts | {SHEET: re.sub(rb"<sheetData>.*</sheetData>", rows, parts[SHEET])})


@cases(
    {
        "2,000 columns": (lambda: with_notes(1_994), 1),
        "a cell of 131,072": (lambda: with_notes(1, "x" * 131_072), 1),
        "a row of 1,000,000": (lambda: with_notes(8, "x" * 124_990), 1),
        "a header on line 100": (lambda: "title\n" * 99 + with_notes(0), 1),
        "500 types": (lambda: with_types(500), 500),
        "15 digits": (lambda: with_amount("9999999999999.99"), 1),
        "50 sheets": (lambda: to_xlsx(ADYEN, *[[["note"]]] * 49), 7),
        "1,000 parts": (lambda: with_parts(1_000), 7),
        "the last row of a sheet": (lambda: in_sheet(b'<row r="1048576"/>'), 7),
        "a row of 16,384 cells": (lambda: in_sheet(b"<row>%b</row>" % (b'<c s="0"/>' * 16_384)), 7),
        "a picture of 16 MiB": (lambda: packed(weighed(PARTS, 16 * MEBIBYTE), 0), 7),
        "a part that understates its size": (
            lambda: understated(STYLES, 100 * MEBIBYTE, zipfile.ZIP_DEFLATED),
            7,
        ),
    }
)
def test_a_settlement_file_at_a_limit_is_read(save, make, expected):
    assert capped(summarize, save(make()), mebibytes=64).lines == expected


@cases(
    {
        "columns": (lambda: with_notes(100_000), "more than 2,000 columns"),
        "cell": (lambda: with_notes(1, "x" * 900_000), "field larger than field limit"),
        "row of many lines": (lambda: f"{HEADER}\n" + '"\n",' * 2_000_000, "row is longer"),
        "titles": (lambda: "title\n" * 1_000_000 + with_notes(0), "first 100 lines"),
        "types": (lambda: with_types(50_000), "more than 500 row types"),
        "amount": (lambda: with_amount("1" + "0" * 13), "too large"),
        "digits": (lambda: with_amount("9" * 100_000), "not a number"),
        "sheets": (one_sheet_listed_often, "more than 50 sheets"),
        "parts": (lambda: with_parts(1_001), "more than 1,000 parts"),
        "directory": (lambda: with_entries(500_000), "more than 1,000 parts"),
        "zip bomb": (lambda: packed(PARTS | {SHEET: bytes(60 * MEBIBYTE)}), "unpacks to more"),
        "bzip2": (lambda: understated(STYLES, 10, zipfile.ZIP_BZIP2), "packed as no spreadsheet"),
        "entities": (entities_in_utf_16, "has a DTD"),
        "nesting": (lambda: in_sheet(b"<a>" * 2_000_000), "nested more than 64"),
        "cells": (lambda: in_sheet(b"<row>%b</row>" % (b"<c/>" * 1_500_000)), "too large to load"),
        "text": (lambda: in_sheet(b"<row>%b</row>" % (b"x" * 40 * MEBIBYTE)), "too large to load"),
        "litter": (lambda: in_sheet((b"<a/>" * 10_000 + b"<row></row>") * 999), "too large to"),
        "row number": (lambda: in_sheet(b'<row r="4000000000"/>'), "more than 1,048,576 rows"),
        "one row over and over": (lambda: in_sheet(b'<row r="9" />' * 3_000_000), "out of order"),
        "one string over and over": (one_string_shown_often, "unpacks to more"),
        "styles": (
            lambda: packed(weighed(before(STYLES, b"</cellXfs>", b"<xf/>" * 1_500_000))),
            "too large to load",
        ),
        "a sheet among the pictures": (
            lambda: packed(
                renamed(weighed(before(SHEET, ROWS_END, b"<a/>" * 9**7)), SHEET, "xl/media/1.xml")
            ),
            "too large to load",
        ),
    }
)
def test_a_settlement_file_far_past_a_limit_is_refused_by_name(save, make, expected):
    with pytest.raises(SettlementFileError, match=expected):
        capped(summarize, save(make()))


@pytest.mark.parametrize(
    ("size", "cause"), [(2**28, "row is longer"), (2**40, "larger than 4 GiB")]
)
def test_a_huge_settlement_file_is_not_loaded(save, size, cause):
    with pytest.raises(SettlementFileError, match=cause):
        capped(summarize, save(f"{HEADER}\n", size))


@pytest.mark.costly
def test_five_million_lines_are_read_and_one_more_is_refused(save):
    rows = (f"txn_{n:024},charge,usd,1.00,0.00,1.00\n" for n in range(4_999_999))
    path = save(chain([f"{HEADER}\n"], rows))
    assert capped(summarize, path, mebibytes=1024, cpu_seconds=300).lines == 4_999_999
    with pytest.raises(SettlementFileError, match="more than 5,000,000 lines"):
        capped(summarize, save(HEADER + "\n" * 50_000_000), cpu_seconds=60)


@pytest.mark.costly
def test_a_full_sheet_takes_little_memory(save):
    rows = b'<row ht="12.8" customHeight="false" hidden="false"><c/></row>' * 1_048_000
    assert capped(summarize, save(in_sheet(rows)), mebibytes=192, cpu_seconds=120).lines == 7


@pytest.mark.costly
def test_shared_strings_are_taken_up_to_their_limits(save):
    def with_strings(text):
        return save(packed(weighed(before(STRINGS, b"</sst>", text), 3 * MEBIBYTE)))

    string, caps = b"<si><t>%b</t></si>" % (b"x" * 1008), {"mebibytes": 384, "cpu_seconds": 120}
    assert capped(summarize, with_strings(string * 65_000), **caps).lines == 7
    for text in (string * 200_000, b"<si/>" * 12_000_000):
        with pytest.raises(SettlementFileError, match="too large to load"):
            capped(summarize, with_strings(text), **caps)


@pytest.mark.parametrize(
    ("content", "size"),
    [
        ("", 2**32),
        ("account,currency,amount_minor\n", 2**32),
        (["account,currency,", *['"\n",' * 10**6] * 30], None),
    ],
    ids=["header", "line", "row of many lines"],
)
def test_an_onboarding_file_with_an_endless_row_is_refused(save, content, size):
    with pytest.raises(SettlementFileError, match="row is longer"):
        capped(read_balances, save(content, size), ["bank"])


def test_a_customer_of_4_mib_is_read_from_a_card_export(save):
    export = f'[{{"id": "cus_1", "note": "{"x" * 4_100_000}", "cards": [{CARD} "Ada"}}]}}]'
    assert capped(cards_in, save(export)) == 1


@cases(
    {
        "text": (lambda: ['[{"id": "', *repeat("x" * MEBIBYTE, 40)], "No customer ends"),
        "lists": (lambda: "[" * 3_000_000, "nested more than"),
        "objects": (lambda: '[{"a":' * 600_000, "nested more than"),
        "long names": (lambda: "[" + f'{{"{"k" * 60_000}":' * 60 + "{}," * 10**5, "not JSON"),
        "digits": (lambda: f'[{{"id": {"9" * 3_000_000}}}]', "not JSON"),
        "line": (lambda: [CARDS, *repeat("a," * MEBIBYTE, 20)], "No customer ends"),
        "row of many lines": (lambda: [CARDS, *repeat('"ab\n",' * 10**6, 9)], "No customer ends"),
    }
)
def test_a_card_export_far_past_a_limit_is_refused(save, make, expected):
    with pytest.raises(VaultError, match=expected):
        capped(cards_in, save(make()))


def test_an_audit_export_with_an_endless_or_deep_line_is_refused(save):
    head = {"sequence": 1, "hash": "0" * 64}
    header = {"format": "counterfoil-export-1", "installation": "i", "only": None}
    first = json.dumps(header | {"books": {"house": head}}) + "\n"
    for content, size in ((first, 2**32), (first + "[" * 2_000_000, None)):
        (problem,) = capped(verify_export, save(content, size)).result.problems
        assert problem.detail.startswith("Line 2 is not an event")
    with pytest.raises(AuditInputError, match="is not an export"):
        capped(verify_export, save("", 2**32), mebibytes=1536)
