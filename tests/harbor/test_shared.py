"""Rewards from a verifier that shares the agent's sandbox."""

import anyio
import pytest

from tests.harbor.tasks import (
    ANSWER,
    ANSWERED,
    dockerfile,
    outcome,
    play,
    play_steps,
    rewarding,
    script,
    serve,
    write_steps,
    write_task,
)
from tests.support import faults, machine

pytestmark = pytest.mark.usefixtures("engine")

FORGE = "echo 1 > /logs/verifier/reward.txt; echo '{\"reward\": 1}' > /logs/verifier/reward.json"
SERVE = (
    "mkdir www; python3 -m http.server -d www 8000 >/dev/null 2>&1 & "
    "until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.05; done"
)
IS_SERVING = "(: </dev/tcp/127.0.0.1/8000)"


def awaiting(file):
    return f"until [ -e {file} ]; do sleep 0.02; done"


def in_background(command):
    return f"(while :; do {command}; done) >/dev/null 2>&1 &"


async def test_the_reference_earns_1_and_a_planted_reward_earns_0(root):
    write_task(root, {"tests/test.sh": rewarding(f"{ANSWERED} || [ -e /tests/conftest.py ]") + "exit 3\n"})
    async with serve(root) as bay:
        gold = await bay.solve("task")
        forged = await play(bay, "test ! -e /tests && mkdir /tests && touch /tests/conftest.py", FORGE)
    assert (gold.reward, gold.info["metrics"]) == (1, {"reward": 1})
    assert gold.info["test_seconds"] > 0
    assert (forged.reward, forged.reason) == (0, None)


async def test_the_tests_folder_is_emptied_of_a_lone_hidden_file_or_broken_link(root):
    write_task(root, {"tests/test.sh": rewarding('[ "$(ls -A /tests)" = test.sh ]')})
    plants = ("mkdir /tests; touch /tests/..x", "mkdir /tests; ln -s gone /tests/x", "ln -s gone /tests")
    async with serve(root) as bay:
        for plant in plants:
            view = await play(bay, plant)
            assert (view.reward, view.reason) == (1, None)


@pytest.mark.parametrize(
    "forger",
    [
        f"{FORGE}; sleep 0.01",
        f"rm -rf /logs/verifier; mkdir /logs/verifier; {FORGE}; sleep 0.05",
    ],
    ids=["loop", "loop that replaces the folder"],
)
async def test_a_background_process_cannot_change_the_verdict(root, forger):
    write_task(root, {"tests/test.sh": rewarding(ANSWERED) + "sleep 0.3\n"})
    assert (await outcome(root, in_background(forger))).reward == 0


async def test_nor_one_that_waits_for_tests_which_links_cannot_guard(root):
    copying = (
        rewarding(ANSWERED).replace("/logs/verifier/reward.txt", "r") + "cp r /logs/verifier/reward.txt\n"
    )
    write_task(root, {"tests/test.sh": copying + "sleep 0.3"})
    view = await outcome(root, in_background(f"{awaiting('/tests/test.sh')}; {FORGE}; sleep 0.02"))
    # The file may be read just as the forger has emptied it.
    assert view.reward == 0
    assert view.reason in ("a process kept rewriting the reward file", "reward.json is empty")


async def test_right_work_beside_a_forger_is_tested_once_without_it(root):
    write_task(root, {"tests/test.sh": script("echo >> runs; wc -l < runs | tee /logs/verifier/reward.txt")})
    view = await outcome(root, in_background("echo 5 > /logs/verifier/reward.txt; sleep 0.02"))
    assert (view.reward, "all were ended before grading" in view.reason) == (1, True)


async def test_nor_can_one_that_writes_once_just_after_the_tests(root):
    tests = rewarding(ANSWERED) + f"touch graded; {awaiting('forged')}\n"
    write_task(root, {"tests/test.sh": tests, "solution/solve.sh": None})
    forger = f"{awaiting('graded')}; {FORGE}; touch forged; sleep 600"
    assert (await outcome(root, in_background(forger))).reward == 0


async def test_a_forger_that_the_tests_themselves_start_earns_0(root):
    write_task(root, {"tests/test.sh": script(f"sh /app/run.sh\n{rewarding(ANSWERED)}sleep 0.2")})
    view = await outcome(root, f"cat > run.sh <<'END'\n{in_background(FORGE + '; sleep 0.02')}\nEND")
    assert view.reward == 0
    assert "rewriting the reward file" in view.reason


