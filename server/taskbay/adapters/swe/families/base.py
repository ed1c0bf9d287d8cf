"""What a family of SWE tasks has to say about itself. The rest is shared."""

import json
import re
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from taskbay.adapters.swe.verifier import upstream
from taskbay.adapters.swe.verifier.results import Expected
from taskbay.adapters.swe.verifier.runners import PARSERS
from taskbay.adapters.swe.verifier.suite import Suite
from taskbay.grading.patches.diffs import touched_paths
from taskbay.grading.patches.steering import Guard
from taskbay.model import Frozen, Key

APPLIES_FIX = "eval_script applies the fix itself, so any submission would pass"
DELETE_BYTE_CODE = "find . -name .venv -prune -o -name __pycache__ -prune -exec rm -rf {} +"
"""For images that were built with the sound source, which their byte code would keep."""

_WRITES_JUNIT = re.compile(r"py\.?test|\btox\b|mvn|maven|gradle")
_RUNS_ON_NODE = re.compile(r"jest|vitest|mocha|parse_log_(js|npx)|\b(npm|npx|yarn|pnpm)\b")
_TEST_MODULE = re.compile(r"(^|/)test_[^/]*\.py$|_test\.py$")
_SCRIPT = re.compile(
    r"(?:^|[;&|] *|\b(?:sh|bash|node|python[\d.]*) +| (?=\./))(?:\./)?([\w./-]+)", re.MULTILINE
)
_HERE_DOCUMENT = re.compile(r"<<'?(\w+)'?.*?^\1$", re.MULTILINE | re.DOTALL)


def _from_json_text(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise ValueError("the text is not valid JSON") from None


def _with_unix_lines(script: str) -> str:
    """A patch inside may have Windows line ends of its own, so the first line decides."""
    return script.replace("\r\n", "\n") if script.partition("\n")[0].endswith("\r") else script


Script = Annotated[str, AfterValidator(_with_unix_lines)]
MaybeJsonText = BeforeValidator(_from_json_text)
Text = Annotated[str, Field(min_length=1)]
Names = Annotated[tuple[str, ...], MaybeJsonText]
Lines = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]
"""One command, or a list of them."""

upstream_table = cache(upstream.ask)


class Part(Frozen):
    """A row, or an object inside one. Fields that we do not use are ignored."""

    model_config = ConfigDict(extra="ignore")


