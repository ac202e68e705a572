"""Carrying one provider's lines between their claims and merchants' books."""

import asyncio
from collections import defaultdict
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Mapping,
    Sequence,
)
from dataclasses import dataclass
from datetime import date, datetime, time
from functools import lru_cache, partial
from itertools import chain, starmap
from zoneinfo import ZoneInfo

from domain.core.ids import HOUSE, book_of, is_id, shard_number
from domain.core.values import Instant, to_instant
from domain.operations.cases import case_id
from domain.settlement.allocation import ReadLines, Retry, RetryLines, Target
from domain.settlement.claims import (
    ABOUT_A_PAYMENT,
    AMBIGUOUS_REFUND,
    UNEXPECTED_LINE,
    UNKNOWN_LINE,
    Allocation,
    ClaimedLine,
    claim_stream,
)
from domain.settlement.handover import FinishHandover, StartHandover, TakeOverLines
from domain.settlement.lines import Line
from domain.settlement.posting import MatchResult, PostLines
from domain.settlement.provider_accounts import our_payment_id
from domain.settlement.results import RecordLineResults
from domain.settlement.spreading import shards_of_line
from infra.settings import Settings
from orchestration.ports import Clock, CommandBus
from projections import settlement_queries as queries
from reconciliation.importing.shards import Shards

LINES_PER_COMMAND = 250

_NO_LIMIT = 2**63 - 1


@lru_cache(maxsize=1024)
def end_of_day(day: str, zone: str) -> Instant:
    """A file gives only the day. Its last moment puts a line after all of that day's entries."""
    return to_instant(datetime.combine(date.fromisoformat(day), time.max, ZoneInfo(zone)))


