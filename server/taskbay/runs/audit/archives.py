"""Looks into archives from a sandbox, in memory. They are untrusted, so all is bounded."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

MOST_BYTES = 16 * 2**20
_TAR, _ZIP = b"ustar", b"PK\x03\x04"
_COMPRESSED: dict[bytes, Callable[[io.BytesIO], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh91AY&SY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
SIGNATURES = {_TAR, _ZIP, *_COMPRESSED}


def is_archive(start: bytes) -> bool:
    return start.startswith((_ZIP, *_COMPRESSED)) or start[257:262] == _TAR


def members(archive: bytes) -> Iterator[tuple[str, bytes]]:
    """Names and contents, up to `MOST_BYTES` in all, or up to where it is damaged or encrypted."""
    left = MOST_BYTES
    with suppress(Exception):  # Each of these libraries has several kinds of its own.
        for signature, decompressed in _COMPRESSED.items():
            if archive.startswith(signature):
                archive = decompressed(io.BytesIO(archive)).read(MOST_BYTES)
        if archive.startswith(_ZIP):
            with zipfile.ZipFile(io.BytesIO(archive)) as zipped:
                for name in zipped.namelist():
                    content = zipped.open(name).read(left)
                    left -= len(content)
                    yield name, content
        elif archive[257:262] == _TAR:
            with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
                for member in tar:
                    if member.isfile() and (file := tar.extractfile(member)):
                        content = file.read(left)
                        left -= len(content)
                        yield member.name, content
        else:
            yield "", archive
