"""A program of the user's, on this machine."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import anyio
from typer import Option

from taskbay.bay import Bay
from taskbay.cli.output import note
from taskbay.model import InputError
from taskbay.runs.rollouts.confinement import Confinement, confine, obstacle
from taskbay.runs.rollouts.program import Command, ProgramAgent, passed_variables
from taskbay.runs.rollouts.run import Agent
from taskbay.surfaces.access import Access


class _AgentsOnly(Access):
    """It notes the episodes whose agent has connected. No one is told the operator's token."""

    def __init__(self) -> None:
        super().__init__("127.0.0.1", operator_token=secrets.token_urlsafe(24))
        self.connected: set[str] = set()

    def episode_of(self, token: str) -> str | None:
        episode = super().episode_of(token)
        if episode:
            self.connected.add(episode)
        return episode


@dataclass(frozen=True)
class ProgramOptions:
    agent: Annotated[
        str | None,
        Option(
            metavar="COMMAND",
            help="An MCP client to start for each episode, with {prompt} and {mcp_config} filled in.",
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
    async def open(self, bay: Bay, model: str | None) -> AsyncIterator[Agent]:
        from taskbay.surfaces import http

        command, variables = Command.parse(self.agent or ""), passed_variables(self.agent_env or ())
        if command.uses("model") != bool(model):
            raise InputError("with --agent, --model fills {model} in the command: give both or neither")
        confinement = await anyio.to_thread.run_sync(self._confine, bay, command)
        access = _AgentsOnly()
        with http.listen("127.0.0.1", 0) as listener:
            async with http.serving(bay, listener, access) as base:
                url = base + http.AGENT_PATH
                yield ProgramAgent(
                    command, url, access.agent_token, access.connected, model, variables, confinement
                )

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
