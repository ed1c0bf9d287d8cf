"""What an adapter is: five verbs, and a few optional protocols."""

import copy
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, Self, TypeVar, runtime_checkable

from pydantic import SecretBytes, SecretStr

from taskbay.model import (
    BadRow,
    Frozen,
    InputError,
    JsonObject,
    Key,
    Outcome,
    Submission,
    System,
    Task,
    ToolError,
)
from taskbay.model import NoSolutionError as NoSolutionError
from taskbay.sandboxes.base import Provider, Sandbox, SandboxSpec
from taskbay.sandboxes.lease import Lease

if TYPE_CHECKING:
    from taskbay.adapters.hub import HubCopy

KeyT = TypeVar("KeyT", bound=Key)


class Options(Frozen):
    """A format's own settings for one task set. Each adapter subclasses it.

    Limits and rollout settings are not here: every task set has those. A relative `Path` field
    from a config file is resolved against that file's folder.
    """


@dataclass(frozen=True)
class Source:
    name: str
    path: Path
    """Absolute, and never written to."""
    cache: Path
    """A folder for this format's own caches. It may not exist yet, and `taskbay clean` empties it."""
    hub: "HubCopy | None" = None
    """Set for `hf://` sources, of which `path` holds only what has been fetched so far."""


@dataclass(frozen=True)
class NextStep:
    """A submission ended one step of a task, and the episode goes on with this prompt."""

    prompt: str


class Session:
    """The live side of one episode. This base suits a task that is answered in text."""

    sandbox: Sandbox | None = None
    """Where `bash`, `read_file`, `write_file` and `edit` act."""
    systems: tuple[System, ...] = ()
    """What `call_system` reaches."""
    can_fork: ClassVar[bool] = False
    """Set it if `fork` gives a true copy: as it is, or as the subclass has extended it."""

    async def run_sql(self, sql: str) -> str:
        raise ToolError("this task has no database")

    async def call_system(self, system: str, tool: str, arguments: JsonObject) -> str:
        raise ToolError("this task has no systems")

    async def collect(self, answer: str | None) -> Submission | NextStep:
        """Turns the work into a submission. `answer` is None if the agent gave none.

        `SandboxBrokenError` and `GradingError` may end as 0, and `InfraError` leaves the episode Unscored.
        """
        return Submission(answer=answer)

    async def collect_unfinished(self) -> Submission:
        """As `collect`, when a limit ends the episode under `auto_submit`."""
        collected = await self.collect(None)
        while isinstance(collected, NextStep):
            collected = await self.collect(None)
        return collected

    async def collect_untouched(self) -> Submission:
        """For the control run of a task with no reference solution. It must reach all of the grader."""
        return await self.collect_unfinished()

    async def forfeit(self) -> Submission | None:
        """When a limit ends the episode without `auto_submit`. None scores 0 with no grading."""
        return None

    async def restore(self, submission: Submission) -> bool:
        """Puts an earlier episode's work in place. False if a submission does not hold it all."""
        return False

    def put_off_deadline(self, seconds: float) -> None:
        """For a session that times each step itself. `seconds` are negative when a pause is cut short."""

    def fork_obstacle(self) -> str | None:
        """Why it cannot be forked as it is now. A fork gets files, but no processes."""
        if self.can_fork or type(self) is Session:
            return None
        return f"its format's session ({type(self).__name__}) does not support forks"

    async def fork(self, lease: Lease) -> Self:
        """A shallow copy for a new episode, whose `lease` has a `copy_of` each sandbox of this one's.

        Extend it to copy what is mutable, and to start what has to run. No call of the agent is running.
        """
        fork = copy.copy(self)
        if self.sandbox:
            fork.sandbox = lease.copy_of(self.sandbox)
        return fork

    async def close(self) -> None:
        """Frees what the lease does not hold. It may be called from another task than `prepare`."""


class Player(Protocol):
    """The agent's tools, as a reference solution uses them."""

    session: Session
    """For putting a solution's files in place, which no agent could do."""

    async def call(self, tool: str, /, **arguments: Any) -> str:
        """Calls a work tool, or a system's tool under its own name. Raises `ToolError`."""


