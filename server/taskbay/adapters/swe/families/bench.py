"""SWE-bench and its variants, and what grew from its harness: SWE-Gym, SWE-rebench and SWE-smith.

Where these differ from their own harnesses:

- The install step runs only in an image that has the benchmark's conda environment. SWE-Gym's only builds the
  project again, and installs no dependency.
- Multimodal's test pictures must be in the image: none is downloaded.
- Under `fail_only`, a test that the gold patch's run reports as passed must be reported so again.
"""

import json
import re
import shlex
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from taskbay.adapters.swe.families import eval_script
from taskbay.adapters.swe.families.base import (
    APPLIES_FIX,
    DELETE_BYTE_CODE,
    Lines,
    Listed,
    MaybeJsonText,
    NamesImage,
    Part,
    Script,
    Text,
    upstream_table,
)
from taskbay.adapters.swe.verifier import upstream
from taskbay.adapters.swe.verifier.results import ABSENT, Expected
from taskbay.adapters.swe.verifier.runners import PARSERS
from taskbay.adapters.swe.verifier.suite import Suite
from taskbay.extras import missing_extra
from taskbay.grading.patches.diffs import touched_paths

# What SWE-bench (MIT) runs for each repository and version, as of swebench 4.1. Later releases have no
# such table, and rows from before them have no script.
_COMMANDS = json.loads(Path(__file__).with_name("commands.json").read_bytes())
# pytest's options in SWE-Gym, by repository.
_GYM_OPTIONS = {
    "bokeh/bokeh": "-rA -n0",
    "conan-io/conan": "-n0 -rA",
    "dask/dask": "-n0 -rA --color=no",
    "facebookresearch/hydra": "-rA --tb=long",
    "getmoto/moto": "-n0 -rA",
    "iterative/dvc": "-rA",
    "modin-project/modin": "-n0 -rA",
    "pandas-dev/pandas": "-rA --tb=long",
    "project-monai/monai": "-rA",
    "pydantic/pydantic": "-rA --tb=short -vv -o console_output_style=classic --no-header",
    "python/mypy": "-n0 -rA",
}
# A script puts the hidden tests in with git, which attributes can steer. The others configure runners.
_STEER_SCRIPTS = (".gitattributes", "*/.gitattributes", "gruntfile.js", "jasmine.json")
_CHANGES_USER = re.compile(r"(?<!\S)(su|sudo|runuser) ")
_OWN_RUNNERS = {
    "django/django": ("django/test/runner.py",),
    "sympy/sympy": ("bin/*", "sympy/testing/*", "sympy/utilities/pytest.py"),
}
_NOT_TESTS = (".json", ".png", "csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")


class BenchLike(Listed, NamesImage):
    """The layout and rule that SWE-rebench took over from SWE-bench."""

    to_pass_statuses = ("PASSED", "XFAIL")
    kept_statuses = ("PASSED", "XFAIL", "SKIPPED")
    to_pass_upstream = ("SKIPPED",)
    namespace: ClassVar[str]
    separator: ClassVar[str] = "_1776_"

    test_patch: str

    def image(self) -> str:
        name = self.instance_id.lower().replace("__", self.separator)
        return self.named_image() or f"{self.namespace}/sweb.eval.x86_64.{name}:latest"

    def row_obstacle(self) -> str | None:
        return super().row_obstacle() if self._has_hidden_tests() else "test_patch is empty"

    def _has_hidden_tests(self) -> bool:
        return bool(self.test_patch)

    def _on_patched_tests(self, command: str) -> str:
        paths = re.findall(r"^diff --git a/.* b/(.*)", self.test_patch, re.MULTILINE)
        targets = [path for path in paths if not path.endswith(_NOT_TESTS)]
        if self.repo == "django/django":
            targets = [path.removesuffix(".py").removeprefix("tests/").replace("/", ".") for path in targets]
        return f"{command} {shlex.join(targets)}"


