"""A reward function in the form that verl calls, and advantages that leave Unscored samples out."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from taskbay.model import InputError
from taskbay.training.gym import Gym
from taskbay.training.wire import blocking

_TINY = 1e-6
_connect = cache(Gym.connect)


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
    url: str | None = None,
    token: str | None = None,
    **others: Any,
) -> dict[str, float]:
    """Grades a model's whole response. `ground_truth` is the task's ref, so no answer is in the dataset.

    `scored` is 0.0 for an Unscored sample, whose `score` is then `unscored`. `others` are verl's, and unused.
    With `url` and `token`, as `Gym.connect` takes them, a server grades it.
    """
    sources = [source] if isinstance(source, str | Path) else list(source)
    settings = {"config": config, "options": options, "format": format, "sandbox": sandbox, "images": images}
    if url and (sources or any(settings.values())):
        raise InputError("with `url`, the task sets and their settings are the server's: give none here")
    gym = _connect(url, token) if url else Gym(*sources, **_plain(settings))
    score = blocking(gym._score)
    reward = score(str(ground_truth), solution_str, run=None, step=None, is_source_named=bool(sources or url))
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


def _plain(value: Any) -> Any:
    """verl's settings come as OmegaConf containers."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, Sequence) and not isinstance(value, str) else value
