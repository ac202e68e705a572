"""Turns a ready batch into its bank file, exactly once."""

from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from domain.core.events import BrokenInvariantError
from domain.core.ids import book_of
from domain.core.refusals import RefusalError, conflict
from domain.core.values import MINUTE, Instant
from domain.operations.wording import reason_text
from domain.payouts import batches
from domain.payouts.batches import PayoutBatch
from domain.payouts.beneficiaries import UNKNOWN
from domain.payouts.cover import RecordShortfall, is_news, shortfall_text
from finance.payouts.bank_files import BankFile, Delivery, bank_file, file_name
from finance.payouts.cover import shortfall_of
from finance.payouts.formats import nacha
from finance.payouts.withholding import Withheld, Withholding, withheld_document
from orchestration.ports import Clock
from projections import payout_files, payout_queries


class Signatory(NamedTuple):
    """Who takes a finance action: the credential that was used, and the name that was given."""

    actor: str
    name: str


class Exporting(Withholding):
    """The part of `PayoutService` that writes files."""

    _clock: Clock
    _new_ticket: Callable[[], str]
    _before_export: Callable[[], Awaitable[None]] | None

    async def export(self, signatory: Signatory, number: int) -> tuple[BankFile, bool]:
        """The file, and whether this call was the first. Every call gives the same bytes."""
        before = await self.batch(number)
        batch, withheld = await self._ready_for_export(signatory, number)
        if not batch.lines and len(withheld) < len(before.lines):
            detail = (
                f"Batch {number} has nothing left to pay. The payouts of suspended merchants are "
                "held, as are those to flagged bank details. They join a later batch."
            )
            raise conflict("payouts_suspended", detail)
        if withheld and not batch.lines:
            causes = ", or ".join(sorted(set(map(reason_text, withheld.values()))))
            detail = f"Every payout of batch {number} is withheld: {causes}."
            raise conflict("payouts_withheld", detail)
        if batch.stage == "awaiting_approval" and batch.bank_shortfall:
            why = shortfall_text(number, batch.bank_shortfall, batch.currency)
            raise conflict("approval_needed", f"{why} It needs a second approver.")
        ticket = self._new_ticket()
        file = await self._record_export(signatory, await self._prepare(batch, ticket), ticket)
        await self.bus.submit(batches.RecordDelivery(actor=signatory.actor, number=number))
        return file, file.batch.ticket == ticket

    async def deliver(self, signatory: Signatory, folder: Path, number: int) -> dict[str, Any]:
        """Write a batch's file into a folder if it is ready, and report what became of it."""
        problem = None
        withheld: Withheld = {}
        try:
            batch, withheld = await self._ready_for_export(signatory, number)
            is_due = batch.stage in ("ready", "exported")
            result: str = await self._deliver(signatory, batch, folder) if is_due else batch.stage
        except RefusalError as refusal:
            result, problem = "refused", refusal.detail
        batch = await self.batch(number)
        path = str(folder / file_name(batch)) if result in ("written", "already_there") else None
        outcome = {"result": result, "file": path, "problem": problem}
        return payout_queries.batch_document(batch) | outcome | withheld_document(withheld)

    async def _deliver(self, signatory: Signatory, batch: PayoutBatch, folder: Path) -> Delivery:
        """Put a batch's file in a folder exactly once, despite crashes and concurrent runs.

        The file is first written under a hidden name that contains a ticket. The log then records
        one ticket, and whichever run gets there first renames that file.
        """
        ticket = batch.ticket or self._new_ticket()
        file = await self._prepare(batch, ticket)
        if batch.ticket is None:
            try:
                file.stage(folder, ticket)
                file = await self._record_export(signatory, file, ticket)
            except RefusalError:
                file.discard(folder, ticket)
                # What is in the way may be this batch's own file, from a run that was quicker.
                if (batch := await self.batch(batch.number)).ticket is None:
                    raise
                file = await self._prepare(batch, ticket)
        delivery = file.publish(folder, file.batch.ticket or "")
        if delivery != "not_here":
            await self.bus.submit(
                batches.RecordDelivery(actor=signatory.actor, number=batch.number)
            )
        return delivery

    async def _ready_for_export(
        self, signatory: Signatory, number: int
    ) -> tuple[PayoutBatch, Withheld]:
        """The batch as it can go to the bank now, and the payouts that have failed."""
        batch, withheld = await self._withhold_unpayable(*signatory, number)
        if await self._hold_waiting(*signatory, number):
            batch = await self.batch(number)
        return await self._check_cover(signatory.actor, batch), withheld

    async def _check_cover(self, actor: str, batch: PayoutBatch) -> PayoutBatch:
        if batch.file_digest or not batch.sealed:
            return batch
        shortfall = await shortfall_of(self._shards, self.paying, batch)
        if not is_news(batch, shortfall):
            return batch
        command = RecordShortfall(actor=actor, number=batch.number, shortfall=shortfall)
        return await self.bus.submit(command)

    async def refuse_untold_shortfalls(self, actor: str, numbers: Iterable[int]) -> None:
        """An approver has seen the shortfall that a batch has on record, and no greater one."""
        untold = []
        for number in numbers:
            if (batch := await self.batch(number)).stage != "awaiting_approval":
                continue
            shortfall = await shortfall_of(self._shards, self.paying, batch) or 0
            if shortfall > (batch.bank_shortfall or 0):
                await self.bus.submit(
                    RecordShortfall(actor=actor, number=number, shortfall=shortfall)
                )
                untold.append(shortfall_text(number, shortfall, batch.currency))
        if untold:
            detail = f"{' '.join(untold)} Approve again if it should go to the bank regardless."
            raise conflict("bank_balance_short", detail)

    async def _prepare(self, batch: PayoutBatch, ticket: str) -> BankFile:
        """An exported batch's file as recorded, or else the one that `ticket` would write."""
        if batch.ticket == UNKNOWN:
            detail = f"Batch {batch.number} was brought back from its file. The bank has that."
            raise conflict("batch_recalled", detail)
        if batch.ticket is None and self._before_export:
            await self._before_export()
        # If it were approved only now, a file without its header would be recorded.
        batch.require_exportable()
        keys = {line.payout_id: (book_of(line.payout_id), line.beneficiary) for line in batch.lines}
        found = await self._store.all_of(set(keys.values()))
        payees = {payout_id: found[key] for payout_id, key in keys.items()}
        if batch.stage == "ready":
            if await self._obstacles(batch):
                raise conflict(
                    "batch_changed", f"Batch {batch.number} has just changed. Try again."
                )
            described = self.paying.describe(batch, payees, ticket, *await self._identity(batch))
            batch = batch._replace(file=described)
        file = bank_file(batch, payees)
        if batch.file_digest not in (None, self._store.digest(file.text)):
            raise BrokenInvariantError(f"the file of batch {batch.number} differs from its first")
        return file

    async def _identity(self, batch: PayoutBatch) -> tuple[Instant, int]:
        """A new file's time and the log's epoch.

        Banks tell NACHA files apart by their minute and one character. That character comes round
        again, so a file is dated after the last one that had it.
        """
        now = self._clock()
        if self.paying.format_for(batch.currency) != "nacha":
            return now, 1
        row = await self._row(batch.number - len(nacha.MODIFIERS))
        if earlier := row and payout_queries.batch_from(row).file:
            now = max(now, earlier.created_at + MINUTE)
        return now, await self._house.query(payout_files.epoch)

    async def _record_export(self, signatory: Signatory, file: BankFile, ticket: str) -> BankFile:
        """Return the file that the log has, which is another run's if that came first."""
        export = batches.ExportBatch(
            actor=signatory.actor,
            number=file.batch.number,
            line_count=len(file.batch.lines),
            file_digest=self._store.digest(file.text),
            ticket=ticket,
            by=signatory.name,
            file=file.batch.file,
        )
        batch = await self.bus.submit(export)
        if batch.file_digest == export.file_digest:
            return file._replace(batch=batch)
        return await self._prepare(batch, ticket)
