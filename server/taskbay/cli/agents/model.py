"""A model on an endpoint."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

from typer import Option

from taskbay.cli.endpoint import EndpointOptions
from taskbay.model import InputError
from taskbay.runs.rollouts.model import ModelAgent
from taskbay.runs.rollouts.run import Agent


@dataclass(frozen=True)
class ModelOptions(EndpointOptions):
    protocol: Annotated[
        str, Option(metavar="tools|text", help="Tool calls, or <action> and <answer> tags.")
    ] = "tools"

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Agent]:
        if self.protocol not in ("tools", "text"):
            raise InputError(f"--protocol takes tools or text, not {self.protocol!r}")
        async with self.open_client() as client:
            yield ModelAgent(client, "text" if self.protocol == "text" else "tools")