class Bench(BenchLike):
    """A row of swebench 5 brings its script and names its parser. An older one goes by its repository."""

    family = "swe_bench"
    benchmark = "SWE-bench"
    runs = (
        "by the row's `eval_script` or, with none, by SWE-bench's command for this repository and version, "
        "on the files of the test patch"
    )
    packages: ClassVar[tuple[str, ...]] = ("swebench",)
    namespace = "swebench"
    repos: ClassVar[list[str]] = list(_COMMANDS[family])

    version: str
    difficulty: str | None = None
    eval_script: Script = ""
    log_parser: str = ""
    eval_type: Literal["pass_and_fail", "fail_only", ""] = ""

    @model_validator(mode="before")
    @classmethod
    def _default_unused_fields(cls, row: dict[str, Any]) -> dict[str, Any]:
        """A script needs neither of these."""
        return {"version": "", "test_patch": "", **row} if row.get("eval_script") else row

    def workdir(self) -> str:
        return eval_script.workdir(self.eval_script)

    def grading_rule(self) -> str:
        if self.eval_type == "fail_only":
            return "The tests must run, and no `FAIL_TO_PASS` or `PASS_TO_PASS` test may end FAILED."
        return self.rule

    def row_obstacle(self) -> str | None:
        if self.repo.lower() not in self.repos and not (self.eval_script and self.log_parser):
            return (
                f"the row needs an eval_script and a log_parser, as in swebench 5: "
                f"taskbay has no test command for {self.repo} in {self.benchmark}"
            )
        if self._applies_fix(self.eval_script, self.test_patch):
            return APPLIES_FIX
        return super().row_obstacle()

    def setup_obstacle(self) -> str | None:
        if not self.eval_script and not self._spec():
            return f"{self.benchmark} has no test command for version {self.version} of {self.repo}"
        if not self.log_parser:
            return None
        if remedy := missing_extra("swe", "swebench"):
            return f"the row's log parser {remedy}"
        if self.log_parser in PARSERS or self.log_parser in upstream_table("swebench_parsers"):
            return None
        return f"the installed swebench has no log parser {self.log_parser}: a later release may"

    def suite(self) -> Suite:
        runner = _OWN_RUNNERS.get(self.repo, ())
        if not self.eval_script:
            commands = self._commands(self._spec())
            return self._listed_suite(**commands, **self._parser(), runner=runner, test_patch=self.test_patch)
        parts: dict[str, Any] = eval_script.parts(self.eval_script, self._spec().get("install", ""))
        if _CHANGES_USER.search(parts["command"]):  # Node would fail on a hook that this user cannot read.
            parts["runs_on_node"] = False
        return self._listed_suite(
            runner=(*runner, *_STEER_SCRIPTS),
            hidden=[*touched_paths(self.test_patch), *touched_paths(self.eval_script)],
            own_script=f"{parts['command']} {self.log_parser}",
            **parts,
            **self._parser(),
        )

    def _has_hidden_tests(self) -> bool:
        return bool(self.test_patch or self.eval_script)

    def _expected(self) -> tuple[Expected, ...]:
        groups = super()._expected()
        if self.eval_type == "fail_only":
            accepted = (*self.kept_statuses, ABSENT)
            return tuple(replace(group, accepted=accepted, accepted_upstream=("ERROR",)) for group in groups)
        if self.eval_script:  # swebench 5 no longer lets a skip through.
            return tuple(replace(group, accepted_upstream=()) for group in groups)
        return groups

    def _parser(self) -> dict[str, Any]:
        if not self.log_parser:
            return self._usual_parser()
        if self.log_parser not in upstream_table("swebench_parsers"):
            return {"parser": self.log_parser}
        return {"parser": "swebench_named_log", "parser_input": {"name": self.log_parser, **self._identity()}}

    def _usual_parser(self) -> dict[str, Any]:
        return {"parser": "swebench_log", "parser_input": self._identity()}

    def _identity(self) -> dict[str, str]:
        return {"repo": self.repo, "instance_id": self.instance_id, "version": self.version}

    def _spec(self) -> dict[str, Any]:
        """The commands for this repository and version, if there are any."""
        specs = _COMMANDS.get(self.family, {}).get(self.repo, ())
        return next((spec for spec in specs if self.version in spec["versions"].split()), {})

    def _commands(self, spec: dict[str, Any]) -> dict[str, Any]:
        command = self._on_patched_tests(spec["test_cmd"])
        if command.startswith(("pytest", "tox")):
            command += ' --junitxml="$TASKBAY_REPORT"'
        prelude = "\n".join(spec.get("eval_commands", ()))
        return {"command": command, "prelude": prelude, "install": spec.get("install", "")}


class Multilingual(Bench):
    family = "swe_bench_multilingual"
    benchmark = "SWE-bench Multilingual"
    runs = "by the row's `eval_script` or, with none, after a build, by SWE-bench's commands for it"
    repos = list(_COMMANDS[family])

    def setup_obstacle(self) -> str | None:
        if not self.eval_script and not self._spec():
            return (
                f"the row has no eval_script, and taskbay no test command for {self.repo} {self.version}: "
                "use the current rows, or try `pip install 'swebench<5'`"
            )
        return super().setup_obstacle()

    def _spec(self) -> dict[str, Any]:
        """Some instances are run by a script of swebench 4's own, which has to be installed for them."""
        spec = super()._spec()
        if spec or self.eval_script or missing_extra("swe", "swebench"):
            return spec
        return dict(upstream_table("swebench_specs").get(self.repo, {}).get(self.version, {}))

    def _commands(self, spec: dict[str, Any]) -> dict[str, Any]:
        # The Maven parser takes each test's name from the shell's trace of the command that runs it.
        command = "\n".join(["set -x", *spec["test_cmd"]])
        return {"command": command, "prelude": "\n".join(spec.get("build", ()))}


