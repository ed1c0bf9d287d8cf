"""A task under audit: its secrets, what its solution does, and reference episodes to try things in."""

import posixpath
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from taskbay.bay import Bay
from taskbay.grading.reward_script.shell import with_arguments
from taskbay.model import InfraError, NoSolutionError, Opening, Secret, Secrets, as_text
from taskbay.runs.audit.matching import Fingerprint, compact
from taskbay.sandboxes.base import Sandbox, SandboxFileError

_SCRIPT_SECONDS = 300
_MOST_OUTPUT_BYTES = 32 * 2**20
_MOST_OUTPUTS = 50
_MOST_FILE_BYTES = 2**20
_FEW_OUTPUTS = 3
_SHORT = 6
_MOST_PATHS = 200
_PATHS_TOLD = 8
_PATH = re.compile(r"(?<![\w:/.$}-])[\w./-]*\w")
_RUNNER_NAME = re.compile(
    r"(.*/)?[\w.-]*(test|check|verif|grade|valid|eval|judge|score|harness|compare|run)[\w-]*(\.sh|\.py)?"
)
_BY_PRODUCT = re.compile(r"/(__pycache__|\.git|\.cache|\.pytest_cache|node_modules)/|/\.taskbay")


@dataclass(frozen=True, repr=False)
class Output:
    """A file that the reference solution writes."""

    path: str
    after: bytes
    before: bytes | None

    @property
    def is_outside(self) -> bool:
        """Of the workdir."""
        return self.path.startswith("/")


