"""Servers that are killed or stopped, and servers that share a state folder."""

import fcntl
import json
import os
import signal
import subprocess
from unittest.mock import patch

import anyio
import pytest

from taskbay import Bay
from taskbay.episodes import servers
from taskbay.episodes.views import LOST
from taskbay.sandboxes.base import Tenant
from tests.support.faults import folders, is_running, until
from tests.support.servers import TASKBAY, ask, http_client, http_server, json_lines, taskbay
from tests.support.toy import times_graded, write_toy


async def solved(client, task):
    episode = (await ask(client, "start_episode", task=task))["episode"]
    await ask(client, "write_file", episode=episode, path="answer.txt", content="42")
    return episode


async def stored(client, status, count):
    async def is_stored():
        return (await ask(client, "list_episodes", status=status))["total"] == count

    await until(is_stored)


async def leave_waiting(client, calls, condition):
    """Makes calls that do not return, and drops them once `condition` has been met."""
    async with anyio.create_task_group() as group:
        for tool, arguments in calls:
            group.start_soon(client.call_tool, tool, arguments)
        await condition
        group.cancel_scope.cancel()


@pytest.mark.parametrize("sandbox", ["local", "docker"])
async def test_after_sigkill_at_every_stage_the_next_server_settles_everything(
    tmp_path, home, sandbox, folder_image, request
):
    image = request.getfixturevalue("base_image") if sandbox == "docker" else folder_image
    sandboxes = request.getfixturevalue("containers") if sandbox == "docker" else lambda: folders(home)
    source = write_toy(tmp_path, {"image": image}, {"image": image, "holds": True}, {})
    with http_server(source, "--sandbox", sandbox) as server:
        async with http_client(server.url, server.token) as client:
            scored = (await ask(client, "grade", task="t2", answer="no"))["episode"]
            working, grading, held = [await solved(client, task) for task in ("t0", "t0", "t1")]
            await ask(client, "bash", episode=working, command="sleep 600 >/dev/null 2>&1 & echo $! > pid")
            pid = int(await ask(client, "read_file", episode=working, path="pid"))
            (tmp_path / "hold").touch()
            submits = [("submit", {"episode": episode}) for episode in (grading, held)]
            await leave_waiting(client, submits, stored(client, "grading", 2))
            await until(lambda: len(sandboxes()) == 2)
            (tmp_path / "hold-start").touch()
            await leave_waiting(
                client, [("start_episode", {"task": "t0"})], until(lambda: len(sandboxes()) == 3)
            )
            starting = (await ask(client, "list_episodes", status="starting"))["episodes"][0]["episode"]
        server.kill()
    (tmp_path / "hold").unlink()

    async with Bay.open(source, sandbox=sandbox) as bay:
        views = [await bay.get_episode(episode, 60) for episode in (scored, grading, held, working, starting)]
        await until(lambda: not sandboxes())
    assert [view.reward for view in views] == [0, 1, 1, None, None]
    assert [(view.status, view.reason) for view in views[3:]] == [("unscored", LOST)] * 2
    assert (times_graded(source), views[3].step_count) == (4, 3)  # Three answers, and one control.
    assert sandbox == "docker" or not is_running(pid)


async def test_servers_that_share_a_home_settle_a_dead_one_once_and_spare_each_other(
    tmp_path, base_image, containers
):
    source = write_toy(tmp_path, {"image": base_image}, {})
    with http_server(source) as doomed, http_server(source) as survivor:
        async with http_client(survivor.url, survivor.token) as client, Bay.open(source) as third:
            alive = await solved(client, "t0")
            own = containers()
            async with http_client(doomed.url, doomed.token) as other:
                lost = await solved(other, "t0")
                (tmp_path / "hold").touch()
                grades = [("grade", {"task": "t1", "answer": "42"})] * 20
                await leave_waiting(other, grades, stored(other, "grading", 20))
            assert (await ask(client, "get_episode", episode=lost))["status"] == "running"
            doomed.kill()
            doomed.wait()
            (tmp_path / "hold").unlink()
            async with anyio.create_task_group() as group:
                group.start_soon(third.get_episode, lost)
                assert (await ask(client, "get_episode", episode=lost))["reason"] == LOST
            await stored(client, "scored", 20)

            freed = {line["what"]: line for line in json_lines(taskbay("clean", "--days", "0", "--json"))}
            assert (containers(), freed["episodes"]["count"]) == (own, 21)
            assert "2 running servers" in freed["caches"]["skipped"]
            assert (await ask(client, "submit", episode=alive))["reward"] == 1
    assert (times_graded(source), containers()) == (21, set())


