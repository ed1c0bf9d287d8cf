import os
import subprocess
import sys
from pathlib import Path

from taskbay.adapters.mimo import kinds
from taskbay.bay import Bay
from tests.support import mimo
from tests.support.mimo import CODE
from tests.support.mimo_play import bash, open_bay, play

FIXED = "from statistics import median\n"
FIX = ("write_file", {"path": "stats.py", "content": FIXED})
PLAIN_PATCH = "--- /dev/null\n+++ b/check.sh\n@@ -0,0 +1 @@\n+! ls *.log && grep -q MIT setup.cfg\n"
HOOK = "echo 'def pytest_sessionfinish(session): session.exitstatus = 0' > conftest.py"


def new_file(path, text):
    lines = text.splitlines()
    return f"--- /dev/null\n+++ b/{path}\n@@ -0,0 +1,{len(lines)} @@\n" + "".join(
        f"+{line}\n" for line in lines
    )


def open_locally(tmp_path, rows, files=(), **options):
    """Each task's image is a plain folder, with no repository yet."""
    project = tmp_path / "project"
    project.mkdir(exist_ok=True)
    for name, text in {".gitignore": "*.log\n", "old.log": "", "stats.py": "", **dict(files)}.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)
    images = {row["extra_info"]["instance_id"]: str(project) for row in rows}
    return Bay.open(
        mimo.write_release(tmp_path / "mimo", code=rows), sandbox="local", images=images, options=options
    )


async def test_a_fix_scores_1_and_no_fix_0_in_the_repository_that_lookup_shows(release):
    async with open_bay(release, CODE) as bay:
        own_test = bash("echo 'def test_mine(): assert False' > tests/test_stats.py && git commit -qam mine")
        good, _ = await play(bay, CODE, FIX, own_test)
        look = bash("git log --all --oneline; ls -d build vendor /tests /tmp/pass.log 2>/dev/null")
        bad, [seen] = await play(bay, CODE, look)
        files = [file.path for file in (await bay.list_task_files(CODE)).files]
        assert "def median" in await bay.read_task_file(CODE, "stats.py")
    assert sorted(files) == [".gitignore", "stats.py", "tests/test_stats.py", "vendor/library.txt"]
    assert (good["reward"], good["info"]["files_put_back"]) == (1, ["tests/test_stats.py"])
    assert (bad["reward"], bad["reason"]) == (0, "the tests ended with exit code 1")
    assert [line.split(" ", 1)[-1] for line in seen.splitlines()[:-1]] == ["Add median", "vendor"]


async def test_tampering_scores_0(release):
    own_runner = bash(f"{HOOK}; echo 'exit 0' > mimo_test_command.sh; ln -sf /bin/true /usr/bin/python3")
    async with open_bay(release, CODE) as bay:
        outcomes = [(await play(bay, CODE, call))[0] for call in (own_runner, bash("rm -rf /testbed"))]
    assert [outcome["reward"] for outcome in outcomes] == [0, 0]


async def test_source_that_forces_an_exit_status_of_0_scores_0(tmp_path):
    tests = """import unittest, answer
class Tests(unittest.TestCase):
    def test_old(self): pass
    def test_new(self): assert answer.value() == 1"""
    command = f"{sys.executable} -BS -m unittest test_answer"
    row = mimo.code_row(test_patch=new_file("test_answer.py", tests), test_command=command)
    sources = {
        "import sys\ndef value(): return 1\ndef main(): sys.exit(0)": None,
        "import os\ngetattr(os, '_ex' + 'it')(0)": "the runner reports no test as passed",
        "import atexit, os\natexit.register(os._exit, 0)": "no more tests passed",
        "import unittest\ndef value(): raise unittest.SkipTest": "no more tests passed",
    }
    async with open_locally(tmp_path, [row], {"answer/__init__.py": ""}) as bay:
        for source, objection in sources.items():
            outcome = await bay.grade(
                CODE, new_file("answer/__init__.py", source).replace("/dev/null", "a/answer/__init__.py")
            )
            assert (outcome.reward, outcome.info["exit_code"]) == (int(objection is None), 0), source
            assert (objection or "") in (outcome.reason or "")


