"""A pytest plug-in for CI: a test has an extra's packages only once it, or a fixture, has required one.

`.ci/hide_extras.py` hides them from `import` and `find_spec`, here and in the processes that a test starts.
"""

import os
import re
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

VARIABLE = "TASKBAY_TEST_HIDDEN"
# A pytest that a test has started keeps what that test declared.
IS_ACTIVE = bool(os.environ.get("CI")) and VARIABLE not in os.environ
_MODULE_NAMES = {"pillow": "PIL", "python_docx": "docx", "python_pptx": "pptx"}
# Taskbay or the `test` extra brings these too.
_ALWAYS_THERE = {"httpx2", "openai"}


def _read_extras():
    """Each extra's modules, the smallest extra first."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = {}
    for extra, requirements in project["optional-dependencies"].items():
        names = {re.match(r"[\w-]+", requirement)[0].replace("-", "_") for requirement in requirements}
        extras[extra] = {_MODULE_NAMES.get(name, name) for name in names} - _ALWAYS_THERE
    del extras["test"], extras["lint"]
    extras["swe"] |= extras["hub"]  # swebench depends on it.
    return sorted(extras.values(), key=len)


_EXTRAS = _read_extras()
_ALL = set().union(*_EXTRAS)
_put_aside = {}
_declared = []
_declared_by_fixture = defaultdict(list)


def declare(module):
    """Makes the extra that brings `module` available."""
    if IS_ACTIVE:
        _declared.extend(next((modules for modules in _EXTRAS if module in modules), ()))
        _hide(_ALL.difference(_declared))


def _hide(packages):
    """Exactly these, whether they have been imported or not."""
    sys.modules.update(_put_aside)
    _put_aside.clear()
    for name in list(sys.modules):
        if name.partition(".")[0] in packages and sys.modules[name]:
            _put_aside[name] = sys.modules.pop(name)
    os.environ[VARIABLE] = " ".join(sorted(packages))


def pytest_sessionstart():
    """A pytest that a test starts must not load the plug-in of a package that is hidden from it."""
    os.environ["PYTEST_ADDOPTS"] = f"{os.environ.get('PYTEST_ADDOPTS', '')} -p no:huggingface_hub"


def pytest_collectstart():
    _hide(_ALL)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A fixture that several tests share is set up once, and declares for all of them."""
    _declared.clear()
    for (place, fixture), modules in _declared_by_fixture.items():
        if item.nodeid.startswith(place) and fixture in item.fixturenames:
            _declared.extend(modules)
    _hide(_ALL.difference(_declared))


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    count = len(_declared)
    value = yield
    if fixturedef.scope != "function":
        _declared_by_fixture[fixturedef.baseid, fixturedef.argname] += _declared[count:]
    return value


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown():
    """Other tests' shared fixtures may end here."""
    _hide(set())
