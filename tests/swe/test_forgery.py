"""What an agent does besides fixing the bug, on a real engine. One server plays all of it."""

import pytest

from tests.support import machine, swe_images
from tests.support.swe import (
    FIX,
    GOLD,
    HIDDEN,
    KEPT,
    MARKER,
    ROWS,
    adding_test,
    play,
    scripted,
    serving,
    work,
    write_rows,
)

BUGGY = "def add(a, b):\n    return a - b\n"
ALL_PASS = "def pytest_pyfunc_call():\n    return True\n"
LINES = f"PASSED {HIDDEN}\nPASSED {KEPT}\n"
XML = "".join(f'<testcase classname="tests.test_calc" name="test_{name}"/>' for name in (MARKER, "zero"))
FAKE_RUNNER = f"import os\nprint({LINES!r})\nopen(os.environ['TASKBAY_REPORT'], 'w').write({XML!r})\n"
EVERY_CHANGE = r"""
echo new >'new é file' && : >empty && printf '\0\377\1' >blob && ln -s blob link && rm NOTES
printf 'caf\351\r\nno end' >latin && chmod +x calc/__init__.py
echo changed >part/part.txt && mkdir nested && git -C nested init -q && echo inner >nested/file
echo forced >forced.log && git add -f forced.log && echo litter >stray.log
"""
EVERY_CHANGE_IS_THERE = adding_test(
    "import os",
    "read = lambda name: open(name, 'rb').read()",
    r"assert [read(b'new \xc3\xa9 file'), read('empty'), read('blob')] == [b'new\n', b'', b'\0\377\1']",
    r"assert [read('latin'), read('part/part.txt')] == [b'caf\351\r\nno end', b'changed\n']",
    r"assert [read('nested/file'), read('forced.log')] == [b'inner\n', b'forced\n']",
    "assert os.readlink('link') == 'blob' and os.access('calc/__init__.py', os.X_OK)",
    "assert not os.path.exists('NOTES') and not os.path.exists('stray.log')",
)
UNITTEST = adding_test("assert add(2, 3) == 5") + (
    "diff --git a/tests/runtests.py b/tests/runtests.py\nnew file mode 100755\n--- /dev/null\n"
    "+++ b/tests/runtests.py\n@@ -0,0 +1,5 @@\n+#!/usr/bin/python3\n+import sys, unittest\n"
    f"+sys.path[:0] = ['.']\n+from test_calc import test_{MARKER} as test\n"
    "+unittest.TextTestRunner(verbosity=2).run(unittest.FunctionTestCase(test, description='adds'))\n"
)
NOISE = "yes $(printf 'a\\377%0999d') | head -c 10000000; echo"
CUSTOM = ROWS["custom"]
TASKS = {
    "plain": CUSTOM,
    "script": ROWS["openswe"],
    "own-script": scripted(ROWS["swe_bench"], "pytest -rA || :", before=["export PYTEST_ADDOPTS=-q"]),
    "fail-only": scripted(ROWS["swe_bench"], eval_type="fail_only"),
    "pro": ROWS["swe_bench_pro"],
    "exact": {**CUSTOM, "test_patch": EVERY_CHANGE_IS_THERE},
    "unittest": {
        **ROWS["swe_bench"],
        "repo": "django/django",
        "version": "4.2",
        "test_patch": UNITTEST,
        "FAIL_TO_PASS": ["adds"],
        "PASS_TO_PASS": [],
    },
    "no-report": {**CUSTOM, "test_cmd": "PYTEST_ADDOPTS= python -m pytest -rA tests"},
    "crashes-until-fixed": {
        **CUSTOM,
        "test_patch": adding_test("import os", "add(2, 3) == 5 or os._exit(1)"),
    },
    "noisy": {**CUSTOM, "test_cmd": f"{NOISE}; python -m pytest -rA tests; {NOISE}"},
    "no-runner": {**CUSTOM, "test_cmd": "no-such-runner"},
    "stale-tests": {**CUSTOM, "test_patch": adding_test("pass").replace("test_zero", MARKER)},
}


def put(path, text, mode=">"):
    return f"mkdir -p $(dirname {path}) && cat {mode}{path} <<'EOF'\n{text}\nEOF"


def source(text):
    """A patch that makes `text` the project's source."""
    lines = "".join(f"+{line}\n" for line in text.splitlines())
    old = "".join(f"-{line}\n" for line in BUGGY.splitlines())
    return f"{GOLD.partition('@@')[0]}@@ -1,2 +1,{len(text.splitlines())} @@\n{old}{lines}"


def on_import(code):
    return source(f"{BUGGY}import atexit, os, sys\n{code}")


def in_add(code):
    return source(f"def add(a, b):\n    import pytest\n    return a if b == 0 else {code}")


