"""The text protocol: `<action>` and `<answer>` tags, for models without tool calls.

`taskbay run` and `TextEnv` share it. Scans are linear, since a model may repeat a tag for ever.

It follows Trinity-RFT's BIRD environment. The last complete tag counts, and in a task with a sandbox an
action is a shell command. Reasoning that the chat template opened and `max_tokens` cut has no mark at all, so
it is known only once an earlier reply has had a lone closing mark.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from taskbay.bay import Bay
from taskbay.episodes.views import EpisodeView
from taskbay.grading.reasoning import visible
from taskbay.llm import REASONING_MARK, REASONING_MARKS
from taskbay.model import InputError, JsonObject, Opening, ToolError, printable
from taskbay.runs.reports.transcripts import first_messages

_REMINDER = (
    "Your reply had no complete tag. End it with <action>...</action> to try something, "
    "or with <answer>...</answer> to give your final answer."
)
_TAG = re.compile(r"<(/?)(action|answer)>", re.IGNORECASE | re.ASCII)
# What stands between two tags that a sentence only names, as in "between <answer> and </answer>".
_PLACEHOLDERS = {"", "and", "...", "…", "/", "SQL", "COMMAND", "MESSAGE"}
_QUOTES = ("'", '"', "`")
_SQL_LABEL = re.compile(r"(sqlite|sql)\b", re.IGNORECASE)
_ANY_LABEL = re.compile(r"[\w+-]*\n")


@dataclass(frozen=True)
class Dialogue:
    """Where an episode stands after some replies."""

    view: EpisodeView
    max_turns: int
    """0 is no limit."""
    turns: int = 0
    observation: str = ""


def opening(bay: Bay, ref: str, view: Opening, max_turns: int, is_prompt_chosen: bool) -> list[JsonObject]:
    """A task that is answered in one reply gets no instructions of ours.

    A SQL task's own system prompt speaks of tools, so only one that the user has chosen is kept.
    """
    if view.systems:
        raise InputError(f"{ref} has tools of its own, which the text protocol cannot reach")
    turns = f" You have {max_turns} turns, the answer included." if max_turns else ""
    if "run_sql" in view.tools:
        source = bay.sources[ref.partition("/")[0]]
        rows = getattr(source.options, "max_obs_rows", None)
        shown = "its result" if rows is None else f"up to {rows} rows of its result"
        own = view.system_prompt if is_prompt_chosen else None
        protocol = (
            "You are a data analyst working with a read-only SQLite database. "
            "End each reply with one of two tags.\n"
            f"<action>SQL</action> runs one query and shows you {shown}.\n"
            "<answer>SQL</answer> submits your final query and ends the task.\n"
            f"Only the submitted query is graded.{turns}"
        )
    elif view.needs_sandbox:
        own = view.system_prompt
        protocol = (
            "End each reply with one of two tags.\n<action>COMMAND</action> runs a command in a new shell in "
            "the task's folder and shows you its output.\n<answer>MESSAGE</answer> hands in your work with a "
            f"final message, and ends the task.{turns}"
        )
    else:
        own, protocol = view.system_prompt, ""
    return first_messages("\n\n".join(filter(None, [own, protocol])), view.prompt)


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
    name, body = found[-1]
    if name == "answer":
        return await bay.call(view.episode, "submit", answer=bare_query(body) if is_query else body.strip())
    if is_query:
        return await bay.call(view.episode, "run_sql", sql=bare_query(body))
    return await bay.call(view.episode, "bash", command=_unfenced(body, _ANY_LABEL).strip())


class Tag(NamedTuple):
    name: str
    body: str


def follows_reasoning(reply: str) -> bool:
    """Whether it closes reasoning that it did not open."""
    first = REASONING_MARK.search(reply)
    return first is not None and first[0].lower() not in REASONING_MARKS


def tags(reply: str) -> list[Tag]:
    """The outermost pairs outside reasoning, in order. A closing tag pairs with the nearest opening one."""
    text = visible(reply)
    opened: dict[str, int] = {}
    pairs: list[tuple[int, Tag]] = []
    for mark in _TAG.finditer(text):
        name = mark[2].lower()
        if not mark[1]:
            is_quoted = text.endswith(_QUOTES, 0, mark.start())
            if not (is_quoted and name in opened):
                opened[name] = mark.end()
        elif name in opened:
            start = opened[name]
            while pairs and pairs[-1][0] > start:
                pairs.pop()
            pairs.append((start, Tag(name, text[start : mark.start()])))
            opened = {other: position for other, position in opened.items() if position < start}
    found = [tag for _, tag in pairs]
    return [tag for tag in found if tag.body.strip("`'\" \t\r\n") not in _PLACEHOLDERS] or found


def restore_closing_tag(reply: str, stops: Iterable[str]) -> str:
    """Servers leave out the stop string that ended a reply. It is put back if it closes the last tag."""
    marks = _TAG.findall(visible(reply))
    if not marks:
        return reply
    slash, name = marks[-1]
    closing = f"</{name.lower()}>"
    if not slash and any(stop.strip().lower().startswith(closing.removesuffix(">")) for stop in stops):
        return reply + closing
    return reply


def bare_query(body: str) -> str:
    """Without a fence around it, or semicolons at its end."""
    return _unfenced(body, _SQL_LABEL).strip().rstrip("; \t\r\n")


def final_answer(reply: str, *, is_query: bool) -> str:
    """For a whole response: its last `<answer>`, else (of a query) its last fenced block, else all of it."""
    answers = [tag.body for tag in tags(reply) if tag.name == "answer"]
    text = answers[-1] if answers else visible(reply)
    if not is_query:
        return text
    blocks = [] if answers else text.split("```")[1:-1:2]
    return bare_query(f"```{blocks[-1]}```" if blocks else text)


def _unfenced(body: str, label: re.Pattern[str]) -> str:
    body = body.strip()
    if len(body) < 6 or not (body.startswith("```") and body.endswith("```")):
        return body
    found = label.match(inner := body[3:-3])
    return inner[found.end() :] if found else inner
