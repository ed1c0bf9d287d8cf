"""`doctor` says what a run would otherwise find out."""

import json
import shutil

import pytest

from taskbay.bay import Bay
from taskbay.cli.machine import doctor
from taskbay.cli.options import Selection, Sources
from taskbay.sandboxes.base import Build, SandboxSpec
from taskbay.sandboxes.base_images import base_images
from taskbay.sandboxes.docker.provider import DockerProvider
from taskbay.sandboxes.local import LocalProvider
from tests.harbor.tasks import dockerfile, write_task
from tests.support.toy import write_toy


@pytest.fixture
def examine(capsys):
    async def examine(source, *options, as_json=False):
        status = await doctor(
            Sources([str(source)], option=list(options), sandbox="docker"), Selection(), as_json
        )
        return status, capsys.readouterr().out

    return examine


async def test_it_fails_when_no_task_loaded(tmp_path, toy_format, examine):
    status, said = await examine(write_toy(tmp_path, {"ask": 3}, {"ask": 4}))
    assert (status, said) == (1, "2 failed to load: ask: must be text\ntoy: no task loaded\n")


async def test_host_variables_are_named_once_with_the_option(tmp_path, examine, monkeypatch):
    for name in "ABCDE":
        monkeypatch.setenv(f"KEY_{name}", "secret")
    monkeypatch.delenv("KEY_C")
    compose = {"environment/docker-compose.yaml": "services: {main: {environment: ['C=${KEY_C:?}']}}"}
    env = {"env": {"A": "${KEY_A}", "E": "${KEY_E}", "F": "${KEY_F:-default}"}}
    write_task(tmp_path / "set/one", compose, env, verifier={"env": {"B": "${KEY_B}"}})
    write_task(tmp_path / "set/two", verifier={"env": {"D": "${KEY_D}"}})
    status, said = await examine(tmp_path / "set", "allow_env=KEY_E")
    assert status == 1
    assert said.splitlines()[0] == (
        "2 cannot run: it reads KEY_A, KEY_B, KEY_C, KEY_D from the host's environment: set KEY_C, "
        "and allow that with `-o allow_env=KEY_A,KEY_B,KEY_C,KEY_D,KEY_E`"
    )
    async with Bay.open(tmp_path / "set") as bay:
        assert "`-o allow_env=KEY_A,KEY_B,KEY_C,KEY_E`" in (await bay.get_task("one")).why_not


async def test_it_names_the_images_of_builds_services_and_verifiers(tmp_path, base_image, examine):
    files = {
        "environment/Dockerfile": dockerfile("COPY --from=taskbay-test/tool:1 /a /a"),
        "environment/docker-compose.yaml": "services: {db: {image: 'taskbay-test/db:1'}}",
        "tests/Dockerfile": "FROM taskbay-test/judge:1",
    }
    task = write_task(tmp_path / "task", files, verifier={"environment_mode": "separate"})
    status, said = await examine(task, as_json=True)
    missing = [f"taskbay-test/{name}:1" for name in ("tool", "db", "judge")]
    assert (status, json.loads(said)["image_present"], json.loads(said)["missing_images"]) == (
        1,
        False,
        missing,
    )


async def test_it_knows_a_disk_that_is_too_small(tmp_path, base_image, examine):
    assert await examine(write_task(tmp_path / "small", environment={"storage_mb": 1})) == (0, "")
    status, said = await examine(write_task(tmp_path / "large", environment={"storage_mb": 10**9}))
    assert status == 1 and "too little disk space: the sandboxes' disk" in said


async def test_it_knows_a_full_state_folder(tmp_path, toy_format, examine, monkeypatch):
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    status, said = await examine(write_toy(tmp_path, {}))
    assert status == 1 and "has 1 MB free" in said


async def test_a_faster_sandbox_is_named_only_if_it_can_run_the_tasks(tmp_path, base_image, monkeypatch):
    monkeypatch.setattr(LocalProvider, "is_fast", True)
    monkeypatch.setattr(LocalProvider, "isolates", True)
    monkeypatch.setattr("taskbay.bay.local_providers", lambda tenant, on_error: [LocalProvider(tenant)])
    async with Bay.open() as bay:
        assert await bay.faster_sandbox([]) == "local"
        assert await bay.faster_sandbox([SandboxSpec(image=Build(context=tmp_path))]) is None
        monkeypatch.setattr(DockerProvider, "is_fast", True)
        assert await bay.faster_sandbox([]) is None


@pytest.mark.parametrize(
    ("text", "settings", "images"),
    [
        ("\ufefffrom --platform=linux/amd64 \\\r\n# why\r\n a:1 as B\r\nFROM b\r\nFROM scratch", {}, ["a:1"]),
        ('ARG V="1" R\nARG I=a:$V\nFROM ${R:-hub}/${I}\nARG V=2\nFROM b:$V', {}, ["hub/a:1", "b:1"]),
        ("ARG V=1\nFROM a:$V", {"args": {"V": "2"}}, ["a:2"]),
        ("FROM a AS one\nFROM b", {"target": "one"}, ["a"]),
        ("FROM a\nRUN python <<'END'\nfrom os import path\nEND\nRUN echo 'x <<Y'\nFROM b", {}, ["a", "b"]),
        ("FROM a AS s\nCOPY --from=s x x\nCOPY --from=0 x x\nRUN --mount=from=c,dst=/c ls", {}, ["a", "c"]),
        ("# escape=`\nFROM `\n a", {}, ["a"]),
        ("FROM a-$TARGETARCH", {}, []),
    ],
)
def test_the_images_that_a_dockerfile_starts_from(tmp_path, text, settings, images):
    (tmp_path / "Dockerfile").write_bytes(text.encode())
    assert base_images(SandboxSpec(image=Build(context=tmp_path, **settings))) == images
