"""Takes a dispute's response to its provider, step by step, and records each result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from domain.disputes.commands import (
    AdvanceDispute,
    DisputeCall,
    DisputeResult,
    RecordDisputeResult,
)
from domain.disputes.evidence import Evidence, EvidenceRules
from domain.disputes.response import DisputeResponse
from orchestration.ports import CommandBus


class DisputeClient(Protocol):
    """An adapter's part for disputes. Failures of the last three are returned, not raised."""

    async def rules(self, call: DisputeCall) -> EvidenceRules | None:
        """None if the dispute cannot be defended. It may raise `ProviderUnreachableError`."""

    async def upload(self, call: DisputeCall, evidence: Evidence) -> DisputeResult:
        """Put the files at the provider, submitting nothing. It is safe to repeat."""

    async def submit(self, call: DisputeCall, evidence: Evidence) -> DisputeResult:
        """Submit the evidence, unless the provider shows that the dispute has been answered."""

    async def accept(self, call: DisputeCall) -> DisputeResult: ...


class EvidenceStore(Protocol):
    async def store(self, dispute_id: str, evidence_id: str, evidence: Evidence) -> None: ...

    async def load(self, dispute_id: str, evidence_id: str, *, with_files: bool) -> Evidence | None:
        """None once it is erased. Without `with_files`, each file's content is empty."""


@dataclass(frozen=True)
class ResponseSender:
    bus: CommandBus
    client_of: Callable[[str], DisputeClient]
    store: EvidenceStore

    async def advance(self, payment_id: str, dispute_id: str) -> None:
        """Do whatever is due for this dispute. Any number of processes may try at once."""
        while call := await self.bus.submit(
            AdvanceDispute(payment_id=payment_id, dispute_id=dispute_id)
        ):
            if call.response is None:
                return
            record = RecordDisputeResult(
                actor=f"provider:{call.provider}",
                payment_id=payment_id,
                dispute_id=dispute_id,
                sent=call.response,
                result=await self._call(dispute_id, call, call.response),
            )
            await self.bus.submit(record)

    async def _call(
        self, dispute_id: str, call: DisputeCall, response: DisputeResponse
    ) -> DisputeResult:
        client, uploading = self.client_of(call.provider), response.is_uploading
        if response.evidence_id is None:
            return await client.accept(call)
        evidence = await self.store.load(dispute_id, response.evidence_id, with_files=uploading)
        if evidence is None:
            return DisputeResult("rejected", "evidence_gone")
        return await (client.upload if uploading else client.submit)(call, evidence)
