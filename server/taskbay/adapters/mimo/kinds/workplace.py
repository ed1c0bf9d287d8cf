"""Workplace: office work with documents and simulated business systems, graded by a weighted rubric.

An episode has the agent's sandbox, and a second one that holds its own copy of the systems.

Unlike in Xiaomi's harness, tools see the workspace as it was at the start, their results are cut sooner, and
of `manifest.json` only `cwd` and the systems' names count. An export is graded by the task's own `verify.py`,
so its judge gets Xiaomi's instructions and is asked about no blank.
"""

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import anyio
from anyio.streams.buffered import BufferedByteStream

from taskbay.adapters.base import Session
from taskbay.adapters.drafts import cached_copy
from taskbay.adapters.export import harbor_environment, write_harbor_task
from taskbay.adapters.mimo import briefs
from taskbay.adapters.mimo.kinds.base import (
    END_AGENT,
    Instance,
    Kind,
    SandboxSession,
    download_work,
    tool_prompt,
)
from taskbay.adapters.mimo.release import Record
from taskbay.adapters.mimo.workplace.folder import ANSWER, WORKDIR, TaskFolder, archive, grading_text, scripts
from taskbay.adapters.mimo.workplace.grading import DATABASES, WORKSPACE, Grading, WorkplaceKey
from taskbay.adapters.rows import is_folder
from taskbay.grading.outcomes import report
from taskbay.model import (
    InfraError,
    InputError,
    JsonObject,
    Limits,
    Outcome,
    Submission,
    System,
    Task,
    ToolError,
)
from taskbay.sandboxes.base import Provider, Sandbox, SandboxSpec
from taskbay.sandboxes.lease import Lease

TIERS = tuple("12345")
_ID = re.compile(r"s3k_\d+_(.+)_([a-z]{2})_t(\d)_rl_\d+")
_FINAL_REPLY = "When you are done, call submit with your final reply as `answer`."
_FIRST_PORT = 39101
_DOCKERFILE = """\
FROM {image}
USER root
COPY work /work
RUN (id agent || useradd -m agent) && mkdir -p /work/workspace /work/system /work/tools \\
 && chown root /work && chmod 755 /work && chmod 700 /work/system /work/tools \\
 && chown -R agent /work/workspace
"""
_TEST = f"#!/bin/sh\n{END_AGENT}\nchmod 700 /tests && cd /work && exec python3 -m inside.verifier\n"
_JUDGE_ENV = {
    "GA_JUDGE_API": "chat",
    "GA_JUDGE_MODEL": "${TASKBAY_JUDGE_MODEL}",
    "GA_JUDGE_URL": "${TASKBAY_JUDGE_BASE_URL}",
    "GA_JUDGE_KEY": "${TASKBAY_JUDGE_API_KEY:-none}",
}
CALL_SECONDS = 40
_START_SECONDS = 120
_MAX_LINE_BYTES = 2**22
_STREAM_ERRORS = (anyio.IncompleteRead, anyio.DelimiterNotFound, anyio.BrokenResourceError, ValueError)


