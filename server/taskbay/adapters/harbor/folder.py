"""A task's folder: its steps and their files. A task without `[[steps]]` is one step with no name."""

import codecs
import io
import os
import re
import tarfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING

from taskbay.adapters.harbor.config import (
    MAIN,
    Agent,
    Artifact,
    Config,
    Environment,
    Healthcheck,
    StepTable,
    Verifier,
    read_config,
    unknown_keys,
)
from taskbay.adapters.rows import is_file, is_folder, read_text, reading
from taskbay.grading.reward_script.shell import as_unix, was_saved_on_windows
from taskbay.model import InputError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_IGNORE_FILE = ".harborignore"
DOCKERFILE = "Dockerfile"
COMPOSE_FILE = "docker-compose.yaml"
_LOG_FOLDERS = {
    "VERIFIER_LOGS": "/logs/verifier",
    "AGENT_LOGS": "/logs/agent",
    "ARTIFACTS": "/logs/artifacts",
}
_CANARY = re.compile(r"<!--.*canary.*-->|#.*canary.*", re.IGNORECASE)


@dataclass(frozen=True)
class Definition:
    """An environment's settings, and the folder of its Dockerfile or compose file."""

    settings: Environment
    folder: Path
    holds_tests: bool = False

    @property
    def has_build_files(self) -> bool:
        return any(is_file(self.folder / name) for name in (DOCKERFILE, COMPOSE_FILE))


@dataclass(frozen=True)
class Step:
    name: str | None
    folder: Path
    agent: Agent
    verifier: Verifier
    separate: Definition | None
    """The verifier's own environment. None if it shares the agent's."""
    artifacts: tuple[Artifact, ...]
    healthcheck: Healthcheck | None
    thresholds: dict[str, float]
    """The metrics that must reach a value for the task to go on."""

    @property
    def services(self) -> list[str]:
        """Those that artifacts are collected from, the agent's first."""
        named = [hook.service for hook in self.verifier.collect] + [it.service for it in self.artifacts]
        return list(dict.fromkeys([MAIN, *named]))

    @property
    def tests_are_in_image(self) -> bool:
        return bool(self.separate and self.separate.holds_tests)


class TaskFolder:
    """Everything here raises `InputError`, with the file and the key at fault."""

    test_script = "test.sh"
    output_parser: str | None = None
    """What reads the reward from the script's output. None if the script writes it to a file."""
    agent_service = MAIN
    """Its name in the compose file."""
    log_folders: tuple[str, ...] = tuple(_LOG_FOLDERS.values())
    """Upstream mounts these from the host. Here they are plain folders."""

    def __init__(self, root: Path, config: Config | None = None) -> None:
        self.root = root
        self.config = config or read_config(root / "task.toml")
        self.steps = tuple(map(self._step, self.config.steps or [None]))

    @cached_property
    def environment(self) -> Definition:
        return Definition(self.config.environment, self.root / "environment")

    def compose_variables(self, definition: Definition) -> dict[str, str]:
        """Those that upstream's harness sets."""
        settings = definition.settings
        return {
            "CONTEXT_DIR": str(definition.folder),
            "MAIN_IMAGE_NAME": MAIN,
            "PREBUILT_IMAGE_NAME": settings.docker_image or "",
            "CPUS": str(settings.cpus or 0),
            "MEMORY": f"{settings.memory_mb or 0}M",
            **{f"{side}_{name}_PATH": it for name, it in _LOG_FOLDERS.items() for side in ("ENV", "HOST")},
        }

    def unknown_keys(self) -> Iterator[str]:
        return unknown_keys(self.config)

    def warnings(self) -> Iterator[str]:
        """Those that are too costly for a scan."""
        yield from ()

    def in_own_terms(self, message: str) -> str:
        """With the task's own paths and names, where it has those of our copy."""
        return message

    def instruction(self, step: Step) -> str:
        path = step.folder / "instruction.md"
        if step.name or path.is_symlink():
            self.require_public(path)
        lines = dropwhile(lambda line: _CANARY.fullmatch(line.strip()), read_text(path).split("\n"))
        if text := "\n".join(dropwhile(lambda line: not line.strip(), lines)):
            return text
        raise InputError(f"{path} is empty")

    def tests(self, step: Step) -> list[Path]:
        """The folders that make up /tests, later ones over earlier ones."""
        layers = dict.fromkeys([self.root / "tests", step.folder / "tests"])
        return [layer for layer in layers if is_folder(layer)]

    def solution(self, step: Step) -> Path | None:
        folder = step.folder / "solution" if (step.folder / "solution").is_dir() else self.root / "solution"
        return folder if is_file(folder / "solve.sh") else None

    def check_files(self) -> None:
        if not self.config.environment.docker_image and not self.environment.has_build_files:
            raise InputError(
                f"{self.root / 'task.toml'}: environment.docker_image is not set, "
                f"and there is no environment/{DOCKERFILE} or environment/{COMPOSE_FILE}"
            )
        script = "test.bat" if self.config.environment.os == "windows" else "test.sh"
        for step in self.steps:
            if not step.tests_are_in_image and not any(is_file(it / script) for it in self.tests(step)):
                raise InputError(f"{step.folder / 'tests' / script} is missing")

    def require_inside(self, path: Path) -> None:
        if not _real(path).is_relative_to(_real(self.root)):
            raise InputError(f"{path} leads out of the task's folder: put a copy there instead")

    def require_public(self, path: Path) -> None:
        """For what the agent gets: it must neither hold nor lie in a secret, however links lead."""
        self.require_inside(path)
        real = _real(path)
        secrets = [
            folder / name
            for folder in {self.root, *(step.folder for step in self.steps)}
            for name in ("tests", "solution")
        ]
        for secret in [*secrets, self.root / "task.toml"]:
            if real.is_relative_to(_real(secret)) or _real(secret).is_relative_to(real):
                raise InputError(f"{path} would show the agent {secret.relative_to(self.root)}")

    def _step(self, table: StepTable | None) -> Step:
        config = self.config
        if table is None:
            separate = self._separate([(config.verifier, self.root)])
            return Step(None, self.root, config.agent, config.verifier, separate, config.artifacts, None, {})
        folder = self.root / "steps" / table.name
        merged = {
            "env": {**config.verifier.env, **table.verifier.env},
            "collect": config.verifier.collect + table.verifier.collect,
        }
        minimum = table.min_reward
        return Step(
            table.name,
            folder,
            config.agent.model_copy(update=_overrides(table.agent)),
            config.verifier.model_copy(update=_overrides(table.verifier) | merged),
            self._separate([(table.verifier, folder), (config.verifier, self.root)]),
            config.artifacts + table.artifacts,
            table.healthcheck,
            {"reward": minimum} if isinstance(minimum, float) else minimum or {},
        )

    def _separate(self, levels: list[tuple[Verifier, Path]]) -> Definition | None:
        """`levels` go from the step's verifier to the task's."""
        if next((verifier.mode for verifier, _ in levels if verifier.mode), "shared") == "shared":
            return None
        inherited = self.config.environment.model_copy(update={"healthcheck": None})
        settings = next((verifier.environment for verifier, _ in levels if verifier.environment), inherited)
        for verifier, folder in levels:
            image = verifier.environment and verifier.environment.docker_image
            own = Definition(settings.model_copy(update={"docker_image": image}), folder / "tests", True)
            if image or own.has_build_files:
                return own
        agents_image = settings.model_copy(update={"docker_image": inherited.docker_image})
        return Definition(agents_image, self.environment.folder)


