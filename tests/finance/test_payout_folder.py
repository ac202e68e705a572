"""With a payout folder, the only step that is left to a person is the approval."""

import pytest

from infra.regions.freeze import freeze
from service import finance
from service.workers.back_office import write_payout_files
from tests.finance.support import BOB

pytestmark = pytest.mark.parametrize("settings", [{"finance": {"payout_folder": "to-bank"}}])


async def work(firm):
    """Returns the files in the folder, hidden ones too, and why any other was not written."""
    await finance.pay_run_service_of(firm.service).pay_what_is_due()
    waiting = await write_payout_files(firm.service)
    files = (firm.service.installation.folder / "to-bank").glob("*")
    return sorted(files), waiting.reasons if waiting else []


async def test_a_requested_payout_is_written_once_and_only_after_its_approval(firm):
    book = await firm.payee()
    await firm.payout(book, 50_000)
    assert await work(firm) == ([], [])

    await finance.pay_run_service_of(firm.service).approve(BOB, 1)
    (file,), problems = await work(firm)
    assert "500.00" in file.read_text() and problems == []

    file.unlink()
    await firm.payout(book, 20)
    # Batches are made once a day, so that small ones do not slip under the threshold.
    assert await work(firm) == ([], [])
    firm.set_time("2024-03-02T00:00Z")
    (second,), _ = await work(firm)
    assert second != file and "0.20" in second.read_text()


async def test_nothing_is_written_while_payouts_are_frozen_or_the_folder_is_unfit(firm):
    await firm.payout(await firm.payee(), 50_000)
    await work(firm)
    await finance.pay_run_service_of(firm.service).approve(BOB, 1)
    folder, database = firm.service.installation.folder / "to-bank", firm.service.database

    folder.write_text("A file is in the folder's place.")
    _, (problem,) = await work(firm)
    assert "to-bank" in problem
    folder.unlink()

    await freeze(database, 0, firm.clock.now, "test")
    try:
        files, (problem,) = await work(firm)
    finally:
        await database.run("DELETE FROM losses")
    assert files == [] and "frozen" in problem

    files, problems = await work(firm)
    assert (len(files), problems) == (1, [])
