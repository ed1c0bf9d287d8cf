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
    """Which of a folder's question files to serve. Default: the first of `spider2-lite`, `dev`, `validation`,
    `mini_dev_sqlite`, `test`, `train_spider`, `train` and `train_others`."""
    comparator: Comparator | None = None
    """Default: each row's own benchmark's. Trinity-RFT grades Spider's data with `bird`."""
    parity: bool = False
    """Keeps three faults of the official evaluators, for comparing with published scores. Spider's breaks
    names such as `attribute_value`, and Spider 2.0's passes wrong answers and fails right ones."""
    keep_distinct: bool = False
    """As Spider's `--keep_distinct`."""
    describe_columns: bool = False
    """Adds BIRD's `database_description` files to the prompt."""
    query_timeout_seconds: float = Field(default=30, gt=0, allow_inf_nan=False)
    """For each query: by the clock in `run_sql`, and of processor time in grading."""
    query_memory_mb: int = Field(default=1024, ge=LEAST_MEMORY_MB, le=2**20)
    """For each worker process. There may be ten of them on two cores."""
    max_obs_rows: int = Field(default=10, ge=0)
    """Rows that `run_sql` shows."""
    max_result_rows: int = Field(default=100_000, ge=1, le=2**31)
    """Above this, `run_sql` gives an error in place of a count. Grading has no row limit."""
    export_image: str = Field(default="python:3.12-slim", min_length=1)
    """The image of exported tasks. It needs bash, and Python 3.11 or later as `python3`."""
    export_network: Literal["public", "none"] = "public"
    """Harbor installs most agents inside the container, where they have to reach their model. The gold
    queries are public, so choose `none` where your agent allows it."""
