"""Bank files at and beyond their limits, in a process whose memory is capped."""

from zipfile import ZIP_DEFLATED, ZipFile

import pytest

from reconciliation.readers.bank.summary import inspect_bank_file
from reconciliation.readers.errors import SettlementFileError
from tests.limits.caps import MEBIBYTE, capped, needs_caps
from tests.reconciliation.readers.bank import samples

pytestmark = needs_caps

OPEN_ENTRY = samples.camt_of(0, [1]).partition("</Ntry>")[0]
OPEN_FIELD = samples.mt940_of(0, [1]).partition(":62F:")[0]
OPEN_RECORD = samples.bai2_of(0, [1]).partition("49,")[0]
TEXT = f"<TxDtls><AddtlTxInf>{'x' * 50_000}</AddtlTxInf></TxDtls>"

ENDLESS = {
    "nesting": (OPEN_ENTRY, "<a>", "nested more than 64 deep"),
    "text": (OPEN_ENTRY, "x", "longer than 1 MiB"),
    "comment": (OPEN_ENTRY + "<!--", "x", "longer than 1 MiB"),
    "field": (OPEN_ENTRY, f"<AddtlNtryInf>{'x' * 99}</AddtlNtryInf>", "longer than 100,000"),
    "transactions": (OPEN_ENTRY, "<TxDtls/>", "more than 100,000 transactions"),
    "remittances": (OPEN_ENTRY, TEXT, "more than 16,000,000 characters"),
    "names": (OPEN_ENTRY, None, "more kinds of element"),
    "line": (OPEN_FIELD, "x", "longer than 100,000"),
    "lines": (OPEN_FIELD, "\n", "longer than 100,000"),
    "fields": (OPEN_FIELD, ":86:x\n", "longer than 100,000"),
    "continuations": (OPEN_RECORD, "88,xxxxxxxx\n", "longer than 100,000"),
}


def refusals(folder):
    causes = {}
    for name, (start, piece, _) in ENDLESS.items():
        with (path := folder / "endless").open("w") as file:
            file.write(start)
            for _ in range(17 if piece == TEXT else 2 if piece else 0):
                file.write(piece * (MEBIBYTE // len(piece)))
            file.writelines(f"<a{number}/>" for number in range(0 if piece else 30_000))
        try:
            inspect_bank_file(path)
        except SettlementFileError as error:
            causes[name] = error.cause
    return causes


def test_nothing_in_a_file_grows_without_a_limit(tmp_path):
    causes = capped(refusals, tmp_path, mebibytes=64)
    for name, (_, _, cause) in ENDLESS.items():
        assert cause in causes[name], name


def test_an_archive_that_claims_to_unpack_to_gigabytes_is_not_unpacked(tmp_path):
    with ZipFile(tmp_path / "large.zip", "w", ZIP_DEFLATED) as archive:
        archive.writestr("a", OPEN_FIELD)
        archive.getinfo("a").file_size = 2**30
    with pytest.raises(SettlementFileError, match="unpacks to more than 512 MiB"):
        inspect_bank_file(tmp_path / "large.zip")


def totals(paths):
    return [(each.entries, each.adds_up) for each in map(inspect_bank_file, paths)]


def test_a_long_statement_is_read_in_less_memory_than_its_entries_would_take(tmp_path):
    paths = []
    for write in (samples.camt_of, samples.mt940_of, samples.bai2_of):
        paths.append(tmp_path / write.__name__)
        paths[-1].write_text(write(0, range(20_000)))
    assert capped(totals, paths, mebibytes=6) == [(20_000, True)] * 3
