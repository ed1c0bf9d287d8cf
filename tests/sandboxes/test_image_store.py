"""The store of unpacked layers: what goes in, what it looks like there, and what goes out again."""

import gzip
import json
import os
import tarfile

import anyio
import pytest

from taskbay.model import InfraError
from taskbay.sandboxes.archives import pack, pack_folder
from taskbay.sandboxes.base import Build, SandboxSpec, Tenant
from taskbay.sandboxes.bubblewrap import provider as bubblewrap_module
from taskbay.sandboxes.contract.fixtures import output
from taskbay.sandboxes.images import overlay
from taskbay.sandboxes.images import registry as pulling
from taskbay.sandboxes.images.store import ImageStore
from taskbay.sandboxes.lease import Lease
from tests.sandboxes.tars import entry, link, tar
from tests.support import machine
from tests.support.registry import ARCHITECTURE, PASSWORD, USER, running_registry, sha256


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    machine.require_program("skopeo")
    with running_registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture
def registry(served, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(served.docker_config))
    return served


@pytest.fixture(autouse=True)
def no_engine(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")


@pytest.fixture
def store(home):
    return ImageStore(Tenant(home, "test"))


def folder(name, **fields):
    return entry(name, kind=tarfile.DIRTYPE, **{"mode": 0o755, **fields})


def shown(image, path):
    """The file or folder that an overlay would show there."""
    return next(iter(overlay.find(image.layers[::-1], path.split("/"))), None)


def oci_archive(path, *layers, **config):
    manifest = {"config": {"digest": "sha256:c"}, "layers": [{"digest": sha256(layer)} for layer in layers]}
    documents = {
        "index.json": {"manifests": [{"digest": "sha256:m"}]},
        "blobs/sha256/m": manifest,
        "blobs/sha256/c": {"config": config},
        "oci-layout": {},
    }
    files = {name: json.dumps(document).encode() for name, document in documents.items()}
    path.write_bytes(pack(files | {f"blobs/{sha256(layer).replace(':', '/')}": layer for layer in layers}))
    return str(path)


async def test_hostile_layers_stay_inside_their_folders(store, tmp_path):
    (tmp_path / "marker").write_text("host")
    lower = tar(entry("gone"), entry("dir/old"), link("out", tmp_path), link("up", "../.."))
    upper = tar(
        entry(".wh.gone"),
        entry("dir/new", b"new"),
        entry("dir/.wh..wh..opq"),
        entry("out/marker", b"image"),
        entry("up/.wh.marker"),
        entry(f"../../../../../../../../../..{tmp_path}/climbed"),
        link("hard", "/dir/new", tarfile.LNKTYPE),
        link("aimed", tmp_path / "marker"),
        entry("aimed", b"replaced", mode=0o777),
        entry("swapped/.wh..wh..opq"),
        link("swapped", tmp_path),
        entry("disk", kind=tarfile.BLKTYPE, devmajor=8),
    )
    archive = oci_archive(tmp_path / "oci.tar", gzip.compress(lower), upper, Env=["A=b=c"], WorkingDir="/dir")
    image = await store.get(archive)
    assert (image.env, image.workdir) == ({"A": "b=c"}, "/dir")
    assert [shown(image, path) for path in ("dir/old", "gone", "disk")] == [None] * 3
    assert shown(image, "hard").read_text() == "new"
    assert shown(image, f"{str(tmp_path)[1:]}/marker").read_text() == "image"
    assert (sorted(os.listdir(tmp_path)), (tmp_path / "marker").read_text()) == (
        ["marker", "oci.tar"],
        "host",
    )

    theft = tar(link("out", tmp_path), link("stolen", "out/marker", tarfile.LNKTYPE))
    with pytest.raises(InfraError, match="not a file of the image"):
        await store.get(oci_archive(tmp_path / "theft.tar", theft))


async def test_an_archive_cannot_name_its_layer_after_anothers(store, tmp_path):
    async def get(name):
        files = {
            "manifest.json": json.dumps([{"Config": "config", "Layers": ["layer"]}]).encode(),
            "config": json.dumps({"rootfs": {"diff_ids": ["no digest"]}}).encode(),
            "layer": tar(entry("owner", name.encode())),
        }
        (tmp_path / name).write_bytes(pack(files))
        return shown(await store.get(str(tmp_path / name)), "owner").read_text()

    assert [await get("first"), await get("second")] == ["first", "second"]


async def test_a_missing_image_is_no_rate_limit_whatever_its_name(store, registry):
    with anyio.fail_after(25), pytest.raises(InfraError, match="cannot be pulled"):
        await store.get(f"{registry.host}/owner_project-429:latest")


async def test_a_pull_keeps_settings_and_owners_and_fetches_a_layer_once(store, registry):
    base = tar(entry("base", b"shared", uid=7, gid=8, mode=0o4750))
    settings = {"User": "7", "Cmd": ["a"], "Entrypoint": ["b"], "Healthcheck": {"Test": ["CMD-SHELL", "c"]}}
    first = registry.push("first", [base, tar(entry("own", b"1"))], **settings)
    second = registry.push("second", [base, tar(entry(".wh.base"))], compression="zstd")
    notes = []
    assert not await store.has(first)
    one, two = await store.get(first, notes.append), await store.get(second)
    assert (one.user, one.cmd, one.entrypoint, one.healthcheck) == (
        "7",
        ("a",),
        ("b",),
        ("/bin/sh", "-c", "c"),
    )
    assert notes[0].startswith(f"Pulling {first}: ") and await store.image_id(first) == one.id
    status = shown(one, "base").stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o7777) == (7, 8, 0o4750) or os.geteuid()
    assert one.layers[0] == two.layers[0] and shown(two, "base") is None
    assert (registry.downloads(base), registry.downloads(base, "zstd")) == (1, 0)
    assert (await store.get(f"{first}:any@{sha256(registry.manifest('first'))}")).layers == one.layers


