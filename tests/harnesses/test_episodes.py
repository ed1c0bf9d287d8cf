"""How a harness's episode goes and ends, with a tiny program in place of a real one."""

import asyncio
import json

import pytest

from taskbay.runs.harnesses.play import _LOG_BYTES
from tests.harbor.tasks import ANSWER, rewarding
from tests.harnesses import plays
from tests.harnesses.plays import REAL_KEY, playing, write_task
from tests.harnesses.test_real_programs import NOTES, NOTES_SERVER
from tests.support import harnesses, machine
from tests.support.endpoint import Said, error

pytestmark = pytest.mark.usefixtures("outside_harnesses")


def running(*commands):
    def script(body):
        done = len(body["messages"]) // 2
        return Said(f"$ {commands[done]}" if done < len(commands) else "Finished.")

    return script


async def play(root, script, sandbox="oci", **flags):
    return await plays.play("tiny", root, script, sandbox, **flags)


@pytest.mark.parametrize("sandbox", ["oci", "bubblewrap"])
async def test_its_work_is_submitted_and_no_key_is_kept_or_inside(root, sandbox):
    played = await play(write_task(root), running(f"{ANSWER}; env"), sandbox)
    assert (played.reward, played.view.answer, played.view.notes["agent"]) == (
        1,
        "Finished.",
        "tiny@1.0.0+scripted",
    )
    assert played.log == "started with [hidden]\n"
    variables = played.bodies[-1]["messages"][-1]["content"]
    assert "TINY_KEY=" in variables and REAL_KEY not in variables


async def test_nothing_that_the_agent_does_makes_its_0_a_null(root):
    wreckings = ["kill -9 $PPID", "kill -9 -1", "rm -rf /tmp/*; kill $PPID", "rm /bin /usr/bin/*; kill -9 -1"]
    wreckings.append("cd /tmp/taskbay-*/ && rm agent.log && mkfifo agent.log; kill -SEGV $PPID")
    async with playing("tiny", write_task(root)) as play_once:
        for command in wreckings:
            played = await play_once(running(command))
            assert (played.reward, len(played.bodies)) == (0, 1), (command, played)
        assert (await play_once(running(f"{ANSWER}; kill -9 $PPID"))).reward == 1


async def test_one_that_fails_to_start_is_null(root):
    played = await play(write_task(root, environment={"env": {"TINY_EXTRA": "{"}}), running())
    assert played.reward is None
    assert (
        "tiny never reached its model: it exited with status 1 (json.decoder.JSONDecodeError" in played.reason
    )


async def test_one_whose_requests_never_pass_the_gateway_is_null(root):
    extra = json.dumps({"web_search_options": {}})
    played = await play(write_task(root, environment={"env": {"TINY_EXTRA": extra}}), running())
    assert (played.reward, played.bodies) == (None, [])


async def test_an_endpoint_that_fails_is_null_and_a_model_that_fails_is_0(root):
    too_long = error(400, "the prompt is too long")

    def overflowing_at(length):
        return lambda body: too_long if len(json.dumps(body["messages"])) >= length else Said("$ seq 999")

    def refusing_its_requests(body):
        return Said("OK") if "max_tokens" in body else error(400, "no such parameter")

    async with playing("tiny", write_task(root)) as play_once:
        down = await play_once(error(503))
        assert down.reward is None and "endpoint failed" in down.reason
        no_room = await play_once(overflowing_at(0))
        assert no_room.reward is None and "too long" in no_room.reason
        refused = await play_once(refusing_its_requests)
        assert refused.reward is None and "no such parameter" in refused.reason
        assert (await play_once(overflowing_at(1000))).reward == 0


