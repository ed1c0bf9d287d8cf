"""`taskbay check`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Option

from taskbay.cli.options import AsJson, Concurrency, Selection, Sources
from taskbay.cli.output import emit, note, progress, reward_text
from taskbay.model import InputError
from taskbay.runs.check import Soundness, check_task
from taskbay.runs.parallel import map_in_order


async def check(
    sources: Sources,
    selection: Selection,
    repeat: Annotated[int, Option(min=1, help="Play each so many times, to find flaky tasks.")] = 1,
    sound: Annotated[
        Path | None, Option(help="Write the sound tasks' refs to this file, for --only.")
    ] = None,
    save_logs: Annotated[Path | None, Option(help="Save the graders' full output in this folder.")] = None,
    concurrency: Concurrency = 4,
    as_json: AsJson = False,
) -> int:
    """Check tasks: the reference solution must earn the full reward, and doing nothing must not.

    Example: taskbay check rows.jsonl --repeat 3 --sound sound.txt
    """
    failed = 0
    async with sources.open(quiet=True) as bay:
        refs = await selection.some_refs(bay)
        unloaded = 0 if selection.task else sum(len(source.failures) for source in bay.sources.values())
        with ExitStack() as stack:
            try:
                listing = sound and stack.enter_context(sound.open("w", buffering=1, encoding="utf-8"))
            except OSError as error:
                raise InputError(f"cannot write {sound}: {error.strerror}") from error
            advance = stack.enter_context(progress("checking", len(refs)))

            def show(result: Soundness) -> None:
                nonlocal failed
                failed += not result.ok
                rewards = f"gold {reward_text(result.gold)}, no-op {reward_text(result.noop)}"
                emit(vars(result), f"{result.task}  {rewards}  {result.reason or 'ok'}", as_json)
                if listing and result.ok:
                    print(result.task, file=listing)
                advance(f"{failed} failed")

            await map_in_order(lambda ref: check_task(bay, ref, repeat, save_logs), refs, concurrency, show)
    note(f"{len(refs) - failed} of {len(refs)} sound" + (f"; {unloaded} failed to load" if unloaded else ""))
    return int(failed + unloaded > 0)
