"""A real coding agent, inside the task's sandbox."""

import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

from typer import Option

from taskbay.bay import Bay
from taskbay.cli.endpoint import EndpointOptions
from taskbay.model import InputError
from taskbay.runs.images import progress_log
from taskbay.runs.rollouts.run import Agent


@dataclass(frozen=True)
class HarnessOptions:
    harness: Annotated[
        str | None,
        Option(
            metavar="NAME[@VERSION]",
            help="A coding agent to run inside each task's sandbox, with its own tools, on --model: "
            "claude-code, codex, opencode or mini-swe-agent. It is fetched once, at a pinned version.",
        ),
    ] = None

    @asynccontextmanager
    async def open(self, bay: Bay, endpoint: EndpointOptions, tasks: Iterable[str]) -> AsyncIterator[Agent]:
        from taskbay.runs.harnesses.agent import HarnessAgent  # Late, to keep the server's start quick.
        from taskbay.runs.harnesses.base import find_harness
        from taskbay.runs.harnesses.platforms import Platform
        from taskbay.surfaces.agents_only import serving_agents

        harness = find_harness(self.harness or "")
        if not endpoint.model:
            raise InputError("with --harness, give --model NAME too")
        if not any(bay.indexed_task(task).needs_sandbox for task in tasks):
            raise InputError(
                "--harness runs in a task's sandbox, and these tasks are answered without one: "
                "leave it out to let the model play by itself, or use --agent"
            )
        if not bay.isolates:
            raise InputError(
                "--harness needs a sandbox that isolates: use --sandbox docker, oci or bubblewrap"
            )
        async with endpoint.open_client() as client, serving_agents(bay, client, systems_only=True) as server:
            agent = HarnessAgent(harness, server, bay.home)
            progress_log.setLevel(logging.INFO)
            await agent.fetch(Platform.usual())
            yield agent
