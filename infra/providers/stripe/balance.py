"""Reads Stripe's balance transactions and payouts, within its rate limit."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from decimal import Decimal
from typing import Annotated

from pydantic import Field

from domain.core.values import SECOND, Instant
from infra.providers.connection import Connection
from infra.providers.stripe.adapter import open_transport
from infra.providers.stripe.objects import Currency, Page, Seconds
from infra.providers.stripe.reader import Reader
from infra.providers.stripe.requests import Form, object_path
from infra.providers.transport import Deadline, Reply, Transport
from infra.providers.wire import Code, Id, MaybeCode, MaybeId, Wire

_PATH = "/v1/balance_transactions"
_BACKOFF_SECONDS = (0.1, 0.5, 2, 8)


class Source(Wire):
    """What caused a transaction: a charge, a refund, a dispute, a payout or anything else."""

    id: Id
    object: MaybeCode = None
    amount: int | None = None
    amount_captured: int | None = None
    currency: Currency | None = None
    charge: MaybeId = None
    payment_intent: MaybeId = None
    metadata: dict[str, str] | None = Field(default=None, repr=False)
    arrival_date: Seconds | None = None
    automatic: bool | None = None


class Transaction(Wire):
    id: Id
    created: Seconds
    available_on: Seconds
    status: Code
    reporting_category: Code
    balance_type: MaybeCode = None
    currency: Currency
    amount: int
    fee: int
    net: int
    exchange_rate: Annotated[Decimal, Field(gt=0, strict=False)] | None = None
    source: Source | Id | None = None


class Payout(Wire):
    id: Id
    arrival_date: Seconds
    reconciliation_status: Code
    balance_transaction: Transaction


class _PatientReader(Reader):
    """Takes a permit for each request, and waits out a 429 so that a long list keeps its place."""

    def __init__(self, transport: Transport, permit: Callable[[], Awaitable[None]]) -> None:
        super().__init__(transport)
        self._permit = permit

    async def fetch(self, path: str, query: Form, deadline: Deadline | None = None) -> Reply:
        pauses = iter(_BACKOFF_SECONDS)
        while True:
            await self._permit()
            reply = await super().fetch(path, query, deadline)
            if reply.status != 429 or (seconds := next(pauses, None)) is None:
                return reply
            await asyncio.sleep(seconds)


class Balance:
    """One account's balance. Its lists are newest first, and raise `ReadError` if cut short."""

    def __init__(self, connection: Connection, permit: Callable[[], Awaitable[None]]) -> None:
        self._transport = open_transport(connection)
        self._reader = _PatientReader(self._transport, permit)

    def created(self, since: Instant, until: Instant) -> AsyncIterator[Transaction]:
        return self._list({"created[gte]": since // SECOND, "created[lt]": until // SECOND})

    def paid_out_by(self, payout_id: str) -> AsyncIterator[Transaction]:
        """Stripe refuses this for a manual payout."""
        return self._list({"payout": payout_id})

    async def payout(self, payout_id: str) -> Payout:
        query = {"expand[0]": "balance_transaction"}
        return await self._reader.one(Payout, object_path("payouts", payout_id), query)

    async def check(self) -> None:
        for path, more in ((_PATH, {"expand[0]": "data.source"}), ("/v1/payouts", {})):
            await self._reader.one(Page[Wire], path, {"limit": 1, **more})

    async def close(self) -> None:
        await self._transport.close()

    async def _list(self, query: Form) -> AsyncIterator[Transaction]:
        expanded = {**query, "expand[0]": "data.source"}
        async for page in self._reader.pages(Page[Transaction], _PATH, expanded):
            for transaction in page:
                # Money that enters or leaves another balance, such as Issuing's, shows here too.
                if transaction.balance_type in (None, "payments"):
                    yield transaction
