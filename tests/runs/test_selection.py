import json
import shutil
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskbay import Bay
from taskbay.model import InputError
from taskbay.runs.batches import check_task
from taskbay.runs.selection import Choice, _interleaved, choose_tasks
from taskbay.training import Gym
from tests.support.runs import FERRIES, QUESTIONS, SQL, asked, lines, play, run, solver, submit
from tests.support.toy import write_toy


async def choose(bay, **fields):
    return await choose_tasks(bay, Choice.parse(fields))


def toys(folder, count):
    folder.mkdir()
    return f"{folder.name}={write_toy(folder, *[{}] * count)}"


async def test_a_seed_gives_one_order_which_new_tasks_do_not_upset(tmp_path):
    async with Bay.open(toys(tmp_path / "a", 40)) as bay:
        plain, first, second = [await choose(bay, shuffle=seed) for seed in (None, 0, 1)]
        assert await choose(bay, shuffle=0, limit=5) == first[:5]
    assert sorted(first) == sorted(second) == sorted(plain)
    assert len({tuple(plain), tuple(first), tuple(second)}) == 3
    async with Bay.open(f"a={write_toy(tmp_path, *[{}] * 60)}") as bay:
        assert [ref for ref in await choose(bay, shuffle=0) if ref in plain] == first


async def test_the_split_parts_the_tasks_in_the_same_way_for_ever(tmp_path):
    async with Bay.open(toys(tmp_path / "a", 400)) as bay:
        train, test = await choose(bay, split="train"), await choose(bay, split="test")
        larger = await choose(bay, split="test", test_share=0.5)
        assert sorted(train + test) == sorted(await choose(bay))
    assert (len(test), test[:3]) == (38, ["a/t25", "a/t28", "a/t43"])
    assert set(test) < set(larger) and 170 < len(larger) < 230


async def test_a_question_keeps_its_side_when_its_file_is_reordered_and_renamed(tmp_path):
    shutil.copytree(FERRIES, tmp_path / "boats")
    (tmp_path / "boats" / "dev.json").write_text(
        json.dumps([{**row, "question_id": n} for n, row in enumerate(reversed(QUESTIONS))])
    )
    held_out = []
    for source in (SQL, tmp_path / "boats"):
        async with Bay.open(source) as bay:
            refs = await choose(bay, split="test", test_share=0.5)
            held_out.append({bay.indexed_task(ref).brief for ref in refs})
    assert held_out[0] == held_out[1] and 0 < len(held_out[0]) < len(QUESTIONS)


async def test_weights_mix_task_sets_until_one_runs_out(tmp_path):
    async with Bay.open(*(toys(tmp_path / name, 30) for name in "abc")) as bay:
        mixed = await choose(bay, weights={"a": 3, "c": 0})
        assert Counter(ref[0] for ref in mixed) == {"a": 30, "b": 10}
        assert Counter(ref[0] for ref in mixed[:8]) == {"a": 6, "b": 2}
        with pytest.raises(InputError, match="no task set 'd'"):
            await choose(bay, weights={"d": 1})
        with pytest.raises(InputError, match="b has a weight of 2, but none of its tasks"):
            await choose(bay, tasks="a/t0", weights={"b": 2})


@given(st.lists(st.tuples(st.integers(1, 30), st.floats(0.1, 9)), min_size=1, max_size=4))
def test_every_start_of_a_mix_is_in_proportion(sets):
    weights = {f"s{n}": weight for n, (_, weight) in enumerate(sets)}
    refs = [f"s{n}/{task}" for n, (size, _) in enumerate(sets) for task in range(size)]
    mixed = _interleaved(refs, weights, list(weights))
    assert 0 < len(mixed) == len(set(mixed))
    for length in range(len(mixed) + 1):
        counts = Counter(ref[:2] for ref in mixed[:length])
        for name, weight in weights.items():
            assert abs(counts[name] - length * weight / sum(weights.values())) <= len(sets) / 2 + 1e-9


async def test_earlier_results_leave_out_what_teaches_nothing(tmp_path):
    plays = {"t0": "42 42", "t1": "42 no", "t2": "no no", "t3": "", "t4": "42"}
    async with Bay.open(toys(tmp_path / "a", 5)) as bay:
        for task, answers in plays.items():
            for sample, answer in enumerate(answers.split()):
                await bay.grade(task, answer, run="probe", sample=sample)
        for task in ("t3", "t4"):
            await bay.record_failed_start(task, "the engine was down", run="probe", sample=5)
        assert await choose(bay, skip_solved="probe") == ["a/t1", "a/t2", "a/t3"]
        assert await choose(bay, skip_solved="probe", skip_unsolved=["probe"]) == ["a/t1", "a/t3"]
        with pytest.raises(InputError, match="Did you mean 'probe'"):
            await choose(bay, skip_solved="prob")
    async with Bay.open(toys(tmp_path / "b", 5)) as bay:
        with pytest.raises(InputError, match="played a, which is not served here"):
            await choose(bay, skip_unsolved="probe")


async def test_a_task_that_failed_its_check_can_be_left_out(tmp_path):
    async with Bay.open(write_toy(tmp_path, {}, {"secret": ""}, {})) as bay:
        for ref in ("toy/t0", "toy/t1"):
            await check_task(bay, ref)
        assert await choose(bay, skip_unsound=True) == ["toy/t0", "toy/t2"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shufle": 1}, "Did you mean 'shuffle'"),
        ({"shuffle": True}, "shuffle: Input should be a valid integer"),
        ({"split": "dev"}, "split: Input should be 'train' or 'test'"),
        ({"split": "test", "test_share": 10}, "test_share: Input should be less than 1"),
        ({"test_share": 0.2}, "needs a split"),
        ({"weights": {"a": -1}}, "weights.a: Input should be greater"),
    ],
)
def test_a_bad_choice_is_named(fields, message):
    with pytest.raises(InputError, match=message):
        Choice.parse(fields)


def test_run_takes_the_same_choice(server):
    server.replies = [lambda request: solver(request) if asked(request) % 2 else submit("SELECT 0")]
    flags = ("--shuffle", 3, "--split", "train", "--test-share", 0.3, "--limit", 5)
    first = lines(run(server, *flags, "--name", "first"))
    with Gym(SQL) as gym:
        chosen = gym.choose(shuffle=3, split="train", test_share=0.3, limit=5)
    assert sorted(line["task"] for line in first) == sorted(chosen) and len(chosen) == 5
    again = lines(run(server, *(f"--task={ref}" for ref in chosen), "--skip-solved", "first"))
    assert {line["task"] for line in again} == {line["task"] for line in first if line["reward"] == 0}


@pytest.mark.parametrize("protocol", ["tools", "text"])
def test_a_run_can_set_the_system_prompt(server, protocol):
    server.replies = [solver]
    play(server, "--system-prompt", "Think like an accountant.", "--protocol", protocol)
    system = server.requests[0]["messages"][0]
    assert (system["role"], system["content"].partition("\n")[0]) == ("system", "Think like an accountant.")
