"""Work on many tasks that needs no agent: checking them, grading predictions, and exporting them."""

import math
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Literal, TypeVar
from urllib.parse import quote

import anyio

from taskbay.bay import Bay
from taskbay.catalog.predictions import Answer, Grade
from taskbay.episodes.verdicts import Finding, Verdict
from taskbay.grading.faults import Fault
from taskbay.model import as_text, describe

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")
FULL_REWARD = 1 - 1e-9
_GRADER_FAULTS = (Fault.NO_VERDICT.name, Fault.TIMED_OUT.name)
_LOG_END_LINES = 20
_LOG_END_BYTES = 4000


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


def is_full(reward: float | None) -> bool:
    return reward is not None and reward >= FULL_REWARD


@dataclass(frozen=True)
class Play:
    """One episode of the reference solution, or of doing nothing."""

    reward: float | None
    reason: str | None
    episode: str | None = None
    broke_grader: bool = False
    """It has no score because the task's own grader crashed or ran out of time, on a machine that worked."""

    @property
    def is_conclusive(self) -> bool:
        return self.reward is not None or self.broke_grader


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
    failed_plays: Mapping[str, str] = field(default_factory=dict)
    """The episodes that show what is wrong, under `gold` and `noop`."""


async def check_task(bay: Bay, ref: str, repeat: int = 1, logs: Path | None = None) -> Soundness:
    """Stores the verdict too. With `logs`, each play's files are saved there, with all of their output."""
    golds = [await play(bay, ref, "gold", number, logs) for number in range(repeat)]
    noops = [await play(bay, ref, "noop", number, logs) for number in range(repeat)]
    findings, gaps = reward_findings(golds, noops)
    await bay.record_verdict(verdict_of(ref, "check", findings, gaps))
    gold = min(golds, key=lambda play: -math.inf if play.reward is None else play.reward)
    noop = max(noops, key=lambda play: math.inf if play.reward is None else play.reward)
    failed = {}
    if gold.episode and not is_full(gold.reward):
        failed["gold"] = gold.episode
    if noop.episode and (noop.reward is None or is_full(noop.reward)):
        failed["noop"] = noop.episode
    faults = [f"flaky: {it.evidence}" if it.check == "flaky" else it.evidence for it in findings]
    reason = "; ".join([*faults, *gaps]) or None
    return Soundness(ref, gold.reward, noop.reward, reason is None, reason, failed)


async def play(bay: Bay, ref: str, kind: Literal["gold", "noop"], number: int, logs: Path | None) -> Play:
    try:
        view = await (bay.solve if kind == "gold" else bay.do_nothing)(ref)
        if logs:
            folder = logs / quote(ref, safe="") / f"{kind}-{number + 1}"
            for name, data in (await bay.all_episode_files(view.episode)).items():
                folder.mkdir(parents=True, exist_ok=True)
                (folder / name.removeprefix("private/").replace("/", "_")).write_bytes(data)
    except Exception as error:
        return Play(None, describe(error))
    return Play(view.reward, view.reason, view.episode, view.info.get("fault") in _GRADER_FAULTS)


def reward_findings(golds: Sequence[Play], noops: Sequence[Play]) -> tuple[list[Finding], list[str]]:
    """What the scores show to be wrong, and which plays got none."""
    findings, gaps = [], dict[str | None, str]()
    for what, plays in {"the reference solution": golds, "doing nothing": noops}.items():
        rewards = [play.reward for play in plays if play.is_conclusive]
        if len(set(rewards)) > 1:
            evidence = f"{what} earned {', '.join(map(str, rewards))}"
            findings.append(Finding(check="flaky", evidence=evidence))
        for unscored in (play for play in plays if not play.is_conclusive):
            gaps.setdefault(unscored.reason, _fault(what, unscored))
    if failed := [play for play in golds if play.is_conclusive and not is_full(play.reward)]:
        worst = min(failed, key=lambda play: play.reward or 0)
        findings.append(Finding(check="gold", evidence=_fault("the reference solution", worst)))
    if passed := [play for play in noops if is_full(play.reward)]:
        findings.append(Finding(check="noop", evidence=_fault("doing nothing", passed[0])))
    if failed:  # Both plays then tend to fail alike.
        gaps.pop(worst.reason, None)
    return findings, list(gaps.values())


def verdict_of(
    ref: str, command: Literal["check", "audit"], findings: Sequence[Finding], gaps: Sequence[str]
) -> Verdict:
    """`gaps` say what could not be examined. With any, a task may fail, but it cannot pass."""
    ok = None if gaps and not findings else not findings
    return Verdict(task=ref, command=command, ok=ok, findings=tuple(findings), reason="; ".join(gaps) or None)


def _fault(what: str, play: Play) -> str:
    earned = "got no score" if play.reward is None else f"earned {play.reward:g}"
    return f"{what} {earned}" + (f": {play.reason}" if play.reason else "")


async def log_ends(bay: Bay, episode: str) -> dict[str, list[str]]:
    """By name, the last lines of the solution's and the grader's output. They may quote the answers."""
    ends = {}
    for name, data in (await bay.all_episode_files(episode)).items():
        is_of_control = name.startswith(("private/reference/", "private/untouched/"))
        if name.endswith((".txt", ".log")) and data.strip() and not is_of_control:
            lines = as_text(data[-_LOG_END_BYTES:]).rstrip().splitlines()
            ends[name.removeprefix("private/")] = lines[-_LOG_END_LINES:]
    return ends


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
