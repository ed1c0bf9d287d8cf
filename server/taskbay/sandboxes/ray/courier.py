"""Sends a node the folders that it lacks."""

import secrets
import tempfile
from pathlib import Path
from weakref import WeakValueDictionary

import anyio
import anyio.to_thread

from taskbay.model import InfraError
from taskbay.sandboxes.base import SandboxSpec
from taskbay.sandboxes.files import fingerprint
from taskbay.sandboxes.ray import parcels
from taskbay.sandboxes.ray.node import Node

PIECE_BYTES = 8 * 2**20


class Courier:
    def __init__(self) -> None:
        self._sending: WeakValueDictionary[tuple[str, str], anyio.Lock] = WeakValueDictionary()
        self._image_keys: dict[Path, str] = {}

    async def deliver(self, spec: SandboxSpec, node: Node) -> SandboxSpec:
        """Gives the spec with the node's own paths."""
        is_root = parcels.travels(spec.image)
        return await parcels.relocated(spec, lambda path: self._deliver(path, node, is_root))

    async def version(self, path: Path, is_root: bool) -> str:
        key = self._image_keys.get(path) or await anyio.to_thread.run_sync(fingerprint, path)
        # Walking a root file system takes longer than a start, so each server does it once.
        if is_root:
            self._image_keys[path] = key
        return key

    async def _deliver(self, path: Path, node: Node, is_root: bool) -> Path:
        try:
            key = await self.version(path, is_root)
            async with self._sending.setdefault((node.id, key), anyio.Lock()):
                copy: Path = await node.call((), "find_parcel", key) or await _send(path, key, node)
                return copy
        except OSError as error:
            raise InfraError(f"{path} cannot be copied to the Ray node {node.name}: {error}") from error


async def _send(path: Path, key: str, node: Node) -> Path:
    draft = f"draft-{secrets.token_hex(8)}"
    with tempfile.TemporaryFile() as file:
        await anyio.to_thread.run_sync(parcels.pack, path, file)
        while piece := await anyio.to_thread.run_sync(file.read, PIECE_BYTES):
            await node.call((), "add_to_parcel", draft, piece)
    copy: Path = await node.call((), "finish_parcel", draft, key)
    return copy
