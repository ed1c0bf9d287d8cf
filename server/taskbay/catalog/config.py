"""Which task sets to serve and with what settings, from arguments and `taskbay.toml`."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli
from platformdirs import user_data_path
from pydantic import Field, ValidationError, field_validator

from taskbay.adapters.registry import AdapterType
from taskbay.adapters.rows import CSV_SUFFIXES, ROW_SUFFIXES, read_text
from taskbay.model import Frozen, InputError, JsonObject, Limits, explain, suggest
from taskbay.sandboxes.allow_lists import AllowedHosts

CONFIG_NAME = "taskbay.toml"
MAX_CONFIG_CHARACTERS = 16 * 2**20
_NAMED = re.compile(r"([^/\\=]+)=(.+)")


class CommonOptions(Limits):
    """The options that a task set of any format has."""

    only: Path | None = None
    """Serve only the tasks in this file: refs or ids, one a line, or the output of `check --json`."""
    fields: dict[str, str] = {}
    """By a format's field, the column that holds it. That may be a dotted path, also into a JSON cell."""
    controls: bool = True
    """Whether a 0 needs a control run to stand."""
    disk_mb: int | None = Field(default=None, ge=0)
    """The most that one sandbox may write. Default: the task's own limit, else 20,480. 0 is no limit."""
    allowed_hosts: AllowedHosts | None = None
    """Names, `*.name`, addresses and CIDR ranges for the agent to reach. No sandbox is then public."""
    rollout: JsonObject = {}
    """A table of the rollout settings below, as defaults for `taskbay run`."""

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _split_hosts(cls, hosts: object) -> object:
        return hosts.replace(",", " ").split() if isinstance(hosts, str) else hosts


class TasksetConfig(Frozen):
    name: str
    location: str
    format: str | type[Any] | None = None
    options: dict[str, Any] = {}
    folder: Path
    """Where relative paths in `location` and `options` start."""


class Config(Frozen):
    tasksets: tuple[TasksetConfig, ...] = ()
    sandbox: str = "auto"
    images: dict[str, str] = {}


def home_folder(home: str | Path | None = None) -> Path:
    return Path(home or os.environ.get("TASKBAY_HOME") or user_data_path("taskbay")).expanduser().resolve()


def load_config(
    sources: Sequence[str | Path], file: str | Path | None, format: str | AdapterType | None
) -> Config:
    """A source picks the file's task set of that name or path. With no sources, all of them are served."""
    is_named = file is not None
    if file is None and Path(CONFIG_NAME).is_file():
        file = CONFIG_NAME
    config = _read_file(Path(file).expanduser().absolute()) if file else Config()
    tasksets = [_configured(source, config) for source in sources] or config.tasksets
    if is_named and not tasksets:
        raise InputError(f'{file} names no task set: add a table [tasksets.NAME] with source = "PATH"')
    seen: dict[str, str] = {}
    for taskset in tasksets:
        if taskset.name in seen:
            both = f"{seen[taskset.name]} and {taskset.location}"
            raise InputError(f"{both} are both named {taskset.name!r}: name them apart with NAME=PATH")
        seen[taskset.name] = taskset.location
    if format:
        tasksets = [taskset.model_copy(update={"format": format}) for taskset in tasksets]
    return config.model_copy(update={"tasksets": tuple(tasksets)})


def _configured(source: str | Path, config: Config) -> TasksetConfig:
    for taskset in config.tasksets:
        if taskset.name == source:
            return taskset
    given = parse_source(source)
    same = {taskset.name: taskset for taskset in config.tasksets if _place(taskset) == _place(given)}
    if given.location != str(source):  # It was given a name of its own.
        return same.get(given.name, given)
    if len(same) > 1:
        raise InputError(f"{source} is the source of {' and '.join(same)}: give one by its name")
    return next(iter(same.values()), given)


def _place(taskset: TasksetConfig) -> str:
    location = taskset.location
    return location if "://" in location else os.path.realpath(taskset.folder / os.path.expanduser(location))


def parse_source(source: str | Path) -> TasksetConfig:
    """Reads `[NAME=]PATH`."""
    text = str(source)
    if isinstance(source, str) and not os.path.exists(text) and (named := _NAMED.fullmatch(text)):
        name, text = named.groups()
    elif text.startswith("hf://"):
        name = text.partition("@")[0].rstrip("/").rpartition("/")[2]
    else:
        name = os.path.basename(os.path.abspath(text))
        suffixes = ROW_SUFFIXES + CSV_SUFFIXES
        name = next((name.removesuffix(end) for end in suffixes if name.endswith(end)), name)
    return TasksetConfig(name=name, location=text, folder=Path.cwd())


def _read_file(path: Path) -> Config:
    try:
        settings = tomli.loads(read_text(path, MAX_CONFIG_CHARACTERS))
    except tomli.TOMLDecodeError as error:
        raise InputError(f"{path}: {error}") from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is nested too deeply or has too long a number") from error
    for key in settings.keys() - Config.model_fields.keys():
        raise InputError(f"{path}: unknown key {key!r}. {suggest(key, Config.model_fields)}")
    tables = settings.get("tasksets", {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise InputError(f"{path}: write each task set as a table, [tasksets.NAME]")
    try:
        tasksets = [_taskset(path, name, table) for name, table in tables.items()]
        return Config.model_validate({**settings, "tasksets": tasksets})
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from error


def _taskset(path: Path, name: str, table: Mapping[str, Any]) -> TasksetConfig:
    options = dict(table)
    if not isinstance(source := options.pop("source", None), str):
        raise InputError(f'{path}: tasksets.{name} needs source = "PATH"')
    if "/" in name:
        raise InputError(f"{path}: the task set name {name!r} must not contain a slash")
    format = options.pop("format", None)
    if not isinstance(format, str | None):
        raise InputError(f'{path}: tasksets.{name}.format must be "NAME" or "module:Class"')
    return TasksetConfig(name=name, location=source, format=format, options=options, folder=path.parent)