def _overrides(table: Agent | Verifier) -> dict[str, object]:
    given = {name: getattr(table, name) for name in table.model_fields_set}
    if table.network_mode:
        given["allowed_hosts"] = table.allowed_hosts
    return given


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def select(task: TaskFolder, layers: Sequence[Path], entry: str) -> dict[str, Path]:
    """What tests/ or solution/ hold by relative name, less what is ignored. Links are followed."""
    with reading(task.root):
        paths = {str(path.relative_to(layer)): path for layer in layers for path in _walk(task, layer, {})}
    if entry not in paths:
        raise InputError(f"{(layers or [task.root])[-1] / entry} is missing, or listed in {_IGNORE_FILE}")
    return paths


def pack_scripts(paths: Mapping[str, Path], entry: str) -> bytes:
    """What `select` gave, as an archive. Scripts get a run bit, and Unix line ends if `entry` lacks them."""
    buffer = io.BytesIO()
    with reading(paths[entry]), tarfile.open(fileobj=buffer, mode="w") as archive:
        repair = was_saved_on_windows(paths[entry].read_bytes())
        for name, path in paths.items():
            member, data = tarfile.TarInfo(name), b"" if path.is_dir() else path.read_bytes()
            is_script = name.endswith(".sh") or data.startswith((b"#!", codecs.BOM_UTF8 + b"#!"))
            if repair and is_script:
                data = as_unix(data)
            member.type = tarfile.DIRTYPE if path.is_dir() else tarfile.REGTYPE
            member.mode = 0o755 if is_script or path.stat().st_mode & 0o100 else 0o644
            member.size, member.mtime = len(data), int(time.time())
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def _walk(task: TaskFolder, folder: Path, rules: Mapping[Path, "GitIgnoreSpec"]) -> Iterator[Path]:
    task.require_inside(folder)
    if any(folder.samefile(parent) for parent in folder.parents if parent.is_relative_to(task.root)):
        raise InputError(f"{folder} is a link to a folder that holds it")
    if (folder / _IGNORE_FILE).exists():
        rules = {**rules, folder: _read_rules(folder / _IGNORE_FILE)}
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if name == _IGNORE_FILE or (rules and _is_ignored(path, rules)):
            continue
        if path.is_symlink():
            task.require_inside(path)
        if path.is_dir():
            yield path
            yield from _walk(task, path, rules)
        elif path.is_file():
            yield path


def _read_rules(path: Path) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    try:
        return GitIgnoreSpec.from_lines(read_text(path).splitlines())
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def _is_ignored(path: Path, rules: Mapping[Path, "GitIgnoreSpec"]) -> bool:
    """As in git, the nearest file with a matching rule decides."""
    for folder, spec in reversed(list(rules.items())):
        name = path.relative_to(folder).as_posix()
        is_ignored = spec.check_file(f"{name}/" if path.is_dir() else name).include
        if is_ignored is not None:
            return is_ignored
    return False
