"""A harness as the agent of a run: the real program, in each task's own sandbox."""

import math
import secrets
import shlex
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from taskbay.bay import Bay
from taskbay.catalog.views import TaskView
from taskbay.episodes.tools import MAX_TEXT_CHARACTERS
from taskbay.episodes.views import EpisodeView
from taskbay.llm.gateway.gateway import GRACE_SECONDS
from taskbay.llm.recording import TRANSCRIPT, Recording, read_calls
from taskbay.model import InfraError, ToolError, as_text, printable
from taskbay.runs.harnesses.base import Harness, Turn
from taskbay.runs.harnesses.packages import PackageCache
from taskbay.runs.harnesses.platforms import PROBE, Platform
from taskbay.runs.rollouts.admission import Admission, AgentServer
from taskbay.runs.rollouts.program import LOG
from taskbay.runs.rollouts.run import Agent, Attempt
from taskbay.sandboxes.base import Mount, Sandbox, SandboxBrokenError, SandboxFileError
from taskbay.sandboxes.door.forwarding import forward
from taskbay.sandboxes.lease import Extras

INSTALLED = "/opt/taskbay/harness"
_LOG_BYTES = 2**20
_LOG_SECONDS = 30
_AGENTS_DOING = (SandboxBrokenError, SandboxFileError, ToolError)
"""What a sandbox raises once its agent has wrecked it. Whose fault that is, grading decides."""


class HarnessAgent(Agent):
    def __init__(self, harness: Harness, server: AgentServer, home: Path) -> None:
        assert server.gateways
        client = server.gateways.client
        self.name = f"{harness.name}+{client.model}"
        self.protocol = "harness"
        self.identity = {"harness": str(harness), "model": client.model, "gateway": client.api}
        self.is_priced = client.has_price
        self._harness, self._server, self._model = harness, server, client.model
        self._cache = PackageCache(home)
        self._platforms: dict[str, Platform] = {}

    async def fetch(self, platform: Platform) -> Path | None:
        """None if it cannot run there. Raises `InfraError`."""
        packages = self._harness.packages(self._harness.version, platform)
        return await self._cache.fetch(str(self._harness), packages) if packages else None

    async def extras(self, bay: Bay, task: TaskView) -> Extras:
        name = self._harness.name
        if not task.needs_sandbox:
            raise InfraError(f"{name} runs in the task's sandbox, and this task is answered without one")
        if task.systems and not self._harness.has_mcp_client:
            raise InfraError(f"this task has MCP tools of its own, and {name} has no client for them")
        platform = await self._platform(bay, task.ref)
        try:
            folder = await self.fetch(platform)
        except InfraError as error:
            self.obstacle = str(error)
            raise
        if folder is None:
            raise InfraError(f"{name} has no build for this task's image, which is {platform}")
        return Extras(mounts=(Mount(source=folder, target=INSTALLED, key=folder.name),), has_door=True)

    async def _platform(self, bay: Bay, task: str) -> Platform:
        """A sandbox gets its mounts as it starts, so the image is asked in one of its own."""
        spec, *_ = await bay.task_specs(task)
        key = repr((spec.image, spec.platform))
        if key not in self._platforms:
            result = await bay.run_in_image(spec, PROBE)
            if not (platform := Platform.parse(result.text)):
                raise InfraError(f"the image's processor and C library cannot be told: {result.text[-200:]}")
            self._platforms[key] = platform
        return self._platforms[key]

    async def play(self, attempt: Attempt) -> str:
        episode, most = attempt.view.episode, attempt.settings.max_steps
        attempt.outage = f"{self._harness.name} never called its model"
        sandbox = attempt.bay.episode_sandbox(episode)
        skills = (await attempt.bay.get_task(attempt.view.task)).setup.get("skills_dir")
        async with (
            self._server.admit(self, attempt) as admission,
            forward(sandbox, self._server.port) as port,
        ):
            play = _Play(self._harness, self._model, attempt, admission, sandbox, port, skills)
            attempt.bay.before_hand_in(episode, play.stop)
            with _limiting_calls(attempt.recording, most or math.inf):
                await play.all_steps()
                return f"{self._harness.name} exited"
        return f"the limit of {most} steps was reached"


@contextmanager
def _limiting_calls(recording: Recording, most: float) -> Iterator[None]:
    """Ends the block at one model call too many. Those that failed do not count."""
    go_ahead, count = recording.before_call, 0

    async def before_call() -> None:
        nonlocal count
        if count - recording.notes().get("failed_calls", 0) >= most:
            scope.cancel()
            await anyio.sleep_forever()
        count += 1
        await go_ahead()

    with anyio.CancelScope() as scope:
        recording.before_call = before_call
        yield


