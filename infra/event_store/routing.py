"""Routes each command to the shard that holds its book, and retries during a change of writer."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from domain.core.decision import Command, Result
from domain.core.ids import shard_number
from domain.core.values import Duration
from domain.payments.commands import PaymentCommand, Reply
from orchestration.ports import CommandBus
from orchestration.retrying import with_retries

Item = TypeVar("Item")

_RETRY_SECONDS = 30.0


def for_shard_of(id_or_book: str, by_shard: Sequence[Item]) -> Item:
    """Pick the item for an id's shard. An unknown shard maps to the first, where the id is not
    found.
    """
    number = shard_number(id_or_book)
    return by_shard[number if number < len(by_shard) else 0]


class ShardRouter:
    def __init__(
        self,
        shards: Sequence[CommandBus],
        require_all_shards: Callable[[], Awaitable[object]] | None = None,
    ) -> None:
        """`require_all_shards` raises if an unknown shard may be one that was added since."""
        self._shards = shards
        self._require_all_shards = require_all_shards

    async def submit(self, command: Command[Result]) -> Result:
        shard = self._shard_for(command) or await self._first_shard()
        return await shard.submit(command)

    async def submit_and_wait(self, command: PaymentCommand, max_wait: Duration) -> Reply:
        shard = self._shard_for(command) or await self._first_shard()
        return await shard.submit_and_wait(command, max_wait)

    def _shard_for(self, command: Command[Any]) -> CommandBus | None:
        number = shard_number(next(iter(command.streams()), ""))
        return self._shards[number] if number < len(self._shards) else None

    async def _first_shard(self) -> CommandBus:
        if self._require_all_shards:
            await self._require_all_shards()
        return self._shards[0]


class RetryingCommandBus:
    """Retries while the writer is unavailable, for the command line. Commands are idempotent."""

    def __init__(self, bus: CommandBus) -> None:
        self._bus = bus

    async def submit(self, command: Command[Result]) -> Result:
        return await with_retries(lambda: self._bus.submit(command), _RETRY_SECONDS)

    async def submit_and_wait(self, command: PaymentCommand, max_wait: Duration) -> Reply:
        return await with_retries(
            lambda: self._bus.submit_and_wait(command, max_wait), _RETRY_SECONDS
        )