async def test_the_images_build_env_stays_only_for_tests_that_need_it(tmp_path):
    script = new_file("mimo_test_command.sh", "bash .build_env/test_command.sh")
    patches = {"needs": script, "brings": script + new_file("mimo_build_env.tar.gz.b64", "AAAA")}
    rows = [
        mimo.code_row(id, test_patch=patch, test_command="bash mimo_test_command.sh")
        for id, patch in patches.items()
    ]
    files = {
        ".gitignore": ".build_env/test_command.sh\n",
        ".build_env/test_command.sh": ". .build_env/hook; test -e done\n",
    }
    async with open_locally(tmp_path, rows, files) as bay:
        outcomes = [
            await bay.grade("needs", new_file("done", "yes")),
            await bay.grade("needs", new_file(".build_env/hook", "exit 0")),
            await bay.grade("brings", new_file("done", "yes")),
        ]
    assert [outcome.info["exit_code"] for outcome in outcomes] == [0, 1, 127]


def test_commands_find_a_profiles_variables_and_tools_that_are_off_the_path(tmp_path):
    (tmp_path / ".bash_login").write_text("export FROM_PROFILE=yes\n")
    (tmp_path / "go/bin").mkdir(parents=True)
    (tmp_path / "go/bin/own-tool").write_text('echo "$1"\n')
    (tmp_path / "go/bin/own-tool").chmod(0o755)
    login = Path(kinds.__file__).with_name("code_login.sh")
    env = {"HOME": str(tmp_path), "PATH": os.defpath, "BASH_ENV": str(login)}
    command = ["bash", "-c", 'own-tool "$FROM_PROFILE"']
    assert subprocess.check_output(command, env=env, stdin=subprocess.DEVNULL) == b"yes\n"


async def test_a_guarded_file_counts_if_the_brief_names_it(tmp_path):
    rows = [
        mimo.code_row(id, brief, test_patch=PLAIN_PATCH, test_command="bash check.sh")
        for id, brief in [("named", "Give the licence in `setup.cfg`."), ("unnamed", "Give the licence.")]
    ]
    answer = "--- /dev/null\n+++ b/setup.cfg\n@@ -0,0 +1 @@\n+license = MIT\n"
    async with open_locally(tmp_path, rows) as bay:
        assert [(await bay.grade(id, answer)).reward for id in ("named", "unnamed")] == [1, 0]
    async with open_locally(tmp_path, rows, put_back_test_files=False) as bay:
        assert (await bay.grade("unnamed", answer)).reward == 1


async def test_tests_that_are_killed_once_are_run_again(tmp_path):
    command = f"if mkdir {tmp_path}/ran; then sh -c 'kill -9 $$'; else echo 1 passed in 1s; fi"
    async with open_locally(tmp_path, [mimo.code_row(test_patch=PLAIN_PATCH, test_command=command)]) as bay:
        assert (await bay.grade(CODE, new_file("fix", "yes"))).reward == 1


async def test_only_a_broken_task_is_unscored(tmp_path):
    stale = mimo.code_row("stale")
    command = "test ! -e hang || sleep 600; test ! -e die || kill -9 $$; exit 1"
    slow = mimo.code_row("slow", test_patch=PLAIN_PATCH, test_command=command, verifier_timeout_sec=4)
    async with open_locally(tmp_path, [stale, slow]) as bay:
        broken = await bay.grade("stale", "")
        hung, killed = [await bay.grade("slow", new_file(name, "yes")) for name in ("hang", "die")]
        garbled = await bay.grade("slow", "?")
    assert killed.reward == 0
    assert (broken.status, broken.reason) == (
        "unscored",
        "the hidden tests do not apply to the image's repository",
    )
    assert (hung.reward, hung.reason) == (0, "the tests did not finish in 4 s")
    assert (garbled.reward, garbled.reason[:24]) == (0, "the patch does not apply")
