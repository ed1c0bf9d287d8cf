"""The task's files in the agent's workdir, worked out without an engine."""

import json
import os
import posixpath
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from taskbay.adapters.harbor.folder import DOCKERFILE, TaskFolder
from taskbay.adapters.rows import read_text
from taskbay.grading.reward_script.text import was_saved_on_windows
from taskbay.model import InputError, digest
from taskbay.sandboxes.base import Build
from taskbay.sandboxes.files import fingerprint

Files = dict[str, Path]
"""By their path in the sandbox."""
_MAX_SCRIPTS_CHECKED = 200


def workspace(task: TaskFolder, cache: Path) -> Path | None:
    """A folder of what is uploaded, or copied by the Dockerfile. None if that is nothing."""
    environment, first = task.environment.folder, task.steps[0]
    workdir, files = "/", Files()
    uploads = [first.folder / "workdir"] if first.name else []
    if (environment / DOCKERFILE).is_file():
        task.require_public(environment)
        task.require_public(environment / DOCKERFILE)
        workdir, files = _copied(Build(context=environment))
    elif not task.environment.has_build_files:
        uploads.insert(0, environment)
    workdir = task.config.environment.workdir or workdir
    for source in filter(Path.is_dir, uploads):
        task.require_public(source)
        files.update(_placed(source, workdir))
    shown = {
        str(PurePosixPath(path).relative_to(workdir)): file
        for path, file in files.items()
        if PurePosixPath(workdir) in PurePosixPath(path).parents
    }
    return _materialize(shown, cache) if shown else None


def windows_scripts(build: Build) -> Iterator[Path]:
    """Scripts that go into the image as they are, where their first line will not be understood."""
    scripts = [file for file in _copied(build)[1].values() if file.suffix == ".sh"]
    for script in scripts[:_MAX_SCRIPTS_CHECKED]:
        with script.open("rb") as stream:
            if was_saved_on_windows(stream.readline(1000)):
                yield script


def _copied(build: Build) -> tuple[str, Files]:
    """The last stage's workdir, and what its COPY and ADD lines take from the context."""
    sent = _sent_files(build.context)
    stages: dict[str, tuple[str, Files]] = {}
    name, workdir, files = "", "/", Files()
    for keyword, rest in _instructions(read_text(build.context / build.dockerfile)):
        flags = re.match(r"(--\S+\s+)*", rest)
        words = _words(rest[flags.end() if flags else 0 :])
        if keyword == "FROM" and words:
            if name == build.target:
                break
            stages[name] = workdir, files
            workdir, inherited = stages.get(words[0].lower(), ("/", {}))
            name, files = words[-1].lower(), dict(inherited)
        elif keyword == "WORKDIR" and words:
            workdir = posixpath.normpath(posixpath.join(workdir, " ".join(words)))
        elif keyword in ("COPY", "ADD") and len(words) > 1 and "--from=" not in rest:
            target = posixpath.join(workdir, words[-1])
            for source in _matches(build.context, words[:-1]):
                is_into = words[-1].endswith(("/", ".")) or posixpath.normpath(target) == workdir
                place = posixpath.join(target, source.name) if is_into and not source.is_dir() else target
                files.update({path: file for path, file in _placed(source, place) if file in sent})
    return workdir, files


def _sent_files(context: Path) -> set[Path]:
    """What the engine gets: nothing that is ignored, or reached through a link."""
    from docker.utils.build import exclude_paths

    ignore = context / ".dockerignore"
    lines = [line.strip() for line in read_text(ignore).splitlines()] if ignore.is_file() else []
    patterns = [line for line in lines if line and not line.startswith("#")]
    try:
        return {context / name for name in exclude_paths(str(context), patterns)}
    except (re.error, OSError) as error:
        raise InputError(f"{context} cannot be sent to the engine: {error}") from error


def _instructions(dockerfile: str) -> Iterator[tuple[str, str]]:
    code = "\n".join(line for line in dockerfile.split("\n") if not line.lstrip().startswith("#"))
    for line in re.sub(r"\\[ \t]*\n", " ", code).split("\n"):
        if len(parts := line.split(None, 1)) == 2:
            yield parts[0].upper(), parts[1].strip()


def _words(text: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        if isinstance(words := json.loads(text), list):
            return [str(word) for word in words]
    return [word.strip('"') for word in text.split()]


def _matches(context: Path, patterns: list[str]) -> Iterator[Path]:
    for pattern in patterns:
        relative = posixpath.normpath(f"/{pattern}").lstrip("/")
        yield from sorted(context.glob(relative.replace("**", "*"))) if relative else [context]


def _placed(source: Path, target: str) -> Iterator[tuple[str, Path]]:
    """Regular files only: a link could lead anywhere on the host."""
    walked = (Path(folder, name) for folder, _, names in os.walk(source) for name in names)
    for file in walked if source.is_dir() else [source]:
        if file.is_file() and not file.is_symlink():
            yield posixpath.normpath(posixpath.join(target, file.relative_to(source))), file


def _materialize(files: Files, cache: Path) -> Path:
    folder = cache / digest(*(f"{name!a} {fingerprint(file)}" for name, file in sorted(files.items())))
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=cache) as parent:
            draft = Path(parent, "draft")
            for name, file in files.items():
                if not any(str(above) in files for above in PurePosixPath(name).parents):
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, draft / name)
            with suppress(OSError):  # Another thread or server has been quicker.
                draft.rename(folder)
    return folder
