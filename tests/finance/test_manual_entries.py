"""Manual journal entries, write-offs and the release of reserves, on a clock that is told."""

from dataclasses import dataclass
from functools import partial

import pytest

from domain.core.ids import HOUSE
from domain.core.refusals import RefusalError
from domain.ledger.chart import ADJUSTMENTS, AVAILABLE, BANK, CHART, HELD
from domain.ledger.entries import Posting, move
from domain.merchants.keys import IssueKey
from domain.merchants.pricing import RollingReserve
from domain.payments.commands import PaymentCommand
from domain.settlement.items import items_of
from domain.settlement.releasing import settle_items
from finance.audit import models
from finance.manual_entries import EntryRequest
from finance.payouts.exporting import Signatory
from finance.reports import journal
from finance.reports.beancount import beancount
from finance.reports.calendar import Span, parse_day
from service import finance
from service.workers.reserves import release_due
from tests.finance.support import ANN, BOB, beancount_balances

TIED = {"provider_receivable:a", "unmatched:a", "suspense", "in_transit"}


@dataclass(frozen=True, kw_only=True)
class SettleCapture(PaymentCommand):
    def decide(self, decision):
        context = self.context(decision)
        settle_items(context, list(items_of(context.state)), "a line", decision.now)


@pytest.fixture
def entries(firm):
    return finance.manual_entries_of(firm.service)


def asked(key, day=None):
    return EntryRequest(ANN, key, "Bank charge", day)


def charge(amount):
    return move(amount, "USD", debit=ADJUSTMENTS, credit=BANK)


async def refusal(work):
    with pytest.raises(RefusalError) as caught:
        await work
    return caught.value.code


async def bank_on(firm, day):
    async with finance.snapshot_of(firm.service) as snapshot:
        totals = await snapshot.totals(snapshot.calendar.end_of(parse_day(day, "day")))
    return totals.get((BANK, "USD"), 0)


async def test_every_platform_account_is_open_but_the_control_accounts(firm, entries):
    for name, definition in CHART.items():
        account = name + "a" if name.endswith(":") else name
        other = ADJUSTMENTS if account == BANK else BANK
        posting = entries.post(asked(account), move(5, "USD", debit=account, credit=other))
        if definition.is_merchants:
            assert await refusal(posting) == "merchant_account"
        elif account == "bank:a":
            assert await refusal(posting) == "unknown_account"
        elif account in TIED:
            assert await refusal(posting) == "control_account"
        else:
            assert (await posting).document["status"] == "booked"
    for account in ("typo", "provider_fees:z", "provider_fees", "other_system:", "bank:main"):
        postings = move(5, "USD", debit=account, credit=BANK)
        assert await refusal(entries.post(asked("bad"), postings)) == "unknown_account"
    mixed = [Posting(BANK, "USD", 5), Posting(ADJUSTMENTS, "EUR", -5)]
    assert await refusal(entries.post(asked("bad"), mixed)) == "entry_unbalanced"
    for idle in (charge(0), move(5, "USD", debit=BANK, credit=BANK)):
        assert await refusal(entries.post(asked("bad"), idle)) == "invalid_request"


async def test_no_entry_reaches_a_closed_period(firm, entries):
    small = (await entries.post(asked("small", "2024-02-28"), charge(100))).document
    large = (await entries.post(asked("large", "2024-02-28"), charge(20_000))).document
    await firm.close("2024-02-28")

    assert await refusal(entries.post(asked("late", "2024-02-28"), charge(1))) == "period_closed"
    assert await refusal(entries.post(asked("soon", "2024-03-02"), charge(1))) == "invalid_request"
    assert await refusal(entries.reverse(asked("r", "2024-02-27"), small["id"])) == "period_closed"
    assert (await entries.post(asked("small", "2024-02-28"), charge(100))).replayed
    approved = await entries.approve(BOB, large["id"])
    await entries.reverse(asked("r"), small["id"])

    assert "booked on 2024-02-29" in approved.follows.notes[-1]
    days = ("2024-02-28", "2024-02-29", "2024-03-01")
    assert [await bank_on(firm, day) for day in days] == [-100, -20_100, -20_000]


async def test_an_entry_is_reversed_once_and_a_large_reversal_waits_too(firm, entries):
    entry_id = (await entries.post(asked("large"), charge(10_001))).document["id"]
    assert await refusal(entries.reverse(asked("early"), entry_id)) == "entry_not_reversible"
    assert await refusal(entries.approve(ANN, entry_id)) == "second_approver_needed"
    await entries.approve(BOB, entry_id)
    assert await refusal(entries.reject(BOB, entry_id)) == "proposal_decided"
    assert await refusal(entries.reverse(asked("r", "2024-02-29"), entry_id)) == "invalid_request"

    first = (await entries.reverse(asked("first"), entry_id)).document["id"]
    assert await refusal(entries.reverse(asked("second"), entry_id)) == "entry_not_reversible"
    await entries.reject(ANN, first)
    assert await refusal(entries.approve(BOB, first)) == "proposal_decided"
    second = (await entries.reverse(asked("second"), entry_id)).document["id"]
    assert await bank_on(firm, "2024-03-01") == -10_001
    await entries.approve(BOB, second)
    await entries.approve(BOB, second)

    assert await bank_on(firm, "2024-03-01") == 0
    original = await entries.get(entry_id)
    assert (original["status"], original["reversal_id"]) == ("reversed", second)
    for each in (entry_id, second):
        assert await refusal(entries.reverse(asked("third"), each)) == "entry_not_reversible"


