"""The options that say who plays a run: a model on an endpoint, or a program."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import anyio
from typer import Option

from taskbay.bay import Bay
from taskbay.cli.output import note
from taskbay.model import InputError
from taskbay.runs.rollouts.attempt import Agent
from taskbay.runs.rollouts.command import Command, passed_variables
from taskbay.runs.rollouts.confinement import Confinement, confine, obstacle
from taskbay.runs.rollouts.endpoint import OPENAI_URL, Endpoint
from taskbay.runs.rollouts.model import ModelAgent
from taskbay.runs.rollouts.program import ProgramAgent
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
class ModelOptions:
    model: Annotated[str | None, Option(help="The model's name at the endpoint.")] = None
    base_url: Annotated[
        str | None, Option(metavar="URL", help="The endpoint. Default: $OPENAI_BASE_URL, else OpenAI's.")
    ] = None
    api_key_env: Annotated[
        str | None, Option(metavar="NAME", help="The variable with the key. Default: OPENAI_API_KEY, if set.")
    ] = None
    protocol: Annotated[
        str, Option(metavar="tools|text", help="Tool calls, or <action> and <answer> tags.")
    ] = "tools"
    request_timeout_seconds: Annotated[float, Option(min=0.001, help="For one try of one request.")] = 1800

    @property
    def url(self) -> str:
        return (self.base_url or os.environ.get("OPENAI_BASE_URL") or OPENAI_URL).rstrip("/")

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Agent]:
        if not self.model:
            raise InputError("give --model NAME, or --agent 'COMMAND'")
        if self.protocol not in ("tools", "text"):
            raise InputError(f"--protocol takes tools or text, not {self.protocol!r}")
        key = os.environ.get(self.api_key_env or "OPENAI_API_KEY", "").strip()
        if not key and self.api_key_env:
            raise InputError("--api-key-env takes the name of a variable that is set, and not the key itself")
        if not key and self.url == OPENAI_URL:
            raise InputError("give --base-url URL for a server of your own, or set OPENAI_API_KEY for OpenAI")
        async with aclosing(Endpoint(self.model, self.url, key, self.request_timeout_seconds)) as endpoint:
            yield ModelAgent(endpoint, "text" if self.protocol == "text" else "tools")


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
        str, Option(metavar="auto|bubblewrap|none", help="What keeps it from the sources and the store.")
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
                yield ProgramAgent(
                    command,
                    lambda episode: (base + http.AGENT_PATH, access.agent_token(episode)),
                    lambda episode: episode in access.connected,
                    model=model,
                    variables=variables,
                    confinement=confinement,
                )

    def _confine(self, bay: Bay, command: Command) -> Confinement | None:
        if self.agent_sandbox not in ("auto", "bubblewrap", "none"):
            raise InputError(f"--agent-sandbox takes auto, bubblewrap or none, not {self.agent_sandbox!r}")
        if self.agent_sandbox == "none":
            return None
        if reason := obstacle():
            if self.agent_sandbox == "bubblewrap":
                raise InputError(reason)
            note(f"taskbay: {reason}, so the agent can read the answers. Reports will say so.")
            return None
        confinement = confine(bay, command, [Path(os.path.abspath(path)) for path in self.agent_path or ()])
        for folder in confinement.uncovered:
            note(
                f"taskbay: the agent can read {folder}, where answers may lie beside a source's file. "
                "Reports will say so, unless that file is moved to a folder of its own."
            )
        return confinement
