"""Reads an image from `docker save`, an OCI archive or a tar of a root file system."""

import json
import tarfile
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

import anyio.to_thread

from taskbay.model import InfraError
from taskbay.sandboxes.files import digest, fingerprint
from taskbay.sandboxes.images.image import (
    CHUNK_BYTES,
    PackedImage,
    PackedLayer,
    StoredImage,
    is_for_other_machine,
    read_config,
)

MAX_INDEX_DEPTH = 4
_MALFORMED = (tarfile.TarError, zlib.error, EOFError, LookupError, TypeError, ValueError, AttributeError)


@asynccontextmanager
async def open_archive(path: Path) -> AsyncIterator[PackedImage]:
    with ExitStack() as stack:
        try:
            image = await anyio.to_thread.run_sync(
                lambda: _read(path, stack.enter_context(tarfile.open(path)))
            )
        except _MALFORMED as error:
            cause = str(error).partition("\n")[0]
            raise InfraError(f"{path} is not a tar of an image or of a root file system: {cause}") from error
        yield image


def _read(path: Path, outer: tarfile.TarFile) -> PackedImage:
    version = fingerprint(path)
    members = {str(PurePosixPath(member.name)): member for member in outer}

    def open_member(name: str) -> IO[bytes]:
        if (content := outer.extractfile(members[name])) is None:
            raise ValueError(f"{name} is not a file")
        return content

    if "manifest.json" in members and "bin" not in members:
        manifest = json.load(open_member("manifest.json"))[0]
        config, names = manifest["Config"], manifest["Layers"]
    elif "oci-layout" in members:
        manifest = json.load(open_member("index.json"))
        for _ in range(MAX_INDEX_DEPTH):
            if "manifests" in manifest:
                manifest = json.load(open_member(_blob(min(manifest["manifests"], key=is_for_other_machine))))
        config, names = _blob(manifest["config"]), [_blob(layer) for layer in manifest["layers"]]
    else:
        whole = PackedLayer(version, path.stat().st_size, partial(_chunks, lambda: path.open("rb")))
        return PackedImage(StoredImage(id=version, layers=()), [whole])

    settings, keys = read_config(open_member(config).read())
    # With no digests to check, its layers are shared with no other image, whatever names it gives them.
    if not keys or not all(key.startswith("sha256:") for key in keys):
        settings, keys = (
            settings.model_copy(update={"id": version}),
            [digest(version, name) for name in names],
        )
    layers = [
        PackedLayer(key, members[name].size, partial(_chunks, partial(open_member, name)))
        for key, name in zip(keys, names, strict=True)
    ]
    return PackedImage(settings, layers)


def _blob(descriptor: dict[str, Any]) -> str:
    return "blobs/" + str(descriptor["digest"]).replace(":", "/")


async def _chunks(open_file: Callable[[], IO[bytes]]) -> AsyncGenerator[bytes, None]:
    try:
        with open_file() as file:
            while chunk := await anyio.to_thread.run_sync(file.read, CHUNK_BYTES):
                yield chunk
    except _MALFORMED as error:
        raise InfraError(f"a layer cannot be read: {error}") from error
