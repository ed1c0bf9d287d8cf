"""Families whose rows say in full how to run their tests: SWE-Lego, OpenSWE, Scale-SWE, and your own."""

import shlex

from pydantic import Field

from taskbay.adapters.swe.families.base import APPLIES_FIX, Instance, Lines, Listed, Text
from taskbay.adapters.swe.verifier.results import EXIT_CODE, Expected
from taskbay.adapters.swe.verifier.suite import Suite
from taskbay.grading.patches.diffs import touched_paths


class Lego(Listed):
    family = "swelego-real"
    benchmark = "SWE-Lego"
    runs = "with the row's `test_cmd`"

    image_name: Text
    test_patch: Text
    test_cmd: Lines = Field(min_length=1)

    def suite(self) -> Suite:
        parser = self.named_parser() or "pytest_summary"
        return self._listed_suite("\n".join(self.test_cmd), test_patch=self.test_patch, parser=parser)


class Custom(Lego):
    family = "custom"
    benchmark = "a custom task set"

    image_name: Text = Field(alias="image")
    folder: Text = Field(default="/testbed", alias="workdir")
    test_patch: str = ""
    log_parser: Text | None = None

    def workdir(self) -> str:
        return self.folder

    def named_parser(self) -> str | None:
        return self.log_parser


class OpenSwe(Instance):
    family = "openswe"
    benchmark = "OpenSWE"
    rule = "The script must finish, and the last `OPENSWE_EXIT_CODE` line that it prints must give 0."
    runs = "by the row's `eval_script`, which brings them along"

    image_name: Text
    eval_script: Text
    test_patch: str = ""

    def row_obstacle(self) -> str | None:
        if self._applies_fix(self.eval_script, self.test_patch):
            return APPLIES_FIX
        return super().row_obstacle()

    def suite(self) -> Suite:
        return self._suite(
            hidden=touched_paths(self.eval_script),
            command=self.eval_script,
            parser="openswe",
            reports=True,
            expected=(Expected("exit code", (EXIT_CODE,), ("PASSED",)),),
        )


class ScaleSwe(Listed):
    family = "scaleswe"
    benchmark = "Scale-SWE"
    runs = "by pytest, by their ids, and read from its JUnit report"

    image_name: Text = Field(alias="image_url")
    folder: Text = Field(alias="workdir")
    pre_commands: Text
    f2p_patch: str = ""
    f2p_script: str = ""

    def workdir(self) -> str:
        return self.folder

    def checkout(self) -> str:
        return self.pre_commands.strip().removesuffix("\\n")

    def suite(self) -> Suite:
        tests = shlex.join(dict.fromkeys(self.fail_to_pass + self.pass_to_pass))
        return self._listed_suite(
            f'python -m pytest -vv -o addopts= --rootdir=. --junitxml="$TASKBAY_REPORT" {tests}',
            test_patch=self.f2p_patch,
            files={"test_fail_to_pass.py": self.f2p_script} if self.f2p_script else {},
            parser="junit",
        )
