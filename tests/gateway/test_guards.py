"""What an agent cannot get through its gateway: the web, the key, another episode, or more than its cap."""

import copy
import json
import random

import anyio
import pytest
from starlette.responses import JSONResponse, Response

from taskbay.llm.prices import Price
from taskbay.surfaces.agents_only import serving_agents
from tests.support.endpoint import Said, error
from tests.support.runs import stored_bytes
from tests.support.servers import ask, refused
from tests.support.toy import ToySession

# Never dialled: the endpoint here downloads nothing, and must not even be told of it.
URL = "http://web.invalid/answers"
BY_URL = {"type": "url", "url": URL}
FUNCTION = {"type": "function", "function": {"name": "f"}}
FORBIDDEN = {
    "chat": [
        {"web_search_options": {}},
        {"plugins": [{"id": "web"}]},
        {"model": "served:online"},
        {"tomorrows_search": True},
        {"n": 2},
        {"tool_choice": {"type": "web_search_preview"}},
        {"messages": [{"role": "assistant", "thinking_blocks": [{"type": "image", "source": BY_URL}]}]},
        {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
        {"tools": [{"type": "web_search"}]},
        {"tools": [{**FUNCTION, "google_search": {}}]},
        {"tools": [{"type": "function", "function": {"name": "f", "type": "web_search"}}]},
        {"text": [{"type": "image_url", "image_url": {"url": URL}}]},
        {"text": [{"type": "text", "text": "", "image_url": URL}]},
        {"text": [{"type": "video_url", "video_url": {"url": URL}}]},
        {"text": [{"type": "file", "file": {"file_data": URL}}]},
    ],
    "responses": [
        *({"tools": [{"type": kind}]} for kind in ("web_search", "mcp", "code_interpreter", "tool_search")),
        {"tools": [{"type": "namespace", "name": "n", "tools": [{"type": "file_search", "name": "f"}]}]},
        {"tool_choice": {"type": "web_search_preview"}},
        {"previous_response_id": "resp_1"},
        {"prompt": {"id": "pmpt_1"}},
        {"input": [{"type": "item_reference", "id": "msg_1"}]},
        {"input": [{"type": "additional_tools", "tools": [{"type": "web_search", "name": "w"}]}]},
        {
            "input": [
                {"role": "user", "content": [{"type": "input_file", "file_url": URL, "file_data": "data:"}]}
            ]
        },
        {
            "input": [
                {
                    "type": "function_call_output",
                    "call_id": "c",
                    "output": [{"type": "input_image", "image_url": URL}],
                }
            ]
        },
    ],
    "messages": [
        *(
            {"tools": [{"type": kind, "name": "w"}]}
            for kind in ("web_search_20250305", "code_execution_20250825")
        ),
        {"mcp_servers": [BY_URL]},
        {"container": "container_1"},
        {"text": [{"type": "document", "source": BY_URL}]},
        {
            "text": [
                {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "image", "source": BY_URL}]}
            ]
        },
        {
            "text": [
                {
                    "type": "tool_addition",
                    "tool": {
                        "type": "tool_definition",
                        "definition": {"type": "web_fetch_20250910", "name": "w"},
                    },
                }
            ]
        },
    ],
}


@pytest.mark.parametrize("served", FORBIDDEN)
async def test_nothing_that_reaches_out_is_sent(world, served):
    async with world(api=served) as w:
        agent = await w.start()
        for spoken, requests in FORBIDDEN.items():
            for fields in requests:
                got = await agent.post(spoken, **fields)
                assert (got.status_code, got.json()["error"]["type"]) == (400, "invalid_request_error"), (
                    fields
                )
        assert not w.endpoint.bodies
        assert (await agent.submit()).reward == 0


async def test_an_agent_cannot_pass_blocks_off_as_the_endpoints_own_reasoning(world):
    layout = {"type": "messages.layout", "layout": [{"reasoning": {"type": "image", "source": BY_URL}}]}
    async with world(api="messages") as w:
        await (await w.start()).post(
            messages=[{"role": "assistant", "content": "a", "reasoning_details": [layout]}]
        )
        assert URL not in json.dumps(w.endpoint.bodies[0])


