"""The providers' own SDKs as agents, against an endpoint in each API."""

import json
import random

import anthropic
import anyio
import openai
import pytest
from starlette.responses import JSONResponse

from taskbay.llm.gateway import gateway
from taskbay.llm.gateway.chat import ChatWriter
from taskbay.llm.gateway.memory import Replies
from taskbay.llm.gateway.wire import Ending
from taskbay.runs.reports.conversations import conversations
from tests.support.endpoint import SEALED, Said, error, respond

APIS = ("chat", "responses", "messages")
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
ARGUMENTS = ['{"path": "é.txt"}', '{"path": "b"}']
FIRST = Said("Let me look.", "Two files matter.", [("read", arguments) for arguments in ARGUMENTS])
CALLS = [("read", json.loads(arguments)) for arguments in ARGUMENTS]


def two_turns(body):
    return Said("Done.") if "contents 1" in json.dumps(body) else FIRST


async def chat_agent(agent, streams):
    """Each agent gives, for each turn, the reasoning, the text, the calls and the tokens in and out."""
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go"}]
    tools = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
    for _ in range(2):
        asked = {"model": "mine", "messages": messages, "tools": tools}
        if streams:
            async with agent.openai.chat.completions.stream(
                **asked, stream_options={"include_usage": True}
            ) as s:
                reply = await s.get_final_completion()
        else:
            reply = await agent.openai.chat.completions.create(**asked)
        message, calls = reply.choices[0].message, reply.choices[0].message.tool_calls or []
        assert reply.choices[0].finish_reason == ("tool_calls" if calls else "stop")
        messages.append(message.model_dump())
        messages += [
            {"role": "tool", "tool_call_id": c.id, "content": f"contents {n}"} for n, c in enumerate(calls)
        ]
        made = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        usage = reply.usage.prompt_tokens, reply.usage.completion_tokens
        yield getattr(message, "reasoning_content", ""), message.content, made, usage


async def responses_agent(agent, streams):
    items = [{"role": "user", "content": "Go"}]
    tools = [{"type": "function", "name": "read", "parameters": SCHEMA}]
    for _ in range(2):
        asked = {"model": "mine", "instructions": "Be brief.", "input": items, "tools": tools}
        if streams:
            async with agent.openai.responses.stream(**asked) as stream:
                deltas = [event.delta async for event in stream if event.type == "response.output_text.delta"]
                reply = await stream.get_final_response()
            assert "".join(deltas) == reply.output_text
        else:
            reply = await agent.openai.responses.create(**asked)
        calls = [item for item in reply.output if item.type == "function_call"]
        items += [item.model_dump(exclude_none=True, warnings=False) for item in reply.output]
        for n, call in enumerate(calls):
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": f"contents {n}"})
        reasoning = "".join(item.summary[0].text for item in reply.output if item.type == "reasoning")
        made = [(call.name, json.loads(call.arguments)) for call in calls]
        yield reasoning, reply.output_text, made, (reply.usage.input_tokens, reply.usage.output_tokens)


