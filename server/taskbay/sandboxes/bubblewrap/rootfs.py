"""Unpacks an image from `docker save`, an OCI archive or a tar of a root file system."""

import json
import os
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from taskbay.model import Frozen, InfraError
from taskbay.sandboxes.files import remove_tree

MAX_LINK_HOPS = 40
MAX_INDEX_DEPTH = 4
WHITEOUT, OPAQUE = ".wh.", ".wh..wh..opq"


class ImageConfig(Frozen):
    env: dict[str, str] = {}
    workdir: str = "/"
    entrypoint: tuple[str, ...] = ()


def unpack_image(archive: Path, root: Path) -> ImageConfig:
    """Every file becomes ours, and devices are left out. Nothing is written outside `root`."""
    root.mkdir()
    try:
        with tarfile.open(archive) as outer:
            layout = _layout(outer)
            if layout is None:
                _apply(outer, root)
                return ImageConfig()
            config, layers = layout
            for name in layers:
                with tarfile.open(fileobj=_member(outer, name), mode="r|*") as layer:
                    _apply(layer, root)
            settings = json.load(_member(outer, config)).get("config") or {}
        return ImageConfig(
            env=dict(variable.partition("=")[::2] for variable in settings.get("Env") or ()),
            workdir=settings.get("WorkingDir") or "/",
            entrypoint=settings.get("Entrypoint") or (),
        )
    except (tarfile.TarError, EOFError, LookupError, TypeError, ValueError, AttributeError) as error:
        cause = str(error).partition("\n")[0]
        raise InfraError(f"{archive} is not a tar of an image or of a root file system: {cause}") from error


def _layout(outer: tarfile.TarFile) -> tuple[str, list[str]] | None:
    """The names of an image's config and layers. None for a plain root file system."""
    names = {str(PurePosixPath(name)) for name in outer.getnames()}
    if "manifest.json" in names and "bin" not in names:
        manifest = json.load(_member(outer, "manifest.json"))[0]
        return manifest["Config"], manifest["Layers"]
    if "oci-layout" not in names:
        return None
    manifest = json.load(_member(outer, "index.json"))
    for _ in range(MAX_INDEX_DEPTH):
        if "manifests" in manifest:
            manifest = json.load(_member(outer, _blob(min(manifest["manifests"], key=_is_foreign))))
    return _blob(manifest["config"]), [_blob(layer) for layer in manifest["layers"]]


def _is_foreign(descriptor: dict[str, Any]) -> bool:
    machine = os.uname().machine
    ours = {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)
    return bool(descriptor.get("platform", {}).get("architecture", ours) != ours)


def _blob(descriptor: dict[str, Any]) -> str:
    return "blobs/" + str(descriptor["digest"]).replace(":", "/")


def _member(outer: tarfile.TarFile, name: str) -> IO[bytes]:
    spelling = name if name in outer.getnames() else f"./{name}"
    if (content := outer.extractfile(spelling)) is None:
        raise ValueError(f"{name} is not a file")
    return content


def _apply(layer: tarfile.TarFile, root: Path) -> None:
    added: set[Path] = set()
    for entry in layer:
        name = PurePosixPath(entry.name)
        if name.name in ("", ".."):
            continue
        folder = _resolve(root, name.parent)
        folder.mkdir(parents=True, exist_ok=True)
        if name.name == OPAQUE:
            for path in list(_older(folder, added)):
                _delete(path)
        elif not name.name.startswith(WHITEOUT):
            _extract(layer, entry, folder / name.name, root)
            added.add(folder / name.name)
        elif (hidden := name.name.removeprefix(WHITEOUT)) not in ("", ".", ".."):
            _delete(folder / hidden)


def _older(folder: Path, added: set[Path]) -> Iterator[Path]:
    for path in folder.iterdir():
        if path not in added:
            yield path
        elif _is_folder(path):
            yield from _older(path, added)


def _extract(layer: tarfile.TarFile, entry: tarfile.TarInfo, target: Path, root: Path) -> None:
    if not (entry.isdir() and _is_folder(target)):
        _delete(target)
    if entry.isdir():
        target.mkdir(exist_ok=True)
        target.chmod(entry.mode & 0o1777 | 0o700)
    elif entry.issym():
        target.symlink_to(entry.linkname)
    elif entry.islnk():
        original = PurePosixPath(entry.linkname)
        os.link(_resolve(root, original.parent) / original.name, target, follow_symlinks=False)
    elif entry.isreg() and (content := layer.extractfile(entry)):
        with target.open("xb") as file:
            shutil.copyfileobj(content, file)
        target.chmod(entry.mode & 0o777 | 0o400)
        # Build tools and Python's caches go by these times.
        os.utime(target, (entry.mtime, entry.mtime))


def _resolve(root: Path, path: PurePosixPath) -> Path:
    """Follows links as a process would whose root is `root`."""
    here, ahead, hops = root, list(path.parts), 0
    while ahead:
        step = ahead.pop(0)
        if step.startswith("/"):
            here = root
        elif step == "..":
            here = here if here == root else here.parent
        elif not (here / step).is_symlink():
            here /= step
        elif hops == MAX_LINK_HOPS:
            raise ValueError(f"{path} is a loop of links")
        else:
            hops += 1
            ahead[:0] = (here / step).readlink().parts
    return here


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _delete(path: Path) -> None:
    if _is_folder(path):
        remove_tree(path)
    else:
        path.unlink(missing_ok=True)
