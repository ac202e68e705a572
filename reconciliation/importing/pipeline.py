"""Steps that work at the same time, each on another chunk of a file, and keep the chunks' order."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import TypeVar

Given = TypeVar("Given")
Made = TypeVar("Made")


async def stage(
    source: AsyncGenerator[Given, None], step: Callable[[Given], Awaitable[Made]]
) -> AsyncGenerator[Made, None]:
    """Run the step on each item, while the source already makes the next one."""

    async def fetch() -> list[Given]:
        async for item in source:
            return [item]
        return []

    async with aclosing(source):
        ahead = asyncio.create_task(fetch())
        try:
            while items := await ahead:
                ahead = asyncio.create_task(fetch())
                yield await step(items[0])
        finally:
            ahead.cancel()
            await asyncio.gather(ahead, return_exceptions=True)


async def every(count: int, source: AsyncGenerator[Given, None]) -> AsyncGenerator[Given, None]:
    """Pass on only one item in so many."""
    seen = 0
    async with aclosing(source):
        async for item in source:
            if (seen := seen + 1) % count == 0:
                yield item


async def drain(source: AsyncGenerator[Given, None]) -> None:
    async with aclosing(source):
        async for _ in source:
            pass
