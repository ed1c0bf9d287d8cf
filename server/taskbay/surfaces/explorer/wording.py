"""Numbers, times and values as people read them."""

import json
import time
from collections.abc import Callable
from datetime import UTC, datetime

_UNITS = [(86400, "d"), (3600, "h"), (60, "min")]


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def reward(value: float) -> str:
    """Three places, or as many as it takes not to pass for a whole number."""
    short = round(value, 3)
    if short != value and short == round(short):
        return repr(value)
    return f"{short:zg}"


def mean(value: float | None) -> str:
    return "–" if value is None else f"{value:.3f}"


def duration(seconds: float) -> str:
    for size, unit in _UNITS:
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{max(seconds, 0) * 1000:.0f} ms"


def age(moment: float) -> float:
    return time.time() - moment


def ago(moment: float) -> str:
    seconds = age(moment)
    return next((f"{seconds // size:.0f} {unit} ago" for size, unit in _UNITS if seconds >= size), "just now")


def timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(" ", "seconds")


def plain(value: object) -> str:
    """Text as it is, and anything else as JSON: on one line if that is short."""
    if isinstance(value, str):
        return value
    line = json.dumps(value, ensure_ascii=False)
    return line if len(line) <= 60 else json.dumps(value, ensure_ascii=False, indent=2)


def fact(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int) and abs(value) >= 10_000:
        return f"{value:,}"
    return f"{value:.10g}" if isinstance(value, float) else plain(value)


def label(name: str) -> str:
    """`max_steps` as words. A name such as FAIL_TO_PASS is someone's own, and stays."""
    return name.replace("_", " ").capitalize() if name.islower() else name


FILTERS: dict[str, Callable[..., object]] = {
    "thousands": "{:,}".format,
    **{f.__name__: f for f in (counted, reward, mean, duration, age, ago, timestamp, plain, fact, label)},
}
