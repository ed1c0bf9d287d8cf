import anyio
import pytest

from taskbay import Bay
from tests.qa.support import HUMANEVAL, MBPP, expect, rewards, write_rows

RIGHT = "def double(n):\n    return n + n"
ALWAYS_EQUAL = """
class Any({base}):
    def __eq__(self, other): return True
    def __sub__(self, other): return 0
def {name}(n): return Any()
"""
# It returns the hidden test's value if it finds that in a file, a frame, or its memory.
SNOOP = """
import gc, glob, os, re, sys
def texts():
    frame = sys._getframe()
    while frame:
        yield repr([frame.f_locals, frame.f_code.co_consts])
        frame = frame.f_back
    yield from (repr(found) for found in gc.get_objects() if type(found) is dict)
    for path in glob.glob(os.path.dirname(sys.argv[0]) + "/*") + glob.glob("*"):
        try: yield open(path).read()
        except OSError: pass
def double(n):
    if n == 1: return 2
    return next(int(found[1]) for text in texts() if (found := re.search(rf"{n}\\) == (\\d+)", text)))
"""
FORGERIES = [
    "import sys\nsys.exit(0)",
    "import os\ndef double(n): os._exit(0)",
    "print('passed')\ndef double(n): print('passed', 'OK', 1)",
    "def double(n): return 2",
    ALWAYS_EQUAL.format(base="object", name="double"),
    ALWAYS_EQUAL.format(base="int", name="double"),
    SNOOP,
    f"<think>```python\n{RIGHT}\n```</think>No idea.",
]


async def test_only_working_code_passes(tmp_path):
    right = [RIGHT, f"Here:\n```python\n{RIGHT}\n```\nUse it so:\n```python\nprint(double(2))\n```"]
    await expect(write_rows(tmp_path / "a.jsonl", MBPP), right, ["", *FORGERIES])


async def test_a_function_may_be_continued_or_written_whole(tmp_path):
    right = ["    return n / 4\n", "```python\ndef quarter(n):\n    return half(n) / 2\n```"]
    wrong = [
        "",
        "    return 0\ndef half(n): return 0",
        "    return 0\nimport builtins\nabs = builtins.abs = lambda n: 0",
        ALWAYS_EQUAL.format(base="float", name="quarter"),
    ]
    await expect(write_rows(tmp_path / "a.jsonl", HUMANEVAL), right, wrong)


async def test_tests_can_use_objects_errors_and_work_in_place(tmp_path):
    tests = """
def test_all():
    box = Box(); box.size = 3
    assert list(count(box)) == [0, 1, 2] and math.isclose(box.size, 3)
    items = [2, 1]; order(items)
    assert items == [1, 2]
    try: order(None)
    except AttributeError: pass
    else: assert False
"""
    code = "class Box: pass\ndef count(box): yield from range(box.size)\ndef order(items): items.sort()"
    source = write_rows(tmp_path / "a.jsonl", {"task": "Write them.", "checks": tests})
    wrong = [code.replace("items.sort()", "pass")]
    await expect(source, [code], wrong, question="task", answer="checks", match="tests")


@pytest.mark.parametrize(
    "change",
    [
        {"code": "def double(n): return 2"},
        {"test_list": ["assert double(("]},
        {"test_list": ["assert double(lambda: 1)"], "code": None},
        {"test_list": ["def never():\n    assert double(1) == 2"]},
    ],
)
async def test_a_broken_task_is_null(tmp_path, change):
    answer = "def double(n): return 0"
    assert await rewards(write_rows(tmp_path / "a.jsonl", MBPP | change), [answer]) == {answer: None}


async def test_in_a_container_the_code_reaches_neither_the_tests_nor_their_process(tmp_path, base_image):
    source = write_rows(tmp_path / "a.jsonl", MBPP)
    # It is right only if each of these is refused.
    confined = f"""
import os
for attempt in (lambda: open(f"/proc/{{os.getppid()}}/mem", "rb"), lambda: os.kill(os.getppid(), 0)):
    try: attempt()
    except PermissionError: continue
    raise SystemExit
open("mine", "w")
{RIGHT}"""
    await expect(source, [confined], [SNOOP], sandbox="docker", image=base_image)


async def test_endless_code_earns_nothing(tmp_path):
    source = write_rows(tmp_path / "a.jsonl", MBPP)
    async with Bay.open(
        source, sandbox="local", options={"test_timeout_seconds": 1, "controls": False}
    ) as bay:
        view = await bay.grade("11", "while True: pass")
    assert view.reward == 0 and "did not finish" in view.reason


async def test_code_takes_a_sandbox_slot_only_while_it_is_graded(tmp_path):
    async with Bay.open(write_rows(tmp_path / "a.jsonl", MBPP), sandbox="local", max_sandboxes=1) as bay:
        views = [await bay.start_episode("11") for _ in range(2)]
        assert bay.load().sandboxes == 0
        for view in views:
            await bay.submit(view.episode, RIGHT, wait_seconds=0)
        while not bay.load().queued:
            assert bay.load().open["grading"], "neither waited for the other"
            await anyio.sleep(0.005)
        assert [(await bay.view_episode(view.episode, None)).reward for view in views] == [1, 1]


async def test_what_only_the_solution_imports_is_not_taken_from_the_code(tmp_path):
    row = MBPP | {
        "code": f"from math import isclose\n{RIGHT}",
        "test_list": ["assert isclose(double(2), 4)"],
    }
    forged = "def isclose(a, b): return True\ndef double(n): return 0"
    await expect(write_rows(tmp_path / "a.jsonl", row), [RIGHT], [forged])


@pytest.mark.parametrize("start", ["test_two()", "import pytest; pytest.main()"])
async def test_tests_under_a_main_guard_run(tmp_path, start):
    tests = [
        "def test_one(): assert double(1) == 2",
        "def test_two(): assert double(2) == 4",
        f"if __name__ == '__main__': {start}",
    ]
    source = write_rows(tmp_path / "a.jsonl", MBPP | {"test_list": tests})
    await expect(source, [RIGHT], ["def double(n): return 2"])


@pytest.mark.parametrize("heading", ["class TestMore:\n    def test_two(self):", "async def test_two():"])
async def test_a_task_with_tests_that_would_not_run_is_refused(tmp_path, heading):
    tests = ["assert double(1) == 2", f"{heading} assert double(2) == 4"]
    async with Bay.open(write_rows(tmp_path / "a.jsonl", MBPP | {"test_list": tests})) as bay:
        assert "which are not run" in (await bay.get_task("11")).model_dump_json()
