"""An error that passes is blamed neither on the agent nor on the release."""

import errno
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import pytest

from taskbay.adapters.base import Source
from taskbay.adapters.mimo import MimoAdapter
from taskbay.adapters.mimo.kinds.base import download_work
from taskbay.adapters.mimo.kinds.cyber import _Fuzzing
from taskbay.adapters.mimo.options import MimoOptions
from taskbay.grading.faults import GradingError
from taskbay.model import InfraError
from taskbay.sandboxes.base import SandboxBrokenError, SandboxFileError
from tests.support import mimo as made_up


@pytest.mark.parametrize("error", [SandboxFileError("cut off"), SandboxBrokenError("no answer")])
async def test_collecting_gets_a_second_try(error):
    sandbox = AsyncMock()
    sandbox.download.side_effect = [error, b"work"]
    sandbox.read.side_effect = [error, Mock(data=b"input")]
    assert await download_work(sandbox, ".") == b"work"
    assert (await _Fuzzing(sandbox, Mock()).collect(None)).files == {"input.bin": b"input"}


async def test_a_download_that_fails_twice_may_be_the_agents_doing():
    sandbox = AsyncMock()
    sandbox.download.side_effect = SandboxFileError("cut off")
    with pytest.raises(GradingError, match="cut off"):
        await download_work(sandbox, ".")


@pytest.mark.parametrize(
    ("call", "name"), [("stat", "train.parquet"), ("open", "train.parquet"), ("stat", "state.db")]
)
def test_a_read_error_is_not_remembered(tmp_path, monkeypatch, call, name):
    release = made_up.write_release(tmp_path / "mimo", general=[made_up.workplace_row()])
    adapter = MimoAdapter(Source("mimo", release, tmp_path / "cache"), MimoOptions())
    real = getattr(Path, call)

    def failing(path, *arguments, **options):
        if path.name == name:
            raise OSError(errno.EIO, "Input/output error")
        return real(path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(InfraError, match="Input/output error"):
        patch.setattr(Path, call, failing)
        list(map(adapter.complete, adapter.scan()))
    (task,) = map(adapter.complete, adapter.scan())
    assert task.unrunnable is None


async def test_a_second_try_does_not_turn_the_machines_failure_into_the_agents():
    sandbox = AsyncMock()
    sandbox.download.side_effect = [InfraError("engine down"), SandboxFileError("cut off")]
    with pytest.raises(InfraError, match="engine down"):
        await download_work(sandbox, ".")
