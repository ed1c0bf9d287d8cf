"""What people and agents read about a SWE task."""

import re

REWARD_DESIGN = (
    "1 if the hidden tests end as they do with the real fix, else 0. "
    "The agent's patch is tested in a fresh sandbox, less its changes to tests and test configuration."
)

PROMPT = """\
Resolve the issue below in the repository {repo}, which is your working directory.

<issue>
{statement}
</issue>

Change the source code. When you submit, your changes to the repository are checked by hidden tests in a \
fresh copy of this environment. Changes to tests and test configuration do not count.\
"""

GRADING = """\
# Graded by hidden tests, as in {family.benchmark}

The reward is 1 or 0. {rule}

1. On `submit`, every change in the repository is saved as a patch, whether it was committed or not.
2. The patch is applied in a fresh sandbox. Changes to tests, to the test runner and to its configuration \
are left out, unless the real fix touches that file.
3. The hidden tests are put in place and run {family.runs}. The time limit is {timeout:g} s.
4. A pass counts only if the runner's JUnit report, where there is one, agrees. A skip or an expected \
failure counts only if the real fix gets the same.

A patch earns 0 if it does not apply, or makes the tests crash or hang. If the real fix does not pass \
here either, the episode is unscored.

Withheld: the real fix, the hidden tests and their names.
"""


def title(statement: str) -> str:
    """The first line that says something, less the markup that some families put around it."""
    lines = (
        re.sub(r"\[/?ISSUE\]|^[#*\s]*(Title:)?|\*+\s*$", "", line).strip(" *")
        for line in statement.split("\n")
    )
    first = next(filter(None, map(str.strip, lines)), "")
    return first if len(first) <= 120 else f"{first[:119]}…"
