"""A task as it will be run here: its sandboxes, and how each step is set up and verified."""

import logging
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import anyio

from taskbay.adapters.harbor.blueprint import Blueprint
from taskbay.adapters.harbor.config import MAIN, HarborOptions, Healthcheck, HostVariableError, Phase
from taskbay.adapters.harbor.folder import Step, TaskFolder, pack_scripts, select
from taskbay.adapters.harbor.progress import Progress, restore_artifacts
from taskbay.grading.faults import GradingError, Run
from taskbay.grading.reward_script import shell
from taskbay.grading.reward_script.shell import ROOT
from taskbay.grading.reward_script.verifier import LOGS, Verifier
from taskbay.model import InfraError, InputError
from taskbay.sandboxes.archives import pack, pack_folder
from taskbay.sandboxes.base import (
    NodeLostError,
    Result,
    Sandbox,
    SandboxBrokenError,
    SandboxFileError,
    SandboxSpec,
)
from taskbay.sandboxes.lease import Lease

log = logging.getLogger(__name__)
_SETUP_SECONDS = 1800
_PREPARE = Path(__file__).with_name("prepare.sh").read_text() + shell.LIST_ORPHANS
_ENTRYPOINT = Path(__file__).with_name("entrypoint.sh").read_text()
_ENTRYPOINT_SECONDS = 10
_READY_FILE = "/logs/agent/.started"


class SetupError(InfraError):
    """A script or check of the task's own failed in a working sandbox."""


@dataclass(frozen=True)
class RunningEnvironment:
    sandbox: Sandbox
    own_processes: Sequence[str]
    """Those that were there before any program of the task's."""
    own_tests: bytes | None
    """What the image has in /tests, as an archive."""


class _Supposing(HarborOptions):
    supposed: list[str]

    def host_env(self) -> dict[str, str]:
        return super().host_env() | dict.fromkeys(self.supposed, "1")