class Adapter(ABC, Generic[KeyT]):
    """Reads, prepares and grades one task set.

    Plain methods may block: they run in worker threads, several at once. The constructor does no I/O.
    `InfraError` from `key` or `prepare` makes the episode Unscored.
    """

    format: ClassVar[str]
    options_type: ClassVar[type[Options]] = Options
    reward_design: str
    """One or two sentences on what a reward means in this task set."""
    facet_order: Mapping[str, Sequence[str]] = {}
    """Facets in display order, the main one first, each with its values if those have an order."""
    grades_against_reference: ClassVar[bool] = False
    """Whether `grade` runs the reference itself each time, so that a 0 needs no control run."""
    needed_fields: ClassVar[Sequence[str]] = ()
    """The fields that a row must have. With them, an error can name the option that would load a file."""
    secret_fields: ClassVar[Sequence[str]] = ()
    """The fields that go into the `Key`, the main one first. `fields` moves no such column by accident."""
    is_fallback: ClassVar[bool] = False
    """Whether its rows are so plain that any other format which detects them goes first."""

    def __init__(self, source: Source, options: Any) -> None:
        self.source = source
        self.options = options

    @classmethod
    @abstractmethod
    def detect(cls, path: Path) -> bool:
        """Whether `path` looks like this format. It must be quick, and tolerate some bad rows."""

    @classmethod
    def gives_way(cls, path: Path) -> bool:
        """Whether `detect` went by so little that another format which claims `path` should have it."""
        return False

    @classmethod
    def hub_files(cls, files: Sequence[str], options: Mapping[str, Any]) -> Sequence[str]:
        """Which of a hub dataset's files `detect` and `scan` need. None, if it is not this format."""
        return ()

    def watched(self) -> Iterable[Path]:
        """The files and folders whose change makes the index stale."""
        path = self.source.path
        return [path, *path.iterdir()] if path.is_dir() else [path]

    @abstractmethod
    def scan(self) -> Iterator[Task | BadRow]:
        """Every task, in source order. Raises `InputError` only if the source as a whole is unreadable."""

    def complete(self, task: Task) -> Task:
        """Adds what is too costly to scan or index. All other methods get the completed task."""
        return task

    @abstractmethod
    def key(self, task: Task) -> KeyT: ...

    def key_digest(self, task: Task, key: KeyT) -> str:
        """Changes when the gold or the hidden tests do. Override it if `key` only points at them."""
        fields = json.dumps(key.model_dump(warnings=False), default=_stable_repr, skipkeys=True)
        return hashlib.sha256(fields.encode()).hexdigest()

    @abstractmethod
    def grading(self, task: Task) -> str:
        """How the task is graded, in Markdown, with the answers withheld."""

    async def obstacle(self, task: Task, provider: Provider) -> str | None:
        """Why this machine cannot run the task (a missing extra, judge or engine), and the remedy."""
        return None

    def sandbox_specs(self, task: Task) -> Sequence[SandboxSpec]:
        """Those that an episode of the task starts, so that they can be prepared ahead of it."""
        return [SandboxSpec(image=task.image)] if task.image else []

    async def prepare(self, task: Task, key: KeyT, lease: Lease) -> Session:
        return Session()

    def submission(self, task: Task, answer: str) -> Submission:
        """What a bare answer amounts to, with no episode behind it."""
        if task.needs_sandbox:
            raise InputError(f"{task.ref} is graded on its workspace: start an episode, work, then submit")
        return Submission(answer=answer)

    @abstractmethod
    async def grade(self, task: Task, key: KeyT, submission: Submission, lease: Lease) -> Outcome:
        """Runs the grader once. Retries, control runs and the choice between 0 and null are not its job.

        Where the grader gives no verdict, it raises `GradingError`, or `InfraError` if the submission
        cannot be the cause. A file missing from a sandbox is no verdict.
        It leaves its sandboxes open, so that their disk can be looked at.
        """

    async def solve(self, task: Task, key: KeyT, player: Player) -> str | None:
        """Plays the reference solution and returns the answer to submit.

        In a task of several steps it submits all but the last itself.
        """
        raise NoSolutionError(f"{task.ref} has no reference solution")

    async def close(self) -> None:
        """Stops the adapter's own workers."""


def _stable_repr(value: object) -> str:
    """A set's order differs between processes, and a secret's `repr` hides a change."""
    if isinstance(value, Set):
        return repr(sorted(map(_stable_repr, value)))
    return repr(value.get_secret_value() if isinstance(value, SecretStr | SecretBytes) else value)


@runtime_checkable
class HasFiles(Protocol):
    def workspace(self, task: Task) -> Path | SandboxSpec | None:
        """The workspace as the agent finds it: a folder with no secret in it, or a sandbox's workdir."""


@runtime_checkable
class HasTables(Protocol):
    def databases(self, task: Task) -> Mapping[str, Path]:
        """The task's untouched SQLite files, by system name."""


@dataclass(frozen=True)
class Prediction:
    task: str
    """An id, alias or ref."""
    answer: str


@runtime_checkable
class ReadsPredictions(Protocol):
    def predictions(self, path: Path) -> Sequence[Prediction]:
        """Reads the benchmark's own prediction file. Raises `InputError` with file, row and field."""


@runtime_checkable
class GradesInBulk(Protocol):
    def grade_all(self, answers: Sequence[tuple[Task, str]]) -> AsyncGenerator[Outcome, None]:
        """Outcomes in order, equal to `grade`'s but cheaper. These tasks have not been completed."""


@runtime_checkable
class GradesLogs(Protocol):
    def grade_log(self, task: Task, key: Any, log: Path) -> Outcome:
        """Scores a saved test log without running anything."""


@runtime_checkable
class Exports(Protocol):
    def export(self, task: Task, key: Any, folder: Path) -> None:
        """Writes the task in Harbor's layout into the empty `folder`. Raises `InputError` if it cannot."""
