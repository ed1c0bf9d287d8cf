"""The rule `math`: math-verify compares two expressions, in processes that can be killed."""

import asyncio
import os
import re
import signal
from pathlib import Path

import anyio

from taskbay.adapters.qa.replies import MAX_ANSWER_CHARACTERS, conclusion, has_words, stated
from taskbay.model import InfraError, UngradableError
from taskbay_tools.child import command
from taskbay_tools.parent import AsyncChild, ChildError, ChildKilledError, ChildTimeoutError

_PROGRAM = str(Path(__file__).with_name("maths_child.py"))
_MAX_CHILDREN = min(max(os.cpu_count() or 2, 2), 16)
_FORMULA = re.compile(r"(?<!\\)\$+((?:\\.|[^$\\])+)\$+|\\[(\[](.+?)\\[)\]]", re.DOTALL)
_BARE_FORMULA = re.compile(r"\S*\d\S*")


def given_expression(text: str) -> str | None:
    """What a reply concludes with. Several formulas in one sentence make a list, never alternatives."""
    answer = stated(text)
    is_boxed = answer is not None and ("\\boxed" in text or "\\fbox" in text)
    if not is_boxed:
        answer = conclusion(text)
    if not answer or len(answer) > MAX_ANSWER_CHARACTERS:
        return None
    if "\\text" in answer and is_boxed:
        return answer
    formulas = [found[1] or found[2] for found in _FORMULA.finditer(answer)]
    if not formulas and not is_boxed and has_words(answer) and "\\" not in answer:
        formulas = [formula.rstrip(".,") for formula in _BARE_FORMULA.findall(answer)]
    if formulas:
        return ", ".join(dict.fromkeys(formulas))
    return answer.removesuffix(".").removeprefix("**").removesuffix("**")


class MathVerifier:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._turns = asyncio.Semaphore(_MAX_CHILDREN)
        self._idle: list[AsyncChild] = []

    async def is_equal(self, reference: str, answer: str | None) -> bool | None:
        """None if the answer is too costly to evaluate. A reference that fails raises `UngradableError`."""
        async with self._turns:
            child = self._idle.pop() if self._idle else await AsyncChild.start(command(_PROGRAM))
            try:
                if not await self._ask(child, reference, reference):
                    raise UngradableError("math-verify does not find the reference equal to itself")
                verdict = await self._ask(child, reference, answer) if answer else False
            except BaseException:
                await _stop(child)
                raise
            if verdict is None:
                await _stop(child)
            else:
                self._idle.append(child)
            return verdict

    async def close(self) -> None:
        while self._idle:
            await _stop(self._idle.pop())

    async def _ask(self, child: AsyncChild, reference: str, answer: str) -> bool | None:
        child.send((reference, answer, self._seconds))
        try:
            # By the clock, long enough for a very busy machine. The child's own limit comes first.
            verdict: bool = await child.receive(120 + 20 * self._seconds)
        except ChildTimeoutError:
            raise InfraError("math-verify's process is frozen") from None
        except ChildKilledError:
            if child.process.returncode == -signal.SIGPROF:
                return None
            await self.close()  # Whatever killed it may have killed them too.
            raise InfraError("math-verify's process was killed") from None
        except ChildError:
            return None
        return verdict


async def _stop(child: AsyncChild) -> None:
    child.kill()
    with anyio.CancelScope(shield=True):
        await child.process.wait()
