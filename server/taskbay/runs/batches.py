"""Work on many tasks that needs no agent: checking them, grading predictions, and exporting them."""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import anyio

from taskbay.bay import Bay
from taskbay.catalog.predictions import Answer, Grade
from taskbay.episodes.verdicts import Finding, Verdict
from taskbay.model import describe

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")
FULL_REWARD = 1 - 1e-9


async def map_in_order(
    work: Callable[[ItemT], Awaitable[ResultT]],
    items: Iterable[ItemT],
    concurrency: int,
    emit: Callable[[ResultT], None],
) -> None:
    waiting, finished, emitted = enumerate(items), dict[int, ResultT](), 0

    async def worker() -> None:
        nonlocal emitted
        for position, item in waiting:
            finished[position] = await work(item)
            while emitted in finished:
                emit(finished.pop(emitted))
                emitted += 1

    async with anyio.create_task_group() as group:
        for _ in range(concurrency):
            group.start_soon(worker)


@dataclass(frozen=True)
class Soundness:
    """A sound task's reference solution earns the full reward, and doing nothing does not."""

    task: str
    gold: float | None
    """The lowest over the repeats, or None if one had no score."""
    noop: float | None
    """The highest."""
    ok: bool
    reason: str | None


async def check_task(bay: Bay, ref: str, repeat: int = 1, logs: Path | None = None) -> Soundness:
    """With `logs`, each play's files are saved there, the grader's full output among them."""
    golds = [await _play(bay, ref, "gold", number, logs) for number in range(repeat)]
    noops = [await _play(bay, ref, "noop", number, logs) for number in range(repeat)]
    gold = min(golds, key=lambda play: -float("inf") if play.reward is None else play.reward)
    noop = max(noops, key=lambda play: float("inf") if play.reward is None else play.reward)
    faults = [_flakiness("the reference solution", golds), _flakiness("doing nothing", noops)]
    if gold.reward is None or gold.reward < FULL_REWARD:
        faults.append(_fault("the reference solution", gold))
    is_told_already = noop.reward is None and noop == gold
    if (noop.reward is None or noop.reward >= FULL_REWARD) and not is_told_already:
        faults.append(_fault("doing nothing", noop))
    reason = "; ".join(filter(None, faults)) or None
    is_unsound = any(play.reward is not None and play.reward < FULL_REWARD for play in golds) or any(
        play.reward is not None and play.reward >= FULL_REWARD for play in noops
    )
    if reason and is_unsound:
        verdict = Verdict(
            task=ref, command="check", ok=False, findings=(Finding(check="check", evidence=reason),)
        )
    else:
        verdict = Verdict(task=ref, command="check", ok=None if reason else True, reason=reason)
    await bay.record_verdict(verdict)
    return Soundness(ref, gold.reward, noop.reward, reason is None, reason)


async def _play(bay: Bay, ref: str, kind: str, number: int, logs: Path | None) -> Grade:
    try:
        view = await (bay.solve if kind == "gold" else bay.do_nothing)(ref)
        if logs:
            folder = logs / quote(ref, safe="") / f"{kind}-{number + 1}"
            for name, data in (await bay.all_episode_files(view.episode)).items():
                folder.mkdir(parents=True, exist_ok=True)
                (folder / name.removeprefix("private/").replace("/", "_")).write_bytes(data)
    except Exception as error:
        return Grade(ref, None, describe(error))
    return Grade(ref, view.reward, view.reason)


def _flakiness(what: str, plays: Sequence[Grade]) -> str | None:
    rewards = [play.reward for play in plays]
    return f"flaky: {what} earned {', '.join(map(str, rewards))}" if len(set(rewards)) > 1 else None


def _fault(what: str, play: Grade) -> str:
    earned = "got no score" if play.reward is None else f"earned {play.reward:g}"
    return f"{what} {earned}" + (f": {play.reason}" if play.reason else "")


async def grade_answers(
    bay: Bay, answers: Sequence[Answer | Grade], concurrency: int, emit: Callable[[Grade], None]
) -> None:
    in_bulk = bay.bulk_tasksets

    def bulk_taskset(answer: Answer | Grade) -> str | None:
        if isinstance(answer, Answer) and answer.task.taskset in in_bulk:
            return answer.task.taskset
        return None

    async def grade_one(answer: Answer | Grade) -> Grade:
        if isinstance(answer, Grade):
            return answer
        try:
            view = await bay.grade(answer.task.ref, answer.text)
        except Exception as error:
            return Grade(answer.task.ref, None, describe(error))
        return Grade(view.task, view.reward, view.reason, view.info)

    for taskset, group in groupby(answers, bulk_taskset):
        if taskset:
            await bay.grade_in_bulk([answer for answer in group if isinstance(answer, Answer)], emit)
        else:
            await map_in_order(grade_one, group, concurrency, emit)


@dataclass(frozen=True)
class Exported:
    task: str
    folder: str | None
    reason: str | None


async def export_task(bay: Bay, ref: str, to: Path) -> Exported:
    """Writes `to/<id>`, or with several task sets `to/<name>-<id>`. What is there already is left alone."""
    task = bay.indexed_task(ref)
    name = task.ref if len(bay.taskset_names) > 1 else task.id
    folder = to / re.sub(r"[^\w.-]|^\.", "-", name)
    try:
        await bay.export_task(ref, folder)
    except Exception as error:
        return Exported(ref, None, describe(error))
    return Exported(ref, str(folder), None)
