"""Reads a row in any of the layouts: plain, GSM8K, MATH, multiple choice, MBPP, HumanEval and verl's."""

import ast
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from string import ascii_uppercase
from typing import Any

from taskbay.adapters.qa import replies, rules
from taskbay.adapters.qa.options import Match, QaOptions
from taskbay.adapters.qa.programs import Program
from taskbay.model import Key

# Of each, the first that a row has counts.
QUESTION_FIELDS = ("question", "problem", "prompt", "text")
ANSWER_FIELDS = ("answer", "answerKey", "final_answer", "ground_truth", "reference", "correct", "solution")
_TEST_FIELDS = ("test_list", "test", "tests")
_CODE_FIELDS = ("canonical_solution", "code", "solution")
_ID_FIELDS = ("task_id", "unique_id", "id")
_FACET_FIELDS = ("data_source", "subject", "type", "category", "level", "difficulty")
SECRET_FIELDS = (*ANSWER_FIELDS, *_TEST_FIELDS, *_CODE_FIELDS, "reward_model")

# A row with one of these is a task for a database or a sandbox.
_OTHER_FORMATS = {"db_id", "database_id", "db", "repo", "base_commit", "docker_image", "image_name"}
_MATH_SOURCES = re.compile(r"math|aime|amc|numina|olympiad|geometry3k|deepscaler", re.IGNORECASE)
_CODE_SOURCES = ("codecontests", "apps", "codeforces", "taco")
_DECIMAL_COMMA = re.compile(r"-?[\d.]+,(\d{1,2}|\d{4,})|-?0,\d+")

_INSTRUCTIONS: dict[Match, str] = {
    "exact": 'End your reply with a line "Answer: ...", which has the answer and nothing else.',
    "number": "End your reply with the final answer, one number, in \\boxed{}.",
    "math": "End your reply with the final answer in \\boxed{}.",
    "choice": 'End your reply with a line "Answer: ...", which has the letter of one choice.',
    "tests": "Reply with the whole Python code in one ```python block.",
}


class QaKey(Key):
    references: tuple[str, ...] = ()
    """Any of them is right."""
    choices: tuple[str, ...] = ()
    program: Program | None = None


@dataclass(frozen=True)
class Question:
    """Only `key` and `choice_number` are secret."""

    text: str
    prompt: str
    match: Match
    key: QaKey
    id: str | None = None
    system_prompt: str | None = None
    facets: dict[str, str] = field(default_factory=dict)
    unrunnable: str | None = None
    warnings: tuple[str, ...] = ()
    choice_number: int | None = None
    """The answer, where it is written as a choice's position."""


def is_question(row: Mapping[str, Any]) -> bool:
    row = _present(row)
    if not _OTHER_FORMATS.isdisjoint(row):
        return False
    if _is_verl(row):
        extra = row.get("extra_info")
        extra = _present(extra) if isinstance(extra, dict) else {}
        tools = extra.get("tools_kwargs")
        is_agents = isinstance(tools, dict) and not _present(tools).keys().isdisjoint({"task", "reward"})
        reward_model = row.get("reward_model")
        return isinstance(reward_model, dict) and "ground_truth" in _present(reward_model) and not is_agents
    has_answer = _first(row, ANSWER_FIELDS) or _has_tests(row)
    return bool(_first(row, QUESTION_FIELDS) and has_answer)


def read_question(row: Mapping[str, Any], options: QaOptions) -> Question:
    """Raises `ValueError`, which names the field and quotes no value."""
    row = _present(row)
    if _is_verl(row):
        question = _from_verl(row, options)
    else:
        name = _required(row, ("question",) if options.question else QUESTION_FIELDS)
        question = _question(row, _text(row[name], name), options.match, options)
    facets = {name: str(row[name]) for name in _FACET_FIELDS if type(row.get(name)) in (str, int)}
    id_field = _first(row, _ID_FIELDS)
    return replace(question, id=id_field and _text(row[id_field], id_field).strip(), facets=facets)


def counts_from_one(numbers: Collection[tuple[int, int]]) -> bool:
    """Going by rows' pairs of `choice_number` and how many choices there are."""
    has_last = any(number == count for number, count in numbers)
    return has_last and len(numbers) > 1 and all(number > 0 for number, _ in numbers)


def _question(row: Mapping[str, Any], text: str, match: Match | None, options: QaOptions) -> Question:
    if match == "tests" or (match is None and _has_tests(row)):
        return _programming(row, text, options)
    name = _required(row, ("answer",) if options.answer else ANSWER_FIELDS)
    choices, labels = _choices(row), _own_labels(row)
    if match == "choice" or (match is None and choices):
        label = _text(row[name], name).strip()
        if label in labels and len(labels) == len(choices):
            return _multiple_choice(text, choices, ascii_uppercase[labels.index(label)])
        question = _multiple_choice(text, choices, _letter(row[name], name, choices))
        is_position = label.isdecimal() and (isinstance(row[name], int) or label not in choices)
        return replace(question, choice_number=int(label)) if is_position else question
    written = [_text(value, name).strip() for value in _listed(row[name])]
    match = match or _likely_match(row, name, written)
    references = tuple(reference if match == "exact" else _result(reference) for reference in written)
    prompt = "\n\n".join([text.strip(), *_lettered(choices), _INSTRUCTIONS[match]])
    unrunnable = None
    if match == "number" and None in map(rules.plain_number, references):
        unrunnable = f"its {name} is not a number such as 1234.5, so the rule `number` cannot grade it"
    elif not all(references):
        unrunnable = f"its {name} has an empty result"
    return Question(text, prompt, match, QaKey(references=references), unrunnable=unrunnable)


