"""Tasks that give 1, 0 and null, and a model's scripted replies. Importing this needs no torch."""

import json
import shutil

from taskbay.model import InfraError, System, ToolSpec
from tests.support.runs import FERRIES, GOLD, QUESTIONS
from tests.support.toy import Toy, write_toy

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SQL, BROKEN_SQL = "ferries/0", "ferries/1"
QUIZ, SANDBOX, OWN_TOOLS, NO_IMAGE, TIMED = (f"toy/{id}" for id in ("quiz", "box", "own", "lost", "timed"))
RESET_SCHEMA = {
    "type": "object",
    "properties": {
        "self": {"anyOf": [{"type": "integer", "minimum": 1}, {"type": "null"}]},
        "name": {"type": "object", "properties": {"first-name": {"type": "string", "pattern": "^A"}}},
    },
}


class Flaky(Toy):
    """Its grader is down for any answer that has `boom` in it. One task has a tool only once it runs."""

    async def prepare(self, task, key, lease):
        session = await super().prepare(task, key, lease)
        if task.id == "own":
            tool = ToolSpec(name="reset", description="Resets a password.", input_schema=RESET_SCHEMA)
            session.systems = [System(name="desk", tools=[tool])]
        return session

    async def grade(self, task, key, submission, lease):
        if "boom" in f"{submission.answer} {submission.files}":
            raise InfraError("the grader is down")
        return await super().grade(task, key, submission, lease)


def write_config(folder):
    """Gives a taskbay.toml. The gold query of `BROKEN_SQL` fails."""
    ferries = shutil.copytree(FERRIES, folder / "ferries")
    questions = [QUESTIONS[0], {**QUESTIONS[1], "SQL": "SELECT * FROM nowhere"}]
    (ferries / "dev.json").write_text(json.dumps(questions))
    (folder / "image").mkdir()
    box = {"ask": "Write six times seven to answer.txt.", "image": str(folder / "image")}
    write_toy(
        folder,
        {"id": "quiz"},
        {"id": "box", **box},
        {"id": "own", **box, "systems": {"desk": []}},
        {"id": "lost", **box, "image": str(folder / "missing")},
        {"id": "timed", **box, "limits": {"timeout_minutes": 0.1}},
    )
    config = folder / "taskbay.toml"
    config.write_text(
        'sandbox = "local"\n[tasksets.ferries]\nsource = "ferries"\n'
        f'[tasksets.toy]\nsource = "toy"\nformat = "{__name__}:Flaky"\n'
    )
    return config


def call(tool, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n</tool_call>"


def write(answer):
    return call("bash", command=f"echo {answer} > answer.txt")


SOLVE_SQL = [call("run_sql", sql="SELECT 6000 + 789"), call("submit", answer=GOLD)]
FAIL_SQL = [call("submit", answer="SELECT 1")]


class Scripts:
    """Stands for a model. A new conversation gets the next script, and goes on with that one's replies."""

    def __init__(self, *scripts):
        self.scripts, self.unused, self.prompts = scripts, list(scripts), []

    def reply(self, prompt):
        self.prompts.append(prompt)
        turn = prompt.count("<|im_start|>assistant") - 1
        if turn == 0:
            script = self.unused.pop(0)
        else:
            script = next(each for each in self.scripts if f"assistant\n{each[0]}<|im_end|>" in prompt)
        return [*script, "Done."][turn] + "<|im_end|>"
