"""Reading `general/envs/<id>/`. Its Python files are only parsed here, never run."""

import hashlib
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from taskbay.adapters.mimo.release import Fields, Folder, json_table, refuse_lfs_pointer
from taskbay.adapters.mimo.workplace.inside.schemas import read_tools
from taskbay.adapters.mimo.workplace.rubric import Rubric, SecretRubric
from taskbay.adapters.rows import read_text
from taskbay.model import InputError, System, ToolSpec, explain
from taskbay.sandboxes.archives import pack

FieldsT = TypeVar("FieldsT", bound=Fields)
WORKDIR = "/work/workspace"
ANSWER = "answer.md"
_RUBRIC = "verifier_meta.json"


class _Server(Fields):
    name: str


class _Manifest(Fields):
    cwd: Folder = WORKDIR
    mcp_servers: tuple[_Server, ...] = ()


@dataclass(frozen=True)
class TaskFolder:
    """Its methods raise `InputError`, which names the file and quotes none of it."""

    path: Path

    def instruction(self) -> str:
        return read_text(self.path / "instruction.md").strip()

    def workdir(self) -> str:
        return self._manifest().cwd

    def systems(self) -> tuple[System, ...]:
        modules = {path.stem: path for path in sorted((self.path / "tools").glob("[!_.]*.py"))}
        modules.pop("tools_test", None)
        listed = [server.name for server in self._manifest().mcp_servers]
        if len(listed) > len(modules):
            raise InputError(f"{self.path / 'tools'} lacks some of the systems {', '.join(listed)}")
        systems = []
        for name in listed if listed and modules.keys() >= set(listed) else modules:
            # Or every check of its state would give 0.
            state = self.path / "system" / name
            if state.is_dir() and not (state / "state.db").is_file():
                raise InputError(f"{state / 'state.db'} is missing")
            try:
                systems.append(System(name=name, tools=_tools(read_text(modules[name]))))
            except (SyntaxError, ValueError, RecursionError) as error:
                line = f" (line {error.lineno})" if isinstance(error, SyntaxError) else ""
                raise InputError(f"{modules[name]} is not valid Python{line}") from None
        return tuple(systems)

    def databases(self) -> dict[str, Path]:
        return {
            path.parent.name: path
            for path in sorted(self.path.glob("system/*/state.db"))
            if self._holds(path)
        }

    def rubric(self) -> Rubric:
        rubric = self._read(Rubric, _RUBRIC)
        if repeated := [id for id, count in Counter(check.id for check in rubric.items).items() if count > 1]:
            raise InputError(f"{self.path / _RUBRIC}: two checks have the id {repeated[0]!r}")
        if not any(check.counts and check.weight for check in rubric.items):
            raise InputError(f"{self.path / _RUBRIC}: items: no check counts towards the reward")
        return rubric

    def file_hashes(self) -> dict[str, str]:
        hashes = {}
        for name, path in self.files("workspace", "tools", "system").items():
            refuse_lfs_pointer(path)
            hashes[name] = hashlib.sha256(path.read_bytes()).hexdigest()
        return hashes

    def secret_rubric(self, file_hashes: dict[str, str]) -> SecretRubric:
        """Also checks that the folder is whole, as a damaged copy would score 0 whatever the agent did."""
        rubric = self._read(SecretRubric, _RUBRIC)
        protected = rubric.src_protect.get("files")
        for name, digest in protected.items() if isinstance(protected, dict) else ():
            if file_hashes.get(f"workspace/{name}") != digest:
                raise InputError(f"{self.path / 'workspace' / name} is missing or changed: download it again")
        return rubric

    def helpers(self) -> str:
        path = self.path / "_helpers.py"
        return read_text(path) if path.exists() else ""

    def files(self, *parts: str) -> dict[str, Path]:
        """The files under these subfolders, by their path from the task's folder."""
        found = sorted(path for part in parts for path in (self.path / part).rglob("*"))
        return {
            path.relative_to(self.path).as_posix(): path
            for path in found
            if path.is_file() and self._holds(path) and "__pycache__" not in path.parts
        }

    def _holds(self, path: Path) -> bool:
        """A link may not bring in a secret or a file of the host's. The hub client's cache is all links."""
        part = self.path.resolve() / path.relative_to(self.path).parts[0]
        target = Path(os.path.realpath(path))
        snapshots = next((parent for parent in part.parents if parent.name == "snapshots"), None)
        return target.is_relative_to(part) or (
            snapshots is not None and target.parent == snapshots.with_name("blobs")
        )

    def _manifest(self) -> _Manifest:
        has_manifest = (self.path / "manifest.json").exists()
        return self._read(_Manifest, "manifest.json") if has_manifest else _Manifest()

    def _read(self, model: type[FieldsT], name: str) -> FieldsT:
        path = self.path / name
        try:
            return model.model_validate(json_table(read_text(path), str(path)))
        except ValidationError as error:
            raise InputError(f"{path}: {explain(error)}") from None
        except ValueError as error:
            raise InputError(str(error)) from None


def scripts(*names: str) -> dict[str, Path]:
    """These modules of `inside`, by the path that they get in a sandbox."""
    folder = Path(__file__).with_name("inside")
    return {f"inside/{name}.py": folder / f"{name}.py" for name in ("__init__", *names)}


def archive(files: Mapping[str, Path | str]) -> bytes:
    """Of files to copy, and texts."""
    return pack({name: f.read_bytes() if isinstance(f, Path) else f.encode() for name, f in files.items()})


@lru_cache(256)
def _tools(source: str) -> tuple[ToolSpec, ...]:
    return tuple(ToolSpec(**tool) for tool in read_tools(source).values())