async def test_a_dead_server_is_not_taken_for_alive_while_another_one_asks(home, monkeypatch):
    async with servers.alive(Tenant(home, "living")):
        assert servers.is_alive(home, "living")
    (home / "servers" / "dead.lock").touch()
    answers, flock = [], fcntl.flock

    def ask_meanwhile(file, operation):
        flock(file, operation)
        monkeypatch.setattr(fcntl, "flock", flock)
        answers.append(servers.is_alive(home, "dead"))

    monkeypatch.setattr(fcntl, "flock", ask_meanwhile)
    answers.append(servers.is_alive(home, "dead"))
    assert answers == [False, False]


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, signal.SIGTERM, None], ids=["SIGINT", "SIGTERM", "disconnect"]
)
async def test_a_server_that_is_stopped_leaves_nothing(tmp_path, home, base_image, containers, stop):
    source = write_toy(tmp_path, {"image": base_image})
    (scratch := tmp_path / "scratch").mkdir()
    command = [*TASKBAY, "serve", source, "--warm", "1"]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, env=os.environ | {"TMPDIR": str(scratch)}, **pipes) as server:

        def send(id, method, **params):
            message = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
            print(json.dumps(message), file=server.stdin, flush=True)

        client = {"name": "probe", "version": "1"}
        send(0, "initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client)
        server.stdout.readline()
        send(1, "tools/call", name="start_episode", arguments={"task": "t0"})
        episode = json.loads(server.stdout.readline())["result"]["structuredContent"]["episode"]
        (tmp_path / "hold-start").touch()
        send(2, "tools/call", name="bash", arguments={"episode": episode, "command": "sleep 600"})
        send(3, "tools/call", name="start_episode", arguments={"task": "t0"})
        await until(lambda: len(containers()) >= 3)
        server.send_signal(stop) if stop else server.stdin.close()
        assert server.wait(120) == (128 + stop if stop else 0)
    assert (containers(), [*scratch.iterdir(), *home.glob("servers/*")]) == (set(), [])
    async with Bay.open(source, recover=False) as bay:
        assert [episode.status for episode in (await bay.list_episodes()).episodes] == ["abandoned"] * 2


async def stop_while_collecting(source):
    (hold := source.with_name("hold-collect")).touch()
    with anyio.CancelScope() as server, patch("taskbay.episodes.episode._STORING_SECONDS", 0):
        async with Bay.open(source, sandbox="local") as bay:
            episode = (await bay.start_episode("t0")).episode
            await bay.call(episode, "write_file", path="answer.txt", content="42")
            await bay.submit(episode, wait_seconds=0.05)
            server.cancel()
            hold.unlink()
    return episode


async def test_work_that_is_being_handed_in_outlives_a_stop(tmp_path, home, folder_image):
    source = write_toy(tmp_path, {"image": folder_image})
    episode = await stop_while_collecting(source)
    assert (folders(home), times_graded(source)) == (set(), 0)
    async with Bay.open(source, sandbox="local") as bay:
        assert (await bay.get_episode(episode, 60)).reward == 1


async def test_a_server_that_would_grade_otherwise_waits_to_be_asked(tmp_path, folder_image):
    source = write_toy(tmp_path, {"image": folder_image})
    episode = await stop_while_collecting(source)
    (tmp_path / "other").mkdir()
    other = write_toy(tmp_path / "other", {"image": folder_image, "secret": "43"})
    for place, sandbox in ((other, "local"), (source, "docker")):
        async with Bay.open(place, sandbox=sandbox) as bay:
            view = await bay.get_episode(episode, 60)
            assert (view.status, "regrade" in view.reason) == ("grading", True)
    moved = source.replace(other)
    async with Bay.open(moved, sandbox="local") as bay:
        assert (await bay.regrade(episode)).reward == 1
