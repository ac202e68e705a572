import json

import pytest
from typer.testing import CliRunner

from api.cli.settlement import app
from reconciliation.readers.errors import SettlementFileError
from reconciliation.readers.files import read
from reconciliation.readers.summary import summarize
from tests.reconciliation.readers.samples import ADYEN, ITEMIZED, edited, to_csv
from tests.shared import SHARED, needs_shared

REAL = SHARED / "settlement"
EXPECTED = json.loads((REAL / "expected.json").read_text()) if REAL.is_dir() else {}


def run(path, *options):
    return CliRunner().invoke(app, ["inspect", str(path), *options])


@needs_shared
@pytest.mark.parametrize("name", EXPECTED)
def test_a_real_file_gives_its_known_totals_or_is_refused(name):
    expected, result = EXPECTED[name], run(REAL / name, "--json")
    if "refused" in expected:
        assert (result.exit_code, result.stdout) == (2, "")
        assert "Psp Reference" in result.stderr
        return
    summary = json.loads(result.stdout)
    assert result.exit_code == 0
    assert (summary["lines"], summary["net"]) == (expected["lines"], expected["net"])
    assert summary["protocol"] == name.split("/")[0]
    if "reconcile refuses" in expected.get("note", ""):
        assert "rounded by a spreadsheet" in summary["unbookable"]
        with pytest.raises(SettlementFileError):
            list(read(REAL / name))
    else:
        assert summary["unbookable"] is None
        assert len({line.key for line in read(REAL / name)}) == expected["lines"]


@needs_shared
def test_real_exports_of_one_stripe_account_agree_on_the_lines_they_share():
    itemized, history = (
        {line.key: (line.kind, line.net) for line in read(REAL / "stripe" / name)}
        for name in ("banana_itemized_2023.csv", "banana_balance_history_decimal_comma.csv")
    )
    assert len(itemized.keys() & history.keys()) == len(itemized.items() & history.items()) == 4


def test_the_table_shows_a_files_text_as_text(context):
    result = run(context.save(edited(ITEMIZED, 2, {"reporting_category": "[/b]:smile:"})))
    assert result.exit_code == 0
    assert "[/b]:smile:" in result.stdout
    assert "1,213.45 USD" in result.stdout


def test_a_wrong_row_is_shown_and_exits_with_1(context):
    result = run(context.save(edited(ITEMIZED, 3, {"fee": "0.01"})))
    assert result.exit_code == 1
    assert "line 3: gross -40.00 USD less fees of 0.01 USD" in result.stdout


def test_part_of_a_batch_is_shown_and_exits_with_0(context):
    result = run(context.save(ADYEN[:-1]))
    assert result.exit_code == 0
    assert "AcmeEU 71: 1,162.46 EUR left, with no payout" in result.stdout


def test_an_unreadable_file_exits_with_2_and_prints_no_totals(context):
    result = run(context.save(edited(ITEMIZED, 5, {"net": "[/red]"})), "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr == f"{context.path}, line 5: net '[/red]' is not a number\n"


def test_the_options_reach_the_reader(context):
    changes = {"currency": "kwd", "gross": "1,234", "fee": "0", "net": "1,234", "created": "1/2/24"}
    rows = [row[:7] for row in edited(ITEMIZED, 2, changes)[:2]]
    options = "--json --encoding utf-16 --decimal-mark comma --date-order dmy"
    summary = json.loads(run(context.save(to_csv(rows).encode("utf-16")), *options.split()).stdout)
    assert (summary["net"], summary["unbookable"]) == ({"charge": {"KWD": 1234}}, None)


def test_progress_rises_to_the_files_size(context):
    reports = []
    path = context.save(ADYEN + ADYEN[4:5] * 2500)
    summarize(path, progress=lambda done, total: reports.append(done / total))
    assert reports == sorted(reports)
    assert 0 < reports[1] < reports[-1] == 1
