"""The part of the Compose format that a sandbox can honour. Any other key is refused by name."""

import io
import logging
import posixpath
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from taskbay.adapters.harbor.config import HostVariableError, megabytes, read_yaml
from taskbay.adapters.rows import read_text
from taskbay.model import Frozen, InputError, explain

log = logging.getLogger(__name__)
_OPERAND = "[^{}]*"
for _ in range(8):  # Defaults may nest, and a regular expression cannot recurse.
    _OPERAND = rf"(?:[^{{}}]|\{{{_OPERAND}\}})*"
_VARIABLE = re.compile(rf"(?a)\$(?:\$|([A-Za-z_]\w*)|\{{([A-Za-z_]\w*)(?:(:?)([-?+])({_OPERAND}))?\}})")
_MAX_VALUES = 100_000
# These change nothing that a task's programs can see.
_INERT_KEYS = {
    *("expose", "ports", "labels", "logging", "restart", "init", "tty", "stdin_open", "pull_policy"),
    *("stop_grace_period", "stop_signal", "version", "name", "reservations", "required"),
    *("mem_reservation", "cpu_shares", "memswap_limit", "mem_swappiness"),  # A sandbox has no swap.
}
# Docker's defaults. `cap_add` may only give these back.
_CAPABILITIES = {
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE"),
    *("NET_RAW", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
}
_CANNOT = "taskbay cannot honour"


def _as_table(entries: Any) -> Any:
    """Compose takes `[A=1, B]` for `{A: 1, B: null}`."""
    if isinstance(entries, list):
        pairs = (str(entry).partition("=") for entry in entries)
        return {name: value if equals else None for name, equals, value in pairs}
    return entries or {}


def _seconds(duration: Any) -> float:
    units = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
    parts = re.findall(r"(\d+(?:\.\d+)?)(us|ms|s|m|h)", str(duration))
    if "".join(map("".join, parts)) != duration:
        raise ValueError('expected a duration such as "1m30s"')
    return sum(float(amount) * units[unit] for amount, unit in parts)


def _from_text(convert: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: convert(value) if isinstance(value, str) else value)


def _switched_off(is_on: bool) -> bool:
    if is_on:
        raise ValueError(f"{_CANNOT} this key")
    return is_on


def _usual_capability(name: str) -> str:
    if name not in _CAPABILITIES:
        raise ValueError(f"{_CANNOT} {name}, which a container does not have by default")
    return name


def _forbids_new_privileges(option: str) -> bool:
    if not (match := re.fullmatch("no-new-privileges(?:[:=](true|false))?", option)):
        raise ValueError(f"{_CANNOT} any option but no-new-privileges")
    return match[1] != "false"


def _tmpfs(entry: str) -> str:
    """FOLDER or FOLDER:OPTIONS."""
    folder, colon, options = entry.partition(":")
    if not folder.startswith("/"):
        raise ValueError("expected an absolute path")
    return posixpath.normpath(folder) + colon + options


Off = Annotated[bool, AfterValidator(_switched_off)]
Capability = Annotated[str, AfterValidator(lambda name: name.upper().removeprefix("CAP_"))]
Tmpfs = Annotated[str, AfterValidator(_tmpfs)]
Variables = Annotated[dict[str, str | None], BeforeValidator(_as_table)]
Command = Annotated[tuple[str, ...], _from_text(shlex.split)]
Duration = Annotated[float, BeforeValidator(_seconds)]
Megabytes = Annotated[int, _from_text(lambda size: int(size) >> 20 if size.isdigit() else megabytes(size))]


class _Table(Frozen):
    @model_validator(mode="before")
    @classmethod
    def _drop_inert_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return {} if table is None else table
        return {key: it for key, it in table.items() if key not in _INERT_KEYS and not key.startswith("x-")}


class BuildTable(_Table):
    context: str = "."
    dockerfile: str = "Dockerfile"
    args: Variables = {}
    target: str | None = None
    network: str | None = None


class HealthTable(_Table):
    test: Annotated[tuple[str, ...], _from_text(lambda line: ("CMD-SHELL", line))] = ()
    interval: Duration = 30
    timeout: Duration = 30
    start_period: Duration = 0
    start_interval: Duration = 5
    retries: int = 3
    disable: bool = False

    @property
    def program(self) -> tuple[str, ...] | None:
        """None leaves the image's own check."""
        if self.disable or self.test[:1] == ("NONE",):
            return ("true",)
        return ("sh", "-c", *self.test[1:]) if self.test[:1] == ("CMD-SHELL",) else self.test[1:] or None

    @property
    def patience_seconds(self) -> float:
        return self.start_period + self.retries * (self.interval + self.timeout)


class Limits(_Table):
    cpus: float | None = None
    memory: Megabytes | None = None
    pids: int | None = None


class Storage(_Table):
    size: Megabytes | None = None


class Resources(_Table):
    limits: Limits | None = None


class Deploy(_Table):
    resources: Resources | None = None


class Dependency(_Table):
    condition: str = "service_started"


class Attachment(_Table):
    aliases: tuple[str, ...] = ()


class TmpfsTable(_Table):
    size: str | None = None


class Mount(_Table):
    type: str = ""
    source: str = ""
    target: str
    read_only: bool = False
    tmpfs: TmpfsTable = Field(default_factory=TmpfsTable)

    @model_validator(mode="before")
    @classmethod
    def _from_short_form(cls, entry: Any) -> Any:
        if not isinstance(entry, str):
            return entry
        source, target, *flags = entry.split(":") if ":" in entry else ("", entry)
        return {"source": source, "target": target, "read_only": "ro" in ",".join(flags).split(",")}

    @property
    def is_bind(self) -> bool:
        return self.type == "bind" or self.source.startswith((".", "/", "~"))

    @property
    def as_tmpfs(self) -> str:
        size = self.tmpfs.size
        return f"{self.target}:size={size.lower().removesuffix('b')}" if size else self.target


class ServiceTable(_Table):
    image: str | None = None
    build: Annotated[BuildTable, _from_text(lambda context: {"context": context})] | None = None
    command: Command | None = None
    entrypoint: Command | None = None
    environment: Variables = {}
    env_file: Annotated[tuple[str, ...], _from_text(lambda name: (name,))] = ()
    working_dir: str | None = None
    user: str | None = None
    hostname: str | None = None
    container_name: str | None = None
    depends_on: Annotated[dict[str, Dependency], BeforeValidator(_as_table)] = {}
    healthcheck: HealthTable | None = None
    networks: Annotated[dict[str, Attachment], BeforeValidator(_as_table)] = {}
    network_mode: str | None = None
    volumes: tuple[Mount, ...] = ()
    cpus: float | None = None
    mem_limit: Megabytes | None = None
    cpu_quota: int = 0
    cpu_period: int = 0
    pids_limit: int | None = None
    storage_opt: Storage = Field(default_factory=Storage)
    deploy: Deploy | None = None
    platform: str | None = None
    cap_drop: tuple[Capability, ...] = ()
    cap_add: tuple[Annotated[Capability, AfterValidator(_usual_capability)], ...] = ()
    security_opt: tuple[Annotated[bool, _from_text(_forbids_new_privileges)], ...] = ()
    read_only: bool = False
    tmpfs: Annotated[tuple[Tmpfs, ...], _from_text(lambda entry: (entry,))] = ()
    privileged: Off = False
    oom_kill_disable: Off = False
    ipc: Literal["private"] = "private"

    @property
    def limits(self) -> Limits:
        """None where there is no limit, which Compose also writes as 0 or -1."""
        deployed = (self.deploy and self.deploy.resources and self.deploy.resources.limits) or Limits()
        quota = max(self.cpu_quota, 0) / (self.cpu_period or 100_000)
        return Limits(
            cpus=deployed.cpus or self.cpus or quota or None,
            memory=deployed.memory or self.mem_limit or None,
            pids=max(deployed.pids or self.pids_limit or 0, 0) or None,
        )

    @property
    def dropped_capabilities(self) -> tuple[str, ...]:
        if not self.cap_add:
            return self.cap_drop
        dropped = _CAPABILITIES if "ALL" in self.cap_drop else set(self.cap_drop)
        return tuple(sorted(dropped.difference(self.cap_add)))


class NetworkTable(_Table):
    driver: str = "bridge"
    internal: bool = False


class ComposeFile(_Table):
    services: dict[str, ServiceTable] = {}
    networks: dict[str, NetworkTable] = {}
    volumes: dict[str, _Table] = {}


def read_compose(path: Path, variables: Mapping[str, str]) -> tuple[ComposeFile, set[str]]:
    """The file, and the variables that it uses with no value or default. Raises `InputError`."""
    interpolator = _Interpolator(variables)
    try:
        document = interpolator.fill(read_yaml(path))
        return ComposeFile.model_validate(document), interpolator.unset
    except ValidationError as error:
        faults = explain(error).replace("Extra inputs are not permitted", f"{_CANNOT} this key")
        raise InputError(f"{path}: {faults.replace('Value error, ', '')}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from error


def read_env_file(path: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """By Compose's rules. dotenv's own interpolation would read any variable of the host's."""
    from dotenv.parser import parse_stream

    values: dict[str, str] = {}
    for name, value, source, is_malformed in parse_stream(io.StringIO(read_text(path))):
        quote = source.string.partition("=")[2].lstrip()[:1]
        if is_malformed:
            log.warning("%s: line %d is not NAME=VALUE, and is ignored", path, source.line)
        elif name and value is None and name in variables:
            values[name] = variables[name]
        elif name and value is not None and quote == "'":
            values[name] = value
        elif name and value is not None:
            template = value.replace("\\$", "$$") if quote == '"' else value
            values[name] = str(_Interpolator({**values, **variables}).fill(template))
    return values


class _Interpolator:
    """Makes every scalar text, with its variables filled in."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.unset: set[str] = set()
        self._variables = variables
        self._count = 0

    def fill(self, value: object) -> object:
        self._count += 1
        if self._count > _MAX_VALUES:
            raise ValueError(f"its anchors unfold to over {_MAX_VALUES:,} values")
        if isinstance(value, dict):
            return {str(key): self.fill(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.fill(item) for item in value]
        if isinstance(value, str):
            return _VARIABLE.sub(self._replace, value)
        return value if value is None else str(value).lower()

    def _replace(self, match: re.Match[str]) -> str:
        bare, braced, colon, operator, operand = match.groups()
        if not (name := bare or braced):
            return "$"
        value = self._variables.get(name)
        is_set = bool(value) if colon else value is not None
        if operator == "?" and not is_set:
            raise HostVariableError([name])
        if operator == ("+" if is_set else "-"):
            return _VARIABLE.sub(self._replace, operand)
        if not operator and value is None:
            self.unset.add(name)
        return "" if operator == "+" else value or ""
