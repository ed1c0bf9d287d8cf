"""Makes the packages named in TASKBAY_TEST_HIDDEN look absent. Every Python in CI's environment loads this.

tests/support/extras.py sets the variable.
"""

import os
from importlib.machinery import PathFinder

_find_spec = PathFinder.find_spec


def find_spec_unless_hidden(cls, name, path=None, target=None):
    if name in os.environ.get("TASKBAY_TEST_HIDDEN", "").split():
        return None
    return _find_spec(name, path, target)


PathFinder.find_spec = classmethod(find_spec_unless_hidden)
