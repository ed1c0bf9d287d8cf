"""The live side of a Harbor episode: one sandbox, its systems, and one step after another."""

import math
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import anyio

from taskbay.adapters.base import NextStep, Session
from taskbay.adapters.harbor.artifacts import ArtifactCollector
from taskbay.adapters.harbor.card import prompt
from taskbay.adapters.harbor.config import MAIN
from taskbay.adapters.harbor.launch import RunningEnvironment, SetupError
from taskbay.adapters.harbor.packing import pack_scripts, select
from taskbay.adapters.harbor.progress import OWN_TESTS, Progress
from taskbay.adapters.harbor.trial import Trial
from taskbay.adapters.harbor.user_view import UserView
from taskbay.grading.faults import Fault, Run
from taskbay.grading.machine import disk_fault
from taskbay.grading.outcomes import run_of_error
from taskbay.grading.procedure import run_with_retries
from taskbay.grading.reward_script.shell import ROOT, run_as_root
from taskbay.model import JsonObject, Submission, ToolError
from taskbay.sandboxes.base import SandboxFileError
from taskbay.sandboxes.lease import Lease

if TYPE_CHECKING:
    from taskbay.adapters.harbor.relay import Relay

_SOLUTION_SECONDS = 3600
_SOLUTION_LOG = "/logs/agent/oracle.txt"


class HarborSession(Session):
    def __init__(self, trial: Trial, environment: RunningEnvironment, lease: Lease) -> None:
        self.index = 0
        """The step that is being worked on."""
        self.sandbox = self._view = UserView(environment.sandbox, None)
        self._environment = environment
        self._trial = trial
        self._lease = lease
        self._relays: dict[str, Relay] = {}
        self._progress = Progress(own_processes=list(environment.own_processes))

    async def open(self) -> None:
        for name in {name for step in self._trial.steps for name in step.services} - {MAIN}:
            # A side service with no shell must fail now, while that cannot be taken for the agent's doing.
            await run_as_root(await self._environment.sandbox.service(name), "true")
        await self._enter(0)
        if not (servers := self._trial.folder.config.environment.mcp_servers):
            return
        from taskbay.adapters.harbor.relay import Relay  # The MCP SDK is slow to import.

        for server in servers:
            headers = self._trial.options.resolve_headers(server.headers)
            self._relays[server.name] = Relay(self._view, server, headers)
        try:
            self.systems = tuple([await relay.start() for relay in self._relays.values()])
        except BaseException:
            await self.close()
            raise

    async def call_system(self, system: str, tool: str, arguments: JsonObject) -> str:
        if system not in self._relays:
            raise ToolError(f"this task has no system {system!r}")
        self._view.require_time()
        return await self._relays[system].call(tool, arguments)

    async def run_solution(self) -> None:
        """Plays this step's reference solution, if it has one, with the agent's user and time."""
        trial, step = self._trial, self._trial.steps[self.index]
        if (folder := trial.folder.solution(step)) is None:
            return
        files = await anyio.to_thread.run_sync(select, trial.folder, [folder], "solve.sh")
        archive = await anyio.to_thread.run_sync(pack_scripts, files, "solve.sh")
        await self._view.upload(archive, "/solution", user=ROOT)
        env = {"DEBIAN_FRONTEND": "noninteractive", **trial.options.resolve(trial.folder.config.solution.env)}
        seconds = self._agent_seconds() or _SOLUTION_SECONDS
        # As in Harbor, a solution that fails or times out is graded all the same.
        with suppress(ToolError, SandboxFileError):
            await self._view.run(f"/solution/solve.sh >{_SOLUTION_LOG} 2>&1", timeout=seconds, env=env)
            output = await self._view.read(_SOLUTION_LOG, limit=2**20)
            self._progress.keep_log(step, "oracle.txt", output.data)

    async def collect(self, answer: str | None) -> Submission | NextStep:
        return await self._end_step(answer, heeds_min_reward=True)

    async def collect_untouched(self) -> Submission:
        while True:
            await self.run_solution()  # Later steps may need what an earlier one makes.
            collected = await self._end_step(None, heeds_min_reward=False)
            if isinstance(collected, Submission):
                return collected

    async def close(self) -> None:
        for relay in self._relays.values():
            await relay.close()

    def _agent_seconds(self) -> float:
        """0 if the step has no time limit."""
        return (self._trial.steps[self.index].agent.timeout_sec or 0) * self._trial.options.timeout_multiplier

    async def _enter(self, index: int) -> None:
        await self._trial.enter(self._environment, index)
        self.index, self._view.user = index, self._trial.steps[index].agent.user
        if len(self._trial.steps) > 1:
            self._view.deadline = anyio.current_time() + (self._agent_seconds() or math.inf)

    async def _end_step(self, answer: str | None, *, heeds_min_reward: bool) -> Submission | NextStep:
        steps, progress = self._trial.steps, self._progress
        step = steps[self.index]
        try:
            if step is steps[-1]:
                return await self._hand_in(answer)
            run = await self._verify_step()
            progress.record(steps, run)
            if run.failure or (heeds_min_reward and progress.misses_min_reward(step)):
                return progress.as_submission(answer)
            await self._enter(self.index + 1)
            return NextStep(prompt(self._trial.folder, steps[self.index]))
        except SetupError as error:
            run = Run(reason=f"its set-up failed: {error}", failure=Fault.NO_VERDICT)
        except Exception as error:
            run = run_of_error(error)
        progress.record(steps, await _with_disk_fault(run, self._lease))
        return progress.as_submission(answer)

    async def _collect_artifacts(self, *, is_last: bool) -> ArtifactCollector:
        artifacts = ArtifactCollector(self._trial.steps[self.index])
        await artifacts.collect(self._environment.sandbox, is_last=is_last)
        self._progress.files |= artifacts.files
        self._progress.notes += artifacts.notes
        return artifacts

    async def _hand_in(self, answer: str | None) -> Submission:
        """The last step is stored before it is graded."""
        progress = self._progress
        await self.close()
        progress.artifacts = (await self._collect_artifacts(is_last=True)).items
        progress.pending = self.index
        if self._trial.steps[self.index].separate:
            return progress.as_submission(answer)
        if self._environment.own_tests:
            progress.files[OWN_TESTS] = self._environment.own_tests
        return progress.as_submission(answer, held=(self._view.handle,))

    async def _verify_step(self) -> Run:
        trial, step, lease = self._trial, self._trial.steps[self.index], self._lease
        artifacts = await self._collect_artifacts(is_last=False)
        if not step.separate:
            return await observed(trial.verify_shared(self._environment, step), lease)

        async def verify_once() -> Run:
            verification = trial.verify_separately(step, artifacts.items, artifacts.files, lease)
            run = await observed(verification, lease)
            await lease.release(keep=[self._view.handle])
            return run

        return await run_with_retries(verify_once)


async def observed(verification: Awaitable[Run], lease: Lease) -> Run:
    """What one step's verification gives or raises. An error must not cost the earlier steps' rewards."""
    try:
        run = await verification
    except Exception as error:
        run = run_of_error(error)
    return await _with_disk_fault(run, lease)


async def _with_disk_fault(run: Run, lease: Lease) -> Run:
    """The episode looks at the disk too, but only at the end, and only if the whole task falls short."""
    if run.fault and (fault := await disk_fault(lease.sandboxes)):
        return replace(run, failure=fault, reason=run.reason or fault.value)
    return run
