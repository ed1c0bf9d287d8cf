"""The little that we need to know of a patch before git reads it."""

import codecs
import re

_QUOTED = r'"(?:[^"\\\n]|\\.)*"'
_GIT_HEADER = re.compile(rf"diff --git ({_QUOTED}|a/.*?) ({_QUOTED}|b/.*)")
_HUNK = re.compile(r"@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@")
_SECTION = re.compile(rb"^(?=diff --git )", re.MULTILINE)
_DATALESS = re.compile(
    rb"^Binary files .* differ\r?$"
    rb"|^@@ -[01](?:,[01])? \+[01](?:,[01])? @@\r?\n[-+]Subproject commit [0-9a-f]{40}",
    re.MULTILINE,
)


def touched_paths(patch: str) -> list[str]:
    """Every path on either side of a git or plain unified diff, in order."""
    paths: list[str] = []
    lines_left = 0
    for line in patch.split("\n"):
        if lines_left > 0 and line[:1] in ("", " ", "+", "-", "\\"):
            # A removed line may itself begin with "-- ". Context lines count on both sides.
            lines_left -= {"+": 1, "-": 1, "\\": 0}.get(line[:1], 2)
        elif hunk := _HUNK.match(line):
            lines_left = int(hunk[1] or 1) + int(hunk[2] or 1)
        else:
            lines_left = 0
            paths += map(_path, _names(line.removesuffix("\r")))
    return list(dict.fromkeys(paths))


def added_paths(patch: str) -> list[str]:
    sections = re.split(r"^(?=diff --git )", patch, flags=re.MULTILINE)
    return [path for section in sections if "\nnew file mode " in section for path in touched_paths(section)]


def applicable(patch: bytes) -> bytes:
    """`patch` with a final newline, less the binaries and submodules that it mentions but does not hold."""
    kept = b"".join(section for section in _SECTION.split(patch) if not _DATALESS.search(section))
    if not kept.strip():
        return b""
    return kept if kept.endswith(b"\n") else kept + b"\n"


def _names(line: str) -> list[str]:
    if header := _GIT_HEADER.fullmatch(line):
        return list(header.groups())
    if line.startswith(("--- ", "+++ ")) and (name := line[4:].partition("\t")[0]) != "/dev/null":
        return [name]
    return []


def _path(name: str) -> str:
    if name.startswith('"') and name.endswith('"'):
        unescaped = codecs.decode(name[1:-1].encode(errors="replace"), "unicode_escape", "replace")
        name = unescaped.encode("latin-1", "replace").decode(errors="replace")
    return name.partition("/")[2] or name
