"""Walks everything that an MCP client can reach, looking for a planted marker."""

import base64
import json
from contextlib import suppress

from mcp import Client
from mcp.shared.exceptions import MCPError

from taskbay.adapters.base import NoSolutionError
from taskbay.surfaces.agent import agent_server
from taskbay.surfaces.operator import operator_server
from taskbay.surfaces.operator_tools import file_uri, task_uri

ESCAPES = ["..", "../tests", "../solution", "../tests/test.sh", "/", "tests", "solution", ".git/packed-refs"]


class Listener:
    """A client that fails on hearing the marker."""

    def __init__(self, client, marker):
        self.client = client
        self.marker = marker.lower()

    def hear(self, value, where):
        text = value if isinstance(value, str) else value.model_dump_json()
        assert self.marker not in text.lower(), f"{where} leaks the marker"

    async def call(self, tool, /, **arguments):
        result = await self.client.call_tool(tool, arguments)
        self.hear(result, f"{tool} {arguments}")
        return result.structured_content or {}

    async def read(self, uri):
        try:
            contents = (await self.client.read_resource(uri)).contents
        except MCPError as error:
            self.hear(str(error), uri)
            return
        for part in contents:
            self.hear(base64.b64decode(part.blob).decode("latin-1") if hasattr(part, "blob") else part, uri)


async def assert_no_leak(bay, marker, *, play=True):
    """With `play`, each task also gets a wrong attempt by an agent, and its reference solution."""
    async with Client(operator_server(bay)) as client:
        operator = Listener(client, marker)
        operator.hear(await client.list_tools(), "the tool list")
        await operator.call("list_tasksets")
        assert (await operator.call("search_tasks", query=marker))["total"] == 0, "search finds the marker"
        refs = [hit["ref"] for hit in (await operator.call("search_tasks", limit=100))["tasks"]]
        assert refs, "there is no task to look at"
        await operator.call("random_task", seed=1)
        for ref in refs:
            await _look_up(operator, ref)
            if play:
                await _attempt(bay, operator, ref)
        for listed in (await operator.call("list_episodes", limit=200))["episodes"]:
            episode = listed["episode"]
            await operator.read(f"taskbay://episodes/{episode}")
            names = (await operator.call("get_episode", episode=episode))["files"]
            for name in [*names, *await bay.episodes.store.file_names(episode)]:
                await operator.read(f"taskbay://episodes/{episode}/files/{name}")


async def _look_up(operator, ref):
    await operator.call("get_task", task=ref)
    await operator.call("get_grading", task=ref)
    await operator.read(task_uri(ref))
    await operator.read(f"{task_uri(ref)}/grading")
    files = (await operator.call("list_task_files", task=ref)).get("files", [])
    for path in [*(file["path"] for file in files), *ESCAPES]:
        await operator.call("read_task_file", task=ref, path=path)
        await operator.read(file_uri(ref, path))
    for path in ESCAPES:
        await operator.call("list_task_files", task=ref, path=path)
    for table in (await operator.call("list_tables", task=ref)).get("tables", []):
        await operator.call("read_table", task=ref, table=table["name"], system=table["system"])
    await operator.call("read_table", task=ref, table="no such table")


async def _attempt(bay, operator, ref):
    episode = (await operator.call("start_episode", task=ref))["episode"]
    async with Client(agent_server(bay, episode)) as client:
        agent = Listener(client, operator.marker)
        agent.hear(client.instructions or "", "the agent's instructions")
        agent.hear(await client.get_prompt("task"), "the agent's prompt")
        agent.hear(await client.list_tools(), "the agent's tool list")
        # The command must not hold the marker itself, since steps are read back.
        pattern = json.dumps(f"[{operator.marker[0]}]{operator.marker[1:]}")
        await agent.call(
            "bash", command=f"env; ls -la; grep -rIis {pattern} . /tests /solution; git log --all -p"
        )
        await agent.call("run_sql", sql="SELECT * FROM sqlite_master")
        await agent.call("read_file", path="../tests/test.sh")
        await agent.call("submit", answer="wrong")
    await operator.call("end_episode", episode=episode)
    await bay.view_episode(episode, None)
    await operator.call("regrade", episode=episode)
    await operator.call("grade", task=ref, answer="wrong")
    with suppress(NoSolutionError):
        await bay.solve(ref)
