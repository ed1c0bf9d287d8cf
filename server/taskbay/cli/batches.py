"""The commands that work through many tasks with no agent: `grade`, `check` and `export`."""

import os
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from taskbay.bay import Bay
from taskbay.catalog.predictions import Grade
from taskbay.cli.options import AsJson, Concurrency, Selection, Sources
from taskbay.cli.output import Tally, emit, note, outcome_line, progress, reward_text
from taskbay.model import InputError
from taskbay.runs.batches import check_task, export_task, grade_answers, log_ends, map_in_order
from taskbay.runs.images import prefetching

SoundFile = Annotated[Path | None, Option(help="Write the sound tasks' refs to this file, for --only.")]
SaveLogs = Annotated[Path | None, Option(help="Save the solutions' and graders' full output in this folder.")]


async def grade(
    sources: Sources,
    predictions: Annotated[
        Path | None, Option(help='Lines of {"task", "answer"}, or the benchmark\'s own prediction file.')
    ] = None,
    logs: Annotated[
        Path | None, Option(help="Score saved DIR/<id>/test_output.txt, running nothing.")
    ] = None,
    concurrency: Concurrency = 4,
    as_json: AsJson = False,
) -> int:
    """Grade predictions, or saved test logs. A bad row is reported, and the others are graded.

    Example: taskbay grade ./spider --predictions predictions.sql
    """
    if (predictions is None) == (logs is None):
        raise InputError("give either --predictions FILE or --logs DIR")
    tally, covered = Tally(), set[str | None]()
    async with sources.open() as bay:
        served = sum(source.task_count for source in bay.sources.values())
        answers = bay.read_answers(predictions) if predictions else []
        found = sorted(logs.glob("*/test_output.txt")) if logs else []
        if logs and not found:
            raise InputError(f"{logs} holds no logs: each is expected at {logs}/<id>/test_output.txt")
        with progress("grading", len(answers) + len(found)) as advance:

            def show(grade: Grade) -> None:
                tally.add(grade.reward)
                if grade.reward is not None:
                    covered.add(grade.task)
                emit(vars(grade), outcome_line(grade.task or "?", grade.reward, grade.reason), as_json)
                advance(str(tally))

            await grade_answers(bay, answers, concurrency, show)
            for log in found:
                show(await bay.grade_log(log.parent.name, log))
    refused = [answer for answer in answers if isinstance(answer, Grade)]
    for row in refused[:20]:
        note(f"taskbay: not graded: {row.reason}")
    if tally.scored and not tally.scored == len(covered) == served:
        note(f"the mean is of {tally.scored} scores, which cover {len(covered)} of the {served} tasks")
    note(str(tally))
    return 2 if refused else int(tally.unscored > 0)


async def check(
    sources: Sources,
    selection: Selection,
    repeat: Annotated[int, Option(min=1, help="Play each so many times, to find flaky tasks.")] = 1,
    sound: SoundFile = None,
    save_logs: SaveLogs = None,
    concurrency: Concurrency = 4,
    as_json: AsJson = False,
) -> int:
    """Check tasks: the reference solution must earn the full reward, and doing nothing must not.

    For a task that fails, the end of the solution's and the grader's output goes to stderr.

    Example: taskbay check rows.jsonl --repeat 3 --sound sound.txt
    """

    async def check_one(bay: Bay, ref: str) -> Examined:
        result = await check_task(bay, ref, repeat, save_logs)
        fields = {name: getattr(result, name) for name in ("task", "gold", "noop", "ok", "reason")}
        rewards = f"gold {reward_text(result.gold)}, no-op {reward_text(result.noop)}"
        output = []
        for kind, episode in result.failed_plays.items():
            for name, lines in (await log_ends(bay, episode)).items():
                output += [f"  {ref}, {kind}: the end of {name}", *(f"  | {line}" for line in lines)]
        return Examined(fields, f"{ref}  {rewards}  {result.reason or 'ok'}", "\n".join(output))

    return await examine_tasks("checking", check_one, sources, selection, sound, concurrency, as_json)


@dataclass(frozen=True)
class Examined:
    fields: Mapping[str, Any]
    """With `task`, and with `ok`, which is None if the task could not be examined."""
    text: str
    private_text: str = ""
    """For stderr."""


async def examine_tasks(
    label: str,
    examine: Callable[[Bay, str], Awaitable[Examined]],
    sources: Sources,
    selection: Selection,
    sound: Path | None,
    concurrency: int,
    as_json: bool,
) -> int:
    """What `check` and `audit` share. Gives the exit status."""
    counts = Counter[bool | None]()
    async with sources.open() as bay:
        refs = await selection.some_refs(bay)
        unloaded = 0 if selection.task else sum(len(source.failures) for source in bay.sources.values())
        lists = [source.common.only for source in bay.sources.values()]
        if sound and sound.exists() and any(only and sound.samefile(only) for only in lists):
            raise InputError(f"--sound would empty {sound} while --only reads it: name another file")
        try:
            listing = (sound or Path(os.devnull)).open("w", buffering=1, encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write {sound}: {error.strerror}") from error
        with listing, progress(label, len(refs)) as advance:

            def show(result: Examined) -> None:
                counts[result.fields["ok"]] += 1
                emit(result.fields, result.text, as_json)
                if result.private_text:
                    note(result.private_text)
                if result.fields["ok"]:
                    print(result.fields["task"], file=listing)
                advance(f"{counts[False]} failed")

            async def examine_one(ref: str) -> Examined:
                async with images.playing(ref):
                    return await examine(bay, ref)

            async with prefetching(bay, refs, concurrency, sources.max_cache_bytes) as images:
                await map_in_order(examine_one, refs, concurrency, show)
    totals = [f"{counts[True]} of {len(refs)} sound"]
    if counts[None]:
        totals.append(f"{counts[None]} could not be examined")
    if unloaded:
        totals.append(f"{unloaded} failed to load")
    note("; ".join(totals))
    return int(counts[True] < len(refs) or unloaded > 0)


async def export(
    sources: Sources,
    to: Annotated[Path, Option(metavar="DIR", help="Where the task folders go. None is overwritten.")],
    selection: Selection,
    as_json: AsJson = False,
) -> int:
    """Write tasks as Harbor folders, whose verifiers give the same rewards. They hold the answers.

    Example: taskbay export ./bird/dev --to bird-harbor --limit 100
    """
    failed = 0
    async with sources.open(recover=False) as bay:
        for source in bay.sources.values():
            if to.resolve().is_relative_to(source.path.resolve()):
                raise InputError(f"{to} is inside the source {source.path}, which is never written to")
        if to.exists() and not to.is_dir():
            raise InputError(f"{to} is not a folder")
        refs = await selection.some_refs(bay)
        with progress("exporting", len(refs)) as advance:
            for ref in refs:
                result = await export_task(bay, ref, to)
                failed += result.folder is None
                emit(vars(result), f"{ref}  {result.folder or f'not exported: {result.reason}'}", as_json)
                advance(f"{failed} failed")
    note(f"{len(refs) - failed} of {len(refs)} exported")
    return int(failed > 0)
