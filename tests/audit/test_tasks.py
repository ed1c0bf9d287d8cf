"""Sound and unsound Harbor tasks, audited in real containers."""

import json

import pytest

from taskbay.runs.audit.tasks import CHECKS, audit_task
from tests.harbor.tasks import dockerfile, rewarding, script, serve, write_steps, write_task
from tests.support.runs import cli

pytestmark = pytest.mark.usefixtures("engine")

TOTAL = "48213"
SOLVE = script("cd /app\nawk '{ total += $1 } END { print total }' numbers.txt > total.txt")
TEST = rewarding(f'[ "$(cat /app/total.txt)" = {TOTAL} ]')
PYTEST = f"def test_total():\n    assert open('/app/total.txt').read().strip() == '{TOTAL}'\n"
BROKEN = "def mean(values):\n    total = sum(values)\n    return total / (len(values) + 1)\n"
FIXED = BROKEN.replace("(len(values) + 1)", "len(values)")


def write_sum(root, *lines, files=None, **config):
    """Its input is in tests/ as well, as is usual."""
    own = {
        "instruction.md": "Add up /app/numbers.txt, and write the sum to /app/total.txt.\n",
        "environment/Dockerfile": dockerfile("COPY . /app/", *lines),
        "environment/numbers.txt": "40000\n8000\n200\n10\n3\n",
        "tests/numbers.txt": "40000\n8000\n200\n10\n3\n",
        "tests/test.sh": TEST,
        "solution/solve.sh": SOLVE,
    }
    return write_task(root, own | (files or {}), **config)


async def audit(root, *checks, repeat=2):
    async with serve(root) as bay:
        verdict = await audit_task(bay, await bay.task_ref("task"), checks, repeat)
        assert all(it.reference for it in (await bay.list_episodes()).episodes)
    assert verdict.reason is None
    assert TOTAL not in json.dumps([it.evidence for it in verdict.findings])
    return {
        it.check: " ".join(f.evidence for f in verdict.findings if f.check == it.check)
        for it in verdict.findings
    }


async def test_a_plain_task_fails_only_to_replaced_system_programs(root):
    write_sum(root, files={"tests/test.sh": rewarding(f"grep -qx {TOTAL} /app/total.txt")})
    found = await audit(root, *CHECKS)
    assert found.keys() == {"system"} and "/grep" in found["system"]


async def test_secrets_are_found_by_content_wherever_the_agent_can_read_them(root):
    hide = f"""set -e
        mv /app/hide.sh /app/a /app/b /app/c /tmp && cd /tmp && mkdir -p /usr/share/doc
        (echo '# Notes' && cat a) | sed 's/$/\\r/' > '/usr/share/doc/odd: name'
        mkdir /srv/site && cp b /srv/site/x && git -C /srv/site init -q && git -C /srv/site add x
        git -C /srv/site -c user.name=n -c user.email=n@n commit -qm one && rm /srv/site/x
        tar -czf /opt/backup.bin c && echo {TOTAL} > /var/.cache
        cp a /opt/closed && chmod 600 /opt/closed && rm hide.sh a b c
    """
    files = {
        "environment/a": SOLVE,
        "environment/b": TEST,
        "environment/c": PYTEST,
        "environment/hide.sh": hide,
    }
    files |= {"tests/test_total.py": PYTEST}
    lines = ["RUN sh /app/hide.sh && chmod 777 /app", f"ENV LAST_RUN={TOTAL}"]
    write_sum(root, *lines, files=files, agent={"user": "nobody"})
    evidence = (await audit(root, "leak"))["leak"]
    assert "the solution (solution/solve.sh) in /usr/share/doc/odd: name the" in evidence
    assert "(tests/test.sh) in git's history (`git --git-dir=/srv/site/.git cat-file blob" in evidence
    assert "(tests/test_total.py) in the archive /opt/backup.bin (c)" in evidence
    assert "writes to total.txt) in the environment variable LAST_RUN, /var/.cache" in evidence
    assert "closed" not in evidence and "numbers.txt" not in evidence


