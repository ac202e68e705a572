"""Getting payouts to the bank: requests, batching, approval and the file.

Every step is one command in one book and is safe to repeat, so any run can be killed, repeated,
or race another.
"""

import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from domain.core.ids import book_of
from domain.core.refusals import conflict
from domain.operations.approvals import Thresholds, is_credential, person
from domain.payouts import batches
from domain.payouts.batches import BatchLine, PayoutBatch
from domain.payouts.commands import AssignToBatch, PayoutReply, RequestPayout
from domain.payouts.files import full_reference, payout_reference
from domain.payouts.pay_runs import DraftRunBatch
from domain.payouts.recovery import LostBatch, RecoverBatch, RecoverPayout
from finance.payouts.bank_detail_changes import details_for_review, most_unreviewed
from finance.payouts.bank_details import BankDetailKeeping
from finance.payouts.bank_files import format_of
from finance.payouts.cover import shortfall_of
from finance.payouts.exporting import Exporting, Signatory
from finance.payouts.paying_accounts import PayingAccounts
from finance.payouts.reads import WAITING
from finance.payouts.withholding import each_of, withheld_document
from infra.projector.reads import Reads
from infra.projector.replay import Progress
from infra.security.approvals import refuse_own_bank_details
from infra.security.beneficiaries import BeneficiaryStore
from orchestration.ports import Clock, CommandBus
from projections import payout_queries
from projections.funds import read_funds


class RecoveredBatches(NamedTuple):
    """The batches recovered from bank files, and the lines that could not be explained."""

    batches: list[int]
    unexplained: list[tuple[LostBatch, BatchLine]]


def _require_same(known: PayoutBatch, lost: LostBatch) -> None:
    """Check a bank file against the recorded batch.

    A batch can lose payouts, but never gain any.
    """
    if not {line[:2] for line in lost.lines} <= {line[:2] for line in known.lines}:
        detail = f"Batch {known.number} is on record with other payouts or amounts than its file's."
        raise conflict("batch_differs", detail)


