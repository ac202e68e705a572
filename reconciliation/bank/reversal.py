"""Reversing a statement's import. It is proposed and approved as a settlement file's is."""

from dataclasses import dataclass

from domain.bank.allocation import ReverseEntries
from domain.bank.chain import Link
from domain.settlement.reversal import ReadFile
from projections import bank_queries as queries
from projections.settlement_files import Size
from reconciliation.bank.balances import Trial
from reconciliation.bank.matcher import BankMatcher, in_merchants_books
from reconciliation.bank.spool import ENTRIES_PER_COMMAND
from reconciliation.importing.reversal import Document, Reversal


@dataclass
class BankReversal(Reversal):
    poster: BankMatcher

    async def size(self) -> Size:
        async with self.poster.shards.house() as connection:
            return await queries.size(connection, self.file.id)

    async def _overlapping(self) -> list[Document]:
        async with self.poster.shards.house() as connection:
            return await queries.relying_on(connection, self.file.id)

    async def _reverse_lines(self, total: int) -> bool:
        matcher, file, position = self.poster, self.file, 0
        while True:
            async with matcher.shards.house() as connection:
                found = await queries.entries_of_file(
                    connection, file.id, after=position, most=ENTRIES_PER_COMMAND
                )
            if not found:
                return True
            position, entries = found[-1][0], await matcher.read(key for _, key in found)
            # Another process may have finished the reversal, and imported the file again since.
            now = await matcher.bus.submit(ReadFile(file_id=file.id))
            if not self._dry_run and (now.status, now.imports) != ("reversing", file.imports):
                return False
            entries = [
                x for x in entries if x.file_id == file.id and x.allocation.state != "reversed"
            ]
            items = [
                shown
                for each in reversed(entries)
                for shown in in_merchants_books(
                    each, (*each.matches, *(each.allocation.awaited or ()))
                )
            ]
            for booked in await matcher.release(items, dry_run=self._dry_run):
                self._totals.add(booked)
            revisions = {each.id: each.revision for each in entries}
            await self._do(
                [ReverseEntries(actor=matcher.actor, revisions=revisions, dry_run=self._dry_run)]
            )
            self._lines += len(entries)
            self.progress(min(self._lines, total), total)

    async def _end_cases(self) -> None:
        def without_it(account: str, links: list[Link]) -> list[Link]:
            return [each for each in links if each.file_id != self.file.id]

        for booked in await self.poster.check_accounts(Trial(without_it)) if self._dry_run else ():
            self._totals.add(booked)

    async def _follow_up(self) -> None:
        for booked in await self.poster.follow_up():
            self._totals.add(booked)