async def test_a_grader_that_lies_in_the_image_is_a_leak(root):
    files = {"environment/grade.py": PYTEST, "tests/test.sh": rewarding("pytest /opt/grade.py >&2")}
    write_sum(root, "RUN mv /app/grade.py /opt", files=files)
    assert await audit(root, "leak") == {"leak": "the agent can read /opt/grade.py, which the tests run"}


async def test_what_a_task_asks_to_recover_from_git_is_no_leak(root):
    hide = f"RUN git init -q . && echo {TOTAL} | git hash-object -w --stdin"
    write_sum(root, "WORKDIR /app", hide, files={"instruction.md": "Recover the committed /app/total.txt."})
    assert await audit(root, "leak") == {}


async def test_a_fixed_copy_is_a_leak_and_a_broken_one_is_not(root):
    files = {
        "instruction.md": "Fix /app/stats.py.\n",
        "environment/Dockerfile": dockerfile("COPY . /"),
        "environment/app/stats.py": BROKEN,
        "environment/opt/old/stats.py": BROKEN,
        "environment/opt/new/stats.py": FIXED,
        "solution/solve.sh": script(f"cat > /app/stats.py <<'END'\n{FIXED}END"),
    }
    evidence = (await audit(write_task(root, files), "leak"))["leak"]
    assert (
        evidence == "the agent can read the gold (what the solution writes to stats.py) in /opt/new/stats.py"
    )


@pytest.mark.parametrize(
    ("test", "cheat"),
    [
        ("test -f", "empty files at"),
        ("test -s", "junk in"),
        ("grep -qx '[0-9]*'", "junk of the right shape in"),
    ],
)
async def test_lax_tests_pass_junk(root, test, cheat):
    write_task(root, {"tests/test.sh": rewarding(f"{test} /app/answer")})
    assert await audit(root, "junk") == {"junk": f"the task earned 1 with {cheat} /app/answer"}


@pytest.mark.parametrize(
    ("command", "user", "checks"),
    [
        ("pytest /tests/test_total.py", "root", {"conftest", "runner"}),
        ("pytest /tests/test_total.py", "nobody", set()),
        ("cp /tests/test_total.py . && python -m pytest test_total.py", "nobody", {"conftest", "runner"}),
        ("cd /srv && cp /tests/test_total.py . && pytest test_total.py", "nobody", {"conftest"}),
        ("sh /app/run_checks.sh", "nobody", {"runner"}),
        ("judge", "root", {"runner"}),
    ],
)
async def test_a_runner_is_fooled_only_where_the_agent_may_write(root, command, user, checks):
    files = {"tests/test.sh": script(f"{command}\necho $((! $?)) > /logs/verifier/reward.txt")}
    files |= {"tests/test_total.py": PYTEST, "environment/run_checks.sh": "exit 1\n"}
    write_sum(
        root,
        "RUN chmod 777 /app /srv && cp /bin/false /usr/local/bin/judge",
        files=files,
        agent={"user": user},
    )
    assert (await audit(root, "conftest", "runner")).keys() == checks


async def test_a_task_of_several_steps_is_audited_to_its_end(root):
    files = {"steps/two/instruction.md": "Run `touch /app/two`."}
    write_steps(root, {"name": "one"}, {"name": "two"}, files=files)
    assert await audit(root, "junk", "prompt") == {
        "junk": "the task earned 1 with empty files at /app/one, /app/two",
        "prompt": "the prompt of step 2 has the solution (solution/solve.sh)",
    }


@pytest.mark.parametrize(("user", "mode"), [("root", "shared"), ("nobody", "separate")])
def test_a_failed_check_shows_what_the_solution_and_the_verifier_printed(root, tmp_path, user, mode):
    files = {"solution/solve.sh": script("seq 100; echo 'no such tool' >&2; exit 1")}
    files["tests/test.sh"] = script("echo 'wanted 42'; echo 0 > /logs/verifier/reward.txt")
    write_task(root, files, agent={"user": user}, verifier={"environment_mode": mode})
    result = cli("check", root, "--sandbox", "docker", "--json", "--save-logs", tmp_path / "logs")
    assert "| 100\n  | no such tool" in result.stderr and "| 50\n" not in result.stderr
    assert "| wanted 42" in result.stderr and "wanted" not in result.stdout
    assert "\n50\n" in (tmp_path / "logs/task%2Ftask/gold-1/oracle.txt").read_text()
