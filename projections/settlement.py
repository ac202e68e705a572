"""Settlement lines, their files, and the batches that they make up.

Amounts are minor units, positive when they come to us. Times are microseconds.

`settlement_lines` has one row for each line that its shard has claimed, however many files held it.

    state         matched    posted in the book of `payment_id`
                  booked     posted in the house book, to `account`
                  case       held in `unmatched:PROVIDER` until `case_id` ends
                  claimed    on its way to the book of `payment_id`
                  earlier    from before the cut-over, and not posted
                  dismissed  found to be no real line, and not posted
                  reversed   its import was taken back, or the first shard has taken it over
    kind, type    our word for it (`domain.settlement.lines.LineKind`), and the file's
    gross, fee, net, currency    as settled; the fee is positive when it is a cost
    date          the provider's own day for it; `effective_at` is what its entries carry
    batch, payout_date, provider_account    its payout, and when that should reach the bank
    case_id       its latest case, open or closed; a matched line can have one for its fee

A line's entries have its `id` as their source, followed by `/TURN` once it has been moved.

`settlement_batches` sums the lines of each batch and currency, and in the first shard those of all
shards. `remainder` is what has not been paid out: zero once the payout's own line, counted in
`payouts`, is in and the batch is right.

`settlement_files` has each imported file under its hash, and `dispute_refs` the ids by which a
line may name a dispute.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from domain.payments.payment import DisputeFundsMoved, DisputeUpdated, Payment
from domain.settlement.batch_parts import BatchPartCounted
from domain.settlement.claims import (
    ClaimedLine,
    LineBatched,
    LineClaimed,
    LineClaimedAgain,
    LineFlagged,
    LineMoved,
    LineReversed,
    LinesPosted,
    batch_id,
    line_id_of,
)
from domain.settlement.files import FileReceived, FileReceivedAgain, ImportedFile
from domain.settlement.gaps import RemainderCleared
from domain.settlement.handover import HandoverStarted
from projections.model import Batch, Logged, ReadModel, insert, upsert

_SCHEMA = """
CREATE TABLE settlement_lines (
    position         bigint NOT NULL,
    claimed_at       bigint NOT NULL,
    effective_at     bigint NOT NULL,
    gross            bigint NOT NULL,
    fee              bigint NOT NULL,
    net              bigint NOT NULL,
    date             date,
    payout_date      date,
    id               text COLLATE "C" PRIMARY KEY,
    provider         text COLLATE "C" NOT NULL,
    state            text NOT NULL,
    kind             text NOT NULL,
    type             text NOT NULL,
    currency         text NOT NULL,
    batch            text,
    provider_account text,
    payment_id       text COLLATE "C",
    account          text,
    case_id          text COLLATE "C",
    file_id          text COLLATE "C" NOT NULL
);
CREATE INDEX ON settlement_lines (file_id, position);
CREATE INDEX ON settlement_lines (provider, position) WHERE state = 'claimed';
CREATE INDEX ON settlement_lines (provider, position) WHERE case_id IS NOT NULL;
CREATE INDEX ON settlement_lines (effective_at);

CREATE TABLE settlement_batches (
    touched_at       bigint NOT NULL,
    lines            bigint NOT NULL,
    payouts          bigint NOT NULL,
    payout_date      date,
    id               text COLLATE "C" PRIMARY KEY,
    provider         text COLLATE "C" NOT NULL,
    provider_account text,
    batch            text NOT NULL,
    currency         text NOT NULL,
    remainder        numeric NOT NULL
) WITH (fillfactor = 50);

CREATE TABLE settlement_files (
    position    bigint NOT NULL,
    received_at bigint NOT NULL,
    lines       bigint NOT NULL,
    is_claimed  boolean NOT NULL,
    first_day   date,
    last_day    date,
    id          text COLLATE "C" PRIMARY KEY,
    provider    text NOT NULL,
    sha256      text NOT NULL,
    name        text NOT NULL,
    format      text NOT NULL,
    actor       text NOT NULL,
    status      text NOT NULL,
    proposal    json,
    reversal    json
);
CREATE INDEX ON settlement_files (position);

