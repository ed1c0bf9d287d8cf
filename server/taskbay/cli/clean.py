"""`taskbay clean`."""

import math
from contextlib import aclosing
from typing import Annotated

from rich.filesize import decimal
from typer import Option

from taskbay.bay import Bay
from taskbay.catalog.config import home_folder
from taskbay.cli.options import AsJson
from taskbay.cli.output import emit, note
from taskbay.episodes.cleaning import Freed
from taskbay.model import InputError

_NOUNS = {
    "caches": "cached files",
    "sandboxes": "stopped servers' sandboxes",
    "snapshots": "snapshots and builds",
    "episodes": "episodes",
}


async def clean(
    days: Annotated[
        float, Option(min=0, help="Keep the episodes of so many days. 0 keeps only open ones.")
    ] = 30,
    keep_caches: Annotated[
        bool, Option("--keep-caches", help="Keep indexes, downloads, snapshots and builds.")
    ] = False,
    sandbox: Annotated[
        str | None,
        Option(metavar="NAME", help="Whose snapshots go, such as ray's. By default, this machine's."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be removed.")] = False,
    as_json: AsJson = False,
) -> int:
    """Free disk: old episodes, caches, snapshots, and the sandboxes of servers that died.

    Example: taskbay clean --days 7 --dry-run
    """
    if math.isnan(days):
        raise InputError("--days takes a number")
    home, status = home_folder(), 0
    note(f"{'Looking at' if dry_run else 'Cleaning'} {home}")
    parts = Bay.clean(home, days=days, keep_caches=keep_caches, dry_run=dry_run, sandbox=sandbox)
    async with aclosing(parts):
        async for freed in parts:
            emit({**freed.model_dump(), "dry_run": dry_run}, _line(freed, dry_run), as_json)
            status |= freed.failed
    return status


def _line(freed: Freed, dry_run: bool) -> str:
    done = f"{freed.count:,} {'to remove' if dry_run else 'removed'}"
    if freed.bytes:
        done += f" ({decimal(freed.bytes)})"
    if freed.skipped:
        kept = f"kept: {freed.skipped}"
        done = f"{done}; {kept}" if freed.count else kept
    return f"{_NOUNS[freed.what]:<28}{done}"
