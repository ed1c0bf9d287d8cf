"""Grades a stored workspace and its databases: the task's code in a fresh sandbox, then the judge."""

import json
import os
import shlex
import tempfile
from functools import partial
from pathlib import Path

import anyio
from pydantic import ValidationError

from taskbay.adapters.mimo.kinds.base import unpack_work
from taskbay.adapters.mimo.workplace.folder import ANSWER, SecretCheck, SecretRubric, archive, scripts
from taskbay.grading.faults import Fault, GradingError, Run
from taskbay.grading.judge import Judge, judge_work, quote, unit_score
from taskbay.grading.machine import run_in_time
from taskbay.model import Frozen, InfraError, JsonObject, Key, Submission, UngradableError, printable
from taskbay.sandboxes.archives import pack_folder
from taskbay.sandboxes.base import Sandbox, SandboxFileError

WORKSPACE, DATABASES = "workspace.tar", "system.tar"
STEP_SECONDS = 300
PASS_MARK = 0.999
PROTECTION = "src_protect"
_SHORT_EVIDENCE = 3000
# Of the steps' failures, the whole run has the one that is least likely to be the submission's.
_FAILURE_ORDER = (Fault.UNGRADABLE, Fault.STARVED, Fault.NO_VERDICT, Fault.TIMED_OUT)
_QUESTION = """\
You are checking a piece of work against one objective check. Give 1 if the text of the work shows that \
the check is wholly met, and 0 if not. There is no partial credit. Use only that text: if what you need \
is absent, or lies in a part marked as cut or not extracted, give 0.

{evidence}

Check {id}: {question}
It is met when: {anchor}

Reply with one JSON object and nothing else: {{"why": "<one short sentence>", "score": <0 or 1>}}"""


class WorkplaceKey(Key):
    rubric: SecretRubric
    helpers: str
    file_hashes: dict[str, str]
    """Of the documents, tools and databases, so that the key's digest changes with them."""


class _StepOutput(Frozen):
    score: float = 0
    detail: str = ""
    failure: str | None = None
    broken: str | None = None


