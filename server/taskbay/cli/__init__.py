"""The `taskbay` command, and what its subcommands share: groups of options, signals and exit statuses."""

import gc
import inspect
import io
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import is_dataclass
from functools import wraps
from importlib import import_module
from typing import Any

import anyio
import typer

from taskbay.model import InputError, TaskbayError, sole_cause
from taskbay.process import allow_many_open_files, collect_garbage_seldom

COMMANDS = {
    "demo": "demo",
    "serve": "serve",
    "tasks": "lookup",
    "show": "lookup",
    "grade": "batches",
    "check": "batches",
    "audit": "audit",
    "pull": "pull",
    "run": "run",
    "report": "report",
    "logs": "episode_logs",
    "shell": "shell",
    "init": "init",
    "export": "batches",
    "doctor": "machine",
    "clean": "machine",
}
"""The module that has the function of each name."""
Command = Callable[..., Awaitable[int]]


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
    collect_garbage_seldom()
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


def as_command(command: Command) -> Callable[..., None]:
    """Makes an async function that returns an exit status into a Typer command.

    A parameter whose type is a dataclass stands for that class's fields, so shared options are written once.
    """
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation for name, parameter in own.items() if is_dataclass(parameter.annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [
        member for name, parameter in own.items() for member in members.get(name, {name: parameter}).values()
    ]

    @wraps(command)
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{member: given.pop(member) for member in members[name]})
        raise typer.Exit(_exit_status(lambda: command(**given)))

    keywords = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in flat]
    run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run


def _exit_status(command: Callable[[], Awaitable[int]]) -> int:
    logging.basicConfig(format="taskbay: %(message)s", level=logging.WARNING)
    allow_many_open_files()
    status = 1
    try:
        status = anyio.run(_until_signal, command)
        sys.stdout.flush()
    except* TaskbayError as errors:
        error = sole_cause(errors)
        print(f"taskbay: {error}", file=sys.stderr)
        status = 2 if isinstance(error, InputError) else 1
    except* BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return status


async def _until_signal(command: Callable[[], Awaitable[int]]) -> int:
    """A first signal cancels the command, which then cleans up. A second one ends the process."""
    status = 0
    work = anyio.CancelScope()

    async def listen() -> None:
        nonlocal status
        hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # For nohup.
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, *hangup) as signals:
            async for number in signals:
                if work.cancel_called:
                    os._exit(status)
                status = 128 + number
                work.cancel()

    async with anyio.create_task_group() as group:
        if sys.platform != "win32":
            group.start_soon(listen)
        with work:
            status = await command()
        group.cancel_scope.cancel()
    return status
