"""Null for an optional argument is leaving it out."""

import pytest
from mcp import Client

from taskbay import Bay
from taskbay.episodes.arguments import without_unset
from taskbay.model import System, ToolSpec
from taskbay.surfaces.agent import agent_server
from tests.support import toy
from tests.support.servers import ask, refused

TEXT = {"type": "string"}


async def test_our_own_tools_take_null_for_what_is_optional(operator, image):
    async with operator({"image": image, "facets": {"level": ["easy"]}}) as client:
        nulls = dict.fromkeys(["query", "limit", "filters", "cursor", "taskset"])
        assert await ask(client, "search_tasks", **nulls) == await ask(client, "search_tasks")
        assert (await ask(client, "search_tasks", filters={"level": None}))["total"] == 1
        episode = (await ask(client, "start_episode", task="t0"))["episode"]
        assert await ask(client, "bash", episode=episode, command="echo a", timeout_seconds=None) == "a\n"
        assert "command" in await refused(client, "bash", episode=episode, command=None)
        assert "unknown argument" in await refused(client, "search_tasks", limmit=None)


@pytest.mark.parametrize(
    ("field", "is_kept"),
    [
        (TEXT, False),
        ({"enum": ["a"]}, False),
        ({"anyOf": [TEXT, {"type": "integer"}]}, False),
        ({"$ref": "#/$defs/text"}, False),
        ({"type": ["string", "null"]}, True),
        ({"anyOf": [TEXT, {"type": "null"}]}, True),
        ({**TEXT, "nullable": True}, True),
        ({"enum": ["a", None]}, True),
        ({"$ref": "#/$defs/circle"}, True),
        ({"anyOf": 3, "$ref": []}, True),
        ({}, True),
    ],
)
def test_a_null_stays_only_where_the_schema_allows_it(field, is_kept):
    record = {"type": "object", "properties": {"a": field, "needed": TEXT}, "required": ["needed"]}
    definitions = {"text": TEXT, "record": record, "circle": {"$ref": "#/$defs/circle"}}
    schema = {"properties": {"all": {"items": {"$ref": "#/$defs/record"}}}, "$defs": definitions}
    given = {"a": None, "needed": None, "unknown": None}
    expected = given if is_kept else {"needed": None, "unknown": None}
    assert without_unset({"all": [given, None]}, schema) == {"all": [expected, None]}


async def test_a_tasks_own_tool_gets_no_null_that_it_would_refuse(tmp_path):
    schema = {"type": "object", "properties": {"who": TEXT, "note": {"type": ["string", "null"]}}}
    system = System(name="crm", tools=[ToolSpec(name="find", description="", input_schema=schema)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toy, "System", lambda **_: system)
        async with Bay.open(toy.write_toy(tmp_path, {"systems": {"crm": ["find"]}})) as bay:
            episode = (await bay.start_episode("t0")).episode
            async with Client(agent_server(bay, episode)) as client:
                assert await ask(client, "find", who=None, note=None) == 'crm.find {"note": null}'
