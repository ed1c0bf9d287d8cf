"""An outage is null, and nothing that an agent does is an outage."""

import json

import anyio
import pytest
from starlette.responses import JSONResponse

from taskbay.llm.gateway import gateway, outages
from taskbay.llm.prices import Price
from tests.support.endpoint import Said, error


@pytest.fixture(autouse=True)
def _no_grace(monkeypatch):
    monkeypatch.setattr(gateway, "GRACE_SECONDS", 0)


async def test_after_an_outage_only_a_full_reward_or_a_later_call_gives_a_score(world):
    async with world() as w:
        for status in (400, 401, 403, 404, 429, 500, 503):
            w.endpoint.script = Said("Hello")
            agent = await w.start()
            await agent.post()
            w.endpoint.script = error(status)
            assert (await agent.post("messages")).is_error
            ended = await agent.submit()
            assert (ended.reward, ended.info["raw_reward"]) == (None, 0), status
            assert f"HTTP {status}" in ended.reason
        assert (await w.bay.regrade(agent.episode)).status == "unscored"
        right, gave_up, unaware, went_on = agents = [await w.start() for _ in range(4)]
        for agent in agents:
            await agent.post()
        w.endpoint.script = Said("Back again")
        await went_on.post()
        assert (await right.submit("42")).reward == 1
        assert (await w.bay.expire_episode(gave_up.episode, "it exited")).reward is None
        assert (await unaware.submit()).reward is None
        assert (await went_on.submit()).reward == 0


async def test_a_passing_fault_is_retried_unseen(world):
    replies = [error(503), error(429), Said("Hello")]
    async with world(lambda body: replies.pop(0)) as w:
        agent = await w.start()
        assert (await agent.post(stream=True)).status_code == 200
        assert (await agent.submit()).reward == 0


@pytest.mark.parametrize("has_worked", [False, True])
async def test_an_error_that_only_the_agents_request_gets_is_no_outage(world, has_worked):
    async with world() as w:
        for status in (400, 401, 403, 404, 413, 422, 429, 500):
            w.endpoint.script = lambda body, status=status: error(status) if "seed" in body else Said("Hello")
            agent = await w.start()
            if has_worked:
                await agent.post()
            assert (await agent.post(seed=1)).is_error
            assert (await agent.submit()).reward == 0, status


async def test_settings_of_the_run_that_are_refused_are_no_zero(world):
    async with world(lambda body: error(400, "no temperature") if "temperature" in body else Said("Hi")) as w:
        agent = await w.start({"temperature": 0.5})
        await agent.post()
        assert "no temperature" in (ended := await agent.submit()).reason
        assert ended.reward is None


async def test_a_broken_stream_is_an_outage_unless_the_request_always_breaks_it(world):
    async def cut(event):
        return "BBBB" in event

    async with world() as w:
        for api in ("chat", "responses", "messages"):
            w.endpoint.script = Said("AAAABBBB", between_events=cut)
            agent = await w.start()
            last_event = (await agent.post(api, stream=True)).text.rpartition("data: ")[2]
            assert "ended before the reply did" in last_event
            w.endpoint.script = Said("Back again")
            assert (await agent.submit()).reward is None
        w.endpoint.script = lambda body: Said("AAAABBBB", between_events=cut if "seed" in body else None)
        agent = await w.start()
        await agent.post(stream=True, seed=1)
        assert (await agent.submit()).reward == 0


@pytest.mark.parametrize(("hangs_for_all", "reward"), [(False, 0), (True, None)])
async def test_hanging_up_is_an_outage_only_if_no_one_is_answered(world, monkeypatch, hangs_for_all, reward):
    monkeypatch.setattr(outages, "CONTROL_SECONDS", 0.05 if hangs_for_all else 120)
    over = anyio.Event()

    async def script(body):
        if hangs_for_all or "seed" in body:
            patience.cancel()
            await over.wait()
        return Said("Hello")

    async with world(script) as w:
        agent = await w.start()
        with anyio.CancelScope() as patience:
            await agent.post(seed=1)
        assert (await agent.submit()).reward == reward
        over.set()


async def test_a_call_that_the_agent_drops_still_counts(world):
    dropped = anyio.Event()

    async def hold(event):
        if "BBBB" in event:
            await dropped.wait()

    async with world(Said("AAAABBBB", between_events=hold)) as w:
        agent = await w.start({"max_episode_tokens": 100})
        async with await agent.openai.chat.completions.create(model="m", messages=[], stream=True) as stream:
            await anext(stream)
        dropped.set()
        assert (await agent.post()).status_code == 403
        (call,) = await agent.calls()
        assert call.reply["content"] == "AAAABBBB"