def damaged(value, chance):
    """With one value somewhere in it replaced."""
    if isinstance(value, dict | list) and value and chance.random() < 0.8:
        place = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[place] = damaged(value[place], chance)
        return value
    return chance.choice([None, 7, "", "\ud83d", [], {}, [7], [{}], True])


@pytest.mark.parametrize("served", FORBIDDEN)
async def test_a_malformed_request_is_the_agents_fault(world, served):
    text, call = [{"type": "text", "text": "a"}], {"id": "c", **FUNCTION}
    use = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    sound = {
        "/chat/completions": {
            "messages": [{"role": "assistant", "content": text, "tool_calls": [call]}],
            "tools": [FUNCTION],
            "stream_options": {},
        },
        "/responses": {
            "input": [{"role": "user", "content": text}],
            "tools": [{"type": "custom", "name": "f"}],
            "reasoning": {},
            "instructions": "a",
        },
        "/messages": {
            "messages": [{"role": "assistant", "content": [*text, use]}],
            "system": text,
            "thinking": {},
        },
    }
    async with world(api=served) as w:
        agent, chance = await w.start(), random.Random(1)
        for path, body in sound.items():
            contents = [json.dumps(damaged(copy.deepcopy(body), chance)) for _ in range(25)]
            for content in (*contents, "", "[" * 5000, b"\xff"):
                got = await w.http.post(agent.url + path, content=content, headers={"x-api-key": agent.key})
                assert got.status_code in (200, 400), content
        for wrong in ({"stream_options": 7}, {"messages": [{"content": "no role"}]}, {"messages": ""}):
            assert (await agent.post(stream=True, **wrong)).status_code == 400
        ended = await agent.submit()
        assert (ended.reward, ended.notes["turns"]) == (0, len(w.endpoint.bodies))


async def test_a_key_opens_only_its_own_episodes_gateway_while_that_runs(world):
    async with world() as w:
        mine, other = await w.start(), await w.start()
        plain = await ask(w.operator, "start_episode", task="toy/t0")
        assert plain["gateway_key"] is None
        for key in (f"{other.episode}.{mine.key.partition('.')[2]}", plain["agent_token"], w.real_key, "x"):
            assert (await mine.post(headers={"Authorization": f"Bearer {key}"})).status_code == 401
        assert (await mine.post()).status_code == 200
        assert (await mine.submit()).notes["turns"] == 1
        assert (await mine.post()).status_code == 401
        assert "turns" not in (await other.submit()).notes
        assert len(w.endpoint.bodies) == 1


async def test_the_real_key_reaches_no_agent_log_or_store(world, home, caplog):
    caplog.set_level("INFO")
    async with world() as w:
        for status in (400, 401, 500):
            w.endpoint.script = error(status, f"Incorrect API key provided: {w.real_key}")
            w.endpoint.script.headers["x-request-id"] = w.real_key
            agent = await w.start()
            for api in FORBIDDEN:
                got = await agent.post(api)
                assert "Incorrect API key" in got.text
                assert w.real_key not in f"{got.text} {got.headers}"
            await agent.submit()
    assert b"Incorrect API key" in stored_bytes(home)
    assert w.real_key.encode() not in stored_bytes(home) + caplog.text.encode()


@pytest.mark.parametrize(
    ("cap", "reason"), [({"max_episode_tokens": 200}, "200 tokens"), ({"max_episode_cost": 0.2}, "$0.2")]
)
async def test_parallel_calls_pass_a_cap_by_one_call_at_most(world, cap, reason):
    async with world(price=Price(1000, 1000, 1000)) as w:
        agent = await w.start(cap)
        async with anyio.create_task_group() as group:
            for _ in range(10):
                group.start_soon(agent.post)
        ended = await w.bay.view_episode(agent.episode, None)
        assert (ended.reward, len(w.endpoint.bodies)) == (0, 2)
        assert f"the limit of {reason} was reached" in ended.reason


