"""Choosing a provider, and what the two with no engine refuse and accept."""

import gzip
import pickle

import pytest

from taskbay.model import InfraError, InputError
from taskbay.sandboxes.archives import pack_folder
from taskbay.sandboxes.base import Build, SandboxFileError, SandboxSpec, Service
from taskbay.sandboxes.contract.fixtures import output
from taskbay.sandboxes.lease import Lease
from tests.support import machine


@pytest.fixture
def no_engine(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")


@pytest.fixture
def bubblewrap(open_provider):
    machine.require_program("bwrap")
    return open_provider("bubblewrap")


async def test_unknown_name_points_to_the_right_one(open_provider):
    with pytest.raises(InputError, match="'docker'"):
        open_provider("dokcer")


async def test_auto_prefers_docker(open_provider, docker):
    assert (await open_provider("auto").resolve()).name == "docker"


async def test_auto_says_what_to_install_and_looks_again(open_provider, bubblewrap, no_engine, monkeypatch):
    auto = open_provider("auto")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        refusal = await auto.obstacle()
    assert "install Docker" in refusal and "install the package `bubblewrap`" in refusal
    assert (await auto.resolve()).name == "bubblewrap"
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert "--image REF=PATH" in await auto.obstacle(SandboxSpec(image="some/image"))


@pytest.mark.parametrize("name", ["local", "bubblewrap"])
@pytest.mark.parametrize(
    ("fields", "need"),
    [
        ({"memory_mb": 64}, "memory limit"),
        ({"cpus": 1}, "CPU limit"),
        ({"user": "agent"}, "second user"),
        ({"switches_user": True}, "second user"),
        ({"switches_network": True}, "network"),
        ({"image": Build(context=".")}, "Dockerfile"),
        ({"services": (Service(name="db", spec=SandboxSpec(image="db")),)}, "side services"),
    ],
)
async def test_what_cannot_be_honoured_is_refused(
    open_provider, bubblewrap, busybox_root, name, fields, need
):
    spec = SandboxSpec(**{"image": str(busybox_root), **fields})
    with pytest.raises(InfraError, match=need):
        await open_provider(name).start(pickle.loads(pickle.dumps(spec)))


async def test_local_copies_the_image_and_confines_file_calls(open_provider, tmp_path):
    (tmp_path / "file").write_text("image")
    (tmp_path / "file").chmod(0o444)
    provider = open_provider("local")
    async with Lease(provider) as lease:
        sandbox = await lease.start(SandboxSpec(image=str(tmp_path), setup="cp file copy"))
        await sandbox.write("file", b"changed")
        for path in (f"{sandbox.workdir}2/file", "../file"):
            with pytest.raises(SandboxFileError, match="outside the workspace"):
                await sandbox.write(path, b"")
        assert (tmp_path / "file").read_text() == "image"
        (tmp_path / "added").touch()
        later = await lease.start(SandboxSpec(image=str(tmp_path), setup="cp file copy"))
        assert await output(later, "ls") == "added\ncopy\nfile\n"
        await sandbox.close()
        assert await provider.clean() == 1


@pytest.mark.parametrize("form", ["folder", "tar", "name"])
async def test_bubblewrap_takes_an_image_in_any_form(bubblewrap, busybox_root, request, tmp_path, form):
    (tmp_path / "root.tar.gz").write_bytes(gzip.compress(pack_folder(busybox_root), 1))
    images = {"folder": busybox_root, "tar": tmp_path / "root.tar.gz"}
    image = str(images.get(form) or request.getfixturevalue("busybox_image"))
    async with Lease(bubblewrap) as lease:
        for _ in range(2):
            sandbox = await lease.start(SandboxSpec(image=image))
            await output(sandbox, "rm /etc/passwd && grep ' /proc/sys proc ro' /proc/mounts")
    assert (busybox_root / "etc" / "passwd").exists()


async def test_an_images_id_follows_its_content(open_provider, docker, busybox_image, tmp_path):
    assert await docker.image_id(busybox_image) == machine.engine().images.get(busybox_image).id
    assert await docker.image_id(f"unpulled@sha256:{'0' * 64}") == f"sha256:{'0' * 64}"
    (image := tmp_path / "image").mkdir()
    local = open_provider("local")
    before = await local.image_id(str(image))
    (image / "added").touch()
    assert before not in (None, await local.image_id(str(image)))


async def test_bubblewrap_names_a_file_that_is_no_image(bubblewrap, tmp_path):
    (tmp_path / "notes.txt").write_text("text")
    with pytest.raises(InfraError, match=r"notes\.txt is not a tar"):
        await bubblewrap.start(SandboxSpec(image=str(tmp_path / "notes.txt")))
