"""Reading and answering disputes, for the API and the console, and the worker behind them."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import structlog

from domain.core.ids import is_id
from domain.core.refusals import conflict, not_found
from domain.core.values import rfc3339
from domain.disputes.commands import DisputeReply, RespondToDispute
from domain.disputes.evidence import Evidence, EvidenceRules, checked
from domain.disputes.response import ResponseKind
from infra.event_store.routing import for_shard_of
from infra.projector.reads import ShardStorage
from infra.security.evidence import evidence_id
from infra.security.sealed_text import TextSealer
from orchestration.disputes import EvidenceStore, ResponseSender
from orchestration.ports import Clock, CommandBus, UnavailableError
from orchestration.providers import Provider, ProviderUnreachableError
from projections import disputes
from projections.paging import PageRequest

log = structlog.get_logger()

_POLL_SECONDS = 1.0
_AT_ONCE = 8

# The event loop keeps only a weak reference to a task.
_sending: set[asyncio.Task[None]] = set()


def document_of(row: Mapping[str, Any]) -> dict[str, Any]:
    return {**row["document"], "created_at": rfc3339(row["created_at"])}


@dataclass(frozen=True)
class DisputeService:
    bus: CommandBus
    shards: Sequence[ShardStorage]
    providers: Mapping[str, Provider]
    store: EvidenceStore
    texts: TextSealer
    clock: Clock
    wait_seconds: float
    """How long a request waits for the provider, before it answers `pending`."""
    actor: str = "system"

    async def get(self, dispute_id: str) -> dict[str, Any]:
        if is_id(dispute_id, "dsp"):
            reads = for_shard_of(dispute_id, self.shards).reads
            for row in (await reads.query(disputes.disputes, PageRequest(1), id=dispute_id)).rows:
                return document_of(row)
        raise not_found("dispute")

    async def rules(self, dispute: Mapping[str, Any]) -> EvidenceRules:
        """What the provider takes as evidence. It is refused if the dispute takes none now."""
        return await self._rules(await self._request(dispute, "evidence", "", dry_run=True))

    async def submit(self, dispute: Mapping[str, Any], given: Evidence) -> bool:
        """Returns whether it repeats an earlier request."""
        own_id = await asyncio.to_thread(evidence_id, self.texts, dispute["id"], given)
        reply = await self._request(dispute, "evidence", own_id, dry_run=True)
        if not reply.replayed:
            evidence = checked(given, await self._rules(reply), reply.call.provider)
            await self.store.store(dispute["id"], own_id, evidence)
            reply = await self._request(dispute, "evidence", own_id, dry_run=False)
        await self._send_briefly(dispute)
        return reply.replayed

    async def accept(self, dispute: Mapping[str, Any], *, dry_run: bool = False) -> bool:
        reply = await self._request(dispute, "accept", None, dry_run=dry_run)
        if not dry_run:
            await self._send_briefly(dispute)
        return reply.replayed

    async def evidence(self, dispute: Mapping[str, Any], *, with_files: bool) -> Evidence | None:
        """That of its last response, unless it is redacted."""
        if not (own_id := dispute["response"] and dispute["response"]["evidence_id"]):
            return None
        return await self.store.load(dispute["id"], own_id, with_files=with_files)

    async def _request(
        self, dispute: Mapping[str, Any], kind: ResponseKind, own_id: str | None, *, dry_run: bool
    ) -> DisputeReply:
        command = RespondToDispute(
            actor=self.actor,
            payment_id=dispute["payment_id"],
            dispute_id=dispute["id"],
            kind=kind,
            evidence_id=own_id,
            dry_run=dry_run,
        )
        return await self.bus.submit(command)

    async def _rules(self, reply: DisputeReply) -> EvidenceRules:
        name = reply.call.provider
        try:
            rules = await self.providers[name].disputes.rules(reply.call)
        except ProviderUnreachableError as error:
            detail = f"{name} could not be asked what evidence it takes ({error})."
            raise conflict("provider_unavailable", f"{detail} Try again shortly.") from None
        if rules is None:
            raise conflict("not_defendable", f"{name} offers no defense for this dispute.")
        return rules

    async def _send_briefly(self, dispute: Mapping[str, Any]) -> None:
        task = asyncio.create_task(self._advance(dispute["payment_id"], dispute["id"]))
        _sending.add(task)
        task.add_done_callback(_sending.discard)
        await asyncio.wait([task], timeout=self.wait_seconds)

    async def _advance(self, payment_id: str, dispute_id: str) -> None:
        """Whatever goes wrong here, the log has the next try, and the worker makes it."""
        sender = ResponseSender(self.bus, lambda name: self.providers[name].disputes, self.store)
        try:
            await sender.advance(payment_id, dispute_id)
        except UnavailableError as error:
            log.warning("dispute_not_advanced", dispute=dispute_id, why=str(error))
        except Exception:
            log.exception("dispute_call_crashed", dispute=dispute_id)

    async def run(self, number: int) -> None:
        """One shard's worker. It sends what is pending, and warns of deadlines."""
        shard = self.shards[number]
        while True:
            await shard.reads.catch_up(in_a_hurry=False)
            due = await shard.database.query(disputes.due, self.clock(), _AT_ONCE)
            await asyncio.gather(*(self._advance(*each) for each in due))
            await asyncio.sleep(_POLL_SECONDS / (_AT_ONCE if len(due) == _AT_ONCE else 1))
