"""The line with which a benchmark ends: the median of its rounds, beside the goal."""

from collections.abc import Sequence
from statistics import median

reported: list[str] = []
"""Every line so far, which a run of several benchmarks repeats at its end."""


def report(
    name: str,
    rounds: Sequence[float],
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    middle = median(rounds)
    line = f"{name}: {_number(middle)} (median of {', '.join(map(_number, rounds))})"
    if at_least is not None:
        line += f"; goal at least {at_least:,g}: {'met' if middle >= at_least else 'MISSED'}"
    if at_most is not None:
        line += f"; goal at most {at_most:,g}: {'met' if middle <= at_most else 'MISSED'}"
    reported.append(line)
    print(f"  {line}", flush=True)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
