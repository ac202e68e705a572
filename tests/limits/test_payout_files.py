"""Payout files at their largest, judged by checkers that others wrote. One has to be compiled."""

import shutil
import subprocess
from pathlib import Path

import pytest

from devtools.sandbox.bank.core import Trouble
from domain.payouts.batches import MAX_BATCH_LINES
from tests.finance.bank.samples import NOW, written
from tests.finance.bank.support import ACCOUNTS, bank_at
from tests.finance.bank.test_formats import ABROAD, DOLLAR, EURO, VERSIONS, schema

pytestmark = pytest.mark.costly

PERSON = DOLLAR | {"name": "Åsa Ñúñez & Daughters of Long Island", "holder_type": "individual"}
SAVER = DOLLAR | {"account_number": "A1234567890123456", "account_type": "savings"}


@pytest.mark.parametrize("version", VERSIONS)
def test_a_full_pain_001_file_passes_the_iso_schema(version):
    payouts = [(n + 1, (EURO, ABROAD)[n % 2]) for n in range(MAX_BATCH_LINES)]
    schema(version).validate(written(ACCOUNTS["main"] | {"payout_format": version}, payouts).text)


@pytest.mark.skipif(not shutil.which("go"), reason="needs Go")
def test_nacha_files_and_the_sandboxs_answers_pass_moov_ach(tmp_path):
    def check(*texts):
        paths = [tmp_path / f"{number}.ach" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        module = Path(__file__).with_name("ach")
        command = ["go", "run", ".", *paths]
        return subprocess.run(command, cwd=module, capture_output=True, text=True)

    agreed = {"company_id": "1234567890", "immediate_origin": "1234567890", "bank_name": "A Bank"}
    texts = [
        written(
            ACCOUNTS["us"] | (agreed if count % 2 else {}),
            [(10**9 - 1 - n, (DOLLAR, PERSON, SAVER)[n % 3]) for n in range(count)],
            number=count * 9_999,
        ).text
        for count in (*range(1, 12), MAX_BATCH_LINES)
    ]
    bank = bank_at(lambda: NOW / 1e6)
    bank.troubles[DOLLAR["account_number"]] = Trouble(action="return")
    bank.troubles[SAVER["account_number"]] = Trouble(action="change", corrected="99990001")
    assert bank.submit(texts[2].encode()).accepted

    done = check(*texts, *(each.text for each in bank.take_answers()))
    assert done.returncode == 0, done.stderr
    assert check(texts[0].replace("0999999999PO", "0999999998PO")).returncode
