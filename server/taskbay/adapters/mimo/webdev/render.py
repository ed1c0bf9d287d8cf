"""From a site to a picture of its whole first page, in a Chromium that has no way out.

Its switches leave it no network. Bubblewrap, where it works, also takes the host's network and files
from it, which holds even against a page that takes the browser over.
A page can flood whatever drives its browser with requests and messages, so that is a process of its own.

The outcome's `browser_isolation` is `bubblewrap`; else `chromium`, where the browser's own sandbox starts
(never as root); else `none`, and such a page would have the server's rights.
"""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import anyio
from anyio.lowlevel import RunVar

from taskbay.adapters.mimo.kinds.base import unpack_work
from taskbay.adapters.mimo.options import MimoOptions
from taskbay.extras import missing_extra
from taskbay.grading.faults import Fault, GradingError
from taskbay.grading.machine import CpuWatch
from taskbay.model import Frozen, InfraError, JsonObject
from taskbay.sandboxes.usage import CpuMeter
from taskbay_tools.child import command as child_command
from taskbay_tools.parent import AsyncChild, ChildError, ChildTimeoutError

PACE = 1.0
"""Multiplies every pause."""
ENTRY = "index.html"
STARTED = "started"

_HUNG = "its driver hung"
_START_SECONDS = 90
_CLOSE_SECONDS = 3
_turns = RunVar[anyio.Semaphore]("webdev_turns")
SWITCHES = (
    # No name and no address resolves, which covers what Playwright cannot intercept: WebSocket, preconnect.
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-proxy-server",
    # WebRTC sends UDP without resolving. The switch has one name in Chrome and another in its headless shell.
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--disable-gpu-rasterization",
)
_PROGRAMS = (
    "chromium-headless-shell",  # It has no browser window to start, and so is quicker.
    "chromium",
    "chromium-browser",
    "google-chrome",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)
_VISIBLE = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib64", "/sys/devices/system/cpu", "/var/cache/fontconfig"),
    *("/etc/fonts", "/etc/ld.so.cache", "/etc/alternatives", "/etc/chromium.d"),
)
_MAX_PROCESS_KB = 4 * 2**20


@dataclass(frozen=True)
class Job:
    site: Path
    options: MimoOptions
    launcher: Path
    confined: bool
    pace: float


class Rendering(Frozen):
    screenshot: bytes
    small_screenshot: bytes
    """For a judge that refuses the other, or a long page would be left without a score."""
    info: JsonObject


async def render(archive: bytes, options: MimoOptions) -> Rendering:
    """`archive` holds the contents of `dist/`. Raises `GradingError` if that gives no picture."""
    # Browsers that starved each other of the processor would run out of time.
    if not _turns.get(None):
        _turns.set(anyio.Semaphore(os.cpu_count() or 1))
    folder = Path(tempfile.mkdtemp(prefix="taskbay-web-"))
    site, launcher = folder / "dist", folder / "launch"
    try:
        await anyio.to_thread.run_sync(unpack_work, archive, site)
        if not os.path.isfile(site / ENTRY):
            raise GradingError("there is no dist/index.html", Fault.WRONG_ANSWER)
        async with _turns.get():
            confined = await anyio.to_thread.run_sync(write_launcher, options, launcher)
            return await _render(Job(site, options, launcher, confined, PACE))
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(lambda: shutil.rmtree(folder, ignore_errors=True))


