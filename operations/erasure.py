"""Carries out redactions. Every step can be repeated, so a worker finishes what a crash has left.

The request is recorded in the log and beside the high-water mark. Then the keys and rows beside the
log are deleted, in both regions, and last the log records that this is complete.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from domain.core.ids import is_merchant_id, shard_number
from domain.core.refusals import RefusalError, not_found
from domain.erasure.commands import (
    CompleteRedaction,
    Erasure,
    ReadErasure,
    Redact,
    RequireNoBalance,
)
from domain.merchants.sub_accounts import sync_command
from domain.operations.consequences import Consequences
from infra.event_store import redaction_files
from infra.event_store.high_water import HighWaterFiles
from infra.event_store.redaction_files import Redacted
from infra.event_store.routing import for_shard_of
from infra.inbox.erasure import erase_payloads, with_later_payloads
from infra.security.evidence import WrittenShard
from orchestration.ports import CommandBus, UnavailableError
from projections import merchants, payment_queries, redactions
from projections.paging import PageRequest

AT_ONCE = 100

_POLL_SECONDS = 2.0
# Each statement takes the ids in one field of the `Erasure`.
_DELETIONS = (
    ("keys", "DELETE FROM text_keys WHERE subject = ANY(%s)"),
    ("payments", "DELETE FROM checkout_details WHERE payment_id = ANY(%s)"),
    ("disputes", "DELETE FROM dispute_evidence WHERE dispute_id = ANY(%s)"),
    ("books", "DELETE FROM beneficiaries WHERE book = ANY(%s)"),
)
_KEYS_LEFT = "DELETE FROM text_keys USING redactions WHERE completed AND text_keys.subject = key"


@dataclass(frozen=True)
class Eraser:
    bus: CommandBus
    shards: Sequence[WrittenShard]
    marks: Sequence[HighWaterFiles]
    actor: str = "system"

    async def payments(self, ids: Iterable[str], *, dry_run: bool = False) -> list[Erasure]:
        commands = [
            Redact(actor=self.actor, owner_id=each, subject=each, dry_run=dry_run) for each in ids
        ]
        erasures = await asyncio.gather(*map(self.bus.submit, commands))
        return erasures if dry_run else await self._carry_out(erasures)

    async def evidence(self, payment_id: str, dispute_id: str, *, dry_run: bool = False) -> Erasure:
        command = Redact(actor=self.actor, owner_id=payment_id, subject=dispute_id, dry_run=dry_run)
        erasure = await self.bus.submit(command)
        return erasure if dry_run else (await self._carry_out([erasure]))[0]

    async def matching(
        self, book: str, wanted: payment_queries.PaymentFilter, page: PageRequest
    ) -> tuple[list[str], str | None]:
        """One page of a merchant's payments, and the cursor of the next."""
        reads = for_shard_of(book, self.shards).reads
        rows, cursor = await reads.query(payment_queries.payments, book, wanted, page)
        return [row["document"]["id"] for row in rows], cursor

    async def merchant(self, book: str, *, dry_run: bool = False) -> Erasure:
        if not is_merchant_id(book):
            raise not_found("merchant")
        preview = Redact(actor=self.actor, owner_id=book, subject=book, dry_run=True)
        erasure = await self.bus.submit(preview)
        for account in erasure.books[1:]:
            await self.bus.submit(RequireNoBalance(book=account))
        if dry_run:
            return erasure
        erasure = await self.bus.submit(Redact(actor=self.actor, owner_id=book, subject=book))
        return (await self._carry_out([erasure]))[0]

    async def _carry_out(self, erasures: list[Erasure]) -> list[Erasure]:
        await self._list(Redacted(*each[:3]) for each in erasures)
        return await self._finish(erasures)

    async def _list(self, entries: Iterable[Redacted]) -> None:
        entries = list(entries)
        for number, mark in enumerate(self.marks):
            if own := [each for each in entries if shard_number(each.owner_id) == number]:
                await asyncio.to_thread(redaction_files.append, mark, own)

    async def _finish(self, erasures: list[Erasure]) -> list[Erasure]:
        """Erase what need not wait. Returns each as it then stands."""
        ready = [each for each in erasures if not each.waits_for]
        touched = await self._delete(ready)
        unprocessed: set[str] = set()
        if any(each.provider_refs for each in ready):
            unprocessed = await self._erase_payloads(ready)
        for number in touched:
            await self.shards[number].shard.replicate_tables()

        async def complete(erasure: Erasure) -> Erasure:
            if erasure.waits_for:
                return erasure
            if not unprocessed.isdisjoint(erasure.provider_refs):
                return erasure._replace(waits_for="its providers' webhooks are processed")
            await self._follow_parent(erasure.books)
            owner_id, subject, at = erasure[:3]
            await self.bus.submit(CompleteRedaction(owner_id=owner_id, subject=subject, at=at))
            return erasure._replace(completed=True)

        return await asyncio.gather(*map(complete, erasures))

    async def _erase_payloads(self, erasures: list[Erasure]) -> set[str]:
        """A webhook without our reference can be in any shard, so all of them must answer."""
        refs = {ref: (x.owner_id, x.subject) for x in erasures for ref in x.provider_refs}
        at_rest = {ref for each in erasures if each.at_rest for ref in each.provider_refs}

        async def erase_in(shard: WrittenShard) -> set[str]:
            try:
                left = await shard.database.query(erase_payloads, refs, at_rest)
                await shard.shard.replicate_tables()
            except UnavailableError:
                return set(refs)
            return left

        return set[str]().union(*await asyncio.gather(*map(erase_in, self.shards)))

    async def _erase_later_payloads(self, number: int) -> None:
        for owner_id, subject in await self.shards[number].database.query(with_later_payloads):
            # Its shard may be down, or may have lost the redaction.
            with suppress(UnavailableError, RefusalError):
                erasure = await self.bus.submit(ReadErasure(owner_id=owner_id, subject=subject))
                if erasure.at_rest and erasure.provider_refs:
                    await self._erase_payloads([erasure])

    async def _delete(self, erasures: list[Erasure]) -> set[int]:
        """Returns the numbers of the shards that it has changed."""
        touched = set()
        for number, shard in enumerate(self.shards):
            for field, statement in _DELETIONS:
                ids = [one for each in erasures for one in getattr(each, field)]
                if own := [one for one in ids if shard_number(one) == number]:
                    await shard.database.run(statement, [own])
                    touched.add(number)
            here = (each for each in erasures if shard_number(each.owner_id) == number)
            if checks := [check for each in here for check in each.fraud_checks]:
                statement = "UPDATE fraud_checks SET details = NULL WHERE id = ANY(%s)"
                await shard.database.run(statement, [checks])
        return touched

    async def _follow_parent(self, books: Sequence[str]) -> None:
        if len(books) > 1:
            reads = for_shard_of(books[0], self.shards).reads
            if parent := await reads.query(merchants.merchant, books[0]):
                for account in books[1:]:
                    await self.bus.submit(sync_command(parent, account, self.actor))

    async def finish_pending(self, number: int, listed: set[Redacted]) -> set[Redacted]:
        """`listed` are known to be in the files. Returns those that are still pending."""
        reads, last, waiting = self.shards[number].reads, "", set[Redacted]()
        await reads.catch_up(in_a_hurry=False)
        database = self.shards[number].database
        while rows := await database.query(redactions.after, last, AT_ONCE, pending=True):
            pending, last = list(map(Redacted._make, rows)), rows[-1][1]
            await self._list(each for each in pending if each not in listed)
            asked = (ReadErasure(owner_id=each.owner_id, subject=each.subject) for each in pending)
            erasures = await self._finish(await asyncio.gather(*map(self.bus.submit, asked)))
            waiting |= {Redacted(*each[:3]) for each in erasures if not each.completed}
        return waiting

    async def redact_again(self, number: int, progress: Callable[[str], None]) -> int:
        """Repeat the listed redactions that one shard's log lacks. Returns how many it did."""
        shard, done = self.shards[number], 0
        entries = redaction_files.read(self.marks[number])
        while some := set(islice(entries, 10 * AT_ONCE)):
            known = await shard.reads.query(redactions.times, [each.subject for each in some])
            lost = sorted(each for each in some if known.get(each.subject, 0) < each.at)
            erasures = list(filter(None, await asyncio.gather(*map(self._again, lost))))
            done += len(await self._finish(erasures))
            progress(f"Redacting again: {done:,} in shard {number}")
        # A standby may have been promoted with a redaction's events, and before its deletions.
        async with shard.reads.fresh(None) as connection:
            left = await redactions.with_rows_left(connection)
        for start in range(0, len(left), AT_ONCE):
            asked = (ReadErasure(owner_id=x, subject=y) for x, y in left[start : start + AT_ONCE])
            found = await asyncio.gather(*map(self.bus.submit, asked))
            await self._finish([each for each in found if not each.has_later_text])
        if left:
            # No later text is under the key of a request.
            await shard.database.run(_KEYS_LEFT)
        return done

    async def _again(self, lost: Redacted) -> Erasure | None:
        # Whatever was made after the backup is not here to be redacted.
        with suppress(RefusalError):
            command = Redact(owner_id=lost.owner_id, subject=lost.subject, again_at=lost.at)
            return await self.bus.submit(command)
        return None

    async def _complete_the_list(self, number: int) -> None:
        """A region that has been promoted has redactions in its log that its files never had."""
        mark, reads, last = self.marks[number], self.shards[number].reads, ""
        lines = await asyncio.to_thread(lambda: sum(1 for _ in redaction_files.read(mark)))
        if lines < await reads.query(redactions.count) * len(mark.folders):
            while rows := await reads.query(redactions.after, last, 100 * AT_ONCE, pending=False):
                await self._list(map(Redacted._make, rows))
                last = rows[-1][1]

    async def run(self, number: int) -> None:
        """One shard's worker."""
        await self.redact_again(number, lambda _: None)
        await self._complete_the_list(number)
        listed: set[Redacted] = set()
        while True:
            listed = await self.finish_pending(number, listed)
            await self._erase_later_payloads(number)
            await asyncio.sleep(_POLL_SECONDS + len(listed) / AT_ONCE)


def consequences(erasures: Sequence[Erasure]) -> Consequences:
    """What these redactions erase, and what stays."""
    total = len(erasures)

    def of(count: int) -> str:
        return "" if count == total else f" ({count:,} of the {total:,})"

    goes = Counter(what for each in erasures for what in each.goes)
    listed = ", ".join(f"{what}{of(count)}" for what, count in goes.items())
    notes = [f"Erased for good{f', for each of {total:,}' if total > 1 else ''}: {listed}."]
    notes += [
        f"It is hidden now, and erased once {why}{of(count)}."
        for why, count in Counter(filter(None, (each.waits_for for each in erasures))).items()
    ]
    if linked := sum(len(each.payments) > 1 for each in erasures):
        notes += [f"A payment that replaced it, or that it replaced, is redacted too{of(linked)}."]
    if any(each.books for each in erasures):
        notes += ["Its payouts are suspended, and it is shown by its id. Its payments are kept."]
    if clear := sum(each.in_the_clear for each in erasures):
        notes += [f"The log keeps what an earlier release stored there unencrypted{of(clear)}."]
    return Consequences((*notes, "Amounts, dates and journal entries stay."))