@dataclass(frozen=True, kw_only=True)
class LinePoster:
    """Finds the payments for one provider's lines, posts the lines, and records the results."""

    bus: CommandBus
    shards: Shards
    settings: Settings
    clock: Clock
    provider: str
    actor: str = "system"
    on_posted: Callable[[list[MatchResult]], None] | None = None
    """Called with the result of every line that is posted, whichever file it came from."""
    is_alone: Callable[[], bool] = lambda: False
    """Whether no service is running, so that no payment waits while a writer decides lines."""
    prefetch: Callable[[list[str]], Awaitable[None]]
    """Has one shard's writer load these streams before a command needs them."""

    @property
    def other_providers(self) -> tuple[str, ...]:
        """The other providers whose files have the same format."""
        providers = self.settings.providers
        protocol = providers[self.provider].protocol
        alike = (name for name, each in providers.items() if each.protocol == protocol)
        return tuple(name for name in alike if name != self.provider)

    async def targets(self, lines: Sequence[Line]) -> list[Target | None]:
        """Find each line's payment. The provider's ids outrank our references, which can be
        mistyped.

        This does not wait for the read models. A line that is missed as a result is retried later.
        """
        names = [line.approval_ref or line.key for line in lines]
        found = await self._look_up_as_named(names, lines) if len(self.shards) > 1 else {}
        found |= await self.look_up([name for name in names if name not in found], thorough=False)
        others = [() if n in found else _names(x) for n, x in zip(names, lines, strict=True)]
        more = await self.look_up(set(chain.from_iterable(others)), thorough=True)
        return [
            found.get(name) or next((more[each] for each in rest if each in more), None)
            for name, rest in zip(names, others, strict=True)
        ]

    async def _look_up_as_named(self, names: list[str], lines: Sequence[Line]) -> dict[str, Target]:
        """Our reference tells which shard to ask first, so that most lines ask only one."""
        by_shard = defaultdict(list)
        for name, line in zip(names, lines, strict=True):
            if payment_id := our_payment_id(line):
                by_shard[shard_number(payment_id)].append(name)
        found: dict[str, Target] = {}
        for shard in sorted(by_shard.keys() & range(len(self.shards))):
            async with self.shards.one(shard, fresh=False) as connection:
                asked = by_shard[shard]
                found.update(
                    await queries.targets(connection, self.provider, asked, thorough=False)
                )
        return found

    async def look_up(self, names: Collection[str], *, thorough: bool) -> dict[str, Target]:
        query = partial(queries.targets, provider=self.provider, names=names, thorough=thorough)
        return dict(await self.shards.rows(query, fresh=False)) if names else {}

    async def prefetch_payments(self, lines: list[ClaimedLine]) -> list[ClaimedLine]:
        by_shard: dict[int, list[str]] = defaultdict(list)
        for claimed in lines:
            streams = claimed.allocation.payment_id, claimed.allocation.attempt_id
            by_shard[shard_number(streams[0] or "")] += filter(None, streams)
        await asyncio.gather(*map(self.prefetch, by_shard.values()))
        return lines

    async def post(
        self, lines: Iterable[ClaimedLine], *, may_defer: bool = False
    ) -> list[MatchResult]:
        lines = list(lines)
        results = await self.submit_to_merchants(lines, may_defer=may_defer)
        await self.record(lines, results)
        return results

    async def record(self, lines: Sequence[ClaimedLine], results: list[MatchResult]) -> None:
        """Record each result with its claim. Only the house book can record an exception."""
        shard_of = {each.id: each.shard for each in lines}
        by_shard: dict[int, list[MatchResult]] = defaultdict(list)
        for result in results:
            if result.outcome != "wait":
                by_shard[shard_of[result.line_id]].append(result)
        in_house = by_shard.pop(0, [])
        for moved in await asyncio.gather(*starmap(self._record_or_hand_over, by_shard.items())):
            in_house += moved
        await self._record(0, in_house)
        if self.on_posted:
            self.on_posted(results)

    async def _record_or_hand_over(
        self, shard: int, results: list[MatchResult]
    ) -> list[MatchResult]:
        await self._record(shard, [each for each in results if each.is_plain])
        revisions = {claim_stream(x.line_id, shard): x.revision for x in results if not x.is_plain}
        moved = await hand_over(self.bus, revisions, self.actor)
        return [each for each in results if each.line_id in moved]

    async def _record(self, shard: int, results: list[MatchResult]) -> None:
        posted = [each for each in results if each.outcome == "posted"]
        command = RecordLineResults(
            actor=self.actor,
            shard=shard,
            posted=tuple([each.line_id for each in posted]),
            revisions=tuple([each.revision for each in posted]),
            exceptions=tuple([each for each in results if not each.is_plain]),
        )
        if results:
            await self.bus.submit(command)

    async def submit_to_merchants(
        self, lines: Iterable[ClaimedLine], *, may_defer: bool = False, dry_run: bool = False
    ) -> list[MatchResult]:
        by_book = defaultdict(list)
        for claimed in lines:
            by_book[book_of(claimed.allocation.payment_id or "")].append(claimed)
        commands = [
            PostLines(
                actor=self.actor,
                book=book,
                lines=tuple(own),
                fee_tolerance=self.settings.reconciliation.fee_tolerance,
                may_defer=may_defer,
                dry_run=dry_run,
            )
            for book, own in by_book.items()
        ]
        return list(chain.from_iterable(await asyncio.gather(*map(self.bus.submit, commands))))

    async def finish_claimed(self, before: Instant = _NO_LIMIT) -> None:
        """Post the lines that were deferred, or whose import was interrupted."""
        # A line may wait for one in another shard, or for one that waits itself.
        while (outcomes := await self.post_claimed(before, may_defer=True)) > {"wait"}:
            continue
        if outcomes == {"wait"}:
            await self.post_claimed(before, may_defer=False)

    async def post_claimed(self, before: Instant = _NO_LIMIT, *, may_defer: bool) -> set[str]:
        """Returns the outcomes that the lines had."""
        outcomes: set[str] = set()
        # The house book comes last, to post what the others hand over.
        for shard in reversed(range(len(self.shards))):
            async for _, lines in self._lines(shard, "claimed", before=before):
                await hand_over(self.bus, {x.stream: None for x in lines if x.handed_over})
                own = (x for x in lines if x.allocation.state == "claimed" and not x.handed_over)
                outcomes.update(x.outcome for x in await self.post(own, may_defer=may_defer))
        return outcomes

    async def retry_cases(self, after: int = 0, most: int = _NO_LIMIT) -> int:
        """Match again the lines that are cases. Returns the position to resume from, or 0."""
        await self.shards.catch_up()
        async for position, lines in self._lines(0, "case", after=after):
            await self._retry([each for each in lines if each.allocation.state == "case"])
            most -= len(lines)
            if most <= 0:
                return position
        return 0

    async def _retry(self, lines: list[ClaimedLine]) -> None:
        retries, trials = [], {}
        for claimed, target in zip(lines, await self.targets([c.line for c in lines]), strict=True):
            if target is None:
                retries.append(Retry(claimed.id, claimed.revision, None))
            elif claimed.line.kind in ABOUT_A_PAYMENT and not claimed.line.problem:
                allocation = Allocation(state="claimed", **target._asdict())
                trial = claimed._replace(allocation=allocation, revision=claimed.revision + 1)
                trials[claimed.id] = claimed, target, trial
        # A dry run comes first, so that a line that still does not fit adds nothing to the log.
        for result in await self.submit_to_merchants((t[2] for t in trials.values()), dry_run=True):
            claimed, target, _ = trials[result.line_id]
            if _is_progress(claimed, result):
                retries.append(Retry(claimed.id, claimed.revision, target))
        if retries:
            command = RetryLines(actor=self.actor, provider=self.provider, retries=tuple(retries))
            await self.post(await self.bus.submit(command))

    async def _lines(
        self, shard: int, state: str, *, after: int = 0, before: Instant = _NO_LIMIT
    ) -> AsyncIterator[tuple[int, list[ClaimedLine]]]:
        while True:
            async with self.shards.one(shard) as connection:
                found = await queries.lines_in_state(
                    connection,
                    self.provider,
                    state,
                    after=after,
                    before=before,
                    most=LINES_PER_COMMAND,
                )
            if not found:
                return
            after = found[-1][0]
            streams = tuple([claim_stream(line_id, shard) for _, line_id in found])
            yield after, await self.bus.submit(ReadLines(line_ids=streams))

    async def find(self, line_id: str) -> ClaimedLine | None:
        """Return a line from whichever shard has it. The house book's record is the latest."""
        for shard in shards_of_line(line_id, len(self.shards)):
            for claimed in await self.bus.submit(
                ReadLines(line_ids=(claim_stream(line_id, shard),))
            ):
                return claimed
        return None


