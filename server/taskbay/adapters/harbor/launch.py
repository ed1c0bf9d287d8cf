"""Brings a blueprint's sandbox to the state in which a task expects it."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import anyio

from taskbay.adapters.harbor.blueprint import Blueprint
from taskbay.adapters.harbor.config import Healthcheck
from taskbay.grading.faults import GradingError
from taskbay.grading.reward_script.shell import (
    LIST_ORPHANS,
    ROOT,
    SCRIPT_SECONDS,
    reported,
    run_as_root,
    with_arguments,
)
from taskbay.model import InfraError
from taskbay.sandboxes.archives import pack, pack_folder
from taskbay.sandboxes.base import Result, Sandbox, SandboxBrokenError, SandboxFileError
from taskbay.sandboxes.lease import Lease

_PREPARE = Path(__file__).with_name("prepare.sh").read_text() + LIST_ORPHANS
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


async def launch(blueprint: Blueprint, lease: Lease, *, save_tests: bool) -> RunningEnvironment:
    try:
        return await _set_up(await lease.start(blueprint.spec), blueprint, save_tests)
    except (SandboxBrokenError, SandboxFileError, GradingError) as error:  # No agent has been here: no 0.
        raise SetupError(f"the task's sandbox cannot be set up: {error}") from error


async def _set_up(sandbox: Sandbox, blueprint: Blueprint, save_tests: bool) -> RunningEnvironment:
    survey = await run_as_root(sandbox, _PREPARE)
    require(survey, "making /logs")
    for source, target in blueprint.uploads:
        await copy_in(sandbox, source, target)
    entrypoint = sandbox.entrypoint if blueprint.entrypoint is None else blueprint.entrypoint
    if entrypoint or blueprint.command:
        await _start_program(sandbox, entrypoint, blueprint.command)
    for healthcheck in blueprint.healthchecks:
        await wait_until_healthy(sandbox, healthcheck)
    has_tests = save_tests and "has-tests" in survey.text.split()
    own_tests = await sandbox.download("/tests", user=ROOT) if has_tests else None
    return RunningEnvironment(sandbox, reported(survey, "orphan"), own_tests)


def require(result: Result, what: str) -> None:
    if not result.ok:
        how = "timed out" if result.timed_out else f"failed with exit code {result.exit_code}"
        raise SetupError("\n".join([f"{what} {how}", *result.text[-2000:].splitlines()[-10:]]))


async def copy_in(sandbox: Sandbox, source: Path, target: str) -> None:
    """Byte for byte, and links stay links, so that they bring nothing along."""
    if source.is_dir():
        await sandbox.upload(await anyio.to_thread.run_sync(pack_folder, source), target, user=ROOT)
        return
    folder, name = posixpath.split(target)
    executable = [name] if source.stat().st_mode & 0o100 else []
    archive = pack({name: await anyio.Path(source).read_bytes()}, executable)
    await sandbox.upload(archive, folder, user=ROOT)


async def wait_until_healthy(sandbox: Sandbox, check: Healthcheck) -> None:
    grace_ends = anyio.current_time() + check.start_period_sec
    failures = 0
    while True:
        in_grace = anyio.current_time() < grace_ends
        result = await sandbox.run(check.command, timeout=check.timeout_sec)
        if not in_grace:
            failures += 1
        if result.ok or (not in_grace and failures >= check.retries):
            return require(result, "the task's healthcheck")
        await anyio.sleep(check.start_interval_sec if in_grace else check.interval_sec)


async def _start_program(sandbox: Sandbox, entrypoint: Sequence[str], command: Sequence[str]) -> None:
    patience = 0 if command else _ENTRYPOINT_SECONDS
    program = (*entrypoint, *(command or ("sh", "-c", f": >{_READY_FILE}; exec sleep infinity")))
    script = with_arguments(_ENTRYPOINT, [_READY_FILE, str(patience), *program])
    require(await sandbox.run(script, timeout=SCRIPT_SECONDS), "the image's entrypoint")