async def test_a_layer_that_builds_on_its_base_is_not_lent_to_another(store, registry):
    top = tar(entry("lib/file"))
    linked = registry.push("linked", [tar(folder("usr"), link("lib", "usr")), top])
    plain = registry.push("plain", [tar(folder("lib", mode=0o1777)), top])
    assert shown(await store.get(linked), "usr/file")
    assert shown(await store.get(plain), "lib").stat().st_mode & 0o7777 == 0o1777


async def test_this_machines_image_is_taken_from_a_list(store, registry):
    twice = tar(entry("ours"))
    name = registry.push_index("list", {"s390x": [tar(entry("theirs"))], ARCHITECTURE: [twice, twice]})
    assert [os.listdir(layer) for layer in (await store.get(name)).layers] == [["ours"]]


async def test_a_layer_cannot_pass_for_another(store, registry):
    true = tar(entry("file", b"true"))
    with pytest.raises(InfraError, match="has the digest"):
        await store.get(registry.push("forged", [tar(entry("file", b"forged"))], digests=[sha256(true)]))
    assert shown(await store.get(registry.push("true", [true])), "file").read_text() == "true"


async def test_a_login_comes_from_a_credential_helper(store, registry, tmp_path, monkeypatch):
    name = registry.push("private", [tar(entry("private"))])
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InfraError, match=f"docker login {registry.host}"):
        await store.get(name)
    helper = tmp_path / "docker-credential-vault"
    helper.write_text(f"#!/bin/sh\necho '{json.dumps({'Username': USER, 'Secret': PASSWORD})}'")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (tmp_path / "config.json").write_text('{"credsStore": "vault"}')
    assert shown(await store.get(name), "private")


async def test_a_rate_limit_is_waited_out(store, registry, monkeypatch):
    monkeypatch.setattr(pulling, "RATE_LIMIT_WAITS", (0.01,))
    registry.push("limited", [tar(entry("limited"))])
    is_limited, notes = True, []

    def hear(note):
        nonlocal is_limited
        is_limited = False
        notes.append(note)

    async def relay(client):
        async with client, await anyio.connect_tcp("127.0.0.1", int(registry.host.split(":")[1])) as upstream:
            request = await client.receive()
            if is_limited and b"/manifests/" in request:
                head = "HTTP/1.1 429 Too Many Requests", "Retry-After: 0", "Connection: close", "\r\n"
                await client.send("\r\n".join(head).encode())
                return
            await upstream.send(request.replace(b"\r\n", b"\r\nConnection: close\r\n", 1))
            async for data in upstream:
                await client.send(data)

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
        host = f"127.0.0.1:{listener.extra(anyio.abc.SocketAttribute.local_port)}"
        monkeypatch.setenv("DOCKER_CONFIG", str(registry.logged_in_at(host)))
        async with anyio.create_task_group() as group:
            group.start_soon(listener.serve, relay)
            image = await store.get(f"{host}/limited", hear)
            group.cancel_scope.cancel()
    assert shown(image, "limited") and "waiting" in notes[0]


