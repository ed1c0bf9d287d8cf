"""One agent's try at one task, from the start of the episode to its outcome."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import anyio

from taskbay.bay import Bay
from taskbay.episodes.views import EpisodeView
from taskbay.grading.faults import Fault
from taskbay.model import JsonObject, describe
from taskbay.runs.rollouts.settings import Protocol, Settings

MAX_FAILURES_IN_A_ROW = 10


@dataclass
class Attempt:
    bay: Bay
    view: EpisodeView
    settings: Settings
    sample: int
    excuse: str | None = None
    """The outside failure that the agent is waiting on. If time runs out now, that is not its 0."""


class Agent(ABC):
    name: str
    protocol: Protocol
    identity: JsonObject
    """What makes its results another agent's. Only a hash of it is stored."""
    can_read_answers = False
    obstacle: str | None = None
    """Set once there is no use in starting more episodes."""
    failures_in_a_row = 0

    @abstractmethod
    async def play(self, attempt: Attempt) -> str:
        """Works until the episode is over or the agent stops, and says why it stopped.

        An exception leaves the episode Unscored, so nothing that the agent does may raise one.
        """


async def play_once(
    bay: Bay, agent: Agent, task: str, flags: Settings, *, run: str, sample: int, notes: JsonObject
) -> EpisodeView:
    notes = {**notes, "agent": agent.name, "protocol": agent.protocol, "exposed": agent.can_read_answers}
    try:
        card = await bay.get_task(task)
        settings = flags.for_task(card, agent.protocol)
    except Exception as error:  # One bad row or failed download must not stop the others.
        return await bay.record_failed_start(task, describe(error), run=run, sample=sample, notes=notes)
    if card.needs_sandbox and not bay.isolates:
        notes["exposed"] = True
    view = await bay.start_episode(
        task,
        max_steps=0 if agent.protocol == "text" else settings.max_steps,
        timeout_minutes=0,  # Timed here, where it is known whether the agent or its endpoint used it up.
        auto_submit=settings.auto_submit,
        run=run,
        sample=sample,
        notes={**notes, "settings": settings.model_dump(exclude_none=True, exclude={"extra_body"})},
    )
    if view.is_over:
        return view
    fault, reason = await _play(agent, Attempt(bay, view, settings, sample))
    ended = await bay.stop_episode(view.episode, fault, reason)
    agent.failures_in_a_row = agent.failures_in_a_row + 1 if fault is Fault.UNGRADABLE else 0
    if agent.failures_in_a_row >= MAX_FAILURES_IN_A_ROW and not agent.obstacle:
        agent.obstacle = f"{agent.failures_in_a_row} episodes in a row failed. The last: {reason}"
    return ended


async def _play(agent: Agent, attempt: Attempt) -> tuple[Fault, str]:
    """The one place that names why an agent stopped: it ran out of something, or its harness failed."""
    minutes = attempt.settings.timeout_minutes or math.inf
    try:
        with anyio.move_on_after(60 * minutes):
            return Fault.WRONG_ANSWER, await agent.play(attempt)
    except Exception as error:
        return Fault.UNGRADABLE, describe(error)
    reason = f"the time limit of {minutes:g} minutes was reached"
    if attempt.excuse:
        return Fault.UNGRADABLE, f"{attempt.excuse}, and {reason}"
    return Fault.WRONG_ANSWER, reason
