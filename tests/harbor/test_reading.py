"""Lookup, which needs no engine."""

import os
from pathlib import Path

import pytest

from taskbay import demo
from taskbay.bay import Bay
from taskbay.model import InputError
from taskbay.runs.batches import export_task
from tests.harbor.tasks import dockerfile, serve, write_task

pytestmark = pytest.mark.usefixtures("no_engine")


async def look_up(root, **options):
    async with serve(root, **options) as bay:
        return await bay.get_task("task")


async def test_the_card_grading_text_and_workspace(root):
    files = {
        "instruction.md": "# BENCHMARK canary 123\n<!-- CANARY -->\n\nCount the rows.\n# canary stays\n",
        "environment/Dockerfile": dockerfile(
            "WORKDIR /app",
            "COPY --chown=1 data \\",
            "# why",
            "  input/",
            'COPY ["a b.txt", "."]',
            "COPY db /srv",
        ),
        "environment/.dockerignore": "**/*.bak\n",
        **{
            f"environment/{name}": name
            for name in ("data/rows.csv", "data/old.bak", "a b.txt", "db", "unused")
        },
    }
    write_task(
        root,
        files,
        {"skills_dir": "/skills"},
        task={"name": "org/count", "description": "Row counting", "keywords": ["csv"]},
        metadata={"difficulty": "easy", "tags": ["data"], "reference_step_limit": 64},
        agent={"timeout_sec": 90},
    )
    async with serve(root.parent) as bay:
        task = await bay.get_task("org/count")
        assert [file.path for file in (await bay.list_task_files("task")).files] == [
            "a b.txt",
            "input/rows.csv",
        ]
        assert "data/rows.csv" in await bay.read_task_file("task", "input/rows.csv")
        assert "cannot be made airtight" in await bay.get_grading("task")
    assert (task.ref, task.title, task.runnable) == ("set/task", "Row counting", False)
    assert task.prompt.startswith("Count the rows.\n# canary stays\n\nSkills for this task are in /skills")
    assert list(task.facets["tags"]) == ["data", "csv"]
    assert (task.limits.max_steps, task.limits.timeout_minutes) == (64, 1.5)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"files": {"task.toml": "[agent"}}, "task.toml: invalid TOML"),
        ({"files": {"task.toml": None}}, "cannot read task.toml"),
        ({"files": {"task.toml": b"a = '\xff'"}}, "task.toml is not UTF-8"),
        ({"files": {"instruction.md": None}}, "cannot read instruction.md"),
        ({"files": {"instruction.md": Path("solution/solve.sh")}}, "would show the agent solution"),
        ({"files": {"instruction.md": Path("../good/instruction.md")}}, "leads out of the task's folder"),
        ({"files": {"tests/test.sh": None}}, "tests/test.sh is missing"),
        ({"environment": {"docker_image": None}}, "environment.docker_image is not set"),
        ({"environment": {"docker_image": None, "docker_imge": "a"}}, "Did you mean 'docker_image'?"),
        ({"environment": {"cpus": "many"}}, "task.toml: environment.cpus"),
        ({"environment": {"memory": "lots"}}, "memory: expected a size"),
        ({"environment": {"network_mode": "offline"}}, "environment.network_mode"),
        ({"environment": {"mcp_servers": [{"name": "a"}]}}, "environment.mcp_servers.0: a sse server needs"),
        ({"verifier": {"timeout_sec": float("nan")}}, "verifier.timeout_sec"),
        ({"artifacts": ["/app/../tests"]}, "artifacts.0.source"),
        ({"steps": [{"name": "../x"}]}, "steps.0.name"),
        ({"steps": [{"name": "a"}, {"name": "A"}]}, "two steps have the same name"),
    ],
)
async def test_a_malformed_task_is_reported_and_the_rest_is_served(root, changes, cause):
    write_task(root, **changes)
    write_task(root.with_name("good"))
    async with serve(root.parent) as bay:
        (taskset,) = (await bay.list_tasksets()).tasksets
    assert taskset.count == 1
    assert [(row.file, cause in row.cause) for row in taskset.failed] == [(str(root), True)]


async def test_a_misspelt_key_gets_the_nearest_right_one(root):
    write_task(
        root, environment={"netwrok_mode": "no-network"}, verifier={"collect": [{"command": "a", "usr": "b"}]}
    )
    assert list((await look_up(root)).warnings) == [
        "task.toml: unknown key environment.netwrok_mode is ignored. Did you mean 'network_mode'?",
        "task.toml: unknown key verifier.collect.0.usr is ignored. Did you mean 'user'?",
    ]


