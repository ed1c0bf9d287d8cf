import base64
import json
from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest
from mcp import Client

from taskbay import Bay
from taskbay.surfaces.agent import agent_server
from taskbay.surfaces.operator import INSTRUCTIONS, tool_list
from tests.support import machine
from tests.support.servers import ask, refused
from tests.support.toy import write_toy


@pytest.fixture(params=["local", "docker"])
def agent(request, tmp_path, image):
    row = {"image": image if request.param == "local" else machine.base_image()}

    @asynccontextmanager
    async def connect():
        async with Bay.open(write_toy(tmp_path, row), sandbox=request.param) as bay:
            episode = (await bay.start_episode("t0")).episode
            async with Client(agent_server(bay, episode)) as client:
                yield client

    return connect


async def test_awkward_commands_give_sensible_results_and_the_episode_goes_on(agent):
    async with agent() as client:
        assert await ask(client, "bash", command="sleep 600 & echo hi") == "hi\n"
        assert await ask(client, "bash", command="cat") == "[exit code 0]"
        assert await ask(client, "bash", command=r"printf 'a\377b'; exit 3") == "a\ufffdb\n[exit code 3]"
        flood = await ask(client, "bash", command="seq 1000000")
        assert (flood[:2], "1000000\n[output cut" in flood, len(flood) < 50_000) == ("1\n", True, True)
        for seconds in (0.3, 10):  # A busy machine takes longer to print.
            late = await refused(client, "bash", command="echo early; sleep 600", timeout_seconds=seconds)
            if "early" in late:
                break
        assert all(part in late for part in (f"timed out after {seconds} s", "nohup", "early"))
        await client.call_tool("bash", {"command": "kill -9 $PPID $$"})
        assert await ask(client, "bash", command="echo alive") == "alive\n"


async def test_files_are_written_read_and_edited(agent):
    async with agent() as client:
        await ask(client, "write_file", path="a/b c.txt", content="héllo\n")
        assert await ask(client, "edit", path="a/b c.txt", old_str="llo", new_str="y") == "Edited a/b c.txt"
        assert await ask(client, "read_file", path="a/b c.txt") == "héy\n"
        assert await refused(client, "read_file", path="none") == "Error: none not found"
        assert (await refused(client, "edit", path="a", old_str="x", new_str="y")).startswith(
            "Error reading a:"
        )
        assert (await refused(client, "write_file", path="a", content="")).startswith("Error writing a:")


async def test_edit_meets_its_contract_over_mcp(agent):
    cases = json.loads(machine.shared("edit-cases.json").read_text())["cases"]
    async with agent() as client:
        for case in cases:
            before = case["before_b64"]
            await ask(
                client, "bash", command="rm -f f" if before is None else f"echo {before} | base64 -d > f"
            )
            result = await client.call_tool(
                "edit", {"path": "f", **{s: case[s] for s in ("old_str", "new_str")}}
            )
            assert case["message_contains"] in result.content[0].text, case["name"]
            assert result.is_error == (case["expect"] != "edited"), case["name"]
            after = await ask(
                client, "bash", command="if [ -e f ]; then base64 f; echo; else echo absent; fi"
            )
            if case["after_b64"] is None:
                assert after == "absent\n"
            else:
                assert base64.b64decode(after) == base64.b64decode(case["after_b64"]), case["name"]


async def test_concurrent_edits_of_one_file_lose_nothing(agent):
    async with agent() as client:
        await ask(client, "write_file", path="f", content="".join(f"<{n}>" for n in range(20)))
        async with anyio.create_task_group() as group:
            for n in range(20):
                group.start_soon(partial(ask, client, "edit", path="f", old_str=f"<{n}>", new_str="x"))
        assert await ask(client, "read_file", path="f") == "x" * 20


async def test_an_agent_has_only_its_tasks_tools_and_learns_no_reward(tmp_path):
    source = write_toy(tmp_path, {"systems": {"crm": ["find", "mail", "submit"], "hr desk": ["find"]}})
    async with Bay.open(source) as bay:
        receipts = set()
        for answer in ("42", "wrong"):
            episode = (await bay.start_episode("t0")).episode
            async with Client(agent_server(bay, episode)) as client:
                names = [tool.name for tool in (await client.list_tools()).tools]
                assert names == [
                    "submit",
                    "crm__find",
                    "mail",
                    "crm__submit",
                    "hr_desk__find",
                    "get_task_prompt",
                ]
                assert await ask(client, "hr_desk__find", who="Ann") == 'hr desk.find {"who": "Ann"}'
                for tool in ("get_task", "get_episode", "grade", "bash"):
                    assert "has no tool" in await refused(client, tool, task="t0")
                receipts.add((await client.call_tool("submit", {"answer": answer})).model_dump_json())
                assert "is over" in await refused(client, "mail")
        assert len(receipts) == 1


