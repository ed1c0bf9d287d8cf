"""A run's rewards as a plot and a facet's values as a treemap, in percentages with y downwards."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

_MOST_POINTS = 400
_BINS = 10


@dataclass(frozen=True)
class Point:
    """One episode or, in a long run, the mean of several in a row."""

    x: float
    y: float
    reward: float
    episode: str | None
    mean_y: float
    """The mean of all rewards up to here."""


@dataclass(frozen=True)
class Bar:
    reward: float
    count: int
    x: float
    height: float


@dataclass(frozen=True)
class Plot:
    low: float
    high: float
    per_point: int
    points: list[Point]
    bars: list[Bar]
    """How many rewards are nearest to each tenth of the range."""


def plot(rewards: Mapping[str, float]) -> Plot:
    """`rewards` are by episode, in the order of their ends."""
    episodes, values = list(rewards), list(rewards.values())
    low, high = min(0.0, *values), max(1.0, *values)
    shares = [(value / 2 - low / 2) / (high / 2 - low / 2) for value in values]  # Halved against overflow.
    sums, size = [0.0, *accumulate(shares)], math.ceil(len(values) / _MOST_POINTS)
    points = []
    for start in range(0, len(values), size):
        end = min(start + size, len(values))
        points.append(
            Point(
                x=round(50 * (start + end) / len(values), 2),
                y=round(100 - 100 * (sums[end] - sums[start]) / (end - start), 2),
                reward=sum(value / (end - start) for value in values[start:end]),
                episode=episodes[start] if size == 1 else None,
                mean_y=round(100 - 100 * sums[end] / end, 2),
            )
        )
    counts = Counter(round(share * _BINS) for share in shares)
    tallest = max(counts.values())
    bars = [
        Bar(low * (1 - n / _BINS) + high * (n / _BINS), count, 100 * n / _BINS, max(1, 100 * count / tallest))
        for n, count in sorted(counts.items())
    ]
    return Plot(low, high, size, points, bars)


@dataclass(frozen=True)
class Cell:
    value: str | None
    """None stands for the tasks that are in no other cell."""
    count: int
    x: float
    y: float
    width: float
    height: float


def treemap(counts: Mapping[str, int], others: int, *, aspect: float) -> list[Cell]:
    """A cell for each value and one for the `others`, squarest at this width to height.

    The layout is the squarified one of Bruls, Huizing and van Wijk.
    """
    items: list[tuple[str | None, int]] = [*sorted(counts.items(), key=lambda item: -item[1])]
    if others:
        items.append((None, others))
    cells, left, top = [], 0.0, 0.0
    while items:
        width, height = 100 - left, 100 - top
        sizes = [count for _, count in items]
        short, long = sorted([width * aspect, height])
        length = min(range(1, len(items) + 1), key=lambda n: _worst(sizes[:n], sum(sizes), long / short))
        strip, items = items[:length], items[length:]
        in_strip = sum(sizes[:length])
        depth, along, is_column = in_strip / sum(sizes), 0.0, width * aspect >= height
        for value, count in strip:
            share = count / in_strip
            if is_column:
                cells.append(Cell(value, count, left, top + along * height, depth * width, share * height))
            else:
                cells.append(Cell(value, count, left + along * width, top, share * width, depth * height))
            along += share
        left, top = (left + depth * width, top) if is_column else (left, top + depth * height)
    return cells


def _worst(strip: Sequence[int], remaining: int, elongation: float) -> float:
    """The worst ratio of sides in a strip that is laid along the short side of what remains."""
    depth = elongation * sum(strip) / remaining
    return max(depth * sum(strip) / min(strip), max(strip) / sum(strip) / depth)
