"""95% intervals and pass@k. Samples of one task are alike, so the task is the unit throughout."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

Interval = tuple[float, float]
_Z = NormalDist().inv_cdf(0.975)
_T_OF_FEW = (12.7062, 4.3027, 3.1824, 2.7764, 2.5706)


def mean_interval(tasks: Sequence[Sequence[float]]) -> Interval | None:
    """For the mean of the tasks' mean rewards. Each item holds one task's rewards.

    Rewards of 0 and 1 get Wilson's interval, which holds up near both ends, at the number of independent
    trials that would vary as much as the tasks' means do (after Korn and Graubard). Others get Student's.
    """
    means = list(map(fmean, tasks))
    values = {reward for rewards in tasks for reward in rewards}
    if not values or values - {0, 1}:
        interval = student_interval(means)
        if interval and min(values) >= 0 and max(values) <= 1:
            return max(interval[0], 0.0), min(interval[1], 1.0)
        return interval
    count, mean = len(means), fmean(means)
    if count == 1 or mean in (0, 1):
        return _wilson(mean, count)
    widest = mean * (1 - mean)
    # One more task that varies as much as any can, since a few tasks tend to understate their variance.
    spread = (_variance(means) * (count - 1) + widest) / count
    trials = count * widest / spread * (_Z / _t(count - 1)) ** 2
    return _wilson(mean, min(max(trials, count), sum(map(len, tasks))))


def student_interval(values: Sequence[float]) -> Interval | None:
    """None if the values are all alike: they tell nothing of their spread, which is not thereby 0."""
    if len(set(values)) < 2:
        return None
    mean, reach = fmean(values), _t(len(values) - 1) * math.sqrt(_variance(values) / len(values))
    return mean - reach, mean + reach


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a pass (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _variance(values: Sequence[float]) -> float:
    """`statistics.variance` works in fractions, which is slow for a long run."""
    mean = fmean(values)
    return math.fsum([(value - mean) * (value - mean) for value in values]) / (len(values) - 1)


def _wilson(share: float, trials: float) -> Interval:
    weight = _Z**2 / trials
    centre = (share + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return 0.0 if share == 0 else centre - reach, 1.0 if share == 1 else centre + reach


def _t(freedom: int) -> float:
    """The 97.5% point of Student's distribution. Past the table, Fisher's series is within 0.001."""
    if freedom <= len(_T_OF_FEW):
        return _T_OF_FEW[freedom - 1]
    z = _Z
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))