class Workplace(Kind[WorkplaceKey]):
    name = "workplace"
    reward_design = "the weighted share of a rubric's checks, some run as code and some judged by a model."
    typical_cost = {"input_tokens": 1_200_000, "output_tokens": 20_000, "minutes": 15}

    def describe(self, record: Record) -> Task:
        row = Instance.model_validate(record.fields)
        facets: dict[str, tuple[str, ...]] = {}
        if parts := _ID.fullmatch(row.instance_id):
            industry, language, tier = parts.groups()
            language = briefs.LANGUAGE_CODES.get(language, language)
            facets = {"language": (language,), "industry": (industry.replace("_", " "),), "tier": (tier,)}
        return self._sandbox_task(
            record,
            row,
            facets=facets,
            setup=self._setup(WORKDIR),
            withheld=("expected answers", "check code"),
            limits=Limits(max_steps=500, timeout_minutes=60, auto_submit=True),
        )

    def complete(self, task: Task) -> Task:
        folder = self._folder(task)
        try:
            if not is_folder(folder.path):
                raise InputError(f"its folder {folder.path} is missing: download it, or use an hf:// source")
            workdir, systems = folder.workdir(), folder.systems()
            update = {
                "prompt": tool_prompt(workdir, folder.instruction()),
                "system_prompt": _FINAL_REPLY,
                "setup": task.setup | {"workdir": workdir},
                "systems": systems,
                "tools": (*task.tools, "call_system") if systems else task.tools,
                "locator": task.locator | {"needs_judge": folder.rubric().needs_judge},
            }
        except InputError as error:
            update = {"unrunnable": str(error)}
        return task.model_copy(update=update)

    def key(self, task: Task) -> WorkplaceKey:
        folder = self._folder(task)
        hashes = folder.file_hashes()
        return WorkplaceKey(rubric=folder.secret_rubric(hashes), helpers=folder.helpers(), file_hashes=hashes)

    def grading(self, task: Task) -> str:
        return grading_text(self._folder(task).rubric())

    async def obstacle(self, task: Task, provider: Provider) -> str | None:
        judge = self._judge.obstacle() if task.locator.get("needs_judge") else None
        return judge or await super().obstacle(task, provider)

    async def prepare(self, task: Task, key: WorkplaceKey, lease: Lease) -> Session:
        folder = await anyio.to_thread.run_sync(self._folder, task)
        files = await anyio.to_thread.run_sync(folder.files, "workspace", "tools", "system")
        sandboxes = {}

        async def start(role: str, spec: SandboxSpec, files: Mapping[str, Path]) -> None:
            sandboxes[role] = await lease.start(spec, is_private=role != "agent")
            await sandboxes[role].upload(await anyio.to_thread.run_sync(archive, files), ".")

        async with anyio.create_task_group() as group:
            group.start_soon(start, "agent", self.spec(task), _documents(files))
            group.start_soon(start, "systems", self._private_spec(task), files | scripts("schemas", "system"))
        session = WorkplaceSession(sandboxes["agent"], sandboxes["systems"], [s.name for s in task.systems])
        await session.start_systems()
        return session

    async def grade(self, task: Task, key: WorkplaceKey, submission: Submission, lease: Lease) -> Outcome:
        sandbox = await lease.start(self._private_spec(task))
        return report(await Grading(key, self._judge, sandbox).grade(submission))

    def workspace(self, task: Task) -> Path:
        """A copy, where the hub client's cache has left links that lookup would not follow."""
        folder = self._folder(task)
        files = _documents(folder.files("workspace"))
        if not any(path.is_symlink() for path in files.values()):
            return folder.path / "workspace"
        return cached_copy(files, self.release.source.cache)

    def databases(self, task: Task) -> dict[str, Path]:
        return self._folder(task).databases()

    def export(self, task: Task, key: WorkplaceKey, folder: Path) -> None:
        """In the shape of the release's published twins."""
        source, environment = self._folder(task), harbor_environment(self.spec(task))
        if not (source.path / "verify.py").is_file():
            raise InputError(f"cannot export {task.ref}: its grader {source.path / 'verify.py'} is missing")
        if environment["workdir"] != WORKDIR:
            raise InputError(f"cannot export {task.ref}: its manifest's cwd is not {WORKDIR}")
        ports = {system.name: port for port, system in enumerate(task.systems, _FIRST_PORT)}
        starts = [f"python3 -m inside.system {shlex.quote(name)} {port}" for name, port in ports.items()]
        start = " && ".join(["cd /work", *starts, "touch /work/serving"])
        servers = [
            {"name": name, "transport": "streamable-http", "url": f"http://127.0.0.1:{port}/mcp"}
            for name, port in ports.items()
        ]
        healthcheck = {"command": f"test -e /work/serving || {{ {start}; }}", "timeout_sec": 300}
        judged = {"env": _JUDGE_ENV, "network_mode": "public"} if source.rubric().needs_judge else {}
        files = source.files("workspace", "tools", "system")
        files |= scripts("schemas", "system", "verifier")
        grader = [source.path / name for name in ("verify.py", "verifier_meta.json", "_helpers.py")]
        write_harbor_task(
            folder,
            task,
            instruction=f"{task.prompt}\n\nWrite your final reply to {WORKDIR}/{ANSWER}.",
            config={
                "environment": {**environment, "healthcheck": healthcheck, "mcp_servers": servers},
                "agent": {"user": "agent"},
                "verifier": {"user": "root", "timeout_sec": 1200, **judged},
            },
            environment={
                "Dockerfile": _DOCKERFILE.format(image=task.image),
                **{f"work/{name}": path for name, path in files.items()},
            },
            tests={
                "test.sh": _TEST,
                **{f"verifier/{path.name}": path for path in grader if path.is_file()},
            },
        )

    def _folder(self, task: Task) -> TaskFolder:
        return TaskFolder(self.release.task_folder(task.id))

    def _private_spec(self, task: Task) -> SandboxSpec:
        """For the task's own code, which finds `workspace`, `tools` and `system` side by side."""
        return self.spec(task).model_copy(update={"workdir": "/work", "network": "none"})


