"""From a row as published, bare or in either verl envelope, to an instance of its family.

An envelope is under `extra_info.tools_kwargs`. It has `task` (`name`, `metadata`, `sandbox.image`), or else
the legacy `reward` (`name`, `metadata`) and `env`. The name selects the family, and `data_source` does not.
The row's system and user messages are the prompt, and its `post_setup_cmd` is never run.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from taskbay.adapters.swe.families.base import Instance
from taskbay.adapters.swe.families.bench import (
    Bench,
    Gym,
    Multilingual,
    Multimodal,
    Rebench,
    RebenchV2,
    Smith,
)
from taskbay.adapters.swe.families.multiswe import MultiSwe
from taskbay.adapters.swe.families.pro import Pro
from taskbay.adapters.swe.families.r2e import R2e
from taskbay.adapters.swe.families.scripted import Custom, Lego, OpenSwe, ScaleSwe
from taskbay.model import InputError, suggest

Family = type[Instance]

# The first entry whose fields a row has all of.
_MARKS: tuple[tuple[set[str], Family], ...] = (
    ({"expected_output_json"}, R2e),
    ({"org", "number", "f2p_tests"}, MultiSwe),
    ({"pre_commands", "image_url"}, ScaleSwe),
    ({"selected_test_files_to_run"}, Pro),
    ({"eval_script", "log_parser"}, Bench),
    ({"eval_script", "image_name"}, OpenSwe),
    ({"test_cmd", "image"}, Custom),
    ({"test_cmd", "image_name"}, Lego),
    ({"install_config", "language"}, RebenchV2),
    ({"install_config"}, Rebench),
    ({"test_cmd", "log_parser"}, Rebench),
    ({"instance_id", "test_patch"}, Bench),
    ({"instance_id", "image_name"}, Smith),
)
FAMILIES: Mapping[str, Family] = {
    **{family.family: family for _, family in _MARKS},
    **{family.family: family for family in (Multilingual, Multimodal, Gym)},
    "r2e_gym": R2e,  # As uni-agent spells it.
    # As the verifiers library spells them.
    "swebench": Bench,
    "multilingual": Multilingual,
    **{f"swesmith-{language}": Smith for language in ("py", "go", "java", "js", "ts", "rs", "cpp", "php")},
}
_SELECTORS = ("swe_bench", "swe_bench_multilingual", "swe_bench_pro", "swe_rebench", "r2e_gym")
_TOOLS = "extra_info.tools_kwargs"
_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "text"}


@dataclass(frozen=True)
class Record:
    instance: Instance
    image: str
    system_prompt: str | None = None
    prompt: str | None = None


def is_swe(row: Mapping[str, Any]) -> bool:
    if _is_envelope(row):
        tools = row["extra_info"]["tools_kwargs"]
        return not isinstance(tools, dict) or not tools.keys().isdisjoint({"task", "reward"})
    return _family_of(row) is not None


def read_record(row: Mapping[str, Any], chosen: Family | None = None) -> Record:
    """Raises `InputError`, which names the field and quotes no secret."""
    if _is_envelope(row):
        return _unwrap(row, chosen)
    if not (family := chosen or _family_of(row)):
        raise InputError("its fields fit no SWE family: set the option task_type to see what it lacks")
    instance = _validate(family, row)
    return Record(instance, instance.image())


def _family_of(row: Mapping[str, Any]) -> Family | None:
    fields = _present(row).keys()
    family = next((family for marks, family in _MARKS if marks <= fields), None)
    if family is OpenSwe and "FAIL_TO_PASS" in fields and "OPENSWE_EXIT_CODE" not in str(row["eval_script"]):
        family = Bench
    return _variant(row) if family is Bench else family


def _variant(row: Mapping[str, Any]) -> Family:
    """Which of the benchmarks with SWE-bench's columns a row is from."""
    for family in (Bench, Multilingual, Gym):
        if str(row.get("repo")).lower() in family.repos:
            return family
    return Multimodal if row.get("image_assets") else Bench


def _is_envelope(row: Mapping[str, Any]) -> bool:
    return isinstance(extra := row.get("extra_info"), dict) and extra.get("tools_kwargs") is not None


def _unwrap(row: Mapping[str, Any], chosen: Family | None) -> Record:
    if _find(row, f"{_TOOLS}.task", dict) is not None:
        owner, images = f"{_TOOLS}.task", [f"{_TOOLS}.task.sandbox.image"]
    else:
        owner, images = f"{_TOOLS}.reward", [f"{_TOOLS}.env.image", f"{_TOOLS}.env.deployment.image"]
    selector = _require(row, [f"{owner}.name"], str)
    if selector not in _SELECTORS:
        raise InputError(f"{owner}.name: unknown task {selector[:80]!r}. {suggest(selector, _SELECTORS)}")
    family = FAMILIES[selector]
    fields = _require(row, [f"{owner}.metadata.ground_truth", f"{owner}.metadata"], dict)
    variant = _variant(fields) if family is Bench else family
    if chosen not in (None, family, variant):
        raise InputError(f"{owner}.name is {selector}, which the option task_type contradicts")
    image = _require(row, images, str)
    try:
        instance = _validate(variant, {**fields, "docker_image": image})
    except InputError as error:
        raise InputError(f"{owner}.metadata: {error}") from None
    messages = _find(row, "prompt", list) or _find(row, f"{owner}.prompt", list) or []
    return Record(instance, image, _said(messages, "system"), _said(messages, "user"))


def _validate(family: Family, row: Mapping[str, Any]) -> Instance:
    try:
        return family.model_validate(_present(row))
    except ValidationError as error:
        # Only the field: a deeper location may be the name of a hidden test.
        faults = {}
        for fault in error.errors(include_input=False):
            depth = 2 if fault["loc"][:1] == ("install_config",) else 1
            faults[".".join(map(str, fault["loc"][:depth]))] = fault["msg"]
        causes = [f"{field}: {fault}" if field else fault for field, fault in faults.items()]
        raise InputError("; ".join(causes)) from None


def _present(row: Mapping[str, Any]) -> dict[str, Any]:
    """Parquet fills in null for the fields that only other rows have."""
    return {name: value for name, value in row.items() if value is not None}


def _find(row: Mapping[str, Any], path: str, kind: type) -> Any:
    """The value at a dotted path, or None if it is absent. A value of the wrong type is an error."""
    parent, _, name = path.rpartition(".")
    holder = _find(row, parent, dict) if parent else row
    value = holder.get(name) if holder else None
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{path} must be {_KINDS[kind]}, not {type(value).__name__}")
    return value


def _require(row: Mapping[str, Any], paths: list[str], kind: type) -> Any:
    for path in paths:
        if value := _find(row, path, kind):
            return value
    raise InputError(f"{' or '.join(paths)} is missing")


def _said(messages: list[Any], role: str) -> str | None:
    if not all(isinstance(message, dict) and isinstance(message.get("content"), str) for message in messages):
        raise InputError("prompt must be a list of messages, each with a role and text content")
    return "\n\n".join(message["content"] for message in messages if message.get("role") == role) or None
