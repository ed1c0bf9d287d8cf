"""What every kind of task shares: the adapter's verbs for its rows, and the way to the agent's files."""

import errno
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, cast

from taskbay.adapters.base import KeyT, Session
from taskbay.adapters.mimo import briefs
from taskbay.adapters.mimo.options import MimoOptions
from taskbay.adapters.mimo.release import Fields, Name, Record, Release, Text, read_record
from taskbay.adapters.rows import Row, require_same_row
from taskbay.grading.faults import Fault, GradingError
from taskbay.grading.judge import Judge
from taskbay.grading.machine import try_twice
from taskbay.model import SANDBOX_TOOLS, JsonObject, Key, Outcome, Submission, Task
from taskbay.sandboxes.archives import unpack
from taskbay.sandboxes.base import Provider, Sandbox, SandboxFileError, SandboxFileMissingError, SandboxSpec
from taskbay.sandboxes.lease import Lease

END_AGENT = "su agent -c 'kill -9 -1'; rm -rf /logs/verifier/reward.*"
"""Starts the shared verifier of an exported task, so that nothing of the agent's can write its reward."""


class Instance(Fields):
    """The fields of every row that has a sandbox."""

    instance_id: Name
    docker_image: Text


class SandboxSession(Session):
    sandbox: Sandbox
    can_fork = True

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox


class Kind(ABC, Generic[KeyT]):
    name: ClassVar[str]
    reward_design: ClassVar[str]
    typical_cost: ClassVar[JsonObject] = {}
    """Of one rollout, as the MiMo explorer estimates it."""

    def __init__(self, release: Release, options: MimoOptions) -> None:
        self.release = release
        self.options = options

    @cached_property
    def _judge(self) -> Judge:
        return Judge(self.options, vision=self.name == "webdev")

    @abstractmethod
    def describe(self, record: Record) -> Task:
        """What is particular to this kind of a row's public side. Raises `ValueError`."""

    def complete(self, task: Task) -> Task:
        return task

    def key(self, task: Task) -> KeyT:
        """Empty, unless the kind has secrets."""
        return cast(KeyT, Key())

    @abstractmethod
    def grading(self, task: Task) -> str: ...

    async def obstacle(self, task: Task, provider: Provider) -> str | None:
        return await provider.obstacle(self.spec(task))

    @abstractmethod
    async def prepare(self, task: Task, key: KeyT, lease: Lease) -> Session: ...

    @abstractmethod
    async def grade(self, task: Task, key: KeyT, submission: Submission, lease: Lease) -> Outcome: ...

    def workspace(self, task: Task) -> Path | SandboxSpec | None:
        return self.spec(task) if task.needs_sandbox else None

    @abstractmethod
    def export(self, task: Task, key: KeyT, folder: Path) -> None: ...

    def spec(self, task: Task) -> SandboxSpec:
        """The agent's sandbox, made from the set-up that `get_task` shows."""
        shown = {name: value for name, value in task.setup.items() if name in SandboxSpec.model_fields}
        return SandboxSpec.model_validate({"image": task.image, **shown})

    def _setup(self, workdir: str, **more: Any) -> JsonObject:
        chosen = self.options.model_dump(include={"network", "memory_mb"}, exclude_none=True)
        return {"workdir": workdir, "network": "none", **more, **chosen}

    def _sandbox_task(self, record: Record, row: Instance, **particulars: Any) -> Task:
        """`particulars` are further fields of the task, or replace these."""
        common = {
            "id": row.instance_id,
            "title": briefs.title(record.brief),
            "brief": record.brief,
            "tools": SANDBOX_TOOLS,
            "image": self.release.image(row.docker_image, record.domain),
        }
        return Task.model_validate(common | particulars)

    def _fields(self, task: Task) -> dict[str, Any]:
        domain, position = str(task.locator["domain"]), int(str(task.locator["row"]))
        fields = read_record(domain, Row(position, self.release.rows[domain][position])).fields
        require_same_row(task, self.release.files[domain], indexed=task.id, found=fields.get("instance_id"))
        return fields


def tool_prompt(workdir: str, request: str) -> str:
    return f"You are working in {workdir}. Use your tools to carry out the task below.\n\n{request}"


def test_seconds(task: Task) -> float:
    return float(str(task.setup["test_seconds"]))


def listed_tests(task: Task) -> str:
    """The names of the hidden test files, as a Markdown list."""
    names = task.locator["tests"]
    assert isinstance(names, list)
    return "\n".join(f"- `{name}`" for name in names)


async def download_work(sandbox: Sandbox, path: str) -> bytes:
    """An archive of the folder. Empty if there is no such folder."""
    try:
        return await try_twice(lambda: sandbox.download(path))
    except SandboxFileMissingError:
        return b""
    except SandboxFileError as error:
        raise GradingError(f"the work cannot be collected: {error}") from error


def unpack_work(archive: bytes, folder: Path) -> None:
    """Less any link that leads out of `folder`. Blocks."""
    try:
        if archive:
            unpack(archive, folder)
    except Exception as error:  # tarfile raises errors of many kinds on a damaged archive.
        if getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise GradingError("the server's temporary folder is full", Fault.MACHINERY) from error
        raise GradingError(f"the work cannot be read: {error}") from error
