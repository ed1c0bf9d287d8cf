"""Reads tables and runs log parsers of swebench, swesmith and multi-swe-bench. See `upstream`.

A plain import of these takes seconds, for dataset, cloud and Docker clients that no table or parser uses.
So their packages' `__init__` files are skipped and those clients are stood in for.
"""

import json
import re
import sys
from collections import ChainMap
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from taskbay_tools import child

_MEMORY_MB = 4096
_PACKAGES = ("swebench", "swesmith", "multi_swe_bench")
_UNUSED = """
    datasets dataclasses_json docker docker.models.containers dotenv ghapi ghapi.all requests tqdm unidiff
    swebench.harness.dockerfiles swebench.harness.test_spec.test_spec
"""
_PARSER_MODULES = ("c", "go", "java", "javascript", "php", "python", "ruby", "rust")
# swesmith imports these, which swebench 5 no longer has.
_FORMER_CONSTANTS = {"DOCKER_USER": "root", "DOCKER_WORKDIR": "/testbed", "KEY_INSTANCE_ID": "instance_id"}
_REGISTRATION = re.compile(r'@Instance\.register\("([^"]*)", "([^"]*)"\)')


class _Unused(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        # A class serves in annotations. Called as a decorator, it gives back what it decorates.
        return type(name, (), {"__new__": lambda _, decorated=None, *__, **___: decorated})


def _load(name: str) -> Any:
    """Imports a module without running the packages above it."""
    parts = name.split(".")
    for parent in (".".join(parts[:end]) for end in range(1, len(parts))):
        if parent not in sys.modules and (spec := find_spec(parent)):
            sys.modules[parent] = module_from_spec(spec)
    return import_module(name)


def _swebench_members(prefix: str) -> dict[str, Any]:
    """swebench 4 and 5 gather their parsers in different ways, but from the same modules."""
    modules = [_load(f"swebench.harness.log_parsers.{name}") for name in _PARSER_MODULES]
    return {name: it for module in modules for name, it in vars(module).items() if name.startswith(prefix)}


def swebench_specs() -> dict[str, Any]:
    """Empty from swebench 5 on."""
    repos = getattr(_load("swebench.harness.constants"), "MAP_REPO_VERSION_TO_SPECS", {})
    return {
        repo: {
            version: {key: spec[key] for key in ("test_cmd", "build") if key in spec}
            for version, spec in versions.items()
        }
        for repo, versions in repos.items()
    }


def swebench_parsers() -> list[str]:
    return list(_swebench_members("parse_log_"))


def swebench_named_log(log: str, name: str, **row: str) -> Any:
    return _swebench_members("parse_log_")[name](log, SimpleNamespace(**row))


def swebench_log(log: str, **row: str) -> Any:
    """For a row that names no parser."""
    parser = ChainMap(*_swebench_members("MAP_REPO_TO_PARSER").values())[row["repo"]]
    statuses = parser(log, SimpleNamespace(**row))
    if parser.__name__ != "parse_log_pytest_v2":
        return statuses
    # Such rows list ids cut at their first space, which swebench 5 keeps whole. Failures come last in a log.
    failures_last = sorted(statuses.items(), key=lambda item: item[1] in ("FAILED", "ERROR"))
    return {name.partition(" ")[0]: status for name, status in failures_last}


def _smith_profiles() -> Any:
    vars(_load("swebench.harness.constants")).update(_FORMER_CONSTANTS)
    return _load("swesmith.profiles").registry


def swesmith_profiles() -> list[str]:
    return list(_smith_profiles().keys())


def swesmith_command(profile: str, instance: dict[str, Any]) -> Any:
    found = _smith_profiles().get(profile)
    if ".py" not in found.exts:
        # Narrowing the run to some files would make it clone the repository.
        found.min_testing = False
    return found.get_test_cmd(instance)[0]


def swesmith_log(log: str, profile: str) -> Any:
    return _smith_profiles().get(profile).log_parser(log)


def multiswe_modules() -> dict[str, str]:
    """The module of each repository's parser."""
    root = Path(_load("multi_swe_bench.harness.instance").__file__).parents[2]
    return {
        f"{org}/{name}": ".".join(path.relative_to(root).with_suffix("").parts)
        for path in sorted((root / "multi_swe_bench" / "harness" / "repos").rglob("*.py"))
        for org, name in _REGISTRATION.findall(path.read_text(encoding="utf-8"))
    }


def multiswe_log(log: str, module: str, request: dict[str, Any]) -> dict[str, str]:
    _load(module)
    instances = _load("multi_swe_bench.harness.instance").Instance
    result = instances.create(SimpleNamespace(**request), None).parse_log(log)
    return {
        **dict.fromkeys(result.passed_tests, "PASSED"),
        **dict.fromkeys(result.skipped_tests, "SKIPPED"),
        **dict.fromkeys(result.failed_tests, "FAILED"),
    }


def sources(parser: str, arguments: dict[str, Any]) -> dict[str, str]:
    """The files that a parser needs, by their path from the import root."""
    globals()[parser](log="", **arguments)
    files = {}
    for name, module in sys.modules.items():
        if name.partition(".")[0] in _PACKAGES and (file := getattr(module, "__file__", None)):
            depth = name.count(".") + 1 + file.endswith("__init__.py")
            files["/".join(Path(file).parts[-depth:])] = file
    return files


def _reply(request: tuple[str, dict[str, Any]]) -> dict[str, Any]:
    question, arguments = request
    try:
        answer = globals()[question](**arguments)
        return {"answer": json.loads(json.dumps(answer))}  # A parser may give subclasses of dict and str.
    except Exception as error:
        return {"error": type(error).__name__}  # Its message may quote the log.


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).with_name("vendor")))  # An exported task's copies of the packages.
    sys.modules.update({name: _Unused(name) for name in _UNUSED.split()})
    child.serve(_reply, _MEMORY_MB)
