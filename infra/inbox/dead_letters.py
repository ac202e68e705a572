"""Lists, redrives and cancels dead letters, for the command line, the API and the console.

A dead letter is a webhook that could not be processed, or a payment with a call that could not be
sent. An attempt with an unknown outcome is not one: it may have run, so only evidence resolves it.
"""

from collections.abc import Sequence
from typing import Any, Literal

from domain.core.ids import is_id
from domain.core.values import rfc3339
from domain.operations.consequences import Consequences
from domain.payments.operators import CancelDeadLetter, RedriveDeadLetter
from infra.inbox.controls import InboxControls, Operator, WebhookId
from infra.projector.reads import Reads, page_of_all
from orchestration.ports import CommandBus
from projections.paging import Page, PageRequest, fetch_page
from projections.stored_documents import document_of

Kind = Literal["webhook", "payment"]

# Paging needs a unique integer key, and rows can share a time, so a hash of the id breaks ties.
_PLACE = "('x' || left(md5(id), 15))::bit(60)::bigint AS place"
_ORDER = ("created_at", "place")
_PAYMENTS = f"SELECT * FROM (SELECT *, {_PLACE} FROM payments WHERE dead_letter) AS dead"
_UNKNOWNS = f"""
SELECT * FROM (SELECT *, {_PLACE} FROM attempts WHERE status IN ('unknown', 'pending')) AS unknown
"""


class DeadLetters:
    def __init__(self, inbox: InboxControls, bus: CommandBus, shards: Sequence[Reads]) -> None:
        self._inbox = inbox
        self._bus = bus
        self._shards = shards

    async def page(self, kind: Kind, page: PageRequest) -> Page:
        if kind == "webhook":
            return await self._inbox.dead_letters(page)
        rows, cursor = await self._from_every_shard(_PAYMENTS, page)
        return Page(list(map(_payment_document, rows)), cursor)

    async def redrive(
        self, dead_letter_id: str, by: Operator, *, dry_run: bool = False
    ) -> Consequences:
        """Returns the consequences. A resent call keeps its idempotency key."""
        if is_id(dead_letter_id, "pay"):
            command = RedriveDeadLetter(
                actor=by.actor, payment_id=dead_letter_id, why=by.why, dry_run=dry_run
            )
            return (await self._bus.submit(command)).consequences
        webhook_id = WebhookId.parse(dead_letter_id)
        if not dry_run:
            await self._inbox.redrive(webhook_id, by)
        return Consequences(("The webhook is processed again, and what it reports is booked.",))

    async def cancel(
        self, dead_letter_id: str, by: Operator, *, dry_run: bool = False, void: bool = False
    ) -> Consequences:
        """Gives what follows."""
        if is_id(dead_letter_id, "pay"):
            command = CancelDeadLetter(
                actor=by.actor, payment_id=dead_letter_id, why=by.why, dry_run=dry_run, void=void
            )
            return (await self._bus.submit(command)).consequences
        webhook_id = WebhookId.parse(dead_letter_id)
        if not dry_run:
            await self._inbox.cancel(webhook_id, by)
        return Consequences(("The webhook is never processed, so nothing is booked from it.",))

    async def unknowns(self, page: PageRequest) -> Page:
        """Attempts that may have reached a provider, and have no result yet."""
        rows, cursor = await self._from_every_shard(_UNKNOWNS, page)
        fields = ("id", "payment_id", "provider", "action", "status", "amount", "currency", "code")
        documents = [
            {name: row[name] for name in fields} | {"created_at": rfc3339(row["created_at"])}
            for row in rows
        ]
        return Page(documents, cursor)

    async def _from_every_shard(self, select: str, page: PageRequest) -> Page:
        return await page_of_all(
            self._shards,
            lambda shard, each: fetch_page(shard, select, {}, _ORDER, each),
            _ORDER,
            page,
        )


def _payment_document(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "id": row["id"],
        "kind": "payment",
        "created_at": rfc3339(row["created_at"]),
        "merchant": row["book"],
        "status": row["status"],
        "amount": row["amount"],
        "currency": row["currency"],
        "reason": document_of(row)["reason"] or "retries_exhausted",
    }
