"""The checks that every sandbox provider must pass, as pytest classes.

    class TestMine(IsolatedSandboxContract):
        @pytest.fixture(scope="class")
        @classmethod
        def make_provider(cls):
            return MyProvider  # Takes a Tenant.

        @pytest.fixture(scope="class")
        @classmethod
        def image(cls):
            return "an image with a POSIX shell"

`IsolatedSandboxContract` kills every process it can see and deletes system files. For a provider with
no isolation, derive from `SandboxContract`.
"""

import pytest

pytest.register_assert_rewrite(
    *(
        f"{__name__}.{name}"
        for name in ("fixtures", "commands", "doors", "files", "forks", "lifecycle", "mounts")
    )
)

from taskbay.sandboxes.contract.commands import CommandChecks  # noqa: E402
from taskbay.sandboxes.contract.doors import DoorChecks  # noqa: E402
from taskbay.sandboxes.contract.files import FileChecks  # noqa: E402
from taskbay.sandboxes.contract.forks import ForkChecks  # noqa: E402
from taskbay.sandboxes.contract.lifecycle import IsolationChecks, LifecycleChecks  # noqa: E402
from taskbay.sandboxes.contract.mounts import MountChecks  # noqa: E402

LifeChecks = LifecycleChecks  # The first release's name.


class SandboxContract(CommandChecks, DoorChecks, FileChecks, ForkChecks, LifecycleChecks, MountChecks):
    pass


class IsolatedSandboxContract(SandboxContract, IsolationChecks):
    pass