async def test_limits_end_it_and_its_log_is_kept(root, monkeypatch):
    real_time, skipped = asyncio.BaseEventLoop.time, []
    monkeypatch.setattr(asyncio.BaseEventLoop, "time", lambda loop: real_time(loop) + sum(skipped))

    def too_slow(body):
        if len(body["messages"]) > 1:
            skipped.append(31)
        return running(ANSWER, "sleep 600")(body)

    endless = running(ANSWER, *["true"] * 9)
    async with playing("tiny", write_task(root)) as play_once:
        assert (await play_once(running(ANSWER), max_steps=2, auto_submit=False)).reward == 1
        steps = await play_once(endless, max_steps=2, auto_submit=False)
        graded = await play_once(endless, max_steps=2, auto_submit=True)
        tokens = await play_once(endless, max_episode_tokens=200, auto_submit=False)
        time = await play_once(too_slow, timeout_minutes=0.5, auto_submit=False)
    assert [played.reward for played in (steps, graded, tokens, time)] == [0, 1, 0, 0]
    assert (
        "limit of 2 steps" in steps.reason and "200 tokens" in tokens.reason and "time limit" in time.reason
    )
    for played in (steps, graded, tokens, time):
        assert len(played.bodies) == 2 and played.log.startswith("started with [hidden]\n")


async def test_the_log_is_bounded(root):
    played = await play(write_task(root), running("yes $TINY_KEY | head -n 60000 >&2; echo end >&2"))
    assert len(played.log) <= _LOG_BYTES
    assert played.log.endswith("end\n") and played.log.count("[hidden]") > 1000


async def test_a_task_of_several_steps_goes_on_even_after_a_crash(root):
    files = {"instruction.md": None, "tests/test.sh": rewarding("[ -e /app/$(cat /tests/wanted) ]")}
    for name in ("one", "two"):
        files |= {f"steps/{name}/instruction.md": name, f"steps/{name}/tests/wanted": name}
    write_task(root, files, steps=[{"name": "one"}, {"name": "two"}])
    played = await play(root, lambda body: Said(f"$ touch {body['messages'][0]['content']}; kill -9 $PPID"))
    assert (played.reward, len(played.bodies), played.log.count("started")) == (1, 2, 2)


async def test_only_the_tasks_own_tools_are_offered(root):
    def post(method, **params):
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        headers = "{'Authorization': 'Bearer $TINY_KEY', 'Content-Type': 'application/json', 'Accept': '*/*'}"
        request = f"r.Request('$TINY_MCP', sys.argv[1].encode(), {headers})"
        return f"python3 -c \"import sys, urllib.request as r; print(r.urlopen({request}).read())\" '{body}'"

    write_task(root, {"environment/server.py": NOTES_SERVER}, {"mcp_servers": [NOTES]})
    bash = post("tools/call", name="bash", arguments={"command": ANSWER})
    played = await play(root, running(post("tools/list"), bash, post("tools/call", name="submit")))
    listed, *refused = [message["content"] for message in played.bodies[-1]["messages"][2::2]]
    assert "note_stdio" in listed and "submit" not in listed and "bash" not in listed
    assert ["Error: no tool" in text for text in refused] == [True, True]
    assert played.reward == 0


async def test_tasks_that_it_cannot_play_are_null(root, tmp_path, home):
    (image := tmp_path / "busybox").mkdir()
    write_task(root, environment={"docker_image": str(machine.busybox_rootfs(image))})
    assert "is x86_64 with neither glibc nor musl" in (await play(root, running())).reason.replace(
        "aarch64", "x86_64"
    )
    (image / "lib").mkdir()
    (image / "lib" / "ld-musl-x86_64.so.1").touch()
    assert (await play(root, running())).reason.endswith("with musl")

    await harnesses.provide("mini-swe-agent", other := tmp_path / "other")
    write_task(root, environment={"mcp_servers": [NOTES]})
    async with playing("mini-swe-agent", root, home=other) as play_once:
        played = await play_once(running())
    assert played.reward is None and "has no client" in played.reason


async def test_it_is_told_that_it_has_no_submit_if_the_task_speaks_of_one(root):
    write_task(root)
    async with playing("tiny", root) as play_with:
        told = running("echo $TINY_SYSTEM >&2")
        plain = await play_with(told, system_prompt="Be brief.")
        misled = await play_with(told, system_prompt="When you are done, call submit.")
    assert ("no submit tool" in plain.log, "no submit tool" in misled.log) == (False, True)
