"""Two regions within the test's process, on real databases. Nothing happens unless it is called."""

import asyncio
import uuid
from collections import defaultdict
from contextlib import aclosing, suppress
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import orjson

from api.http.region_calls import RegionCalls
from domain.merchants.merchant import CreateMerchant, MerchantProfile
from domain.recovery.regions import Renewal, ShardPosition, renew_at_witness
from domain.routing.platform import OpenPlatform
from infra.event_store.feed import read_rows
from infra.event_store.postgres import PostgresLeases
from infra.event_store.store import FencedError
from infra.kafka.ports import Bounds, Received
from infra.regions import pairing
from infra.regions.failback import promotion_for
from infra.regions.paired_shard import PairedShard
from infra.regions.peer import Peer, dump
from infra.regions.rejoining import rejoin
from infra.regions.replica import Replica
from infra.regions.replication_batches import to_messages
from infra.regions.role_changes import one_at_a_time
from infra.regions.shard_state import read_shard_state
from infra.regions.tables import pack, read_batches, replicated_tables
from infra.tasks import end_tasks, run_together
from orchestration.ports import UnavailableError
from tests.infra.event_store.commands import Credit
from tests.infra.event_store.conftest import Rig
from tests.infra.regions.stepping import RUN
from tests.memory import SHOP

_NEW_ROW = "INSERT INTO text_keys VALUES (%s, '')"


class Stream:
    def __init__(self):
        self._topics = defaultdict(list)

    async def publish(self, topic, messages):
        self._topics[topic] += messages

    async def read(self, topic, offset, wait_seconds=0):
        return list(map(Received._make, enumerate(self._topics[topic])))[offset:]

    async def bounds(self, topic):
        return Bounds(0, len(self._topics[topic]))

    async def close(self):
        pass


class DirectPeer(Peer):
    """Calls the other region's handlers. Reports of a tail, which need its writer, are kept."""

    is_earlier = False

    def __init__(self):
        self.other = None

    async def call(self, name, seconds=None, **arguments):
        return orjson.loads((await self._answer(name, arguments)).body)

    def stream(self, name, seconds=None, **arguments):
        async def lines():
            chunks = (await self._answer(name, arguments)).body_iterator
            for line in b"".join([chunk async for chunk in chunks]).splitlines(keepends=True):
                yield line

        return aclosing(lines())

    async def _answer(self, name, arguments):
        if ((run := RUN.get()) and not await run.step()) or not self.other.answers:
            raise UnavailableError("The other region cannot be reached.")
        if name == "tail":
            self.other.void_writes |= {(arguments["epoch"], *each) for each in arguments["writes"]}
            return SimpleNamespace(body=b"null")
        ours = RUN.set(None)
        try:
            service = SimpleNamespace(database=self.other.shards[0].database)
            return await RegionCalls(service, self.other).answer(
                name, orjson.loads(dump(arguments))
            )
        finally:
            RUN.reset(ours)


class Region:
    def __init__(self, installation, databases):
        self.peer, self.answers, self.void_writes = DirectPeer(), True, set()
        self.shards = [PairedShard(installation, *each, self.peer) for each in enumerate(databases)]

    async def become_first_home(self):
        await pairing.pair(self.shards)
        profile = MerchantProfile(name="Shop")
        shop = CreateMerchant(merchant_id=SHOP, profile=profile, key_digest="0")
        for shard in self.shards:
            await _commit(shard, OpenPlatform(), shop)

    async def write(self, *, acknowledged=True):
        """Adds events and a row beside the log to each shard, as the home's server would."""
        for shard in self.shards:
            await _commit(shard, Credit(source=uuid.uuid4().hex))
            if acknowledged:
                await shard.database.run(_NEW_ROW, [uuid.uuid4().hex])
                await _release(shard)

    async def catch_up(self):
        for shard, theirs in zip(self.shards, await self.peer.other.states(), strict=True):
            await shard.database.run("UPDATE shard SET role = 'standby' WHERE role = 'alone'")
            while not await _is_current(shard, theirs):
                leases = PostgresLeases(shard.database, timedelta(minutes=1))
                replica = Replica(await leases.take("server", serving=True), shard)
                await replica.begin()
                with suppress(FencedError):
                    await run_together(replica.run(lambda _: None), _until_current(shard, theirs))
                await replica.end()

    async def promote(self, planned=lambda: None):
        async with one_at_a_time(self.shards[0].database):
            promotion = await promotion_for(self.shards, "test", lambda _: None)
            if await promotion.prepare():
                await promotion.predict_losses(home_is_off=False)
                planned()
                assert await promotion.carry_out(lambda _: None) == []

    async def rejoin(self):
        for shard in self.shards:
            await rejoin(shard)

    async def states(self):
        return [await read_shard_state(shard.database) for shard in self.shards]

    async def contents(self):
        """Each shard's log, and its rows of the table that `write` adds to."""
        return [
            (
                await shard.database.query(read_rows, 0, 100_000),
                await shard.database.fetch_all("TABLE text_keys ORDER BY subject"),
            )
            for shard in self.shards
        ]

    async def snapshot(self):
        """All that a run which wakes late must leave as it is."""
        found = [self.void_writes.copy(), await self.contents()]
        for shard, own in zip(self.shards, await self.states(), strict=True):
            database = shard.database
            tables = await database.query(replicated_tables, database.schema)
            async with aclosing(shard.witness()) as witness:
                found.append(await witness.read())
            found += [
                own.stage,
                own.mark,
                {name: each.triggers_on for name, each in tables.items()},
            ]
            found.append(await database.fetch_all("SELECT epoch, position FROM cuts ORDER BY 1"))
        return found


async def _commit(shard, *commands):
    rig = Rig(shard.database)
    await rig.sql("UPDATE shard SET region_until = now() + interval '1 hour'")
    lease = await rig.take("server")
    writer = rig.start(lease)
    for command in commands:
        await writer.submit(command)
    await end_tasks(rig.tasks)
    await lease.end()
    await rig.sql("UPDATE shard SET region_until = '-infinity'")


async def _release(shard):
    own, relay = await read_shard_state(shard.database), shard.relay()
    await run_together(relay.run(), relay.reached(own.position))
    ((streamed,),) = await shard.database.fetch_all("SELECT parcel_streamed FROM region")
    mark = ShardPosition(own.position, await pack(shard.database))
    for batch in await read_batches(shard.database, streamed, 100):
        messages = to_messages(*batch, shard.sealer())
        await shard.publisher().publish(shard.batches_topic(own.epoch), messages)
    await shard.database.run("UPDATE region SET parcel_streamed = parcel")
    renewal = Renewal(own.epoch, shard.name, 0, (1, own.position), mark, exposed=False)
    async with aclosing(shard.witness()) as witness:
        await witness.change(partial(renew_at_witness, renewal=renewal))


async def _is_current(shard, home):
    own = await read_shard_state(shard.database)
    return own.epoch == home.epoch and own.current_at and own.mark.covers(home.mark)


async def _until_current(shard, home):
    while not await _is_current(shard, home):  # noqa: ASYNC110
        await asyncio.sleep(0.02)
