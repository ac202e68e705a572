"""Carries entries between the house book and merchants' books, and follows up on what is open.

Any step may be interrupted, repeated, or run by two processes at once.
"""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Self
from zoneinfo import ZoneInfo

from domain.bank.allocation import FinishEntries, MatchEntries, ReadEntries, UnmatchEntries, Update
from domain.bank.cash_book import THE_BANK, Match
from domain.bank.confirming import ConfirmItems, ReadConfirmations, ReleaseItems, Shown
from domain.bank.entries import BankEntry, Facts
from domain.bank.matching import BATCH, Item, OpenItems, payouts_matched, without_failed
from domain.bank.notifications import explanation_ids
from domain.bank.overdue import MISSING_FROM_BANK, ReportOverdue, is_overdue, overdue_case_id
from domain.core.ids import HOUSE, book_of
from domain.core.values import to_datetime
from domain.ledger import chart
from domain.payouts.payout import Payout
from domain.payouts.proposals import CountTowardsThreshold
from domain.settlement.booking_summary import BookingSummary
from infra.settings import Settings
from orchestration.ports import Clock, CommandBus
from orchestration.transfers import by_shard
from projections import bank_queries as queries
from reconciliation.bank.balances import Trial, check_accounts, read_chains
from reconciliation.importing.line_poster import LinePoster
from reconciliation.importing.shards import Shards
from reconciliation.own_payouts import OwnPayouts

_AT_ONCE = 500


def in_merchants_books(entry: BankEntry, matches: Iterable[Match]) -> list[Shown]:
    return [Shown(each, entry.evidence) for each in matches if book_of(each.item) != HOUSE]


def awaited(entries: Iterable[BankEntry]) -> list[Shown]:
    return [
        x for entry in entries for x in in_merchants_books(entry, entry.allocation.awaited or ())
    ]


