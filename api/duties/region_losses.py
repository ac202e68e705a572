"""After a loss: bring back the charges that webhooks and settlement lines tell of.

Without a recorded loss, a charge under our reference that the log lacks stays a dead letter or a
case, for a person to judge.
"""

import asyncio

from api.duties.settlement import clerk_of
from api.service import Service
from domain.lines import Line
from domain.losses import RecallCharge, names_an_authorization
from domain.payments.reports import UNRECORDED
from domain.providers import Answer, AttemptReport, Report
from domain.settlement.placing import ReadLines
from domain.traffic import Priority
from domain.values import DAY
from infra.shard import Duty
from orchestration.providers import Notice, ProviderUnreachableError
from orchestration.webhooks.examiner import REPORT, take_turn
from orchestration.webhooks.inbox import COMPARISON
from projections.settlement_queries import lines_in_state

# Longer than any provider takes to settle.
_WATCHED_FOR = 90 * DAY
_REST_SECONDS = 2.0
_AT_ONCE = 200

_LETTERS = """
SELECT number, provider, id, type, subject, payload FROM inbox JOIN inbox_payloads USING (number)
WHERE reason = %s AND (due_at IS NOT NULL OR state = 'dead') AND number <> ALL(%s::bigint[])
ORDER BY number LIMIT %s
"""


def duties(service: Service) -> dict[str, Duty]:
    return {"lost_charges": LostCharges(service).run}


class LostCharges:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._letters_seen: list[int] = []
        self._lines_seen: set[str] = set()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_REST_SECONDS)
            if await self._had_a_loss():
                while await self._read_letters():
                    pass
                for provider in self._service.providers:
                    await self.read_lines(provider)

    async def _had_a_loss(self) -> bool:
        for shard in self._service.shards:
            async with shard.database.pooled() as connection:
                since = [shard.clock() - _WATCHED_FOR]
                cursor = await connection.execute("SELECT FROM losses WHERE until > %s", since)
            if cursor.rowcount:
                return True
        return False

    async def _read_letters(self) -> bool:
        service = self._service
        async with service.database.pooled() as connection:
            cursor = await connection.execute(_LETTERS, [UNRECORDED, self._letters_seen, _AT_ONCE])
            letters = await cursor.fetchall()
        for number, provider, *notice in letters:
            try:
                if provider in service.providers:
                    await self._read_letter(provider, Notice(*notice))
            except ProviderUnreachableError:
                return False
            # Whichever letter brought its payment back, this one may make sense now.
            async with service.database.pooled() as connection:
                await connection.execute(
                    "UPDATE inbox SET state = 'waiting', due_at = %s WHERE number = %s"
                    " AND state IN ('waiting', 'dead')",
                    [service.clock(), number],
                )
            self._letters_seen.append(number)
        return bool(letters)

    async def _read_letter(self, name: str, notice: Notice) -> None:
        service = self._service
        if notice.type == COMPARISON:
            reports = [REPORT.validate_json(notice.payload)]
        else:
            await take_turn(service.traffic, name, Priority.BACKLOG, service.clock)
            reports = list(await service.providers[name].confirm(notice))
        for report in reports:
            if recall := recall_of(report, name):
                await service.books.submit(recall)

    async def read_lines(self, provider: str) -> int:
        """Says how many charges the lines that are cases have brought back."""
        service, after, recalled = self._service, 0, 0
        while True:
            async with service.reads.fresh() as connection:
                page = await lines_in_state(
                    connection, provider, "case", after=after, before=service.clock(), most=_AT_ONCE
                )
            if not page:
                break
            after = page[-1][0]
            if unseen := tuple(line for _, line in page if line not in self._lines_seen):
                for claimed in await service.books.submit(ReadLines(line_ids=unseen)):
                    if recall := _recall_of_line(claimed.line, provider):
                        recalled += await service.books.submit(recall)
                self._lines_seen.update(unseen)
        if recalled:
            await clerk_of(service, provider).retry_cases()
        return recalled


def recall_of(report: Report, provider: str) -> RecallCharge | None:
    if not (
        isinstance(report, AttemptReport)
        and (report.action, report.answer.outcome) == ("authorize", "approved")
        and names_an_authorization(report.reference, provider)
    ):
        return None
    return RecallCharge(
        actor=f"provider:{provider}",
        attempt_id=report.reference or "",
        provider=provider,
        answer=report.answer,
        amount=report.amount,
        currency=report.currency,
        source="webhook",
    )


def _recall_of_line(line: Line, provider: str) -> RecallCharge | None:
    ours = names_an_authorization(line.reference, provider)
    if line.kind != "capture" or line.problem or not ours:
        return None
    amount = line.presentment_amount or line.gross
    answer = Answer(
        outcome="approved", provider_ref=line.approval_ref, aliases=line.aliases, captured=amount
    )
    return RecallCharge(
        attempt_id=line.reference or "",
        provider=provider,
        answer=answer,
        amount=amount,
        currency=line.presentment_currency or line.currency,
        source="settlement",
    )
