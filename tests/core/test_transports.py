import json
import signal
import subprocess

import httpx2
import pytest

from taskbay.model import InputError
from taskbay.surfaces import toolbox
from taskbay.surfaces.access import Access
from tests.support.servers import TASKBAY, ask, http_client, http_server, stdio_client, taskbay
from tests.support.toy import write_toy

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "probe", "version": "1"}}


def rpc(id, method, **params):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def post(url, token=None, **headers):
    headers |= {"Accept": "application/json, text/event-stream"}
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    return httpx2.post(url, json=rpc(1, "tools/list"), headers=headers, trust_env=False).status_code


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_an_episode_over_stdio(tmp_path, mode):
    async with stdio_client(write_toy(tmp_path), mode=mode) as client:
        started = await ask(client, "start_episode", task="t0")
        assert (started["status"], started["agent_token"]) == ("running", None)
        assert (await ask(client, "submit", episode=started["episode"], answer="42" + " " * 300_000))[
            "reward"
        ] == 1
        skill = await client.read_resource("skill://edit/SKILL.md")
        assert skill.contents[0].text.startswith("---\nname: edit")


async def test_serve_task_gives_the_agents_view(tmp_path):
    source = write_toy(tmp_path)
    async with stdio_client(source, "--task", "t0") as client:
        assert client.instructions == "Six times seven?"
        assert (await client.get_prompt("task")).messages[0].content.text == "Six times seven?"
        assert [tool.name for tool in (await client.list_tools()).tools] == ["submit", "get_task_prompt"]
        await ask(client, "submit", answer="42")
    async with stdio_client(source) as client:
        assert [episode["reward"] for episode in (await ask(client, "list_episodes"))["episodes"]] == [1]


@pytest.mark.parametrize("stop", [signal.SIGTERM, None])
def test_nothing_but_protocol_reaches_stdout_and_the_server_stops_when_told(tmp_path, stop):
    (tmp_path / "noisy").touch()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*TASKBAY, "serve", write_toy(tmp_path)], text=True, **pipes) as server:
        grading = rpc(2, "tools/call", name="get_grading", arguments={"task": "t0"})
        for request in (rpc(1, "initialize", **HELLO), grading):
            print(json.dumps(request), file=server.stdin, flush=True)
            reply = json.loads(server.stdout.readline())
        assert reply["result"]["content"][0]["text"] == "Exact match."
        server.send_signal(stop) if stop else server.stdin.close()
        assert server.wait(60) == (143 if stop else 0)
        assert server.stdout.read() == ""
        assert server.stderr.read().count("noise from") >= 4


def test_a_bad_start_writes_only_to_stderr(tmp_path):
    result = taskbay("serve", tmp_path / "absent", stdin=subprocess.DEVNULL)
    assert (result.returncode, result.stdout) == (2, "")
    assert "absent: no such file or folder" in result.stderr


async def test_over_http_each_token_opens_only_its_own_door(tmp_path):
    with http_server(write_toy(tmp_path, {}, {"ask": "Another"})) as server:
        async with http_client(server.url, server.token) as operator:
            first, second = [await ask(operator, "start_episode", task=task) for task in ("t0", "t1")]
            url, token = first["agent_url"], first["agent_token"]
            forged = f"{second['episode']}.{token.partition('.')[2]}"
            assert [post(server.url, given) for given in (None, token, "x", server.token)] == [
                401,
                401,
                401,
                200,
            ]
            assert [post(url, given) for given in (None, server.token, forged, token)] == [401, 401, 401, 200]
            assert post(server.url, server.token, Host="rebound.example") == 421
            assert post(url, token, Origin="https://other.example") == 403
            for started, answer, mode in ((first, "42", "auto"), (second, "no", "legacy")):
                async with http_client(url, started["agent_token"], mode=mode) as agent:
                    assert (await agent.get_prompt("task")).messages[0].content.text == started["prompt"]
                    assert await ask(agent, "get_task_prompt") == started["prompt"]
                    await ask(agent, "submit", answer=answer)
            assert [
                (await ask(operator, "get_episode", episode=e["episode"]))["reward"] for e in (first, second)
            ] == [1, 0]


def test_a_chosen_token_is_used_and_never_printed(tmp_path, monkeypatch):
    monkeypatch.setenv("TASKBAY_TOKEN", "chosen-token")
    with http_server(write_toy(tmp_path), stderr=subprocess.PIPE) as server:
        assert [post(server.url, token) for token in (None, "chosen-token")] == [401, 200]
        server.terminate()
        assert (server.token, "chosen-token" in server.stderr.read()) == (None, False)


def test_no_auth_works_on_loopback_only(tmp_path):
    with http_server(write_toy(tmp_path), "--no-auth") as server:
        assert post(server.url) == 200
        assert post(server.url, Origin="null") == 403
    with pytest.raises(InputError, match="loopback only"):
        Access("0.0.0.0", None)


def test_a_public_server_checks_host_names_too():
    access = Access("0.0.0.0", "token", ["bay.example"])
    hosts = ("192.0.2.7:80", "BAY.example:443", "[::1]:80", "other.example", "bay.example@other.example", "")
    assert [access.allows_host(host) for host in hosts] == [True, True, True, False, False, False]


async def test_a_slow_call_reports_progress_and_then_returns_its_status(operator, tmp_path, monkeypatch):
    monkeypatch.setattr(toolbox, "_HEARTBEAT_SECONDS", 0.05)
    (hold := tmp_path / "hold").touch()
    beats = []

    async def on_progress(*beat):
        beats.append(beat)

    async with operator(mode="legacy") as client:
        episode = (await ask(client, "start_episode", task="t0"))["episode"]
        with monkeypatch.context() as impatient:
            impatient.setattr("taskbay.surfaces.operator.PATIENCE_SECONDS", 1)
            arguments = {"episode": episode, "answer": "42"}
            slow = await client.call_tool("submit", arguments, progress_callback=on_progress)
        hold.unlink()
        assert (slow.structured_content["status"], bool(beats)) == ("grading", True)
        assert (await ask(client, "get_episode", episode=episode, wait_seconds=45))["reward"] == 1
