"""The values that every layer shares: tasks, keys, submissions, outcomes and errors."""

import hashlib
import logging
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, JsonValue, ValidationError

log = logging.getLogger(__name__)

JsonObject = dict[str, JsonValue]
WorkTool = Literal["bash", "read_file", "write_file", "edit", "run_sql", "call_system", "submit"]
SecretKind = Literal["solution", "tests", "gold", "data"]
SANDBOX_TOOLS: tuple[WorkTool, ...] = ("bash", "read_file", "write_file", "edit", "submit")

# No tool result has more. `taskbay_tools.tokens` says how much of a given text fits one.
MAX_RESULT_BYTES = 50_000


class TaskbayError(Exception):
    """An expected failure. Its message is shown to users, so it never quotes a `Key`."""


class InputError(TaskbayError):
    """The caller's arguments, files or settings are wrong."""


class NotFoundError(InputError):
    """No such task set, task, episode, file or table."""


class NoSolutionError(InputError):
    """The task set publishes no reference solution for this task."""


class InfraError(TaskbayError):
    """Something outside the agent's control failed. It makes an episode Unscored, never a 0."""


class UngradableError(InfraError):
    """No submission can be graded until the task or the settings change, so a retry would not help."""


class BusyError(InfraError):
    """The server is full. The same call may work a little later."""


class ToolError(TaskbayError):
    """A work tool failed and the episode goes on. The message starts with `Error`."""

    def __init__(self, message: str) -> None:
        super().__init__(message if message.startswith("Error") else f"Error: {message}")


class Frozen(BaseModel):
    """An immutable value that refuses unknown fields and keeps input out of its errors."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True)


class Limits(Frozen):
    """Bounds of an episode. None is "not set here"; an explicit 0 is "no limit"."""

    max_steps: int | None = Field(default=None, ge=0)
    """Work calls, failed ones included. Then only `submit` is left, and one more call ends the episode."""
    timeout_minutes: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """Counted from when the episode is running. It also stops a running command."""
    auto_submit: bool | None = None
    """Whether work is graded as it stands when a limit ends the episode. If not, that is a wrong answer."""

    def over(self, defaults: "Limits") -> "Limits":
        """These limits, with `defaults` wherever one is not set."""
        return defaults.model_copy(update=self.model_dump(exclude_none=True))


class ToolSpec(Frozen):
    name: str
    description: str
    input_schema: JsonObject


class System(Frozen):
    """A service of the task's own, which the agent reaches through tools."""

    name: str
    tools: tuple[ToolSpec, ...] = ()


class Opening(Frozen):
    """What an agent starts with. A task, its view and its episodes all have it."""

    prompt: str = ""
    """Exactly what the agent is told. `Adapter.complete` may fill it in late."""
    system_prompt: str | None = None
    tools: tuple[WorkTool, ...] = ("submit",)
    systems: tuple[System, ...] = ()
    limits: Limits = Limits()

    @property
    def needs_sandbox(self) -> bool:
        """Whether the work is done, and graded, in a sandbox. If not, the answer is a text."""
        return any(tool in SANDBOX_TOOLS and tool != "submit" for tool in self.tools)


class Task(Opening):
    """The public side of a task. Anything here may be indexed, searched and shown."""

    id: str = Field(min_length=1)
    taskset: str = ""
    """Filled in by the catalog."""
    title: str
    brief: str
    """The problem in its author's words. With the id, title and facets, it is what search reads."""
    facets: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    aliases: tuple[str, ...] = ()
    identity: str | None = None
    """Names this task in any task set or format. Tasks that share one are twins: aliases of each other."""
    image: str | None = None
    """The catalog puts an `--image` override here, so adapters take the image from nowhere else."""
    setup: JsonObject = Field(default_factory=dict)
    """Facts for a reader: workdir, resources, network, typical cost."""
    withheld: tuple[str, ...] = ()
    """Names of what the `Key` holds."""
    rollout_args: JsonObject = Field(default_factory=dict)
    unrunnable: str | None = None
    """Why no machine can run it. What depends on this machine belongs in `Adapter.obstacle`."""
    warnings: tuple[str, ...] = ()
    locator: JsonObject = Field(default_factory=dict)
    """What the adapter needs to find the row again. Not shown, but indexed, so never secret."""

    @property
    def uses_sandbox(self) -> bool:
        """Also true of an answer in text that is graded in one."""
        return self.needs_sandbox or self.image is not None

    @property
    def ref(self) -> str:
        return f"{self.taskset}/{self.id}"


