"""Stores each webhook in its payment's shard, once.

An event with our reference names its shard. For any other, every shard is asked: it goes where it
is already stored, or else where its subject is known, or else to a shard picked by its subject.

If that shard is down, or cannot be told while one is down, another shard spools the event and hands
it over later. Refusing it would not do, because Adyen then holds back every other event too.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from domain.core.ids import is_id, shard_number, stable_random
from domain.core.values import DAY, Instant
from infra.inbox.intake import Events, Intake
from infra.inbox.spool import UNKNOWN_SHARD, Key, PostgresSpool, Spooled
from infra.inbox.store import PostgresInbox
from infra.postgres.batcher import QueryBatcher
from infra.postgres.outages import OutageGuard, if_available
from orchestration.ports import Clock, UnavailableError
from orchestration.providers import RawEvent
from orchestration.webhooks.applying import ATTEMPT_KINDS
from orchestration.webhooks.inbox import References

# No provider redelivers or lists an event for longer.
_REDELIVERED_FOR = 31 * DAY
_HANDED_OVER_AT_ONCE = 200


class ShardInbox(NamedTuple):
    inbox: PostgresInbox
    spool: PostgresSpool
    guard: OutageGuard
    replicate: Callable[[], Awaitable[None]]
    """Returns once what was stored would survive the loss of this region."""


class InboxRouter:
    def __init__(
        self,
        shards: Sequence[ShardInbox],
        references: References,
        clock: Clock,
        usable: Callable[[], int],
    ) -> None:
        """Only the first `usable` shards are picked, since adding another may yet be given up."""
        self._usable = usable
        self._shards = shards
        self._references = references
        self._clock = clock
        self._intakes = [Intake(partial(self._store_in, each)) for each in shards]
        self._spooling = Intake(self._spool)
        self._seeking = QueryBatcher(self._seek_for_all)
        self._checking = QueryBatcher(self._check_first_for_all)
        self._first_shard_until: Instant | None = None if len(shards) > 1 else 0
        """Until when a redelivery may be of an event that an earlier release kept in shard 0."""

    async def store(self, provider: str, raw_events: Sequence[RawEvent]) -> int:
        """Returns how many are new, once all are durable."""
        return await self.store_all([(provider, each) for each in raw_events])

    async def store_all(self, events: Events) -> int:
        if len(self._shards) == 1:
            return await self._store_at(0, events)
        stored, left = await self._deliver(events)
        return stored + await self._spooling.store(left) if left else stored

    async def empty_spool(self, number: int) -> int:
        """Empties a shard's spool as far as it can. Returns how many could not be delivered."""
        spool, stayed = self._shards[number].spool, 0
        ready = [UNKNOWN_SHARD, *(n for n, each in enumerate(self._shards) if each.guard.is_up())]
        after: Key = (UNKNOWN_SHARD, "", "")
        while page := await spool.page(ready, after, _HANDED_OVER_AT_ONCE):
            _, left = await self._deliver([(each.provider, each.raw_event) for each in page])
            staying = {(provider, raw_event.id) for provider, raw_event in left}
            if gone := [each.key for each in page if each.key[1:] not in staying]:
                await spool.remove(gone)
            after, stayed = page[-1].key, stayed + len(left)
        return stayed

    def _named_shard(self, raw_event: RawEvent) -> int:
        reference = raw_event.reference or ""
        number = shard_number(reference) if is_id(reference, *ATTEMPT_KINDS) else UNKNOWN_SHARD
        return number if number < len(self._shards) else UNKNOWN_SHARD

    async def _deliver(self, events: Events) -> tuple[int, Events]:
        """Returns how many are new, and the events that could not be stored in their shards."""
        places = [self._named_shard(raw_event) for _, raw_event in events]
        if UNKNOWN_SHARD in places:
            unnamed = [e for e, at in zip(events, places, strict=True) if at == UNKNOWN_SHARD]
            found = iter(await self._seeking.ask(unnamed))
            places = [next(found) if at == UNKNOWN_SHARD else at for at in places]
        until = self._first_shard_until
        if max(places, default=0) > 0 and (until is None or self._clock() < until):
            known = await self._checking.ask(events)
            pairs = zip(events, places, strict=True)
            places = [0 if (provider, each.id) in known else at for (provider, each), at in pairs]
        by_shard: dict[int, list[tuple[str, RawEvent]]] = {}
        for event, place in zip(events, places, strict=True):
            by_shard.setdefault(place, []).append(event)
        left = by_shard.pop(UNKNOWN_SHARD, [])
        storing = [if_available(self._store_at(*each)) for each in by_shard.items()]
        counts = [await storing[0]] if len(storing) == 1 else await asyncio.gather(*storing)
        for own, count in zip(by_shard.values(), counts, strict=True):
            if count is None:
                left += own
        return sum(filter(None, counts)), left

    async def _store_at(self, number: int, events: Events) -> int:
        stored = await self._intakes[number].store(events)
        await self._shards[number].replicate()
        return stored

    def _store_in(self, shard: ShardInbox, events: Events) -> Awaitable[list[bool]]:
        return shard.guard.call(shard.inbox.store_all, events, self._clock())

    async def _spool(self, events: Events) -> list[bool]:
        webhooks = [Spooled(self._named_shard(each), provider, each) for provider, each in events]
        usable = self._shards[: self._usable()]
        start = stable_random(events[0][1].id) % len(usable)
        for shard in (*usable[start:], *usable[:start]):
            try:
                await shard.guard.call(shard.spool.add, webhooks, self._clock())
                await shard.replicate()
            except UnavailableError:
                continue
            return [True] * len(events)
        raise UnavailableError("The database is unavailable.")

    async def _seek_for_all(self, deliveries: list[Events]) -> list[list[int]]:
        events = [event for each in deliveries for event in each]
        ids = sorted({(provider, raw_event.id) for provider, raw_event in events})
        asked = (if_available(each.guard.call(each.inbox.known, ids)) for each in self._shards)
        known = await asyncio.gather(*asked)
        attempts = {
            name: await self._references.attempts(
                name, sorted({each.subject for provider, each in events if provider == name})
            )
            for name in sorted({provider for provider, _ in events})
        }

        def place(provider: str, raw_event: RawEvent) -> int:
            for number, own in enumerate(known):
                if own and (provider, raw_event.id) in own:
                    return number
            if attempt_id := attempts[provider].get(raw_event.subject, ""):
                return shard_number(attempt_id)
            if attempt_id is None or None in known:
                return UNKNOWN_SHARD
            return stable_random(raw_event.subject) % min(self._usable(), len(self._shards))

        return [[place(*event) for event in each] for each in deliveries]

    async def _check_first_for_all(self, deliveries: list[Events]) -> list[set[tuple[str, str]]]:
        """While the first shard is down, such a redelivery is stored again, which is harmless."""
        first, known = self._shards[0], None
        if self._first_shard_until is None:
            last = await if_available(first.guard.call(first.inbox.last_before_sharding))
            self._first_shard_until = last and last + _REDELIVERED_FOR
        if self._first_shard_until:
            ids = [(provider, event.id) for each in deliveries for provider, event in each]
            known = await if_available(first.guard.call(first.inbox.known, ids))
        return [known or set()] * len(deliveries)
