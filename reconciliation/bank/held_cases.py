"""The cases of one import's entries. Every entry may have one, so they wait on disk."""

import sqlite3
from collections.abc import Iterable, Iterator

_AT_ONCE = 5_000


class HeldCases:
    """Each case's id, with whether its entry is new."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("DROP TABLE IF EXISTS cases")
        database.execute("CREATE TABLE cases (id UNIQUE, is_new)")

    def add(self, cases: Iterable[tuple[str, bool]]) -> None:
        self._database.executemany("INSERT OR IGNORE INTO cases VALUES (?, ?)", cases)

    def chunks(self) -> Iterator[dict[str, bool]]:
        rows = self._database.execute("SELECT id, is_new FROM cases ORDER BY rowid")
        while chunk := rows.fetchmany(_AT_ONCE):
            yield dict(chunk)
