"""`taskbay shell`."""

import logging
from contextlib import AsyncExitStack, suppress
from typing import Annotated

from typer import Option

from taskbay.bay import Bay
from taskbay.cli.options import AsJson, Sources
from taskbay.cli.output import emit, note, outcome_line
from taskbay.episodes.views import EpisodeDetail
from taskbay.model import InfraError, InputError, ToolError
from taskbay.runs.images import progress_log


async def shell(
    sources: Sources,
    task: Annotated[
        str | None, Option(metavar="REF", help="Default: that of --episode, or the source's only task.")
    ] = None,
    gold: Annotated[bool, Option("--gold", help="Apply the reference solution first.")] = False,
    episode: Annotated[
        str | None,
        Option(metavar="ID", help="Apply this episode's patch or artifacts first, or else replay its steps."),
    ] = None,
    grade: Annotated[bool, Option("--grade", help="Grade the work when the shell exits.")] = False,
    as_json: AsJson = False,
) -> int:
    """Open a terminal in a task's sandbox, as the agent's user. Commands can be piped in too.

    Example: taskbay shell ./my-tasks --task hello --gold --grade
    """
    from taskbay.cli import terminal  # Late: Windows has no termios.

    if gold and episode:
        raise InputError("give --gold or --episode, not both")
    progress_log.setLevel(logging.INFO)
    async with sources.open(idle_minutes=0) as bay, AsyncExitStack() as processes:
        earlier = await bay.get_episode(episode) if episode else None
        view = await bay.start_reference_episode(await _chosen(bay, task, earlier))
        if view.is_over:
            raise InfraError(f"{view.task} cannot start: {view.reason}")
        answer = await bay.apply_solution(view.episode) if gold else None
        if earlier:
            await _apply(bay, view.episode, earlier)
            answer = earlier.answer
        while view.status == "running":  # A task of several steps has a shell for each.
            sandbox = bay.episode_sandbox(view.episode)
            ending = "grades the work" if grade else "removes the sandbox"
            note(f"{view.task}, in {sandbox.workdir}. Exiting {ending}.")
            await terminal.attach(sandbox, processes, output=2 if as_json else 1)
            if not grade:
                return 0
            view = await bay.submit(view.episode, answer)
            if view.status == "running":
                note(f"The task goes on:\n\n{view.prompt}\n")
    fields = view.model_dump(include={"task", "reward", "reason", "info", "episode"})
    emit(fields, outcome_line(view.task, view.reward, view.reason), as_json)
    note(f"the grader's output: taskbay logs {view.episode}")
    return int(view.reward is None)


async def _chosen(bay: Bay, task: str | None, earlier: EpisodeDetail | None) -> str:
    if task is None and earlier is None:
        hits = await bay.search_tasks(limit=1)
        if hits.total != 1:
            raise InputError(f"give --task REF: there are {hits.total} tasks, and `taskbay tasks` lists them")
        task = hits.tasks[0].ref
    card = await bay.get_task(task or (earlier.task if earlier else ""))
    if earlier and earlier.task not in (card.ref, *card.aliases):
        raise InputError(f"episode {earlier.episode} played {earlier.task}, not {card.ref}")
    if not card.needs_sandbox:
        raise InputError(f"{card.ref} is answered in text and has no sandbox: `taskbay grade` scores answers")
    return card.ref


async def _apply(bay: Bay, episode: str, earlier: EpisodeDetail) -> None:
    if await bay.apply_submission(episode, earlier.episode):
        return
    # A submit that was rejected may be stored without what was wrong with it.
    steps = [step for step in earlier.steps if not (step.tool == "submit" and step.is_error)]
    if steps and steps[-1].tool == "submit":
        steps.pop()
    if not steps:
        raise InputError(
            f"episode {earlier.episode} has neither a stored patch or artifacts, nor steps to replay"
        )
    note(f"replaying the {len(steps)} steps of {earlier.episode}, which may turn out otherwise this time")
    for step in steps:
        with suppress(ToolError):  # A step that failed then may have had its effect all the same.
            await bay.call_tool(episode, step.tool, step.arguments)
    if (view := await bay.view_episode(episode)).status != "running":
        raise InfraError(f"the steps of {earlier.episode} ended the task: {view.reason or view.status}")
