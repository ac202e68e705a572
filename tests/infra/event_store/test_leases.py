"""Processes that are slower than their lease stop taking it from each other."""

import pytest

from infra.event_store.store import FencedError, HeldElsewhere


async def pass_seconds(rig, seconds):
    await rig.sql(
        "UPDATE shard SET lease_until = lease_until - %s * interval '1s',"
        " grace_until = grace_until - %s * interval '1s'",
        *(seconds, seconds),
    )


async def takeovers(rig, silent_seconds, most=10):
    """How often the lease changes hands, if each new holder is that long without renewing."""
    for count in range(most):
        await pass_seconds(rig, silent_seconds)
        if isinstance(await rig.take(f"{silent_seconds} {count}", seconds=100), HeldElsewhere):
            return count
    return most


async def test_holders_that_keep_lapsing_get_longer_until_the_load_has_passed(rig):
    await rig.take(seconds=100)
    assert await takeovers(rig, silent_seconds=310) == 3
    await rig.held_leases[-1].renew()

    await pass_seconds(rig, 1_200)
    await rig.held_leases[-1].renew()
    assert await takeovers(rig, silent_seconds=110) == 2


async def test_a_frozen_holder_is_replaced_after_eight_leases_at_most_and_a_dead_one_at_once(rig):
    await rig.take(seconds=100)
    assert await takeovers(rig, silent_seconds=810) == 10

    await rig.sql(
        "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity, shard"
        " WHERE application_name = holder"
    )
    assert (await rig.take("next")).term == 12


async def test_a_holder_that_renews_while_a_taker_connects_keeps_its_lease(rig, monkeypatch):
    holder, connect = await rig.take(), rig.database.connect
    await pass_seconds(rig, 100)

    async def slowly(name):
        await holder.renew()
        return await connect(name)

    monkeypatch.setattr(rig.database, "connect", slowly)
    with pytest.raises(FencedError):
        await rig.take("second")
    await holder.check_fence()
