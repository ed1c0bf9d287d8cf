"""Reward files, and how metrics and steps become one number."""

import json
import math
import statistics
from collections.abc import Sequence

from taskbay.grading.faults import GradingError
from taskbay.model import printable

Metrics = dict[str, float]
MAX_BYTES = 2**20


def parse(name: str, data: bytes) -> Metrics:
    """Raises `GradingError`, which quotes nothing of the file."""
    if len(data) > MAX_BYTES:
        raise GradingError(f"{name} is over {MAX_BYTES:,} bytes")
    text = data.decode("utf-8-sig", errors="replace").strip()
    if not text:
        raise GradingError(f"{name} is empty")
    is_json = name.endswith(".json")
    try:
        values = json.loads(text) if is_json else {"reward": float(text)}
        if not isinstance(values, dict) or not all(isinstance(it, int | float) for it in values.values()):
            raise ValueError
        metrics = {printable(key): float(value) for key, value in values.items()}
    except (ValueError, OverflowError, RecursionError) as error:
        expected = "a flat JSON object of numbers" if is_json else "a number"
        raise GradingError(f"{name} is not {expected}") from error
    if not metrics:
        raise GradingError(f"{name} holds no metric")
    if not all(map(math.isfinite, metrics.values())):
        raise GradingError(f"{name} holds NaN or infinity")
    return metrics


def headline(metrics: Metrics, reward_key: str | None) -> float | None:
    """The reward among the metrics, if it is clear which one that is. A failed step has none, and earns 0."""
    if not metrics:
        return 0.0
    if reward_key is None and len(metrics) == 1:
        return next(iter(metrics.values()))
    return metrics.get(reward_key or "reward")


def missing_key_reason(metrics: Metrics, reward_key: str | None) -> str:
    return (
        f"reward.json has no key {reward_key or 'reward'!r}: choose among its metrics "
        f"({', '.join(list(metrics)[:20])}) with `-o reward_key=NAME`"
    )


def combine(steps: Sequence[Metrics], strategy: str) -> Metrics:
    if strategy == "final":
        return steps[-1]
    keys = dict.fromkeys(key for step in steps for key in step)
    return {key: statistics.mean(step.get(key, 0.0) for step in steps) for key in keys}
