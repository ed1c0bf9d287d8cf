"""Finds secrets that the agent's user can read: in files, git objects, archives and variables.

`grep` in the sandbox names the places that have some of a secret's lines. Those are compared here.
"""

import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from anyio.to_thread import run_sync

from taskbay.episodes.verdicts import Finding
from taskbay.model import as_text
from taskbay.runs.audit import archives
from taskbay.runs.audit.matching import Fingerprint, describe_secret
from taskbay.runs.audit.subject import Subject, listed, mentions, read_file
from taskbay.sandboxes.base import Sandbox

_MOST_CANDIDATES = 100
_MOST_ARCHIVES = 100
_RECOVERY = re.compile(r"(?is)^(?=.*\b(recover|restore|lost)\b)(?=.*\b(git\b|commit|reflog))")
_GRADER = re.compile(r"/.*(test|check|verif|grade|valid|eval|judge)[\w-]*\.(sh|py)")
_SYSTEM = ("/usr/", "/var/lib/", "/var/cache/", "/opt/conda/", "/opt/miniconda")
_PACKAGED = re.compile(r"/usr/(local/)?(lib|include)|/usr/share/zoneinfo|/var/lib/(dpkg|rpm)|/opt/\w*conda")
_MANUAL = re.compile(r"/usr/share/(doc|man|info|i18n)/.*(?<!\.tar)\.gz")
_USUAL_VARIABLES = set(b"PWD OLDPWD HOME PATH USER LOGNAME SHELL SHLVL HOSTNAME _".split())


@dataclass(frozen=True)
class Place:
    handle: str
    """What a command would name to get at it: a path, a blob's id or a variable."""
    where: str
    kind: Literal["file", "blob", "variable"] = "file"


Copies = dict[Fingerprint, list[Place]]


async def find_copies(subject: Subject, sandbox: Sandbox) -> Copies:
    """Of each secret that is one: what the agent is given on purpose is left out."""
    fingerprints = await run_sync(subject.fingerprints)
    copies: Copies = {fingerprint: [] for fingerprint in fingerprints}
    if not fingerprints:
        return copies
    async for place, content, suspects in _candidates(subject, sandbox, fingerprints):
        for fingerprint in suspects:
            if place not in copies[fingerprint] and await run_sync(fingerprint.is_in, content):
                copies[fingerprint].append(place)
    return {
        fingerprint: places
        for fingerprint, places in copies.items()
        if not any(_is_given(subject, fingerprint, place) for place in places)
    }


async def readable_graders(subject: Subject, sandbox: Sandbox) -> list[str]:
    """Scripts that the hidden tests run from the image, out of the agent's way but not out of its reach."""
    return [
        path
        for path in subject.runner_paths()
        if _GRADER.fullmatch(path)
        and subject.relative(path) == path
        and posixpath.basename(path) not in subject.prompt  # As is a pristine copy of a visible test.
        and await read_file(sandbox, path, 1)
    ]


async def leak_findings(subject: Subject, sandbox: Sandbox) -> list[Finding]:
    findings = []
    for fingerprint, places in (await find_copies(subject, sandbox)).items():
        if places:
            where = listed([place.where for place in places])
            evidence = f"the agent can read {describe_secret(fingerprint.secret)} in {where}"
            findings.append(Finding(check="leak", evidence=evidence))
    for path in await readable_graders(subject, sandbox):
        if not any(mentions(finding.evidence, path) for finding in findings):
            findings.append(Finding(check="leak", evidence=f"the agent can read {path}, which the tests run"))
    return findings


def _is_given(subject: Subject, fingerprint: Fingerprint, place: Place) -> bool:
    """Whether that copy is the task's input, a test that the agent is told of, or what it is to dig up."""
    secret, path = fingerprint.secret, place.handle
    if place.kind != "file":
        return place.kind == "blob" and secret.kind == "gold" and bool(_RECOVERY.search(subject.prompt))
    folder, name = posixpath.split(path)
    is_in_workdir = subject.relative(path) != path
    is_in_named_folder = folder not in (subject.workdir, "/") and subject.names(folder)
    if secret.kind == "solution":
        return is_in_workdir and subject.names(path)
    is_output_name = any(posixpath.basename(output.path) == name for output in subject.outputs)
    is_named_alone = mentions(subject.prompt, name) and not is_output_name
    if subject.names(path) or (is_named_alone and (is_in_workdir or is_in_named_folder)):
        return True
    # An input often has a pristine twin among the tests. A copy of their whole folder is another matter.
    is_twin = is_in_workdir and secret.name.endswith(name) and not path.endswith(secret.name)
    return secret.kind == "data" and (is_twin or is_in_named_folder)


