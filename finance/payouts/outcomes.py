"""Books the bank's results for payouts, with previews, second approval and corrections."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from domain.core.ids import HOUSE, derive_id, is_id
from domain.core.refusals import RefusalError, conflict, invalid, not_found
from domain.core.values import DAY, Instant, rfc3339
from domain.ledger.entries import Posting
from domain.ledger.late_entries import late_entry_notes
from domain.operations.approvals import signer
from domain.operations.consequences import Booking, Consequences, summed
from domain.payouts import proposals
from domain.payouts.batches import MAX_BATCH_LINES, PayoutBatch, RemovePayouts
from domain.payouts.commands import MarkPayout, PayoutReply, ReportedOutcome
from domain.payouts.payout import PAYOUT, DatedEntry, Payout, entries_of
from domain.payouts.proposals import PROPOSAL, OutcomeProposal, ProposedPayout
from finance.payouts.exporting import Signatory
from finance.payouts.service import PayoutService
from finance.payouts.withholding import each_of
from projections import payout_queries, periods


class Planned(NamedTuple):
    """A payout's current state, the command that would mark it, and what that would book."""

    payout: Payout
    command: MarkPayout
    entries: list[DatedEntry]

    @property
    def is_risky(self) -> bool:
        """Whether it frees money that the bank may have paid, or overturns an outcome."""
        command = self.command
        is_routine = command.outcome == "paid" and not command.instead_of
        return bool(self.entries) and command.exported and not is_routine


class Marks(NamedTuple):
    """The result of marking payouts. After a dry run, `marked` is empty."""

    planned: list[Planned]
    marked: list[PayoutReply]
    refused: dict[str, RefusalError]
    needs_approval: bool = False
    proposal: OutcomeProposal | None = None
    notes: tuple[str, ...] = ()
    """Says when something is booked on another day than the one that was given."""

    def consequences(self) -> Consequences:
        """Entries of one kind are summed, since a batch may have a thousand."""
        by_kind: dict[str, list[Posting]] = {}
        for entry, _ in (dated for each in self.planned for dated in each.entries):
            by_kind.setdefault(entry.kind, []).extend(entry.postings)
        entries = tuple(Booking(kind, summed(postings)) for kind, postings in by_kind.items())
        return Consequences(self.notes, entries, self.needs_approval)

    def document(self) -> dict[str, Any]:
        changing = [each for each in self.planned if each.entries]
        return {
            "marked": list(map(payout_queries.reply_document, self.marked)),
            "refused": [
                {"id": payout_id, "code": refusal.code, "detail": refusal.detail}
                for payout_id, refusal in self.refused.items()
            ],
            "needs_approval": self.needs_approval,
            "proposal": self.proposal and payout_queries.proposal_document(self.proposal),
            "notes": list(self.notes),
            "totals": dict(_totals(changing)),
            "entries": [
                {
                    "payout_id": each.payout.id,
                    "kind": entry.kind,
                    "effective_at": rfc3339(effective_at),
                    "currency": each.payout.currency,
                    "amount": each.payout.amount,
                    "debit": entry.debits[0].account,
                    "credit": entry.credits[0].account,
                }
                for each in changing
                for entry, effective_at in each.entries
            ],
        }


