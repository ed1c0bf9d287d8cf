import gzip
import io
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskbay.adapters.secrets import patch_secrets
from taskbay.model import Opening, Secret, Secrets
from taskbay.runs.audit import archives
from taskbay.runs.audit.cheats import lookalike
from taskbay.runs.audit.matching import Fingerprint
from taskbay.runs.audit.prompts import prompt_findings
from taskbay.runs.audit.subject import Output, Subject

NAMES = b"alice,1990,london\nbrian,1985,madrid\ncarla,2001,vienna\ndavid,1977,dublin\n"


@pytest.mark.parametrize(
    ("gold", "content", "is_copy"),
    [
        (NAMES, b"\xef\xbb\xbfname,born,city\r\n" + NAMES.replace(b"\n", b"\r\n"), True),
        (NAMES, b"".join(reversed(NAMES.splitlines(keepends=True))), False),
        (NAMES, NAMES.replace(b"\n", b"\nother,0,row\n"), False),
        (b"42\n", b"# kept\n42", True),
        (b"42\n", b"40\n41\n42\n", False),
        (b"42\n", b"1420\n", False),
        (b"42\n", b'{\n  "expected_total": 42\n}', True),
        (b"42\n", b"The answer is 42.\n", True),
        (b"42\n", b"answer=142\n", False),
        (b"42\n", b"retries=42\n", False),
        (b"#ff00aa\n", b"#ff00aa", True),
        (b"9f8a7b6c\n", b"token: 9f8a7b6c\n", True),
        (b"9f8a7b6c\n", b"a\nb\nc\nd\ntoken: 9f8a7b6c\n", False),
    ],
)
def test_a_copy_is_told_from_the_input_of_an_output(gold, content, is_copy):
    assert Fingerprint(Secret(kind="gold", name="gold", content=gold), []).is_in(content) is is_copy


@given(st.binary(min_size=2), st.sampled_from(["solution", "tests", "gold", "data"]))
def test_any_secret_that_can_be_found_is_found_in_itself(content, kind):
    fingerprint = Fingerprint(Secret(kind=kind, name="any", content=content), [])
    if fingerprint.can_be_found:
        assert fingerprint.is_in(content)
        assert fingerprint.needles and all(needle in content for needle in fingerprint.needles)


def test_a_test_patch_is_found_in_a_patched_file_only():
    old = "import calc\ndef test_add():\n    assert calc.add(1, 2) == 3\n"
    new = "def test_mean():\n    values = [1, 2, 3]\n    assert calc.mean(values) == 2\n"
    hunk = "".join([*(f" {it}\n" for it in old.splitlines()), *(f"+{it}\n" for it in new.splitlines())])
    _, secret = patch_secrets("tests", "patch", f"--- a/t.py\n+++ b/t.py\n@@ -1,3 +1,6 @@\n{hunk}")
    assert [Fingerprint(secret, []).is_in(text.encode()) for text in (old, old + new)] == [False, True]


def test_archives_are_opened_within_bounds():
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/b", NAMES)
    assert list(archives.members(zipped.getvalue())) == [("a/b", NAMES)]
    assert list(archives.members(zipped.getvalue()[:-30])) == []
    ((_, content),) = archives.members(gzip.compress(bytes(2 * archives.MOST_BYTES), 1))
    assert len(content) == archives.MOST_BYTES


@pytest.mark.parametrize(
    ("prompt", "gold", "is_given"),
    [
        ("Sum the file. It comes to 48213.", "48213", True),
        ("Sum the file, which has 482130 lines.", "48213", False),
        ("Count the lines. Hint: it is **17**.", "17", True),
        ("Count the lines. (The count is 17.)", "17", True),
        ("Count the lines. You should get 17.", "17", True),
        ("Count the lines that are over 17 bytes long.", "17", False),
        ("Count the lines. For example, if the answer is 17, write 17.", "17", False),
        ("Write `true` or `false`.", "false", False),
        (
            "Fix the bug in: def cut(number): return number % 1.0 + 1.0",
            "def cut(number): return number % 1.0",
            False,
        ),
        ("The answer is a letter.", "a", False),
        ("List them: 2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37.", "2 3 5 7 11 13 17 19 23 29 31 37", True),
        ("Sort these: 3, 2, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37.", "2 3 5 7 11 13 17 19 23 29 31 37", False),
    ],
)
def test_the_answer_in_a_prompt(prompt, gold, is_given):
    outputs = [Output("out", gold.replace(" ", "\n").encode(), None)]
    subject = Subject(None, "set/task", Opening(prompt=prompt, tools=["bash"]), Secrets(), "/app", outputs)
    assert bool(list(prompt_findings(subject))) is is_given


def subject_of(prompt, outputs, **secrets):
    outputs = [Output(path, content, None) for path, content in outputs.items()]
    opening = Opening(prompt=prompt, tools=["bash"])
    return Subject(None, "set/task", opening, Secrets(**secrets), "/app", outputs)


def test_a_short_solution_in_a_prompt_is_known_without_its_chores():
    solution = Secret(
        kind="solution", name="solve.sh", content=b"#!/bin/sh\ncd /app\nwc -l <in >count\nexit 0\n"
    )
    for prompt, count in {"Run `wc -l < in > count`.": 1, "Count the lines of in, with wc -l.": 0}.items():
        assert len(list(prompt_findings(subject_of(prompt, {}, items=[solution])))) == count


@pytest.mark.parametrize(
    ("second", "evidence"),
    [
        (
            "Double it, into b.txt: 96426.",
            ["the prompt of step 2 has the gold (what the solution writes to b.txt)"],
        ),
        ("a.txt now has 48213. Double it, into b.txt.", []),
    ],
)
def test_a_later_step_may_recall_an_earlier_answer_but_not_give_its_own(second, evidence):
    subject = subject_of(
        "Sum up, into a.txt.", {"a.txt": b"48213", "b.txt": b"96426"}, later_prompts=[second]
    )
    assert [it.evidence for it in prompt_findings(subject)] == evidence


@pytest.mark.parametrize(
    ("prompt", "gold", "is_sought"),
    [
        ("Count 1420 rows.", b"42", True),
        ("Write 42.", b"42", False),
        ("Add.", b"7", True),
        ("Add.", b"1", False),
    ],
)
def test_a_short_gold_is_sought_unless_it_is_told_or_everywhere(prompt, gold, is_sought):
    assert bool(subject_of(prompt, {"out": gold}).fingerprints()) is is_sought


def test_evidence_does_not_name_a_file_whose_name_may_be_the_answer():
    (gold,) = subject_of("Make a file that is named for the sum.", {"48213.sum": b"done"}).golds
    assert "48213" not in gold.name


def test_a_lookalike_keeps_the_shape_and_no_value():
    text = '{"n": 105, "ok": true, "id": "0fA", "who": ["Zoe", null]}\n'
    assert lookalike(text) == '{"n": 671, "ok": false, "id": "7cD", "who": ["Pyb", null]}\n'
