"""What a person needs for one of the bank's cases: its entry, and what that might be."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import orjson

from domain.bank.allocation import concluded
from domain.bank.cash_book import (
    ENTRY,
    RETURN,
    Match,
    accounts_for,
    item_title,
    other_bank_accounts,
    payout_match,
)
from domain.bank.confirming import ReadConfirmations
from domain.bank.entries import UNMATCHED_ENTRY, BankEntry, entry_case_id
from domain.bank.matching import BATCH, Item, days_between, names
from domain.bank.unmatching import UnmatchEntry, in_a_merchants_book
from domain.core.ids import HOUSE, book_of, is_id
from domain.core.money import format_money
from domain.core.refusals import conflict, invalid
from domain.ledger import chart
from domain.operations.cases import Case
from domain.operations.consequences import Booking, Consequences, summed
from domain.payouts.files import payout_reference
from domain.payouts.payout import Payout
from domain.settlement.cases import ReadCase
from domain.settlement.previews import CaseOptions, ResolutionOption
from projections import bank_queries as queries
from reconciliation.bank.importer import Details
from reconciliation.bank.matcher import BankMatcher, in_merchants_books

Document = dict[str, Any]

_MOST_SUGGESTED = 8
# A bank on the way may keep a part of a payment.
_NEAR_PERCENT = 5


class Unmatched(NamedTuple):
    entry_id: str
    case_id: str
    follows: Consequences

    def document(self) -> Document:
        ids = {"entry_id": self.entry_id, "case_id": self.case_id}
        return {**ids, "consequences": self.follows.sentences()}


@dataclass(frozen=True)
class BankCases:
    matcher: BankMatcher
    details: Details

    async def describe(self, case: Document) -> Document:
        """The fields that `CaseService.show` adds to such a case."""
        settings, is_open = self.matcher.settings, case["status"] == "open"
        entries = await self.matcher.read(
            [case["subject"]] if case["kind"] == UNMATCHED_ENTRY else []
        )
        accounts, more = accounts_for(settings.providers), dict[str, Any]()
        for entry in entries:
            currencies = {name: each.currency for name, each in settings.bank_accounts.items()}
            accounts += other_bank_accounts(currencies, entry.facts.account)
            shown = await self.details.find(entry.id)
            more["bank_entry"] = {
                "id": entry.id,
                "file_id": entry.file_id,
                **entry.facts.model_dump(include={"account", "day", "amount", "charges", "code"}),
                **dict.fromkeys(("counterparty", "text", "bank_reference")),
                **{name: text for name, text in orjson.loads(shown or "{}").items() if text},
                "matched": [each.item for each in entry.matches],
            }
            more["suggestions"] = await self._suggestions(entry) if is_open else []
        ways = [ResolutionOption("match", (), False)] if entries else []
        ways += [
            ResolutionOption("write_off", (), False),
            ResolutionOption("adjust", (*accounts,), False),
        ]
        options = CaseOptions([], False, False, None)._asdict()
        return options | more | {"endings": [each._asdict() for each in ways if is_open]}

    async def _suggestions(self, entry: BankEntry) -> list[Document]:
        facts, rest = entry.facts, entry.rest
        found: dict[str, Document] = {}

        def suggest(key: str, title: str, amount: int, day: str | None, why: str) -> None:
            if amount * rest > 0 and all(key != each.item for each in entry.matches):
                row = {"item": key, "description": title, "amount": amount, "day": day, "why": why}
                found.setdefault(key, row)

        def suggest_payout(payout: Payout, why: str) -> None:
            match = payout_match(payout.id, payout.amount if rest > 0 else -payout.amount)
            title = f"{item_title(match.item)} {payout_reference(payout.id)}, now {payout.stage}"
            suggest(match.item, title, match.amount, None, why)

        def distance(item: Item) -> tuple[bool, int, int]:
            late = days_between(item.due_on or item.day, facts.day)
            return not names(facts, item), abs(item.amount - rest), abs(late)

        ((facts, _),) = await self.matcher.find_payouts([facts], dry_run=True)
        mentions = await self.matcher.payouts.mentioned_in(x.reference for x in facts.payouts or ())
        for filed in (each for own in mentions.payouts.values() for each in own):
            if filed.payout.stage != "failed":
                suggest_payout(filed.payout, "The entry names it")
        items = [*await self.matcher.open_items(), *await self.matcher.unpaid_batches()]
        for item in sorted((x for x in items if x.currency == facts.currency), key=distance):
            why = "The same amount" if item.amount == rest else "Nearly the same amount"
            if names(facts, item):
                why = "The entry names it"
            elif abs(item.amount - rest) * 100 > abs(rest) * _NEAR_PERCENT:
                continue
            suggest(item.id, _described(item), item.amount, item.due_on or item.day, why)
        query = partial(
            queries.unconfirmed_payouts, currency=facts.currency, amount=rest, most=_MOST_SUGGESTED
        )
        for payout in await self._payouts(await self.matcher.shards.rows(query)):
            suggest_payout(payout, "The same amount")
        return list(found.values())[:_MOST_SUGGESTED]

    async def _payouts(self, payout_ids: Sequence[str]) -> list[Payout]:
        """Those of these payouts that are in a file for the bank."""
        mentions = await self.matcher.payouts.mentioned_in(map(payout_reference, payout_ids))
        return [each.payout for own in mentions.payouts.values() for each in own]

    async def matches_for(self, case: Case, wanted: Sequence[str]) -> tuple[Match, ...]:
        """Look up the items that a person has named for a case's entry."""
        if case.opened.kind != UNMATCHED_ENTRY or not case.is_open:
            return ()
        (entry,) = await self.matcher.read([case.opened.subject])
        sign, currency = 1 if entry.rest > 0 else -1, entry.facts.currency
        items = [x for x in await self.matcher.open_items() if x.currency == currency]
        matches: list[Match] = []
        for name in wanted:
            payouts = []
            if is_id(name, "pyo"):
                payouts = await self._payouts([name.removesuffix(RETURN)])
            elif re.fullmatch(rf"{BATCH}[0-9]{{1,9}}", name) and sign < 0:
                blocks = await self.matcher.payouts.blocks_of([int(name.removeprefix(BATCH))])
                due = [each for block in blocks for each in block.due]
                payouts = [each for each in due if each.stage == "batched"] or due
            found = [payout_match(x.id, sign * x.amount) for x in payouts if x.currency == currency]
            own = [x for x in items if name in (x.id, x.reference) and x.amount * sign > 0]
            here = [each for each in own if each.account == entry.evidence.account]
            if not (found := found or [each.match for each in (here or own)[:1]]):
                way = "to" if sign > 0 else "from"
                detail = f"items: {name} is nothing in {currency} that is on its way {way} the bank"
                raise invalid("invalid_request", detail, "items")
            matches += found
        return tuple(dict.fromkeys(matches))

    async def preview(self, case: Case, matches: Sequence[Match]) -> Consequences:
        """What a match does beyond the house book's own step. Refuses one that does not fit."""
        (entry,) = await self.matcher.read([case.opened.subject])
        currency, elsewhere = entry.facts.currency, in_merchants_books(entry, matches)
        confirmed, booked = await self.matcher.confirm(elsewhere, dry_run=True)
        for match, _ in elsewhere:
            if match not in confirmed[entry.id]:
                detail = f"{match.item} has failed, or a statement has shown it already."
                raise conflict("does_not_match", detail)
        entry = entry._replace(allocation=concluded(entry, (*entry.matches, *matches)))
        what = f"{len(matches):,} items" if matches[1:] else matches[0].item
        notes = [f"The entry is matched to {what}."]
        entries = []
        if postings := summed(each for summary in booked for each in summary.postings):
            kind = "payout_returned" if entry.amount > 0 else "payout_paid"
            entries.append(Booking(kind, postings, entry.effective_at))
            notes += ["The merchant's bank details are flagged."] if entry.amount > 0 else []
        if elsewhere and (booking := entry.booking()):
            entries.append(Booking(*booking, entry.effective_at))
        if not entry.rest:
            notes.append("The case closes.")
        else:
            left = format_money(abs(entry.rest), currency)
            notes.append(f"The amounts differ by {left}, and the case stays open for that.")
        return Consequences(tuple(notes), tuple(entries))

    async def unmatch(self, item: str, *, by: str, why: str, dry_run: bool = False) -> Unmatched:
        """Make an entry a case again. `item` is its id, its case, or what it is matched to."""
        matcher, entry_id = self.matcher, await self._entry_of(item)
        follows = await matcher.bus.submit(
            UnmatchEntry(actor=matcher.actor, entry_id=entry_id, by=by, why=why, dry_run=dry_run)
        )
        follows = follows.noting(*await matcher.shards.late_entry_notes(follows.dates))
        if not dry_run:
            await matcher.follow_up()
        return Unmatched(entry_id, entry_case_id(entry_id), follows)

    async def _entry_of(self, name: str) -> str:
        matcher, settings = self.matcher, self.matcher.settings
        if is_id(name, "cas"):
            name = (await matcher.bus.submit(ReadCase(case_id=name))).case.opened.subject
        if is_id(name, ENTRY) and book_of(name) == HOUSE and await matcher.read([name]):
            return name
        if is_id(name, "pyo") or (is_id(name, "jnl") and book_of(name) != HOUSE):
            raise in_a_merchants_book()
        async with matcher.shards.house() as connection:
            items = await queries.provider_payouts_called(connection, name)
        if any(is_id(name, kind) for kind in ("jnl", "lin")) and book_of(name) == HOUSE:
            items.append(name)
        accounts = [chart.BANK, *map(chart.bank, settings.bank_accounts)]
        accounts += map(chart.provider_settled, settings.providers)
        matches = tuple(Match(item, 0, account) for item in items for account in accounts)
        shown_by = await matcher.bus.submit(ReadConfirmations(matches=matches)) if matches else []
        found = sorted(set(filter(None, shown_by)))
        if len(found) == 1:
            return found[0]
        detail = f"item: several entries show it. Give one of {', '.join(found)}"
        if not found:
            detail = "item: is neither a statement's entry, nor its case, nor matched to one"
        raise invalid("invalid_request", detail, "item")

    async def finish(self, case: Case) -> None:
        if case.opened.kind == UNMATCHED_ENTRY:
            await self.matcher.finish(await self.matcher.read([case.opened.subject]))
        if not case.is_open:
            await self.matcher.review()


def _described(item: Item) -> str:
    if item.id.startswith(BATCH):
        return f"Payout batch {item.id.removeprefix(BATCH)}"
    return " ".join(
        filter(None, (item_title(item.id), item.provider and f"by {item.provider}", item.reference))
    )
