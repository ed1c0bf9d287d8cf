"""Whose fault a failed model call is, on any API and inside a stream too. `TABLE` decides."""

import json
import random
import re
from collections.abc import Awaitable, Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import anyio

from taskbay.llm.replies import load_json
from taskbay.model import InfraError, as_text

ResultT = TypeVar("ResultT")

MAX_PAUSE_SECONDS = 60


@dataclass(frozen=True)
class Answer:
    """What the endpoint sent, with no credential in it. An error inside a stream has the status 200."""

    status: int
    body: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict)


class CallError(Exception):
    """A model call failed. `status`, `body` and `headers` are the provider's, where it answered."""

    def __init__(self, message: str, answer: Answer | None = None, pause: float | None = None) -> None:
        super().__init__(message)
        self.answer = answer
        self.status = answer.status if answer else None
        self.body = answer.body if answer else b""
        self.headers = answer.headers if answer else {}
        self.pause = pause
        """The seconds to wait before another try, where the provider names them."""


class ModelError(CallError):
    """The model's doing: what it wrote, or brought into its context. The episode earns its due score."""


class ContextFullError(ModelError):
    """The conversation has outgrown the model's context."""


class ProviderError(CallError, InfraError):
    """Not the model's doing, so the episode is Unscored."""


class RefusedError(ProviderError):
    """The endpoint works, but will never take this request."""


class PromptTooLongError(RefusedError):
    """The context is full before the model has written anything."""


class HopelessError(ProviderError):
    """Every other request will fail too."""


class TryAgainError(ProviderError):
    """The same request may succeed later."""


class MinuteLimitError(TryAgainError):
    """A limit that passes within a minute, so the pauses between tries must add up to one."""


class NoConnectionError(TryAgainError):
    """The request never left."""


class Rule(NamedTuple):
    statuses: Container[int]
    wording: str
    """Searched for in the error's code and message. An empty one is always found."""
    kind: type[CallError]
    message: str
    """`{}` stands for the status and the provider's own words."""


ANY = range(1000)
BELOW_500 = range(500)
TRANSIENT = {408, 409, 425, 429}
LASTING = set(ANY) - TRANSIENT

_EMPTY_ACCOUNT = (
    r"insufficient_quota|credit balance is too low|billing_error|exceeded_current_quota|arrearage"
)
_MINUTE_LIMIT = r"#token-limit|per.?minute|per min\b|\b[TR]PM\b"
_RATE_LIMIT = r"rate.?limit|too many requests|throttl|please wait|tokens per (minute|hour|day)"
_MALFORMED = (
    r"tool_use_failed|output_parse_failed|malformed_(function_call|tool_use|model_output)"
    r"|(failed to parse|error parsing) (tool call|input at pos)"
    r"|model produced (output that does not|invalid seq)"
    # The parser of gpt-oss's Harmony format.
    r"|unexpected token \d+ while expecting|unexpected tokens remaining in message header"
    r"|unexpected EOS while waiting for message header|HarmonyError|channel marker present but no channel"
)
_OVERFLOW = (
    r"(prompt|input) (is )?too long|prompt exceeds max length|request_too_large|above_max_length"
    r"|context_length_exceeded|exceed_context_size|exceeds the available context size|exceed context limit"
    r"|maximum (context|model|prompt|allowed( input)?) length|exceeded model token limit"
    r"|exceeds the maximum number of tokens|input token count|prompt token count of \d+ exceeds"
    r"|`inputs` tokens \+ `max_new_tokens`|`inputs` must have less than|reduce the length of the messages"
    r"|range of input length|tokens in request more than max|max_prompt_tokens_exceeded"
)
# With a 500, these come from a server whose other requests have used its context up.
_VAGUE_OVERFLOW = r"context[ _]?(length|size|window)|too many (input )?tokens|token limit exceeded"
_FILTERED = (
    r"content_filter|content_policy|invalid_prompt|(bio|cyber)_policy|policy_violation|data_inspection_failed"
    r"|content exists risk|content filtering policy|input was flagged|prohibited_content"
)
_UNKNOWN_MODEL = r"(invalid|unknown|not a valid) model|model_not_found"
_FULL = "the model's context was full"
_FILTER = "the endpoint's content filter refused the conversation"
_REFUSED = "the endpoint refused the request: {}"
_KEY = "the endpoint refused ({}): check the key, or give one (see --api-key-env)"
_PAYMENT = "the endpoint wants payment ({})"
_ADDRESS = "{address} answered {}: check --model, --api, and --base-url, which mostly ends in /v1"

