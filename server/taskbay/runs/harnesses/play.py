"""One episode of a harness: from the task's prompt to the submitted work."""

import math
import secrets
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import anyio
from anyio.to_thread import run_sync

from taskbay.episodes.tools import MAX_TEXT_CHARACTERS
from taskbay.episodes.views import EpisodeView
from taskbay.llm.gateway.gateway import GRACE_SECONDS, Gateway
from taskbay.llm.recording import TRANSCRIPT, read_calls
from taskbay.model import InfraError, ToolError, as_text, printable
from taskbay.runs.harnesses.base import Harness, Turn
from taskbay.runs.rollouts.admission import Admission
from taskbay.runs.rollouts.program import LOG
from taskbay.runs.rollouts.run import Attempt
from taskbay.sandboxes.base import Sandbox, SandboxBrokenError, SandboxFileError

INSTALLED = "/opt/taskbay/harness"
_LOG_BYTES = 2**20
_LOG_SECONDS = 30
_NO_SUBMIT = "You have no submit tool here. Your last reply is submitted when you stop."
_AGENTS_DOING = (SandboxBrokenError, SandboxFileError, ToolError)
"""What a sandbox raises once its agent has wrecked it. Whose fault that is, grading decides."""


@dataclass
class Play:
    """The program starts afresh for each of the task's steps."""

    harness: Harness
    model: str
    attempt: Attempt
    admission: Admission
    sandbox: Sandbox
    port: int
    """The door's, inside the sandbox."""
    skills: str | None
    """The task's folder of Agent Skills."""
    _log: bytearray = field(default_factory=bytearray, init=False)
    _scope: anyio.CancelScope = field(default_factory=anyio.CancelScope, init=False)
    _running: anyio.Lock = field(default_factory=anyio.Lock, init=False)

    @property
    def _gateway(self) -> Gateway:
        assert self.admission.gateway
        return self.admission.gateway

    async def all_steps(self) -> None:
        attempt, view = self.attempt, self.attempt.view
        while view.status == "running":
            earlier_turns = attempt.recording.notes()["turns"]
            async with self._running:
                with anyio.CancelScope() as self._scope:
                    ending = await self._run(view)
            if self._scope.cancel_called:
                return
            if attempt.outage:
                last_line = as_text(self._log).strip().rpartition("\n")[2][:300]
                cause = self._gateway.why_unanswered or last_line
                raise InfraError(f"{attempt.outage}: {ending}" + (f" ({cause})" if cause else ""))
            answer = await self._final_message(earlier_turns)
            # A run's time limit is not for grading, which a cancellation here leaves to go on.
            view = await attempt.bay.submit(view.episode, answer)

    async def stop(self) -> None:
        """When something else ends the turn, the program must not work on while that is graded."""
        if self._running.locked():
            self._scope.cancel()
            async with self._running:
                pass

    async def _run(self, view: EpisodeView) -> str:
        """Gives how the program ended."""
        admission = self.admission
        turn = Turn(
            installed=INSTALLED,
            folder=f"{self.sandbox.scratch}/taskbay-{secrets.token_hex(6)}",
            prompt=printable(view.prompt),
            system_prompt=_system_prompt(view),
            model=self.model,
            gateway_url=admission.model_variables(self.port)["ANTHROPIC_BASE_URL"],
            mcp_url=admission.mcp_url(self.port) if view.systems else None,
            token=admission.token,
        )
        try:
            async with self._keeping_log(f"{turn.folder}/{LOG}"):
                return await self._start(turn)
        except _AGENTS_DOING as error:
            return str(error)
        finally:
            # Until its model takes a request, nothing is the agent's doing. From then on, all is.
            if self._gateway.has_reached_model:
                self.attempt.outage = None

    async def _start(self, turn: Turn) -> str:
        launch, folder = self.harness.launch(turn), shlex.quote(turn.folder)
        for name, text in {**launch.files, "prompt.txt": turn.prompt}.items():
            await self.sandbox.write(f"{turn.folder}/{name}", text.encode())
        script = launch.script
        if self.skills and self.harness.skills_folder:
            # A copy, since programs write there, and the task's folder may be in the workspace.
            own = shlex.quote(f"{turn.folder}/{self.harness.skills_folder}")
            script = f"mkdir -p {own} && cp -RL {shlex.quote(self.skills)}/. {own}\n{script}"
        # From a file, or the agent's `pkill -f` could match this shell by any word of the script.
        command = f"exec <{folder}/prompt.txt >{folder}/{LOG} 2>&1; . {folder}/start"
        await self.sandbox.write(f"{turn.folder}/start", f"{script}\n".encode())
        result = await self.sandbox.run(command, timeout=math.inf, env=launch.variables)
        if result.timed_out:
            return "the step's time ran out"
        return "it was killed" if result.exit_code is None else f"it exited with status {result.exit_code}"

    @asynccontextmanager
    async def _keeping_log(self, path: str) -> AsyncIterator[None]:
        """It is a file in the sandbox, since a command that is cancelled gives no output."""
        try:
            yield
        finally:
            token = self.admission.token.encode()
            with anyio.move_on_after(_LOG_SECONDS, shield=True), suppress(*_AGENTS_DOING, InfraError):
                size = (await self.sandbox.read(path, limit=0)).file_size
                offset = max(0, size - _LOG_BYTES)
                tail = (await self.sandbox.read(path, offset=offset, limit=_LOG_BYTES)).data
                # The cut may have left the end of a token.
                self._log += tail.replace(token, b"[hidden]")[len(token) if offset else 0 :]
                del self._log[:-_LOG_BYTES]
                await self.attempt.bay.annotate_episode(self.admission.episode, {}, {LOG: bytes(self._log)})

    async def _final_message(self, earlier_turns: int) -> str | None:
        """The last that its model said in this step, as the gateway heard it."""
        await self._gateway.stop_calls(GRACE_SECONDS)
        recorded = await run_sync(read_calls, self.attempt.recording.files()[TRANSCRIPT])
        replies = [call.reply for call in recorded.calls if call.reply is not None][earlier_turns:]
        texts = [text for reply in replies if isinstance(text := reply.get("content"), str) and text.strip()]
        return texts[-1][-MAX_TEXT_CHARACTERS:] if texts else None


def _system_prompt(view: EpisodeView) -> str | None:
    """A task's own may have been written for an agent that has taskbay's tools."""
    text = view.system_prompt and printable(view.system_prompt)
    return f"{text}\n\n{_NO_SUBMIT}" if text and "call submit" in text else text
