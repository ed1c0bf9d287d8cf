"""Terminal: a task in a shell, graded by hidden tests in the agent's own sandbox."""

import base64
import re
from dataclasses import replace
from pathlib import Path, PurePosixPath

from pydantic import Field

from taskbay.adapters.base import Session
from taskbay.adapters.export import harbor_environment, write_harbor_task
from taskbay.adapters.mimo import briefs
from taskbay.adapters.mimo.kinds.base import (
    Instance,
    Kind,
    SandboxSession,
    listed_tests,
    test_seconds,
    tool_prompt,
)
from taskbay.adapters.mimo.release import Folder, Positive, Record, Text, json_table
from taskbay.grading.outcomes import report
from taskbay.grading.reward_script.verifier import LOG_NAME, Verifier
from taskbay.model import Key, Limits, Outcome, Submission, Task
from taskbay.sandboxes.archives import pack
from taskbay.sandboxes.base import SandboxSpec
from taskbay.sandboxes.egress.policy import NetworkPhase
from taskbay.sandboxes.lease import Lease

_CLEAR = "rm -rf /tests /logs/verifier"
_GRACE_SECONDS = 120
_GRADING = """\
The reward is the number that the hidden `test.sh` writes, from 0 to 1, and in practice one or the \
other.

After `submit`, any reward file is removed and these files are put in `/tests` of the agent's own \
sandbox, where they have {seconds:g} s to run:

{names}

They run once, and a background process that writes the reward file is cut off or ended. If they give no \
reward, the submission scores 0 only if the machine was sound and the untouched task gets one. Otherwise \
the episode is unscored. The agent is root in that sandbox, so it could have changed the programs that \
the tests use: only the task's own guard, where it has one, looks for that."""


class _Instance(Instance):
    cwd: Folder = "/app"
    problem_statement: Text | None = None
    display_description: str = ""
    category: str = ""
    subcategory: str = ""
    tags: tuple[str, ...] = ()
    agent_timeout_sec: Positive = 900
    verifier_timeout_sec: Positive = 300
    cpus: Positive = 1
    memory_mb: int = Field(default=2048, gt=0)
    storage_mb: int | None = Field(default=None, ge=0)
    allow_internet: bool = False


class TerminalKey(Key):
    tests: dict[str, bytes]


class Terminal(Kind[TerminalKey]):
    name = "terminal"
    reward_design = "what the hidden tests give, which is 1 or 0."

    def describe(self, record: Record) -> Task:
        row = _Instance.model_validate(record.fields)
        facets = {"category": (row.category,), "subcategory": (row.subcategory,), "tag": row.tags}
        return self._sandbox_task(
            record,
            row,
            title=briefs.title(row.display_description.strip() or record.brief),
            prompt=tool_prompt(row.cwd, row.problem_statement or record.brief),
            facets={name: values for name, values in facets.items() if any(values)},
            setup=self._setup(
                row.cwd,
                cpus=row.cpus,
                memory_mb=row.memory_mb,
                disk_mb=row.storage_mb,
                network="public" if row.allow_internet else "none",
                test_seconds=row.verifier_timeout_sec + _GRACE_SECONDS,
            ),
            withheld=("hidden tests",),
            limits=Limits(max_steps=500, timeout_minutes=row.agent_timeout_sec / 60, auto_submit=True),
            locator={"tests": [*_tests(record.fields.get("tests_files"))]},
        )

    def key(self, task: Task) -> TerminalKey:
        return TerminalKey(tests=_tests(self._fields(task).get("tests_files")))

    def grading(self, task: Task) -> str:
        return _GRADING.format(seconds=test_seconds(task), names=listed_tests(task))

    def spec(self, task: Task) -> SandboxSpec:
        # Its limits keep it from the local provider, where these paths would be the host's.
        return super().spec(task).model_copy(update={"setup": _CLEAR})

    async def prepare(self, task: Task, key: TerminalKey, lease: Lease) -> Session:
        return _Working(await lease.start(self.spec(task)))

    async def grade(self, task: Task, key: TerminalKey, submission: Submission, lease: Lease) -> Outcome:
        files = _verifier_files(key)
        sandbox, spec = await lease.attach(submission.held[0]), self.spec(task)
        await lease.enter_phase(sandbox, spec, NetworkPhase(spec.network, is_grading=True))
        run = await Verifier(
            sandbox,
            [pack(files, executable=files)],
            timeout=test_seconds(task),
            has_network=spec.network != "none",
            script_name="task_test.sh",
        ).verify()
        reward, reason, log = min(1, max(0, run.reward)), run.reason, run.files[LOG_NAME]
        guard = re.search(rb"anti_hack_guard: REJECT (\w+)", log)
        if guard and reward == 0 and run.has_verdict:
            reason = f"the task's guard found {guard[1].decode()}"
        info = {
            "raw_reward": reward if run.has_verdict else None,
            "test_seconds": run.info.get("test_seconds"),
        }
        logs = {"private/test_output.txt": log}
        return report(replace(run, reward=reward, reason=reason, info=info, files=logs))

    def export(self, task: Task, key: TerminalKey, folder: Path) -> None:
        write_harbor_task(
            folder,
            task,
            instruction=task.prompt,
            config={
                "environment": harbor_environment(self.spec(task)),
                "verifier": {"timeout_sec": test_seconds(task)},
            },
            environment={"Dockerfile": f"FROM {task.image}\nRUN {_CLEAR}\nWORKDIR {task.setup['workdir']}\n"},
            tests=_verifier_files(key),
        )


class _Working(SandboxSession):
    async def collect(self, answer: str | None) -> Submission:
        return Submission(answer, held=(self.sandbox.handle,))


def _verifier_files(key: TerminalKey) -> dict[str, bytes]:
    wrapper = Path(__file__).with_name("terminal_test.sh").read_bytes()
    return {**key.tests, "task_test.sh": key.tests["test.sh"], "test.sh": wrapper}


def _tests(encoded: object) -> dict[str, bytes]:
    tests = {}
    for name, content in json_table(encoded, "tests_files").items():
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise ValueError(f"tests_files: the path {name!r} leaves /tests")
        try:
            tests[name] = base64.b64decode("".join(content.split()), validate=True)
        except (AttributeError, ValueError):
            raise ValueError(f"tests_files: {name} is not base64") from None
    if "test.sh" not in tests:
        raise ValueError("tests_files: there is no test.sh")
    return tests
