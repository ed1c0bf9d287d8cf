"""Finds the answer in the prompt."""

import re
from collections.abc import Iterator
from dataclasses import replace

from taskbay.episodes.verdicts import Finding
from taskbay.model import Secret, Secrets, as_text
from taskbay.runs.audit.matching import describe_secret, significant_lines
from taskbay.runs.audit.subject import Subject

_TOKEN = re.compile(r"""\w+(?:\.\w+)*|[^\w\s,;'"`*]""")
_ANNOUNCEMENT = re.compile(
    r"\b((answer|result|solution|hint|spoiler|total|sum|count|expected( output| value)?)"
    r"( (is|:|=|was|should be|will be|must be|it is|it s))+|comes to|should get) $"
)
_EXAMPLE = re.compile(r"\b(e\.g|example|instance|if|such as|like)\b[^.]{0,60}$")
_CHORE = re.compile(rb"cd \S+|mkdir -p \S+|exit 0")
_OPERATOR = r"[-+/^%] [\w(]"
_LONG = 20
_COMMAND = 12
_SHORT = 4


def prompt_findings(subject: Subject) -> Iterator[Finding]:
    for number, step in enumerate(_steps(subject), 1):
        for secret in _given(step)[:1]:
            which = "the prompt" if number == 1 else f"the prompt of step {number}"
            yield Finding(check="prompt", evidence=f"{which} has {describe_secret(secret)}")


def _steps(subject: Subject) -> Iterator[Subject]:
    """Each with its own prompt. A later one may well recall what an earlier one asked for."""
    step = replace(subject, secrets=Secrets(items=subject.secrets.items))
    yield step
    solutions = Secrets(items=tuple(it for it in subject.secrets.items if it.kind == "solution"))
    left = subject.outputs
    for prompt in subject.secrets.later_prompts:
        left = [output for output in left if not step.names(output.path)]
        opening = subject.opening.model_copy(update={"prompt": prompt})
        step = replace(subject, opening=opening, secrets=solutions)
        step.outputs = [output for output in left if step.names(output.path)]
        yield step


def _given(subject: Subject) -> list[Secret]:
    prompt = _tokens(subject.prompt)
    golds = subject.golds
    # Where the solution writes several files, the prompt may well dictate one.
    given = golds if all(_is_given(subject, gold, prompt) for gold in golds) else []
    given += [gold for gold in golds if _is_announced(_text(gold), prompt)]
    for secret in subject.secrets.items:
        if secret.kind in ("solution", "gold") and _is_given(subject, secret, prompt):
            given.append(secret)
    return given


def _is_given(subject: Subject, secret: Secret, prompt: str) -> bool:
    if secret.before:
        old = set(significant_lines(secret.before))
        added = [_tokens(as_text(line)) for line in significant_lines(secret.content) if line not in old]
        return _size("".join(added)) >= _LONG and all(_has(prompt, line) for line in added)
    text = _text(secret)
    if _size(text) >= _LONG or secret.kind != "gold":
        return _size(text) >= _COMMAND and _has(prompt, text)
    if _is_announced(text, prompt):
        return True
    # A question's short answer is often one of its words or numbers, and so is a choice among several.
    is_choice = re.search(rf"( or| /| \|){re.escape(text)}|{re.escape(text)}(or|/|\|) ", prompt)
    return subject.opening.needs_sandbox and _size(text) >= _SHORT and text in prompt and not is_choice


def _has(prompt: str, text: str) -> bool:
    """But not as the start of a longer expression, as a fix may be of its bug."""
    return text in prompt and re.search(rf"{re.escape(text)}(?!{_OPERATOR})", prompt) is not None


def _is_announced(text: str, prompt: str) -> bool:
    if re.fullmatch(r"[ a-z]{0,3}", text):  # As in "the answer is a number".
        return False
    for found in re.finditer(rf"{re.escape(text)}(?!or |{_OPERATOR})", prompt):
        lead = prompt[max(0, found.start() - 100) : found.start() + 1]
        if _ANNOUNCEMENT.search(lead) and not _EXAMPLE.search(lead.replace("e.g .", "e.g")):
            return True
    return False


def _text(secret: Secret) -> str:
    lines = significant_lines(secret.content)
    if secret.kind == "solution":
        lines = [line for line in lines if not _CHORE.fullmatch(line)]
    return _tokens(as_text(b"\n".join(lines)))


def _tokens(text: str) -> str:
    """With a space around each, so that `in` finds whole ones."""
    return f" {' '.join(_TOKEN.findall(text.lower()))} "


def _size(tokens: str) -> int:
    return len(tokens.replace(" ", ""))
