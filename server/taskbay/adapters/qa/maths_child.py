"""The process that runs math-verify on a model's text. It replies whether two expressions are equal."""

import re
import signal
import sys
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify
from sympy.parsing import sympy_parser

from taskbay_tools.child import serve

_MEMORY_MB = 2048
# Numbers and names. With no bracket, quote or underscore, Python can call nothing.
_HARMLESS = re.compile(r"[0-9A-Za-z .+*/-]*")
_to_python = sympy_parser.stringify_expr


def _to_harmless_python(text: str, *arguments: Any) -> Any:
    """Any text that reaches `sympify` comes through here, on its way to `eval`."""
    if not _HARMLESS.fullmatch(text):
        raise ValueError("not a number or a name")
    return _to_python(text, *arguments)


@lru_cache(maxsize=256)
def _parsed(latex: str) -> Any:
    """All of it or nothing: by default, math-verify settles for any part that it can read."""
    whole = [LatexExtractionConfig(boxed_match_priority=0)]
    return parse(f"\\boxed{{{latex}}}", whole, extraction_mode="first_match", parsing_timeout=None)


def _is_equal(request: tuple[str, str, float]) -> bool:
    reference, answer, seconds = request
    _die_after(seconds)
    verdict = bool(verify(_parsed(reference), _parsed(answer), timeout_seconds=None))
    _die_after(0)
    return verdict


def _die_after(processor_seconds: float) -> None:
    """The kernel does it, as a huge power stops every thread and signal handler. 0 is never."""
    if sys.platform != "win32":
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, processor_seconds)


if __name__ == "__main__":
    sympy_parser.stringify_expr = _to_harmless_python
    _is_equal((r"\frac{x}{2}+\sqrt{2}", "(x+1)^2", 0))  # The first request loads much, off the clock.
    serve(_is_equal, _MEMORY_MB)
