"""Handles calls from the other region, at `POST /region/NAME`. They are not for clients."""

import asyncio
import base64
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic import TypeAdapter

from domain.core.refusals import conflict, not_found
from domain.core.values import MINUTE, SECOND
from domain.recovery.regions import Renewal, standby_renews
from infra.event_store.feed import feed_position
from infra.postgres.serving_processes import ask_to_reload
from infra.projector.batches import complete_commits
from infra.regions import tail
from infra.regions.comparison import digests, last_comparison
from infra.regions.new_shards import ServingRegion, serving_here
from infra.regions.paired_shard import PairedShard
from infra.regions.peer import Grant, PeerState, dump
from infra.regions.readiness import readiness
from infra.regions.region_state import POLL_SECONDS, RegionState
from infra.regions.shard_state import depose, read_shard_state, shard_state_in
from infra.regions.status import stream_fault
from infra.regions.tables import dump_tables, pack, read_batches
from infra.regions.takeover import forecast
from infra.security.secret_keys import holders
from infra.security.sign_outs import end_sessions
from infra.settings.region import LONGEST_LEASE_SECONDS
from orchestration.ports import UnavailableError
from orchestration.providers import RawEvent
from service.parts import Service
from service.siblings import until_others_lose_the_lease

_RENEWAL = TypeAdapter(Renewal)
# Small enough that requests on the same event loop are not kept waiting.
_EVENTS_AT_ONCE = 2_000
_BATCHES_AT_ONCE = 200
# This allows for clock skew between the regions.
_OVERLAP = 10 * MINUTE


class RegionCalls:
    """The method `on_NAME` handles the call NAME."""

    def __init__(self, service: Service, region: RegionState) -> None:
        self._service = service
        self._region = region

    async def answer(self, name: str, arguments: dict[str, Any]) -> Response:
        call = getattr(self, f"on_{name}", None)
        if call is None:
            raise not_found("call")
        if "shard" in arguments:
            if not 0 <= arguments["shard"] < len(self._region.shards):
                raise conflict("other_shards", "The two regions have different numbers of shards.")
            arguments["shard"] = self._region.shards[arguments["shard"]]
        result = await call(**arguments)
        return result if isinstance(result, Response) else Response(dump(result))

    async def on_state(self) -> PeerState:
        shards = self._region.shards
        shard_states = await asyncio.gather(*(read_shard_state(shard.database) for shard in shards))
        return PeerState(shards[0].name, shard_states)

    async def on_renew(self, shard: PairedShard, renewal: object) -> Grant:
        asked = _RENEWAL.validate_python(renewal)
        # A promotion waits as long as was asked for, and a home on 0.2.0 asks without a signature.
        if asked.lease > LONGEST_LEASE_SECONDS * SECOND:
            raise conflict("lease_too_long", f"A lease lasts {LONGEST_LEASE_SECONDS} s at most.")
        async with shard.database.pooled() as connection:
            # Store the renewal before reading, so that a later promotion waits for it to expire.
            await connection.execute(
                "UPDATE region SET renewals = renewals + 1,"
                " longest_lease = greatest(longest_lease, %s)",
                [asked.lease],
            )
            own = await shard_state_in(connection)
        return Grant(own.role == "standby" and standby_renews(own.epoch, own.promised, asked), own)

    async def on_step_down(self, epoch: int) -> PeerState:
        for shard in self._region.shards:
            await depose(shard.database, epoch)
            if (await read_shard_state(shard.database)).role == "deposed":
                shard.lease.give_up()
                await pack(shard.database)
        # The region's other servers learn of it within this time, unless they are stalled.
        await asyncio.sleep(POLL_SECONDS)
        state = await self.on_state()
        if not state.is_home:
            await until_others_lose_the_lease(self._region.shards[0].settings.lease_seconds)
        return state

    async def on_knows_key(self, key: str) -> bool | None:
        if self._region.role != "home":
            return None
        return await self._service.keys.caller(key) is not None

    async def on_sign_outs(self, digests: list[str]) -> None:
        if self._region.role != "home":
            raise UnavailableError("This region is not the home.")
        await end_sessions(self._service.database, digests)

    async def on_reload(self) -> None:
        await ask_to_reload(self._service.database)

    async def on_serving(self) -> ServingRegion:
        return await serving_here(self._service.database)

    async def on_secret_holders(self) -> object:
        return await holders(self._service.database)

    async def on_events(self, shard: PairedShard, after: int) -> object:
        async with shard.database.pooled() as connection:
            until = await feed_position(connection)
            # The caller already has the first event. It ends a commit, so it would form its own
            # batch.
            held = await complete_commits(connection, after, min(after + 1, until), 1)
            return held + await complete_commits(
                connection, after + len(held), until, _EVENTS_AT_ONCE
            )

    async def on_parcels(self, shard: PairedShard, after: int) -> object:
        return await read_batches(shard.database, after, _BATCHES_AT_ONCE)

    async def on_tables(self, shard: PairedShard) -> Response:
        chunks = dump_tables(shard.database)
        # Until the response has begun, an outage can still be answered with a 503.
        first = await anext(chunks)

        async def body() -> AsyncIterator[bytes]:
            yield first
            # A later outage truncates the copy. The standby misses the last line and asks again.
            with suppress(UnavailableError):
                async for chunk in chunks:
                    yield chunk

        return StreamingResponse(body())

    async def on_digests(self, shard: PairedShard, after: int, until: int) -> object:
        return await digests(shard.database, after, until)

    async def on_comparisons(self) -> object:
        return [await last_comparison(shard.database) for shard in self._region.shards]

    async def on_readiness(self, ask_providers: bool) -> object:
        return await readiness(self._service.installation, ask_providers=ask_providers)

    async def on_stream_fault(self) -> str | None:
        return await stream_fault(self._region.shards)

    async def on_cut(self, shard: PairedShard, epoch: int) -> object:
        return await shard.database.fetch_one(
            "SELECT position, lossless FROM cuts WHERE epoch > %s ORDER BY epoch LIMIT 1", [epoch]
        )

    async def on_lost_since(self) -> int:
        ((since,),) = await self._service.database.fetch_all(
            "SELECT coalesce(min(since), 0) FROM losses"
        )
        return int(since) - _OVERLAP

    async def on_tail(self, **fields: Any) -> None:
        await tail.open_cases(self._service.bus, tail.TailReport(**fields))

    async def on_revocations(self, **lost: list[str]) -> None:
        await tail.revoke_again(self._service.bus, tail.Revocations(**lost))

    async def on_forecast(self) -> object:
        return await forecast(self._region.shards)

    async def on_webhooks(self, letters: list[list[str]]) -> None:
        raw_events = [
            (provider, RawEvent(notice_id, kind, subject, base64.b64decode(payload)))
            for provider, notice_id, kind, subject, payload in letters
        ]
        await self._service.intake.store_all(raw_events)
