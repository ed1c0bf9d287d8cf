"""Code: fix an issue in a repository, graded by the exit code of hidden tests.

Upstream grades in the agent's own sandbox, by the exit code alone. A reward can still be forged here by a
disguised exit under `go test` without `-v`, and by an early exit where the runner is unknown or shows no
counts on the untouched repository. Tests that lack a tool or the network score 0, and those that pass
untouched score 1.
"""

from collections import Counter
from functools import cache, cached_property
from pathlib import Path, PurePosixPath
from shlex import quote

from taskbay.adapters.base import Session
from taskbay.adapters.mimo.kinds import code_grader
from taskbay.adapters.mimo.kinds.base import Instance, Kind, listed_tests, test_seconds
from taskbay.adapters.mimo.release import Folder, Positive, Record, Text
from taskbay.adapters.patch_task import PatchSession, export_patch_task, own_sources
from taskbay.grading.patches.diffs import touched_paths
from taskbay.grading.patches.repository import PatchGrader, Repository, setup_script
from taskbay.model import Key, Limits, Outcome, Submission, Task, digest
from taskbay.sandboxes.base import SandboxSpec
from taskbay.sandboxes.lease import Lease

_LOGIN = "/var/lib/taskbay/login.sh"
_BUNDLE = "mimo_build_env.tar.gz.b64"
_EXTENSIONS = {
    "Python": "py",
    "Go": "go",
    "JavaScript": "js jsx mjs cjs",
    "TypeScript": "ts tsx",
    "Java": "java",
    "Kotlin": "kt",
    "Scala": "scala",
    "Rust": "rs",
    "Ruby": "rb",
    "PHP": "php",
    "C": "c h",
    "C++": "cc cpp cxx hpp",
    "C#": "cs",
    "Swift": "swift",
    "Dart": "dart",
    "Elixir": "ex exs",
    "Haskell": "hs",
    "Julia": "jl",
    "Lua": "lua",
}
_LANGUAGES = {
    f".{extension}": name for name, extensions in _EXTENSIONS.items() for extension in extensions.split()
}
_GRADING = """\
Reward 1 if the hidden test command exits with status 0 within {seconds:g} s, else 0.

The agent's changes to the repository are saved as a patch and applied in a fresh sandbox. Files that \
git ignores, and anything outside the repository, are not carried over. These hidden files then replace \
the agent's:

{names}

{guard}A status of 0 does not count if the runner's output, beside a run on the untouched repository, \
shows that the tests were cut short, skipped or failed. Code that also fakes that output can still earn a \
reward."""
_GUARD = """\
Changes to other tests, to test hooks such as `conftest.py`, and to the settings of test runners and \
package managers are put back too, unless the brief names the file. """


class _Instance(Instance):
    cwd: Folder
    test_patch: Text
    test_command: Text
    verifier_timeout_sec: Positive = 1800


class CodeKey(Key):
    tests: code_grader.CodeTests


class Code(Kind[CodeKey]):
    name = "code"
    reward_design = "1 if the hidden tests pass, else 0."
    typical_cost = {"input_tokens": 100_000, "output_tokens": 3000, "minutes": 8}

    @cached_property
    def _grader(self) -> PatchGrader:
        return PatchGrader()

    def describe(self, record: Record) -> Task:
        row = _Instance.model_validate(record.fields)
        if not (paths := touched_paths(row.test_patch)):
            raise ValueError("test_patch: it is not a diff")
        languages = Counter(
            filter(None, (_LANGUAGES.get(PurePosixPath(path).suffix.lower()) for path in paths))
        )
        # Most tests that use this folder bring their own, and the image's copy may name hidden tests.
        needs_build_env = ".build_env" in row.test_patch + row.test_command and _BUNDLE not in paths
        return self._sandbox_task(
            record,
            row,
            prompt=f"Resolve the issue below in the repository at {row.cwd}.\n\n{record.brief}",
            facets={"programming_language": (languages.most_common(1)[0][0] if languages else "other",)},
            setup=self._setup(row.cwd, test_seconds=row.verifier_timeout_sec),
            withheld=("hidden tests", "test command"),
            limits=Limits(max_steps=500, timeout_minutes=60, auto_submit=True),
            locator={"tests": [*paths], "needs_build_env": needs_build_env},
        )

    def key(self, task: Task) -> CodeKey:
        row = _Instance.model_validate(self._fields(task))
        put_back = self.options.put_back_test_files
        tests = code_grader.CodeTests(
            row.test_patch, row.test_command, test_seconds(task), task.brief, put_back
        )
        return CodeKey(tests=tests)

    def grading(self, task: Task) -> str:
        guard = _GUARD if self.options.put_back_test_files else ""
        return _GRADING.format(seconds=test_seconds(task), names=listed_tests(task), guard=guard)

    def spec(self, task: Task) -> SandboxSpec:
        setup = _setup_script(str(task.setup["workdir"]), bool(task.locator.get("needs_build_env")))
        env = {"BASH_ENV": _LOGIN, "PAGER": "cat"}
        return super().spec(task).model_copy(update={"setup": setup, "env": env})

    async def prepare(self, task: Task, key: CodeKey, lease: Lease) -> Session:
        return PatchSession(await Repository.start(lease, self.spec(task)))

    async def grade(self, task: Task, key: CodeKey, submission: Submission, lease: Lease) -> Outcome:
        return await self._grader.grade(key.tests, digest(key.tests), submission, lease, self.spec(task))

    def export(self, task: Task, key: CodeKey, folder: Path) -> None:
        spec = self.spec(task)
        sources = own_sources("adapters/mimo/kinds/code_grader.py")
        export_patch_task(folder, task, key.tests, working=spec, grading=spec, sources=sources, solution={})


@cache
def _setup_script(workdir: str, needs_build_env: bool) -> str:
    login, scrub = (Path(__file__).with_name(f"code_{name}.sh").read_text() for name in ("login", "scrub"))
    spared = ".build_env" if needs_build_env else ""
    settings = f"login_path={_LOGIN} login_profile={quote(login)} spared={spared}"
    return setup_script(workdir, checkout=f"{settings}\n{scrub}")
