import asyncio
from datetime import timedelta

from structlog.testing import capture_logs

from infra.database import Database
from infra.spreading import Spreader
from infra.tasks import end_tasks


async def test_a_rejoin_that_has_set_the_schema_aside_is_no_crash(postgres):
    beats = asyncio.Semaphore(0)

    class Watched:
        is_holder = False

        @property
        def is_reachable(self):
            beats.release()
            return False

    async with Database(postgres, "set_aside") as database:
        spreader = Spreader(database, timedelta(seconds=5))
        spreader.shards = [Watched()]
        with capture_logs() as logged:
            running = asyncio.create_task(spreader.run())
            for _ in range(2):
                await beats.acquire()
            await end_tasks([running])

    assert logged == []
