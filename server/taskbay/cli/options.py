"""The options that recur."""

import json
import logging
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ByteSize, TypeAdapter
from typer import Argument, Option

from taskbay.bay import Bay
from taskbay.model import InputError
from taskbay.runs.images import trimming
from taskbay.runs.selection import TEST_SHARE, Choice, choose_tasks

log = logging.getLogger(__name__)

AsJson = Annotated[bool, Option("--json", help="Print JSON Lines on stdout.")]
Concurrency = Annotated[int, Option("--concurrency", "-j", min=1, max=4096, help="Tasks at a time.")]


@dataclass(frozen=True)
class Sources:
    sources: Annotated[
        list[str] | None,
        Argument(
            metavar="[SOURCE]...",
            help="[NAME=]PATH or hf://org/dataset. With none: those of taskbay.toml, else the demo tasks.",
        ),
    ] = None
    format: Annotated[str | None, Option(help="The sources' format, if it is not to be detected.")] = None
    config: Annotated[Path | None, Option(help="A config file, in place of ./taskbay.toml.")] = None
    option: Annotated[
        list[str] | None,
        Option("--option", "-o", metavar="KEY=VALUE", help="A task set option. VALUE is JSON or plain text."),
    ] = None
    only: Annotated[Path | None, Option(help="Keep only the tasks listed in this file (see `check`).")] = None
    sandbox: Annotated[
        str | None,
        Option(metavar="NAME", help="auto, docker, oci, bubblewrap, ray, local (no isolation) or a plug-in."),
    ] = None
    image: Annotated[list[str] | None, Option(metavar="REF=IMAGE", help="Replace a task's image.")] = None
    cache_size: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            envvar="TASKBAY_CACHE_SIZE",
            help="Evict fetched and built images past this, such as 200GB. Default: $TASKBAY_CACHE_SIZE.",
            show_envvar=False,
        ),
    ] = None

    @property
    def max_cache_bytes(self) -> int | None:
        if self.cache_size is None:
            return None
        with suppress(ValueError, OverflowError):
            size = TypeAdapter(ByteSize).validate_python(self.cache_size)
            # A bare 200 would be bytes, and evict everything.
            if re.fullmatch(r"0|\d+(\.\d+)? ?[a-zA-Z]+", self.cache_size):
                return int(size)
        raise InputError(
            f"--cache-size or TASKBAY_CACHE_SIZE takes a size such as 200GB, not {self.cache_size!r}"
        )

    @asynccontextmanager
    async def open(self, *, failures_shown: int | None = 5, **settings: Any) -> AsyncIterator[Bay]:
        """Rows that failed to load are told on stderr: so many of each task set, or all for None."""
        options = _nested(pairs(self.option, "--option", "KEY=VALUE"))
        max_cache_bytes = self.max_cache_bytes
        async with Bay.open(
            *self.sources or (),
            format=self.format,
            config=self.config,
            options={**options, "only": self.only} if self.only else options,
            sandbox=self.sandbox,
            images=dict(pairs(self.image, "--image", "REF=IMAGE")),
            **settings,
        ) as bay:
            for source in bay.sources.values():
                shown = source.failures[:failures_shown]
                for failure in shown:
                    row = "" if failure.position is None else f", row {failure.position}"
                    log.warning("not loaded: %s%s: %s", failure.file, row, failure.cause)
                if more := len(source.failures) - len(shown):
                    log.warning("and %d more; `taskbay tasks` lists all", more)
            async with trimming(bay, max_cache_bytes):
                yield bay


@dataclass(frozen=True)
class Selection:
    task: Annotated[list[str] | None, Option(metavar="REF", help="Only this task. Repeatable.")] = None
    query: Annotated[str, Option(help="Only tasks that have all these words.", show_default=False)] = ""
    filter: Annotated[
        list[str] | None, Option(metavar="FACET=VALUE", help="Only tasks with this facet value. Repeatable.")
    ] = None
    split: Annotated[
        Literal["train", "test"] | None,
        Option(metavar="train|test", help="Only one side of a split that is the same everywhere."),
    ] = None
    test_share: Annotated[
        float | None, Option(metavar="SHARE", help=f"The size of the test split. Default: {TEST_SHARE}.")
    ] = None
    skip_solved: Annotated[
        list[str] | None,
        Option(metavar="RUN", help="Leave out tasks that every sample of this run solved. Repeatable."),
    ] = None
    skip_unsolved: Annotated[
        list[str] | None,
        Option(metavar="RUN", help="Leave out tasks on which no sample of it earned anything. Repeatable."),
    ] = None
    skip_unsound: Annotated[
        bool, Option("--skip-unsound", help="Leave out tasks that failed their latest check or audit.")
    ] = False
    shuffle: Annotated[int | None, Option(metavar="SEED", help="Take the tasks in a random order.")] = None
    weight: Annotated[
        list[str] | None,
        Option(metavar="TASKSET=N", help="Mix task sets in proportion, until one runs out. Default: 1 each."),
    ] = None
    limit: Annotated[int | None, Option(min=0, help="Only the first so many.")] = None

    async def refs(self, bay: Bay) -> list[str]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        filters: dict[str, list[str]] = {}
        for facet, value in pairs(given.pop("filter", None), "--filter", "FACET=VALUE"):
            filters.setdefault(facet, []).append(value)
        weights = dict(pairs(given.pop("weight", None), "--weight", "TASKSET=N"))
        tasks = given.pop("task", ())
        choice = Choice.parse({**given, "tasks": tasks, "filters": filters, "weights": weights})
        return await choose_tasks(bay, choice)

    async def some_refs(self, bay: Bay) -> list[str]:
        """As `refs`, for commands that would otherwise pass by doing nothing."""
        if refs := await self.refs(bay):
            return refs
        raise InputError("no task is selected: `taskbay tasks` with the same sources lists them")


def pairs(given: Iterable[str] | None, flag: str, form: str) -> list[tuple[str, str]]:
    found = [text.partition("=") for text in given or ()]
    for name, sign, _ in found:
        if not (name and sign):
            raise InputError(f"{flag} takes {form}")
    return [(name, value) for name, _, value in found]


def _nested(settings: list[tuple[str, str]]) -> dict[str, Any]:
    """`env.NAME=x` sets one key of the table `env`, and takes its value as text."""
    options: dict[str, Any] = {}
    for name, text in settings:
        table, dot, key = name.partition(".")
        value: Any = text
        if not dot or table == "rollout":
            with suppress(ValueError, RecursionError):
                value = json.loads(text)
        if not dot:
            options[name] = value
        elif isinstance(options.setdefault(table, {}), dict):
            options[table][key] = value
        else:
            raise InputError(f"--option {table} is given both as a value and as a table")
    return options
