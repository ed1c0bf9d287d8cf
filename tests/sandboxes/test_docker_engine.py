"""Pulls, builds and engine outages, with a registry and a proxy of the tests' own."""

import gzip
import hashlib
import json
import secrets
import ssl
import subprocess
import threading
from contextlib import asynccontextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import pytest
from anyio.streams.tls import TLSListener

from taskbay.model import InfraError
from taskbay.sandboxes.archives import pack
from taskbay.sandboxes.base import Build, SandboxLostError, SandboxSpec
from taskbay.sandboxes.contract.fixtures import output
from taskbay.sandboxes.docker.engine import Engine
from taskbay.sandboxes.docker.images import Images
from tests.support import machine

MEDIA = "application/vnd.docker."


def sha(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


@pytest.fixture
def registry():
    """Serves the image `slow`, whose manifest waits for `registry.release`."""
    layer = pack({"file": secrets.token_bytes(16)})
    config = json.dumps({"os": "linux", "rootfs": {"type": "layers", "diff_ids": [sha(layer)]}}).encode()
    blobs = {"container.image.v1+json": config, "image.rootfs.diff.tar.gzip": gzip.compress(layer)}
    first, second = (
        {"mediaType": MEDIA + kind, "size": len(b), "digest": sha(b)} for kind, b in blobs.items()
    )
    kind = MEDIA + "distribution.manifest.v2+json"
    manifest = json.dumps(
        {"schemaVersion": 2, "mediaType": kind, "config": first, "layers": [second]}
    ).encode()
    pages = {f"/v2/slow/blobs/{sha(blob)}": blob for blob in blobs.values()} | {"/v2/": b"{}"}
    pages |= {f"/v2/slow/manifests/{name}": manifest for name in ("latest", sha(manifest))}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/v2/slow/manifests/latest":
                server.asked.append(self.command)
                server.release.wait(60)
            page = pages.get(self.path, b"")
            self.send_response(200 if page else 404)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(page)))
            self.send_header("Docker-Content-Digest", sha(page))
            self.end_headers()
            self.wfile.write(page if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.release, server.asked, server.host = threading.Event(), [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.release.set()
        server.shutdown()
    for image in machine.engine().images.list(f"{server.host}/slow"):
        image.remove()


async def test_one_pull_serves_all_and_blocks_no_other_start(start, docker, registry, home):
    name, notes = f"{registry.host}/slow", []
    assert not await docker.has_image(name)
    images = Images(Engine(), str(home))
    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(images.obtain, name, notes.append)
        await start()
        assert notes == [f"Pulling {name}"] * 3
        registry.release.set()
    assert await docker.has_image(name)
    assert len(registry.asked) == 1


async def test_missing_image_is_named(start, registry):
    with pytest.raises(InfraError, match=f"{registry.host}/absent cannot be pulled"):
        await start(image=f"{registry.host}/absent")


async def test_build_is_cached_by_content(docker, busybox_image, tmp_path, home):
    images, built = Images(Engine(), str(home)), {}
    for name, word in (("a", "same"), ("b", "same"), ("c", "other")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "word").write_text(word)
        (tmp_path / name / "Dockerfile").write_text(f"FROM {busybox_image}\nCOPY word /\n")
        await images.obtain(Build(context=tmp_path / name), partial(built.__setitem__, name))
    assert list(built) == ["a", "c"]
    sandbox = await docker.start(SandboxSpec(image=Build(context=tmp_path / "c")))
    assert await output(sandbox, "cat word") == "other"
    assert await docker.clean() == 1


@pytest.mark.parametrize(
    ("step", "seconds", "message"),
    [("RUN echo $((6 * 7)); false", 60, r"(?s)failed.*\s42\n"), ("RUN sleep 600", 1, "took over 1 seconds")],
)
async def test_failed_build_gives_the_cause(start, busybox_image, tmp_path, step, seconds, message):
    (tmp_path / "Dockerfile").write_text(f"FROM {busybox_image}\n{step}\n")
    with pytest.raises(InfraError, match=message):
        await start(image=Build(context=tmp_path, network="none", timeout_seconds=seconds))


async def test_setup_reaches_into_volumes_which_go_with_the_sandbox(start, busybox_image, tmp_path):
    (tmp_path / "Dockerfile").write_text(f'FROM {busybox_image}\nVOLUME /work\nENTRYPOINT ["false"]\n')
    sandbox = await start(image=Build(context=tmp_path), setup="touch done")
    assert (await output(sandbox, "ls"), sandbox.entrypoint) == ("done\n", ("false",))
    (mount,) = machine.engine().api.inspect_container(sandbox.handle)["Mounts"]
    await sandbox.close()
    assert not machine.engine().volumes.list(filters={"name": mount["Name"]})


@asynccontextmanager
async def engine_at(path, port, tls):
    """The tests' engine over TLS, until the block ends."""

    async def copy(source, target, scope):
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, OSError):
            async for chunk in source:
                await target.send(chunk)
        scope.cancel()

    async def relay(client):
        async with client, await anyio.connect_unix(path) as engine, anyio.create_task_group() as group:
            group.start_soon(copy, client, engine, group.cancel_scope)
            group.start_soon(copy, engine, client, group.cancel_scope)

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1", local_port=port)
    async with listener, anyio.create_task_group() as group:
        group.start_soon(TLSListener(listener, tls, standard_compatible=False).serve, relay)
        yield
        group.cancel_scope.cancel()


async def test_engine_over_tls_stops_and_comes_back(
    docker, open_provider, busybox_image, tmp_path, monkeypatch, free_tcp_port
):
    path = machine.engine().api._custom_adapter.socket_path
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    openssl = machine.require_program("openssl")
    subprocess.run([openssl, *request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    (tmp_path / "ca.pem").symlink_to(cert)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cert, key)
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_verify_locations(cert)
    assert await docker.obstacle() is None
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    settings = {"HOST": f"tcp://127.0.0.1:{free_tcp_port}", "TLS_VERIFY": "1", "CERT_PATH": str(tmp_path)}
    for name, value in settings.items():
        monkeypatch.setenv(f"DOCKER_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # Else a recent ping would have the clean-up take the stopped engine for a working one.
    monkeypatch.setattr("taskbay.sandboxes.docker.provider.PING_VALID_SECONDS", 0)
    remote, spec, content = (
        open_provider("docker"),
        SandboxSpec(image=busybox_image),
        secrets.token_bytes(10**6),
    )

    assert "does not answer" in await remote.obstacle()
    async with engine_at(path, free_tcp_port, tls):
        sandbox = await remote.start(spec)
        await sandbox.write("/file", content)
    with pytest.raises(SandboxLostError, match="does not answer"):
        await sandbox.run("true", timeout=60)
    with pytest.raises(InfraError, match="does not answer"):
        await remote.start(spec)
    async with engine_at(path, free_tcp_port, tls):
        assert (await sandbox.read("/file")).data == content
        # It outlived the outage, so a later stop is not put down to the engine.
        machine.engine().api.kill(sandbox.handle)
        with pytest.raises(SandboxLostError, match="stopped from outside"):
            await sandbox.read("/file")
        await sandbox.close()