class Multimodal(Bench):
    family = "swe_bench_multimodal"
    benchmark = "SWE-bench Multimodal"
    runs = "by the row's `eval_script`"
    repos: ClassVar[list[str]] = []
    # Pictures that the patches add, which a diff cannot hold.
    shipped_tests = ("/swebench/image_assets/test_patch", "/swebench/image_assets/patch")


class Gym(Bench):
    family = "swe_gym"
    benchmark = "SWE-Gym"
    runs = "with pytest, on the files of the test patch (for mypy, on its cases)"
    packages = ()
    namespace = "xingyaoww"
    separator = "_s_"
    repos = list(_GYM_OPTIONS)

    def _spec(self) -> dict[str, Any]:
        repo = self.repo.lower()
        spec: dict[str, Any] = {"test_cmd": f"pytest {_GYM_OPTIONS.get(repo)}"}
        if repo == "conan-io/conan":  # Its images do not install it.
            return spec | {"eval_commands": ['export PYTHONPATH="$PYTHONPATH:$PWD"']}
        return spec | {"install": "python -m pip install --no-deps --no-build-isolation -e ."}

    def _on_patched_tests(self, command: str) -> str:
        if self.repo != "python/mypy":
            return super()._on_patched_tests(command)
        cases = re.findall(r"\[case ([^\]]+)\]", self.test_patch)
        return f"{command} -k {shlex.quote(' or '.join(cases))}"

    def _usual_parser(self) -> dict[str, Any]:
        return {"parser": "parse_log_pytest_v2" if self.repo == "pydantic/pydantic" else "parse_log_pytest"}


class InstallConfig(Part):
    test_cmd: Lines = Field(min_length=1)
    log_parser: Text
    install: Lines | None = None


class Rebench(BenchLike):
    family = "swe_rebench"
    benchmark = "SWE-rebench"
    runs = "with the row's `test_cmd`, on the files of the test patch"
    namespace = "swerebench"

    install_config: Annotated[InstallConfig, MaybeJsonText]

    @model_validator(mode="before")
    @classmethod
    def _nest(cls, row: dict[str, Any]) -> dict[str, Any]:
        """verl rows hold the config's fields beside the others."""
        return {"install_config": row, **row}

    def named_parser(self) -> str:
        return self.install_config.log_parser

    def suite(self) -> Suite:
        config = self.install_config
        return self._listed_suite(
            self._on_patched_tests(" ".join(config.test_cmd)),
            install="\n".join(config.install or ()),
            test_patch=self.test_patch,
            parser=config.log_parser,
        )


class RebenchV2(Listed):
    family = "swerebench-v2"
    benchmark = "SWE-rebench-V2"
    runs = "with each of the row's `test_cmd` in turn"

    image_name: Text
    language: str | None = None
    test_patch: Text
    install_config: Annotated[InstallConfig, MaybeJsonText]

    def workdir(self) -> str:
        return f"/{self.repo.rpartition('/')[2]}"

    def named_parser(self) -> str:
        return self.install_config.log_parser

    def suite(self) -> Suite:
        return self._listed_suite(
            "\n".join(self.install_config.test_cmd),
            test_patch=self.test_patch,
            parser=self.install_config.log_parser,
            raw_names=True,
        )


@lru_cache(maxsize=64)
def _smith_command(profile: str, fail_to_pass: tuple[str, ...], pass_to_pass: tuple[str, ...]) -> str:
    instance = {"instance_id": f"{profile}.0", "FAIL_TO_PASS": fail_to_pass, "PASS_TO_PASS": pass_to_pass}
    return str(upstream.ask("swesmith_command", profile=profile, instance=instance))


class Smith(Listed):
    """One image per repository, and a `patch` that puts the bug in."""

    family = "swesmith"
    benchmark = "SWE-smith"
    runs = "with the command of SWE-smith's profile for this repository"
    packages = ("swebench", "swesmith")
    new_root = True
    to_pass_statuses = kept_statuses = ("PASSED", "XFAIL")

    image_name: Text
    patch: Text

    def checkout(self) -> str:
        # The instance's branch holds the same tree, but fetching it would take a network.
        # Git's complaints would quote the patch.
        patch = shlex.quote(self.patch.removesuffix("\n"))
        return (
            f"printf '%s\\n' {patch} | git --git-dir=.git apply --whitespace=nowarn >/dev/null 2>&1 ||\n"
            "    { echo 'the patch that adds the bug does not apply' && exit 1; }\n"
            f"{DELETE_BYTE_CODE}"
        )

    def setup_obstacle(self) -> str | None:
        known = self._profile() in upstream_table("swesmith_profiles")
        return None if known else f"swesmith has no profile for {self._profile()}"

    def suite(self) -> Suite:
        return self._listed_suite(
            _smith_command(self._profile(), self.fail_to_pass, self.pass_to_pass),
            parser="swesmith_log",
            parser_input={"profile": self._profile()},
            gold_reversed=True,
        )

    def _profile(self) -> str:
        return self.repo.rpartition("/")[2]
