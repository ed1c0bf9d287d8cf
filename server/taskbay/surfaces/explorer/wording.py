"""Numbers, times, values and Markdown as people read them."""

import json
import re
import time
from datetime import UTC, datetime

from markdown_it import MarkdownIt
from markupsafe import Markup, escape

_UNITS = [(86400, "d"), (3600, "h"), (60, "min")]
_MAX_CHARACTERS = 100_000
# The page's own headings are h1 and h2.
_HEADINGS = {"h1": "h3", "h2": "h4", "h3": "h5", "h4": "h6", "h5": "h6"}
_MARKED = re.compile(
    r"(?P<fenced>^ {0,3}```[^`\n]*\n(?s:.*?)(?:^ {0,3}```[ \t\r]*$\n?|\Z))"
    r"|(?P<indented>^(?: {4}|\t)(?!\s*(?:[-*]|\d+\.) ).*)"
    r"|(?P<heading>^#{2,6} .*)"
    r"|(?P<code>`[^`\n]+`)"
    r"|(?P<link>https?://[^\s<>\"'`()\[\]]*[^\s<>\"'`()\[\].,;:])",
    re.MULTILINE,
)
_MARKUP = {
    "fenced": Markup('<code class="fenced">{0}</code>'),
    "indented": Markup('<code class="indented">{0}</code>'),
    "heading": Markup("<b>{0}</b>"),
    "code": Markup("<code>{0}</code>"),
    "link": Markup('<a href="{0}" rel="noreferrer nofollow">{0}</a>'),
}
# Bay's messages are written for a model, and may end in a clause on which tool to call next.
_TOOL_ADVICE = re.compile(
    r"[:;] [^:;.\]]{0,80}"
    r"\b(?:list_(?:tasksets|task_files|episodes)|search_tasks|(?:start|get|end)_episode|run_sql)\b"
    r"[^:;.\]]*"
)


def thousands(count: int) -> str:
    return f"{count:,}"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def reward(value: float) -> str:
    """Three places, or as many as it takes not to pass for a whole number."""
    short = round(value, 3)
    if short != value and short == round(short):
        return repr(value)
    return f"{short:zg}"


def tiny(value: float) -> str:
    """A reward in two or three characters. Only 0 and 1 are shown as such."""
    if 0 < value < 1:
        return f"{min(max(value, 0.01), 0.99):.2f}"[1:]
    return f"{value:z.2g}"


def money(dollars: float | None) -> str:
    """A cost that is not known, or is very small, must not pass for 0."""
    if dollars is None:
        return "–"
    if 0 < dollars < 0.0001:
        return "<$0.0001"
    return f"${dollars:.4f}" if 0 < dollars < 1 else f"${dollars:,.2f}"


def signed(value: float | None) -> str:
    return "–" if value is None else f"{value:+.3f}"


def mean(value: float | None) -> str:
    return "–" if value is None else f"{value:.3f}"


def duration(seconds: float) -> str:
    for size, unit in _UNITS:
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{max(seconds, 0) * 1000:.0f} ms"


def age(moment: float) -> float:
    return time.time() - moment


def ago(moment: float) -> str:
    seconds = age(moment)
    return next((f"{seconds // size:.0f} {unit} ago" for size, unit in _UNITS if seconds >= size), "just now")


def timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(" ", "seconds")


def plain(value: object) -> str:
    """Text as it is, and anything else as JSON: on one line if that is short."""
    if isinstance(value, str):
        return value
    line = json.dumps(value, ensure_ascii=False)
    return line if len(line) <= 60 else json.dumps(value, ensure_ascii=False, indent=2)


def fact(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int) and abs(value) >= 10_000:
        return f"{value:,}"
    return f"{value:.10g}" if isinstance(value, float) else plain(value)


def label(name: str) -> str:
    """`max_steps` as words. A name such as FAIL_TO_PASS is someone's own, and stays."""
    return name.replace("_", " ").capitalize() if name.islower() else name


def for_people(message: str) -> str:
    return _TOOL_ADVICE.sub("", message)


def uncoloured(log: str) -> str:
    """Without a terminal's escape sequences."""
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", log)


def verbatim(text: str) -> Markup:
    """Every character of a text that may or may not be Markdown, with its code, headings and links marked."""
    parts, end = [], 0
    for found in _MARKED.finditer(text):
        parts += [escape(text[end : found.start()]), _MARKUP[str(found.lastgroup)].format(found[0])]
        end = found.end()
    return Markup().join([*parts, text[end:]])


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("https://", "http://"))


_markdown = _Markdown("js-default", {"html": False, "breaks": True}).disable("image")


def prose(text: str) -> Markup:
    """An adapter's Markdown, with no HTML, no images and no links but plain ones to the web."""
    if len(text) > _MAX_CHARACTERS:
        return Markup("<pre>{}</pre>").format(text)
    tokens = _markdown.parse(text)
    for token in tokens:
        token.tag = _HEADINGS.get(token.tag, token.tag)
        token.attrs.pop("style", None)
        for child in token.children or ():
            if child.type == "link_open":
                child.attrs["rel"] = "noreferrer nofollow"
            elif child.markup == "__":  # In tasks this is `__init__` far more often than bold.
                child.type, child.content = "text", "__"
    return Markup(_markdown.renderer.render(tokens, _markdown.options, {}))


FILTERS = (
    *(thousands, counted, reward, tiny, money, signed, mean, duration, age, ago, timestamp),
    *(plain, fact, label, for_people, uncoloured, verbatim, prose),
)
