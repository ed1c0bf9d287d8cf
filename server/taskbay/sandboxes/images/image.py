"""An image before it is stored, and after."""

import hashlib
import json
import os
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from taskbay.model import Frozen

CHUNK_BYTES = 2**20


class StoredImage(Frozen):
    id: str
    """Changes when the content does."""
    layers: tuple[Path, ...]
    """Unpacked, lowest first, and none twice. A deleted file is an overlayfs whiteout; no xattr is needed.

    Owners are the image's own if we are root, and otherwise mapped as `owners.subordinate_ids` says.
    """
    env: dict[str, str] = {}
    user: str = ""
    workdir: str = "/"
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    healthcheck: tuple[str, ...] = ()
    """A program and its arguments."""


@dataclass(frozen=True)
class PackedLayer:
    key: str
    """The digest of its tar as the image's config gives it (`sha256:…`), or else a name of ours."""
    size: int
    read: Callable[[], AsyncGenerator[bytes, None]]
    """Its tar, which may be compressed."""


@dataclass(frozen=True)
class PackedImage:
    settings: StoredImage
    """With no layers yet."""
    layers: Sequence[PackedLayer]


def read_config(config: bytes) -> tuple[StoredImage, list[str]]:
    """An image's settings, and the digests of its layers' tars."""
    document = json.loads(config)
    settings = document.get("config") or {}
    form, *check = (settings.get("Healthcheck") or {}).get("Test") or ["NONE"]
    image = StoredImage(
        id=f"sha256:{hashlib.sha256(config).hexdigest()}",
        layers=(),
        env=dict(variable.partition("=")[::2] for variable in settings.get("Env") or ()),
        user=settings.get("User") or "",
        workdir=settings.get("WorkingDir") or "/",
        entrypoint=settings.get("Entrypoint") or (),
        cmd=settings.get("Cmd") or (),
        healthcheck=("/bin/sh", "-c", *check) if form == "CMD-SHELL" else tuple(check),
    )
    return image, [str(each) for each in document.get("rootfs", {}).get("diff_ids") or ()]


def is_for_other_machine(descriptor: dict[str, Any]) -> bool:
    machine = os.uname().machine
    ours = {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)
    return bool(descriptor.get("platform", {}).get("architecture", ours) != ours)
