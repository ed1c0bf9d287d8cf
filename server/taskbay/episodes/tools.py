"""The work tools. Each is one class: its description, its arguments and what it does."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import anyio
from pydantic import Field

from taskbay.adapters.base import Session
from taskbay.episodes.arguments import Arguments, without_unset
from taskbay.model import InputError, Opening, System, ToolError, ToolSpec, suggest
from taskbay.sandboxes.base import Chunk, Result, Sandbox, SandboxFileError, SandboxFileMissingError
from taskbay_tools import tokens, windows
from taskbay_tools.edit import EditError, replace_once

MAX_TEXT_CHARACTERS = 16 * 2**20
MAX_COMMAND_CHARACTERS = 2**20
BASH_SECONDS = 50
MAX_BASH_SECONDS = 24 * 3600
MAX_EDIT_BYTES = 64 * 2**20
_OUTPUT_BYTES = 30_000

Text = Annotated[str, Field(max_length=MAX_TEXT_CHARACTERS)]
FilePath = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]


class Workbench:
    """Carries out the work tools that a task has, on one session."""

    def __init__(self, session: Session, tools: Sequence[str]) -> None:
        self.session = session
        self.writing = anyio.Lock(fast_acquire=True)
        self._names = [*tools, "call_system"] if session.systems else [*tools]
        self._system_tools = system_tools(session.systems)

    @property
    def sandbox(self) -> Sandbox:
        if self.session.sandbox is None:
            raise ToolError("this task has no sandbox")
        return self.session.sandbox

    async def call(self, tool: str, arguments: Mapping[str, Any]) -> str:
        """A system's tool may be called under its own name."""
        if tool in self._system_tools:
            system, spec = self._system_tools[tool]
            tool = "call_system"
            arguments = {"system": system, "tool": spec.name, "arguments": dict(arguments)}
        if tool not in self._names:
            known = [name for name in [*self._names, *self._system_tools] if name != "call_system"]
            raise ToolError(f"this task has no tool {tool[:100]!r}. {suggest(tool[:100], known)}")
        return await WORK_TOOLS[tool].parse_call(arguments).perform(self)


class WorkTool(Arguments):
    read_only: ClassVar[bool] = False
    operator_note: ClassVar[str] = ""
    """Ends the description that the operator gets."""

    @classmethod
    def parse_call(cls, given: Mapping[str, Any]) -> Self:
        """As `parse`, but a fault is the agent's."""
        try:
            return cls.parse(given)
        except InputError as error:
            raise ToolError(str(error)) from error

    async def perform(self, bench: Workbench) -> str:
        raise ToolError("only the episode itself can take a submission")


class Bash(WorkTool):
    """Run a command in a new shell in the task's working folder, and get its output and exit code.
    Files and background processes last between calls; `cd` and variables do not. There is no stdin."""

    command: str = Field(max_length=MAX_COMMAND_CHARACTERS)
    timeout_seconds: float = Field(BASH_SECONDS, gt=0, le=MAX_BASH_SECONDS)

    async def perform(self, bench: Workbench) -> str:
        if "\0" in self.command:
            raise ToolError("a command cannot hold a NUL character; printf '\\0' writes one")
        result = await bench.sandbox.run(self.command, timeout=self.timeout_seconds, max_output=_OUTPUT_BYTES)
        size = len(result.head) + len(result.tail)
        result = _ends(result, tokens.fitting_size(size, lambda size: _ends(result, size).text))
        output = result.text
        if result.omitted:
            output = _footed(output, "[output cut: send it to a file, then use grep, tail or read_file]")
        if result.timed_out:
            raise ToolError(
                f"the command timed out after {self.timeout_seconds:g} s and was stopped. Give a longer "
                "timeout_seconds, or run it in the background with `nohup COMMAND > /tmp/job.log 2>&1 &` "
                f"and read its log with `tail /tmp/job.log`. Output so far:\n{output}"
            )
        if result.exit_code is None:
            raise ToolError(f"the command killed its shell; the next one gets a new shell. Output:\n{output}")
        if result.exit_code or not output:
            return _footed(output, f"[exit code {result.exit_code}]")
        return output


class ReadFile(WorkTool):
    """Read a text file. A long one comes in windows, each ending with the offset of the next."""

    read_only = True
    path: FilePath
    offset: int = Field(0, ge=0, lt=2**62, description="In bytes.")
    limit: int | None = Field(None, ge=1, description="In bytes.")

    async def perform(self, bench: Workbench) -> str:
        chunk = await _read(bench.sandbox, self.path, self.offset, windows.window_size(self.limit))
        return windows.render(self.path, chunk.data, self.offset, chunk.file_size)


class WriteFile(WorkTool):
    """Create or overwrite a whole file, and its folders. To change part of a file, use edit."""

    path: FilePath
    content: Text

    async def perform(self, bench: Workbench) -> str:
        data = self.content.encode()
        async with bench.writing:
            await _write(bench.sandbox, self.path, data)
        return f"Wrote {len(data):,} bytes to {self.path}"


