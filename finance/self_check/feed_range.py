"""Checks one range of the event feed, assuming that everything before it has been checked."""

import asyncio
from typing import NamedTuple

import orjson
from psycopg import AsyncConnection

from domain.ledger.journal import EntryPosted
from finance.audit.log import check_keys, feed_gap
from finance.audit.models import unbalanced_books
from infra.event_store.feed import read_feed, select_rows
from infra.event_store.rows import Row
from infra.projector.chains import ChainChecker, Problem

# This is about two milliseconds of work.
_EVENTS_PER_YIELD = 200

Entries = dict[tuple[str, int], EntryPosted]


class Checked(NamedTuple):
    problems: list[Problem]
    entries: Entries


async def check_chains(
    connection: AsyncConnection, after: int, until: int, *, with_keys: bool = False
) -> Checked:
    """The keys of new events can wait for the next pass, since the fence has just made them."""
    rows = await read_feed(connection, after, until)
    chains, entries = ChainChecker(), {}
    chains.last = await _events_before(connection, rows, after)
    for number, row in enumerate(rows, 1):
        if type(event := chains.check(row)) is EntryPosted:
            entries[row.book, row.sequence] = event
        if not number % _EVENTS_PER_YIELD:
            await asyncio.sleep(0)
    gap = feed_gap(after, rows)
    if not gap and len(rows) < until - after:
        gap = Problem("broken_feed", f"The feed has no position {after + len(rows) + 1}.")
    problems = [*chains.problems.values(), *filter(None, [gap])]
    if with_keys and not problems and (wrong_key := await check_keys(connection, rows)):
        problems.append(wrong_key)
    return Checked(problems, entries)


async def _events_before(
    connection: AsyncConnection, rows: list[Row], after: int
) -> dict[str, Row]:
    firsts = {row.book: row.sequence for row in reversed(rows)}
    earlier = await select_rows(
        connection,
        """
        SELECT earlier.* FROM unnest(%s::text[], %s::bigint[]) AS firsts (book, first), LATERAL (
            SELECT * FROM event_log
            WHERE book_key(stream) = book_key(book) AND sequence < first AND position + 0 <= %s
            ORDER BY sequence DESC LIMIT 1
        ) AS earlier
        """,
        [list(firsts), list(firsts.values()), after],
    )
    return {row.book: row for row in earlier}


async def check_journal(connection: AsyncConnection, entries: Entries) -> list[Problem]:
    """The projected journal has these entries' postings, and their books' totals balance."""
    if not entries:
        return []
    cursor = await connection.execute(
        """
        SELECT (SELECT postings::text FROM entries WHERE book = its_book AND sequence = wanted)
        FROM unnest(%b::text[], %b::bigint[]) WITH ORDINALITY AS asked (its_book, wanted, place)
        ORDER BY place
        """,
        [[book for book, _ in entries], [sequence for _, sequence in entries]],
    )
    problems: dict[str, Problem] = {}
    projected = await cursor.fetchall()
    for ((book, sequence), entry), (postings,) in zip(entries.items(), projected, strict=True):
        if postings != orjson.dumps(list(map(tuple, entry.postings))).decode():
            detail = f"The table entries differs from event {sequence} of {book}."
            problem = Problem("read_model_differs", detail, book, sequence, "entries")
            problems.setdefault(book, problem)
    return [*problems.values(), *await unbalanced_books(connection, {book for book, _ in entries})]


async def check_heads(connection: AsyncConnection) -> list[Problem]:
    cursor = await connection.execute(
        """
        SELECT book, books.sequence FROM books LEFT JOIN LATERAL (
            SELECT sequence, hash FROM event_log WHERE book_key(stream) = book_key(book)
            ORDER BY sequence DESC LIMIT 1
        ) AS last ON true
        WHERE (books.sequence, books.hash) IS DISTINCT FROM (last.sequence, last.hash)
        """
    )
    return [
        Problem("wrong_head", f"{book} does not end at its recorded head, {head}.", book, head)
        for book, head in await cursor.fetchall()
    ]
