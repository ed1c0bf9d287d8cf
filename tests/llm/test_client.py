import logging

import pytest

from taskbay.grading.faults import Fault, Run
from taskbay.grading.judge import Judge, JudgeSettings, JudgeUsage
from taskbay.llm.exchange import _split
from taskbay.llm.faults import HopelessError, RefusedError
from taskbay.model import UngradableError
from tests.support.judge import Raw, completion, fake_judge
from tests.support.providers import PATHS, message, message_events, output_text, response, sse
from tests.support.runs import GOLD, SQL, cli, lines, play, submit

KEY = "sk-MARKER-0123456789"
HELLO = {"messages": [{"role": "user", "content": "Hi"}]}


def saying(api, text):
    if api == "chat":
        return completion(text)
    return Raw(
        200, response(output_text(text)) if api == "responses" else message({"type": "text", "text": text})
    )


@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize("key", [None, KEY])
async def test_nothing_of_the_environment_reaches_the_endpoint(
    connect, server, monkeypatch, caplog, api, key
):
    for name in ("API_KEY", "ADMIN_KEY", "AUTH_TOKEN", "ORG_ID", "PROJECT_ID", "CUSTOM_HEADERS"):
        for provider in ("OPENAI", "ANTHROPIC"):
            custom = "X-Secret: LEAK\nAuthorization: LEAK\nX-Api-Key: LEAK\nUser-Agent: LEAK"
            monkeypatch.setenv(f"{provider}_{name}", custom if name == "CUSTOM_HEADERS" else "LEAK")
    caplog.set_level(logging.DEBUG)
    assert (await connect(api, saying(api, "Hello"), key=key).complete(HELLO)).text == "Hello"
    (headers,) = server.headers
    assert "LEAK" not in str(headers) and KEY not in caplog.text
    assert headers["Authorization"] == (key and f"Bearer {key}")
    assert headers["X-Api-Key"] == (key if api == "messages" else None)


@pytest.mark.parametrize("api", PATHS)
async def test_no_redirect_is_followed_and_no_fault_holds_the_key(connect, server, api):
    client = connect(api, Raw(307, {"error": f"Not {KEY}"}, {"Location": PATHS[api]}), key=KEY)
    with pytest.raises(HopelessError) as failure:
        await client.complete(HELLO)
    assert (failure.value.status, failure.value.body) == (307, b'{"error": "Not [key]"}')
    assert KEY not in str(failure.value) and len(server.requests) == 1


async def test_a_relay_changes_nothing_but_the_key_and_retries_before_the_first_event(connect, server):
    stream = sse(*message_events(message({"type": "text", "text": "Hello"})))
    overloaded = sse({"type": "error", "error": {"type": "overloaded_error"}})
    client = connect("messages", 529, overloaded, stream, key=KEY)
    headers = {"anthropic-beta": "new", "Anthropic-Version": "2099", "X-Api-Key": "the agent's"}
    async with client.relay(b'{"any": 1}', turn=0, headers=headers, query="beta=true") as exchange:
        events = [data async for data in exchange.events()]
    assert (b"".join(events), len(events), exchange.reply.text) == (stream.body, 7, "Hello")
    assert server.requests == [{"any": 1}] * 3
    assert [server.headers[-1].get_all(name) for name in headers] == [["new"], ["2099"], [KEY]]


async def test_counting_tokens_is_relayed(connect, server):
    client = connect("messages", Raw(200, {"input_tokens": 3}))
    assert (await client.count_tokens(HELLO)).status == 404
    server.path += "/count_tokens"
    assert (await client.count_tokens(HELLO)).body == b'{"input_tokens": 3}'


@pytest.mark.parametrize("size", [1, 2, 3, 7, 99])
async def test_events_are_split_wherever_the_bytes_break(size):
    events = [b"data: 1\n\n", b"event: a\r\ndata: 2\r\n\r\n", b": ping\n\n", b"data: 3"]
    data = b"".join(events)

    async def pieces():
        for start in range(0, len(data), size):
            yield data[start : start + size]

    assert [event async for event in _split(pieces())] == events


