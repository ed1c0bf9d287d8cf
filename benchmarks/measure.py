"""Taking samples in turns, and judging a pair of them against a target."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

Samples = Sequence[float]
is_smoke = False
"""Whether to take one round only, whose figures mean nothing."""


def p95(samples: Samples) -> float:
    return sorted(samples)[math.ceil(0.95 * len(samples)) - 1]


def timed(work: Callable[[], object]) -> Callable[[], float]:
    """Makes `work` give the milliseconds that it takes."""

    def sample() -> float:
        started = time.perf_counter()
        work()
        return (time.perf_counter() - started) * 1000

    return sample


def interleave(
    *sides: Callable[[], float], rounds: int, burst: int = 1, warm_up: int = 1
) -> list[list[float]]:
    """Each side's samples. A side takes `burst` in a row, and the sides take turns at going first."""
    for side in sides:
        for _ in range(warm_up):
            side()
    samples: list[list[float]] = [[] for _ in sides]
    for round in range(1 if is_smoke else rounds):
        gc.collect(0)
        for turn in range(len(sides)):
            index = (round + turn) % len(sides)
            samples[index] += [sides[index]() for _ in range(burst)]
    return samples


def peak_megabytes(pid: int) -> float:
    """The most memory that a process has held, since its start or `reset_peak`."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


@dataclass(frozen=True)
class Row:
    """A target bounds ours / theirs by `at_most` or `at_least`, or theirs / ours by `times_faster`."""

    work: str
    ours: Samples
    against: str
    theirs: Samples
    unit: str = "ms"
    at_most: float | None = None
    at_least: float | None = None
    times_faster: float | None = None
    statistic: Callable[[Samples], float] = statistics.median

    HEADER = "| work | taskbay | against | theirs | ratio | target | |\n|---|---|---|---|---|---|---|"

    @property
    def ratio(self) -> float:
        return self.statistic(self.ours) / self.statistic(self.theirs)

    @property
    def is_missed(self) -> bool:
        most = 1 / self.times_faster if self.times_faster else self.at_most or math.inf
        return not (self.at_least or 0) <= self.ratio <= most

    def __str__(self) -> str:
        ratio, target = f"{self.ratio:.2f}×", ""
        if self.times_faster:
            ratio, target = f"{1 / self.ratio:.2f}× faster", f"{self.times_faster:g}× faster"
        elif self.at_most or self.at_least:
            target = f"at most {self.at_most:g}×" if self.at_most else f"at least {self.at_least:g}×"
        verdict = "**missed**" if self.is_missed else "met" if target else ""
        cells = (
            self.work,
            self._told(self.ours),
            self.against,
            self._told(self.theirs),
            ratio,
            target,
            verdict,
        )
        return f"| {' | '.join(cells)} |"

    def _told(self, samples: Samples) -> str:
        spread = f" ({_figure(p95(samples))})" if len(samples) >= 20 else ""
        return f"{_figure(statistics.median(samples))}{spread} {self.unit}"


def _figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