def _documents(files: Mapping[str, Path]) -> dict[str, Path]:
    """Those in the workspace, by their path from there."""
    return {name.removeprefix("workspace/"): files[name] for name in files if name.startswith("workspace/")}


class _Host:
    """The process of one system. If a call hangs or kills it, the next call gets a new one."""

    def __init__(self, sandbox: Sandbox, name: str) -> None:
        self._sandbox = sandbox
        self._name = name
        self._stream: BufferedByteStream | None = None
        self._turn = anyio.Lock()

    async def start(self) -> None:
        stream = await self._sandbox.spawn(f"python3 -m inside.system {shlex.quote(self._name)}")
        self._stream = BufferedByteStream(stream)
        try:
            with anyio.fail_after(_START_SECONDS):
                greeting = await self._receive()
        except (TimeoutError, *_STREAM_ERRORS):
            greeting = {"fault": "its sandbox needs python3, version 3.10 or later"}
        if "fault" in greeting:
            raise InfraError(f"the system {self._name} did not start: {greeting['fault']}")
        self.system = System(name=self._name, tools=greeting["tools"])

    async def call(self, tool: str, arguments: JsonObject) -> str:
        request = json.dumps({"tool": tool, "arguments": arguments})
        async with self._turn:
            reply = None
            try:
                with anyio.fail_after(CALL_SECONDS):
                    if self._stream is None:
                        await self.start()
                    assert self._stream
                    await self._stream.send(f"{request}\n".encode())
                    reply = await self._receive()
            except TimeoutError:
                raise ToolError(f"{tool} took over {CALL_SECONDS} s and was stopped") from None
            except _STREAM_ERRORS:
                raise ToolError(f"{tool} crashed its system, which will be started again") from None
            finally:
                if reply is None:
                    await self.stop()
        if reply["failed"]:
            raise ToolError(reply["text"])
        return str(reply["text"])

    async def stop(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            with anyio.CancelScope(shield=True):
                await stream.aclose()

    async def _receive(self) -> dict[str, Any]:
        assert self._stream
        return dict(json.loads(await self._stream.receive_until(b"\n", _MAX_LINE_BYTES)))


class WorkplaceSession(SandboxSession):
    def __init__(self, sandbox: Sandbox, sidecar: Sandbox, names: list[str]) -> None:
        super().__init__(sandbox)
        self._sidecar = sidecar
        self._hosts = {name: _Host(sidecar, name) for name in names}

    async def start_systems(self) -> None:
        try:
            async with anyio.create_task_group() as group:
                for host in self._hosts.values():
                    group.start_soon(host.start)
        except BaseException:
            await self.close()
            raise
        self.systems = tuple(host.system for host in self._hosts.values())

    async def call_system(self, system: str, tool: str, arguments: JsonObject) -> str:
        return await self._hosts[system].call(tool, arguments)

    async def collect(self, answer: str | None) -> Submission:
        await self.close()
        await self.sandbox.kill_processes()
        workspace = await download_work(self.sandbox, ".")
        databases = await download_work(self._sidecar, "system")
        return Submission(answer, {WORKSPACE: workspace, DATABASES: databases})

    async def fork(self, lease: Lease) -> Self:
        """The systems keep their state in databases, so they start again over the copies of those."""
        fork = type(self)(lease.copy_of(self.sandbox), lease.copy_of(self._sidecar), list(self._hosts))
        await fork.start_systems()
        return fork

    async def close(self) -> None:
        for host in self._hosts.values():
            await host.stop()