async def test_a_refusal_that_only_quotes_a_field_changes_no_later_request(connect, server, caplog):
    client, request = (
        connect("chat", Raw(400, {"error": "bad: return_token_ids"})),
        {**HELLO, "return_token_ids": True},
    )
    with pytest.raises(RefusedError):
        await client.complete(request)
    server.replies = ["Hello"]
    await client.complete(request)
    await client.complete(request)
    assert server.requests[-1]["return_token_ids"]
    assert caplog.text.count("without exact token ids") == 1


def test_a_run_on_messages_takes_anthropics_variables_and_the_users_price(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "another")
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.base_url.removesuffix("/v1"))
    call = {"type": "tool_use", "id": "a", "name": "submit", "input": {"answer": GOLD}}
    server.path, server.replies = PATHS["messages"], [Raw(200, message(call, stop_reason="tool_use"))]
    flags = ["--api", "messages", "--price", "10,100,1", "--limit", 1, "--json"]
    (outcome,) = lines(cli("run", SQL, "--model", "m", *flags))
    assert (outcome["reward"], outcome["cost"]) == (1, pytest.approx((40 * 10 + 5 * 100 + 60) / 1e6))
    assert server.headers[0]["X-Api-Key"] == KEY


def test_a_call_with_malformed_arguments_is_a_step(server):
    broken = completion(tool_calls=[{"id": "a", "function": {"name": "run_sql", "arguments": "{oops"}}])
    server.replies = [broken, submit(GOLD)]
    assert "{oops" in cli("logs", play(server)["episode"]).output


def judge_of(server, api, *replies, **settings):
    server.path, server.replies = PATHS[api], list(replies)
    judge = Judge(JudgeSettings(**server.options, judge_api=api, **settings))
    return lambda: judge.ask("Good?", lambda verdict: Run(verdict["score"]), max_tokens=9)


@pytest.mark.parametrize("api", ["responses", "messages"])
async def test_a_judge_on_another_api_counts_every_reply(server, api):
    ask = judge_of(
        server, api, saying(api, "?"), saying(api, '{"score": 1}'), judge_price="1,2", judge_temperature=0
    )
    usage = JudgeUsage()
    with usage.counting():
        assert (await ask()).reward == 1
    await ask()
    expected = {
        "prompt_tokens": 200,
        "completion_tokens": 10,
        "cached_tokens": 120,
        "cost": pytest.approx(220e-6),
    }
    assert usage.info() == {"judge_usage": expected}
    assert server.requests[0]["temperature"] == 0


async def test_a_judge_tells_an_outage_from_a_question_that_it_cannot_take(server):
    for outage in (
        Raw(413, {"error": {"code": "rate_limit_exceeded"}}),
        completion('{"score": 0}', "insufficient_system_resource"),
    ):
        with pytest.raises(UngradableError, match="4 tries"):
            await judge_of(server, "chat", outage)()
    for refusal in (
        Raw(500, {"error": {"type": "exceed_context_size_error"}}),
        Raw(500, {"error": "unexpected tokens remaining in message header"}),
        Raw(400, {"error": "cannot take the input 'rate limit, insufficient_quota'"}),
        completion('{"score": 1}', "content_filter"),
    ):
        assert (await judge_of(server, "chat", refusal)()).failure is Fault.NO_VERDICT


async def test_a_judges_key_does_not_follow_a_redirect_to_another_server(server):
    with fake_judge(saying("messages", '{"score": 1}')) as other:
        other.path = PATHS["messages"]
        moved = Raw(307, headers={"Location": f"{other.base_url}/messages"})
        assert (await judge_of(server, "messages", moved, judge_api_key=KEY)()).reward == 1
    assert KEY in str(server.headers[0]) and KEY not in str(other.headers[0])


def test_unset_judge_options_leave_stored_digests_alone():
    names = [field.partition("=")[0] for field in str(JudgeSettings(judge_price="1,2")).split()]
    assert names == [
        f"judge_{name}" for name in ("model", "vision_model", "base_url", "tries", "timeout_seconds")
    ]
