"""Fetching from a Stripe balance that the test writes, on a clock that it moves."""

import pytest

from domain.core.values import SECOND
from infra.providers.stripe.balance import Payout, Source, Transaction
from infra.providers.stripe.reader import ReadError
from reconciliation.fetching import stripe
from reconciliation.fetching.queue import FetchQueue, failing
from service.workers.settlement import line_poster_for
from tests.finance.support import at


def transaction(number, category, amount, created, available=None, source=None):
    return Transaction(
        id=f"txn_{number}",
        created=at(created) // SECOND,
        available_on=at(available or created) // SECOND,
        status="available",
        reporting_category=category,
        currency="USD",
        amount=amount,
        fee=0,
        net=amount,
        source=source,
    )


class Balance:
    """Its one payout, if it has one, pays out everything."""

    def __init__(self):
        self.transactions = []
        self.reconciliation_status = "in_progress"
        self.breaks_after = None

    async def created(self, since, until):
        for each in reversed(self.transactions):
            if since <= each.created * SECOND < until:
                yield each

    async def paid_out_by(self, payout_id):
        for count, each in enumerate(reversed(self.transactions)):
            if count == self.breaks_after:
                raise ReadError("timeout")
            yield each

    async def payout(self, payout_id):
        own, status = self.transactions[-1], self.reconciliation_status
        return Payout(
            id=payout_id,
            arrival_date=own.created,
            reconciliation_status=status,
            balance_transaction=own,
        )


@pytest.fixture
async def fetching(firm):
    with firm.service.installation.edit() as settings:
        settings["providers"]["a"]["fetch"] = True
    balance, queue = Balance(), FetchQueue(firm.service.database, "a")

    async def fetch(now):
        """As a process that has just started."""
        firm.set_time(now)
        await stripe.StripeFetcher(line_poster_for(firm.service, "a"), queue, balance).fetch_due()

    await fetch("2024-03-01T12:00Z")
    yield balance, fetch
    await firm.service.database.run("DELETE FROM fetches")


async def test_a_capture_is_released_and_booked_when_it_becomes_available(firm, fetching):
    balance, fetch = fetching
    book = await firm.merchant()
    payment_id = await firm.charge(book, 1_000)
    charge = Source(id="ch_1", object="charge", payment_intent=payment_id)
    balance.transactions.append(
        transaction(1, "charge", 1_000, "2024-03-01T12:00Z", "2024-03-05T00:00Z", charge)
    )

    await fetch("2024-03-04T23:59:59Z")
    assert await firm.balance(book) == (1_000, 0, 0)
    await fetch("2024-03-06T09:00Z")

    assert await firm.balance(book) == (0, 1_000, 0)
    released = await firm.sql("SELECT effective_at FROM entries WHERE kind = 'release'")
    assert released == [(at("2024-03-05T00:00Z"),)]


async def test_a_transaction_that_is_listed_late_is_still_found(firm, fetching):
    balance, fetch = fetching
    await fetch("2024-03-01T13:30Z")
    balance.transactions.append(transaction(1, "fee", -50, "2024-03-01T12:59Z"))

    await fetch("2024-03-01T14:00Z")

    assert await firm.sql("SELECT net FROM settlement_lines") == [(-50,)]


async def test_a_payout_whose_list_breaks_off_opens_no_case(firm, fetching, monkeypatch):
    monkeypatch.setattr(stripe, "LINES_PER_FILE", 2)
    balance, fetch = fetching
    payout = Source(id="po_1", object="payout", automatic=True)
    balance.transactions += [transaction(n, "topup", 100, "2024-03-01T12:10Z") for n in range(5)]
    balance.transactions.append(transaction(5, "payout", -500, "2024-03-01T12:20Z", source=payout))
    batches = "SELECT lines, payouts, remainder FROM settlement_batches"

    await fetch("2024-03-01T15:00Z")
    assert await firm.sql(batches) == []
    balance.reconciliation_status, balance.breaks_after = "completed", 4
    await fetch("2024-03-01T16:00Z")
    assert await firm.sql(batches) == [(2, 0, 200)]
    (failure,) = await firm.service.database.query(failing, "a", 9)
    assert (failure.id, failure.error) == ("po_1", "a read from Stripe failed: timeout")
    balance.breaks_after = None
    await fetch("2024-03-01T17:00Z")

    assert await firm.sql(batches) == [(6, 1, 0)]
    assert await firm.sql("SELECT kind FROM cases") == []
    assert await firm.service.database.query(failing, "a", 9) == []
