"""`taskbay init`."""

import re
from pathlib import Path
from shlex import quote
from typing import Annotated

from typer import Argument, Option

from taskbay.cli.options import AsJson
from taskbay.cli.output import emit, note
from taskbay.model import InputError

_TEMPLATE = Path(__file__).with_name("new_task")
_IMAGE = "debian:stable-slim"


async def init(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="A new or empty folder, named for the task.")],
    image: Annotated[str, Option(metavar="NAME", help="The image that its Dockerfile starts from.")] = _IMAGE,
    as_json: AsJson = False,
) -> int:
    """Write a small Harbor task that passes `check` and `audit`, to make your own from.

    Example: taskbay init my-tasks/primes
    """
    if not re.fullmatch(r"\w[\w.:/@-]*", image, re.ASCII):
        raise InputError(f"--image takes an image's name, such as {_IMAGE}, not {image!r}")
    files = sorted(str(path.relative_to(_TEMPLATE)) for path in _TEMPLATE.rglob("*") if path.is_file())
    try:
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty: name a new folder, such as {folder / 'my-task'}")
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text((_TEMPLATE / name).read_text().replace(_IMAGE, image), newline="\n")
            if name.endswith(".sh"):
                (folder / name).chmod(0o755)
    except OSError as error:
        raise InputError(f"cannot write a task to {folder}: {error.strerror}") from error
    emit({"folder": str(folder), "files": files}, "\n".join(str(folder / name) for name in files), as_json)
    note(f"next: taskbay check {quote(str(folder))}, then audit and shell in the same way")
    return 0
