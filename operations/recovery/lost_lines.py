"""After a loss, makes the shards agree again on settlement lines.

The house book decides whether a file is imported, and a line's claim whether the line is. Importing
or reversing a file again would skip these lines. It is safe to repeat at any time.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from domain.core.events import Aggregate, Fact, fold
from domain.core.ids import book_of, shard_number
from domain.core.refusals import RefusalError
from domain.recovery.lines import ClaimLostLines, FindLostLines, LostLine
from domain.settlement.allocation import ReadLines
from domain.settlement.claims import (
    ClaimedLine,
    LineClaimed,
    LineClaimedAgain,
    LineMoved,
    LineReversed,
    LinesPosted,
    claim_stream,
)
from domain.settlement.files import FileReversed
from domain.settlement.handover import HandoverFinished, LineTakenOver
from domain.settlement.reversal import ReadFile, ResumeReversal
from domain.settlement.spreading import shards_of_line
from domain.settlement.unposting import SettlementReversed, UnpostLines
from infra.event_store.mapper import decode
from infra.event_store.routing import for_shard_of
from infra.postgres.database import Database
from infra.projector.reads import ShardStorage
from operations.recovery.lost_transfers import events_since, start_of_loss
from orchestration.ports import CommandBus
from orchestration.transfers import by_shard
from projections.settlement_files import posted_by_lines, unreversed_lines
from reconciliation.importing.line_poster import hand_over

_ALLOCATED = {each.topic for each in (LineClaimed, LineClaimedAgain, LineMoved, LineTakenOver)}
HISTORIES = """
SELECT stream, version, topic, state FROM stream_events(%s) ORDER BY stream, version
"""


@dataclass
class _Changes:
    """What the shards' logs show of settlement lines since a loss began."""

    is_posted: dict[str, bool] = field(default_factory=dict)
    """By the lines' streams."""
    unposted: set[str] = field(default_factory=set)
    reversed_lines: set[str] = field(default_factory=set)
    reversed_files: set[str] = field(default_factory=set)
    handed_over: set[str] = field(default_factory=set)

    def note(self, stream: str, topic: str, state: bytes) -> None:
        """The latest event comes first."""
        if topic == LinesPosted.topic:
            for line_id in LinesPosted.model_validate_json(state).line_ids:
                self.is_posted.setdefault(claim_stream(line_id, shard_number(stream)), True)
        elif topic in _ALLOCATED:
            self.is_posted.setdefault(stream, False)
        elif topic == LineReversed.topic:
            self.reversed_lines.add(stream)
        elif topic == SettlementReversed.topic:
            self.unposted.add(SettlementReversed.model_validate_json(state).line_id)
        elif topic == FileReversed.topic:
            self.reversed_files.add(stream)
        elif topic == HandoverFinished.topic:
            self.handed_over.add(stream)
        if topic == LineTakenOver.topic:
            origin = LineTakenOver.model_validate_json(state).from_shard
            self.handed_over.add(claim_stream(stream, origin))


async def recover_lines(bus: CommandBus, shards: Sequence[ShardStorage]) -> int:
    """Returns how many lines it claimed again. The next import or settlement sweep posts them."""
    databases = [shard.database for shard in shards]
    since = await start_of_loss(databases) if len(databases) > 1 else None
    if since is None:
        return 0
    changes = _Changes()
    for database in databases:
        async for event in events_since(database, since):
            changes.note(*event)
    is_posted = changes.is_posted
    for line_id in sorted(changes.unposted):
        for shard in shards_of_line(line_id, len(shards)):
            is_posted.setdefault(claim_stream(line_id, shard), True)

    for streams in by_shard(sorted(changes.handed_over), str):
        await hand_over(bus, dict.fromkeys(streams))
    for file_id in sorted(changes.reversed_files):
        await _resume_reversal(bus, shards, file_id)
    count = 0
    for streams in by_shard(sorted(changes.reversed_lines), str):
        lines = await _as_reversed(for_shard_of(streams[0], databases), streams)
        await _unpost(bus, shards, lines)
        count += await _restore(bus, [each for each in lines if each.shard])
    for streams in by_shard(reversed(is_posted), str):
        lines = await bus.submit(ReadLines(line_ids=streams))
        claimed = [x for x in lines if x.allocation.state == "claimed" and not x.handed_over]
        shard = shard_number(streams[0])
        for group in by_shard(claimed, lambda each: each.allocation.payment_id or ""):
            lost = [
                x
                for x in await bus.submit(FindLostLines(lines=group))
                # The others are still on their way to their payments.
                if is_posted[claim_stream(x.line_id, shard)] or x.is_unposted or not x.has_payment
            ]
            count += await _claim_again(bus, shard, lost)
    return count


async def _claim_again(bus: CommandBus, shard: int, lost: Sequence[LostLine]) -> int:
    if shard:
        moved = await hand_over(bus, {claim_stream(x.line_id, shard): x.revision for x in lost})
        lost = [each for each in lost if each.line_id in moved]
    return await bus.submit(ClaimLostLines(lines=tuple(lost))) if lost else 0


async def _resume_reversal(bus: CommandBus, shards: Sequence[ShardStorage], file_id: str) -> None:
    """The settlement sweep then finishes it."""
    file = await bus.submit(ReadFile(file_id=file_id))
    for shard in shards[1:] if file.is_reversed else ():
        if await shard.reads.query(unreversed_lines, file_id, after=0, most=1):
            await bus.submit(ResumeReversal(file_id=file_id, imports=file.imports))


async def _restore(bus: CommandBus, lines: Sequence[ClaimedLine]) -> int:
    """Claim again the lines that a shard has reversed, if their file counts as imported."""
    imported = set()
    for file_id in sorted({each.file_id for each in lines}):
        # A file that the house book has lost must be imported again anyway.
        with suppress(RefusalError):
            if (await bus.submit(ReadFile(file_id=file_id))).status == "imported":
                imported.add(file_id)
    lost = [
        LostLine(each.id, each.revision + 1, has_payment=True, restored=each.allocation)
        for each in {each.id: each for each in lines}.values()
        if each.file_id in imported
    ]
    return await _claim_again(bus, lines[0].shard, lost) if lost else 0


async def _as_reversed(database: Database, line_ids: Sequence[str]) -> list[ClaimedLine]:
    """These lines as they were when an import of theirs was reversed, if they had a payment."""
    lines: dict[str, Aggregate] = {}
    found = []
    for stream, version, topic, state in await database.fetch_all(HISTORIES, [list(line_ids)]):
        if topic == LineReversed.topic and lines[stream].state.allocation.state == "claimed":
            found.append(lines[stream].state)
        lines[stream] = fold(lines.get(stream), Fact(stream, version, decode(topic, state)))
    return found


async def _unpost(
    bus: CommandBus, shards: Sequence[ShardStorage], lines: Sequence[ClaimedLine]
) -> None:
    """Reverse the entries that these lines still have. A payment ignores a repeat."""
    by_book = defaultdict(list)
    for claimed in lines:
        by_book[book_of(claimed.allocation.payment_id or "")].append(claimed)
    for book, own in by_book.items():
        payments = {each.allocation.payment_id or "" for each in own}
        reads, sources = for_shard_of(book, shards).reads, [each.posting_key for each in own]
        entries = await reads.query(posted_by_lines, payments, sources)
        keys = {entry.source for entry in entries}
        if posted := tuple(each for each in own if each.posting_key in keys):
            await bus.submit(UnpostLines(book=book, lines=posted, entries=tuple(entries)))
