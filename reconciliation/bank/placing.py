"""Finds where new statements stand among those that share a day with them, before any is booked."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence, Set

from domain.bank import chain
from domain.bank.chain import Day, Link
from projections import bank_queries as queries
from reconciliation.bank.spool import ENTRIES_PER_COMMAND, Spool, SpooledStatement
from reconciliation.importing.shards import Shards
from reconciliation.readers.errors import SettlementFileError


def link_of(statement: SpooledStatement, day: Day) -> Link:
    facts = statement.facts
    names = statement.id, facts.file_id, facts.format, facts.label
    return Link(*names, facts.has_balances, facts.apart, day)


Known = dict[tuple[str, str], list[Link]]
"""The links of each account and day."""

Neighbors = dict[tuple[str, str], int]
"""How many entries other files' statements have claimed on each day that they share with ours."""


async def place(shards: Shards, spool: Spool) -> Neighbors:
    """Number equal entries and skip repeats. Refuses a statement that contradicts another."""
    known, neighbors = await _read(shards, spool)
    await _Placer(shards, spool).place_all(known)
    return neighbors


async def place_again(shards: Shards, spool: Spool, before: Neighbors) -> Neighbors | None:
    """Another import may have given an equal entry the same number. Returns None if none ran."""
    known, neighbors = await _read(shards, spool)
    if neighbors == before:
        return None
    spool.reset()
    newcomers = {statement_id for statement_id, _ in neighbors.keys() - before.keys()}
    try:
        await _Placer(shards, spool, newcomers).place_all(known)
    except SettlementFileError:
        # Both are booked, so it is too late to refuse one. Their balances will show a gap.
        return None
    return neighbors


async def _read(shards: Shards, spool: Spool) -> tuple[Known, Neighbors]:
    known: Known = defaultdict(list)
    for account in sorted({each.facts.account for each in spool.statements}):
        async with shards.house() as connection:
            for link in await queries.links(connection, account):
                known[account, link.day.day].append(link)
    own = {each.id for each in spool.statements}
    days = {(x.facts.account, day.day) for x in spool.statements for day in x.facts.days}
    links = (each for key in days for each in known[key] if each.statement_id not in own)
    return known, {(each.statement_id, each.day.day): each.claimed for each in links}


class _Placer:
    def __init__(self, shards: Shards, spool: Spool, newcomers: Set[str] = frozenset()) -> None:
        """`newcomers` are the statements that have been recorded since these were placed."""
        self._newcomers = newcomers
        self._shards = shards
        self._spool = spool
        self._statements = spool.statements
        self._starts = [each.places.start for each in self._statements]

    async def place_all(self, known: Known) -> None:
        for each in self._statements:
            await self._place(each, [known[each.facts.account, x.day] for x in each.facts.days])
        self._spool.skip_repeats()

    async def _place(self, statement: SpooledStatement, known: Sequence[list[Link]]) -> None:
        """`known` has the links of each of its days. Its own are added to them."""
        days = statement.facts.days
        others = [
            [x for x in links if x.statement_id != statement.id and x.status != "reversed"]
            for links in known
        ]
        # An import that is run again must give its entries the same ids as before.
        before = next((x for x in known[0] if x.statement_id == statement.id), None)
        apart = {*statement.facts.apart, *(before.apart if before else ())}
        if before is None or before.status == "reversed":
            apart |= self._apart(statement, others)
        elif self._newcomers:
            apart |= self._apart(statement, others) & self._newcomers
        # Those that were placed while its import was interrupted may have taken its numbers.
        apart |= {x.statement_id for links in others for x in links if statement.id in x.apart}
        statement.facts = statement.facts.model_copy(update={"apart": tuple(sorted(apart))})
        start = statement.places.start
        for day, links, everyone in zip(days, others, known, strict=True):
            link, places = link_of(statement, day), range(start, start + day.entries)
            shared = await self._check(statement, link, links, places) if links else 0
            everyone.append(link._replace(claimed=day.entries - shared))
            start = places.stop

    def _apart(self, statement: SpooledStatement, others: Sequence[list[Link]]) -> set[str]:
        apart, start = set[str](), statement.places.start
        for day, links in zip(statement.facts.days, others, strict=True):
            if day.entries and links:
                edges = {mark for x in links for mark in (x.day.first_mark, x.day.last_mark)}
                marks = self._spool.marked(edges, range(start, start + day.entries))
                apart |= chain.apart_from(link_of(statement, day), links, marks)
            start += day.entries
        return apart

    async def _check(
        self, statement: SpooledStatement, link: Link, others: Sequence[Link], places: range
    ) -> int:
        """Returns how many of the day's entries are known already."""
        shared = 0
        for start in range(0, len(places), ENTRIES_PER_COMMAND):
            shared += await self._renumber(statement, places[start : start + ENTRIES_PER_COMMAND])
        apart = set(link.apart)
        overlapping = [each for each in others if each.statement_id not in apart]
        is_covered = shared < len(places) <= sum(each.claimed for each in overlapping)
        if is_covered and any(chain.is_reordering(link, each) for each in overlapping):
            self._spool.skip(places)
            return len(places)
        if other := chain.contradicted(link, overlapping, shared):
            is_here = any(file.id == other.file_id for file in self._spool.files)
            raise statement.refusal(
                f"it has other entries for {link.day.day} than "
                + (
                    "another statement that was given with it. Import only the right one"
                    if is_here
                    else f"the statement in {other.file_id}. If that one is wrong, reverse it first"
                )
            )
        return shared

    async def _renumber(self, statement: SpooledStatement, places: range) -> int:
        """Pass over the numbers that equal entries have in statements before or after this one."""
        entries = self._spool.ids(places)
        first_ids = {first_id for _, first_id, _ in entries}
        async with self._shards.house() as connection:
            owners = await queries.owners(connection, first_ids)
        for place, first_id, number in self._spool.earlier(first_ids, statement.places.start):
            owner = self._statements[bisect_right(self._starts, place) - 1]
            owners.setdefault(chain.nth_entry_id(first_id, number), owner.id)
        taken = defaultdict(list)
        for entry_id, owner_id in owners.items():
            if owner_id in statement.facts.apart:
                first_id, _, suffix = entry_id.partition("-")
                taken[first_id].append(int(suffix or 1))
        shared, changes = 0, []
        for place, first_id, number in entries:
            free = number
            for used in sorted(taken.get(first_id, ())):
                free += used <= free
            if free != number:
                changes.append((free, place))
            shared += chain.nth_entry_id(first_id, free) in owners
        self._spool.renumber(changes)
        return shared
