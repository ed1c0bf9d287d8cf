"""The `taskbay` command."""

import gc
import io
import sys
from collections.abc import Iterable
from importlib import import_module

import typer

from taskbay.cli.command import as_command

COMMANDS = {
    "demo": "demo",
    "serve": "serve",
    "tasks": "lookup",
    "show": "lookup",
    "grade": "batches",
    "check": "batches",
    "run": "run",
    "report": "report",
    "export": "batches",
    "doctor": "machine",
    "clean": "machine",
}
"""The module that has the function of each name."""
_OBJECTS_BETWEEN_COLLECTIONS = 10_000


def build_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        # A traceback's local variables may hold a task's answers.
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_taskbay)
    for name in names:
        app.command(name)(as_command(getattr(import_module(f"taskbay.cli.{COMMANDS[name]}"), name)))
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a task's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Only the chosen command is imported, for a quick start.
    chosen = tuple(name for name in sys.argv[1:2] if name in COMMANDS)
    # What imports make lives for ever, so looking for garbage in it only slows the start and later calls.
    gc.disable()
    app = build_app(chosen or COMMANDS)
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()
    app(prog_name="taskbay")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"taskbay {version('taskbay')}")
        raise typer.Exit


def _taskbay(
    version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version."),
) -> None:
    """Serve agent tasks over MCP, and grade them as their benchmarks do. Try `taskbay demo`.

    Exit status: 0 done, 1 something was unscored or a check failed, 2 bad usage or input.
    """
