"""What agents ask besides calls. Neither is recorded, and an endpoint that cannot say is no outage."""

from collections.abc import Mapping
from contextlib import suppress

import anyio

from taskbay.llm import Json
from taskbay.llm.cap import estimate
from taskbay.llm.client import ModelClient
from taskbay.llm.exchange import MISSHAPEN
from taskbay.llm.faults import CallError
from taskbay.llm.gateway.wire import read_object

_SECONDS = 10


async def model(client: ModelClient) -> Json:
    """The run's model with what the endpoint says of it, in OpenAI's shape and Anthropic's at once."""
    entry: Json = {"id": client.model, "object": "model", "created": 0, "owned_by": "taskbay"}
    entry |= {"type": "model", "display_name": client.model, "created_at": "1970-01-01T00:00:00Z"}
    with anyio.move_on_after(_SECONDS), suppress(CallError, *MISSHAPEN):
        for served in (read_object((await client.models()).body) or {})["data"]:
            if served["id"] == client.model:
                entry |= served
    return entry


def listed(entry: Json) -> Json:
    ends = {"first_id": entry["id"], "last_id": entry["id"]}
    return {"object": "list", "data": [entry], "has_more": False, **ends}


async def count_tokens(client: ModelClient, body: Json, chat: Json, headers: Mapping[str, str]) -> Json:
    """The count of an endpoint that speaks Messages, else an estimate."""
    if client.api == "messages":
        with anyio.move_on_after(_SECONDS), suppress(CallError):
            answer = await client.count_tokens({**body, "model": client.model}, headers)
            if "input_tokens" in (count := read_object(answer.body) or {}):
                return count
    return {"input_tokens": estimate(chat)}
