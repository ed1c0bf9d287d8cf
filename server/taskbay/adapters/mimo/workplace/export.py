"""A workplace task as a Harbor folder, in the shape of the release's published twins."""

import shlex
from pathlib import Path
from typing import Any

from taskbay.adapters.export import write_harbor_task
from taskbay.adapters.mimo.kinds.base import END_AGENT
from taskbay.adapters.mimo.workplace.folder import ANSWER, WORKDIR, TaskFolder, scripts
from taskbay.model import InputError, Task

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


def export(task: Task, source: TaskFolder, environment: dict[str, Any], folder: Path) -> None:
    if not (source.path / "verify.py").is_file():
        raise InputError(f"cannot export {task.ref}: its grader {source.path / 'verify.py'} is missing")
    if environment["workdir"] != WORKDIR:
        raise InputError(f"cannot export {task.ref}: its manifest's cwd is not {WORKDIR}")
    ports = {system.name: port for port, system in enumerate(task.systems, _FIRST_PORT)}
    starts = [f"python3 -m inside.system_http {shlex.quote(name)} {port}" for name, port in ports.items()]
    start = " && ".join(["cd /work", *starts, "touch /work/serving"])
    servers = [
        {"name": name, "transport": "streamable-http", "url": f"http://127.0.0.1:{port}/mcp"}
        for name, port in ports.items()
    ]
    healthcheck = {"command": f"test -e /work/serving || {{ {start}; }}", "timeout_sec": 300}
    judged = {"env": _JUDGE_ENV, "network_mode": "public"} if source.rubric().needs_judge else {}
    files = source.files("workspace", "tools", "system")
    files |= scripts("schemas", "system", "system_http", "verifier")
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