async def test_a_flood_is_held_back_and_the_rate_limit_that_it_trips_is_waited_out(world, monkeypatch):
    monkeypatch.setattr(gateway, "MAX_WAITING", 4)
    monkeypatch.setattr(outages, "QUIET_SECONDS", 0.3)
    answered, statuses, flooded = [], [], anyio.Event()

    async def limited(body):
        await flooded.wait()
        if sum(anyio.current_time() - then < 0.3 for then in answered) >= 6:
            return error(429)
        answered.append(anyio.current_time())
        return Said("Hello")

    async def call():
        got = await agent.post()
        statuses.append(got.status_code)
        if "calls are waiting" in json.dumps(got.json()) and len(statuses) == 8:
            assert len(w.endpoint.bodies) <= gateway.MAX_PARALLEL
            flooded.set()

    async with world(limited) as w:
        agent = await w.start()
        async with anyio.create_task_group() as group:
            for _ in range(20):
                group.start_soon(call)
        assert statuses == [429] * 8 + [200] * 12
        assert (await agent.submit()).reward == 0


def has_history(body):
    return any(message["role"] == "assistant" for message in body["messages"])


@pytest.mark.parametrize(
    "is_hit",
    [has_history, lambda body: len(json.dumps(body)) > 20_000],
    ids=["every later turn", "every large request"],
)
async def test_a_failure_that_spares_only_small_first_requests_is_an_outage(world, is_hit):
    async with world() as w:
        for status in (429, 500):
            w.endpoint.script = lambda body, status=status: error(status) if is_hit(body) else Said("Hello")
            agent = await w.start()
            await agent.post()
            history = [{"role": role, "content": "mine " * 2000} for role in ("user", "assistant", "user")]
            assert (await agent.post(messages=history)).status_code == status
            assert "mine" not in json.dumps(w.endpoint.bodies[-1])
            assert (await agent.submit()).reward is None


async def test_a_request_that_is_blown_up_on_purpose_is_no_outage(world, monkeypatch):
    monkeypatch.setattr(outages, "GROWTH_TOKENS", 1000)
    async with world(lambda body: error(429) if len(json.dumps(body)) > 20_000 else Said("Hello")) as w:
        agent = await w.start()
        await agent.post(text="mine " * 5000)
        assert (await agent.submit()).reward == 0


async def test_what_the_endpoint_does_to_the_tasks_own_prompt_is_no_zero(world):
    async with world() as w:
        working = await w.start()
        await working.post()
        prompt = (await w.bay.view_episode(working.episode)).prompt
        for failure in (error(500), error(400, "prompt is too long")):
            w.endpoint.script = lambda body, failure=failure: (
                failure if prompt in body["messages"][0]["content"] else Said("Hello")
            )
            agent = await w.start()
            await agent.post(text=prompt)
            assert (await agent.submit()).reward is None


async def test_an_endpoint_without_tools_is_no_zero_unless_the_agent_did_without_them(world):
    async with world(lambda body: error(400, "no tools here") if "tools" in body else Said("Hello")) as w:
        for has_worked, reward in [(True, 0), (False, None)]:
            agent = await w.start()
            if has_worked:
                await agent.post()
            await agent.post(tools=[{"type": "function", "function": {"name": "f"}}])
            assert (await agent.submit()).reward == reward


async def test_a_turn_that_ends_between_tries_is_null_if_the_request_was_sound(world):
    def refuse_once(body):
        w.endpoint.script = Said("Back again")
        return JSONResponse({"error": "busy"}, 429, {"Retry-After": "60"})

    async with world() as w, anyio.create_task_group() as group:
        w.endpoint.script = refuse_once
        agent = await w.start()
        group.start_soon(agent.post)
        while not (await w.gateways.find(agent.episode)).outages._recovering.locked():
            await anyio.sleep(0.01)
        assert (await agent.submit()).reward is None


async def test_an_outage_that_has_passed_counts_if_time_runs_out(world):
    async with world(error(503)) as w:
        agent = await w.start()
        await agent.post()
        w.endpoint.script = Said("Back again")
        await agent.post()
        (await w.gateways.find(agent.episode)).outages.note_time_out()
        assert (await agent.submit()).reward is None


async def test_broken_streams_that_use_up_the_cap_are_still_an_outage(world):
    async def cut(event):
        return "BBBB" in event

    async with world(Said("AAAABBBB", between_events=cut)) as w:
        agent = await w.start({"max_episode_tokens": 5})
        assert [(await agent.post(stream=True)).status_code for _ in range(2)] == [200, 403]
        assert (await w.bay.view_episode(agent.episode, None)).status == "unscored"


async def test_control_calls_are_paid_for_and_stay_out_of_the_transcript(world):
    async with world(lambda body: error(400) if "seed" in body else Said("Hi"), price=Price(1, 1, 1)) as w:
        agent = await w.start()
        await agent.post(seed=1)
        notes = (await agent.submit()).notes
        assert (notes["turns"], notes["control_calls"], notes["cost"]) == (0, 1, 120e-6)
        assert [call.reply for call in await agent.calls()] == [None]
