"""`taskbay report`."""

import math
import sys
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from taskbay.bay import Bay
from taskbay.cli.options import AsJson
from taskbay.cli.output import emit, harmless, note
from taskbay.episodes.records import Records
from taskbay.episodes.views import Usage
from taskbay.model import InputError, suggest
from taskbay.runs.reports.exports import EXPORTERS, write_export
from taskbay.runs.reports.summary import Interval, Outcomes, Summary

_MOST_REASONS = 10
_MOST_VALUES = 20
"""A facet with more values is shown only when it is asked for."""

Table = list[list[str]]
Split = dict[str, Summary]
Runs = list[tuple[str, Outcomes]]


async def report(
    runs: Annotated[
        list[str] | None,
        Argument(metavar="[RUN]...", help="A name or its start. Default: the latest run. Two are compared."),
    ] = None,
    list_runs: Annotated[bool, Option("--list", help="List the runs.")] = False,
    by: Annotated[
        list[str] | None,
        Option(
            metavar="FACET|task|step",
            help="Split by this facet, by task, or by training step. Default: each facet with few values.",
        ),
    ] = None,
    export: Annotated[
        str | None, Option(metavar="|".join(EXPORTERS), help="Write the run's outcomes in this form.")
    ] = None,
    to: Annotated[Path | None, Option(help="The export's file (for atif, folder). Default: stdout.")] = None,
    sample: Annotated[int | None, Option(min=0, help="Only this sample of each task.")] = None,
    min_reward: Annotated[
        float | None, Option(help="Export only episodes that earned at least this, so no Unscored one.")
    ] = None,
    every_k: Annotated[
        bool, Option("--every-k", help="Give pass@k for every k that the samples allow.")
    ] = False,
    as_json: AsJson = False,
) -> int:
    """Sum up a run, compare two, or export one.

    Example: taskbay report before after --by difficulty
    """
    names: Sequence[str | None] = runs or [None]
    if len(names) > (1 if export else 2):
        raise InputError("give one run to export, or up to two to report on")
    if to and not export:
        raise InputError("--to goes with --export")
    if min_reward is not None and not (export and math.isfinite(min_reward)):
        raise InputError("--min-reward takes a number, and goes with --export")
    if export is not None and export not in EXPORTERS:
        raise InputError(f"there is no export {export!r}. {suggest(export, EXPORTERS)}")
    async with Bay.open_records() as records:
        if list_runs:
            await _list(records, as_json)
            return 0
        found = [await _load(records, name, sample) for name in names]
        if export:
            await _export(records, *found[0], export, to, min_reward)
        else:
            _show(found, by, every_k, as_json)
    return int(any(result.reward is None for _, outcomes in found for result in outcomes.counted))


def summary_line(summary: Summary) -> str:
    mean = "" if summary.mean is None else f"mean reward {_estimate(summary.mean, summary.interval)} over "
    parts = [f"{mean}{summary.scored} scored, {summary.unscored} unscored"]
    if len(summary.pass_at) > 1:
        k = summary.pass_at[-1].k
        parts.append(f"pass@{k} {_pass_rate(summary, k)}")
    if used := _usage_line(summary):
        parts.append(used)
    if used := _usage_line(summary.judge):
        parts.append(f"the judge: {used}")
    if summary.exposed:
        parts.append(f"in {summary.exposed} the agent could have read the answers")
    return "; ".join(parts)


def _usage_line(usage: Usage) -> str:
    parts = []
    if usage.prompt_tokens or usage.completion_tokens:
        cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
        parts.append(f"{usage.prompt_tokens:,} tokens in{cached}, {usage.completion_tokens:,} out")
    if usage.cost is not None:
        parts.append(_cost(usage))
    return ", ".join(parts)


def _cost(usage: Usage) -> str:
    if usage.cost is None:
        return "no price" if usage.unpriced else ""
    if usage.unpriced:
        return f"at least {dollars(usage.cost)} (episodes with unpriced calls: {usage.unpriced})"
    return dollars(usage.cost)


