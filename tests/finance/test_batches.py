import asyncio
import itertools
import stat
from dataclasses import replace
from pathlib import Path

import pytest

from domain.core.refusals import RefusalError
from domain.payouts import batches
from domain.payouts.commands import AssignToBatch, CancelPayout, MarkPayout, ReportedOutcome
from finance.payouts.outcomes import OutcomeService
from finance.reports.payouts import payouts
from infra.security.beneficiaries import BankDetails
from service import finance
from tests.finance.support import ANN, BOB, IBAN, OTHER_IBAN, in_waves, rows_of


class KilledError(Exception):
    pass


class Interrupted:
    """Books that run `before` and `after` around each command."""

    def __init__(self, books, before=None, after=None):
        self._books, self._before, self._after = books, before, after

    async def submit(self, command):
        if self._before:
            await self._before(command)
        result = await self._books.submit(command)
        if self._after:
            await self._after(command)
        return result


def interrupted_office(firm, **hooks):
    books = Interrupted(firm.service.bus, **hooks)
    return finance.payout_service_of(replace(firm.service, bus=books))


def interrupted_outcomes(firm, **hooks):
    return OutcomeService(interrupted_office(firm, **hooks), firm.clock)


def dying_at(step):
    """A hook that lets this many calls pass. After that, nothing more gets through."""
    steps = itertools.count()

    async def hook(_):
        if next(steps) >= step:
            raise KilledError

    return hook


async def pay_run(payout_service, folder, clerk=ANN):
    return await payout_service.pay_run(clerk, folder, lambda *_: None)


def collect(folder):
    """As a bank's uploader does: take each file that has appeared away."""
    rows = []
    for path in sorted(folder.glob("*.csv")):
        rows += rows_of(path.read_text())
        path.unlink()
    return rows


async def test_a_payout_reaches_the_bank_once_wherever_the_export_is_killed(firm, tmp_path):
    dollars, euros = await firm.payee(), await firm.payee(currency="EUR")
    folder, undecided = tmp_path / "out", 0
    for step in itertools.count():
        asked = [await firm.payout(dollars, 1), await firm.payout(dollars, 2)]
        asked.append(await firm.payout(euros, 3, "EUR"))
        hook = dying_at(step)
        try:
            await pay_run(interrupted_office(firm, before=hook, after=hook), folder)
            killed = False
        except KilledError:
            killed = True
        sent = collect(folder)
        for batch in await pay_run(firm.payout_service, folder):
            if batch["result"] == "not_here":
                undecided += 1
                assert (await firm.payout_service.export(ANN, batch["number"]))[1] is False
        sent += collect(folder)
        assert sorted(row["payout_id"] for row in sent) == sorted(asked), step
        assert not list(folder.iterdir())
        if not killed:
            break
    assert step > 20
    # Only a kill between a file's appearing and the record of it leaves anything to ask the bank.
    assert undecided == 2


async def test_exports_that_run_at_once_beside_new_payouts_share_no_payout(firm, tmp_path):
    books = [await firm.payee() for _ in range(3)]
    asked, sent = [], []

    async def ask():
        for book in books * 15:
            asked.append(await firm.payout(book, 5))

    async def export(folder):
        while len(asked) < 45:
            await pay_run(firm.payout_service, folder)
            sent.extend(collect(folder))
        await pay_run(firm.payout_service, folder)
        sent.extend(collect(folder))

    await asyncio.gather(ask(), *(export(tmp_path / name) for name in ("one", "one", "two")))
    assert sorted(row["payout_id"] for row in sent) == sorted(asked)
    in_log = {row["id"]: str(row["batch"]) for row in await firm.report(payouts)}
    assert {row["payout_id"]: row["batch"] for row in sent} == in_log


async def test_more_payouts_than_fit_in_a_batch_make_several(firm, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "MAX_BATCH_LINES", 4)
    unpayable = await firm.merchant()
    await firm.fund(unpayable, 100)
    book = await firm.payee()
    await in_waves(firm.payout(unpayable, 1) for _ in range(8))
    asked = await in_waves(firm.payout(book, 1) for _ in range(10))
    assert [batch["payouts"] for batch in await pay_run(firm.payout_service, tmp_path)] == [4, 4, 2]
    assert sorted(row["payout_id"] for row in collect(tmp_path)) == sorted(asked)
    assert await firm.payout_service.holds() == {"no_beneficiary": 8}


