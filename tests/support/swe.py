"""Made-up rows of every SWE family, for the project in tests/swe/images/calc, and ways to play them."""

import json

from taskbay import Bay
from tests.support import machine

MARKER = "zq_secret"
FIX = "sed -i 's/a - b/b + a/' calc/__init__.py"
GOLD = f"""\
diff --git a/calc/__init__.py b/calc/__init__.py
--- a/calc/__init__.py
+++ b/calc/__init__.py
@@ -1,2 +1,2 @@
 def add(a, b):
-    return a - b
+    return a + b  # {MARKER}
"""
BUG = GOLD.replace("-    return a - b\n+", "-").replace(f"# {MARKER}\n", f"# {MARKER}\n+    return a - b\n")
HIDDEN, KEPT = f"tests/test_calc.py::test_{MARKER}", "tests/test_calc.py::test_zero"


def adding_test(*lines):
    """A test patch whose one new test has this body."""
    added = ["", "", f"def test_{MARKER}():", *(f"    {line}" for line in lines)]
    return (
        "diff --git a/tests/test_calc.py b/tests/test_calc.py\n"
        "--- a/tests/test_calc.py\n+++ b/tests/test_calc.py\n"
        f"@@ -4,2 +4,{2 + len(added)} @@\n def test_zero():\n     assert add(1, 0) == 1\n"
    ) + "".join(f"+{line}\n" for line in added)


TEST_PATCH = adding_test("assert add(2, 3) == 5")
_PUBLIC = {"instance_id": "made__up-1", "repo": "made/calc", "problem_statement": "add() subtracts\n\nSee?"}
_PLAIN = {
    **_PUBLIC,
    "base_commit": "0" * 40,
    "patch": GOLD,
    "test_patch": TEST_PATCH,
    "hints_text": MARKER,
    "FAIL_TO_PASS": json.dumps([HIDDEN]),
    "PASS_TO_PASS": [KEPT],
}
_GO_NAMES = {"FAIL_TO_PASS": [f"test_{MARKER}"], "PASS_TO_PASS": ["test_zero"]}
_R2E_LINES = [
    ("context", "def add(a, b):"),
    ("deleted", "    return a - b"),
    ("added", GOLD.split("\n")[-2][1:]),
]
_R2E_HUNK = {
    "descriptor": {"old_range": {"start": 1, "length": 2}, "new_range": {"start": 1, "length": 2}},
    "line_group": {"all_lines": [{"type": kind, "content": text} for kind, text in _R2E_LINES]},
}
_R2E_FILES = [
    {
        "header": {"file": {"path": path}},
        "minus_file": {"path": f"a/{path}"},
        "plus_file": {"path": f"b/{path}"},
        "hunks": [_R2E_HUNK],
    }
    for path in ("calc/__init__.py", "tests/test_calc.py", "NOTES")
]
_STATUSES = {"run": "NONE", "test": "FAIL", "fix": "PASS"}
_PRO_PARSER = f"""\
import json, sys  # {MARKER}
lines = [line.split() for line in open(sys.argv[1]) if line.startswith(("PASSED", "FAILED"))]
json.dump({{"tests": [{{"name": words[1], "status": words[0]}} for words in lines]}}, open(sys.argv[3], "w"))
"""


def scripted(row, command="pytest -rA tests", before=(), **fields):
    """`row` with the columns of swebench 5. Its script runs `before` ahead of the hidden tests."""
    lines = [
        *("#!/bin/bash", "set -uxo pipefail", "cd /testbed", "git show", *before),
        *("git checkout HEAD tests/test_calc.py", "git apply -v - <<'EOF_1'", row["test_patch"], "EOF_1"),
        *(": '>>>>> Start Test Output'", command, ": '>>>>> End Test Output'"),
        "git checkout HEAD tests/test_calc.py\n",
    ]
    usual = {"image": "made/up", "log_parser": "parse_log_pytest", "eval_type": "pass_and_fail"}
    return {**row, **usual, "eval_script": "\n".join(lines), **fields}


