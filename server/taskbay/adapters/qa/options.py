"""The options of a `qa` task set."""

from typing import Literal

from pydantic import Field

from taskbay.adapters.base import Options

Match = Literal["exact", "number", "math", "choice", "tests"]


class QaOptions(Options, coerce_numbers_to_str=True):
    question: str | None = Field(default=None, min_length=1)
    """The column of the question."""
    answer: str | None = Field(default=None, min_length=1)
    """The column of the reference or, for `tests`, of the tests."""
    match: Match | None = None
    """The rule. Default: each row's layout chooses."""
    split: str | None = None
    """Of a folder, the files with that name or in such a folder, as `train` or `main/test`. Default: the
    first of `test`, `validation`, `dev` and `train`."""
    image: str = Field(default="python:3.12-slim", min_length=1)
    """For `tests`: any image with `python3`, 3.8 or later."""
    shown_tests: int | None = Field(default=None, ge=0)
    """How many of a list of tests the prompt shows. Default: the first, unless it is the only one. MBPP's
    paper shows all three, which code can simply echo."""
    test_timeout_seconds: float = Field(default=10, gt=0, allow_inf_nan=False)
    """For all of a task's tests."""
    math_timeout_seconds: float = Field(default=5, gt=0, le=3600)
    """Of processor time, so that a busy machine changes no reward. An answer that needs more earns 0."""
