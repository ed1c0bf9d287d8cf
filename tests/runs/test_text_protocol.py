import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskbay.runs.rollouts.tags import bare_query, final_answer, tags
from tests.support.judge import text_of
from tests.support.runs import GOLD, play
from tests.support.toy import write_toy

PIECES = ["<action>", "</action>", "<ANSWER>", "</answer>", "<think>", "</think>", "<THINK>", "x", "\n", "<"]


@given(st.lists(st.sampled_from(PIECES), max_size=16).map("".join))
def test_tags_are_those_that_the_plain_patterns_find(reply):
    shown = re.sub(r"<think>.*?</think>", "", reply, flags=re.DOTALL)
    expected = re.findall(r"<(action|answer)>(.*?)</\1>", shown, flags=re.DOTALL | re.IGNORECASE)
    assert [(tag.name, tag.body) for tag in tags(reply)] == [(name.lower(), body) for name, body in expected]


def test_a_flood_of_unclosed_tags_is_read():
    assert [tag.body for tag in tags("<think><action>" * 200_000 + "<answer>x</answer>")] == ["x"]


@pytest.mark.parametrize(
    "body",
    [
        " SELECT 1 ;; ",
        "```SELECT 1```",
        "```sql\nSELECT 1;\n```",
        "```sqlite\nSELECT 1\n```",
        "```SQL SELECT 1```",
    ],
)
def test_fences_and_semicolons_are_dropped(body):
    assert bare_query(body) == "SELECT 1"


@pytest.mark.parametrize(
    "response",
    [
        "SELECT 1;",
        "<think><answer>no</answer></think><answer>SELECT 1</answer><action>no</action>",
        "First:\n```sql\nno\n```\nBetter:\n```sql\nSELECT 1\n```\nDone.",
    ],
)
def test_the_query_in_a_whole_response(response):
    assert final_answer(response, is_query=True) == "SELECT 1"


def test_a_patch_is_left_as_it_is():
    assert final_answer("+```;\n \n", is_query=False) == "+```;\n \n"


def test_every_reply_is_a_turn_and_mistakes_are_observations(server):
    server.replies = [
        f"<think><answer>{GOLD}</answer></think>Hm.",
        "<action>DELETE FROM vessels</action>",
        "<answer>no</answer> <ACTION>```sql\nSELECT 7 AS n, NULL AS m;\n```</ACTION>",
        f"<answer>{GOLD};</answer>",
    ]
    outcome = play(server, "--protocol", "text", "-o", "max_obs_rows=3")
    reminder, refusal, rows = map(text_of, server.requests[1:])
    assert "no complete tag" in reminder
    assert refusal.startswith("Error: ")
    assert rows == "n | m\n7 | None\n(1 rows)"
    counts = {"env_rounds": 4, "submitted": 1, "num_queries": 2, "num_query_errors": 1}
    assert outcome["info"] == {**counts, "gold_error": 0, "gold_empty": 0, "final_reward": 1, "raw_reward": 1}
    system = server.requests[0]["messages"][0]["content"]
    assert re.search(r"up to 3 rows.*5 turns", system, re.DOTALL)
    assert "run_sql" not in system
    assert "tools" not in server.requests[0]


@pytest.mark.parametrize(("flag", "reward"), [("--auto-submit", 1), ("--no-auto-submit", 0)])
def test_out_of_turns(server, flag, reward):
    server.replies = [f"<action>{GOLD}</action>", "<action>SELECT nothing</action>"]
    outcome = play(server, "--protocol", "text", "--max-env-steps", 2, flag)
    assert (outcome["reward"], outcome["info"]["submitted"], len(server.requests)) == (reward, 0, 2)


def test_an_action_in_a_sandbox_is_a_command(server, tmp_path, image):
    server.replies = ["<action>```bash\necho 42 | tee answer.txt\n```</action>", "<answer>Done.</answer>"]
    source = write_toy(tmp_path, {"image": image})
    assert play(server, "--protocol", "text", "--sandbox", "local", source=source)["reward"] == 1
    assert "42" in text_of(server.requests[1])
