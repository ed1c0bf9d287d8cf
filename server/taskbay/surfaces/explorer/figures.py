"""What the pages of a run show, worked out when first asked for and kept until the run changes."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import nullcontext
from functools import cached_property
from math import fsum
from operator import attrgetter
from typing import NamedTuple

from anyio import Lock, to_thread
from cachetools import LRUCache

from taskbay.bay import Bay
from taskbay.episodes.listings import paused_collector
from taskbay.episodes.views import OPEN_STATUSES, Result, RunCard
from taskbay.model import NotFoundError, suggest
from taskbay.runs.batches import FULL_REWARD
from taskbay.runs.reports.summary import Outcomes, Summary
from taskbay.surfaces.explorer.charts import Plot, plot

# What a page may read in passing: for the list of runs, or for each update of a live one.
QUICK_EPISODES = 10_000
_KEPT_EPISODES = 250_000
_KEPT_HEADLINES = 200
# A trainer may play one task thousands of times, and each k costs more than the last.
_EVERY_K_UP_TO = 256
# A harness may add an episode's cost a little after it has ended, which changes no `RunCard`.
_SETTLING_SECONDS = 30


class Headline(NamedTuple):
    summary: Summary
    agent: str | None


class Figures:
    """Its properties block for as long as a run is long, so templates, which have a thread, ask for them."""

    @paused_collector()
    def __init__(self, card: RunCard, results: Iterable[Result]) -> None:
        self.card = card
        self.outcomes = Outcomes(results)
        self._splits: dict[str, list[tuple[str, Summary]]] = {}
        self.is_final = not self.is_quick or (
            time.time() - card.updated > _SETTLING_SECONDS
            and not any(result.status in OPEN_STATUSES for result in self.outcomes.attempts)
        )
        """Whether it holds for as long as `card` does."""

    @property
    def is_quick(self) -> bool:
        return self.card.episodes <= QUICK_EPISODES

    @property
    def agent(self) -> str | None:
        return next(filter(None, map(attrgetter("agent"), self.outcomes.attempts)), None)

    @cached_property
    def summary(self) -> Summary:
        samples = Counter(map(attrgetter("task"), self.scored))
        return self.outcomes.summary(every_k=max(samples.values(), default=0) <= _EVERY_K_UP_TO)

    @cached_property
    def scored(self) -> list[Result]:
        return [result for result in self.outcomes.counted if result.reward is not None]

    @cached_property
    def plot(self) -> Plot | None:
        """Of the episodes, in the order in which they ended."""
        by_end = sorted(self.scored, key=attrgetter("ended"))
        names, rewards = (list(map(attrgetter(field), by_end)) for field in ("episode", "reward"))
        return plot(names, rewards) if by_end else None

    @cached_property
    @paused_collector()
    def step_means(self) -> dict[int, float]:
        """A training run's mean reward at each step, in order. Each task weighs the same."""
        steps = defaultdict[int, dict[str, list[float]]](lambda: defaultdict(list))
        for result in self.scored:
            if result.step is not None and result.reward is not None:
                steps[result.step][result.task].append(result.reward)
        return {step: _mean(list(map(_mean, steps[step].values()))) for step in sorted(steps)}

    @cached_property
    def step_plot(self) -> Plot | None:
        means = self.step_means
        return plot(list(map(str, means)), list(means.values())) if means else None

    @cached_property
    def zero_reasons(self) -> Counter[str]:
        return Counter(result.reason or "" for result in self.scored if result.reward == 0)

    @cached_property
    def facets(self) -> list[str]:
        """Those that tell the run's tasks apart."""
        return [name for name, values in self.outcomes.facets().items() if len(values) > 1]

    def split(self, facet: str) -> list[tuple[str, Summary]]:
        """The facet's values: those with the most tasks first."""
        if facet not in self._splits:
            groups = self.outcomes.by_facet(facet)
            self._splits[facet] = sorted(groups.items(), key=lambda group: -group[1].tasks)
        return self._splits[facet]

    @cached_property
    def samples(self) -> dict[str, list[Result]]:
        """The attempts that stand."""
        return by_task(self.outcomes.standing)

    def rewards_of(self, task: str) -> list[float]:
        return [result.reward for result in self.samples[task] if result.reward is not None]

    def mean_of(self, task: str) -> float | None:
        return _mean(rewards) if (rewards := self.rewards_of(task)) else None

    @cached_property
    def groups(self) -> dict[str, set[str]]:
        """The tasks by how their samples went. `finished` are those that the report counts."""
        finished = set(map(attrgetter("task"), self.outcomes.counted))
        scored = set(map(attrgetter("task"), self.scored))
        passed = {result.task for result in self.scored if (result.reward or 0) >= FULL_REWARD}
        failed = {result.task for result in self.scored if (result.reward or 0) < FULL_REWARD}
        return {
            "finished": finished,
            "always": passed - failed,
            "sometimes": passed & failed,
            "never": failed - passed,
            "unscored": finished - scored,
            "unfinished": self.samples.keys() - finished,
        }


class Runs:
    """Keeps the figures of the runs that were opened last, and the headlines of many more."""

    def __init__(self, bay: Bay) -> None:
        self._bay = bay
        self._figures: LRUCache[RunCard, Figures] = LRUCache(_KEPT_EPISODES, _weight)
        self._headlines: LRUCache[RunCard, Headline] = LRUCache(_KEPT_HEADLINES)
        self._long_read = Lock()

    async def named(self, name: str, cards: Iterable[RunCard]) -> Figures:
        by_name = {card.name: card for card in cards}
        if name not in by_name:
            raise NotFoundError(f"no run {name!r}. {suggest(name, by_name)}")
        return await self.figures(by_name[name])

    async def figures(self, card: RunCard) -> Figures:
        # One long read at a time, so that a reload waits for the one that is under way.
        async with nullcontext() if card.episodes <= QUICK_EPISODES else self._long_read:
            if card in self._figures:
                return self._figures[card]
            for outdated in [kept for kept in self._figures if kept.name == card.name]:
                del self._figures[outdated]
            figures = await to_thread.run_sync(Figures, card, await self._bay.run_results(card.name))
            if figures.is_final:
                self._figures[card] = figures
            return figures

    def is_at_hand(self, card: RunCard) -> bool:
        return card in self._headlines or card in self._figures

    async def headline(self, card: RunCard) -> Headline:
        if card in self._headlines:
            return self._headlines[card]
        figures = await self.figures(card)
        headline = await to_thread.run_sync(lambda: Headline(figures.summary, figures.agent))
        if figures.is_final:
            self._headlines[card] = headline
        return headline


@paused_collector()
def by_task(results: Iterable[Result]) -> dict[str, list[Result]]:
    grouped: dict[str, list[Result]] = {}
    for result in results:
        grouped.setdefault(result.task, []).append(result)
    return grouped


def _weight(figures: Figures) -> int:
    """The longest run fits too."""
    return min(figures.card.episodes, _KEPT_EPISODES)


def _mean(values: list[float]) -> float:
    return fsum(values) / len(values)