ROWS = {
    "swe_bench": {**_PLAIN, "repo": "pallets/flask", "version": "2.0"},
    "swe_bench_multilingual": {**_PLAIN, **_GO_NAMES, "repo": "gin-gonic/gin", "version": "4003"},
    "swe_bench_multimodal": scripted(
        {**_PLAIN, "image_assets": json.dumps({"test_patch": [{"path": MARKER}]})},
        before=["grep -q . /swebench/image_assets/test_patch/expected.png || exit"],
    ),
    "swe_gym": {**_PLAIN, "repo": "Project-MONAI/MONAI", "version": "1.3"},
    "swe_bench_pro": {
        **_PUBLIC,
        "base_commit": "0" * 40,
        "patch": GOLD,
        "test_patch": TEST_PATCH,
        "requirements": json.dumps("- It adds.\n- No more."),
        "interface": "",
        "fail_to_pass": repr([HIDDEN]),
        "pass_to_pass": json.dumps([KEPT]),
        "selected_test_files_to_run": '["tests/test_calc.py", "tests"]',
        "before_repo_set_cmd": f"git checkout {MARKER} -- tests/test_calc.py",
        "dockerhub_tag": "made.up-1",
        "run_script": f"#!/bin/bash\n# {MARKER}\npython -m pytest ${{1//,/ }}\n",
        "parser_script": _PRO_PARSER,
        "instance_dockerfile": 'FROM base\nENV PYTEST_ADDOPTS="-rA -q"\nENV LANG C\n',
    },
    "swe_rebench": {
        **_PLAIN,
        "meta": {"note": MARKER},
        "install_config": {
            "install": "pip install -e .",
            "test_cmd": "pytest -rA",
            "log_parser": "parse_log_pytest",
        },
    },
    "swerebench-v2": {
        **_PLAIN,
        "FAIL_TO_PASS": [f"test_{MARKER} (0.3s)"],
        "PASS_TO_PASS": ["test_zero"],
        "image_name": "made/up",
        "language": "go",
        "pr_description": MARKER,
        "interface": MARKER,
        "install_config": json.dumps({"test_cmd": ["false", "go test -v"], "log_parser": "parse_log_gotest"}),
    },
    "r2e": {
        "commit_hash": "made__up-1",
        "repo_name": "calc",
        "problem_statement": "[ISSUE]\n**Title:** add() subtracts\n[/ISSUE]",
        "docker_image": "made/up",
        "expected_output_json": json.dumps(
            {"test_zero": "PASSED", f"\x1b[1mtest_{MARKER}\x1b[0m": "PASSED", "test_always_fails": "FAILED"}
        ),
        "parsed_commit_content": json.dumps({"file_diffs": _R2E_FILES}),
        "execution_result_content": MARKER,
        "modified_files": [MARKER],
        "prompt": MARKER,
    },
    "multiswe": {
        "instance_id": "made__up-1",
        "org": "google",
        "repo": "gson",
        "number": 1,
        "title": MARKER,
        "body": MARKER,
        "resolved_issues": {"number": [1], "title": ["add() subtracts"], "body": [None]},
        "fix_patch": GOLD,
        "test_patch": TEST_PATCH,
        "f2p_tests": {"name": [f"calc.test_{MARKER}"], **{key: [value] for key, value in _STATUSES.items()}},
        "p2p_tests": {"calc.test_zero": _STATUSES},
        "run_result": {"passed_tests": ["calc.test_zero", "calc.test_gone"], "failed_tests": []},
        "test_patch_result": {"passed_tests": ["calc.test_zero"], "failed_tests": [f"calc.test_{MARKER}"]},
    },
    "openswe": {
        **_PUBLIC,
        "patch": GOLD,
        "image_name": "made/up",
        "eval_script": f"#!/bin/bash\ncd /testbed\ngit apply - <<'EOF'\n{TEST_PATCH}EOF\n"
        'pytest tests\necho "OPENSWE_EXIT_CODE=$?"\n',
    },
    "scaleswe": {
        **_PUBLIC,
        "patch": GOLD,
        "image_url": "made/up",
        "workdir": "/workspace/calc",
        "pr_commit": MARKER,
        "pre_commands": "git checkout -qf base && git checkout -qb scaleswe\\n",
        "f2p_patch": TEST_PATCH,
        "f2p_script": f"from calc import add\ndef test_more():  # {MARKER}\n    assert add(1, 1) == 2\n",
        "FAIL_TO_PASS": [HIDDEN, "test_fail_to_pass.py::test_more"],
        "PASS_TO_PASS": [KEPT],
    },
    "swelego-real": {**_PLAIN, "image_name": "made/up", "test_cmd": "LANG=C.UTF-8 pytest -rA tests"},
    "swesmith": {
        **_PUBLIC,
        "repo": "swesmith/mewwts__addict.75284f95",
        "image_name": "made/up",
        "patch": BUG,
        "FAIL_TO_PASS": ["tests/test_calc.py::test_adds"],
        "PASS_TO_PASS": [KEPT],
    },
    "custom": {**_PLAIN, "image": "made/up", "test_cmd": "python -m pytest -rA tests"},
}


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def real_rows(name):
    return [json.loads(line) for line in machine.shared(f"swe/{name}.jsonl").read_text().split("\n") if line]


def task_shaped(row, image, name="swe_bench"):
    prompt = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": row["problem_statement"]},
    ]
    task = {"name": name, "metadata": row, "sandbox": {"image": image}, "prompt": prompt}
    return {
        "prompt": prompt,
        "data_source": "nebius/SWE-rebench",
        "extra_info": {"tools_kwargs": {"task": task}},
    }


def legacy(row, image, name="swe_bench"):
    tools = {
        "reward": {"name": name, "metadata": row},
        "env": {"deployment": {"image": image}, "post_setup_cmd": "touch /post-setup-ran"},
    }
    return {**task_shaped(row, image), "agent_name": "swe_agent", "extra_info": {"tools_kwargs": tools}}


def serving(*sources, sandbox="docker", **settings):
    return Bay.open(*sources, sandbox=sandbox, **settings)


async def work(bay, task, *commands):
    """A running episode in which each of `commands` has succeeded."""
    view = await bay.start_episode(task)
    assert view.status == "running", view.reason
    for command in commands:
        output = await bay.call(view.episode, "bash", command=f"(set -e\n{command}\n); echo status=$?")
        assert "status=0" in output, output
    return view.episode


async def play(bay, task, *commands):
    return await bay.submit(await work(bay, task, *commands))
