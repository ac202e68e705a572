"""Lists that follow every shard's log at once. Their cursor holds a position for each shard."""

import heapq
from collections.abc import Awaitable, Callable, Sequence
from itertools import islice
from typing import Any

from psycopg import AsyncConnection
from pydantic import Field

from api.http.fields import PageQuery
from projections import platform_reads
from projections.paging import Page, PageRequest, cursor_values
from projections.platform_reads import Stretch
from service.parts import Service

MAX_CURSOR_LENGTH = 4096
"""Enough for the most shards that there can be."""
START = "start"

_END_OF_LOG = 2**59

Fetch = Callable[[AsyncConnection, int, PageRequest], Awaitable[Stretch]]


class ShardsQuery(PageQuery):
    cursor: str | None = Field(
        default=None,
        max_length=MAX_CURSOR_LENGTH,
        description="The `next_cursor` of the page before.",
    )


async def newest_first(service: Service, fetch: Fetch, page: PageRequest) -> Page:
    """A page can be short, or empty, and still have a cursor."""
    count = len(service.shards)
    marks = [_END_OF_LOG] * count if page.cursor is None else cursor_values(page.cursor, count)
    rows, marks = await _merged(service, fetch, marks, page, backward=True)
    return Page(rows, _cursor(marks) if any(marks) else None)


async def events_after(service: Service, after: str, page: PageRequest) -> Page:
    """Oldest first. The page's cursor is the next `after`, and is never None."""
    marks = [0] * len(service.shards)
    if after != START:
        # A shard that was added since is read from its start.
        given = cursor_values(after, min(after.count(".") + 1, len(marks)), "after")
        for number, mark in enumerate(given):
            marks[number] = await service.shards[number].reads.query(
                platform_reads.position_of, mark
            )
    rows, marks = await _merged(service, platform_reads.events_after, marks, page, backward=False)
    bookmarks = [
        await shard.database.query(platform_reads.bookmark, mark)
        for shard, mark in zip(service.shards, marks, strict=True)
    ]
    return Page(rows, _cursor(bookmarks))


async def _merged(
    service: Service, fetch: Fetch, marks: Sequence[int], page: PageRequest, *, backward: bool
) -> tuple[list[dict[str, Any]], list[int]]:
    """Interleave the shards' rows by time, and keep each shard's own order."""
    stretches = [
        await shard.reads.query(fetch, mark, page)
        for shard, mark in zip(service.shards, marks, strict=True)
    ]
    numbered = [[(number, row) for row in each.rows] for number, each in enumerate(stretches)]
    merged = heapq.merge(*numbered, key=lambda each: each[1]["recorded_at"], reverse=backward)
    taken = list(islice(merged, page.limit))
    reached = [each.reached for each in stretches]
    for number, row in reversed(list(merged)):
        reached[number] = row["position"] if backward else row["position"] - 1
    return [row for _, row in taken], reached


def _cursor(marks: Sequence[int]) -> str:
    return ".".join(f"{mark:x}" for mark in marks)
