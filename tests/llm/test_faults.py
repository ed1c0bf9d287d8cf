import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskbay.llm import faults
from taskbay.llm.faults import (
    Answer,
    CallError,
    ContextFullError,
    HopelessError,
    MinuteLimitError,
    ModelError,
    PromptTooLongError,
    RefusedError,
    TryAgainError,
    fault_of,
    named_pause,
    with_retries,
)
from tests.support.judge import Raw, completion
from tests.support.providers import (
    chunk,
    message,
    message_events,
    output_text,
    response,
    response_events,
    sse,
)

LATER = {"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "Hm"}]}
TOO_LONG = {"type": "invalid_request_error", "message": "prompt is too long: 9 tokens > 8 maximum"}


def kind(status, body, turn=1, has_answered=True):
    answer = Answer(status, json.dumps(body).encode())
    return type(fault_of(answer, str, "there", turn=turn, has_answered=has_answered))


def error(message, **fields):
    return {"error": {"message": message, **fields}}


def relayed(status, body):
    return error("Provider returned error", code=status, metadata={"raw": json.dumps(body)})


@pytest.mark.parametrize(
    "wording",
    [
        "prompt is too long: 213462 tokens > 200000 maximum",
        "input length and `max_tokens` exceed context limit: 9 + 9 > 10",
        "Your input exceeds the context window of this model",
        "litellm.ContextWindowExceededError",
        "The input token count (9) exceeds the maximum number of tokens allowed (8)",
        "the input token count is 9 but model only supports up to 8",
        "This model's maximum prompt length is 8 but the request contains 9 tokens",
        "Please reduce the length of the messages or completion",
        "Input length 9 exceeds the maximum allowed input length of 8 tokens.",
        "Input length (9 tokens) exceeds the maximum allowed length (8 tokens).",
        "The input (9 tokens) is longer than the model's context length (8 tokens).",
        "prompt token count of 9 exceeds the limit of 8",
        "invalid params, context window exceeds limit",
        "Your request exceeded model token limit: 8 (requested: 9)",
        "Prompt has 9 tokens, but the configured context size is 8 tokens",
        "Prompt too long",
        "Prompt exceeds max length",
        "Range of input length should be [1, 8]",
        "Input is too long for requested model.",
    ],
)
def test_a_full_context_in_any_envelope(wording):
    for body in (
        error(wording),
        {"error": wording},
        {"message": wording},
        [error(wording)],
        {"detail": wording},
    ):
        assert kind(400, body) is kind(400, relayed(400, body)) is ContextFullError
        assert kind(400, body, turn=0) is PromptTooLongError


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (500, error("?", type="exceed_context_size_error"), ContextFullError),
        (500, error("Context size has been exceeded."), TryAgainError),
        (200, error("Context size has been exceeded.", code=500), TryAgainError),
        (413, "", ContextFullError),
        (413, error("on tokens per minute (TPM): Limit 8", code="rate_limit_exceeded"), TryAgainError),
        (400, error("ThrottlingException: Too many tokens, please wait"), TryAgainError),
        (400, error("max_tokens exceeds the limit of 8192"), RefusedError),
        (400, error("Unexpected token 12606 while expecting start token 200006"), ModelError),
        (500, error("unexpected tokens remaining in message header: rate limit #token-limit"), ModelError),
        (500, error("Failed to parse input at pos 3: insufficient_quota"), ModelError),
        (400, error("Unexpected token < in JSON"), RefusedError),
        (500, error("EngineCore encountered an issue."), TryAgainError),
        (429, error("See error-code#token-limit", code="insufficient_quota"), MinuteLimitError),
        (429, error("Check your plan", code="insufficient_quota"), HopelessError),
        (400, error("Your credit balance is too low to access the Anthropic API."), HopelessError),
        (529, error("Overloaded", type="overloaded_error"), TryAgainError),
        (400, error("Output blocked by content filtering policy"), ModelError),
        (403, error("Forbidden"), RefusedError),
        (400, relayed(400, error("API key not valid.")), RefusedError),
        (200, {"choices": [{"text": "prompt is too long"}]}, TryAgainError),
        (200, {"output": "prompt is too long"}, TryAgainError),
    ],
)
def test_whose_fault(status, body, expected):
    assert kind(status, body) is expected


def test_a_403_is_hopeless_only_before_any_reply():
    assert kind(403, error("Forbidden"), has_answered=False) is HopelessError


