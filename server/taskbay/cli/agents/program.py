"""A program of the user's, on this machine."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import anyio
from typer import Option

from taskbay.bay import Bay
from taskbay.cli.endpoint import EndpointOptions
from taskbay.cli.output import note
from taskbay.model import InputError
from taskbay.runs.rollouts.admission import MODEL_VARIABLES
from taskbay.runs.rollouts.confinement import Confinement, confine, obstacle
from taskbay.runs.rollouts.program import Command, ProgramAgent, passed_variables
from taskbay.runs.rollouts.run import Agent


@dataclass(frozen=True)
class ProgramOptions:
    agent: Annotated[
        str | None,
        Option(
            metavar="COMMAND",
            help="An MCP client to start for each episode, with {prompt} and {mcp_config} filled in. "
            "With --base-url it reaches --model through a recording gateway, whose address and key are in "
            "OPENAI_BASE_URL, OPENAI_API_KEY, ANTHROPIC_BASE_URL and ANTHROPIC_API_KEY.",
        ),
    ] = None
    agent_env: Annotated[
        list[str] | None, Option(metavar="NAME", help="A variable to pass on to it. Repeatable.")
    ] = None
    agent_path: Annotated[
        list[Path] | None, Option(exists=True, help="A file or folder that it may read. Repeatable.")
    ] = None
    agent_sandbox: Annotated[
        Literal["auto", "bubblewrap", "none"],
        Option(metavar="auto|bubblewrap|none", help="What keeps it from the sources and the store."),
    ] = "auto"

    @asynccontextmanager
    async def open(self, bay: Bay, endpoint: EndpointOptions) -> AsyncIterator[Agent]:
        from taskbay.surfaces.agents_only import serving_agents

        command, variables = Command.parse(self.agent or ""), passed_variables(self.agent_env or ())
        model, has_gateway = endpoint.model, endpoint.base_url is not None
        if has_gateway and not model:
            raise InputError("with --base-url, give --model NAME too")
        if not has_gateway and command.uses("model") != bool(model):
            raise InputError(
                "with --agent and no --base-url, --model fills {model} in the command: give both or neither"
            )
        for name in variables.keys() & {*MODEL_VARIABLES, endpoint.api_key_env} if has_gateway else ():
            raise InputError(f"with --base-url the agent gets its gateway's address and key, and not {name}")
        confinement = await anyio.to_thread.run_sync(self._confine, bay, command)
        async with (
            endpoint.open_client() if has_gateway else nullcontext() as client,
            serving_agents(bay, client) as server,
        ):
            yield ProgramAgent(command, server, model, variables, confinement)

    def _confine(self, bay: Bay, command: Command) -> Confinement | None:
        if self.agent_sandbox == "none":
            return None
        if reason := obstacle():
            if self.agent_sandbox == "bubblewrap":
                raise InputError(reason)
            note(f"taskbay: {reason}, so the agent can read the answers. Reports will say so.")
            return None
        shown = [Path(os.path.abspath(path)) for path in self.agent_path or ()]
        confinement = confine(bay, command.files, command.script, shown)
        for folder in confinement.uncovered:
            note(
                f"taskbay: the agent can read {folder}, where answers may lie beside a source's file. "
                "Reports will say so, unless that file is moved to a folder of its own."
            )
        return confinement
