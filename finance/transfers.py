"""Transfers as people and programs make them. This gathers what one book cannot know by itself."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from domain.core.ids import is_id
from domain.core.refusals import key_reused, not_found
from domain.operations.approvals import Thresholds
from domain.recovery.transfers import RestoreDepartures
from domain.transfers.commands import CountCredit, MakeTransfer, TransferReply, UseTransferKey
from domain.transfers.sellers import known_seller
from domain.transfers.transfer import PLATFORM, TRANSFER, TransferTerms, delivery_of, transfer_id
from infra.event_store.routing import for_shard_of
from infra.projector.reads import Reads, page_of_all
from infra.regions.freeze import unchecked_loss
from infra.security.approvals import origins
from infra.security.sealed_text import TextSealer
from orchestration.ports import CommandBus, UnavailableError
from orchestration.transfers import deliver, deliver_from, read_merchants
from projections import transfers
from projections.funds import read_funds
from projections.paging import Page, PageRequest


@dataclass(frozen=True)
class TransferService:
    bus: CommandBus
    shards: Sequence[Reads]
    texts: TextSealer
    thresholds: Thresholds

    async def find(self, wanted: str) -> dict[str, Any]:
        reads = for_shard_of(wanted, self.shards)
        if is_id(wanted, TRANSFER) and (found := await reads.query(transfers.transfer, wanted)):
            return await self.texts.reveal(found)
        raise not_found("transfer")

    async def page(self, page: PageRequest, **filters: Any) -> Page:
        """The rows of the result are the transfers' documents."""
        ask = partial(transfers.transfers, **filters)
        found = await page_of_all(self.shards, ask, transfers.ORDER, page)
        return found._replace(rows=await self.texts.reveal([row["document"] for row in found.rows]))

    async def make(
        self,
        actor: str,
        key: str,
        terms: TransferTerms,
        description: str | None,
        *,
        dry_run: bool = False,
    ) -> TransferReply:
        sides = {"from": terms.sender, "to": terms.recipient}
        named = {field: book for field, book in sides.items() if book != PLATFORM}
        merchants = await read_merchants(self.bus, named.values())
        for field, book in named.items():
            known_seller(merchants, book, field)
        command = MakeTransfer(
            actor=actor,
            transfer_id=transfer_id(terms.book, key),
            terms=terms,
            recipient=merchants.get(terms.recipient),
            dry_run=dry_run,
        )
        return await self._submit(command, description)

    async def reverse(
        self,
        actor: str,
        key: str,
        original_id: str,
        amount: int | None,
        description: str | None,
        *,
        dry_run: bool = False,
    ) -> TransferReply:
        original = await self.find(original_id)
        if original["status"] == "pending":
            await deliver_from(self.bus, [original_id])
        terms = TransferTerms(
            sender=original["to"],
            recipient=original["from"],
            amount=amount or 0,
            currency=original["currency"],
            reverses=original_id,
        )
        command = MakeTransfer(
            actor=actor,
            transfer_id=transfer_id(terms.book, key),
            terms=terms,
            is_rest=amount is None,
            dry_run=dry_run,
        )
        return await self._submit(command, description)

    async def _submit(self, command: MakeTransfer, description: str | None) -> TransferReply:
        own_id, terms = command.transfer_id, command.terms
        used = []
        # After a loss, another book may have a key that the house book has forgotten.
        for reads in self.shards:
            with suppress(UnavailableError):
                used += await reads.query(transfers.with_same_key, own_id)
        if used and own_id not in used:
            raise key_reused()
        if not (used or command.dry_run):
            await self._restore_if_lost(own_id)
        if not command.dry_run:
            sealed = await self.texts.seal(own_id, description, "description")
            command = replace(command, terms=terms.model_copy(update={"description": sealed}))
        if terms.sender != PLATFORM:
            books = await read_funds(
                lambda book: for_shard_of(book, self.shards).fresh(), [terms.book]
            )
            funds = books.of(terms.book, terms.currency, paying=terms.recipient)
            command = replace(command, other_debts=funds.other_debts)
        command = await self._admitted(command)
        reply = await self.bus.submit(command)
        if reply.transfer.status == "pending" and not command.dry_run:
            # It has departed, so the request has succeeded even if a worker must deliver it.
            with suppress(UnavailableError):
                await deliver(self.bus, [delivery_of(reply.transfer)])
                transfer = (await self.bus.submit(command)).transfer
                return reply._replace(transfer=transfer)
        return reply

    async def _restore_if_lost(self, own_id: str) -> None:
        """After a loss, a key may be sent again before recovery has booked its departure.

        Every shard must answer, since the lost request may have named another recipient.
        """
        if await for_shard_of(own_id, self.shards).query(unchecked_loss):
            for reads in self.shards:
                if arrival := await reads.query(transfers.arrival, own_id):
                    await self.bus.submit(RestoreDepartures(arrivals=(arrival,)))

    async def _admitted(self, command: MakeTransfer) -> MakeTransfer:
        """A dry run comes first, so that a refusal uses up neither the key nor the day's limit."""
        planned, replayed = await self.bus.submit(replace(command, dry_run=True))
        if replayed:
            return command
        await self.bus.submit(
            UseTransferKey(actor=command.actor, transfer_id=planned.id, dry_run=command.dry_run)
        )
        if planned.terms.sender != PLATFORM:
            return command
        credentials = await self.shards[0].query(origins, command.actor)
        count = CountCredit(
            actor=command.actor,
            credit_id=planned.id,
            credentials=tuple(sorted(credentials or {command.actor})),
            amount=planned.terms.amount,
            currency=planned.terms.currency,
            thresholds=self.thresholds,
            dry_run=command.dry_run,
        )
        return replace(command, within_limit=await self.bus.submit(count))
