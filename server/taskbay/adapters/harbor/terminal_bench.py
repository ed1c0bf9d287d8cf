"""A Terminal-Bench 1 folder (task.yaml, run-tests.sh, solution.sh), read as the Harbor task it amounts to.

The agent works in the Compose service `client`, which side services reach as `main`. Upstream types commands
into tmux; here each runs in a new shell that reads no profile. So `run_tests_in_same_shell` gives the tests
only the agent's user, and the commands of `solution.yaml` run as one script.
"""

import os
import re
import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from taskbay.adapters.drafts import draft_of
from taskbay.adapters.harbor.config import Agent, Config, Environment, Positive, Table, Verifier, read_yaml
from taskbay.adapters.harbor.discovery import TASK_TOML, TASK_YAML
from taskbay.adapters.harbor.dockerfile import named_sources
from taskbay.adapters.harbor.folder import COMPOSE_FILE, DOCKERFILE, Definition, Step, TaskFolder
from taskbay.adapters.rows import file_mode, is_file, is_folder, read_text, reading
from taskbay.model import InputError, explain, suggest
from taskbay.sandboxes.files import digest, fingerprint

_TEST_SCRIPT = "run-tests.sh"
_SECRETS = ("tests", _TEST_SCRIPT, "solution.sh", "solution.yaml", "solution", TASK_YAML)
_SOUNDS_SECRET = re.compile(r"hidden|solution", re.IGNORECASE)
_COPY_LAYOUT = 1
_KEY_NAME = re.compile(r"[CM]-.|Enter|Escape|Tab|Space|BSpace|Up|Down|Left|Right")
_UNUSED_KEYS = {
    *("author_name", "author_email", "disable_asciinema", "estimated_duration_sec"),
    *("expert_time_estimate_min", "junior_time_estimate_min"),
}


class TaskYaml(Table):
    instruction: str = Field(pattern=r"\S")
    difficulty: str | None = None
    category: str | None = None
    tags: Annotated[tuple[Any, ...], BeforeValidator(lambda tags: tags or ())] = ()
    parser_name: Literal["pytest", "swebench", "swelancer", "mlebench", "sweperf"] = "pytest"
    max_agent_timeout_sec: Positive = 360
    max_test_timeout_sec: Positive = 60
    run_tests_in_same_shell: bool = False


def open_folder(root: Path, cache: Path) -> TaskFolder:
    """In either layout. Of a folder that has both, Harbor's is read."""
    is_old = any(file_mode(root / name, follow_symlinks=False) for name in (TASK_YAML, _TEST_SCRIPT))
    if is_old and not file_mode(root / TASK_TOML, follow_symlinks=False):
        return TerminalBenchFolder(root, cache)
    return TaskFolder(root)


