"""A gym from a trainer's configuration, and its dataset."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

from taskbay.model import InputError
from taskbay.training import Gym


def open_gym(settings: Mapping[str, Any]) -> Gym:
    """`settings` has `url`, or else `source` and the settings of `Gym`. Equal ones share a gym."""
    return _open(json.dumps(dict(settings), sort_keys=True, default=str))


@cache
def _open(settings: str) -> Gym:
    given = json.loads(settings)
    if "url" in given:
        if others := given.keys() - {"url", "token", "retry_seconds"}:
            raise InputError(
                f"with `url`, the settings are the server's: leave out {', '.join(sorted(others))}"
            )
        return Gym.connect(**given)
    if not (source := given.pop("source", None)) and "config" not in given:
        raise InputError("`gym` needs `source`, `config` or `url`")
    return Gym(*([source] if isinstance(source, str) else source or []), **given)


def rows(gym: Gym, limits: Mapping[str, Any] | None = None, /, **choice: Any) -> list[dict[str, Any]]:
    """`gym.rows` for episodes with these limits. A bad limit is told here, before any model is asked."""
    gym.tool_env(**(limits or {}))
    found = gym.rows(**{"system_prompt": (limits or {}).get("system_prompt"), **choice})
    if not found:
        raise InputError("no task that can run is left to train on")
    return found