async def messages_agent(agent, streams):
    messages, tools = [{"role": "user", "content": "Go"}], [{"name": "read", "input_schema": SCHEMA}]
    for _ in range(2):
        asked = {
            "model": "mine",
            "max_tokens": 99,
            "system": "Be brief.",
            "messages": messages,
            "tools": tools,
        }
        if streams:
            async with agent.anthropic.messages.stream(**asked) as stream:
                reply = await stream.get_final_message()
        else:
            reply = await agent.anthropic.messages.create(**asked)
        calls = [block for block in reply.content if block.type == "tool_use"]
        assert reply.stop_reason == ("tool_use" if calls else "end_turn")
        results = [
            {"type": "tool_result", "tool_use_id": c.id, "content": f"contents {n}"}
            for n, c in enumerate(calls)
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
        reasoning = "".join(block.thinking for block in reply.content if block.type == "thinking")
        text = "".join(block.text for block in reply.content if block.type == "text")
        usage = reply.usage.input_tokens + reply.usage.cache_read_input_tokens, reply.usage.output_tokens
        yield reasoning, text, [(call.name, call.input) for call in calls], usage


AGENTS = {"chat": chat_agent, "responses": responses_agent, "messages": messages_agent}


@pytest.mark.parametrize("served", APIS)
async def test_any_api_reaches_any_endpoint_with_its_reasoning(world, served):
    async with world(two_turns, served) as w:
        for spoken, streams in [(api, streams) for api in APIS for streams in (False, True)]:
            agent = await w.start()
            turns = [turn async for turn in AGENTS[spoken](agent, streams)]
            assert turns == [(FIRST.reasoning, FIRST.text, CALLS, (100, 20)), ("", "Done.", [], (100, 20))]
            last = w.endpoint.bodies[-1]
            assert (last["model"], bool(last.get("stream"))) == ("served", streams)
            sent = json.dumps(last)
            assert sent.count(FIRST.reasoning) == sent.count("Be brief.") == sent.count(FIRST.text) == 1
            assert (SEALED in sent) == (served != "chat"), (spoken, streams)
            assert w.real_key in w.endpoint.requests[-1].headers["authorization"]
            ended = await agent.submit("42")
            assert (ended.reward, ended.notes["prompt_tokens"], ended.notes["cached_tokens"]) == (1, 200, 80)
            first, second = await agent.calls()
            assert (first.reply["reasoning_content"], second.reply["content"]) == (FIRST.reasoning, "Done.")
            assert [m["role"] for m in second.messages] == ["system", "user", "assistant", "tool", "tool"]


async def test_an_endpoint_that_repeats_call_ids_still_makes_one_conversation(world):
    async with world(Said(calls=[("read", "{}")])) as w:
        agent, messages = await w.start(), [{"role": "user", "content": "Go"}]
        for _ in range(3):
            reply = await agent.anthropic.messages.create(model="m", max_tokens=9, messages=messages)
            result = {"type": "tool_result", "tool_use_id": reply.content[0].id, "content": "ok"}
            messages += [
                {"role": "assistant", "content": reply.content},
                {"role": "user", "content": [result]},
            ]
        await agent.submit()
        (conversation,) = conversations(await w.bay.model_calls(agent.episode))
    assert len({call.reply["tool_calls"][0]["id"] for call in conversation.calls.values()}) == 3


async def test_token_ids_are_recorded_and_the_models_own_text_comes_back(world):
    async with world(two_turns) as w:
        for spoken in APIS:
            agent = await w.start({"token_ids": True, "logprobs": True})
            assert len([turn async for turn in AGENTS[spoken](agent, True)]) == 2
            calls = w.endpoint.bodies[-1]["messages"][2]["tool_calls"]
            assert [call["function"]["arguments"] for call in calls] == ARGUMENTS
            await agent.submit()
            first, _ = await agent.calls()
            assert (first.prompt_token_ids(), first.facts["completion_token_ids"]) == ([1, 2, 3], [4, 5])
            assert first.facts["logprobs"] == [-0.5, -0.25]


@pytest.mark.parametrize("served", APIS)
async def test_a_stream_is_passed_on_as_it_comes(world, served):
    async def hold(event):
        if "BBBB" in event:
            await seen.wait()

    async with world(Said("AAAABBBB", between_events=hold), served) as w:
        agent = await w.start()
        for spoken, path in zip(APIS, ("/chat/completions", "/responses", "/messages"), strict=True):
            seen = anyio.Event()
            body = {"stream": True, "input" if spoken == "responses" else "messages": []}
            async with w.http.stream(
                "POST", agent.url + path, json=body, headers={"x-api-key": agent.key}
            ) as got:
                async for line in got.aiter_lines():
                    if "AAAA" in line:
                        seen.set()
            assert seen.is_set()


async def test_a_server_that_does_not_stream_is_replayed_as_events(world):
    async with world(lambda body: respond("/v1/chat/completions", {"model": "served"}, two_turns(body))) as w:
        for spoken in APIS:
            first, _ = [turn async for turn in AGENTS[spoken](await w.start(), True)]
            assert first == (FIRST.reasoning, FIRST.text, CALLS, (100, 20))


async def test_a_relay_changes_only_the_model_and_the_runs_settings(world):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    asked = {"system": system, "stream": True, "top_k": 5, "output_config": {"task_budget": 9}}
    headers = {"anthropic-beta": "some-beta", "anthropic-version": "2023-06-01", "x-provider": "web"}
    async with world(api="messages") as w:
        agent = await w.start({"temperature": 0, "max_tokens": 2000, "reasoning_effort": "low"})
        thinking = {"type": "enabled", "budget_tokens": 31999}
        got = await agent.post("messages", headers=headers, temperature=1, thinking=thinking, **asked)
        assert "event: ping" in got.text
        assert w.endpoint.bodies[0] == {
            **asked,
            "messages": [{"role": "user", "content": "Hi"}],
            "model": "served",
            "temperature": 0,
            "max_tokens": 2000,
            "thinking": {"type": "enabled", "budget_tokens": 1999},
            "output_config": {"task_budget": 9, "effort": "low"},
        }
        sent = w.endpoint.requests[0].headers
        assert (sent["anthropic-beta"], sent.get("x-provider")) == ("some-beta", None)
        assert agent.key not in str(sent)
        refusal = {
            "type": "error",
            "error": {"type": "invalid_request_error", "message": "no"},
            "request_id": "r",
        }
        w.endpoint.script = JSONResponse(refusal, 400)
        got = await agent.post("messages")
        assert (got.status_code, got.json()) == (400, refusal)


async def test_the_runs_sampling_wins_and_usage_is_counted_unasked(world):
    async with world() as w:
        agent = await w.start({"temperature": 0, "max_tokens": 7})
        await agent.post("responses", temperature=1, top_p=0.5, max_output_tokens=99)
        got = await agent.post(temperature=1, top_p=0.5, max_completion_tokens=99, stream=True)
        for body in w.endpoint.bodies:
            assert (body["temperature"], body["top_p"], body["max_tokens"]) == (0, 0.5, 7)
            assert "max_completion_tokens" not in body
        assert "usage" not in got.text
        assert (await agent.submit()).notes["prompt_tokens"] == 200


async def test_the_runs_setting_wins_over_another_name_for_it(world):
    async with world() as w:
        agent = await w.start({"reasoning_effort": "low", "extra_body": {"max_completion_tokens": 7}})
        await agent.post(max_tokens=99, reasoning={"effort": "high"})
        await agent.post("messages", max_tokens=99)
        for body in w.endpoint.bodies:
            assert body.keys() == {"model", "messages", "reasoning_effort", "max_completion_tokens"}


async def test_asking_for_token_ids_brings_back_no_reasoning_that_a_chat_agent_dropped(world):
    async with world(Said("Hello", "Some thoughts.")) as w:
        agent = await w.start({"token_ids": True})
        await agent.post()
        await agent.post(messages=[{"role": "assistant", "content": "Hello"}])
        assert w.endpoint.bodies[-1]["messages"] == [{"role": "assistant", "content": "Hello"}]


async def test_thinking_that_translation_drops_is_warned_of_once(world, caplog):
    gateway._warn_of_thinking.cache_clear()
    async with world() as w:
        for _ in range(2):
            await (await w.start()).post("messages", thinking={"type": "adaptive"})
    assert caplog.text.count("see --reasoning-effort") == 1


async def test_a_full_context_is_told_as_each_agent_knows_it(world):
    async with world() as w:
        agent = await w.start()
        await agent.post()
        w.endpoint.script = error(400, "the request exceeds the available context size")
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            await anext(messages_agent(agent, True))
        for spoken, streams in [("chat", True), ("responses", False), ("responses", True)]:
            with pytest.raises(openai.APIError) as raised:
                await anext(AGENTS[spoken](agent, streams))
            assert raised.value.code == "context_length_exceeded"
        last = json.loads((await agent.post("responses", stream=True)).text.rpartition("data: ")[2])
        assert (last["type"], last["response"]["error"]["code"]) == (
            "response.failed",
            "context_length_exceeded",
        )
        assert (await agent.submit()).reward == 0


async def test_codexs_kinds_of_tool_become_functions_and_back(world):
    patch = "*** Begin Patch\n*** End Patch"
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: patch"}
    submit = {"type": "function", "name": "submit", "parameters": SCHEMA}
    tools = [
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {"type": "namespace", "name": "mcp__taskbay", "description": "", "tools": [submit]},
        {"type": "tool_search", "execution": "client", "parameters": SCHEMA},
    ]
    calls = [
        ("apply_patch", json.dumps({"input": patch})),
        ("mcp__taskbay__submit", ""),
        ("tool_search", "{}"),
    ]
    items = [{"role": role, "content": role} for role in ("developer", "developer", "user", "developer")]
    async with world(Said(calls=calls)) as w:
        agent = await w.start()
        async with agent.openai.responses.stream(model="m", input=items, tools=tools) as stream:
            made = [
                event.item.to_dict() async for event in stream if event.type == "response.output_item.done"
            ]
        assert [
            (item["type"], item.get("namespace"), item.get("name"), item.get("input")) for item in made
        ] == [
            ("custom_tool_call", None, "apply_patch", patch),
            ("function_call", "mcp__taskbay", "submit", None),
            ("tool_search_call", None, None, None),
        ]
        image = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}
        results = [
            {"type": "custom_tool_call_output", "call_id": "call_0", "output": [image]},
            {"type": "function_call_output", "call_id": "call_1", "output": "ok"},
            {"type": "tool_search_output", "call_id": "call_2", "tools": [{**submit, "name": "found"}]},
        ]
        again = await agent.post("responses", input=[*items, *made, *results], tools=tools)
        assert not {item["call_id"] for item in again.json()["output"]} & {item["call_id"] for item in made}
        sent = w.endpoint.bodies[-1]
        assert [m["role"] for m in sent["messages"]] == ["system", "user", "assistant", *["tool"] * 3, "user"]
        names = [name for name, _ in calls]
        assert [call["function"]["name"] for call in sent["messages"][2]["tool_calls"]] == names
        assert [tool["function"]["name"] for tool in sent["tools"]] == [*names, "found"]
        assert "start: patch" in json.dumps(sent["tools"][0])


