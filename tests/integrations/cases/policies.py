"""Scripted models for the tasks of `tests.trainers.tasks`, and the rewards that they earn."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[3]
RECIPES = ROOT / "examples" / "recipes"
GOLD = json.loads((ROOT / "server/taskbay/demo/sql/dev.json").read_text())[0]["SQL"]
SQL, BROKEN_SQL = "ferries/0", "ferries/1"
QUIZ, SANDBOX, OWN_TOOLS, NO_IMAGE = (f"toy/{id}" for id in ("quiz", "box", "own", "lost"))
REWARDS = {
    "right": {SQL: 1, BROKEN_SQL: None, QUIZ: 1, SANDBOX: 1, OWN_TOOLS: 1, NO_IMAGE: None},
    "wrong": {SQL: 0, QUIZ: 0, SANDBOX: 0, OWN_TOOLS: None},
    "forgetful": {SQL: 0, SANDBOX: 0},
    "endless": {SQL: 0, SANDBOX: 0},
}
RESET = {"self": 3, "name": {"first-name": "Ada"}}
RESET_RESULT = f"desk.reset {json.dumps(RESET)}"
NAME_SCHEMA = {"first-name": {"type": "string", "pattern": "^A"}}


def reply(policy, tools, turn):
    """A tool's name and arguments, or else text.

    `wrong` breaks the grader of the task with its own tools. `forgetful` and `endless` never submit.
    """
    answer = "42" if policy != "wrong" else "boom" if "reset" in tools else "41"
    if "run_sql" in tools:
        work = [("run_sql", {"sql": "SELECT 6000 + 789"})]
        submit = ("submit", {"answer": "SELECT 1" if policy == "wrong" else GOLD})
    elif "bash" in tools:
        work = [("reset", RESET)] if "reset" in tools else []
        work.append(("bash", {"command": f"echo {answer} > answer.txt"}))
        submit = ("submit", {})
    else:
        return answer
    if turn < len(work) or policy == "endless":
        return work[turn % len(work)]
    return "Done." if policy == "forgetful" else submit


def recorded(gym, run):
    """By task, the rewards that taskbay has of a run."""
    return {each["task"]: each["reward"] for each in gym.call("list_episodes", run=run)["episodes"]}


def assert_no_answers(dataset):
    assert "six times seven" in str(dataset).lower()
    assert GOLD not in str(dataset)
    assert "'42'" not in str(dataset)
