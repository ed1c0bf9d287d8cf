"""The endpoint of a model that plays: which failures to try again, and whose fault the others are."""

import json
import re
from collections.abc import Callable
from typing import Any

import anyio

from taskbay import llm
from taskbay.llm import TRANSIENT_STATUSES, TryAgainError
from taskbay.model import InfraError, JsonObject, as_text
from taskbay.runs.rollouts.replies import Reply, read_reply

TRIES = 5
FIRST_PAUSE_SECONDS = 0.6
MAX_REPLY_BYTES = 128 * 2**20
"""Once unpacked. A long reply with 20 alternatives to each token takes about half of it."""
# Fields that a server may refuse, with what it then says. OpenAI's reasoning models want the first under
# another name, and only some servers know the second.
_REFUSABLE = {"max_tokens": "max_completion_tokens", "return_token_ids": "return_token_ids"}
_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|maximum model length|(prompt|input) is too long|above_max_length"
    r"|exceeds the maximum number of tokens|`inputs` tokens \+ `max_new_tokens`",
    re.IGNORECASE,
)
_MALFORMED = re.compile(
    r"tool_use_failed|(failed to parse|error parsing) (tool call|input at pos)"
    r"|model produced output that does not",
    re.IGNORECASE,
)
_FILTERED = re.compile(r"content_filter|content_policy|invalid_prompt")


class HopelessError(InfraError):
    """The endpoint failed, and so will every other request."""


class ModelError(Exception):
    """The endpoint cannot go on because of what the model wrote or brought into its context."""


class Endpoint(llm.Client):
    def __init__(self, model: str, base_url: str, key: str | None, timeout_seconds: float) -> None:
        super().__init__(base_url, key, timeout_seconds, redirects=False)
        self.model = model
        self.answered_at: float | None = None
        """The time of its last reply to anyone, on the event loop's clock."""
        self._has_key = bool(key)
        self._refused: set[str] = set()

    async def ask(self, request: JsonObject, turn: int, on_failure: Callable[[str], None]) -> Reply:
        """`turn` counts the model's earlier replies. `on_failure` hears of each try that may be repeated."""

        async def try_once() -> Reply:
            body = llm.without_refused({"model": self.model, **request, "n": 1}, self._refused)
            try:
                response = await self.post(body, MAX_REPLY_BYTES)
                text = as_text(response.body)
                if response.status >= 300 or not (reply := read_reply(text, turn)):
                    raise self._fault(response, text, body, turn)
            except TryAgainError as failure:
                if isinstance(failure, llm.NoConnectionError) and self.answered_at is None:
                    raise HopelessError(f"{failure}: check --base-url, and that the server is up") from None
                on_failure(f"the endpoint failed: {failure}")
                raise
            self.answered_at = anyio.current_time()
            return reply

        try:
            return await llm.with_retries(try_once, TRIES, FIRST_PAUSE_SECONDS)
        except TryAgainError as failure:
            raise InfraError(f"the endpoint failed {TRIES} times: {failure}") from None

    def _fault(self, response: llm.Response, text: str, body: dict[str, object], turn: int) -> Exception:
        status, (message, code) = response.status, _complaint(text)
        cause, said = f"HTTP {status}: {self.quote(message)}".rstrip(": "), f"{code} {message}"
        if status == 401 or (status == 403 and self.answered_at is None):
            remedy = "check the key" if self._has_key else "it needs a key"
            return HopelessError(f"the endpoint refused ({cause}): {remedy} (see --api-key-env)")
        if status in (404, 405) or 300 <= status < 400:
            remedy = "check --model, and --base-url, which mostly ends in /v1"
            return HopelessError(f"{self.address} answered {cause}: {remedy}")
        if status == 402 or "insufficient_quota" in code:
            return HopelessError(f"the endpoint wants payment ({cause})")
        if status not in TRANSIENT_STATUSES and (fault := _model_fault(status, said, cause, turn)):
            return fault
        if status >= 500 or status in TRANSIENT_STATUSES:
            return TryAgainError(cause, response.retry_after)
        if status < 300:
            if self.answered_at is None and "html" in response.headers.get("content-type", ""):
                return HopelessError(f"{self.address} is a web page: check --base-url")
            return TryAgainError(f"its answer was not a chat completion ({cause})")
        for field, hint in _REFUSABLE.items():
            if field in body and hint in message:
                self._refused.add(field)
                return TryAgainError(cause, 0)
        if "tools" in body and self.answered_at is None and "tool" in message.lower():
            cause += ". For a model without tool calls, use --protocol text"
        is_unknown = re.search(r"(invalid|unknown|not a valid) model|model_not_found", said, re.IGNORECASE)
        kind = HopelessError if is_unknown else InfraError
        return kind(f"the endpoint refused the request: {cause}")


def _model_fault(status: int, said: str, cause: str, turn: int) -> Exception | None:
    if _MALFORMED.search(said):
        return ModelError("the endpoint could not parse the model's tool call")
    # A 500 about the context comes from a server whose other requests have used it up.
    if status == 413 or (status < 500 and _OVERFLOW.search(said)):
        if turn:
            return ModelError("the model's context was full")
        return InfraError(f"the task's prompt, with max_tokens, does not fit the model's context: {cause}")
    if turn and _FILTERED.search(said):
        return ModelError("the endpoint's content filter refused the conversation")
    return None


def _complaint(body: str) -> tuple[str, str]:
    """An error's message and code."""
    try:
        found: Any = json.loads(body)
    except (ValueError, RecursionError):
        return "" if body.lstrip().startswith("<") else body, ""
    found = found[0] if isinstance(found, list) and found else found
    if isinstance(found, dict) and "choices" in found and "error" not in found:
        return "", ""  # What the model wrote must not pass for the server's complaint.
    error = (found.get("error") or found.get("detail") or found) if isinstance(found, dict) else found
    if isinstance(error, dict):
        return str(error.get("message") or error), f"{error.get('code')} {error.get('type')}"
    return str(error), ""