class Instance(Key, Part):
    """One row. Only its id, repository, statement, image, workdir, language and difficulty are public."""

    family: ClassVar[str]
    """The value of the `task_type` option."""
    benchmark: ClassVar[str]
    rule: ClassVar[str]
    """When the reward is 1, as a sentence."""
    runs: ClassVar[str]
    """Ends the sentence "The tests are run ..."."""
    packages: ClassVar[tuple[str, ...]] = ()
    """Modules of the `swe` extra that grading needs."""
    answers: ClassVar[tuple[str, ...]] = ()
    """Files that the image ships and no sandbox may hold."""
    shipped_tests: ClassVar[tuple[str, ...]] = ()
    """Files that the image ships and only the grading sandbox may hold."""
    new_root: ClassVar[bool] = False
    """Whether the past gives the answer away too."""

    instance_id: Text
    repo: Text
    problem_statement: str
    patch: str | None = None
    image_name: str | None = None

    def image(self) -> str:
        return str(self.image_name)

    @abstractmethod
    def suite(self) -> Suite:
        """The hidden tests. Call it only if there is no obstacle of either kind."""

    def statement(self) -> str:
        return self.problem_statement

    def workdir(self) -> str:
        return "/testbed"

    def checkout(self) -> str:
        """Shell commands that bring the image's repository to where the task starts."""
        return ""

    def with_files(self, folders: list[Path]) -> Self:
        """The row, completed with what its benchmark keeps in files under one of `folders`."""
        return self

    def grading_rule(self) -> str:
        return self.rule

    def named_parser(self) -> str | None:
        """The log parser that the row asks for."""
        return None

    def row_obstacle(self) -> str | None:
        """Why the row cannot be run anywhere."""
        if not self.statement().strip():
            return "the row has no problem statement"
        if (name := self.named_parser()) and name not in PARSERS:
            return f"the row needs the log parser {name}, which taskbay does not have"
        return None

    def setup_obstacle(self) -> str | None:
        """What the installed `packages`, or the files beside it, lack for this row."""
        return None

    def _applies_fix(self, script: str, test_patch: str) -> bool:
        fixed = set(touched_paths(self._gold())) - set(touched_paths(test_patch))
        return bool(fixed) and fixed <= set(touched_paths(script))

    def _suite(
        self, hidden: Sequence[str] = (), runner: Sequence[str] = (), own_script: str = "", **fields: Any
    ) -> Suite:
        """`hidden` and `runner` are as in `Guard`. The test patch's files are hidden too.

        `own_script` is searched for runners in place of the command and the parser's name.
        """
        hidden = (*hidden, *touched_paths(fields.get("test_patch", "")))
        gold, tools = self._gold(), own_script or f"{fields['command']} {fields['parser']}"
        defaults: dict[str, Any] = {
            "gold": gold if gold.strip() else None,
            "guard": Guard(hidden, tuple(runner), free=tuple(touched_paths(gold))),
            "reports": bool(_WRITES_JUNIT.search(tools) or _RUNS_ON_NODE.search(tools)),
            "runs_on_node": bool(_RUNS_ON_NODE.search(tools)),
        }
        return Suite(**defaults | fields)

    def _gold(self) -> str:
        return self.patch or ""


class NamesImage(Instance):
    """A family that can derive an image's name. The row's own wins."""

    own_image: str | None = Field(default=None, alias="image")
    docker_image: str | None = None

    def named_image(self) -> str | None:
        return self.own_image or self.docker_image or self.image_name


class Listed(Instance):
    """A row that lists the tests which a fix must mend, and those which it must not break."""

    to_pass_statuses: ClassVar[tuple[str, ...]] = ("PASSED",)
    kept_statuses: ClassVar[tuple[str, ...]] = ("PASSED",)
    to_pass_upstream: ClassVar[tuple[str, ...]] = ()

    fail_to_pass: Names = Field(alias="FAIL_TO_PASS")
    pass_to_pass: Names = Field(alias="PASS_TO_PASS")

    def __init_subclass__(cls) -> None:
        cls.rule = (
            f"Every `FAIL_TO_PASS` test must end {' or '.join(cls.to_pass_statuses)}, and every "
            f"`PASS_TO_PASS` test {' or '.join(cls.kept_statuses)}. A test with no result has failed."
        )

    def row_obstacle(self) -> str | None:
        return super().row_obstacle() if self.fail_to_pass else "FAIL_TO_PASS is empty"

    def _expected(self) -> tuple[Expected, ...]:
        return (
            Expected("FAIL_TO_PASS", self.fail_to_pass, self.to_pass_statuses, self.to_pass_upstream),
            Expected("PASS_TO_PASS", self.pass_to_pass, self.kept_statuses),
        )

    def _listed_suite(
        self, command: str, runner: Sequence[str] = (), hidden: Sequence[str] = (), **fields: Any
    ) -> Suite:
        files = {name.partition("::")[0] for name in self.fail_to_pass + self.pass_to_pass}
        # Not every one, as a doctest's id names a source file, which is the agent's to change.
        tests = sorted(filter(_TEST_MODULE.search, files))
        prelude = _HERE_DOCUMENT.sub("", fields.get("prelude", ""))
        scripts = _SCRIPT.findall(f"{prelude}\n{fields.get('own_script') or command}")
        return self._suite(
            (*tests, *hidden), (*runner, *scripts), command=command, expected=self._expected(), **fields
        )