@pytest.mark.parametrize("cap", [{"max_episode_tokens": 200}, {"max_episode_cost": 0.2}])
@pytest.mark.parametrize("usage", [None, {"prompt_tokens": 0, "completion_tokens": 0}])
async def test_a_cap_holds_where_the_endpoint_counts_nothing(world, cap, usage):
    reply = JSONResponse({"choices": [{"message": {"content": "Hello"}}], "usage": usage})
    async with world(reply, price=Price(1000, 1000, 1000)) as w:
        agent = await w.start(cap)
        assert [(await agent.post(text="four" * 100)).status_code for _ in range(3)] == [200, 200, 403]


async def test_a_streams_failure_does_not_show_the_key(world):
    async with world() as w:
        choices = [{"delta": {"content": "a"}}, {"error": {"message": w.real_key}, "finish_reason": "error"}]
        events = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
        w.endpoint.script = Response(events, media_type="text/event-stream")
        got = await (await w.start()).post(stream=True)
        assert ("[key]" in got.text, w.real_key in got.text) == (True, False)


async def test_one_agent_cannot_turn_off_the_usage_or_token_ids_of_others(world):
    def strict(body):
        """As vLLM does, it quotes the whole request."""
        is_wrong = "include_obfuscation" in json.dumps(body) or "reasoning_content" in json.dumps(body)
        return error(400, f"reasoning_content is unsupported: {body}") if is_wrong else Said("Hello")

    async with world(strict) as w:
        agent = await w.start({"token_ids": True})
        await agent.post(messages=[{"role": "assistant", "content": "a", "reasoning_content": "b"}])
        await (await w.start()).post(stream=True, stream_options={"include_obfuscation": False})
        await (await w.start({"token_ids": True})).post(stream=True)
        last = w.endpoint.bodies[-1]
        assert (last["return_token_ids"], last["stream_options"]) == (True, {"include_usage": True})


async def test_a_cap_submits_the_work_if_asked_and_holds_for_forks(world, tmp_path, monkeypatch):
    async def fork_session(self, lease):
        return ToySession(w.bay.indexed_task("toy/t0"), lease.sandboxes[0], self.stall)

    monkeypatch.setattr(ToySession, "fork", fork_session)
    monkeypatch.setattr(ToySession, "fork_obstacle", lambda self: None)
    (tmp_path / "image").mkdir()
    async with world(Said("Hello"), rows=[{"image": str(tmp_path / "image")}]) as w:
        agent = await w.start({"max_episode_tokens": 200}, auto_submit=True)
        await w.bay.call(agent.episode, "write_file", path="answer.txt", content="42")
        await agent.post()
        (fork,) = map(w.agent, (await ask(w.operator, "fork_episode", episode=agent.episode))["episodes"])
        for each in (agent, fork):
            assert [(await each.post()).status_code for _ in range(2)] == [200, 403]
            assert (await w.bay.view_episode(each.episode)).reward == 1


async def test_the_server_for_programs_has_no_route_of_the_operators(world):
    async with world() as w, serving_agents(w.bay, None) as server:
        for path in ("/", "/mcp", "/gym", "/metrics", "/healthz", "/gateway/v1/models"):
            assert (await w.http.get(f"http://127.0.0.1:{server.port}{path}")).status_code == 404


async def test_bad_wishes_are_refused_and_a_failed_start_looks_like_one(world):
    async with world(rows=[{}, {"unrunnable": "it needs a GPU"}]) as w:
        for wish, said in [
            ({"heat": 1}, "heat"),
            ({"max_steps": 1}, "max_steps"),
            ({"max_episode_cost": 1}, "--price"),
        ]:
            assert said in await refused(w.operator, "start_episode", task="toy/t0", gateway=wish)
        assert not (await w.bay.list_episodes()).episodes
        told = await ask(w.operator, "start_episode", task="toy/t1", gateway=True)
        assert (told["status"], told["reason"], told["prompt"], told["tools"]) == (
            "unscored",
            "it needs a GPU",
            "",
            [],
        )
        assert told["agent_token"] is told["agent_url"] is told["gateway_key"] is None
