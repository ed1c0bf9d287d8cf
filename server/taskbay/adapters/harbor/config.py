"""A task's settings: task.toml as Harbor 0.26 defines it, and the operator's options."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, Self

import tomli  # tomllib, but compiled and with TOML 1.1. Parsing is most of a scan.
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    ValidationError,
    model_validator,
)

from taskbay.adapters.base import Options
from taskbay.adapters.host_variables import host_variable_obstacle
from taskbay.adapters.rows import read_text
from taskbay.model import InputError, explain, suggest
from taskbay.sandboxes.allow_lists import AllowedHosts

MAIN = "main"
NetworkMode = Literal["public", "no-network", "allowlist"]
Positive = Annotated[FiniteFloat, Field(gt=0)]
Pause = Annotated[FiniteFloat, Field(ge=0)]
User = Annotated[str, Field(min_length=1), BeforeValidator(lambda it: str(it) if type(it) is int else it)]
_TEMPLATE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_EMBEDDED_TEMPLATE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda it: it.replace(",", " ").split() if isinstance(it, str) else it)
]


def megabytes(size: object) -> int:
    """Reads a size such as "2G" or "512mb"."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([KMG])I?B?", str(size).strip().upper())
    if not match:
        raise ValueError('expected a size such as "2G" or "512M"')
    return int(float(match[1]) * {"K": 1 / 1024, "M": 1, "G": 1024}[match[2]])


def _without_dots(path: str) -> str:
    if ".." in PurePosixPath(path).parts:
        raise ValueError("must not contain `..`")
    return path


def _settable(env: dict[str, str]) -> dict[str, str]:
    if any(not name or "=" in name or "\0" in name + value for name, value in env.items()):
        raise ValueError("a name is empty or holds `=`, or a value holds a NUL")
    return env


Env = Annotated[dict[str, str], AfterValidator(_settable)]
PlainPath = Annotated[str, Field(min_length=1), AfterValidator(_without_dots)]


class Table(BaseModel):
    """Unknown keys are kept, to be warned about: a newer Harbor may define them."""

    model_config = ConfigDict(frozen=True, extra="allow", hide_input_in_errors=True, defer_build=True)


class Networked(Table):
    network_mode: NetworkMode | None = None
    allowed_hosts: AllowedHosts = ()

    @model_validator(mode="after")
    def _check_hosts(self) -> Self:
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError('allowed_hosts needs network_mode = "allowlist"')
        return self


class Package(Table):
    name: str = Field(pattern=r"^[\w.-]+/[\w.-]+$")
    version: str | None = None
    description: str = ""
    authors: tuple[dict[str, str], ...] = ()
    keywords: tuple[str, ...] = ()


class Healthcheck(Table):
    command: str
    interval_sec: Pause = 5
    timeout_sec: Positive = 30
    start_period_sec: Pause = 0
    start_interval_sec: Pause = 5
    retries: int = Field(default=3, ge=0)


class McpServer(Table):
    name: str = Field(min_length=1)
    transport: Literal["stdio", "sse", "streamable-http", "http"] = "sse"
    url: str = ""
    headers: dict[str, str] = {}
    command: str = ""
    args: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _check_address(self) -> Self:
        if self.transport == "stdio" and (not self.command or self.headers):
            raise ValueError("a stdio server needs `command`, and takes no `headers`")
        if self.transport != "stdio" and not self.url.startswith(("http://", "https://")):
            raise ValueError(f"a {self.transport} server needs an http(s) `url`")
        return self


class Environment(Networked):
    docker_image: str | None = None
    build_timeout_sec: Positive = 600
    os: Annotated[Literal["linux", "windows"], BeforeValidator(lambda name: str(name).lower())] = "linux"
    cpus: Positive | None = None
    memory_mb: int | None = Field(default=None, gt=0)
    storage_mb: int | None = Field(default=None, ge=0)
    gpus: int | None = Field(default=None, ge=0)
    gpu_types: tuple[str, ...] = ()
    tpu: dict[str, str] | None = None
    workdir: str | None = Field(default=None, pattern="^(/|[A-Za-z]:)")
    env: Env = {}
    mcp_servers: tuple[McpServer, ...] = ()
    skills_dir: str | None = None
    healthcheck: Healthcheck | None = None
    allow_internet: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _translate_old_sizes(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        table = dict(table)
        for old in table.keys() & {"memory", "storage"}:
            try:
                size = megabytes(table.pop(old))
            except ValueError as error:
                raise ValueError(f"{old}: {error}") from error
            if table.setdefault(f"{old}_mb", size) != size:
                raise ValueError(f"{old} and {old}_mb disagree")
        return table


class Phase(Networked):
    user: User | None = None


class Agent(Phase):
    timeout_sec: Pause | None = None


class Hook(Table):
    command: str
    service: str = MAIN
    timeout_sec: Positive = 60
    user: User | None = None


class Verifier(Phase):
    timeout_sec: Positive = 600
    env: Env = {}
    environment_mode: Literal["shared", "separate"] | None = None
    environment: Environment | None = None
    collect: tuple[Hook, ...] = ()

    @model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.environment and self.environment_mode == "shared":
            raise ValueError('environment_mode = "shared" cannot go with an `environment` table')
        return self

    @property
    def mode(self) -> str | None:
        return "separate" if self.environment else self.environment_mode


class Artifact(Table):
    source: PlainPath
    destination: str | None = None
    exclude: tuple[str, ...] = ()
    service: str = MAIN

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, entry: Any) -> Any:
        return {"source": entry} if isinstance(entry, str) else entry

    @model_validator(mode="after")
    def _check_destination(self) -> Self:
        destination = PurePosixPath(self.destination or "")
        if destination.is_absolute() or ".." in destination.parts or str(destination) == "manifest.json":
            raise ValueError("destination must be relative, without `..`, and not manifest.json")
        return self


