"""Which tasks to play, and in what order. The commands and `Gym` choose by the same rules."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt, ValidationError

from taskbay.bay import Bay
from taskbay.model import Frozen, InputError, NotFoundError, Task, explain, printable, suggest
from taskbay.runs.batches import FULL_REWARD

Names = Annotated[tuple[str, ...], BeforeValidator(lambda one: (one,) if isinstance(one, str) else one)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
TEST_SHARE = 0.1


class Choice(Frozen):
    """The fields apply in this order. None of them repeats a task."""

    tasks: Names = ()
    """Only these refs or ids."""
    query: str = ""
    """Only tasks that have all these words."""
    filters: dict[str, Names] = {}
    """By facet, the values of which a task must have one."""
    split: Literal["train", "test"] | None = None
    """A task's side depends on that task alone, so it stays as task sets grow, move or are renamed."""
    test_share: float = Field(default=TEST_SHARE, gt=0, lt=1)
    """Of all tasks, about so many are in the test split."""
    skip_solved: Names = ()
    """Leave out the tasks that every scored sample of these runs solved."""
    skip_unsolved: Names = ()
    """Leave out the tasks on which no scored sample of these runs earned anything."""
    skip_unsound: bool = False
    """Leave out the tasks that failed their latest `check` or `audit`."""
    shuffle: StrictInt | None = None
    """The seed of a random order."""
    weights: dict[str, Weight] = {}
    """Task sets take turns in these proportions, until one runs out. The default is 1, and 0 drops a set."""
    limit: int | None = Field(default=None, ge=0)
    """Only the first so many."""

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Choice":
        for name in given.keys() - cls.model_fields.keys():
            raise InputError(f"tasks cannot be chosen by {name!r}. {suggest(name, cls.model_fields)}")
        try:
            choice = cls.model_validate(given)
        except ValidationError as error:
            raise InputError(f"bad choice of tasks: {explain(error)}") from error
        if "test_share" in given and choice.split is None:
            raise InputError("a test share needs a split, train or test")
        return choice


async def choose_tasks(bay: Bay, choice: Choice) -> list[str]:
    """Refs, in source order unless `choice` gives another."""
    refs = await _matching(bay, choice)
    if choice.split:
        wants_test = choice.split == "test"
        refs = [ref for ref in refs if _is_test(bay.indexed_task(ref), choice.test_share) == wants_test]
    skipped = await _skipped(bay, choice)
    refs = [ref for ref in refs if ref not in skipped]
    if choice.shuffle is not None:
        # By hash, so that tasks keep their order among themselves when others come or go.
        refs.sort(key=lambda ref: _draw(f"{choice.shuffle} {ref}"))
    if choice.weights:
        refs = _interleaved(refs, choice.weights, bay.taskset_names)
    return refs[: choice.limit]


async def _matching(bay: Bay, choice: Choice) -> list[str]:
    named = dict.fromkeys(bay.indexed_task(ref).ref for ref in choice.tasks)
    if named and not (choice.query or choice.filters):
        return list(named)
    filters = {facet: list(values) for facet, values in choice.filters.items()}
    found = await bay.task_refs(choice.query, filters)
    return [ref for ref in found if not named or ref in named]


def _is_test(task: Task, test_share: float) -> bool:
    # A number may be a position in a file, which an edit gives to another question.
    name = task.brief if task.id.isdecimal() else task.id
    return _draw(name) < test_share


def _draw(text: str) -> float:
    """Uniform in [0, 1), and the same on every machine and in every release."""
    return int.from_bytes(hashlib.sha256(printable(text).encode()).digest()[:6]) / 2**48


async def _skipped(bay: Bay, choice: Choice) -> set[str]:
    solved, unsolved = await _rewards(bay, choice.skip_solved), await _rewards(bay, choice.skip_unsolved)
    skipped = {task for task, rewards in solved.items() if min(rewards) >= FULL_REWARD}
    skipped |= {task for task, rewards in unsolved.items() if max(rewards) <= 0}
    if choice.skip_unsound:
        skipped |= await bay.unsound_tasks()
    return skipped


async def _rewards(bay: Bay, runs: Sequence[str]) -> dict[str, list[float]]:
    """By task. An Unscored sample tells nothing of how hard its task is."""
    rewards, served = defaultdict(list), set(bay.taskset_names)
    for run in runs:
        results = await bay.run_results(run)
        if not results:
            known = [card.name for card in await bay.list_runs()]
            raise NotFoundError(f"no run {run!r}. {suggest(run, known)}")
        played = {_taskset_of(result.task) for result in results}
        if played.isdisjoint(served):
            raise InputError(
                f"the run {run} played {', '.join(sorted(played))}, which is not served here: "
                "give a source its earlier name with NAME=PATH"
            )
        for result in results:
            if result.reward is not None:
                rewards[result.task].append(result.reward)
    return rewards


def _interleaved(refs: Sequence[str], weights: Mapping[str, float], tasksets: Sequence[str]) -> list[str]:
    """Every start of the list has the proportions, so a limit keeps them."""
    groups = defaultdict(list)
    for ref in refs:
        groups[_taskset_of(ref)].append(ref)
    for name, weight in weights.items():
        if name not in tasksets:
            raise InputError(f"there is no task set {name!r} to weigh. {suggest(name, tasksets)}")
        if weight and name not in groups:
            raise InputError(f"{name} has a weight of {weight:g}, but none of its tasks is left to choose")
    shares = {name: share for name in groups if (share := weights.get(name, 1))}
    end = min((len(groups[name]) / share for name, share in shares.items()), default=0)
    turns = {}
    for name, share in shares.items():
        for position, ref in enumerate(groups[name]):
            turns[ref] = (position + 0.5) / share
    return sorted((ref for ref in turns if turns[ref] <= end), key=turns.__getitem__)


def _taskset_of(ref: str) -> str:
    return ref.partition("/")[0]
