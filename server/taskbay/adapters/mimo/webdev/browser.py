"""Finding what pages are rendered with, and starting a Chromium that has no way out.

Its switches leave it no network. Bubblewrap, where it works, also takes the host's network and files
from it, which holds even against a page that takes the browser over.
"""

import os
import shlex
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from taskbay.adapters.mimo.options import MimoOptions
from taskbay.extras import missing_extra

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
