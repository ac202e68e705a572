"""Bringing back payouts that a lost log gave to the bank."""

import pytest

from domain.core.refusals import RefusalError
from domain.payouts.batches import BatchLine, DraftBatch, FinalizeBatch, batch_id
from domain.payouts.beneficiaries import UNKNOWN
from domain.payouts.commands import CancelPayout
from domain.payouts.payout import PAYOUT
from domain.payouts.recovery import LostBatch, RecoverBatch, RecoverPayout
from finance.payouts.lost_payouts import read_bank_files
from infra.settings.reconciliation import ReconciliationSettings
from tests.finance.test_payout_rules import Books, refusal

DIGITS = "00000000beef" + "a" * 20
HEADER, ROW = "batch,reference,amount,currency", f"7,PO{DIGITS.upper()},12.50,USD"


def recall(books, payout_id, amount, batch=1):
    line = BatchLine(payout_id, amount, UNKNOWN)
    return books.do(RecoverPayout(batch=batch, currency="USD", line=line))


def test_a_lost_payout_is_taken_from_the_balance_once_even_into_the_negative():
    books = Books(100)
    payout_id = books.new_id(PAYOUT, "key")

    assert [recall(books, payout_id, 300), recall(books, payout_id, 300)] == [True, True]

    assert books.payout(300, key="key").replayed
    assert books.balance() == (0, -200, 300)
    assert books.offer(payout_id, 2) == 1
    assert refusal(books.do, CancelPayout(payout_id=payout_id)) == "payout_not_cancelable"


def test_a_line_that_contradicts_the_log_changes_nothing():
    books = Books(1_000)
    batched, waiting = books.batched(100), books.payout(200).payout.id
    written = len(books.log)

    assert not recall(books, batched, 100, batch=2)
    assert not recall(books, waiting, 201)
    assert not recall(books, f"pyo_{'1' * 32}", 100)
    assert len(books.log) == written


def test_a_batch_that_awaited_approval_is_exported_without_what_was_withheld_since():
    books = Books(100_000)
    lines = tuple(BatchLine(books.batched(20_000), 20_000, "one") for _ in range(2))
    books.do(DraftBatch(number=1, currency="USD", lines=lines, by="Ann"))
    books.do(FinalizeBatch(number=1, left_out=(), thresholds=ReconciliationSettings().thresholds()))
    assert books.state(batch_id(1)).stage == "awaiting_approval"

    again = RecoverBatch(lost=LostBatch(1, "USD", lines[:1]))
    assert [books.do(again), books.do(again)] == [True, False]

    batch = books.state(batch_id(1))
    assert (batch.stage, batch.delivered, batch.lines) == ("exported", True, lines[:1])


def test_a_file_that_a_spreadsheet_saved_and_its_copy_are_one_batch(tmp_path):
    (tmp_path / "sent").mkdir()
    (tmp_path / "sent/a.CSV").write_text(f"{HEADER}\r\n{ROW}\r\n")
    (tmp_path / "b.csv").write_text(f"\ufeff{HEADER}\n{ROW.replace('.50', '.5')}\n,,,\n")
    (tmp_path / ".b.csv.ticket.part").write_text("never handed over")

    line = BatchLine(f"pyo_{DIGITS}", 1_250, UNKNOWN)
    assert read_bank_files(tmp_path) == [LostBatch(7, "USD", (line,))]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", "needs the columns"),
        (f"{HEADER}\n{ROW[:-8]}", "line 2: its currency"),
        (f"{HEADER}\n{ROW.replace('.50', '.505')}", "no amount of USD"),
        (f"{HEADER}\n{ROW}\n{ROW.replace('12', '13')}", "line 3: it contradicts"),
    ],
)
def test_no_file_is_passed_over_or_half_read(tmp_path, text, why):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(RefusalError, match=why):
        read_bank_files(tmp_path)
