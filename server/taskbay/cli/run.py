"""`taskbay run`."""

import json
from dataclasses import dataclass, replace
from typing import Annotated

import anyio
from typer import Option

from taskbay.cli.agents.harness import HarnessOptions
from taskbay.cli.agents.model import ModelOptions
from taskbay.cli.agents.program import ProgramOptions
from taskbay.cli.options import AsJson, Concurrency, Selection, Sources
from taskbay.cli.output import Tally, emit, note, outcome_line, progress
from taskbay.cli.report import dollars, summary_line
from taskbay.episodes.views import EpisodeSummary
from taskbay.model import InputError
from taskbay.runs.reports.summary import Score, summarise
from taskbay.runs.reports.transcripts import result_row
from taskbay.runs.rollouts.run import Run, Slot, open_run
from taskbay.runs.rollouts.settings import Settings

_NEED_NO_ENDPOINT = {"system_prompt", "max_steps", "timeout_minutes", "auto_submit"}
_TOKEN_COUNTS = ("prompt_tokens", "completion_tokens")
_IDLE_PROGRAM = (
    "taskbay: the agent never called a tool. It may lack a key (--agent-env) or a file (--agent-path)."
)


@dataclass(frozen=True)
class RolloutOptions:
    system_prompt: Annotated[
        str | None, Option(metavar="TEXT", help="In place of the task's own. An empty one removes it.")
    ] = None
    temperature: Annotated[float | None, Option(help="Default: the task's, else the endpoint's.")] = None
    top_p: Annotated[float | None, Option(help="Default: the task's, else the endpoint's.")] = None
    max_tokens: Annotated[int | None, Option(help="For each reply.")] = None
    reasoning_effort: Annotated[str | None, Option(help="Such as low, medium or high.")] = None
    seed: Annotated[int | None, Option(help="Sample N gets this seed plus N.")] = None
    logprobs: Annotated[bool | None, Option("--logprobs", help="Ask for logprobs, and keep them.")] = None
    token_ids: Annotated[bool | None, Option("--token-ids", help="Ask for token ids, and keep them.")] = None
    extra_body: Annotated[str | None, Option(metavar="JSON", help="More fields for each request.")] = None
    max_steps: Annotated[
        int | None,
        Option(
            "--max-steps",
            "--max-env-steps",
            help="Tool calls, turns of the text protocol, or a harness's model calls. 0 is no limit.",
        ),
    ] = None
    timeout_minutes: Annotated[float | None, Option(help="For each episode. 0 is no limit.")] = None
    max_episode_tokens: Annotated[
        int | None, Option(help="In and out, over all of an episode's model calls. 0 is no limit.")
    ] = None
    max_episode_cost: Annotated[
        float | None, Option(metavar="USD", help="For all of an episode's model calls. 0 is no limit.")
    ] = None
    auto_submit: Annotated[
        bool | None,
        Option(help="Grade the work of an agent that stops without submitting.", show_default=False),
    ] = None

    def settings(self) -> Settings:
        try:
            extra_body = None if self.extra_body is None else json.loads(self.extra_body)
        except ValueError as error:
            raise InputError(f"--extra-body takes a JSON object: {error}") from error
        return Settings.parse({**vars(self), "extra_body": extra_body}, "the flags")


