"""Runs the tests in a sandbox, once, and reads a reward that they, and not the agent, have written.

Against processes that the agent left running:

- A reward file is left as bait, and they are all ended if they touch it.
- /tests and /logs/verifier are emptied.
- Where the tests allow it, the reward files become links that only the verifier's processes can follow.
- If another process could still have written the reward, bait is left again. Touching it means no reward.

One that writes once, at the right moment, gets through. Only a separate verifier rules that out.
"""

import io
import json
import math
import re
import secrets
import shlex
import statistics
import tarfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import anyio

from taskbay.grading.faults import Fault, GradingError, Run
from taskbay.grading.machine import run_in_time
from taskbay.grading.reward_script import shell
from taskbay.grading.reward_script.output import read_output
from taskbay.grading.reward_script.shell import LIST_ORPHANS, ROOT, reported, run_as_root
from taskbay.model import printable
from taskbay.sandboxes.base import Sandbox, SandboxFileError, SandboxFileMissingError

LOGS = "/logs/verifier"
LOG_NAME = "test-stdout.txt"
_SCRIPT = "/tests/test.sh"
_VERIFY = Path(__file__).with_name("verify.sh").read_text() + LIST_ORPHANS
_BAIT = Path(__file__).with_name("bait.sh").read_text()
_MAX_LOG_BYTES = 2**20
_MAX_PARSED_BYTES = 16 * 2**20
_REWARD_PATHS = ("/logs/verifier/reward.txt", "/logs/verifier/reward.json")
# With these, a redirect may be carried out by a shell that lacks the descriptor, or a glob meet the links.
_HAZARDS = re.compile(r"<<|\b(exec|sudo)\b|\b7[<>]|verifier\S*/\*")
# As apt, curl, wget, git, pip, uv and npm put it.
_FAILED_DOWNLOAD = re.compile(
    rb"Temporary failure (resolving|in name resolution)|Could not resolve host|unable to resolve host address"
    rb"|Failed to (fetch|download)|Failed to establish a new connection: \[Errno -|Network is unreachable"
    rb"|HTTPSConnectionPool|EAI_AGAIN|npm (ERR!|error) network"
)
Metrics = dict[str, float]
_MAX_REWARD_BYTES = 2**20


