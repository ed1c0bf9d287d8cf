"""What an agent must not see of a task, in one form for every format, so that `audit` can look for it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

from pydantic import SecretBytes, SecretStr

from taskbay.model import Key, Secret, SecretKind, Secrets, Task

_GOLD_NAME = re.compile(r"expect|answer|gold|truth|reference|secret", re.IGNORECASE)
_TESTS_NAME = re.compile(r"test|verif|check|grade|eval|solution", re.IGNORECASE)
_CODE = re.compile(r".*\.(sh|py|js|ts|rb|pl|go|rs|c|cpp|java|r|sql|patch|diff)", re.IGNORECASE)
_FEWEST_ADDED_LINES = 3


@runtime_checkable
class HasSecrets(Protocol):
    def secrets(self, task: Task, key: Any) -> Secrets:
        """Without it, every text in the key counts, and its field's name says as what."""


def _kind_by_name(name: str) -> SecretKind:
    if _GOLD_NAME.search(name):
        return "gold"
    return "tests" if _TESTS_NAME.search(name) else "data"


def file_secret(folder: str, name: str, content: bytes) -> Secret:
    """Of a file in the folder `solution` or `tests`. Its name says what it is likely to be."""
    kind = _kind_by_name(name)
    if not _CODE.fullmatch(name):
        kind = "gold" if kind == "gold" else "data"
    elif folder == "solution":
        kind = "solution"
    elif kind == "gold":
        kind = "tests"
    return Secret(kind=kind, name=f"{folder}/{name}", content=content)


def secrets_in(key: Key) -> Secrets:
    """Every text in `key`, however deep."""
    found: list[Secret] = []
    for field, value in key.model_dump(warnings=False).items():
        kind = "solution" if "solution" in field else _kind_by_name(field)
        for content in _texts(value):
            found.append(Secret(kind=kind, name=f"the key's {field}", content=content))
    return Secrets(items=tuple(found))


def patch_secrets(kind: SecretKind, name: str, patch: str) -> Iterator[Secret]:
    """The patch as a file, and what it makes of each file that it adds to."""
    yield Secret(kind=kind, name=name, content=patch.encode(errors="replace"))
    for section in re.split(rb"(?m)^\+\+\+ .*\n", patch.encode(errors="replace"))[1:]:
        lines = [line for line in section.split(b"\n") if not line.startswith(b"--- ")]
        if sum(line.startswith(b"+") for line in lines) >= _FEWEST_ADDED_LINES:
            after = b"\n".join(line[1:] for line in lines if line.startswith((b" ", b"+")))
            before = b"\n".join(line[1:] for line in lines if line.startswith((b" ", b"-")))
            yield Secret(kind=kind, name=name, content=after, before=before)


def _texts(value: object) -> Iterator[bytes]:
    if isinstance(value, SecretStr | SecretBytes):
        value = value.get_secret_value()
    if isinstance(value, str):
        yield value.encode(errors="replace")
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield str(value).encode()
    elif isinstance(value, Mapping | list | tuple | set | frozenset):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
