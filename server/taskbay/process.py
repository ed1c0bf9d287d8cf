"""Settings for a process that serves many episodes: a command, or the helper of a `Gym`."""

import gc
import sys
from contextlib import suppress

_OBJECTS_BETWEEN_COLLECTIONS = 10_000


def collect_garbage_seldom() -> None:
    """Call it after the imports, whose objects are then never looked at again."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def allow_many_open_files() -> None:
    """Each client and each sandbox takes a descriptor, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            most = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
