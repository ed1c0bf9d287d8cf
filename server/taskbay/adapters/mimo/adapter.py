"""The adapter: it reads the rows and hands each to its kind."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from taskbay.adapters.base import Adapter, Session, Source
from taskbay.adapters.mimo import briefs
from taskbay.adapters.mimo.kinds.base import Kind
from taskbay.adapters.mimo.kinds.code import Code, CodeKey
from taskbay.adapters.mimo.kinds.cyber import Cyber
from taskbay.adapters.mimo.kinds.music import FACET_ORDER, Music
from taskbay.adapters.mimo.kinds.terminal import Terminal, TerminalKey
from taskbay.adapters.mimo.kinds.webdev import Webdev
from taskbay.adapters.mimo.kinds.workplace import TIERS, Workplace
from taskbay.adapters.mimo.options import MimoOptions
from taskbay.adapters.mimo.release import (
    DOMAIN_FILES,
    IMAGE_MAPPING,
    Release,
    is_release,
    read_record,
    refuse_lfs_pointer,
)
from taskbay.adapters.rows import Row, read_rows
from taskbay.adapters.secrets import file_secret, patch_secrets, secrets_in
from taskbay.grading.patches.repository import patch_submission
from taskbay.model import BadRow, InputError, Key, Outcome, Secrets, Submission, Task, explain
from taskbay.sandboxes.base import Provider, SandboxSpec
from taskbay.sandboxes.lease import Lease


class MimoAdapter(Adapter[Key]):
    format = "mimo"
    options_type = MimoOptions
    facet_order = {
        "domain": tuple(DOMAIN_FILES),
        "kind": (),
        "language": (),
        **dict.fromkeys(["programming_language", "site_type", "framework", "style"], ()),
        **dict.fromkeys(["crash_type", "sanitizer", "project"], ()),
        **FACET_ORDER,
        "industry": (),
        "tier": TIERS,
    }

    def __init__(self, source: Source, options: MimoOptions) -> None:
        super().__init__(source, options)
        self._release = release = Release(source)
        kinds = (Code, Webdev, Cyber, Music, Terminal, Workplace)
        self._kinds: dict[str, Kind[Any]] = {kind.name: kind(release, options) for kind in kinds}

    @classmethod
    def detect(cls, path: Path) -> bool:
        return is_release(path)

    @classmethod
    def hub_files(cls, files: Sequence[str], options: Mapping[str, Any]) -> Sequence[str]:
        rows = [name for name in DOMAIN_FILES.values() if name in files]
        return [*rows, IMAGE_MAPPING] if rows and IMAGE_MAPPING in files else rows

    @cached_property
    def reward_design(self) -> str:  # type: ignore[override]
        names = set(self._release.files)
        if "general" in names:
            names |= {"terminal", "workplace"}
        kinds = [kind for name, kind in self._kinds.items() if name in names]
        return " ".join(f"{kind.name.capitalize()}: {kind.reward_design}" for kind in kinds)

    def watched(self) -> Iterable[Path]:
        """Not the folder itself, which changes whenever a hub source downloads a task."""
        root = self._release.root
        return [
            *self._release.files.values(),
            *(root / name for name in [*DOMAIN_FILES.values(), IMAGE_MAPPING]),
        ]

    def scan(self) -> Iterator[Task | BadRow]:
        if not self._release.files:
            raise InputError(
                f"{self.source.path} holds no MiMo rows: expected {', '.join(DOMAIN_FILES.values())}"
            )
        for domain, path in self._release.files.items():
            try:
                refuse_lfs_pointer(path)
                for row in read_rows(path):
                    yield row if isinstance(row, BadRow) else self._task(domain, row)
            except InputError as error:
                if len(self._release.files) == 1:
                    raise
                yield BadRow(file=str(path), cause=str(error))

    def complete(self, task: Task) -> Task:
        return self._kind(task).complete(task)

    def key(self, task: Task) -> Key:
        key: Key = self._kind(task).key(task)
        return key

    def secrets(self, task: Task, key: Key) -> Secrets:
        if isinstance(key, CodeKey):
            return Secrets(items=tuple(patch_secrets("tests", "the test patch", key.tests.patch)))
        if isinstance(key, TerminalKey):
            tests = (file_secret("tests", name, content) for name, content in key.tests.items())
            return Secrets(items=tuple(tests), paths=("/tests", "/logs/verifier"))
        return secrets_in(key)

    def grading(self, task: Task) -> str:
        return self._kind(task).grading(task)

    async def obstacle(self, task: Task, provider: Provider) -> str | None:
        return await self._kind(task).obstacle(task, provider)

    async def prepare(self, task: Task, key: Key, lease: Lease) -> Session:
        return await self._kind(task).prepare(task, key, lease)

    def submission(self, task: Task, answer: str) -> Submission:
        is_code = isinstance(self._kind(task), Code)
        return patch_submission(answer) if is_code else super().submission(task, answer)

    async def grade(self, task: Task, key: Key, submission: Submission, lease: Lease) -> Outcome:
        return await self._kind(task).grade(task, key, submission, lease)

    def sandbox_specs(self, task: Task) -> list[SandboxSpec]:
        return [self._kind(task).spec(task)] if task.needs_sandbox else []

    def workspace(self, task: Task) -> Path | SandboxSpec | None:
        return self._kind(task).workspace(task)

    def databases(self, task: Task) -> Mapping[str, Path]:
        kind = self._kind(task)
        return kind.databases(task) if isinstance(kind, Workplace) else {}

    def export(self, task: Task, key: Key, folder: Path) -> None:
        if task.unrunnable:
            raise InputError(f"cannot export {task.ref}: {task.unrunnable}")
        self._kind(task).export(task, key, folder)

    def _kind(self, task: Task) -> Kind[Any]:
        return self._kinds[task.facets["kind"][0]]

    def _task(self, domain: str, row: Row) -> Task | BadRow:
        try:
            record = read_record(domain, row)
            general = "terminal" if record.fields.get("dataset_type") == "terminal_bench" else "workplace"
            kind = self._kinds[general if domain == "general" else domain]
            task = kind.describe(record)
        except ValueError as error:
            cause = explain(error) if isinstance(error, ValidationError) else str(error)
            return BadRow(file=str(self._release.files[domain]), position=row.position, cause=cause)
        slug = re.sub(r"[^\w.-]", "-", task.id.lower()).strip("-.")  # Its Harbor twin's folder name.
        aliases = [f"{domain}/train/{row.position}"]
        if slug != task.id:
            aliases.append(slug)
        common = {"domain": domain, "kind": kind.name, "language": briefs.language(record.brief)}
        return task.model_copy(
            update={
                "facets": {name: (value,) for name, value in common.items()} | task.facets,
                "aliases": tuple(aliases),
                "identity": f"mimo:{task.id}",
                "setup": task.setup | ({"typical_cost": kind.typical_cost} if kind.typical_cost else {}),
                "locator": task.locator | {"domain": domain, "row": row.position},
            }
        )