async def hand_over(
    bus: CommandBus, revisions: Mapping[str, int | None], actor: str = "system"
) -> set[str]:
    """Move one shard's lines, given by stream, to the house book. Returns the ids that moved."""
    starting = StartHandover(actor=actor, revisions=dict(revisions))
    if lines := tuple(await bus.submit(starting) if revisions else ()):
        await bus.submit(TakeOverLines(actor=actor, lines=lines))
        await bus.submit(FinishHandover(actor=actor, claims=tuple(x.stream for x in lines)))
    return {each.id for each in lines}


def _names(line: Line) -> list[str]:
    theirs = [ref for ref in (line.provider_ref, *line.aliases) if ref]
    references = (line.operation_reference, line.reference, line.payment_id)
    ours = [text for text in references if text and is_id(text, "pay", "att", "cap", "ref")]
    # An attempt's id begins with its payment's, which may be on record when the attempt is not.
    return theirs + ours + [text.partition("-")[0] for text in ours if "-" in text]


def _is_progress(claimed: ClaimedLine, result: MatchResult) -> bool:
    if result.rejection is None:
        return True
    vague = (UNKNOWN_LINE, UNEXPECTED_LINE, AMBIGUOUS_REFUND)
    return any(
        claimed.allocation.case_id == case_id(HOUSE, kind, claimed.id)
        and result.rejection.kind != kind
        for kind in vague
    )