@dataclass(frozen=True)
class Verifier:
    sandbox: Sandbox
    tests: Sequence[bytes]
    """The archives that make up /tests. There are none if the image holds it."""
    timeout: float
    has_network: bool
    is_shared: bool = True
    """Whether the agent has worked in this sandbox."""
    user: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    own_processes: Collection[str] = ()
    reward_key: str | None = None
    script_name: str = "test.sh"
    """The task's own script, if test.sh is a wrapper of ours or there is none."""
    output_parser: str | None = None
    """With one, the reward is read from what that script prints, and from no file."""

    async def verify(self) -> Run:
        """`info` has `test_seconds`, `metrics`, and `raw_metrics` as Harbor reads them, as far as known."""
        if self.output_parser:
            run = await self._run_and_parse(self.output_parser)
            if run.has_verdict:
                return run
        else:
            try:
                return replace(await self._run_tests(), files={LOG_NAME: await self._log()})
            except GradingError as error:
                run = error.as_run(files={LOG_NAME: await self._log()})
        # A separate verifier gets a second try in a fresh sandbox instead.
        if self.is_shared and self.has_network and _FAILED_DOWNLOAD.search(run.files[LOG_NAME]):
            return replace(run, reason=f"{run.reason}, after a download failed", failure=Fault.MACHINERY)
        return run

    async def _run_and_parse(self, parser: str) -> Run:
        """The output comes straight to us, so there is no file for another process to write."""
        command = f"bash /tests/{self.script_name}"
        options = {"user": self.user, "env": self.env, "max_output": _MAX_PARSED_BYTES}
        try:
            await shell.clear(self.sandbox, *self._folders)
            await self._install()
            started = anyio.current_time()
            result = await run_in_time(
                self.sandbox, command, timeout=self.timeout, what="the verifier", **options
            )
        except GradingError as error:
            return error.as_run(files={LOG_NAME: error.output.encode()[-_MAX_LOG_BYTES:]})
        seconds = round(anyio.current_time() - started, 3)
        if result.omitted or result.exit_code is None:  # A failure may be in the part that is missing.
            run = Run(0, "the tests' output is too long, or was cut off", Fault.NO_VERDICT)
        else:
            run = await anyio.to_thread.run_sync(read_output, parser, result.text)
        log = result.text.encode()[-_MAX_LOG_BYTES:]
        return replace(run, info={**run.info, "test_seconds": seconds}, files={LOG_NAME: log})

    async def _run_tests(self) -> Run:
        """What the agent left running may be under test, so it stays unless it writes rewards."""
        note, guard = None, []
        before, is_cleared = await shell.clear_if_quiet(self.sandbox, self.own_processes, *self._folders)
        has_leftovers = self.is_shared and bool(before.difference(self.own_processes))
        if has_leftovers:
            if await anyio.to_thread.run_sync(can_write_through_links, self.tests, self.script_name):
                guard = [f"{LOGS}/.{secrets.token_hex(8)}"]
            if await self._takes_bait(tenths=2 if guard else 10):
                await self.sandbox.kill_processes()
                note = "a background process was writing the reward file, so all were ended before grading"
        if has_leftovers or not is_cleared:
            await shell.clear(self.sandbox, *self._folders)
        mentions_json = await self._install()

        started, command = anyio.current_time(), shell.with_arguments(_VERIFY, guard)
        result = await run_in_time(
            self.sandbox, command, timeout=self.timeout, what="the verifier", user=self.user, env=self.env
        )
        seconds = round(anyio.current_time() - started, 3)

        facts = result.text.split()
        is_guarded = bool(guard) and "links-intact" in facts
        doubts_json = "json-is-older" in facts and not mentions_json
        run = await self._read_reward(guard if is_guarded else [LOGS, *guard], doubts_json)
        run = replace(run, reason=run.reason or note, info={**run.info, "test_seconds": seconds})
        newcomers = set(reported(result, "orphan")) - before
        could_forge = newcomers or (has_leftovers and not is_guarded)
        if could_forge and await self._takes_bait(tenths=10):
            reason = "a process kept rewriting the reward file"
            return Run(0, reason, Fault.NO_VERDICT, {**run.info, "metrics": {}})
        return run

    @property
    def _folders(self) -> list[str]:
        """Those that are emptied of whatever was planted."""
        return [LOGS, "/tests"] if self.tests else [LOGS]

    async def _install(self) -> bool:
        """Puts the tests in place, and says whether they mention reward.json."""
        try:
            for archive in self.tests:
                await shell.upload(self.sandbox, archive, "/tests")
            if self.tests:
                return any(b"reward.json" in archive for archive in self.tests)
            script = (await self.sandbox.read(_SCRIPT, user=ROOT)).data
            if shell.was_saved_on_windows(script):
                await self.sandbox.write(_SCRIPT, shell.as_unix(script), user=ROOT)
        except SandboxFileError as error:
            raise GradingError(f"{_SCRIPT} could not be put in place") from error
        search = await run_as_root(self.sandbox, f"chmod +x {_SCRIPT}; grep -rqF reward.json /tests")
        return search.exit_code != 1

    async def _takes_bait(self, tenths: int) -> bool:
        return not (await run_as_root(self.sandbox, _BAIT, str(tenths))).ok

    async def _read_reward(self, folders: Sequence[str], doubts_json: bool) -> Run:
        """reward.json wins, but reward.txt supplies the reward where that names none among its metrics."""
        from_json, from_text = await self._metrics("reward.json", folders), {}
        try:
            from_text = await self._metrics("reward.txt", folders)
        except GradingError:
            if not from_json:
                raise
        raw = metrics = from_json or from_text
        note = None
        if not metrics:
            raise GradingError(f"the verifier wrote neither reward.txt nor reward.json in {LOGS}")
        if headline(metrics, None) is None:
            metrics = from_text | from_json
        if doubts_json and from_text and headline(metrics, None) != from_text["reward"]:
            metrics, note = from_text, "reward.json is not the verifier's: ignored"
        info = {"metrics": metrics, "raw_metrics": raw}
        if (reward := headline(metrics, self.reward_key)) is None:
            return Run(0, missing_key_reason(metrics, self.reward_key), Fault.NO_VERDICT, info)
        return Run(reward, note, info=info)

    async def _metrics(self, name: str, folders: Sequence[str]) -> Metrics:
        """Empty if there is no such file."""
        for folder in folders:
            try:
                chunk = await self.sandbox.read(f"{folder}/{name}", limit=_MAX_REWARD_BYTES + 1, user=ROOT)
            except SandboxFileError as error:
                if folder == folders[-1] and not isinstance(error, SandboxFileMissingError):
                    raise GradingError(f"{name} is not a readable file") from error
            else:
                return parse_metrics(name, chunk.data)
        return {}

    async def _log(self) -> bytes:
        """The end of the tests' output."""
        path = f"{LOGS}/{LOG_NAME}"
        with suppress(SandboxFileError):
            chunk = await self.sandbox.read(path, limit=_MAX_LOG_BYTES, user=ROOT)
            if (start := chunk.file_size - _MAX_LOG_BYTES) > 0:
                chunk = await self.sandbox.read(path, offset=start, limit=_MAX_LOG_BYTES, user=ROOT)
            return chunk.data
        return b""


