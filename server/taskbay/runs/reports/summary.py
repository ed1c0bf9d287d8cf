"""A run's figures. Samples of one task are alike, so the task is the unit of every mean and interval."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter, itemgetter
from statistics import NormalDist, fmean
from typing import NamedTuple, TypeVar

from taskbay.episodes.attempts import has_outcome, standing
from taskbay.episodes.listings import NO_VALUE, paused_collector
from taskbay.episodes.overviews import Totals, rewards_by_task
from taskbay.episodes.views import EpisodeSummary, Result, Usage
from taskbay.llm.recording import TOKEN_COUNTS
from taskbay.model import Frozen
from taskbay.runs.batches import FULL_REWARD

KeyT = TypeVar("KeyT", str, int)
_USUAL_KS = (1, 2, 4, 5, 8, 10, 16, 32, 64, 100, 128, 256)
Interval = tuple[float, float]
_Z = NormalDist().inv_cdf(0.975)
_T_OF_FEW = (12.7062, 4.3027, 3.1824, 2.7764, 2.5706)


class PassRate(Frozen):
    k: int
    rate: float
    tasks: int
    """Those with at least k scored samples. The others have no unbiased estimate, and are left out."""


class Score(NamedTuple):
    """The least that a summary needs of an outcome."""

    task: str
    reward: float | None
    reason: str | None
    """Only of one that is Unscored."""
    exposed: int
    flagged: int

    @classmethod
    def of(cls, episode: EpisodeSummary) -> "Score":
        reason, notes = episode.reason if episode.reward is None else None, episode.notes
        return cls(
            episode.task, episode.reward, reason, notes.get("exposed") is True, bool(notes.get("audit"))
        )


class Summary(Usage):
    tasks: int
    scored: int
    passed: int
    """Scored samples with the full reward."""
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
    flagged: int
    """Outcomes in which an audit has found something."""
    judge: Usage


class Flip(Frozen):
    """A task whose mean reward differs between two runs."""

    task: str
    first: float
    second: float
    first_episode: str
    second_episode: str
    """As `telling_episodes` picks them."""


class Comparison(Frozen):
    """The second run against the first, on the tasks that both have scored."""

    tasks: int
    difference: float | None
    interval: Interval | None
    better: int
    worse: int


class Outcomes:
    """What reports count of one run's attempts: at most one Scored or Unscored for each task and sample."""

    @paused_collector()
    def __init__(self, results: Iterable[Result]) -> None:
        self.attempts = list(results)
        self.standing = standing(self.attempts)
        """One for each task and sample, finished or not."""
        self.counted = list(filter(has_outcome, self.standing))

    def summary(self, *, every_k: bool = False) -> Summary:
        return summarise(
            self.counted, *_usages(self.attempts), len(self.standing) - len(self.counted), every_k
        )

    def facets(self) -> dict[str, set[str]]:
        """Each facet, with the values that these tasks have."""
        # Results with equal facets share one mapping.
        return facet_values({id(result.facets): result.facets for result in self.counted}.values())

    def by_facet(self, facet: str, *, every_k: bool = False) -> dict[str, Summary]:
        """A task with several values counts under each."""
        return self._split(lambda result: result.facets.get(facet) or (NO_VALUE,), every_k)

    def by_task(self, *, every_k: bool = False) -> dict[str, Summary]:
        return self._split(lambda result: [result.task], every_k)

    def by_step(self, *, every_k: bool = False) -> dict[int, Summary]:
        """A training run's curve. Episodes with no step are left out."""
        return self._split(lambda result: [] if result.step is None else [result.step], every_k)

    def against(self, first: "Outcomes") -> Comparison:
        return compared(gains(_rewards(first.counted), _rewards(self.counted)))

    def flips(self, first: "Outcomes") -> list[Flip]:
        """The tasks that `against` counts as better or worse: the greatest loss first."""
        before, after = _rewards(first.counted), _rewards(self.counted)
        old, new = by_task(first.counted), by_task(self.counted)
        flips = []
        for task, gain in sorted(gains(before, after).items(), key=itemgetter(1)):
            if gain:
                first_episode, second_episode = telling_episodes(old[task], new[task], gain)
                flip = Flip(
                    task=task,
                    first=task_mean(before[task]),
                    second=task_mean(after[task]),
                    first_episode=first_episode,
                    second_episode=second_episode,
                )
                flips.append(flip)
        return flips

    @paused_collector()
    def _split(self, keys: Callable[[Result], Sequence[KeyT]], every_k: bool) -> dict[KeyT, Summary]:
        counted = _grouped(self.counted, keys)
        attempts = counted if len(self.attempts) == len(self.counted) else _grouped(self.attempts, keys)
        return {key: summarise(counted[key], *_usages(attempts[key]), 0, every_k) for key in sorted(counted)}


def facet_values(tasks: Iterable[Mapping[str, Sequence[str]]]) -> dict[str, set[str]]:
    values = defaultdict[str, set[str]](set)
    for facets in tasks:
        for name, own in facets.items():
            values[name].update(own)
    return dict(values)