async def test_a_further_layer_is_made_once_by_many_servers(home, tmp_path):
    made, results = [], set()

    async def make(layer):
        made.append(layer)
        await anyio.sleep(0.1)
        (layer / "file").touch()

    async def serve(number):
        store = ImageStore(Tenant(home, str(number)))
        results.add((await store.with_layer(await store.get(str(tmp_path)), "set-up", make)).layers)

    async with anyio.create_task_group() as group:
        for number in range(4):
            group.start_soon(serve, number)
    ((own, layer),) = results
    assert (len(made), own, os.listdir(layer)) == (1, tmp_path, ["file"])


async def test_the_least_recently_used_goes_first_and_what_is_held_stays(store, home, registry):
    base = tar(entry("base", bytes(10**6)))
    names = [registry.push(f"lru{n}", [base, tar(entry(str(n), bytes(10**6)))]) for n in range(3)]
    images = [await store.get(name) for name in names]
    await store.get(names[0])
    assert await store.trim(3_500_000) == 1
    assert [await store.has(name) for name in names] == [True, False, True]
    with ImageStore(Tenant(home, "other")).hold(images[2]):
        await store.trim(0)
    assert [layer.exists() for layer in (*images[2].layers, images[0].layers[1])] == [True, True, False]
    assert (await store.clean(dry_run=True), await store.clean(), await store.clean()) == (1, 1, 0)
    assert not [path for path in home.rglob("*") if path.stat().st_size > 10**5]


@pytest.mark.parametrize("mode", ["overlay", "deep overlay", "copy"])
async def test_bubblewrap_runs_a_pulled_image_as_its_one_user(
    open_provider, registry, busybox_root, monkeypatch, mode
):
    machine.require_program("bwrap")
    if mode == "copy":
        monkeypatch.setattr(bubblewrap_module, "_can_overlay", lambda parent: False)
    if mode == "deep overlay":
        monkeypatch.setattr("taskbay.sandboxes.bubblewrap.rootfs.MAX_OVERLAY_CHARACTERS", 0)
    theirs = {"uid": 1000, "gid": 1000}
    lower = tar(folder("app", mode=0o700, **theirs), entry("app/old"), entry("app/kept", b"a", **theirs))
    upper = tar(folder("app", mode=0o700, **theirs), entry("app/.wh.old"), entry(".wh.root"))
    name = registry.push("busybox", [pack_folder(busybox_root), lower, upper], WorkingDir="/app")
    provider = open_provider("bubblewrap")
    async with Lease(provider) as lease:
        sandbox = await lease.start(SandboxSpec(image=name, setup="echo b >> kept"))
        await provider.trim_cache(0)
        assert await output(sandbox, "[ ! -e /root ] && echo c >> kept && ls && cat kept") == "kept\nab\nc\n"
        assert await provider.has_image(name)
    await provider.trim_cache(0)
    assert not await provider.has_image(name)


async def test_buildah_builds_on_a_private_base(store, registry, busybox_root, tmp_path, monkeypatch):
    machine.require_program("buildah")
    monkeypatch.setenv("BUILDAH_ISOLATION", "chroot")  # It needs no OCI runtime.
    base = registry.push("base", [pack_folder(busybox_root)], Env=["PATH=/bin"])
    (tmp_path / "Dockerfile").write_text(
        f"FROM {base}\nARG WORD\nRUN echo $WORD > /built && [ $WORD ]\nUSER agent\n"
    )
    image = await store.get(Build(context=tmp_path, args={"WORD": "yes"}))
    assert (shown(image, "built").read_text(), image.user) == ("yes\n", "agent")
    assert image.layers[0] == (await store.get(base)).layers[0]
    with pytest.raises(InfraError, match=r"(?s)Dockerfile failed.*RUN echo"):
        await store.get(Build(context=tmp_path))
