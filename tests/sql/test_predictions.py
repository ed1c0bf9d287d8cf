import json

import pytest

from taskbay.model import InputError
from tests.sql.support import adapter_for, dialogue, make_source, row

MARK = "\t----- bird -----\t"


def read(folder, benchmark, text, encoding="utf-8"):
    adapter = adapter_for(make_source(folder, [row(benchmark=benchmark)] * 3))
    (folder / "predictions").write_bytes(text.encode(encoding))
    predictions = adapter.predictions(folder / "predictions")
    assert [prediction.task for prediction in predictions] == list("012"[: len(predictions)])
    return [prediction.answer for prediction in predictions]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("benchmark", "text", "answers"),
    [
        ("spider", "a\tshop\r\n\r\n b \r\nc\u2028d\r\n\r\n", ["a", "b", "c\u2028d"]),
        ("bird", json.dumps({"7": f"a\nb{MARK}shop", "2": 0, "1": "c"}, indent=2), ["a\nb", "", "c"]),
        ("bird", json.dumps({"0": f"{MARK}shop", "1": "b"}), ["", "b"]),
        ("bird", '{"5": "a", "5": "b", "6": null}', ["a", "b", ""]),
        ("bird", '["a", "b", "c"]', ["a", "b", "c"]),
        ("bird", "a\tb\n\nc\tshop\n\n", ["a\tb", "", "c"]),
        ("bird", "a\n\nb\n\nc", ["a", "b", "c"]),
    ],
)
def test_each_benchmarks_file_is_paired_by_order(tmp_path, benchmark, text, answers, encoding):
    assert read(tmp_path, benchmark, text, encoding) == answers


@pytest.mark.parametrize(
    ("benchmark", "text", "message"),
    [
        ("spider", "a\n\nc\n", "2 predictions for 3 questions"),
        ("bird", "a\nb\nc\nd", "4 predictions for 3 questions"),
        ("bird", "", "0 predictions for 3 questions"),
        ("bird", '{"0": "a", "2": "c"}', "2 predictions for 3 questions"),
        ("bird", json.dumps({"0": "a", "1": f"b{MARK}zoo"}), "entry '1'.*'zoo', but question 1 is on 'shop'"),
        ("bird", '{"0": {"sql": "a"}}', "entry '0': expected the SQL as a string"),
        ("bird", '{"sql": "a"}\n{"sql": "b"}', 'needs the fields "task" and "answer"'),
        ("bird", '{"0": "a",', "not valid JSON.*line 1"),
    ],
)
def test_a_file_that_cannot_be_paired_is_refused(tmp_path, benchmark, text, message):
    with pytest.raises(InputError, match=f"predictions.*{message}"):
        read(tmp_path, benchmark, text)


def test_shuffled_keys_are_paired_by_order_with_a_warning(tmp_path, caplog):
    assert read(tmp_path, "bird", '{"2": "a", "0": "b", "1": "c"}') == ["a", "b", "c"]
    assert "out of order" in caplog.text


def read_file(folder, rows, text, name="predictions.csv"):
    adapter = adapter_for(make_source(folder, rows))
    (folder / name).write_text(text)
    return [(prediction.task, prediction.answer) for prediction in adapter.predictions(folder / name)]


def test_a_dialogues_lines_are_paired_with_its_turns(tmp_path):
    turn = ("Who?", "SELECT 1")
    rows = [dialogue(turn, turn), dialogue(), dialogue(turn)]
    assert read_file(tmp_path, rows, "a\nb\n\nc\n", "predict.txt") == [
        ("d0t0", "a"),
        ("d0t1", "b"),
        ("d2t0", "c"),
    ]


NUMBERED = [row(question_id=7), row(question_id=9)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            'NLQ,PREDICTED SQL,GOLD SQL,DATABASE\nWho?,"a,\nb",x,shop\nWho?,,x,shop\n',
            [("0", "a,\nb"), ("1", "")],
        ),
        ("question_id;sql;prediction\n9.0;x;a\n", [("q9", "a")]),
        ("question_id,SQL\n7,a\n9,b\n", [("0", "a"), ("1", "b")]),
        ("task,query\n1,a\n", [("1", "a")]),
        ("SELECT a, b\nSELECT c, d\n", [("0", "SELECT a, b"), ("1", "SELECT c, d")]),
    ],
)
def test_a_csv_file_is_read_as_a_table(tmp_path, text, expected):
    assert read_file(tmp_path, NUMBERED, text) == expected


@pytest.mark.parametrize(
    ("rows", "text", "message"),
    [
        (NUMBERED, "sql,mine\nx,a\nx,b\n", "has the columns sql, mine: name the one"),
        (NUMBERED, "pred,prediction\na,b\na,b\n", "has the columns pred, prediction"),
        (NUMBERED, "db_id,pred\nshop,a\n", "1 predictions for 2 questions"),
        (NUMBERED, "db_id,pred\nshop,a\nzoo,b\n", "row 1: this prediction is for the database 'zoo'"),
        (NUMBERED, "id,pred\n1,a\n", "`task` if it holds positions, or `question_id`"),
        ([row(), row()], "id,pred\n1,a\n2,b\n", "seems to count from 1"),
        (NUMBERED, "task,pred\n0,a\n1,SELECT a, b\n", "line 3 has more cells"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, rows, text, message):
    with pytest.raises(InputError, match=message):
        read_file(tmp_path, rows, text)
