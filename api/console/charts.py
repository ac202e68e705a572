"""Lays out charts. X is in percent and Y in pixels, so that text never stretches."""

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from itertools import count, pairwise
from typing import NamedTuple

from domain.core.ids import PPM

HEIGHT = 168
_STEPS = 4
_LABELS = 4
_GAP = 0.14


class Mark(NamedTuple):
    """A bar's or a line's two corners."""

    series: int
    x1: float
    y1: float
    x2: float
    y2: float


class Chart(NamedTuple):
    kind: str
    marks: list[Mark]
    grid: list[tuple[float, str]]
    labels: list[tuple[float, str]]
    tips: list[str]
    """One for each column."""
    height: int = HEIGHT


def compact(number: Decimal) -> str:
    for power, letter in ((12, "T"), (9, "B"), (6, "M"), (3, "k")):
        if abs(number) >= 10**power:
            return f"{number.scaleb(-power).normalize():f}{letter}"
    return f"{number.normalize():f}"


def _round_step(highest: int) -> int:
    steps = (digit * 10**power // 2 for power in count() for digit in (2, 4, 5, 10))
    return int(next(step for step in steps if step * _STEPS >= highest))


def _grid(low: int, step: int, write: Callable[[int], str]) -> list[tuple[float, str]]:
    return [(HEIGHT - HEIGHT * n / _STEPS, write(low + n * step)) for n in range(_STEPS + 1)]


def _labels(columns: Sequence[str]) -> list[tuple[float, str]]:
    every = len(columns) // _LABELS
    return [
        (100 * (n + 0.5) / len(columns), columns[n]) for n in range(every // 2, len(columns), every)
    ]


def stacked_bars(
    columns: Sequence[str],
    series: Mapping[str, Sequence[int]],
    axis: Callable[[int], str],
    write: Callable[[int], str],
) -> Chart:
    step = _round_step(max(map(sum, zip(*series.values(), strict=True)), default=0))
    width, scale = 100 / len(columns), HEIGHT / (step * _STEPS)
    marks, tips = [], []
    for column, label in enumerate(columns):
        below, tip = 0, [label]
        for number, (name, values) in enumerate(series.items()):
            if value := values[column]:
                left, right = (column + _GAP) * width, (column + 1 - _GAP) * width
                top, bottom = HEIGHT - (below + value) * scale, HEIGHT - below * scale
                marks.append(Mark(number, left, top, right, bottom))
                below += value
                tip.append(f"{name}: {write(value)}")
        tips.append("\n".join(tip))
    return Chart("bars", marks, _grid(0, step, axis), _labels(columns), tips)


def rate_lines(columns: Sequence[str], series: Mapping[str, Sequence[int | None]]) -> Chart:
    """Plot rates given in parts per million. A line has a gap where there is no data."""
    lowest = min((v for values in series.values() for v in values if v is not None), default=0)
    step = next(s * 10_000 for s in (2, 5, 10, 15, 20, 25) if PPM - s * 10_000 * _STEPS <= lowest)
    low, width = PPM - step * _STEPS, 100 / len(columns)
    marks, tips = [], [[label] for label in columns]
    for number, (name, values) in enumerate(series.items()):
        points = {}
        for column, value in enumerate(values):
            if value is not None:
                points[column] = (column + 0.5) * width, HEIGHT * (PPM - value) / (PPM - low)
                tips[column].append(f"{name}: {value / 10_000:.1f}%")
        marks += [Mark(number, *points[a], *points[b]) for a, b in pairwise(points) if b == a + 1]
        alone = (points[n] for n in points if n - 1 not in points and n + 1 not in points)
        marks += [Mark(number, *point, *point) for point in alone]
    grid = _grid(low, step, lambda ppm: f"{ppm // 10_000}%")
    return Chart("lines", marks, grid, _labels(columns), ["\n".join(tip) for tip in tips])


def amount_lines(
    columns: Sequence[str],
    series: Mapping[str, Sequence[int]],
    axis: Callable[[int], str],
    write: Callable[[int], str],
) -> Chart:
    """Plot amounts that may be negative. Zero is always on the grid."""
    amounts = [0, *(amount for values in series.values() for amount in values)]
    lowest, highest = min(amounts), max(amounts)
    step = _round_step(highest - lowest)
    while (low := lowest // step * step) + step * _STEPS < highest:
        step = _round_step(step * _STEPS + 1)
    width, scale = 100 / len(columns), HEIGHT / (step * _STEPS)
    marks = [
        Mark(number, *a, *b)
        for number, values in enumerate(series.values())
        for a, b in pairwise(
            ((column + 0.5) * width, HEIGHT - (value - low) * scale)
            for column, value in enumerate(values)
        )
    ]
    tips = [
        "\n".join([label, *(f"{name}: {write(values[n])}" for name, values in series.items())])
        for n, label in enumerate(columns)
    ]
    return Chart("lines", marks, _grid(low, step, axis), _labels(columns), tips)
