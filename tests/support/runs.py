"""What the tests of runs share: the demo's tasks, and the command line inside this process."""

import json
from functools import cache
from unittest.mock import patch

from typer.main import get_command
from typer.testing import CliRunner

from taskbay import demo
from taskbay.cli import build_app
from tests.support import machine
from tests.support.judge import tool_calls

FERRIES = demo.FOLDERS["demo-sql"]
SQL = f"ferries={FERRIES}"
QUESTIONS = json.loads((FERRIES / "dev.json").read_text())
GOLD = QUESTIONS[0]["SQL"]
RECIPES = machine.ROOT / "examples" / "recipes"


_APP = build_app()
_parser_of = cache(get_command)


def cli(*arguments):
    # Building the parser anew would be a third of a short run's time.
    with patch("typer.testing._get_command", _parser_of, create=True):
        return CliRunner().invoke(_APP, list(map(str, arguments)), catch_exceptions=False)


def lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def run(server, *arguments, source=SQL):
    return cli("run", source, "--model", "fake", "--base-url", server.base_url, "--json", *arguments)


def play(server, *arguments, source=SQL):
    """The outcome of the first task."""
    (outcome,) = lines(run(server, "--limit", 1, *arguments, source=source))
    return outcome


def submit(answer):
    return tool_calls(("submit", {"answer": answer}))


def query(sql):
    return tool_calls(("run_sql", {"sql": sql}))


def asked(request):
    """The position of the demo question that a request is about."""
    return next(n for n, row in enumerate(QUESTIONS) if row["question"] in request["messages"][1]["content"])


def solver(request):
    return submit(QUESTIONS[asked(request)]["SQL"])


def stored_bytes(home):
    return b"".join(path.read_bytes() for path in home.glob("store.sqlite*"))