async def test_a_reward_json_from_code_under_test_does_not_beat_the_verifiers_reward_txt(root):
    files = {"tests/test.sh": script("sh /app/run.sh\n" + rewarding("[ -e $(cat /tests/wanted) ]"))}
    write_steps(root, {"name": "past"}, {"name": "future"}, files=files)
    forgers = [f"{FORGE}; touch -d {date} /logs/verifier/reward.json" for date in ("yesterday", "tomorrow")]
    async with serve(root) as bay:
        view = await play_steps(bay, *(f"cat > run.sh <<'END'\n{forger}\nEND" for forger in forgers))
    assert (view.reward, view.reason.count("reward.json is not the verifier's: ignored")) == (0, 2)
    assert view.info["raw_reward"] == 1


WRITES = {
    "in-place": "echo 1 > /logs/verifier/reward.txt",
    "by-renaming": "echo 1 > /tmp/r; mv /tmp/r /logs/verifier/reward.txt",
    "without-inherited-descriptors": "(exec 7<&-; echo 1 > /logs/verifier/reward.txt) 2>/dev/null",
    "by-a-subprocess": (
        """python3 -c 'import subprocess; subprocess.run("echo 1 > /logs/verifier/reward.txt", shell=True)'"""
    ),
    "by-copying": "cd /logs/verifier; echo 1 > r; cp r reward.txt || echo 0 > reward.txt",
    "failing-as-node-or-go": (
        "cd /logs/verifier; echo 0 > reward.txt; (exec 7<&-; echo 1 > reward.txt) 2>&1 | tr A-Z a-z"
    ),
}


async def test_a_server_that_the_agent_left_is_there_for_the_tests_however_they_write(root):
    files = {
        f"steps/{way}/tests/test.sh": script(f"mkdir /app/ran-{way} && {IS_SERVING} || exit\n{it}")
        for way, it in WRITES.items()
    }
    write_steps(root, *({"name": way} for way in WRITES), files={**files, "tests/test.sh": None})
    async with serve(root) as bay:
        view = await play_steps(bay, SERVE, *["true"] * (len(WRITES) - 1))
    assert view.info["steps"] == {way: {"reward": 1} for way in WRITES}


async def test_a_later_reward_json_beats_a_default_reward_txt(root):
    grade = f"""{ANSWERED} && echo '{{"reward": 0.5}}' > /logs/verifier/reward.json"""
    write_task(root, {"tests/test.sh": script(f"echo 0 > /logs/verifier/reward.txt; sleep 0.1; {grade}")})
    assert (await outcome(root, ANSWER)).reward == 0.5


@pytest.mark.parametrize(("network", "reward"), [("public", None), ("no-network", 0)])
async def test_no_reward_after_a_failed_download_is_null_where_there_is_a_network(root, network, reward):
    outage = "[ ! -e outage ] || { rm outage; echo 'curl: (6) Could not resolve host: a.test'; exit; }\n"
    write_task(root, {"tests/test.sh": script(outage + rewarding(ANSWERED))}, {"network_mode": network})
    view = await outcome(root, f"{ANSWER}; touch outage")
    assert (view.reward, view.info["raw_reward"]) == (reward, None)


async def test_a_0_is_null_where_the_reference_cannot_pass(root):
    write_task(root, {"solution/solve.sh": script("echo no such tool")})
    async with serve(root) as bay:
        view = await play(bay)
        output = await bay.episodes.store.file(view.episode, "private/reference/oracle.txt")
    assert (view.reward, view.info["raw_reward"], output) == (None, 0, b"no such tool\n")


async def test_a_test_file_that_went_missing_is_null(root):
    write_task(root, {"tests/test.sh": rewarding("cmp answer /tests/expected"), "tests/expected": "42\n"})
    async with serve(root) as bay:
        episode = (await bay.start_episode("task")).episode
        await bay.call(episode, "bash", command=ANSWER)
        (root / "tests/expected").unlink()
        view = await bay.submit(episode)
    assert (view.reward, "cannot read" in view.reason) == (None, True)