class Grading:
    """Each step is a run of its own. Unless it has a `failure`, its `reason` may give answers away."""

    def __init__(self, key: WorkplaceKey, judge: Judge, sandbox: Sandbox) -> None:
        self._key = key
        self._checks = key.rubric.items
        self._judge = judge
        self._sandbox = sandbox
        self._results: dict[str, Run] = {}
        self._evidence: dict[str, Run] = {}
        self._shortened: list[str] = []

    async def grade(self, submission: Submission) -> Run:
        await self._install(submission)
        if self._key.rubric.src_protect:
            self._results[PROTECTION] = await self._step("protect")
        await self._run_rules("gate")
        if failed := [id for id, run in self._results.items() if run.reward < PASS_MARK]:
            return self._whole_run(0, f"failed the gate {', '.join(failed)}")
        await self._run_rules("code")
        for name in sorted({name for check in self._of("judge") for name in check.files}):
            self._evidence[name] = await self._step("evidence", name)
        async with anyio.create_task_group() as group:
            for check in self._of("judge"):
                group.start_soon(self._judge_check, check)
        counted = [(check.weight, self._results[check.id].reward) for check in self._checks if check.counts]
        reward = sum(weight * score for weight, score in counted) / sum(weight for weight, _ in counted)
        passed = sum(score >= PASS_MARK for _, score in counted)
        return self._whole_run(round(reward, 4), f"passed {passed} of {len(counted)} checks")

    def _of(self, way: str) -> list[SecretCheck]:
        return [check for check in self._checks if check.way == way]

    async def _install(self, submission: Submission) -> None:
        grader = {
            "grader/_helpers.py": self._key.helpers,
            "grader/check_code.py": self._key.rubric.check_code,
            "grader/protect.json": json.dumps(self._key.rubric.src_protect),
        }
        await self._sandbox.upload(archive({**grader, **scripts("checks")}), ".")
        workspace = submission.files.get(WORKSPACE, b"")
        cleaned = await anyio.to_thread.run_sync(delivered, workspace, submission.answer)
        try:
            await self._sandbox.upload(cleaned, "workspace")
        except SandboxFileError as error:
            raise GradingError(f"the workspace cannot be unpacked: {error}") from error
        if databases := submission.files.get(DATABASES):
            await self._sandbox.upload(databases, "system")
        if cause := (await self._step("ready")).reason:
            raise InfraError(f"the task's checks cannot be run, which needs python3 in its sandbox: {cause}")

    async def _run_rules(self, way: str) -> None:
        code = self._key.rubric.check_code
        for check in self._of(way):
            if "import random" in code or "random." in code:
                self._results[check.id] = Run(0, "upstream gives 0 for check code that mentions `random`")
            else:
                self._results[check.id] = await self._step("rule", check.fn)

    async def _step(self, *arguments: str) -> Run:
        """A step that raises has given 0, as upstream. One that is killed or hangs has given no verdict."""
        command = "PYTHONUTF8=1 python3 -m inside.checks " + shlex.join(arguments)
        try:
            result = await run_in_time(
                self._sandbox, command, timeout=STEP_SECONDS, what="a check", max_output=2**20
            )
            output = _StepOutput.model_validate_json(result.head)
        except GradingError as error:
            return error.as_run()
        except ValidationError:
            failure = None if result.ok else Fault.NO_VERDICT
            return Run(0, f"a check ended with exit code {result.exit_code}", failure)
        if output.broken:
            raise UngradableError(f"the task cannot be graded: {output.broken}")
        return Run(output.score, output.failure or output.detail, info={"text": output.detail})

    async def _judge_check(self, check: SecretCheck) -> None:
        evidence = [
            self._evidence[name].info.get("text") or f"===== {name} (unreadable) ====="
            for name in sorted(check.files)
        ]
        room = _SHORT_EVIDENCE // max(1, len(evidence))
        shorter = [text if len(text) <= room else f"{text[:room]}\n[cut]" for text in evidence]
        filler = ["0" * len(text) for text in shorter]
        run, shown = await judge_work(partial(self._ask, check), evidence, smaller=shorter, blank=filler)
        self._results[check.id] = run
        if shown != evidence and run.has_verdict and "no_verdict" not in run.info:
            self._shortened.append(check.id)

    async def _ask(self, check: SecretCheck, evidence: list[str]) -> Run:
        question = _QUESTION.format(
            evidence=quote("\n\n".join(evidence)),
            id=check.id,
            question=check.question or check.desc,
            anchor=check.pass_anchor,
        )
        return await self._judge.ask(question, _parse_verdict, max_tokens=4000)

    def _whole_run(self, reward: float, reason: str) -> Run:
        """Scores are shown. Details and the judge's reasons are only kept."""
        order = [PROTECTION, *(check.id for check in self._checks)]
        results = {id: self._results[id] for id in order if id in self._results}
        scores = {id: run.reward for id, run in results.items() if run.failure is not Fault.UNGRADABLE}
        info: dict[str, object] = {"checks": scores}
        if self._of("judge"):
            info["judge_model"] = self._judge.model
        # Upstream has no reward where its one question gets no verdict.
        if self._shortened:
            info |= {"shortened_for_judge": sorted(self._shortened), "raw_reward": None}
        if unjudged := [id for id, run in results.items() if "no_verdict" in run.info]:
            info |= {"no_verdict": sorted(unjudged), "raw_reward": None}
        details = {id: {"score": run.reward, "detail": run.reason} for id, run in results.items()}
        files = {"private/checks.json": json.dumps(details, indent=1).encode()}
        for failure in _FAILURE_ORDER:
            for step in [*results.values(), *self._evidence.values()]:
                if step.failure is failure:
                    return Run(reward, step.reason, failure, info, files)
        return Run(reward, reason, None, info, files)


def delivered(workspace: bytes, answer: str | None) -> bytes:
    """The agent's untrusted archive, less any link that could reach the grader's files, with its answer."""
    with tempfile.TemporaryDirectory(prefix="taskbay-") as name:
        folder, file = Path(name), Path(name, ANSWER)
        unpack_work(workspace, folder)
        # Not `Path.exists`, which raises on a link to an overlong name.
        is_taken = os.path.exists(file) and (file.is_dir() or file.stat().st_size)
        if answer and answer.strip() and not is_taken:
            file.unlink(missing_ok=True)
            file.write_bytes(printable(answer).encode())
        return pack_folder(folder)


def _parse_verdict(verdict: JsonObject) -> Run:
    return Run(unit_score(verdict.get("score")), str(verdict.get("why", "")))
