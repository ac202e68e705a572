"""Sending each line to the shard that claims it, and on to the house book if that refers it."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from domain.core.refusals import RefusalError, conflict
from domain.settlement.claiming import Claim, ClaimLines, ImportedLine
from domain.settlement.claims import claim_stream, line_id, line_id_of
from domain.settlement.files import ANOTHER_PROVIDERS, imported_under
from domain.settlement.handover import FinishHandover
from domain.settlement.provider_accounts import DescribeProviderAccount
from domain.settlement.spreading import SHARD_ADDED, ClaimLayout, RecordLayout, shards_of_line
from orchestration.ports import UnavailableError
from projections import settlement_queries as queries
from reconciliation.importing.line_poster import LinePoster

Submit = Callable[[ClaimLines], Awaitable[list[Claim]]]


@contextmanager
def _again_if_a_shard_was_added() -> Iterator[None]:
    """Nothing is wrong with the file, so a watched folder or a fetcher must keep it."""
    try:
        yield
    except RefusalError as refusal:
        if refusal.code == SHARD_ADDED:
            raise UnavailableError(refusal.detail) from None
        raise


async def _record_layout(poster: LinePoster, stop_file_id: str | None = None) -> list[ClaimLayout]:
    shards, layouts = await poster.shards.usable(), []
    history = await poster.shards.rows(queries.shard_history)
    has_had_loss = any(has_changed_epoch for _, has_changed_epoch in history)
    for shard, (has_lines, _) in enumerate(history[:shards]):
        command = RecordLayout(
            actor=poster.actor,
            shard=shard,
            shards=shards,
            has_lines=has_lines,
            # The first shard has the file itself, which tells it of the reversal.
            stop_file_id=stop_file_id if shard else None,
        )
        with _again_if_a_shard_was_added():
            layout = await poster.bus.submit(command)
        # A shard may have lost its layout, or its note that the house book has a line.
        layouts.append(layout._replace(has_earlier_claims=True) if has_had_loss else layout)
    return layouts


async def stop_imports(poster: LinePoster, file_id: str) -> None:
    """Once this returns, no import of the file that has begun can claim another line."""
    await _record_layout(poster, file_id)


@dataclass(frozen=True)
class ClaimRouter:
    """Claims the lines of one import, over the shards that there were when it began."""

    poster: LinePoster
    layouts: list[ClaimLayout]
    cut_over: str | None

    @classmethod
    async def for_import(cls, poster: LinePoster) -> "ClaimRouter":
        return cls(poster, await _record_layout(poster), await _cut_over(poster))

    @classmethod
    async def for_dry_run(cls, poster: LinePoster) -> "ClaimRouter":
        """It records nothing, so it looks for each line wherever that may be."""
        shards = len(poster.shards)
        return cls(poster, [ClaimLayout(shards, True, {})] * shards, await _cut_over(poster))

    async def claim(self, claiming: ClaimLines, dry_run: Submit | None = None) -> list[Claim]:
        """Return a claim for each line, in their order."""
        submit, lines = dry_run or self.poster.bus.submit, claiming.lines
        claims: dict[int, Claim] = {}

        async def claim_in(shard: int, places: list[int]) -> None:
            earlier = (claims[place].to_take_over for place in places if place in claims)
            command = replace(
                claiming,
                lines=tuple([lines[place] for place in places]),
                shard=shard,
                shards=len(self.layouts),
                to_take_over=tuple(filter(None, earlier)),
                cut_over=self.cut_over,
                stops=self.layouts[shard].stops.get(claiming.file_id, 0),
            )
            if places:
                with _again_if_a_shard_was_added():
                    claims.update(zip(places, await submit(command), strict=True))

        by_shard = await self._by_shard(lines)
        in_house = by_shard.pop(0, [])
        await asyncio.gather(*(claim_in(shard, places) for shard, places in by_shard.items()))
        leaving = [claim.to_take_over for claim in claims.values() if claim.to_take_over]
        await claim_in(0, sorted(in_house + [n for n, x in claims.items() if x.is_referred]))
        for shard in () if dry_run else sorted({each.shard for each in leaving}):
            streams = tuple(each.stream for each in leaving if each.shard == shard)
            await self.poster.bus.submit(FinishHandover(actor=self.poster.actor, claims=streams))
        return [claims[place] for place in range(len(lines))]

    async def _by_shard(self, lines: Sequence[ImportedLine]) -> dict[int, list[int]]:
        """Return the lines' places in the chunk, by the shard that has them or must claim them."""
        if len(self.layouts) == 1:
            return {0: list(range(len(lines)))}
        await self._refuse_other_providers_lines(lines)
        ids = [line_id(self.poster.provider, each.line.key) for each in lines]
        shard_of, to_look_up = {}, defaultdict(list)
        for each in ids:
            *earlier, shard_of[each] = shards_of_line(each, len(self.layouts))
            for shard in earlier:
                if self.layouts[shard].has_earlier_claims:
                    to_look_up[shard].append(claim_stream(each, shard))
        # The house book's answer comes last and stands, since it may have taken a line over.
        for shard in sorted(to_look_up, reverse=True):
            stored = await self.poster.shards.stored(shard, to_look_up[shard])
            shard_of.update((line_id_of(stream), shard) for stream in stored)
        by_shard = defaultdict(list)
        for place, each in enumerate(ids):
            by_shard[shard_of[each]].append(place)
        return by_shard

    async def _refuse_other_providers_lines(self, lines: Sequence[ImportedLine]) -> None:
        """The house book refuses a line that it has under another provider. So must the others."""
        poster, keys = self.poster, [each.line.key for each in lines if not each.target]
        other_provider_ids = {
            line_id(name, key): (name, key) for name in poster.other_providers for key in keys
        }
        for shard in range(1, len(self.layouts)) if other_provider_ids else ():
            async with poster.shards.one(shard, fresh=False) as connection:
                found = await queries.known_lines(connection, other_provider_ids)
            for other, key in (other_provider_ids[each] for each in found):
                if not await poster.find(line_id(poster.provider, key)):
                    raise conflict(ANOTHER_PROVIDERS, imported_under(f"its line {key}", other))


async def _cut_over(poster: LinePoster) -> str | None:
    if len(poster.shards) == 1:
        return None
    return (await poster.bus.submit(DescribeProviderAccount(provider=poster.provider))).cut_over
