"""Terminal-Bench 1's layout, and its rules for reading the tests' output."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskbay.grading.reward_script.output import PARSERS, read_output
from tests.harbor.tasks import dockerfile, play, serve

SUMMARY = "==== short test summary info ====\n"
COMPOSE = """\
services:
  client:
    build: {dockerfile: Dockerfile, network: none}
    image: ${T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME}
    network_mode: none
    environment: ["TEST_DIR=${T_BENCH_TEST_DIR}"]
    volumes: ["${T_BENCH_TASK_AGENT_LOGS_PATH}:${T_BENCH_CONTAINER_AGENT_LOGS_PATH}"]
"""
FILES = {
    "task.yaml": "# canary\ninstruction: Copy seed to plant.\ndifficulty: easy\nmax_agent_timeout_sec: 90\n",
    "docker-compose.yaml": COMPOSE,
    "Dockerfile": dockerfile("WORKDIR /app", "COPY . .", "COPY tests/seed ."),
    "solution.sh": "cp seed plant\n",
    "run-tests.sh": "pytest -rA $TEST_DIR/test_plant.py\nexit 3\n",
    "tests/seed": "oak",
    "tests/test_plant.py": "def test_any(): pass\ndef test_plant(): assert open('plant').read() == 'oak'\n",
}


def write_old_task(root, changes=None, newline="\n", encoding="utf-8"):
    for name, text in (FILES | (changes or {})).items():
        if text is not None:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text, encoding, newline=newline)
    return root


@pytest.mark.usefixtures("engine")
async def test_it_is_graded_by_its_output_and_its_image_holds_no_secret(root):
    forged = "echo 1 > /logs/verifier/reward.txt; mkdir /tests; echo 'exit(0)' > /tests/conftest.py"
    async with serve(write_old_task(root)) as bay:
        episode = (await bay.start_episode("task")).episode
        seen = await bay.call(episode, "bash", command="ls -d /agent-logs; find . -type f")
        assert set(seen.split()) == {
            *("/agent-logs", "./Dockerfile", "./docker-compose.yaml", "./seed", "./tests/seed")
        }
        await bay.call(episode, "bash", command=forged)
        view = await bay.submit(episode)
        assert (view.reward, view.reason, view.info["raw_reward"]) == (0, None, 0)
        assert (await play(bay, "printf oak > plant")).reward == 1


@pytest.mark.usefixtures("engine")
async def test_typed_commands_saved_on_windows_are_a_solution(root):
    typed = {"solution.sh": None, "solution.yaml": "- command: from=seed\n- command: cp $from plant\n"}
    write_old_task(root, typed, "\r\n", "utf-8-sig")
    (root / "tests/seed").write_text("oak")  # Data stays as it is.
    async with serve(root) as bay:
        assert (await bay.solve("task")).reward == 1


@pytest.mark.usefixtures("no_engine")
async def test_its_card_and_workspace(root):
    async with serve(write_old_task(root).parent) as bay:
        task = await bay.get_task("task")
        assert "`pytest` parser" in await bay.get_grading("task")
    assert (task.prompt, task.limits.timeout_minutes) == ("Copy seed to plant.", 1.5)
    assert task.files == ["Dockerfile", "docker-compose.yaml", "seed", "tests/"]
    assert "of the entries of tests/" in task.warnings[0]


@pytest.mark.usefixtures("no_engine")
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"task.yaml": "instruction: ["}, "task.yaml: invalid YAML at line 1"),
        ({"task.yaml": "difficulty: easy"}, "task.yaml: instruction: Field required"),
        ({"task.yaml": "instruction: a\nparser_name: tap"}, "task.yaml: parser_name"),
        ({"task.yaml": ""}, "task.yaml: expected a table"),
        ({"task.yaml": None}, "cannot read task.yaml"),
        ({"run-tests.sh": None}, "run-tests.sh is missing"),
        ({"Dockerfile": dockerfile("COPY ./tests/ /t")}, "would show the agent tests"),
        ({"Dockerfile": dockerfile("COPY solution.sh /")}, "would show the agent solution.sh"),
        ({"docker-compose.yaml": "services: {other: {image: i}}"}, "task/docker-compose.yaml: services"),
        ({"docker-compose.yaml": "services: {client: {build: ..}}"}, "leads out of the task's folder"),
        ({"solution.sh": None, "solution.yaml": "a: b"}, "solution.yaml: expected a list"),
    ],
)
async def test_a_fault_is_named(root, changes, cause):
    write_old_task(root, changes)
    write_old_task(root.with_name("good"))
    async with serve(root.parent) as bay:
        failures = bay.sources["set"].failures
        assert cause in (failures[0].cause if failures else (await bay.get_task("task")).why_not)


@pytest.mark.parametrize(
    ("parser", "output", "reward"),
    [
        ("pytest", f"FAILED early\n{SUMMARY}PASSED t.py::a\nXFAIL t.py::b\nSKIPPED [1] t.py:3: why", 1),
        ("pytest", f"{SUMMARY}PASSED t.py::a\nFAILED t.py::b - no", 0),
        ("pytest", f"{SUMMARY}PASSED t.py::a\n\x1b[31mFAILED\x1b[0m t.py::b", 0),
        ("pytest", f"{SUMMARY}PASSED t.py::a\nERROR t.py::a", 0),
        ("pytest", f"{SUMMARY}XPASS t.py::a", 0),
        ("pytest", f"{SUMMARY}FAILED t.py::a - no\n{SUMMARY}PASSED t.py::b", 0),
        ("pytest", f"{SUMMARY}FAILED t.py::a - no\n{SUMMARY}PASSED t.py::a", 1),
        ("pytest", "PASSED t.py::a", None),
        ("pytest", SUMMARY, None),
        ("swebench", "SWEBench results starts here\nPASSED\nSWEBench results ends here", 1),
        ("sweperf", "SWE-Perf results starts here\nFAILED\nSWE-Perf results ends here", 0),
        ("mlebench", "MLEBench results starts here\nALL TESTS PASSED", None),
        ("swelancer", "user_tool completed\nSWE Lancer failure", 0),
        ("swelancer", "SWE Lancer success", 1),
    ],
)
def test_the_parsers_rules(parser, output, reward):
    run = read_output(parser, output)
    assert (run.reward if run.has_verdict else None) == reward


@given(st.sampled_from(list(PARSERS)), st.text())
def test_no_output_passes_with_a_failed_test_last(parser, text):
    assert read_output(parser, f"{text}\n{SUMMARY}FAILED t.py::a").reward == 0


async def test_a_secret_of_another_name_gets_a_warning(root):
    async with serve(write_old_task(root, {"tests_hidden/test_more.py": ""})) as bay:
        card = (await bay.get_task("task")).model_dump_json()
    assert "tests_hidden stays in the build context" in card
    assert "solution.sh stays" not in card
