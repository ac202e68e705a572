"""One idempotency key makes one transfer, although each book knows only its own."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from domain.core.refusals import RefusalError
from domain.ledger.funds import MerchantFunds
from domain.transfers.transfer import PLATFORM, Transfer, TransferTerms, delivery_of
from finance import transfers
from infra.regions.freeze import unchecked_loss
from projections.transfers import arrival, with_same_key
from tests.domain.marketplace import FAR, FARTHER, NEAR, SELLERS
from tests.domain.test_lost_transfers import LossyBooks


@pytest.fixture
def books(monkeypatch):
    monkeypatch.setattr(transfers, "read_funds", AsyncMock(return_value=MerchantFunds({}, {})))
    return LossyBooks()


def send(books, sender, recipient, amount=500):
    """Each request has a service of its own, and all have one key."""

    async def submit(command):
        await asyncio.sleep(0)
        return books.do(command)

    async def query(ask, *_):
        found = {stream: each.state for stream, each in books.aggregates.items()}
        found = {stream: each for stream, each in found.items() if type(each) is Transfer}
        if ask is with_same_key:
            return [x for x, each in found.items() if x == each.id and each.requested_by == "key"]
        copies = (delivery_of(each) for stream, each in found.items() if stream != each.id)
        return {arrival: next(copies, None), unchecked_loss: (0, 1)}.get(ask)

    service = transfers.TransferService(
        SimpleNamespace(submit=submit),
        [SimpleNamespace(query=query)] * 3,
        SimpleNamespace(seal=AsyncMock(return_value=None)),
        SimpleNamespace(need_second=lambda _: False),
    )
    terms = TransferTerms(sender=sender, recipient=recipient, amount=amount, currency="USD")
    return service.make("key", "once", terms, None)


async def test_concurrent_requests_with_one_key_and_different_books_book_one_transfer(books):
    requests = (send(books, PLATFORM, seller) for seller in SELLERS)
    answers = await asyncio.gather(*requests, return_exceptions=True)
    refusals = [each.code for each in answers if isinstance(each, Exception)]
    assert refusals == ["idempotency_key_reused"] * 2
    assert sorted(books.worth()) == [0, 0, 0, 500]


async def test_a_refused_request_leaves_its_key_free(books):
    with pytest.raises(RefusalError, match="funds cover"):
        await send(books, NEAR, FAR)
    assert (await send(books, PLATFORM, FAR)).transfer.status == "succeeded"


@pytest.mark.parametrize("other", [FARTHER, PLATFORM])
async def test_a_lost_transfers_key_cannot_be_used_for_another_recipient(books, other):
    books.transfer(PLATFORM, NEAR, 1_000)
    cut = len(books.log)
    await send(books, NEAR, FAR)
    books.lose({0: cut})

    with pytest.raises(RefusalError) as refusal:
        await send(books, NEAR, other)

    assert (refusal.value.code, books.worth()) == ("idempotency_key_reused", [0, 500, 500, 0])
    books.check_recovered()