async def test_a_tool_gives_the_current_prompt_and_is_no_step(tmp_path):
    long = "Count the pens. " * 4000 + "How many?"
    row = {"ask": long, "then": ["And the inks?"], "systems": {"crm": ["get_task_prompt"]}}
    async with Bay.open(write_toy(tmp_path, row)) as bay:
        episode = (await bay.start_episode("t0", max_steps=1)).episode
        async with Client(agent_server(bay, episode)) as client:
            assert ("`get_task_prompt`" in client.instructions[:200], len(INSTRUCTIONS) < 2000) == (
                True,
                True,
            )
            names = [tool.name for tool in (await client.list_tools()).tools]
            assert names == ["submit", "task__get_task_prompt", "get_task_prompt"]
            start, _, footer = (await ask(client, "get_task_prompt", offset=None)).rpartition("\n")
            rest = await ask(client, "get_task_prompt", offset=int(footer.rpartition("=")[2][:-1]))
            assert start + rest.rpartition("\n")[0] == long
            assert (await bay.view_episode(episode)).step_count == 0
            assert await ask(client, "task__get_task_prompt") == "crm.get_task_prompt {}"
            await ask(client, "submit", answer="3")
            assert await ask(client, "get_task_prompt") == "And the inks?"
        async with Client(agent_server(bay, episode, prompt_tool=False)) as client:
            tools = (await client.list_tools()).tools
            assert [tool.description for tool in tools[1:]] == ["get_task_prompt"]


async def test_the_operator_reaches_systems_through_call_system(operator):
    async with operator({"systems": {"crm": ["find"]}}) as client:
        episode = (await ask(client, "start_episode", task="t0"))["episode"]
        call = {"episode": episode, "system": "crm", "tool": "find", "arguments": {"n": 1}}
        assert await ask(client, "call_system", **call) == 'crm.find {"n": 1}'
        assert "Did you mean 'find'" in await refused(client, "call_system", **{**call, "tool": "fnd"})


async def test_an_unknown_argument_is_an_error_that_names_the_right_one(operator, image):
    async with operator({"image": image}) as client:
        assert "Did you mean 'max_steps'" in await refused(client, "start_episode", task="t0", maxsteps=1)
        episode = (await ask(client, "start_episode", task="t0"))["episode"]
        assert "Did you mean 'command'" in await refused(client, "bash", episode=episode, cmd="ls")
        assert "Did you mean 'episode'" in await refused(client, "bash", episode_id=episode, command="ls")
        assert "Did you mean 'answer'" in await refused(client, "submit", episode=episode, anwser="42")
        assert (await ask(client, "get_episode", episode=episode))["status"] == "running"


async def test_a_long_transcript_is_paged(operator, image):
    async with operator({"image": image}) as client:
        episode = (await ask(client, "start_episode", task="t0"))["episode"]
        for _ in range(20):
            await ask(client, "bash", episode=episode, command="seq 5000")
        numbers, offset = [], 0
        while offset is not None:
            page = await ask(client, "get_episode", episode=episode, offset=offset)
            assert len(page["steps"]) < 20
            numbers, offset = numbers + [step["number"] for step in page["steps"]], page["next_offset"]
        assert numbers == list(range(1, 21))


def size(tools):
    return len(
        json.dumps([t.model_dump(by_alias=True, exclude_none=True) for t in tools], separators=(",", ":"))
    )


async def test_tool_lists_are_short(tmp_path, image):
    # JSON schemas and English take over 3 characters a token.
    assert size(tool_list()) < 5000 * 3
    async with Bay.open(write_toy(tmp_path, {"image": image}), sandbox="local") as bay:
        episode = (await bay.start_episode("t0")).episode
        async with Client(agent_server(bay, episode)) as client:
            assert size((await client.list_tools()).tools) < 1000 * 3