async def run(
    sources: Sources,
    served: ModelOptions,
    program: ProgramOptions,
    inside: HarnessOptions,
    selection: Selection,
    rollout: RolloutOptions,
    judge_model: Annotated[str | None, Option(help="For tasks that a model grades.")] = None,
    judge_base_url: Annotated[str | None, Option(metavar="URL", help="The judge's endpoint.")] = None,
    judge_api: Annotated[
        str | None, Option(metavar="chat|responses|messages", help="What that speaks. Default: chat.")
    ] = None,
    samples: Annotated[int, Option(min=1, help="Episodes for each task.")] = 1,
    name: Annotated[
        str | None, Option(help="Default: made of the sources, the agent and the settings.")
    ] = None,
    fresh: Annotated[bool, Option("--fresh", help="Set this run's earlier results aside.")] = False,
    retry_unscored: Annotated[
        bool, Option("--retry-unscored/--keep-unscored", help="What resuming does with Unscored episodes.")
    ] = True,
    max_cost: Annotated[
        float | None,
        Option(
            metavar="USD",
            help="Start no model call once the run has cost this much, with its judge and earlier attempts. "
            "Episodes that it stops count for nothing, and are played again under a higher limit.",
        ),
    ] = None,
    concurrency: Concurrency = 8,
    as_json: AsJson = False,
) -> int:
    """Play tasks with a model on an endpoint, a real coding agent, or any MCP client. A repeat resumes.

    Example: taskbay run ./spider --model qwen3 --base-url http://localhost:8000/v1 --limit 20
    """
    flags, by_program = rollout.settings(), program.agent is not None
    if not by_program and program != ProgramOptions():
        raise InputError("--agent-env, --agent-path and --agent-sandbox go with --agent")
    is_self_served = by_program and served.base_url is None
    if is_self_served and (
        served != ModelOptions(served.model) or flags.model_fields_set - _NEED_NO_ENDPOINT
    ):
        raise InputError(
            "with --agent and no --base-url, the endpoint and the sampling are the program's own business"
        )
    by_harness = inside.harness is not None
    if by_program and by_harness:
        raise InputError("give --agent or --harness, not both")
    if (by_program or by_harness) and served.protocol != "tools":
        raise InputError("--protocol is for a model that plays by itself, with no --agent or --harness")
    judge = {"judge_model": judge_model, "judge_base_url": judge_base_url, "judge_api": judge_api}
    options = [f"{key}={json.dumps(value)}" for key, value in judge.items() if value]
    sources = replace(sources, option=[*(sources.option or ()), *options])
    async with sources.open(idle_minutes=0, max_sandboxes=concurrency) as bay:
        slots = [(ref, sample) for ref in await selection.some_refs(bay) for sample in range(samples)]
        if by_harness:
            player = inside.open(bay, served, (ref for ref, _ in slots))
        else:
            player = program.open(bay, served) if by_program else served.open()
        place = "" if is_self_served else served.url
        async with (
            player as agent,
            open_run(bay, agent, flags, name=name, place=place, fresh=fresh, max_cost=max_cost) as job,
        ):
            flags.require_price(agent.is_priced, agent.name)
            return await _play(job, slots, concurrency, retry_unscored, as_json, sources.max_cache_bytes)


async def _play(
    job: Run,
    slots: list[Slot],
    concurrency: int,
    retry_unscored: bool,
    as_json: bool,
    max_cache_bytes: int | None,
) -> int:
    if job.set_aside:
        note(f"the earlier results are kept as {job.set_aside}")
    kept, to_play = job.divide(slots, retry_unscored)
    resumed = f", of which {len(kept)} are done already (--fresh starts again)" if kept else ""
    noun = "episode" if len(slots) == 1 else "episodes"
    note(f"run {job.name}: {len(slots)} {noun}{resumed}")
    tally, scores, tokens, steps = Tally(), list[Score](), 0, 0
    try:
        with progress("running", len(slots)) as advance:

            def show(episode: EpisodeSummary) -> None:
                nonlocal tokens, steps
                scores.append(Score.of(episode))
                tally.add(episode.reward)
                row = result_row(episode)
                tokens += sum(n for name in _TOKEN_COUNTS if isinstance(n := row[name], int))
                steps += episode.step_count
                sample = f" #{episode.sample}" if slots[-1][1] else ""
                emit(row, outcome_line(f"{episode.task}{sample}", episode.reward, episode.reason), as_json)
                spent = f", {dollars(job.budget.spent)}" if job.budget.spent else ""
                advance(f"{tally}, {tokens:,} tokens{spent}" if tokens else str(tally))

            async for episodes in job.bay.run_episodes(job.name):
                for episode in episodes:
                    if episode.episode in kept:
                        show(episode)
            await job.play(to_play, concurrency, show, max_cache_bytes)
    finally:
        with anyio.CancelScope(shield=True):
            usages = await job.bay.run_usage(job.name)
        note(summary_line(summarise(scores, *usages)))
        left = len(slots) - len(scores)
        if job.agent.protocol == "mcp" and scores and not steps:
            note(_IDLE_PROGRAM)
        if job.agent.obstacle or (left and job.obstacle):
            note(f"taskbay: {job.obstacle}")
        if left:
            how = "with a higher --max-cost" if job.budget.is_spent else ""
            note(f"stopped with {left} to go: the same command resumes {how}".rstrip())
        else:
            note(f"more: taskbay report {job.name}")
    return int(tally.unscored > 0 or left > 0)
