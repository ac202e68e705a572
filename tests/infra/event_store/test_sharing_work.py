"""Work whose cost is fixed is shared between payments, and not repeated while nothing changes."""

import pytest

from domain.merchants.keys import IssueKey, RevokeKey
from infra.projector.follower import Follower
from infra.projector.reads import Reads
from infra.projector.rebuild import rebuild
from orchestration.ports import UnavailableError
from tests.memory import SHOP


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