def _likely_match(row: Mapping[str, Any], name: str, references: list[str]) -> Match:
    if any(replies.last_box(reference) is not None for reference in references):
        return "math"
    is_numeric = None not in [rules.plain_number(_result(reference)) for reference in references]
    if "problem" in row and name != "solution":
        return "math"
    if is_numeric:
        return "number"
    if any(map(_DECIMAL_COMMA.fullmatch, references)):
        raise ValueError(f"{name}: may have a decimal comma: write a point, or set the option match")
    return "math" if any(re.search(r"\\[a-z]{2,}\{|^\$.+\$$", text) for text in references) else "exact"


def _result(reference: str) -> str:
    """Of a worked solution, as GSM8K and MATH mark it."""
    if "####" in reference:
        return reference.rpartition("####")[2].strip()
    box = replies.last_box(reference)
    if box is not None:
        return box.strip()
    return reference.strip("$") if reference.startswith("$") and reference.count("$") % 2 == 0 else reference


def _choices(row: Mapping[str, Any]) -> list[str]:
    name = _first(row, ("choices", "options"))
    if name is None:
        columns = []
        for letter in ascii_uppercase:
            if not (column := _first(row, (letter, letter.lower()))):
                break
            columns.append(_text(row[column], column))
        return columns if len(columns) > 2 else []
    value = _unpacked(row[name])
    if isinstance(value, dict):  # ARC's lists of labels and texts, or texts by letter.
        value = value.get("text") or list(_present(value).values())
    if not isinstance(value, list) or not 2 <= len(value) <= len(ascii_uppercase):
        raise ValueError(f"{name}: must be a list of 2 to 26 choices")
    choices = [_text(choice, name).strip() for choice in value]
    labels = [re.match(rf"\(?{ascii_uppercase[n]}[).:] *", choice) for n, choice in enumerate(choices)]
    if all(labels):
        return [choice[label.end() :] for choice, label in zip(choices, labels, strict=True) if label]
    return choices


def _own_labels(row: Mapping[str, Any]) -> list[str]:
    """What the row calls its choices, if it does. Some of ARC's rows count them from 1."""
    value = _unpacked(row.get("choices", row.get("options")))
    if not isinstance(value, dict):
        return []
    labels = value.get("label") if value.get("text") else list(_present(value))
    return [str(label).strip() for label in labels] if isinstance(labels, list) else []


def _letter(value: object, name: str, choices: list[str]) -> str | None:
    """From a letter, a position from 0, or a choice's text."""
    letters, text = rules.letters(choices), _text(value, name).strip()
    if len(label := text.strip("().").upper()) == 1 and label in letters:
        return label
    by_position = {str(position): letter for position, letter in enumerate(letters[: len(choices)])}
    if isinstance(value, int) and text in by_position:
        return by_position[text]
    by_text = dict(zip(choices, letters, strict=False))
    meant = {by_position.get(text), by_text.get(text)} - {None}
    if len(meant) > 1:
        raise ValueError(f"{name}: is both one choice's position and another's text: write the letter")
    return meant.pop() if meant else None


def _multiple_choice(text: str, choices: list[str], letter: str | None) -> Question:
    prompt = "\n\n".join([text.strip(), *_lettered(choices), _INSTRUCTIONS["choice"]])
    key = QaKey(references=(letter or "",), choices=tuple(choices))
    unrunnable = None if letter else "its answer is no choice's letter, position (from 0) or text"
    return Question(text, prompt, "choice", key, unrunnable=unrunnable)


def _lettered(choices: list[str]) -> list[str]:
    """One paragraph, or none."""
    lines = [f"{letter}. {choice}" for letter, choice in zip(ascii_uppercase, choices, strict=False)]
    return ["\n".join(lines)] if lines else []


def _has_tests(row: Mapping[str, Any]) -> bool:
    return "test_list" in row or row.keys() >= {"test", "entry_point"}


