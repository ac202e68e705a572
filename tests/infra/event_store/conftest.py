import asyncio
import uuid
from datetime import timedelta

import pytest

from domain.merchants.merchant import CreateMerchant, MerchantProfile
from domain.routing.platform import OpenPlatform
from infra.clock import system_clock
from infra.event_store.postgres import PostgresLeases
from infra.event_store.writer import Writer, WriterLimits
from infra.postgres.database import Database
from infra.postgres.migrations import migrate
from tests.memory import SHOP, Switchboard, two_providers_and_one_without_lookup


class Rig:
    """Real writers on a real, empty shard."""

    def __init__(self, database):
        self.database = database
        self.released = []
        self.tasks = []
        self.held_leases = []

    async def take(self, address="first", seconds=60, serving=True):
        leases = PostgresLeases(self.database, timedelta(seconds=seconds))
        lease = await leases.take(address, serving=serving)
        if hasattr(lease, "end"):
            self.held_leases.append(lease)
        return lease

    def start(self, lease, clock=system_clock, open_requests=lambda: 0, **limits):
        writer = Writer(
            lease,
            policy=two_providers_and_one_without_lookup(),
            traffic=Switchboard(),
            clock=clock,
            on_release=lambda position, effects: self.released.extend(effects),
            limits=WriterLimits(**{"renew_seconds": 3600} | limits),
            open_requests=open_requests,
        )
        self.tasks.append(asyncio.create_task(writer.run()))
        return writer

    async def writer_with_a_merchant(self, lease=None, **options):
        writer = self.start(lease or await self.take(), **options)
        await writer.submit(OpenPlatform())
        profile = MerchantProfile(name="Shop")
        await writer.submit(CreateMerchant(merchant_id=SHOP, profile=profile, key_digest="0"))
        return writer

    async def sql(self, query, *values):
        async with self.database.pooled() as connection:
            cursor = await connection.execute(query, values or None)
            return await cursor.fetchall() if cursor.description else None

    async def count(self, topic):
        return (await self.sql("SELECT count(*) FROM events WHERE topic = %s", topic))[0][0]


@pytest.fixture
async def rig(postgres):
    database = Database(postgres, f"s{uuid.uuid4().hex[:12]}")
    await migrate(database)
    async with database:
        rig = Rig(database)
        yield rig
        for task in rig.tasks:
            task.cancel()
        await asyncio.gather(*rig.tasks, return_exceptions=True)
        for lease in rig.held_leases:
            await lease.end()
