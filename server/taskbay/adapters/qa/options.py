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
    """None lets each row's layout choose."""
    split: str | None = None
    image: str = Field(default="python:3.12-slim", min_length=1)
    shown_tests: int | None = Field(default=None, ge=0)
    """How many of a list of tests the prompt shows. None is the first, unless it is the only one."""
    test_timeout_seconds: float = Field(default=10, gt=0, allow_inf_nan=False)
    math_timeout_seconds: float = Field(default=5, gt=0, le=3600)
    """Of processor time, so that a busy machine changes no reward."""