def gains(before: Mapping[str, Sequence[float]], after: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """For each task that both have rewards for, its mean reward `after` minus that `before`."""
    # Rounded, as the means of 3 and of 5 equal rewards can differ in their last bit.
    return {
        task: 0.0 if old == new else round(task_mean(new) - task_mean(old), 12)
        for task, old in before.items()
        if (new := after.get(task))
    }


def telling_episodes(before: Iterable[Result], after: Iterable[Result], gain: float) -> tuple[str, str]:
    """The samples of a task that show its gain best: the worse run's lowest and the better run's highest."""
    old, new = ({r.episode: r.reward for r in run if r.reward is not None} for run in (before, after))
    pick_old, pick_new = min if gain > 0 else max, min if gain < 0 else max
    return pick_old(old, key=old.__getitem__), pick_new(new, key=new.__getitem__)


def compared(gain_by_task: Mapping[str, float]) -> Comparison:
    values = list(gain_by_task.values())
    return Comparison(
        tasks=len(values),
        difference=fmean(values) if values else None,
        interval=student_interval(values),
        better=sum(gain > 0 for gain in values),
        worse=sum(gain < 0 for gain in values),
    )


@paused_collector()
def summarise(
    counted: Sequence[Result | Score], usage: Usage, judge: Usage, unfinished: int = 0, every_k: bool = False
) -> Summary:
    unscored = [(result.task, result.reason) for result in counted if result.reward is None]
    exposed, flagged = _total(counted, "exposed"), _total(counted, "flagged")
    return summary_of(
        Totals(_rewards(counted), unscored, unfinished, exposed, flagged, usage, judge), every_k
    )


@paused_collector()
def summary_of(totals: Totals, every_k: bool = False) -> Summary:
    """`every_k` is for more than the usual pass@k."""
    rewards, unscored = totals.rewards, totals.unscored
    # Tasks with the same rewards are worked out once.
    alike = Counter(map(tuple, rewards.values()))
    kinds = Counter[tuple[int, int]]()
    for own, count in alike.items():
        kinds[len(own), sum(reward >= FULL_REWARD for reward in own)] += count
    means = _means(alike)
    return Summary(
        tasks=len(rewards) + len({task for task, _ in unscored if task not in rewards}),
        scored=sum(samples * count for (samples, _), count in kinds.items()),
        passed=sum(passed * count for (_, passed), count in kinds.items()),
        unscored=len(unscored),
        mean=fmean(means) if means else None,
        interval=_mean_interval(alike, means),
        pass_at=_pass_rates(kinds, every_k),
        unscored_reasons=dict(Counter(reason or "" for _, reason in unscored).most_common()),
        unfinished=totals.unfinished,
        exposed=totals.exposed,
        flagged=totals.flagged,
        **dict(_rounded(totals.usage)),
        judge=_rounded(totals.judge),
    )


def _rounded(usage: Usage) -> Usage:
    """The store's sum of the costs and Python's differ in their last bits."""
    return usage.model_copy(update={"cost": round(usage.cost, 9)}) if usage.cost else usage


def _usages(attempts: Sequence[Result]) -> tuple[Usage, Usage]:
    """The agent's and the judge's."""
    judged = [result for result in attempts if result.judge_prompt_tokens or result.judge_cost is not None]
    judge = _usage(judged, "judge_", sum(result.judge_cost is None for result in judged))
    return _usage(attempts, "", _total(attempts, "unpriced")), judge


def _usage(attempts: Sequence[Result], prefix: str, unpriced: int) -> Usage:
    costs = [cost for cost in map(attrgetter(f"{prefix}cost"), attempts) if cost is not None]
    tokens = {name: _total(attempts, prefix + name) for name in TOKEN_COUNTS}
    return Usage(**tokens, cost=math.fsum(costs) if costs else None, unpriced=unpriced)


def _total(results: Iterable[Result | Score], field: str) -> int:
    return sum(map(attrgetter(field), results))


def _grouped(results: Iterable[Result], keys: Callable[[Result], Sequence[KeyT]]) -> dict[KeyT, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        own = keys(result)
        for key in own if len(own) == 1 else set(own):
            groups[key].append(result)
    return groups


def by_task(results: Iterable[Result]) -> dict[str, list[Result]]:
    return _grouped(results, lambda result: [result.task])


@paused_collector()
def _rewards(results: Iterable[Result | Score]) -> dict[str, list[float]]:
    return rewards_by_task(map(attrgetter("task", "reward"), results))


def task_mean(rewards: Sequence[float]) -> float:
    """As `fmean`, which is slower at a few values."""
    return math.fsum(rewards) / len(rewards)


def _means(alike: Counter[tuple[float, ...]]) -> list[float]:
    means: list[float] = []
    for rewards, count in alike.items():
        means += [task_mean(rewards)] * count
    return means


def _pass_rates(kinds: Counter[tuple[int, int]], every_k: bool) -> list[PassRate]:
    """`kinds` counts the tasks by their samples and their passes."""
    most = max((samples for samples, _ in kinds), default=0)
    ks = range(1, most + 1) if every_k else sorted(k for k in {*_USUAL_KS, most} if 0 < k <= most)
    rates = []
    for k in ks:
        counts = {kind: count for kind, count in kinds.items() if kind[0] >= k}
        rate = fmean([pass_at(k, *kind) for kind in counts], weights=list(counts.values()))
        rates.append(PassRate(k=k, rate=rate, tasks=sum(counts.values())))
    return rates


def mean_interval(tasks: Sequence[Sequence[float]]) -> Interval | None:
    """At 95%, for the mean of the tasks' mean rewards. Each item holds one task's rewards.

    Rewards of 0 and 1 get Wilson's interval, which holds up near both ends, at the number of independent
    trials that would vary as much as the tasks' means do (after Korn and Graubard). Others get Student's.
    """
    alike = Counter(map(tuple, tasks))
    return _mean_interval(alike, _means(alike))


def _mean_interval(alike: Counter[tuple[float, ...]], means: Sequence[float]) -> Interval | None:
    values = {reward for rewards in alike for reward in rewards}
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
    samples = sum(len(rewards) * tasks for rewards, tasks in alike.items())
    return _wilson(mean, min(max(trials, count), samples))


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
