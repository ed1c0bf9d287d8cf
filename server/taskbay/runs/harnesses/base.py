"""What a harness is, and how the installed ones are found."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points

from taskbay.model import InputError, suggest
from taskbay.runs.harnesses.packages import Package
from taskbay.runs.harnesses.platforms import Platform

GROUP = "taskbay.harnesses"
MCP_NAME = "task"
"""What a program calls the server of the task's own tools."""
LONG_WAIT_MS = 3_600_000
"""For a program's own time limits on a model or a tool, which are the run's to set."""
_VERSION = re.compile(r"\d+\.\d+\.\d+[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Turn:
    """One start of the program. Its paths and addresses are those inside the sandbox."""

    installed: str
    """The read-only folder with its packages."""
    folder: str
    """A new folder outside the workspace, for all that it keeps."""
    prompt: str
    system_prompt: str | None
    model: str
    gateway_url: str
    """It speaks all three APIs, under `/v1`."""
    mcp_url: str | None
    """None if the task has no tools of its own."""
    token: str = field(repr=False)
    """The key for both, good for this episode alone."""


@dataclass(frozen=True)
class Launch:
    script: str
    """For a POSIX shell in the workdir, with the prompt on its stdin. Quote what goes into it."""
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    files: Mapping[str, str] = field(default_factory=dict, repr=False)
    """To write first, by their paths in `Turn.folder`."""


@dataclass(frozen=True)
class Harness:
    """An entry point in the group `taskbay.harnesses` names one."""

    version: str
    packages: Callable[[str, Platform], Sequence[Package]]
    """What a version needs on a platform. None, if it cannot run there."""
    launch: Callable[[Turn], Launch]
    has_mcp_client: bool = True
    skills_folder: str | None = None
    """Where in `Turn.folder` it looks for Agent Skills."""
    name: str = ""
    """`find_harness` sets it to the entry point's."""

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"


def harness_names() -> list[str]:
    return sorted(entry_points(group=GROUP).names)


def find_harness(text: str) -> Harness:
    """`text` is NAME or NAME@VERSION. Raises `InputError`."""
    name, has_version, version = text.partition("@")
    if name not in (names := harness_names()):
        raise InputError(f"there is no harness {name!r}. {suggest(name, names)}")
    entry = entry_points(group=GROUP)[name]
    which = f"the harness {name!r} ({entry.value})"
    try:
        harness = entry.load()
    except (Exception, SystemExit) as error:
        raise InputError(f"{which} cannot be loaded: {type(error).__name__}: {error}") from error
    if not isinstance(harness, Harness):
        raise InputError(f"{which} is not a {__name__}.Harness")
    if has_version and not _VERSION.fullmatch(version):
        raise InputError(f"--harness takes an exact version, as in {name}@{harness.version}, not {version!r}")
    return replace(harness, name=name, version=version or harness.version)