def dollars(amount: float) -> str:
    """What is not free never shows as 0."""
    if 0 < amount < 0.0001:
        return "<$0.0001"
    return f"${amount:,.2f}" if amount >= 1 else f"${amount:.4f}"


async def _export(
    records: Records, name: str, outcomes: Outcomes, form: str, to: Path | None, min_reward: float | None
) -> None:
    episodes = outcomes.counted
    if not episodes:
        raise InputError(f"the run {name} has no outcome to export")
    if min_reward is not None:
        episodes = [each for each in episodes if each.reward is not None and each.reward >= min_reward]
        if not episodes:
            raise InputError(f"no episode of the run {name} earned {min_reward:g} or more")
        note(f"{len(episodes)} of {len(outcomes.counted)} episodes earned {min_reward:g} or more")
    if to:
        await write_export(records, episodes, form, to)
    else:
        async for part in EXPORTERS[form](records, episodes):
            sys.stdout.buffer.write((harmless(part) if sys.stdout.isatty() else part).encode())
    note(f"{name}: {summary_line(outcomes.summary())}")


async def _load(records: Records, wanted: str | None, sample: int | None) -> tuple[str, Outcomes]:
    name = await records.find_run(wanted)
    results = [result for result in await records.results(name) if sample in (None, result.sample)]
    if not results:
        raise InputError(f"the run {name} has no sample {sample}: they are numbered from 0")
    return name, Outcomes(results)


async def _list(records: Records, as_json: bool) -> None:
    table = [["run", "updated", "mean reward", "scored", "unscored", "cost"]]
    for card in await records.runs():
        summary = Outcomes(await records.results(card.name)).summary()
        updated = f"{datetime.fromtimestamp(card.updated):%Y-%m-%d %H:%M}"
        counts = str(summary.scored), str(summary.unscored)
        table.append([card.name, updated, _mean(summary), *counts, _cost(summary)])
        if as_json:
            emit({"run": card.name, "updated": card.updated, **summary.model_dump()}, "", as_json)
    if not as_json:
        _print(table)


def _show(runs: Runs, by: list[str] | None, every_k: bool, as_json: bool) -> None:
    names, summaries = [name for name, _ in runs], [outcomes.summary(every_k=every_k) for _, outcomes in runs]
    known = _facets(runs)
    facets = by or [facet for facet, values in known.items() if 1 < len(values) <= _MOST_VALUES]
    splits = [{facet: _split(outcomes, facet, known, every_k) for facet in facets} for _, outcomes in runs]
    if "step" in facets and "step" not in known and not any(split["step"] for split in splits):
        raise InputError("these episodes have no step: only those of a training run do")
    comparison = runs[1][1].against(runs[0][1]) if len(runs) == 2 else None
    if as_json:
        for position, (name, summary, split) in enumerate(zip(names, summaries, splits, strict=True)):
            parts = {facet: {value: s.model_dump() for value, s in split[facet].items()} for facet in facets}
            against = {}
            if comparison and position:
                flipped = [flip.model_dump() for flip in runs[1][1].flips(runs[0][1])]
                against = {"against_first": {**comparison.model_dump(), "flipped": flipped}}
            emit({"run": name, **summary.model_dump(), "by": parts, **against}, "", as_json)
        return
    _print([["run", *names], *_figures(summaries)])
    if comparison and comparison.difference is not None:
        gain = _estimate(comparison.difference, comparison.interval)
        counts = f"better on {comparison.better}, worse on {comparison.worse}"
        print(f"\nSecond minus first, on the {comparison.tasks} tasks that both scored: {gain}; {counts}.")
    elif comparison:
        print("\nThe two runs have scored no task in common.")
    for facet in facets:
        is_step = facet == "step" and facet not in known
        values = sorted({value for split in splits for value in split[facet]}, key=int if is_step else str)
        cell = _passes if facet == "task" and facet not in known else _cell
        print()
        _print([[f"by {facet}"], *([f"  {v}", *(cell(s[facet].get(v)) for s in splits)] for v in values)])
    for name, summary in zip(names, summaries, strict=True):
        if reasons := list(summary.unscored_reasons.items()):
            print(f"\nunscored in {name}")
            shown = reasons[:_MOST_REASONS]
            if rest := sum(count for _, count in reasons[_MOST_REASONS:]):
                shown.append(("for other reasons", rest))
            _print([[f"  {count}", reason] for reason, count in shown])


