"""After a loss, makes the first shard and the merchants' agree again on statements' entries.

The first shard's record decides. Importing or reversing a statement again would skip these
entries. It is safe to repeat at any time.
"""

from collections.abc import Sequence
from typing import Any

from domain.bank.allocation import UnmatchEntries, Update
from domain.bank.cash_book import ENTRY, ItemConfirmed, ItemConfirmedAgain, ItemReleased
from domain.bank.confirming import ConfirmItems, ReleaseItems, Shown
from domain.bank.entries import BankEntry
from domain.core.events import Aggregate, Fact, fold
from infra.event_store.mapper import decode
from infra.postgres.database import Database
from operations.recovery.lost_lines import HISTORIES
from operations.recovery.lost_transfers import events_since, start_of_loss
from orchestration.ports import CommandBus
from orchestration.transfers import by_shard
from reconciliation.bank.matcher import in_merchants_books

_OF_AN_ITEM = {each.topic for each in (ItemConfirmed, ItemConfirmedAgain, ItemReleased)}


async def recover_entries(bus: CommandBus, databases: Sequence[Database]) -> None:
    since = await start_of_loss(databases) if len(databases) > 1 else None
    if since is None:
        return
    entry_ids = set()
    for database in databases:
        async for stream, topic, state in events_since(database, since):
            if stream.startswith(ENTRY):
                entry_ids.add(stream)
            elif topic in _OF_AN_ITEM:
                event: Any = decode(topic, state)
                entry_ids.add(event.confirmed.evidence.entry_id)
    for ids in by_shard(sorted(entry_ids), str):
        for entry, given_up in await _histories(databases[0], ids):
            await _recover(bus, entry, given_up)


async def _histories(house: Database, ids: Sequence[str]) -> list[tuple[BankEntry, list[Shown]]]:
    """Each entry as it stands, with the items that it once had or awaited, and has no longer."""
    entries: dict[str, Aggregate] = {}
    once: dict[str, dict[str, Shown]] = {}
    for stream, version, topic, state in await house.fetch_all(HISTORIES, [list(ids)]):
        entries[stream] = fold(entries.get(stream), Fact(stream, version, decode(topic, state)))
        entry: BankEntry = entries[stream].state
        held = in_merchants_books(entry, (*entry.matches, *(entry.allocation.awaited or ())))
        once.setdefault(stream, {}).update({each.match.item: each for each in held})
    found = []
    for stream, (_, _, entry) in entries.items():
        kept = {each.item for each in (*entry.matches, *(entry.allocation.awaited or ()))}
        found.append((entry, [each for item, each in once[stream].items() if item not in kept]))
    return found


async def _recover(bus: CommandBus, entry: BankEntry, given_up: list[Shown]) -> None:
    for items in by_shard(given_up, lambda each: each.match.item):
        await bus.submit(ReleaseItems(items=items))
    lost = []
    for items in by_shard(in_merchants_books(entry, entry.matches), lambda each: each.match.item):
        results, _ = await bus.submit(ConfirmItems(items=items))
        lost += [each.match for each, is_kept in zip(items, results, strict=True) if not is_kept]
    if lost:
        # The entry is a case until its payouts are recovered from the bank's files.
        await bus.submit(UnmatchEntries(updates=(Update(entry.id, entry.revision, tuple(lost)),)))