@dataclass(frozen=True, kw_only=True)
class BankMatcher:
    bus: CommandBus
    shards: Shards
    settings: Settings
    clock: Clock
    actor: str = "system"
    provider: str = THE_BANK

    @classmethod
    def beside(cls, poster: LinePoster) -> Self:
        return cls(
            bus=poster.bus,
            shards=poster.shards,
            settings=poster.settings,
            clock=poster.clock,
            actor=poster.actor,
        )

    @property
    def payouts(self) -> OwnPayouts:
        return OwnPayouts(self.shards.reads)

    async def read(self, entry_ids: Iterable[str]) -> list[BankEntry]:
        ids = tuple(entry_ids)
        return await self.bus.submit(ReadEntries(entry_ids=ids)) if ids else []

    async def open_items(self) -> list[Item]:
        """What the books expect the bank to show, apart from our own payouts."""
        async with self.shards.house() as connection:
            cut_overs = queries.cut_overs_of(await queries.cash_accounts(connection))
            reported = await queries.unreceived_batches(connection, self._zone)
        query = partial(queries.open_items, cut_overs=cut_overs, zone=self._zone)
        return [*await self.shards.rows(query), *reported]

    async def unpaid_batches(self, *, least: int = 2) -> list[Item]:
        """A batch of one payout has an amount that any other debit could have too."""
        counts, totals = Counter[int](), Counter[int]()
        for batch, count, amount in await self.shards.rows(queries.unpaid_batches):
            counts[batch] += count
            totals[batch] += amount
        async with self.shards.house() as connection:
            sent = await queries.sent_batches(connection, [n for n in counts if counts[n] >= least])
        zone = ZoneInfo(self._zone)
        return [
            Item(
                f"{BATCH}{number}",
                chart.cash_account(account),
                currency,
                -totals[number],
                since,
                day or str(to_datetime(since).astimezone(zone).date()),
            )
            for number, currency, account, day, since in sent
        ]

    async def candidates(self) -> list[Item]:
        return [*await self.open_items(), *await self.unpaid_batches()]

    def offering(self, items: Iterable[Item]) -> OpenItems:
        return OpenItems(items, self.settings.bank.match_within_days)

    @property
    def _zone(self) -> str:
        return self.settings.finance.time_zone

    async def matches_of(self, facts: Facts, items: Sequence[Item]) -> tuple[Match, ...]:
        if not items[0].id.startswith(BATCH):
            return tuple(each.match for each in items)
        blocks = await self.payouts.blocks_of([int(items[0].id.removeprefix(BATCH))])
        return payouts_matched(facts, {}, [each for block in blocks for each in block.payouts])

    async def find_payouts(
        self, entries: Sequence[Facts], *, dry_run: bool = False
    ) -> list[tuple[Facts, tuple[Match, ...]]]:
        """Return each entry with only the references that are ours, and the payouts that fit it."""
        entries = await self._explained(entries)
        texts = [each.reference for facts in entries for each in facts.payouts or ()]
        texts += [text for facts in entries for text in facts.blocks or ()]
        mentions = await self.payouts.mentioned_in(["|".join(texts)])
        named = {key: found[0].payout for key, found in mentions.payouts.items() if len(found) == 1}
        results: list[tuple[Facts, tuple[Match, ...]]] = []
        for facts in entries:
            if not (facts.payouts or facts.blocks):
                results.append((facts, ()))
                continue
            blocks = {x.id: x for text in facts.blocks or () for x in mentions.blocks_in(text)}
            ours = {
                "payouts": tuple([x for x in facts.payouts or () if x.reference in named]) or None,
                "blocks": tuple(filter(None, blocks)) or None,
            }
            if (facts.payouts, facts.blocks) != tuple(ours.values()):
                facts = facts.model_copy(update=ours)
            in_blocks = [each for block in blocks.values() for each in block.payouts]
            matches = payouts_matched(facts, named, in_blocks)
            if facts.is_uploaded and facts.amount > 0:
                returned = [named[each.reference] for each in facts.payouts or ()]
                matches = matches if await self._may_return(returned, matches, dry_run) else ()
            results.append((facts, matches))
        return results

    async def _may_return(
        self, named: Sequence[Payout], matches: Sequence[Match], dry_run: bool
    ) -> bool:
        """Nothing proves that an upload is the bank's, so large returns need a second approver."""
        wanted = {each.payout_id for each in matches}
        risky = tuple(each for each in named if each.id in wanted and each.stage != "returned")
        thresholds = self.settings.reconciliation.thresholds()
        return not risky or await self.bus.submit(
            CountTowardsThreshold(
                actor=self.actor, payouts=risky, thresholds=thresholds, dry_run=dry_run
            )
        )

    async def _explained(self, entries: Sequence[Facts]) -> Sequence[Facts]:
        ids = [[] if x.payouts or x.book_to else explanation_ids(x) for x in entries]
        if not any(ids):
            return entries
        async with self.shards.house() as connection:
            found = await queries.explanations(connection, [key for keys in ids for key in keys])
        told = {x.id: {"payouts": x.payouts or None, "blocks": x.blocks or None} for x in found}
        return [
            next((facts.model_copy(update=told[key]) for key in keys if key in told), facts)
            for facts, keys in zip(entries, ids, strict=True)
        ]

    async def confirm(
        self, items: Iterable[Shown], *, dry_run: bool = False
    ) -> tuple[dict[str, list[Match]], list[BookingSummary]]:
        """Returns the items that each entry has confirmed, and what that booked."""
        confirmed: dict[str, list[Match]] = defaultdict(list)
        summaries = []
        for group in by_shard(items, lambda each: each.match.item):
            command = ConfirmItems(actor=self.actor, items=group, dry_run=dry_run)
            results, booked = await self.bus.submit(command)
            summaries.append(booked)
            for match, evidence in compress(group, results):
                confirmed[evidence.entry_id].append(match)
        return confirmed, summaries

    async def release(
        self, items: Iterable[Shown], *, dry_run: bool = False
    ) -> list[BookingSummary]:
        return [
            await self.bus.submit(ReleaseItems(actor=self.actor, items=group, dry_run=dry_run))
            for group in by_shard(items, lambda each: each.match.item)
        ]

    async def finish(self, entries: Sequence[BankEntry]) -> list[BankEntry]:
        """Have merchants' books confirm what these entries await. Returns the entries then."""
        if not (entries := [each for each in entries if each.allocation.state == "claimed"]):
            return []
        confirmed, _ = await self.confirm(awaited(entries))
        updates = tuple([Update(x.id, x.revision, tuple(confirmed[x.id])) for x in entries])
        finished = await self.bus.submit(FinishEntries(actor=self.actor, updates=updates))
        # A reversal may have passed these items just before they were confirmed.
        reversed_ones = (each for each in finished if each.allocation.state == "reversed")
        await self.release(x for e in reversed_ones for x in in_merchants_books(e, confirmed[e.id]))
        return finished

    async def finish_claimed(self) -> None:
        async for entries in self._waiting("claimed"):
            await self.finish(entries)

    async def follow_up(self) -> list[BookingSummary]:
        """Bring everything up to date with the books. Returns what the accounts' check booked."""
        await self.finish_claimed()
        await self.release_changed()
        await self.retry_cases()
        return await self.review()

    async def follow_settlement(self) -> None:
        """A settlement file was imported or reversed, so provider payouts may have changed."""
        if self.settings.bank_accounts:
            await self.follow_up()

    async def review(self) -> list[BookingSummary]:
        booked = await self.check_accounts()
        await self._report_overdue()
        return booked

    async def check_accounts(self, trial: Trial | None = None) -> list[BookingSummary]:
        now = self.clock()
        return await check_accounts(self.bus, self.shards, self.settings, now, self.actor, trial)

    async def retry_cases(self) -> None:
        """Match the entries that are cases, if their items have come or changed since."""
        items: OpenItems | None = None
        fitting: dict[str, BankEntry] = {}
        async for entries in self._waiting("case"):
            items = items or self.offering(await self.candidates())
            entries = [each for each in entries if not each.facts.was_unmatched]
            found = await self.find_payouts([each.facts for each in entries])
            matched = await self._match([(e, x) for e, (_, x) in zip(entries, found, strict=True)])
            left = (x for x in entries if not (x.matches or x.id in matched))
            fitting |= {each.id: each for each in left if items.concern(each.facts)}
        if items and fitting:
            paired = items.pair({key: each.facts for key, each in fitting.items()}).matches
            own = [(fitting[key], found) for key, found in paired.items()]
            await self._match([(e, await self.matches_of(e.facts, x)) for e, x in own])

    async def _match(self, found: Sequence[tuple[BankEntry, Sequence[Match]]]) -> set[str]:
        """Returns the entries that had something new to match."""
        trials = (
            x for e, ms in found for x in in_merchants_books(e, ms) if x.match not in e.matches
        )
        # A dry run comes first, so an entry that still does not fit adds nothing to the log.
        confirmed, _ = await self.confirm(trials, dry_run=True)
        updates = []
        for entry, matches in found:
            own = (each for each in matches if book_of(each.item) == HOUSE)
            if new := (*own, *confirmed.get(entry.id, ())):
                updates.append(Update(entry.id, entry.revision, new))
        for group in by_shard(updates, lambda each: each.entry_id):
            await self.finish(await self.bus.submit(MatchEntries(actor=self.actor, updates=group)))
        return {each.entry_id for each in updates}

    async def release_changed(self) -> None:
        """An entry becomes a case again if its item is reversed, corrected or reported anew."""
        suspects = await self._changed_items()
        holders: dict[Match, str] = {}
        for group in by_shard(suspects, lambda each: each.item):
            entry_ids = await self.bus.submit(ReadConfirmations(matches=group))
            holders |= {x: key for x, key in zip(group, entry_ids, strict=True) if key}
        # An item that was confirmed a moment ago is no longer open at a second look.
        for match in await self._changed_items() if holders else ():
            for entry in await self.read([holders[match]] if match in holders else []):
                await self.unmatch(entry, [match])
                await self.release(in_merchants_books(entry, [match]))

    async def _changed_items(self) -> list[Match]:
        async with self.shards.house() as connection:
            batches = await queries.changed_batches(connection)
        open_items = await self.shards.rows(partial(queries.open_items, cut_overs={}, zone="UTC"))
        payouts = await self.shards.rows(queries.overturned_payouts)
        return [*batches, *(each.match for each in open_items), *payouts]

    async def unmatch(self, entry: BankEntry, matches: Sequence[Match]) -> None:
        update = Update(entry.id, entry.revision, tuple(matches))
        await self.bus.submit(UnmatchEntries(actor=self.actor, updates=(update,)))

    async def _report_overdue(self) -> None:
        covered: dict[tuple[str | None, str], tuple[str, str]] = {}
        for name, (chain, _) in (await read_chains(self.shards, self.settings)).items():
            currency = self.settings.bank_accounts[name].currency
            if chain.first_day and chain.days:
                first, last = covered[name, currency] = chain.first_day, chain.days[-1].day
                others = covered.get((None, currency), (first, last))
                covered[None, currency] = min(first, others[0]), max(last, others[1])
        async with self.shards.house() as connection:
            reported = await queries.open_cases(connection, MISSING_FROM_BANK)
        within = self.settings.bank.arrives_within_days
        overdue = {
            overdue_case_id(item): item
            for item in without_failed(await self.open_items())
            if is_overdue(
                item, covered.get((chart.bank.name_in(item.account), item.currency)), within
            )
        }
        if ended := tuple(each for each in reported if each not in overdue):
            await self.bus.submit(ReportOverdue(actor=self.actor, items=(), ended=ended))
        for group in by_shard(
            (overdue[key] for key in sorted(overdue.keys() - reported)), lambda x: x.id
        ):
            await self.bus.submit(ReportOverdue(actor=self.actor, items=group, ended=()))

    async def _waiting(self, state: str) -> AsyncIterator[list[BankEntry]]:
        after = 0
        while True:
            async with self.shards.house() as connection:
                found = await queries.waiting_entries(connection, state, after=after, most=_AT_ONCE)
            if not found:
                return
            after = found[-1][0]
            entries = await self.read(key for _, key in found)
            yield [each for each in entries if each.allocation.state == state]