async def test_a_file_is_private_exact_and_the_same_ever_after(firm, tmp_path):
    book = await firm.payee(currency="KWD")
    payout_id = await firm.payout(book, 1_005, "KWD")
    path = Path((await pay_run(firm.payout_service, tmp_path))[0]["file"])
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert path.read_bytes().decode() == (
        "batch,payout_id,reference,amount,currency,name,iban,bic,"
        "account_number,routing_number,sort_code\r\n"
        f"1,{payout_id},PO{payout_id[4:].upper()},1.005,KWD,Shop,{IBAN},,,,\r\n"
    )
    await firm.payout_service.set_beneficiary(
        ANN, book, "KWD", BankDetails(name="New", iban=OTHER_IBAN)
    )
    await firm.outcomes.mark(ANN, [payout_id], ReportedOutcome("failed", "account_closed"))
    again, first = await firm.payout_service.export(BOB, 1)
    assert (again.text.encode(), first) == (path.read_bytes(), False)
    assert await pay_run(firm.payout_service, tmp_path) == []


async def test_another_file_of_the_same_name_is_not_overwritten(firm, tmp_path):
    await firm.payout(await firm.payee(), 100)
    theirs = tmp_path / "payouts-000001-USD.csv"
    theirs.write_text("another installation's")
    (batch,) = await pay_run(firm.payout_service, tmp_path)
    assert (batch["result"], batch["stage"]) == ("refused", "ready")
    assert theirs.read_text() == "another installation's"


async def test_a_large_batch_needs_a_second_person_and_goes_where_they_saw(firm, tmp_path):
    book = await firm.payee()
    await firm.payout(book, 6_000), await firm.payout(book, 4_001)
    assert (await pay_run(firm.payout_service, tmp_path))[0]["result"] == "awaiting_approval"
    with pytest.raises(RefusalError, match="approval of somebody besides Ann Archer"):
        await firm.payout_service.export(BOB, 1)
    with pytest.raises(RefusalError, match="somebody else"):
        await firm.payout_service.approve(ANN._replace(name="archer, ann"), 1)
    assert not collect(tmp_path)

    line = (await firm.payout_service.review(1))["lines"][0]
    assert (line["account_ends_in"], line["given_by"]) == ("3000", "Ann Archer")
    await firm.payout_service.approve(BOB, 1)
    await firm.payout_service.set_beneficiary(
        ANN, book, "USD", BankDetails(name="Ann", iban=OTHER_IBAN)
    )
    await pay_run(firm.payout_service, tmp_path)
    assert [row["iban"] for row in collect(tmp_path)] == [IBAN, IBAN]


async def test_what_changes_while_a_batch_is_drafted_stays_out_of_it(firm, tmp_path):
    moved, steady = await firm.payee(), await firm.payee()
    redirected, canceled = await firm.payout(moved, 1), await firm.payout(steady, 20_000)
    kept = await firm.payout(steady, 3)

    async def meddle(command):
        if isinstance(command, batches.DraftBatch):
            details = BankDetails(name="New", iban=OTHER_IBAN)
            await firm.payout_service.set_beneficiary(BOB, moved, "USD", details)
            await firm.do(CancelPayout(payout_id=canceled))

    await pay_run(interrupted_office(firm, after=meddle), tmp_path)
    assert [row["payout_id"] for row in collect(tmp_path)] == [kept]
    await pay_run(firm.payout_service, tmp_path)
    assert [(r["payout_id"], r["iban"]) for r in collect(tmp_path)] == [(redirected, OTHER_IBAN)]


