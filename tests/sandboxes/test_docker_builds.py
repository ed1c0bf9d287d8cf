"""Dockerfiles, with BuildKit and without."""

import secrets

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskbay.model import InfraError
from taskbay.sandboxes.base import Build, SandboxSpec
from taskbay.sandboxes.contract.fixtures import output
from taskbay.sandboxes.docker.builder import buildkit_client
from taskbay.sandboxes.docker.dockerfile import Dockerfile, Need
from tests.support import machine

HERE_DOCUMENT = Need("a here-document", 23)


def recipe(folder, text):
    (folder / "Dockerfile").write_bytes(text.encode())
    return Build(context=folder)


@pytest.fixture
async def buildkit():
    machine.require(await buildkit_client(), "a docker command with BuildKit")


@pytest.mark.parametrize(
    ("text", "need"),
    [
        ("RUN <<EOF\ntrue\nEOF", HERE_DOCUMENT),
        ("run cat > a <<-'END'\r\n\tb\r\n\tEND\r\n", HERE_DOCUMENT),
        ('RUN true && \\\n  # why\n\n  python3 << "PY"\nprint()\nPY', HERE_DOCUMENT),
        ("ONBUILD COPY <<a.txt /\nb\na.txt", HERE_DOCUMENT),
        ("\ufeff# escape=`\nRUN `\n  --mount=type=cache,target=/a true", Need("RUN --mount")),
        ("# syntax=docker/dockerfile:1\nRUN <<EOF\ntrue\nEOF", Need("a here-document")),
        ("# syntax=example/reader\nRUN true", Need("the syntax example/reader")),
        ("COPY --chown=1 --chmod=755 a /", Need("COPY --chmod")),
        ("COPY --chmod=755 --link a /", Need("COPY --link", 23)),
        ("ARG A=1 TARGETARCH", Need("TARGETARCH")),
        ("FROM --platform=$BUILDPLATFORM a", Need("BUILDPLATFORM")),
        ("# syntax=docker/dockerfile:1\nFROM a\nCOPY --from=b --chown=1 a /", None),
        ("RUN echo $((1 << 3)) && cat <<<word && tool --mount a", None),
        ("RUN echo 'cat <<RUN' \"<<RUN\"\nRUN", None),
        ("FROM --platform=linux/amd64 a\n# RUN --mount=type=cache true\nARG MY_TARGETARCH", None),
    ],
)
def test_what_needs_buildkit(tmp_path, text, need):
    assert Dockerfile(recipe(tmp_path, text)).need() == need


def test_an_ignore_file_that_the_classic_builder_would_pass_over_needs_buildkit(tmp_path):
    (tmp_path / "Dockerfile.dockerignore").write_text("secret")
    assert Dockerfile(recipe(tmp_path, "FROM a")).need() == Need("Dockerfile.dockerignore")


@given(st.lists(st.sampled_from(["FROM c", "from d import e", "RUN <<B", "\\", "# a", "", "'", "\x0b"])))
def test_a_here_documents_body_is_not_read_as_instructions(tmp_path, body):
    lines = ["FROM a AS one", "RUN <<EOF", *body, "EOF", "FROM one", "FROM $X", "FROM --platform=y b"]
    assert Dockerfile(recipe(tmp_path, "\n".join(lines))).bases() == ["a", "b"]


async def test_flags_and_platform_arguments(buildkit, start, busybox_image, tmp_path):
    (tmp_path / "tool").write_text("#!/bin/sh\necho ran")
    steps = "ARG TARGETARCH\nARG WORD\nCOPY --chmod=755 tool /\nRUN --mount=target=/in ls /in/tool > /seen\n"
    recipe(tmp_path, f"FROM {busybox_image} AS a\n{steps}RUN echo $TARGETARCH $WORD >> /seen\nFROM absent")
    sandbox = await start(image=Build(context=tmp_path, args={"WORD": "a=b,c"}, target="a"))
    arch = machine.engine().version()["Arch"]
    assert await output(sandbox, "/tool; cat /seen") == f"ran\n/in/tool\n{arch} a=b,c\n"


async def test_here_documents_are_built_or_the_engine_is_called_too_old(
    buildkit, start, docker, busybox_image, tmp_path
):
    build = recipe(tmp_path, f"FROM {busybox_image}\nRUN cat > /answer <<EOF\n42\nEOF\n")
    if int(machine.engine().version()["Version"].split(".")[0]) < 23:
        assert "BuildKit of Docker 23" in await docker.obstacle(SandboxSpec(image=build))
    else:
        assert await output(await start(image=build), "cat /answer") == "42\n"


async def test_without_buildkit_only_plain_files_are_built(
    start, docker, busybox_image, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", str(tmp_path))
    plain = recipe(tmp_path, f"FROM {busybox_image}\nRUN echo 42 > /answer")
    assert await output(await start(image=plain), "cat /answer") == "42\n"
    with pytest.raises(InfraError, match=r"(?s)failed.*\n42"):
        await start(image=recipe(tmp_path, f"FROM {busybox_image}\nRUN echo $((6 * 7)); false"))
    spec = SandboxSpec(image=recipe(tmp_path, f"FROM {busybox_image}\nARG TARGETARCH"))
    assert "apt install docker-buildx" in await docker.obstacle(spec)
    with pytest.raises(InfraError, match="uses TARGETARCH"):
        await docker.start(spec)


async def test_a_failed_build_is_tried_once_until_its_cause_may_have_passed(
    docker, busybox_image, tmp_path, monkeypatch
):
    base = f"taskbay-test/base-{secrets.token_hex(4)}"
    api = machine.engine().api
    api.tag(busybox_image, base)
    spec = SandboxSpec(
        image=recipe(tmp_path, f"FROM {base}\nRUN cat /proc/sys/kernel/random/uuid; [ -e /a ]")
    )
    messages = []

    async def fail():
        with pytest.raises(InfraError, match=r"[0-9a-f]{8}-[0-9a-f]{4}-") as failure:
            await docker.prepare(spec)
        messages.append(str(failure.value))

    try:
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(fail)
        await fail()
        assert len(set(messages)) == 1
        with monkeypatch.context() as later:
            later.setattr("taskbay.sandboxes.docker.images.RETRY_SECONDS", 0)
            await fail()
        assert len(set(messages)) == 2
        mended = machine.engine().containers.run(base, "touch /a", detach=True, network_mode="none")
        mended.wait()
        mended.commit(base)
        mended.remove()
        await docker.prepare(spec)
        assert await docker.clean() == 1
    finally:
        api.remove_image(base)