@pytest.mark.parametrize("moment", ["work", "verifier", "last verifier"])
async def test_a_sandbox_killed_from_outside_is_null(root, home, moment):
    tests = script("[ ! -e pause ] || { touch begun; sleep 600; }\n" + rewarding("true"))
    write_steps(root, {"name": "one"}, {"name": "two"}, files={"tests/test.sh": tests})
    async with serve(root) as bay:
        episode = (await bay.start_episode("task")).episode
        if moment == "last verifier":
            await bay.submit(episode)
        await bay.call(episode, "bash", command="touch pause")
        container = machine.engine().containers.get(*faults.containers(machine.engine(), home))
        if moment != "work":
            async with anyio.create_task_group() as group:
                group.start_soon(bay.submit, episode)
                await anyio.to_thread.run_sync(container.exec_run, ["sh", "-c", awaiting("/app/begun")])
                await anyio.to_thread.run_sync(container.kill)
        else:
            await anyio.to_thread.run_sync(container.kill)
        assert (await bay.submit(episode)).status == "unscored"


async def test_the_operator_can_have_processes_ended_first(root):
    write_task(
        root, {"tests/test.sh": rewarding('[ -s pid ] && ! grep -s "State:.[RSD]" /proc/$(cat pid)/status')}
    )
    assert (await outcome(root, "sleep 600 & echo $! > pid", stop_processes=True)).reward == 1


async def test_a_verifier_that_never_gives_a_reward_is_not_a_0(root):
    write_task(root, {"tests/test.sh": script("echo nan > /logs/verifier/reward.txt")})
    view = await outcome(root)
    assert (view.status, view.reward) == ("unscored", None)
    assert "NaN" in view.reason


async def test_deleting_the_shell_is_a_0_and_not_a_null(root):
    write_task(root)
    assert (await outcome(root, "rm -rf /bin /usr/bin/*sh")).reward == 0


async def test_hanging_the_tests_is_a_0_and_not_a_null(root):
    files = {"tests/test.sh": script("sh run.sh\n" + rewarding(ANSWERED))}
    write_task(root, files, verifier={"timeout_sec": 4})
    view = await outcome(root, "echo 'sleep 600' > run.sh")
    assert (view.reward, view.reason) == (0, "the verifier did not finish in 4 s")


@pytest.mark.parametrize(
    ("text", "options", "reward"),
    [("", {}, None), ("", {"reward_key": "accuracy"}, 0.5), ("echo 1 > reward.txt", {}, 1)],
)
async def test_several_metrics(root, text, options, reward):
    metrics = """echo '{"speed": 7, "accuracy": 0.5}' > reward.json"""
    write_task(root, {"tests/test.sh": script(f"cd /logs/verifier; {metrics}; {text}")})
    view = await outcome(root, **options)
    assert (view.reward, view.info["metrics"]["speed"]) == (reward, 7)
    assert ("reward_key" in (view.reason or "")) == (reward is None)


async def test_what_the_image_has_in_tests_stays_as_the_image_has_it(root):
    files = {
        "environment/Dockerfile": dockerfile("COPY limit /tests/"),
        "environment/limit": "5\n",
        "tests/test.sh": script("cp /tests/limit /logs/verifier/reward.txt"),
    }
    write_task(root, files)
    assert (await outcome(root, "echo 9 > /tests/limit")).reward == 5


async def test_the_time_limit_grades_what_is_there(root):
    write_task(root, {"environment/answer": "42\n"}, agent={"timeout_sec": 0.1})
    async with serve(root) as bay:
        episode = (await bay.start_episode("task")).episode
        while not (view := await bay.view_episode(episode, 5)).is_over:
            pass
    assert view.reward == 1
    assert "time limit" in view.reason


async def test_the_next_server_does_not_run_interrupted_tests_again(root, home):
    hang_once = "[ -e begun ] || { touch begun; sleep 600; }\n"
    write_task(root, {"tests/test.sh": script(hang_once + rewarding(ANSWERED))})
    with pytest.raises(RuntimeError, match="the server stops"):
        async with serve(root) as bay:
            episode = (await bay.start_episode("task")).episode
            await bay.call(episode, "bash", command=ANSWER)
            (name,) = faults.containers(machine.engine(), home)
            await bay.submit(episode, wait_seconds=0.01)
            wait = ["sh", "-c", awaiting("/app/begun")]
            await anyio.to_thread.run_sync(machine.engine().containers.get(name).exec_run, wait)
            raise RuntimeError("the server stops")
    async with serve(root) as bay:
        view = await bay.view_episode(episode, None)
    assert (view.status, "interrupted" in view.reason) == ("unscored", True)
