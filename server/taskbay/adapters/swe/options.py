"""The settings of one SWE task set."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from taskbay.adapters.base import Options
from taskbay.adapters.swe.records import FAMILIES
from taskbay.model import suggest
from taskbay.sandboxes.base import Network


def _known_family(name: str) -> str:
    if name not in FAMILIES:
        raise ValueError(f"unknown family {name!r}. {suggest(name, FAMILIES)}")
    return name


def _listed(value: object) -> object:
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


def _as_text(value: object) -> object:
    return str(value) if isinstance(value, int | float) else value


_Repos = Annotated[tuple[str, ...], BeforeValidator(_listed)]


class SweOptions(Options):
    task_type: Annotated[str, AfterValidator(_known_family)] | None = None
    """The family of every row. Default: detected from each row's fields."""
    dataset: str | None = None
    """For a source that holds several: the name of one's file or folder, such as `openswe_oss`."""
    split: str | None = None
    """Only files whose name or folder has this word. Among shards named as the hub names them, the default is
    the first of `filtered`, `resolved`, `test` and `train`."""
    repos: _Repos = ()
    """Only these repositories, each as `owner/name` or `name`."""
    exclude_repos: _Repos = ()
    """All but these."""
    env: dict[str, Annotated[str, BeforeValidator(_as_text)]] = {}
    """Variables for the agent and the tests."""
    image_prefix: str = ""
    """A registry or mirror, put before every image name."""
    workdir: Annotated[str, Field(pattern="^/.")] | None = None
    """Where the repository is in the image. Default: the family's."""
    cpus: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """Each sandbox's limit, which bubblewrap cannot enforce."""
    memory_mb: int | None = Field(default=None, gt=0)
    """The same for memory."""
    network: Network = "none"
    """`public` lets the tests reach the internet, and lets the agent download the fix."""
    test_timeout_seconds: float = Field(default=1800, gt=0, allow_inf_nan=False)
    """The limit of one test run."""
    export_image: str = "python:3.12"
    """What `taskbay export` builds on when a task's image is a folder."""
    scripts: Path | None = None
    """A clone of SWE-bench Pro's repository, or its `run_scripts`, for rows that lack their scripts."""

    def __repr_args__(self) -> Iterable[tuple[str | None, Any]]:
        """Stored runs know their options by this text, and earlier ones had no `scripts`."""
        return [pair for pair in super().__repr_args__() if pair != ("scripts", None)]

    def admits(self, repo: str) -> bool:
        """Repositories are given as `owner/name` or `name`, in any case."""
        names = {repo.lower(), repo.lower().rpartition("/")[2]}
        included, excluded = ({name.lower() for name in given} for given in (self.repos, self.exclude_repos))
        return names.isdisjoint(excluded) and not (included and names.isdisjoint(included))
