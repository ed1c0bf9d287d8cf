"""Multi-SWE-bench: the image has the commands, and the `multi-swe-bench` package has the parsers."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from taskbay.adapters.swe.families.base import MaybeJsonText, NamesImage, Part, Text, upstream_table
from taskbay.adapters.swe.verifier.results import ABSENT, Expected
from taskbay.adapters.swe.verifier.suite import Suite
from taskbay.grading.patches.diffs import touched_paths


def _names(tests: object) -> object:
    """Tests come as {name: statuses}, or as columns."""
    if not isinstance(tests, dict):
        return tests
    if isinstance(tests.get("name"), list):
        return tests["name"]
    # Parquet gives every row the keys of all rows.
    return [name for name, statuses in tests.items() if statuses is not None]


def _records(issues: object) -> object:
    if isinstance(issues, dict) and all(isinstance(column, list) for column in issues.values()):
        return [dict(zip(issues, values, strict=False)) for values in zip(*issues.values(), strict=False)]
    return issues


_Tests = Annotated[tuple[str, ...], BeforeValidator(_names), MaybeJsonText]

_SCRIPTS_AND_NOTES = ("fix-run.sh", "test-run.sh", "run.sh", "prepare.sh", "pr_info.txt")
_ON_NODE = ("javascript", "typescript")
# Listed here too, so that a row can be served without the package.
ON_SWE_BENCH_IMAGES = """
    Qiskit/qiskit astropy/astropy django/django matplotlib/matplotlib mwaskom/seaborn networkx/networkx
    pallets/flask plotly/plotly.py psf/requests pydata/xarray pylint-dev/pylint pytest-dev/pytest
    python-pillow/pillow qiskit/qiskit scikit-learn/scikit-learn sphinx-doc/sphinx sympy/sympy vega/altair
"""


class Issue(Part):
    title: str | None = None
    body: str | None = None


class Result(Part):
    passed_tests: tuple[str, ...]
    failed_tests: tuple[str, ...]


class MultiSwe(NamesImage):
    family = "multiswe"
    benchmark = "Multi-SWE-bench"
    rule = "Every test that the real fix mends or keeps must pass, and none that passed before may fail."
    runs = "by the image's `fix-run.sh`"
    packages = ("multi_swe_bench",)
    answers = ("/home/fix.patch", "/home/test.patch")
    # The scripts name the hidden tests, or hold them in full. The last file has the title of the fix.
    shipped_tests = tuple(f"/home/{name}" for name in _SCRIPTS_AND_NOTES)

    org: Text
    name: Text
    number: int
    tag: str = ""
    number_interval: str = ""
    language: str | None = Field(default=None, alias="lang")
    problem_statement: str = ""
    resolved_issues: Annotated[tuple[Issue, ...], BeforeValidator(_records), MaybeJsonText] = ()
    hints: str = ""
    patch: str | None = Field(default=None, alias="fix_patch")
    test_patch: Text
    f2p_tests: _Tests
    s2p_tests: _Tests = ()
    n2p_tests: _Tests = ()
    p2p_tests: _Tests
    run_result: Annotated[Result, MaybeJsonText]
    test_patch_result: Annotated[Result, MaybeJsonText]

    @model_validator(mode="before")
    @classmethod
    def _qualify(cls, row: dict[str, Any]) -> dict[str, Any]:
        if "repo" not in row:
            return row
        org, name = row.get("org"), row["repo"]
        default_id = f"{org}__{name}-{row.get('number')}"
        return {"instance_id": default_id, **row, "name": name, "repo": f"{org}/{name}"}

    def statement(self) -> str:
        # The row's own title and body describe the fix.
        parts = [text for issue in self.resolved_issues[:1] for text in (issue.title, issue.body, self.hints)]
        return self.problem_statement or "\n\n".join(part.strip() for part in parts if part)

    def image(self) -> str:
        return self.named_image() or f"mswebench/{self.org}_m_{self.name}:pr-{self.number}".lower()

    def workdir(self) -> str:
        return "/testbed" if self._parser() in ON_SWE_BENCH_IMAGES.split() else f"/home/{self.name}"

    def row_obstacle(self) -> str | None:
        return super().row_obstacle() if self._fail_to_pass() else "the row lists no test that a fix mends"

    def setup_obstacle(self) -> str | None:
        known = self._parser() in upstream_table("multiswe_modules")
        return None if known else f"multi-swe-bench has no parser for {self._parser()}"

    def suite(self) -> Suite:
        before, with_tests = self.run_result, self.test_patch_result
        passed = {*with_tests.passed_tests, *(set(before.passed_tests) - set(with_tests.failed_tests))}
        others = sorted(passed - {*self._fail_to_pass(), *self.p2p_tests})
        request = self.model_dump(include={"org", "number", "tag", "number_interval"}) | {"repo": self.name}
        module = upstream_table("multiswe_modules")[self._parser()]
        languages = set(module.split("."))
        return self._suite(
            hidden=touched_paths(self.test_patch),
            command="bash /home/fix-run.sh",
            deliver_to="/home/fix.patch",
            files={"/home/test.patch": self.test_patch},
            parser="multiswe_log",
            parser_input={"module": module, "request": request},
            reports=not languages.isdisjoint(("python", "java", "kotlin", *_ON_NODE)),
            runs_on_node=not languages.isdisjoint(_ON_NODE),
            expected=(
                Expected("FAIL_TO_PASS", self._fail_to_pass(), ("PASSED",)),
                Expected("PASS_TO_PASS", self.p2p_tests, ("PASSED",)),
                Expected("passed before", tuple(others), ("PASSED", "SKIPPED", ABSENT)),
            ),
        )

    def _fail_to_pass(self) -> tuple[str, ...]:
        return self.f2p_tests + self.s2p_tests + self.n2p_tests

    def _parser(self) -> str:
        tag = f"_{self.tag.replace('.', '_')}" if self.tag else ""
        return f"{self.org}/{self.number_interval or self.name + tag}"
