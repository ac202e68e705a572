"""What batching and exporting ask of the read models, answered from those in memory.

Each function has the name and the parameters of the query that it stands in for.
"""

from collections.abc import Collection, Iterable
from hashlib import sha256
from typing import Any

from devtools.simulation.stores.database import Database
from domain.core.ids import book_of
from domain.merchants.merchant import Merchant
from domain.payouts.batches import PayoutBatch, PayoutsHeld, PayoutsRemoved, batch_id
from domain.payouts.beneficiaries import Beneficiaries, beneficiaries_id
from domain.payouts.files import payout_reference
from domain.payouts.payout import Payout
from infra.event_store.mapper import decode
from infra.security.beneficiaries import BankDetails
from projections.funds import Connect
from projections.paging import Page, PageRequest

_DETAILS = {
    "iban": BankDetails(name="Shop", iban="DE89370400440532013000"),
    "routing_number": BankDetails(name="Shop", routing_number="011000015", account_number="555012"),
}


class OneBankAccount:
    """Stands in for `BeneficiaryStore`. Every merchant has the same account in a currency."""

    def __init__(self, *_: object) -> None:
        pass

    def digest(self, text: str) -> str:
        return sha256(text.encode()).hexdigest()

    async def all_of(self, wanted: Collection[Any]) -> dict[Any, BankDetails]:
        return {key: _DETAILS[key[1]] for key in wanted if key[1] in _DETAILS}

    find = all_of


def _payouts(database: Database) -> list[dict[str, Any]]:
    rows = []
    for payout in sorted(database.models.all(Payout), key=lambda x: (x.currency, x.id)):
        book = book_of(payout.id)
        known = database.models.find(beneficiaries_id(book), Beneficiaries)
        digest = known and known.digests.get(payout.currency)
        merchant = database.models.find(book, Merchant)
        suspended = merchant is not None and merchant.profile.payouts_enabled is False
        paid_to = digest if payout.stage == "requested" else payout.paid_to
        holds = {"suspended": suspended, "flagged": known is not None and paid_to in known.flags}
        rows.append(payout._asdict() | {"book": book, "beneficiary": digest} | holds)
    return rows


async def waiting(database: Database, after: tuple[str, str], limit: int) -> list[dict[str, Any]]:
    rows = (row for row in _payouts(database) if row["stage"] == "requested")
    return [row for row in rows if (row["currency"], row["id"]) > after][:limit]


async def batched_after(database: Database, number: int) -> list[dict[str, Any]]:
    return [x for x in _payouts(database) if x["stage"] == "batched" and x["batch"] > number]


async def payouts_by_id(database: Database, ids: list[str]) -> list[dict[str, Any]]:
    return [row for row in _payouts(database) if row["id"] in ids]


async def batches(database: Database, page: PageRequest, only: int | None = None) -> Page:
    found = [x for x in database.models.all(PayoutBatch) if only in (None, x.number)]
    found.sort(key=lambda batch: -batch.number)
    return Page([batch._asdict() for batch in found[: page.limit]], None)


async def by_reference(database: Database, references: list[str]) -> list[dict[str, Any]]:
    return [row for row in _payouts(database) if payout_reference(row["id"]) in references]


async def exported(database: Database, numbers: list[int]) -> list[dict[str, Any]]:
    found = (x for x in database.models.all(PayoutBatch) if x.number in numbers and x.file_digest)
    return [batch._asdict() for batch in sorted(found, key=lambda batch: batch.number)]


async def sharing_traces(database: Database, first: int) -> list[int]:
    return [first]


async def batch_stages(database: Database) -> dict[int, str]:
    return {batch.number: batch.stage for batch in database.models.all(PayoutBatch)}


async def undelivered(database: Database) -> list[int]:
    due = (x for x in database.models.all(PayoutBatch) if x.stage not in ("drafted", "empty"))
    return sorted(batch.number for batch in due if not batch.delivered)


async def removed_from_batches(
    database: Database, number: int | None = None
) -> dict[str, dict[str, Any]]:
    numbers = {batch_id(x.number): x.number for x in database.models.all(PayoutBatch)}
    found: list[dict[str, Any]] = []
    for row in database.log.rows[: database.models.position]:
        if row.topic in (PayoutsRemoved.topic, PayoutsHeld.topic):
            event: Any = decode(row.topic, row.state)
            held = type(event) is PayoutsHeld
            removal = {"batch": numbers[row.stream], "held": held, "struck_by": event.by}
            if held:
                for payout_id, _, digest in event.lines:
                    approved_for = digest if event.approved else None
                    found.append(removal | {"id": payout_id, "approved_for": approved_for})
            else:
                found += [removal | {"id": x, "reason": event.reason} for x in event.payout_ids]
    found.sort(key=lambda removal: removal["batch"])
    return {removal["id"]: removal for removal in found if number in (None, removal["batch"])}


async def changes_for(database: Database, batch: PayoutBatch) -> list[dict[str, Any]]:
    """No merchant of a run changes its bank details."""
    return []


async def funds(connect: Connect, query: str, books: Iterable[str]) -> list[tuple[Any, ...]]:
    """Stands in for both of `read_funds`'s queries. No merchant of a run has sub-accounts."""
    rows: list[tuple[Any, ...]] = []
    for book in sorted(books):
        if "FROM merchants" in query:
            rows.append((book, None, None))
            continue
        database: Any
        async with connect(book) as database:
            own = [x for x in _payouts(database) if (x["book"], x["stage"]) == (book, "requested")]
            for row in database.models.balances(book):
                unbatched = sum(x["amount"] for x in own if x["currency"] == row["currency"])
                parts = (row["pending"], row["available"], row["held"])
                rows.append((book, row["currency"], *parts, unbatched))
    return rows


async def epoch(database: Database) -> int:
    return database.log.epoch
