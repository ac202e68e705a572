"""Times how long the home has gone without renewing its lease, so that a promotion waits less.

The standby's server does it, on a clock that cannot be set. A promotion believes it only if the
renewals that it finds, after it has stopped all others, are still the ones that were timed.
"""

import asyncio
from contextlib import aclosing, suppress

from domain.core.values import Duration
from domain.recovery.regions import Silence, WitnessRecord, last_renewals
from infra.regions.paired_shard import PairedShard
from infra.regions.shard_state import elapsed
from infra.settings.base import duration
from orchestration.ports import UnavailableError

_LOOK_SECONDS = 0.2
# A fraction of the lease. A healthy home renews sooner, so shorter silences are not stored.
_WORTH_NOTING = 0.25


async def keep_timing_silence(shard: PairedShard) -> None:
    last, seen_at, worth_noting = None, 0.0, _WORTH_NOTING * shard.settings.lease_seconds
    async with aclosing(shard.witness()) as witness:
        while True:
            with suppress(UnavailableError):
                # A home on 0.2.0 also counts renewals that have left no trace at the witness.
                if not shard.peer.is_earlier and (record := await witness.read()):
                    renewals, _ = await _read(shard)
                    if (now := last_renewals(record, renewals)) != last:
                        last, seen_at = now, elapsed()
                    elif (quiet := elapsed() - seen_at) > worth_noting:
                        await shard.database.run(
                            "UPDATE region SET silent_since = %s, silent_for = %s",
                            [last, duration(quiet)],
                        )
            await asyncio.sleep(_LOOK_SECONDS)


async def silent_for(shard: PairedShard, record: WitnessRecord) -> Duration:
    """For how long the home has had no renewal, at least. `record` is the witness's, just read."""
    renewals, silence = await _read(shard)
    return silence.proven(last_renewals(record, renewals))


async def has_lapsed(shard: PairedShard) -> bool:
    """Whether the home is known to have been silent for longer than its lease."""
    _, silence = await _read(shard)
    if silence.length > duration(shard.settings.lease_seconds):
        with suppress(UnavailableError):
            async with aclosing(shard.witness()) as witness:
                record = await witness.read()
            return record is not None and await silent_for(shard, record) > record.lease
    return False


async def _read(shard: PairedShard) -> tuple[int, Silence]:
    ((renewals, *silence),) = await shard.database.fetch_all(
        "SELECT renewals, silent_since, silent_for FROM region"
    )
    return renewals, Silence(*silence)
