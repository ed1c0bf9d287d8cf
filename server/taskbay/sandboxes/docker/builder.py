"""Builds with BuildKit through the `docker` command, or else with the engine's classic builder."""

import os
import re
import shutil
import subprocess
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import anyio

from taskbay.model import InfraError, as_text
from taskbay.sandboxes.base import Build, Progress
from taskbay.sandboxes.docker.dockerfile import Dockerfile
from taskbay.sandboxes.docker.engine import Engine

if TYPE_CHECKING:
    from docker import APIClient

INSTALL = (
    "install the docker command with its buildx plug-in "
    "(`apt install docker-buildx`, or `docker-buildx-plugin` from Docker's own packages)"
)
# Without the second, buildx would run git in the task's folder.
SETTINGS = {"DOCKER_BUILDKIT": "1", "BUILDX_GIT_INFO": "0", "BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}
LOG_LINES, LINE_LENGTH = 30, 500
SEARCH_AGAIN_SECONDS = 30
STOP_SECONDS = 10
_STEP = re.compile(r"#\d+ \[.*?(\d+/\d+)\]|(?:Step|STEP) (\d+/\d+)")


class BuildLog:
    """Keeps the last lines of a build, and reports its steps."""

    def __init__(self, build: Build, report: Progress) -> None:
        self._build = build
        self._report = report
        self._lines: deque[str] = deque(maxlen=LOG_LINES)

    def add(self, text: str) -> None:
        for line in filter(str.strip, text.splitlines()):
            self._lines.append(line[:LINE_LENGTH])
            if step := _STEP.match(line):
                self._report(f"Building the image: step {step[1] or step[2]}")

    def failure(self, how: str) -> InfraError:
        path = self._build.context / self._build.dockerfile
        return InfraError("\n".join([f"the build of {path} {how}", *self._lines]))

    def overdue(self) -> InfraError:
        return self.failure(f"took over {self._build.timeout_seconds:g} seconds")


class Builder:
    def __init__(self, engine: Engine, labels: dict[str, str]) -> None:
        self._engine = engine
        self._labels = labels
        self._client: str | None = None
        self._search_after = 0.0
        self._searching = anyio.Lock()

    async def obstacle(self, dockerfile: Dockerfile) -> str | None:
        if not (need := dockerfile.need()):
            return None
        needs = f"{dockerfile.path} uses {need.feature}, which needs BuildKit"
        version = (await self._engine.info())["ServerVersion"]
        major = version.partition(".")[0]
        if major.isdecimal() and int(major) < need.since:
            return f"{needs} of Docker {need.since} or later: upgrade this engine ({version}), and {INSTALL}"
        return None if await self._find_client() else f"{needs}: {INSTALL}"

    async def build(self, build: Build, platform: str | None, tag: str, report: Progress) -> None:
        if obstacle := await self.obstacle(Dockerfile(build)):
            raise InfraError(obstacle)
        log = BuildLog(build, report)
        if client := await self._find_client():
            await run_builder([client, "build", *await self._options(build, platform, tag)], build, log)
        else:
            await self._engine.call_slow(lambda api: self._build_classic(api, build, platform, tag, log))

    async def _find_client(self) -> str | None:
        async with self._searching:
            if not self._client and anyio.current_time() >= self._search_after:
                self._client = await buildkit_client()
                self._search_after = anyio.current_time() + SEARCH_AGAIN_SECONDS
        return self._client

    async def _options(self, build: Build, platform: str | None, tag: str) -> list[str]:
        context = build.context.absolute()
        options = ["--progress=plain", f"--tag={tag}", f"--file={context / build.dockerfile}"]
        options += [f"--label={name}={value}" for name, value in self._labels.items()]
        options += [f"--build-arg={name}={value}" for name, value in build.args.items()]
        if build.target:
            options.append(f"--target={build.target}")
        if platform:
            options.append(f"--platform={platform}")
        # On an engine with no bridge, containers just have no network, but BuildKit's steps would not start.
        has_bridge = await self._engine.find(lambda api: api.inspect_network("bridge"))
        if build.network == "none" or not has_bridge:
            options.append("--network=none")
        return [*options, str(context)]

    def _build_classic(
        self, api: "APIClient", build: Build, platform: str | None, tag: str, log: BuildLog
    ) -> None:
        from docker.errors import APIError
        from urllib3.exceptions import ReadTimeoutError

        deadline = time.monotonic() + build.timeout_seconds
        options: dict[str, Any] = {
            "dockerfile": build.dockerfile,
            "buildargs": dict(build.args),
            "target": build.target,
            "platform": platform,
            "labels": self._labels,
            "network_mode": "none" if build.network == "none" else None,
            "timeout": build.timeout_seconds,
        }
        try:
            for event in api.build(str(build.context), tag, rm=True, forcerm=True, decode=True, **options):
                if "error" in event:
                    raise log.failure(f"failed: {event['error']}")
                if time.monotonic() > deadline:
                    raise log.overdue()
                log.add(event.get("stream", ""))
        except APIError as error:
            raise log.failure(f"failed: {error.explanation}") from error
        except ReadTimeoutError as error:
            raise log.overdue() from error


async def buildkit_client() -> str | None:
    """The first `docker` on the PATH that can use BuildKit: from version 23, only one that has buildx."""
    programs = [shutil.which("docker", path=folder) for folder in os.get_exec_path()]
    for program in dict.fromkeys(filter(None, programs)):
        with suppress(OSError):
            told = await anyio.run_process(
                [program, "build", "--help"], stdin=subprocess.DEVNULL, env=os.environ | SETTINGS, check=False
            )
            if b"--progress" in told.stdout:
                return program
    return None


async def run_builder(command: list[str], build: Build, log: BuildLog) -> None:
    try:
        process = await anyio.open_process(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, env=os.environ | SETTINGS
        )
    except (OSError, ValueError) as error:
        raise log.failure(f"did not start: {error}") from error
    assert process.stdout
    try:
        with anyio.fail_after(build.timeout_seconds):
            async for chunk in process.stdout:
                log.add(as_text(chunk))
            await process.wait()
    except TimeoutError:
        raise log.overdue() from None
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        with anyio.move_on_after(STOP_SECONDS, shield=True):
            await process.aclose()
    if process.returncode:
        raise log.failure("failed:")
