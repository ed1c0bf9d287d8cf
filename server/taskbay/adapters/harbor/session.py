"""The live side of a Harbor episode: one sandbox, its systems, and one step after another."""

import math
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import anyio
from anyio.abc import ByteStream

from taskbay.adapters.base import NextStep, Session
from taskbay.adapters.harbor.card import prompt
from taskbay.adapters.harbor.config import MAIN
from taskbay.adapters.harbor.folder import pack_scripts, select
from taskbay.adapters.harbor.progress import OWN_TESTS, Progress, collect_artifacts, restore_artifacts
from taskbay.adapters.harbor.trial import RunningEnvironment, SetupError, Trial
from taskbay.grading.faults import Fault, GradingError, Run
from taskbay.grading.machine import disk_fault, explained_by_disk
from taskbay.grading.outcomes import run_of_error
from taskbay.grading.procedure import run_with_retries
from taskbay.grading.reward_script.shell import LIST_ORPHANS, ROOT, reported, run_as_root, run_chore
from taskbay.model import JsonObject, Submission, TaskbayError, ToolError
from taskbay.sandboxes.base import Chunk, DiskSpace, Door, Result, Sandbox, SandboxFileError
from taskbay.sandboxes.lease import Lease

if TYPE_CHECKING:
    from taskbay.adapters.harbor.relay import Relay

_BUSY_SHARE = 0.1  # Of one processor.
_CHORE_SECONDS = 60
_SOLUTION_SECONDS = 3600
_SOLUTION_LOG = "/logs/agent/oracle.txt"
_MAX_LOG_BYTES = 2**20
_LIST_PROGRAMS = Path(__file__).with_name("programs.sh").read_text()


