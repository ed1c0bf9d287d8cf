"""A run's outcomes in the forms that other tools read. Each exporter yields the text of one file."""

import csv
import io
import json
import logging
import re
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from urllib.parse import quote

from taskbay.episodes.records import Records
from taskbay.episodes.views import EpisodeView, Result
from taskbay.llm.recording import TOKEN_COUNTS
from taskbay.model import InputError, JsonObject
from taskbay.runs.reports.atif import trajectory
from taskbay.runs.reports.tokens import token_sequences
from taskbay.runs.reports.transcripts import load_conversations, load_transcript, result_row

log = logging.getLogger(__name__)

PATCH = "patch.diff"
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@＝＋－＠]")
_JUDGES = [f"judge_{name}" for name in (*TOKEN_COUNTS, "cost")]
_LAST_COLUMNS = ["step", "cached_tokens", "cost", "unpriced_calls", *_JUDGES]
"""After the facets, since scripts may read the others by position."""

Episodes = Sequence[Result]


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
        row |= {name: row.pop(name) for name in _LAST_COLUMNS}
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
        yield json.dumps(trajectory(view, await load_conversations(records, view))) + "\n"


async def as_tokens(records: Records, episodes: Episodes) -> AsyncIterator[str]:
    """One sequence to a line. Those of an Unscored episode are masked whole, so that none passes for a 0."""
    gaps, has_ids = Counter[str](), False
    for episode in episodes:
        sequences = token_sequences((await records.model_calls(episode.episode)).calls, gaps)
        has_ids = has_ids or bool(sequences)
        gaps["episodes have no token ids, and are left out"] += not sequences
        not_kept = (await records.view(episode.episode)).notes.get("calls_not_kept")
        gaps["episodes were too long to record whole, and lack their last calls"] += bool(not_kept)
        for sequence in sequences:
            if episode.reward is None:
                sequence.loss_mask = [0] * len(sequence.token_ids)
                gaps["sequences are of Unscored episodes: their reward is null and their mask all 0"] += 1
            row = {"episode": episode.episode, "task": episode.task, "reward": episode.reward}
            yield json.dumps({**row, **vars(sequence)}) + "\n"
    if not has_ids:
        raise InputError(
            "these episodes have no token ids: run with --token-ids --logprobs, on vLLM, SGLang or llama.cpp"
        )
    for gap, count in (+gaps).items():
        log.warning("%d %s", count, gap)


EXPORTERS = {
    "jsonl": as_jsonl,
    "csv": as_csv,
    "swebench": as_predictions,
    "atif": as_trajectories,
    "tokens": as_tokens,
}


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
