"""Manual journal entries and write-offs of debts, for HTTP, the console and the command line."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from domain.core.card_numbers import refuse_card_numbers
from domain.core.ids import HOUSE, book_of, derive_id, is_id, is_merchant_id
from domain.core.refusals import invalid, not_found
from domain.core.text import is_plain_text
from domain.ledger.entries import Posting
from domain.ledger.late_entries import late_entry_notes
from domain.manual_entries import commands
from domain.manual_entries.commands import BookingDay, EntryReply
from domain.manual_entries.entry import MANUAL_ENTRY
from domain.operations.approvals import Thresholds
from domain.operations.consequences import Consequences
from finance.payouts.exporting import Signatory
from finance.reports.calendar import Calendar, parse_day
from infra.event_store.routing import for_shard_of
from infra.projector.reads import Reads, page_of_all
from infra.security.approvals import origins
from infra.security.sealed_text import TextSealer
from orchestration.ports import CommandBus
from projections import manual_entries, periods
from projections.paging import Page, PageRequest

MAX_DESCRIPTION_LENGTH = 255

Document = dict[str, Any]


class EntryRequest(NamedTuple):
    """What every new entry comes with."""

    signatory: Signatory
    key: str | None
    """The idempotency key. None asks for a dry run."""
    description: str | None
    day: str | None = None


class EntryResult(NamedTuple):
    document: Document
    follows: Consequences
    replayed: bool


@dataclass(frozen=True)
class ManualEntries:
    bus: CommandBus
    shards: Sequence[Reads]
    texts: TextSealer
    thresholds: Thresholds
    time_zone: str

    async def post(self, request: EntryRequest, postings: Sequence[Posting]) -> EntryResult:
        fields = await self._fields(request, HOUSE)
        credentials = await self.shards[0].query(origins, request.signatory.actor)
        fields["credentials"] = tuple(sorted(credentials))
        return await self._submit(commands.PostJournalEntry(**fields, postings=tuple(postings)))

    async def write_off(
        self, request: EntryRequest, book: str, currency: str, amount: int | None
    ) -> EntryResult:
        if not is_merchant_id(book):
            raise not_found("merchant")
        fields = await self._fields(request, book)
        return await self._submit(commands.WriteOffDebt(**fields, currency=currency, amount=amount))

    async def reverse(self, request: EntryRequest, entry_id: str) -> EntryResult:
        await self.get(entry_id)
        fields = await self._fields(request, book_of(entry_id))
        return await self._submit(commands.ReverseEntry(**fields, reverses=entry_id))

    async def approve(self, by: Signatory, entry_id: str, *, dry_run: bool = False) -> EntryResult:
        await self.get(entry_id)
        return await self._submit(
            commands.ApproveEntry(actor=by.actor, by=by.name, entry_id=entry_id, dry_run=dry_run)
        )

    async def reject(self, by: Signatory, entry_id: str) -> EntryResult:
        await self.get(entry_id)
        return await self._submit(
            commands.RejectEntry(actor=by.actor, by=by.name, entry_id=entry_id)
        )

    async def get(self, entry_id: str) -> Document:
        if is_id(entry_id, MANUAL_ENTRY):
            reads = for_shard_of(entry_id, self.shards)
            page = await reads.query(manual_entries.entries, PageRequest(1), only=entry_id)
            for row in page.rows:
                return await self.texts.reveal(dict(row["document"]))
        raise not_found("journal entry")

    async def page(
        self, page: PageRequest, *, book: str | None = None, status: str | None = None
    ) -> Page:
        shards = [for_shard_of(book, self.shards)] if book else self.shards
        query = partial(manual_entries.entries, book=book, status=status)
        found = await page_of_all(shards, query, manual_entries.ORDER, page)
        return found._replace(rows=await self.texts.reveal([x["document"] for x in found.rows]))

    async def _fields(self, request: EntryRequest, book: str) -> dict[str, Any]:
        (actor, name), key, text, day = request
        check_description(text)
        entry_id = derive_id(MANUAL_ENTRY, book, key or "dry run", callers_key=key is not None)
        return {
            "actor": actor,
            "by": name,
            "entry_id": entry_id,
            "dry_run": key is None,
            "day": None if day is None else await self._booking_day(day),
            "description": await self.texts.seal(entry_id, key and text, "description"),
            "thresholds": self.thresholds,
        }

    async def _booking_day(self, text: str) -> BookingDay:
        calendar = Calendar(await self.shards[0].query(periods.closes), self.time_zone)
        day = parse_day(text, "date")
        starts_at, ends_at = calendar.start_of(day), calendar.end_of(day)
        if starts_at <= 0:
            raise invalid("invalid_request", "date: must be after 1970-01-01", "date")
        return BookingDay(day.isoformat(), starts_at, ends_at, starts_at < calendar.open_from)

    async def _submit(
        self, command: commands.ProposeEntry | commands.ApproveEntry | commands.RejectEntry
    ) -> EntryResult:
        reply: EntryReply = await self.bus.submit(command)
        # A period can close while an entry awaits approval.
        notes = late_entry_notes(await self.shards[0].query(periods.closes), reply.follows.dates)
        document = await self.texts.reveal(manual_entries.entry_document(reply.entry))
        return EntryResult(document, reply.follows.noting(*notes), reply.replayed)


def check_description(text: str | None) -> None:
    """A dry run seals nothing, so it must refuse here whatever sealing would."""
    if text is None:
        return
    if not (text.strip() and len(text) <= MAX_DESCRIPTION_LENGTH and is_plain_text(text)):
        detail = f"description: must be one line of 1 to {MAX_DESCRIPTION_LENGTH} characters"
        raise invalid("invalid_request", detail, "description")
    refuse_card_numbers({"description": text})
