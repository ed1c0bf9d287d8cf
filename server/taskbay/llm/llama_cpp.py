"""Token ids from llama.cpp, which has no `return_token_ids`: they come with logprobs, and from two routes."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from taskbay.llm import Json
from taskbay.llm.exchange import MISSHAPEN, Exchange
from taskbay.llm.faults import Answer, CallError
from taskbay.llm.replies import Reply, load_json


def has_answered(exchange: Exchange) -> bool:
    """Behind a proxy, only a whole reply gives it away."""
    if exchange.headers.get("server") == "llama.cpp":
        return True
    return exchange.is_over and "timings" in exchange.reply.completion


def with_logprobs(body: Json) -> Json:
    """With one alternative to each token: it gives 20 by default, and no logprobs at all for 0."""
    if not body.get("return_token_ids"):
        return body
    return {**body, "logprobs": True, "top_logprobs": body.get("top_logprobs") or 1}


async def add_prompt_ids(reply: Reply, body: Json, post: Callable[[str, Json], Awaitable[Answer]]) -> None:
    """As the server itself makes them. They stay unknown if it cannot say, or if their number is wrong."""
    with suppress(CallError, *MISSHAPEN):
        rendered = load_json((await post("../apply-template", {**body, "stream": False})).body)["prompt"]
        text = {"model": body["model"], "content": rendered, "add_special": True, "parse_special": True}
        ids = load_json((await post("../tokenize", text)).body)["tokens"]
        # An image has tokens that the rendered text has not.
        is_whole = reply.prompt_tokens in (None, len(ids)) or "timings" not in reply.completion
        if is_whole and all(isinstance(id, int) for id in ids):
            reply.prompt_token_ids = ids