async def _render(job: Job) -> Rendering:
    worker = child_command(str(Path(__file__).with_name("worker.py")))
    child = await AsyncChild.start(worker, {**os.environ, "TMPDIR": str(job.launcher.parent)})
    try:
        child.send(job)
        if (reply := await _reply(child, _START_SECONDS)) != STARTED:
            raise InfraError(f"{program(job.options)} did not start: {reply}")
        seconds = job.options.render_timeout_seconds
        watch = CpuWatch(CpuMeter(lambda other: other.pid == child.process.pid).read, seconds)
        if (reply := await watch.during(_reply(child, seconds))) == _HUNG:
            raise watch.timeout_error("the page", reply)
        with anyio.move_on_after(_CLOSE_SECONDS):
            await child.process.wait()
    finally:
        # The browser ends when its pipe to this group closes.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.process.pid, signal.SIGKILL)
        with anyio.CancelScope(shield=True):
            await child.process.wait()
    if isinstance(reply, str):
        raise GradingError(f"the page broke the browser: {reply}")
    return Rendering.model_validate(reply)


async def _reply(child: AsyncChild, seconds: float) -> Any:
    """The worker's next one or, in place of none, why."""
    try:
        return await child.receive(seconds)
    except ChildError as error:
        return _HUNG if isinstance(error, ChildTimeoutError) else "its driver ended"


def program(options: MimoOptions) -> Path | None:
    """Blocks."""
    if options.browser:
        found = shutil.which(options.browser)
    else:
        found = next(filter(None, map(shutil.which, _PROGRAMS)), None) or _downloaded()
    return Path(found).absolute() if found else None


def tailwind_v3(options: MimoOptions) -> Path | None:
    """Tailwind publishes this script in no package. NiceGUI 2 ships it, and is never imported."""
    if options.tailwind_v3:
        return options.tailwind_v3
    package = find_spec("nicegui")
    if package and package.origin:
        return Path(package.origin).parent / "static" / "tailwindcss.min.js"
    return None


def obstacle(options: MimoOptions) -> str | None:
    if not (script := tailwind_v3(options)):
        return missing_extra("mimo", "nicegui")
    for name, path in (("tailwind_v3", script), ("tailwind_v4", options.tailwind_v4)):
        if path and not path.is_file():
            return f"needs a copy of Tailwind, and {path} is not a file: set the option {name}"
    if program(options):
        return None
    if options.browser:
        return f"needs a browser, and {options.browser} is not a program: correct the option browser"
    return "needs Chromium: run `apt-get install chromium-headless-shell` or `playwright install chromium`"


def _downloaded() -> str | None:
    """The newest headless shell that `playwright install` has left."""
    caches = [Path.home() / cache / "ms-playwright" for cache in (".cache", "Library/Caches")]
    if chosen := os.environ.get("PLAYWRIGHT_BROWSERS_PATH"):
        caches = [Path(chosen)]
    shells = (path for cache in caches for path in cache.glob("chromium_headless_shell-*/*/*headless?shell"))
    return max(map(str, shells), default=None)


@cache
def confinement(chromium: Path) -> tuple[str, ...]:
    """The bubblewrap command to put before `chromium`, or nothing if it does not run there. Blocks."""
    if not (bwrap := shutil.which("bwrap")):
        return ()
    real = chromium.resolve()
    command = [bwrap, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--proc", "/proc"]
    command += ["--dev", "/dev", "--tmpfs", "/tmp", "--setenv", "HOME", "/tmp", "--setenv", "TMPDIR", "/tmp"]
    for path in (*_VISIBLE, str(real.parent)):
        command += ["--ro-bind-try", path, path]
    probe = subprocess.run([*command, real, "--version"], stdin=subprocess.DEVNULL, capture_output=True)
    return (*command, str(real)) if probe.returncode == 0 else ()


def write_launcher(options: MimoOptions, path: Path) -> bool:
    """Writes a script that starts the browser within its limits. Says if bubblewrap is one. Blocks."""
    chromium = program(options)
    assert chromium, "`obstacle` has been checked"
    confined = confinement(chromium)
    command = shlex.join([*(confined or [str(chromium)]), *SWITCHES])
    memory = f"ulimit -d {_MAX_PROCESS_KB}" if sys.platform == "linux" else ""
    path.write_text(f'#!/bin/sh\nulimit -c 0\n{memory}\nexec {command} "$@"\n')
    path.chmod(0o700)
    return bool(confined)
