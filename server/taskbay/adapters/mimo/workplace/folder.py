"""Reading `general/envs/<id>/`: its systems, its files, and the public and secret sides of its rubric.

Its Python files are only parsed here, never run.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError

from taskbay.adapters.mimo.release import Fields, Folder, Text, json_table, refuse_lfs_pointer
from taskbay.adapters.mimo.workplace.inside.schemas import read_tools
from taskbay.adapters.rows import is_file, is_folder, read_text
from taskbay.model import InputError, JsonObject, System, ToolSpec, explain
from taskbay.sandboxes.archives import pack

_GRADING_HEAD = """\
The reward is the weighted mean of these checks, from 0 to 1.

| Check | Tier | Method | Share | Question |
|---|---|---|---|---|"""
_WAYS = {
    "code": "the task's code reads the workspace and the databases, and gives 0 to 1.",
    "judge": "a model reads the named files, and nothing else, and gives 0 or 1.",
    "gate": "code that must pass, or the whole reward is 0.",
    "skipped": "the release's own grader does not run this check either.",
}
_PROTECTION_RULE = "Changing or deleting a source file or table that the task protects makes the reward 0. "
_RULES = """\
If the workspace has no `answer.md`, the answer given to `submit` is saved under that name. Some checks pass \
when nothing is done, so doing nothing may score above 0. Expected answers and check code are withheld."""
FieldsT = TypeVar("FieldsT", bound=Fields)
WORKDIR = "/work/workspace"
ANSWER = "answer.md"
_RUBRIC = "verifier_meta.json"
_MANIFEST = "manifest.json"


class Check(Fields):
    """The fields of a check that a reader may see."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: Text
    method: Literal["rule", "llm", "agent"]
    weight: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1
    tier: str = ""
    gate: bool = False
    judge: str = "text"
    question: str = ""
    files: tuple[str, ...] = ()

    @property
    def way(self) -> Literal["gate", "code", "judge", "skipped"]:
        if self.gate:
            return "gate"
        if self.method == "rule":
            return "code"
        return "judge" if self.method == "llm" and self.judge != "vision" else "skipped"

    @property
    def counts(self) -> bool:
        return self.way in ("code", "judge")


class SecretCheck(Check):
    fn: str = ""
    desc: str = ""
    pass_anchor: Annotated[str, BeforeValidator(str)] = ""


class Rubric(Fields):
    items: tuple[Check, ...]
    src_protect: Annotated[bool, BeforeValidator(bool)] = False

    @property
    def needs_judge(self) -> bool:
        return any(check.way == "judge" for check in self.items)


class SecretRubric(Fields):
    items: tuple[SecretCheck, ...]
    check_code: str = ""
    src_protect: JsonObject = {}


def grading_text(rubric: Rubric) -> str:
    total = sum(check.weight for check in rubric.items if check.counts)
    rows = []
    for check in rubric.items:
        share = f"{check.weight / total:.1%}" if check.counts and total else "none"
        reads = f" (reads {', '.join(check.files)})" if check.way == "judge" and check.files else ""
        cells = [check.id, check.tier, check.way, share, check.question + reads]
        rows.append("| " + " | ".join(" ".join(cell.replace("|", "\\|").split()) for cell in cells) + " |")
    ways = {check.way for check in rubric.items}
    notes = [f"- **{way}**: {note}" for way, note in _WAYS.items() if way in ways]
    rules = _RULES
    if rubric.src_protect:
        rules = _PROTECTION_RULE + rules
    return "\n".join([_GRADING_HEAD, *rows, "", *notes, "", rules])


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
            if is_folder(state) and not is_file(state / "state.db"):
                raise InputError(f"{state / 'state.db'} is missing")
            try:
                systems.append(System(name=name, tools=_tools(read_text(modules[name]))))
            except (SyntaxError, ValueError, RecursionError) as error:
                line = f" (line {error.lineno})" if isinstance(error, SyntaxError) else ""
                raise InputError(f"{modules[name]} is not valid Python{line}") from None
        return tuple(systems)

    def databases(self) -> dict[str, Path]:
        found = sorted(self.path.glob("system/*/state.db"))
        return {path.parent.name: path for path in found if self._holds(path)}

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
        self.rubric()
        rubric = self._read(SecretRubric, _RUBRIC)
        protected = rubric.src_protect.get("files")
        for name, digest in protected.items() if isinstance(protected, dict) else ():
            if file_hashes.get(f"workspace/{name}") != digest:
                raise InputError(f"{self.path / 'workspace' / name} is missing or changed: download it again")
        return rubric

    def helpers(self) -> str:
        path = self.path / "_helpers.py"
        return read_text(path) if is_file(path) else ""

    def files(self, *parts: str) -> dict[str, Path]:
        """The files under these subfolders, by their path from the task's folder."""
        found = sorted(path for part in parts for path in (self.path / part).rglob("*"))
        return {
            path.relative_to(self.path).as_posix(): path
            for path in found
            if is_file(path) and self._holds(path) and "__pycache__" not in path.parts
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
        return self._read(_Manifest, _MANIFEST) if is_file(self.path / _MANIFEST) else _Manifest()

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