class _Play:
    """One episode. The program starts afresh for each of the task's steps."""

    def __init__(
        self,
        harness: Harness,
        model: str,
        attempt: Attempt,
        admission: Admission,
        sandbox: Sandbox,
        port: int,
        skills: object,
    ) -> None:
        self._harness, self._model, self._attempt, self._admission = harness, model, attempt, admission
        self._sandbox, self._port, self._skills = sandbox, port, skills
        self._log = bytearray()
        self._scope = anyio.CancelScope()
        self._running = anyio.Lock()

    async def all_steps(self) -> None:
        attempt, view = self._attempt, self._attempt.view
        while view.status == "running":
            earlier_turns = attempt.recording.notes()["turns"]
            async with self._running:
                with anyio.CancelScope() as self._scope:
                    ending = await self._run(view)
            if self._scope.cancel_called:
                return
            if attempt.outage:
                last_line = as_text(self._log).strip().rpartition("\n")[2][:300]
                raise InfraError(f"{attempt.outage}: {ending}" + (f" ({last_line})" if last_line else ""))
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
        admission = self._admission
        turn = Turn(
            installed=INSTALLED,
            folder=f"{self._sandbox.scratch}/taskbay-{secrets.token_hex(6)}",
            prompt=printable(view.prompt),
            system_prompt=view.system_prompt and printable(view.system_prompt),
            model=self._model,
            gateway_url=admission.model_variables(self._port)["ANTHROPIC_BASE_URL"],
            mcp_url=admission.mcp_url(self._port) if view.systems else None,
            token=admission.token,
        )
        try:
            async with self._keeping_log(f"{turn.folder}/{LOG}"):
                return await self._start(turn)
        except _AGENTS_DOING as error:
            return str(error)
        finally:
            # Until its model is called, nothing that has happened is the agent's doing. From then on, all is.
            if admission.gateway and admission.gateway.has_reached_model:
                self._attempt.outage = None

    async def _start(self, turn: Turn) -> str:
        launch, folder = self._harness.launch(turn), shlex.quote(turn.folder)
        for name, text in {**launch.files, "prompt.txt": turn.prompt}.items():
            await self._sandbox.write(f"{turn.folder}/{name}", text.encode())
        script = launch.script
        if isinstance(self._skills, str) and self._harness.skills_folder:
            # A copy, since programs write there, and the task's folder may be in the workspace.
            own = shlex.quote(f"{turn.folder}/{self._harness.skills_folder}")
            script = f"mkdir -p {own} && cp -RL {shlex.quote(self._skills)}/. {own}\n{script}"
        # From a file, or the agent's `pkill -f` could match this shell by any word of the script.
        command = f"exec <{folder}/prompt.txt >{folder}/{LOG} 2>&1; . {folder}/start"
        await self._sandbox.write(f"{turn.folder}/start", f"{script}\n".encode())
        result = await self._sandbox.run(command, timeout=math.inf, env=launch.variables)
        if result.timed_out:
            return "the step's time ran out"
        return "it was killed" if result.exit_code is None else f"it exited with status {result.exit_code}"

    @asynccontextmanager
    async def _keeping_log(self, path: str) -> AsyncIterator[None]:
        """It is a file in the sandbox, since a command that is cancelled gives no output."""
        try:
            yield
        finally:
            token = self._admission.token.encode()
            with anyio.move_on_after(_LOG_SECONDS, shield=True), suppress(*_AGENTS_DOING, InfraError):
                size = (await self._sandbox.read(path, limit=0)).file_size
                offset = max(0, size - _LOG_BYTES)
                tail = (await self._sandbox.read(path, offset=offset, limit=_LOG_BYTES)).data
                # The cut may have left the end of a token.
                self._log += tail.replace(token, b"[hidden]")[len(token) if offset else 0 :]
                del self._log[:-_LOG_BYTES]
                await self._attempt.bay.annotate_episode(self._admission.episode, {}, {LOG: bytes(self._log)})

    async def _final_message(self, earlier_turns: int) -> str | None:
        """The last that its model said in this step, as the gateway heard it."""
        assert self._admission.gateway
        await self._admission.gateway.stop_calls(GRACE_SECONDS)
        recorded = await run_sync(read_calls, self._attempt.recording.files()[TRANSCRIPT])
        replies = [call.reply for call in recorded.calls if call.reply is not None][earlier_turns:]
        texts = [text for reply in replies if isinstance(text := reply.get("content"), str) and text.strip()]
        return texts[-1][-MAX_TEXT_CHARACTERS:] if texts else None