class HarborSession(Session):
    def __init__(self, trial: Trial, environment: RunningEnvironment, lease: Lease) -> None:
        self.index = 0
        """The step that is being worked on."""
        self.sandbox = self._view = _AgentView(environment.sandbox)
        self._environment = environment
        self._trial = trial
        self._lease = lease
        self._relays: dict[str, Relay] = {}
        self._progress = Progress(own_processes=list(environment.own_processes))
        self._has_programs = False
        """Whether the task's set-up has left a process running, or may have."""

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
            command = f"/solution/solve.sh >{_SOLUTION_LOG} 2>&1"
            result = await self._view.run(command, timeout=seconds, env=env)
            output = await self._view.read(_SOLUTION_LOG, limit=_MAX_LOG_BYTES)
            if (start := output.file_size - _MAX_LOG_BYTES) > 0:  # Its end says why it failed.
                output = await self._view.read(_SOLUTION_LOG, offset=start, limit=_MAX_LOG_BYTES)
            self._progress.keep_log(step, "oracle.txt", output.data + _ending(result).encode())

    async def collect(self, answer: str | None) -> Submission | NextStep:
        return await self._end_step(answer, heeds_min_reward=True)

    async def collect_untouched(self) -> Submission:
        while True:
            await self.run_solution()  # Later steps may need what an earlier one makes.
            collected = await self._end_step(None, heeds_min_reward=False)
            if isinstance(collected, Submission):
                return collected

    async def restore(self, submission: Submission) -> bool:
        """Only a separate verifier goes by the artifacts alone, and a side service's have no place here."""
        (step, *later), progress = self._trial.steps, Progress.of(submission)
        if later or not step.separate or set(step.services) - {MAIN} or not progress.artifacts:
            return False
        sandbox = self._environment.sandbox
        await restore_artifacts(sandbox, progress)
        owner = (await self._view.run("echo $(id -u):$(id -g)", timeout=_CHORE_SECONDS)).text.strip()
        await run_as_root(sandbox, 'chown -R "$@"', owner, *(it.path for it in progress.artifacts))
        return True

    def put_off_deadline(self, seconds: float) -> None:
        self._view.deadline += seconds

    def fork_obstacle(self) -> str | None:
        """Starting the task's programs again could undo the agent's work, and restores no memory."""
        if self._trial.blueprint.spec.services:
            return "the task has side services, and a fork gets no processes"
        if self._relays:
            return "the task has MCP servers of its own, and a fork gets no processes"
        if self._has_programs:
            return (
                "the task's entrypoint, healthcheck or set-up started a program, and a fork gets no processes"
            )
        return None

    async def fork(self, lease: Lease) -> Self:
        sandbox = lease.copy_of(self._view)
        orphans = await run_chore(sandbox, LIST_ORPHANS, failure="the fork's processes cannot be listed")
        own = reported(orphans, "orphan")
        fork = type(self)(self._trial, replace(self._environment, sandbox=sandbox, own_processes=own), lease)
        fork._progress = self._progress.model_copy(update={"own_processes": own}, deep=True)
        fork.index, fork._view.user, fork._view.deadline = self.index, self._view.user, self._view.deadline
        blueprint = self._trial.blueprint
        await lease.enter_phase(
            sandbox, blueprint.spec, blueprint.network(self._trial.steps[self.index].agent)
        )
        return fork

    async def close(self) -> None:
        for relay in self._relays.values():
            await relay.close()

    def _agent_seconds(self) -> float:
        """0 if the step has no time limit."""
        return (self._trial.steps[self.index].agent.timeout_sec or 0) * self._trial.options.timeout_multiplier

    async def _programs(self) -> set[str]:
        """The processes that live on in the sandbox. If they cannot be listed, no fork is allowed."""
        with suppress(GradingError):
            if (listing := await run_as_root(self._environment.sandbox, _LIST_PROGRAMS)).ok:
                return set(reported(listing, "program"))
        self._has_programs = True
        return set()

    def _runs_programs(self, index: int) -> bool:
        """Whether any of the task's own code runs before that step."""
        step, blueprint = self._trial.steps[index], self._trial.blueprint
        if step.healthcheck or (step.name and (step.folder / "workdir" / "setup.sh").is_file()):
            return True
        entrypoint = blueprint.main.entrypoint or self._environment.sandbox.entrypoint
        return index == 0 and bool(entrypoint or blueprint.command or blueprint.healthchecks)

    async def _enter(self, index: int) -> None:
        runs_programs = self._runs_programs(index)
        earlier = await self._programs() if runs_programs and index else set(self._environment.own_processes)
        await self._trial.enter(self._environment, index, self._lease)
        if runs_programs and await self._programs() - earlier:
            self._has_programs = True
        self.index, self._view.user = index, self._trial.steps[index].agent.user
        if len(self._trial.steps) > 1:
            self._view.deadline = anyio.current_time() + (self._agent_seconds() or math.inf)

    async def _end_step(self, answer: str | None, *, heeds_min_reward: bool) -> Submission | NextStep:
        folder, steps, progress = self._trial.folder, self._trial.steps, self._progress
        step = steps[self.index]
        try:
            if step is steps[-1]:
                return await self._hand_in(answer)
            run = await self._verify_step()
            progress.record(steps, run)
            if run.failure or (heeds_min_reward and progress.misses_min_reward(step)):
                return progress.as_submission(answer)
            await self._enter(self.index + 1)
            return NextStep(prompt(folder, folder.instruction(steps[self.index])))
        except SetupError as error:
            run = Run(reason=f"its set-up failed: {error}", failure=Fault.NO_VERDICT)
        except Exception as error:
            run = run_of_error(error)
        progress.record(steps, await _with_disk_fault(run, self._lease))
        return progress.as_submission(answer)

    async def _hand_in(self, answer: str | None) -> Submission:
        """The last step is stored before it is graded."""
        step, progress = self._trial.steps[self.index], self._progress
        await self.close()
        await collect_artifacts(self._environment.sandbox, step, progress, is_last=True)
        progress.pending = self.index
        if step.separate:
            return progress.as_submission(answer)
        if self._environment.own_tests:
            progress.files[OWN_TESTS] = self._environment.own_tests
        return progress.as_submission(answer, held=(self._view.handle,))

    async def _verify_step(self) -> Run:
        trial, step, lease = self._trial, self._trial.steps[self.index], self._lease
        await collect_artifacts(self._environment.sandbox, step, self._progress, is_last=False)
        if not step.separate:
            return await observed(trial.verify_shared(self._environment, step, lease), lease)

        async def verify_once() -> Run:
            started, cpu_before = anyio.current_time(), await self._cpu_seconds()
            run = await observed(trial.verify_separately(step, self._progress, lease), lease)
            await lease.release(keep=[self._view.handle])
            if run.failure in (Fault.STARVED, Fault.MACHINERY):
                # Either would be null, so the agent must not be able to bring it about again in the retry.
                cpu_seconds = await self._cpu_seconds() - cpu_before
                if cpu_seconds > _BUSY_SHARE * (anyio.current_time() - started):
                    await self._view.kill_processes()
                    self._progress.notes.append("busy processes slowed the verifier down, so all were ended")
            return run

        return await run_with_retries(verify_once)

    async def _cpu_seconds(self) -> float:
        """What the agent's sandbox has had so far. NaN if that is not known."""
        with suppress(TaskbayError):
            if use := await self._environment.sandbox.cpu_use():
                return use.seconds
        return math.nan


