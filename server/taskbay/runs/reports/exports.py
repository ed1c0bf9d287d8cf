"""A run's outcomes in the forms that other tools read. Each exporter yields the text of one file."""

import csv
import io
import json
import re
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from taskbay.episodes.records import Records
from taskbay.episodes.views import EpisodeView, Result
from taskbay.model import InputError, JsonObject
from taskbay.runs.reports.transcripts import Transcript, load_transcript, result_row, without_none

PATCH = "patch.diff"
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@＝＋－＠]")

Episodes = Sequence[Result]
ATIF_VERSION = "ATIF-v1.8"
_METRICS = ("prompt_tokens", "completion_tokens", "prompt_token_ids", "completion_token_ids", "logprobs")


async def as_jsonl(records: Records, episodes: Episodes) -> AsyncIterator[str]:
    for episode in episodes:
        view = await records.view(episode.episode)
        row = {**_row(view), "facets": view.facets, "settings": view.notes.get("settings")}
        yield json.dumps({**row, **await load_transcript(records, view)}) + "\n"


async def as_csv(records: Records, episodes: Episodes) -> AsyncIterator[str]:
    facets = sorted({name for episode in episodes for name in episode.facets})
    for position, episode in enumerate(episodes):
        row = _row(await records.view(episode.episode))
        row["info"] = json.dumps(row["info"], ensure_ascii=False)
        row |= {f"facet:{name}": ", ".join(episode.facets.get(name, ())) for name in facets}
        if position == 0:
            yield _csv_line(list(row))
        yield _csv_line(list(row.values()))


async def as_predictions(records: Records, episodes: Episodes) -> AsyncIterator[str]:
    """SWE-bench's. An agent that handed nothing in gets an empty patch, so that it counts against it."""
    if len({episode.task for episode in episodes}) < len(episodes):
        raise InputError("a predictions file holds one patch for each task: choose one with --sample N")
    patched = {episode.episode for episode in episodes if await records.has_file(episode.episode, PATCH)}
    if not patched:
        raise InputError("no episode of this run handed in a patch, so it has no SWE-bench predictions")
    for episode in episodes:
        patch = await records.file(episode.episode, PATCH) or b""
        if episode.episode in patched or episode.reward is not None:
            prediction = {
                "instance_id": episode.task.partition("/")[2],
                "model_name_or_path": episode.agent or (await records.view(episode.episode)).run,
                "model_patch": patch.decode(errors="surrogateescape"),
            }
            yield json.dumps(prediction) + "\n"


async def as_trajectories(records: Records, episodes: Episodes) -> AsyncIterator[str]:
    """One to a line."""
    for episode in episodes:
        view = await records.view(episode.episode)
        yield json.dumps(trajectory(view, await load_transcript(records, view))) + "\n"


EXPORTERS = {"jsonl": as_jsonl, "csv": as_csv, "swebench": as_predictions, "atif": as_trajectories}


async def write_export(records: Records, episodes: Episodes, form: str, path: Path) -> None:
    """ATIF has a file for each trajectory, so its `path` is a folder."""
    parts = EXPORTERS[form](records, episodes)
    try:
        if form == "atif":
            path.mkdir(parents=True, exist_ok=True)
            for episode in episodes:
                name = f"{quote(episode.task.replace('/', '__'), safe='')[:200]}.{episode.episode}.json"
                (path / name).write_text(await anext(parts), encoding="utf-8")
            return
        first = await anext(parts, "")  # Before the file is emptied, as this is where an exporter refuses.
        with path.open("w", encoding="utf-8", newline="") as file:
            file.write(first)
            async for part in parts:
                file.write(part)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def _row(view: EpisodeView) -> JsonObject:
    seconds = view.ended and round(view.ended - view.started, 3)
    return {**result_row(view), "agent": view.notes.get("agent"), "seconds": seconds, "answer": view.answer}


def _csv_line(cells: Sequence[object]) -> str:
    """A leading apostrophe makes a spreadsheet show as text what it would run as a formula."""
    inert = [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in cells]
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow(inert)
    return line.getvalue()


def trajectory(view: EpisodeView, transcript: Transcript) -> dict[str, Any]:
    """In ATIF, Harbor's format."""
    steps: list[dict[str, Any]] = []
    replies, protocol = iter(transcript["replies"]), view.notes.get("protocol")
    for message in transcript["messages"]:
        role, content = message["role"], message["content"] or ""
        if role == "assistant":
            steps.append(_agent_step(message, next(replies)))
        elif role == "tool" or (protocol == "text" and steps and steps[-1]["source"] == "agent"):
            result = without_none(source_call_id=message.get("tool_call_id"), content=content)
            steps[-1].setdefault("observation", {"results": []})["results"].append(result)
        else:
            steps.append({"source": role, "message": content})
    player, is_model = view.notes.get("agent"), protocol in ("tools", "text")
    return {
        "schema_version": ATIF_VERSION,
        "session_id": view.episode,
        "agent": without_none(
            name="taskbay" if is_model else player or "unknown",
            version=version("taskbay") if is_model else "unknown",
            model_name=player if is_model else None,
            tool_definitions=transcript["tools"] or None,
        ),
        "steps": [{"step_id": number, **step} for number, step in enumerate(steps, 1)],
        "final_metrics": without_none(
            total_prompt_tokens=view.notes.get("prompt_tokens"),
            total_completion_tokens=view.notes.get("completion_tokens"),
            total_steps=len(steps),
        ),
        "extra": result_row(view),
    }


def _agent_step(message: dict[str, Any], facts: dict[str, Any]) -> dict[str, Any]:
    calls = [
        {
            "tool_call_id": call["id"],
            "function_name": call["function"]["name"],
            "arguments": json.loads(call["function"]["arguments"]),
        }
        for call in message.get("tool_calls", ())
    ]
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return without_none(
        source="agent",
        timestamp=datetime.fromtimestamp(facts["time"], UTC).isoformat(),
        message=message["content"] or "",
        reasoning_content=reasoning if isinstance(reasoning, str) else None,
        tool_calls=calls or None,
        metrics={name: facts[name] for name in _METRICS if name in facts} or None,
        extra={name: value for name, value in facts.items() if name not in (*_METRICS, "time")} or None,
    )