class Edit(WorkTool):
    """Replace the one occurrence of old_str in a file with new_str. Copy old_str exactly, whitespace too;
    if it occurs more than once, add the lines around it. On an error the file is unchanged."""

    path: FilePath
    old_str: Text
    new_str: Text

    async def perform(self, bench: Workbench) -> str:
        async with bench.writing:
            chunk = await _read(bench.sandbox, self.path, 0, MAX_EDIT_BYTES)
            if chunk.file_size > MAX_EDIT_BYTES:
                cause = f"edit takes files of up to {MAX_EDIT_BYTES:,} bytes; use bash"
                raise ToolError(f"Error reading {self.path}: {cause}")
            try:
                edited = replace_once(chunk.data, self.old_str, self.new_str, self.path)
            except EditError as error:
                raise ToolError(str(error)) from error
            await _write(bench.sandbox, self.path, edited)
        return f"Edited {self.path}"


class RunSql(WorkTool):
    """Run one read-only SQLite statement on the task's database and see its first rows.
    Use it to look at the data and try a query; give the final query to submit."""

    read_only = True
    sql: str = Field(max_length=MAX_COMMAND_CHARACTERS)

    async def perform(self, bench: Workbench) -> str:
        return tokens.clip(await bench.session.run_sql(self.sql), "select less")


class CallSystem(WorkTool):
    """Call a tool of one of the task's own systems. The episode's `systems` lists them, with schemas."""

    system: str
    tool: str
    arguments: dict[str, Any] = {}

    async def perform(self, bench: Workbench) -> str:
        systems = {system.name: system for system in bench.session.systems}
        if self.system not in systems:
            raise ToolError(f"no system {self.system!r}. {suggest(self.system, systems)}")
        tools = {tool.name: tool for tool in systems[self.system].tools}
        if self.tool not in tools:
            raise ToolError(f"{self.system} has no tool {self.tool!r}. {suggest(self.tool, tools)}")
        arguments = without_unset(self.arguments, tools[self.tool].input_schema)
        return tokens.clip(await bench.session.call_system(self.system, self.tool, arguments), "ask for less")


class Submit(WorkTool):
    """Hand in your work for grading, once it is finished: nothing can be changed afterwards."""

    operator_note = "Gives the reward; if status is `grading`, wait with get_episode."
    answer: Text | None = Field(
        None, description="The final query or text. Optional where the files in the sandbox are graded."
    )


class GetTaskPrompt(Arguments):
    """Read the task that you are to work on now, in full. This is not counted as a step."""

    offset: int = Field(0, ge=0, description="In bytes, to read on in a very long one.")


WORK_TOOLS: dict[str, type[WorkTool]] = {
    "bash": Bash,
    "read_file": ReadFile,
    "write_file": WriteFile,
    "edit": Edit,
    "run_sql": RunSql,
    "call_system": CallSystem,
    "submit": Submit,
}


def agent_tools(episode: Opening) -> list[ToolSpec]:
    """The tools that fit the task, with each system's tools in place of `call_system`."""
    own = [WORK_TOOLS[name].spec(name) for name in episode.tools if name != "call_system"]
    relayed = system_tools(episode.systems).items()
    return [*own, *(spec.model_copy(update={"name": name}) for name, (_, spec) in relayed)]


def system_tools(systems: Sequence[System]) -> dict[str, tuple[str, ToolSpec]]:
    """Each system's tools by the name that the agent uses: their own, unless that is taken."""
    uses = Counter([*WORK_TOOLS, *(tool.name for system in systems for tool in system.tools)])
    named = {}
    for system in systems:
        prefix = re.sub(r"[^\w-]", "_", system.name, flags=re.ASCII)
        for tool in system.tools:
            named[tool.name if uses[tool.name] == 1 else f"{prefix}__{tool.name}"] = (system.name, tool)
    return named


def _ends(result: Result, size: int) -> Result:
    """`result` with at most `size` bytes of output: its start and its end."""
    kept, half = result.head + result.tail, size // 2
    if size >= len(kept):
        return result
    omitted = result.omitted + len(kept) - 2 * half
    return replace(result, head=kept[:half], tail=kept[len(kept) - half :], omitted=omitted)


async def _write(sandbox: Sandbox, path: str, data: bytes) -> None:
    try:
        await sandbox.write(path, data)
    except SandboxFileError as error:
        raise ToolError(f"Error writing {path}: {error}") from error


async def _read(sandbox: Sandbox, path: str, offset: int, limit: int) -> Chunk:
    try:
        return await sandbox.read(path, offset=offset, limit=limit)
    except SandboxFileMissingError as error:
        raise ToolError(f"Error: {path} not found") from error
    except SandboxFileError as error:
        raise ToolError(f"Error reading {path}: {error}") from error


def _footed(output: str, footer: str) -> str:
    return f"{output}{footer}" if output[-1:] in ("", "\n") else f"{output}\n{footer}"