def can_write_through_links(archives: Sequence[bytes], script_name: str) -> bool:
    """Whether the tests touch the reward files only by redirects in their main script. In doubt, no.

    `cp`, and a program that was started without the inherited descriptors, fail on `verify.sh`'s links.
    """
    script = ""
    for archive in archives:
        with tarfile.open(fileobj=io.BytesIO(archive)) as members:
            for member in members:
                content = file.read() if member.isfile() and (file := members.extractfile(member)) else b""
                if member.name == script_name:
                    script = content.decode("latin-1")
                elif member.name != "test.sh" and re.search(rb"reward\.(txt|json)|/logs/verifier", content):
                    return False
    code = re.sub(r"(?m)^\s*#.*", "", script)
    lexer = shlex.shlex(code, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        redirects = sum(sign in (">", ">>") and path in _REWARD_PATHS for sign, path in pairwise(lexer))
    except ValueError:
        return False
    return 0 < redirects == len(re.findall(r"reward[.*]", code)) and not _HAZARDS.search(code)


def parse_metrics(name: str, data: bytes) -> Metrics:
    """Raises `GradingError`, which quotes nothing of the file."""
    if len(data) > _MAX_REWARD_BYTES:
        raise GradingError(f"{name} is over {_MAX_REWARD_BYTES:,} bytes")
    text = data.decode("utf-8-sig", errors="replace").strip()
    if not text:
        raise GradingError(f"{name} is empty")
    is_json = name.endswith(".json")
    try:
        values = json.loads(text) if is_json else {"reward": float(text)}
        if not isinstance(values, dict) or not all(isinstance(it, int | float) for it in values.values()):
            raise ValueError
        metrics = {printable(key): float(value) for key, value in values.items()}
    except (ValueError, OverflowError, RecursionError) as error:
        expected = "a flat JSON object of numbers" if is_json else "a number"
        raise GradingError(f"{name} is not {expected}") from error
    if not metrics:
        raise GradingError(f"{name} holds no metric")
    if not all(map(math.isfinite, metrics.values())):
        raise GradingError(f"{name} holds NaN or infinity")
    return metrics


def headline(metrics: Metrics, reward_key: str | None) -> float | None:
    """The reward among the metrics, if it is clear which one that is. A failed step has none, and earns 0."""
    if not metrics:
        return 0.0
    if reward_key is None and len(metrics) == 1:
        return next(iter(metrics.values()))
    return metrics.get(reward_key or "reward")


def missing_key_reason(metrics: Metrics, reward_key: str | None) -> str:
    return (
        f"reward.json has no key {reward_key or 'reward'!r}: choose among its metrics "
        f"({', '.join(list(metrics)[:20])}) with `-o reward_key=NAME`"
    )


def combine(steps: Sequence[Metrics], strategy: str) -> Metrics:
    if strategy == "final":
        return steps[-1]
    keys = dict.fromkeys(key for step in steps for key in step)
    return {key: statistics.mean(step.get(key, 0.0) for step in steps) for key in keys}
