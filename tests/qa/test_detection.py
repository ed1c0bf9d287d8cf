"""`qa` among the other formats, and which of a row's columns it believes."""

import pytest

from taskbay.adapters import registry
from taskbay.adapters.base import Source
from taskbay.adapters.qa.adapter import QaAdapter
from taskbay.adapters.qa.options import QaOptions
from taskbay.model import BadRow, InputError
from tests.qa.support import CHOICE, GSM8K, VERL, expect, write_rows
from tests.support.swe import ROWS


def scan(path, **options):
    return list(QaAdapter(Source("set", path, path.parent), QaOptions(**options)).scan())


@pytest.mark.parametrize(
    ("task", "table"),
    [
        ("one", "question,answer\nWhy?,So\n"),
        ("category/one", "question,answer\nWhy?,So\n"),
        ("one", "db_id,question,pred\nships,How many?,SELECT 1\n"),
    ],
)
def test_a_stray_table_takes_no_folder_from_its_format(tmp_path, task, table):
    harbor, swe = tmp_path / "harbor", tmp_path / "swe"
    (harbor / task).mkdir(parents=True)
    (harbor / task / "task.toml").touch()
    write_rows(swe / "rows.jsonl", ROWS["swe_bench"])
    for folder in (harbor, swe):
        (folder / "results.csv").write_text(table)
        assert registry.detect(folder).format == folder.name


def test_a_detector_that_raises_stops_no_other(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(registry.adapter_type("sql"), "detect", lambda path: {}["SECRET"])
    assert registry.detect(write_rows(tmp_path / "a.jsonl", GSM8K)) is QaAdapter
    assert "the format sql failed" in caplog.text and "SECRET" not in caplog.text


@pytest.mark.parametrize("odd", [None, "rule", 1, [], [1], {}])
def test_no_detector_raises_on_odd_values(tmp_path, odd):
    names = (*VERL, "interaction", "db_id", "repo", "image_assets", "eval_script")
    rows = [VERL | {"reward_model": None, name: odd} for name in names]
    for row in [*rows, VERL | {"reward_model": None, "extra_info": {"tools_kwargs": odd}}]:
        source = write_rows(tmp_path / "a.jsonl", row)
        claimed = [name for name, adapter in registry.adapter_types().items() if adapter.detect(source)]
        assert "qa" not in claimed


@pytest.mark.parametrize(
    "text", ["question,answer,catégorie\r\nWhy,Because,Logic\r\n", "question;answer\r\nCafé?;Oui\r\n"]
)
def test_a_table_in_a_windows_code_page_is_named_as_such(tmp_path, text):
    (tmp_path / "quiz.csv").write_bytes(text.encode("cp1252"))
    for source in (tmp_path / "quiz.csv", tmp_path):
        with pytest.raises(InputError, match="is not UTF-8: save the file as CSV UTF-8"):
            registry.detect(source)


def test_questions_of_no_split_are_counted(tmp_path):
    for name in ("test", "train", "train_socratic", "extra"):
        write_rows(tmp_path / f"{name}.jsonl", GSM8K)
    write_rows(tmp_path / "samples.jsonl", {"task": "0", "answer": "18"})
    task, left_out = scan(tmp_path)
    assert (task.locator["file"], left_out.file) == ("test.jsonl", str(tmp_path / "extra.jsonl"))
    assert len(scan(tmp_path, split="test")) == 1


def test_no_other_column_stands_in_for_a_named_one_that_is_blank(tmp_path):
    row = {"ask": "Why?", "gold": "So", "text": "Why? So", "correct": True}
    rows = [row, row | {"ask": ""}, row | {"gold": ""}, VERL]
    found = scan(write_rows(tmp_path / "a.jsonl", *rows), question="ask", answer="gold")
    assert [isinstance(entry, BadRow) for entry in found] == [False, True, True, True]


async def test_a_column_that_fields_names_wins_over_the_layout(tmp_path):
    source = write_rows(tmp_path / "a.jsonl", VERL | {"revised": 19})
    await expect(source, ["19"], ["18"], fields={"answer": "revised"})


@pytest.mark.parametrize(
    "choices",
    [{"text": ["cod", "cat", "cow"], "label": ["1", "2", "3"]}, {"1": "cod", "2": "cat", "3": "cow"}],
)
async def test_an_answer_may_be_one_of_the_rows_own_labels(tmp_path, choices):
    row = {"question": "Which is a fish?", "choices": choices, "answerKey": "1"}
    await expect(write_rows(tmp_path / "a.jsonl", row), ["A", "cod"], ["B"])


def test_choices_that_are_counted_from_one_are_refused(tmp_path):
    def with_answers(*answers):
        return write_rows(tmp_path / "a.jsonl", *(CHOICE | {"answer": answer} for answer in answers))

    with pytest.raises(InputError, match="count the choices from 1"):
        scan(with_answers(1, "4"))
    assert [bool(task.unrunnable) for task in scan(with_answers(0, 1, 4))] == [False, False, True]
    assert [bool(task.unrunnable) for task in scan(with_answers("B", 4))] == [False, True]


def test_a_verl_row_for_a_database_is_no_question(tmp_path):
    assert not QaAdapter.detect(write_rows(tmp_path / "a.jsonl", VERL | {"db_id": "ships"}))
