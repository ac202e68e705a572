"""A real installation in this process, on a clock that moves only when told."""

import asyncio
import csv
import io
import itertools
import json
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from beancount import loader

from domain.core.decision import Command, Decision
from domain.core.ids import derive_id, new_merchant_id
from domain.core.values import to_instant
from domain.ledger.chart import AVAILABLE, BANK
from domain.ledger.entries import Entry, Posting, move
from domain.ledger.journal import balance_id, post
from domain.merchants.merchant import CreateMerchant, MerchantProfile
from domain.payments.commands import TakePayment
from domain.payments.provider_events import ApplyProviderEvent
from domain.payments.providers import AttemptEvent, ProviderResponse
from domain.payments.request import PaymentRequest
from domain.payments.worker_commands import RecordResponse
from domain.payouts.payout import PAYOUT
from finance.payouts.exporting import Signatory
from finance.reports.calendar import parse_period
from finance.reports.formats import rendered
from infra.security.beneficiaries import BankDetails
from projections import ledger
from service import finance

ANN, BOB = Signatory("test", "Ann Archer"), Signatory("test", "Bob Baker")
IBAN, OTHER_IBAN = "DE89370400440532013000", "GB82WEST12345698765432"


def at(text):
    return to_instant(datetime.fromisoformat(text))


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


@dataclass(frozen=True, kw_only=True)
class PostAnyEntry(Command[None]):
    book: str
    source: str
    postings: tuple[Posting, ...]
    effective_at: int | None = None

    def streams(self):
        return (balance_id(self.book),)

    def decide(self, decision: Decision) -> None:
        effective_at = self.effective_at
        entry = Entry("adjustment", self.postings)
        post(decision, self.book, self.source, entry, effective_at=effective_at)


class Clock:
    def __init__(self):
        self.now = at("2024-03-01T12:00Z")

    def __call__(self):
        return self.now


class Firm:
    def __init__(self, service, clock, traffic, provider_calls):
        self.service = service
        self.clock = clock
        self.traffic = traffic
        self.provider_calls = provider_calls
        self.do = service.bus.submit
        self.payout_service = finance.payout_service_of(service)
        self.outcomes = finance.payout_outcomes(service)
        self._keys = itertools.count(1)
        self._shards = itertools.cycle(reversed(range(len(service.shards))))

    def set_time(self, text):
        self.clock.now = at(text)

    async def merchant(self, name="Shop", **profile):
        key = next(self._keys)
        profile = MerchantProfile(name=name, **profile)
        book = new_merchant_id(next(self._shards), f"{key:010x}")
        await self.do(CreateMerchant(merchant_id=book, profile=profile, key_digest=str(key)))
        return book

    async def post(self, book, postings, effective_at=None):
        source = str(next(self._keys))
        await self.do(
            PostAnyEntry(book=book, source=source, postings=postings, effective_at=effective_at)
        )

    async def fund(self, book, amount, currency="USD", effective_at=None):
        await self.post(book, move(amount, currency, debit=BANK, credit=AVAILABLE), effective_at)

    async def payee(self, funds=100_000, currency="USD", iban=IBAN):
        book = await self.merchant()
        await self.fund(book, funds, currency)
        await self.payout_service.set_beneficiary(
            ANN, book, currency, BankDetails(name="Shop", iban=iban)
        )
        return book

    async def payout(self, book, amount, currency="USD"):
        payout_id = derive_id(PAYOUT, book, str(next(self._keys)))
        await self.payout_service.request("test", payout_id, amount, currency)
        return payout_id

    async def pay(self, book, amount, currency="USD", via="a", **fields):
        payment_id = derive_id("pay", book, str(next(self._keys)))
        tokens = dict.fromkeys(via, "token")
        request = PaymentRequest(amount=amount, currency=currency, tokens=tokens, **fields)
        await self.do(TakePayment(payment_id=payment_id, request=request))
        return payment_id

    async def answer(self, payment_id, outcome, **fields):
        provider_call = self.provider_calls.pop(payment_id)
        command = RecordResponse(
            payment_id=payment_id,
            attempt_id=provider_call.attempt.id,
            kind=provider_call.kind,
            sends=provider_call.attempt.sends,
            decided_at=provider_call.decided_at,
            answer=ProviderResponse(outcome=outcome, **fields),
        )
        await self.do(command)

    async def hear_of_capture(self, attempt_id, amount):
        answer = ProviderResponse(outcome="approved", provider_ref=attempt_id, captured=amount)
        facts = {"reference": attempt_id, "amount": amount, "currency": "USD"}
        report = AttemptEvent(action="authorize", answer=answer, **facts)
        await self.do(ApplyProviderEvent(attempt_id=attempt_id, provider="a", report=report))

    async def charge(self, book, amount, *args, **fields):
        payment_id = await self.pay(book, amount, *args, **fields)
        await self.answer(payment_id, "approved", provider_ref=payment_id, captured=amount)
        return payment_id

    async def balance(self, book, currency="USD"):
        async with self.service.at(book).reads.fresh() as connection:
            balances = await ledger.balances(connection, book)
        return next(tuple(each)[1:4] for each in balances if each.currency == currency)

    async def sql(self, query, *values):
        """On every shard."""
        rows = []
        for shard in self.service.shards:
            async with shard.reads.fresh() as connection:
                cursor = await connection.execute(query, values or None)
                rows += await cursor.fetchall() if cursor.description else []
        return rows

    async def close(self, period):
        return await finance.close(self.service, ANN, parse_period(period, "period"))

    async def text(self, write):
        with await finance.produce(self.service, write) as file:
            return file.read().decode()

    async def render(self, form, make, **options):
        return await self.text(rendered(partial(make, **options), form))

    async def report(self, make, **options):
        return json.loads(await self.render("json", make, **options))["data"]


def net(trial_balance):
    return {
        (row["account"], row["currency"]): row["debit"] - row["credit"]
        for row in trial_balance
        if row["account"] != "total"
    }


def beancount_balances(text):
    """As Beancount itself adds them up, having found no fault."""
    entries, errors, _ = loader.load_string(text)
    assert errors == []
    balances = Counter()
    for entry in entries:
        for posting in getattr(entry, "postings", ()):
            balances[posting.account, posting.units.currency] += posting.units.number
    return balances


async def in_waves(work, size=500):
    results = []
    work = iter(work)
    while wave := list(itertools.islice(work, size)):
        results += await asyncio.gather(*wave)
    return results
