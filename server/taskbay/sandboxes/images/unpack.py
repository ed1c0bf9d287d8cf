"""A program that unpacks one layer from stdin: `unpack ROOT SPARE_BYTES [LOWER_LAYER]...`, top first.

It prints the digest of the tar, and whether the result depends on the lower layers. Nothing is written
outside ROOT, devices are left out, and it stops rather than leave the disk less than SPARE_BYTES.
"""

import bz2
import errno
import gzip
import hashlib
import io
import lzma
import os
import shutil
import stat
import sys
import tarfile
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from taskbay.sandboxes.images.overlay import WHITEOUT, children, find, is_folder, is_whiteout, write_whiteout

OPAQUE = ".wh..wh..opq"
MAX_LINK_HOPS = 40
BUFFER_BYTES = 2**16
Parts = tuple[str, ...]


class Unpacker:
    def __init__(self, root: Path, spare_bytes: int, lower: list[Path]) -> None:
        self.uses_lower = False
        self._root = root
        self._spare_bytes = spare_bytes
        self._lower = lower
        self._opaque: set[Parts] = set()
        """Folders that hide what the lower layers have in them."""
        self._entered: dict[PurePosixPath, Parts] = {}

    def unpack(self, layer: tarfile.TarFile) -> None:
        for entry in layer:
            name = PurePosixPath(entry.name)
            if name.name in ("", ".."):
                continue
            if shutil.disk_usage(self._root).free - entry.size < self._spare_bytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            folder = self._enter(name.parent)
            if name.name == OPAQUE:
                self._opaque.add(folder)
            elif not name.name.startswith(WHITEOUT):
                self._extract(layer, entry, (*folder, name.name))
            elif (hidden := name.name.removeprefix(WHITEOUT)) not in ("", ".", ".."):
                self._hide((*folder, hidden))
        for folder in self._opaque:
            self.uses_lower = True
            for own in find([self._root], folder):
                _hide_lower(own, find(self._lower, folder))

    def _hide(self, parts: Parts) -> None:
        """A whiteout hides only what is below: this layer's own entry of that name stays."""
        target = self._root.joinpath(*parts)
        if is_folder(target):
            self._opaque.add(parts)
        elif not os.path.lexists(target):
            write_whiteout(target)

    def _extract(self, layer: tarfile.TarFile, entry: tarfile.TarInfo, parts: Parts) -> None:
        target = self._root.joinpath(*parts)
        if not (entry.isdir() and is_folder(target)):
            self._clear(parts)
        if entry.islnk():
            self._link(PurePosixPath(entry.linkname), target)
            return
        if entry.isdir():
            target.mkdir(exist_ok=True)
        elif entry.issym():
            target.symlink_to(entry.linkname)
        elif entry.isfifo():
            os.mkfifo(target)
        elif entry.isreg() and (content := layer.extractfile(entry)):
            with target.open("xb") as file:
                shutil.copyfileobj(content, file)
        else:
            return
        _set_owner_and_mode(target, entry.uid, entry.gid, entry.mode)
        if capabilities := entry.pax_headers.get("SCHILY.xattr.security.capability"):
            with suppress(OSError):
                os.setxattr(target, "security.capability", os.fsencode(capabilities), follow_symlinks=False)
        # Build tools and Python's caches go by these times.
        os.utime(target, (entry.mtime, entry.mtime), follow_symlinks=False)

    def _link(self, name: PurePosixPath, target: Path) -> None:
        parts = (*self._enter(name.parent), name.name)
        found = find([self._root], parts) or self._below(parts)
        if not found or is_folder(found[0]):
            raise ValueError(f"{name}, to which there is a hard link, is not a file of the image")
        os.link(found[0], target, follow_symlinks=False)

    def _clear(self, parts: Parts) -> None:
        target = self._root.joinpath(*parts)
        marker = target.with_name(WHITEOUT + target.name)
        for path in filter(os.path.lexists, (target, marker)):
            self._entered.clear()
            if path == marker or is_whiteout(path):
                self._opaque.add(parts)
            if is_folder(path):
                shutil.rmtree(path)
            else:
                path.unlink()

    def _below(self, parts: Parts) -> list[Path]:
        self.uses_lower = True
        if any(parts[:length] in self._opaque for length in range(len(parts) + 1)):
            return []
        return find(self._lower, parts)

    def _enter(self, path: PurePosixPath) -> Parts:
        """Makes `path` a folder of this layer, following links as a process in the image would."""
        if path in self._entered:
            return self._entered[path]
        here: Parts = ()
        ahead, hops = list(path.parts), 0
        while ahead:
            step = ahead.pop(0)
            if step.startswith("/"):
                here = ()
            elif step == "..":
                here = here[:-1]
            elif link := self._link_or_folder((*here, step)):
                hops += 1
                if hops > MAX_LINK_HOPS:
                    raise ValueError(f"{path} is a loop of links")
                ahead[:0] = link.parts
            else:
                here = (*here, step)
        self._entered[path] = here
        return here

    def _link_or_folder(self, parts: Parts) -> Path | None:
        """Where the link at `parts` leads. If there is no link, there is a folder afterwards."""
        own = self._root.joinpath(*parts)
        if own.is_symlink():
            return own.readlink()
        if own.is_dir():
            return None
        self._clear(parts)
        below = self._below(parts)
        if below and below[0].is_symlink():
            return below[0].readlink()
        own.mkdir()
        if below and is_folder(below[0]):
            status = below[0].stat()
            _set_owner_and_mode(own, status.st_uid, status.st_gid, status.st_mode)
        return None


def _hide_lower(own: Path, lower: list[Path]) -> None:
    """Whiteouts stand in for the xattr of an opaque folder, whose name depends on who mounts it."""
    if not is_folder(own):
        return
    for name, below in children(list(filter(is_folder, lower))).items():
        if os.path.lexists(own / name):
            _hide_lower(own / name, below)
        else:
            write_whiteout(own / name)


def _set_owner_and_mode(path: Path, user: int, group: int, mode: int) -> None:
    try:
        os.lchown(path, user, group)
    except (OSError, OverflowError):
        mode &= ~(stat.S_ISUID | stat.S_ISGID)
    if path.is_symlink():
        return
    if os.geteuid():
        mode |= 0o700 if path.is_dir() else 0o400
    path.chmod(stat.S_IMODE(mode))


class _Hashed(io.RawIOBase):
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.hash = hashlib.sha256()

    def read(self, size: int = -1) -> bytes:
        data: bytes = self._stream.read(size)
        self.hash.update(data)
        return data


def _decompressed(stream: io.BufferedReader) -> Any:
    """By its first bytes, as `docker save` gives no media type."""
    start = stream.peek(6)
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return pyarrow.CompressedInputStream(stream, "zstd")
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(stream)
    if start.startswith(b"\xfd7zXZ"):
        return lzma.open(stream)
    return bz2.open(stream) if start.startswith(b"BZh") else stream


def main(root: str, spare_bytes: str, *lower: str) -> None:
    os.umask(0o022)
    unpacker = Unpacker(Path(root), int(spare_bytes), [Path(layer) for layer in lower])
    stream = _Hashed(_decompressed(io.BufferedReader(io.FileIO(0))))
    with tarfile.open(fileobj=stream, mode="r|", bufsize=BUFFER_BYTES) as layer:
        unpacker.unpack(layer)
    while stream.read(BUFFER_BYTES):  # The padding counts towards the digest.
        pass
    print(f"sha256:{stream.hash.hexdigest()}", unpacker.uses_lower)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        sys.exit(str(error))