class PayoutService(Exporting, BankDetailKeeping):
    """Requests, batches, approves and exports payouts."""

    def __init__(
        self,
        bus: CommandBus,
        shards: Sequence[Reads],
        store: BeneficiaryStore,
        thresholds: Thresholds,
        paying: PayingAccounts,
        clock: Clock,
        before_export: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        super().__init__(bus, shards, store, paying)
        self._clock = clock
        self._new_ticket = partial(secrets.token_hex, 8)
        self._before_export = before_export
        self.thresholds = thresholds

    async def request(self, actor: str, payout_id: str, amount: int, currency: str) -> PayoutReply:
        book = book_of(payout_id)
        debts = (await read_funds(self.connect, [book])).of(book, currency).other_debts
        return await self.bus.submit(
            RequestPayout(
                actor=actor,
                payout_id=payout_id,
                amount=amount,
                currency=currency,
                other_debts=debts,
            )
        )

    async def gather(
        self, signatory: Signatory, run: int | None = None
    ) -> AsyncIterator[PayoutBatch]:
        """Finish what an earlier run left, then batch every payout that is not held back."""
        person(signatory.name)
        await self._finish_removals(signatory.actor)
        after = ("", "")
        while True:
            latest = await self._latest()
            if latest and not latest.sealed:
                yield await self._seal(signatory, latest)
                continue
            # Read after the batches, so it holds no payout that one of those has taken.
            if (due := await self._next_draft(signatory, latest, after, run)) is None:
                return
            draft, end = due
            batch = await self.bus.submit(draft)
            yield await self._seal(signatory, batch)
            # Another run may have taken the number, for other payouts.
            if batch.lines == draft.lines:
                after = end

    async def preview_gather(self, signatory: Signatory) -> list[PayoutBatch]:
        """The batches that `gather` would make of the payouts that wait."""
        latest, after, made = await self._latest(), ("", ""), list[PayoutBatch]()
        while due := await self._next_draft(signatory, latest, after):
            draft, after = due
            drafted = PayoutBatch(draft.number, draft.currency, draft.by, draft.lines)
            finalize = await self._finalizing(signatory, drafted, ())
            latest = await self.bus.submit(batches.PreviewBatch(draft=draft, finalize=finalize))
            ahead = sum(each.total for each in made if each.currency == latest.currency)
            shortfall = await shortfall_of(self._shards, self.paying, latest, ahead)
            made.append(latest._replace(bank_shortfall=shortfall))
        return made

    async def _next_draft(
        self,
        signatory: Signatory,
        latest: PayoutBatch | None,
        after: tuple[str, str],
        run: int | None = None,
    ) -> tuple[batches.DraftBatch, tuple[str, str]] | None:
        """The next batch of payouts that are not held back, and where to look for the one after."""
        while waiting := await self.waiting(after, batches.MAX_BATCH_LINES):
            currency = waiting[0]["currency"]
            waiting = [row for row in waiting if row["currency"] == currency]
            after = (currency, waiting[-1]["id"])
            if lines := tuple(
                BatchLine(row["id"], row["amount"], row["beneficiary"])
                for row in waiting
                if not row["held_for"]
            ):
                draft = (DraftRunBatch if run else batches.DraftBatch)(
                    actor=signatory.actor,
                    number=latest.number + 1 if latest else 1,
                    currency=currency,
                    lines=lines,
                    by=signatory.name,
                    run=run,
                )
                return draft, after
        return None

    async def recover(self, actor: str, lost: Sequence[LostBatch]) -> RecoveredBatches:
        """Record the batches that a lost log had exported. Payouts must be frozen meanwhile."""
        for each in lost:
            if row := await self._row(each.number):
                _require_same(payout_queries.batch_from(row), each)
        fitting, unexplained = [], []
        for each in lost:
            if each.file:
                each = each._replace(file=self.paying.with_account(each.file, each.currency))
            recall = partial(RecoverPayout, actor=actor, batch=each.number, currency=each.currency)
            left = await self._batches_left(each, lost)
            commands = [recall(line=line, left=left.get(line.payout_id)) for line in each.lines]
            fits = await each_of(commands, self.bus.submit)
            if lines := tuple(compress(each.lines, fits)):
                fitting.append(each._replace(lines=lines))
            unexplained += [(each, x) for x, fit in zip(each.lines, fits, strict=True) if not fit]
        # Once a later batch is on record, no run would find this draft.
        if fitting and (latest := await self._latest()):
            await self._seal(Signatory(actor, latest.made_by), latest)
        missing = [await self.bus.submit(RecoverBatch(actor=actor, lost=x)) for x in fitting]
        return RecoveredBatches([each.number for each in compress(fitting, missing)], unexplained)

    async def _batches_left(self, file: LostBatch, lost: Sequence[LostBatch]) -> dict[str, int]:
        """The payouts of a file that the log has in an earlier batch, which must have held them."""
        rows = [row for row in await self._payouts_of(file) if row["stage"] == "batched"]
        earlier = {row["id"]: row["batch"] for row in rows if row["batch"] < file.number}
        filed = {line.payout_id for x in lost if x.number < file.number for line in x.lines}
        for number in set(earlier.values()):
            if (row := await self._row(number)) and row["file_digest"]:
                filed |= {line.payout_id for line in payout_queries.batch_from(row).lines}
        return {each: number for each, number in earlier.items() if each not in filed}

    async def review(self, number: int) -> dict[str, Any]:
        """What an approver needs: who gets how much, and which bank details changed when."""
        row = await self._existing_row(number)
        batch = payout_queries.batch_from(row)
        details = await details_for_review(self._shards, self._store, batch, row["created_at"])
        unpayable = {} if batch.file_digest else await self._unpayable(batch)
        obstacles = {} if batch.file_digest else await self._obstacles(batch)
        problems = {payout_id: each.detail for payout_id, each in obstacles.items()}
        file = self._file_document(batch)
        reference_of = full_reference if file["format"] == "csv" else payout_reference
        lines = [
            {"payout_id": payout_id, "merchant_id": book_of(payout_id), "amount": amount}
            | {"held_for": unpayable.get(payout_id), "waits": unpayable.get(payout_id) in WAITING}
            | {"reference": reference_of(payout_id), "problem": problems.get(payout_id)}
            | details[book_of(payout_id), digest]
            for payout_id, amount, digest in batch.lines
        ]
        status = (await self.statuses([batch]))[number]
        return payout_queries.batch_document(batch) | {
            "lines": lines,
            "status": status,
            "file": file,
        }

    def _file_document(self, batch: PayoutBatch) -> dict[str, Any]:
        """The file as it was exported or, until then, as the settings would have it."""
        file, currency, is_written = batch.file, batch.currency, batch.file_digest is not None
        return {
            "bank_account": batch.bank_account if is_written else self.paying.name_for(currency),
            "format": format_of(batch) if is_written else self.paying.format_for(currency),
            "message_id": file and file.message_id,
            "execution_date": file.execution_date if file and file.message_id else None,
            "bank_status": batch.bank_status,
        }

    async def refuse_own_details(self, actor: str, number: int) -> None:
        """Refuse an approver who alone would have redirected a payout of this batch."""
        review = await self.review(number)
        # A draft is checked too, because it may be finalized before the approval is decided.
        if review["stage"] in ("drafted", "awaiting_approval"):
            givers = {line["given_with"] for line in review["lines"] if line["details_changed"]}
            await refuse_own_bank_details(self._house, actor, batches.batch_id(number), givers)

    async def approve(self, signatory: Signatory, number: int) -> dict[str, Any]:
        """Return the batch after approval, with the payouts that were `withheld`."""
        await self.refuse_own_details(signatory.actor, number)
        await self.refuse_untold_shortfalls(signatory.actor, [number])
        approval = batches.ApproveBatch(actor=signatory.actor, number=number, by=signatory.name)
        await self.bus.submit(approval)
        batch, withheld = await self._withhold_unpayable(*signatory, number)
        return payout_queries.batch_document(batch) | withheld_document(withheld)

    async def pay_run(
        self, signatory: Signatory, folder: Path, progress: Progress
    ) -> list[dict[str, Any]]:
        """Make batches, deliver those that are ready, and report on each batch that was due."""
        made = 0
        async for _ in self.gather(signatory):
            progress(0, made := made + 1)
        numbers = await self._house.query(payout_queries.undelivered)
        results = []
        for done, number in enumerate(numbers, 1):
            if not (await self.batch(number)).delivered:
                results.append(await self.deliver(signatory, folder, number))
                progress(done, len(numbers))
        return results

    async def _seal(self, signatory: Signatory, batch: PayoutBatch) -> PayoutBatch:
        if batch.sealed:
            return batch
        funds = await read_funds(self.connect, {book_of(line.payout_id) for line in batch.lines})

        async def offer(line: BatchLine) -> PayoutReply:
            command = AssignToBatch(
                actor=signatory.actor,
                payout_id=line.payout_id,
                batch=batch.number,
                beneficiary=line.beneficiary,
                other_debts=funds.of(book_of(line.payout_id), batch.currency).other_debts,
            )
            return await self.bus.submit(command)

        answers = [reply.payout for reply in await each_of(batch.lines, offer)]
        left_out = tuple(payout.id for payout in answers if payout.batch != batch.number)
        approved = tuple(
            payout.id
            for payout, line in zip(answers, batch.lines, strict=True)
            if payout.approved_for == line.beneficiary
        )
        batch = await self.bus.submit(await self._finalizing(signatory, batch, left_out, approved))
        return await self._check_cover(signatory.actor, batch)

    async def _finalizing(
        self,
        signatory: Signatory,
        batch: PayoutBatch,
        left_out: tuple[str, ...],
        approved: tuple[str, ...] = (),
    ) -> batches.FinalizeBatch:
        unreviewed = 0
        # Whoever holds the installation's folder is trusted, and could approve anyway.
        if is_credential(signatory.actor) or batch.run:
            unreviewed = await most_unreviewed(self._shards, batch.without(left_out + approved))
        return batches.FinalizeBatch(
            actor=signatory.actor,
            number=batch.number,
            left_out=left_out,
            unreviewed=unreviewed,
            approved=approved,
            thresholds=self.thresholds,
        )
