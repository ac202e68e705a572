"""The checks that `region promote` makes first. `region status` and the console use them too."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from domain.core.refusals import RefusalError, conflict
from domain.core.values import SECOND, rfc3339
from infra.regions import shared_settings
from infra.regions.failback import promotion_for
from infra.regions.paired_shard import PairedShard
from infra.regions.peer import BULK_SECONDS, PeerRefusedError
from infra.regions.promotion import Loss, read_witness
from infra.regions.readiness import readiness
from infra.regions.shard_state import elapsed
from infra.regions.silence import has_lapsed
from orchestration.ports import UnavailableError

# Each is several times the interval at which the other side gives a sign of life.
_SERVICE_SECONDS = 3.0
_HOME_SECONDS = 2.5
_POLL_SECONDS = 0.05

_WHY = {
    "exposed": "the home was acknowledging what Kafka did not have",
    "gap": "this region lacks something that Kafka no longer holds",
    "stream_unreachable": "Kafka cannot be read",
    "no_witness": "the witness knows nothing of the old home",
}


async def require_ready_to_take_over(shards: Sequence[PairedShard]) -> None:
    """Refuse to stop a working home for a region that could not do its work.

    Once the home is lost there is nothing to protect, and any region may be promoted.
    """
    first, refused = shards[0], None
    # A lost home may never answer, and calling it would only take time.
    if await has_lapsed(first):
        return
    served = asyncio.create_task(_is_served(shards))
    try:
        other = None
        try:
            other = await first.peer.state()
        except PeerRefusedError as refusal:
            refused = str(refusal)
        except UnavailableError:
            pass
        faults = [] if await served else ["`counterfoil serve` is not running here."]
    finally:
        served.cancel()
    faults += filter(None, [refused])
    if other and other.is_home and other.shards[0].lease_left:
        faults = faults or await _worse_than_the_home(first)
    elif not (faults and await _home_renews_its_lease(first)):
        return
    if faults:
        detail = (
            f"The home is working, and {first.name!r} could not take its place. "
            f"{' '.join(faults)} Nothing has been changed."
        )
        raise conflict("cannot_take_over", detail)


async def send_heartbeat(shard: PairedShard) -> None:
    """A replaced home's server holds no lease, so it sends this heartbeat instead."""
    await shard.database.run(
        "UPDATE shard SET serving = true, lease_until = clock_timestamp() + lease"
        " WHERE role = 'deposed' AND holder IS NULL"
    )


async def _is_served(shards: Sequence[PairedShard]) -> bool:
    """A process that was killed or frozen still holds its lease, but no longer extends it."""

    async def is_extended(shard: PairedShard) -> bool:
        seen: set[object] = set()
        give_up_at = elapsed() + _SERVICE_SECONDS
        while len(seen) < 2 and elapsed() < give_up_at:
            query = "SELECT lease_until::text FROM shard WHERE serving"
            seen.update(await shard.database.fetch_all(query))
            await asyncio.sleep(_POLL_SECONDS)
        return len(seen) > 1

    return all(await asyncio.gather(*map(is_extended, shards)))


async def _home_renews_its_lease(shard: PairedShard) -> bool:
    """The witness can tell, even if this region cannot reach the home."""
    before = await read_witness(shard)
    if before is None or before.report is None or before.report.epoch != before.epoch:
        return False
    give_up_at = elapsed() + min(before.lease / SECOND, _HOME_SECONDS)
    while elapsed() < give_up_at:
        await asyncio.sleep(5 * _POLL_SECONDS)
        if await read_witness(shard) != before:
            return True
    return False


async def _worse_than_the_home(shard: PairedShard) -> list[str]:
    """The faults that this region has and the home does not."""
    here = await readiness(shard.installation, ask_providers=True)
    failing = {name: found for name, found in here["provider_faults"].items() if found}
    try:
        there = await shard.peer.call("readiness", BULK_SECONDS, ask_providers=bool(failing))
    except UnavailableError:
        return []
    faults = [
        f"{name}: {found[0].removesuffix('.')}."
        for name, found in failing.items()
        if not there["provider_faults"].get(name)
    ]
    if here["webhook_keys"] != there["webhook_keys"]:
        faults.append("Its webhook secrets are not the home's.")
    offered = await shared_settings.offered(shard.database)
    if offered not in (None, shared_settings.shared_part(shard.installation)):
        faults.append("It has not taken over the home's settings. The log of `serve` says why.")
    return faults


async def forecast(shards: Sequence[PairedShard]) -> dict[str, Any]:
    """Predict what `region promote` would do now, and if the home were lost. It changes nothing."""
    loss: list[Loss] = []
    without_home: list[Loss] | None = None
    refusal = None
    try:
        promotion = await promotion_for(shards, "", lambda _: None)
        if await promotion.prepare():
            fitness = asyncio.create_task(require_ready_to_take_over(shards))
            try:
                without_home = await promotion.predict_losses_without_home(home_is_off=False)
                loss = [] if without_home and await promotion.old_home_answers() else without_home
                await fitness
            finally:
                fitness.cancel()
                with suppress(asyncio.CancelledError, RefusalError, UnavailableError):
                    await fitness
    except (RefusalError, UnavailableError) as error:
        refusal = str(error)
    return {
        "refusal": refusal,
        "loss": list(map(loss_document, loss)),
        "loss_without_home": without_home and list(map(loss_document, without_home)),
    }


def loss_document(loss: Loss) -> dict[str, Any]:
    return loss._asdict() | {"since": rfc3339(loss.since), "until": rfc3339(loss.until)}


def loss_sentence(loss: dict[str, Any]) -> str:
    return (
        "Shard {shard} may lose what was written after position {last_position:,}: at most all "
        "from {since} to {until}, and at least {events_at_least:,} events. Why: ".format(**loss)
        + f"{'; '.join(_WHY[each] for each in loss['why'])}."
    )
