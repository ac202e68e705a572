"""Which bank details a batch pays to, and how they differ from those that an approver last saw.

They are compared with the merchant's last approved batch, not its last payout. Otherwise one small
payout, which needs no approval, would make new details look familiar.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from domain.core.ids import book_of
from domain.core.values import Instant, rfc3339
from domain.payouts.batches import PayoutBatch
from domain.payouts.beneficiaries import UNKNOWN
from infra.projector.reads import Reads
from infra.security.beneficiaries import BankDetails, BeneficiaryStore
from projections import payout_queries

Row = Mapping[str, Any]


def shown(change: Row, details: BankDetails | None) -> dict[str, Any]:
    """Mask an account, leaving only enough to recognize it."""
    return {
        "name": details.name if details else None,
        "account_ends_in": details.ends_in if details else None,
        "given_by": change["changed_by"],
        "given_with": change["actor"],
        "given_at": rfc3339(change["changed_at"]),
    }


async def details_for_review(
    shards: Sequence[Reads], store: BeneficiaryStore, batch: PayoutBatch, made_at: Instant
) -> dict[tuple[str, str], dict[str, Any]]:
    """Return the details of each line of the batch, keyed by book and digest."""
    histories: dict[str, list[Row]] = {book_of(line.payout_id): [] for line in batch.lines}
    for shard in shards:
        async with shard.fresh() as connection:
            for change in await payout_queries.changes_for(connection, batch):
                histories[change["book"]].append(change)
    approved = await _last_approved(shards, batch)
    paid_to = {(book_of(line.payout_id), line.beneficiary) for line in batch.lines}
    earlier = {
        (book, digest): approved.get(book) or _digest_before(histories[book], digest)
        for book, digest in paid_to
    }
    found = await store.find(paid_to | {(at[0], old) for at, old in earlier.items() if old})
    # A batch recovered from a bank file may use details that this log never recorded.
    unknown = {"changed_by": UNKNOWN, "actor": UNKNOWN, "changed_at": made_at}

    def account(book: str, digest: str) -> dict[str, Any]:
        given = [change for change in histories[book] if change["digest"] == digest]
        return shown(given[-1] if given else unknown, found.get((book, digest)))

    def review(book: str, digest: str) -> dict[str, Any]:
        old, is_changed = earlier[book, digest], approved.get(book) != digest
        document = account(book, digest) | {"details_changed": is_changed, "previous": None}
        if is_changed and old:
            fields = differences(found.get((book, old)), found.get((book, digest)))
            document["previous"] = account(book, old) | {"changed_fields": fields}
        latest = histories[book][-1] if histories[book] else None
        replaced_at = latest["changed_at"] if latest and latest["digest"] != digest else None
        return document | {"replaced_at": replaced_at and rfc3339(replaced_at)}

    return {at: review(*at) for at in paid_to}


async def most_unreviewed(shards: Sequence[Reads], batch: PayoutBatch) -> int:
    """Among merchants with details that no approver has seen, the most paid without approval."""
    approved = await _last_approved(shards, batch)
    paid_to = ((book_of(line.payout_id), line.beneficiary) for line in batch.lines)
    books = [book for book, digest in paid_to if approved.get(book) != digest]
    numbers = await shards[0].query(payout_queries.needing_approval, batch.currency)
    totals = [0]
    for shard in shards:
        totals += await shard.query(payout_queries.totals_outside, books, batch, numbers)
    return max(totals)


async def _last_approved(shards: Sequence[Reads], batch: PayoutBatch) -> dict[str, str]:
    """For each of its merchants, the digest in the latest earlier batch that was approved."""
    numbers = await shards[0].query(payout_queries.approved_before, batch)
    latest: dict[str, int] = {}
    for shard in shards:
        latest |= await shard.query(payout_queries.latest_in_batches, batch, numbers)
    lines = await shards[0].query(payout_queries.lines_of, set(latest.values()))
    return {book_of(x.payout_id): x.beneficiary for x in lines if x.payout_id in latest}


def _digest_before(history: Sequence[Row], digest: str) -> str | None:
    """The digest of the different details that were in force before these."""
    before = other = None
    for change in history:
        if change["digest"] == digest:
            before = other
        elif change["digest"]:
            other = change["digest"]
    return before


def differences(old: BankDetails | None, new: BankDetails | None) -> list[str]:
    """Name the fields that differ, because two accounts can end in the same four digits."""
    if old is None or new is None:
        return []
    return [name for name in BankDetails.model_fields if getattr(old, name) != getattr(new, name)]
