"""The one message about the host's environment variables, for one task or for a whole set."""

import os
import shlex
from collections.abc import Collection

HOST_VARIABLES = "host_variables"
"""In `Task.setup`: the names of those that keep the task from running."""


def allow_option(names: Collection[str], allowed: Collection[str]) -> str:
    """It replaces the present list, so it repeats what is `allowed` already."""
    return f"`-o {shlex.quote('allow_env=' + ','.join(sorted({*allowed, *names})))}`"


def host_variable_obstacle(names: Collection[str], allowed: Collection[str]) -> str:
    remedies = []
    if unset := sorted(name for name in names if not os.environ.get(name)):
        remedies.append(f"set {', '.join(unset)}")
    if not set(names) <= set(allowed):
        remedies.append(f"allow that with {allow_option(names, allowed)}")
    needed = ", ".join(sorted(names))
    return f"it reads {needed} from the host's environment: {', and '.join(remedies) or 'check the values'}"
