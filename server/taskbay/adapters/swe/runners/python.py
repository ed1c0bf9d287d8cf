"""pytest. Ids end at their first space, as they do in the rows' lists."""

import re

_VERDICTS = ("PASSED", "FAILED", "SKIPPED", "ERROR")
_COLOUR_OR_CONTROL = re.compile(r"\[\d+m|[\x01-\x09\x0b-\x1f]")


def summary(log: str, *, short_paths: bool = False, status_may_trail: bool = False) -> dict[str, str]:
    """The `STATUS id` lines of `-rA`. `short_paths` cuts an absolute path in a parameter to its last part."""
    results: dict[str, str] = {}
    for line in log.split("\n"):
        if line.startswith("FAILED"):
            line = line.replace(" - ", " ")
        words = line.split(maxsplit=2)
        if len(words) < 2:
            continue
        if line.startswith(_VERDICTS):
            status, name = words[:2]
        elif status_may_trail and line.endswith(_VERDICTS):
            name, status = words[:2]
        elif line.startswith("XFAIL "):
            status, name = words[:2]
        else:
            continue
        if short_paths:
            name = _shorten_path(name)
        if status == "XFAIL":
            # The lists were made without XFAIL lines, so one must not hide a pass of the same cut id.
            results.setdefault(name, status)
        else:
            results[name] = status if status in _VERDICTS else "ERROR"
    return results


def coloured(log: str) -> dict[str, str]:
    """As `summary`, through colour codes, and also the `id STATUS` lines of an old `-v`."""
    return summary(_COLOUR_OR_CONTROL.sub("", log), status_may_trail=True)


def _shorten_path(name: str) -> str:
    test, _, rest = name.partition("[")
    parameter, closed, _ = rest.rpartition("]")
    if not closed:
        return name
    if parameter.startswith("/") and not parameter.startswith("//") and "*" not in parameter:
        parameter = parameter[parameter.rindex("/") :]
    return f"{test}[{parameter}]"
