import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.support import extras, machine

pytestmark = pytest.mark.skipif(not extras.IS_ACTIVE, reason="extras are hidden only in CI")


def availability(module):
    """Here, and in a child process."""
    child = subprocess.run([sys.executable, "-c", f"import {module}"], env=os.environ, capture_output=True)
    return bool(find_spec(module)), child.returncode == 0


@pytest.fixture(scope="module")
def pictures():
    machine.require_module("PIL")


@pytest.mark.parametrize("turn", [1, 2])
def test_a_shared_fixture_declares_for_each_of_its_tests(pictures, turn):
    import PIL.Image

    assert PIL.Image.new("RGB", (turn, 1)).width == turn


def test_an_extra_is_absent_until_it_is_required():
    assert availability("PIL") == (False, False)
    with pytest.raises(ModuleNotFoundError):
        from PIL.Image import new  # noqa: F401
    machine.require_module("playwright")
    assert availability("PIL") == (True, True)
    assert availability("huggingface_hub") == (False, False)