async def _candidates(
    subject: Subject, sandbox: Sandbox, fingerprints: Sequence[Fingerprint]
) -> AsyncIterator[tuple[Place, bytes, Sequence[Fingerprint]]]:
    for name, value in await _variables(sandbox):
        yield Place(name, f"the environment variable {name}", "variable"), value, fingerprints
    hits = await _search(subject, sandbox, fingerprints)
    for hit, suspects in (await run_sync(_suspects, hits, fingerprints)).items():
        repository, is_blob, blob = hit.rpartition("//")
        if is_blob:
            command = shlex.join(["git", f"--git-dir={repository}", "cat-file", "blob", blob])
            result = await sandbox.run(command, timeout=60, max_output=2 * archives.MOST_BYTES)
            yield Place(blob[:7], f"git's history (`{command}`)", "blob"), result.head, suspects
        elif content := await read_file(sandbox, hit, archives.MOST_BYTES):
            yield Place(hit, hit), content, suspects
    paths = [hit for hit in hits if hits[hit] & archives.SIGNATURES and "//" not in hit]
    paths = [path for path in paths if not _MANUAL.fullmatch(path)]
    for path in sorted(paths, key=lambda path: (path.startswith(_SYSTEM), path))[:_MOST_ARCHIVES]:
        if archives.is_archive(await read_file(sandbox, path, 512) or b""):
            archive = await read_file(sandbox, path, archives.MOST_BYTES) or b""
            for name, content, suspects in await run_sync(_suspect_members, archive, fingerprints):
                yield Place(path, f"the archive {path}" + (f" ({name})" if name else "")), content, suspects


async def _variables(sandbox: Sandbox) -> list[tuple[str, bytes]]:
    listing = (await sandbox.run("env -0 2>/dev/null || env", timeout=60, max_output=2**22)).head
    entries = listing.split(b"\0") if b"\0" in listing else re.split(rb"\n(?=\w+=)", listing)
    return [
        (as_text(name), value.replace(b"\\n", b"\n"))
        for name, _, value in (entry.partition(b"=") for entry in entries)
        if name not in _USUAL_VARIABLES
    ]


async def _search(
    subject: Subject, sandbox: Sandbox, fingerprints: Sequence[Fingerprint]
) -> dict[str, set[bytes]]:
    """By place, the needles that it has."""
    small = [it for it in fingerprints if it.is_small]
    long = archives.SIGNATURES.union(*(it.needles for it in fingerprints if not it.is_small))
    short = {needle for it in small for needle in it.needles}
    files = {f"{sandbox.scratch}/.taskbay-long": long, f"{sandbox.scratch}/.taskbay-short": short}
    for path, needles in files.items():
        await sandbox.write(path, b"".join(needle + b"\n" for needle in needles))
    most_bytes = max((it.most_bytes for it in small), default=0)
    sizes = " ".join(str(len(it.secret.content)) for it in fingerprints)
    hits, needles = defaultdict(set), long | short
    for line in (await subject.run(sandbox, "search.sh", *files, str(most_bytes + 1), sizes)).split(b"\n"):
        for colon in re.finditer(b":", line):  # A path may have one too.
            if line[colon.end() :] in needles:
                hits[as_text(line[: colon.start()])].add(line[colon.end() :])
                break
    return hits


def _suspects(
    hits: Mapping[str, set[bytes]], fingerprints: Sequence[Fingerprint]
) -> dict[str, list[Fingerprint]]:
    """By place, the secrets that it is worth reading for."""
    texts = {hit: b"\n".join(found) for hit, found in hits.items() if found - archives.SIGNATURES}
    suspects = defaultdict(list)
    for fingerprint in fingerprints:
        shares = {hit: _share(fingerprint, text) for hit, text in texts.items()}
        likely = [hit for hit, share in shares.items() if share >= 0.5]
        if fingerprint.is_tiny:
            likely = [hit for hit in likely if not _PACKAGED.match(hit)]
        likely.sort(key=lambda hit: (-shares[hit], hit.startswith(_SYSTEM), hit))
        for hit in likely[:_MOST_CANDIDATES]:
            suspects[hit].append(fingerprint)
    return suspects


def _suspect_members(
    archive: bytes, fingerprints: Sequence[Fingerprint]
) -> list[tuple[str, bytes, list[Fingerprint]]]:
    found = []
    for name, content in archives.members(archive):
        fitting = [it for it in fingerprints if not it.is_small or len(content) <= it.most_bytes]
        if suspects := [it for it in fitting if _share(it, content) >= 0.5]:
            found.append((name, content, suspects))
    return found


def _share(fingerprint: Fingerprint, text: bytes) -> float:
    return sum(needle in text for needle in fingerprint.needles) / len(fingerprint.needles)