def _totals(planned: Iterable[Planned]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for each in planned:
        totals[each.payout.currency] += each.payout.amount
    return totals


class OutcomeService:
    """Marks payouts as paid, failed or returned. A risky outcome needs a second approver."""

    def __init__(self, payout_service: PayoutService, clock: Callable[[], Instant]) -> None:
        self._payout_service = payout_service
        self._bus = payout_service.bus
        self._clock = clock

    async def of_batch(self, number: int, marking: ReportedOutcome) -> list[str]:
        """The batch's payouts that have no outcome yet or, for a correction, the wrong one."""
        filed = {line.payout_id for line in (await self._payout_service.batch(number)).lines}
        return [
            row["id"]
            for row in await self._payout_service.everywhere(
                partial(payout_queries.in_batch, batch=number)
            )
            if row["stage"] == (marking.instead_of or "batched")
            and (row["id"] in filed or not marking.instead_of)
        ]

    async def mark(
        self,
        signatory: Signatory,
        payout_ids: Iterable[str],
        marking: ReportedOutcome,
        *,
        dry_run: bool = False,
    ) -> Marks:
        """One payout's refusal does not stop the others."""
        signer(signatory.name, signatory.actor)
        marks = await self._plan(signatory, dict.fromkeys(payout_ids), marking, strike=not dry_run)
        risky = [each for each in marks.planned if each.is_risky]
        counting = proposals.CountTowardsThreshold(
            actor=signatory.actor,
            payouts=tuple(each.payout for each in risky),
            thresholds=self._payout_service.thresholds,
            dry_run=dry_run,
        )
        marks = marks._replace(needs_approval=bool(risky) and not await self._bus.submit(counting))
        if dry_run:
            return marks
        if not marks.needs_approval:
            return await self._book(marks, marks.planned)
        marks = marks._replace(proposal=await self._propose(signatory, marking, risky))
        return await self._book(marks, [each for each in marks.planned if not each.is_risky])

    async def open_proposals(self) -> list[OutcomeProposal]:
        """Proposals that await approval or whose booking was interrupted, newest first."""
        async with self._payout_service.connect(HOUSE) as connection:
            return await payout_queries.open_proposals(connection)

    async def review(self, proposal_id: str) -> Marks:
        """What approving it would book now."""
        proposal = await self._proposal(proposal_id)
        if proposal.status in ("booked", "rejected"):
            return Marks([], [], {}, proposal=proposal)
        return await self._plan_proposal("system", proposal)

    async def approve(self, signatory: Signatory, proposal_id: str) -> Marks:
        """Approve and book a proposal. Repeating the call finishes an interrupted booking."""
        await self._proposal(proposal_id)
        proposal = await self._bus.submit(
            proposals.ApproveOutcome(
                actor=signatory.actor, proposal_id=proposal_id, by=signatory.name
            )
        )
        if proposal.status == "booked":
            return Marks([], [], {}, proposal=proposal)
        marks = await self._plan_proposal(signatory.actor, proposal)
        marks = await self._book(marks, marks.planned)
        closing = proposals.CloseProposal(actor=signatory.actor, proposal_id=proposal_id)
        return marks._replace(proposal=await self._bus.submit(closing))

    async def reject(self, signatory: Signatory, proposal_id: str) -> OutcomeProposal:
        await self._proposal(proposal_id)
        return await self._bus.submit(
            proposals.RejectOutcome(
                actor=signatory.actor, proposal_id=proposal_id, by=signatory.name
            )
        )

    async def _proposal(self, proposal_id: str) -> OutcomeProposal:
        if is_id(proposal_id, PROPOSAL):
            async with self._payout_service.connect(HOUSE) as connection:
                if proposal := await payout_queries.proposal(connection, proposal_id):
                    return proposal
        raise not_found("proposal")

    async def _plan_proposal(self, actor: str, proposal: OutcomeProposal) -> Marks:
        proposed = proposal.proposed
        marks = await self._plan(
            Signatory(actor, proposed.by),
            dict(proposed.payouts),
            proposed.marking,
            approved_by=proposal.decided_by,
        )
        awaits = proposal.status == "awaiting_approval"
        return marks._replace(needs_approval=awaits, proposal=proposal)

    async def _plan(
        self,
        signatory: Signatory,
        revisions: Mapping[str, int | None],
        marking: ReportedOutcome,
        *,
        strike: bool = False,
        approved_by: str | None = None,
    ) -> Marks:
        marking.check()
        if len(revisions) > MAX_BATCH_LINES:
            raise invalid("invalid_request", f"Mark at most {MAX_BATCH_LINES:,} payouts at once.")
        well_formed = [each for each in revisions if is_id(each, PAYOUT)]
        rows = await self._payout_service.everywhere(
            partial(payout_queries.payouts_by_id, ids=well_formed)
        )
        found = {row["id"]: payout_queries.payout_from(row) for row in rows}
        now = self._clock()
        strike &= marking.outcome == "failed" and not marking.instead_of
        # A future date is refused below, and a refusal must leave the batch as it is.
        strike &= (marking.effective_at or 0) <= now
        files = await self._files(signatory, found.values(), strike=strike)

        def plan(payout_id: str, revision: int | None) -> Planned:
            if (payout := found.get(payout_id)) is None:
                raise not_found("payout")
            file = files.get(payout_id)
            if file and marking.outcome in ("failed", "returned") and not file.delivered:
                # The next export would deliver the file after the money had been returned to the
                # merchant.
                detail = f"The export of batch {file.number} has not ended. Run it again."
                raise conflict("export_unfinished", detail)
            command = MarkPayout(
                actor=signatory.actor,
                payout_id=payout_id,
                by=signatory.name,
                batch=payout.batch,
                exported=file is not None,
                revision=revision,
                approved_by=approved_by,
                bank_account=file.bank_account if file else None,
                **marking._asdict(),
            )
            entries, after = [], payout
            for event in command.plan(payout, now):
                entries += entries_of(after, event)
                after = event.apply(after)
            return Planned(payout, replace(command, revision=payout.revision), entries)

        marks = Marks([], [], {})
        for payout_id, revision in revisions.items():
            try:
                marks.planned.append(plan(payout_id, revision))
            except RefusalError as refusal:
                marks.refused[payout_id] = refusal
        return marks._replace(notes=await self._date_notes(marks.planned, marking))

    async def _date_notes(
        self, planned: list[Planned], marking: ReportedOutcome
    ) -> tuple[str, ...]:
        async with self._payout_service.connect(HOUSE) as connection:
            closes = await periods.closes(connection)
        notes = late_entry_notes(closes, (at for each in planned for _, at in each.entries))
        given = marking.effective_at if marking.outcome != "pending" else None
        last_dates = [each.entries[-1].effective_at for each in planned if each.entries]
        if given and (later := sum(at >= given + DAY for at in last_dates)):
            step = "paid" if marking.outcome == "returned" else "requested"
            moved = (
                f"Payouts that were {step} after the bank's date, and are dated on that later day"
            )
            return (f"{moved}: {later:,}.", *notes)
        return notes

    async def _files(
        self, signatory: Signatory, found: Iterable[Payout], *, strike: bool
    ) -> dict[str, PayoutBatch]:
        """The exported batch of each payout that is in a file for the bank."""
        by_batch: dict[int, list[str]] = {}
        for payout in found:
            if payout.batch is not None:
                by_batch.setdefault(payout.batch, []).append(payout.id)
        files: dict[str, PayoutBatch] = {}
        for number, ids in by_batch.items():
            if strike:
                # Remove it from the batch first, or its money could be both returned and paid.
                batch = await self._bus.submit(
                    RemovePayouts(
                        actor=signatory.actor,
                        number=number,
                        payout_ids=tuple(ids),
                        by=signatory.name,
                    )
                )
            else:
                batch = await self._payout_service.batch(number)
            if batch.stage == "exported":
                files |= dict.fromkeys({line.payout_id for line in batch.lines} & {*ids}, batch)
        return files

    async def _propose(
        self, signatory: Signatory, marking: ReportedOutcome, risky: list[Planned]
    ) -> OutcomeProposal:
        lines = tuple(sorted(ProposedPayout(x.payout.id, x.payout.revision) for x in risky))
        for earlier in await self.open_proposals():
            if (earlier.proposed.marking, earlier.proposed.payouts) == (marking, lines):
                return earlier
        command = proposals.ProposeOutcome(
            actor=signatory.actor,
            proposal_id=derive_id(PROPOSAL, HOUSE, secrets.token_hex(16)),
            marking=marking,
            payouts=lines,
            totals=dict(_totals(risky)),
            by=signatory.name,
        )
        return await self._bus.submit(command)

    async def _book(self, marks: Marks, due: list[Planned]) -> Marks:
        async def book(planned: Planned) -> PayoutReply | None:
            try:
                return await self._bus.submit(planned.command)
            except RefusalError as refusal:
                marks.refused[planned.payout.id] = refusal
                return None

        marked = [reply for reply in await each_of(due, book) if reply]
        planned = [each for each in marks.planned if each.payout.id not in marks.refused]
        return marks._replace(planned=planned, marked=marked)
