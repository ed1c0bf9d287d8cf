"""R2E-Gym: the tests are in the image, and a run must end exactly as a recorded one did."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from taskbay.adapters.swe.families.base import DELETE_BYTE_CODE, Instance, MaybeJsonText, Text
from taskbay.adapters.swe.verifier.results import Expected, pytest_id, uncoloured
from taskbay.adapters.swe.verifier.suite import Suite
from taskbay.grading.patches.diffs import touched_paths
from taskbay.model import InfraError

_TEST_PATH = re.compile(r"(^|/)([Tt]ests?/|test_[^/]*$)|_test\.py$")
_LINE_SIGNS = {"context": " ", "added": "+", "deleted": "-", "note": "\\ "}


class R2e(Instance):
    family = "r2e"
    benchmark = "R2E-Gym"
    rule = "Every test must end as it did with the real fix, failures included, and there must be no others."
    runs = "by the image's `run_tests.sh`"
    answers = (
        "execution_result.json",
        "expected_test_output.json",
        "modified_entities.json",
        "modified_files.json",
        "parsed_commit.json",
        "syn_issue.json",
    )
    shipped_tests = ("/r2e_tests", "r2e_tests")

    instance_id: Text = Field(validation_alias=AliasChoices("commit_hash", "instance_id"))
    repo: Text = Field(validation_alias=AliasChoices("repo_name", "repo"))
    image_name: Text = Field(validation_alias=AliasChoices("docker_image", "image_name", "image"))
    expected_output_json: Annotated[dict[str, str], MaybeJsonText]
    parsed_commit_content: str | dict[str, Any] | None = None

    def checkout(self) -> str:
        return DELETE_BYTE_CODE

    def row_obstacle(self) -> str | None:
        return super().row_obstacle() if self.expected_output_json else "expected_output_json is empty"

    def suite(self) -> Suite:
        recorded = self.expected_output_json.items()
        statuses = {pytest_id(uncoloured(name)): status for name, status in recorded}
        expected = tuple(
            Expected(status, tuple(name for name in statuses if statuses[name] == status), (status,))
            for status in sorted(set(statuses.values()), reverse=True)
        )
        return self._suite(
            hidden=["run_tests.sh"],
            runner=["r2e_tests/*"],
            prelude="[ ! -d /r2e_tests ] || { rm -rf r2e_tests && cp -R /r2e_tests .; }",
            command="bash run_tests.sh",
            parser="r2e",
            expected=expected,
            closed=True,
            reports=True,
        )

    def _gold(self) -> str:
        """The fixing commit, less its tests."""
        if not self.parsed_commit_content:
            files = re.split(r"^(?=diff --git )", self.patch or "", flags=re.MULTILINE)
            return "".join(file for file in files if not _is_test_diff(file))
        try:
            commit = self.parsed_commit_content
            files = (json.loads(commit) if isinstance(commit, str) else commit).get("file_diffs", ())
            return "".join(f"{line}\n" for file in files for line in _source_diff(file))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InfraError(f"{self.instance_id}: parsed_commit_content is not a parsed commit") from None


def _is_test_diff(diff: str) -> bool:
    return all(map(_TEST_PATH.search, touched_paths(diff)))


def _source_diff(file: dict[str, Any]) -> Iterator[str]:
    path = file["header"]["file"]["path"]
    mode = file["header"].get("misc_line") or ""
    adds_or_deletes = mode.startswith(("new file mode", "deleted file mode"))
    if not path.endswith(".py") or _TEST_PATH.search(path) or not (file["hunks"] or adds_or_deletes):
        return
    yield f"diff --git a/{path} b/{path}"
    if adds_or_deletes:
        yield mode
    if file["hunks"]:
        yield f"--- {file['minus_file']['path']}"
        yield f"+++ {file['plus_file']['path']}"
    for hunk in file["hunks"]:
        ranges = hunk["descriptor"]
        yield f"@@ -{_range(ranges['old_range'])} +{_range(ranges['new_range'])} @@"
        yield from (_LINE_SIGNS[line["type"]] + line["content"] for line in hunk["line_group"]["all_lines"])


def _range(lines: dict[str, int | None]) -> str:
    return f"{lines['start']}" if lines.get("length") is None else f"{lines['start']},{lines['length']}"