class TerminalBenchFolder(TaskFolder):
    """The whole folder is the build context, so images are built from a copy that lacks the secrets."""

    test_script = _TEST_SCRIPT
    agent_service = "client"
    log_folders = ("/logs", "/agent-logs")

    def __init__(self, root: Path, cache: Path) -> None:
        self._cache = cache
        if not isinstance(table := read_yaml(root / TASK_YAML), dict):
            raise InputError(f"{root / TASK_YAML}: expected a table with the key `instruction`")
        try:
            self._settings = settings = TaskYaml.model_validate(table)
        except ValidationError as error:
            raise InputError(f"{root / TASK_YAML}: {explain(error)}") from error
        self.output_parser = settings.parser_name
        user = None if settings.run_tests_in_same_shell else "root"
        facets = {"difficulty": settings.difficulty, "category": settings.category}
        config = Config(
            metadata={**facets, "tags": list(settings.tags)},
            agent=Agent(timeout_sec=settings.max_agent_timeout_sec),
            verifier=Verifier(timeout_sec=settings.max_test_timeout_sec, user=user),
            environment=Environment(env={} if is_file(root / COMPOSE_FILE) else {"TEST_DIR": "/tests"}),
        )
        super().__init__(root, config)

    @cached_property
    def environment(self) -> Definition:
        return Definition(self.config.environment, self._copy / "environment")

    def instruction(self, step: Step) -> str:
        return self._settings.instruction

    def tests(self, step: Step) -> list[Path]:
        return [layer for layer in (self._copy / "tests", self.root / "tests") if is_folder(layer)]

    def solution(self, step: Step) -> Path | None:
        folder = self._copy / "solution"
        return folder if is_folder(folder) else None

    def check_files(self) -> None:
        if not is_file(self.root / _TEST_SCRIPT):
            raise InputError(f"{self.root / _TEST_SCRIPT} is missing")
        if not any(is_file(self.root / name) for name in (COMPOSE_FILE, DOCKERFILE)):
            raise InputError(f"{self.root} has neither {COMPOSE_FILE} nor {DOCKERFILE}")

    def compose_variables(self, definition: Definition) -> dict[str, str]:
        variables = {
            "TASK_DOCKER_CLIENT_IMAGE_NAME": "main",
            "TASK_DOCKER_CLIENT_CONTAINER_NAME": "main",
            "TASK_DOCKER_NAME_PREFIX": "task",
            "TEST_DIR": "/tests",
            "TASK_LOGS_PATH": "/logs",
            "CONTAINER_LOGS_PATH": "/logs",
            "TASK_AGENT_LOGS_PATH": "/agent-logs",
            "CONTAINER_AGENT_LOGS_PATH": "/agent-logs",
        }
        return {f"T_BENCH_{name}": value for name, value in variables.items()}

    def unknown_keys(self) -> Iterator[str]:
        for key in sorted((self._settings.model_extra or {}).keys() - _UNUSED_KEYS):
            yield f"{TASK_YAML}: unknown key {key} is ignored. {suggest(key, TaskYaml.model_fields)}"

    def warnings(self) -> Iterator[str]:
        if self._settings.run_tests_in_same_shell:
            yield f"{TASK_YAML}: run_tests_in_same_shell: the tests get the agent's user, but a new shell"
        if self._shared_tests:
            yield f"a Dockerfile copies {len(self._shared_tests)} of the entries of tests/ into its image"
        for path in sorted(self.root.iterdir()):
            if path.name not in _SECRETS and _SOUNDS_SECRET.search(path.name):
                yield f"{path.name} stays in the build context, so a Dockerfile may show it to the agent"

    def in_own_terms(self, message: str) -> str:
        copy = re.escape(str(self._cache / "terminal-bench"))
        message = re.sub(rf"{copy}/\w+/environment", lambda _: str(self.root), message)
        return message.replace("services.main.", f"services.{self.agent_service}.")

    def require_inside(self, path: Path) -> None:
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self._copy)):
            super().require_inside(path)

    def require_public(self, path: Path) -> None:
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.environment.folder)):
            raise InputError(f"{path} leads out of the task's folder: put a copy there instead")

    @cached_property
    def _shared_tests(self) -> list[Path]:
        """What the Dockerfiles take from tests/ by name, such as input data that the tests also need."""
        shared: list[Path] = []
        for dockerfile in [*self.root.glob("*Dockerfile*"), *self.root.glob("*/Dockerfile")]:
            for source in named_sources(dockerfile) if dockerfile.is_file() else ():
                top, _, rest = source.partition("/")
                is_own = dockerfile.parent != self.root and (dockerfile.parent / top).exists()
                if top not in _SECRETS or is_own:
                    continue
                if top != "tests" or not rest.strip("*"):
                    raise InputError(f"{dockerfile} would show the agent {top}")
                shared += self.root.glob(source.replace("**", "*"))
        return shared

    @cached_property
    def _copy(self) -> Path:
        """Harbor's three folders, made once for each version of the task."""
        with reading(self.root):
            copy = self._cache / "terminal-bench" / digest(_COPY_LAYOUT, fingerprint(self.root))
            if not copy.exists():
                with draft_of(copy) as draft:
                    self._write_copy(draft)
        return copy

    def _write_copy(self, copy: Path) -> None:
        shared = {self.root / "tests"} if self._shared_tests else set()
        secrets = {self.root / name for name in _SECRETS} - shared
        # A secret may be a link to a file with another name.
        targets = {os.path.realpath(secret) for secret in secrets if secret.is_symlink()}

        def is_left_out(path: Path) -> bool:
            if self.root / "tests" in path.parents:
                return not any(path.is_relative_to(it) or path in it.parents for it in self._shared_tests)
            return path in secrets or os.path.realpath(path) in targets

        def left_out(folder: str, names: list[str]) -> list[str]:
            return [name for name in names if is_left_out(Path(folder, name))]

        shutil.copytree(self.root, copy / "environment", symlinks=True, ignore=left_out)
        (copy / "tests").mkdir()
        super().require_inside(self.root / _TEST_SCRIPT)
        shutil.copyfile(self.root / _TEST_SCRIPT, copy / "tests" / _TEST_SCRIPT)
        if script := self._solution_script():
            (copy / "solution").mkdir()
            (copy / "solution" / "solve.sh").write_bytes(f"#!/bin/bash\n{script}".encode())

    def _solution_script(self) -> str | None:
        """None also for a solution.yaml that presses keys, which needs a terminal."""
        script, typed = self.root / "solution.sh", self.root / "solution.yaml"
        for path in (script, typed):
            super().require_inside(path)
        if is_file(script):
            return read_text(script)
        if not is_file(typed):
            return None
        entries = read_yaml(typed)
        if not isinstance(entries, list) or not all(map(_is_command, entries)):
            raise InputError(f"{typed}: expected a list of tables, each with a `command`")
        if any(it.get("append_enter") is False or _KEY_NAME.fullmatch(it["command"]) for it in entries):
            return None
        return "".join(f"{entry['command']}\n" for entry in entries)


def _is_command(entry: object) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("command"), str)