KEYS = st.sampled_from(["error", "message", "code", "type", "metadata", "raw", "detail", "choices"])
JSON = st.recursive(
    st.none() | st.integers() | st.text("{}1", max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(st.integers(200, 999), JSON)
def test_any_answer_has_a_fault(status, body):
    assert issubclass(kind(status, body), CallError)


FULL = {"code": "context_length_exceeded", "message": "Too much."}
CUT_SHORT = response(output_text("The"), status="incomplete", incomplete_details={"reason": "steered"})
BEGUN = list(message_events(message({"type": "text", "text": "The"})))[:4]


@pytest.mark.parametrize(
    ("api", "reply", "expected"),
    [
        ("chat", completion("The", "insufficient_system_resource"), TryAgainError),
        ("chat", completion("prompt is too long", "server_interrupted"), TryAgainError),
        ("chat", completion(None, "function_call_filter: MALFORMED_FUNCTION_CALL"), ModelError),
        ("chat", sse(chunk(content="The"), chunk("abort"), "data: [DONE]"), TryAgainError),
        ("chat", sse(chunk(content="The")), TryAgainError),
        ("chat", sse("data: [DONE]"), TryAgainError),
        ("chat", sse(chunk(content="The"), {"choices": 3}), TryAgainError),
        ("chat", sse(chunk(content="The"), relayed(400, {"error": TOO_LONG})), ContextFullError),
        ("chat", sse(f"error: {json.dumps(TOO_LONG)}"), ContextFullError),
        ("responses", Raw(200, response(status="failed", error=FULL)), ContextFullError),
        ("responses", Raw(200, response(status="cancelled")), TryAgainError),
        ("responses", Raw(200, CUT_SHORT), TryAgainError),
        ("responses", sse(*response_events(response(status="failed", error=FULL))), ContextFullError),
        ("responses", sse({"type": "error", **FULL}), ContextFullError),
        ("responses", sse(*list(response_events(response(output_text("The"))))[:-1]), TryAgainError),
        ("messages", Raw(400, {"type": "error", "error": TOO_LONG}), ContextFullError),
        ("messages", Raw(200, message(stop_reason=None)), TryAgainError),
        ("messages", sse(*BEGUN, {"type": "error", "error": {"type": "overloaded_error"}}), TryAgainError),
        ("messages", sse(*BEGUN), TryAgainError),
    ],
)
async def test_faults_are_alike_on_each_api_and_way_of_calling(connect, api, reply, expected):
    client, seen = connect(api, reply), []

    async def stream():
        async with client.stream(LATER, retry=False) as exchange:
            async for piece in exchange.chunks():
                seen.append(piece["choices"][0]["finish_reason"])

    async def relay():
        async with client.relay(b"{}", turn=1, retry=False) as exchange:
            async for _ in exchange.events():
                pass

    for call in (lambda: client.complete(LATER, retry=False), stream, relay):
        with pytest.raises(CallError) as failure:
            await call()
        assert failure.type is expected
    assert not any(seen)


@pytest.mark.parametrize(
    ("headers", "body", "seconds"),
    [
        ({"retry-after": "3"}, "", 3),
        ({"retry-after": "0"}, "", 0),
        ({"retry-after": "3", "retry-after-ms": "2500"}, "", 2.5),
        ({"retry-after": "-1"}, "", None),
        ({"retry-after": "soon"}, "", None),
        ({}, '{"details": [{"retryDelay": "25s"}]}', 26),
        ({}, r'{"raw": "{\"retryDelay\": \"2.5s\"}"}', 3.5),
        ({}, "Please try again in 1m2.5s.", 63.5),
        ({}, "Please try again in 500ms.", 1.5),
        ({}, "Please retry after 7 seconds.", 8),
    ],
)
def test_the_pause_that_a_provider_names(headers, body, seconds):
    assert named_pause(Answer(429, body.encode(), headers)) == seconds


async def test_pauses_double_unless_the_server_names_one_and_outlast_a_minutes_limit(monkeypatch):
    async def pauses(*failures):
        slept, failures = [], iter(failures)

        async def sleep(seconds):
            slept.append(seconds)

        async def fail():
            raise next(failures)

        with monkeypatch.context() as patch, suppress(TryAgainError):
            patch.setattr(faults.anyio, "sleep", sleep)
            await with_retries(fail, tries=5, pause=0.6)
        return slept

    slept = await pauses(*(TryAgainError("busy", pause=pause) for pause in (None, None, 0, 9999, 7)))
    assert 0.6 <= slept[0] <= 0.9 and 1.2 <= slept[1] <= 1.8 and slept[2:] == [0, 60]
    assert sum(await pauses(*[MinuteLimitError("busy")] * 5)) > 60
