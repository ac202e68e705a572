"""The read model of payouts, payout batches, and merchants' current bank details."""

from collections.abc import Iterator
from typing import Any

from domain.core.ids import book_of
from domain.payouts.batches import (
    BatchDrafted,
    PayoutBatch,
    PayoutsHeld,
    PayoutsRemoved,
    batch_id,
)
from domain.payouts.beneficiaries import (
    BankDetailsFlagged,
    Beneficiaries,
    BeneficiaryChanged,
    FlagCleared,
)
from domain.payouts.files import payout_reference
from domain.payouts.pay_runs import PayRun
from domain.payouts.payout import Payout, PayoutRequested
from domain.payouts.proposals import OutcomeProposal
from projections.model import Batch, ReadModel, insert, upsert

_SCHEMA = """
CREATE TABLE payouts (
    sequence   bigint NOT NULL,
    created_at bigint NOT NULL,
    amount     bigint NOT NULL,
    batch      bigint,
    corrections integer NOT NULL,
    revision   integer NOT NULL,
    id         text COLLATE "C" PRIMARY KEY,
    book       text COLLATE "C" NOT NULL,
    currency   text COLLATE "C" NOT NULL,
    stage      text NOT NULL,
    reason     text,
    reference  text COLLATE "C" NOT NULL,
    paid_to    text COLLATE "C",
    sources    json NOT NULL,
    marks      json NOT NULL
);
CREATE INDEX ON payouts (reference);
CREATE INDEX ON payouts (currency, batch) WHERE stage = 'batched';
CREATE INDEX ON payouts (book, sequence);
CREATE INDEX ON payouts (batch, id) WHERE batch IS NOT NULL;
CREATE INDEX ON payouts (currency, id) WHERE stage = 'requested';
CREATE INDEX ON payouts (book) WHERE stage = 'requested';

CREATE TABLE payout_batches (
    number         bigint PRIMARY KEY,
    created_at     bigint NOT NULL,
    total          bigint NOT NULL,
    run            bigint,
    bank_shortfall bigint,
    payouts        integer NOT NULL,
    awaits_run     boolean NOT NULL,
    sealed         boolean NOT NULL,
    needs_approval boolean NOT NULL,
    delivered      boolean NOT NULL,
    stage          text NOT NULL,
    currency       text NOT NULL,
    made_by        text NOT NULL,
    approved_by    text,
    file_digest    text,
    ticket         text,
    bank_status    text,
    file           json,
    lines          json NOT NULL
);
CREATE INDEX ON payout_batches (run) WHERE run IS NOT NULL;

CREATE TABLE pay_runs (
    number     bigint PRIMARY KEY,
    started_at bigint NOT NULL,
    closed     boolean NOT NULL,
    day        text NOT NULL,
    since      text,
    batches    json NOT NULL
);

-- Payouts that have left a batch. One that is held waits for another, and the rest fail.
CREATE TABLE struck_payouts (
    batch        bigint NOT NULL,
    held         boolean NOT NULL,
    id           text COLLATE "C" NOT NULL,
    struck_by    text NOT NULL,
    reason       text,
    approved_for text,
    PRIMARY KEY (batch, id)
);

CREATE TABLE payout_proposals (
    id         text COLLATE "C" PRIMARY KEY,
    status     text NOT NULL,
    decided_by text,
    proposed   json NOT NULL
);
CREATE INDEX ON payout_proposals (id) WHERE status IN ('awaiting_approval', 'approved');

CREATE TABLE beneficiary_changes (
    sequence   bigint NOT NULL,
    changed_at bigint NOT NULL,
    book       text COLLATE "C" NOT NULL,
    currency   text COLLATE "C" NOT NULL,
    digest     text COLLATE "C",
    changed_by text NOT NULL,
    actor      text NOT NULL,
    PRIMARY KEY (book, currency, sequence)
);

CREATE TABLE flagged_details (
    book       text COLLATE "C" NOT NULL,
    digest     text COLLATE "C" NOT NULL,
    payout_id  text COLLATE "C" NOT NULL,
    cause      text NOT NULL,
    code       text,
    correction text,
    PRIMARY KEY (book, digest)
);
"""
PAYOUT_FIELDS = (
    "id",
    "created_at",
    "amount",
    "currency",
    "stage",
    "batch",
    "reason",
    "corrections",
    "revision",
    "paid_to",
)


def _removals(batch: Batch) -> Iterator[dict[str, Any]]:
    batches = batch.changed(PayoutBatch)
    for removed in batch.events(PayoutsRemoved):
        row: dict[str, Any] = {"batch": batches[removed.stream].number, "held": False}
        row |= {"struck_by": removed.event.by, "reason": removed.event.reason}
        yield from (row | {"id": payout_id} for payout_id in removed.event.payout_ids)
    for held in batch.events(PayoutsHeld):
        row = {"batch": batches[held.stream].number, "held": True, "struck_by": held.event.by}
        for payout_id, _, digest in held.event.lines:
            yield row | {"id": payout_id, "approved_for": digest if held.event.approved else None}


async def _project(batch: Batch) -> None:
    requested = {logged.stream: logged.sequence for logged in batch.events(PayoutRequested)}
    payouts = [
        {
            "sequence": requested.get(payout.id, 0),
            "book": book_of(payout.id),
            "reference": payout_reference(payout.id),
            "sources": payout.sources,
            "marks": [mark.model_dump(exclude_none=True) for mark in payout.marks],
            **{name: getattr(payout, name) for name in PAYOUT_FIELDS},
        }
        for payout in batch.changed(Payout).values()
    ]
    await upsert(batch, "payouts", payouts, first_only=("sequence",))

    drafted = {logged.stream: logged.recorded_at for logged in batch.events(BatchDrafted)}
    batches = [
        each._asdict()
        | {
            "created_at": drafted.get(batch_id(each.number), 0),
            "stage": each.stage,
            "total": each.total,
            "payouts": len(each.lines),
            "file": each.file and each.file.model_dump(mode="json", exclude_none=True),
            "lines": [tuple(line) for line in each.lines],
        }
        for each in batch.changed(PayoutBatch).values()
    ]
    await upsert(batch, "payout_batches", batches, key=("number",), first_only=("created_at",))
    await insert(batch, "struck_payouts", list(_removals(batch)), "ON CONFLICT DO NOTHING")
    runs = [run._asdict() for run in batch.changed(PayRun).values()]
    await upsert(batch, "pay_runs", runs, key=("number",))
    proposals = [
        each._asdict() | {"proposed": each.proposed.model_dump(mode="json")}
        for each in batch.changed(OutcomeProposal).values()
    ]
    await upsert(batch, "payout_proposals", proposals)

    changes = [
        {
            "book": logged.book,
            "currency": logged.event.currency,
            "sequence": logged.sequence,
            "changed_at": logged.recorded_at,
            "digest": logged.event.digest,
            "changed_by": logged.event.by,
            "actor": logged.actor,
        }
        for logged in batch.events(BeneficiaryChanged)
    ]
    await insert(batch, "beneficiary_changes", changes)

    if logged_flags := batch.events(BankDetailsFlagged, FlagCleared):
        books = {
            logged.book: batch.changed(Beneficiaries)[logged.stream] for logged in logged_flags
        }
        query = "DELETE FROM flagged_details WHERE book = ANY(%s)"
        await batch.connection.execute(query, [list(books)])
        flags = [dict(x, book=book) for book, each in books.items() for x in each.flags.values()]
        await insert(batch, "flagged_details", flags)


MODEL = ReadModel(_SCHEMA, _project)
