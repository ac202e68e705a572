"""What holds for every format: the command, archives, and files that are cut off or mangled."""

import json
from contextlib import suppress
from zipfile import ZIP_BZIP2, ZIP_STORED

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from api.cli.bank import app
from reconciliation.readers.bank import text
from reconciliation.readers.bank.files import is_bank_file
from reconciliation.readers.errors import SettlementFileError
from tests.reconciliation.readers import samples as settlement
from tests.reconciliation.readers.bank import samples
from tests.shared import SHARED, needs_shared

REAL = SHARED / "bank"
EXPECTED = json.loads((REAL / "expected.json").read_text()) if REAL.is_dir() else {}
WRITERS = (samples.camt_of, samples.mt940_of, samples.bai2_of)
STATEMENTS = [write(500, [125, -3000]) for write in WRITERS]
ANSWERS = [samples.pain002("<GrpSts>RJCT</GrpSts>"), samples.nacha()]
WHOLE = [each.encode() for each in STATEMENTS + ANSWERS]
WHOLE += [samples.zipped({"a": STATEMENTS[1]}), samples.zipped({"a": STATEMENTS[2]}, ZIP_STORED)]
AMOUNTS = st.integers(-(10**14), 10**14)


def run(path, *options):
    return CliRunner().invoke(app, ["inspect", str(path), *options])


@needs_shared
@pytest.mark.parametrize("name", EXPECTED)
def test_a_real_file_gives_its_known_totals_or_is_refused(name):
    expected, result = EXPECTED[name], run(REAL / name, "--json")
    if "refused" in expected:
        assert (result.exit_code, result.stdout) == (2, "")
        assert expected["refused"] in result.stderr
        return
    summary = json.loads(result.stdout)
    assert {key: summary[key] for key in expected} == expected
    assert result.exit_code == (summary["adds_up"] is False)


def test_the_command_says_where_and_by_how_much_a_statement_is_off(files):
    result = run(files.save(samples.mt940(":61:250304C1,NTRF\n", closing=150, account="[B]1")))
    assert result.exit_code == 1
    assert "line 1: the opening balance of 0.00 EUR and entries of 1.00 EUR give" in result.stdout
    assert "[B]1" in result.stdout
    assert "return: 1" in run(files.save(samples.nacha())).stdout
    assert run(files.path.parent).exit_code == run(files.path.parent / "absent").exit_code == 2


@settings(max_examples=40)
@given(opening=AMOUNTS, amounts=st.lists(AMOUNTS, max_size=5), block=st.integers(100, 400))
def test_every_format_gives_the_same_entries_wherever_its_blocks_end(
    files, opening, amounts, block
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "BLOCK", block)
        for write in WRITERS:
            _, *entries, end = files.items(write(opening, amounts).replace("\n", "\r\n"))
            assert [(each.amount, each.day) for each in entries] == [
                (amount, "2025-03-04") for amount in amounts
            ]
            assert (end.opening.amount, end.adds_up) == (opening, True)


@pytest.mark.parametrize("whole", WHOLE, ids=range(len(WHOLE)))
def test_a_file_that_is_cut_anywhere_is_never_trusted_with_less_than_it_held(files, whole):
    expected = files.items(whole)
    assert is_bank_file(files.path)
    for length in range(len(whole)):
        with suppress(SettlementFileError):
            found = files.items(whole[:length])
            assert found == expected or found[-1].adds_up is False, whole[:length]


@settings(max_examples=400)
@given(
    whole=st.sampled_from(WHOLE),
    edits=st.lists(
        st.tuples(
            st.integers(0, 10_000),
            st.integers(0, 12),
            st.binary(max_size=3) | st.text(",/:\n<>?-09CD²٣", max_size=4).map(str.encode),
        ),
        min_size=1,
        max_size=3,
    ),
)
def test_a_mangled_file_is_read_or_refused_and_nothing_else(files, whole, edits):
    for at, removed, added in edits:
        at %= len(whole)
        whole = whole[:at] + added + whole[at + removed :]
    try:
        summary = files.summary(whole)
    except SettlementFileError as error:
        assert error.cause.isprintable()
    else:
        for _, end in summary.statements:
            if end.adds_up:
                assert end.opening.amount + sum(end.net.values()) == end.closing.amount
    is_bank_file(files.path)


def test_an_archive_is_read_in_the_order_of_its_names_without_pdfs_and_hidden_files(files):
    members = {"b": STATEMENTS[1], "a": STATEMENTS[0], "a.PDF": "%PDF", "__MACOSX/._a": "x"}
    summary = files.summary(samples.zipped(members))
    assert [head.member for head, _ in summary.statements] == ["a", "b"]
    assert (summary.format, summary.entries) == ("camt.053.001.02, mt940", 4)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (samples.zipped({"a": STATEMENTS[0], "b": STATEMENTS[1][:60]}), "in b, line 5: "),
        (samples.zipped({"a": STATEMENTS[0], "notes": "Hello"}), "in notes: it is not a camt"),
        (samples.zipped({"a.zip": WHOLE[-1]}), "unpack the archive first"),
        (samples.zipped({"a": STATEMENTS[0]}, ZIP_BZIP2), "unpack the archive first"),
        (samples.zipped({}), "holds no statement"),
        (WHOLE[-1].replace(b"Wire", b"Fire"), "the archive is damaged"),
    ],
    ids=range(6),
)
def test_an_archive_with_one_bad_file_is_refused_whole(files, content, cause):
    assert cause in files.refusal(content)[1]


def test_a_settlement_file_is_not_taken_for_a_banks(files):
    for content in (settlement.to_csv(settlement.ADYEN), settlement.to_xlsx(settlement.ADYEN)):
        assert not is_bank_file(files.save(content))
        assert "not a camt" in files.refusal(content)[1]