CREATE TABLE dispute_refs (
    ref        text COLLATE "C" NOT NULL,
    attempt_id text COLLATE "C" NOT NULL,
    PRIMARY KEY (ref, attempt_id)
);
"""

# After one of these, a line is no longer posted.
_RESTARTS = (LineReversed, LineClaimedAgain, HandoverStarted)
_LINE_EVENTS = (LineClaimed, LineMoved, LineBatched, LineFlagged, *_RESTARTS)
_MOVABLE = [
    "effective_at",
    "file_id",
    "provider_account",
    "currency",
    "gross",
    "fee",
    "net",
    "date",
    "payout_date",
    "kind",
    "type",
    "batch",
    "payment_id",
    "account",
    "case_id",
]
# Posting is recorded outside a line's own stream, so a later update must preserve `matched`.
_KEEP_MATCHED = (
    "ON CONFLICT (id) DO UPDATE SET "
    + "".join(f"{column} = excluded.{column}, " for column in _MOVABLE)
    + "position = greatest(settlement_lines.position, excluded.position), "
    + "claimed_at = greatest(settlement_lines.claimed_at, excluded.claimed_at), "
    + "state = CASE settlement_lines.state WHEN 'matched' THEN 'matched' ELSE excluded.state END"
)
_ADD_UP = """ON CONFLICT (id) DO UPDATE SET
    lines = settlement_batches.lines + excluded.lines,
    payouts = settlement_batches.payouts + excluded.payouts,
    remainder = settlement_batches.remainder + excluded.remainder,
    touched_at = greatest(settlement_batches.touched_at, excluded.touched_at),
    payout_date = greatest(settlement_batches.payout_date, excluded.payout_date)"""


async def _project(batch: Batch) -> None:
    await _project_lines(batch)
    await _project_files(batch)
    await insert(batch, "dispute_refs", list(_dispute_refs(batch)), "ON CONFLICT DO NOTHING")


async def _project_lines(batch: Batch) -> None:
    # A posting counts only if it came after the line was last claimed.
    restarts = {line_id_of(e.stream): e.position for e in batch.events(*_RESTARTS)}
    posted = {
        key
        for logged in batch.events(LinesPosted)
        for key in logged.event.line_ids
        if logged.position > restarts.get(key, 0)
    }
    if lines := batch.changed(ClaimedLine):
        first = {logged.stream: logged for logged in batch.events(LineClaimed, LineClaimedAgain)}
        new = {logged.stream for logged in batch.events(LineClaimed)}
        rows = [
            _line_row(claimed, *((e.position, e.recorded_at) if (e := first.get(key)) else (0, 0)))
            for key, claimed in lines.items()
        ]
        earlier = await _rows_before(batch, [x.id for key, x in lines.items() if key not in new])
        if restarts:
            await batch.connection.execute(
                "UPDATE settlement_lines SET state = 'reversed' WHERE id = ANY(%s)", [[*restarts]]
            )
        await insert(batch, "settlement_batches", _batch_changes(batch, rows, earlier), _ADD_UP)
        # Most lines are claimed and posted within one batch, and their rows are written once.
        for row in rows:
            if row["id"] in posted and row["state"] != "reversed":
                row["state"] = "matched"
                posted.remove(row["id"])
        await insert(batch, "settlement_lines", rows, _KEEP_MATCHED if earlier else "")
    if posted:
        await batch.connection.execute(
            # In this form the planner cannot choose the index of all claimed lines.
            "UPDATE settlement_lines SET state = 'matched'"
            " WHERE id = ANY(string_to_array(%s, ' ')) AND state NOT IN ('matched', 'reversed')",
            [" ".join(posted)],
        )
    for counted in batch.events(BatchPartCounted):
        await insert(batch, "settlement_batches", [_part_row(counted.event)], _ADD_UP)
    for logged in batch.events(RemainderCleared):
        await batch.connection.execute(
            "UPDATE settlement_batches SET remainder = remainder - %s WHERE id = %s",
            [logged.event.amount, logged.event.batch_id],
        )


def _part_row(counted: BatchPartCounted) -> dict[str, Any]:
    part = counted.part
    return {
        "id": part.batch_id,
        "provider": part.provider,
        "provider_account": part.account,
        "batch": part.batch,
        "currency": part.currency,
        "lines": counted.added_lines,
        "payouts": 0,
        "remainder": str(counted.added_net),
        "touched_at": part.touched_at,
        "payout_date": part.payout_date,
    }


def _line_row(claimed: ClaimedLine, position: int, claimed_at: int) -> dict[str, Any]:
    line, allocation = claimed.line, claimed.allocation
    return {
        "id": claimed.id,
        "position": position,
        "claimed_at": claimed_at,
        "effective_at": claimed.effective_at,
        "provider": claimed.provider,
        "state": allocation.state,
        "kind": line.kind,
        "type": line.type,
        "currency": line.currency,
        "gross": line.gross,
        "fee": line.fee,
        "net": line.net,
        "date": line.date,
        "batch": line.batch,
        "payout_date": line.payout_date,
        "provider_account": line.account,
        "payment_id": allocation.payment_id,
        "account": allocation.account,
        "case_id": claimed.case_id,
        "file_id": claimed.file_id,
    }


async def _rows_before(batch: Batch, line_ids: list[str]) -> Mapping[str, Mapping[str, Any]]:
    if not line_ids:
        return {}
    cursor = await batch.connection.execute(
        "SELECT id, row_to_json(settlement_lines) FROM settlement_lines"
        " WHERE id = ANY(string_to_array(%s, ' '))",
        [" ".join(line_ids)],
    )
    return dict(await cursor.fetchall())


def _batch_changes(
    batch: Batch, rows: list[dict[str, Any]], earlier: Mapping[str, Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """A line keeps its batch and account until it is claimed again. Its currency may change."""
    events = batch.events(*_LINE_EVENTS)
    touched = {line_id_of(logged.stream): logged.recorded_at for logged in events}
    changes: dict[tuple[str, str | None, str, str], dict[str, Any]] = {}

    def change_of(row: Mapping[str, Any], touched_at: int) -> dict[str, Any]:
        key = row["provider"], row["provider_account"], row["batch"], row["currency"]
        change = changes.get(key)
        if change is None:
            change = changes[key] = {
                "id": batch_id(*key),
                **dict(
                    zip(("provider", "provider_account", "batch", "currency"), key, strict=True)
                ),
                **dict.fromkeys(("lines", "payouts", "remainder", "touched_at"), 0),
                "payout_date": None,
            }
        change["touched_at"] = max(change["touched_at"], touched_at)
        if row["payout_date"]:
            change["payout_date"] = max(change["payout_date"] or "", row["payout_date"])
        return change

    for row in rows:
        for sign, state in ((1, row), (-1, earlier.get(row["id"]))):
            if state and state["batch"]:
                change = change_of(state, touched[row["id"]] if sign > 0 else 0)
                if state["state"] not in ("dismissed", "reversed"):
                    change["lines"] += sign
                    change["remainder"] += sign * state["net"]
                    change["payouts"] += sign * (state["kind"] == "payout")
    for left, moment in _batches_left(batch, earlier):
        change_of(left, moment)
    return [change | {"remainder": str(change["remainder"])} for change in changes.values()]


def _batches_left(
    batch: Batch, earlier: Mapping[str, Mapping[str, Any]]
) -> Iterator[tuple[dict[str, Any], int]]:
    """Yields a line's former row, and the time, whenever it may have left a settlement batch.

    The result does not depend on how the events are split into projection batches.
    """
    if not batch.events(LineMoved, LineClaimedAgain):
        return
    lines, rows = batch.changed(ClaimedLine), {key: dict(row) for key, row in earlier.items()}
    events: list[Logged[Any]] = batch.events(*_LINE_EVENTS)
    for logged in events:
        event, key = logged.event, line_id_of(logged.stream)
        was = rows.get(key)
        if type(event) is LineBatched and was:
            was |= {"batch": event.batch, "payout_date": event.payout_date}
        elif line := getattr(event, "line", None):
            rows[key] = _line_row(lines[logged.stream]._replace(line=line), 0, 0)
            if was and was["batch"]:
                yield was, logged.recorded_at


async def _project_files(batch: Batch) -> None:
    first = {logged.stream: logged for logged in batch.events(FileReceived, FileReceivedAgain)}
    rows = [
        {
            "id": key,
            "position": first[key].position if key in first else 0,
            "received_at": first[key].recorded_at if key in first else 0,
            "actor": first[key].actor if key in first else "",
            "is_claimed": state.is_claimed,
            "status": state.status,
            "proposal": state.proposal and state.proposal.model_dump(),
            "reversal": state.reversal and state.reversal.model_dump(),
            **dict(state.received),
        }
        for key, state in batch.changed(ImportedFile).items()
    ]
    await upsert(batch, "settlement_files", [row for row in rows if row["id"] in first])
    rest = [row for row in rows if row["id"] not in first]
    await upsert(batch, "settlement_files", rest, first_only=("position", "received_at", "actor"))


def _dispute_refs(batch: Batch) -> Iterator[dict[str, str]]:
    for updated in batch.events(DisputeUpdated):
        yield {"ref": updated.event.provider_ref, "attempt_id": updated.event.approval}
    for moved in batch.events(DisputeFundsMoved):
        for dispute in batch.changed(Payment)[moved.stream].disputes:
            if dispute.id == moved.event.dispute_id:
                for ref in moved.event.aliases:
                    yield {"ref": ref, "attempt_id": dispute.latest.approval}


MODEL = ReadModel(_SCHEMA, _project)