class StepTable(Table):
    name: Annotated[PlainPath, Field(pattern=r"^[^/\\\x00]+$")]
    agent: Agent = Field(default_factory=Agent)
    verifier: Verifier = Field(default_factory=Verifier)
    healthcheck: Healthcheck | None = None
    artifacts: tuple[Artifact, ...] = ()
    min_reward: FiniteFloat | dict[str, FiniteFloat] | None = None


class Solution(Table):
    env: Env = {}


class Config(Table):
    schema_version: str = "1.4"
    version: str | None = None
    source: str | None = None
    task: Package | None = None
    metadata: dict[str, Any] = {}
    agent: Agent = Field(default_factory=Agent)
    verifier: Verifier = Field(default_factory=Verifier)
    environment: Environment = Field(default_factory=Environment)
    solution: Solution = Field(default_factory=Solution)
    artifacts: tuple[Artifact, ...] = ()
    steps: tuple[StepTable, ...] = ()
    multi_step_reward_strategy: Literal["mean", "final"] = "mean"

    @model_validator(mode="after")
    def _check_step_names(self) -> Self:
        if len({step.name.casefold() for step in self.steps}) < len(self.steps):
            raise ValueError("steps: two steps have the same name")
        return self


def read_config(path: Path) -> Config:
    """Raises `InputError` with the file and the key."""
    try:
        return Config.model_validate(tomli.loads(read_text(path)))
    except tomli.TOMLDecodeError as error:
        raise InputError(f"{path}: invalid TOML: {error}") from error
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error).replace('Value error, ', '')}") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}: it is nested too deeply or has too long a number") from error


def read_yaml(path: Path) -> Any:
    """Raises `InputError` with the file and the line."""
    import yaml

    try:
        return yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(f"{path}: invalid YAML{f' at line {mark.line + 1}' if mark else ''}") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}: it is nested too deeply, or has a bad date or number") from error


def unknown_keys(table: Table, prefix: str = "") -> Iterator[str]:
    """A warning for each key that Harbor would ignore in silence."""
    for key in table.model_extra or ():
        yield f"task.toml: unknown key {prefix}{key} is ignored. {suggest(key, type(table).model_fields)}"
    for name in sorted(table.model_fields_set):
        value = getattr(table, name)
        if isinstance(value, Table):
            yield from unknown_keys(value, f"{prefix}{name}.")
        elif isinstance(value, tuple):
            for position, item in enumerate(value):
                if isinstance(item, Table):
                    yield from unknown_keys(item, f"{prefix}{name}.{position}.")


class HostVariableError(InputError):
    """The task needs variables of the host's that are not allowed, or not set."""

    def __init__(self, names: Sequence[str], allowed: Sequence[str] = ()) -> None:
        super().__init__(host_variable_obstacle(names, allowed))
        self.names = names


class HarborOptions(Options):
    allow_env: _Names = ()
    """The host's environment variables that `${NAME}` may read."""
    reward_key: str | None = None
    """Which metric of reward.json is the reward."""
    network: Literal["task", "none"] = "task"
    """With "none", builds and sandboxes have no network, whatever a task asks for."""
    stop_processes: bool = False
    """Whether to end the sandbox's processes before a shared verifier grades the last step.
    Tasks that test a running server then fail."""
    timeout_multiplier: Positive = 1
    """Scales the agent's, the verifier's and the build's time limits."""

    def host_env(self) -> dict[str, str]:
        return {name: os.environ[name] for name in self.allow_env if name in os.environ}

    def resolve(self, env: Mapping[str, str]) -> dict[str, str]:
        """Fills in the values that are wholly `${NAME}` or `${NAME:-default}`. Raises `InputError`."""
        return {
            name: self._fill(template) if (template := _TEMPLATE.fullmatch(value)) else value
            for name, value in env.items()
        }

    def resolve_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        """As `resolve`, for templates anywhere in a value."""
        return {name: _EMBEDDED_TEMPLATE.sub(self._fill, value) for name, value in headers.items()}

    def _fill(self, template: re.Match[str]) -> str:
        name, default = template.groups()
        if (value := self.host_env().get(name, default)) is not None:
            return value
        raise HostVariableError([name], self.allow_env)
