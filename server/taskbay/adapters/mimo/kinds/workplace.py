"""Workplace: office work with documents and simulated business systems, graded by a weighted rubric."""

import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

import anyio

from taskbay.adapters.base import Session
from taskbay.adapters.drafts import draft_of
from taskbay.adapters.export import harbor_environment, write_harbor_task
from taskbay.adapters.mimo import briefs
from taskbay.adapters.mimo.kinds.base import END_AGENT, Instance, Kind, tool_prompt
from taskbay.adapters.mimo.release import Record, is_folder
from taskbay.adapters.mimo.workplace.folder import ANSWER, WORKDIR, TaskFolder, archive, grading_text, scripts
from taskbay.adapters.mimo.workplace.grading import Grading, WorkplaceKey
from taskbay.adapters.mimo.workplace.session import WorkplaceSession
from taskbay.grading.outcomes import report
from taskbay.model import InputError, Limits, Outcome, Submission, Task, digest
from taskbay.sandboxes.base import Provider, SandboxSpec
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
            sandboxes[role] = await lease.start(spec)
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
        origin = repr([(name, path.resolve(), path.stat().st_mtime_ns) for name, path in files.items()])
        copy = self.release.source.cache / digest(origin)
        if not copy.exists():
            with draft_of(copy) as draft:
                for name, path in files.items():
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, draft / name)
        return copy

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
            solution={},
        )

    def _folder(self, task: Task) -> TaskFolder:
        return TaskFolder(self.release.task_folder(task.id))

    def _private_spec(self, task: Task) -> SandboxSpec:
        """For the task's own code, which finds `workspace`, `tools` and `system` side by side."""
        return self.spec(task).model_copy(update={"workdir": "/work", "network": "none"})


def _documents(files: Mapping[str, Path]) -> dict[str, Path]:
    """Those in the workspace, by their path from there."""
    return {name.removeprefix("workspace/"): files[name] for name in files if name.startswith("workspace/")}
