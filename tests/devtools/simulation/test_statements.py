"""The SQL of the regions' protocol does in memory what it does in PostgreSQL."""

import asyncio
from math import inf

from devtools.simulation.stores import statements
from tests.devtools.simulation.stores import Simulated, real_stores
from tests.devtools.simulation.support import runs
from tests.devtools.simulation.test_contract import row

_LEASE_END = "SELECT extract(epoch FROM region_until)"
_STANDING = "SELECT role, region.epoch"
_PROMOTED = {"epoch": 2, "term": 1, "actor": "test", "now": 5, "lossless": True}
_AT_THE_STANDBY = [
    ("SELECT region.epoch, events.epoch", None),
    ("SELECT position, hash", [[2, 7]]),
    ("SELECT FROM shard WHERE serving", None),
    ("UPDATE shard SET lease_until", [9]),
    ("UPDATE shard SET lease_until", [1]),
    ("UPDATE region SET events_offset", [4, 5, 99, 1]),
    ("UPDATE region SET events_offset", [6, 7, None, 1]),
    ("UPDATE region SET events_offset", [8, 9, 100, 9]),
    ("SELECT events_offset", None),
    ("SELECT renewals", None),
    ("UPDATE region SET silent_since", ["1 2 3 4", 5]),
    ("SELECT renewals", None),
    ("SELECT set_config('idle", ["10s"]),
    ("UPDATE region SET parcel = %s", [3, 1]),
    ("UPDATE region SET parcel = %s", [4, 9]),
    ("UPDATE region SET promised", [2]),
    ("UPDATE region SET promised", [1]),
    ("SELECT shard.position, greatest", None),
    ("WITH deposed", {"epoch": 5}),
    ("UPDATE relays SET position = %s", [9, "events", 0]),
    ("UPDATE relays SET position = %s", [8, "events", 0]),
    ("SELECT relays.position", ["events"]),
    ("UPDATE shard SET role = 'home'", _PROMOTED | {"term": 9}),
    ("UPDATE shard SET role = 'home'", _PROMOTED),
    ("UPDATE region SET epoch", _PROMOTED),
    ("INSERT INTO cuts", _PROMOTED),
    ("UPDATE relays SET position = least", None),
    ("SELECT relays.position", ["events"]),
    ("SELECT FROM shard WHERE serving", None),
]
_AT_THE_HOME = [
    ("SELECT pack()", [9]),
    ("SELECT pack()", [3]),
    ("SELECT pack()", [3]),
    ("SELECT number, lines", [0, 5]),
    ("SELECT number, lines", [4, 5]),
    ("WITH saved", {"published": 4, "done": 4, "keep": "1 hour", "spared": 5}),
    ("SELECT parcel_streamed", None),
    ("SELECT number, lines", [0, 5]),
    ("WITH deposed", {"epoch": 2}),
    ("WITH deposed", {"epoch": 3}),
]


def as_the_product_writes_them(monkeypatch):
    texts, run = {}, statements.run

    def noting(database, query, parameters):
        known = statements.beginning_of(query)
        # Of two that begin alike, the longer has the condition.
        texts[known] = max(query, texts.get(known, ""), key=len)
        return run(database, query, parameters)

    monkeypatch.setattr(statements, "run", noting)
    faults = "promotion region_cut_off stream_ack_lost stream_expired"
    for _ in runs(faults, paired=True, payments=4, seconds=3):
        if texts.keys() == statements.MEANINGS.keys():
            return texts
    raise AssertionError(f"No run uses {statements.MEANINGS.keys() - texts.keys()}.")


async def transcript(stores, texts):
    """What each statement returns, and how the region stands after it."""
    seen = []

    async def run(beginning, values):
        (query,) = (text for known, text in texts.items() if known.startswith(beginning))
        return await stores.sql(query, values)

    async def note(beginning, values):
        rows = await run(beginning, values)
        ((*before, lease_left, current_at),) = await run(_STANDING, None)
        # Only the number of rows is read of these.
        counted = beginning.startswith(("UPDATE region SET parcel", "UPDATE shard SET lease"))
        if beginning.startswith(("UPDATE shard SET role", "SELECT set_config")):
            rows = None
        result = len(rows) if counted else rows
        seen.append((beginning, result, before, round(lease_left, -8), current_at))

    await stores.become("standby")
    copying = await stores.take()
    await copying.allow_copying(1)
    await copying.append([row(1), row(2)])
    for step in _AT_THE_STANDBY:
        await note(*step)

    home = await stores.take()
    ((now,),) = await run("SELECT clock_timestamp()", None)
    for seconds, term in ((1_000, 9), (1_000, 3), (300, 3), (600, 3)):
        ((before,),) = await run(_LEASE_END, None)
        await note("UPDATE shard SET region_until", [seconds, now, seconds, 0, term])
        ((after,),) = await run(_LEASE_END, None)
        seen.append((before == -inf, after > before))
    await home.append([row(3, epoch=2)])
    await stores.change("a line")
    for step in _AT_THE_HOME:
        await note(*step)
    return seen


def test_each_statement_has_the_same_result_and_effect(postgres, monkeypatch):
    texts = as_the_product_writes_them(monkeypatch)

    async def on_postgresql():
        async with real_stores(postgres) as stores:
            return await transcript(stores, texts)

    simulated = Simulated()
    assert simulated.run(transcript(simulated, texts)) == asyncio.run(on_postgresql())
    tried = (*(step[0] for step in _AT_THE_STANDBY + _AT_THE_HOME), _STANDING)
    tried += ("SELECT clock_timestamp()", "UPDATE shard SET region_until", _LEASE_END)
    assert [known for known in texts if not known.startswith(tried)] == []
