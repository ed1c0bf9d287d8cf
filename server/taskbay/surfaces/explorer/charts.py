"""A run's rewards as a plot and a facet's values as a treemap, in percentages with y downwards."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

_MOST_POINTS = 400
_BINS = 10


@dataclass(frozen=True)
class Point:
    """One reward or, in a long run, the mean of several in a row."""

    x: float
    y: float
    reward: float
    name: str | None
    mean_y: float
    """The mean of all rewards up to here."""


@dataclass(frozen=True)
class Bar:
    reward: float
    count: int
    x: float
    height: float
    least: float
    most: float
    """Of the rewards that it counts."""


@dataclass(frozen=True)
class Plot:
    low: float
    high: float
    per_point: int
    points: list[Point]
    bars: list[Bar]
    """How many rewards are nearest to each tenth of the range."""


def plot(names: Sequence[str], rewards: Sequence[float]) -> Plot:
    """The rewards are in order, and each has a name: its episode, or its training step."""
    counts = Counter(rewards)
    low, high = min(0.0, *counts), max(1.0, *counts)
    # Halved against overflow.
    shares = {reward: (reward / 2 - low / 2) / (high / 2 - low / 2) for reward in counts}
    size, total, points = math.ceil(len(rewards) / _MOST_POINTS), 0.0, []
    for start in range(0, len(rewards), size):
        own = rewards[start : start + size]
        end, height = start + len(own), sum(map(shares.__getitem__, own))
        total += height
        points.append(
            Point(
                x=round(50 * (start + end) / len(rewards), 2),
                y=round(100 - 100 * height / len(own), 2),
                reward=sum(reward / len(own) for reward in own),
                name=names[start] if size == 1 else None,
                mean_y=round(100 - 100 * total / end, 2),
            )
        )
    bins = {n: list(own) for n, own in groupby(sorted(counts), lambda reward: round(shares[reward] * _BINS))}
    sizes = {n: sum(counts[reward] for reward in own) for n, own in bins.items()}
    bars = [
        Bar(
            reward=low * (1 - n / _BINS) + high * (n / _BINS),
            count=sizes[n],
            x=100 * n / _BINS,
            height=max(1, 100 * sizes[n] / max(sizes.values())),
            least=own[0],
            most=own[-1],
        )
        for n, own in bins.items()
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
