"""One task's hidden tests, in the same terms for every family."""

from dataclasses import dataclass, field
from typing import Any

from taskbay.grading.patches.steering import Guard

ABSENT = "ABSENT"
"""The status of a test that the run did not mention."""


@dataclass(frozen=True, repr=False)
class Expected:
    label: str
    names: tuple[str, ...]
    accepted: tuple[str, ...]
    accepted_upstream: tuple[str, ...] = ()
    """Further statuses, which only the benchmark's own harness lets through."""


@dataclass(frozen=True, repr=False)
class Suite:
    command: str
    parser: str
    expected: tuple[Expected, ...]
    guard: Guard = field(default_factory=Guard)
    test_patch: str = ""
    files: dict[str, str] = field(default_factory=dict)
    """Written after the patches."""
    prelude: str = ""
    """Runs before `command`, in the same shell. Its output is not parsed."""
    install: str = ""
    """Builds the project again, if a change calls for it."""
    deliver_to: str = ""
    """Set if `command` applies the patch itself, from this file."""
    parser_input: dict[str, Any] = field(default_factory=dict)
    """What a benchmark's own parser needs to know of the row."""
    closed: bool = False
    """Whether a test that is not expected fails the run."""
    uncolour: bool = True
    """Whether the names were taken from a log with its colour codes removed."""
    timed_names: bool = False
    """Whether names may hold durations, which the comparison must ignore."""
    reports: bool = False
    """Whether the runner is likely to write a JUnit report."""
    runs_on_node: bool = False
    """Whether the runner may be jest, vitest or mocha, which write one only when asked."""
    gold: str | None = None
    gold_reversed: bool = False
    timeout_seconds: float = 1800
