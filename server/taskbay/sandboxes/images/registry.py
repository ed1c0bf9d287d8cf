"""Reads an image from a registry through skopeo's image proxy, which gives one layer at a time.

`skopeo copy` would download the layers that are already stored, and need the disk for them.

Mirrors and certificates are set in skopeo's own `registries.conf` and `certs.d`.
"""

import json
import os
import re
import socket
import subprocess
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

import anyio

from taskbay.model import InfraError
from taskbay.sandboxes.base import Progress
from taskbay.sandboxes.images.credentials import is_loopback, login_options, registry_of
from taskbay.sandboxes.images.image import CHUNK_BYTES, PackedImage, PackedLayer, StoredImage, read_config

MAX_REPLY_BYTES = 32 * 1024
# Longer than skopeo's own waits on a rate limit.
SILENCE_SECONDS = 360
RATE_LIMIT_WAITS = (30, 60, 120, 300, *[600] * 5)
OUTAGE_WAITS = (1, 5, 20)
# The message quotes the image's name, which may end in -429.
_RATE_LIMIT = re.compile(r"too ?many ?requests| 429\b", re.IGNORECASE)
_OUTAGE = re.compile(r"unexpected EOF|connection reset|timeout|\b50[0234] ")


class RegistryError(InfraError):
    """What skopeo says went wrong."""


async def pull(
    reference: str, store: Callable[[PackedImage], Awaitable[StoredImage]], progress: Progress
) -> StoredImage:
    """Waits out rate limits and short outages. Layers that `store` has kept are not asked for again."""
    remedies = [(_RATE_LIMIT, iter(RATE_LIMIT_WAITS)), (_OUTAGE, iter(OUTAGE_WAITS))]
    while True:
        try:
            async with _open_image(reference) as image:
                return await store(image)
        except RegistryError as error:
            cause = str(error)
            seconds = next((next(waits, None) for sign, waits in remedies if sign.search(cause)), None)
            if seconds is None:
                if re.search("unauthorized|denied", cause):
                    cause += f". Check the name, or log in with `docker login {registry_of(reference)}`"
                raise InfraError(f"the image {reference} cannot be pulled: {cause}") from error
            progress(f"Pulling {reference}: waiting {seconds:g} seconds after: {cause}")
            await anyio.sleep(seconds)


@asynccontextmanager
async def _open_image(reference: str) -> AsyncIterator[PackedImage]:
    registry = registry_of(reference)
    name, _, pinned = reference.partition("@")
    repository = re.sub(r":[^/]*$", "", name)
    async with login_options([registry]) as options:
        if is_loopback(registry):
            options.append("--tls-verify=false")
        async with _start_proxy(options) as proxy:
            await proxy.call("Initialize")
            # skopeo refuses a tag together with a digest.
            source = f"{repository}@{pinned}" if pinned else name
            image = await proxy.call("OpenImage", f"docker://{source}")
            manifest = json.loads(await proxy.document("GetManifest", image))
            digest = proxy.value
            config = await proxy.document("GetFullConfig", image)
            # The proxy leaves the health check out. Asking again counts against a rate limit, so it is
            # done only where the image's history does not rule one out.
            if b"HEALTHCHECK" in config or b'"created_by"' not in config:
                config = await _raw_config(f"{repository}@{digest}", options)
            settings, keys = read_config(config)
            if len(keys) != len(manifest["layers"]) or not all(key.startswith("sha256:") for key in keys):
                raise RegistryError("its config does not give a digest for each of its layers")
            layers = [
                PackedLayer(
                    key, blob["size"], partial(proxy.stream, "GetBlob", image, blob["digest"], blob["size"])
                )
                for key, blob in zip(keys, manifest["layers"], strict=True)
            ]
            yield PackedImage(settings.model_copy(update={"id": digest}), layers)


async def _raw_config(reference: str, options: list[str]) -> bytes:
    command = ["skopeo", "inspect", "--raw", "--config", *options, f"docker://{reference}"]
    with anyio.move_on_after(SILENCE_SECONDS):
        done = await anyio.run_process(command, check=False)
        if done.returncode:
            raise RegistryError(os.fsdecode(done.stderr).strip())
        return done.stdout
    raise RegistryError("timeout: the registry sends nothing")


@asynccontextmanager
async def _start_proxy(options: list[str]) -> AsyncIterator["_Proxy"]:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            command = ["skopeo", "experimental-image-proxy", *options]
            process = await anyio.open_process(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
        async with process:
            try:
                yield _Proxy(ours)
            finally:
                if process.returncode is None:
                    process.kill()


class _Proxy:
    """Requests and replies are JSON packets. Data comes through a pipe that is passed with the reply."""

    def __init__(self, connection: socket.socket) -> None:
        self.value: Any = None
        """What came with the last pipe."""
        self._connection = connection
        self._unanswered = 0

    async def call(self, method: str, *arguments: object) -> Any:
        self._send(method, *arguments)
        reply, _ = await self._last_reply()
        return reply["value"]

    async def document(self, method: str, *arguments: object) -> bytes:
        async with aclosing(self.stream(method, *arguments)) as chunks:
            return b"".join([chunk async for chunk in chunks])

    async def stream(self, method: str, *arguments: object) -> AsyncGenerator[bytes, None]:
        self._send(method, *arguments)
        reply, (pipe,) = await self._last_reply()
        self.value = reply["value"]
        try:
            # It closes the pipe once all is written, and its reply says whether the digest was right.
            self._send("FinishPipe", reply["pipeid"])
            while True:
                await _readable(pipe)
                if not (chunk := os.read(pipe, CHUNK_BYTES)):
                    break
                yield chunk
        finally:
            os.close(pipe)
        await self._last_reply()

    def _send(self, method: str, *arguments: object) -> None:
        self._connection.send(json.dumps({"method": method, "args": arguments}).encode())
        self._unanswered += 1

    async def _last_reply(self) -> tuple[dict[str, Any], list[int]]:
        """Earlier ones are to streams that were given up."""
        while self._unanswered:
            await _readable(self._connection.fileno())
            try:
                packet, pipes, _, _ = socket.recv_fds(self._connection, MAX_REPLY_BYTES, 1)
            except ConnectionError:
                packet = b""
            if not packet:
                raise RegistryError("skopeo has ended. It must be version 1.6 or later")
            self._unanswered -= 1
        reply = json.loads(packet)
        if not reply["success"]:
            raise RegistryError(" ".join(reply["error"].split()))
        return reply, pipes


async def _readable(descriptor: int) -> None:
    with anyio.move_on_after(SILENCE_SECONDS):
        await anyio.wait_readable(descriptor)
        return
    raise RegistryError("timeout: the registry sends nothing")