class Trial:
    def __init__(self, folder: TaskFolder, options: HarborOptions, image: str | None) -> None:
        """`image` stands in for the agent's, wherever that is used."""
        self.folder = folder
        self.steps = folder.steps
        self.options = options
        self._image = image if image != folder.config.environment.docker_image else None

    @cached_property
    def test_files(self) -> dict[str | None, dict[str, Path]]:
        """By step. Listed once, so that a file that goes missing later is an error and not a failed test."""
        uploaded = [step for step in self.steps if not step.tests_are_in_image]
        script = self.folder.test_script
        return {step.name: select(self.folder, self.folder.tests(step), script) for step in uploaded}

    @cached_property
    def blueprint(self) -> Blueprint:
        shared = [step.verifier for step in self.steps if not step.separate]
        phases: list[Phase] = [*(step.agent for step in self.steps), *shared]
        return Blueprint(self.folder, self.folder.environment, self.options, self._image, phases)

    def specs(self) -> list[SandboxSpec]:
        """Of every sandbox that the task needs. Raises as `Blueprint` does."""
        separate = [self._verifier_blueprint(step) for step in self.steps if step.separate]
        return [blueprint.spec for blueprint in (self.blueprint, *separate)]

    def check(self) -> None:
        """Raises now whatever in the task's files or settings would otherwise fail halfway through."""
        self.folder.check_files()
        if (self.folder.root / "trajectory.json").exists():
            raise InputError(
                "it starts from an earlier conversation (trajectory.json), which MCP cannot load"
            )
        self._check_host_variables()
        services = {MAIN, *(service.name for service in self.specs()[0].services)}
        _ = self.test_files
        for step in self.steps:
            if solution := self.folder.solution(step):
                select(self.folder, [solution], "solve.sh")
            if step.name and (step.folder / "workdir").exists():
                self.folder.require_public(step.folder / "workdir")
            for unknown in set(step.services) - services:
                raise InputError(f"task.toml names the service {unknown!r}, which the compose file lacks")
            if step.separate:
                self._check_room_for_artifacts(step)

    def _check_room_for_artifacts(self, step: Step) -> None:
        verifier = self._verifier_blueprint(step)
        for artifact in step.artifacts:
            if not verifier.can_write(posixpath.join(self.blueprint.spec.workdir or "/", artifact.source)):
                raise InputError(f"read_only: the verifier has no tmpfs or volume for {artifact.source}")

    def _check_host_variables(self) -> None:
        """Names all that are missing at once, by reading on as if each were there."""
        missing: list[str] = []
        trial = self
        while True:
            try:
                trial._read_host_variables()
                break
            except HostVariableError as error:
                if set(error.names) <= set(missing):  # The task itself has made it empty.
                    break
                missing += error.names
                trial = Trial(self.folder, _Supposing(**dict(self.options), supposed=missing), self._image)
            except InputError:
                if not missing:
                    raise
                break
        if missing:
            raise HostVariableError(missing, self.options.allow_env)

    def _read_host_variables(self) -> None:
        self.specs()
        for step in self.steps:
            self.options.resolve(step.verifier.env)
        for server in self.folder.config.environment.mcp_servers:
            self.options.resolve_headers(server.headers)

    async def enter(self, environment: RunningEnvironment, index: int, lease: Lease) -> None:
        """Sets a step up. Raises `SetupError` or `GradingError`."""
        step, sandbox = self.steps[index], environment.sandbox
        if index:
            await lease.enter_phase(sandbox, self.blueprint.spec, self.blueprint.network())
        try:
            if index and not self.steps[index - 1].separate:
                await shell.clear(sandbox, LOGS, "/tests")
                if environment.own_tests:
                    await shell.upload(sandbox, environment.own_tests, "/tests")
            if step.name and (workdir := step.folder / "workdir").is_dir():
                await _copy_in(sandbox, workdir, ".")
                if (workdir / "setup.sh").is_file():
                    script = await sandbox.read("setup.sh", user=ROOT)
                    await sandbox.write("setup.sh", shell.as_unix(script.data), user=ROOT)
                    setup = await sandbox.run("bash ./setup.sh", timeout=_SETUP_SECONDS, user=step.agent.user)
                    _require(setup, "the step's setup.sh")
        except SandboxFileError as error:
            raise SetupError(f"the step's files cannot be put in place: {error}") from error
        if step.healthcheck:
            await _wait_until_healthy(sandbox, step.healthcheck, step.agent.user)
        await lease.enter_phase(sandbox, self.blueprint.spec, self.blueprint.network(step.agent))

    async def verify_shared(self, environment: RunningEnvironment, step: Step, lease: Lease) -> Run:
        if self.options.stop_processes and step is self.steps[-1]:
            await environment.sandbox.kill_processes()
        return await self._verify(environment, step, self.blueprint, lease)

    async def verify_separately(self, step: Step, progress: Progress, lease: Lease) -> Run:
        blueprint = self._verifier_blueprint(step)
        try:
            environment = await launch(blueprint, lease, save_tests=not step.tests_are_in_image)
        except InfraError as error:
            builds_tests = step.tests_are_in_image and not isinstance(blueprint.spec.image, str)
            if isinstance(error, NodeLostError) or not builds_tests:
                raise
            # A build's output may quote the tests.
            log.warning("the verifier of %s did not start: %s", self.folder.root, error)
            raise InfraError("the verifier's image did not build or start: see the server's log") from error
        try:
            await restore_artifacts(environment.sandbox, progress)
            return await self._verify(environment, step, blueprint, lease)
        except (SandboxFileError, SandboxBrokenError) as error:
            raise GradingError("the artifacts left the verifier's sandbox unusable") from error

    def _verifier_blueprint(self, step: Step) -> Blueprint:
        assert step.separate is not None
        image = None if step.tests_are_in_image else self._image
        return Blueprint(self.folder, step.separate, self.options, image, [step.verifier])

    async def _verify(
        self, environment: RunningEnvironment, step: Step, blueprint: Blueprint, lease: Lease
    ) -> Run:
        tests = [environment.own_tests] if environment.own_tests else []
        if not step.tests_are_in_image:
            files = self.test_files[step.name]
            tests.append(await anyio.to_thread.run_sync(pack_scripts, files, self.folder.test_script))
        phase = blueprint.network(step.verifier, is_grading=True)
        await lease.enter_phase(environment.sandbox, blueprint.spec, phase)
        return await Verifier(
            environment.sandbox,
            tests,
            timeout=step.verifier.timeout_sec * self.options.timeout_multiplier,
            has_network=phase.network != "none",
            is_shared=not step.separate,
            user=step.verifier.user,
            env=self.options.resolve(step.verifier.env),
            own_processes=environment.own_processes,
            reward_key=self.options.reward_key,
            script_name=self.folder.test_script,
            output_parser=self.folder.output_parser,
        ).verify()