def _programming(row: Mapping[str, Any], text: str, options: QaOptions) -> Question:
    name = _required(row, ("answer",) if options.answer else (*_TEST_FIELDS, *ANSWER_FIELDS))
    tests = [_text(test, name) for test in _listed(_unpacked(row[name]))]
    setup = []
    for setup_name in ("test_imports", "test_setup_code"):
        if lines := _unpacked(row.get(setup_name)):
            setup += [_text(line, setup_name) for line in _listed(lines)]
    entry_point = _text(row["entry_point"], "entry_point").strip() if "entry_point" in row else None
    if entry_point and not entry_point.isidentifier():
        raise ValueError("entry_point: must be a function's name")
    source = "\n".join([*setup, *tests])
    if entry_point and "check" in replies.defined_names(source):
        source += f"\ncheck({entry_point})\n"
    code_field = _first(row, tuple(other for other in _CODE_FIELDS if other != name))
    program = Program(
        tests=source,
        solution=code_field and _text(row[code_field], code_field),
        stub=text.rstrip(" ").removesuffix("\n") + "\n" if entry_point in replies.defined_names(text) else "",
        entry_point=entry_point,
    )
    names, unrunnable = [], None
    try:
        if not (names := program.names()):
            unrunnable = f"its {name} calls nothing that an answer would define"
        elif program.has_unrun_tests():
            unrunnable = f"its {name} has tests in a class or in an async function, which are not run"
    except (SyntaxError, ValueError, RecursionError):
        unrunnable = f"its {name} is not Python"
    count = min(1, len(tests) - 1) if options.shown_tests is None else options.shown_tests
    if program.stub:
        parts = [f"Complete this function.\n\n```python\n{text.strip()}\n```"]
    elif count:
        shown = "\n".join([*setup, *tests[:count]])
        parts = [text.strip(), f"Your code should pass tests such as:\n\n```python\n{shown}\n```"]
    else:
        parts = [text.strip(), f"Define {', '.join(f'`{needed}`' for needed in names)}."]
    prompt = "\n\n".join([*parts, _INSTRUCTIONS["tests"]])
    return Question(text, prompt, "tests", QaKey(program=program), unrunnable=unrunnable)


def _is_verl(row: Mapping[str, Any]) -> bool:
    return isinstance(row.get("reward_model"), dict) or isinstance(row.get("prompt"), list)


def _from_verl(row: Mapping[str, Any], options: QaOptions) -> Question:
    """Its prompt is kept to the letter, as it says how to answer."""
    system_prompt, text = _messages(row.get("question" if options.question else "prompt"))
    reward_model = row["reward_model"] if isinstance(row.get("reward_model"), dict) else {}
    truth = row.get("answer") if options.answer else reward_model.get("ground_truth", row.get("answer"))
    if isinstance(truth, dict):
        truth = truth.get("target")
    if truth in (None, "", []):
        raise ValueError("reward_model.ground_truth: must be a text, a number or a list of them")
    source, match = str(row.get("data_source")), options.match
    if match is None and "gsm8k" in source.lower():
        match = "number"
    elif match is None and (_MATH_SOURCES.search(source) or row.get("ability") == "math"):
        match = "math"
    question = _question({"answer": truth}, text, match, options)
    unrunnable, warnings = question.unrunnable, list[str]()
    if row.get("images") or row.get("videos"):
        unrunnable = "its prompt has pictures"
    elif match is None:
        is_code = source in _CODE_SOURCES or "cod" in str(row.get("ability")).lower()
        if is_code or reward_model.get("style") == "model":
            unrunnable = (
                "verl grades it by a program or a model of its own: if a rule fits, set the option match"
            )
        warnings.append(f"its data_source has no known rule, so it is graded by `{question.match}`")
    return replace(
        question,
        prompt=question.prompt if options.question else text,
        system_prompt=system_prompt,
        unrunnable=unrunnable,
        warnings=tuple(warnings),
    )


def _messages(prompt: object) -> tuple[str | None, str]:
    """The system's text, if any, and the user's."""
    if isinstance(prompt, str):
        return None, prompt
    if not isinstance(prompt, list) or not all(isinstance(message, dict) for message in prompt):
        raise ValueError("prompt: must be a list of messages")
    if [message.get("role") for message in prompt] not in (["user"], ["system", "user"]):
        raise ValueError("prompt: must be a single turn: one user message, after at most one system message")
    *system, user = [_text(message.get("content"), "prompt") for message in prompt]
    return system[0] if system else None, user


def _present(row: Mapping[str, Any]) -> dict[str, Any]:
    """Parquet has a null, and a table an empty cell, for what a row lacks."""
    return {name: value for name, value in row.items() if not _is_blank(value)}


def _is_blank(value: object) -> bool:
    is_nan = isinstance(value, float) and value != value
    return value is None or is_nan or (isinstance(value, str) and not value.strip())


def _first(row: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in row), None)


def _required(row: Mapping[str, Any], names: tuple[str, ...]) -> str:
    if name := _first(row, names):
        return name
    option = "question" if names[0] == "question" else "answer"
    raise ValueError(f"{names[0]}: is missing or empty. If another column has it, use -o {option}=COLUMN")


def _text(value: object, name: str) -> str:
    if isinstance(value, float) and value.is_integer():  # A data frame makes floats of whole numbers.
        value = int(value)
    if value is None or isinstance(value, list | dict | bytes):
        raise ValueError(f"{name}: must be a text or a number")
    return str(value)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) and value else [value]


def _unpacked(value: Any) -> Any:
    """A table's cell holds a list as JSON or, from pandas, as Python."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return read(value.strip())
    return value
