"""The settings of a SQL task set."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from taskbay.adapters.base import Options

Comparator = Literal["bird", "spider"]
LEAST_MEMORY_MB = 64


class SqlOptions(Options):
    db_root: Path | None = None
    """The folder of `<db_id>/<db_id>.sqlite`, if it is not beside the questions."""
    split: str | None = None
    """Which of a folder's question files to serve."""
    comparator: Comparator | None = None
    """None is each row's own benchmark's."""
    parity: bool = False
    keep_distinct: bool = False
    describe_columns: bool = False
    query_timeout_seconds: float = Field(default=30, gt=0, allow_inf_nan=False)
    query_memory_mb: int = Field(default=1024, ge=LEAST_MEMORY_MB, le=2**20)
    max_obs_rows: int = Field(default=10, ge=0)
    max_result_rows: int = Field(default=100_000, ge=1, le=2**31)
    export_image: str = Field(default="python:3.12-slim", min_length=1)
    export_network: Literal["public", "none"] = "public"
    """Harbor installs most agents inside the container, where they have to reach their model."""
