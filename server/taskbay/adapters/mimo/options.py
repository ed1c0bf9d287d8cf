"""The settings of one MiMo task set."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from taskbay.adapters.base import Options
from taskbay.grading.judge import JudgeSettings
from taskbay.sandboxes.base import Network


def _split(hosts: object) -> object:
    return hosts.replace(",", " ").split() if isinstance(hosts, str) else hosts


def _bare_host(host: str) -> str:
    if not re.fullmatch(r"[a-z0-9.*-]+(:\d+)?", host.lower()):
        raise ValueError("give each as HOST or HOST:PORT, with no scheme or path")
    return host.lower()


class MimoOptions(JudgeSettings, Options):
    browser: Path | None = None
    """A Chromium or Chrome program. By default one on PATH, else Playwright's own."""
    allow_hosts: Annotated[
        tuple[Annotated[str, AfterValidator(_bare_host)], ...], BeforeValidator(_split)
    ] = ()
    """Public hosts that a webdev page may load from, such as `fonts.gstatic.com`, `*.unsplash.com` or `*`.
    Only default ports are open, unless an entry is `HOST:PORT`. Xiaomi's grader allows all, and rewards
    photographs."""
    tailwind_v3: Path | None = None
    """A copy of the script at cdn.tailwindcss.com, in place of the one that the `mimo` extra brings."""
    tailwind_v4: Path | None = None
    """A copy of `dist/index.global.js` of the npm package `@tailwindcss/browser`. Without it version 3 stands
    in, and `@theme` does not work."""
    render_timeout_seconds: float = Field(default=150, gt=0, allow_inf_nan=False)
    """For one page."""
    network: Network | None = None
    """For the agent and the hidden tests. Unset, only terminal tasks that ask for the internet get it."""
    memory_mb: int | None = Field(default=None, gt=0)
    """Replaces each sandbox's limit. Unset, only cyber and terminal tasks have one."""
    put_back_test_files: bool = True
    """Whether a code task's test hooks and runner settings are restored, as well as its hidden tests.
    Upstream does not, and each of them can make the tests exit with 0."""
    export_image: str = "python:3.12-slim"
    """For exported music tasks: a Debian image with Python 3.11 or later."""
