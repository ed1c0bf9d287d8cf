import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskbay import Bay
from taskbay.adapters.qa import maths, replies, rules
from tests.qa.support import CHOICE, GSM8K, MATH, expect, rewards, write_rows
from tests.support import machine


async def test_number_takes_the_one_number_that_a_reply_ends_with(tmp_path):
    right = [
        "18",
        "$18.00",
        "9 * 2 = 18",
        "Each of 9 is worth 2.\nThey are worth **$18**.",
        "9 eggs\n#### 18",
        "#### Step 1\n9 eggs, so the answer is 18. I used 2 steps.",
        r"First \boxed{17}, which was a slip. So \boxed{\$18}",
        r"\boxed{\frac{36}{2} \text{ dollars}}",
        "<think>#### 17</think><answer>18</answer>",
        r"\boxed{18}. The final answer is even, because each egg is worth an even sum.",
        "**Final answer:**\n\n18",
    ]
    wrong = [
        "",
        "-18",
        "180",
        "18.000001",
        "1,018",
        "16 17 18",
        "16\n17\n18",
        "18 or 19",
        "x = 17 or x = 18",
        "#### 18, 19",
        "#### 18\n#### 17",
        r"\boxed{17} or \boxed{18}",
        r"\boxed{18} was a slip. Final answer: 17",
        r"\boxed{18^2}",
        r"\boxed{\sqrt{18}}",
        "18 million",
        "1/0",
        "1e999999999",
        r"<think>\boxed{18}</think>I do not know.",
        r"<think>\boxed{18}",
        r"\boxed{18}</think>17",
    ]
    await expect(write_rows(tmp_path / "a.jsonl", GSM8K), right, wrong)


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("1,000,000,001", ["1000000001", r"\boxed{1{,}000{,}000{,}001}"], ["1000000000"]),
        (0, ["0", "0.0"], ["", "0.0000001"]),
        ("2/3", ["0.666667", r"\frac23"], ["0.67", "2"]),
        (-0.5, ["−1/2", r"\boxed{-\frac{1}{2}}", "-$0.50"], ["0.5"]),
        (
            "St. Louis",
            ["st.  louis.", "Not Paris.\nAnswer: **St. Louis**"],
            ["Paris or St. Louis", "Louis", ""],
        ),
        (["NYC", "New York"], ["nyc", r"\boxed{\text{New York}}"], ["York"]),
    ],
)
async def test_a_plain_reference_chooses_its_rule(tmp_path, reference, right, wrong):
    await expect(write_rows(tmp_path / "a.jsonl", {"question": "?", "answer": reference}), right, wrong)


@pytest.mark.parametrize(
    "row",
    [
        CHOICE,
        CHOICE | {"answer": "a cod"},
        {"question": "?", "options": ["A)a cat", "B)a cod", "C)a cow", "D)a crow"], "correct": "B"},
        {"question": "?", "a": "a cat", "b": "a cod", "c": "a cow", "d": "a crow", "answer": "b"},
    ],
)
async def test_choice_takes_one_choice(tmp_path, row):
    right = ["B", "(b)", "A cod", "B. a cod", "I think B.", "A cod swims, so B", "Not A.\nAnswer: B"]
    wrong = ["", "A", "ABCD", "A B C D", "Answer: B or C", "A. a cat\nB. a cod", r"\boxed{A}, \boxed{B}"]
    await expect(write_rows(tmp_path / "a.jsonl", row), right, [*wrong, "<think>Answer: B</think>C"])


async def test_math_compares_values_and_survives_what_a_model_writes(tmp_path):
    machine.require_module("math_verify")
    planted = tmp_path / "planted"
    right = [r"\boxed{0.5}", "1/2", r"So it is $\dfrac{2}{4}$.", r"The answer is \(2^{-1}\). Done."]
    wrong = [
        "",
        r"\boxed{2}",
        r"\boxed{1, \frac12}",
        r"\boxed{1} or \boxed{\frac12}",
        r"It is $1$ or $\frac12$",
        "It may be 1 or 0.5",
        r"<think>\boxed{0.5}</think>1",
        rf"\boxed{{__import__('os').mkdir('{planted}')}}",
        r"\boxed{9^{9^{9^{9^{9}}}}}",
        r"\boxed{(10^{10})!}",
    ]
    source = write_rows(tmp_path / "a.jsonl", MATH)
    await expect(source, right, wrong, math_timeout_seconds=1)
    assert not planted.exists()


async def test_math_without_its_extra_is_listed_and_null(tmp_path, monkeypatch):
    monkeypatch.setattr("taskbay.extras.find_spec", lambda module: None)
    async with Bay.open(write_rows(tmp_path / "a.jsonl", MATH)) as bay:
        assert not (await bay.get_task("0")).runnable
        view = await bay.grade("0", "1/2")
        assert view.reward is None and ".[math]" in view.reason


@pytest.mark.parametrize(
    ("match", "reference"), [("number", "many"), ("choice", "Z9"), ("math", r"\boxed{}")]
)
async def test_a_reference_that_fails_its_own_rule_is_null(tmp_path, match, reference):
    source = write_rows(tmp_path / "a.jsonl", {"question": "?", "answer": reference})
    assert await rewards(source, [reference, "1"], match=match) == {reference: None, "1": None}


def read_every_way(reply):
    text = replies.without_drafts(reply)
    rules.given_number(text), rules.given_letter(text, ["x", "y"]), maths.given_expression(text)
    replies.code(text, ["f"])
    return rules.is_exact(text, ["never said"])


PIECES = [
    "\\boxed{",
    "}",
    "{",
    "####",
    "answer is",
    "\n",
    " ",
    "1",
    ",",
    "/",
    "0",
    "$",
    "```",
    "\\(",
    "A",
    "*",
]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_reply_can_be_read(reply):
    assert not read_every_way(reply)


@pytest.mark.parametrize("piece", [*PIECES, "\\boxed{1}", "answer:\n", "#### 1", "\\text{"])
def test_a_reply_that_loops_is_read_quickly(piece):
    started = time.thread_time()
    read_every_way("#### " + piece * (100_000 // len(piece)) + " x\ny")
    assert time.thread_time() - started < 3
