"""Model calls: kept, joined into conversations and token sequences, and exported."""

import json
import os
import random
import subprocess
from collections import Counter

import anyio
import pytest

from taskbay.bay import Bay
from taskbay.llm import recording as recording_module
from taskbay.llm.recording import TRANSCRIPT, Recording, read_calls
from taskbay.runs.reports.conversations import conversations
from taskbay.runs.reports.tokens import NO_IDS, NO_LOGPROBS, token_sequences
from tests.runs.test_reports import VALIDATE
from tests.support import machine
from tests.support.runs import cli, lines
from tests.support.toy import write_toy

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {}}}]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def reread(recording):
    return read_calls(recording.files()[TRANSCRIPT])


def add_ids(recording, prompt, completion, **facts):
    facts = {"prompt_token_ids": prompt, "completion_token_ids": completion, **facts}
    recording.add({"messages": [said("user", "Go.")]}, said("assistant", "Yes."), facts)
    return recording


@pytest.mark.parametrize("seed", range(40))
def test_branching_calls_come_back_whole_and_each_token_is_trained_on_once_in_its_context(seed):
    chance, recording = random.Random(seed), Recording()
    histories, added, generated = [([], [])], [], []
    for turn in range(chance.randrange(1, 30)):
        messages, ids = histories[-1] if chance.random() < 0.6 else chance.choice(histories)
        if chance.random() < 0.2:
            messages, ids = messages[1:], ids[: chance.randrange(len(ids) + 1)]
        messages = [
            *messages,
            *(said("user", chance.choice("ab\ud800")) for _ in range(chance.randrange(1, 9))),
        ]
        prompt = ids + chance.choices(range(3), k=chance.randrange(not ids, 70))
        completion = chance.choices(range(3), k=chance.randrange(1, 6))
        logprobs = [-turn - place / 10 - 1 for place in range(len(completion))]
        reply, facts = (
            said("assistant", str(turn)),
            {"completion_token_ids": completion, "logprobs": logprobs},
        )
        recording.add({"messages": messages}, reply, {**facts, "prompt_token_ids": prompt})
        added.append((messages, reply, facts, prompt))
        generated += [(logprob, prompt + completion[: n + 1]) for n, logprob in enumerate(logprobs)]
        histories.append(([*messages, reply], prompt + completion))
    stored = reread(recording)
    assert [
        (call.messages, call.reply, call.facts, call.prompt_token_ids()) for call in stored.calls
    ] == added

    trained = []
    for sequence in token_sequences(stored.calls, Counter()):
        columns = zip(sequence.token_ids, sequence.loss_mask, sequence.logprobs, strict=True)
        trained += [
            (logprob, sequence.token_ids[: n + 1]) for n, (_, mask, logprob) in enumerate(columns) if mask
        ]
    assert sorted(trained) == sorted(generated)

    told = [
        (each.messages[:place], each.messages[place])
        for each in conversations(stored)
        for place in each.calls
    ]
    assert sorted(told, key=lambda pair: int(pair[1]["content"])) == [call[:2] for call in added]


def test_a_sub_agent_does_not_break_the_main_sequence_and_gaps_are_counted():
    recording, gaps = Recording(), Counter()
    add_ids(recording, [1, 2], [3], logprobs=[-0.3])
    add_ids(recording, [1, 9], [8, 7], logprobs=[-0.8])
    recording.add({"messages": []}, None, {"error": "HTTP 500"})
    add_ids(recording, None, [5])
    add_ids(recording, [1, 2, 3, 4, 5], [6], logprobs=[-0.6])
    assert [vars(sequence) for sequence in token_sequences(reread(recording).calls, gaps)] == [
        {
            "token_ids": [1, 2, 3, 4, 5, 6],
            "loss_mask": [0, 0, 1, 0, 0, 1],
            "logprobs": [0, 0, -0.3, 0, 0, -0.6],
        },
        {"token_ids": [1, 9, 8, 7], "loss_mask": [0, 0, 1, 1], "logprobs": [0, 0, None, None]},
    ]
    assert gaps == {NO_IDS: 1, NO_LOGPROBS: 1}


def test_size_grows_with_what_is_new():
    def size(turns):
        recording, messages, ids = Recording(), [], []
        for turn in range(turns):
            messages += [said("user", f"{turn:500}"), said("assistant", f"{turn:100}")]
            ids += [turn + 1000] * 200
            recording.add(
                {"messages": messages[:-1], "tools": TOOLS}, messages[-1], {"prompt_token_ids": ids}
            )
        return len(recording.files()[TRANSCRIPT])

    assert size(200) < 4.2 * size(50)


def test_a_message_that_is_changed_after_its_call_is_kept_both_ways():
    recording, message = Recording(), said("user", "before")
    recording.add({"messages": [message]}, said("assistant", "a"), {})
    message["content"] = "after"
    recording.add({"messages": [message]}, said("assistant", "b"), {})
    assert [call.messages[0]["content"] for call in reread(recording).calls] == ["before", "after"]


def test_past_the_size_limit_calls_are_only_counted_and_no_price_is_not_zero(monkeypatch):
    monkeypatch.setattr(recording_module, "MAX_BYTES", 10)
    recording = add_ids(Recording(), [1], [2], prompt_tokens=7, cost=None)
    assert recording.notes() == {"turns": 1, "prompt_tokens": 7, "unpriced_calls": 1}
    add_ids(recording, [1], [2], prompt_tokens=3, cached_tokens=0, cost=0.5)
    more = {"cached_tokens": 0, "cost": 0.5, "calls_not_kept": 1}
    assert recording.notes() == {"turns": 2, "prompt_tokens": 10, "unpriced_calls": 1, **more}
    assert len(reread(recording).calls) == 1


