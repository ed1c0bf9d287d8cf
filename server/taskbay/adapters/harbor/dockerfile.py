"""What a Dockerfile copies from its context, found without an engine."""

import json
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from taskbay.adapters.rows import read_text, reading
from taskbay.grading.reward_script.shell import was_saved_on_windows
from taskbay.model import InputError
from taskbay.sandboxes.base import Build
from taskbay.sandboxes.base_images import instructions

Files = dict[str, Path]
"""By their path in the sandbox."""
_MAX_SCRIPTS_CHECKED = 200


def named_sources(dockerfile: Path) -> Iterator[str]:
    """The paths and patterns of its COPY and ADD lines, relative to the context."""
    for keyword, flags, rest in instructions(read_text(dockerfile)):
        if keyword in ("COPY", "ADD") and "--from=" not in flags:
            yield from map(_relative, _words(rest)[:-1])


def windows_scripts(build: Build) -> Iterator[Path]:
    """Scripts that go into the image as they are, where their first line will not be understood."""
    scripts = [file for file in copied(build)[1].values() if file.suffix == ".sh"]
    for script in scripts[:_MAX_SCRIPTS_CHECKED]:
        with script.open("rb") as stream:
            if was_saved_on_windows(stream.readline(1000)):
                yield script


def copied(build: Build) -> tuple[str, Files]:
    """The last stage's workdir, and what its COPY and ADD lines take from the context."""
    sent = _sent_files(build.context)
    stages: dict[str, tuple[str, Files]] = {}
    name, workdir, files = "", "/", Files()
    for keyword, flags, rest in instructions(read_text(build.context / build.dockerfile)):
        words = _words(rest)
        if keyword == "FROM" and words:
            if name == build.target:
                break
            stages[name] = workdir, files
            workdir, inherited = stages.get(words[0].lower(), ("/", {}))
            name, files = words[-1].lower(), dict(inherited)
        elif keyword == "WORKDIR" and words:
            workdir = posixpath.normpath(posixpath.join(workdir, " ".join(words)))
        elif keyword in ("COPY", "ADD") and len(words) > 1 and "--from=" not in flags:
            target = posixpath.join(workdir, words[-1])
            for source in _matches(build.context, words[:-1]):
                is_into = words[-1].endswith(("/", ".")) or posixpath.normpath(target) == workdir
                place = posixpath.join(target, source.name) if is_into and not source.is_dir() else target
                files.update({path: file for path, file in placed(source, place) if file in sent})
    return workdir, files


def _sent_files(context: Path) -> set[Path]:
    """What the engine gets: nothing that is ignored, or reached through a link."""
    from docker.utils.build import exclude_paths

    ignore = context / ".dockerignore"
    lines = [line.strip() for line in read_text(ignore).splitlines()] if ignore.is_file() else []
    patterns = [line for line in lines if line and not line.startswith("#")]
    try:
        with reading(context):
            return {context / name for name in exclude_paths(str(context), patterns)}
    except re.error as error:
        raise InputError(f"{context} cannot be sent to the engine: {error}") from error


def _words(text: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        if isinstance(words := json.loads(text), list):
            return [str(word) for word in words]
    return [word.strip('"') for word in text.split()]


def _relative(source: str) -> str:
    return posixpath.normpath(f"/{source}").lstrip("/")


def _matches(context: Path, patterns: list[str]) -> Iterator[Path]:
    for relative in map(_relative, patterns):
        yield from sorted(context.glob(relative.replace("**", "*"))) if relative else [context]


def placed(source: Path, target: str) -> Iterator[tuple[str, Path]]:
    """Regular files only: a link could lead anywhere on the host."""
    walked = (Path(folder, name) for folder, _, names in os.walk(source) for name in names)
    for file in walked if source.is_dir() else [source]:
        if file.is_file() and not file.is_symlink():
            yield posixpath.normpath(posixpath.join(target, file.relative_to(source))), file
