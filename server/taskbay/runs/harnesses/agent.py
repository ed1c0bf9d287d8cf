"""A harness as the agent of a run: the real program, in each task's own sandbox."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import anyio

from taskbay.bay import Bay
from taskbay.catalog.views import TaskView
from taskbay.llm.recording import Recording
from taskbay.model import InfraError
from taskbay.runs.harnesses.base import Harness
from taskbay.runs.harnesses.packages import PackageCache
from taskbay.runs.harnesses.platforms import PROBE, Platform
from taskbay.runs.harnesses.play import INSTALLED, Play
from taskbay.runs.rollouts.admission import AgentServer
from taskbay.runs.rollouts.run import Agent, Attempt
from taskbay.sandboxes.base import Mount
from taskbay.sandboxes.door.forwarding import forward
from taskbay.sandboxes.lease import Extras


class HarnessAgent(Agent):
    def __init__(self, harness: Harness, server: AgentServer, home: Path) -> None:
        assert server.gateways
        client = server.gateways.client
        self.name = f"{harness}+{client.model.rpartition('/')[2]}"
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
        if task.why_not:
            raise InfraError(task.why_not)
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
        attempt.outage = f"{self._harness.name} never reached its model"
        sandbox = attempt.bay.episode_sandbox(episode)
        skills = (await attempt.bay.get_task(attempt.view.task)).setup.get("skills_dir")
        async with (
            self._server.admit(self, attempt) as admission,
            forward(sandbox, self._server.port) as port,
        ):
            play = Play(
                self._harness, self._model, attempt, admission, sandbox, port, str(skills) if skills else None
            )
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