def _ending(solution: Result) -> str:
    if solution.ok:
        return ""
    how = "timed out" if solution.timed_out else f"exited with {solution.exit_code}"
    return f"\n[solve.sh {how}]\n"


async def observed(verification: Awaitable[Run], lease: Lease) -> Run:
    """What one step's verification gives or raises. An error must not cost the earlier steps' rewards."""
    try:
        run = await verification
    except Exception as error:
        run = run_of_error(error)
    return await _with_disk_fault(run, lease)


async def _with_disk_fault(run: Run, lease: Lease) -> Run:
    """The episode looks at the disk too, but only at the end, and only if the whole task falls short."""
    if run.fault is None and run.reward >= 1:
        return run
    return explained_by_disk(run, await disk_fault(lease.sandboxes))


class _AgentView(Sandbox):
    """A sandbox with one step's user and time limit. The sandbox keeps the image's user for the tests."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.handle, self.workdir, self.scratch = sandbox.handle, sandbox.workdir, sandbox.scratch
        self.user: str | None = None
        self.deadline = math.inf
        """When the step's time is over."""
        self._sandbox = sandbox

    async def run(self, command: str, *, timeout: float, user: str | None = None, **more: Any) -> Result:
        timeout = min(timeout, self.require_time())
        return await self._sandbox.run(command, timeout=timeout, user=user or self.user, **more)

    async def read(self, path: str, *, user: str | None = None, **more: Any) -> Chunk:
        return await self._sandbox.read(path, user=user or self.user, **more)

    async def write(self, path: str, data: bytes, *, user: str | None = None) -> None:
        self.require_time()
        await self._sandbox.write(path, data, user=user or self.user)

    async def rewrite(self, *arguments: Any, user: str | None = None, **more: Any) -> None:
        self.require_time()
        await self._sandbox.rewrite(*arguments, user=user or self.user, **more)

    async def upload(self, archive: bytes, folder: str, *, user: str | None = None) -> None:
        await self._sandbox.upload(archive, folder, user=user or self.user)

    async def download(self, path: str, *, user: str | None = None, **more: Any) -> bytes:
        return await self._sandbox.download(path, user=user or self.user, **more)

    async def spawn(self, command: str, *, user: str | None = None, **more: Any) -> ByteStream:
        return await self._sandbox.spawn(command, user=user or self.user, **more)

    async def connect(self, host: str, port: int) -> ByteStream:
        return await self._sandbox.connect(host, port)

    async def listen(self, port: int = 0) -> Door:
        return await self._sandbox.listen(port)

    async def kill_processes(self) -> None:
        await self._sandbox.kill_processes()

    async def disk_space(self) -> DiskSpace | None:
        return await self._sandbox.disk_space()

    async def written_bytes(self) -> int | None:
        return await self._sandbox.written_bytes()

    async def close(self) -> None:
        await self._sandbox.close()

    def require_time(self) -> float:
        """The seconds that are left, of which there must be some."""
        if (left := self.deadline - anyio.current_time()) <= 0:
            raise ToolError("the time for this step is over: call submit")
        return left
