"""The options that name a model on an endpoint."""

import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from taskbay.llm import ANTHROPIC_URL, OPENAI_URL
from taskbay.model import InputError

if TYPE_CHECKING:
    from taskbay.llm.client import ModelClient


@dataclass(frozen=True)
class EndpointOptions:
    model: Annotated[str | None, Option(help="The model's name at the endpoint.")] = None
    base_url: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="The endpoint. Default: $OPENAI_BASE_URL, else OpenAI's. "
            "With --api messages: $ANTHROPIC_BASE_URL, else Anthropic's.",
        ),
    ] = None
    api: Annotated[
        str,
        Option(
            metavar="chat|responses|messages",
            help="What the endpoint speaks: Chat Completions, OpenAI's Responses or Anthropic's Messages.",
        ),
    ] = "chat"
    api_key_env: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The variable with the key. Default: OPENAI_API_KEY, if set. "
            "With --api messages: ANTHROPIC_API_KEY.",
        ),
    ] = None
    price: Annotated[
        str | None,
        Option(
            metavar="IN,OUT[,CACHED]",
            help="The model's price in US dollars a million tokens. Default: its provider's, if known.",
        ),
    ] = None
    request_timeout_seconds: Annotated[float, Option(min=0.001, help="For one try of one request.")] = 1800

    @property
    def _provider(self) -> tuple[str, str]:
        """The name and address of the provider whose API it is."""
        return ("Anthropic", ANTHROPIC_URL) if self.api == "messages" else ("OpenAI", OPENAI_URL)

    @property
    def url(self) -> str:
        provider, default = self._provider
        return (self.base_url or os.environ.get(f"{provider.upper()}_BASE_URL") or default).rstrip("/")

    @asynccontextmanager
    async def open_client(self) -> AsyncIterator["ModelClient"]:
        from taskbay.llm.client import DIALECTS, ModelClient  # Late, to keep the server's start quick.
        from taskbay.llm.prices import Price

        if not self.model:
            raise InputError("give --model NAME, or --agent 'COMMAND'")
        if self.api not in DIALECTS:
            raise InputError(f"--api takes chat, responses or messages, not {self.api!r}")
        price = None if self.price is None else Price.parse(self.price)
        provider, default_url = self._provider
        variable = self.api_key_env or f"{provider.upper()}_API_KEY"
        key = os.environ.get(variable, "").strip()
        if not key and self.api_key_env:
            raise InputError("--api-key-env takes the name of a variable that is set, and not the key itself")
        if not key and self.url == default_url:
            raise InputError(
                f"give --base-url URL for a server of your own, or set {variable} for {provider}"
            )
        api, seconds = self.api, self.request_timeout_seconds
        client = ModelClient(self.model, self.url, key, api=api, timeout_seconds=seconds, price=price)
        async with aclosing(client):
            yield client
