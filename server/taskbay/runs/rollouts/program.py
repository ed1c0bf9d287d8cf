"""A program as the agent: it gets a prompt and its episode's MCP endpoint, and is otherwise a black box."""

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.abc import Process

from taskbay.model import InfraError, printable
from taskbay.runs.rollouts.attempt import Agent, Attempt
from taskbay.runs.rollouts.command import Command, usual_variables
from taskbay.runs.rollouts.confinement import Confinement

LOG = "agent.log"
FAREWELL_SECONDS = 5
"""How long a program may go on after its episode is over."""
_LOG_BYTES = 2**20
_SHORTEST_SECRET = 8

Admission = Callable[[str], tuple[str, str]]
"""From an episode's id to the URL and the token of its agent endpoint."""


class ProgramAgent(Agent):
    protocol = "mcp"

    def __init__(
        self,
        command: Command,
        admit: Admission,
        has_connected: Callable[[str], bool],
        *,
        model: str | None,
        variables: Mapping[str, str],
        confinement: Confinement | None,
    ) -> None:
        self.name = "+".join(filter(None, [command.script.name, model]))  # Its other words may hold keys.
        self.can_read_answers = confinement is None or bool(confinement.uncovered)
        self.identity = {
            "command": [*command.words],
            "model": model,
            "variables": [*sorted(variables)],
            "shown": [*sorted(map(str, confinement.shown))] if confinement else None,
        }
        self._command = command
        self._admit = admit
        self._has_connected = has_connected
        self._model = model or ""
        self._variables = variables
        self._wrapper = confinement.wrapper if confinement else []

    async def play(self, attempt: Attempt) -> str:
        bay, view = attempt.bay, attempt.view
        url, token = self._admit(view.episode)
        log, secrets = bytearray(), [token, *self._variables.values()]
        prompt = printable("\n\n".join(filter(None, [view.system_prompt, view.prompt])))
        with tempfile.TemporaryDirectory(prefix="taskbay-agent-", ignore_cleanup_errors=True) as folder:
            try:
                status = await self._run(attempt, Path(folder), prompt, url, token, log)
            finally:
                if not self._has_connected(view.episode):
                    attempt.excuse = "the agent never connected"
                with anyio.CancelScope(shield=True):
                    await bay.annotate_episode(view.episode, {}, {LOG: _scrubbed(log, secrets).encode()})
        last_line = _scrubbed(log, secrets).strip().rpartition("\n")[2][:200]
        reason = f"the agent exited with status {status}" if status else "the agent exited"
        if status and last_line:
            reason += f" ({last_line})"
        # With no tool call behind it, only a clean exit after connecting shows that a model was tried.
        if attempt.excuse:
            raise InfraError(f"{reason} and never connected")
        now = await bay.view_episode(view.episode)
        if status and now.status == "running" and not now.step_count:
            raise InfraError(f"{reason} before it called a tool")
        return reason

    async def _run(
        self, attempt: Attempt, folder: Path, prompt: str, url: str, token: str, log: bytearray
    ) -> int | None:
        reader, writer = os.pipe()
        try:
            try:
                with anyio.CancelScope(shield=True):  # Or what it has started by now would be left running.
                    process = await self._start(folder, prompt, url, token, writer)
            finally:
                os.close(writer)
            os.set_blocking(reader, False)
            try:
                async with anyio.create_task_group() as group:
                    group.start_soon(_keep_tail, reader, log)
                    group.start_soon(_cancel_when_over, attempt, group.cancel_scope)
                    await process.wait()
                    group.cancel_scope.cancel()
                return process.returncode
            finally:
                await _stop(process)
                with suppress(BlockingIOError):
                    log += os.read(reader, _LOG_BYTES)
        finally:
            os.close(reader)

    async def _start(self, folder: Path, prompt: str, url: str, token: str, output: int) -> Process:
        work, home, prompt_file, config = (
            folder / name for name in ("work", "home", "prompt.txt", "mcp.json")
        )
        work.mkdir()
        home.mkdir()
        prompt_file.write_text(prompt, encoding="utf-8")
        server = {"type": "http", "url": url, "headers": {"Authorization": f"Bearer {token}"}}
        config.write_text(json.dumps({"mcpServers": {"taskbay": server}}))
        places = {"prompt_file": str(prompt_file), "mcp_config": str(config), "mcp_url": url}
        words = self._command.filled({**places, "prompt": prompt.replace("\0", ""), "model": self._model})
        if self._wrapper:
            words = [*self._wrapper, "--bind", str(folder), str(folder), "--chdir", str(work), "--", *words]
        environment = {
            **usual_variables(),
            **({"HOME": str(home)} if self._wrapper else {}),
            **self._variables,
            **{f"TASKBAY_{name.upper()}": value for name, value in {**places, "mcp_token": token}.items()},
        }
        is_given = self._command.uses("prompt") or self._command.uses("prompt_file")
        try:
            with open(os.devnull if is_given else prompt_file, "rb") as stdin:
                return await anyio.open_process(
                    words,
                    stdin=stdin,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    cwd=work,
                    env=environment,
                    start_new_session=True,
                )
        except OSError as error:
            raise InfraError(f"the agent could not be started: {error.strerror}") from error


async def _keep_tail(reader: int, log: bytearray) -> None:
    while True:
        await anyio.wait_readable(reader)
        if not (data := os.read(reader, _LOG_BYTES)):
            return
        log += data
        del log[:-_LOG_BYTES]


async def _cancel_when_over(attempt: Attempt, scope: anyio.CancelScope) -> None:
    while not (await attempt.bay.view_episode(attempt.view.episode, None)).is_over:
        pass
    await anyio.sleep(FAREWELL_SECONDS)
    scope.cancel()


async def _stop(process: Process) -> None:
    """With all that it started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with anyio.CancelScope(shield=True):
        await process.aclose()


def _scrubbed(log: bytearray, secrets: Sequence[str]) -> str:
    text = log.decode(errors="replace")
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[hidden]")
    return text