class BadRow(Frozen):
    """A row or folder that could not be loaded. `cause` names the field and never quotes a value."""

    file: str
    position: int | None = None
    cause: str


class Key(Frozen):
    """The private side of a task: gold, hidden tests, anchors. Each adapter subclasses it."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} withheld>"

    __str__ = __repr__


class Secret(Key):
    """One text of a key, in a form that is the same for every format."""

    kind: SecretKind
    """`gold` is an answer or an expected output. `data` may be a mere copy of what the agent is given."""
    name: str
    """What findings call it. It is shown."""
    content: bytes
    before: bytes = b""
    """The public text that it was made from, such as a file before its fix."""


class Secrets(Key):
    items: tuple[Secret, ...] = ()
    paths: tuple[str, ...] = ()
    """Where the format itself puts solutions, tests and rewards in a sandbox. They are shown."""
    later_prompts: tuple[str, ...] = ()
    """Those of the steps after the first."""


@dataclass(frozen=True)
class Submission:
    """All that grading needs of an attempt. It is stored before grading starts."""

    answer: str | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    """A patch (by convention `patch.diff`), an archive of artifacts."""
    state: JsonObject = field(default_factory=dict)
    """The adapter's own notes. Stored, never shown."""
    held: tuple[str, ...] = ()
    """Handles of sandboxes that grading needs. They are kept until then, across a restart too."""


class Scored(Frozen):
    """A final reward. `reason` and `info` go to the operator, so they quote nothing from the `Key`."""

    reward: FiniteFloat
    reason: str | None = None
    info: JsonObject = {}
    files: dict[str, bytes] = Field(default_factory=dict, exclude=True, repr=False)
    """Kept with the episode, such as a screenshot. Names under `private/` are stored but never served."""


class Unscored(Frozen):
    """No reward could be given, through no fault of the agent."""

    reward: None = None
    reason: str
    info: JsonObject = {}
    files: dict[str, bytes] = Field(default={}, exclude=True, repr=False)


Outcome = Scored | Unscored


def explain(error: ValidationError) -> str:
    """Names each bad field and its fault, without the value, which may be a secret."""
    faults = error.errors(include_input=False, include_url=False, include_context=False)
    return "; ".join(
        f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" if fault["loc"] else fault["msg"]
        for fault in faults
    )


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that points from a wrong name to the nearest right one, or lists them."""
    names = list(known)
    if nearest := get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    more = f" and {len(names) - 30} more" if len(names) > 30 else ""
    return f"Known: {', '.join(names[:30]) or 'none'}{more}."


def as_text(data: bytes | bytearray) -> str:
    """For bytes from a sandbox, a peer or a user's file, which need not be UTF-8."""
    return data.decode(errors="replace")


def printable(text: str) -> str:
    """`text` without lone surrogates, which neither JSON clients nor SQLite take."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def digest(*parts: object) -> str:
    return hashlib.sha256(printable("\0".join(map(str, parts))).encode()).hexdigest()[:32]


def clip(text: str, most_bytes: int, remedy: str) -> str:
    """`text`, or its start with a note that says what was cut and how to get it."""
    if len(text) * 4 <= most_bytes or len(data := printable(text).encode()) <= most_bytes:
        return text
    start = data[:most_bytes].decode(errors="ignore")
    return f"{start}\n[cut: {len(data) - most_bytes:,} more bytes; {remedy}]"


def describe(error: BaseException) -> str:
    """An unexpected error's own text may quote a `Key`, so only its type and place are told or logged."""
    error = sole_cause(error)
    if isinstance(error, TaskbayError):
        return str(error)
    log.error("%s at:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    detail = f": {error.strerror}" if isinstance(error, OSError) and error.strerror else ""
    return f"internal error ({type(error).__name__}{detail}): see the server's log"


def sole_cause(error: BaseException) -> BaseException:
    """Task groups wrap what is raised inside them."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