@pytest.mark.parametrize("killed", [False, True])
async def test_a_payout_that_is_withheld_is_given_back_and_in_no_file(firm, tmp_path, killed):
    book = await firm.payee(30_000)
    withheld, kept = await firm.payout(book, 20_000), await firm.payout(book, 100)
    await pay_run(firm.payout_service, tmp_path)

    async def die(command):
        if killed and isinstance(command, MarkPayout):
            raise KilledError

    marking = interrupted_outcomes(firm, before=die).mark(
        BOB, [withheld], ReportedOutcome("failed")
    )
    await asyncio.gather(marking, return_exceptions=True)
    await firm.payout_service.approve(BOB, 1)
    await firm.payout_service.export(ANN, 1)
    marks = await firm.outcomes.mark(ANN, [withheld], ReportedOutcome("paid"))
    assert marks.refused[withheld].code == "payout_not_exported"
    await pay_run(firm.payout_service, tmp_path)
    file, _ = await firm.payout_service.export(ANN, 1)
    assert [row["payout_id"] for row in rows_of(file.text)] == [kept]
    assert await firm.balance(book) == (0, 29_900, 100)


@pytest.mark.parametrize("moment", [AssignToBatch, batches.FinalizeBatch, batches.ExportBatch])
async def test_a_payout_withheld_during_an_export_is_not_paid(firm, tmp_path, moment):
    book = await firm.payee(300)
    withheld, kept = await firm.payout(book, 200), await firm.payout(book, 100)

    async def withhold(command):
        if isinstance(command, moment):
            await firm.outcomes.mark(BOB, [withheld], ReportedOutcome("failed", "withheld"))

    await pay_run(interrupted_office(firm, before=withhold), tmp_path)
    await pay_run(firm.payout_service, tmp_path)
    assert [row["payout_id"] for row in collect(tmp_path)] == [kept]
    assert await firm.balance(book) == (0, 200, 100)


async def test_bank_details_are_nowhere_in_the_clear_and_cannot_be_swapped(firm, tmp_path):
    victim, thief = await firm.payee(), await firm.payee(iban=OTHER_IBAN)
    await firm.payout(victim, 100)
    stored = await firm.sql(
        "SELECT convert_from(state, 'UTF8') FROM events"
        " UNION ALL SELECT b::text FROM beneficiaries b"
    )
    assert IBAN[4:] not in str(stored)
    assert "Ann Archer" in str(stored)

    await firm.sql(
        "UPDATE beneficiaries SET sealed = (SELECT sealed FROM beneficiaries WHERE book = %s)",
        thief,
    )
    (batch,) = await pay_run(firm.payout_service, tmp_path)
    assert (batch["result"], collect(tmp_path)) == ("refused", [])
    assert f"{victim} are erased or altered" in batch["problem"]

    details = BankDetails(name="Shop", iban=IBAN)
    assert not await firm.payout_service.set_beneficiary(ANN, victim, "USD", details)
    await pay_run(firm.payout_service, tmp_path)
    assert [row["iban"] for row in collect(tmp_path)] == [IBAN]


@pytest.mark.parametrize("reason", [None, "withheld", "canceled"])
async def test_a_payout_cannot_be_withheld_once_it_is_in_a_file(firm, tmp_path, reason):
    book = await firm.payee(300)
    payout = await firm.payout(book, 200)
    await pay_run(firm.payout_service, tmp_path)
    marks = await firm.outcomes.mark(BOB, [payout], ReportedOutcome("failed", reason))
    assert (marks.refused[payout].code, await firm.balance(book)) == (
        "payout_exported",
        (0, 100, 200),
    )
    await firm.outcomes.mark(BOB, [payout], ReportedOutcome("failed", "refused_by_bank"))
    assert await firm.balance(book) == (0, 300, 0)


async def test_a_payout_is_not_given_back_while_its_file_has_yet_to_appear(firm, tmp_path):
    book = await firm.payee(300)
    payout = await firm.payout(book, 200)

    async def die(command):
        if isinstance(command, batches.ExportBatch):
            raise KilledError

    with pytest.raises(KilledError):
        await pay_run(interrupted_office(firm, after=die), tmp_path)
    marks = await firm.outcomes.mark(BOB, [payout], ReportedOutcome("failed", "other"))
    await pay_run(firm.payout_service, tmp_path)
    assert [row["payout_id"] for row in collect(tmp_path)] == [payout]
    assert await firm.balance(book) == (0, 100, 200)
    assert marks.refused[payout].code == "export_unfinished"
