"""A program as the agent: it gets a prompt and its episode's MCP endpoint, and is otherwise a black box."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import anyio
from anyio.abc import Process

from taskbay.episodes.views import EpisodeView
from taskbay.model import InfraError, InputError, as_text, printable
from taskbay.runs.rollouts.admission import Admission, AgentServer
from taskbay.runs.rollouts.confinement import Confinement
from taskbay.runs.rollouts.run import Agent, Attempt

_PLACEHOLDER = re.compile(r"\{(prompt|prompt_file|mcp_config|mcp_url|model)}")
_SHELL_SYNTAX = re.compile(r"\|\|?|&&|;|<|\d?>>?|2>&1|\$\(.*\)|\$\{?[A-Z_]+}?", re.DOTALL)
_USUAL = ("PATH", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TERM", "USER", "LOGNAME", "HOME")
LOG = "agent.log"
FAREWELL_SECONDS = 5
"""How long a program may go on after its episode is over."""
_LOG_BYTES = 2**20
_SHORTEST_SECRET = 8


@dataclass(frozen=True)
class Command:
    """That of `--agent`. It runs with no shell, so that no prompt is ever read as code."""

    words: tuple[str, ...]
    files: tuple[Path, ...]
    """The program, then the files that its arguments name."""

    @classmethod
    def parse(cls, text: str) -> "Command":
        """Relative names of files are made absolute, since the program starts in an empty folder."""
        try:
            words = shlex.split(text)
        except ValueError as error:
            raise InputError(f"--agent: {error}") from error
        for word in filter(_SHELL_SYNTAX.fullmatch, words):
            raise InputError(
                f"--agent runs with no shell, so {word!r} would mean nothing: put it in a script"
            )
        if not (words and (program := shutil.which(os.path.expanduser(words[0])))):
            raise InputError(f"--agent: {words[0] if words else ''!r} is not a program that can be run")
        rest = [os.path.abspath(word) if os.path.isfile(word) else word for word in words[1:]]
        words = [os.path.abspath(program), *rest]
        return cls(tuple(words), tuple(Path(word) for word in words if os.path.isfile(word)))

    @property
    def script(self) -> Path:
        """The file that an interpreter is given, or else the program."""
        return next(path for path in reversed(self.files) if str(path) in self.words[:2])

    def uses(self, placeholder: str) -> bool:
        return any(f"{{{placeholder}}}" in word for word in self.words)

    def filled(self, values: Mapping[str, str]) -> list[str]:
        return [_PLACEHOLDER.sub(lambda found: values[found[1]], word) for word in self.words]


def passed_variables(names: Sequence[str]) -> dict[str, str]:
    for name in names:
        if name == "TASKBAY_TOKEN":
            raise InputError("TASKBAY_TOKEN is the operator's, and is never given to an agent")
        if name not in os.environ:
            shown = name.partition("=")[0]
            raise InputError(f"--agent-env takes the bare name of a variable that is set: see {shown}")
    return {name: os.environ[name] for name in names}


@dataclass
class ProgramAgent(Agent):
    command: Command
    server: AgentServer
    model: str | None
    variables: Mapping[str, str] = field(repr=False)
    confinement: Confinement | None

    def __post_init__(self) -> None:
        script, confinement = self.command.script, self.confinement
        self.name = "+".join(filter(None, [script.name, self.model]))  # Its other words may hold keys.
        self.protocol = "mcp"
        self.can_read_answers = confinement is None or bool(confinement.uncovered)
        self.identity = {
            "command": [*self.command.words],
            "model": self.model,
            "variables": [*sorted(self.variables)],
            "shown": [*sorted(map(str, confinement.shown))] if confinement else None,
        }
        if gateways := self.server.gateways:
            self.identity["gateway"] = gateways.client.api
            self.is_priced = gateways.client.has_price

    async def play(self, attempt: Attempt) -> str:
        async with self.server.admit(self, attempt) as admission:
            return await self._play(attempt, admission)

    async def _play(self, attempt: Attempt, admission: Admission) -> str:
        bay, view, log = attempt.bay, attempt.view, bytearray()
        with tempfile.TemporaryDirectory(prefix="taskbay-agent-", ignore_cleanup_errors=True) as folder:
            try:
                status = await self._run(attempt, Path(folder), admission, log)
            finally:
                if not (admission.has_connected or admission.has_called_model):
                    attempt.outage = "the agent never connected"
                output = as_text(log)
                for secret in (admission.token, *self.variables.values()):
                    if len(secret) >= _SHORTEST_SECRET:
                        output = output.replace(secret, "[hidden]")
                with anyio.CancelScope(shield=True):
                    await bay.annotate_episode(view.episode, {}, {LOG: output.encode()})
        last_line = output.strip().rpartition("\n")[2][:200]
        reason = f"the agent exited with status {status}" if status else "the agent exited"
        if status and last_line:
            reason += f" ({last_line})"
        if error := admission.gateway and admission.gateway.why_unanswered:
            reason += f", and no call of its model worked ({error})"
        # With no call behind it, only a clean exit after connecting shows that a model was tried.
        if attempt.outage:
            raise InfraError(f"{reason} and never connected")
        now = await bay.view_episode(view.episode)
        if status and now.status == "running" and not (now.step_count or admission.has_called_model):
            raise InfraError(f"{reason} before it called a tool")
        return reason

    async def _run(self, attempt: Attempt, folder: Path, admission: Admission, log: bytearray) -> int | None:
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        with open(reader, "rb"):
            # Shielded, or what it has started by now would be left running.
            with open(writer, "wb"), anyio.CancelScope(shield=True):
                process = await self._start(attempt.view, folder, admission, writer)
            try:
                async with anyio.create_task_group() as group:
                    group.start_soon(_keep_tail, reader, log)
                    group.start_soon(_cancel_when_over, attempt, group.cancel_scope)
                    await process.wait()
                    group.cancel_scope.cancel()
                return process.returncode
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # With all that it started.
                with anyio.CancelScope(shield=True):
                    await process.aclose()
                with suppress(BlockingIOError):
                    log += os.read(reader, _LOG_BYTES)

    async def _start(self, view: EpisodeView, folder: Path, admission: Admission, output: int) -> Process:
        url, token = admission.mcp_url(), admission.token
        work, home = folder / "work", folder / "home"
        prompt_file, config = folder / "prompt.txt", folder / "mcp.json"
        work.mkdir()
        home.mkdir()
        prompt = printable("\n\n".join(filter(None, [view.system_prompt, view.prompt])))
        prompt_file.write_text(prompt, encoding="utf-8")
        server = {"type": "http", "url": url, "headers": {"Authorization": f"Bearer {token}"}}
        config.write_text(json.dumps({"mcpServers": {"taskbay": server}}))
        places = {"prompt_file": str(prompt_file), "mcp_config": str(config), "mcp_url": url}
        words = self.command.filled({**places, "prompt": prompt.replace("\0", ""), "model": self.model or ""})
        environment = {name: os.environ[name] for name in _USUAL if name in os.environ}
        if self.confinement:
            own_folder = ["--bind", str(folder), str(folder), "--chdir", str(work)]
            words = [*self.confinement.wrapper, *own_folder, "--", *words]
            environment["HOME"] = str(home)
        environment |= {**self.variables, **admission.model_variables()}
        for name, value in {**places, "mcp_token": token}.items():
            environment[f"TASKBAY_{name.upper()}"] = value
        is_given = self.command.uses("prompt") or self.command.uses("prompt_file")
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