async def test_one_credentials_small_entries_add_up_over_a_day(firm, entries):
    own, other = [await firm.do(IssueKey(book=HOUSE, role="admin", digest=x)) for x in "ab"]
    made = await firm.do(IssueKey(actor=own.id, book=HOUSE, role="admin", digest="c"))

    async def post(key, name, postings):
        request = EntryRequest(Signatory(key.id, "Eve"), name, "Bank charge")
        return (await entries.post(request, postings)).document["status"]

    euros = move(6_000, "EUR", debit=ADJUSTMENTS, credit=BANK)
    for name in (None, "first", "first"):
        assert await post(own, name, charge(6_000)) == "booked"
    for key, name in ((own, None), (own, "second"), (made, "third")):
        assert await post(key, name, [*euros, *charge(4_001)]) == "awaiting_approval"
    assert await post(made, "rest", [*euros, *charge(4_000)]) == "booked"
    assert await post(other, "another's", charge(6_000)) == "booked"
    firm.set_time("2024-03-02T00:00Z")
    assert await post(own, "next day", charge(6_000)) == "booked"


async def test_the_journal_and_its_export_say_what_an_entry_is_for(firm, entries):
    await entries.post(asked("k"), charge(5))
    rows = await firm.report(journal.postings, span=Span())
    assert [(row["kind"], row["reference"]) for row in rows] == [
        ("manual_entry", "Bank charge")
    ] * 2
    exported = await firm.text(partial(beancount, span=Span()))
    assert ("Bank charge" in exported, len(beancount_balances(exported))) == (True, 2)


async def test_no_more_than_the_debt_is_written_off_even_if_it_shrinks_meanwhile(firm, entries):
    book = await firm.merchant()
    assert await refusal(entries.write_off(asked("k"), book, "USD", None)) == "no_debt"
    await firm.fund(book, -900)
    assert await refusal(entries.write_off(asked("k"), book, "USD", 901)) == "amount_too_large"
    whole = (await entries.write_off(asked("whole"), book, "USD", None)).document["id"]
    part = (await entries.write_off(asked("part"), book, "USD", 500)).document["id"]

    await firm.charge(book, 300)
    assert await refusal(entries.approve(BOB, whole)) == "debt_changed"
    assert (await entries.write_off(asked("whole"), book, "USD", None)).replayed
    assert "The merchant then owes 1.00 USD." in (await entries.approve(BOB, part)).follows.notes
    assert await firm.balance(book) == (300, -400, 0)
    await entries.approve(BOB, (await entries.reverse(asked("back"), part)).document["id"])
    assert await firm.balance(book) == (300, -900, 0)


async def test_the_audit_finds_held_money_and_manual_entries_that_nothing_explains(firm, entries):
    await entries.post(asked("k"), charge(5))
    book = await firm.merchant()
    house, own = firm.service.at(HOUSE).reads, firm.service.at(book).reads
    assert await house.query(models.compare_manual_entries_with_ledger) == []

    await firm.sql("UPDATE manual_entries SET status = 'rejected'")
    await firm.post(book, move(7, "USD", debit=AVAILABLE, credit=HELD))

    found = await house.query(models.compare_manual_entries_with_ledger)
    found += await own.query(models.compare_reserves_with_ledger)
    assert [problem[0] for problem in found] == ["manual_entry_differs", "held_differs"]


async def test_the_worker_releases_each_merchants_day_when_it_is_due(firm):
    books = [await firm.merchant(reserve=RollingReserve(rate_ppm=100_000, days=n)) for n in (1, 2)]
    for book in books:
        await firm.do(SettleCapture(payment_id=await firm.charge(book, 1_000)))

    async def available_on(time):
        firm.set_time(time)
        for shard in firm.service.shards:
            await release_due(shard.bus, shard.reads, firm.clock)
            assert await shard.reads.query(models.compare_reserves_with_ledger) == []
        return [(await firm.balance(book))[1] for book in books]

    assert await available_on("2024-03-01T23:59Z") == [900, 900]
    assert await available_on("2024-03-02T00:00Z") == [1_000, 900]
    assert await available_on("2024-06-01T00:00Z") == [1_000, 1_000]
