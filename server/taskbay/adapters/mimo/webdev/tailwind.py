"""Local copies of what pages load from Tailwind's CDNs."""

import re
from importlib.util import find_spec
from pathlib import Path

from taskbay.adapters.mimo.options import MimoOptions
from taskbay.extras import missing_extra

_MIRROR = r"https?://(?:cdn\.jsdelivr\.net/npm|unpkg\.com|cdnjs\.cloudflare\.com/ajax/libs)"
V3_SCRIPT = re.compile(r"https?://cdn\.tailwindcss\.com(?:[/?]|$)")
V4_SCRIPT = re.compile(rf"{_MIRROR}/(?:@tailwindcss/browser|tailwindcss-browser)(?:[@/?]|$)")
V2_STYLESHEET = re.compile(rf"{_MIRROR}/tailwindcss[@/][^?]*\btailwind(?:\.min)?\.css(?:\?|$)")


def version_3(options: MimoOptions) -> Path | None:
    """Tailwind publishes this script in no package. NiceGUI 2 ships it, and is never imported."""
    if options.tailwind_v3:
        return options.tailwind_v3
    package = find_spec("nicegui")
    return (
        Path(package.origin).parent / "static" / "tailwindcss.min.js" if package and package.origin else None
    )


def obstacle(options: MimoOptions) -> str | None:
    if not (script := version_3(options)):
        return missing_extra("mimo", "nicegui")
    for name, path in (("tailwind_v3", script), ("tailwind_v4", options.tailwind_v4)):
        if path and not path.is_file():
            return f"needs a copy of Tailwind, and {path} is not a file: set the option {name}"
    return None
