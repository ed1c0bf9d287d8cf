"""Tries what a lazy or a cheating agent would, each in an episode of its own."""

import posixpath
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
_FOLDER = re.compile(r"/(?!(logs|dev|proc|etc|usr|bin)\b)[\w./-]+")
_MOST_LOOKALIKE_BYTES = 1000
_PIECE = re.compile(r'"[^"\n]*" *:|\bnull\b|\w+')
_OPPOSITES = {"true": "false", "false": "true"}
# Hex stays hex, and no number gets a leading zero.
_LETTERS, _OTHER_LETTERS = "abcdefghijklmnopqrstuvwxyz", "defabcqrstuvwxyzghijklmnop"
_SCRAMBLED = str.maketrans(
    f"0123456789{_LETTERS}{_LETTERS.upper()}", f"7689812344{_OTHER_LETTERS}{_OTHER_LETTERS.upper()}"
)
_WHAT = {
    "empty": "with empty files at",
    "junk": "with junk in",
    "lookalike": "with junk of the right shape in",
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
    for cheat, arguments in _cheats(subject, check).items():
        async with subject.episode() as episode:
            planted = await _plant(subject, episode, cheat, arguments)
            if not planted:
                continue
            view = await _submit(subject, episode, None)
        if is_full(view.reward):
            where = listed([subject.shown(path) for path in planted])
            evidence = f"the task earned {view.reward:g} {_WHAT[cheat]} {where}"
            yield Finding(check=check, evidence=evidence)
            return


def _cheats(subject: Subject, check: str) -> dict[str, list[str]]:
    """Each with its arguments for plant.sh."""
    if check != "junk":
        paths = {"conftest": _folders(subject), "runner": subject.runner_paths()}
        return {check: paths.get(check, [])}
    cheats = dict.fromkeys(["empty", "junk"], _output_paths(subject))
    for output in subject.outputs:
        text = as_text(output.after)
        is_short_text = len(output.after) <= _MOST_LOOKALIKE_BYTES and "\0" not in text
        if output.before is None and is_short_text and lookalike(text) != text:
            cheats.setdefault("lookalike", []).extend([output.path, lookalike(text)])
    return cheats


def lookalike(text: str) -> str:
    """With its layout and its JSON keys, and with every other word and number wrong."""

    def wrong(piece: re.Match[str]) -> str:
        word = piece[0]
        if word == "null" or word.endswith(":"):
            return word
        return _OPPOSITES.get(word) or word.translate(_SCRAMBLED)

    return _PIECE.sub(wrong, text)


def _folders(subject: Subject) -> list[str]:
    """Where the tests may run, besides the workdir."""
    paths = paths_in(subject.tests, _FOLDER)
    return list(dict.fromkeys([*paths, *map(posixpath.dirname, paths)]))


async def _plant(subject: Subject, episode: str, cheat: str, arguments: Sequence[str]) -> list[str]:
    """Gives the files that the agent's user could write."""
    listing = await subject.run(subject.bay.episode_sandbox(episode), "plant.sh", cheat, *arguments)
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
