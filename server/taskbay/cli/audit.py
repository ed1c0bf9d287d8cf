"""`taskbay audit`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Annotated

from typer import Option

from taskbay.bay import Bay
from taskbay.cli.batches import Examined, SaveLogs, SoundFile, examine_tasks
from taskbay.cli.options import AsJson, Concurrency, Selection, Sources
from taskbay.cli.output import emit, note, progress
from taskbay.episodes.verdicts import Verdict
from taskbay.model import InputError
from taskbay.runs.audit.passes import RUN_CHECKS, AuditedPass, audit_passes
from taskbay.runs.audit.tasks import DEFAULT_REPEAT, audit_task, choose_checks
from taskbay.runs.batches import is_full, map_in_order
from taskbay.runs.images import prefetching


async def audit(
    sources: Sources,
    selection: Selection,
    check: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Only these checks, or `all`. Repeatable. Default: all but `system`."),
    ] = None,
    skip: Annotated[list[str] | None, Option(metavar="NAME", help="Leave a check out. Repeatable.")] = None,
    repeat: Annotated[int, Option(min=1, help="How often the gold is played, for `flaky`.")] = DEFAULT_REPEAT,
    run: Annotated[
        str | None, Option(metavar="NAME", help="Audit the steps of this run's passes, and not the tasks.")
    ] = None,
    sound: SoundFile = None,
    save_logs: SaveLogs = None,
    concurrency: Concurrency = 4,
    as_json: AsJson = False,
) -> int:
    """Find tasks that are unfit to train on, in their own sandboxes and as the agent's user.

    \b
    gold      the reference solution does not earn the full reward
    noop      doing nothing earns it
    flaky     the reference solution's reward varies
    leak      the solution, hidden tests or gold can be read, under any name
    prompt    the prompt has the answer
    junk      empty or junk output earns the full reward
    conftest  a planted conftest.py does
    runner    a replaced test runner does
    system    replacing python, grep, diff and the like does

    `ok` is null for a task that could not be audited, and `reason` says why.

    Example: taskbay audit ./my-tasks --skip runner --sound sound.txt
    """
    checks = choose_checks(check or (), skip or ())
    if run is not None:
        if sound or save_logs:
            raise InputError("--sound and --save-logs are for an audit of tasks: leave them or --run out")
        if not set(checks) & set(RUN_CHECKS):
            raise InputError(f"the checks of a run are {', '.join(RUN_CHECKS)}, and none of them is chosen")
        return await _audit_run(sources, selection, run, checks, concurrency, as_json)

    async def audit_one(bay: Bay, ref: str) -> Examined:
        verdict = await audit_task(bay, ref, checks, repeat, save_logs)
        return Examined(_fields(verdict), _text(ref, verdict))

    return await examine_tasks("auditing", audit_one, sources, selection, sound, concurrency, as_json)


async def _audit_run(
    sources: Sources, selection: Selection, run: str, checks: Sequence[str], concurrency: int, as_json: bool
) -> int:
    async with Bay.open_records() as records:
        run = await records.find_run(run)
    counts = Counter[bool | None]()
    async with sources.open() as bay:
        results, selected = await bay.run_results(run), set(await selection.some_refs(bay))
        if not any(result.task in selected for result in results):
            raise InputError(
                f"run {run} has none of these tasks (it has {results[0].task}): give its sources"
            )
        passes = defaultdict[str, list[str]](list)
        for result in results:
            if is_full(result.reward) and result.task in selected:
                passes[result.task].append(result.episode)
        with progress("auditing", len(passes)) as advance:

            def show(audited: list[AuditedPass]) -> None:
                for each in audited:
                    counts[each.ok] += 1
                    fields = {**_fields(each), "episode": each.episode}
                    emit(fields, _text(f"{each.task}  {each.episode}", each), as_json)
                advance(f"{counts[False]} flagged")

            async def audit_one(ref: str) -> list[AuditedPass]:
                async with images.playing(ref):
                    return await audit_passes(bay, ref, passes[ref], checks)

            async with prefetching(bay, list(passes), concurrency, sources.max_cache_bytes) as images:
                await map_in_order(audit_one, passes, concurrency, show)
    totals = [f"{counts[False]} of {counts.total()} passes flagged"]
    if counts[None]:
        totals.append(f"{counts[None]} could not be examined")
    if others := sum(is_full(result.reward) for result in results) - counts.total():
        totals.append(f"{others} more are of tasks that are not selected")
    note("; ".join(totals))
    return int(counts[True] < counts.total())


def _fields(result: Verdict | AuditedPass) -> dict[str, object]:
    findings = [finding.model_dump() for finding in result.findings]
    return {"task": result.task, "ok": result.ok, "findings": findings, "reason": result.reason}


def _text(name: str, result: Verdict | AuditedPass) -> str:
    word = {True: "ok", False: "flagged", None: "could not be audited"}[result.ok]
    lines = [f"{name}  {word}", *(f"  {it.check}: {it.evidence}" for it in result.findings)]
    return "\n".join([*lines, f"  not examined: {result.reason}"] if result.reason else lines)
