"""A run's figures. Samples of one task are alike, so the task is the unit of every mean and interval."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from statistics import NormalDist, fmean
from typing import TypeVar

from taskbay.episodes.views import LOST, EpisodeSummary, Result
from taskbay.model import Frozen
from taskbay.runs.batches import FULL_REWARD

EpisodeT = TypeVar("EpisodeT", EpisodeSummary, Result)
_USUAL_KS = (1, 2, 4, 5, 8, 10, 16, 32, 64, 100, 128, 256)
Interval = tuple[float, float]
_Z = NormalDist().inv_cdf(0.975)
_T_OF_FEW = (12.7062, 4.3027, 3.1824, 2.7764, 2.5706)


class PassRate(Frozen):
    k: int
    rate: float
    tasks: int
    """Those with at least k scored samples. The others have no unbiased estimate, and are left out."""


class Summary(Frozen):
    tasks: int
    scored: int
    unscored: int
    mean: float | None
    """Each task weighs the same, however many of its samples were scored."""
    interval: Interval | None
    pass_at: list[PassRate]
    unscored_reasons: dict[str, int]
    """The commonest first."""
    unfinished: int
    """Samples that are under way or were interrupted. No other figure counts them."""
    exposed: int
    """Outcomes whose agent could have read the sources or the store."""
    prompt_tokens: int
    completion_tokens: int


class Comparison(Frozen):
    """The second run against the first, on the tasks that both have scored."""

    tasks: int
    difference: float | None
    interval: Interval | None
    better: int
    worse: int


def has_outcome(episode: EpisodeSummary | Result) -> bool:
    """Not if it is open, or was stopped from outside and so tells nothing of the agent or the task."""
    return episode.status == "scored" or (episode.status == "unscored" and episode.reason != LOST)


def standing(episodes: Iterable[EpisodeT]) -> list[EpisodeT]:
    """The one episode that stands for each task and sample: its score, else its last outcome or attempt."""
    chosen: dict[tuple[str, int | str], EpisodeT] = {}
    for episode in sorted(episodes, key=attrgetter("started")):
        slot = episode.task, episode.episode if episode.sample is None else episode.sample
        held = chosen.get(slot)
        is_handed_in = has_outcome(episode) or episode.status == "grading"
        if held is None or not has_outcome(held) or (is_handed_in and held.status != "scored"):
            chosen[slot] = episode
    return list(chosen.values())


class Outcomes:
    """What reports count of one run's attempts: at most one Scored or Unscored for each task and sample."""

    def __init__(self, results: Iterable[Result]) -> None:
        slots = standing(results)
        self.counted = list(filter(has_outcome, slots))
        self._unfinished = len(slots) - len(self.counted)

    def summary(self) -> Summary:
        return _summary(self.counted, self._unfinished)

    def facets(self) -> dict[str, set[str]]:
        """Each facet, with the values that these tasks have."""
        values = defaultdict[str, set[str]](set)
        for name, own in dict.fromkeys(pair for result in self.counted for pair in result.facets.items()):
            values[name].update(own)
        return dict(values)

    def by_facet(self, facet: str) -> dict[str, Summary]:
        """A task with several values counts under each."""
        groups = defaultdict(list)
        for result in self.counted:
            for value in set(result.facets.get(facet) or ["(none)"]):
                groups[value].append(result)
        return {value: _summary(groups[value], 0) for value in sorted(groups)}

    def against(self, first: "Outcomes") -> Comparison:
        before, after = _rewards_by_task(first.counted), _rewards_by_task(self.counted)
        gains = [fmean(after[task]) - fmean(before[task]) for task in before if task in after]
        return Comparison(
            tasks=len(gains),
            difference=fmean(gains) if gains else None,
            interval=student_interval(gains),
            better=sum(gain > 0 for gain in gains),
            worse=sum(gain < 0 for gain in gains),
        )


def _summary(counted: Sequence[Result], unfinished: int) -> Summary:
    tasks = list(_rewards_by_task(counted).values())
    reasons = Counter(result.reason or "" for result in counted if result.reward is None)
    return Summary(
        tasks=len({result.task for result in counted}),
        scored=sum(map(len, tasks)),
        unscored=reasons.total(),
        mean=fmean(map(fmean, tasks)) if tasks else None,
        interval=mean_interval(tasks),
        pass_at=_pass_rates(tasks),
        unscored_reasons=dict(reasons.most_common()),
        unfinished=unfinished,
        exposed=sum(result.exposed for result in counted),
        prompt_tokens=sum(result.prompt_tokens for result in counted),
        completion_tokens=sum(result.completion_tokens for result in counted),
    )


def _rewards_by_task(results: Iterable[Result]) -> dict[str, list[float]]:
    rewards = defaultdict(list)
    for result in results:
        if result.reward is not None:
            rewards[result.task].append(result.reward)
    return rewards


def _pass_rates(tasks: Sequence[Sequence[float]]) -> list[PassRate]:
    kinds = Counter[tuple[int, int]]()
    for rewards, count in Counter(map(tuple, tasks)).items():
        kinds[len(rewards), sum(reward >= FULL_REWARD for reward in rewards)] += count
    most = max(map(len, tasks), default=0)
    rates = []
    for k in sorted(k for k in {*_USUAL_KS, most} if 0 < k <= most):
        counts = {kind: count for kind, count in kinds.items() if kind[0] >= k}
        rate = fmean([pass_at(k, *kind) for kind in counts], weights=list(counts.values()))
        rates.append(PassRate(k=k, rate=rate, tasks=sum(counts.values())))
    return rates


def mean_interval(tasks: Sequence[Sequence[float]]) -> Interval | None:
    """At 95%, for the mean of the tasks' mean rewards. Each item holds one task's rewards.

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
