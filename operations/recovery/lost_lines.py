"""After a loss, makes the first shard and the merchants' agree again on settlement lines.

The first shard's record decides. Importing or reversing a file again would skip these lines. It is
safe to repeat at any time.
"""

from collections import defaultdict
from collections.abc import Sequence

from domain.core.events import Aggregate, Fact, fold
from domain.core.ids import book_of
from domain.recovery.lines import ClaimLostLines, FindLostLines
from domain.settlement.allocation import ReadLines
from domain.settlement.claims import (
    ClaimedLine,
    LineClaimed,
    LineClaimedAgain,
    LineMoved,
    LineReversed,
    LinesPosted,
)
from domain.settlement.unposting import SettlementReversed, UnpostLines
from infra.event_store.mapper import decode
from infra.event_store.routing import for_shard_of
from infra.postgres.database import Database
from infra.projector.reads import ShardStorage
from operations.recovery.lost_transfers import events_since, start_of_loss
from orchestration.ports import CommandBus
from orchestration.transfers import by_shard
from projections.settlement_files import posted_by_lines

_ALLOCATED = {each.topic for each in (LineClaimed, LineClaimedAgain, LineMoved)}
HISTORIES = """
SELECT stream, version, topic, state FROM events WHERE stream = ANY(%s) ORDER BY stream, version
"""


async def recover_lines(bus: CommandBus, shards: Sequence[ShardStorage]) -> int:
    """Returns how many lines it claimed again. The next import or settlement sweep posts them."""
    databases = [shard.database for shard in shards]
    since = await start_of_loss(databases) if len(databases) > 1 else None
    if since is None:
        return 0
    is_posted: dict[str, bool] = {}
    reversed_ids = set()
    for database in databases:
        # The latest event comes first.
        async for stream, topic, state in events_since(database, since):
            if topic == LinesPosted.topic:
                for line_id in LinesPosted.model_validate_json(state).line_ids:
                    is_posted.setdefault(line_id, True)
            elif topic in _ALLOCATED:
                is_posted.setdefault(stream, False)
            elif topic == LineReversed.topic:
                reversed_ids.add(stream)
            elif topic == SettlementReversed.topic:
                is_posted.setdefault(SettlementReversed.model_validate_json(state).line_id, True)

    for ids in by_shard(sorted(reversed_ids), str):
        await _unpost(bus, shards, await _as_reversed(databases[0], ids))
    count = 0
    for ids in by_shard(reversed(is_posted), str):
        lines = await bus.submit(ReadLines(line_ids=ids))
        claimed = [each for each in lines if each.allocation.state == "claimed"]
        for group in by_shard(claimed, lambda each: each.allocation.payment_id or ""):
            missing = await bus.submit(FindLostLines(lines=group))
            # The others are still on their way to their payments.
            if lost := tuple(
                x for x in missing if is_posted[x.line_id] or x.is_unposted or not x.has_payment
            ):
                count += await bus.submit(ClaimLostLines(lines=lost))
    return count


async def _as_reversed(house: Database, line_ids: Sequence[str]) -> list[ClaimedLine]:
    """These lines as they were when an import of theirs was reversed, if they had a payment."""
    lines: dict[str, Aggregate] = {}
    found = []
    for stream, version, topic, state in await house.fetch_all(HISTORIES, [list(line_ids)]):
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
