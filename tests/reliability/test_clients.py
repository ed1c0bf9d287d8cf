"""Clients that cancel, drop, or send too much."""

import json
import subprocess
from contextlib import asynccontextmanager

import anyio
import httpx2
import pytest
from mcp.shared.exceptions import MCPError

from taskbay import Bay
from taskbay.surfaces import http
from taskbay.surfaces.access import Access
from taskbay.surfaces.messages import MAX_MESSAGE_BYTES
from tests.support.faults import is_running, until
from tests.support.servers import TASKBAY, ask, http_client, http_server, refused, stdio_client
from tests.support.toy import times_graded, write_toy

HEADERS = {"Accept": "application/json, text/event-stream"}
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "probe", "version": "1"}}


@asynccontextmanager
async def served(source):
    with http.listen("127.0.0.1", 0) as listener:
        async with (
            Bay.open(source, sandbox="local") as bay,
            http.serving(bay, listener, Access("127.0.0.1", None)) as base,
        ):
            yield base + http.OPERATOR_PATH


async def written_pid(path):
    return int(await until(lambda: path.exists() and path.read_text()))


async def cancel_a_command(client, pid_file, **options):
    episode = (await ask(client, "start_episode", task="t0"))["episode"]
    arguments = {
        "episode": episode,
        "command": f"sleep 600 & echo $! > {pid_file}; wait",
        "timeout_seconds": 600,
    }
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: client.call_tool("bash", arguments, **options))
        pid = await written_pid(pid_file)
        assert await ask(client, "bash", episode=episode, command="echo 42 | tee answer.txt") == "42\n"
        assert is_running(pid)
        group.cancel_scope.cancel()
    await until(lambda: not is_running(pid))
    assert (await ask(client, "submit", episode=episode))["reward"] == 1


async def ignore(*progress):
    """Asking for progress makes the reply a stream."""


async def test_a_cancelled_command_ends_and_its_episode_goes_on(tmp_path, folder_image):
    source = write_toy(tmp_path, {"image": folder_image})
    async with stdio_client(source, "--sandbox", "local") as client:
        await cancel_a_command(client, tmp_path / "stdio")
    with http_server(source, "--sandbox", "local") as server:
        for mode in ("auto", "legacy"):
            async with http_client(server.url, server.token, mode=mode) as client:
                await cancel_a_command(client, tmp_path / f"{mode}-plain")
                await cancel_a_command(client, tmp_path / f"{mode}-stream", progress_callback=ignore)


async def test_a_client_cancels_only_its_own_calls_and_a_ping_is_answered_meanwhile(tmp_path, folder_image):
    replies = []

    async def post(session=None, **message):
        headers = HEADERS | ({"Mcp-Session-Id": session} if session else {})
        return await web.post(url, json={"jsonrpc": "2.0", **message}, headers=headers)

    async def call(name, **arguments):
        response = await post(own, id=7, method="tools/call", params={"name": name, "arguments": arguments})
        replies.append(response.json())

    async with (
        served(write_toy(tmp_path, {"image": folder_image})) as url,
        httpx2.AsyncClient(trust_env=False, timeout=120) as web,
        anyio.create_task_group() as group,
    ):
        own, other = [
            (await post(id=0, method="initialize", params=HELLO)).headers["mcp-session-id"] for _ in "ab"
        ]
        await call("start_episode", task="t0")
        episode = replies.pop()["result"]["structuredContent"]["episode"]
        group.start_soon(
            lambda: call("bash", episode=episode, command=f"echo $$ > {tmp_path}/pid; sleep 600")
        )
        pid = await written_pid(tmp_path / "pid")
        for session in (other, None):
            await post(session, method="notifications/cancelled", params={"requestId": 7})
        assert (await post(own, id=8, method="ping")).json()["result"] == {}
        assert (replies, is_running(pid)) == ([], True)
        await post(own, method="notifications/cancelled", params={"requestId": 7})
    assert (replies[0]["id"], replies[0]["error"]["message"]) == (7, "Request cancelled")