async def test_a_windows_script_that_goes_into_the_image_is_named(root):
    write_task(
        root, {"environment/Dockerfile": dockerfile("COPY go.sh /"), "environment/go.sh": "#!/bin/sh\r\n"}
    )
    assert "go.sh has Windows line ends" in (await look_up(root)).warnings[0]


def compose(text):
    return {"files": {"environment/docker-compose.yaml": f"services: {text}", "environment/x": ""}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"environment": {"gpus": 1}}, "environment.gpus"),
        ({"environment": {"os": "Windows"}, "files": {"tests/test.bat": ""}}, "Windows container"),
        ({"environment": {"env": {"KEY": "${PRIVATE}"}}}, "allow_env=PRIVATE"),
        ({"verifier": {"env": {"KEY": "${PRIVATE}"}}}, "allow_env=PRIVATE"),
        ({"artifacts": [{"source": "/a", "service": "db"}]}, "the service 'db'"),
        ({"files": {"trajectory.json": "{}"}}, "trajectory.json"),
        ({"files": {"tests/out": Path("../..")}}, "leads out of the task's folder"),
        ({"files": {"tests/loop": Path(".")}}, "a folder that holds it"),
        ({"files": {"tests/.harborignore": "*.sh"}}, "listed in .harborignore"),
        ({"files": {"environment": Path(".")}}, "would show the agent"),
        ({"files": {"environment": Path("tests")}}, "would show the agent tests"),
        (compose("{side: {build: ..}}"), "would show the agent"),
        (compose("{main: {volumes: ['../solution:/s']}}"), "would show the agent solution"),
        (compose("{main: {volumes: ['../..:/s']}}"), "leads out of the task's folder"),
        (compose("{main: {env_file: ../tests/test.sh}}"), "would show the agent tests"),
        (compose("{main: {privileged: true}}"), "services.main.privileged: taskbay cannot honour"),
        (compose("{main: {cap_add: [SYS_ADMIN]}}"), "services.main.cap_add.0: taskbay cannot honour"),
        (compose("{main: {security_opt: ['seccomp:unconfined']}}"), "services.main.security_opt.0: taskbay"),
        (compose("{a: {image: i, ulimits: {nofile: 9}}}"), "services.a.ulimits: taskbay cannot honour"),
        (compose("{a: {image: i, volumes: ['v:/v:ro']}}"), "a volume cannot be read-only"),
        (compose("{main: {read_only: true, volumes: ['./x:/etc/x']}}"), "into a read_only folder"),
        (compose("{main: {network_mode: host}}"), "services.main.network_mode"),
        (compose("{main: {environment: ['A=${PRIVATE:?}']}}"), "allow_env=PRIVATE"),
        (compose("{a: {image: i, networks: [back]}}"), "share one network"),
        (compose("{a: {image: i, volumes: ['./x:/x']}}"), "takes no bind mount"),
        (compose("{a: {image: i, volumes: ['v:/v']}, main: {volumes: ['v:/v']}}"), "cannot share a volume"),
        (compose("{a: {image: i, depends_on: [b]}, b: {image: i, depends_on: [a]}}"), "in a circle"),
        (compose("{a: ["), "invalid YAML"),
    ],
)
async def test_what_cannot_be_honoured_is_never_run(root, changes, cause, monkeypatch):
    monkeypatch.setenv("PRIVATE", "the host's secret")
    write_task(root, **changes)
    async with serve(root) as bay:
        task = await bay.get_task("task")
        view = await bay.start_episode("task")
    assert (task.runnable, view.status) == (False, "unscored")
    assert cause in view.reason
    assert not {"test.sh", "tests/", "solution/"} & set(task.files)


async def test_a_folder_name_that_is_not_utf8(root):
    write_task(root.with_name(os.fsdecode(b"caf\xe9")))
    write_task(root)
    async with serve(root.parent) as bay:
        (taskset,) = (await bay.list_tasksets()).tasksets
    assert (taskset.count, "rename it" in taskset.failed[0].cause) == (1, True)


async def test_it_is_not_run_on_the_host(root):
    async with Bay.open(write_task(root), sandbox="local") as bay:
        assert "a file system of its own" in (await bay.start_episode("task")).reason


async def test_a_folder_with_no_task_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a Harbor task"):
        async with Bay.open(tmp_path, format="harbor"):
            pass


async def test_an_exported_task_and_its_source_are_twins(tmp_path):
    async with Bay.open(demo.FOLDERS["demo-sql"]) as bay:
        source = (await bay.search_tasks()).tasks[0].ref
        folder = Path((await export_task(bay, source, tmp_path / "twins")).folder)
    async with Bay.open(demo.FOLDERS["demo-sql"], tmp_path / "twins") as bay:
        assert f"twins/{folder.name}" in (await bay.get_task(source)).aliases
        assert source in (await bay.get_task(f"twins/{folder.name}")).aliases
