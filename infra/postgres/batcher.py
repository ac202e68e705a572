"""Batches concurrent callers into one statement, which is far cheaper than one each."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

Ask = TypeVar("Ask")
Answer = TypeVar("Answer")

_MOST_RESTS = 5


class QueryBatcher(Generic[Ask, Answer]):
    """Callers that arrive while one statement is running share the next one."""

    def __init__(
        self,
        answer_all: Callable[[list[Ask]], Awaitable[Sequence[Answer]]],
        rest_seconds: float = 0,
        rest_until: int = 0,
    ) -> None:
        """`answer_all` returns one result per request, in order. If it fails, all callers fail.

        Under load it pauses for `rest_seconds` to collect a larger batch, and again while that
        grows and has fewer than `rest_until` callers. A lone caller never waits.
        """
        self._answer_all = answer_all
        self._rest_seconds = rest_seconds
        self._rest_until = rest_until
        self._asks: list[Ask] = []
        self._futures: list[asyncio.Future[Answer]] = []
        self._answering: asyncio.Task[None] | None = None

    def ask(self, ask: Ask) -> asyncio.Future[Answer]:
        """The result comes from a statement that starts after this call."""
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._asks.append(ask)
        self._futures.append(future)
        if self._answering is None or self._answering.done():
            self._answering = asyncio.create_task(self._answer())
        return future

    async def _answer(self) -> None:
        while self._asks:
            asks, futures = self._asks, self._futures
            self._asks, self._futures = [], []
            try:
                for future, answer in zip(futures, await self._answer_all(asks), strict=True):
                    if not future.done():
                        future.set_result(answer)
            except Exception as error:
                for future in futures:
                    if not future.done():
                        future.set_exception(error)
            if self._rest_seconds and (len(asks) > 1 or self._asks):
                await self._rest()

    async def _rest(self) -> None:
        for _ in range(_MOST_RESTS):
            before = len(self._asks)
            await asyncio.sleep(self._rest_seconds)
            if not before < len(self._asks) < self._rest_until:
                return