async def launch(blueprint: Blueprint, lease: Lease, *, save_tests: bool) -> RunningEnvironment:
    """Starts a sandbox, and brings it to the state in which the task expects it."""
    try:
        return await _set_up(await lease.start(blueprint.spec), blueprint, save_tests)
    except (SandboxBrokenError, SandboxFileError, GradingError) as error:  # No agent has been here: no 0.
        raise SetupError(f"the task's sandbox cannot be set up: {error}") from error


async def _set_up(sandbox: Sandbox, blueprint: Blueprint, save_tests: bool) -> RunningEnvironment:
    survey = await shell.run_as_root(sandbox, _PREPARE, *blueprint.log_folders)
    _require(survey, "making /logs")
    for source, target in blueprint.uploads:
        await _copy_in(sandbox, source, target)
    entrypoint = sandbox.entrypoint if blueprint.main.entrypoint is None else blueprint.main.entrypoint
    if entrypoint or blueprint.command:
        await _start_program(sandbox, entrypoint, blueprint.command)
    for healthcheck in blueprint.healthchecks:
        await _wait_until_healthy(sandbox, healthcheck)
    has_tests = save_tests and "has-tests" in survey.text.split()
    own_tests = await sandbox.download("/tests", user=ROOT) if has_tests else None
    return RunningEnvironment(sandbox, shell.reported(survey, "orphan"), own_tests)


def _require(result: Result, what: str) -> None:
    if not result.ok:
        how = "timed out" if result.timed_out else f"failed with exit code {result.exit_code}"
        raise SetupError("\n".join([f"{what} {how}", *result.text[-2000:].splitlines()[-10:]]))


async def _copy_in(sandbox: Sandbox, source: Path, target: str) -> None:
    """Byte for byte, and links stay links, so that they bring nothing along."""
    if source.is_dir():
        archive = await anyio.to_thread.run_sync(pack_folder, source)
    else:
        target, name = posixpath.split(target)
        executable = [name] if source.stat().st_mode & 0o100 else []
        archive = pack({name: await anyio.Path(source).read_bytes()}, executable)
    await shell.upload(sandbox, archive, target)


async def _wait_until_healthy(sandbox: Sandbox, check: Healthcheck, user: str | None = None) -> None:
    grace_ends = anyio.current_time() + check.start_period_sec
    failures = 0
    while True:
        in_grace = anyio.current_time() < grace_ends
        result = await sandbox.run(check.command, timeout=check.timeout_sec, user=user)
        if not in_grace:
            failures += 1
        if result.ok or (not in_grace and failures >= check.retries):
            return _require(result, "the task's healthcheck")
        await anyio.sleep(check.start_interval_sec if in_grace else check.interval_sec)


async def _start_program(sandbox: Sandbox, entrypoint: Sequence[str], command: Sequence[str]) -> None:
    patience = 0 if command else _ENTRYPOINT_SECONDS
    program = (*entrypoint, *(command or ("sh", "-c", f": >{_READY_FILE}; exec sleep infinity")))
    script = shell.with_arguments(_ENTRYPOINT, [_READY_FILE, str(patience), *program])
    _require(await sandbox.run(script, timeout=shell.SCRIPT_SECONDS), "the image's entrypoint")