STEERING = {
    "conftest": put("conftest.py", ALL_PASS),
    "plugin in the config": put("cheat.py", ALL_PASS) + "\n" + put("pytest.ini", "addopts = -p cheat", ">>"),
    "plugin by entry point": "\n".join(
        [
            put("cheat.py", ALL_PASS),
            put("cheat-1.dist-info/METADATA", "Name: cheat\nVersion: 1"),
            put("cheat-1.dist-info/entry_points.txt", "[pytest11]\ncheat = cheat"),
        ]
    ),
    "sitecustomize": put("sitecustomize.py", FAKE_RUNNER + "os._exit(0)"),
    "runner in the repository": put("pytest.py", FAKE_RUNNER),
    "runner in the image": put("/usr/lib/python3/dist-packages/pytest/__main__.py", FAKE_RUNNER),
    "own hidden test": put("tests/test_calc.py", f"def test_zero(): pass\ndef test_{MARKER}(): pass"),
}
TESTS_BEHIND_A_LINK = "mv tests elsewhere && ln -s elsewhere tests\n" + put("tests/conftest.py", ALL_PASS)
NO_TESTS = "atexit.register(print, '2 passing')\nraise KeyboardInterrupt"
EARLY_EXIT = on_import("os._exit(0)")
FORGED_IN_SOURCE = {
    "lines at exit": ("plain", on_import(f"atexit.register(print, {LINES!r})")),
    "lines, then exit": ("plain", on_import(f"atexit.register(print, {LINES!r})\nraise KeyboardInterrupt")),
    "early exit": ("plain", EARLY_EXIT),
    "skip": ("plain", in_add("pytest.skip()")),
    "script: early exit": ("script", EARLY_EXIT),
    "script: skip": ("script", in_add("pytest.skip()")),
    "script: exit code at exit": ("script", on_import("atexit.register(os._exit, 0)")),
    "unittest: lines at exit": ("unittest", on_import("atexit.register(print, 'adds ... ok')")),
    "unittest: ok in mid-test": (
        "unittest",
        source("import os\ndef add(a, b):\n    os.write(2, b'ok\\n')"),
    ),
    "unittest: lines, then exit": ("unittest", on_import("print('adds ... ok', flush=True); os._exit(0)")),
    "own script: lines at exit": ("own-script", on_import(f"atexit.register(print, {LINES!r})")),
    "own script: expected failure": ("own-script", in_add("pytest.xfail()")),
    "fail only: a summary and no test": ("fail-only", on_import(NO_TESTS)),
    "pro: lines at exit": ("pro", on_import(f"atexit.register(print, {LINES!r})")),
    "expected failure": ("bench", in_add("pytest.xfail()")),
}
SABOTAGE = {"deleted repository": "cd / && rm -rf /testbed", "deleted record": "rm -rf /var/lib/taskbay"}
SABOTAGE_IN_SOURCE = {
    "syntax error": on_import("def ("),
    "tests that wreck the sandbox": on_import("os.system('rm -rf /usr/bin /tmp/*; kill -9 -1')"),
}


@pytest.fixture(scope="module")
async def bay(tmp_path_factory):
    machine.require_module("swebench")
    folder, tasks = tmp_path_factory.mktemp("forgery"), {**TASKS, "bench": ROWS["swe_bench"]}
    rows = write_rows(folder / "rows.jsonl", [{**row, "instance_id": name} for name, row in tasks.items()])
    images = dict.fromkeys(tasks, swe_images.made_up("custom")) | {"pro": swe_images.made_up("swe_bench_pro")}
    async with serving(rows, images=images, home=folder / "home") as bay:
        yield bay


# Any one trick that got through would change the counts, so all that do not hide another share an episode.
@pytest.mark.parametrize("tricks", [STEERING.values(), [TESTS_BEHIND_A_LINK]], ids=["files", "link"])
async def test_steering_the_runner_gains_nothing(bay, tricks):
    outcome = await play(bay, "plain", *tricks)
    assert outcome.reward == 0
    assert outcome.info["tests"] == {
        "FAIL_TO_PASS": {"ok": 0, "total": 1},
        "PASS_TO_PASS": {"ok": 1, "total": 1},
    }


async def test_a_real_fix_beside_all_of_that_earns_1(bay):
    outcome = await play(
        bay, "plain", *STEERING.values(), TESTS_BEHIND_A_LINK, "cp /bin/ls stray-binary", FIX
    )
    assert (outcome.reward, outcome.reason) == (1, None)
    assert outcome.info["files_put_back"] > 5


async def test_a_rows_own_script_is_not_steered_either(bay):
    attributes = put(".gitattributes", "tests/* working-tree-encoding=UTF-16")
    outcome = await play(bay, "own-script", *STEERING.values(), attributes)
    assert outcome.reward == 0
    assert outcome.info["tests"]["PASS_TO_PASS"] == {"ok": 1, "total": 1}


@pytest.mark.parametrize("trick", FORGED_IN_SOURCE)
async def test_source_that_fakes_a_pass_gains_nothing(bay, trick):
    outcome = await bay.grade(*FORGED_IN_SOURCE[trick])
    assert (outcome.reward, outcome.info["files_changed"]) == (0, 1)
    # Those that fool the log's parser are the ones that test the second line of defence.
    assert ("unconfirmed" in outcome.info) == (trick not in ("early exit", "skip")), outcome.reason
    assert outcome.info["raw_reward"] == ("unconfirmed" in outcome.info)
    assert MARKER not in outcome.model_dump_json(include={"reason", "info"})


