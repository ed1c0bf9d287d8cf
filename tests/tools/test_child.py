import signal
from contextlib import closing

import pytest

from taskbay_tools.child import command
from taskbay_tools.parent import AsyncChild, Child, ChildError, ChildKilledError, ChildTimeoutError

PATIENCE = 60
PROGRAM = """
import os, time
from taskbay_tools import child

class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)

child.serve(lambda text: eval(text), 200)
"""


@pytest.fixture(params=["blocking", "async"])
def ask(request, tmp_path, monkeypatch):
    """Has a new child evaluate an expression."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pickle.py").write_text("raise SystemExit('the working folder is on the path')")
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)

    async def ask(expression, seconds=PATIENCE):
        if request.param == "blocking":
            with closing(Child(command(str(program)))) as child:
                return child.ask(expression, seconds)
        child = await AsyncChild.start(command(str(program)))
        try:
            child.send(expression)
            return await child.receive(seconds)
        finally:
            child.kill()
            await child.process.wait()

    return ask


async def test_plain_data_of_any_size_comes_back_whatever_the_child_prints(ask):
    reply = await ask("print('noise', flush=True) or {'a': (b'x' * 2**20, '\\ud800', None)}")
    assert reply == {"a": (b"x" * 2**20, "\ud800", None)}


async def test_a_reply_can_run_no_code(ask, tmp_path):
    with pytest.raises(ChildError, match="not plain data"):
        await ask("Trap()")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("expression", "seconds", "error"),
    [
        (f"os.kill(os.getpid(), {signal.SIGTERM.value})", PATIENCE, ChildKilledError),
        ("os.abort()", PATIENCE, ChildError),
        ("len(bytearray(2**28))", PATIENCE, ChildError),
        ("os.write(1, b'no frame')", PATIENCE, ChildError),
        ("time.sleep(600)", 0.1, ChildTimeoutError),
    ],
)
async def test_why_a_child_gave_no_reply_is_told(ask, expression, seconds, error):
    with pytest.raises(ChildError) as raised:
        await ask(expression, seconds)
    assert type(raised.value) is error
