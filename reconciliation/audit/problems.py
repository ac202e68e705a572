from typing import NamedTuple


class Problem(NamedTuple):
    kind: str
    detail: str
    book: str | None = None
    sequence: int | None = None


class Verdict(NamedTuple):
    events: int
    problems: list[Problem]

    @property
    def ok(self) -> bool:
        return not self.problems
