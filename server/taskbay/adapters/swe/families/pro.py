"""SWE-bench Pro: each instance has a script that runs its tests, and a program that reads their output.

The id and the image's tag name the fixing commit, so with a public network an agent can download it. Hidden
tests come from `test_patch`, so a binary file that it lacks is missing. For `grade --logs`, an instance's log
is the JSON that its parser wrote.
"""

import ast
import json
import re
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import Annotated, Self

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, model_validator

from taskbay.adapters.swe.families.base import Listed, NamesImage, Script, Text
from taskbay.adapters.swe.verifier.results import PRO_RESULTS
from taskbay.adapters.swe.verifier.suite import Suite
from taskbay.model import InfraError

# Where a clone of the benchmark's repository keeps what its rows lack.
_FILES = {
    "run_script": "run_scripts/{}/run_script.sh",
    "parser_script": "run_scripts/{}/parser.py",
    "base_dockerfile": "dockerfiles/base_dockerfile/{}/Dockerfile",
    "instance_dockerfile": "dockerfiles/instance_dockerfile/{}/Dockerfile",
}
_ENV = re.compile(r"^[ \t]*ENV +(\w+=(?:.*\\\n)*.*)", re.MULTILINE)

# The parser is the row's code, so it runs in the sandbox. It is no file there, which the tests could
# rewrite, and it imports nothing from the repository.
_COMMAND = """\
folder=$(mktemp -d) && printf %s {run_script} >"$folder/run_script.sh"
bash "$folder/run_script.sh" {selected} >"$folder/stdout.log" 2>"$folder/stderr.log"
status=$?
cat "$folder/stdout.log" "$folder/stderr.log"
rm -rf "$folder/output.json"
"$(command -v python || command -v python3)" -I -c {parser} "$folder"/{{stdout.log,stderr.log,output.json}}
printf '\\n%s\\n' '{marker}'
cat "$folder/output.json"
exit $status\
"""


def _from_list_text(value: object) -> object:
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    try:
        return ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError("the text is not a list in JSON or Python") from None


def _from_commas(value: object) -> object:
    is_joined = isinstance(value, str) and not value.lstrip().startswith("[")
    return [value] if is_joined else _from_list_text(value)


def _unquoted(text: str) -> str:
    """Some rows' texts were written as JSON twice."""
    if text.startswith('"'):
        with suppress(ValueError):
            return str(json.loads(text))
    return text


_Names = Annotated[tuple[str, ...], BeforeValidator(_from_list_text)]
_Prose = Annotated[str, AfterValidator(_unquoted)]


class Pro(Listed, NamesImage):
    family = "swe_bench_pro"
    benchmark = "SWE-bench Pro"
    runs = "by the instance's `run_script.sh`, and read by its `parser.py`"

    problem_statement: _Prose
    requirements: _Prose = ""
    interface: _Prose = ""
    language: str | None = Field(default=None, alias="repo_language")
    base_commit: str = Field(pattern="^[0-9a-f]+$")
    dockerhub_tag: str = ""
    test_patch: Text
    fail_to_pass: _Names = Field(validation_alias=AliasChoices("fail_to_pass", "FAIL_TO_PASS"))
    pass_to_pass: _Names = Field(validation_alias=AliasChoices("pass_to_pass", "PASS_TO_PASS"))
    selected_test_files_to_run: Annotated[tuple[str, ...], BeforeValidator(_from_commas)]
    run_script: Script = ""
    parser_script: Script = Field(
        default="", validation_alias=AliasChoices("parser_script", "parser", "parsing_script")
    )
    base_dockerfile: Script = ""
    instance_dockerfile: Script = ""

    @model_validator(mode="after")
    def _has_image(self) -> Self:
        if not (self.dockerhub_tag or self.named_image()):
            raise ValueError("dockerhub_tag is missing")
        return self

    def statement(self) -> str:
        headings = {"Requirements": self.requirements, "New interfaces introduced": self.interface}
        sections = [f"{heading}:\n{text}" for heading, text in headings.items() if text.strip()]
        return "\n\n".join([self.problem_statement, *sections])

    def image(self) -> str:
        return self.named_image() or f"jefzda/sweap-images:{self.dockerhub_tag}"

    def workdir(self) -> str:
        return "/app"

    def checkout(self) -> str:
        # A user's own image need not have that commit.
        git, base = "git --git-dir=.git", self.base_commit
        return f"! {git} cat-file -e {base} 2>/dev/null || {git} checkout --quiet --force {base}"

    def with_files(self, folders: list[Path]) -> Self:
        if Path(self.instance_id).name != self.instance_id:
            return self
        found = {}
        for field, pattern in _FILES.items():
            paths = [folder / pattern.format(self.instance_id) for folder in folders]
            if not getattr(self, field) and (path := next(filter(Path.is_file, paths), None)):
                try:
                    found[field] = path.read_text(encoding="utf-8-sig")
                except (OSError, UnicodeError):
                    raise InfraError(f"{path} cannot be read as UTF-8 text") from None
        return self.model_copy(update=found)

    def setup_obstacle(self) -> str | None:
        if self.run_script and self.parser_script:
            return None
        return (
            "the row lacks its run_script.sh or parser.py: clone scaleapi/SWE-bench_Pro-os, "
            "and name the folder with `-o scripts=FOLDER`"
        )

    def suite(self) -> Suite:
        settings = _ENV.findall(f"{self.base_dockerfile}\n{self.instance_dockerfile}")
        selected = ",".join(self.selected_test_files_to_run)
        command = _COMMAND.format(
            run_script=quote(self.run_script),
            selected=quote(selected) if selected else "",
            parser=quote(self.parser_script),
            marker=PRO_RESULTS,
        )
        # The benchmark takes the tests from the fixing commit, which no sandbox here holds.
        return self._listed_suite(
            command,
            own_script=self.run_script,
            prelude="\n".join(f"export {setting}" for setting in settings),
            test_patch=self.test_patch,
            parser="pro",
        )
