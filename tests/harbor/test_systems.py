"""A task's own MCP servers, reached from inside its sandbox."""

from pathlib import Path

import pytest
from mcp import Client

from taskbay.model import ToolError
from taskbay.surfaces.agent import agent_server
from tests.harbor.tasks import rewarding, serve, write_task

pytestmark = pytest.mark.usefixtures("engine")

FILES = {
    "environment/server.py": Path(__file__).with_name("notes_server.py").read_text(),
    "tests/test.sh": rewarding("[ $(grep -c hello /app/notes) = 3 ]"),
}
STDIO = {"name": "pipe", "transport": "stdio", "command": "python3", "args": ["/app/server.py", "stdio"]}
HEADERS = {"Authorization": "Bearer ${NOTES_TOKEN}"}


async def test_tools_of_every_transport_reach_the_agent(root, monkeypatch):
    monkeypatch.setenv("NOTES_TOKEN", "open-sesame")
    servers = [
        STDIO,
        {"name": "old", "url": "http://localhost:8000/sse", "headers": HEADERS},
        {"name": "new", "transport": "http", "url": "http://127.0.0.1:8000/mcp", "headers": HEADERS},
    ]
    healthcheck = {"command": "(sleep 0.3; python3 /app/server.py http) >/dev/null 2>&1 &"}
    write_task(root, FILES, {"mcp_servers": servers, "healthcheck": healthcheck})
    async with serve(root, allow_env="NOTES_TOKEN") as bay:
        view = await bay.start_episode("task")
        assert view.status == "running", view.reason
        async with Client(agent_server(bay, view.episode)) as agent:
            tools = {tool.name: tool for tool in (await agent.list_tools()).tools}
            for name in ("note_stdio", "note_sse", "note_mcp"):
                assert tools[name].input_schema["required"] == ["text"]
                assert (await agent.call_tool(name, {"text": "hello €"})).content[0].text == "noted hello €"
                assert (await agent.call_tool(name, {"text": ""})).is_error
        assert (await bay.submit(view.episode)).reward == 1


async def test_a_server_that_the_agent_kills_is_started_again(root):
    write_task(root, {**FILES, "solution/solve.sh": None}, {"mcp_servers": [STDIO]})
    async with serve(root) as bay:
        episode = (await bay.start_episode("task")).episode
        call = {"system": "pipe", "tool": "note_stdio"}
        with pytest.raises(ToolError, match="pipe"):
            await bay.call(episode, "call_system", **call, arguments={"text": "exit"})
        assert await bay.call(episode, "call_system", **call, arguments={"text": "hi"}) == "noted hi"
        assert (await bay.submit(episode)).reward == 0


async def test_a_server_that_does_not_start_leaves_the_episode_unscored(root):
    write_task(root, environment={"mcp_servers": [STDIO]})
    async with serve(root) as bay:
        view = await bay.start_episode("task")
    assert view.status == "unscored"
    assert "MCP server 'pipe' did not start" in view.reason
