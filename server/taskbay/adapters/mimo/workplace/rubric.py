"""A task's `verifier_meta.json`: what may be shown of it, what is secret, and how it adds up."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from taskbay.adapters.mimo.release import Fields, Text
from taskbay.model import JsonObject

PASS_MARK = 0.999
PROTECTION = "src_protect"
_HEAD = """\
The reward is the weighted mean of these checks, from 0 to 1.

| Check | Tier | Method | Share | Question |
|---|---|---|---|---|"""
_WAYS = {
    "code": "the task's code reads the workspace and the databases, and gives 0 to 1.",
    "judge": "a model reads the named files, and nothing else, and gives 0 or 1.",
    "gate": "code that must pass, or the whole reward is 0.",
    "skipped": "the release's own grader does not run this check either.",
}
_PROTECTION_RULE = "Changing or deleting a source file or table that the task protects makes the reward 0. "
_RULES = """\
If the workspace has no `answer.md`, the answer given to `submit` is saved under that name. Some checks pass \
when nothing is done, so doing nothing may score above 0. Expected answers and check code are withheld."""


class Check(Fields):
    """The fields of a check that a reader may see."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: Text
    method: Literal["rule", "llm", "agent"]
    weight: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1
    tier: str = ""
    gate: bool = False
    judge: str = "text"
    question: str = ""
    files: tuple[str, ...] = ()

    @property
    def way(self) -> Literal["gate", "code", "judge", "skipped"]:
        if self.gate:
            return "gate"
        if self.method == "rule":
            return "code"
        return "judge" if self.method == "llm" and self.judge != "vision" else "skipped"

    @property
    def counts(self) -> bool:
        return self.way in ("code", "judge")


class SecretCheck(Check):
    fn: str = ""
    desc: str = ""
    pass_anchor: Annotated[str, BeforeValidator(str)] = ""


class Rubric(Fields):
    items: tuple[Check, ...]
    src_protect: Annotated[bool, BeforeValidator(bool)] = False

    @property
    def needs_judge(self) -> bool:
        return any(check.way == "judge" for check in self.items)


class SecretRubric(Fields):
    items: tuple[SecretCheck, ...]
    check_code: str = ""
    src_protect: JsonObject = {}


def reward(checks: Sequence[Check], scores: Mapping[str, float]) -> float:
    counted = [check for check in checks if check.counts]
    total = sum(check.weight for check in counted)
    return round(sum(check.weight * scores[check.id] for check in counted) / total, 4) if total else 0


def grading_text(rubric: Rubric) -> str:
    total = sum(check.weight for check in rubric.items if check.counts)
    rows = []
    for check in rubric.items:
        share = f"{check.weight / total:.1%}" if check.counts and total else "none"
        reads = f" (reads {', '.join(check.files)})" if check.way == "judge" and check.files else ""
        cells = [check.id, check.tier, check.way, share, check.question + reads]
        rows.append("| " + " | ".join(" ".join(cell.replace("|", "\\|").split()) for cell in cells) + " |")
    ways = {check.way for check in rubric.items}
    notes = [f"- **{way}**: {note}" for way, note in _WAYS.items() if way in ways]
    rules = _RULES
    if rubric.src_protect:
        rules = _PROTECTION_RULE + rules
    return "\n".join([_HEAD, *rows, "", *notes, "", rules])
