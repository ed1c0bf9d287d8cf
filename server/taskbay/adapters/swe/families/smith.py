"""SWE-smith: one image per repository, and a `patch` that puts the bug in."""

import shlex
from functools import lru_cache

from taskbay.adapters.swe.families.base import DELETE_BYTE_CODE, Listed, Text, upstream_table
from taskbay.adapters.swe.verifier import upstream
from taskbay.adapters.swe.verifier.suite import Suite


@lru_cache(maxsize=64)
def _command(profile: str, fail_to_pass: tuple[str, ...], pass_to_pass: tuple[str, ...]) -> str:
    instance = {"instance_id": f"{profile}.0", "FAIL_TO_PASS": fail_to_pass, "PASS_TO_PASS": pass_to_pass}
    return str(upstream.ask("swesmith_command", profile=profile, instance=instance))


class Smith(Listed):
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
            _command(self._profile(), self.fail_to_pass, self.pass_to_pass),
            parser="swesmith_log",
            parser_input={"profile": self._profile()},
            gold_reversed=True,
        )

    def _profile(self) -> str:
        return self.repo.rpartition("/")[2]
