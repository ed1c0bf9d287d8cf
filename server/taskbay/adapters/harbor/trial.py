"""A task as it will be run here: its sandboxes, and how each step is set up and verified."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import anyio

from taskbay.adapters.harbor.artifacts import Collected, restore
from taskbay.adapters.harbor.blueprint import Blueprint, BlueprintReader
from taskbay.adapters.harbor.config import MAIN, Phase
from taskbay.adapters.harbor.folder import Step, TaskFolder
from taskbay.adapters.harbor.launch import (
    RunningEnvironment,
    SetupError,
    copy_in,
    launch,
    require,
    wait_until_healthy,
)
from taskbay.adapters.harbor.options import HarborOptions
from taskbay.adapters.harbor.packing import pack_scripts, select
from taskbay.adapters.harbor.user_view import UserView
from taskbay.grading.faults import GradingError, Run
from taskbay.grading.reward_script.shell import CLEAR, ROOT, run_as_root
from taskbay.grading.reward_script.text import as_unix
from taskbay.grading.reward_script.verifier import LOGS, Verifier
from taskbay.model import InfraError, InputError
from taskbay.sandboxes.base import NodeLostError, SandboxBrokenError, SandboxFileError, SandboxSpec
from taskbay.sandboxes.lease import Lease

log = logging.getLogger(__name__)
_SETUP_SECONDS = 1800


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
        return {step.name: select(self.folder, self.folder.tests(step), "test.sh") for step in uploaded}

    @cached_property
    def blueprint(self) -> Blueprint:
        shared = [step.verifier for step in self.steps if not step.separate]
        phases: list[Phase] = [*(step.agent for step in self.steps), *shared]
        return BlueprintReader(self.folder, self.folder.environment, self.options).read(self._image, phases)

    def specs(self) -> list[SandboxSpec]:
        """Of every sandbox that the task needs. Raises as `BlueprintReader` does."""
        separate = [self._verifier_blueprint(step) for step in self.steps if step.separate]
        return [blueprint.spec for blueprint in (self.blueprint, *separate)]

    def check(self) -> None:
        """Raises now whatever in the task's files or settings would otherwise fail halfway through."""
        self.folder.check_files()
        if (self.folder.root / "trajectory.json").exists():
            raise InputError(
                "it starts from an earlier conversation (trajectory.json), which MCP cannot load"
            )
        services = {MAIN, *(service.name for service in self.specs()[0].services)}
        _ = self.test_files
        for step in self.steps:
            if solution := self.folder.solution(step):
                select(self.folder, [solution], "solve.sh")
            if step.name and (step.folder / "workdir").exists():
                self.folder.require_public(step.folder / "workdir")
            for unknown in set(step.services) - services:
                raise InputError(f"task.toml names the service {unknown!r}, which the compose file lacks")
            self.options.resolve(step.verifier.env)
        for server in self.folder.config.environment.mcp_servers:
            self.options.resolve_headers(server.headers)

    async def enter(self, environment: RunningEnvironment, index: int) -> None:
        """Sets a step up. Raises `SetupError`."""
        step, sandbox = self.steps[index], environment.sandbox
        view = UserView(sandbox, step.agent.user)
        if index and self.blueprint.spec.switches_network:
            await sandbox.set_network(self.blueprint.spec.network)
        try:
            if index and not self.steps[index - 1].separate:
                require(await run_as_root(sandbox, CLEAR, LOGS, "/tests"), "removing the tests")
                if environment.own_tests:
                    await sandbox.upload(environment.own_tests, "/tests", user=ROOT)
            if step.name and (workdir := step.folder / "workdir").is_dir():
                await copy_in(sandbox, workdir, ".")
                if (workdir / "setup.sh").is_file():
                    script = await sandbox.read("setup.sh", user=ROOT)
                    await sandbox.write("setup.sh", as_unix(script.data), user=ROOT)
                    require(await view.run("bash ./setup.sh", timeout=_SETUP_SECONDS), "the step's setup.sh")
        except SandboxFileError as error:
            raise SetupError(f"the step's files cannot be put in place: {error}") from error
        if step.healthcheck:
            await wait_until_healthy(view, step.healthcheck)
        if self.blueprint.spec.switches_network:
            await sandbox.set_network(self.blueprint.network(step.agent))

    async def verify_shared(self, environment: RunningEnvironment, step: Step) -> Run:
        if self.options.stop_processes and step is self.steps[-1]:
            await environment.sandbox.kill_processes()
        return await self._verify(environment, step, self.blueprint)

    async def verify_separately(
        self, step: Step, artifacts: Sequence[Collected], files: Mapping[str, bytes], lease: Lease
    ) -> Run:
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
            await restore(environment.sandbox, artifacts, files)
            return await self._verify(environment, step, blueprint)
        except (SandboxFileError, SandboxBrokenError) as error:
            raise GradingError("the artifacts left the verifier's sandbox unusable") from error

    def _verifier_blueprint(self, step: Step) -> Blueprint:
        assert step.separate is not None
        image = None if step.tests_are_in_image else self._image
        return BlueprintReader(self.folder, step.separate, self.options).read(image, [step.verifier])

    async def _verify(self, environment: RunningEnvironment, step: Step, blueprint: Blueprint) -> Run:
        tests = [environment.own_tests] if environment.own_tests else []
        if not step.tests_are_in_image:
            tests.append(await anyio.to_thread.run_sync(pack_scripts, self.test_files[step.name], "test.sh"))
        network = blueprint.network(step.verifier)
        if blueprint.spec.switches_network:
            await environment.sandbox.set_network(network)
        return await Verifier(
            environment.sandbox,
            tests,
            timeout=step.verifier.timeout_sec * self.options.timeout_multiplier,
            has_network=network != "none",
            is_shared=not step.separate,
            user=step.verifier.user,
            env=self.options.resolve(step.verifier.env),
            own_processes=environment.own_processes,
            reward_key=self.options.reward_key,
        ).verify()
