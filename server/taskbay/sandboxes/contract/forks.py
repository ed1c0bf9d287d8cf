"""Checks of forks, for providers that declare the feature `forks`."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack

import pytest

from taskbay.model import InfraError
from taskbay.sandboxes.base import Provider, Sandbox
from taskbay.sandboxes.contract.fixtures import Fixtures, Start, output

Fork = Callable[[Sandbox, int], Awaitable[list[Sandbox]]]
_SETUP = "mkdir replaced; touch replaced/old deleted; echo old > changed"
_WORK = """
rm -r deleted replaced; mkdir replaced empty; touch replaced/new; echo new > changed
printf '#!/bin/sh\\necho ran' > program; chmod 750 program; ln -s changed link; touch -t 200102030405 dated
"""
_LOOK = "ls . replaced; cat changed; ./program; readlink link; ls -l dated program"


class ForkChecks(Fixtures):
    @pytest.fixture
    async def fork(self, provider: Provider) -> AsyncIterator[Fork]:
        """As `Sandbox.fork`, and the forks are removed afterwards."""
        async with AsyncExitStack() as stack:

            async def fork(sandbox: Sandbox, count: int) -> list[Sandbox]:
                forks = await sandbox.fork(count)
                for each in forks:
                    stack.push_async_callback(each.close)
                return forks

            yield fork

    async def test_forks_have_the_files_and_share_nothing(
        self, provider: Provider, start: Start, fork: Fork
    ) -> None:
        parent = await start(setup=_SETUP, env={"FROM_SPEC": "spec"})
        if await _is_refused(provider, parent):
            return
        await output(parent, _WORK)
        await parent.write(f"{parent.scratch}/note", b"kept")
        seen = await output(parent, _LOOK)
        first, second = await fork(parent, 2)
        assert {first.handle, second.handle} <= await provider.list_handles() - {parent.handle}
        await output(parent, "echo parent > changed")
        assert await output(first, _LOOK) == seen
        await output(first, "echo first > changed; rm program")
        assert await output(parent, "cat changed") == "parent\n"
        await parent.close()
        assert await output(second, _LOOK) == seen
        assert await output(second, f"echo $FROM_SPEC; cat '{second.scratch}/note'") == "spec\nkept"

    async def test_processes_stay_with_the_parent(self, provider: Provider, start: Start, fork: Fork) -> None:
        parent = await start()
        if await _is_refused(provider, parent):
            return
        await output(parent, "while :; do [ ! -e ask ] || mv ask answer; sleep 0.05; done > /dev/null 2>&1 &")
        [child] = await fork(parent, 1)
        await output(child, "touch ask")
        await output(parent, "touch ask; until [ -e answer ]; do sleep 0.05; done; sleep 0.1")
        assert await output(child, "ls") == "ask\n"

    async def test_ten_forks_deep(self, provider: Provider, start: Start, fork: Fork) -> None:
        before = await provider.list_handles()
        sandbox = await start()
        if await _is_refused(provider, sandbox):
            return
        for depth in range(10):
            await output(sandbox, f"printf {depth} >> trail; rm -f last-*; touch last-{depth}")
            [child] = await fork(sandbox, 1)
            await sandbox.close()
            sandbox = child
        assert await output(sandbox, "ls; cat trail") == "last-9\ntrail\n0123456789"
        await sandbox.close()
        assert await provider.list_handles() == before


async def _is_refused(provider: Provider, sandbox: Sandbox) -> bool:
    """A provider that does not declare forks must refuse them, and has no more to show."""
    if "forks" in provider.features:
        return False
    with pytest.raises(InfraError):
        await sandbox.fork(1)
    return True