def _facets(runs: Runs) -> dict[str, set[str]]:
    values: dict[str, set[str]] = {}
    for _, outcomes in runs:
        for facet, own in outcomes.facets().items():
            values.setdefault(facet, set()).update(own)
    return values


def _split(outcomes: Outcomes, by: str, facets: dict[str, set[str]], every_k: bool) -> Split:
    if by in facets:
        return outcomes.by_facet(by, every_k=every_k)
    if by == "task":
        return outcomes.by_task(every_k=every_k)
    if by == "step":
        return {str(step): summary for step, summary in outcomes.by_step(every_k=every_k).items()}
    raise InputError(f"these tasks have no facet {by!r}. {suggest(by, [*facets, 'task', 'step'])}")


def _figures(summaries: list[Summary]) -> Table:
    def row(label: str, cell: Callable[[Summary], object], *, always: bool = True) -> Table:
        cells = [cell(summary) for summary in summaries]
        return [[label, *map(str, cells)]] if always or any(cells) else []

    ks = sorted({rate.k for summary in summaries for rate in summary.pass_at})
    return [
        *row("mean reward [95%]", _mean),
        *([f"pass@{k}", *(_pass_rate(summary, k) for summary in summaries)] for k in ks),
        *row("tasks", lambda summary: summary.tasks),
        *row("scored", lambda summary: summary.scored),
        *row("unscored", lambda summary: summary.unscored),
        *row("unfinished", lambda summary: summary.unfinished, always=False),
        *row("could have read the answers", lambda summary: summary.exposed, always=False),
        *row("flagged by audit", lambda summary: summary.flagged, always=False),
        *row("tokens in", lambda summary: summary.prompt_tokens, always=False),
        *row("  of them cached", lambda summary: summary.cached_tokens, always=False),
        *row("tokens out", lambda summary: summary.completion_tokens, always=False),
        *row("cost", _cost, always=False),
        *row("judge's tokens in", lambda summary: summary.judge.prompt_tokens, always=False),
        *row("  of them cached", lambda summary: summary.judge.cached_tokens, always=False),
        *row("judge's tokens out", lambda summary: summary.judge.completion_tokens, always=False),
        *row("judge's cost", lambda summary: _cost(summary.judge), always=False),
    ]


def _pass_rate(summary: Summary, k: int) -> str:
    for rate in summary.pass_at:
        if rate.k == k:
            return f"{rate.rate:.4f}" + (f" (of {rate.tasks} tasks)" if rate.tasks < summary.tasks else "")
    return "-"


def _cell(summary: Summary | None) -> str:
    if summary is None:
        return "-"
    unscored = f", {summary.unscored} unscored" if summary.unscored else ""
    return f"{_mean(summary)} n={summary.scored}{unscored}"


def _passes(summary: Summary | None) -> str:
    if summary is None:
        return "-"
    unscored = f", {summary.unscored} unscored" if summary.unscored else ""
    if summary.mean is None:
        return f"-{unscored}"
    rate = summary.passed / summary.scored
    return f"pass rate {rate:.4f} ({summary.passed}/{summary.scored}), mean {summary.mean:.4f}{unscored}"


def _mean(summary: Summary) -> str:
    return "-" if summary.mean is None else _estimate(summary.mean, summary.interval)


def _estimate(value: float, interval: Interval | None) -> str:
    return f"{value:.4f}" + (f" [{interval[0]:.3f}, {interval[1]:.3f}]" if interval else "")


def _print(table: Table) -> None:
    rows = [[" ".join(harmless(cell).splitlines()) for cell in row] for row in table]
    widths = [max(len(row[n]) for row in rows if n < len(row)) for n in range(max(map(len, rows)))]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
