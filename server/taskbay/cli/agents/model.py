"""A model on an endpoint."""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

from typer import Option

from taskbay.llm import OPENAI_URL
from taskbay.model import InputError
from taskbay.runs.rollouts.endpoint import Endpoint
from taskbay.runs.rollouts.model import ModelAgent
from taskbay.runs.rollouts.run import Agent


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
