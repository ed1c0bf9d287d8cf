import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskbay.runs.rollouts.text import bare_query, final_answer, tags
from tests.support.judge import completion, text_of
from tests.support.runs import GOLD, play
from tests.support.toy import write_toy

PIECES = ["<action>", "</action>", "<ANSWER>", "</answer>", "x", "\n", "<"]
NOISE = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


@given(
    NOISE, st.sampled_from(["<think>{}</think>", "{}</think>", "[THINK]{}[/THINK]", "{}</think>{}</think>"])
)
def test_nothing_in_reasoning_counts(draft, form):
    reasoning = form.format(draft, draft)
    assert tags(reasoning) == tags(f"<think>{draft}") == []
    assert [tag.body for tag in tags(f"{reasoning}<answer>y</answer>")] == ["y"]


@given(NOISE)
def test_a_final_pair_counts_whatever_came_before(noise):
    assert tags(f"{noise}<answer>y</answer>")[-1].body == "y"


@pytest.mark.parametrize(
    ("reply", "name", "body"),
    [
        ("No <action> now, so the `<answer>` tag: <answer>y</answer>", "answer", "y"),
        ("<action>y</action> and later an <answer> or another <action>.", "action", "y"),
        ("<answer>y</answer> is between <answer> and </answer>, not <action>...</action>", "answer", "y"),
        ("I need no <think> here. <answer>y</answer>", "answer", "y"),
        ("<action>echo <answer>y</answer></action>", "action", "echo <answer>y</answer>"),
        ("<answer>SELECT '<answer>'</answer>", "answer", "SELECT '<answer>'"),
        ("<answer></answer>", "answer", ""),
    ],
)
def test_a_tag_that_is_only_named_is_not_used(reply, name, body):
    assert [(tag.name, tag.body) for tag in tags(reply)] == [(name, body)]


def test_a_flood_of_unclosed_tags_is_read():
    assert [tag.body for tag in tags("a <think><action>" * 100_000 + "<answer>x</answer>")] == ["x"]


@pytest.mark.parametrize(
    ("stop", "finish_reason", "told", "reward"),
    [
        ("</answer>", "stop", {}, 1),
        ("other", "stop", {"stop_reason": "</answer>"}, 1),
        ("</answer>", "stop", {"stop_reason": None}, 0),
        ("</action>", "stop", {}, 0),
        ("</answer>", "length", {}, 0),
    ],
)
def test_a_closing_tag_that_was_a_stop_string_is_put_back(server, stop, finish_reason, told, reward):
    server.replies = [completion(f"<answer>{GOLD}", finish_reason)]
    server.replies[0].body["choices"][0].update(told)
    assert (
        play(server, "--protocol", "text", "--max-steps", 1, "-o", f"rollout.stop={stop}")["reward"] == reward
    )


def test_a_cut_reply_of_a_model_that_starts_in_reasoning_is_all_reasoning(server):
    server.replies = [
        "Hm.</think><action>SELECT 1</action>",
        completion(f"<answer>{GOLD}</answer>?", "length"),
    ]
    assert play(server, "--protocol", "text", "--max-steps", 2)["reward"] == 0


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
