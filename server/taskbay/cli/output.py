"""Results go to stdout; progress and totals go to stderr."""

import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_PLAIN_PROGRESS_SECONDS = 10


def emit(fields: Mapping[str, Any], text: str, as_json: bool) -> None:
    print(json.dumps(fields) if as_json else harmless(text), flush=True)


def note(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def harmless(text: str) -> str:
    """Task and agent text must not steer the terminal."""
    return _CONTROLS.sub("\ufffd", text.replace("\r\n", "\n"))


def reward_text(reward: float | None) -> str:
    return "unscored" if reward is None else f"{reward:.4g}"


def outcome_line(task: str, reward: float | None, reason: str | None) -> str:
    return f"{task}  {reward_text(reward)}  {reason or ''}".rstrip()


@dataclass
class Tally:
    """The running totals of some outcomes."""

    scored: int = 0
    unscored: int = 0
    total_reward: float = 0

    def add(self, reward: float | None) -> None:
        self.scored += reward is not None
        self.unscored += reward is None
        self.total_reward += reward or 0

    def __str__(self) -> str:
        mean = f"mean reward {self.total_reward / self.scored:.4f} over " if self.scored else ""
        return f"{mean}{self.scored} scored, {self.unscored} unscored"


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[str], None]]:
    """Gives a function to call, with the running totals, as each item is done."""
    # Pulls and builds take minutes, and must not look like a hang.
    logging.getLogger("taskbay.progress").setLevel(logging.INFO)
    done, shown = 0, time.monotonic()

    def advance_plainly(totals: str) -> None:
        nonlocal done, shown
        done += 1
        if time.monotonic() - shown > _PLAIN_PROGRESS_SECONDS:
            shown = time.monotonic()
            note(f"{label} {done}/{total} {totals}")

    if not sys.stderr.isatty():
        yield advance_plainly
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn(), "{task.description}")
    console = Console(stderr=True, soft_wrap=True)
    bar = bars.Progress(label, *columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty())
    with bar:
        job = bar.add_task("", total=total)
        yield lambda totals: bar.update(job, advance=1, description=totals)
