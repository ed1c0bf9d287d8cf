"""`taskbay logs`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import dropwhile
from textwrap import indent
from typing import Annotated, Any

from typer import Argument, Option

from taskbay.bay import Bay
from taskbay.cli.options import AsJson
from taskbay.cli.output import emit, reward_text
from taskbay.episodes.views import EpisodeView, Step
from taskbay.model import as_text
from taskbay.runs.reports.transcripts import load_transcript, result_row

_LOG_SUFFIXES = (".log", ".txt", ".diff", "checks.json")
_CONTROL_RUNS = ("private/reference/", "private/untouched/")
_STEP_LINES = 20
_LOG_LINES = 80
_LINE_CHARACTERS = 500


async def logs(
    episode: Annotated[
        str | None,
        Argument(metavar="[EPISODE]", help="An id, or a task's ref for its latest. Default: the latest."),
    ] = None,
    full: Annotated[bool, Option("--full", help="Cut nothing, and add the control runs' output.")] = False,
    as_json: AsJson = False,
) -> int:
    """Print an episode's steps, the agent's log and the grader's output, which may quote the answers.

    Example: taskbay logs demo-sql/3
    """
    async with Bay.open_records() as records:
        view = await records.view(await records.find_episode(episode))
        steps = await records.steps(view.episode, 0, None)
        messages = _model_messages(await load_transcript(records, view)) if view.notes.get("turns") else []
        files = await records.all_files(view.episode)
    # The agent's come first, as the grader's are private.
    names = sorted(
        files, key=lambda name: (name.startswith(_CONTROL_RUNS), name.startswith("private/"), name)
    )
    texts = {name: as_text(files[name]) for name in names if name.endswith(_LOG_SUFFIXES)}
    row = {**result_row(view), "status": view.status, "answer": view.answer}
    fields = {**row, "steps": [step.model_dump() for step in steps], "messages": messages, "logs": texts}
    emit(fields, "\n\n".join(_sections(view, steps, messages, texts, full)), as_json)
    return int(view.status == "unscored")


def _model_messages(transcript: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The main conversation, then the others: after a compaction, the work goes on in one of those."""
    conversations = [transcript, *transcript.get("side_conversations", ())]
    return [message for conversation in conversations for message in conversation["messages"]]


def _sections(
    view: EpisodeView,
    steps: Sequence[Step],
    messages: Sequence[Mapping[str, Any]],
    texts: Mapping[str, str],
    full: bool,
) -> Iterator[str]:
    def quoted(text: str, most_lines: int = _STEP_LINES) -> str:
        return indent(text.rstrip() if full else _ends(text, most_lines), "    ")

    run = f" (run {view.run})" if view.run else ""
    yield f"{view.episode}: {view.task}{run}"
    if said := [quoted(text) for text in _conversation(messages, {step.result for step in steps})]:
        yield "== The model =="
        yield from said
    if steps:
        yield "== Steps =="
    for step in steps:
        heading = f"{step.number}. {step.tool} ({'failed, ' if step.is_error else ''}{step.seconds:.2f} s)"
        arguments = "\n".join(f"{name}: {_plain(value)}" for name, value in step.arguments.items())
        yield "\n".join(filter(None, [heading, quoted(arguments), "  ->", quoted(step.result)]))
    if view.answer and not steps:
        yield f"== Answer ==\n{quoted(view.answer)}"
    for name, text in texts.items():
        # A control run matters where it is the reason for a null.
        if full or view.status == "unscored" or not name.startswith(_CONTROL_RUNS):
            yield f"== {name.removeprefix('private/')} ==\n{quoted(text, _LOG_LINES) or '    (empty)'}"
    outcome = f"reward {reward_text(view.reward)}" if view.status == "scored" else view.status
    facts = [f"{name}: {_plain(value)}" for name, value in view.info.items() if value is not None]
    yield "\n".join(["== Outcome ==", ": ".join(filter(None, [outcome, view.reason])), *map(quoted, facts)])


def _conversation(messages: Sequence[Mapping[str, Any]], step_results: set[str]) -> Iterator[str]:
    """What the model wrote, and those results of its tools that are not among the steps."""
    for message in dropwhile(lambda message: message["role"] != "assistant", messages):
        content = _plain(message.get("content") or "")
        if message["role"] == "assistant":
            calls = [call.get("function") or call["custom"] for call in message.get("tool_calls") or ()]
            lines = [content, *(f"{it['name']}({it.get('arguments', it.get('input'))})" for it in calls)]
            yield "\n".join(filter(None, lines))
        elif content not in step_results:  # An agent with no tools gets its results as the user's words.
            yield f"-> {content}"


def _plain(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _ends(text: str, most_lines: int) -> str:
    """Mostly the end, where a failure is told."""
    lines = text.rstrip().split("\n")
    if (cut := len(lines) - most_lines) > 1:
        head = most_lines // 4
        lines[head : head + cut] = [f"[{cut:,} lines are cut: see --full]"]
    return "\n".join(
        line if len(line) <= _LINE_CHARACTERS else f"{line[:_LINE_CHARACTERS]} [cut: see --full]"
        for line in lines
    )
