"""What the pages of a run show, worked out when first asked for and kept until the run changes."""

import time
from collections import defaultdict
from contextlib import nullcontext
from functools import cached_property
from typing import NamedTuple

from anyio import Lock, to_thread
from cachetools import LRUCache

from taskbay.bay import Bay
from taskbay.episodes.listings import NO_VALUE, paused_collector
from taskbay.episodes.overviews import Alike, Overview, Totals, rewards_by_task
from taskbay.episodes.views import RunCard
from taskbay.model import NotFoundError, suggest
from taskbay.runs.batches import FULL_REWARD
from taskbay.runs.reports.summary import Summary, facet_values, summary_of, task_mean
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

    def __init__(self, card: RunCard, overview: Overview) -> None:
        self.card = card
        self.totals, self.standing, self.zero_reasons, self.agent = overview
        self.facets: Facets | None = None
        self._was_settled = self._is_settled
        self.is_kept = not self.is_quick or (self._was_settled and None not in self.standing.ended)

    @property
    def _is_settled(self) -> bool:
        return time.time() - self.card.updated > _SETTLING_SECONDS

    @property
    def is_outdated(self) -> bool:
        """Though `card` is not."""
        return self._is_settled and not self._was_settled

    @property
    def is_quick(self) -> bool:
        return self.card.episodes <= QUICK_EPISODES

    @cached_property
    def summary(self) -> Summary:
        most_samples = max(map(len, self.totals.rewards.values()), default=0)
        return summary_of(self.totals, every_k=most_samples <= _EVERY_K_UP_TO)

    @cached_property
    def plot(self) -> Plot | None:
        """Of the scored episodes, in the order in which they ended."""
        names, rewards, ended = self.standing.episode, self.standing.reward, self.standing.ended
        order = sorted(range(len(names)), key=lambda n: ended[n] or 0)
        scored = [reward for n in order if (reward := rewards[n]) is not None]
        return plot([names[n] for n in order if rewards[n] is not None], scored) if scored else None

    @cached_property
    @paused_collector()
    def step_means(self) -> dict[int, float]:
        """A training run's mean reward at each step, in order. Each task weighs the same."""
        steps = defaultdict[int, dict[str, list[float]]](lambda: defaultdict(list))
        for step, task, reward in zip(
            self.standing.step, self.standing.task, self.standing.reward, strict=True
        ):
            if step is not None and reward is not None:
                steps[step][task].append(reward)
        return {step: task_mean(list(map(task_mean, steps[step].values()))) for step in sorted(steps)}

    @cached_property
    def step_plot(self) -> Plot | None:
        means = self.step_means
        return plot(list(map(str, means)), list(means.values())) if means else None

    def mean_of(self, task: str) -> float | None:
        return task_mean(rewards) if (rewards := self.totals.rewards.get(task)) else None

    @cached_property
    def groups(self) -> dict[str, set[str]]:
        """The tasks by how their samples went. `finished` are those that the report counts."""
        scored = self.totals.rewards
        finished = scored.keys() | {task for task, _ in self.totals.unscored}
        passed = {task for task, rewards in scored.items() if max(rewards) >= FULL_REWARD}
        always = {task for task in passed if min(scored[task]) >= FULL_REWARD}
        return {
            "finished": finished,
            "always": always,
            "sometimes": passed - always,
            "never": scored.keys() - passed,
            "unscored": finished.difference(scored),
            "unfinished": set(self.standing.task) - finished,
        }


class Facets:
    """A run split by its facets."""

    def __init__(self, groups: list[Alike]) -> None:
        self._groups = groups
        self._splits: dict[str, list[tuple[str, Summary]]] = {}
        values = facet_values(group.facets for group in groups if group.outcomes)
        self.names = [name for name in values if len(values[name]) > 1]
        """Of those that tell the run's tasks apart."""

    @paused_collector()
    def split(self, facet: str) -> list[tuple[str, Summary]]:
        """The facet's values, with no usage or reasons: those with the most tasks first."""
        if facet not in self._splits:
            summaries = []
            for value, groups in sorted(self._by_value(facet).items()):
                if outcomes := [outcome for group in groups for outcome in group.outcomes]:
                    unscored = [(task, None) for task, reward in outcomes if reward is None]
                    summaries.append((value, summary_of(Totals(rewards_by_task(outcomes), unscored))))
            self._splits[facet] = sorted(summaries, key=lambda pair: -pair[1].tasks)
        return self._splits[facet]

    def tasks_with(self, facet: str, value: str) -> set[str]:
        tasks = set[str]()
        for group in self._by_value(facet)[value]:
            tasks.update(group.unfinished, (task for task, _ in group.outcomes))
        return tasks

    def _by_value(self, facet: str) -> dict[str, list[Alike]]:
        groups = defaultdict(list)
        for group in self._groups:
            for value in set(group.facets.get(facet) or [NO_VALUE]):
                groups[value].append(group)
        return groups


class Runs:
    """Keeps the figures of the runs that were opened last, and the headlines of many more."""

    def __init__(self, bay: Bay) -> None:
        self._bay = bay
        self._figures: LRUCache[RunCard, Figures] = LRUCache(_KEPT_EPISODES, _weight)
        self._headlines: LRUCache[RunCard, Headline] = LRUCache(_KEPT_HEADLINES)
        self._long_read = Lock()

    async def named(self, name: str) -> Figures:
        for card in await self._bay.list_runs(name):
            return await self.figures(card)
        names = [card.name for card in await self._bay.list_runs()]
        raise NotFoundError(f"no run {name!r}. {suggest(name, names)}")

    async def figures(self, card: RunCard) -> Figures:
        # One long read at a time, so that a reload waits for the one that is under way.
        async with nullcontext() if card.episodes <= QUICK_EPISODES else self._long_read:
            if card in self._figures and not self._figures[card].is_outdated:
                return self._figures[card]
            for outdated in [kept for kept in self._figures if kept.name == card.name]:
                del self._figures[outdated]
            self._headlines.pop(card, None)
            figures = Figures(card, await self._bay.run_overview(card.name))
            if figures.is_kept:
                self._figures[card] = figures
            return figures

    async def facets(self, figures: Figures) -> Facets:
        async with nullcontext() if figures.is_quick else self._long_read:
            if figures.facets is None:
                figures.facets = Facets(await self._bay.run_facets(figures.card.name))
            return figures.facets

    def is_at_hand(self, card: RunCard) -> bool:
        return card in self._headlines or card in self._figures

    async def headline(self, card: RunCard) -> Headline:
        if card in self._headlines:
            return self._headlines[card]
        figures = await self.figures(card)
        headline = await to_thread.run_sync(lambda: Headline(figures.summary, figures.agent))
        if figures.is_kept:
            self._headlines[card] = headline
        return headline


def _weight(figures: Figures) -> int:
    """The longest run fits too."""
    return min(figures.card.episodes, _KEPT_EPISODES)
