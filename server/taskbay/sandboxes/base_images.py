"""Which images a sandbox starts from, read from its Dockerfile without an engine."""

import re
from collections.abc import Iterator, Mapping

from taskbay.sandboxes.base import Build, SandboxSpec

_HERE_DOCUMENT = re.compile(r"""(?<!\S)\d*<<-?(["']?)([A-Za-z_][\w.-]*)\1""")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::?([-+])([^}]*))?\}")
_ASSIGNMENT = re.compile(r"""(\w+)(?:=("[^"]*"|'[^']*'|\S*))?""")
_LEADING_FLAGS = re.compile(r"(--\S+\s+)*")


def base_images(spec: SandboxSpec) -> list[str]:
    """Of the sandbox and its side services. Raises `OSError` if a Dockerfile cannot be read."""
    images = [spec.image] if isinstance(spec.image, str) else list(_pulled_by(spec.image))
    for service in spec.services:
        images += base_images(service.spec)
    return list(dict.fromkeys(images))


def instructions(dockerfile: str) -> Iterator[tuple[str, str, str]]:
    """Each one's keyword, flags and arguments, less comments and the bodies of here-documents."""
    escape = "`" if re.match(r"(#.*=.*\n)*#\s*escape\s*=\s*`", dockerfile, re.IGNORECASE) else "\\"
    lines, begun = iter(dockerfile.split("\n")), ""
    for line in map(str.rstrip, lines):
        if not line or line.lstrip().startswith("#"):
            continue
        if line.endswith(escape):
            begun += line[:-1]
            continue
        words, begun = (begun + line).split(None, 1), ""
        if len(words) < 2:
            continue
        keyword, rest = words[0].upper(), words[1]
        if keyword in ("RUN", "COPY", "ADD"):
            _skip_here_documents(rest, lines)
        arguments = _LEADING_FLAGS.sub("", rest, count=1)
        yield keyword, rest.removesuffix(arguments), arguments


def _skip_here_documents(instruction: str, lines: Iterator[str]) -> None:
    unquoted = re.sub(r"""(?<![<-])("[^"]*"|'[^']*')|(<<\S+)""", lambda found: found[2] or "", instruction)
    for _, delimiter in _HERE_DOCUMENT.findall(unquoted):
        for line in lines:
            if line.strip() == delimiter:
                break


def _pulled_by(build: Build) -> Iterator[str]:
    """A name that only the builder can work out, as with `$TARGETARCH`, is left out."""
    dockerfile = (build.context / build.dockerfile).read_text("utf-8-sig", errors="replace")
    arguments: dict[str, str] = {}
    stages: list[str] = []
    named = []
    for keyword, flags, rest in instructions(dockerfile):
        if keyword == "ARG" and not stages:  # Only these reach a FROM line.
            for name, default in _ASSIGNMENT.findall(rest):
                if name in build.args or default:
                    arguments[name] = build.args.get(name, _expanded(default.strip("\"'"), arguments))
        elif keyword == "FROM":
            if build.target and build.target.lower() in stages:
                break
            image, *alias = rest.split()
            image = _expanded(image.strip("\"'"), arguments)
            if image.lower() not in stages:
                yield from _if_image(image)
            stages.append(alias[-1].lower() if alias else "")
        else:
            named += re.findall(r"\bfrom=([^\s,]+)", flags)
    for source in named:
        if source.lower() not in stages and not source.isdigit():
            yield from _if_image(source)


def _if_image(name: str) -> list[str]:
    return [] if name in ("", "scratch") or "$" in name else [name]


def _expanded(text: str, values: Mapping[str, str]) -> str:
    def fill(variable: re.Match[str]) -> str:
        bare, braced, operator, operand = variable.groups()
        name = bare or braced
        if name not in values and name.startswith(("TARGET", "BUILD")):
            return variable[0]
        value = values.get(name, "")
        if operator == "+":
            return operand if value else ""
        return value or operand or ""

    return _VARIABLE.sub(fill, text)