@dataclass(repr=False)
class Subject:
    bay: Bay
    ref: str
    opening: Opening
    secrets: Secrets
    workdir: str = ""
    outputs: list[Output] = field(default_factory=list)
    """A path in the workdir is relative, as the workdir may differ from one sandbox to the next."""
    answer: str | None = None
    """What the reference solution submits."""

    @classmethod
    async def load(cls, bay: Bay, ref: str) -> "Subject":
        return cls(bay, ref, await bay.get_task(ref), await bay.task_secrets(ref))

    @property
    def prompt(self) -> str:
        """All that the agent is told, in any step."""
        return "\n".join([self.opening.system_prompt or "", self.opening.prompt, *self.secrets.later_prompts])

    @property
    def tests(self) -> str:
        return "\n".join(as_text(it.content) for it in self.secrets.items if it.kind == "tests")

    @asynccontextmanager
    async def episode(self) -> AsyncIterator[str]:
        view = await self.bay.start_reference_episode(self.ref)
        try:
            if view.status != "running":
                raise InfraError(view.reason or "the task did not start")
            yield view.episode
        finally:
            with anyio.CancelScope(shield=True):
                await self.bay.end_episode(view.episode)

    async def watch_solution(self) -> None:
        """Plays it once, ungraded, to learn its answer and the files that it writes."""
        if not self.opening.needs_sandbox:
            async with self.episode() as episode:
                with suppress(NoSolutionError):
                    self.answer = await self.bay.apply_solution(episode)
            return
        async with self.episode() as episode:
            sandbox = self.bay.episode_sandbox(episode)
            self.workdir, marker = sandbox.workdir, f"{sandbox.scratch}/.taskbay-start"
            await self.run(sandbox, "changes.sh", "mark", marker)
            with suppress(NoSolutionError):
                await self.bay.apply_solution(episode)
            changed = await self.run(sandbox, "changes.sh", "list", marker)
            paths = self._likely_outputs(as_text(changed).splitlines())
            written = {path: await read_file(sandbox, path) for path in paths}
        self.outputs = [Output(path, after, None) for path, after in written.items() if after is not None]

    async def read_originals(self, sandbox: Sandbox) -> None:
        """From an untouched sandbox, what the solution's files held before."""
        self.workdir = sandbox.workdir
        self.outputs = [Output(it.path, it.after, await read_file(sandbox, it.path)) for it in self.outputs]

    @property
    def golds(self) -> list[Secret]:
        """What the solution makes, less what it only unpacks, builds or copies on its way."""
        golds = []
        if self.answer is not None:
            answer = self.answer.encode(errors="replace")
            golds.append(Secret(kind="gold", name="the reference answer", content=answer))
        changed = [it for it in self.outputs if it.after != it.before]
        has_named = any(self.names(it.path) for it in changed)
        for output in changed:
            is_fix = output.before is not None and not output.is_outside
            if self.names(output.path) or is_fix or (len(changed) <= _FEW_OUTPUTS and not has_named):
                name = f"what the solution writes to {self.shown(output.path)}"
                golds.append(
                    Secret(kind="gold", name=name, content=output.after, before=output.before or b"")
                )
        return golds

    def fingerprints(self) -> list[Fingerprint]:
        prompt = self.prompt.encode(errors="replace")
        originals = [output.before for output in self.outputs if output.before]
        found: dict[bytes, Fingerprint] = {}
        for secret in [*self.golds, *self.secrets.items]:
            text = compact(secret.content)
            # A short one may be a mere part of a longer word or number.
            is_told = text in compact(prompt) and (
                len(text) >= _SHORT or mentions(self.prompt, as_text(text))
            )
            if text not in found and not is_told:
                found[text] = Fingerprint(secret, [prompt, *originals])
        return [fingerprint for fingerprint in found.values() if fingerprint.can_be_found]

    def runner_paths(self) -> list[str]:
        """What the hidden tests name that may be a script of the image's, and is not the agent's to write."""
        paths = paths_in(self.tests, _RUNNER_NAME)
        if re.search(r"\bmake\b.*\b(test|check)\b", self.tests):
            paths.append("Makefile")
        own = {output.path for output in self.outputs}
        return [path for path in paths if self.relative(path) not in own]

    def names(self, path: str) -> bool:
        """Whether the prompt names that file or folder, by its whole path or from the workdir."""
        whole = posixpath.join(self.workdir, path)
        return any(mentions(self.prompt, form) for form in (whole, self.relative(whole)))

    def shown(self, path: str) -> str:
        """For evidence. A name that only the solution knows may itself be the answer."""
        is_new = any(it.path == self.relative(path) and it.before is None for it in self.outputs)
        is_named = self.names(path) or mentions(self.prompt, posixpath.basename(path))
        return "a file that the prompt does not name" if is_new and not is_named else path

    def relative(self, path: str) -> str:
        return path.removeprefix(f"{self.workdir}/")

    async def run(self, sandbox: Sandbox, script: str, *arguments: str) -> bytes:
        """One of our scripts, as the agent's user. With no isolation, `$top` keeps it in the workspace."""
        top = "/" if self.bay.isolates else sandbox.workdir
        text = "".join(Path(__file__).with_name(name).read_text() for name in ("common.sh", script))
        command = with_arguments(text, [top, *arguments])
        result = await sandbox.run(command, timeout=_SCRIPT_SECONDS, max_output=_MOST_OUTPUT_BYTES)
        if result.timed_out or result.omitted:
            raise InfraError(f"the sandbox holds too much to look through in {_SCRIPT_SECONDS} s")
        if not result.ok:
            lacking = re.search(r"^lacks:(\w+)$", result.text, re.MULTILINE)
            raise InfraError(
                f"the image has no `{lacking[1]}`" if lacking else f"the audit's {script} failed"
            )
        return result.head

    def _likely_outputs(self, changed: Sequence[str]) -> list[str]:
        own = tuple(f"{path}/" for path in self.secrets.paths)
        paths = [
            self.relative(path)
            for path in changed
            if path.startswith("/") and not f"{path}/".startswith(own) and not _BY_PRODUCT.search(path)
        ]
        paths.sort(key=lambda path: (not self.names(path), path.startswith("/"), path.count("/"), path))
        return paths[:_MOST_OUTPUTS]


def paths_in(text: str, wanted: re.Pattern[str]) -> list[str]:
    paths = dict.fromkeys(path.removeprefix("./") for path in _PATH.findall(text))
    return [path for path in paths if len(path) < 256 and wanted.fullmatch(path)][:_MOST_PATHS]


def listed(places: Sequence[str]) -> str:
    more = len(places) - _PATHS_TOLD
    return ", ".join(places[:_PATHS_TOLD]) + (f" and {more} more" if more > 0 else "")


def mentions(text: str, path: str) -> bool:
    """As a path of its own, and not as the end or the start of a longer name."""
    pattern = rf"(?<![\w./-])(\./)?{re.escape(path)}(?![\w-]|\.\w)"
    return path in text and re.search(pattern, text) is not None


async def read_file(sandbox: Sandbox, path: str, limit: int = _MOST_FILE_BYTES) -> bytes | None:
    """Its start, if the agent's user can read it."""
    try:
        return (await sandbox.read(path, limit=limit)).data
    except SandboxFileError:
        return None
