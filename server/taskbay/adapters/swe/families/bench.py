"""SWE-bench, and the families that grew from its harness: Multilingual, SWE-rebench and SWE-smith."""

import re
import shlex
from functools import lru_cache
from typing import Annotated, Any, ClassVar

from pydantic import Field, model_validator

from taskbay.adapters.swe.families.base import (
    DELETE_BYTE_CODE,
    Lines,
    Listed,
    MaybeJsonText,
    Part,
    Text,
    upstream_table,
)
from taskbay.adapters.swe.verifier import upstream
from taskbay.adapters.swe.verifier.suite import Suite

# Listed here too, so that rows can be told apart and looked up without the package.
_PYTHON_REPOS = """
    astropy/astropy django/django marshmallow-code/marshmallow matplotlib/matplotlib mwaskom/seaborn
    pallets/flask psf/requests pvlib/pvlib-python pydata/xarray pydicom/pydicom pylint-dev/astroid
    pylint-dev/pylint pytest-dev/pytest pyvista/pyvista scikit-learn/scikit-learn sphinx-doc/sphinx
    sqlfluff/sqlfluff sympy/sympy
"""
_OTHER_REPOS = """
    apache/druid apache/lucene astral-sh/ruff axios/axios babel/babel briannesbitt/carbon burntsushi/ripgrep
    caddyserver/caddy facebook/docusaurus faker-ruby/faker fastlane/fastlane fluent/fluentd fmtlib/fmt
    gin-gonic/gin gohugoio/hugo google/gson hashicorp/terraform immutable-js/immutable-js
    javaparser/javaparser jekyll/jekyll jordansissel/fpm jqlang/jq laravel/framework micropython/micropython
    mrdoob/three.js nlohmann/json nushell/nushell php-cs-fixer/php-cs-fixer phpoffice/phpspreadsheet
    preactjs/preact projectlombok/lombok prometheus/prometheus reactivex/rxjava redis/redis rubocop/rubocop
    sharkdp/bat tokio-rs/axum tokio-rs/tokio uutils/coreutils valkey-io/valkey vuejs/core
"""
_OWN_RUNNERS = {
    "django/django": ("django/test/runner.py",),
    "sympy/sympy": ("bin/*", "sympy/testing/*", "sympy/utilities/pytest.py"),
}
_NOT_TESTS = (".json", ".png", "csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")


class BenchLike(Listed):
    """The layout and rule that SWE-rebench took over from SWE-bench."""

    to_pass_statuses = ("PASSED", "XFAIL")
    kept_statuses = ("PASSED", "XFAIL", "SKIPPED")
    to_pass_upstream = ("SKIPPED",)
    namespace: ClassVar[str]

    test_patch: Text

    def image(self) -> str:
        return f"{self.namespace}/sweb.eval.x86_64.{self.instance_id.lower().replace('__', '_1776_')}:latest"

    def _on_patched_tests(self, command: str) -> str:
        paths = re.findall(r"^diff --git a/.* b/(.*)", self.test_patch, re.MULTILINE)
        targets = [path for path in paths if not path.endswith(_NOT_TESTS)]
        if self.repo == "django/django":
            targets = [path.removesuffix(".py").removeprefix("tests/").replace("/", ".") for path in targets]
        return f"{command} {shlex.join(targets)}"


class Bench(BenchLike):
    """Its commands and parsers are in the `swebench` package."""

    family = "swe_bench"
    benchmark = "SWE-bench"
    runs = "with SWE-bench's command for this repository and version, on the files of the test patch"
    packages = ("swebench",)
    namespace = "swebench"
    repos: ClassVar[list[str]] = _PYTHON_REPOS.split()

    version: Text
    difficulty: str | None = None

    def row_obstacle(self) -> str | None:
        if self.repo not in self.repos:
            return (
                f"{self.repo} is not a repository of {self.benchmark}, so there is no test command for it "
                "(rows of SWE-Gym and SWE-bench Multimodal look alike, and are not supported)"
            )
        return super().row_obstacle()

    def package_obstacle(self) -> str | None:
        known = self.version in upstream_table("swebench_specs").get(self.repo, {})
        return None if known else f"swebench has no test command for version {self.version} of {self.repo}"

    def suite(self) -> Suite:
        spec = upstream_table("swebench_specs")[self.repo][self.version]
        return self._listed_suite(
            **self._commands(spec),
            runner=_OWN_RUNNERS.get(self.repo, ()),
            test_patch=self.test_patch,
            parser="swebench_log",
            parser_input={"repo": self.repo, "instance_id": self.instance_id, "version": self.version},
        )

    def _commands(self, spec: dict[str, Any]) -> dict[str, Any]:
        command = self._on_patched_tests(spec["test_cmd"])
        if command.startswith(("pytest", "tox")):
            command += ' --junitxml="$TASKBAY_REPORT"'
        prelude = "\n".join(spec.get("eval_commands", ()))
        return {"command": command, "prelude": prelude, "install": spec.get("install", "")}


class Multilingual(Bench):
    family = "swe_bench_multilingual"
    benchmark = "SWE-bench Multilingual"
    runs = "after a build, with SWE-bench's commands for this instance"
    repos = _OTHER_REPOS.split()

    def _commands(self, spec: dict[str, Any]) -> dict[str, Any]:
        # The Maven parser takes each test's name from the shell's trace of the command that runs it.
        command = "\n".join(["set -x", *spec["test_cmd"]])
        return {"command": command, "prelude": "\n".join(spec.get("build", ()))}


class InstallConfig(Part):
    test_cmd: Lines = Field(min_length=1)
    log_parser: Text
    install: Lines | None = None


class Rebench(BenchLike):
    family = "swe_rebench"
    benchmark = "SWE-rebench"
    runs = "with the row's `test_cmd`, on the files of the test patch"
    namespace = "swerebench"

    docker_image: str | None = None
    install_config: Annotated[InstallConfig, MaybeJsonText]

    @model_validator(mode="before")
    @classmethod
    def _nest(cls, row: dict[str, Any]) -> dict[str, Any]:
        """verl rows hold the config's fields beside the others."""
        return {"install_config": row, **row}

    def image(self) -> str:
        return self.docker_image or super().image()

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

    def package_obstacle(self) -> str | None:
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
