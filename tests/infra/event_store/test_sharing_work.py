"""Work whose cost is fixed is shared between payments, and not repeated while nothing changes."""

import asyncio
from datetime import timedelta
from types import SimpleNamespace

import pytest

from domain.merchants.keys import IssueKey, RevokeKey
from infra.event_store.lease_balancer import LeaseBalancer
from infra.projector.follower import Follower
from infra.projector.reads import Reads
from infra.projector.rebuild import rebuild
from orchestration.ports import UnavailableError
from tests.infra.event_store.commands import Credit
from tests.memory import SHOP

_COMMITS = "SELECT count(DISTINCT xmin::text) FROM event_log WHERE claim_key > ''"


async def test_a_busy_writer_waits_for_half_its_open_requests_and_a_quiet_one_for_none(rig):
    requests = SimpleNamespace(open=1)
    writer = await rig.writer_with_a_merchant(
        open_requests=lambda: requests.open, gather_seconds=3600
    )
    requests.open, results = 8, []
    for number in range(4):
        results.append(writer.submit(Credit(source=str(number))))
        await rig.sql("SELECT 1")

    assert await asyncio.gather(*results) == [1, 2, 3, 4]
    assert await rig.sql(_COMMITS) == [(1,)]


async def test_a_command_is_written_although_the_others_never_come(rig):
    writer = await rig.writer_with_a_merchant(open_requests=lambda: 100, gather_seconds=0.05)

    assert await writer.submit(Credit(source="alone")) == 1


async def test_a_revocation_is_noticed_before_it_is_projected(rig):
    writer = await rig.writer_with_a_merchant()
    # No projector runs, so a read that waited for one would fail.
    reads = Reads(rig.database, Follower(rig.database), timeout_seconds=0)
    with pytest.raises(UnavailableError):
        await reads.revocation_marker()
    await rebuild(rig.database)
    markers = [await reads.revocation_marker()]

    # A topic's first event is stored plain, and its second is packed.
    for digest in ("a" * 64, "b" * 64):
        key = await writer.submit(IssueKey(book=SHOP, role="merchant", digest=digest))
        assert await reads.revocation_marker() == markers[-1]
        await writer.submit(RevokeKey(key_id=key.id))
        markers.append(await reads.revocation_marker())
    await rebuild(rig.database)

    assert len(set(markers)) == 3
    assert await reads.revocation_marker() == markers[-1]


@pytest.mark.parametrize(
    ("others", "shards", "seconds"),
    [
        ([], 1, 0.25),
        ([1], 2, 0.25),
        ([1, 1, 1], 4, 0.75),
        ([1] * 7, 8, 1.0),
        ([1, 1, 0], 4, 0.25),
        ([2, 1, 0], 4, 0.25),
    ],
    ids=["alone", "two", "four", "eight", "a free lease", "uneven"],
)
def test_processes_share_the_watching_of_leases_only_while_those_are_even(others, shards, seconds):
    balancer = LeaseBalancer(None, timedelta(seconds=5))
    balancer.shards = [SimpleNamespace(is_holder=number == 0) for number in range(shards)]
    balancer._others = [(leases, f"serve-{n}") for n, leases in enumerate(others)]

    assert balancer.poll_seconds() == seconds
