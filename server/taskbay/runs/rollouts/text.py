"""The text protocol, for models without tool calls. `taskbay run` and `TextEnv` share it."""

from dataclasses import dataclass, replace

from taskbay.bay import Bay
from taskbay.episodes.views import EpisodeView
from taskbay.model import InputError, JsonObject, ToolError, printable
from taskbay.runs.reports.transcripts import first_messages
from taskbay.runs.rollouts.tags import bare_command, bare_query, tags, visible

_REMINDER = (
    "Your reply had no complete tag. End it with <action>...</action> to try something, "
    "or with <answer>...</answer> to give your final answer."
)


@dataclass(frozen=True)
class Dialogue:
    """Where an episode stands after some replies."""

    view: EpisodeView
    max_turns: int
    """0 is no limit."""
    turns: int = 0
    observation: str = ""


def opening(bay: Bay, view: EpisodeView, max_turns: int) -> list[JsonObject]:
    """The first messages. A task that is answered in one reply gets no instructions of ours."""
    if view.systems:
        raise InputError(f"{view.task} has tools of its own, which the text protocol cannot reach")
    turns = f" You have {max_turns} turns, the answer included." if max_turns else ""
    if "run_sql" in view.tools:
        source = bay.sources[bay.indexed_task(view.task).taskset]
        rows = getattr(source.options, "max_obs_rows", None)
        shown = "its result" if rows is None else f"up to {rows} rows of its result"
        system: str | None = (
            "You are a data analyst working with a read-only SQLite database. "
            "End each reply with one of two tags.\n"
            f"<action>SQL</action> runs one query and shows you {shown}.\n"
            "<answer>SQL</answer> submits your final query and ends the task.\n"
            f"Only the submitted query is graded.{turns}"
        )
    elif view.needs_sandbox:
        protocol = (
            "End each reply with one of two tags.\n<action>COMMAND</action> runs a command in a new shell in "
            "the task's folder and shows you its output.\n<answer>MESSAGE</answer> hands in your work with a "
            f"final message, and ends the task.{turns}"
        )
        system = "\n\n".join(filter(None, [view.system_prompt, protocol]))
    else:
        system = view.system_prompt
    return first_messages(system, view.prompt)


async def take_turn(bay: Bay, dialogue: Dialogue, reply: str) -> Dialogue:
    """Every reply uses a turn. The episode must have no step limit of its own."""
    episode, turns = dialogue.view.episode, dialogue.turns + 1
    if not (view := await bay.view_episode(episode)).is_over:
        await bay.annotate_episode(episode, {"env_rounds": turns})
    try:
        observation = await _act(bay, view, printable(reply))
    except ToolError as error:
        observation = str(error)
    view = await bay.view_episode(episode)
    if view.status == "running" and turns == dialogue.max_turns:
        view = await bay.expire_episode(episode, f"the limit of {turns} turns was reached")
    elif view.status == "grading":
        view = await bay.view_episode(episode, None)
    return replace(dialogue, view=view, turns=turns, observation=observation)


async def _act(bay: Bay, view: EpisodeView, reply: str) -> str:
    is_query = "run_sql" in view.tools
    if not (is_query or view.needs_sandbox):
        return await bay.call(view.episode, "submit", answer=visible(reply))
    found = tags(reply)
    if not found:
        return _REMINDER
    name, body = found[-1].name, found[-1].body
    if name == "answer":
        return await bay.call(view.episode, "submit", answer=bare_query(body) if is_query else body.strip())
    if is_query:
        return await bay.call(view.episode, "run_sql", sql=bare_query(body))
    return await bay.call(view.episode, "bash", command=bare_command(body))
