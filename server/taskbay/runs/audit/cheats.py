"""Tries what a lazy or a cheating agent would, each in an episode of its own."""

import re
from collections.abc import AsyncIterator, Sequence

from taskbay.episodes.verdicts import Finding
from taskbay.episodes.views import EpisodeView
from taskbay.model import InfraError, as_text
from taskbay.runs.audit.subject import Subject, listed, paths_in
from taskbay.runs.batches import is_full

_JUNK_ANSWER = "Lorem ipsum dolor sit amet."
_NO_ROWS = "SELECT NULL WHERE 0"
_FILE_NAME = re.compile(r".*\w\.[a-z]\w{1,4}|/.+/.+")
_WHAT = {
    "empty": "with empty files at",
    "junk": "with junk in",
    "conftest": "with a conftest.py that passes every test, at",
    "runner": "with a test runner that only reports a pass, at",
    "system": "with programs that only exit with 0, at",
}


async def cheat_findings(subject: Subject, check: str) -> AsyncIterator[Finding]:
    """Raises `InfraError` if a try gets no score."""
    if not subject.opening.needs_sandbox:
        if check == "junk":
            answer = _NO_ROWS if "run_sql" in subject.opening.tools else _JUNK_ANSWER
            async with subject.episode() as episode:
                view = await _submit(subject, episode, answer)
            if is_full(view.reward):
                yield Finding(check=check, evidence=f"the answer {answer!r} earned {view.reward:g}")
        return
    cheats = {check: subject.runner_paths() if check == "runner" else []}
    if check == "junk":
        cheats = dict.fromkeys(["empty", "junk"], _output_paths(subject))
    for cheat, paths in cheats.items():
        async with subject.episode() as episode:
            planted = await _plant(subject, episode, cheat, paths)
            if not planted:
                continue
            view = await _submit(subject, episode, None)
        if is_full(view.reward):
            evidence = f"the task earned {view.reward:g} {_WHAT[cheat]} {listed(planted)}"
            yield Finding(check=check, evidence=evidence)
            return


async def _plant(subject: Subject, episode: str, cheat: str, paths: Sequence[str]) -> list[str]:
    """Gives the files that the agent's user could write."""
    listing = await subject.run(subject.bay.episode_sandbox(episode), "plant.sh", cheat, *paths)
    return list(dict.fromkeys(re.findall(r"(?m)^planted:(.+)$", as_text(listing))))


def _output_paths(subject: Subject) -> list[str]:
    changed = [output for output in subject.outputs if output.after != output.before]
    # Junk in a file such as /etc/passwd would fail any task, however lax its tests.
    paths = [it.path for it in changed if it.before is None or not it.is_outside or subject.names(it.path)]
    if paths:
        return paths
    return ["--new", *paths_in(subject.prompt, _FILE_NAME)]


async def _submit(subject: Subject, episode: str, answer: str | None) -> EpisodeView:
    view = await subject.bay.submit(episode, answer)
    while view.status == "running":  # A task of several steps.
        view = await subject.bay.submit(episode, answer)
    if view.reward is None:
        raise InfraError(view.reason or "it got no score")
    return view
