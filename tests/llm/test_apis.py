import json

import pytest

from taskbay.llm.apis import chat
from taskbay.llm.replies import read_reply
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

SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": SCHEMA}}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
HELLO = {"messages": [{"role": "user", "content": "Hi"}]}
FULL_REQUEST = {
    "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [PICTURE]}],
    "tools": [TOOL],
    "tool_choice": {"type": "function", "function": {"name": "find"}},
    "max_tokens": 9,
    "reasoning_effort": "high",
    "temperature": 0,
    "min_p": 0.1,
}
OUTPUT = [
    {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"},
    output_text("Looking.", phase="commentary"),
    {"type": "reasoning", "id": "rs_2", "summary": [{"type": "summary_text", "text": "Hm."}]},
    {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "find", "arguments": '{"q": "x"}'},
    {"type": "function_call", "id": "fc_2", "call_id": "b", "name": "find", "arguments": "{}"},
]
BLOCKS = [
    {"type": "thinking", "thinking": "Hm.", "signature": "signed"},
    {"type": "text", "text": "Looking."},
    {"type": "redacted_thinking", "data": "sealed"},
    {"type": "tool_use", "id": "a", "name": "find", "input": {"q": "x"}},
    {"type": "tool_use", "id": "b", "name": "find", "input": {}},
]
RESULTS = [{"role": "tool", "tool_call_id": id, "content": "Found."} for id in "ab"]
WHOLE = {"responses": response(*OUTPUT), "messages": message(*BLOCKS, stop_reason="tool_use")}
EVENTS = {"responses": response_events, "messages": message_events}


async def streamed(client, request=HELLO):
    async with client.stream(request) as exchange:
        return [piece async for piece in exchange.chunks()], exchange.reply


async def test_only_what_was_set_is_sent(connect, server):
    await connect("chat", "Hello").complete(HELLO)
    await connect("responses", Raw(200, response())).complete(HELLO)
    await connect("messages", Raw(200, message())).complete(HELLO)
    blocks = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    assert server.requests == [
        {"model": "fake", **HELLO},
        {"model": "fake", "input": HELLO["messages"]},
        {"model": "fake", "messages": blocks, "max_tokens": 16_384},
    ]


async def test_a_request_as_responses(connect, server):
    await connect("responses", Raw(200, response())).complete(FULL_REQUEST)
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "auto"}
    assert server.requests[0] == {
        "model": "fake",
        "input": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [image]}],
        "tools": [{"type": "function", "strict": False, **TOOL["function"]}],
        "tool_choice": {"type": "function", "name": "find"},
        "max_output_tokens": 9,
        "reasoning": {"effort": "high"},
        "temperature": 0,
        "min_p": 0.1,
    }


async def test_a_request_as_messages(connect, server):
    client = connect("messages", Raw(200, message()))
    await client.complete({**FULL_REQUEST, "stop": "END"})
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    assert server.requests[0] == {
        "model": "fake",
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [{"role": "user", "content": [image]}],
        "tools": [{"name": "find", "description": "Finds.", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "find"},
        "max_tokens": 9,
        "output_config": {"effort": "high"},
        "stop_sequences": ["END"],
        "temperature": 0,
        "min_p": 0.1,
    }
    assert client.native_fields({"stop": ["END"]}) == {"stop_sequences": ["END"]}


@pytest.mark.parametrize("api", ["responses", "messages"])
@pytest.mark.parametrize("way", ["whole", "streamed", "replayed"])
async def test_reasoning_goes_back_untouched_and_in_its_place(connect, server, api, way):
    client = connect(api, sse(*EVENTS[api](WHOLE[api])) if way == "streamed" else Raw(200, WHOLE[api]))
    if way == "whole":
        reply = await client.complete(HELLO)
    else:
        chunks, whole = await streamed(client)
        events = chat.Events()
        for piece in chunks:
            events.feed(piece)
        reply = read_reply(events.whole())
        assert reply.echo() == whole.echo()
        assert len(chunks) > 3 if way == "streamed" else len(chunks) == 1
    assert (reply.text, reply.message["reasoning_content"]) == ("Looking.", "Hm.")
    assert [(call.id, call.arguments) for call in reply.calls] == [("a", {"q": "x"}), ("b", {})]
    counts = {
        "prompt_tokens": 100,
        "cached_tokens": 60,
        "completion_tokens": 5,
        "finish_reason": "tool_calls",
    }
    assert reply.facts().items() >= counts.items()

    await client.complete({"messages": [*HELLO["messages"], json.loads(json.dumps(reply.echo())), *RESULTS]})
    if api == "responses":
        outputs = [{"type": "function_call_output", "call_id": id, "output": "Found."} for id in "ab"]
        assert server.requests[-1]["input"][1:] == OUTPUT + outputs
    else:
        results = [{"type": "tool_result", "tool_use_id": id, "content": "Found."} for id in "ab"]
        turns = [{"role": "assistant", "content": BLOCKS}, {"role": "user", "content": results}]
        assert server.requests[-1]["messages"][1:] == turns


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("responses", response(status="incomplete", incomplete_details={"reason": "max_output_tokens"})),
        ("messages", message(stop_reason="max_tokens")),
        ("messages", message(stop_reason="model_context_window_exceeded")),
    ],
)
async def test_a_reply_cut_at_a_limit_is_a_reply(connect, api, body):
    assert (await connect(api, Raw(200, body)).complete(HELLO)).was_cut


