"""The release's files and rows: where they are, and what every row has."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from taskbay.adapters.base import Source
from taskbay.adapters.rows import (
    ROW_SUFFIXES,
    Row,
    RowFile,
    is_file,
    is_folder,
    peek_rows,
    read_rows,
    reading,
)
from taskbay.model import InputError

DOMAIN_FILES = {
    "code": "code.parquet",
    "webdev": "webdev.parquet",
    "cyber": "cyber.parquet",
    "music": "music.parquet",
    "general": "general/train.parquet",
}
IMAGE_MAPPING = "image-mapping.jsonl"
_IMAGE_REPOSITORY = "xiaomimimo/mimo-v2.6-rl-oss"
_DOMAIN_BY_TYPE = {
    "opensource-code": "code",
    "webdev": "webdev",
    "arvo": "cyber",
    "general_agent": "general",
    "terminal_bench": "general",
}

Text = Annotated[str, Field(pattern=r"\S")]
Name = Annotated[str, Field(pattern=r"^[^./\\\x00][^/\\\x00]*$")]
"""Safe as one step of a path."""
Folder = Annotated[str, Field(pattern=r"^/[^\x00]*$")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Fields(BaseModel):
    """An allow-list of upstream fields. Others are dropped, and a null is an absent field."""

    model_config = ConfigDict(frozen=True, extra="ignore", hide_input_in_errors=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


class _Message(Fields):
    content: Text


class _Columns(Fields):
    prompt: list[_Message] = Field(min_length=1)
    extra_info: dict[str, Any]


@dataclass(frozen=True)
class Record:
    domain: str
    position: int
    brief: str
    fields: dict[str, Any]
    """`extra_info`, overlaid with its parsed `instance_json`. It holds secrets."""


class Release:
    """A whole copy of the release, or some of its domains."""

    def __init__(self, source: Source) -> None:
        self.source = source

    @cached_property
    def files(self) -> dict[str, Path]:
        return domain_files(self.source.path)

    @cached_property
    def rows(self) -> dict[str, RowFile]:
        return {domain: RowFile(path) for domain, path in self.files.items()}

    @cached_property
    def root(self) -> Path:
        path = self.source.path
        folder = path if is_folder(path) else path.parent
        return folder.parent if self.files.get("general") == folder / "train.parquet" else folder

    def task_folder(self, id: str) -> Path:
        """A workplace task's folder, which a hub source downloads now. It may not exist."""
        if self.source.hub:
            return self.source.hub.fetch_folder(f"general/envs/{id}")
        return self.files["general"].parent / "envs" / id

    def image(self, alias: str, domain: str) -> str:
        """The published image that a row's `docker_image` stands for."""
        if alias in self._images:
            return self._images[alias]
        if domain == "webdev":
            return f"{_IMAGE_REPOSITORY}:webdev-rl-opensource"
        if "/" in alias:  # Already a full name, as in task sets that others write in this layout.
            return alias
        tag = re.sub(r"^arvo-rl:(v\d+)-arvo-", r"arvo-\1-", alias).partition(":")[0]
        return f"{_IMAGE_REPOSITORY}:{tag}"

    @cached_property
    def _images(self) -> dict[str, str]:
        path = self.root / IMAGE_MAPPING
        rows = [row.fields for row in read_rows(path) if isinstance(row, Row)] if is_file(path) else []
        pairs = [(row.get("dataset_image"), row.get("dockerhub_image")) for row in rows]
        return {alias: image for alias, image in pairs if isinstance(alias, str) and isinstance(image, str)}


def domain_files(path: Path) -> dict[str, Path]:
    """The row file of each domain that a file or folder holds, going by the published names first."""
    if is_folder(path):
        found = {domain: path / name for domain, name in DOMAIN_FILES.items() if is_file(path / name)}
        if not found and is_file(path / "train.parquet"):
            return domain_files(path / "train.parquet")
        return found
    by_name = next((domain for domain, name in DOMAIN_FILES.items() if name == path.name), None)
    domain = by_name or _domain_of_rows(path)
    return {domain: path} if domain else {}


def is_release(path: Path) -> bool:
    if not (path.is_dir() or path.name.endswith(ROW_SUFFIXES)):
        return False
    return any(_is_lfs_pointer(file) or _domain_of_rows(file) for file in domain_files(path).values())


def _domain_of_rows(path: Path) -> str | None:
    for position, fields in enumerate(peek_rows(path)):
        try:
            found = read_record("", Row(position, fields)).fields
        except ValueError:
            continue
        if "nvoice_want" in found:
            return "music"
        if str(found.get("docker_image")).startswith("arvo-rl:"):
            return "cyber"
        if domain := _DOMAIN_BY_TYPE.get(str(found.get("dataset_type"))):
            return domain
    return None


def read_record(domain: str, row: Row) -> Record:
    columns = _Columns.model_validate(row.fields)
    fields = columns.extra_info
    if (instance := fields.get("instance_json")) is not None:
        fields = {**fields, **json_table(instance, "extra_info.instance_json")}
    return Record(domain, row.position, columns.prompt[-1].content, fields)


def json_table(value: object, name: str) -> Mapping[str, Any]:
    """An object, or the JSON text of one. Raises `ValueError`, which quotes nothing."""
    try:
        table = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"{name}: invalid JSON at line {error.lineno}, column {error.colno}") from None
    except RecursionError:
        raise ValueError(f"{name}: the JSON is nested too deeply") from None
    if not isinstance(table, dict):
        raise ValueError(f"{name}: expected a JSON object")
    return table


def refuse_lfs_pointer(path: Path) -> None:
    if _is_lfs_pointer(path):
        raise InputError(f"{path} is a Git LFS pointer, not the data: run `git lfs pull` in the clone")


def _is_lfs_pointer(path: Path) -> bool:
    with suppress(InputError), reading(path), path.open("rb") as stream:
        return stream.read(23) == b"version https://git-lfs"
    return False
