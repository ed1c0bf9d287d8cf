"""Turns Docker's `USER[:GROUP]` into the ids that a runtime takes."""

from collections.abc import Sequence
from pathlib import Path

from taskbay.model import Frozen, InfraError, as_text
from taskbay.sandboxes.images import overlay

MAX_DATABASE_BYTES = 2**20


class User(Frozen):
    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    home: str = "/"


def find_user(user: str, passwd: bytes, group: bytes) -> User:
    """By the contents of /etc/passwd and /etc/group. An id needs no entry there, and a name does."""
    name, _, group_name = user.partition(":")
    name = "0" if name in ("", "root") else name
    accounts = [row for row in _rows(passwd, 6) if _is_id(row[3])]
    if account := _find(accounts, name):
        name, uid, gid, home = account[0], int(account[2]), int(account[3]), account[5] or "/"
    elif _is_id(name):
        uid, gid, home = int(name), 0, "/"
    else:
        raise InfraError(f"the image has no user {name!r}")
    groups = _rows(group, 4)
    if not group_name:
        others = [int(row[2]) for row in groups if name in row[3].split(",")]
        return User(uid=uid, gid=gid, groups=(gid, *others), home=home)
    if _is_id(group_name):
        gid = int(group_name)
    elif named := _find(groups, group_name):
        gid = int(named[2])
    else:
        raise InfraError(f"the image has no group {group_name!r}")
    return User(uid=uid, gid=gid, groups=(gid,), home=home)


def image_user(user: str, layers: Sequence[Path]) -> User:
    return find_user(user, _database(layers, "passwd"), _database(layers, "group"))


def _database(layers: Sequence[Path], name: str) -> bytes:
    """The topmost layer's. No link is followed, as it would lead to the host's files."""
    for path in overlay.find(layers[::-1], ("etc", name))[:1]:
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                return file.read(MAX_DATABASE_BYTES)
    return b""


def _rows(database: bytes, fields: int) -> list[list[str]]:
    rows = [line.strip().split(":") for line in as_text(database).split("\n")]
    return [row for row in rows if len(row) >= fields and _is_id(row[2])]


def _find(rows: list[list[str]], name: str) -> list[str] | None:
    column = 2 if _is_id(name) else 0
    return next((row for row in rows if row[column] == name), None)


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= 10 and int(text) < 2**31
