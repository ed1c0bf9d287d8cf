"""What a Dockerfile needs of its builder, and the images that it starts from."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from taskbay.model import InfraError, as_text
from taskbay.sandboxes.base import Build

# The first engines whose own BuildKit has `RUN --mount`, and here-documents.
MOUNTS_SINCE, HERE_DOCUMENTS_SINCE = 20, 23
_CLASSIC_FLAGS = ("--from", "--chown")
_EARLY_FLAGS = ("--mount", "--chmod")
_DIRECTIVE = re.compile(r"\s*#\s*(\w+)\s*=\s*(\S+)\s*")
_STANDARD_SYNTAX = re.compile(r"(docker\.io/)?docker/dockerfile\b")
_PLATFORM_ARGUMENT = re.compile(r"\b(?:TARGET|BUILD)(?:PLATFORM|OS|ARCH|VARIANT)\b")
# Quoted text is matched too, so that a `<<` within it is passed over.
_HERE_DOCUMENT = re.compile(r"""(?<!\S)\d*<<-?\s*["']?([^\s"'<]+)["']?|\\.|"(?:\\.|[^"\\])*"|'[^']*'""")


@dataclass(frozen=True)
class Need:
    """Something that the classic builder refuses, or gets wrong in silence."""

    feature: str
    since: int = MOUNTS_SINCE
    """The first major version of the engine that has it."""


@dataclass(frozen=True)
class Instruction:
    keyword: str
    flags: tuple[str, ...]
    arguments: str
    has_here_document: bool


class Dockerfile:
    def __init__(self, build: Build) -> None:
        self.path = build.context / build.dockerfile
        try:
            self.content = self.path.read_bytes()
        except OSError as error:
            raise InfraError(f"the image cannot be built: {self.path}: {error.strerror}") from error
        lines = as_text(self.content).removeprefix("\ufeff").replace("\r\n", "\n").split("\n")
        self._directives = _directives(lines)
        self._instructions = list(_instructions(lines, self._directives.get("escape", "\\")))

    def need(self) -> Need | None:
        """The one that takes the newest engine. None if the classic builder gives the same image."""
        need = max(self._needs(), key=lambda need: need.since, default=None)
        if need and "syntax" in self._directives:
            return Need(need.feature)  # BuildKit fetches the named reader, and does not use its own.
        return need

    def bases(self) -> list[str]:
        """Those that are named outright, with no variable."""
        bases, stages = [], {"scratch"}
        for instruction in self._instructions:
            if instruction.keyword == "FROM" and (words := instruction.arguments.split()):
                if words[0].lower() not in stages and "$" not in words[0]:
                    bases.append(words[0])
                stages.update(word.lower() for word in words[2:])
        return bases

    def _needs(self) -> Iterator[Need]:
        syntax = self._directives.get("syntax")
        if syntax and not _STANDARD_SYNTAX.match(syntax):
            yield Need(f"the syntax {syntax}")
        if self.path.with_name(f"{self.path.name}.dockerignore").exists():
            yield Need(f"{self.path.name}.dockerignore")
        for instruction in self._instructions:
            if instruction.has_here_document:
                yield Need("a here-document", HERE_DOCUMENTS_SINCE)
            if instruction.keyword in ("RUN", "COPY", "ADD"):
                for flag in instruction.flags:
                    if (name := flag.partition("=")[0]) not in _CLASSIC_FLAGS:
                        since = MOUNTS_SINCE if name in _EARLY_FLAGS else HERE_DOCUMENTS_SINCE
                        yield Need(f"{instruction.keyword} {name}", since)
            if instruction.keyword in ("ARG", "FROM"):
                words = " ".join([*instruction.flags, instruction.arguments])
                yield from map(Need, _PLATFORM_ARGUMENT.findall(words))


def _directives(lines: list[str]) -> dict[str, str]:
    """They count only at the very top."""
    directives = {}
    for line in lines:
        if not (found := _DIRECTIVE.fullmatch(line)):
            break
        directives[found[1].lower()] = found[2]
    return directives


def _instructions(lines: list[str], escape: str) -> Iterator[Instruction]:
    position, text = 0, ""
    while position < len(lines):
        line = lines[position].rstrip()
        position += 1
        if not line or line.lstrip().startswith("#"):
            continue
        text += line.removesuffix(escape)
        if line.endswith(escape) and any(map(str.strip, lines[position:])):
            continue
        parts = re.match(r"\s*(?:ONBUILD\s+)?(\S*)\s*((?:--\S+\s+)*)(.*)", text, re.IGNORECASE)
        assert parts
        keyword, flags, arguments = parts[1].upper(), parts[2], parts[3]
        body_start = position
        if keyword in ("RUN", "COPY", "ADD"):
            position = _past_here_documents(arguments, lines, position)
        yield Instruction(keyword, tuple(flags.split()), arguments, has_here_document=position > body_start)
        text = ""


def _past_here_documents(arguments: str, lines: list[str], position: int) -> int:
    """A `<<` whose word ends no line is a shift, as in `$((1 << 3))`."""
    for word in filter(None, _HERE_DOCUMENT.findall(arguments)):
        rest = [line.lstrip("\t") for line in lines[position:]]
        if word in rest:
            position += rest.index(word) + 1
    return position