@pytest.mark.parametrize("meta", [{}, {"progressToken": 1}], ids=["plain", "stream"])
async def test_a_client_that_drops_while_it_submits_finds_its_reward(tmp_path, meta):
    source = write_toy(tmp_path)
    (hold := tmp_path / "hold").touch()

    async def is_grading():
        return (await ask(client, "get_episode", episode=episode))["status"] == "grading"

    async with served(source) as url, http_client(url, None) as client:
        episode = (await ask(client, "start_episode", task="t0"))["episode"]
        params = {"name": "submit", "arguments": {"episode": episode, "answer": "42"}, "_meta": meta}
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        async with (
            httpx2.AsyncClient(trust_env=False, timeout=120) as web,
            anyio.create_task_group() as group,
        ):
            group.start_soon(lambda: web.post(url, json=message, headers=HEADERS))
            await until(is_grading)
            group.cancel_scope.cancel()
        hold.unlink()
        assert (await ask(client, "submit", episode=episode, answer="other"))["reward"] == 1
    assert times_graded(source) == 1


def test_over_stdio_too_much_is_refused_and_the_server_goes_on(tmp_path):
    params = json.dumps({"name": "grade", "arguments": {"id": 9, "answer": "x" * MAX_MESSAGE_BYTES}})
    messages = [
        json.dumps({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": HELLO}),
        f'{{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {params}}}',
        f'{{"method":"tools/call","params":{params},"jsonrpc":"2.0","id":"two"}}',
        f'{{"jsonrpc": "2.0", "id": 3, "method": "ping", "params": {"[" * 100_000}{"]" * 100_000}}}',
        json.dumps({"jsonrpc": "2.0", "id": 4, "method": "ping"}),
        json.dumps({"jsonrpc": "2.0", "id": 5, "method": "ping", "params": {"a": [0] * 300_000}}),
    ]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([*TASKBAY, "serve", write_toy(tmp_path)], text=True, **pipes) as server:
        replies = []
        for message in messages:
            print(message, file=server.stdin, flush=True)
            replies.append(json.loads(server.stdout.readline()))
    assert [(reply["id"], "at most 67,108,864" in reply["error"]["message"]) for reply in replies[1:3]] == [
        (1, True),
        ("two", True),
    ]
    assert ("error" in replies[3], replies[4]["result"]) == (True, {})
    assert (replies[5]["id"], "100,000 values" in replies[5]["error"]["message"]) == (5, True)


async def test_over_http_too_much_is_refused_with_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("taskbay.surfaces.messages.MAX_MESSAGE_BYTES", 2**21)
    deep = {}
    for _ in range(70):
        deep = {"a": deep}
    async with (
        served(write_toy(tmp_path, {"systems": {"crm": ["find"]}})) as url,
        http_client(url, None) as client,
    ):
        episode = (await ask(client, "start_episode", task="t0"))["episode"]
        with pytest.raises(MCPError, match="A message has at most"):
            await client.call_tool("submit", {"episode": episode, "answer": "x" * 2**22})
        system = {"episode": episode, "system": "crm", "tool": "find"}
        for tool, arguments, limit in [
            ("get_task", {"task": "t" * 5000}, "at most 4096"),
            ("search_tasks", {"filters": {"level": ["easy"] * 100_001}}, "at most 100,000 values"),
            ("call_system", {**system, "arguments": deep}, "at most 64 deep"),
            ("call_system", {**system, "tool": "t" * 5000}, "at most 4096"),
        ]:
            assert limit in await refused(client, tool, **arguments)
        assert "x" * 10_000 in await ask(client, "call_system", **system, arguments={"text": "x" * 10_000})
        assert (await ask(client, "submit", episode=episode, answer="42" + " " * 10**6))["reward"] == 1