async def test_claude_codes_deferred_tools_appear_once_they_are_found(world):
    tools = [
        {"name": name, "input_schema": SCHEMA, "defer_loading": name != "search"}
        for name in ("a", "b", "search")
    ]
    found = {
        "type": "tool_result",
        "tool_use_id": "t",
        "content": [{"type": "tool_reference", "tool_name": "b"}],
    }
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
    async with world() as w:
        await (await w.start()).post("messages", [found], tools=tools, system=system)
        (sent,) = w.endpoint.bodies
        assert [tool["function"]["name"] for tool in sent["tools"]] == ["search", "b"]
        assert sent["messages"][0] == {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(("served", "counts"), [("chat", range(1000, 1020)), ("messages", [1234])])
async def test_models_and_token_counts(world, served, counts):
    async with world(api=served) as w:
        agent = await w.start()
        for sdk in (agent.openai, agent.anthropic):
            assert [(model.id, model.max_model_len) async for model in sdk.models.list()] == [
                ("served", 4096)
            ]
        messages = [{"role": "user", "content": "four" * 1000}]
        assert (
            await agent.anthropic.messages.count_tokens(model="m", messages=messages)
        ).input_tokens in counts


def test_calls_come_out_whole_however_their_pieces_are_mixed():
    for seed in range(200):
        chance, arguments = random.Random(seed), [json.dumps({"n": "x" * n}) for n in range(3)]
        queues = [[{"index": n, "id": f"c{n}", "function": {"name": f"f{n}"}}] for n in range(3)]
        for n, text in enumerate(arguments):
            cut = chance.randrange(len(text))
            queues[n] += [
                {"index": n, "function": {"arguments": piece}} for piece in (text[:cut], text[cut:])
            ]
        writer, events = ChatWriter({}, "m", Replies().unique_id), b""
        while queues := [queue for queue in queues if queue]:
            events += writer.feed({"tool_calls": [chance.choice(queues).pop(0)]})
        events += writer.finish(Ending("stop", 0, 0, 0))
        told = []
        for line in events.split(b"\n\n")[:-2]:
            for piece in json.loads(line[5:])["choices"][0]["delta"].get("tool_calls", ()):
                told += [[piece["function"]["name"], ""]] if "id" in piece else []
                assert piece["index"] == len(told) - 1
                told[-1][1] += piece["function"]["arguments"]
        assert sorted(told) == [[f"f{n}", text] for n, text in enumerate(arguments)]
