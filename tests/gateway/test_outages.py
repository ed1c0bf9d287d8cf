"""An outage is null, and nothing that an agent does is an outage."""

import json

import anyio
import pytest

from taskbay.llm.gateway import gateway, outages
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
