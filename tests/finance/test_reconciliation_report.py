from domain.settlement.allocation import Target
from domain.settlement.claiming import ClaimLines, ImportedLine
from finance.reports.calendar import Span
from finance.reports.settlement import reconciliation
from service.workers.settlement import line_poster_for
from tests.reconciliation.memory import line


async def test_a_line_counts_once_in_whichever_shard_its_case_is(firm):
    async def counts():
        (row,) = await firm.report(reconciliation, span=Span())
        return row["reconciled"], row["unreconciled"]

    payments = [await firm.charge(await firm.merchant(), 1_000) for _ in firm.service.shards]
    second_charges = tuple(
        ImportedLine(line("capture", 1_000, approval_ref=f"2-{each}"), firm.clock(), Target(each))
        for each in payments
    )
    claims = await firm.do(ClaimLines(provider="a", file_id="", lines=second_charges))
    await line_poster_for(firm.service, "a").post(claim.to_post for claim in claims)
    assert await counts() == (0, 2_000)
    for each in payments:
        await firm.answer(each, "approved", provider_ref=f"refund-{each}")
    assert await counts() == (2_000, 0)
