import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from taskbay import Bay
from taskbay.adapters.qa.adapter import QaAdapter
from taskbay.model import InputError
from taskbay.training import Gym, compute_score
from tests.qa.support import GSM8K, HUMANEVAL, MATH, MBPP, VERL, write_rows
from tests.support import machine, runs
from tests.support.judge import fake_judge


async def test_published_layouts_need_no_options(tmp_path):
    (tmp_path / "HumanEval.jsonl.gz").write_bytes(gzip.compress(json.dumps(HUMANEVAL).encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([VERL]), tmp_path / "verl.parquet")
    for name in ("train/algebra/1", "test/algebra/10", "test/algebra/2"):
        write_rows(tmp_path / "MATH" / f"{name}.json").write_text(json.dumps(MATH, indent=4))
    write_rows(tmp_path / "gsm8k.jsonl", GSM8K)
    write_rows(tmp_path / "mbpp.jsonl", MBPP)
    async with Bay.open(*sorted(tmp_path.iterdir()), sandbox="local") as bay:
        assert {card.ref: card.facets["match"][0] for card in await bay.all_tasks()} == {
            "HumanEval/HumanEval-0": "tests",
            "MATH/test-algebra-2": "math",
            "MATH/test-algebra-10": "math",
            "gsm8k/0": "number",
            "mbpp/11": "tests",
            "verl/0": "number",
        }
        verl = await bay.start_episode("verl/0")
        assert (verl.system_prompt, verl.prompt) == ("Be brief.", "9 * 2? Use ####.")
        assert "assert double(1) == 2" in (await bay.start_episode("mbpp/11")).prompt
    async with Bay.open(tmp_path / "MATH", options={"split": "train"}) as bay:
        assert [card.ref for card in await bay.all_tasks()] == ["MATH/train-algebra-1"]


def test_it_leaves_other_formats_alone(tmp_path):
    agents = VERL | {"extra_info": {"tools_kwargs": {"reward": {"name": "swe_bench"}}}}
    for source in (
        write_rows(tmp_path / "sql.jsonl", {"db_id": "shop", "question": "?", "answer": "SELECT 1"}),
        write_rows(tmp_path / "agents.jsonl", agents),
        machine.ROOT / "examples/adapter/riddles.jsonl",
        runs.FERRIES,
        runs.FERRIES.parent / "code",
    ):
        assert not QaAdapter.detect(source), source


async def test_a_bad_row_is_named_and_the_others_are_served(tmp_path):
    rows = [
        GSM8K,
        {"question": "?", "answer": ""},
        {"question": {"SECRET": 1}, "answer": "x"},
        {"question": "?", "answer": "3,5"},
        {"question": "?", "choices": ["1", "2", "3"], "answer": "2"},
        VERL | {"prompt": VERL["prompt"] * 2},
    ]
    async with Bay.open(write_rows(tmp_path / "a.jsonl", *rows)) as bay:
        (source,) = bay.sources.values()
    assert source.task_count == 1
    named = [(failure.position, failure.cause.partition(":")[0]) for failure in source.failures]
    assert named == [(1, "answer"), (2, "question"), (3, "answer"), (4, "answer"), (5, "prompt")]


async def test_verl_rows_that_need_another_grader_are_not_runnable(tmp_path):
    row = VERL | {"data_source": "taco", "ability": "code"}
    async with Bay.open(write_rows(tmp_path / "a.jsonl", row)) as bay:
        assert (await bay.grade("0", "18")).reward is None


async def test_the_options_name_the_columns(tmp_path):
    source = write_rows(tmp_path / "a.jsonl", {"ask": "Capital?", "type": "Oslo", "answer": "decoy"})
    async with Bay.open(source, options={"question": "ask", "answer": "type"}) as bay:
        assert "Oslo" not in (await bay.get_task("0")).model_dump_json()
        assert [(await bay.grade("0", answer)).reward for answer in ("Oslo", "decoy")] == [1, 0]
    for options, message in [
        ({"question": "ask", "answer": "gold"}, "no column 'gold' for answer. It has: ask, type, answer"),
        ({"question": "answer"}, "has the name of a secret"),
    ]:
        with pytest.raises(InputError, match=message):
            async with Bay.open(source, options=options):
                pass


@pytest.mark.parametrize("protocol", ["tools", "text"])
def test_a_model_plays_it(tmp_path, protocol):
    source = write_rows(tmp_path / "a.jsonl", MBPP)
    with fake_judge("<think>Easy.</think>```python\ndef double(n): return n * 2\n```") as server:
        assert runs.play(server, "--protocol", protocol, "--sandbox", "local", source=source)["reward"] == 1


def test_trainers_score_it(tmp_path):
    source = write_rows(tmp_path / "a.jsonl", GSM8K)
    scores = [compute_score("qa", reply, "a/0", source=source)["score"] for reply in ("#### 18", "17 18")]
    assert scores == [1, 0]
    env = Gym(source).env()
    env.reset("a/0")
    assert env.step(r"\boxed{18}")[1] == 1
