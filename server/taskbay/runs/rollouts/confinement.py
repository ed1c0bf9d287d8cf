"""What a program that acts as the agent sees of this machine under bubblewrap.

Only what is listed: answers also lie in caches and repositories, and behind a container engine's socket.
"""

import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from taskbay.bay import Bay
from taskbay.catalog.config import CONFIG_NAME
from taskbay.model import InfraError, InputError

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/nix/store")
_ISOLATION = (
    *("--unshare-all", "--share-net", "--unshare-user", "--cap-drop", "ALL", "--die-with-parent"),
    *("--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"),
)
_MAX_LINKS = 40


@dataclass(frozen=True)
class Confinement:
    wrapper: list[str]
    """The start of a command line."""
    shown: Sequence[Path]
    """What the user has added to the program's own files."""
    uncovered: list[Path]
    """Folders of source files that the program can read, since it needs something in them."""


def confine(bay: Bay, files: Sequence[Path], script: Path, shown: Sequence[Path]) -> Confinement:
    """`files` and `script` are a `Command`'s. Tried at once, since later its failure would seem the
    agent's own. It blocks meanwhile."""
    secrets, neighbourhoods = _secrets(bay)
    for path in (files[0], script, *shown):
        if _is_within(path.resolve(), secrets):
            raise InputError(f"{path} lies in a source or the state folder, which the agent must not see")
    # Beside the system, a program needs the links to it, its prefix and its interpreter's.
    installation = [_prefix(link) for path in (files[0], *_interpreter(files[0])) for link in _links(path)]
    wanted = [*_system(), *installation, *files, *shown]
    needed = [real for path in wanted if not _is_within(real := path.resolve(), secrets)]
    in_use = {folder for folder in neighbourhoods if any(path.is_relative_to(folder) for path in needed)}
    wrapper = _wrapper(wanted, _outermost({*secrets, *neighbourhoods} - in_use))
    if reason := obstacle(wrapper):
        raise InfraError(reason)
    return Confinement(wrapper, shown, sorted(folder for folder in in_use if _is_within(folder, needed)))


def obstacle(wrapper: Sequence[str] = ()) -> str | None:
    """Why bubblewrap cannot be used here, at all or with this `wrapper`. It blocks for a moment."""
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed"
    command = [*(wrapper or _wrapper(_system(), [])), "/bin/sh", "-c", ":"]
    tried = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    return f"bubblewrap cannot run here ({tried.stderr.strip()})" if tried.returncode else None


def _secrets(bay: Bay) -> tuple[list[Path], set[Path]]:
    """The sources, the repositories that hold them, the state folder and the config file, as real paths.

    Then the other folders that hold a source's files: Spider's gold file lies beside its questions.
    """
    own, sources = [bay.home, Path(CONFIG_NAME)], bay.source_files()
    for source in bay.sources.values():
        own += [folder / ".git" for folder in source.path.resolve().parents]
    secrets = _outermost(path.resolve() for path in (*own, *sources) if path.exists())
    files = [path for path in sources if not path.is_dir()]
    folders = {folder for path in files for folder in (path.parent.resolve(), path.resolve().parent)}
    return secrets, {folder for folder in folders if folder.is_dir() and not _is_within(folder, secrets)}


def _system() -> list[Path]:
    return [*map(Path, _SYSTEM), *_links(Path("/etc/resolv.conf"))]


def _wrapper(shown: Iterable[Path], hidden: Sequence[Path]) -> list[str]:
    """`shown` is read-only, and `hidden` is covered wherever it would show."""
    roots = _outermost(path for path in shown if path.exists() and not _is_within(path.resolve(), hidden))
    command = [shutil.which("bwrap") or "bwrap", *_ISOLATION]
    for root in roots:
        real = root.resolve()
        command += ["--ro-bind", str(real), str(root)]
        for secret in hidden:
            if secret.is_relative_to(real):
                cover = ["--tmpfs"] if secret.is_dir() else ["--ro-bind", os.devnull]
                command += [*cover, str(root / secret.relative_to(real))]
    return command


def _is_within(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _outermost(paths: Iterable[Path]) -> list[Path]:
    kept: list[Path] = []
    for path in sorted(set(paths), key=lambda path: path.parts):
        if not _is_within(path, kept[-1:]):
            kept.append(path)
    return kept


def _links(path: Path) -> Iterator[Path]:
    for _ in range(_MAX_LINKS):
        yield path
        if not path.is_symlink():
            break
        path = Path(os.path.normpath(path.parent / path.readlink()))
    yield path.resolve()


def _interpreter(program: Path) -> list[Path]:
    try:
        with program.open("rb") as file:
            line = file.readline(1024)
    except OSError:
        return []
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
    return [Path(found).absolute() for word in words if (found := shutil.which(word))]


def _prefix(program: Path) -> Path:
    """A virtual environment, a conda, Node or pyenv installation or a `node_modules`, else the file alone."""
    for folder in reversed(program.parents):
        if folder.name == "node_modules":
            return folder
    prefix = program.parent.parent
    is_installed = any((prefix / mark).exists() for mark in ("pyvenv.cfg", "include", "lib/node_modules"))
    is_shared = Path.home().is_relative_to(prefix) or prefix == Path.home() / ".local"
    is_whole = program.parent.name == "shims" or (program.parent.name == "bin" and is_installed)
    return prefix if is_whole and not is_shared else program
