"""A preview of a step in paying out agrees with the step, and says when a date is moved."""

from domain.payouts.commands import ReportedOutcome
from finance.closing import close_covering
from finance.payouts.exporting import Signatory
from finance.reports.calendar import parse_period
from service import finance
from tests.finance.support import ANN, at


async def test_a_preview_gives_the_batches_that_are_then_made(firm):
    signatory, book, needs = Signatory("key_a", "Ann"), await firm.payee(), []
    # Together the two pass the threshold, and no approver has seen the bank details.
    for amount in (6_000, 5_000):
        await firm.payout(book, amount)
        previewed = await firm.payout_service.preview_gather(signatory)
        assert previewed == [batch async for batch in firm.payout_service.gather(signatory)]
        needs += [batch.needs_approval for batch in previewed]
    assert needs == [False, True]


async def test_a_bank_date_in_a_closed_month_is_said_to_move_before_and_after(firm):
    firm.set_time("2027-03-10T09:00:00+00:00")
    payout_id = await firm.payout(await firm.payee(), 5_000)
    (batch,) = [batch async for batch in firm.payout_service.gather(ANN)]
    await firm.payout_service.export(ANN, batch.number)
    firm.set_time("2027-04-02T09:00:00+00:00")
    await firm.close("2027-03")

    paid = ReportedOutcome("paid", effective_at=at("2027-03-12T12:00:00+00:00"))
    for dry_run in (True, False):
        marks = await finance.payout_outcomes(firm.service).mark(
            ANN, [payout_id], paid, dry_run=dry_run
        )
        (note,) = marks.document()["notes"]
        assert note.startswith("2027-03-12 is in a closed period")
        assert "booked on 2027-04-01" in note

    async with finance.snapshot_of(firm.service) as snapshot:
        days = (parse_period(day, "period") for day in ("2027-03-12", "2027-04-01"))
        covering = [close_covering(snapshot.calendar, day) for day in days]
    assert [each and each.period for each in covering] == ["2027-03", None]