def store(source, *episodes):
    """Each is an answer, or None for an Unscored episode, and its recording or its transcript."""

    async def play():
        async with Bay.open(source) as bay:
            for sample, (answer, kept) in enumerate(episodes):
                id = (await bay.start_episode("t0", run="r", sample=sample)).episode
                if isinstance(kept, Recording):
                    await bay.annotate_episode(id, kept.notes(), kept.files())
                else:
                    await bay.annotate_episode(id, {}, {TRANSCRIPT: json.dumps(kept).encode()})
                await (bay.fail_episode(id, "down") if answer is None else bay.submit(id, answer))

    anyio.run(play)


def test_the_export_masks_the_unscored_and_the_reward_filter_drops_them(tmp_path, caplog):
    recording = add_ids(Recording(), [1], [2], logprobs=[-1])
    store(write_toy(tmp_path), ("42", recording), ("41", recording), (None, recording), ("42", Recording()))
    rows = lines(cli("report", "--export", "tokens"))
    assert list(rows[0]) == ["episode", "task", "reward", "token_ids", "loss_mask", "logprobs"]
    assert [(row["reward"], row["loss_mask"]) for row in rows] == [(1, [0, 1]), (0, [0, 1]), (None, [0, 0])]
    assert "1 episodes have no token ids" in caplog.text
    for least, rewards in [(1, [1]), (0, [1, 0]), (-5, [1, 0])]:
        assert [
            row["reward"] for row in lines(cli("report", "--export", "tokens", "--min-reward", least))
        ] == rewards
    (kept := tmp_path / "kept").write_text("mine")
    for arguments, message in [
        (["--sample", 3], "--token-ids"),
        (["--min-reward", 2], "earned 2 or more"),
        (["--min-reward", "nan"], "takes a number"),
    ]:
        refused = cli("report", "--export", "tokens", "--to", kept, *arguments)
        assert (refused.exit_code, message in refused.stderr, kept.read_text()) == (2, True, "mine")


def test_a_transcript_of_one_conversation_exports_as_it_is_stored(tmp_path):
    facts = {"time": 5.0, "prompt_token_ids": [1], "completion_token_ids": [2], "logprobs": [-1]}
    messages = [said("user", "Go."), said("assistant", "42"), said("user", "Thanks.")]
    transcript = {"messages": messages, "tools": TOOLS, "replies": [facts]}
    store(write_toy(tmp_path), ("42", transcript))
    (row,) = lines(cli("report", "--export", "jsonl"))
    assert row.items() >= transcript.items()
    assert lines(cli("report", "--export", "tokens"))[0]["token_ids"] == [1, 2]


def test_a_black_box_agents_conversations_are_exported(tmp_path):
    recording, facts = Recording(), {"time": 5.0, "model": "m", "cost": 0.25, "cached_tokens": 2}
    call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{oops"}}
    picture = {"type": "image_url", "image_url": {"url": "data:"}}
    task = said("user", [{"type": "text", "text": "Go."}, picture])
    recording.add({"messages": [said("user", "Name this chat.")]}, said("assistant", "A title"), facts)
    reply = said("assistant", "Looking.\n", reasoning_content="Hm.", tool_calls=[call])
    recording.add({"messages": [said("system", "At 10:00."), task], "tools": TOOLS}, reply, facts)
    echo, result = said("assistant", "Looking.", tool_calls=[call]), said("tool", "42", tool_call_id="c1")
    request = {"messages": [said("system", "At 10:01."), task, echo, result], "tools": TOOLS}
    recording.add(request, None, {"error": "HTTP 500"})
    recording.add(request, said("assistant", "Done."), facts)
    compacted = [said("developer", "Sum up."), echo, result, said("tool", "lost", tool_call_id="c0")]
    recording.add({"messages": compacted}, said("assistant", "A summary"), facts)
    store(write_toy(tmp_path), ("42", recording))

    (row,) = lines(cli("report", "--export", "jsonl"))
    assert row["messages"][2:] == [reply, result, said("assistant", "Done.")]
    sides = [(side["messages"][-1]["content"], side["replies"]) for side in row["side_conversations"]]
    assert (sides, row["cost"]) == ([("A title", [facts]), ("A summary", [{}, facts])], 1)
    cli("report", "--export", "atif", "--to", tmp_path / "atif")
    (path,) = (tmp_path / "atif").iterdir()
    found = json.loads(path.read_text())
    assert [step["message"] for step in found["steps"][1:]] == ["Go.\n[image_url]", "Looking.\n", "Done."]
    assert [side["steps"][-1]["message"] for side in found["subagent_trajectories"]] == [
        "A title",
        "A summary",
    ]
    assert found["final_metrics"] == {"total_cached_tokens": 8, "total_cost_usd": 1, "total_steps": 4}

    python = os.environ.get("TASKBAY_TEST_HARBOR_PYTHON")
    machine.require(python, "a Python with harbor, named in TASKBAY_TEST_HARBOR_PYTHON")
    checked = subprocess.run([python, "-I", "-c", VALIDATE, path], capture_output=True, text=True)
    assert checked.stdout.split() == ["4"], checked.stderr
