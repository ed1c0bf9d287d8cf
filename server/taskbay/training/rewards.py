"""A reward function in the form that verl calls, and advantages that leave Unscored samples out."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from taskbay.bay import Bay
from taskbay.episodes.tools import MAX_TEXT_CHARACTERS
from taskbay.model import InputError
from taskbay.runs.rollouts.text import final_answer
from taskbay.training.gym import Gym

_TINY = 1e-6


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: str | int,
    extra_info: Mapping[str, Any] | None = None,
    *,
    source: str | Path | Sequence[str | Path] = (),
    config: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    format: str | None = None,
    sandbox: str | None = None,
    images: Mapping[str, str] | None = None,
    unscored: float = 0.0,
    **others: Any,
) -> dict[str, float]:
    """Grades a model's whole response. `ground_truth` is the task's ref, so no answer is in the dataset.

    `scored` is 0.0 for an Unscored sample, whose `score` is then `unscored`. `others` are verl's, and unused.
    """
    sources = [source] if isinstance(source, str | Path) else list(source)
    gym = Gym(
        *sources,
        config=config,
        options=_plain(options),
        format=format,
        sandbox=sandbox,
        images=_plain(images),
    )
    reward = gym.call(_grade, str(ground_truth), solution_str, bool(sources))
    return {"score": unscored if reward is None else reward, "scored": float(reward is not None)}


def group_advantages(rewards: Sequence[float | None], *, scale: bool = True) -> list[float]:
    """GRPO's, for the samples of one task. None and NaN get 0, and have no part in the others' baseline."""
    known = [None if reward is None or not math.isfinite(reward) else reward for reward in rewards]
    scored = [reward for reward in known if reward is not None]
    if len(scored) < 2:
        return [0.0] * len(known)
    mean = fmean(scored)
    spread = stdev(scored) + _TINY if scale else 1
    return [0.0 if reward is None else (reward - mean) / spread for reward in known]


async def _grade(bay: Bay, task: str, response: str, has_source: bool) -> float | None:
    ref = await bay.task_ref(task)
    if bay.is_demo and not has_source and task != ref:
        raise InputError("compute_score needs `source`, or a taskbay.toml that names the task sets")
    if not isinstance(response, str):
        raise InputError(f"solution_str must be text, not {type(response).__name__}")
    answer = final_answer(response, is_query="run_sql" in bay.indexed_task(ref).tools)
    # What no submit would take is the policy's failure, and must not end the training with an error.
    return (await bay.grade(task, answer)).reward if len(answer) <= MAX_TEXT_CHARACTERS else 0.0


def _plain(value: Any) -> Any:
    """verl's settings come as OmegaConf containers."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, Sequence) and not isinstance(value, str) else value
