"""Finds attempts by their provider's references, in every shard's read models."""

import asyncio
from collections.abc import Collection, Sequence

from infra.postgres.outages import OutageGuard, if_available
from infra.projector.reads import Reads
from projections.payment_queries import attempts_by_ref


class ProjectedReferences:
    def __init__(self, shards: Sequence[tuple[Reads, OutageGuard]]) -> None:
        self._shards = shards

    async def attempts(self, provider: str, refs: Collection[str]) -> dict[str, str | None]:
        asked = (
            if_available(guard.call(reads.query, attempts_by_ref, provider, refs))
            for reads, guard in self._shards
        )
        answers = await asyncio.gather(*asked)
        found: dict[str, str | None] = dict.fromkeys(refs) if None in answers else {}
        for answer in answers:
            found |= answer or {}
        return found