# The first row that fits decides. A parser's complaint may quote the model, so it stands before all other
# wordings: or a model could write "rate limit" and turn its 0 into a null.
TABLE = (
    Rule({401}, "", HopelessError, _KEY),
    Rule({402}, "", HopelessError, _PAYMENT),
    Rule({*range(300, 400), 404, 405}, "", HopelessError, _ADDRESS),
    Rule(LASTING, _MALFORMED, ModelError, "the endpoint could not parse the model's tool call"),
    Rule(ANY, r"#token-limit", MinuteLimitError, "{}"),  # DashScope's has the code of an empty account.
    Rule(ANY, _EMPTY_ACCOUNT, HopelessError, _PAYMENT),
    Rule({429}, _MINUTE_LIMIT, MinuteLimitError, "{}"),
    Rule(TRANSIENT, "", TryAgainError, "{}"),
    Rule(ANY, _RATE_LIMIT, TryAgainError, "{}"),  # Groq's has the status 413.
    Rule(ANY, _OVERFLOW, ContextFullError, _FULL),
    Rule(BELOW_500, _VAGUE_OVERFLOW, ContextFullError, _FULL),
    Rule({413}, "", ContextFullError, _FULL),
    Rule(ANY, _FILTERED, ModelError, _FILTER),
    Rule(range(500, 1000), "", TryAgainError, "{}"),
    Rule(range(300), "", TryAgainError, "its answer was broken off, or not a chat completion ({})"),
    Rule({403}, "", HopelessError, _KEY),
    Rule(ANY, _UNKNOWN_MODEL, HopelessError, _REFUSED),
    Rule(ANY, r"use /v1/responses", RefusedError, _REFUSED + ". Use --api responses"),
    Rule(ANY, "", RefusedError, _REFUSED),
)
# Before the model's first reply, the conversation is the task's alone.
_BEFORE_FIRST_REPLY: dict[str, tuple[type[CallError], str]] = {
    _FULL: (PromptTooLongError, "the task's prompt, with max_tokens, does not fit the model's context: {}"),
    _FILTER: (RefusedError, _REFUSED),
}
BROKEN_OFF = re.compile(
    r"error|abort|interrupted|insufficient_system_resource|cancel|fail|timeout|malformed_", re.IGNORECASE
)
"""Finish reasons of a reply that the server gave up on. The table then says why."""
# An error inside a 200 has only its type to say which status it stands for.
_STATUS_OF_TYPE = {"rate_limit": 429, "overloaded": 529, "api_error": 500, "server_error": 500}
_DELAY = re.compile(
    r"(?:retryDelay\W+|(?:try again|retry) (?:in|after) )(?:(\d{1,4})m(?=\d))?(\d{1,9}(?:\.\d+)?) ?(ms|s)",
    re.IGNORECASE,
)


class Complaint(NamedTuple):
    message: str
    code: str = ""
    status: int | None = None
    """The one that the error names for itself."""


def fault_of(
    answer: Answer, quote: Callable[[str], str], address: str, *, turn: int, has_answered: bool
) -> CallError:
    """`turn` counts the model's earlier replies. `has_answered` is whether the endpoint ever gave one."""
    complaint = read_complaint(answer.body)
    status = answer.status if answer.status >= 300 else complaint.status or answer.status
    said = f"{complaint.code} {complaint.message}"
    rule = next(r for r in TABLE if status in r.statuses and re.search(r.wording, said, re.IGNORECASE))
    kind, message = rule.kind, rule.message
    if not turn and message in _BEFORE_FIRST_REPLY:
        kind, message = _BEFORE_FIRST_REPLY[message]
    elif has_answered and status == 403 and kind is HopelessError and message == _KEY:
        kind, message = RefusedError, _REFUSED
    elif not has_answered and status < 300 and "html" in answer.headers.get("content-type", ""):
        kind, message = HopelessError, "{address} is a web page: check --base-url"
    cause = f"HTTP {answer.status}: {quote(complaint.message)}".rstrip(": ")
    return kind(message.format(cause, address=address), answer, named_pause(answer))


def read_complaint(body: bytes) -> Complaint:
    found = load_json(body)
    if found is None:
        text = as_text(body)
        return Complaint("" if text.lstrip().startswith("<") else text)
    return _complaint(found[0] if isinstance(found, list) and found else found)


def _complaint(found: Any, depth: int = 0) -> Complaint:
    if not isinstance(found, dict):
        return Complaint(str(found))
    if not found.get("error") and found.keys() & {"choices", "output", "content"}:
        return Complaint("")  # What the model wrote must not pass for the server's complaint.
    error = found.get("error") or found.get("detail") or found
    if not isinstance(error, dict):
        return Complaint(str(error), str(found.get("code") or ""))
    message, code = str(error.get("message") or error), f"{error.get('code')} {error.get('type')}"
    status = next((status for name, status in _STATUS_OF_TYPE.items() if name in code), None)
    if isinstance(error.get("code"), int) and 400 <= error["code"] < 600:
        status = error["code"]
    # OpenRouter's own message says nothing. The provider's whole body lies within.
    raw = error["metadata"].get("raw") if isinstance(error.get("metadata"), dict) else None
    if raw and not depth:
        inner = load_json(raw) if isinstance(raw, str) else raw
        within = _complaint(inner[0] if isinstance(inner, list) and inner else inner or raw, depth + 1)
        return Complaint(f"{message}: {within.message}", f"{code} {within.code}", status)
    return Complaint(message, code, status)


def broken_off(finish_reason: str, error: object = None) -> bytes:
    """An error body for a reply that the server gave up on, with none of the model's text in it."""
    return json.dumps({"error": error or {"message": f"finish reason {finish_reason}"}}).encode()


def named_pause(answer: Answer) -> float | None:
    for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", value := answer.headers.get(header, "")):
            return float(value) * unit
    if delay := _DELAY.search(as_text(answer.body)):
        minutes, count, unit_name = delay.groups("0")
        # Gemini rounds its delay down.
        return 60 * int(minutes) + float(count) * (0.001 if unit_name.lower() == "ms" else 1) + 1
    return None


async def with_retries(try_once: Callable[[], Awaitable[ResultT]], tries: int, pause: float) -> ResultT:
    """`pause` is the first one, in seconds. The last try's `TryAgainError` is raised."""
    for retry in range(tries - 1):
        try:
            return await try_once()
        except TryAgainError as failure:
            seconds = pause * 2**retry * random.uniform(1, 1.5)
            if failure.pause is not None:
                seconds = failure.pause
            elif isinstance(failure, MinuteLimitError):
                seconds *= 7
        await anyio.sleep(min(seconds, MAX_PAUSE_SECONDS))
    return await try_once()