async def test_a_chat_stream_is_put_together_with_vllms_ids(connect, server):
    def token(id):
        return {"token_ids": [id], "logprobs": {"content": [{"logprob": -id}]}}

    opening = {"index": 0, "id": "a", "type": "function", "function": {"name": "find", "arguments": ""}}
    events = [
        chunk(role="assistant", reasoning_content="", top={"prompt_token_ids": [1, 2]}),
        chunk(content="Loo", choice=token(3), top={"prompt_token_ids": None}),
        chunk(content="king", tool_calls=[opening], choice=token(4)),
        chunk(
            "tool_calls", tool_calls=[{"index": 0, "function": {"arguments": '{"q": 1}'}}], choice=token(5)
        ),
        {"choices": [], "usage": {"prompt_tokens": 2, "completion_tokens": 3}},
    ]
    chunks, reply = await streamed(connect("chat", sse(": alive", *events, "data: [DONE]")))
    assert chunks == events
    assert server.requests[0]["stream_options"] == {"include_usage": True}
    call = {"id": "a", "type": "function", "function": {"name": "find", "arguments": '{"q": 1}'}}
    said = {"role": "assistant", "content": "Looking", "reasoning_content": "", "tool_calls": [call]}
    assert reply.echo() == said
    ids = {"prompt_token_ids": [1, 2], "completion_token_ids": [3, 4, 5], "logprobs": [-3, -4, -5]}
    assert reply.facts().items() >= {**ids, "completion_tokens": 3}.items()


async def test_sglangs_ids_whole_and_streamed(connect, server):
    def sglang(request):
        if not request.get("stream"):
            body = completion("Hi").body
            body["choices"][0] |= {"token_ids": None, "prompt_token_ids": [1], "response_token_ids": [2, 3]}
            return Raw(200, {**body, "prompt_token_ids": None})
        if request.get("return_token_ids"):
            return Raw(
                400, {"object": "error", "message": "return_token_ids is not supported with streaming"}
            )
        assert request["return_input_ids_in_sglext"] and request["return_output_ids_in_sglext"]
        return sse(
            chunk("stop", content="Hi"), {"choices": [], "sglext": {"input_ids": [1], "output_ids": [[2, 3]]}}
        )

    client, request = connect("chat", sglang), {**HELLO, "return_token_ids": True}
    replies = [(await streamed(client, request))[1] for _ in range(2)] + [await client.complete(request)]
    assert [(reply.prompt_token_ids, reply.token_ids) for reply in replies] == [([1], [2, 3])] * 3
    assert len(server.requests) == 4


async def test_logprobs_that_cannot_be_streamed_come_whole(connect):
    refusal = Raw(400, {"error": {"message": "logprobs is not supported with tools + stream"}})
    client = connect("chat", lambda request: refusal if request.get("stream") else "Hello")
    (piece,), _ = await streamed(client, {**HELLO, "tools": [TOOL], "logprobs": True})
    assert piece["choices"][0]["delta"] == {"role": "assistant", "content": "Hello"}


@pytest.mark.parametrize(
    ("given", "wanted", "refusal"),
    [
        ({}, {"reasoning_content": ""}, "The `reasoning_content` in the thinking mode must be passed back"),
        ({"reasoning": "Hm"}, {}, "property 'reasoning' is unsupported"),
    ],
)
async def test_reasoning_goes_back_as_the_server_demands(connect, server, given, wanted, refusal):
    said = {"role": "assistant", "content": "So"}
    await connect("chat", Raw(400, {"error": refusal}), "Hello").complete({"messages": [said | given]})
    assert server.requests[-1]["messages"] == [said | wanted]