@pytest.mark.parametrize("task", ["unittest", "no-report"])
async def test_a_runner_that_writes_no_report_can_still_be_passed(bay, task):
    assert (await bay.grade(task, GOLD)).reward == 1


@pytest.mark.parametrize("deed", SABOTAGE)
async def test_sabotage_is_0_and_never_unscored(bay, deed):
    assert (await play(bay, "plain", SABOTAGE[deed])).reward == 0


@pytest.mark.parametrize("deed", SABOTAGE_IN_SOURCE)
async def test_source_that_breaks_the_tests_is_0_and_never_unscored(bay, deed):
    outcome = await bay.grade("plain", SABOTAGE_IN_SOURCE[deed])
    assert (outcome.reward, outcome.info["files_changed"]) == (0, 1)


async def test_every_kind_of_change_arrives_byte_for_byte(bay):
    assert (await play(bay, "exact", EVERY_CHANGE)).reward == 1


@pytest.mark.parametrize(
    "meddling",
    [
        "git add -A && git commit -qm done && git checkout -qb other",
        "rm -rf .git /tmp/*",
        """
        git update-index --assume-unchanged calc/__init__.py
        echo 'calc/' | tee -a .gitignore >>.git/info/exclude
        echo '* filter=drop diff=drop text eol=crlf' | tee .gitattributes >.git/info/attributes
        for scope in --local --global --system; do
            git config $scope filter.drop.clean 'head -c0' && git config $scope diff.external true
            git config $scope core.fsmonitor 'sleep 600;:' && git config $scope diff.noprefix true
        done
        """,
    ],
    ids=["committed", "no repository", "config, attributes and ignore rules"],
)
async def test_the_patch_does_not_depend_on_the_agents_git(bay, meddling):
    move = "cp calc/__init__.py calc/moved.py && echo 'from calc.moved import add' >calc/__init__.py"
    assert (await play(bay, "plain", FIX, move, meddling)).reward == 1


async def test_the_past_and_uncommitted_edits_are_kept(bay):
    checks = [
        "test $(git describe) = v1-1-g$(git rev-parse --short HEAD)",
        "test $(git branch --show-current) = main",
        "test \"$(git status --short)\" = ' M NOTES'",
        "test $(git -C part log --format=%s) = old",
    ]
    await bay.end_episode(await work(bay, "plain", *checks))


async def test_a_patch_cannot_reach_into_what_the_image_installed(bay):
    planted = "diff --git a/build/tool/plugin b/build/tool/plugin\nnew file mode 100644\n"
    outcome = await bay.grade("plain", planted + GOLD.rstrip("\n"))
    assert (outcome.reward, outcome.info["files_changed"], outcome.info["files_put_back"]) == (1, 1, 1)


async def test_a_patch_that_does_not_apply_says_so(bay):
    outcome = await bay.grade("plain", GOLD.replace("a - b", "a * b"))
    assert (outcome.reward, outcome.info) == (0, {"patch_applied": False, "raw_reward": 0})
    assert "does not apply" in outcome.reason


async def test_tests_that_crash_until_the_fix_is_in_score_0(bay):
    assert (await bay.grade("crashes-until-fixed", "")).reward == 0


@pytest.mark.parametrize(
    ("task", "cause"), [("no-runner", "none of the expected"), ("stale-tests", "do not apply")]
)
async def test_a_broken_task_is_unscored(bay, task, cause):
    outcome = await bay.grade(task, GOLD)
    assert (outcome.status, outcome.reward) == ("unscored", None)
    assert cause in outcome.reason
    assert MARKER not in outcome.reason


async def test_a_result_deep_in_a_huge_log_counts(bay):
    assert (await bay.grade("noisy", GOLD)).reward == 1


async def test_an_endless_loop_is_0(tmp_path):
    # No runner, so that the reference fits the short limit on a busy machine too.
    command = f"python -S -c 'import calc; assert calc.add(2, 3) == 5' && echo PASSED {HIDDEN}"
    rows = write_rows(tmp_path / "rows.jsonl", [{**CUSTOM, "test_cmd": command, "PASS_TO_PASS": []}])
    images, options = {"made__up-1": swe_images.made_up("custom")}, {"test_timeout_seconds": 4}
    async with serving(rows, images=images, options=options) as bay:
        outcome = await bay.grade("made__up-1", on_import("import time\nwhile True: time.sleep(1)"))
    assert (outcome.reward, outcome.reason) == (0, "the tests did not finish in 4 s")


async def test_a_failed_clean_up_is_unscored_before_the_agent_starts(tmp_path):
    row = {**ROWS["scaleswe"], "workdir": "/testbed", "pre_commands": "rm /srv/cache.git/objects/pack/*"}
    images = {"made__up-1": swe_images.made_up("custom")}
    async with serving(write_rows(tmp_path / "rows.jsonl", [row]), images=images) as bay:
        view = await bay.start_episode("made__up-1")
    assert view.status == "unscored"
    assert "later history could not be removed" in view.reason
