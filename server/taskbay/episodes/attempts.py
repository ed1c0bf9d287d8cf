"""A run may attempt a task and sample several times. This says which attempt counts."""

from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from taskbay.episodes.views import LOST, OUT_OF_MONEY, EpisodeSummary, Result, Status


class Earlier(NamedTuple):
    """The least that a resumed run must hold of an attempt."""

    episode: str
    status: Status
    reason: str | None
    """Only of one that is Unscored."""


def has_outcome(episode: EpisodeSummary | Result | Earlier) -> bool:
    """Not if it is open, or was stopped from outside and so tells nothing of the agent or the task."""
    if episode.status == "unscored":
        return episode.reason not in (LOST, OUT_OF_MONEY)
    return episode.status == "scored"


def standing(attempts: Iterable[Result]) -> list[Result]:
    """The one attempt that stands for each task and sample: its score, else its last outcome or attempt.

    An episode with no sample, such as a trainer's, stands for itself.
    """
    chosen: dict[object, Result] = {}
    for attempt in sorted(attempts, key=attrgetter("started")):
        slot = attempt.episode if attempt.sample is None else (attempt.task, attempt.sample)
        held = chosen.setdefault(slot, attempt)
        if held is not attempt and replaces(attempt, held):
            chosen[slot] = attempt
    return list(chosen.values())


def replaces(later: Result | Earlier, held: Result | Earlier) -> bool:
    is_handed_in = has_outcome(later) or later.status == "grading"
    return not has_outcome(held) or (is_handed_in and held.status != "scored")
